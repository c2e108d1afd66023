"""Checking that a written checkpoint holds its change, by comparing its logits with those of hooks on the original."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lesion.core.data.papers.arithmetic import unrelated_sentences
from lesion.core.engine import edits
from lesion.core.engine.edits import Edit, Means
from lesion.core.engine.model import Model
from lesion.core.errors import LesionError
from lesion.core.export import reloading
from lesion.core.model.answers import BETWEEN
from lesion.core.model.changes import INTACT, Change
from lesion.core.model.info import ModelInfo
from lesion.core.model.tokens import Ids

_TOKENS = 32
#: The largest error of the saved model's logits, as a share of their standard deviation, or else as a multiple of
#: how far `_ROUNDING` moves the original's.
_OF_SPREAD, _OF_NOISE = 1e-3, 4
#: It changes only the last digits of the embeddings.
_ROUNDING = Edit(("resid", 0), keep=1 + 1e-6)
#: A model in float32 that is further than this from its own files was not read from them as they are now.
_ANOTHER_MODEL = 0.05


class Studied(NamedTuple):
    """The logits that Lesion showed, in the precision in which the model was studied, at every token of one text."""

    ids: Ids
    intact: Tensor
    changed: Tensor


def _logits(model: Model, ids: Ids, change: Change, means: Means, *more: Edit) -> Tensor:
    """Return the logits of the model's own pass, with the change and any `more` edits made by hooks."""
    reached = {part: dict.fromkeys(range(len(ids)), BETWEEN) for part in change.parts}
    taps = edits.taps([*more, *edits.of_changes(model.shape, reached, torch.arange(len(ids)), means)])
    with model.hooked(taps):
        return model.net(torch.tensor([ids], device=model.device), use_cache=False).logits[0].float().cpu()


def as_studied(model: Model, change: Change, means: Means) -> Studied:
    ids = model.tokens.encode(" ".join(unrelated_sentences()[:8]))[: min(_TOKENS, model.shape.context)]
    return Studied(ids, _logits(model, ids, INTACT, means), _logits(model, ids, change, means))


def _distance(ours: Tensor, theirs: Tensor) -> float:
    return float((ours - theirs).square().mean().sqrt() / theirs.std(-1).mean())


def check(
    folder: Path, info: ModelInfo, change: Change, means: Means, studied: Studied
) -> tuple[float, list[str]]:
    """Refuse a checkpoint that does not hold the change. Return its error, and the sentences on how near it is."""
    saved, precision = reloading.saved_logits(folder, studied.ids, folder), info.identity.precision
    with reloading.original(info, folder) as original:
        wanted = _logits(original, studied.ids, change, means)
        error, limit = _distance(saved, wanted), _OF_SPREAD
        if error > limit:  # Some models magnify rounding, as Qwen 2.5's large biases on queries and keys do.
            limit = _OF_NOISE * _distance(_logits(original, studied.ids, change, means, _ROUNDING), wanted)
    effect = _distance(studied.intact, studied.changed)
    if not error <= limit:
        raise LesionError(
            f"The saved model's logits differed from those of the change by {error:.2g} of their spread, where the "
            f"change itself moves them by {effect:.2g}. So nothing was saved. Please report this."
        )
    said = [
        f"The saved model was loaded with plain transformers, in float32. On a text of {len(studied.ids)} tokens, its "
        f"logits differ from those of the same change, made by hooks on the original, by {error:.1e} of their "
        f"standard deviation. The change itself moves them by {effect:.2g}."
    ]
    apart = _distance(saved, studied.changed)
    if precision == "float32" and apart > _ANOTHER_MODEL:
        raise LesionError(
            "The model in memory is no longer the one in its files, so nothing was saved. Load it again or, if you "
            "changed its weights yourself, write it with save_pretrained and give that folder."
        )
    if precision != "float32":
        said.append(
            f"The change was studied and measured in {precision}, and is saved in the original checkpoint's own "
            f"weights. The saved model's logits differ from those in {precision} by {apart:.2g} of their standard "
            "deviation."
        )
    return error, said
