"""Showing text as the text that it is, never as markup."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from html import escape

import streamlit as st

from lesion.core.errors import LesionError
from lesion.core.model.units import Unit
from lesion.ui.state import fields

NOUNS = {"head": "head", "neuron": "neuron", "mlp": "MLP"}


def plain(text: str) -> str:
    """Markdown that reads as `text`.

    Streamlit makes emoji, icons and arrows after it has undone the escapes, so those get an invisible joiner.
    """
    text = re.sub(r":(?=[\w+/-]+:)|[-<>~](?=[->=]+(?!\S))", "\\g<0>\u2060", text)
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", text).replace("\n", "  \n")


def said(message: str) -> str:
    """Markdown for one of the library's messages, with each flag called what the app calls it."""
    return plain(re.sub(r"(?<![\w-])--[a-z-]+", lambda flag: fields.by_flag(flag[0]), message))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def units_counted(units: Collection[Unit]) -> str:
    """Such as "1 head", "2 MLPs" or, of mixed kinds, "3 units"."""
    kinds = {unit.kind for unit in units}
    return counted(len(units), NOUNS[kinds.pop()] if len(kinds) == 1 else "unit")


def units_named(units: Collection[Unit], most: int = 8) -> str:
    names = ", ".join(map(str, sorted(units)[:most]))
    return names if len(units) <= most else f"{names} and {len(units) - most:,} more"


def finding(sentence: str) -> None:
    st.html(f'<p class="finding">{escape(sentence)}</p>')


def token(label: str, marked: bool = False, attributes: str = "") -> str:
    return f'<span class="{"token marked" if marked else "token"}"{attributes}>{escape(label)}</span>'


def strip(
    name: str,
    labels: Sequence[str],
    marked: Collection[int] = (),
    shades: Sequence[float] = (),
    limit: float = 1,
) -> str:
    """HTML for a row of tokens: outlined where `marked`, and shaded blue above zero and red below."""
    tokens = []
    for position, label in enumerate(labels):
        shading = ""
        if len(shades):
            shade = shades[position]
            colour = "33, 130, 200" if shade > 0 else "214, 70, 50"
            shading = (
                f' title="{shade:.3f}" style="background: rgba({colour}, '
                f'{0.8 * min(abs(shade) / (limit or 1), 1):.2f})"'
            )
        tokens.append(token(label, position in marked, shading))
    heading = f"<b>{escape(name)}</b>" if name else ""
    return f'<div class="strip">{heading}<span>{"".join(tokens)}</span></div>'


@contextmanager
def explained() -> Iterator[None]:
    """Show a user's error as a sentence in the place of what failed."""
    try:
        yield
    except LesionError as error:
        st.error(said(str(error)))
