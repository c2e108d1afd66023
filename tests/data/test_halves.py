"""The order in which a template's pairs are drawn, and the two halves of a held-out test."""

from collections import Counter
from itertools import permutations, product

import pytest

from lesion.core.data.reading import sources
from lesion.core.data.templates import builtin, slots


def halves(found):
    return [
        [row for row, out in zip(found.rows, found.held_out, strict=True) if out == side]
        for side in (False, True)
    ]


def texts(rows):
    return {text for row in rows for text in row[:2]}


@pytest.mark.parametrize("hold_out", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_every_prompt_comes_before_any_repeats(seed, hold_out):
    for samples, uses in ((24, {1}), (48, {2}), (60, {2, 3})):
        found = builtin.TEMPLATES["capitals"].rows(samples, seed, hold_out)
        countries = Counter(cells["country.name"] for cells in found.extras)
        assert (len(countries), set(countries.values())) == (24, uses)


@pytest.mark.parametrize("task", builtin.TEMPLATES)
def test_no_held_out_prompt_of_a_task_is_in_the_other_half(task):
    finding, testing = halves(builtin.TEMPLATES[task].rows(200, 0, hold_out=True))
    assert len(finding) == len(testing) == 100
    assert not {row[0] for row in testing} & texts(finding)
    assert not {row[0] for row in finding} & texts(testing)


def test_paired_rows_take_their_partners_from_their_own_half():
    rows = [{"prompt": f"p{n % 150}", "answer": f"a{n % 150 % 7}"} for n in range(200)]
    finding, testing = halves(sources.load(rows, pair_rows=True, hold_out=True))
    assert len(finding) == len(testing) == 100
    assert not texts(finding) & texts(testing)
    assert all(answer != wrong for *_, answer, wrong in finding + testing)


def test_rows_too_few_to_pair_in_halves_are_paired_at_large_and_told_so():
    found = sources.load([{"prompt": text, "answer": text} for text in "ab"], pair_rows=True, hold_out=True)
    assert (found.rows[0][:2], found.held_out) == (("a", "b"), ())
    assert "too few different answers" in found.notes[-1]


def test_all_fillings_of_all_forms_appear_exactly_once():
    template = b"""
    answer = "{x}"
    counterfactual = "{x2} {y2}"
    forms = [{ prompt = "A {x} {y}" }, { prompt = "B {y} {x}" }]
    slots = { x = ["a", "b", "c", "d"], y = ["1", "2", "3"] }
    """
    expected = [
        (prompt, f"{x2} {y2}", x, "")
        for (x, x2), (y, y2) in product(permutations("abcd", 2), permutations("123", 2))
        for prompt in (f"A {x} {y}", f"B {y} {x}")
    ]
    assert sorted(slots.expand(template, 1000, 0).rows) == sorted(expected)
