"""Files shaped as the field's data sets are, files in other encodings, and whatever else can be typed."""

import csv
import io
import json

import openpyxl
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from lesion.core import LesionError
from lesion.core.data import sources
from lesion.core.data.reading import graphs
from lesion.core.data.reading.decoding import MAX_CELLS
from lesion.core.data.templates import builtin, slots
from lesion.core.model.graph import Edge
from lesion.core.model.units import parse_receivers, parse_units
from lesion.core.runs.store import PACKAGE
from lesion.ui.state import url

HEADER = ["prompt", "counterfactual", "answer"]


def lines(*records):
    return "\n".join(map(json.dumps, records))


@pytest.mark.parametrize(
    ("text", "options", "row", "said"),
    [
        (
            ",clean,corrupted,correct_idx,incorrect_idx\n0,a b,a c,17,29\n",
            {},
            ("a b", "a c", 17, 29),
            "token ids",
        ),
        (
            "clean,corrupted,label,clean_answer_idx\na b,a c,1,17\n",
            {},
            ("a b", "a c", 17, ""),
            "(not 'label')",
        ),
        (
            """prompt,counterfactual,answer\na,b,"[' x', ' y']"\n""",
            {},
            ("a", "b", (" x", " y"), ""),
            "read as sets",
        ),
        (
            """prompt,counterfactual,answer\na,b,"['x', 'y']"\n""",
            {"lists_as_text": True},
            ("a", "b", "['x', 'y']", ""),
            "",
        ),
        (
            lines({"clean": "a", "corrupt": "b", "answers": ["x", "y"], "wrong_answers": ["z"]}),
            {},
            ("a", "b", ("x", "y"), "z"),
            "",
        ),
        (
            lines({"clean_prefix": "a", "patch_prefix": "b", "clean_answer": "x", "patch_answer": "y"}),
            {},
            ("a", "b", "x", "y"),
            "",
        ),
        (
            lines({"two_prefix_prefix_good": "a", "two_prefix_prefix_bad": "b", "two_prefix_word": "x"}),
            {},
            ("a", "b", "x", ""),
            "",
        ),
        (
            lines({"prompt": "a", "attribute": "x"}, {"prompt": "b", "attribute": "y"}),
            {"pair_rows": True},
            ("a", "b", "x", "y"),
            "had no counterfactual",
        ),
        ("clean,corrupted,mine\na,b,x\n", {"columns": {"answer": "mine"}}, ("a", "b", "x", ""), ""),
    ],
)
def test_the_fields_shapes(text, options, row, said):
    found = sources.load(text.encode(), **options)
    assert found.rows[0] == row
    assert said in " ".join(found.notes)


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        (lines({"prompt": "a", "attribute": "x"}), "‹pair_rows=True›"),
        ("clean,corrupted,plural\na,b,1\n", "‹columns={'answer': 'NAME'}›.*answer set"),
    ],
)
def test_a_file_that_lacks_a_column_is_told_how_to_go_on(text, remedy):
    with pytest.raises(LesionError, match=remedy):
        sources.load(text.encode())


def test_tables_in_python():
    row = {"prompt": "a", "counterfactual": "b", "answer": 3}
    assert sources.load([row]).rows == (("a", "b", "3", ""),)
    for retyped in (3.0, pd.Timestamp("2020-01-02")):
        with pytest.raises(LesionError, match="answer"):
            sources.load(pd.DataFrame([row | {"answer": retyped}]))
    assert len(sources.load(PACKAGE / "core/data/examples/template.toml", samples=5).rows) == 5


@pytest.mark.parametrize(
    ("encoding", "row"),
    [
        ("cp1251", ("Утром солнце встаёт на", "Вечером солнце садится на", "востоке")),
        ("gbk", ("早上太阳从哪个方向升起来", "晚上太阳从哪个方向落下去", "东方")),
        ("cp1250", ("Příliš žluťoučký kůň běží přes", "Večer se děti vracejí domů přes", "řeku")),
        (
            "mac-roman",
            ("L’été dernier, nous étions à côté de la", "À Noël, les élèves préfèrent la", "forêt"),
        ),
        ("cp1254", ("Günaydın, sabah güneş nereden doğar", "Akşam güneş nereden batar", "doğudan")),
        ("cp1255", ("בבוקר השמש זורחת בצד", "בערב השמש שוקעת בצד", "מזרח")),
        ("cp1252", ("Die Größe der Straße überrascht die", "Für später wählen wir schöne", "Bürger")),
    ],
)
def test_other_encodings_are_read_as_typed_and_named(encoding, row):
    data = "\r\n".join(";".join(cells) for cells in (HEADER, row)).encode(encoding)
    found = sources.load(data)
    assert found.rows[0][:3] == row
    assert "is not Unicode" in " ".join(found.notes)
    assert sources.load(data, encoding="latin-1").rows[0][2] == row[2].encode(encoding).decode("latin-1")


