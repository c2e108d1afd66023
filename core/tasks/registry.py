"""Every task, as one record, and what follows from a run's settings. Importing this does not import torch."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from lesion.core.errors import LesionError, keyword
from lesion.core.runs import upgrade
from lesion.core.runs.run import Run, Tables
from lesion.core.stages.edges import imported, search
from lesion.core.stages.named_set import SET
from lesion.core.stages.pairs import (
    dose,
    knockout,
    neurons,
    patch,
    positions,
    ranking,
    receivers,
    smallest_set,
    total,
)
from lesion.core.stages.pairs.baseline import cannot_do, nothing_to_find
from lesion.core.stages.pairs.unit_map import EFFECTS
from lesion.core.stages.sentences import ablated, paragraphs
from lesion.core.stages.settings import Settings
from lesion.core.stages.task import Task
from lesion.core.tasks.arithmetic import behaviour, counterfactuals, operations, transfer
from lesion.core.tasks.arithmetic import build as sums
from lesion.core.tasks.arithmetic.neurons import NEURONS_WITH_GRIDS
from lesion.core.tasks.arithmetic.samples import SAMPLES as SUM_SAMPLES
from lesion.core.tasks.arithmetic.settings import ArithmeticSettings
from lesion.core.tasks.direction import layers, removal, steering, texts
from lesion.core.tasks.direction import reading as texts_reading
from lesion.core.tasks.direction.settings import DirectionSettings
from lesion.core.tasks.explain import cuts, nodes, prompt
from lesion.core.tasks.explain.settings import ExplainSettings
from lesion.core.tasks.pairs import build as pairs
from lesion.core.tasks.pairs import reading as pairs_reading
from lesion.core.tasks.pairs.samples import SAMPLES as PAIR_SAMPLES
from lesion.core.tasks.pairs.settings import PairSettings
from lesion.core.tasks.prompts import reading as prompts_reading
from lesion.core.tasks.prompts import samples as prompts
from lesion.core.tasks.prompts.settings import PromptSettings
from lesion.core.tasks.replies import growth, rates
from lesion.core.tasks.replies import prompts as replies
from lesion.core.tasks.replies import reading as replies_reading
from lesion.core.tasks.replies.settings import ReplySettings
from lesion.core.tasks.typos import ablation, curve, damage, deltas, kinds, many, roles
from lesion.core.tasks.typos import build as words
from lesion.core.tasks.typos import dose as typo_dose
from lesion.core.tasks.typos import reading as words_reading
from lesion.core.tasks.typos.samples import SAMPLES as WORD_SAMPLES
from lesion.core.tasks.typos.settings import TypoSettings
from lesion.core.tasks.typos.unit_map import DELTAS

_ON_REQUEST = (dose.DOSE, search.STAGE, imported.STAGE)
ARITHMETIC = Task(
    title="Arithmetic",
    command="arithmetic",
    function="run_arithmetic",
    help="run the arithmetic study",
    settings=ArithmeticSettings,
    build=sums.build,
    steps=(
        SUM_SAMPLES,
        patch.PATCH,
        knockout.KNOCKOUT,
        behaviour.BEHAVIOUR,
        transfer.TRANSFER,
        receivers.RECEIVERS,
        operations.OPERATIONS,
        NEURONS_WITH_GRIDS,
        smallest_set.CIRCUIT,
        counterfactuals.COUNTERFACTUALS,
        SET,
        total.TOTAL,
        *_ON_REQUEST,
    ),
    sizes=sums.sizes,
    fingerprint=sums.fingerprint,
    finding=("patch",),
    strength=ranking.effect_strength,
    chosen=lambda run: ("head", run.record["settings"]["top"]),
    unscreened=sums.unscreened,
    none_held_out=ranking.NONE_HELD_OUT,
    unit_map=EFFECTS,
)
TYPOS = Task(
    title="Typos",
    command="typos",
    function="run_typos",
    help="run the typo study",
    settings=TypoSettings,
    build=words.build,
    steps=(
        WORD_SAMPLES,
        deltas.DELTAS,
        ablation.ABLATION,
        curve.CURVE,
        many.MANY,
        kinds.KINDS_OF_TYPO,
        damage.DAMAGE,
        roles.ROLES,
        ablation.SET_WITH_SPECIFICITY,
        typo_dose.DOSE,
    ),
    sizes=words.sizes,
    fingerprint=words.fingerprint,
    finding=("deltas",),
    strength=words.delta_strength,
    chosen=lambda run: ("neuron", int(run["neurons"]["top"].sum()) if "neurons" in run else 0),
    unscreened=words.unscreened,
    read=words_reading.read,
    rows_file=words_reading.FILE,
    unit_map=DELTAS,
    none_held_out=f"No sample is held out to test on. Set {keyword('identify')} below the number of samples.",
)
OWN_PAIRS = replace(
    ARITHMETIC,
    title="Own pairs",
    command="patch",
    function="run_pairs",
    help="path-patch your own pairs, or a built-in task",
    settings=PairSettings,
    build=pairs.build,
    steps=(
        PAIR_SAMPLES,
        patch.PATCH,
        total.TOTAL,
        knockout.KNOCKOUT,
        receivers.RECEIVERS,
        neurons.NEURONS,
        smallest_set.CIRCUIT,
        positions.POSITIONS,
        SET,
        *_ON_REQUEST,
    ),
    sizes=pairs.sizes,
    fingerprint=pairs.fingerprint,
    parts=pairs.parts,
    finding=("patch", "total"),
    unscreened=pairs.unscreened,
    read=pairs_reading.read,
    rows_file=pairs_reading.FILE,
    always_printed=("metric",),
)
OWN_PROMPTS = Task(
    title="Own prompts",
    command="test",
    function="run_prompts",
    help="test a set of units on your own prompts with answers, which need no counterfactuals",
    settings=PromptSettings,
    build=prompts.build,
    steps=(prompts.SAMPLES, SET),
    sizes=prompts.sizes,
    fingerprint=prompts.fingerprint,
    read=prompts_reading.read,
    rows_file=prompts_reading.FILE,
)
EXPLAIN = Task(
    title="Explanation",
    command="explain",
    function="explain",
    help="find the heads and neurons that made one token follow one prompt",
    settings=ExplainSettings,
    build=prompt.build,
    steps=(prompt.SAMPLES, nodes.NODES, cuts.CUTS, prompt.REPLY),
    sizes=prompt.sizes,
    of_one_prompt=True,
    run_name=lambda settings: f"Why, after “{settings.prompt[-40:]}”",
)
DIRECTION = Task(
    title="Direction",
    command="direction",
    function="find_direction",
    help="find the direction between two sets of texts, and test whether it steers",
    settings=DirectionSettings,
    build=texts.build,
    steps=(texts.SAMPLES, layers.LAYERS, steering.STEERING, removal.REMOVAL),
    sizes=texts.sizes,
    read=texts_reading.read,
    run_name=lambda settings: f"d:{settings.name}",
    finding=("layers",),
    strength=lambda run, kind: run[f"{kind}s"]["found"],
)
REPLIES = Task(
    title="Habit",
    command="replies",
    function="run_replies",
    help="find the units behind a habit of whole replies, and test whether switching them off removes it",
    settings=ReplySettings,
    build=replies.build,
    steps=(replies.SAMPLES, growth.GROWTH, rates.RATES),
    sizes=replies.sizes,
    read=replies_reading.read,
    run_name=lambda settings: f"Habit{settings.subject}",
    finding=("growth",),
    strength=lambda run, kind: 1 / run[f"{kind}s"]["rank"],
    chosen=growth.chosen,
    test_stage="rates",
)
TASKS = {
    task.settings.study: task
    for task in (ARITHMETIC, TYPOS, OWN_PAIRS, OWN_PROMPTS, EXPLAIN, DIRECTION, REPLIES)
}
#: Each setting of any task, by name.
OPTIONS = {name: option for task in TASKS.values() for name, option in task.settings.options().items()}


def from_record(record: dict[str, Any]) -> Settings:
    """The settings in a run.json."""
    try:
        kind = TASKS[record["study"]].settings
        return kind(**upgrade.settings_of(record, kind.options()))
    except (KeyError, TypeError, AttributeError) as error:
        raise LesionError("This is not the record of a run. Give the run.json of an exported run.") from error


def _brought(settings: Settings) -> list[str]:
    """Return the optional stages that these settings ask for."""
    stages = TASKS[settings.study].stages.values()
    return [stage.name for stage in stages if stage.given and stage.given(settings)]


def all_stages(settings: Settings) -> list[str]:
    """The stages that a run with these settings can have."""
    stages, brought = TASKS[settings.study].stages, _brought(settings)
    if settings.paths_end_at:  # the other stages build on effects on the logits
        return ["samples", "patch", *brought]
    return [name for name, stage in stages.items() if not stage.given or name in brought]


def finding_stages(settings: Settings) -> list[str]:
    """The stages that find the units. A function of the user's may have no gradient, which `total` needs."""
    names = [name for name in TASKS[settings.study].finding if name in all_stages(settings)]
    return names[:1] if settings.has_own_metric else names


