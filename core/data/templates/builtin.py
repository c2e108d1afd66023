"""The tasks that come with Lesion. Each is an ordinary template, which a user can copy and change."""

from dataclasses import dataclass
from importlib.resources import files

from lesion.core.data.reading.rows import Rows
from lesion.core.data.templates import slots
from lesion.core.errors import LesionError

_GPT2, _SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-360M"


@dataclass(frozen=True)
class BuiltinTask:
    """A model-written template, with the paper that it follows, a metric that suits it and a model that can do it."""

    name: str
    title: str
    question: str
    credit: str
    model: str
    metric: str

    @property
    def template(self) -> str:
        return files("lesion.core.data").joinpath("tasks", f"{self.name}.toml").read_text(encoding="utf-8")

    def rows(
        self, samples: int | None = None, seed: int = 0, hold_out: bool = False, prefill: str | None = None
    ) -> Rows:
        count = slots.DEFAULT_COUNT if samples is None else samples
        return slots.expand(self.template.encode(), count, seed, hold_out=hold_out, prefill=prefill).noted(
            f"The task {self.name} is a model-written template that follows {self.credit}."
        )


TEMPLATES = {
    task.name: task
    for task in (
        BuiltinTask(
            "ioi",
            "Indirect objects",
            "Of two people, who is given something by the other?",
            "Wang et al. (2022)",
            _GPT2,
            "logit-diff",
        ),
        BuiltinTask(
            "greater-than",
            "Greater-than",
            "In which years can something end, given the year in which it began?",
            "Hanna et al. (2023)",
            _GPT2,
            "prob-diff",
        ),
        BuiltinTask(
            "agreement",
            "Subject-verb agreement",
            "Is the verb singular or plural, when a noun of the other number comes between?",
            "Finlayson et al. (2021)",
            _GPT2,
            "logit-diff",
        ),
        BuiltinTask(
            "capitals", "Capitals", "What is a country's capital?", "Meng et al. (2022)", _GPT2, "logit-diff"
        ),
        BuiltinTask(
            "induction",
            "Induction",
            "Which word comes next, when a list begins again?",
            "Olsson et al. (2022)",
            _GPT2,
            "logit-diff",
        ),
        BuiltinTask(
            "two-digit-sums",
            "Two-digit sums",
            "What is the sum of two numbers of two digits?",
            '"Interpreting the Inner Mechanisms of Large Language Models in Mathematical Addition"',
            _SMOLLM2,
            "answer-logprob",
        ),
    )
}


def find(name: str) -> BuiltinTask:
    if not isinstance(name, str) or name not in TEMPLATES:
        raise LesionError(f"There is no built-in task {name!r}. Choose one of {', '.join(TEMPLATES)}.")
    return TEMPLATES[name]
