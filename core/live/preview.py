"""How a model reads the user's rows, and how many it answers, before anything long starts."""

import pandas as pd

from lesion.core.data.pairs import tokenise_pairs
from lesion.core.data.typos import Question
from lesion.core.data.words import Word
from lesion.core.model.model import Model
from lesion.core.model.scoring import score
from lesion.core.studies.settings import PairSettings, Settings, TypoSettings

ROWS = 32


def preview(model: Model, settings: Settings) -> pd.DataFrame:
    """The first rows' tokens and scores. Every pair is tokenised, so that all faults show now."""

    def shown(ids: tuple[int, ...]) -> str:
        return " | ".join(model.tokens.labels(ids))

    if isinstance(settings, PairSettings):
        rows = tokenise_pairs(model.card, settings.rows, settings.lines, settings.add_spaces)[:ROWS]
        queries = [row.pair.query for row in rows]
        extra = {
            "counterfactual": [shown(row.pair.counterfactual) for row in rows],
            "space added": [row.spaced for row in rows],
        }
    else:
        assert isinstance(settings, TypoSettings)
        words = [Word(*row) for row in settings.rows[:ROWS]]
        queries = [Question(model.tokens, settings.prompt, word).query for word in words]
        extra = {"definition contains the word": [word.copyable for word in words]}
    scores = score(model, queries)
    return pd.DataFrame(
        {
            "correct": scores.correct,
            "answer": [shown(query.answer) for query in queries],
            "model's choice": model.tokens.labels(tuple(scores.top[:, 0].tolist())),
            "prompt": [shown(query.prompt) for query in queries],
            **extra,
        }
    )
