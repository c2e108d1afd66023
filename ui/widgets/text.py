"""Showing text as the text that it is, never as markup."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from html import escape

import streamlit as st

from lesion.core import glossary
from lesion.core.errors import LesionError
from lesion.core.model.changes import Change
from lesion.core.model.units import Unit
from lesion.core.stages.sentences import counted
from lesion.ui.state import fields, session

#: A command that a message tells the user to run. Any other backticks are the user's own text.
_COMMAND = re.compile(r"(`(?:lesion|hf|pip|ray|make|apt|apt-get) [^`\n]+`)")


def plain(text: str) -> str:
    """Markdown that reads as `text`.

    Streamlit makes emoji, icons and arrows after it has undone the escapes, so those get an invisible joiner.
    """
    text = re.sub(r":(?=[\w+/-]+:)|[-<>~](?=[->=]+(?!\S))", "\\g<0>\u2060", text)
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", text).replace("\n", "  \n")


def said(message: str) -> str:
    """Return Markdown for one of the library's messages, with each setting as its label and each command as code."""
    parts = _COMMAND.split(fields.with_labels(message))
    return "".join(part if place % 2 else plain(part) for place, part in enumerate(parts))


def units_counted(units: Collection[Unit]) -> str:
    """Return a count of units in words, such as "1 head", "2 MLPs" or, of mixed kinds, "3 units"."""
    nouns = {unit.noun for unit in units}
    return counted(len(units), nouns.pop() if len(nouns) == 1 else "unit")


def units_named(units: Collection[Unit], most: int = 8) -> str:
    names = ", ".join(map(str, sorted(units)[:most]))
    return names if len(units) <= most else f"{names} and {len(units) - most:,} more"


def members_named(change: Change, most: int = 8) -> str:
    """Return the names of a change's directions and units."""
    return ", ".join(filter(None, [*map(str, change.directions), units_named(change.units, most)]))


def _glossed(sentences: str) -> str:
    """HTML for some sentences, in which a term that is new on this page has its meaning as a tooltip."""
    seen, parts = session.session().glossed, []
    for piece, term in glossary.split_at_terms(fields.with_labels(sentences)):
        if term and term.name not in seen:
            seen.add(term.name)
            parts.append(f'<abbr title="{escape(term.meaning)}">{escape(piece)}</abbr>')
        else:
            parts.append(escape(piece))
    return "".join(parts)


def method(sentences: str) -> None:
    st.html(f'<p class="method">{_glossed(sentences)}</p>')


def finding(sentences: str) -> None:
    if sentences:
        st.html(f'<p class="finding">{_glossed(sentences)}</p>')


def evidence(paragraphs: Sequence[str]) -> None:
    if paragraphs:
        st.html("".join(f'<p class="evidence">{_glossed(paragraph)}</p>' for paragraph in paragraphs))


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
