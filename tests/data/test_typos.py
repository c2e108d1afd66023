import random
from collections import Counter

import pytest
import scipy.stats
import tiny
from hypothesis import given
from hypothesis import strategies as st

from lesion.core import LesionError
from lesion.core.data.holdout import choose_part
from lesion.core.data.papers import typo_kinds, wordnet
from lesion.core.data.papers.splits import random_cut
from lesion.core.data.papers.typos import Question
from lesion.core.data.papers.words import DEFAULT_PROMPT, Word, starter_words
from lesion.core.model.tokens import Tokens

VOCABULARY = [
    "animal",
    "large",
    "that",
    "with",
    "a",
    "Größe",
    "雪山",
    "🦉",
    "naïve",
    "it's",
    "x-ray",
    "42",
    "(tail)",
]
DEFINITIONS = st.lists(st.sampled_from(VOCABULARY), max_size=7).map(lambda words: " ".join([*words, "farm"]))


def spelt(tokens, ids):
    return b"".join(map(tokens.piece, ids))


@given(DEFINITIONS, st.sampled_from(typo_kinds.TYPO_KINDS), st.integers(1, 16), st.integers(0, 99))
def test_the_three_inputs_align_and_only_the_spans_are_marked(tokens, definition, kind, count, seed):
    question = Question(tokens, DEFAULT_PROMPT, Word("dog", definition))
    weights = [random.Random(seed + n).random() for n in range(len(question.ids))]
    inputs = question.with_typos(weights, count, kind, seed)
    chosen = sorted(question.candidates(kind), key=lambda position: -weights[position])[:count]
    if inputs is None:  # a token of one letter cannot be cut in two, as its typo may be
        assert any(len(tokens.piece(question.ids[position]).strip()) <= 2 for position in chosen)
        return
    assert spelt(tokens, inputs.split) == spelt(tokens, inputs.clean) != spelt(tokens, inputs.typo)
    assert len(inputs.split) == len(inputs.typo)
    typed = spelt(tokens, inputs.typo[len(tokens.opening) :]).decode().removeprefix(" ")
    assert tokens.encode(typed) == inputs.typo

    assert set(chosen) <= set(inputs.marked("clean"))
    unmarked = [
        [t for n, t in enumerate(inputs.ids(name)) if n not in inputs.marked(name)]
        for name in ("clean", "typo", "split")
    ]
    assert unmarked[0] == unmarked[1] == unmarked[2]
    assert inputs.marked("typo") == inputs.marked("split")
    assert inputs.marked("typo")[-1] == len(inputs.typo) - 1
    for span in inputs.spans:
        clean = inputs.clean[span.clean_start : span.clean_end]
        assert any(span.clean_start <= position < span.clean_end for position in chosen)
        assert spelt(tokens, inputs.split[span.start : span.end]) == spelt(tokens, clean)
        assert spelt(tokens, inputs.typo[span.start : span.end]) != spelt(tokens, clean)
        if len(clean) > 1:  # the smallest stretch: it could not have begun later or ended sooner
            assert span.clean_start in chosen or inputs.typo[span.start] != clean[0]
            assert span.clean_end - 1 in chosen or inputs.typo[span.end - 1] != clean[-1]
    assert spelt(tokens, question.another_split(inputs, seed)) == spelt(tokens, inputs.clean)
    if kind == "insert":
        assert len(spelt(tokens, inputs.typo)) == len(spelt(tokens, inputs.clean)) + len(chosen)


def test_candidates_are_the_definitions_tokens_with_a_letter(tokens):
    question = Question(tokens, DEFAULT_PROMPT, Word("dog", "a farm, 42 animal"))
    assert "".join(text for _, text in question.candidates("insert").values()) == "a farm animal"


def test_a_tokenizer_that_alters_text_leaves_no_candidate():
    assert not Question(Tokens(tiny.word_level()), "a {definition} a", Word("a", "a a")).candidates("insert")


def test_each_kind_of_typo_does_what_it_says():
    made = {
        kind: {typo_kinds.misspell(" sea", kind, random.Random(n)) for n in range(3000)}
        for kind in typo_kinds.TYPO_KINDS
    }
    assert made["delete"] == {" ea", " sa", " se"}
    assert made["swap"] == {" esa", " sae"}
    assert {text[1] for text in made["neighbour"] if text.endswith("ea")} == set("adwezx")
    assert len(made["substitute"]) == 3 * 35
    assert len(made["insert"]) == 4 * 36 - 3
    assert all(text.startswith(" ") for text in made["insert"])


def test_every_cut_is_equally_likely():
    vocabulary = {piece: n for n, piece in enumerate([b"a", b"aa", b"aaa", b"aaaa"])}
    generator = random.Random(0)
    cuts = Counter(random_cut(b"a" * 7, 3, vocabulary, generator) for _ in range(3000))
    assert len(cuts) == 12
    assert scipy.stats.chisquare(list(cuts.values())).pvalue > 0.001
    assert random_cut(b"aa", 3, vocabulary, generator) is None
    assert len(random_cut(b"a" * 200, 100, vocabulary, generator)) == 100  # too many to enumerate


@given(st.lists(st.sampled_from("abcdefgh"), min_size=2), st.integers(1, 9))
def test_no_group_is_in_both_parts(groups, size):
    chosen = choose_part(groups, size, 0)
    parts = [
        {group for group, pick in zip(groups, chosen, strict=True) if pick == side} for side in (True, False)
    ]
    assert sum(chosen) <= size
    assert not parts[0] & parts[1]


def test_the_starter_list_has_500_words_and_none_can_be_copied():
    words = starter_words()
    assert len({word.word for word in words}) == len(words) >= 500
    assert [word for word in words if word.copyable or not word.definition] == []


@pytest.mark.slow
def test_wordnet(lacking):
    try:
        words = wordnet.wordnet_words()
    except LesionError as error:
        lacking(str(error))
    assert 69_000 < len(words) < 73_000
    assert all(word.word.isascii() and word.word.isalpha() and word.word.islower() for word in words)
    assert sum('"' in word.definition for word in words) < 100  # examples go, bar those with an odd quote
    assert any(word.word == "cygnet" and "swan" in word.definition for word in words)
    assert 2000 < sum(word.familiar for word in words) < 10_000


def test_without_wordnet_the_message_has_the_remedy(monkeypatch):
    def offline(*args, **kwargs):
        raise ValueError("no network")

    monkeypatch.setattr(wordnet, "_nltk_copy", lambda: None)
    monkeypatch.setattr(wordnet, "SYSTEM_FOLDERS", ())
    monkeypatch.setattr(wordnet.nltk, "download", offline)
    monkeypatch.delenv("WNSEARCHDIR", raising=False)
    with pytest.raises(LesionError, match="wordnet-base"):
        wordnet._locate()
