"""Whether weights can hold a change and, if they cannot, why not and which is the nearest change that they can."""

from dataclasses import replace
from typing import NamedTuple

from lesion.core.errors import LesionError, keyword, listed_in_words
from lesion.core.export.weights import Layout
from lesion.core.model.changes import Change
from lesion.core.model.directions import Steering, zero_in_words
from lesion.core.model.units import format_units
from lesion.core.stages.sentences import change_in_words

#: A longer list of units is not repeated in a message.
_MOST_NAMED = 20


class Holding(NamedTuple):
    #: The change itself if weights hold it, and else the nearest that they do. That may do nothing.
    nearest: Change
    #: A sentence for each way in which the two differ.
    obstacles: list[str]
    #: The added directions that these weights cannot hold, and their run's control vector can.
    as_vectors: list[Steering]

    @property
    def refusal(self) -> str:
        return " ".join(["Weights cannot hold this change.", *self.obstacles])


def at_first_token(change: Change) -> Change:
    """Return the change with its directions added at a text's first token too, as a bias adds them."""
    return change.steering(
        replace(one, at_first_token=True) if one.is_added and not one.reaches_first_token else one
        for one in change.directions
    )


def _against_direction(layout: Layout, steering: Steering) -> str:
    """Return why no edit of these weights adds or removes a direction, or "" if one does."""
    info = layout.info
    if info.family.after_mlp:
        return f"A norm follows each sublayer of this model, and would distort any edit for {steering}."
    if not steering.is_added:
        images = "vision_config" in info.sources[-1].config
        return (
            f"Images write to this model's residual stream too, so {steering} would remain." if images else ""
        )
    if all(layer and layout.can_have_bias(layer - 1, layout.paths["mlp"]) for layer in steering.shifts):
        return ""
    return f"Adding {steering} needs a bias after an MLP, and this architecture can have none."


def _against_one_mean(layout: Layout, change: Change) -> str:
    for unit in sorted(change.changed_units(layout.info.shape)):
        if not layout.can_have_bias(unit.layer, layout.biased_path(unit)):
            return f"The mean of {unit.noun} {unit} needs a bias, and this architecture can have none there."
    return ""


def holding(layout: Layout, change: Change, one_mean: bool = False) -> Holding:
    """Return what weights hold of a change whose directions have their vectors.

    With `one_mean`, a mean is one value for every position. Otherwise it is a task's, with a value for each position.
    """
    obstacles, kept, as_vectors = [], [], []
    for steering in change.directions:
        if why := _against_direction(layout, steering):
            obstacles.append(why)
            as_vectors += [steering] if steering.is_added and not steering.direction.imported else []
        elif steering.to_mean:
            obstacles.append(
                f"It sets {steering} to its second set's mean at one layer, and weights can only set it to zero, at "
                f"every layer. Zero lies {zero_in_words(steering.second_mean)}."
            )
            kept.append(steering.doing(None))
        else:
            kept.append(steering)
    change = change.steering(kept)
    if any(part.positions != "all" for part in change.parts):
        obstacles.append("It acts only at some positions, and weights act at every position.")
    if any(not steering.reaches_first_token for steering in change.added):
        obstacles.append("It adds nothing at a text's first token, and a bias in the weights adds there too.")
    if change.takes_values:
        why = "It takes its values from other prompts."
        if change.action == "mean":
            why = "It gives each position a mean of its own."
            why = _against_one_mean(layout, change) if one_mean else why
        if why:
            obstacles.append(why)
            change = replace(change, action="zero")
    return Holding(at_first_token(change.moved("all")), obstacles, as_vectors)


def _keywords(change: Change) -> str:
    """Return the arguments of `save_model` that ask for a change which weights hold, or "" if none do in few words."""
    if change.keep_only or len(change.units) > _MOST_NAMED:
        return ""
    zero = ",".join(filter(None, [*map(str, change.removed), format_units(change.units)]))
    given = {
        "zero": zero,
        "scale": change.amount if change.action == "scale" and zero else 0,
        "ablation": "mean" if change.action == "mean" and change.units else "",
        "add": {str(steering): steering.strength for steering in change.added},
    }
    return " ".join(keyword(name, value) for name, value in given.items() if value)


def require_held(layout: Layout, change: Change, one_mean: bool = False) -> None:
    """Refuse a change that weights cannot hold, and say how to ask for the nearest that they can."""
    held = holding(layout, change, one_mean)
    if not held.obstacles:
        return
    said = [held.refusal]
    if not held.nearest.does_nothing:
        said.append(f"The nearest that they can hold is {change_in_words(held.nearest)}.")
        words = _keywords(held.nearest)
        said.append(
            f"To save that, give only {words}." if words else "Test that change, and save it as a set."
        )
    if held.as_vectors:
        said.append(
            f"llama.cpp can add {listed_in_words(list(map(str, held.as_vectors)))} to the unchanged model: use "
            "direction.gguf, from the export of the run that found the direction."
        )
    raise LesionError(" ".join(said))
