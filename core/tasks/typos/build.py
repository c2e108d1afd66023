"""The typo study's samples: screened words, their tokens' importance, and their three inputs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd

from lesion.core.data.holdout import choose_part
from lesion.core.data.papers.typos import Question, TypoInputs
from lesion.core.data.papers.words import Word, starter_words
from lesion.core.errors import LesionError, Unavailable, keyword
from lesion.core.experiments.samples import Sample
from lesion.core.methods import routines
from lesion.core.model.spec import DEFAULT_MODEL
from lesion.core.model.units import NEEDS_DENSE, Kind
from lesion.core.runs.run import Run, Tables
from lesion.core.runs.shards import chunks
from lesion.core.seeds import digest
from lesion.core.stages.stage import Sizes
from lesion.core.stages.study import GLIMPSED, Study, once
from lesion.core.tasks.typos.blocks import DeltaBlocks, delta_blocks
from lesion.core.tasks.typos.screening import Screening, noun_of
from lesion.core.tasks.typos.settings import TypoSettings

if TYPE_CHECKING:
    from lesion.core.runs.runner import Runner

TypoStudy = Study[TypoSettings]
_FEWEST = 6
#: Questions in a shard of gradients.
_GROUP = 8


@dataclass(frozen=True)
class KeptWord:
    """A sample with all that more typos can be made from."""

    number: int
    question: Question
    logprob: float
    importance: Sequence[float]
    inputs: TypoInputs
    role: Literal["identify", "evaluate"] = "evaluate"


def listed_count(settings: TypoSettings) -> int:
    """About how many words there are to screen."""
    return len(settings.rows or settings.prompts) or (62_000 if settings.words == "wordnet" else 550)


def usual_identify(samples: int) -> int:
    """How many samples choose the units, unless the settings say."""
    return max(1, min(100, samples // 3))


def sizes(settings: TypoSettings, heads: float) -> Sizes:
    samples = min(settings.samples, listed_count(settings))
    return Sizes(samples, min(samples, settings.identify or min(100, samples // 3)), heads, length=20)


@once
def _listed(study: TypoStudy) -> list[Word]:
    if study.settings.prompts:
        return [
            Word(answer, prompt, misspelt=misspelt) for prompt, answer, misspelt in study.settings.prompts
        ]
    if study.settings.rows:
        return [Word(*row) for row in study.settings.rows]
    if study.settings.words == "starter":
        return starter_words()
    from lesion.core.data.papers.wordnet import wordnet_words  # NLTK takes a second to import

    return wordnet_words()


def fingerprint(study: TypoStudy) -> str:
    helpers = (study.settings.samples_from, study.settings.importance_from)
    return digest(
        sorted(map(digest, _listed(study))), [_helper(study, h).info.identity for h in helpers if h]
    )


def _helper(study: TypoStudy, name: str | None) -> "Runner":
    runner = study.runners(name)
    if name and runner.info.tokens.fingerprint != study.tokens.fingerprint:
        raise LesionError(
            f"{name} and {study.info.identity.name} have different tokenizers, so they cannot share "
            "samples or importance. Choose a model of the same family."
        )
    return runner


@once
def screening_of(study: TypoStudy) -> Screening:
    return Screening(study.runner, study.settings, study.progress)


@once
def _usable(study: TypoStudy) -> list[Word]:
    """Return the words that can be used, in the order in which they are tried."""
    settings, screening = study.settings, screening_of(study)
    words = list({(word.word, word.definition, word.misspelt): word for word in _listed(study)}.values())
    screening.dropped["listed twice"] = len(_listed(study)) - len(words)
    if not settings.keep_copies and not settings.prompts:
        screening.dropped["the definition contains the word"] = sum(word.copyable for word in words)
        words = [word for word in words if not word.copyable]
    words.sort(key=lambda word: (not word.familiar, digest(settings.seed, word.word, word.definition)))
    return words


def _answered(study: TypoStudy) -> Iterator[tuple[Question, float]]:
    settings, screening, words = study.settings, screening_of(study), _usable(study)
    helper = _helper(study, settings.samples_from)
    if helper is study.runner:
        return screening.best_first(words)
    theirs = islice(Screening(helper, settings, study.progress).best_first(words), settings.samples)
    shared = dict.fromkeys(question.word for question, _ in theirs)
    rests = (screening.best_first(rest) for rest in [[word for word in words if word not in shared]])
    return chain(screening.in_order(list(shared)), chain.from_iterable(rests))


def _importances(study: TypoStudy, questions: Sequence[Question]) -> Iterator[np.ndarray]:
    groups = list(chunks((question.query for question in questions), _GROUP))
    runner = _helper(study, study.settings.importance_from)
    results = runner.map(routines.attribution.importance, ({"queries": group} for group in groups))
    for number, (group, arrays) in enumerate(zip(groups, results, strict=True)):
        study.progress.advance("Finding the important tokens", _GROUP * number + len(group), len(questions))
        yield from np.split(arrays["importance"], np.cumsum([len(query.prompt) for query in group])[:-1])


@once
def kept_words(study: TypoStudy) -> list[KeptWord]:
    settings, answered = study.settings, _answered(study)
    kept: list[KeptWord] = []
    while found := list(islice(answered, settings.samples - len(kept))):
        for (question, logprob), weights in zip(
            found, _importances(study, [q for q, _ in found]), strict=True
        ):
            if inputs := _own(study, question, weights.tolist()):
                kept.append(KeptWord(len(kept), question, logprob, weights.tolist(), inputs))
            else:
                screening_of(study).dropped["no typo could be matched by a split"] += 1
    if len(kept) < max(2, min(_FEWEST, settings.samples, len(_listed(study)) // 2)):
        reasons = ", ".join(f"{n} {reason}" for reason, n in (+screening_of(study).dropped).most_common())
        easier = "prompts" if settings.prompts else "words, such as the starter list"
        raise LesionError(
            f"Too few samples: {study.info.identity.name} left {len(kept)} usable {noun_of(settings)}s (dropped: "
            f"{reasons or 'none'}). Try more or easier {easier}, or a stronger model such as {DEFAULT_MODEL}."
        )
    chosen = _choosing(study, [sample.question.word.word.casefold() for sample in kept])
    return [replace(s, role="identify") if pick else s for s, pick in zip(kept, chosen, strict=True)]


def _sample(number: int, inputs: TypoInputs, role: Literal["identify", "evaluate"] = "evaluate") -> Sample:
    changed = {name: inputs.changed(name) for name in TypoSettings.inputs}
    return Sample(number, {name: inputs.query(name) for name in changed}, number, role, {"changed": changed})


def build(study: TypoStudy) -> list[Sample]:
    return [_sample(word.number, word.inputs, word.role) for word in kept_words(study)]


def words_of(study: TypoStudy, samples: Sequence[Sample]) -> list[KeptWord]:
    return [kept_words(study)[sample.number] for sample in samples]


def _choosing(study: TypoStudy, answers: Sequence[str]) -> list[bool]:
    """Which samples choose the units. They share no answer with those that are held out."""
    settings, counts = study.settings, Counter(answers)
    fewest = min(counts.values())
    answer, text = ("answer", "prompt") if settings.prompts else ("word", "definition")
    size = settings.identify or max(usual_identify(len(answers)), fewest)
    why = f"the samples that choose units and those that test them must share no {answer}"
    if len(counts) == 1 and (settings.identify or 0) < fewest:
        raise LesionError(
            f"All {fewest:,} {text}s that the model answers have the same {answer}, but {why}. Add {text}s with "
            f"other {answer}s. To measure Δ and test nothing, set {keyword('identify')} to {fewest}."
        )
    if size < fewest:
        raise LesionError(
            f"Every {answer} has more than {size:,} {text}s, and {why}. Add {text}s with other {answer}s, or "
            f"raise {keyword('identify')} to {fewest}."
        )
    return choose_part(answers, size, settings.seed)


def first_look(study: TypoStudy) -> Tables:
    # A screening of its own, so that nothing is counted twice. Its shards are the study's first.
    answered = Screening(study.runner, study.settings, study.progress).in_order(_usable(study))
    questions = [question for question, _ in islice(answered, _GROUP)]
    made = (
        _own(study, q, w.tolist()) for q, w in zip(questions, _importances(study, questions), strict=True)
    )
    few = list(islice(filter(None, made), GLIMPSED))
    return delta_blocks(study, "Taking a first look", few).tables() if len(few) > 1 else {}


def unscreened(study: TypoStudy) -> list[Sample]:
    """As many words as are held out, drawn from all that chose no unit, whether answered or not."""
    used = {sample.question.word.word.casefold() for sample in words_of(study, study.identify)}
    words = [word for word in _usable(study) if word.word.casefold() not in used]
    words.sort(
        key=lambda word: (not word.familiar, digest(study.settings.seed, "unscreened", word.definition))
    )
    made = (
        question for question in map(screening_of(study).question, words) if isinstance(question, Question)
    )
    questions = list(islice(made, len(study.evaluate)))
    inputs = [
        _own(study, q, w.tolist()) for q, w in zip(questions, _importances(study, questions), strict=True)
    ]
    if lost := inputs.count(None):
        study.notes.append(
            f"{lost:,} of {len(inputs):,} samples had no typo that a split matches, and were left out."
        )
    return [_sample(number, made) for number, made in enumerate(filter(None, inputs))]


def _fitting(study: TypoStudy, inputs: TypoInputs | None) -> TypoInputs | None:
    return inputs if inputs and len(inputs.query("typo").ids) <= study.shape.context else None


def _own(study: TypoStudy, question: Question, weights: Sequence[float]) -> TypoInputs | None:
    """A sample's inputs: with the user's own misspelling, or else with typos as the settings say."""
    settings = study.settings
    if question.word.misspelt:
        return _fitting(study, question.as_misspelt(settings.seed))
    return _fitting(study, question.with_typos(weights, settings.typos, settings.kind, settings.seed))


def require_neurons(study: TypoStudy) -> None:
    if not study.shape.neurons:
        raise Unavailable(NEEDS_DENSE)


def typos_made(study: TypoStudy, sample: KeptWord, count: int) -> int:
    """How many of `count` typos the sample's text has tokens for."""
    return min(count, len(sample.question.candidates(study.settings.kind)))


def variant(
    study: TypoStudy, sample: KeptWord, count: int, kind: str | None = None, seed: int | None = None
) -> TypoInputs | None:
    """A sample's inputs with another number or kind of typos."""
    seed = study.settings.seed if seed is None else seed
    return _fitting(
        study, sample.question.with_typos(sample.importance, count, kind or study.settings.kind, seed)
    )


@once
def run_deltas(study: TypoStudy) -> DeltaBlocks:
    inputs = [sample.inputs for sample in words_of(study, study.identify)]
    return delta_blocks(study, "Measuring Δ", inputs, show=True)


def delta_strength(run: Run, kind: Kind) -> pd.Series:
    """Return each unit's Δ, or for a head its magnitude."""
    delta = run[f"{kind}s"]["delta"]
    return delta.abs() if kind == "head" else delta
