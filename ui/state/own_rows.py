"""The rows of the file or the template that is on Own data. Every page that shows them reads them here."""

from collections.abc import Callable
from importlib.resources import files as packaged
from typing import Any, NamedTuple

import streamlit as st

from lesion.core.data import sources
from lesion.core.data.reading.layouts import PAIRS, WORDS, Layout
from lesion.core.data.reading.rows import Rows
from lesion.core.data.templates import slots
from lesion.core.errors import LesionError
from lesion.core.methods.metrics import metric_of
from lesion.core.tasks.pairs.reading import pair_data
from lesion.core.tasks.prompts import reading as prompts
from lesion.core.tasks.typos.reading import typo_data
from lesion.ui.state import kept, typed_prompts
from lesion.ui.state.tasks import holds_out
from lesion.ui.state.view import Upload, View


class Source(NamedTuple):
    """A kind of data on Own data. One that has a panel of its own needs only the first two fields."""

    title: str
    study: str
    about: str = ""
    example: str = ""
    layout: Layout = PAIRS
    #: From the rows to the settings that hold them.
    data_of: Callable[[Rows], dict[str, Any]] = pair_data


SOURCES = {
    "pairs": Source(
        "Pairs file",
        "pairs",
        "Columns `prompt`, `counterfactual`, `answer` and, for a difference, `wrong_answer`. An answer may be a list, "
        "of which any member counts.",
        "pairs.csv",
    ),
    "prompts": Source(
        "Prompts with answers",
        "prompts",
        "These test units that you have already chosen, and need no counterfactuals. Type them, or give a file with "
        "the columns `prompt` and `answer`.",
        "pairs.csv",
        prompts.LAYOUT,
        prompts.prompt_data,
    ),
    "template": Source(
        "Template",
        "pairs",
        "A prompt, a counterfactual and an answer with `{slots}`, and the values of each slot.",
        "template.toml",
    ),
    "words": Source(
        "For typos",
        "typos",
        "Columns `word` and `definition`; or any `prompt` and `answer`, with your own `misspelt` prompts if you like.",
        "words.csv",
        WORDS,
        typo_data,
    ),
    "texts": Source("Two sets of texts", "direction"),
    "habit": Source("A habit of replies", "replies"),
}


class Read(NamedTuple):
    """The rows or the reason why they cannot be read, and the settings that hold them."""

    found: Rows | LesionError | None = None
    data: dict[str, Any] = {}  # noqa: RUF012


def example(source: str) -> Upload:
    name = SOURCES[source].example
    return Upload(name, packaged("lesion.core.data").joinpath("examples", name).read_bytes())


def upload_of(view: View) -> Upload | None:
    """Return the file that Own data shows. Until the user types a template, that is the example."""
    if view.source == "template" and "template" not in view.uploads:
        return example("template")._replace(name="the example template")
    return view.uploads.get(view.source) if SOURCES[view.source].example else None


def layout_of(view: View) -> Layout:
    layout, metric = SOURCES[view.source].layout, metric_of(view.settings.get("metric", "logprob"))
    return layout.allowing("answer") if layout == PAIRS and metric.needs == "nothing" else layout


@st.cache_resource(show_spinner="Reading the file", max_entries=4)
def _read(_upload: Upload, _layout: Layout, key: object, source: str, count: int, **how: Any) -> Read:
    named: dict[str, Any] = _upload._asdict() | {"columns": dict(_upload.columns)}
    name, data = named.pop("name"), named.pop("data")
    try:
        if source == "template":
            found = slots.expand(data, count, **how)
        elif name == typed_prompts.NAME:
            found = sources.load(typed_prompts.records(_upload), _layout, **how)
        elif _layout == WORDS:
            found = sources.load_for_typos(data, seed=how["seed"], **named)
        else:
            found = sources.load(data, _layout, **named, **how)
        return Read(found, SOURCES[source].data_of(found) | {"source": name})
    except LesionError as error:
        return Read(error)


def read(view: View) -> Read:
    """Read the file of a view that has no stored run open."""
    if (upload := upload_of(view)) is None:
        return Read()
    layout = layout_of(view)
    given = upload, layout, (kept.described(upload), layout.name, layout.optional), view.source, view.count
    prefill = view.reply_start if view.settings.get("chat") else ""
    how = {"seed": view.settings.get("seed", 0), "prefill": prefill or None}
    whole = _read(*given, hold_out=False, **how)
    # Counterfactuals that Lesion draws must come from their own half, if there are to be halves.
    drawn = view.source == "template" or upload.pair_rows
    if drawn and isinstance(whole.found, Rows) and holds_out(len(whole.found.rows), view.settings):
        return _read(*given, hold_out=True, **how)
    return whole
