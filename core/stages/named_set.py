"""The `set` stage: a change that the user describes, against its controls. The live panel runs the same."""

from collections.abc import Callable, Sequence
from typing import Any

from lesion.core.experiments.conditions import Condition
from lesion.core.experiments.controls import Control, control_read, controls_of
from lesion.core.experiments.experiment import Experiment, Results, measure
from lesion.core.experiments.samples import Sample, require_positions, unseen, with_role
from lesion.core.model.changes import INTACT
from lesion.core.model.directions import where_zero_lies
from lesion.core.model.units import Shape
from lesion.core.runs.run import Tables
from lesion.core.stages import side_effects
from lesion.core.stages.flips import NO_FLIPS, described_prompts, study_prompts
from lesion.core.stages.sentences import (
    beside_draws,
    change_in_words,
    counted,
    interval,
    left_out,
    paragraphs,
    row_of,
    with_kinds,
    writes_in,
)
from lesion.core.stages.set_tests import described_tests, tests_tables
from lesion.core.stages.settings import Settings
from lesion.core.stages.stage import NARROW_INTERVALS, NO_TESTS, OTHER_CONTROLS, Sizes, Stage, condition_cost
from lesion.core.stages.study import Study
from lesion.core.stages.tables import by_input, described_by_input
from lesion.core.stages.verdict import Tested, Verdict, no_change, verdict


def set_samples(
    settings: Settings, samples: Sequence[Sample], note: Callable[[str], None]
) -> Sequence[Sample]:
    """Return those of a run's samples that the set is tested on."""
    require_positions(samples, settings.set_change)
    if settings.test_on == "held-out":
        if held_out := unseen(with_role(samples, "evaluate"), with_role(samples, "identify"), note):
            samples = held_out
        else:
            note("No held-out sample is left to test on, so those that chose the run's units are used.")
    if (most := settings.test_samples) and len(samples) > most:
        note(f"The set is tested on the first {most:,} of {len(samples):,} samples.")
    return samples[:most]


def set_experiment(
    settings: Settings,
    samples: Sequence[Sample],
    controls: Sequence[Control] = (),
    first_draws: int | None = None,
) -> Experiment:
    """Return the set's experiment. `controls` and `first_draws` can leave some of its arms out, for a quick look."""
    draws = dict.fromkeys(controls or controls_of(settings.set_change), settings.test_draws(named=True))
    own = Condition(settings.set_change, {"units": "set"}, draws, first_draws=first_draws)
    conditions = [Condition(INTACT, {"units": "none"}), own]
    return Experiment(samples, conditions, settings.seed, settings.inputs, other_draws=settings.draws)


def tests_twice(settings: Settings) -> bool:
    """Whether a named set that is given its mean is also tested by resampling. It is, if the samples are pairs.

    A mean leaves in what both sides have in common. A head that marks a name as repeated, for instance, does that
    in a prompt and in its counterfactual alike.
    """
    change = settings.set_change
    averages = change.action == "mean" and not change.keep_only and not change.directions
    return averages and "counterfactual" in settings.averaged_inputs


def second_experiment(settings: Settings, samples: Sequence[Sample], shape: Shape) -> Experiment | None:
    """Return the set's test with its values on the counterfactuals, if it has one."""
    if not tests_twice(settings):
        return None
    control = control_read(shape, settings.set_change)
    return set_experiment(settings.model_copy(update={"ablation": "resample"}), samples, [control])


def set_tables(study: Study[Any]) -> tuple[Tables, Results]:
    settings, first = study.settings, study.settings.inputs[0]
    samples = set_samples(settings, study.samples, study.note)
    for note in where_zero_lies(settings.set_change.with_directions(study.direction).removed):
        study.note(note)
    results = measure(set_experiment(settings, samples), study, "Testing the set")
    tables = {**by_input(results, "set"), **tests_tables("set", results[first].tests())}
    if settings.set_change.does_nothing:
        return tables, results
    tables["set_prompts"] = study_prompts(study, results[first])
    tables |= side_effects.side_effects(study, "set_", settings.set_change, named=True)
    if again := second_experiment(settings, samples, study.shape):
        tables |= tests_tables("set_resampled", measure(again, study, "Resampling the set")[first].tests())
    return tables, results


