"""The slow, obvious way: one prompt at a time through transformers' eager attention, with plain hooks.

It shares no code with Lesion, and has its own table of module names.
"""

import math
import sys
from contextlib import ExitStack
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM

_NAMES = {
    "gpt2": ("h", "attn.c_proj", "mlp.act"),
    "gptj": ("h", "attn.out_proj", "mlp.act"),
    "gpt_neo": ("h", "attn.attention.out_proj", "mlp.act"),
    "opt": ("decoder.layers", "self_attn.out_proj", "activation_fn"),
    **dict.fromkeys(("lfm2", "lfm2_moe"), ("layers", "self_attn.out_proj", "feed_forward.gate_activation")),
    "gpt_neox": ("layers", "attention.dense", "mlp.act"),
    "phi": ("layers", "self_attn.dense", "mlp.activation_fn"),
    **dict.fromkeys(("glm", "glm4", "phi3"), ("layers", "self_attn.o_proj", "mlp.activation_fn")),
}


class _Gated(torch.nn.Module):
    """LFM2's MLP, with a module for its activation."""

    def __init__(self, mlp):
        super().__init__()
        self.gate, self.up, self.down, self.gate_activation = mlp.w1, mlp.w3, mlp.w2, torch.nn.SiLU()

    def forward(self, x):
        return self.down(self.gate_activation(self.gate(x)) * self.up(x))


def _mixer(layer):
    return getattr(layer, "linear_attn", None) or getattr(layer, "conv", None)


