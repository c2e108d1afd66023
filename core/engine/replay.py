"""Running the layers again with every head frozen. No token then needs any other, nor attention."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lesion.core.engine import uneven
from lesion.core.engine.attention import Place
from lesion.core.engine.differences import Differences
from lesion.core.engine.edits import Edit, edited, taps
from lesion.core.engine.gradients import Tape
from lesion.core.engine.model import Model, StubModule, swapped
from lesion.core.model.families import listed_rows
from lesion.core.model.units import Kind, Unit

#: Recorded values of n tokens at each place.
Values = Mapping[Place, Tensor]


def mixer_output(model: Model, layer: int, values: Values) -> Tensor:
    """Return what a layer's attention gives for the recorded `z`, or what its recurrent mixer gave."""
    if layer in model.shape.recurrent:
        return values["recurrent", layer]
    return model.projection(layer)(values["head", layer][None])[0]


def _without_attention_norm(model: Model, block: nn.Module) -> AbstractContextManager[None]:
    """Skip the norm that only attention reads. A family that is not listed may let its MLP read it too."""
    family = model.info.family
    if family not in listed_rows(model.net.config.model_type) or not (wiring := family.wiring):
        return nullcontext()
    shared = wiring.attention_norm == wiring.mlp_norm
    return nullcontext() if shared else swapped(block, wiring.attention_norm, nn.Identity())


def frozen_layer(model: Model, layer: int, resid: Tensor, mixed: Tensor, values: Values) -> Tensor:
    """Run a layer's own `forward`, whatever its family, with `mixed` in the place of its attention's output."""
    family, block, recurrent = model.info.family, model.layers[layer], layer in model.shape.recurrent
    owner, _, name = (family.recurrent if recurrent else family.attention).rpartition(".")
    stub = StubModule(lambda: mixed[None] if recurrent else (mixed[None], None))
    with swapped(block.get_submodule(owner), name, stub), _without_attention_norm(model, block):
        output = block(
            resid[None], **model.layer_arguments, **uneven.replayed_input(values, layer, len(resid))
        )
    return (output[0] if family.returns_tuple else output)[0]


class Replay:
    """Replays n tokens from their recorded `resid`, `head` and `recurrent` values, up to the input of layer `end`."""

    def __init__(
        self, model: Model, reference: Values, end: int | None = None, may_round: bool = True
    ) -> None:
        self.model, self.reference = model, reference
        #: The type in which differences from the reference are multiplied, or `None` if they are exact.
        self.rounding = model.rounding if may_round else None
        self.end = model.shape.layers if end is None else end
        with model.hooked({}):
            self._outputs = [mixer_output(model, n, reference) for n in range(self.end)]

    @cached_property
    def _products(self) -> AbstractContextManager[Any]:
        """Where it is faster, layers multiply only their differences from the reference, which this first runs."""
        if self.rounding is None:
            return nullcontext()
        with self.model.hooked({}), Differences(self.rounding) as differences:
            for layer, output in enumerate(self._outputs):
                mixer_output(self.model, layer, self.reference)
                frozen_layer(self.model, layer, self.reference["resid", layer], output, self.reference)
        return differences

    def patched(self, senders: Sequence[Unit | None], donor: Values) -> Float[Tensor, "senders n hidden"]:
        """Return the residual stream at the end, senders × n × hidden, when each sender takes the donor's value.

        Senders come in order of layer, and each joins the batch at its own. `None` patches nothing, and
        joins with the first of the others.
        """
        model, first = self.model, next((sender.layer for sender in senders if sender), 0)
        layers = [sender.layer if sender else first for sender in senders]
        state = self.reference["resid", layers[0]][None][:0]
        products = self._products
        for layer in range(layers[0], self.end):
            joining = [sender for sender, own in zip(senders, layers, strict=True) if own == layer]
            resid = self.reference["resid", layer]
            earlier, state = len(state), state.to(resid.device)
            if joining:
                state = torch.cat([state, resid.expand(len(joining), -1, -1)])

            # Heads are frozen, so their edits go into the recorded `z` of the senders that join here. Any other
            # unit is computed again, and is edited by a hook that sees the earlier senders' rows too.
            in_z: list[Edit] = []
            hooked: list[Edit] = []
            for row, sender in enumerate(joining):
                if sender:
                    edits, copy = (in_z, row) if sender.kind == "head" else (hooked, earlier + row)
                    place, columns = (sender.kind, layer), model.shape.columns(sender)
                    nodes = slice(copy * len(resid), (copy + 1) * len(resid))
                    edits.append(Edit(place, nodes, columns, new=donor[place][:, columns]))
            with model.hooked(taps(hooked)), products:
                outputs = self._outputs[layer].repeat(len(state), 1)
                if in_z:
                    z = edited(in_z, self.reference["head", layer].repeat(len(joining), 1))
                    outputs[earlier * len(resid) :] = model.projection(layer)(z)
                state = frozen_layer(model, layer, state.flatten(0, 1), outputs, self.reference).view_as(
                    state
                )
        return state

    def watched(self, tape: Tape, kind: Kind) -> Float[Tensor, "n hidden"]:
        """Return the unpatched residual stream at the end, with the values of one kind of unit on the tape."""
        model, state = self.model, self.reference["resid", 0]
        places = [(kind, layer) for layer in range(self.end) if kind != "head"]
        with model.hooked(tape.taps(places), grad=True):
            for layer in range(self.end):
                output = self._outputs[layer]
                if kind == "head" and layer not in model.shape.recurrent:
                    output = model.projection(layer)(tape.watch((kind, layer), self.reference[kind, layer]))
                state = frozen_layer(model, layer, state, output, self.reference)
        return state
