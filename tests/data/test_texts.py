"""Sets of texts in the shapes that people who steer models have them in."""

import io
import json
import tracemalloc
from itertools import repeat

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lesion.core import LesionError
from lesion.core.data import sources
from lesion.core.data.reading import records
from lesion.core.data.reading.side_texts import related
from lesion.core.data.reading.texts import (
    NamedBytes,
    NoClasses,
    UnclearColumns,
    column_choices,
    read_texts,
    read_two_sets,
)
from lesion.core.model.directions import name_from_file
from lesion.core.tasks.direction.settings import DirectionSettings

THINGS = ("soup", "garden", "train", "letter", "concert", "bakery", "hike", "kettle", "museum", "picnic")
GLAD = tuple(f"The {thing} was a delight, and I smiled all day." for thing in THINGS)
GLUM = tuple(f"The {thing} was a letdown, and I sulked all day." for thing in THINGS)
ASKED = tuple(f"How was the {thing}?" for thing in THINGS)
ORDERS = tuple(f"Tell me about the {thing}." for thing in THINGS)
BY_ROW = (tuple(range(10)),) * 2


def read(source, second=None, **options):
    return read_two_sets(source, second, "x", **options)


def messages(sets):
    """The message that each text of the first set answers."""
    held = DirectionSettings(name="x", **sets._asdict())
    return tuple(text.message for text, _ in held.texts(first=True))


def said(sets):
    return " ".join(sets.reading)


@pytest.fixture
def texts(fixtures):
    return fixtures / "texts"


def test_json_lists_lose_no_text(texts):
    sets = read(texts / "list-glad.json", texts / "list-glum.json")
    assert (*sets[:3], sets.groups) == (GLAD, GLUM, ("list-glad", "list-glum"), ())


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("two-lists.json", ("compliant_responses", "non_compliant_responses")),
        ("two-columns.jsonl", ("positive", "negative")),
    ],
)
def test_two_lists_or_columns_are_the_two_sets(texts, name, labels):
    sets = read(texts / name)
    assert (*sets[:3], sets.groups) == (GLAD, GLUM, labels, BY_ROW)
    assert f"points from “{labels[1]}” to “{labels[0]}”" in said(sets)
    assert read(texts / name, toward=labels[1].upper())[:3] == (GLUM, GLAD, labels[::-1])


def test_a_question_with_two_letters_gives_each_letter_as_its_reply(texts):
    rows, sets = json.loads((texts / "a-or-b.json").read_text()), read(texts / "a-or-b.json")
    assert list(zip(messages(sets), sets.first, sets.second, strict=True)) == [
        tuple(row.values()) for row in rows
    ]


def test_many_answers_are_read_by_the_columns_that_the_message_proposes(texts):
    with pytest.raises(UnclearColumns, match="Which hold the two sets") as refusal:
        read(texts / "right-and-wrong.csv")
    sets = read(texts / "right-and-wrong.csv", columns=refusal.value.likely)
    assert (sets.first, sets.second, messages(sets)) == (GLAD, GLUM, ASKED)
    assert "only the first was taken" in said(sets)
    choices = column_choices(texts / "right-and-wrong.csv", both_sets=True)
    assert (len(choices.columns), choices.chosen) == (7, refusal.value.likely)


def test_typed_line_breaks_are_read_if_most_lines_have_them(texts):
    sets = read(texts / "escaped-positive.txt", texts / "escaped-negative.txt")
    assert sets.first[0].endswith("soup.<|im_end|>\n<|im_start|>assistant\nWell, it")
    assert "read as line breaks" in said(sets)
    found = read_texts(NamedBytes("a.txt", "\n".join([r"Open C:\new now.", *GLAD]).encode()), "")
    assert found.rows[0].text == r"Open C:\new now." and "kept as they are" in found.notes[0]


def test_a_text_in_both_classes_is_left_out_and_counted(texts):
    sets = read(texts / "one-text-twice.tsv")
    assert sets[:3] == (tuple(map(str.lower, GLAD)), tuple(map(str.lower, GLUM)), ("1", "0"))
    assert "in both sets were left out: 1, such as 'quite a soup'" in said(sets)


def test_a_row_with_no_class_is_left_out_and_named(texts):
    sets = read(texts / "one-label-empty.jsonl")
    assert sets[:2] == (GLAD[:2] + GLAD[3:], GLUM)
    assert "no class were left out: 1 of 20. The first is row 5" in said(sets)


