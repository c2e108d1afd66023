"""How a model reads the user's rows, and how many it answers, before anything long starts."""

from dataclasses import replace

import pandas as pd

from lesion.core.engine.model import Model
from lesion.core.engine.scoring import score
from lesion.core.model.answers import Query
from lesion.core.model.info import ModelInfo
from lesion.core.stages.settings import Settings
from lesion.core.tasks.registry import TASKS

ROWS = 32
_MEMBERS = 4


def cut_rows(info: ModelInfo, settings: Settings, count: int = ROWS) -> tuple[list[Query], pd.DataFrame]:
    """Return the first rows as queries, and as a table of their tokens."""
    file = TASKS[settings.study].rows_file
    assert file, "a task whose settings hold rows says how they are tokenised"
    queries, others = file.tokenised(info, settings, count)

    def shown(*members: tuple[int, ...]) -> str:
        more = [f"and {len(members) - _MEMBERS} more"] if len(members) > _MEMBERS else []
        return ", ".join([*("|".join(info.tokens.labels(ids)) for ids in members[:_MEMBERS]), *more])

    extra = {name: [shown(*cell) for cell in cells] for name, cells in others.items()}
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
