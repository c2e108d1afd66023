"""A loaded model, and one hooked pass through it."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lesion.core.engine import adapters, attention, hardware, kernels, uneven
from lesion.core.engine.attention import Mixing, Place, Tap
from lesion.core.engine.lock import TurnLock
from lesion.core.engine.packing import Pack
from lesion.core.engine.upcast import Widened
from lesion.core.errors import LesionError
from lesion.core.model.info import ModelInfo
from lesion.core.model.units import UNIT_KINDS

#: The model whose arithmetic this thread has set up.
_COMPUTING: ContextVar["Model | None"] = ContextVar("computing", default=None)
_LOCKS: WeakKeyDictionary[nn.Module, TurnLock] = WeakKeyDictionary()


def lock_of(net: Any) -> TurnLock:
    """Return the lock of a model's modules. Every `Model` that has those modules shares it."""
    return _LOCKS.setdefault(net.base_model, TurnLock())


class StubModule(nn.Module):
    """Takes a module's place for one pass, and returns what `result` gives."""

    def __init__(self, result: Callable[[], Any]) -> None:
        super().__init__()
        self.result = result

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.result()


@contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    # A method belongs to the class, so putting it back would leave a copy on the instance.
    is_method = inspect.ismethod(original) and name not in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_method:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


def remember(values: dict[Place, Tensor], place: Place, value: Tensor) -> Tensor:
    """Keep a value, as a tap. It is also returned, so that the pass uses it and gradients flow through it."""
    values[place] = value
    return value


class _Finished(Exception):
    """Ends a pass whose later layers are not needed."""


def _stop(_: Tensor) -> None:
    raise _Finished


def _tapped(tap: Tap, value: Any) -> Any:
    """Apply a tap to a module's value, which has a batch of one, or no such axis, or comes first in a tuple."""
    if isinstance(value, tuple):
        return (_tapped(tap, value[0]), *value[1:])
    changed = tap(value[0] if value.dim() == 3 else value)
    return value if changed is None else changed[None] if value.dim() == 3 else changed


def _with_no_columns(tap: Tap, values: Tensor) -> Tensor:
    return values + _tapped(tap, values[:, :0]).sum()


