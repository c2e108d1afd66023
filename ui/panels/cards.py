"""A unit's card, which is the same wherever the unit is clicked."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import streamlit as st

from lesion.core.data.corpus import WORDNET_SENTENCES, Corpus, corpus_of
from lesion.core.data.reading.decoding import MAX_BYTES
from lesion.core.data.reading.texts import NamedBytes
from lesion.core.inspect import card_words
from lesion.core.inspect.card_words import Card
from lesion.core.model.sizes import Size
from lesion.core.model.spec import ModelSpec
from lesion.core.model.units import Unit
from lesion.core.requests import cost
from lesion.ui import work
from lesion.ui.state import resources, session
from lesion.ui.state.view import Upload, View
from lesion.ui.widgets import controls, text

_SOURCES = {
    "": "automatic",
    "wordnet": f"{WORDNET_SENTENCES:,} WordNet sentences",
    "packaged": "the packaged texts",
    "own": "your own file",
}
#: How many tokens are shown before and after the marked one.
_BEFORE, _AFTER = 24, 6


class _Texts(NamedTuple):
    """Which texts were chosen. Reading them can take seconds, which a click must not wait for."""

    source: str
    upload: Upload | None = None


@lru_cache(maxsize=4)
def _corpus(texts: _Texts) -> Corpus:
    return corpus_of(NamedBytes(*texts.upload[:2]) if texts.upload else texts.source or None)


def _chosen_texts(view: View) -> _Texts | None:
    """Draw the choice of texts, and return it unless a file is still to come."""
    controls.select("Look for examples in", "texts", _SOURCES, view.texts, width=260)
    if view.texts != "own":
        return _Texts(view.texts)

    def keep(view: View, file: Any) -> View:
        return view.with_upload("card", Upload(file.name, file.getvalue()))

    label = "One text on each line, or a table with a column text"
    controls.upload(label, "texts-file", keep, max_upload_size=MAX_BYTES // 10**6)
    return _Texts("own", view.uploads["card"]) if "card" in view.uploads else None


def _steps(model: Any, unit: Unit, corpus: Corpus, asked: bool) -> Iterator[Card | float | None]:
    """Yield the share of the texts that has been read, and at last the card. Unless `asked`, read none."""
    from lesion.core.requests import cards

    store = resources.store()
    if (state := cards.stored_survey(model, corpus, store)) is None and asked:
        for step in cards.surveying(model, corpus, store):
            yield step[0] / len(corpus.texts)
        state = step[1]
    yield None if state is None else cards.card(model, unit, corpus, state, store)


def _offer(spec: ModelSpec, corpus: Corpus, key: object) -> None:
    price, tab = [], session.session()
    if isinstance(size := resources.size(spec.name), Size):
        operations = 2 * size.parameters * sum(map(len, corpus.texts)) / 4
        price.append(f"about {cost.duration(operations / cost.machine_rate(spec.device))}")
    price += [f"downloads {download}"] if (download := work.download(spec.name, spec.revision)) else []
    label = f"Read {len(corpus.texts):,} texts for its card" + (f" ({', '.join(price)})" if price else "")
    event = session.doing(lambda: tab.surveyed.add(key), work.agreeing(spec.name))
    controls.button(
        label, event, key="survey", help="That is done once for each model, and serves all of its units."
    )


def _example(example: dict[str, Any], limit: float) -> str:
    at = example["position"]
    part = slice(max(0, at - _BEFORE), at + 1 + _AFTER)
    shades = example.get("attention") or [0, *example["activations"][1:]]
    tokens = example["tokens"][part]
    return text.strip(
        f"{example['activation']:.2f}".replace("-", "−"),
        [("…" if part.start else "") + tokens[0], *tokens[1:]],
        [at - part.start],
        shades[part],
        1 if "attention" in example else limit,
    )


def _show(card: Card) -> None:
    st.html(
        "".join(
            text.strip(name.capitalize(), card_words.tokens_of(card, name))
            for name in ("promotes", "suppresses")
        )
    )
    st.caption(card_words.DIRECT_PATH)
    text.evidence(list(filter(None, [card_words.scores_sentence(card)])))
    limit = max(abs(example["activation"]) for example in card["examples"])
    for group, heading in card_words.GROUPS.items():
        if strips := [_example(example, limit) for example in card["examples"] if example["group"] == group]:
            st.html(f'<p class="evidence"><b>{heading}</b></p>{"".join(strips)}')
    shading = (
        "Blue shows where the head looks from there."
        if "scores" in card
        else "Blue is positive, and red negative."
    )
    st.caption(
        text.plain(
            f"The number is its activation on the outlined token. {shading} {card_words.source_sentence(card)}"
        )
    )


def draw(spec: ModelSpec, unit: Unit) -> None:
    place = st.container(key="card", gap="xsmall")
    if (texts := _chosen_texts(session.view())) is None:
        work.drop("card")
        return
    key, models = (spec, texts), resources.models()
    asked = key in session.session().surveyed
    with place:
        if not work.allowed(spec):
            _offer(spec, _corpus(texts), key)
            return
        job = work.run_in_background(
            "card",
            spec,
            (key, unit, asked),
            lambda: _steps(models.get(spec), unit, _corpus(texts), asked),
            "accuracy",
        )
        active, found = job.active, job.value
        if job.error:
            work.failed(job, "card")
        elif isinstance(found, dict):
            _show(found)
            st.caption(text.plain(f"This card is of {work.model_words(spec)}."))
        elif not active:
            _offer(spec, _corpus(texts), key)
        else:
            st.progress(
                found or 0.0, work.doing(spec, "Reading the texts" if asked else "Looking for its card")
            )
