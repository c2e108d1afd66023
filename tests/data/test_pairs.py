"""From rows to tokens: where each side ends, what the run says of it, and the start of a chat's reply."""

from types import SimpleNamespace

import pytest
import tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig

from lesion.core import LesionError
from lesion.core.data import sources
from lesion.core.data.pairs import pair_notes, tokenise_pairs
from lesion.core.data.positions import named_positions
from lesion.core.data.templates import builtin, slots
from lesion.core.model.chat import ChatTemplate
from lesion.core.model.tokens import Tokens

CAPITALS = b"""
prompt = "What is the capital of {country.name}?"
counterfactual = "What is the capital of {country2.name}?"
answer = "{country.capital}"
wrong_answer = "{country2.capital}"
[slots]
country = [
    { name = "France", capital = "Paris", people = "French" },
    { name = "Japan", capital = "Tokyo", people = "Japanese" },
]
"""
FRANCE, JAPAN = "What is the capital of France?", "What is the capital of Japan?"


@pytest.fixture(scope="module")
def years():
    """A vocabulary that has ` 1860` as one token and ` 1660` as two, as GPT-2's does."""
    merges = [("Ġ", "1"), ("Ġ1", "8"), ("Ġ1", "6"), ("6", "0"), ("2", "0"), ("Ġ18", "60")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges), "<s>"]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return Tokens(backend, bos=len(pieces) - 1)


@pytest.fixture(scope="module")
def chat():
    tokenizer = tiny.chat_tokenizer()
    return Tokens(tokenizer.backend_tokenizer, ChatTemplate(tokenizer)).framed(chat=True)


def tokenised(tokens, *rows, chats=(), size=None):
    config = LlamaConfig(vocab_size=size or tokens.size)
    info = SimpleNamespace(tokens=tokens, config=config, shape=SimpleNamespace(context=999))
    return tokenise_pairs(info, rows, range(2, len(rows) + 2), True, chats=chats)


def texts(tokens, pair):
    return tuple(map(tokens.decode, (pair.prompt, pair.counterfactual, pair.answer)))


@pytest.mark.parametrize(
    ("row", "expected", "said"),
    [
        (
            ("From 1841 to 18", "From 1601 to 16", "60", ""),
            ("From 1841 to 18", "From 1601 to 16", "60"),
            "'60' is scored after the token ' 18'",
        ),
        (("From 1641 to 16", "From 1801 to 18", "60", ""), ("From 1641 to 16", "From 1801 to 18", "60"), ""),
        (
            ("From 1841 to 18", "From 1801 to 18", "60", ""),
            ("From 1841 to", "From 1801 to", " 1860"),
            "both cut back to before it. In row 2 they lose '18', and the answer is ' 1860'",
        ),
        (
            ("From 1841 to 18", "From 1801 to 18", "60", "20"),
            ("From 1841 to 18", "From 1801 to 18", "60"),
            "Nothing was cut",
        ),
        (("From 1 to ", "From 2 to", "18", ""), ("From 1 to", "From 2 to", " 18"), ""),
        (("From 1 to", "From 2 to ", ("18", "16"), ""), ("From 1 to", "From 2 to", " 18"), ""),
    ],
)
def test_both_sides_end_at_the_same_place_and_a_cut_is_said(years, row, expected, said):
    rows = tokenised(years, row)
    assert texts(years, rows[0].pair) == expected
    assert [said in note for note in pair_notes(years, rows)] == [True] * bool(said)


def test_digits_that_run_together_are_said_but_not_a_year_that_goes_on(years):
    (note,) = pair_notes(years, tokenised(years, ("So 25 plus 4", "So 25 plus 3", "9", "")))
    assert "“…So 25 plus 49”" in note
    rows = builtin.TEMPLATES["greater-than"].rows(400).rows
    lone = [row for row in rows if row[2] == "99"]
    assert lone
    tokens = Tokens(tiny.byte_level())
    assert pair_notes(tokens, tokenised(tokens, *((*row[:3], "") for row in (*lone, *rows[:3])))) == []


def test_pairs_that_differ_in_the_attention_sink_are_told_of_bos(years):
    row = ("France is in", "Japan is in", "Europe", "")
    (note,) = pair_notes(years, tokenised(years, row))
    assert "very first token" in note and "‹bos=True›" in note
    opened = years.framed(bos=True)
    assert pair_notes(opened, tokenised(opened, row)) == []


@pytest.mark.parametrize("column", range(4))
@pytest.mark.parametrize("as_id", [False, True])
def test_a_token_that_the_model_has_no_row_for_is_named(chat, column, as_id):
    plain, row = chat.framed(), ["a dog", "a cat", "cow", "pig"]
    row[column] = plain.size - 1 if as_id and column > 1 else "<|end|>"
    assert tokenised(plain, tuple(row))
    with pytest.raises(LesionError, match=r"row 2: the token '<\|end\|>' \(id \d+\) is in the tokenizer"):
        tokenised(plain, tuple(row), size=plain.size - 1)


@pytest.mark.parametrize("as_sets", [False, True])
def test_a_shared_start_about_the_prompt_is_never_added_to_the_counterfactual(chat, as_sets):
    def row(start):
        right, wrong = f"{start} Paris", f"{start} Tokyo"
        return FRANCE, JAPAN, (right, f"{start} PARIS") if as_sets else right, wrong

    with pytest.raises(LesionError, match=r"row 2: both answers begin.*'France'.*‹prefill›"):
        tokenised(chat, row("The capital of France is"))
    assert "The capital is" in chat.decode(tokenised(chat, row("The capital is"))[0].pair.counterfactual)


