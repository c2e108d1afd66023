"""The user's own pairs."""

from dataclasses import replace
from functools import cached_property

from lesion.core.data.holdout import choose_part
from lesion.core.data.pairs import Tokenised, tokenise_pairs
from lesion.core.errors import LesionError, listed
from lesion.core.methods.stats import Arrays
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
        settings = self.settings
        rows = tokenise_pairs(self.card, settings.rows, settings.lines, settings.add_spaces)
        if settings.metric == "logit-diff" and (bare := [row.line for row in rows if row.pair.wrong is None]):
            problems = [f"row {line}, column wrong_answer: it is empty or missing" for line in bare]
            raise LesionError(
                listed(
                    "The logit difference needs a wrong answer. Add them, or use the metric logit.", problems
                )
            )
        if settings.receiver:
            self.shape.require(receiver.unit for receiver in parse_receivers(settings.receiver))
            lengths = [(row.line, len(row.pair.prompt), len(row.pair.counterfactual)) for row in rows]
            if problems := [
                f"row {n}: the prompt has {a} tokens and the counterfactual {b}"
                for n, a, b in lengths
                if a != b
            ]:
                raise LesionError(
                    listed(
                        "Patching into a head needs equal lengths. Reword these, or leave the receiver out.",
                        problems,
                    )
                )
        return rows

    def fingerprint(self) -> str:
        """Bad rows are refused here, before a run has a folder or the weights are loaded."""
        return digest([row.pair for row in self.rows])

    @cached_property
    def scores(self) -> Arrays:
        return stacked(
            self.gather(
                "Scoring prompts", "ablation.answer", 64, queries=[row.pair.query for row in self.rows]
            )
        )

    @cached_property
    def samples(self) -> list[Sample]:
        settings, scores = self.settings, self.scores
        kept: list[Sample] = []
        for row, texts, correct, logprob in zip(
            self.rows, settings.rows, scores["correct"], scores["logprob"], strict=True
        ):
            if correct or not settings.only_correct:
                facts = dict(zip(("prompt", "counterfactual", "answer", "wrong_answer"), texts, strict=True))
                facts |= {"row": row.line, "correct": correct, "logprob": logprob}  # type: ignore[dict-item]
                kept.append(Sample(len(kept), row.pair, digest(row.pair.prompt), facts=facts))
        if not kept:
            raise LesionError(
                f"{self.card.identity.name} answers none of the {len(self.rows)} prompts. Keep the wrong ones "
                "too, or try a stronger model."
            )
        if not settings.hold_out:
            return kept
        held_out = choose_part([sample.group for sample in kept], len(kept) // 2, settings.seed)
        return [replace(s, role="evaluate") if out else s for s, out in zip(kept, held_out, strict=True)]
