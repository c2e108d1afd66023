"""Every study, as one record of its settings and its stages. Importing this does not import torch."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from lesion.core.errors import LesionError
from lesion.core.methods.metrics import OWN
from lesion.core.runs.run import Run, Tables
from lesion.core.runs.upgrade import with_positions
from lesion.core.stages.circuits import edges, imported
from lesion.core.stages.pairs import (
    circuit,
    dose,
    knockout,
    named_set,
    neurons,
    patch,
    positions,
    receivers,
    total,
)
from lesion.core.stages.pairs.baseline import cannot_do, nothing_to_find
from lesion.core.stages.sentences import ablated
from lesion.core.stages.settings import ArithmeticSettings, PairSettings, Settings, TypoSettings, from_record
from lesion.core.stages.stage import Stage
from lesion.core.stages.study import Study
from lesion.core.tasks.arithmetic import behaviour, counterfactuals, operations, transfer
from lesion.core.tasks.arithmetic import neurons as arithmetic_neurons
from lesion.core.tasks.arithmetic import samples as sums
from lesion.core.tasks.arithmetic.build import ArithmeticStudy
from lesion.core.tasks.pairs import samples as pairs
from lesion.core.tasks.pairs.build import OwnPairsStudy
from lesion.core.tasks.typos import ablation, curve, damage, deltas, kinds, many, roles
from lesion.core.tasks.typos import dose as typo_dose
from lesion.core.tasks.typos import named_set as typo_set
from lesion.core.tasks.typos import samples as words
from lesion.core.tasks.typos.build import TypoStudy


class StudyKind(NamedTuple):
    title: str
    #: The command that runs it.
    command: str
    settings: type[Settings]
    make: type[Study[Any, Any]]
    #: In the order in which they run. The first is `samples`.
    stages: dict[str, Stage]
    #: Those that find the units, and so run even when nothing is held out.
    finding: tuple[str, ...]


def _named(*stages: Stage) -> dict[str, Stage]:
    return {stage.name: stage for stage in stages}


_ON_REQUEST = (dose.DOSE, edges.STAGE, imported.STAGE)
STUDIES = {
    "arithmetic": StudyKind(
        "Arithmetic",
        "arithmetic",
        ArithmeticSettings,
        ArithmeticStudy,
        _named(
            sums.SAMPLES,
            patch.PATCH,
            knockout.KNOCKOUT,
            behaviour.BEHAVIOUR,
            transfer.TRANSFER,
            receivers.RECEIVERS,
            operations.OPERATIONS,
            arithmetic_neurons.NEURONS_WITH_GRIDS,
            circuit.CIRCUIT,
            counterfactuals.COUNTERFACTUALS,
            named_set.SET,
            total.TOTAL,
            *_ON_REQUEST,
        ),
        ("patch",),
    ),
    "typos": StudyKind(
        "Typos",
        "typos",
        TypoSettings,
        TypoStudy,
        _named(
            words.SAMPLES,
            deltas.DELTAS,
            ablation.ABLATION,
            curve.CURVE,
            many.MANY,
            kinds.KINDS_OF_TYPO,
            damage.DAMAGE,
            roles.ROLES,
            typo_set.SET,
            typo_dose.DOSE,
        ),
        ("deltas",),
    ),
    "pairs": StudyKind(
        "Own pairs",
        "patch",
        PairSettings,
        OwnPairsStudy,
        _named(
            pairs.SAMPLES,
            patch.PATCH,
            total.TOTAL,
            knockout.KNOCKOUT,
            receivers.RECEIVERS,
            neurons.NEURONS,
            circuit.CIRCUIT,
            positions.POSITIONS,
            named_set.SET,
            *_ON_REQUEST,
        ),
        ("patch", "total"),
    ),
}


def _brought(settings: Settings) -> list[str]:
    """The stages that exist because a setting was given."""
    stages = STUDIES[settings.study].stages.values()
    return [stage.name for stage in stages if stage.given and getattr(settings, stage.given)]


def all_stages(settings: Settings) -> list[str]:
    """The stages that a run with these settings can have."""
    stages, brought = STUDIES[settings.study].stages, _brought(settings)
    if getattr(settings, "receiver", None):  # the other stages build on effects on the logits
        return ["samples", "patch", *brought]
    return [name for name, stage in stages.items() if not stage.given or name in brought]


def finding_stages(settings: Settings) -> list[str]:
    """The stages that find the units. A function of the user's may have no gradient, which `total` needs."""
    names = [name for name in STUDIES[settings.study].finding if name in all_stages(settings)]
    return names[:1] if getattr(settings, "metric", "").startswith(OWN) else names


def default_stages(settings: Settings) -> list[str]:
    """The stages that run after `samples` when none are named."""
    stages, brought, first = STUDIES[settings.study].stages, _brought(settings), finding_stages(settings)
    usual = [
        name
        for name in all_stages(settings)[1:]
        if (stages[name].default or name in first) and name not in brought
    ]
    if getattr(settings, "receiver", None):
        return usual + brought
    return brought or (usual if getattr(settings, "hold_out", True) else first)


def chosen_stages(settings: Settings, names: Sequence[str] | None) -> list[str]:
    """The stages to run when these are asked for, in their order."""
    wanted = [names] if isinstance(names, str) else default_stages(settings) if names is None else names
    possible = all_stages(settings)
    if not isinstance(wanted, Collection):
        raise LesionError(f"The stages are {names!r}. Give a list of names, such as ['{possible[1]}'].")
    if unknown := [name for name in wanted if name not in possible]:
        why = " when it has a receiver" if getattr(settings, "receiver", None) else ""
        raise LesionError(
            f"The {settings.study} study has no stage {unknown[0]!r}{why}. Choose from {', '.join(possible[1:])}."
        )
    return [name for name in possible if name in ("samples", *_brought(settings), *wanted)]


def finding(stage: str, tables: Tables, settings: Settings) -> str | None:
    """A stage's answer in a sentence; `None` if it has none, or no tables yet."""
    record = STUDIES[settings.study].stages.get(stage)
    if not record or not record.made(tables):
        return None
    doubt = nothing_to_find(tables, settings) if stage != "samples" else None
    if doubt and not record.given:
        return f"{doubt} So no unit is said to do the job."
    said = record.finding(with_positions(tables, record.tables, settings.as_json()), settings)
    return f"{doubt} {said}" if doubt and cannot_do(tables) else said


def findings(run: Run) -> dict[str, str]:
    """The sentence of each of a run's stages that has one."""
    settings = from_record(run.record)
    return {stage: said for stage in run.record["stages"] if (said := finding(stage, run, settings))}


def methods_sentences(run: Run) -> list[str]:
    """What each stage did, for those that had anything to work on."""
    settings, stages = from_record(run.record), STUDIES[run.study].stages.values()
    said = [
        stage.methods(run, settings)
        for stage in stages
        if stage.name in run.record["stages"] and stage.made(run)
    ]
    # Each stage that ablates says what that means, and once is enough.
    for once in {ablated(settings), ablated(settings, named=True)}:
        first = next((n for n, text in enumerate(said) if once in text), None)
        said = [text if n == first else text.replace(f" {once}", "") for n, text in enumerate(said)]
    return said