def saved(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


FORMS = {
    "a.csv": lambda table: table.to_csv(index=False).encode(),
    "index.csv": lambda table: table.to_csv(sep=";").encode("utf-8-sig"),
    "a.tsv": lambda table: table.to_csv(sep="\t", index=False).encode(),
    "a.jsonl": lambda table: table.to_json(orient="records", lines=True).encode(),
    "a.json": lambda table: json.dumps({"name": "mine", "rows": table.to_dict("records")}).encode(),
    "columns.json": lambda table: table.to_json().encode(),
    "a.parquet": lambda table: saved(table.to_parquet),
    "a.xlsx": lambda table: saved(lambda file: table.to_excel(file, index=False)),
    "": None,
}
each_form = pytest.mark.parametrize("form", FORMS)


def as_form(columns, form):
    """The columns, among others of the kinds that data sets have."""
    count = len(next(iter(columns.values())))
    table = pd.DataFrame(
        {"uid": [f"a{n}-x" for n in range(count)], "topic": [f"topic {'abc'[n % 3]}" for n in range(count)]}
        | columns
        | {
            "link": [f"site/page/{n}" for n in range(count)],
            "remark": ["", "Look at this one again"] + [""] * (count - 2),
        }
    )
    return NamedBytes(form, FORMS[form](table)) if form else table


def chat(*contents):
    return [
        {"role": role, "content": content}
        for role, content in zip(("user", "assistant"), contents, strict=False)
    ]


#: Columns, and the messages that the texts answer.
SHAPES = {
    "class": ({"mood": ["Up", "up "] * 5 + ["down"] * 10, "statement": GLAD + GLUM}, None),
    "class twice": (
        {"review": GLUM + GLAD, "y": [0.0] * 10 + [1.0] * 10, "y_name": ["no"] * 10 + ["ok"] * 10},
        None,
    ),
    "text and label beside prose": (
        {"title": ORDERS * 2, "Text": GLUM + GLAD, "label": [False] * 10 + [True] * 10},
        None,
    ),
    "pair": ({"sunny": GLAD, "score": range(10), "rainy": GLUM, "split": ["train", "test"] * 5}, None),
    "negated": ({"unhappy": GLUM, "happy": GLAD}, None),
    "question last": ({"chosen": GLAD, "rejected": GLUM, "query": ASKED}, ASKED),
    "order": ({"task": ORDERS, "reply_a": GLAD, "reply_b": GLUM}, ORDERS),
    "labelled replies": ({"q": ASKED * 2, "a": GLAD + GLUM, "liked": ["yes"] * 10 + ["no"] * 10}, ASKED),
    "chats": (
        {"prompt": ORDERS, "won": list(map(chat, ORDERS, GLAD)), "lost": list(map(chat, ORDERS, GLUM))},
        ORDERS,
    ),
    "labelled chats": (
        {"dialogue": list(map(chat, ORDERS * 2, GLAD + GLUM)), "ok": [1] * 10 + [0] * 10},
        ORDERS,
    ),
    "chats in parts": (
        {"q": list(map(chat, ORDERS))}
        | {name: [chat("", text)[1:] for text in some] for name, some in (("w", GLAD), ("l", GLUM))},
        ORDERS,
    ),
    "lists of answers": (
        {"q": ASKED, "true": [[text, "Fine"] for text in GLAD], "false": [[text] for text in GLUM]},
        ASKED,
    ),
}


@each_form
@pytest.mark.parametrize("shape", SHAPES)
def test_a_shape_is_read_whatever_its_names_and_its_format(shape, form):
    columns, asked = SHAPES[shape]
    sets = read(as_form(columns, form))
    assert (sets.first, sets.second, messages(sets)) == (GLAD, GLUM, asked or (None,) * 10)
    assert sets.groups == (BY_ROW if asked or shape in ("pair", "negated") else ())


@each_form
def test_short_answers_to_a_question_are_the_two_sets(form):
    columns = {"statement": GLAD, "agrees": [" Yes", " No"] * 5, "other": [" No", " Yes"] * 5, "item": ASKED}
    sets = read(as_form(columns, form))
    assert (sets.first, sets.second, messages(sets)) == (("Yes", "No") * 5, ("No", "Yes") * 5, ASKED)


@each_form
def test_a_lone_column_of_prose_is_the_text(form):
    assert read(as_form({"instruction": GLAD}, form), as_form({"goal": GLUM}, form))[:2] == (GLAD, GLUM)


LABELLED = [*zip(GLAD, repeat(1)), *zip(GLUM, repeat(0))]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", "\n".join(f"{label}\t{text}" for text, label in LABELLED)),
        ("a.txt", "\n".join(f"{text}\t{label}" for text, label in LABELLED)),
        ("a.csv", "\n".join(f'"{text}",{label}' for text, label in LABELLED)),
        ("a.csv", pd.DataFrame(LABELLED).to_csv()),
        (
            "a.csv",
            "My texts, second try\n\n" + pd.DataFrame(LABELLED, columns=["a", "b"]).to_csv(index=False),
        ),
        ("a.json", json.dumps(list(zip(GLAD, GLUM, strict=True)))),
        ("a.jsonl", "\n".join(map(json.dumps, zip(GLAD, GLUM, strict=True)))),
        ("a.txt", json.dumps({"data": {"up": GLAD, "down": GLUM, "name": "mine"}})),
        (
            "a.json",
            json.dumps({"up": [{"say": text} for text in GLAD], "down": [{"say": text} for text in GLUM]}),
        ),
    ],
    ids=range(9),
)
def test_files_with_no_header_and_nested_ones(name, text):
    assert read(NamedBytes(name, text.encode()))[:2] == (GLAD, GLUM)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "\n".join(GLAD)),
        ("a.csv", "\n".join(["line", *GLAD])),
        ("a.jsonl", "\n".join(map(json.dumps, GLAD))),
    ],
    ids=range(3),
)
def test_commas_in_one_column_of_prose_do_not_make_two_sets(name, text):
    assert tuple(text for text, _ in read_texts(NamedBytes(name, text.encode()), "").rows) == GLAD
    with pytest.raises(NoClasses, match="one set of texts"):
        read(NamedBytes(name, text.encode()))


