"""Where heads look, and what they write."""

import streamlit as st

from lesion.ui import frame

with frame.study("Behaviour", "head") as results:
    if results.finding("behaviour"):
        results.figures("key_head_attention", "attention_rows", "attention_scatter")
        st.header("And every other head?")
        results.figure("attention_share")
