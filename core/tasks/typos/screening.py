"""Finding the words that a model can name from their definitions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import tee
from typing import TYPE_CHECKING

from lesion.core.data.papers.typos import Question
from lesion.core.data.papers.words import Word
from lesion.core.errors import LesionError
from lesion.core.methods import routines
from lesion.core.runs.shards import chunks
from lesion.core.stages.progress import Progress
from lesion.core.tasks.typos.settings import TypoSettings

if TYPE_CHECKING:
    from lesion.core.runs.runner import Runner

_SHARD = 32
_HOPELESS = (1500, 0.005)  # after this many words, give up below this accuracy


def noun_of(settings: TypoSettings) -> str:
    """What one of the study's rows is called in a sentence for the user."""
    return "prompt" if settings.prompts else "word"


class Screening:
    """Yields the words that a model answers, with their log-probabilities, and counts what it passes over."""

    def __init__(self, runner: "Runner", settings: TypoSettings, progress: Progress) -> None:
        self.runner, self.settings, self.progress = runner, settings, progress
        self._tokens = runner.info.tokens.framed(**settings.framing)
        self.dropped: Counter[str] = Counter()
        self.tried = self.correct = 0

    def question(self, word: Word) -> Question | str:
        """The word's question, or why it has none."""
        try:
            question = Question(self._tokens, self.settings.frame, word)
        except LesionError:
            return "the answer has no tokens of its own"
        if len(question.query.ids) + 8 * max(self.settings.typos, 1) > self.runner.info.shape.context:
            return "the prompt is too long for the model"
        return (
            question
            if word.misspelt or question.candidates(self.settings.kind)
            else "no token can take a typo"
        )

    def in_order(self, words: Sequence[Word]) -> Iterator[tuple[Question, float]]:
        made = chunks(map(self.question, words), _SHARD)
        ahead, behind = tee(made)
        label = f"Screening {noun_of(self.settings)}s"
        shards = ({"queries": [q.query for q in chunk if isinstance(q, Question)]} for chunk in ahead)
        for chunk, scores in zip(behind, self.runner.map(routines.ablation.answer, shards), strict=True):
            results = zip(scores["correct"], scores["logprob"], strict=True)
            for question in chunk:
                if isinstance(question, str):
                    self.dropped[question] += 1
                    continue
                correct, logprob = next(results)
                self.tried += 1
                self.correct += int(correct)
                if correct:
                    yield question, float(logprob)
                else:
                    self.dropped["answered wrongly"] += 1
            if self.settings.screen_all:
                self.progress.advance(label, self.tried, len(words))
            else:
                self.progress.advance(label, min(self.correct, self.settings.samples), self.settings.samples)
            if self.tried >= _HOPELESS[0] and self.correct < _HOPELESS[1] * self.tried:
                return

    def best_first(self, words: Sequence[Word]) -> Iterator[tuple[Question, float]]:
        """Yield the words that the model answers, in their order or, if all are screened, likeliest first."""
        found = self.in_order(words)
        return iter(sorted(found, key=lambda item: -item[1])) if self.settings.screen_all else found
