"""The user's own pairs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from lesion.core.data.cells import Cell, as_cell, members, shown
from lesion.core.data.holdout import choose_part
from lesion.core.data.layouts import PAIRS
from lesion.core.data.pairs import Tokenised, tokenise_pairs
from lesion.core.errors import LesionError, listed
from lesion.core.methods.metrics import OWN, metric_of
from lesion.core.methods.stats import Arrays
from lesion.core.model.answers import Pair
from lesion.core.model.units import parse_receivers
from lesion.core.seeds import digest
from lesion.core.studies.pairs.study import PairStudy, Sample
from lesion.core.studies.settings import PairSettings
from lesion.core.studies.stage import Sizes
from lesion.core.studies.study import stacked


class OwnPairsStudy(PairStudy[PairSettings]):
    @staticmethod
    def sizes(settings: PairSettings, heads: float) -> Sizes:
        count, characters = len(settings.rows), sum(len(row[0]) for row in settings.rows)
        return Sizes(count, count // 2 if settings.hold_out else count, heads, 2 + characters / count / 4)

    @cached_property
    def rows(self) -> list[Tokenised]:
        settings, metric = self.settings, metric_of(self.settings.metric)
        rows = tokenise_pairs(self.card, settings.rows, settings.lines, settings.add_spaces, self.tokens)
        if metric.needs != "nothing" and (bare := [row.line for row in rows if not row.pair.answer]):
            problems = [f"row {line}, column answer: it is empty or missing" for line in bare]
            raise LesionError(
                listed(f"The metric {metric.name} needs an answer. Add them, or use kl.", problems)
            )
        if metric.needs == "wrong answer" and (bare := [row.line for row in rows if row.pair.wrong is None]):
            problems = [f"row {line}, column wrong_answer: it is empty or missing" for line in bare]
            sentence = f"The metric {metric.name} needs a wrong answer. Add them, or use the metric logit."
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
            made.append(Sample(n, pair, digest(pair.prompt), facts=facts, spans=spans))
        return made

    def _shown(self, cell: Cell) -> str:
        """Token ids are shown as their texts, so that the table reads back as the same answers."""
        return shown(as_cell([self.tokens.text(m) if isinstance(m, int) else m for m in members(cell)]))

    def _halved(self, samples: Sequence[Sample]) -> list[Sample]:
        held_out = choose_part([sample.group for sample in samples], len(samples) // 2, self.settings.seed)
        return [replace(s, role="evaluate") if out else s for s, out in zip(samples, held_out, strict=True)]

    @cached_property
    def samples(self) -> list[Sample]:
        answered = [s for s in self.all_samples if s.facts["correct"] or not self.settings.only_correct]
        if not answered:
            raise LesionError(
                f"{self.card.identity.name} answers none of the {len(self.rows)} prompts. Keep the wrong ones "
                "too, or try a stronger model."
            )
        kept = [replace(sample, number=number) for number, sample in enumerate(answered)]
        return self._halved(kept) if self.settings.hold_out else kept

    def unscreened(self) -> list[Sample]:
        """The held-out half, with half of any rows that were dropped for being answered wrongly."""
        dropped = [s for s in self.all_samples if self.settings.only_correct and not s.facts["correct"]]
        return self.evaluate + [sample for sample in self._halved(dropped) if sample.role == "evaluate"]
