"""Saving a changed model as a plain transformers checkpoint."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lesion.core.engine.model import Model
from lesion.core.engine.scoring import score_under
from lesion.core.errors import LesionError
from lesion.core.experiments.spared_text import related_prompts, whole_lines
from lesion.core.experiments.unrelated import unrelated_means
from lesion.core.export import archive, checkpoint
from lesion.core.export.model_card import change_sentence, model_card
from lesion.core.export.weights import WeightEdits
from lesion.core.interface.prompts import load_model
from lesion.core.loading import loading
from lesion.core.methods import prompting
from lesion.core.model.answers import BETWEEN, LAST, Query
from lesion.core.model.changes import INTACT, Change
from lesion.core.model.info import ModelInfo
from lesion.core.model.spec import DEFAULT_MODEL, ModelSpec
from lesion.core.requests import inputs
from lesion.core.requests.asked_change import Added, Units, asked_change
from lesion.core.requests.execute import runner_for
from lesion.core.runs import directions
from lesion.core.runs.files import draft_in, flush, writing
from lesion.core.runs.run import Run
from lesion.core.runs.shards import chunks
from lesion.core.runs.store import Store
from lesion.core.stages.sentences import counted
from lesion.core.stats.claims import amount
from lesion.core.stats.intervals import Bootstrap
from lesion.core.tasks.registry import findings

#: The largest error of the reloaded logits, as a share of their standard deviation: with exact weights, and with
#: weights that their type has rounded.
_EXACT, _ROUNDED = 1e-3, 0.1
_CHECKED_PROMPTS = 6


class SavedModel(NamedTuple):
    folder: Path
    #: How far the reloaded logits are from those of the live change, as a share of their standard deviation.
    error: float
    #: The sentences of its model card.
    report: str


def _require_free(out: Path, info: ModelInfo) -> None:
    if os.path.lexists(out) and (out.is_symlink() or not out.is_dir() or any(out.iterdir())):
        raise LesionError(f"{out} is in the way, and is not replaced. Choose a new folder, or an empty one.")
    if checkpoint.source_of(info).folder.resolve() in out.resolve().parents:
        raise LesionError(f"{out} lies within the original model's folder. Choose another place.")


def _related(info: ModelInfo, related: str) -> dict[tuple[str, str], Query]:
    texts, samples = related_prompts(info, info.tokens, related)
    return {text: sample.inputs["prompt"] for text, sample in zip(texts, samples, strict=True)}


def _side_effects(
    model: Model, applied: prompting.Applied, prose: Sequence[Query], related: dict[tuple[str, str], Query]
) -> list[str]:
    def logprobs(queries: Sequence[Query]) -> np.ndarray:
        parts = [
            score_under(model, some, [INTACT, applied.change], applied.means) for some in chunks(queries, 24)
        ]
        return np.concatenate([part.logprob for part in parts], axis=1).astype(float)

    before, after = logprobs(prose)
    lengths = np.array([len(query.answer) for query in prose])
    low, high = Bootstrap(len(prose), 0).ratio(after - before, lengths)
    change = amount((after - before).sum() / lengths.sum(), float(low), float(high), "logprob")
    said = [
        f"On {counted(len(prose), 'line')} of text that should be spared, a token's log-probability is {change}, "
        f"from a mean of −{-before.sum() / lengths.sum():.2f} in the original. Brackets are a 95% interval."
    ]
    for (prompt, answer), chances in zip(
        related, np.exp(logprobs(list(related.values()))).T if related else (), strict=True
    ):
        said.append(
            f"After “{prompt}”, the probability of “{answer}” goes from {chances[0]:.2g} to {chances[1]:.2g}."
        )
    return said


def _error(ours: Tensor, theirs: Tensor) -> float:
    return float((ours - theirs).square().mean().sqrt() / theirs.std(-1).mean())


def _checked(saved: Tensor, live: dict[str, Tensor], rounded: torch.dtype | None) -> list[str]:
    """Refuse a checkpoint that does not give the live change's logits. Return the sentences on how near it is."""
    error, effect = _error(saved, live["changed"]), _error(live["intact"], live["changed"])
    if not (error <= _EXACT or (rounded and error <= min(_ROUNDED, effect / 2))):
        cause = f"Rounding to {rounded} hides the change: make it larger" if rounded else "Please report this"
        raise LesionError(
            f"The saved model's logits differed from the live change's by {error:.2g} of their spread, where the "
            f"change itself moves them by {effect:.2g}. So nothing was saved. {cause}."
        )
    said = [
        f"The saved model was loaded with plain transformers. On {counted(len(saved), 'prompt')}, its logits "
        f"differ from those of the live change by {error:.1e} of their standard deviation. The change itself moves "
        f"them by {effect:.1e}."
    ]
    if rounded:
        said.append(f"That error includes rounding the new weights to {str(rounded).removeprefix('torch.')}.")
    if spared := _error(live["changed"], live["as measured"]):
        said.append(
            "A bias adds a direction at the first position too, which Lesion's own measurements leave out. That moves "
            f"the logits by {spared:.1e}."
        )
    return said