def test_commas_inside_quotes_are_not_cells():
    text = "a," * 3000
    count = MAX_CELLS // 6000 + 1
    data = ",".join(HEADER) + "\n" + "".join(f'"{text}{n}","{text}b",x\n' for n in range(count))
    assert len(sources.load(data.encode()).rows) == count


WORD = st.text(st.characters(categories=("L", "N", "P", "S")), min_size=1, max_size=6)
CELL = st.lists(WORD, min_size=1, max_size=3).flatmap(
    lambda words: st.sampled_from(" \t\n,;|").map(lambda gap: "x" + gap.join(words))
)


def written(form, rows):
    if form == "json":
        return json.dumps([dict(zip(HEADER, row, strict=True)) for row in rows]).encode()
    if form == "xlsx":
        book, file = openpyxl.Workbook(), io.BytesIO()
        for row in (HEADER, *rows):
            book.active.append(row)
        book.save(file)
        return file.getvalue()
    text = io.StringIO()
    csv.writer(text, delimiter={"csv": ",", "tsv": "\t"}[form]).writerows([HEADER, *rows])
    return text.getvalue().encode()


@pytest.mark.parametrize("form", ["csv", "tsv", "json", "xlsx"])
@given(rows=st.lists(st.tuples(CELL, CELL.map("y".__add__), CELL), min_size=1, max_size=4))
def test_any_rows_read_back_as_they_were_written(form, rows):
    assert [row[:3] for row in sources.load(written(form, rows)).rows] == rows


def mangled(*texts):
    """One of the texts, with a few stretches replaced by pieces of any of them or by anything."""
    pieces = st.sampled_from([text[n : n + 5] for text in texts for n in range(0, len(text), 3)]) | st.text(
        max_size=4
    )

    def changed(text, changes):
        for place, length, piece in changes:
            at = place % (len(text) + 1)
            text = text[:at] + piece + text[at + length :]
        return text

    return st.builds(
        changed,
        st.sampled_from(texts),
        st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 8), pieces), max_size=4),
    )


GRAPH = json.dumps(
    {
        "cfg": {"n_layers": 2, "n_heads": 2, "parallel_attn_mlp": False, "d_model": 8},
        "nodes": {"input": {"in_graph": True}},
        "edges": {
            "a0.h1->a1.h0<v>": {"score": 0.5, "in_graph": True},
            "m1->logits": {"score": -1, "in_graph": False},
        },
    }
)
TABLES = (
    "prompt,counterfactual,answer,wrong_answer\n\"a, b\",c,\"['x', 'y']\",z\n",
    "clean\tcorrupted\tcorrect_idx\na\tb\t[1, 2]\n",
    lines(
        {"prompt": "a", "counterfactual": "b", "answers": ["x", 1]},
        {"prompt": "c", "counterfactual": None, "answers": 2.5},
    ),
    json.dumps({"prompt": ["a"], "counterfactual": ["b"], "answer": [["x"]]}),
)
PARSERS = {
    "units": (parse_units, mangled("24.2, n30.17,m4")),
    "receivers": (parse_receivers, mangled("24.2:q,m4")),
    "edges": (lambda text: Edge.between(*text.partition("->")[::2]), mangled("1.2->3.4:v", "input->logits")),
    "templates": (
        lambda text: slots.expand(text.encode(), 3, 0),
        mangled(*(task.template for task in builtin.TEMPLATES.values())),
    ),
    "tables": (lambda text: sources.load(text.encode()), mangled(*TABLES)),
    "graphs": (lambda text: graphs.unpack(graphs.read(text.encode())), mangled(GRAPH)),
}


@pytest.mark.parametrize("name", PARSERS)
@given(data=st.data())
def test_a_parser_gives_a_value_or_a_sentence(name, data):
    parse, texts = PARSERS[name]
    try:
        assert parse(data.draw(texts)) is not None
    except LesionError as error:
        assert str(error).strip()


VALUES = mangled("24.2,m1", "1", "0.5", "typos", "a,b", "none", "nan", "1e999", "float32", "{definition}")


@given(st.dictionaries(st.sampled_from([*url.KEYS, *url.fields.OPTIONS]), VALUES, max_size=6))
@example({"off": "1.2", "seed": "-1"})
def test_any_url_gives_a_view_whose_own_url_is_read_whole(query):
    view, _ = url.read(query)
    assert url.read(url.write(view)) == (view, [])