class Reference:
    def __init__(self, source):
        self.net = AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float32, attn_implementation="eager"
        ).eval()
        layers, self.z, self.act = _NAMES.get(
            self.net.config.model_type, ("layers", "self_attn.o_proj", "mlp.act_fn")
        )
        self.layers = self.net.base_model.get_submodule(layers)
        kind = self.net.config.model_type
        self.mlp = {"opt": "fc2", "lfm2": "feed_forward", "lfm2_moe": "feed_forward"}.get(kind, "mlp")
        if getattr(
            self.net.config, "enable_moe_block", False
        ):  # Gemma 4's norm of its MLP's and experts' sum
            self.mlp = "post_feedforward_layernorm"
        if kind == "lfm2":
            for layer in self.layers:
                layer.feed_forward = _Gated(layer.feed_forward)
        self.heads = self.net.config.num_attention_heads
        self.dense = not any(hasattr(layer.get_submodule(self.mlp), "experts") for layer in self.layers)

    def run(self, ids, edit=None, inputs=None):
        """Logits, and every value by (site, layer). `edit(site, layer, x)` changes x (positions × columns) in place."""
        seen, module = {}, sys.modules[type(self.net).__module__]
        neo = self.net.config.model_type == "gpt_neo"
        holder, name = (module.GPTNeoSelfAttention, "_attn") if neo else (module, "eager_attention_forward")
        eager = getattr(holder, name)

        def visit(site, layer, value):
            if isinstance(value, tuple):
                return (visit(site, layer, value[0]), *value[1:])
            value = value.clone()
            seen[site, layer] = value[0] if value.dim() > 2 else value
            if edit:
                edit(site, layer, seen[site, layer])
            return value

        def attention(owner, q, k, v, *args, **kwargs):
            layer = owner.layer_id if neo else owner.layer_idx
            k, v = (x.repeat_interleave(self.heads // x.shape[1], 1) for x in (k, v))
            q, k, v = (
                visit(name, layer, x.transpose(1, 2)).transpose(1, 2)
                for name, x in zip("qkv", (q, k, v), strict=True)
            )
            with patch.object(owner, "num_key_value_groups", 1, create=True):
                output, weights = eager(owner, q, k, v, *args, **kwargs)
            seen["attention", layer] = weights[0]
            return output, weights

        with ExitStack() as stack, torch.set_grad_enabled(inputs is not None):
            stack.enter_context(patch.object(holder, name, attention))
            for n, layer in enumerate(self.layers):
                recurrent = _mixer(layer)
                for site, owner in (
                    {"resid": layer} | ({} if recurrent else {"head": layer.get_submodule(self.z)})
                ).items():
                    stack.enter_context(
                        owner.register_forward_pre_hook(lambda _, a, s=site, n=n: (visit(s, n, a[0]), *a[1:]))
                    )
                outputs = {"mlp": layer.get_submodule(self.mlp)} | (
                    {"recurrent": recurrent} if recurrent else {}
                )
                if self.dense:
                    outputs["neuron"] = layer.get_submodule(self.act)
                else:
                    seen["neuron", n] = torch.zeros(len(ids if inputs is None else inputs), 0)
                for site, owner in outputs.items():
                    stack.enter_context(
                        owner.register_forward_hook(lambda _, a, out, s=site, n=n: visit(s, n, out))
                    )
            given = {"input_ids": torch.tensor([ids])} if inputs is None else {"inputs_embeds": inputs[None]}
            return self.net(**given, use_cache=False).logits[0], seen

    def writers(self, layer):
        """The two modules whose outputs a layer adds to the residual stream."""
        if hasattr(layer, "post_feedforward_layernorm"):
            return layer.post_attention_layernorm, layer.post_feedforward_layernorm
        if hasattr(layer, "post_mlp_layernorm"):
            return layer.post_self_attn_layernorm, layer.post_mlp_layernorm
        return _mixer(layer) or layer.get_submodule(self.z), layer.get_submodule(self.mlp)

    def columns(self, unit, x):
        width = {"head": x.shape[-1] // self.heads, "neuron": 1, "mlp": x.shape[-1]}[unit.kind]
        return slice(unit.number * width, (unit.number + 1) * width)

    def setting(self, units, value, positions=slice(None)):
        """An edit that gives units `value(site, layer, x)` at some positions."""

        def edit(site, layer, x):
            for unit in units:
                if (unit.kind, unit.layer) == (site, layer):
                    x[positions, self.columns(unit, x)] = value(site, layer, x)[
                        positions, self.columns(unit, x)
                    ]

        return edit

    def logprob(self, prompt, answer, edit=None):
        logprobs = self.run(prompt + answer, edit)[0].log_softmax(-1)
        return sum(float(logprobs[len(prompt) - 1 + n, token]) for n, token in enumerate(answer))

    def frozen(self, prompt, counterfactual, sender, positions=slice(-1, None), strength=1.0):
        """A pass in which all heads keep their values, and the sender moves towards the counterfactual's."""
        own, other = self.run(prompt)[1], self.run(counterfactual)[1]

        def edit(site, layer, x):
            if site in ("head", "recurrent"):
                x[positions] = own[site, layer][positions]
            if sender and (site, layer) == sender[:2]:
                part = self.columns(sender, x)
                x[positions, part] += strength * (
                    other[site, layer][positions, part] - own[site, layer][positions, part]
                )

        return self.run(prompt, edit)

    def into(self, prompt, counterfactual, sender, receiver, which, strength=1.0):
        """The last logits after path patching from a sender to one input of one head."""
        received = self.frozen(prompt, counterfactual, sender, slice(None), strength)[1][
            which, receiver.layer
        ]

        def edit(site, layer, x):
            if (site, layer) == (which, receiver.layer):
                x[:, receiver.number] = received[:, receiver.number]

        return self.run(prompt, edit)[0][-1]

    def typo_scores(self, ids, marked):
        """Every neuron's score, and every head's term for each row from the second on."""
        seen, layers = self.run(ids)[1], range(len(self.layers))
        rows = []
        for m in range(2, len(ids) + 1):
            p = torch.cat([seen["attention", n][:, m - 1, :m] for n in layers]).double()
            rows.append(torch.xlogy(p, p * m).sum(-1) / math.log(m))
        return torch.cat([seen["neuron", n][marked].mean(0) for n in layers]).numpy(), torch.stack(
            rows
        ).numpy()

    def importance(self, prompt, answer):
        inputs = self.net.get_input_embeddings()(torch.tensor(prompt + answer)).detach().requires_grad_()
        logprobs = self.run(None, inputs=inputs)[0].log_softmax(-1)
        loss = -sum(logprobs[len(prompt) - 1 + n, token] for n, token in enumerate(answer))
        return torch.autograd.grad(loss, inputs)[0][: len(prompt)].norm(dim=-1).numpy()
