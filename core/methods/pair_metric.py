"""Computing a metric from a pass's final states."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from lesion.core.engine.model import Model
from lesion.core.engine.scoring import logprob_of
from lesion.core.errors import LesionError
from lesion.core.methods.metrics import Metric, metric_of
from lesion.core.model.answers import Pair
from lesion.core.model.tokens import Ids


class PairMetric:
    """One metric on some pairs.

    A metric reads the last token of each of `prompts`: its slots. That is one a pair, but a metric of whole
    answers has another for every beginning of an answer. Run `prompts` and `counterfactuals`, give their
    final states to `anchor`, and then call this on the final states of any patched pass.
    """

    def __init__(self, model: Model, pairs: Sequence[Pair], metric: str | Metric) -> None:
        self.model, self.pairs, self.metric = model, pairs, metric_of(metric)
        #: Each slot's pair, and the answer's tokens that follow the prompt there.
        self.slots = [(n, begun) for n, pair in enumerate(pairs) for begun in self._beginnings(pair)]
        self.prompts = [pairs[n].prompt + begun for n, begun in self.slots]
        self.counterfactuals = [pairs[n].counterfactual + begun for n, begun in self.slots]
        self._plain: Sequence[Tensor] = ()
        self._logprobs: dict[int, Tensor] = {}

    def _beginnings(self, pair: Pair) -> list[Ids]:
        if not self.metric.whole:
            return [()]
        return sorted({answer[:end] for answer in pair.target.right for end in range(len(answer))})

    def anchor(
        self, prompts: Float[Tensor, "slots hidden"], counterfactuals: Float[Tensor, "slots hidden"]
    ) -> None:
        """The plain runs' final states, which `kl` measures from."""
        self._plain = (prompts, counterfactuals)

    def plain_logprobs(self, side: int) -> Tensor:
        """Return the log-probabilities after the prompts (0) or the counterfactuals (1)."""
        if side not in self._logprobs:
            with torch.no_grad():
                self._logprobs[side] = self.model.logits(self._plain[side]).log_softmax(-1)
        return self._logprobs[side]

    def __call__(self, final: Float[Tensor, "*rows slots hidden"]) -> Float[Tensor, "*rows pairs"]:
        return self.metric.value(Readout(self, final))

    def differentiable(self, final: Float[Tensor, "*rows slots hidden"]) -> Float[Tensor, "*rows pairs"]:
        """What an estimate takes the gradient of."""
        return (self.metric.surrogate or self.metric.value)(Readout(self, final))


class Readout:
    """What a metric's function may ask of the final states, which are … × slots × hidden."""

    def __init__(self, measure: PairMetric, final: Tensor) -> None:
        self._measure, self._model, self._final = measure, measure.model, final
        self._targets = [pair.target for pair in measure.pairs]

    @property
    def right(self) -> list[Ids]:
        """Each pair's distinct first tokens of its right answers."""
        return [tuple(dict.fromkeys(answer[0] for answer in target.right)) for target in self._targets]

    @property
    def wrong(self) -> list[Ids]:
        return [tuple(dict.fromkeys(answer[0] for answer in target.wrong)) for target in self._targets]

    @cached_property
    def logits(self) -> Tensor:
        return self._model.logits(self._final)

    @cached_property
    def logprobs(self) -> Tensor:
        return self.logits.log_softmax(-1)

    @property
    def on_prompt(self) -> Tensor:
        """The plain prompt's log-probabilities."""
        return self._measure.plain_logprobs(0)

    @property
    def on_counterfactual(self) -> Tensor:
        return self._measure.plain_logprobs(1)

    def mean_logit(self, tokens: Sequence[Ids]) -> Float[Tensor, "*rows pairs"]:
        """The mean logit of each pair's tokens, from those rows of the unembedding alone."""
        owners = torch.tensor([n for n, some in enumerate(tokens) for _ in some])
        logits = self._model.logit(self._final[..., owners, :], [token for some in tokens for token in some])
        shares = torch.nn.functional.one_hot(owners) / torch.tensor([len(some) for some in tokens])
        return (logits[..., None] * shares.to(logits)).sum(-2)

    def logprob(self, tokens: Sequence[Ids]) -> Float[Tensor, "*rows pairs"]:
        """The log of the summed probability of each pair's tokens."""
        return logprob_of(self.logprobs, tokens)

    def whole_logprob(self) -> Float[Tensor, "*rows pairs"]:
        """The log of the summed probability of each pair's whole answers."""
        slot = {key: number for number, key in enumerate(self._measure.slots)}

        def logprob(n: int, answer: Ids) -> Tensor:
            slots = [slot[n, answer[:end]] for end in range(len(answer))]
            return self.logprobs[..., slots, list(answer)].sum(-1)

        by_pair = [
            torch.stack([logprob(n, answer) for answer in target.right]).logsumexp(0)
            for n, target in enumerate(self._targets)
        ]
        return torch.stack(by_pair, -1)

    def call(self, function: Callable[..., Any] | None) -> Float[Tensor, "*rows pairs"]:
        """A user's `function(logits, answers)`, which gets each row's cells too if it has a parameter `rows`."""
        if function is None:
            raise LesionError("This run's metric was a Python function. Run it again from Python, with that.")
        logits, pairs = self.logits.flatten(0, -2), self._measure.pairs
        copies = len(logits) // len(pairs)
        answers = torch.tensor([pair.answer[0] for pair in pairs] * copies, device=logits.device)
        rows = [dict(pair.cells) for pair in pairs] * copies
        values = function(logits, answers, **({"rows": rows} if _takes_rows(function) else {}))
        if not isinstance(values, Tensor) or values.shape != logits.shape[:1] or not values.isfinite().all():
            raise LesionError(
                "The metric must return a tensor with one finite number for each row of logits."
            )
        if logits.requires_grad and not values.requires_grad:
            raise LesionError(
                "This stage estimates by a gradient, and the metric has none. Compute it from the logits with "
                "torch, or leave out the estimate and this stage."
            )
        return values.float().view(self._final.shape[:-1])


def _takes_rows(function: Callable[..., Any]) -> bool:
    return "rows" in inspect.signature(function).parameters
