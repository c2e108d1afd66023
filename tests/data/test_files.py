"""Files as people save them, and the user's templates."""

import contextlib
import csv
import datetime
import io
import json
from itertools import chain

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lesion.core import LesionError
from lesion.core.data import sources
from lesion.core.data.reading import decoding
from lesion.core.data.templates import slots
from lesion.core.export.formats import as_csv
from lesion.core.runs.store import PACKAGE

HEADER = ["prompt", "counterfactual", "answer"]
ROWS = [
    ["Größe, or; “size” is ", 'He said "no"\nand', answer] for answer in ("None", "NA", "007", "1.50", "TRUE")
]
EXPECTED = tuple((*row, "") for row in ROWS)


def delimited(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


def workbook(rows, formats=()):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["Notes only"])
    sheet = book.create_sheet()
    for row in rows:
        sheet.append(row)
    for cell, form in formats:
        sheet[cell].number_format = form
    book.save(file)
    return file.getvalue()


def pairs(data):
    return sources.load(data if isinstance(data, bytes) else data.encode()).rows


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_any_encoding_delimiter_and_line_ending(encoding, delimiter, ending):
    text = delimited([HEADER, *ROWS], delimiter=delimiter, lineterminator="\n").replace("\n", ending)
    # To the guess, one byte a character and a bare CR mean an old Mac.
    named = encoding if (encoding, ending) == ("cp1252", "\r") else None
    assert sources.load(text.encode(encoding), encoding=named).rows == EXPECTED


def test_titles_empty_rows_extra_columns_and_other_names():
    rows = [
        ["My pairs, 2nd try"],
        [],
        [" Answer", "note", "CORRUPTED", "Clean"],
        *([c, "x", b, a] for a, b, c in ROWS),
        ["", "", "", ""],
    ]
    assert pairs(delimited(rows)) == pairs(workbook(rows)) == EXPECTED
    assert sources.load(delimited(rows).encode()).lines == (4, 6, 8, 10, 12)
    assert pairs('prompt, counterfactual, answer\nIt is, "So, it was", 7') == (
        ("It is", "So, it was", "7", ""),
    )


def test_a_code_fence_around_the_file_is_ignored_and_lines_keep_their_numbers():
    found = sources.load(f"\n```csv\n{delimited([HEADER, *ROWS])}```\n".encode())
    assert (found.rows, found.lines) == (EXPECTED, (4, 6, 8, 10, 12))
    records = json.dumps([dict(zip(HEADER, row, strict=True)) for row in ROWS], indent=2)
    assert pairs(f"```json\n{records}\n```") == EXPECTED
    assert pairs("prompt,counterfactual,answer\na,b,```") == (("a", "b", "```", ""),)
    with pytest.raises(LesionError, match="is empty"):
        pairs("```\n```")


def test_json_in_its_usual_shapes():
    records = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
    table = pd.DataFrame(records)
    lines = "\n\n".join(map(json.dumps, records))
    for text in (
        json.dumps(records, indent=2),
        json.dumps({"name": "x", "data": records}),
        lines,
        table.to_json(),
        json.dumps(table.to_dict("list")),
    ):
        assert pairs(text) == EXPECTED
    assert pairs('{"clean": "a", "corrupted": "b", "answer": 1.50}') == (("a", "b", "1.50", ""),)


def test_spreadsheet_cells_read_as_they_are_shown():
    rows = [HEADER, *(["a", "b", value] for value in (7, 7, 1.5, True))]
    assert [row[2] for row in pairs(workbook(rows, [("C3", "000"), ("C4", "0.00")]))] == [
        "7",
        "007",
        "1.50",
        "TRUE",
    ]
    with pytest.raises(LesionError, match="row 2, column answer: the spreadsheet turned it into a date"):
        pairs(workbook([HEADER, ["a", "b", datetime.date(2024, 1, 2)]]))


def test_all_faults_are_told_at_once_with_row_and_column():
    with pytest.raises(LesionError) as caught:
        pairs('prompt,counterfactual,answer\na,b,c\n,b,c\na,b, \nSo, it,b,c\n"open,b,c\n')
    lines = [line.strip().split(":")[0] for line in str(caught.value).splitlines()[1:]]
    assert lines == ["row 3, column prompt", "row 4, column answer", "row 5", "row 6"]