def _findings(run: Run | None, change: Change, info: ModelInfo) -> list[str]:
    """Return what stored runs found: the one that was given, and those of the change's directions."""
    runs = [directions.run_of(Store(), direction.name, info.identity) for direction in change.directions]
    return [
        f"In the run {found.id}: {' '.join(sentence.splitlines())}"
        for found in (*([] if run is None else [run]), *runs)
        for stage, sentence in findings(found).items()
        if stage in ("set", "knockout", "ablation", "steering")
    ]


def save_change(
    out: Path,
    model: Model | ModelInfo,
    change: Change,
    run: Run | None = None,
    side_text: str = "",
    related: str = "",
    tell: Callable[[str], None] = lambda sentence: None,
) -> SavedModel:
    """Do the work of `save_model`. Everything that can be refused is refused before the weights are read."""
    info = model.info if isinstance(model, Model) else model
    if change.does_nothing:
        raise LesionError(
            "This changes nothing. Name units to zero (--zero), a direction to add (--add), or a saved set."
        )
    info.shape.require(change.units)
    change.require_consistent()
    _require_free(out, info)
    source, change = info.sources[0], change.with_directions(partial(directions.find, Store(), info.identity))
    edits, asked = WeightEdits(info, change), _related(info, related)
    prose = [sample.inputs["prompt"] for sample in whole_lines(info, side_text)]
    with writing(out), draft_in(out.absolute().parent) as draft:
        if info.identity.precision != "float32":  # what was loaded may be quantised, or rounded
            model = info = loading.describe(replace(info.spec, precision="auto"))
        if not isinstance(model, Model):
            tell(loading.announcement(info))
            model = loading.load(info)
        checkpoint.require_room(source, draft.parent)
        tell("Measuring side effects")
        means = unrelated_means(runner_for(model, Store()), None) if change.action == "mean" else {}
        means = {kind: rows[:, [BETWEEN] * (LAST + 1)] for kind, rows in means.items()}
        applied, prompts = (
            prompting.Applied(change, means or None),
            [query.ids for query in prose[:_CHECKED_PROMPTS]],
        )
        measured = _side_effects(model, applied, prose, asked) + _findings(run, change, info)
        ways = {
            "intact": prompting.Applied(),
            "as measured": applied,
            "changed": applied._replace(
                change=change.steering(replace(one, at_first_token=one.is_added) for one in change.directions)
            ),
        }
        live = {
            name: torch.stack([prompting.next_logits(model, ids, way) for ids in prompts])
            for name, way in ways.items()
        }
        del model
        rounded = checkpoint.write(source, edits, means, draft, tell)
        tell("Loading it again with plain transformers")
        loading.release_memory()
        saved = checkpoint.plain_logits(draft, prompts, info.identity.precision)
        checks = _checked(
            saved, live, rounded or (None if info.identity.precision == "float32" else torch.bfloat16)
        )
        (draft / "README.md").write_text(
            model_card(info, change, edits.unties, checks, measured), encoding="utf-8"
        )
        flush(draft)
        _require_free(out, info)
        if out.exists():
            out.rmdir()
        draft.rename(out)
    return SavedModel(
        out, _error(saved, live["changed"]), "\n".join([change_sentence(change), *measured, *checks])
    )


def save_model(
    out: str | Path,
    model: Any = DEFAULT_MODEL,
    *,
    zero: Units = (),
    add: Added = None,
    set: str | None = None,
    scale: float = 0.0,
    ablation: str = "zero",
    run: Run | str | Path | None = None,
    side_text: Any = "",
    related: Any = "",
    tell: Callable[[str], None] = lambda sentence: None,
) -> SavedModel:
    """Write the model into a new folder, with a change in its weights and a model card, and check it.

    The change is given as for `generate`. With `ablation="mean"`, units take their mean over unrelated sentences.
    Side effects are measured on `side_text` and `related`, as a study's are. `tell` is given each step.
    """
    named = ModelSpec(str(model)) if isinstance(model, str | Path) else model
    loaded = loading.describe(named) if isinstance(named, ModelSpec) else load_model(named)
    info = loaded.info if isinstance(loaded, Model) else loaded
    if ablation not in ("zero", "mean") or (ablation == "mean" and scale):
        raise LesionError(
            "Units in a saved model are zeroed, scaled or given their mean. Choose one of those."
        )
    stored = run if isinstance(run, Run | None) else archive.opened(run)
    own = None if zero or add or set else stored
    change = asked_change(Store(), info, zero, add, set, own, scale).change
    if change.units and change.action == "mean" and change.common_positions == "all":
        raise LesionError(
            "Weights cannot hold this change: that run gives each position a mean of its own. The nearest "
            "that they can hold is to zero its units (--zero), or to give them one mean (--ablation mean)."
        )
    texts = {"side_text": side_text, "related": related}
    inputs.read_side_texts(texts)
    change = replace(change, action="mean") if ablation == "mean" else change
    return save_change(
        Path(out).expanduser(), loaded, change, stored, texts["side_text"], texts["related"], tell
    )
