"""The start page."""

import streamlit as st

from lesion.ui import frame, navigation
from lesion.ui.panels import start

with frame.page("app"):
    arithmetic, typos = st.columns(2, border=True)
    with arithmetic:
        start.card("arithmetic", "Which heads add two numbers?", "patch", "head")
    with typos:
        start.card("typos", "Which neurons respond to a typo?", "deltas", "neuron")
    with st.container(border=True):
        start.explanation_card()
    st.header("Ask your own question")
    st.caption("Pick another model or task in the sidebar, or:")
    for name, words, icon in (
        ("Playground", "Type any prompt, and look inside", ":material/edit:"),
        ("Own_data", "Run the same methods on your own prompts or words", ":material/upload:"),
    ):
        navigation.link(navigation.PAGES[name], words, icon)