def test_a_shared_digit_is_no_repetition_of_an_operand():
    tokens = Tokens(tiny.byte_level())
    pair = tokenised(tokens, ("So 1 + 11 =", "So 4 + 11 =", "12", "15"))[0].pair
    assert texts(tokens, pair) == ("So 1 + 11 = 1", "So 4 + 11 = 1", "2")


@pytest.mark.parametrize("space", ["", " "])
def test_each_side_has_its_own_start_of_the_reply_and_its_slots_are_positions(chat, space):
    found = slots.expand(CAPITALS, 2, 0, prefill="The capital of {country} is" + space)
    n = [row[0] for row in found.rows].index(FRANCE)
    pair = tokenised(chat, *found.rows, chats=found.chats)[n].pair
    prompt, counterfactual, answer = texts(chat, pair)
    assert (prompt + answer).endswith(f"{FRANCE}<|end|>assistant: The capital of France is Paris")
    assert counterfactual == prompt.replace("France", "Japan")
    for position in named_positions(chat, pair, found.rows[n][:2], found.spans[n], found.chats[n]):
        if position.name.startswith("country.name"):
            before = chat.decode(pair.counterfactual[: position.counterfactual[-1] + 1])
            assert before.endswith("Japan") and before.count("Japan") == 1 + ("reply" in position.name)
    assert [span[0] for span in found.spans[n]] == ["country.name", "country.name in the reply"]
    with pytest.raises(LesionError, match=r"belong in a chat.*‹chat›"):
        tokenised(chat.framed(), *found.rows, chats=found.chats)


def starts(found):
    return [(ours[1], theirs[1]) for ours, theirs in found.chats]


def test_a_templates_prefill_follows_its_slots_and_leaves_its_pairs_as_they_were():
    own = b'prefill = "The {country.people} say"' + CAPITALS
    assert ("The French say", "The Japanese say") in starts(slots.expand(own, 2, 0))
    given = slots.expand(b'counterfactual_prefill = "In {country2.name}"\n' + own, 2, 0)
    assert ("The French say", "In Japan") in starts(given)
    replaced = slots.expand(own, 2, 0, prefill="It is")
    assert starts(replaced) == [("It is", "It is")] * 2 and "takes the place" in replaced.notes[0]
    years = builtin.TEMPLATES["greater-than"].rows(3, prefill="After {century}{start} comes")
    assert years.rows == builtin.TEMPLATES["greater-than"].rows(3).rows
    assert [other[8:] for _, other in starts(years)] == ["01 comes"] * 3
    with pytest.raises(LesionError, match=r"\{S\} stands for.*counterfactual_prefill"):
        builtin.TEMPLATES["ioi"].rows(3, prefill="{S} gave it to")


def test_a_files_prefill_takes_each_sides_own_columns():
    rows = [
        {"prompt": FRANCE, "answer": "Paris", "Country": "France", "what": "capital"},
        {"prompt": JAPAN, "answer": "Tokyo", "Country": "Japan", "what": "capital"},
    ]
    text, expected = "The {what} of {country} is", ("The capital of France is", "The capital of Japan is")
    assert starts(sources.load(rows, pair_rows=True, prefill=text)) == [expected, expected[::-1]]
    first = rows[0] | {"counterfactual": JAPAN}
    for table in (
        [first, rows[1] | {"counterfactual": FRANCE}],
        [first | {"country2": "Japan"}],
        [first | {"counterfactual_country": "Japan"}],
        [first | {"counterfactual_prefill": expected[1]}],
    ):
        assert starts(sources.load(table, prefill=text))[0] == expected
    columns = dict(zip(("prefill", "counterfactual_prefill"), expected, strict=True))
    assert starts(sources.load([first | columns])) == [expected]
    assert starts(sources.load([first | {"prefill": '{"city": {{x} "'}])) == [('{"city": {{x} "',) * 2]
    for table, options, remedy in (
        ([first], {"prefill": text}, r"row 1: .*\{country\} is not known.*counterfactual_country"),
        ([first], {"prefill": "{land}"}, r"row 1: .*\{land\} has no value"),
        ([first | {"prefill": expected[0]}], {}, "row 1: .*'France'.*counterfactual_prefill"),
    ):
        with pytest.raises(LesionError, match=remedy):
            sources.load(table, **options)


def test_another_models_bos_in_the_text_is_pointed_out(years):
    row = ("<|endoftext|>The baker", "<|endoftext|>The bakers", " is", "")
    (note,) = pair_notes(years, tokenised(years, row))
    assert "begins with <|endoftext|>, which is no token of this model" in note
    own = Tokens(tiny.byte_level(bos=True))
    assert pair_notes(own, tokenised(own, row)) == []


def test_earlier_turns_go_through_the_template_on_their_own_side(chat):
    def row(name):
        turns = [("user", f"I am a {name}"), ("assistant", "Hi"), ("user", "a"), ("assistant", name)]
        return {"messages": [{"role": role, "content": content} for role, content in turns]}

    found = sources.load([row("dog"), row("cat")], pair_rows=True)
    pair = tokenised(chat, *found.rows, chats=found.chats)[0].pair
    prompt, counterfactual, answer = texts(chat, pair)
    assert prompt.endswith("user: I am a dog<|end|>assistant: Hi<|end|>user: a<|end|>assistant:\n")
    assert (counterfactual, answer) == (prompt.replace("dog", "cat"), "dog")
    slot = named_positions(chat, pair, found.rows[0][:2], [("x", 0, 1, 0, 1)], found.chats[0])[1]
    assert chat.decode(pair.prompt[: slot.prompt[-1] + 1]).endswith("Hi<|end|>user: a")
