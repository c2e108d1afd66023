"""Tables of the likeliest next tokens."""

from collections.abc import Mapping

import pandas as pd

from lesion.core.model.tokens import Tokens
from lesion.core.stats.intervals import Arrays


def top_tokens(
    tokens: Tokens, scores: Arrays, prompts: Mapping[int, str], sides: tuple[str, str] = ("before", "after")
) -> pd.DataFrame:
    """For some rows of scores, the five likeliest tokens in their first two columns."""
    return pd.DataFrame(
        {"prompt": prompt, "when": side, "rank": rank + 1, "token": tokens.label(int(token))}
        | {"probability": scores["top_probability"][row, column, rank]}
        for row, prompt in prompts.items()
        for column, side in enumerate(sides)
        for rank, token in enumerate(scores["top"][row, column])
    )
