"""What patching measures. A metric is one record, and every stage takes every metric.

Importing this does not import torch: each function works on a `Readout` (`measuring.py`).
"""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

if TYPE_CHECKING:
    from lesion.core.methods.measuring import Readout


@dataclass(frozen=True)
class Metric:
    """A number for each pair, which falls when the model does worse. Only `name` enters a shard's key."""

    name: str
    #: What it is, to follow "the change of".
    words: str = field(compare=False)
    value: Callable[["Readout"], Any] = field(compare=False)
    #: Whether an effect is divided by the magnitude of the unpatched mean. If not, it is in `unit`.
    relative: bool = field(default=False, compare=False)
    unit: str = field(default="", compare=False)
    #: What a row must have: "nothing", an "answer", or a "wrong answer" too.
    needs: str = field(default="answer", compare=False)
    #: Whether it reads every token of the answer, and not the first alone.
    whole: bool = field(default=False, compare=False)
    #: Whether it reads the whole vocabulary's logits, which takes memory.
    dense: bool = field(default=True, compare=False)
    #: What to differentiate where `value` has no gradient. Such estimates rank units, and are not reported.
    surrogate: Callable[["Readout"], Any] | None = field(default=None, compare=False)

    @property
    def axis(self) -> str:
        return f"change of {self.words}" + (f" ({self.unit})" if self.unit else "")

    def form(self, fine: bool = False) -> str:
        """The format of its effects. `fine` adds two digits."""
        return f".{1 + 2 * fine}%" if self.relative else f".{3 + 2 * fine}f"


METRICS = {
    metric.name: metric
    for metric in (
        Metric(
            "logit",
            "the answer's logit",
            lambda read: read.mean_logit(read.right),
            relative=True,
            dense=False,
        ),
        Metric(
            "logit-diff",
            "the answer's logit less the wrong answer's",
            lambda read: read.mean_logit(read.right) - read.mean_logit(read.wrong),
            relative=True,
            needs="wrong answer",
            dense=False,
        ),
        Metric("logprob", "the answer's log-probability", lambda read: read.logprob(read.right), unit="nats"),
        Metric(
            "prob-diff",
            "the answer's probability less the wrong answer's",
            lambda read: read.logprob(read.right).exp() - read.logprob(read.wrong).exp(),
            relative=True,
            needs="wrong answer",
        ),
        Metric(
            "answer-logprob",
            "the whole answer's log-probability",
            lambda read: read.whole_logprob(),
            unit="nats",
            whole=True,
        ),
        Metric(
            "kl",
            "−KL from the prompt's next-token distribution",
            lambda read: -(read.on_prompt.exp() * (read.on_prompt - read.logprobs)).sum(-1),
            unit="nats",
            needs="nothing",
            surrogate=lambda read: ((read.on_prompt.exp() - read.on_counterfactual.exp()) * read.logits).sum(
                -1
            ),
        ),
    )
}
#: How the name of a user's own metric begins.
OWN = "python:"
_OWN_METRICS: WeakValueDictionary[str, Metric] = WeakValueDictionary()


def own_metric(function: Callable[..., Any]) -> Metric:
    """A user's function as a metric. What it computes cannot be known, so its name is new each time."""
    name = f"{OWN}{getattr(function, '__name__', type(function).__name__)}:{uuid.uuid4().hex[:12]}"
    metric = _OWN_METRICS[name] = Metric(name, metric_of(name).words, lambda read: read.call(function))
    return metric


def metric_of(metric: "str | Metric") -> Metric:
    """The record for a name. That of a user's function computes only while `own_metric`'s result is held."""
    if isinstance(metric, Metric):
        return metric
    if metric.startswith(OWN):
        return _OWN_METRICS.get(metric) or Metric(
            metric, f"the metric “{metric.split(':')[1]}”", lambda read: read.call(None)
        )
    return METRICS[metric]