def default_stages(settings: Settings) -> list[str]:
    """The stages that run after `samples` when none are named."""
    stages, brought, first = TASKS[settings.study].stages, _brought(settings), finding_stages(settings)
    usual = [
        name
        for name in all_stages(settings)[1:]
        if (stages[name].default or name in first) and name not in brought
    ]
    if settings.paths_end_at:
        return usual + brought
    return brought or (usual if settings.holds_out else first)


def chosen_stages(settings: Settings, names: Sequence[str] | None) -> list[str]:
    """The stages to run when these are asked for, in their order."""
    wanted = [names] if isinstance(names, str) else default_stages(settings) if names is None else names
    possible = all_stages(settings)
    if not isinstance(wanted, Collection):
        raise LesionError(f"The stages are {names!r}. Give a list of names, such as ['{possible[-1]}'].")
    if unknown := [name for name in wanted if name not in possible]:
        why = " when it has a receiver" if settings.paths_end_at else ""
        raise LesionError(
            f"The {settings.study} study has no stage {unknown[0]!r}{why}. "
            f"Choose from {', '.join(possible[1:] or possible)}."
        )
    return [name for name in possible if name in ("samples", *_brought(settings), *wanted)]


def finding(stage: str, tables: Tables, settings: Settings) -> str | None:
    """A stage's answer in a sentence; `None` if it has none, or no tables yet."""
    record = TASKS[settings.study].stages.get(stage)
    if not record or not record.made(tables):
        return None
    doubt = nothing_to_find(tables, settings) if stage != "samples" else None
    if doubt and not record.given:
        return f"{doubt} So no unit is said to do the job."
    said = record.finding(upgrade.with_positions(tables, record.tables, settings.as_json()), settings)
    if not said or not doubt or not cannot_do(tables):
        return said
    answer, *evidence = said.splitlines()
    return paragraphs(answer, doubt, *evidence)


def findings(run: Run) -> dict[str, str]:
    """The sentence of each of a run's stages that has one."""
    settings = from_record(run.record)
    return {stage: said for stage in run.record["stages"] if (said := finding(stage, run, settings))}


def methods_sentences(run: Run) -> list[str]:
    """What each stage did, for those that had anything to work on."""
    settings, stages = from_record(run.record), TASKS[run.study].stages.values()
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
