"""The `transfer` stage: addition's key heads knocked out on unseen sums and on subtraction (Figure 8)."""

from collections import Counter
from itertools import islice

import numpy as np
import pandas as pd

from lesion.core.data.papers import arithmetic
from lesion.core.errors import Unavailable
from lesion.core.experiments.conditions import Condition
from lesion.core.experiments.samples import of_queries
from lesion.core.model.changes import INTACT
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.pairs.predictions import top_tokens
from lesion.core.stages.pairs.ranking import key_heads
from lesion.core.stages.sentences import beside_draws, counted, interval, paragraphs, row_of
from lesion.core.stages.set_tests import against_controls, described_tests, tests_tables
from lesion.core.stages.stage import NARROW_INTERVALS, NO_TESTS, OTHER_CONTROLS, Stage, Table, condition_cost
from lesion.core.stages.tables import labelled
from lesion.core.stages.verdict import Tested, verdict
from lesion.core.stats.intervals import Bootstrap
from lesion.core.tasks.arithmetic.build import ArithmeticStudy, word_pools
from lesion.core.tasks.arithmetic.settings import ArithmeticSettings


def transfer(study: ArithmeticStudy) -> Tables:
    settings = study.settings
    conditions = [Condition(INTACT), against_controls(settings, settings.change(key_heads(study)))]
    overall, by_template, baselines, examples, draws = {}, [], [], {}, {}
    made = []
    for task in ("unseen", "subtraction"):
        problems = [
            (problem, query)
            for template in arithmetic.templates(task)
            for problem in islice(
                arithmetic.problems(template, word_pools(study), settings.seed), settings.side_samples
            )
            if (query := problem.query(study.tokens))
        ]
        asked = Counter(problem.template.name for problem, _ in problems)
        if short := [t.name for t in arithmetic.templates(task) if not asked[t.name]]:
            study.notes.append(
                f"This tokenizer gives the answer no token of its own in these {task} templates, which are left "
                f"out: {', '.join(short)}."
            )
        queries = [query for _, query in problems]
        correct = study.answers(f"Screening {task}", queries)["correct"] if queries else np.zeros(0, bool)
        names = np.array([problem.template.name for problem, _ in problems])
        for name in dict.fromkeys(names):
            found = correct[names == name]
            baselines.append({"task": task, "template": name, **Bootstrap(len(found), 0).accuracy(found)})
        kept, names = [problems[n] for n in np.flatnonzero(correct)], names[correct]
        if not kept:
            study.notes.append(
                f"The model answers none of the {len(problems)} {task} prompts that it can be asked."
            )
            continue
        samples = of_queries([query for _, query in kept])
        measured = study.measure(f"Knocking heads out on {task}", samples, conditions)
        made.append(measured.tests(task=task))
        overall[task], draws[task], firsts = measured.accuracy(), measured.draws(), {}
        for name in dict.fromkeys(names):
            rows = np.flatnonzero(names == name)
            by_template.append(
                measured.of_samples([samples[n] for n in rows]).accuracy(task=task, template=name)
            )
            firsts[int(rows[0])] = kept[rows[0]][0].prompt
        examples[task] = top_tokens(study.tokens, measured.scores, firsts)
    if not overall:
        raise Unavailable("There is nothing to test transfer on. Try a stronger model.")
    return {
        "transfer": labelled("task", overall),
        "transfer_templates": pd.concat(by_template, ignore_index=True),
        "transfer_screening": pd.DataFrame(baselines),
        "transfer_draws": labelled("task", draws),
        "transfer_tokens": labelled("task", examples),
        **tests_tables("transfer", *made),
    }


def _finding(tables: Tables, settings: ArithmeticSettings) -> str:
    table, names = tables["transfer"], {"unseen": "newly worded sums", "subtraction": "subtraction"}
    said, change = [], settings.change()
    for task in table["task"].unique():
        row, done = (
            row_of(table, task=task, choice="top"),
            f"On {names[task]}, switching off addition's key heads",
        )
        if tested := Tested.among(tables, "transfer", task=task):
            found = verdict(done, change, tested, settings, "prompt")
            said += [" ".join(found.lead), " ".join(found.evidence)]
        else:
            said.append(
                f"{done} leaves an accuracy of {interval(row, 'accuracy')} on {counted(row['n'], 'prompt')}."
            )
    return paragraphs(*said, "These are the prompts that the intact model gets right.")


def _methods(tables: Tables, settings: ArithmeticSettings) -> str:
    counts = tables["transfer"].groupby("task", sort=False)["n"].first()
    prompts = " and ".join(f"{n:,} {task}" for task, n in counts.items())
    return (
        f"The key heads were also knocked out on {prompts} prompts of other templates that the model answers, "
        f"{beside_draws(tables, 'transfer', settings)}."
    )


_TASK, _TEMPLATE = {"task": "`unseen` sums, or `subtraction`"}, {"template": "Its name"}
TRANSFER = Stage(
    name="transfer",
    question="Do other sums, and subtraction, need the same heads?",
    compute=transfer,
    tables={
        "transfer": Table("Accuracy without addition's key heads", _TASK | c.CHOICE | c.CONDITION),
        "transfer_templates": Table("That, by template", c.CHOICE | _TASK | _TEMPLATE | c.CONDITION),
        "transfer_screening": Table("The intact model on all prompts tried", _TASK | _TEMPLATE | c.ACCURACY),
        "transfer_draws": Table("Each draw", _TASK | c.CHOICE | c.ONE_DRAW),
        "transfer_tokens": Table("What the model says with and without the heads", _TASK | c.TOP_TOKENS),
        **described_tests("transfer", "The key heads on each task", _TASK),
    },
    changes=(NARROW_INTERVALS, NO_TESTS, OTHER_CONTROLS),
    cost=lambda settings, sizes: (
        14
        * settings.side_samples
        * (1.5 * sizes.length + settings.test_draws() * condition_cost(settings, sizes))
    ),
    finding=_finding,
    methods=_methods,
)
