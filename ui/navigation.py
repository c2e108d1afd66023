"""The eight pages. Each asks one question of every task, and shows those of its sections that the task has."""

from dataclasses import dataclass
from typing import NamedTuple

import streamlit as st

from lesion.ui.state import session, url


class Section(NamedTuple):
    """One stage on a page: what was done, then its answer, and its figures. A task may lack some of those."""

    stage: str
    #: What was done, for a reader who knows neither paper.
    method: str
    figures: tuple[str, ...]
    #: Figures that are drawn only on request, each with the words that offer it.
    folded: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Page:
    name: str  # of its file, and so of its URL
    title: str
    about: str = ""
    sections: tuple[Section, ...] = ()
    #: Whether it is about one prompt. A mean needs a task's samples, so units that are first chosen there are zeroed.
    one_prompt: bool = False

    @property
    def path(self) -> str:
        return "app.py" if self.name == "app" else f"pages/{self.name}.py"

    @property
    def label(self) -> str:
        return self.name.replace("_", " ")

    @property
    def stages(self) -> list[str]:
        return [section.stage for section in self.sections]


START = Page(
    "app",
    "Which parts of a model do a job?",
    "Lesion finds the attention heads and neurons behind a behaviour, and lets you prove it by switching them off.",
)
_FIND = (
    Section(
        "patch",
        "Each head in turn is given its value from a counterfactual prompt. If the answer's score falls, that head "
        "carries the answer.",
        ("heads", "strongest_heads"),
        (
            ("The two strongest heads, for each wording", "heads_by_template"),
            ("What the model says after a prompt, and after its counterfactual", "predictions"),
            ("How well the model does on each wording", "templates"),
        ),
    ),
    Section(
        "deltas",
        "The model reads each text three ways: clean, with a typo, and split into as many tokens with no typo. Δ is "
        "how much a unit responds to the typo itself.",
        ("strongest_neurons", "neuron_layers", "heads", "strongest_heads"),
        (
            ("The typo neurons in early, middle and late layers", "neuron_bands"),
            ("Δ of every neuron", "delta_distribution"),
            ("Where the strongest typo head looks", "attention"),
        ),
    ),
    Section(
        "layers",
        "At each layer, the direction is the model's mean state on the first set of texts, less that on the second. "
        "Other texts, which are held out, are then placed along it.",
        ("separation", "differing_neurons", "differing_heads"),
    ),
    Section(
        "growth",
        "Units are ranked by how much they raise the habit, divided by what other text would lose without them. More "
        "and more of them are then switched off, until the replies no longer have the habit.",
        ("habit_and_damage", "habit_neurons", "habit_heads"),
    ),
    Section(
        "total",
        "A head or an MLP is patched at one position, and everything after it is computed again. That gives its "
        "total effect, so it also finds units that work through other heads.",
        ("total_heads", "strongest_totals", "total_mlps"),
    ),
    Section(
        "neurons",
        "MLPs and single neurons are patched as the heads were. The neurons that help most are then switched off on "
        "held-out prompts.",
        ("mlps", "strongest_neurons"),
        (
            ("Accuracy without those neurons and MLPs", "neuron_knockout"),
            ("Those neurons against other sets", "neuron_tests"),
            ("When the strongest neuron fires", "neuron_grid"),
        ),
    ),
    Section(
        "positions",
        "All that enters a layer at one position is patched. This shows where the difference between the two prompts "
        "travels as the layers go by.",
        ("position_spans",),
        (("The same, token by token", "positions"),),
    ),
)
_TEST = (
    Section(
        "steering",
        "The direction is added to the model's states, and subtracted, while it reads held-out texts of both sets. So "
        "are 19 control directions. If it steers, it should favour the first set's texts more than they do.",
        ("steering", "steering_cost"),
    ),
    Section(
        "removal",
        "The part of the model's states that lies along the direction is set to its mean on the second set, as Remove "
        "does. For comparison, it is also set to zero.",
        ("removal",),
    ),
    Section(
        "rates",
        "The model answers prompts that took no part in the choice, with the chosen units switched off. It answers "
        "them again with each of 19 random sets from the same layers switched off.",
        ("habit_rates",),
    ),
    Section(
        "set",
        "The units that you chose are changed, and so are random sets of as many units.",
        ("named_set",),
    ),
    Section(
        "knockout",
        "The strongest heads are switched off on held-out prompts, and so are random sets of as many heads. If the "
        "strongest do the job, only they should cost much accuracy.",
        ("knockout", "knockout_controls", "unrelated"),
        (("The five likeliest tokens, before and after", "knockout_tokens"),),
    ),
    Section(
        "ablation",
        "The neurons and heads with the largest Δ are switched off on held-out samples, and so are random sets of as "
        "many units.",
        ("ablation", "ablation_tests"),
        (
            ("Do they matter more with a typo than without?", "specificity"),
            ("Do two halves of the samples choose the same units?", "stability"),
        ),
    ),
    Section(
        "circuit",
        "Heads are dropped one step at a time for as long as accuracy holds. What is left is tested on held-out "
        "prompts.",
        ("smallest_set",),
    ),
    Section(
        "roles",
        "A unit's response to a typo is undone by giving it its value from the clean text. If the answer becomes less "
        "likely, the response was helping.",
        ("role_groups", "roles"),
        (("Each group against other sets", "role_tests"),),
    ),
    Section(
        "dose",
        "The units' values are multiplied by factors from 0 to 3, and so are those of other sets from the same layers.",
        ("dose",),
    ),
)
_UNIT = (
    Section(
        "behaviour",
        "Each key head's attention is read at the last position: on sums, on subtractions and on meaningless "
        "sentences.",
        ("key_head_attention",),
        (
            ("Where the strongest head looks, sentence by sentence", "attention_rows"),
            ("What the strongest head reads and writes", "attention_scatter"),
            ("Every head's attention on numbers", "attention_share"),
        ),
    ),
)
_CIRCUIT = (
    Section(
        "graph",
        "Only the edges of your imported circuit are left in. Every other edge carries its value from the "
        "counterfactual.",
        ("imported_faithfulness",),
    ),
    Section(
        "edges",
        "A search ranks all the edges between heads and MLPs. Only the best are left in, and every other edge carries "
        "its value from the counterfactual.",
        ("faithfulness", "edge_cuts"),
    ),
    Section(
        "receivers",
        "Each earlier head is patched along just one path: into the queries, the keys or the values of a key head.",
        ("circuit",),
        (("Every path into those heads", "receivers"),),
    ),
)
_TRANSFER = (
    Section(
        "transfer",
        "The heads that were found on sums are switched off on sums with new wordings, and on subtraction.",
        ("transfer",),
        (
            ("The same, for each wording", "transfer_templates"),
            ("The five likeliest tokens, before and after", "transfer_tokens"),
        ),
    ),
    Section(
        "operations",
        "The heads are found afresh for addition, subtraction, multiplication and division.",
        ("operation_overlap",),
        (("Each operation's heads", "operations"),),
    ),
    Section(
        "counterfactuals",
        "The heads are found twice: with counterfactuals that change the numbers, and with ones that change the words.",
        ("counterfactuals",),
        (
            ("How often each kind fails to change the answer", "leak"),
            ("Accuracy without each kind's heads", "counterfactual_knockout"),
        ),
    ),
    Section(
        "curve", "More and more typos are put into each text, the most important token first.", ("curve",)
    ),
    Section(
        "many",
        "Δ is measured again with many typos in each text.",
        ("many_heads", "many_layers"),
        (("Δ of every neuron", "many_distribution"), ("The mean and the spread of Δ", "many_summary")),
    ),
    Section(
        "kinds",
        "The typo neurons are found afresh for each kind of typo, such as an inserted, a deleted or a swapped letter.",
        ("kind_overlap", "kind_accuracy"),
    ),
    Section(
        "damage",
        "The typo neurons are found twice: on samples that the typo makes wrong, and on those that it does not.",
        ("damage",),
    ),
)
PAGES = {
    page.name: page
    for page in (
        START,
        Page(
            "Playground",
            "Why did it say that?",
            "Type any prompt, see which heads and neurons made the next token, and cut them.",
            one_prompt=True,
        ),
        Page("Find", "Which units do the job?", sections=_FIND),
        Page("Test", "Do they matter more than others?", sections=_TEST),
        Page("Unit", "What does this one do?", sections=_UNIT),
        Page("Circuit", "How are they wired?", sections=_CIRCUIT),
        Page("Transfer", "Does it hold elsewhere?", sections=_TRANSFER),
        Page(
            "Own_data",
            "What about your own prompts?",
            "The same methods run on your own rows. You see how they were read before anything long starts.",
        ),
        Page(
            "Runs", "What have you run?", "A stored run opens without its model, here or on another machine."
        ),
    )
}
_LINKED = [page for page in PAGES.values() if page != START]


def link(page: Page, label: str, icon: str | None = None, stretch: bool = False) -> None:
    """A link that carries the whole view, so that following it changes nothing in the query."""
    width = "stretch" if stretch else "content"
    st.page_link(page.path, label=label, icon=icon, width=width, query_params=url.write(session.view()))  # type: ignore[arg-type]


def home() -> None:
    link(START, "**Lesion**", ":material/neurology:")


def links() -> None:
    for page in _LINKED:
        link(page, f"**{page.label}** · {page.title}", stretch=True)


def next_step(page: Page) -> None:
    """Draw a link to the next page. After the start page, and after the last one, that is Find."""
    following = _LINKED[_LINKED.index(page) + 1] if page in _LINKED[:-1] else PAGES["Find"]
    link(following, f"Next, **{following.label}**: {following.title}", ":material/arrow_forward:")