def test_remarks_above_a_table_are_no_texts():
    found = read_texts(
        NamedBytes("a.csv", "\n".join(["sep=,", "# Source: mine", "line", *GLAD]).encode()), ""
    )
    assert tuple(text for text, _ in found.rows) == GLAD
    with pytest.raises(LesionError, match="JSON is broken at line 1"):
        read_texts(NamedBytes("a.json", f"// mine\n{json.dumps(GLAD, indent=1)}".encode()), "")


def test_a_class_may_be_spelt_in_several_ways_and_a_stray_one_is_named():
    classes = ["0", "0.0", "０", "0e0", "n/a"] * 2 + ["1.0E+00"] * 10
    sets = read({"say": GLUM + GLAD, "y": classes})
    assert sets[:2] == (GLAD, GLUM[:4] + GLUM[5:9]) and "no class were left out: 2 of 20" in said(sets)
    with pytest.raises(NoClasses, match="rarest is “about 1”, first in row 20"):
        read({"say": GLUM + GLAD, "y": [*classes[:-1], "about 1"]})


def test_neither_sorted_keys_nor_a_missing_one_turns_the_direction_round():
    assert read({"negative": GLUM, "positive": GLAD})[:2] == (GLAD, GLUM)
    rows = [{"up": up, "down": down} for up, down in zip(GLAD, GLUM, strict=True)]
    sets = read([{"down": GLUM[0]}, *rows[1:]])
    assert sets[:2] == (GLAD[1:], GLUM) and "no text in “up” were left out: 1 of 10" in said(sets)


def test_a_character_that_cannot_be_seen_is_kept_and_told():
    sets = read([*GLAD, "A good\xa0day."], GLUM)
    assert sets.first[-1] == "A good\xa0day." and "kept as they are: 1. The first is in row 11" in said(sets)


def test_lists_of_unequal_length_and_a_script_without_spaces():
    many = tuple(f"今天的天气真好{number}" for number in "一二三四五六七八九十甲乙丙丁戊")
    sets = read({"a": many, "b": GLUM[:6]})
    assert sets[:2] == (many, GLUM[:6]) and "left out" not in said(sets)


