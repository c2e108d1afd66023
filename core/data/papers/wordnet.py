"""Words with their definitions, and example sentences, from Princeton WordNet, through NLTK."""

import io
import os
import re
import threading
import warnings
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import nltk
from nltk.corpus.reader.wordnet import WordNetCorpusReader

from lesion.core.data.papers.words import Word
from lesion.core.errors import LesionError

SYSTEM_FOLDERS = ("/usr/share/wordnet", "/usr/local/WordNet-3.0/dict")
_READING = threading.Lock()  # NLTK's reader is not thread-safe


class _Reader(WordNetCorpusReader):
    """Reads a bare WordNet folder too. Those lack `lexnames`, whose names we never use."""

    def open(self, file: str) -> Any:
        if file == "lexnames":
            return io.StringIO("".join(f"{n:02d}\tfile{n}\t0\n" for n in range(45)))
        return super().open(file)

    def map_wn(self, version: str = "wordnet") -> None:
        return None


def _nltk_copy() -> Any:
    for name in ("corpora/wordnet", "corpora/wordnet.zip/wordnet/"):
        try:
            return nltk.data.find(name)
        except LookupError:
            continue
    return None


def _installed() -> Any:
    if found := _nltk_copy():
        return found
    for folder in filter(None, (os.environ.get("WNSEARCHDIR"), *SYSTEM_FOLDERS)):
        if (Path(folder) / "data.noun").is_file():
            nltk.data.path.append(folder)  # NLTK refuses to read outside these
            return nltk.data.FileSystemPathPointer(folder)
    return None


@cache
def is_installed() -> bool:
    return _installed() is not None


def _locate() -> Any:
    if found := _installed():
        return found
    try:
        nltk.download("wordnet", quiet=True, raise_on_error=True)
    except (OSError, ValueError):
        pass  # told below, with the remedy
    else:
        if found := _nltk_copy():
            return found
    raise LesionError(
        "WordNet is not on this machine and could not be downloaded. Run `python -m nltk.downloader wordnet` "
        "with a network, install Debian's wordnet-base, or use what comes with Lesion."
    )


@cache
def wordnet_words() -> list[Word]:
    """Each synset's first lemma, if it is all lower-case letters, with its gloss less the examples.

    A pair is familiar if WordNet's tagged texts saw that sense and the word has at most two.
    """
    with _READING, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the multilingual data, which we do not load
        reader = _Reader(_locate(), None)
        with reader.open("cntlist.rev") as counts:
            seen = {line.split()[0] for line in counts}
        senses: Counter[str] = Counter()
        pairs = []
        for synset in reader.all_synsets():
            senses.update(name.lower() for name in synset.lemma_names())
            lemma = synset.lemmas()[0]
            if re.fullmatch("[a-z]+", lemma.name()):
                pairs.append((lemma.name(), synset.definition().strip("; "), lemma.key() in seen))
    return [Word(word, gloss, tagged and senses[word] <= 2) for word, gloss, tagged in pairs if gloss]


def example_sentences() -> list[str]:
    """Return WordNet's examples of use that have at least six words, in order."""
    found = set()
    with _READING:
        root = _locate()
        for part in ("noun", "verb", "adj", "adv"):  # NLTK's reader would first spend seconds on its index
            with root.join(f"data.{part}").open() as file:
                found |= set(re.findall(r'; "([^"\n]+)"', file.read().decode()))
    return sorted(text.strip() for text in found if len(text.split()) >= 6)
