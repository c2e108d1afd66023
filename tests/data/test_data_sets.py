"""The shapes of the field's data sets, however they were saved. The rows in fixtures/shapes are model-written."""

import io
import json
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lesion.core import LesionError
from lesion.core.data import sources
from lesion.core.data.reading.layouts import PROMPTS, WORDS

SHAPES = Path(__file__).parents[1] / "fixtures/shapes"


def objects(name):
    text = (SHAPES / name).read_text()
    return list(map(json.loads, text.splitlines())) if name.endswith("jsonl") else json.loads(text)


def parquet(rows):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file)
    return file.getvalue()


def workbook(rows):
    file = io.BytesIO()
    pd.DataFrame(rows).to_excel(file)
    return file.getvalue()


SAVED = {
    "json": lambda rows: json.dumps(rows).encode(),
    "json lines": lambda rows: "\n".join(map(json.dumps, rows)).encode(),
    "parquet": parquet,
    "dicts": lambda rows: rows,
    "frame": lambda rows: pd.read_parquet(io.BytesIO(parquet(rows))),
    "csv": lambda rows: pd.DataFrame(rows).to_csv().encode(),
    "csv of arrays": lambda rows: pd.read_parquet(io.BytesIO(parquet(rows))).to_csv().encode(),
    "flattened csv": lambda rows: pd.json_normalize(rows).to_csv().encode(),
    "xlsx": workbook,
}
saved = pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)


def said(found):
    return " ".join(found.notes)


def spanned(found, row):
    prompt, counterfactual, *_ = found.rows[row]
    return {name: (prompt[a:b], counterfactual[c:d]) for name, a, b, c, d in found.spans[row]}


@saved
def test_a_subject_fills_its_slot_and_is_a_position(save):
    data = save(objects("subject-slot.json"))
    for seed in range(5):
        found = sources.load(data, pair_rows=True, seed=seed)
        assert found.rows[0] == (
            "The Nile flows into the sea in",
            "The Thames flows into the sea in",
            "Egypt",
            "Peru",
        )
    assert found.rows[2][0] == "Sushi is to Japan as paella is to"
    assert spanned(found, 0) == {"subject": ("The Nile", "The Thames")}
    assert spanned(found, 2)["subject"] in (("paella", "The Nile"), ("paella", "The Thames"))
    named = {"prompt": "requested_rewrite.prompt", "answer": "requested_rewrite.target_new.str"}
    row = sources.load(data, pair_rows=True, columns=named).rows[0]
    assert (row[0], *row[2:]) == ("The Nile flows into the sea in", "Peru", "Chile")
    assert sources.load_for_typos(data).rows[0] == ("The Nile flows into the sea in", "Egypt", "")
    with pytest.raises(LesionError, match=r"Which is the counterfactual\? .*‹pair_rows=True›"):
        sources.load(data)


def test_facts_that_are_flat_or_listed_and_slots_with_no_subject():
    cases = objects("subject-slot.json")
    facts, expected = [case["requested_rewrite"] for case in cases], sources.load(cases, pair_rows=True).rows
    assert sources.load(facts, pair_rows=True).rows == expected
    assert sources.load(json.dumps({"requested_rewrite": facts}).encode(), pair_rows=True).rows == expected
    row = {"prompt": "{subject} is in", "counterfactual": "{} is near", "answer": "x"}
    assert sources.load([row | {"subject": "A", "subject2": "B"}]).rows == (
        ("A is in", "B is near", "x", ""),
    )
    assert sources.load([row | {"subject": " A "}]).rows[0][0] == "A is in"
    literal = sources.load([row])
    assert literal.rows[0][0] == "{subject} is in" and "add a column subject" in said(literal)
    with pytest.raises(LesionError, match="row 1, column prompt: it has a slot for a subject"):
        sources.load([row | {"subject": ""}])


