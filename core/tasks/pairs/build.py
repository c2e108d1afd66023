"""The user's own pairs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

from lesion.core.data.cells import Cell, as_cell, members, shown
from lesion.core.data.chats import BARE, whole_text
from lesion.core.data.holdout import split_pairs
from lesion.core.data.layouts import PAIRS
from lesion.core.data.pairs import Tokenised, tokenise_pairs
from lesion.core.errors import LesionError, listed
from lesion.core.methods.metrics import OWN, metric_of
from lesion.core.model.answers import Pair
from lesion.core.model.units import parse_receivers
from lesion.core.seeds import digest
from lesion.core.stages.pairs.study import PairStudy, Sample
from lesion.core.stages.settings import PairSettings
from lesion.core.stages.stage import Sizes
from lesion.core.stages.study import stacked
from lesion.core.stats.intervals import Arrays


class OwnPairsStudy(PairStudy[PairSettings]):
    @staticmethod
    def sizes(settings: PairSettings, heads: float) -> Sizes:
        count, characters = len(settings.rows), sum(len(row[0]) for row in settings.rows)
        return Sizes(count, count // 2 if settings.hold_out else count, heads, 2 + characters / count / 4)

    @cached_property
    def rows(self) -> list[Tokenised]:
        settings, metric = self.settings, metric_of(self.settings.metric)
        rows = tokenise_pairs(
            self.info, settings.rows, settings.lines, settings.add_spaces, self.tokens, settings.chats
        )
        if metric.needs != "nothing" and (bare := [row.line for row in rows if not row.pair.answer]):
            problems = [f"row {line}, column answer: it is empty or missing" for line in bare]
            raise LesionError(
                listed(f"The metric {metric.name} needs an answer. Add them, or use kl.", problems)
            )
        if metric.needs == "wrong answer" and (bare := [row.line for row in rows if row.pair.wrong is None]):
            problems = [f"row {line}, column wrong_answer: it is empty or missing" for line in bare]
            sentence = f"The metric {metric.name} needs a wrong answer. Add them, or use the metric logprob."
            raise LesionError(listed(sentence, problems))
        if settings.receiver:
            self.shape.require(receiver.unit for receiver in parse_receivers(settings.receiver))
        return rows

    def fingerprint(self) -> str:
        """Bad rows are refused here, before a run has a folder or the weights are loaded."""
        return digest([row.pair for row in self.rows])

    def _scored(self, pairs: Sequence[Pair]) -> Arrays:
        return stacked(
            self.gather("Scoring prompts", "ablation.answer", 64, queries=[p.query for p in pairs])
        )

    @cached_property
    def _pairs(self) -> list[Pair]:
        """A row with no answer takes the intact model's next token for one."""
        pairs = [row.pair for row in self.rows]
        if bare := [n for n, pair in enumerate(pairs) if not pair.answer]:
            likeliest = self._scored([replace(pairs[n], answer=(0,)) for n in bare])["top"][:, 0]
            for n, token in zip(bare, likeliest.tolist(), strict=True):
                pairs[n] = replace(pairs[n], answer=(token,))
        return pairs

    @cached_property
    def scores(self) -> Arrays:
        return self._scored(self._pairs)

    @cached_property
    def all_samples(self) -> list[Sample]:
        """One for each row, answered or not."""
        settings, made = self.settings, []
        for n, (pair, row) in enumerate(zip(self._pairs, settings.rows, strict=True)):
            cells = dict(zip(PAIRS.columns, row, strict=True))
            if settings.metric.startswith(OWN):
                pair = replace(pair, cells=(*cells.items(), *(settings.extras[n] if settings.extras else ())))
            facts: dict[str, Any] = {name: self._shown(cell) for name, cell in cells.items()}
            facts |= {"row": settings.lines[n]} | {
                name: self.scores[name][n] for name in ("correct", "logprob")
            }
            spans = settings.spans[n] if settings.spans else ()
            made.append(
                Sample(
                    n,
                    pair,
                    digest(pair.prompt),
                    facts=facts,
                    spans=spans,
                    chat=settings.chats[n] if settings.chats else None,
                )
            )
        return made

    def _shown(self, cell: Cell) -> str:
        """Token ids are shown as their texts, so that the table reads back as the same answers."""
        return shown(as_cell([self.tokens.text(m) if isinstance(m, int) else m for m in members(cell)]))

    @cached_property
    def contrast(self) -> tuple[np.ndarray, np.ndarray]:
        """Whether the answer is given, and its score, each as all rows × (the prompt, the counterfactual)."""
        queries = [pair.other for pair in self._pairs]
        others = stacked(self.gather("Scoring counterfactuals", "ablation.answer", 64, queries=queries))
        correct, logprob = (np.stack([self.scores[name], others[name]], 1) for name in ("correct", "logprob"))
        by_difference = metric_of(self.settings.metric).needs == "wrong answer"
        return correct, self.both_sides(self._pairs)["logit-diff"] if by_difference else logprob

    @cached_property
    def _halves(self) -> list[Sample]:
        """All rows in their halves, but for finding ones whose counterfactual is a held-out prompt."""
        settings = self.settings
        if not settings.hold_out:
            return self.all_samples
        texts = [
            (whole_text(row[0], own), whole_text(row[1], other))
            for row, (own, other) in zip(settings.rows, settings.chats or repeat((BARE, BARE)), strict=False)
        ]
        held_out = settings.held_out or split_pairs(texts, settings.seed)
        tested = {prompt for (prompt, _), out in zip(texts, held_out, strict=True) if out}
        halves = [
            replace(sample, role="evaluate") if out else sample
            for sample, pair, out in zip(self.all_samples, texts, held_out, strict=True)
            if out or not tested.intersection(pair)
        ]
        finding = [
            s for s in halves if s.role == "identify" and (s.facts["correct"] or not settings.only_correct)
        ]
        return halves if finding else self.all_samples

    @property
    def dropped(self) -> Counter[str]:
        return Counter(
            {
                "answered wrongly": len(self._halves) - len(self.samples),
                "would have chosen units on a held-out prompt": len(self.rows) - len(self._halves),
            }
        )

    @cached_property
    def samples(self) -> list[Sample]:
        answered = [s for s in self._halves if s.facts["correct"] or not self.settings.only_correct]
        if not answered:
            raise LesionError(
                f"{self.info.identity.name} answers none of the {len(self.rows)} prompts. Keep the wrong ones "
                "too, or try a stronger model."
            )
        return [replace(sample, number=number) for number, sample in enumerate(answered)]

    def unscreened(self) -> list[Sample]:
        """The held-out half, with those of its rows that were dropped for being answered wrongly."""
        return [sample for sample in self._halves if sample.role == "evaluate"]
