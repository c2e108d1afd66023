"""Two small sets of texts, and adding or removing a direction by plain hooks."""

from contextlib import ExitStack

import numpy as np
import torch

from lesion.core import find_direction
from lesion.core.data.papers.arithmetic import unrelated_sentences

FIRST = [f"{n} plus {n * 7 % 10} is {n + n * 7 % 10}" for n in range(9)]
SECOND = [text[:30].strip() for text in unrelated_sentences()[:9]]


def found(model, stages=("layers",), **settings):
    run = find_direction(FIRST, SECOND, model, name="sums", stages=stages, **settings)
    return run, int(run["direction"]["layer"][0]), np.stack(list(run["direction"]["values"]))


def steered(reference, ids, layer, vector, strength, first=1, level=None):
    """The logits with a vector added from position `first` on or, if the strength is `None`, removed.

    With the strength "mean", the part along it is set to that of the state `level`.
    """
    vector = torch.tensor(vector)
    unit = vector / vector.norm()

    def without(x):
        return (without(x[0]), *x[1:]) if isinstance(x, tuple) else x - (x @ unit)[..., None] * unit

    def edit(site, at, x):
        if strength is None and (site, at) == ("resid", 0):
            x[:] = without(x)
        elif strength == "mean" and (site, at) == ("resid", layer):
            x[first:] = without(x[first:]) + (torch.tensor(level) @ unit) * unit
        elif strength and (site, at) == ("resid", layer):
            x[first:] += strength * vector

    with ExitStack() as stack:
        for block in reference.layers if strength is None else ():
            for writer in reference.writers(block):
                stack.enter_context(writer.register_forward_hook(lambda _, args, output: without(output)))
        return reference.run(ids, edit)[0]
