"""What the stages' sentences share: reading a table, and writing a number with its interval."""

from typing import Any

import pandas as pd

from lesion.core.methods.claims import CONTROL_NAMES, tested
from lesion.core.methods.replacing import ablation_words

SUGGEST_CHAT = (
    "This model has a chat template, which was not used. To ask as a chat would, turn chat on (--chat)."
)


def interval(row: Any, value: str, form: str = ".0%", prefix: str = "") -> str:
    """A value and its interval, as "62% [51%, 73%]"."""
    low, high = row[f"{prefix}low"], row[f"{prefix}high"]
    form = form.replace(".", "z.")  # no −0.00
    text = f"{row[value]:{form}}" + ("" if pd.isna(low) else f" [{low:{form}}, {high:{form}}]")
    return text.replace("-", "−")


def counted(number: int, noun: str) -> str:
    """As "1 pair" or "1,000 pairs"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def row_of(table: pd.DataFrame, **labels: Any) -> pd.Series:
    """The first row with these labels."""
    return table[(table[list(labels)] == pd.Series(labels)).all(axis=1)].iloc[0]


def leaders(table: pd.DataFrame, form: str, count: int = 2) -> str:
    """The units with the largest exact effects, each with its effect, and how many others are as large."""
    rows = largest_rows(table, "effect", count)
    named = " and ".join(f"{row['unit']} at {interval(row, 'effect', form)}" for _, row in rows.iterrows())
    return named + ties(table, rows)


def ties(table: pd.DataFrame, rows: pd.DataFrame) -> str:
    """Words for the other rows whose magnitudes the intervals do not tell from the last of these."""
    last, others = rows.iloc[-1], table.drop(rows.index)
    if pd.isna(last["low"]):
        return " (one sample gives no interval)"
    least = max(last["low"], -last["high"], 0)
    close = int((others[["low", "high"]].abs().max(axis=1) >= least).sum())
    return (
        f" (the interval of {counted(close, 'other')} reaches as far)"
        if close == 1
        else (f" (the intervals of {counted(close, 'other')} reach as far)" if close else "")
    )


def ablated(settings: Any) -> str:
    """The sentence of methods that says what an ablation is."""
    return f"An ablated unit was {ablation_words(settings.study, settings.as_json())}."


def framing(settings: Any) -> str:
    """A space and the sentences that say how a text became a prompt, if not in the plain way."""
    system = f", after the system message {settings.system!r}" if settings.system else ""
    chat = f" Each text was the user's message in the model's chat template{system}." if settings.chat else ""
    return chat + ("" if settings.bos else " No BOS token was put before it.")


def with_tests(tables: Any, name: str, subject: str = "the set", **labels: Any) -> str:
    """A space and the verdict of a set's test, or nothing for a run that has none."""
    if f"{name}_tests" not in tables:
        return ""
    tests = tables[f"{name}_tests"]
    for column, value in labels.items():
        tests = tests[tests[column] == value]
    return " " + tested(tests, subject) if len(tests) else ""


def beside_draws(tables: Any, name: str, settings: Any) -> str:
    """For the methods: the controls that a set was ablated beside."""
    if f"{name}_tests" not in tables:
        return f"beside {counted(settings.draws, 'draw')} each of uniform and of layer-matched controls"
    draws = tables[f"{name}_tests"].groupby("control", sort=False)["draws"].agg(["min", "max"])
    sets = " and ".join(
        f"{fewest if fewest == most else f'{fewest} to {most}'} {CONTROL_NAMES[control]}"
        for control, (fewest, most) in zip(draws.index, draws.to_numpy(), strict=True)
    )
    return f"and ranked among {sets} sets"


def unit_names(table: pd.DataFrame) -> pd.Series:
    """Each row's unit as users write it."""
    layers = table["layer"].astype(str)
    if "kind" in table:
        names = table["kind"].map({"head": "", "neuron": "n", "mlp": "m"}) + layers
        return names.where(table["kind"] == "mlp", names + "." + table["index"].astype(str))
    if "neuron" in table:
        return "n" + layers + "." + table["neuron"].astype(str)
    return layers + "." + table["head"].astype(str) if "head" in table else "m" + layers


def largest_rows(table: pd.DataFrame, value: str, count: int) -> pd.DataFrame:
    """The rows of largest magnitude that are not mere estimates, with their units' names."""
    exact = table[table["exact"]] if "exact" in table else table
    rows = exact.loc[exact[value].abs().nlargest(count).index]
    return rows.assign(unit=unit_names(rows))
