"""The texts in which a unit's card looks for what excites it."""

from functools import cache
from typing import NamedTuple

from lesion.core.data.papers.arithmetic import unrelated_sentences
from lesion.core.data.papers.words import starter_words
from lesion.core.data.reading.texts import TextSource, name_of, read_texts
from lesion.core.seeds import rng

#: All of WordNet's sentences would take over half an hour on two cores, for the default model.
WORDNET_SENTENCES = 2000


class Corpus(NamedTuple):
    #: What a sentence calls it.
    name: str
    texts: tuple[str, ...]
    notes: tuple[str, ...] = ()


@cache
def _packaged() -> Corpus:
    texts = (
        *unrelated_sentences(),
        *(f"{word.word.capitalize()}: {word.definition}." for word in starter_words()),
    )
    return Corpus("Lesion's model-written sentences and definitions", texts)


@cache
def _from_wordnet() -> Corpus:
    from lesion.core.data.papers.wordnet import example_sentences

    every = example_sentences()
    chosen = rng(0, "sentences for cards").sample(every, min(WORDNET_SENTENCES, len(every)))
    note = f"These are a random {len(chosen):,} of WordNet's {len(every):,} example sentences of six words or more."
    return Corpus("WordNet's example sentences", tuple(chosen), (note,))


def corpus_of(source: TextSource | None, encoding: str | None = None) -> Corpus:
    """Return the user's own texts, or those of "wordnet" or "packaged".

    With no source they are WordNet's if it is on this machine, and else the packaged ones.
    """
    if source is None:
        from lesion.core.data.papers.wordnet import is_installed

        source = "wordnet" if is_installed() else "packaged"
    if isinstance(source, str) and source in ("wordnet", "packaged"):
        return _from_wordnet() if source == "wordnet" else _packaged()
    found = read_texts(source, "The texts", encoding=encoding)
    texts = tuple(dict.fromkeys(text for text, _ in found.rows))
    notes = list(found.notes)
    if repeats := len(found.rows) - len(texts):
        notes.append(f"Texts that repeat an earlier one were left out: {repeats:,}.")
    return Corpus(name_of(source) or "your texts", texts, tuple(notes))
