"""What patching measures. A metric is one record, and every stage takes every metric.

Importing this does not import torch: each function works on a `Readout` (`pair_metric.py`).
"""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal
from weakref import WeakValueDictionary

#: What a change of the metric is divided by: the gap between prompt and counterfactual, the mean, or nothing.
Scale = Literal["gap", "mean", "raw"]


@dataclass(frozen=True)
class Metric:
    """A number for each pair, which falls when the model does worse. Only `name` enters a shard's key."""

    name: str
    #: What it is, to follow "the change of".
    words: str = field(compare=False)
    #: From a `Readout` to a tensor with a number for each pair.
    value: Callable[[Any], Any] = field(compare=False)
    #: How an effect is given. One that is `raw` is in `unit`.
    scale: Scale = field(default="raw", compare=False)
    unit: str = field(default="", compare=False)
    #: Whether a fall speaks for the answer and a rise against it. A distance has no such sign.
    signed: bool = field(default=True, compare=False)
    #: What a row must have: "nothing", an "answer", or a "wrong answer" too.
    needs: str = field(default="answer", compare=False)
    #: Whether it reads every token of the answer, and not the first alone.
    whole: bool = field(default=False, compare=False)
    #: Whether it reads the whole vocabulary's logits, which takes memory.
    dense: bool = field(default=True, compare=False)
    #: What to differentiate where `value` has no gradient. Such estimates rank units, and are not reported.
    surrogate: Callable[[Any], Any] | None = field(default=None, compare=False)

    @property
    def axis(self) -> str:
        unit = {"gap": "share of the gap", "mean": "", "raw": self.unit}[self.scale]
        return f"change of {self.words}" + (f" ({unit})" if unit else "")

    @property
    def effect_words(self) -> str:
        """What an effect is, to follow "an effect is"."""
        between = " between the right and the wrong answer" if self.needs == "wrong answer" else ""
        share = {
            "gap": ", as a share of the gap between prompt and counterfactual",
            "mean": ", as a share of its unpatched mean",
            "raw": f", in {self.unit}" if self.unit else "",
        }
        return f"the mean change of {self.words}{between}{share[self.scale]}"

    def form(self, fine: bool = False) -> str:
        """The format of its effects. `fine` adds two digits."""
        return f".{1 + 2 * fine}%" if self.scale != "raw" else f".{3 + 2 * fine}f"


METRICS = {
    metric.name: metric
    for metric in (
        Metric(
            "logit",
            "the answer's logit",
            lambda read: read.mean_logit(read.right),
            scale="mean",
            unit="logits",
            dense=False,
        ),
        Metric(
            "logit-diff",
            "the logit difference",
            lambda read: read.mean_logit(read.right) - read.mean_logit(read.wrong),
            scale="gap",
            unit="logits",
            needs="wrong answer",
            dense=False,
        ),
        Metric("logprob", "the answer's log-probability", lambda read: read.logprob(read.right), unit="nats"),
        Metric(
            "prob-diff",
            "the probability difference",
            lambda read: read.logprob(read.right).exp() - read.logprob(read.wrong).exp(),
            scale="gap",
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
            signed=False,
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
