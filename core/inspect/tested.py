"""The change that a stored run tested, to be applied to any one prompt."""

from lesion.core.engine.model import Model
from lesion.core.errors import LesionError
from lesion.core.inspect.means import StoredMeans
from lesion.core.methods.prompting import Ablation
from lesion.core.methods.replacing import mode_of, where_of
from lesion.core.model.answers import Query
from lesion.core.model.tokens import Ids
from lesion.core.model.units import Unit, parse_units
from lesion.core.runs.run import Run
from lesion.core.stages.settings import from_record
from lesion.core.tasks.ranking import top_units


def _own_units(run: Run) -> frozenset[Unit]:
    """The key heads, or the typo neurons."""
    if run.study == "typos":
        found = top_units(run, "neuron", int(run["neurons"]["top"].sum()) if "neurons" in run else 0)
    else:
        found = top_units(run, "head", run.record["settings"]["top"])
    if not found:
        raise LesionError(
            f"The run {run.id} has no set and has found no units. Run its first stage, or name some."
        )
    return frozenset(found)


def tested_change(
    model: Model, run: Run, ids: Ids, units: frozenset[Unit]
) -> tuple[frozenset[Unit], Ablation]:
    """These units, or else the run's set, or else those that it found, with how the run ablates them."""
    settings, made = from_record(run.record), run.record["model"]
    if (made["name"], made["revision"]) != (model.info.identity.name, model.info.identity.revision):
        raise LesionError(
            f"The run {run.id} was made with {made['name']} at revision {made['revision'][:10]}. Give that model."
        )
    mode, named = mode_of(run.study, settings.ablation), units or parse_units(settings.units)
    if mode == "resample":
        raise LesionError(
            "That run resamples from each prompt's counterfactual, and one prompt has none. Give a run that "
            "ablates by the mean or by zero."
        )
    where = where_of(settings.as_json(), named=bool(named))
    units = model.shape.others(named) if settings.keep_only else named or _own_units(run)
    if mode == "zero" or not ids:
        return units, Ablation(where)
    stored = StoredMeans(model, run)
    pair = (
        next((pair for pair in stored.pairs["pair"] if pair.prompt == ids), None)
        if run.study != "typos"
        else None
    )
    rows = stored.plan(where).placed(Query(ids, (0,)), pair).mean_rows
    return units, Ablation(where, stored.values(where, first_too=len(ids) == 1), rows)
