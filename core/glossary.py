"""The field's words, each explained once. The app's tooltips, the report and the manual all read this list."""

import re
from typing import NamedTuple


class Term(NamedTuple):
    name: str
    #: A regular expression for the ways in which a sentence writes it.
    written: str
    meaning: str


TERMS = (
    Term(
        "95% interval",
        r"\[[−\d][^\]\n]{0,24}, [^\]\n]{1,24}\]",
        "Two numbers in brackets are a 95% confidence interval: the range of values that fit the data.",
    ),
    Term(
        "Ablation",
        r"[Aa]blat(?:ion|ed|ing)|[Ss]witching off",
        "Switching a unit off, by giving it its mean, zero, or its value on another prompt.",
    ),
    Term(
        "Accuracy",
        r"[Aa]ccuracy",
        "The share of prompts for which the model's likeliest continuation is the right answer.",
    ),
    Term(
        "AUC",
        r"AUC",
        "How often a text of the first set lies further along the direction than a text of the second. 1 is always.",
    ),
    Term(
        "Circuit",
        r"[Cc]ircuits?",
        "A set of edges. Every edge outside it carries its value from the counterfactual.",
    ),
    Term(
        "CMD", r"CMD", "How far faithfulness is from 1, averaged over circuits of all sizes. Lower is better."
    ),
    Term(
        "Counterfactual",
        r"[Cc]ounterfactuals?",
        "A prompt changed just enough to have another answer, such as the same sum with other numbers.",
    ),
    Term("CPR", r"CPR", "Faithfulness, averaged over circuits of all sizes. Higher is better."),
    Term(
        "Control direction",
        r"control directions?|label-shuffled",
        "A direction that was found in the same way, but with the texts' labels shuffled. For a vector from a file, "
        "it is that vector with random signs. It has the same length.",
    ),
    Term(
        "Direction",
        r"[Dd]irections?",
        "A vector in the residual stream: the model's mean state on one set of texts, less that on another.",
    ),
    Term(
        "Direct effect",
        r"[Dd]irect effects?|[Dd]irectly",
        "What a unit does to the answer through the later MLPs alone, with every other head held fixed.",
    ),
    Term("Draw", r"draws?", "One randomly drawn set of units, to compare the chosen set with."),
    Term("EAP-IG", r"EAP-IG", "A quick way to rank edges by gradients (Hanna et al. 2024)."),
    Term(
        "Edge",
        r"[Ee]dges?",
        "A connection from the embedding, a head or an MLP to a later head, a later MLP or the logits.",
    ),
    Term(
        "Faithfulness",
        r"[Ff]aithfulness",
        "How much of the model's behaviour a circuit recovers: 0 with no edges, and 1 with all of them.",
    ),
    Term(
        "Head",
        r"[Hh]eads? \d+\.\d+",
        "An attention head, written as layer.number and counted from 0. Head 24.2 is the third head of layer "
        "24.",
    ),
    Term(
        "Held out",
        r"[Hh]eld[- ]out",
        "Samples that played no part in choosing the units, and so can test them fairly.",
    ),
    Term(
        "Key heads",
        r"[Kk]ey heads?",
        "The heads whose direct effect supports the answer most. By default they are the top ten.",
    ),
    Term(
        "KL divergence",
        r"KL(?: divergence)?",
        "How far one next-token distribution is from another. It is 0 if they are the same.",
    ),
    Term(
        "Layer-matched",
        r"[Ll]ayer-matched|sets? from the same layers",
        "A random set with as many units in each layer as the chosen set has. It may include chosen units.",
    ),
    Term(
        "Log-probability",
        r"[Ll]og-probability",
        "The natural logarithm of a probability. Higher is better for the answer.",
    ),
    Term("Logit", r"logits?(?! diff)", "A token's score before the softmax. Higher means likelier."),
    Term("Logit difference", r"logit difference", "The right answer's logit less the wrong answer's."),
    Term("MLP", r"MLPs?", "A layer's feed-forward block. MLP m24 is that of layer 24."),
    Term(
        "Nats",
        r"nats",
        "The unit of log-probability. A fall of 0.1 nats makes the answer a tenth less likely, and 0.7 nats "
        "halves it.",
    ),
    Term(
        "Neuron",
        r"[Nn]eurons?",
        "One output of an MLP's activation function. Neuron n24.700 is number 700 of layer 24.",
    ),
    Term(
        "Node",
        r"[Nn]odes?",
        "One head or neuron at one position of one prompt. Cutting it gives it its mean over unrelated sentences, "
        "or zero.",
    ),
    Term(
        "p",
        r"p(?= [=o])",
        "The share of all the sets, the chosen one included, that did at least as much as the chosen one. At "
        "0.05 or less, chance is an unlikely explanation.",
    ),
    Term("Pair", r"pairs?", "A prompt together with its counterfactual."),
    Term(
        "Patching",
        r"[Pp]atch(?:ing|ed)",
        "Running the prompt while one unit is given its value from the counterfactual. With the setting for "
        "reverse patching, the two change places.",
    ),
    Term("Points", r"(?<=\d )points?", "Percentage points. From 60% to 50% is 10 points lower."),
    Term(
        "Resampling",
        r"[Rr]esampl(?:ing|ed)",
        "Switching a unit off by giving it its value on another prompt, usually the counterfactual.",
    ),
    Term(
        "Split",
        r"split(?: inputs?)?",
        "A text with no misspelling, cut into as many tokens as the text with the typo has. It shows what the "
        "cutting alone does.",
    ),
    Term(
        "Steering score",
        r"steering score",
        "A token's mean log-probability in the first set's held-out texts, less that in the second's.",
    ),
    Term(
        "Total effect",
        r"[Tt]otal effects?|every path",
        "What a unit does to the answer when everything after it is computed again.",
    ),
    Term("Unit", r"[Uu]nits?", "An attention head, a neuron, a whole MLP or a direction."),
    Term(
        "Δ",
        r"Δ",
        "How much a unit responds to a typo: its score with the typo, less the larger of its scores on the "
        "clean and on the split text.",
    ),
)
#: The group `t3` matches `TERMS[3]`.
_ANY = re.compile(
    "|".join(rf"(?P<t{n}>(?<![\w-])(?:{term.written})(?![\w-]))" for n, term in enumerate(TERMS))
)


def split_at_terms(text: str) -> list[tuple[str, Term | None]]:
    """Cut a text into stretches, each with the term that it is, if it is one."""
    found: list[tuple[str, Term | None]] = []
    end = 0
    for match in _ANY.finditer(text):
        found += [(text[end : match.start()], None), (match[0], TERMS[int(str(match.lastgroup)[1:])])]
        end = match.end()
    return [*found, (text[end:], None)]


def terms_in(text: str) -> list[Term]:
    used = {term for _, term in split_at_terms(text)}
    return [term for term in TERMS if term in used]