def test_a_relation_says_which_template_it_took():
    path, relation = SHAPES / "relation.json", objects("relation.json")
    found = sources.load(path, pair_rows=True)
    assert found.rows[0][::2] == ("The sound that a dog makes is a", "bark")
    assert "the template 'The sound that a {} makes is a'" in said(found)
    assert "‹columns={'prompt': 'prompt_templates.2'}›" in " ".join(found.hints)
    other = sources.load(path, pair_rows=True, columns={"prompt": "prompt_templates.2"})
    assert other.rows[0][0] == "You can hear a dog"
    assert sources.load(relation, pair_rows=True).rows == found.rows
    second = relation | {"prompt_templates": ["A {} will"]}
    for form in ("json", "json lines", "parquet"):
        rows = sources.load(SAVED[form]([relation, second]), pair_rows=True).rows
        assert [row[0][:2] + row[1][:2] for row in rows] == ["ThTh"] * 3 + ["A A "] * 3


def test_parquet_is_a_table_with_dotted_names_for_nested_columns():
    row = ("The opposite of tall is", "The opposite of wet is", " short", "")
    assert sources.load(SHAPES / "pairs.parquet").rows[0] == row
    nested = [{"prompt": "a", "flip": {"prompt": "b"}, "meta": {"names": {"io": "007"}}, "image": b"\xff"}]
    columns = {"counterfactual": "flip.prompt", "answer": "meta.names.io"}
    for form in ("parquet", "frame", "csv"):
        assert sources.load(SAVED[form](nested), columns=columns).rows == (("a", "b", "007", ""),)
    with pytest.raises(LesionError, match="Parquet file cannot be read"):
        sources.load((SHAPES / "pairs.parquet").read_bytes()[:-100])


@saved
def test_spans_are_joined_and_named(save):
    found = sources.load(save(objects("spans.json")))
    texts = (f"<|endoftext|>The {subject} near the ovens" for subject in ("baker", "bakers"))
    assert found.rows[0] == (*texts, " is", " are")
    assert spanned(found, 0)["span 3"] == (" baker", " bakers")
    assert spanned(found, 1)["span 5"] == (" hangar", " hangar")


def test_what_is_no_list_of_spans_is_not_joined():
    row = {"base": ["The", "", " dog"], "src": ["The", " big", " cat"], "base_label": "x"}
    assert list(spanned(sources.load([row]), 0)) == ["span 1", "span 3"]
    lists = {"prompt": "['a', 'b']", "counterfactual": "['a', 'c']", "answer": "x"}
    assert sources.load([lists]).rows[0][:2] == ("['a', 'b']", "['a', 'c']")
    spaced = lists | {"prompt": "['a', ' b']", "counterfactual": "['a', ' c']"}
    assert sources.load([spaced], lists_as_text=True).rows[0][0] == "['a', ' b']"
    with pytest.raises(LesionError, match="column prompt: it holds a list"):
        sources.load([row | {"base": ["The dog", "A dog"]}])
    origins = [{"prompt": prompt, "src": "the web", "answer": prompt} for prompt in "ab"]
    assert sources.load(origins, pair_rows=True).rows[0][:2] == ("a", "b")


def messages(*turns):
    return [{"role": role, "content": content} for role, content in turns]


