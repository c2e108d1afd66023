"""Data that is too large is refused before it costs time or memory."""

import io
import json
import tomllib

import pandas as pd
import pytest

from lesion.core import LesionError
from lesion.core.data import sources
from lesion.core.data.reading import graphs
from lesion.core.data.reading.decoding import MAX_CHARACTERS
from lesion.core.data.templates import parsing, slots

TEMPLATE = 'prompt = "{x}"\ncounterfactual = "b"\nanswer = "c"\n[slots]\nx = ["a"]\n'


def parquet(rows):
    file = io.BytesIO()
    pd.DataFrame(rows).to_parquet(file)
    return file.getvalue()


SAVED = {
    "json": lambda rows: json.dumps(rows).encode(),
    "json lines": lambda rows: "\n".join(map(json.dumps, rows * 2)).encode(),
    "csv": lambda rows: pd.DataFrame(rows).to_csv(index=False).encode(),
    "parquet": parquet,
    "dicts": lambda rows: rows,
    "frame": pd.DataFrame,
}
saved = pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)


@saved
@pytest.mark.parametrize("column", ["prompt", "counterfactual", "answer"])
def test_a_text_is_limited_by_its_characters(save, column):
    row = {"prompt": "a", "counterfactual": "b", "answer": "c", column: "x" * MAX_CHARACTERS}
    assert sources.load(save([row])).rows[0][:3] == tuple(row.values())
    with pytest.raises(LesionError, match=r"row.*131,072.*shorten it"):
        sources.load(save([row | {column: row[column] + "x"}]))


HALF = "x" * (MAX_CHARACTERS // 2 + 1)


@pytest.mark.parametrize(
    "cells",
    [
        {"prompt": "{} {}", "subject": HALF},
        {"prompt": [HALF, " " + HALF], "counterfactual": ["a", " b"]},
        {"prompt": [{"role": "system", "content": HALF * 2}, {"role": "user", "content": "a"}]},
        {"prompt": "a", "prefill": "{more}{more}", "more": HALF},
    ],
    ids=["subject", "spans", "messages", "prefill"],
)
def test_a_text_that_is_made_of_pieces_is_limited_too(cells):
    with pytest.raises(LesionError, match=r"row 1.*at most 131,072"):
        sources.load([{"counterfactual": "b", "answer": "c"} | cells])


@saved
@pytest.mark.parametrize("first", [True, False])
def test_columns_are_limited_wherever_the_needed_ones_stand(save, first):
    def table(width):
        needed, extra = (
            {"prompt": "a", "counterfactual": "b", "answer": "c"},
            {f"c{n}": "x" for n in range(width - 3)},
        )
        return save([needed | extra if first else extra | needed])

    assert sources.load(table(1000)).rows[0] == ("a", "b", "c", "")
    with pytest.raises(LesionError, match="too many columns"):
        sources.load(table(1003))


@pytest.mark.parametrize(
    "key", ["a" + ".a" * 100_000 + " = 1", "[a" + " . 'b.'" * 30_000 + "]"], ids=["bare", "quoted"]
)
def test_a_deep_key_never_reaches_the_parser(key, monkeypatch):
    monkeypatch.delattr(tomllib, "loads")
    with pytest.raises(LesionError, match="over 16 parts"):
        slots.expand((TEMPLATE + key).encode(), 1, 0)


@pytest.mark.parametrize("quote", ['"', "'", '"""', "'''"])
def test_dots_in_a_text_or_a_comment_are_no_key(quote):
    counting = "".join(f"{n}. " for n in range(40))
    template = f"# it's {counting}\n" + TEMPLATE.replace('"b"', quote + counting + quote)
    assert slots.expand(template.encode(), 1, 0).rows[0][1] == counting


def test_a_graph_of_too_many_values_never_reaches_the_parser(monkeypatch):
    monkeypatch.setattr(json, "loads", lambda text: pytest.fail("it was parsed"))
    with pytest.raises(LesionError, match="30,000,000 values"):
        graphs.read(b"[" + b"{}," * 15_000_001)


def test_too_many_ranges_are_refused_before_any_is_listed(monkeypatch):
    monkeypatch.delattr(parsing, "_values")
    unused = "".join(f"s{n} = {{ from = 1, to = 10000 }}\n" for n in range(1500))
    with pytest.raises(LesionError, match="over 100,000 numbers in its ranges"):
        slots.expand((TEMPLATE + unused).encode(), 1, 0)


@pytest.mark.parametrize(
    ("prompt", "values", "sentence"),
    [
        ("{x}{x}", f'["{HALF}"]', "at most 131,072"),
        ("".join(f"{{x{n}}}" for n in range(500)), "{ from = 1, to = 999 }", "over 200 values to draw"),
        ("".join(f"{{x{n}}}" for n in range(9000)), "{ from = 1, to = 9999 }", "over 2,000 mentions"),
    ],
    ids=["text", "draws", "mentions"],
)
def test_a_template_is_limited_in_what_it_asks_for(prompt, values, sentence):
    with pytest.raises(LesionError, match=sentence):
        slots.expand(TEMPLATE.replace("{x}", prompt).replace('["a"]', values).encode(), 1, 0)
