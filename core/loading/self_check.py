"""The self-check: our fast paths against the model's own forward, on the model that was loaded."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lesion.core.engine import hardware
from lesion.core.engine.attention import Place, spread
from lesion.core.engine.batches import FINAL, everywhere, record
from lesion.core.engine.model import Model, remember, swapped
from lesion.core.engine.packing import Row, pack
from lesion.core.engine.replay import Replay
from lesion.core.errors import LesionError, first_line
from lesion.core.model import nearest
from lesion.core.model.tokens import Ids
from lesion.core.model.units import Unit

_TEXTS = ("The sum of 3 and 4 is", "The sum of 6 and 1, plus 2, is", "Snow is")
#: The largest root-mean-square error, as a share of the standard deviation. The arithmetic is float32 in
#: every precision, but for the differences that the replay rounds in int8 or bfloat16.
_TOLERANCE = 1e-4
_ROUNDED_TOLERANCE = 0.02
#: Two passes that attend in different ways may differ by so many times the model's own noise, but by no more than
#: `_ROUNDED_TOLERANCE`.
_NOISE_MARGIN = 8
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


@dataclass(frozen=True)
class Comparison:
    name: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def _own_logits(model: Model, ids: Ids, frozen: dict[Place, Tensor] | None = None) -> Tensor:
    """The last logits by the model's own attention, with `z` at the last position set by plain hooks."""

    def freeze(z: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda values: torch.cat([values[:-1], z[None]])

    with model.hooked({place: freeze(z) for place, z in (frozen or {}).items()}) as stack:
        stack.enter_context(swapped(model.net.config, "_attn_implementation", "eager"))
        inputs = torch.tensor([ids], device=model.device)
        return model.finite(model.outermost(inputs, use_cache=False, logits_to_keep=1).logits[0, -1].float())


def _error(ours: Tensor, theirs: Tensor) -> float:
    error = (ours - theirs.to(ours)).square().mean().sqrt()
    return float(error / theirs.to(ours).std()) if error else 0.0


class RoundedAnew(TorchFunctionMode):
    """Within this, attention computes (0.7 q) · k / 0.7 for q · k. That is the same number, rounded otherwise."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _MATMULS and not kwargs and args[0].dim() == args[1].dim() == 4:
            return func(args[0] * 0.7, args[1]) / 0.7
        return func(*args, **(kwargs or {}))


def own_noise(model: Model) -> float:
    """Return how far float32's rounding in attention moves the model's own logits, as `Comparison.error` counts it.

    It is about 1e-6 in most models. Qwen 2.5's first layer has biases that make q · k as large as 1e5, where float32
    has only two decimals. None of Lesion's passes takes part, so a fault in them cannot raise it.
    """
    errors = []
    for ids in _prompts(model):
        with RoundedAnew():
            anew = _own_logits(model, ids)
        errors.append(_error(anew, _own_logits(model, ids)))
    return max(errors)


def tolerance_for(model: Model, error: float, usual: float = _TOLERANCE) -> float:
    """Return the limit for an error between two passes that attend. The noise is measured only above `usual`."""
    if error <= usual:
        return usual
    return max(usual, min(_NOISE_MARGIN * own_noise(model), _ROUNDED_TOLERANCE))


def _without_one_head(model: Model, ids: Ids, layer: int) -> tuple[Tensor, Tensor]:
    """Zero the values of a layer's first head. Return its `z`, and the `z` that independent heads would give."""
    tree, width, seen = pack([Row(ids)]), model.shape.head_width, dict[Place, Tensor]()

    def silenced(values: Tensor) -> Tensor:
        values = spread(values, model.shape.heads).clone()
        values[:, 0] = 0
        return values

    keep = {place: partial(remember, seen, place) for place in (("resid", layer), ("head", layer))}
    model.run(tree, keep, through=layer)
    expected = seen["head", layer].clone()
    expected[:, :width] = 0
    model.run(tree, keep | {("v", layer): silenced}, resume=(layer, seen["resid", layer]), through=layer)
    return seen["head", layer], expected


def _prompts(model: Model) -> list[Ids]:
    known = len(model.net.get_input_embeddings().weight)  # any ids will do, but they must exist
    rows = [model.tokens.encode(text)[: model.shape.context] for text in _TEXTS]
    return [tuple(token % known for token in row) for row in rows]


def given_logits(model: Model) -> Tensor:
    """The logits of the self-check's first prompt, by the model as the user gave it."""
    return _own_logits(model, _prompts(model)[0]) if model.unmerged_logits is None else model.unmerged_logits


def self_check(model: Model) -> list[Comparison]:
    shape, layers, rows = model.shape, model.shape.layers_of("head"), _prompts(model)
    middle = layers[len(layers) // 2]
    known = len(model.net.get_input_embeddings().weight)
    trace = record(
        model, rows, [len(row) - 1 for row in rows], everywhere(model, "resid", "head", "recurrent")
    )
    together = model.logits(trace[FINAL])
    alone = model.logits(torch.cat([record(model, [row], [len(row) - 1], [])[FINAL] for row in rows[1:]]))
    some = range(0, known, max(1, known // 50))
    singly = model.logit(trace[FINAL][:1].expand(len(some), -1), some)

    reference, donor = trace.take(slice(0, 1)), trace.take(slice(2, 3))
    senders = [Unit("head", layer, shape.heads - 1) for layer in layers]
    replay = Replay(model, reference)
    itself = model.logits(model.normalise(replay.patched(senders, reference)))[:, 0]
    patched = model.logits(model.normalise(replay.patched([senders[len(layers) // 2]], donor)))[0, 0]
    frozen = {place: reference[place][0].clone() for place in everywhere(model, "head", "recurrent")}
    frozen["head", middle][-shape.head_width :] = donor["head", middle][0, -shape.head_width :]

    def compare(name: str, ours: Tensor, theirs: Tensor, limit: float = _TOLERANCE) -> Comparison:
        return Comparison(name, _error(ours, theirs), limit)

    rounded = _ROUNDED_TOLERANCE if model.rounding else _TOLERANCE
    attending = [
        compare("our pass equals the model's own logits", together[0], given_logits(model)),
        compare("a batch equals its rows alone", together[1:], alone),
    ]
    limit = tolerance_for(model, max(made.error for made in attending))
    return [
        *(replace(made, tolerance=limit) for made in attending),
        compare("patching a prompt onto itself changes nothing", itself, together[0]),
        compare(
            "the replay equals a full pass with hooks", patched, _own_logits(model, rows[0], frozen), rounded
        ),
        compare("a logit alone equals the same among all", singly, together[0, list(some)]),
        compare("each head has its own columns of z", *_without_one_head(model, rows[0], middle)),
    ]


def _splits_well(model: Model) -> bool:
    """Return whether products of 16-bit terms run on this device, and give the logits of float32 products."""
    ids, split = _prompts(model)[1], model.split
    try:
        found = _own_logits(model, ids)
        model.split = None
        error = _error(found, _own_logits(model, ids))
        return error <= tolerance_for(model, error)
    except (RuntimeError, TypeError, LesionError):
        return False
    finally:
        model.split = split


def settle_arithmetic(model: Model) -> None:
    """Go back to float32 products, and say so, on a device where the tensor cores do not match them."""
    if model.split and not _splits_well(model):
        model.split = None
        warnings.warn(
            "This GPU's 16-bit products failed the self-check, so slower float32 ones are used.", stacklevel=2
        )


def run_check(model: Model) -> list[Comparison]:
    """Run the self-check. Raise a `LesionError` if our passes cannot run this architecture at all."""
    try:
        settle_arithmetic(model)
        with model.locked():
            return self_check(model)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        if hardware.out_of_memory(error):
            raise LesionError(hardware.no_room(model.info.identity.precision)) from None
        raise LesionError(
            f"{model.info.identity.name} cannot run the self-check ({first_line(error)}), so it is refused. "
            f"{nearest.of_type(model.info.config.model_type)}"
        ) from error


def require_sound(model: Model, comparisons: list[Comparison] | None = None) -> None:
    if failed := [made for made in comparisons or run_check(model) if not made.passed]:
        details = "; ".join(f"'{f.name}' is off by {f.error:.2g}, above {f.tolerance:.2g}" for f in failed)
        remedy = nearest.of_type(model.info.config.model_type)
        if model.info.sources and model.info.sources[0].is_adapter:
            remedy = (
                "Merge the adapter with PEFT, into a base model whose embeddings are not tied. Then save that "
                "model, and give its folder."
            )
        if not model.info.identity.storable:
            remedy = (
                "It runs a hook or a module of yours. Lesion packs many prompts into one row, and replays "
                "layers without attention: hook an MLP or a projection, and treat every token alike."
            )
        raise LesionError(
            f"{model.info.identity.name} failed the self-check, so its results could not be trusted: "
            f"{details}. {remedy}"
        )
