"""A direction's name belongs to one vector of a model, until the user replaces it."""

from lesion.core.errors import LesionError, keyword
from lesion.core.runs import directions
from lesion.core.runs.run import Run
from lesion.core.tasks.direction.settings import DirectionSettings
from lesion.core.tasks.direction.texts import DirectionStudy


def _holders(study: DirectionStudy) -> list[Run]:
    named = directions.runs_named(study.runner.store, study.settings.name)
    return [run for run in named if directions.is_of(run, study.info.identity)]


def require_free(study: DirectionStudy) -> None:
    """Refuse a name that means another direction of this model, unless that is to be replaced."""
    settings = study.settings
    for run in () if settings.replace or settings.tested else _holders(study):
        made = DirectionSettings(**run.record["settings"]).key(), run.record["model"]["precision"]
        if made != (settings.key(), study.info.identity.precision):
            raise LesionError(
                f"This model already has a direction d:{settings.name}, from other texts or settings. Choose another "
                f"name, or replace it with {keyword('replace', True)}, which deletes the run {run.id}."
            )


def take_over(study: DirectionStudy) -> None:
    """Delete the runs that the new direction replaces. Until that has been found, the old one stays."""
    for run in _holders(study) if study.settings.replace else ():
        study.runner.store.delete(run.id)
        study.note(f"This replaces the earlier d:{study.settings.name}, whose run {run.id} was deleted.")
