"""The order in which a template's pairs are drawn, and the two halves of a held-out test."""

from collections import Counter
from itertools import permutations, product

import pytest

from lesion.core.data import sources
from lesion.core.data.holdout import split_pairs
from lesion.core.data.templates import builtin, slots
from lesion.core.tasks.pairs.build import parts
from lesion.core.tasks.pairs.settings import PairSettings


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


def mirrored_template(couples):
    values = ", ".join(f'{{ a = "{a}", b = "{b}" }}' for a, b in couples)
    return f"""
    prompt = "{{two.a}} and {{two.b}} went to the {{place}}"
    counterfactual = "{{two.b}} and {{two.a}} went to the {{place}}"
    answer = "{{two.a}}"
    slots = {{ two = [{values}], place = ["park", "shop"] }}
    """.encode()


def assert_mirrors_are_together(rows, found):
    part_of = {row[:2]: part for row, part in zip(rows, found, strict=True)}
    assert all(part_of.get((second, first), part) == part for (first, second), part in part_of.items())


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("couples", [1, 3, 8])
def test_a_template_keeps_a_pair_with_its_mirror_and_loses_none(seed, couples):
    names = [(f"John{n}", f"Mary{n}")[::way] for n in range(couples) for way in (1, -1)]
    found = slots.expand(mirrored_template(names), 32, seed, hold_out=True)
    split = parts(PairSettings(rows=found.rows, held_out=found.held_out, hold_out=True, seed=seed))
    assert len(split) == 4 * couples and set(split) == {"identify", "evaluate"}
    assert split.count("evaluate") == {1: 2, 3: 4, 8: 16}[couples]
    assert_mirrors_are_together(found.rows, split)


@pytest.mark.parametrize("seed", range(10))
def test_mirrors_stay_together_where_other_ties_must_be_cut(seed):
    mirrors = [(f"a{n}", f"b{n}")[::way] for n in range(7) for way in (1, -1)]
    rows = mirrors + [(f"b{n}", f"a{(n + 1) % 7}") for n in range(7)]
    held_out = split_pairs(rows, seed)
    assert 7 <= sum(held_out) <= 10
    assert_mirrors_are_together(rows, held_out)
