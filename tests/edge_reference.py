"""A circuit of edges the slow, obvious way: one edge and one receiver at a time, on `Reference`'s plain hooks.

It knows no family's norms. It learns what a head or an MLP does by running the model's own layer on that
receiver's input, with the rest of the layer silenced.
"""

import torch


class EdgeReference:
    def __init__(self, reference):
        self.reference, self.layers, self.heads = reference, reference.layers, reference.heads
        config = reference.net.config
        self.parallel = config.model_type in ("phi", "cohere", "gptj") or getattr(
            config, "use_parallel_residual", False
        )

    def _layer(self, ids, layer, given, silent=None):
        """A layer's output and its inner values, with those in `given` replaced and one module's output zeroed."""
        outputs, block = [], self.layers[layer]

        def edit(site, at, x):
            if at == layer and site in given:
                x[:] = given[site]

        def zeroed(_, __, out):
            return (out[0] * 0, *out[1:]) if isinstance(out, tuple) else out * 0

        hooks = [block.register_forward_hook(lambda _, __, out: outputs.append(out[0]))]
        hooks += [block.get_submodule(silent).register_forward_hook(zeroed)] if silent else []
        seen = self.reference.run(ids, edit)[1]
        for hook in hooks:
            hook.remove()
        return outputs[0], {site: value for (site, at), value in seen.items() if at == layer}

    def _head_outputs(self, ids, layer, read):
        def own(port, head):
            return self._layer(ids, layer, {"resid": read(f"{layer}.{head}:{port}")})[1][port][:, head]

        given = {port: torch.stack([own(port, head) for head in range(self.heads)], 1) for port in "qkv"}
        added, seen = self._layer(ids, layer, given | {"resid": 0}, silent="mlp")
        projection, z = self.layers[layer].get_submodule(self.reference.z), seen["head"]
        bias, head_of = projection(z * 0), torch.arange(z.shape[1]) // (z.shape[1] // self.heads)
        scale = added / projection(z)  # whatever norm or factor follows the heads
        return {
            f"{layer}.{head}": (projection(z * (head_of == head)) - bias + bias / self.heads) * scale
            for head in range(self.heads)
        }

    @torch.no_grad()
    def run(self, ids, weight=lambda edge: 1.0, other=None, embedding=None):
        """The last logits, and each sender's output. An edge carries `weight` of it, and the rest of `other`'s."""
        sent = {"input": self.reference.run(ids)[1]["resid", 0] if embedding is None else embedding}

        def read(receiver):
            total = 0
            for sender, output in sent.items():
                share = weight(f"{sender}->{receiver}")
                total = total + share * output + (1 - share) * (other or sent)[sender]
            return total

        for layer in range(len(self.layers)):
            heads = self._head_outputs(ids, layer, read)
            if not self.parallel:
                sent |= heads
            inputs = read(f"m{layer}")
            attention = self.reference.z.split(".")[0]
            sent |= heads | {f"m{layer}": self._layer(ids, layer, {"resid": inputs}, attention)[0] - inputs}
        with self.layers[-1].register_forward_hook(lambda *_: read("logits")[None]):
            return self.reference.run(ids)[0][-1], sent

    def circuit(self, prompt, counterfactual, weight):
        return self.run(prompt, weight, self.run(counterfactual)[1])[0]
