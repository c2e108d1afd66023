"""The verdict on a set that the user named, which the `set` stage and the live panel both give."""

import pandas as pd

from lesion.core.model.changes import Change
from lesion.core.stages.sentences import outcome, paragraphs, row_of
from lesion.core.stages.settings import Settings
from lesion.core.stats.claims import read_rows, tested
from lesion.core.stats.contrasts import WORTH

_LOSS = WORTH["logprob"]


def tests_twice(settings: Settings) -> bool:
    """Whether a named set that is given its mean is also tested by resampling. It is, if the samples are pairs.

    A mean leaves in what both sides have in common. A head that marks a name as repeated, for instance, does that
    in a prompt and in its counterfactual alike.
    """
    change = settings.set_change
    averages = change.action == "mean" and not change.keep_only and not change.directions
    return averages and "counterfactual" in settings.averaged_inputs


def _matters(tests: pd.DataFrame | None) -> bool:
    return tests is not None and bool((read_rows(tests)["verdict"] == "more").any())


def _harmless(tests: pd.DataFrame) -> bool:
    """Whether a test excludes any loss worth having, at every position and whatever its controls do."""
    own = row_of(tests, measure="logprob")
    return bool(own["set_low"] > -_LOSS and own["where"] == "all" and not _matters(tests))


def set_verdict(tests: pd.DataFrame, resampled: pd.DataFrame | None, change: Change) -> str:
    """What the tests of a set show. An ablated one is cleared only if none of them finds that it matters."""
    if change.keep_only or change.action == "scale" or change.added:
        return tested(tests)
    own = row_of(tests, measure="logprob")
    if own["set_low"] > 0 and own["set_mean"] >= _LOSS and not _matters(resampled):
        return "The answer is likelier without them, so these units work against it."
    again = ""
    if resampled is not None:
        again = (
            f"Giving them their values on the counterfactuals instead takes accuracy {outcome(resampled)}."
        )
        if not _matters(tests) and not _harmless(resampled) and (_harmless(tests) or _matters(resampled)):
            return f"{again} {tested(resampled)}"
    if not _harmless(tests):
        return paragraphs(tested(tests), again)
    mean = "A mean leaves in what they do alike on all prompts. Setting them to zero removes that too."
    return paragraphs(
        f"The answer loses under {_LOSS} nats, so this test finds no part for these units on these prompts.",
        f"{again} {mean if change.action == 'mean' else ''}",
    )
