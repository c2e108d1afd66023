"""What an ablated unit is given: its mean, its value on another prompt, or zero. This imports no torch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from lesion.core.model.answers import Donor, Query, shared_length
from lesion.core.model.changes import Where
from lesion.core.model.tokens import Ids

Ablation = Literal["mean", "resample", "zero"]


def mode_of(study: str, ablation: Ablation | None) -> Ablation:
    """The user's choice, or else that of the study's paper."""
    return ablation or ("zero" if study == "typos" else "mean")


def where_of(settings: Mapping[str, Any], named: bool = False) -> Where:
    """Where units are ablated, unless the user says: those that a study found, where it found them.

    Patching finds its heads at the last position. A unit that the user `named` may act anywhere.
    """
    return settings.get("where", "all") or ("all" if named else "last")


def where_words(where: Where) -> str:
    return "every position" if where == "all" else "the last position"


def ablation_words(study: str, settings: Mapping[str, Any], where: Where) -> str:
    """What follows "an ablated unit is", from a run's settings."""
    mode, at = mode_of(study, settings.get("ablation")), f"at {where_words(where)}"
    if mode == "zero":
        return f"set to zero {at}"
    if mode == "resample":
        if study == "typos":
            return f"given its value on another sample’s clean input {at}"
        return f"given its value on the counterfactual {at}, which writes the counterfactual in"
    over = (
        "prompts and counterfactuals together" if settings.get("mean_over") == "both" else "counterfactuals"
    )
    over = "clean inputs" if study == "typos" else over
    return f"given its mean over {over} {at}" + (
        ", with a mean of its own for each position" if where == "all" else ""
    )


def with_donor(query: Query, prompt: Ids, where: Where) -> Query:
    """The query, to be resampled from another prompt that is followed by the same answer.

    Tokens are paired from the start while the prompts agree, and otherwise from the end.
    """
    length, shift = len(query.prompt), len(prompt) - len(query.prompt)
    common = min(shared_length(query.prompt, prompt), length - 1, len(prompt) - 1)
    first = length - 1 if where == "last" else common  # before that a unit would get its own value
    positions = tuple(max(at + shift, common) if at >= first else -1 for at in range(len(query.ids)))
    return replace(query, donor=Donor(prompt + query.ids[length:], positions))
