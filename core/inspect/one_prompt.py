"""Making a change ready to act on one prompt, with the means and the named positions of the run that it came from."""

from collections.abc import Callable
from dataclasses import replace

from lesion.core.errors import LesionError, keyword
from lesion.core.experiments.samples import Sample
from lesion.core.inspect.live_runner import LiveRunner
from lesion.core.methods.prompting import Applied
from lesion.core.model.answers import Query
from lesion.core.model.tokens import Ids
from lesion.core.requests.asked_change import Asked


def applied_to(ids: Ids, asked: Asked, runner_of: Callable[[Asked], LiveRunner]) -> Applied:
    """Return the very change that was asked for, or refuse. `runner_of` is called only if samples are needed."""
    change = asked.change
    if change.takes_values and change.action == "resample":
        raise LesionError(
            "This change gives its units their values on each prompt's counterfactual, and one prompt has none. Give "
            "them their means or zero instead."
        )
    if not ids or not (change.takes_values or change.named_positions):
        return Applied(change)
    if asked.settings is None:
        needs = (
            "gives its units their means over"
            if change.takes_values
            else "acts at positions that are named by"
        )
        raise LesionError(
            f"This change {needs} a task's samples, and the store has no run that says which. Name a run of that "
            f"task ({keyword('run')}), or zero the units instead ({keyword('zero')})."
        )
    runner, name = runner_of(asked), asked.settings.inputs[0]
    known = (sample for sample in runner.samples if sample.ids(name) == ids)
    sample = next(known, None) or Sample(0, {name: Query(ids, (0,))}, 0)
    if lacking := set(change.named_positions) - set(sample.positions):
        raise LesionError(
            f"This change acts at “{min(lacking)}”, a position that only the task's own prompts name. Give one of "
            "those, or choose other positions."
        )
    # The stored means are of the last position, and do not serve where that is also the first.
    means = runner.means_for(change, short_prompt=len(ids) == 1) or None
    return Applied(change, means, replace(runner.query(sample, name, change), prompt=ids))