class Model:
    """The user's own transformers model. It carries our hooks only inside a pass, under `lock`."""

    def __init__(self, info: ModelInfo, net: Any) -> None:
        self.info, self.shape, self.tokens = info, info.shape, info.tokens
        self.net = net
        #: What the self-check compares with: the model as the user gave it, which may be a wrapper of `net`.
        self.outermost = net
        #: If an adapter was merged into `net`, the logits of the self-check's first prompt before that.
        self.unmerged_logits: Tensor | None = None
        self.layers = net.base_model.get_submodule(info.family.layers)
        taken = inspect.signature(type(self.layers[0]).forward).parameters
        #: What a layer must be given even when its attention does not run.
        self.layer_arguments = {"position_embeddings": None} if "position_embeddings" in taken else {}
        self._mixers = {n: self.layers[n].get_submodule(info.family.recurrent) for n in info.shape.recurrent}
        self._own_attention = [layer.attn for layer in self.layers] if info.family.own_attention else []
        self.device = net.get_input_embeddings().weight.device
        self.lock = lock_of(net)
        hardware.keep_freed_memory()
        self._devices = devices = {parameter.device for parameter in net.parameters()}
        #: How many tokens one batch should have, and how many memory holds without and with gradients.
        self.budget = hardware.batch_tokens(info, devices)
        self.memory_budget = hardware.tokens_in_memory(info, devices)
        self.gradient_budget = hardware.tokens_in_memory(info, devices, grad=True)
        #: How many tokens' keys and values memory holds, while replies are written.
        self.reply_budget = hardware.cached_tokens(info, devices)
        #: How many values attention may hold at one time.
        self.attention_values = hardware.attention_values(devices)
        #: The 16-bit type in which products are made of two terms each, or `None` if they are in float32.
        self.split = hardware.split_type(info.identity.precision, devices)
        #: The last long prefix that ran, with its keys and values.
        self.prefix: tuple[tuple[int, ...], dict[Place, Tensor]] = (), {}
        #: Lower limits while memory is short, by whether gradients are kept.
        self.batch_limits = {False: hardware.BatchLimit(), True: hardware.BatchLimit()}

    @property
    def rounding(self) -> torch.dtype | None:
        """The type in which differences from a reference run are multiplied, or `None` if they are exact."""
        if self.info.family.experts:  # the least rounding can send a token to another expert
            return None
        return hardware.rounding_type(self.info.identity.precision, self.device)

    def require_ready(self) -> None:
        """Called before any work. Only a model that the user holds can have been made unfit for it."""

    def keep_turns_brief(self) -> None:
        """Shorten the batches, for a model that answers clicks while it runs a study."""
        self.budget = hardware.batch_tokens(self.info, self._devices, brief=True)

    def share_from(self, layer: int) -> float:
        """Return the share of a whole pass's work that a pass from this layer to the logits has."""
        unembedding = self.info.config.vocab_size * self.shape.hidden / self.info.identity.parameters
        return 1 - max(0, 1 - unembedding) * layer / self.shape.layers

    def projection(self, layer: int) -> nn.Module:
        """Return the layer's output projection, whose input is the heads' `z`."""
        own = self.layers[layer].get_submodule(UNIT_KINDS["head"].module(self.info.family))
        return uneven.padded_projection(self.info, own)

    def _hook(self, place: Place, tap: Tap, first: bool = False) -> Any:
        """Attach a tap to a layer's input or to a kind of unit, and return the handle that removes it.

        With `first`, a tap on an input goes ahead of those that are there already.
        """
        if place == ("resid", self.shape.layers):  # the stream that leaves the last layer
            return self.layers[-1].register_forward_hook(lambda _, args, output: _tapped(tap, output))
        site, module = place[0], self.layers[place[1]]
        family = self.info.family
        outputs = family.writers(place[1] in self.shape.recurrent) | {"recurrent": family.recurrent}
        if site in UNIT_KINDS and not UNIT_KINDS[site].per_layer(self.shape):
            # The tap sees no columns, so that a method on several kinds still measures the others.
            outputs[site], tap = family.mlp, partial(_with_no_columns, tap)
        if site in outputs:
            return module.get_submodule(outputs[site]).register_forward_hook(
                lambda _, args, output: _tapped(tap, output)
            )
        if site in UNIT_KINDS:
            kind = UNIT_KINDS[site]
            module = module.get_submodule(kind.module(self.info.family))
            if kind.side == "output":
                return module.register_forward_hook(lambda _, args, output: _tapped(tap, output))
        return module.register_forward_pre_hook(
            lambda _, args: (_tapped(tap, args[0]), *args[1:]), prepend=first
        )

    @contextmanager
    def _arithmetic(self) -> Iterator[None]:
        """Within this the model's modules take and give float32, however their weights are stored."""
        if _COMPUTING.get() is self:
            yield
            return
        self.require_ready()
        with ExitStack() as stack:
            stack.callback(_COMPUTING.reset, _COMPUTING.set(self))
            stack.enter_context(hardware.true_float32(self.device))
            if self.info.identity.precision == "float32":
                stack.enter_context(kernels.fastest(self.device, self.shape.hidden**2))
            else:
                stack.enter_context(
                    Widened(kernels.float32_linear(self.device, self.shape.hidden**2), self.split)
                )
            yield

    @contextmanager
    def locked(self, urgent: bool = False) -> Iterator[None]:
        """Hold the lock, with gradients off: a model that the user loaded may still ask for them."""
        with self.lock.locked(urgent), torch.no_grad(), self._arithmetic():
            yield

    @contextmanager
    def hooked(self, taps: Mapping[Place, Tap], grad: bool = False) -> Iterator[ExitStack]:
        """Hold the lock with these taps attached. Yields an `ExitStack`, which is closed when they are removed."""
        if grad and self.net.get_input_embeddings().weight.is_inference():
            raise LesionError(
                "This needs gradients, and the model was made inside torch.inference_mode(), so it has none. "
                "Load it outside that mode."
            )
        with self.lock.locked(), torch.set_grad_enabled(grad), self._arithmetic(), ExitStack() as stack:
            if self.info.family.experts and self.info.identity.precision != "float32":
                # The fused kernels for experts would round the activations to their weights' type.
                stack.enter_context(swapped(self.net.config, "_experts_implementation", "eager"))
            for mixer in self._mixers.values() if self.info.identity.precision != "float32" else ():
                # Its convolution would round the activations to its weight's type.
                convolution = next(own for own in mixer.children() if isinstance(own, nn.Conv1d))
                for name, weight in list(convolution.named_parameters()):
                    stack.enter_context(swapped(convolution, name, nn.Parameter(weight.float(), False)))
            for place, tap in uneven.prepared(self.info, self.layers, taps, stack).items():
                if place[0] not in attention.SITES:  # `attention.attend` calls those
                    stack.enter_context(self._hook(place, tap))
            yield stack

    def run(
        self,
        pack: Pack,
        taps: Mapping[Place, Tap] | None = None,
        *,
        cache: Mapping[Place, Tensor] | None = None,
        resume: tuple[int, Tensor] | None = None,
        through: int | None = None,
        read: Tensor | None = None,
        embeddings: Tensor | None = None,
        grad: bool = False,
        reference: bool = False,
    ) -> Tensor:
        """Make one pass over a pack, and return the normalised final state, N × hidden.

        `cache` holds the keys and values of the rows' pasts. `resume` skips to a layer, whose input it
        gives. `through` stops once that layer's heads are computed, and the result is then empty. With `read`,
        the result has only those nodes. `reference` says that later passes may round their differences from this one.
        """
        taps = dict(taps or {})
        self.info.require_length(int(pack.positions.max()) + 1)
        # Float32 attention gives a row other last bits in another batch, and rounding to int8 would magnify those.
        dtype = torch.float64 if reference and self.rounding == torch.int8 else torch.float32
        tree = attention.Tree(pack, taps, cache or {}, self.attention_values, dtype)
        with self.hooked(taps, grad) as stack:
            if resume is not None:
                first, state = resume
                skip = StubModule(
                    lambda: (state[None], None) if self.info.family.returns_tuple else state[None]
                )
                stack.enter_context(self._hook(("resid", first), lambda _: state, first=True))
                for layer in range(0 if uneven.shares_keys(self.info) else first):
                    stack.enter_context(swapped(self.layers, str(layer), skip))
            if through is not None:
                stack.enter_context(
                    self._hook(("recurrent" if through in self._mixers else "head", through), _stop)
                )
            if read is not None and len(read) < len(pack.tokens):
                self._spare_last_mlp(stack, taps, read, len(pack.tokens))
            if embeddings is None:
                embeddings = self.embed(pack)
            try:
                final = self._forward(stack, tree, pack.tokens, embeddings, pack.positions)
            except _Finished:
                return torch.empty(0)
            return self.finite(final if read is None else final[read.to(final.device)])

    def step(self, tokens: Tensor, positions: Tensor, earlier: Mixing, taps: Mapping[Place, Tap]) -> Tensor:
        """Run one more token of each reply, and return their normalised final states."""
        with self.hooked(taps) as stack:
            embeddings = self.net.get_input_embeddings()(tokens.to(self.device))
            return self.finite(self._forward(stack, earlier, tokens, embeddings, positions))

    def _forward(
        self, stack: ExitStack, mixing: Mixing, tokens: Tensor, embeddings: Tensor, positions: Tensor
    ) -> Tensor:
        """Run the model's own layers on N tokens, with `mixing` in the place of their attention."""
        stack.enter_context(swapped(self.net.config, "_attn_implementation", attention.NAME))
        stack.callback(attention.CURRENT.reset, attention.CURRENT.set(mixing))
        for layer, mixer in self._mixers.items():
            stack.enter_context(swapped(mixer, "forward", partial(attention.recur, mixer.forward, layer)))
        for own in self._own_attention:
            stack.enter_context(swapped(own.attention, "_attn", partial(attention.attend_in_gpt_neo, own)))
        output = self.net.base_model(
            inputs_embeds=embeddings[None],
            position_ids=positions[None].to(self.device),
            use_cache=False,
            **uneven.own_inputs(self.info, self.net.base_model, tokens.to(self.device)),
        )
        return output.last_hidden_state[0]

    def _spare_last_mlp(self, stack: ExitStack, taps: Mapping[Place, Tap], read: Tensor, nodes: int) -> None:
        """Run the last MLP only on the nodes that are read, since no other node attends to its output."""
        last = self.shape.layers - 1
        if any((site, last) in taps for site in ("neuron", "mlp", "mlp_write")):
            return

        def chosen(values: Tensor) -> Tensor:
            return values[read.to(values.device)]

        def spread(values: Tensor) -> Tensor:
            return values.new_zeros(nodes, values.shape[1]).index_copy(0, read.to(values.device), values)

        mlp = self.layers[last].get_submodule(self.info.family.mlp)
        stack.enter_context(
            mlp.register_forward_pre_hook(lambda _, args: (_tapped(chosen, args[0]), *args[1:]))
        )
        stack.enter_context(mlp.register_forward_hook(lambda _, args, output: _tapped(spread, output)))

    def embed(self, pack: Pack) -> Tensor:
        table = self.net.get_input_embeddings()
        if (token := int(pack.tokens.max())) >= len(table.weight):
            raise LesionError(
                f"The model has no embedding for the token {self.tokens.text(token)!r}. Leave that text out, or "
                "give the model the tokenizer that it was trained with."
            )
        with self._arithmetic():
            return table(pack.tokens.to(self.device))

    def normalise(self, resid: Tensor) -> Tensor:
        with self._arithmetic():
            return self.finite(self.net.base_model.get_submodule(self.info.family.final_norm)(resid))

    def logits(self, final: Tensor) -> Tensor:
        """Return the whole vocabulary's logits, in float32."""
        size = self.shape.hidden * self.info.config.vocab_size  # which is large even in a narrow model
        with self._arithmetic(), kernels.fastest(self.device, size):
            logits = self.net.get_output_embeddings()(final)
        return self.finite(self._adjusted(logits.float()))

    def unembedding(self, tokens: Tensor) -> Tensor:
        """Return these tokens' rows of the unembedding, which is never quantised."""
        return adapters.rows_of(self.net.get_output_embeddings(), tokens)

    def logit(self, final: Tensor, tokens: Sequence[int]) -> Tensor:
        """Return one token's logit for each of the n states in `final` (… × n × hidden), from its row alone."""
        index = torch.tensor(tokens)
        rows, bias = self.unembedding(index), getattr(self.net.get_output_embeddings(), "bias", None)
        logit = (final.to(rows.device).float() * rows).sum(-1)
        return self._adjusted(logit if bias is None else logit + bias[index.to(bias.device)])

    def _adjusted(self, logits: Tensor) -> Tensor:
        """Apply what some families do after the unembedding: Cohere's and Granite's scales, and Gemma's cap."""
        config = self.net.config
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        if scale != 1:
            logits = logits * scale
        cap = getattr(config, "final_logit_softcapping", None)
        return cap * torch.tanh(logits / cap) if cap else logits

    def finite(self, values: Tensor) -> Tensor:
        # One value that is not finite spoils the sum, which takes a hundredth of the time of a test of each.
        if not bool(values.detach().sum(dtype=torch.float32).isfinite()):
            remedy = "Lower any scaling that you applied, or check the model's weights."
            raise LesionError(f"The model's activations overflowed. {remedy}")
        return values
