import re
from collections import Counter
from itertools import chain, islice

import tiny

from lesion.core.data.papers import arithmetic
from lesion.core.model.tokens import Tokens

POOLS = {slot: text.split() for slot, text in arithmetic.definitions()["pools"].items()}
POOLS |= {"name2": POOLS["name"], "YYY": [str(n) for n in range(100, 200)]}


def test_the_papers_template_counts():
    assert [len(arithmetic.templates(group)) for group in ("addition", "unseen", "subtraction")] == [20, 6, 8]


def test_a_hundred_thousand_are_drawn_evenly_and_none_repeats():
    drawn = list(islice(arithmetic.drawn_evenly(arithmetic.templates("addition"), POOLS, 0), 100_000))
    assert len({problem.prompt for problem in drawn}) == 100_000
    assert set(Counter(problem.template.name for problem in drawn[:400]).values()) == {20}
    assert list(Counter(problem.template.name for problem in drawn).values()).count(36) == 4


def test_every_finished_sentence_is_true():
    groups = [arithmetic.templates(group) for group in ("addition", "unseen", "subtraction")]
    for template in chain(*groups, *map(arithmetic.operation_templates, arithmetic.OPERATIONS)):
        for problem in islice(arithmetic.problems(template, POOLS, 0), 40):
            a, b, c = map(int, re.findall(r"\d+", problem.prompt + problem.answer))
            a, b = (b, a) if template.name.startswith("span") else (a, b)
            assert (
                c
                == {"addition": a + b, "subtraction": a - b, "multiplication": a * b, "division": a / b}[
                    template.operation
                ]
            )
            assert problem.answer in list("123456789")


def test_counterfactuals_change_only_what_their_kind_says():
    for problem in islice(arithmetic.drawn_evenly(arithmetic.templates("addition"), POOLS, 0), 40):
        swaps = problem.counterfactuals("words", 0)
        assert len({other.prompt for other in swaps} - {problem.prompt}) == 3
        for other in swaps:
            assert re.findall(r"\d+", other.prompt) == re.findall(r"\d+", problem.prompt)
            assert len(other.prompt.split()) == len(problem.prompt.split())
        for other in problem.counterfactuals("operands", 0):
            assert other.answer != problem.answer
            assert re.sub(r"\d", "", other.prompt) == re.sub(r"\d", "", problem.prompt)


def test_operand_positions_hold_the_operands(tokens):
    for problem in islice(
        arithmetic.drawn_evenly(arithmetic.templates("addition"), arithmetic.pools(tokens), 0), 40
    ):
        if query := problem.query(tokens):
            found = [
                tokens.text(query.prompt[position])[-1] for position in problem.operand_positions(tokens)
            ]
            assert found == [problem.fills["A"], problem.fills["B"]]


def test_an_answer_that_merges_with_its_prompt_is_dropped():
    grouped, split = Tokens(tiny.byte_level(split_digits=False)), Tokens(tiny.byte_level())
    problems = list(
        islice(arithmetic.problems(arithmetic.templates("addition")[0], POOLS | {"YYY": ["173"]}, 0), 30)
    )
    assert any(problem.query(grouped) is None for problem in problems)
    assert all(problem.query(split) for problem in problems)