@pytest.mark.parametrize(
    ("data", "sentence"),
    [
        (b"", "is empty"),
        (b"prompt,answer\na,b", "The columns are “prompt” and “answer”. Which is the counterfactual"),
        (b"prompt,counterfactual,answer\n", "no rows"),
        (b"clean,reference,corrupted,answer\na,b,c,d", "could each be prompt"),
        (
            b'[{"prompt": ["a", "c"], "counterfactual": "b", "answer": "c"}]',
            "row 1, column prompt: it holds a list",
        ),
        (b'[{"prompt": "a",]', "line 1, column"),
        (b'// mine\n[\n{"prompt": "a"}]', "JSON begins at line 2"),
        (b"[" * 100_000, "nested too deeply"),
        (b"\x89PNG\r\n\x1a\n\x00\x00", "not text"),
        ("prompt,counterfactual,answer\né,ü,".encode() + b"\xe9", "Line 2"),
        (b"PK\x03\x04 cut short", "workbook cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_gets_its_cause(data, sentence):
    with pytest.raises(LesionError, match=sentence):
        pairs(data)


def test_too_many_rows_are_refused():
    with pytest.raises(LesionError, match="too many rows"):
        pairs("prompt,counterfactual,answer\n" + "a,b,c\n" * (decoding.MAX_ROWS + 1))


CELLS = st.text("ab =+-@'\"\t\n,;7é", min_size=1).filter(str.strip)


@given(st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1, max_size=4))
def test_exported_pairs_are_inert_and_read_back_unchanged(rows):
    data = as_csv(pd.DataFrame(rows, columns=HEADER))
    assert pairs(data) == tuple((*row, "") for row in rows)
    for cell in chain(*csv.reader(io.StringIO(data.decode()))):
        assert not cell.lstrip().startswith(tuple("=+-@")) or cell.strip("+- \t\n").isdigit()


TEMPLATE = (PACKAGE / "core/data/examples/template.toml").read_bytes()
SEEDS = [
    delimited([HEADER, *ROWS]).encode(),
    json.dumps([dict(zip(HEADER, ROWS[0], strict=True))]).encode(),
    TEMPLATE,
    workbook([HEADER, *ROWS]),
]


@settings(max_examples=400)
@given(
    st.sampled_from(SEEDS),
    st.lists(
        st.tuples(
            st.integers(0, 5000),
            st.integers(0, 9),
            st.binary(max_size=3) | st.sampled_from([b'"', b"{", b"[", b"\n", b"\\ud800"]),
        ),
        max_size=4,
    ),
)
def test_a_mangled_file_gives_rows_of_text_or_a_sentence(data, changes):
    for at, cut, put in changes:
        data = data[: at % (len(data) + 1)] + put + data[at % (len(data) + 1) + cut :]
    for read in (pairs, lambda data: slots.expand(data, 5, 0).rows):
        with contextlib.suppress(LesionError):
            assert all(type(cell) is str and cell.encode() is not None for row in read(data) for cell in row)


def test_a_template_gives_every_filling_once_and_numbered_slots_differ():
    rows = slots.expand(TEMPLATE, 10_000, 0).rows
    assert len(rows) == len(set(rows)) == 6 * 5 * 4 * 3
    assert all(
        answer != wrong and prompt.startswith(f"When {answer} and {wrong} ")
        for prompt, _, answer, wrong in rows
    )
    assert slots.expand(TEMPLATE, 7, 0).rows == rows[:7]


def template(prompt, slot='x = ["a", "b"]'):
    return f'prompt = "{prompt}"\ncounterfactual = "c"\nanswer = "d"\n[slots]\n{slot}'.encode()


def test_a_template_evaluates_nothing_and_never_lists_all_its_fillings():
    assert slots.expand(template("{{x}} {x.city}", 'x = [{city = "{x}"}]'), 5, 0).rows == (
        ("{x} {x}", "c", "d", ""),
    )
    for prompt in ("{x.__class__}", "{x!r}", "{x:>99999999}", "{x1}{x2}{x3}", "{y}"):
        with pytest.raises(LesionError, match="cannot be used"):
            slots.expand(template(prompt), 5, 0)
    many = template("".join(f"{{x{n}}} " for n in range(60)), f"x = {list(range(1000))}")
    assert len(slots.expand(many, 20, 0).rows) == 20
    with pytest.raises(LesionError, match="could expand to over"):
        slots.expand(template("{x}" * 5000, f'x = ["{"a" * 500_000}"]'), 1, 0)
