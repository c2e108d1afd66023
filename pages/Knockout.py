"""Knocking the key heads out, on held-out samples."""

import streamlit as st

from lesion.ui import frame

with frame.study("Knockout", "head") as results:
    if results.finding("knockout"):
        results.figures("knockout", "knockout_controls", "unrelated")
        results.folded("The five likeliest tokens, before and after", "knockout_tokens")
    if results.finding("circuit", "How few heads are enough?"):
        results.figure("smallest_set")
        with st.expander("The heads in the set"):
            st.dataframe(results.tables["circuit_heads"], hide_index=True, width="content")
