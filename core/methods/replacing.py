"""What an ablated unit is given: its mean, its value on another prompt, or zero. This imports no torch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from lesion.core.model.answers import Donor, Query, shared_length
from lesion.core.model.tokens import Ids
from lesion.core.model.units import Where

Ablation = Literal["mean", "resample", "zero"]


def mode_of(study: str, ablation: Ablation | None) -> Ablation:
    """The user's choice, or else that of the study's paper."""
    return ablation or ("zero" if study == "typos" else "mean")


def ablation_words(study: str, settings: Mapping[str, Any]) -> str:
    """What follows "an ablated unit is", from a run's settings."""
    typos = study == "typos"
    given = {
        "zero": "set to zero",
        "mean": f"given its mean over {'clean inputs' if typos else 'counterfactuals'}",
        "resample": f"given its value on {'another word’s clean input' if typos else 'a counterfactual'}",
    }[mode_of(study, settings.get("ablation"))]
    return f"{given}, at {'every position' if settings.get('where', 'all') == 'all' else 'the last position'}"


def with_donor(query: Query, prompt: Ids, where: Where) -> Query:
    """The query, to be resampled from another prompt that is followed by the same answer.

    Tokens are paired from the start while the prompts agree, and otherwise from the end.
    """
    length, shift = len(query.prompt), len(prompt) - len(query.prompt)
    common = min(shared_length(query.prompt, prompt), length - 1, len(prompt) - 1)
    first = length - 1 if where == "last" else common  # before that a unit would get its own value
    positions = tuple(max(at + shift, common) if at >= first else -1 for at in range(len(query.ids)))
    return replace(query, donor=Donor(prompt + query.ids[length:], positions))
