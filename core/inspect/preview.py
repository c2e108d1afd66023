"""How a model reads the user's rows, and how many it answers, before anything long starts."""

from dataclasses import replace
from typing import Any

import pandas as pd

from lesion.core.data.pairs import tokenise_pairs
from lesion.core.data.papers.typos import Question
from lesion.core.data.papers.words import Word
from lesion.core.engine.model import Model
from lesion.core.engine.scoring import score
from lesion.core.model.answers import Query
from lesion.core.model.info import ModelInfo
from lesion.core.stages.settings import Settings
from lesion.core.tasks.pairs.settings import PairSettings
from lesion.core.tasks.typos.settings import TypoSettings

ROWS = 32
_MEMBERS = 4


def cut_rows(info: ModelInfo, settings: Settings, count: int = ROWS) -> tuple[list[Query], pd.DataFrame]:
    """The first rows as queries, and as their tokens. Every pair is tokenised, so that all faults show now."""
    tokens = info.tokens.framed(**settings.framing)

    def shown(*members: tuple[int, ...]) -> str:
        more = [f"and {len(members) - _MEMBERS} more"] if len(members) > _MEMBERS else []
        return ", ".join([*("|".join(tokens.labels(ids)) for ids in members[:_MEMBERS]), *more])

    extra: dict[str, Any]
    if isinstance(settings, PairSettings):
        rows = tokenise_pairs(
            info, settings.rows, settings.lines, settings.add_spaces, tokens, settings.chats
        )[:count]
        queries, pairs = [row.pair.query for row in rows], [row.pair for row in rows]
        extra = {
            "counterfactual": [shown(pair.counterfactual[: -pair.shared or None]) for pair in pairs],
            "wrong answer": [shown(*pair.target.wrong) for pair in pairs],
        }
    else:
        assert isinstance(settings, TypoSettings)
        words = [Word(*row) for row in settings.rows[:count]] or [
            Word(r[1], r[0]) for r in settings.prompts[:count]
        ]
        queries = [Question(tokens, settings.frame, word).query for word in words]
        extra = {
            "misspelt": [
                shown(tokens.encode_prompt(row[2])) if row[2] else "" for row in settings.prompts[:count]
            ]
        }
    columns = {
        "prompt": [shown(query.prompt) for query in queries],
        "answer": [shown(query.answer, *query.also) for query in queries],
    }
    return queries, pd.DataFrame(columns | {name: cells for name, cells in extra.items() if any(cells)})


def preview(model: Model, settings: Settings) -> pd.DataFrame:
    """`cut_rows`, with what the model says. A row with no answer is never `correct`."""
    queries, table = cut_rows(model.info, settings)
    scores = score(model, [query if query.answer else replace(query, answer=(0,)) for query in queries])
    said = {
        "correct": scores.correct & [bool(query.answer) for query in queries],
        "model's choice": list(map(model.tokens.label, scores.top[:, 0].tolist())),
    }
    return pd.DataFrame(said).join(table[["answer", *table.columns.drop("answer")]])
