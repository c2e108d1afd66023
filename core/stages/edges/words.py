"""The sentences that a found and an imported circuit share."""

import pandas as pd

from lesion.core.methods.metrics import metric_of
from lesion.core.stages.edges.stored import Stored
from lesion.core.stages.sentences import counted, interval, row_of

PASS = (
    "We used the graph of the Mechanistic Interpretability Benchmark (Mueller et al. 2025), in which the "
    "embedding, each head and each MLP has an edge to every later head's query, key and value, to every later MLP "
    "and to the logits, at all positions at once. An edge outside the circuit carried its sender's output on the "
    "counterfactual."
)


def number(value: float, form: str = ".2f") -> str:
    return f"{value:z{form}}".replace("-", "−")


def size(circuit: Stored, count: int | None = None) -> str:
    """Return a circuit's size in words, such as "64 of the 32,491 edges (0.2%)"."""
    count, total = count or circuit.setup["circuit"], circuit.setup["edges"]
    return f"{count:,} of the {total:,} edges ({100 * count / total:.2g}%)"


def no_faithfulness(circuit: Stored, metric: str) -> str:
    setup = circuit.setup
    return (
        f"As far as {counted(setup['n'], 'pair')} can tell, prompts and counterfactuals score alike: "
        f"{metric_of(metric).words} differs by {interval(setup, 'gap', '.2f', 'gap_')}. So no circuit has a "
        "faithfulness. Use more pairs, counterfactuals that change the answer, or the metric kl."
    )


def kl(circuit: Stored, row: pd.Series) -> str:
    return (
        f"Their prediction differs from the whole model's by a KL divergence of {interval(row, 'kl', '.3f', 'kl_')} "
        f"nats, where lower is better and no edges at all give {circuit.setup['kl_none']:.3f}."
    )


def recovered(row: pd.Series) -> str:
    return (
        f"recover {interval(row, 'faithfulness')} of the model's behaviour (a faithfulness of "
        f"{number(row['faithfulness'])})"
    )


def cut_out(circuit: Stored, cuts: pd.DataFrame) -> str:
    """What the model can still do without the circuit."""
    count = circuit.setup["circuit"]
    own, control = cuts[cuts["edges"] == count].iloc[0], row_of(cuts, order="random")
    text = (
        f"Cutting these edges out of the whole model takes its accuracy on the first token from "
        f"{circuit.setup['accuracy_all']:.0%} to {interval(own, 'accuracy', prefix='accuracy_')}."
    )
    if pd.isna(own["faithfulness"]):
        return f"{text} Cutting one set of as many random edges leaves {control['accuracy']:.0%}."
    return (
        f"{text} It leaves a faithfulness of {interval(own, 'faithfulness', '.2f')}, where cutting one set of as "
        f"many random edges leaves {number(control['faithfulness'])}."
    )


def faithfulness(metric: str, pairs: str) -> str:
    return (
        f"Faithfulness is (m(circuit) − m(no edges)) / (m(all edges) − m(no edges)), where m is the mean of "
        f"{metric_of(metric).words} over {pairs}, with a 95% interval from a paired bootstrap."
    )
