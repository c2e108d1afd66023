"""The pages, grouped by the question that they answer. A new page is a file in `pages/` and a record here."""

from dataclasses import dataclass

import streamlit as st

from lesion.core.runs.store import PACKAGE
from lesion.ui.state import choices, session, url

_PAIRS = ("arithmetic", "pairs")


@dataclass(frozen=True)
class Page:
    name: str  # of its file, and so of its URL
    hint: str  # follows the name in its link
    title: str
    about: str
    studies: tuple[str, ...] = ()  # those that it shows, if it shows a run
    stages: tuple[str, ...] = ()

    @property
    def path(self) -> str:
        return "app.py" if self.name == "app" else f"pages/{self.name}.py"

    @property
    def label(self) -> str:
        return self.name.replace("_", " ")


START = Page(
    "app",
    "",
    "Which parts of a model do a job?",
    "Lesion finds the attention heads and neurons behind a behaviour, and lets you prove it by switching them off.",
)
GROUPS = {
    "Which parts do the job?": [
        Page(
            "Heads",
            "that carry the answer",
            "Which heads carry the answer?",
            "Each head in turn takes its value from a counterfactual prompt, while the others stay as they were. "
            "If the answer's score falls, that head carries it.",
            _PAIRS,
            ("patch", "set"),
        ),
        Page(
            "Typos",
            "and what responds",
            "Which neurons and heads respond to a typo?",
            "The model names a word from its definition: clean, with a typo, and clean but split into as many "
            "tokens as the typo makes. Δ is a unit's score with a typo, less the larger of its other two scores. "
            "Much of a change can come from the split alone.",
            ("typos",),
            ("deltas", "set"),
        ),
    ],
    "Does the model need them?": [
        Page(
            "Knockout",
            "against random ones",
            "Does the model need those heads?",
            "The strongest heads are knocked out on prompts that took no part in finding them. If they do the "
            "job, accuracy falls, and it does not fall for random heads.",
            _PAIRS,
            ("knockout", "circuit"),
        ),
        Page(
            "Ablation",
            "against random ones",
            "Does the model need the typo units?",
            "The typo neurons and typo heads are ablated on words that took no part in choosing them, beside "
            "random and layer-matched controls.",
            ("typos",),
            ("ablation",),
        ),
        Page(
            "Dose",
            "from off to tripled",
            "Does more of them make the model better?",
            "The strongest units are multiplied by a range of factors, on held-out samples, beside layer-matched "
            "units. A factor of 1 is the intact model.",
            (*_PAIRS, "typos"),
            ("dose",),
        ),
    ],
    "How do they work?": [
        Page(
            "Behaviour",
            "what they look at",
            "What do the key heads look at?",
            "Each head's attention from the last position, on sums, on differences and on meaningless sentences.",
            ("arithmetic",),
            ("behaviour",),
        ),
        Page(
            "Positions",
            "at which tokens",
            "At which tokens does it happen?",
            "A head or an MLP takes its value from the counterfactual at one position, and all that follows is "
            "computed again. That is its total effect, by every path.",
            _PAIRS,
            ("total",),
        ),
        Page(
            "Circuit",
            "MLPs, neurons, inputs",
            "What else works with those heads?",
            "MLPs and single neurons are patched as the heads were, and earlier heads are patched into the key "
            "heads' queries, keys and values.",
            _PAIRS,
            ("neurons", "receivers", "positions"),
        ),
        Page(
            "Edges",
            "the wiring that suffices",
            "Which few edges do the task alone?",
            "Every edge outside the circuit carries its value from the counterfactual. Faithfulness is how much "
            "of the behaviour is left, on held-out pairs.",
            _PAIRS,
            ("edges", "graph"),
        ),
        Page(
            "Roles",
            "mending, or hurt",
            "Which units mend a typo, and which are hurt?",
            "A unit is given its clean value during the typo run. If the answer becomes less likely, the unit was "
            "compensating for the typo; if more likely, it was damaged.",
            ("typos",),
            ("roles",),
        ),
    ],
    "Does it hold elsewhere?": [
        Page(
            "Transfer",
            "other kinds of sum",
            "Does the finding carry over?",
            "The key heads are knocked out on sums in unseen templates and on subtraction. Then heads are found "
            "afresh for each operation, and with the other kind of counterfactual.",
            ("arithmetic",),
            ("transfer", "operations", "counterfactuals"),
        ),
        Page(
            "Variations",
            "more misspellings",
            "What changes with more typos, or other ones?",
            "Accuracy as typos are added; Δ with many typos and with five kinds of typo; and Δ on the samples "
            "that a typo did and did not make wrong.",
            ("typos",),
            ("curve", "many", "kinds", "damage"),
        ),
    ],
    "What about your own question?": [
        Page(
            "Playground",
            "type any prompt",
            "What happens inside, on your prompt?",
            "Nothing here is stored. Ablations act at every position.",
        ),
        Page(
            "Own_data",
            "your pairs or words",
            "What does the model do with your data?",
            "The same methods run on your own rows. You see how they were read before anything long starts.",
        ),
    ],
    "What have you found?": [
        Page(
            "Compare",
            "side by side",
            "How do runs compare?",
            "Runs of any models, on relative depth, beside the values that the papers published.",
        ),
        Page(
            "Runs",
            "open, export, import",
            "What have you run?",
            "A stored run opens without its model, here or on another machine.",
        ),
    ],
}
PAGES = {
    page.name: page
    for pages in [[START], *GROUPS.values()]
    for page in pages
    if (PACKAGE / page.path).exists()
}


def first_page(study: str) -> str:
    return pages_of(study)[0].name


def pages_of(study: str) -> list[Page]:
    """The pages that show a study's results, in reading order."""
    return [page for page in PAGES.values() if study in page.studies]


def _offered(study: str) -> list[Page]:
    return [page for page in PAGES.values() if study in page.studies or not page.studies]


def link(page: Page, label: str, icon: str | None = None, stretch: bool = False) -> None:
    """A link that carries the whole view, so that following it changes nothing in the query."""
    width = "stretch" if stretch else "content"
    st.page_link(page.path, label=label, icon=icon, width=width, query_params=url.write(session.view()))  # type: ignore[arg-type]


def home() -> None:
    link(START, "**Lesion**", ":material/neurology:")


def links() -> None:
    offered = _offered(choices.study())
    for question, pages in GROUPS.items():
        if shown := [page for page in pages if page in offered]:
            st.html(f'<p class="group">{question}</p>')
            for page in shown:
                link(page, f"**{page.label}** · {page.hint}", stretch=True)


def next_step(page: Page) -> None:
    """After the last page comes the study's first."""
    offered = _offered(choices.study())[1:]
    following = offered[(offered.index(page) + 1) % len(offered)] if page in offered else offered[0]
    link(following, f"Next, **{following.label}**: {following.title}", ":material/arrow_forward:")