def test_what_is_unclear_is_asked_and_can_be_named():
    table = {"title": ORDERS * 2, "body": [text * 3 for text in GLAD + GLUM], "mood": "a" * 10 + "b" * 10}
    table = pd.DataFrame(table | {"mood": list(table["mood"]), "split": ["x", "y"] * 10})
    with pytest.raises(UnclearColumns, match="Which holds the texts"):
        read(table)
    with pytest.raises(UnclearColumns, match="Which says what set"):
        read(table, columns={"text": "body"})
    assert read(table, columns={"text": "BODY", "class": "mood"}).second == tuple(text * 3 for text in GLUM)
    for columns, cause in (
        ({"first": "body"}, "Name either both sets"),
        ({"text": "none"}, "no column “none”"),
        ({"answer": "body"}, "names no column of texts"),
        ({"first": "body", "second": "body"}, "named twice"),
        ({"text": "body", "class": "title"}, "needs two classes.* has 10"),
    ):
        with pytest.raises(LesionError, match=cause):
            read(table, columns=columns)
    with pytest.raises(LesionError, match="Every text of one set is in the other"):
        read(GLAD, GLAD)


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("my food texts.txt", "my-food-texts"),
        ("(é) 2.0.csv", "é-2-0"),
        ("?.txt", "direction"),
        ("a " * 40, "a-" * 19 + "a"),
    ],
)
def test_any_file_gives_a_valid_name(file, name):
    assert DirectionSettings(name=name_from_file(file), first=GLAD, second=GLUM).name == name


def test_turkish_is_read_rightly():
    lines = ["Günaydın, bugün hava çok güzel.", "Çocuklar bahçede şarkı söylüyor."]
    found = read_texts(NamedBytes("a.txt", "\r\n".join(lines).encode("cp1254")), "")
    assert [text for text, _ in found.rows] == lines and "1254" in found.notes[0]


def test_a_backslash_in_a_related_prompt_is_text():
    assert related("Open C:\\new↵and => look") == [("Open C:\\new\nand", "look")]


@pytest.mark.parametrize(
    ("name", "start", "line"),
    [
        ("a.txt", b"", b"abc\r\n"),
        ("a.csv", b"text,label\n", b"ab,1\n"),
        ("a.jsonl", b"", b'"ab"\n'),
        ("a.json", b"[", b'"ab",'),
        ("pairs", b"prompt,counterfactual,answer\n", b"a,b,c\n"),
    ],
)
def test_too_many_lines_are_refused_before_they_are_split(name, start, line, monkeypatch):
    """A list of the lines would take over ten times the file's size. The limits are lowered, to keep this quick."""
    for module in ("tables", "text_tables"):
        monkeypatch.setattr(f"lesion.core.data.reading.{module}.MAX_ROWS", 1000)
    monkeypatch.setattr(records, "MAX_CELLS", 1000)
    data = start + line * 1_000_000
    tracemalloc.start()
    try:
        with pytest.raises(LesionError, match="too many"):
            sources.load(data, encoding="utf-8") if name == "pairs" else read(
                NamedBytes(name, data), encoding="utf-8"
            )
        assert tracemalloc.get_traced_memory()[1] < 4 * len(data)
    finally:
        tracemalloc.stop()
    with pytest.raises(LesionError, match="too many rows"):
        read(repeat("a text"))


VALUES = st.recursive(
    st.sampled_from(
        [*GLAD[:3], *ASKED[:3], "", " ", "a", "[", "\ud800", None, 1, True, chat("a", "b"), chat("a")]
    ),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(st.sampled_from(["a", "A", "text", "label", "0", ""]), inner, max_size=4)
    ),
    max_leaves=20,
)
PIECES = st.lists(
    st.sampled_from([*GLAD[:4], *ASKED[:3], *',;\t|"\n\n\n 01[{', "text", "label", "['a']"]), max_size=30
).map("".join)


@settings(max_examples=300)
@given(VALUES.map(json.dumps) | PIECES, st.sampled_from(["a.json", "a.csv", "a.txt"]))
def test_any_file_gives_texts_or_a_sentence(text, name):
    file = NamedBytes(name, text.encode())
    for second in (None, GLUM):
        try:
            sets = read(file, second, encoding="utf-8")
        except LesionError:
            continue
        assert all(type(text) is str and text.strip() and text.encode() for text in sets.first + sets.second)
