"""Arithmetic's `samples` stage: the sums that were kept, and how the model did on all that were tried."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from lesion.core.data.papers import arithmetic
from lesion.core.experiments.samples import targets_table
from lesion.core.model.spec import DEFAULT_MODEL
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.pairs.ranking import PAIR, pairs_table
from lesion.core.stages.sentences import SUGGEST_CHAT, counted, framing, interval
from lesion.core.stages.stage import Stage, Table
from lesion.core.stages.tables import PAIR_TARGETS, dropped_table
from lesion.core.stats.intervals import Bootstrap
from lesion.core.tasks.arithmetic.build import (
    SUMMARY,
    ArithmeticStudy,
    first_look,
    screened_sums,
    screening_summary,
)
from lesion.core.tasks.arithmetic.settings import ArithmeticSettings

_TEMPLATES = 20


def sample_tables(study: ArithmeticStudy) -> Tables:
    study.progress.partial(lambda: first_look(study))
    samples, tried = pairs_table(study), pd.DataFrame(screened_sums(study).tried)
    if len(samples) < study.settings.samples:
        study.notes.append(
            f"Only {len(samples):,} of the sums could be used, since the model must get a sum right and its "
            f"counterfactual must change the answer. So there are {counted(len(samples), 'sample')} and not "
            f"{study.settings.samples:,}."
        )
    if tried["correct"].mean() < 0.25:
        study.notes.append(
            f"This model is near chance on addition: it answered {tried['correct'].sum()} of {len(tried)} sums, "
            f"so the samples may be lucky guesses. Try a stronger model such as {DEFAULT_MODEL}."
        )
    texts = {template.name: template.text + "{C}" for template in arithmetic.templates("addition")}
    kept = samples["template"].value_counts()
    by_template: Iterable[dict[str, Any]] = (
        {
            "template": name,
            "text": texts[str(name)],
            **screening_summary(study, rows),
            "kept": kept.get(name, 0),
        }
        for name, rows in tried.groupby("template", sort=False)
    )
    on_kept = Bootstrap(len(samples), study.settings.seed).mean(
        samples["digits"].to_numpy(), "kept_digits_", share=True
    )
    if study.tokens.has_template and not study.settings.chat:
        study.notes.append(SUGGEST_CHAT)
    return {
        "samples": samples,
        "targets": targets_table(study.samples),
        "screening": pd.DataFrame([screening_summary(study, tried) | on_kept]),
        "templates": pd.DataFrame(by_template),
        "dropped": dropped_table(screened_sums(study).dropped),
    }


def _finding(tables: Tables, settings: ArithmeticSettings) -> str:
    tried, templates = tables["screening"].iloc[0], tables["templates"]
    used = (templates["kept"] > 0).sum()
    lost = f" The other {_TEMPLATES - used} gave no usable sum." if used < _TEMPLATES else ""
    return (
        f"The model gets {interval(tried, 'accuracy')} of {counted(int(tried['n']), 'sum')} right. The samples "
        f"are sums that it gets right, and they come from {used} of the {_TEMPLATES} templates.{lost}"
    )


def _methods(tables: Tables, settings: ArithmeticSettings) -> str:
    return (
        f"We kept {len(tables['samples']):,} one-digit sums that the model answers greedily, from "
        f"{(tables['templates']['kept'] > 0).sum()} of the {_TEMPLATES} templates of “Interpreting the Inner "
        "Mechanisms of Large Language Models in Mathematical Addition”, each "
        f"with a counterfactual of equal length that changes its {settings.counterfactual}; those that still gave "
        f"the answer were {'kept' if settings.keep_leaks else 'dropped'}. Samples were held out and resampled by "
        f"{settings.group}.{framing(settings)}"
    )


SAMPLES = Stage(
    name="samples",
    question="Which sums does the model answer?",
    compute=sample_tables,
    tables={
        "samples": Table(
            "The sums kept. It is a pairs file",
            PAIR
            | {"template": "Its name", "a": "The first operand", "b": "The second"}
            | {"probability": "Of the answer", "digits": "The probability of any digit"}
            | {"leak": "Whether the counterfactual gives the same answer"},
        ),
        "targets": PAIR_TARGETS,
        "screening": Table(
            "All sums tried", SUMMARY | c.bounded("kept_digits", "`digits`, on the samples kept")
        ),
        "templates": Table(
            "Those, by template",
            {"template": "Its name", "text": "Its text"} | SUMMARY | {"kept": "Samples kept"},
        ),
        "dropped": Table("Why sums were not kept", c.DROPPED),
    },
    cost=lambda settings, sizes: 3 * sizes.length * sizes.samples,
    finding=_finding,
    methods=_methods,
)
