"""The `samples` stage of the user's own pairs: how they were read, and how the model does on them."""

from collections import Counter

import pandas as pd

from lesion.core.data.cells import hidden_characters
from lesion.core.methods.stats import Bootstrap
from lesion.core.runs.run import Tables
from lesion.core.studies import columns as c
from lesion.core.studies.pairs.own import OwnPairsStudy
from lesion.core.studies.pairs.study import PAIR
from lesion.core.studies.sentences import counted
from lesion.core.studies.settings import (
    PairSettings,
)
from lesion.core.studies.stage import Stage, Table
from lesion.core.studies.tables import dropped_table


def sample_tables(study: OwnPairsStudy) -> Tables:
    correct = study.scores["correct"]
    study.notes += study.settings.reading
    study.notes += hidden_characters(study.settings.rows, answer_column=2)
    if spaced := sum(row.spaced for row in study.rows):
        study.notes.append(
            f"A space was put between prompt and answer in {spaced} of {len(correct)} rows. To keep the text "
            "as it is, turn that off (--no-space)."
        )
    if not correct.all() and not study.settings.only_correct:
        study.notes.append(
            f"The model answers {correct.sum()} of {len(correct)} prompts. All of them are used."
        )
    return {
        "samples": study.samples_table(),
        "screening": pd.DataFrame([Bootstrap(len(correct), 0).accuracy(correct)]),
        "dropped": dropped_table(Counter({"answered wrongly": len(correct) - len(study.samples)})),
    }


def _methods(tables: Tables, settings: PairSettings) -> str:
    answered = " that the model answers greedily" if settings.only_correct else ""
    pairs = counted(len(tables["samples"]), "pair")
    return f"We used {pairs} of a prompt and a counterfactual{answered}, supplied by the user."


SAMPLES = Stage(
    name="samples",
    question="Does the model answer these prompts?",
    compute=sample_tables,
    tables={
        "samples": Table(
            "The pairs used. It is a pairs file", PAIR | {"row": "Its row in the file"} | c.SCORE
        ),
        "screening": Table("All rows", c.ACCURACY),
        "dropped": Table("Why rows were not used", c.DROPPED),
    },
    cost=lambda settings, sizes: sizes.length * sizes.samples,
    methods=_methods,
)
