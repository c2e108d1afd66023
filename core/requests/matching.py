"""Recognising the stored run that a request would make, and what an old one lacks, without loading the model."""

from lesion.core.errors import LesionError
from lesion.core.model import names
from lesion.core.model.spec import ModelSpec, local_folder
from lesion.core.runs import upgrade, versions
from lesion.core.runs.directions import runs_named
from lesion.core.runs.run import Run, has_parts, stage_versions
from lesion.core.runs.store import Store
from lesion.core.stages.settings import Settings
from lesion.core.tasks.registry import TASKS, from_record


def matches(run: Run, settings: Settings, spec: ModelSpec, store: Store) -> bool:
    """Whether a run is of these settings and this model, and free of faults that have since been mended."""
    if run.study != settings.study or upgrade.faults_of(record := run.record):
        return False
    model, folder = record["model"], local_folder(spec.name)
    precisions = {model["precision"], model["asked_precision"]}
    if model["precision"] == "float32":
        precisions.add("auto")
    if (
        not names.same_model(model["name"], spec.name)
        or spec.precision not in precisions
        or upgrade.merged_into_both(model)
    ):
        return False
    if (used := record.get("directions")) and set(used.values()) - {run.id for run in runs_named(store)}:
        return False  # a direction of that name may have been found anew
    try:
        same = from_record(record).key() == settings.key() and has_parts(
            run, TASKS[run.study].parts(settings)
        )
    except LesionError:
        return False
    if folder:
        return same and (
            spec.revision == model["revision"] if spec.revision else names.folder_unchanged(record)
        )
    # A branch or a tag is known by the name that was asked for, and a name alone means no other branch.
    asked = model.get("asked_revision")
    return same and (
        spec.revision in (asked, model["revision"]) or (not spec.revision and asked == model["revision"])
    )


def outdated(run: Run) -> list[str]:
    """What a run lacks because an earlier Lesion made it, a sentence each."""
    record, stages = run.record, TASKS[run.study].stages
    missed = versions.changes_in(record["model"]["precision"])[record["methods"]["tasks"] - 1 :]
    lacks = [change.before for change in missed] + upgrade.faults_of(record)
    if upgrade.merged_into_both(record["model"]):
        lacks.append(
            "An earlier Lesion added this adapter to both the embedding and the unembedding, if the model ties "
            "them, so these numbers may be of another model. Run it again."
        )
    for name, version in stage_versions(run).items():
        if name in stages and stages[name].made(run):
            lacks += stages[name].changes[version - 1 :]
    return list(dict.fromkeys(lacks))
