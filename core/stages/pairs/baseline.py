"""Whether the user's pairs can show anything: whether the model does the task, and the counterfactuals undo it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lesion.core.data.templates.builtin import TEMPLATES
from lesion.core.methods.effects import clearly_positive
from lesion.core.methods.metrics import OWN, metric_of
from lesion.core.model.spec import DEFAULT_MODEL
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.sentences import counted
from lesion.core.stages.settings import Settings
from lesion.core.stats.claims import amount
from lesion.core.stats.intervals import Bootstrap

#: Counterfactuals undo the task if they lower accuracy by this much, or else the answer's score by this many nats.
_ANSWERS, _NATS = 0.25, 1.0
#: A model that seldom gives the answer must at least favour it: over the wrong one, or else with 1% probability.
_FAVOURED = {"logit-diff": 0.0, "logprob": math.log(0.01)}
_LARGER = "HuggingFaceTB/SmolLM2-1.7B"

COLUMNS = (
    {
        "counterfactual_accuracy": "The share of counterfactuals after which the model gives the prompt's answer"
    }
    | {
        "prompt_mean": "The answer's mean score after the prompts",
        "counterfactual_mean": "And after the others",
    }
    | c.bounded("contrast", "The first mean less the second, in nats")
    | {
        "score": "That score: `logit-diff` for a metric with wrong answers, and else the whole answer's `logprob`",
        "verdict": "`contrast`, `no contrast`, or `cannot do` if the model also gets few answers right",
        "suggested": "A model to try, if it answers few",
    }
)


def judged(
    correct: np.ndarray, scores: np.ndarray, bootstrap: Bootstrap, settings: Any, model: str
) -> dict[str, Any]:
    """The columns of `COLUMNS`, from whether each answer is given and its score, each as pairs × the two sides.

    A model often prefers the right answer without ranking it first ("The capital of France is the"), so a clear
    contrast can be enough where accuracy is low.
    """
    contrast, (accuracy, kept) = scores[:, 0] - scores[:, 1], correct.mean(axis=0)
    score = "logit-diff" if metric_of(settings.metric).needs == "wrong answer" else "logprob"
    favoured = accuracy >= _ANSWERS or scores[:, 0].mean() > _FAVOURED[score]
    enough = favoured and (accuracy - kept >= _ANSWERS or contrast.mean() >= _NATS)
    verdict = "cannot do" if accuracy < _ANSWERS else "no contrast"
    able = TEMPLATES[settings.task].model if settings.task in TEMPLATES else DEFAULT_MODEL
    return {
        "counterfactual_accuracy": kept,
        "prompt_mean": scores[:, 0].mean(),
        "counterfactual_mean": scores[:, 1].mean(),
        **bootstrap.mean(contrast, "contrast_"),
        "score": score,
        "verdict": "contrast" if enough and clearly_positive(contrast, bootstrap.group_of) else verdict,
        "suggested": next(
            name for name in (able, DEFAULT_MODEL, _LARGER) if name.split("/")[-1] != model.split("/")[-1]
        ),
    }


def _row(tables: Tables) -> Any:
    """The judgement, or `None` for a run that has none."""
    table = tables.get("screening")
    return table.iloc[0] if table is not None and "verdict" in table else None


def cannot_do(tables: Tables) -> bool:
    return (row := _row(tables)) is not None and row["verdict"] == "cannot do"


def _answers(row: Any) -> str:
    return f"The model gets {round(row['accuracy'] * row['n']):,} of {counted(row['n'], 'prompt')} right"


def _means(row: Any) -> str:
    prompt, other = (f"{row[name]:z.2f}".replace("-", "−") for name in ("prompt_mean", "counterfactual_mean"))
    words, gap = (
        metric_of(row["score"]).words,
        amount(
            row["contrast"],
            row["contrast_low"],
            row["contrast_high"],
            "logprob",
            metric_of(row["score"]).unit,
        ),
    )
    return (
        f"{words[0].upper()}{words[1:]} averages {prompt} on the prompts and {other} on the counterfactuals, so on "
        f"the prompts it is {gap}."
    )


def shows_nothing(tables: Tables, settings: Mapping[str, Any]) -> bool:
    """Whether the pairs cannot show which units do the task.

    A metric that does not read the answer, such as KL or the user's own, is not judged by the answer.
    """
    if (
        "hold_out" not in settings
        or settings["metric"].startswith(OWN)
        or not metric_of(settings["metric"]).signed
    ):
        return False
    return (row := _row(tables)) is not None and row["verdict"] != "contrast"


def nothing_to_find(tables: Tables, settings: Settings) -> str | None:
    """Why the pairs show nothing, or `None` if they do."""
    if not shows_nothing(tables, settings.as_json()):
        return None
    row = _row(tables)
    if row["verdict"] == "cannot do":
        return (
            f"{_answers(row)}. {_means(row)} That does not show that it can do this task. Try a stronger model, such "
            f"as {row['suggested']}, or check the answers and the counterfactuals."
        )
    return (
        f"{_means(row)} The pairs do not contrast: the model gives the answer after {row['accuracy']:.0%} of the "
        f"prompts and {row['counterfactual_accuracy']:.0%} of the counterfactuals. Write counterfactuals that change "
        "the answer."
    )


def finding(tables: Tables, settings: Settings) -> str | None:
    """How the model does on the pairs, which comes before any unit."""
    if (row := _row(tables)) is None:
        return None
    if doubt := nothing_to_find(tables, settings):
        return doubt
    stronger = (
        f" A stronger model, such as {row['suggested']}, may answer more." if rarely_answers(tables) else ""
    )
    return f"{_answers(row)}. {_means(row)}{stronger}"


def rarely_answers(tables: Tables) -> str:
    """Return a warning if the model favours the right answers but seldom gives them, and else ""."""
    if (row := _row(tables)) is None or row["verdict"] != "contrast" or row["accuracy"] >= 0.5:
        return ""
    return f"{_answers(row)}, so these effects are on how much it favours the answer, not on what it says."
