"""The typo study's samples: screened words, their tokens' importance, and their three inputs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import TYPE_CHECKING

import numpy as np

from lesion.core.data.holdout import choose_part
from lesion.core.data.typos import Question, TypoInputs
from lesion.core.data.words import Word, starter_words
from lesion.core.errors import LesionError
from lesion.core.model.spec import DEFAULT_MODEL
from lesion.core.model.tokens import Ids
from lesion.core.model.units import NEEDS_DENSE
from lesion.core.runs.run import Tables
from lesion.core.seeds import digest
from lesion.core.stages.settings import TypoSettings
from lesion.core.stages.stage import Sizes
from lesion.core.stages.study import GLIMPSED, Study, Unavailable, chunks
from lesion.core.tasks.typos.blocks import DeltaBlocks, delta_blocks
from lesion.core.tasks.typos.screening import Screening, noun_of

if TYPE_CHECKING:
    from lesion.core.runs.runner import Runner

_FEWEST = 6
#: Questions in a shard of gradients.
_GROUP = 8


@dataclass(frozen=True)
class Sample:
    number: int
    question: Question
    logprob: float
    importance: Sequence[float]
    inputs: TypoInputs
    role: str = "evaluate"


def listed_count(settings: TypoSettings) -> int:
    """About how many words there are to screen."""
    return len(settings.rows or settings.prompts) or (62_000 if settings.words == "wordnet" else 550)


def usual_identify(samples: int) -> int:
    """How many samples choose the units, unless the settings say."""
    return max(1, min(100, samples // 3))


class TypoStudy(Study[TypoSettings, Sample]):
    none_held_out = "No sample is held out to test on. Set identify below the number of samples."

    @staticmethod
    def sizes(settings: TypoSettings, heads: float) -> Sizes:
        samples = min(settings.samples, listed_count(settings))
        return Sizes(samples, min(samples, settings.identify or min(100, samples // 3)), heads, length=20)

    @cached_property
    def _listed(self) -> list[Word]:
        if self.settings.prompts:
            return [
                Word(answer, prompt, misspelt=misspelt) for prompt, answer, misspelt in self.settings.prompts
            ]
        if self.settings.rows:
            return [Word(*row) for row in self.settings.rows]
        if self.settings.words == "starter":
            return starter_words()
        from lesion.core.data.wordnet import wordnet_words  # NLTK takes a second to import

        return wordnet_words()

    def fingerprint(self) -> str:
        helpers = (self.settings.samples_from, self.settings.importance_from)
        return digest(
            sorted(map(digest, self._listed)), [self._helper(h).info.identity for h in helpers if h]
        )

    def _helper(self, name: str | None) -> "Runner":
        runner = self.runners(name)
        if name and runner.info.tokens.fingerprint != self.tokens.fingerprint:
            raise LesionError(
                f"{name} and {self.info.identity.name} have different tokenizers, so they cannot share "
                "samples or importance. Choose a model of the same family."
            )
        return runner

    @cached_property
    def screening(self) -> Screening:
        return Screening(self.runner, self.settings, self.progress)

    @cached_property
    def _usable(self) -> list[Word]:
        """In the order in which they are tried."""
        settings, screening = self.settings, self.screening
        words = list({(word.word, word.definition, word.misspelt): word for word in self._listed}.values())
        screening.dropped["listed twice"] = len(self._listed) - len(words)
        if not settings.keep_copies and not settings.prompts:
            screening.dropped["the definition contains the word"] = sum(word.copyable for word in words)
            words = [word for word in words if not word.copyable]
        words.sort(key=lambda word: (not word.familiar, digest(settings.seed, word.word, word.definition)))
        return words

    def _answered(self) -> Iterator[tuple[Question, float]]:
        settings, screening, words = self.settings, self.screening, self._usable
        helper = self._helper(settings.samples_from)
        if helper is self.runner:
            return screening.best_first(words)
        theirs = islice(Screening(helper, settings, self.progress).best_first(words), settings.samples)
        shared = dict.fromkeys(question.word for question, _ in theirs)
        rests = (screening.best_first(rest) for rest in [[word for word in words if word not in shared]])
        return chain(screening.in_order(list(shared)), chain.from_iterable(rests))

    def _importances(self, questions: Sequence[Question]) -> Iterator[np.ndarray]:
        groups = list(chunks((question.query for question in questions), _GROUP))
        runner = self._helper(self.settings.importance_from)
        results = runner.map("attribution.importance", ({"queries": group} for group in groups))
        for number, (group, arrays) in enumerate(zip(groups, results, strict=True)):
            self.progress.advance(
                "Finding the important tokens", _GROUP * number + len(group), len(questions)
            )
            yield from np.split(arrays["importance"], np.cumsum([len(query.prompt) for query in group])[:-1])

    @cached_property
    def samples(self) -> list[Sample]:
        settings, answered = self.settings, self._answered()
        kept: list[Sample] = []
        while found := list(islice(answered, settings.samples - len(kept))):
            for (question, logprob), weights in zip(
                found, self._importances([q for q, _ in found]), strict=True
            ):
                if inputs := self._own(question, weights.tolist()):
                    kept.append(Sample(len(kept), question, logprob, weights.tolist(), inputs))
                else:
                    self.screening.dropped["no typo could be matched by a split"] += 1
        if len(kept) < max(2, min(_FEWEST, settings.samples, len(self._listed) // 2)):
            reasons = ", ".join(f"{n} {reason}" for reason, n in (+self.screening.dropped).most_common())
            easier = "prompts" if settings.prompts else "words, such as the starter list"
            raise LesionError(
                f"Too few samples: {self.info.identity.name} left {len(kept)} usable {noun_of(settings)}s (dropped: "
                f"{reasons or 'none'}). Try more or easier {easier}, or a stronger model such as {DEFAULT_MODEL}."
            )
        chosen = self._choosing([sample.question.word.word.casefold() for sample in kept])
        return [replace(s, role="identify") if pick else s for s, pick in zip(kept, chosen, strict=True)]

    def _choosing(self, answers: Sequence[str]) -> list[bool]:
        """Which samples choose the units. They share no answer with those that are held out."""
        settings, counts = self.settings, Counter(answers)
        fewest = min(counts.values())
        answer, text = ("answer", "prompt") if settings.prompts else ("word", "definition")
        size = settings.identify or max(usual_identify(len(answers)), fewest)
        why = f"the samples that choose units and those that test them must share no {answer}"
        if len(counts) == 1 and (settings.identify or 0) < fewest:
            raise LesionError(
                f"All {fewest:,} {text}s that the model answers have the same {answer}, but {why}. Add {text}s with "
                f"other {answer}s. To measure Δ and test nothing, set identify to {fewest}."
            )
        if size < fewest:
            raise LesionError(
                f"Every {answer} has more than {size:,} {text}s, and {why}. Add {text}s with other {answer}s, or "
                f"raise identify to {fewest}."
            )
        return choose_part(answers, size, settings.seed)

    def first_look(self) -> Tables:
        # A screening of its own, so that nothing is counted twice. Its shards are the study's first.
        answered = Screening(self.runner, self.settings, self.progress).in_order(self._usable)
        questions = [question for question, _ in islice(answered, _GROUP)]
        made = (
            self._own(q, w.tolist()) for q, w in zip(questions, self._importances(questions), strict=True)
        )
        few = list(islice(filter(None, made), GLIMPSED))
        return delta_blocks(self, "Taking a first look", few).tables() if len(few) > 1 else {}

    def unscreened(self) -> list[TypoInputs]:
        """As many words as are held out, drawn from all that chose no unit, whether answered or not."""
        used = {sample.question.word.word.casefold() for sample in self.identify}
        words = [word for word in self._usable if word.word.casefold() not in used]
        words.sort(
            key=lambda word: (not word.familiar, digest(self.settings.seed, "unscreened", word.definition))
        )
        made = (
            question for question in map(self.screening.question, words) if isinstance(question, Question)
        )
        questions = list(islice(made, len(self.evaluate)))
        inputs = [
            self._own(q, w.tolist()) for q, w in zip(questions, self._importances(questions), strict=True)
        ]
        if lost := inputs.count(None):
            self.notes.append(
                f"{lost:,} of {len(inputs):,} samples had no typo that a split matches, and were left out."
            )
        return list(filter(None, inputs))

    def _fitting(self, inputs: TypoInputs | None) -> TypoInputs | None:
        return inputs if inputs and len(inputs.query("typo").ids) <= self.shape.context else None

    def _own(self, question: Question, weights: Sequence[float]) -> TypoInputs | None:
        """A sample's inputs: with the user's own misspelling, or else with typos as the settings say."""
        settings = self.settings
        if question.word.misspelt:
            return self._fitting(question.as_misspelt(settings.seed))
        return self._fitting(question.with_typos(weights, settings.typos, settings.kind, settings.seed))

    @property
    def donors(self) -> list[Ids]:
        return [sample.inputs.clean for sample in self.identify]

    def require_neurons(self) -> None:
        if not self.shape.neurons:
            raise Unavailable(NEEDS_DENSE)

    def typos_made(self, sample: Sample, count: int) -> int:
        """How many of `count` typos the sample's text has tokens for."""
        return min(count, len(sample.question.candidates(self.settings.kind)))

    def variant(
        self, sample: Sample, count: int, kind: str | None = None, seed: int | None = None
    ) -> TypoInputs | None:
        """A sample's inputs with another number or kind of typos."""
        seed = self.settings.seed if seed is None else seed
        return self._fitting(
            sample.question.with_typos(sample.importance, count, kind or self.settings.kind, seed)
        )

    @cached_property
    def deltas(self) -> DeltaBlocks:
        inputs = [sample.inputs for sample in self.identify]
        return delta_blocks(self, "Measuring Δ", inputs, show=True)