@saved
def test_the_last_turns_of_a_chat_are_prompt_and_answer(save):
    found = sources.load(save(objects("messages.jsonl")), pair_rows=True)
    lemon, grass = (f"In one word, what colour is {what}?" for what in ("a ripe lemon", "fresh grass"))
    assert found.rows[0] == (lemon, grass, "Yellow", "Green")
    assert found.chats == ((((), ""), ((), "")),) * 2
    earlier = [
        (("system", "Be brief."), ("user", f"I'm {name}"), ("assistant", "Hi")) for name in ("Al", "Bo")
    ]
    rows = [
        {"messages": messages(*turns, ("user", "Who am I?"), ("assistant", name)), "label": 1}
        for turns, name in zip(earlier, ("Al", "Bo"), strict=True)
    ]
    found = sources.load(save(rows), pair_rows=True, prefill="You are")
    assert found.rows[0] == ("Who am I?", "Who am I?", "Al", "Bo")
    assert found.chats[0] == ((earlier[0], "You are"), (earlier[1], "You are"))


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "x"}]},
        {"prompt": messages(("user", "a")), "completion": messages(("assistant", "x"))},
        {"messages": messages(("user", [{"type": "text", "text": "a"}])), "answer": "x"},
        {"prompt": "the first message", "messages": messages(("user", "a"), ("assistant", "x"))},
    ],
)
def test_other_spellings_of_a_chat(row):
    for other in ({"counterfactual": "b"}, {"counterfactual_messages": messages(("user", "b"))}):
        found = sources.load(json.dumps(row | other).encode())
        assert found.rows == (("a", "b", "x", ""),) and found.chats


@pytest.mark.parametrize(
    ("turns", "sentence"),
    [
        ([("assistant", "x")], "its last roles are 'assistant'; end it with user"),
        ([("user", "a")], "column answer: it is empty"),
        ([("user", "a"), ("assistant", None)], "message 2 is not plain text"),
    ],
)
def test_a_chat_with_nothing_to_ask_or_score_is_told_so(turns, sentence):
    with pytest.raises(LesionError, match=sentence):
        sources.load([{"messages": messages(*turns), "counterfactual": "b"}])


def test_a_column_of_messages_alone_needs_no_quotes_and_takes_no_plain_text():
    text = "\n".join(["messages", *(repr(row["messages"]) for row in objects("messages.jsonl"))])
    assert sources.load(text.encode(), pair_rows=True).rows[1][2:] == ("Green", "Yellow")
    with pytest.raises(LesionError, match="row 4, column prompt: it is no list of messages"):
        sources.load(f"{text}\nTotal".encode(), pair_rows=True)


def test_a_dictionary_as_one_object():
    found, entries = sources.load_for_typos(SHAPES / "dictionary.json"), objects("dictionary.json")
    assert (found.layout, found.rows) == (WORDS, tuple(entries.items()))
    assert "word from 'dictionary key'" in said(found)
    for other in (
        {word: [text] for word, text in entries.items()},
        {word: {"meaning": text, "part": "noun"} for word, text in entries.items()},
        {"word": list(entries), "definition": list(entries.values())},
        pd.DataFrame(found.rows, columns=["word", "definition"]).to_dict(),
    ):
        assert sources.load_for_typos(other).rows == found.rows
        assert sources.load_for_typos(json.dumps(other).encode()).rows == found.rows
    large = {f"w{n}": "a thing" for n in range(2000)} | {"word": "a unit of speech", "meaning": "a sense"}
    assert sources.load_for_typos(large).rows == tuple(large.items())
    assert sources.load_for_typos({"word": "cat", "definition": "a pet"}).rows == (("cat", "a pet"),)
    assert sources.load_for_typos({"prompt": "a", "answer": "b"}).layout == PROMPTS
    with pytest.raises(LesionError, match="Which is the"):
        sources.load_for_typos({"w": ["cat", "dog"], "d": ["a pet", "a friend"]})


def test_a_column_of_roles_keeps_the_halves():
    def load(*roles, **options):
        rows = [{"prompt": f"p{n}", "answer": f"a{n}", "Role": role} for n, role in enumerate(roles)]
        return sources.load(rows, pair_rows=True, **options)

    found = load("evaluate", "identify", "identify", "evaluate", hold_out=True)
    assert found.held_out == (True, False, False, True) and "2 of 4 are marked evaluate" in said(found)
    assert [row[1] for row in found.rows] == ["p3", "p2", "p1", "p0"]
    assert "does not divide the rows, because it holds 'nurse'" in said(load("identify", "nurse"))
    assert load("identify", "nurse").held_out == load("identify", "identify").held_out == ()
