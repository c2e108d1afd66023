"""The card of one node of an explanation: what it does on this prompt, and the button that cuts it."""

import pandas as pd
import streamlit as st

from lesion.core.data.reading.cells import visible
from lesion.core.stages.sentences import with_kinds
from lesion.core.tasks.explain.retelling import about_node
from lesion.core.tasks.explain.roles import Role, roles_of
from lesion.core.tasks.explain.words import Words
from lesion.ui import work
from lesion.ui.panels import cards
from lesion.ui.panels.results import Results
from lesion.ui.state import session
from lesion.ui.widgets import controls, text

#: In a long prompt, a head's strip has this many of the tokens that it looks at most, and their neighbours.
_LOOKED_AT, _SHORT = 8, 30


def _looks(results: Results, role: Role, words: Words) -> None:
    if "looks" not in results.tables:
        return
    looks = results.tables["looks"]
    looks = looks[(looks["unit"] == role.row.unit) & (looks["position"] == role.node.position)]
    if looks.empty:
        return
    attention = looks.set_index("source")["attention"]
    marked = [] if pd.isna(role.row.reads_position) else [role.row.reads_position]
    near = {at + step for at in (*attention.nlargest(_LOOKED_AT).index, *marked) for step in (-1, 0, 1)}
    kept = [at for at in attention.index if len(attention) <= _SHORT or at in near]
    labels = [("…" if at and at - 1 not in kept else "") + visible(words.labels[at]) for at in kept]
    st.html(text.strip("Looks at", labels, [kept.index(at) for at in marked], attention[kept].tolist()))
    share = f" The outlined token has {role.row.reads_share:.0%} of its effect." if marked else ""
    st.caption(f"Blue is its attention on this prompt.{share}")


def draw(results: Results) -> bool:
    """Draw the card of the node that was clicked, and return whether there is one."""
    view, words = session.view(), Words.of(results.tables)
    role = next((role for role in roles_of(results.tables, words) if role.node == view.node), None)
    if role is None:
        return False
    node, name = role.node, with_kinds([role.node.unit])
    with st.container(key="node", gap="xsmall"):
        with st.container(horizontal=True, vertical_alignment="center", gap="xsmall"):
            st.html(f'<p class="headline">{name[0].upper()}{name[1:]}</p>')
            controls.button(
                "Put it back" if node in view.cuts else "Cut it",
                lambda view: view.replace(cuts=view.cuts ^ {node}),
                type="secondary" if node in view.cuts else "primary",
                key="cut-node",
            )
            controls.button("Close", lambda view: view.replace(node=None), type="tertiary", key="close-node")
        text.evidence([about_node(role, words, results.tables["answer"]["token"][0])])
        _looks(results, role, words)
        if role.row.writes:
            st.html(text.strip("Raises most", list(map(visible, role.row.writes.split(" ")))))
    return True


def on_other_texts(results: Results) -> None:
    """Offer the card of the open node's unit, which is the same on every page."""
    node = session.view().node
    fold = st.expander("What it does on other texts", key="fold-node", on_change="rerun")
    if node is None or not fold.open:
        work.drop("card")
        return
    with fold, text.explained():
        cards.draw(results.request.spec, node.unit)
