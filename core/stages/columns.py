"""Columns that many tables share, with a line on each."""

Columns = dict[str, str]
BOUND = "95% interval of "


def bounded(name: str, line: str, prefix: str | None = None) -> Columns:
    """A column with its interval, which is `NAME_low` and `NAME_high` unless `prefix` says otherwise."""
    prefix = f"{name}_" if prefix is None else prefix
    return {name: line, f"{prefix}low": f"{BOUND}`{name}`", f"{prefix}high": f"{BOUND}`{name}`"}


N = {"n": "Samples behind the row"}
SAMPLE = {"sample": "The sample's number in `samples`"}
ROLE = {"role": "`identify` if it chooses units, `evaluate` if it is held out to test them"}
LAYER = {"layer": "Counted from 0"}
HEAD = LAYER | {"head": "Counted from 0 in its layer"}
NEURON = LAYER | {"neuron": "Counted from 0 in its layer"}
UNIT = {"kind": "`head`, `neuron` or `mlp`"} | LAYER | {"index": "The unit's number in its layer"}
DRAW = {"draw": "Which draw of a control, from 0"}
CHOICE = {
    "choice": "`none`, the chosen units (`top`), or a control: `random`, layer-`matched` or label-`shuffled`"
}
INPUT = {"input": "`clean`, `typo` or `split`"}
DROPPED = {"reason": "Why candidates were not kept", "count": "How many"}

ACCURACY = bounded("accuracy", "The share of samples whose whole answer greedy decoding gives", "") | N
#: Of a condition that may have several draws.
CONDITION = (
    ACCURACY
    | {"draws": "Draws averaged", "draw_min": "The lowest accuracy of a draw", "draw_max": "The highest"}
    | bounded("logprob", "The answer's mean log-probability, in nats")
)
ONE_DRAW = DRAW | ACCURACY | {"logprob": "The answer's mean log-probability, in nats"}
SCORE = {"correct": "Whether greedy decoding gives the answer", "logprob": "Its log-probability, in nats"}

EFFECT = (
    bounded("effect", "The metric's mean change, divided as `scale` says", "")
    | {
        "scale": "By the `gap` between prompt and counterfactual, by the unpatched `mean`, or not at all (`raw`)"
    }
    | bounded("raw", "The metric's mean change")
    | {"gap_share": "`raw` as a share of the gap between the two unpatched runs"}
    | N
)
#: Of units of which some may be only estimated.
ESTIMATED = EFFECT | {
    "exact": "Whether it was patched. If not, `effect` is the estimate (empty for `kl`), with no interval",
    "estimate": "The effect by a gradient",
    "magnitude": "The mean of each pair's absolute estimate, by which units are chosen for patching",
}
TOP_TOKENS = {
    "prompt": "The text",
    "when": "Which run: `prompt` or `counterfactual`, or `before` or `after` the knockout",
    "rank": "From 1",
    "token": "A likely next token",
    "probability": "Its probability",
}
OVERLAP = (
    {"overlap": "The share of the chosen units that both have"}
    | dict.fromkeys(("low", "high"), "A rough range of it. It is not a calibrated interval, and is not drawn")
    | {"chance": "That share for random sets", "units": "How many each chose"}
    | N
)
COMPARED = {"first": "One of the two compared", "second": "The other"}
