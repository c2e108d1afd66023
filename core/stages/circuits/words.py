"""The sentences that a found and an imported circuit share."""

import pandas as pd

from lesion.core.methods.metrics import metric_of
from lesion.core.stages.circuits.stored import Stored
from lesion.core.stages.sentences import counted, interval, row_of

PASS = (
    "We used the graph of the Mechanistic Interpretability Benchmark (Mueller et al. 2025), in which the "
    "embedding, each head and each MLP has an edge to every later head's query, key and value, to every later MLP "
    "and to the logits, at all positions at once. An edge outside the circuit carried its sender's output on the "
    "counterfactual."
)


def number(value: float, form: str = ".2f") -> str:
    return f"{value:{form}}".replace("-", "−")


def size(circuit: Stored) -> str:
    """As "64 of the 32,491 edges (0.2%)"."""
    count, total = circuit.setup["circuit"], circuit.setup["edges"]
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
        f"KL from the whole model is {interval(row, 'kl', '.3f', 'kl_')} nats, against "
        f"{circuit.setup['kl_none']:.3f} with no edges"
    )


def cut_out(circuit: Stored, cuts: pd.DataFrame) -> str:
    """What the model can still do without the circuit."""
    count = circuit.setup["circuit"]
    own, control = cuts[cuts["edges"] == count].iloc[0], row_of(cuts, order="random")
    text = (
        f"With them cut out of the whole model, the first token is right in "
        f"{interval(own, 'accuracy', prefix='accuracy_')} of the pairs, from {circuit.setup['accuracy_all']:.0%}"
    )
    if pd.isna(own["faithfulness"]):
        return f"{text}; with one set of as many random edges cut out, in {control['accuracy']:.0%}."
    return (
        f"{text}, and faithfulness is {interval(own, 'faithfulness', '.2f')}; one set of as many random edges "
        f"leaves {number(control['faithfulness'])}."
    )


def faithfulness(metric: str, pairs: str) -> str:
    return (
        f"Faithfulness is (m(circuit) − m(no edges)) / (m(all edges) − m(no edges)), where m is the mean of "
        f"{metric_of(metric).words} over {pairs}, with a 95% interval from a paired bootstrap."
    )