def _done(settings: Settings) -> str:
    """Return the change as the subject of a sentence."""
    change = settings.set_change
    if change.directions or change.elsewhere:
        said = change_in_words(change)
        return f"{said[0].upper()}{said[1:]}"
    named = with_kinds(change.units)
    if change.action == "scale":
        named = f"all but {named}" if change.keep_only else named
        return f"Multiplying {named} by {change.amount:g} {change.at()}"
    return f"{'Leaving on only' if change.keep_only else 'Switching off'} {named} {change.at()}"


def set_verdict(tables: Tables, settings: Settings) -> Verdict | None:
    """Return the verdict that the stage's tables give, or `None` for an old run that has no test."""
    if settings.set_change.does_nothing:
        return no_change(_done(settings))
    if not (tested := Tested.among(tables, "set")):
        return None
    held_out = tested.prompts is not None and (tested.prompts["role"] == "evaluate").all()
    noun = f"held-out {settings.noun}" if held_out else settings.noun
    return verdict(
        _done(settings), settings.set_change, tested, settings, noun, Tested.among(tables, "set_resampled")
    )


def _finding(tables: Tables, settings: Settings) -> str:
    first, change = settings.inputs[0], settings.set_change
    if not (found := set_verdict(tables, settings)):
        intact, own = (row_of(tables["set"], input=first, choice=choice) for choice in ("none", "top"))
        return (
            f"{_done(settings)} takes {settings.accuracy_words} on {counted(own['n'], 'sample')} from "
            f"{intact['accuracy']:.0%} to {interval(own, 'accuracy')}."
        )
    if change.does_nothing:
        return str(found)
    return paragraphs(
        str(found),
        writes_in(settings, change),
        side_effects.finding(tables, "set_", settings),
        f"{left_out(tables, settings)} If you chose these units by looking at these same prompts, test them on new "
        "ones too.",
    )


def _methods(tables: Tables, settings: Settings) -> str:
    change, scaled = settings.set_change, settings.scale_by is not None
    if change.does_nothing:
        return str(no_change(_done(settings)))
    if change.directions:
        return (
            f"{_done(settings)} was measured on {counted(tables['set']['n'].iloc[0], 'sample')}, "
            f"{beside_draws(tables, 'set', settings)}. A control direction has the same length. It was found with the "
            "texts' labels shuffled or, for a vector from a file, has its coordinates' signs drawn at random. Any "
            "other units were layer-matched. Nothing was added at the first position."
        ) + side_effects.methods(tables, "set_", settings)
    units = "Every unit of its kind but the set" if change.keep_only else "The set"
    said = (
        f"{units} {settings.units} was {settings.change_words(change) if scaled else 'ablated'} on "
        f"{counted(tables['set']['n'].iloc[0], 'sample')}, {beside_draws(tables, 'set', settings)}."
    )
    if not scaled:
        said += f" An ablated unit was {settings.change_words(change)}."
    if "set_resampled_tests" in tables:
        said += " It was tested again with its values on the counterfactuals."
    return said + side_effects.methods(tables, "set_", settings)


def _cost(settings: Settings, sizes: Sizes) -> float:
    draws, one = settings.test_draws(named=True), condition_cost(settings, sizes, named=True)
    changes = (2 + tests_twice(settings)) * draws + (len(settings.inputs) - 1) * (1 + 2 * settings.draws)
    held_out = sizes.evaluate if settings.test_on == "held-out" else 0
    samples = min(held_out or sizes.samples, settings.test_samples or sizes.samples)
    return samples * (3 * sizes.length + changes * one) + side_effects.cost(settings, draws, one > 1)


SET = Stage(
    name="set",
    question="What does this set of units do?",
    compute=lambda study: set_tables(study)[0],
    tables=described_by_input(
        "set", "Accuracy with the set and its controls changed", {"units": "`none` or `set`"}
    )
    | described_tests("set", "The set")
    | described_prompts("set", "the change")
    | described_tests("set_resampled", "The set given its values on the counterfactuals")
    | side_effects.described("set_", "The set"),
    check=side_effects.check,
    cost=_cost,
    finding=_finding,
    methods=_methods,
    given=lambda settings: bool(settings.units),
    changes=(NARROW_INTERVALS, NO_TESTS, OTHER_CONTROLS, NO_FLIPS),
)
