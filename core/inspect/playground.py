"""Tables about one prompt, or one pair, typed by hand. Nothing here is stored."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lesion.core.data.pairs import require_in_model, tokenise_pair
from lesion.core.data.papers.typos import Span, TypoInputs
from lesion.core.data.spacing import ending_space
from lesion.core.engine.model import Model
from lesion.core.engine.scoring import score_under
from lesion.core.errors import LesionError
from lesion.core.methods import prompting
from lesion.core.methods.behaviour import attention_maps, neuron_activations
from lesion.core.methods.deltas import delta_sums
from lesion.core.methods.effects import Scaling, effect_table, unit_columns
from lesion.core.methods.patching import patch_to_logits
from lesion.core.methods.prompting import Applied
from lesion.core.model.answers import Pair, shared_length
from lesion.core.model.changes import INTACT
from lesion.core.model.tokens import Ids
from lesion.core.model.units import Kind, Unit
from lesion.core.stats.intervals import Bootstrap
from lesion.core.tasks.typos.deltas import attention_table

_LONGEST_MAP = 100  # tokens; a longer prompt's map cannot be read


class Prediction(NamedTuple):
    """The prompt's tokens as they were run, and for each condition the likeliest next and the answer's probability."""

    prompt: list[str]
    answer: list[str]
    note: str | None
    tables: list[pd.DataFrame]
    probabilities: list[float]


class Playground:
    """A model, one way to make a prompt of a text, and a change."""

    def __init__(
        self, model: Model, framing: Mapping[str, Any], ready: Callable[[Ids], Applied] | None = None
    ) -> None:
        """`ready` makes the change ready for a prompt. Without it, only the intact model is asked."""
        self.model, self.tokens, self._ready = model, model.tokens.framed(**framing), ready

    def _conditions(self, ids: Ids) -> list[Applied]:
        return [Applied(), self._ready(ids)] if self._ready else [Applied()]

    def _pair(self, prompt: str, other: str, answer: str) -> Pair:
        try:
            pair = tokenise_pair(self.tokens, self.model.shape.context, (prompt, other, answer, ""), True)[0]
            require_in_model(self.model.info, pair.prompt, pair.counterfactual, *pair.target.right)
            return pair
        except LesionError as error:
            raise LesionError(f"This cannot be asked: {error}.") from error

    def _likeliest(self, ids: Ids, applied: Applied, count: int) -> pd.DataFrame:
        table = prompting.likeliest(self.model, prompting.next_probabilities(self.model, ids, applied), count)
        return pd.DataFrame(
            {"token": list(map(self.tokens.label, table["id"])), "probability": table["probability"]}
        )

    def next_tokens(self, prompt: str, answer: str) -> Prediction:
        """Return the likeliest next tokens and the answer's probability.

        The prompt is cut as it is before that answer.
        """
        ids, note = self.tokens.encode_prompt(prompt), ending_space(self.tokens, prompt)
        labels, probabilities = [], []
        if answer and prompt:
            query = self._pair(prompt, prompt, answer).query
            if note:
                moved = "The prompt ends in a space, which this tokenizer joins to the answer's first token."
                note = moved if query.prompt != ids else None
            ids, labels = query.prompt, self.tokens.labels(query.answer)
            changed = self._conditions(ids)[-1]
            if changed.query:
                query = replace(query, mean_rows=changed.query.mean_rows, named=changed.query.named)
            changes = [INTACT, changed.change] if self._ready else [INTACT]
            probabilities = np.exp(
                score_under(self.model, [query], changes, changed.means).logprob[:, 0]
            ).tolist()
        tables = [self._likeliest(ids, applied, 8) for applied in self._conditions(ids)]
        return Prediction(self.tokens.labels(ids), labels, note, tables, probabilities)

    def replies(self, prompt: str, length: int) -> Iterator[list[tuple[str, bool]]]:
        """Yield for each condition its reply so far and whether that has ended, a token further each time."""
        ids, endings = self.tokens.encode_prompt(prompt), self.tokens.endings
        for said in prompting.replies(self.model, ids, length, self._conditions(ids)):
            yield [
                (
                    self.tokens.decode(tuple(t for t in reply if t not in endings)),
                    not endings.isdisjoint(reply),
                )
                for reply in said
            ]

    def lens(self, prompt: str) -> pd.DataFrame:
        ids = self.tokens.encode_prompt(prompt)
        return prompting.logit_lens(self.model, ids, self._conditions(ids)[-1])

    def attention(self, prompts: Mapping[str, str], head: Unit) -> tuple[pd.DataFrame, dict[str, list[str]]]:
        rows = {name: self.tokens.encode_prompt(text) for name, text in prompts.items()}
        if max(map(len, rows.values())) > _LONGEST_MAP:
            raise LesionError(f"An attention map can show {_LONGEST_MAP} tokens. Shorten the prompt.")
        table = attention_table(attention_maps(self.model, list(rows.values()), [head]), [head], list(rows))
        return table, {name: self.tokens.labels(ids) for name, ids in rows.items()}

    def activations(
        self, prompts: Mapping[str, str], neuron: Unit
    ) -> dict[str, tuple[list[str], np.ndarray]]:
        rows = {name: self.tokens.encode_prompt(text) for name, text in prompts.items()}
        return {
            name: (
                self.tokens.labels(ids),
                neuron_activations(self.model, [ids], [neuron])["activation"][:, 0],
            )
            for name, ids in rows.items()
        }

    def patching(self, prompt: str, counterfactual: str, answer: str) -> pd.DataFrame:
        patched = patch_to_logits(
            self.model, [self._pair(prompt, counterfactual, answer)], metric="logprob", may_round=False
        )
        return effect_table(
            unit_columns(self.model.shape, "head"),
            patched["senders"],
            patched,
            "logprob",
            Bootstrap(1, 0),
            Scaling(),
        )

    def changes(self, prompt: str, other: str) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
        """Compare two prompts: their predictions, each head's focus, and the neurons that rise most."""
        first, second = self.tokens.encode_prompt(prompt), self.tokens.encode_prompt(other)
        if min(len(first), len(second)) < 2:
            raise LesionError(
                "A prompt of one token has nothing to attend to. Give two prompts of at least two tokens each."
            )
        start = shared_length(first, second)
        tail = shared_length(first[start:][::-1], second[start:][::-1])
        inputs = TypoInputs(
            first, second, second, (), (Span(start, len(first) - tail, start, len(second) - tail),)
        )
        sums = delta_sums(self.model, [inputs])

        def moved(kind: Kind) -> pd.DataFrame:
            return unit_columns(self.model.shape, kind).assign(
                first=sums[kind][0], second=sums[kind][1], change=sums[kind][1] - sums[kind][0]
            )

        both = f"first: {prompt}\nsecond: {other}"
        predictions = [
            self._likeliest(ids, Applied(), 5).assign(when=name, rank=range(1, 6), prompt=both)
            for name, ids in (("first prompt", first), ("second prompt", second))
        ]
        heads = moved("head").assign(low=np.nan, high=np.nan, n=1)
        return pd.concat(predictions), heads, moved("neuron").nlargest(10, "change")
