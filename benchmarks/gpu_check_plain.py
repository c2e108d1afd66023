"""The click, the sweep and the reply of `gpu_check`, as a plain transformers loop in bfloat16 with hooks."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from lesion.core.model.answers import Pair
from lesion.core.model.tokens import Ids
from lesion.core.model.units import Unit


class Plain:
    def __init__(self, folder: Path, device: str) -> None:
        self.net = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.bfloat16, device_map=device
        ).eval()
        self.heads = self.net.config.num_attention_heads

    @torch.no_grad()
    def _logits(self, rows: Sequence[Ids], visit: Callable[[int, Tensor], object]) -> Tensor:
        """Return the last logits of rows of one length. `visit` may change each layer's last `z`, by head."""

        def hook(layer: int, _: object, inputs: tuple[Tensor]) -> None:
            visit(layer, inputs[0][:, -1].unflatten(1, (self.heads, -1)))

        with ExitStack() as stack:
            for number, layer in enumerate(self.net.model.layers):
                stack.enter_context(layer.self_attn.o_proj.register_forward_pre_hook(partial(hook, number)))
            ids = torch.tensor(rows, device=self.net.device)
            return self.net(ids, use_cache=False, logits_to_keep=1).logits[:, -1].float()

    def click(self, pairs: Sequence[Pair], head: Unit) -> None:
        rows = [pair.prompt for pair in pairs]
        self._logits(rows, lambda layer, z: z[:, head.number].zero_() if layer == head.layer else None).cpu()

    def sweep(self, pairs: Sequence[Pair]) -> np.ndarray:
        """Patch each head from the counterfactual, with all others frozen, and return the answer's change of logit."""
        rows, own, other = [pair.prompt for pair in pairs], dict[int, Tensor](), dict[int, Tensor]()
        answers = range(len(pairs)), [pair.answer[0] for pair in pairs]
        before = self._logits(rows, lambda layer, z: own.setdefault(layer, z.clone()))[answers]
        self._logits(
            [pair.counterfactual for pair in pairs], lambda layer, z: other.setdefault(layer, z.clone())
        )

        def patch(sender: int, head: int, layer: int, z: Tensor) -> None:
            z.copy_(own[layer])
            if layer == sender:
                z[:, head] = other[layer][:, head]

        senders = [(layer, head) for layer in own for head in range(self.heads)]
        changes = [
            (self._logits(rows, partial(patch, *sender))[answers] - before).mean() for sender in senders
        ]
        return torch.stack(changes).cpu().numpy()

    def reply(self, prompt: Ids, length: int) -> None:
        ids = torch.tensor([prompt], device=self.net.device)
        lengths = {"min_new_tokens": length, "max_new_tokens": length}
        self.net.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths
        ).cpu()
