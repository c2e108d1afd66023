"""Ablating the typo units, on held-out words."""

import streamlit as st

from lesion.ui import frame

with frame.study("Ablation", "head", "neuron") as results:
    if results.finding("ablation"):
        results.figures("ablation", "ablation_tests")
        st.header("Is that specific to typos, and is the choice stable?")
        results.figures("specificity", "stability")
