"""What the stages' sentences share: reading a table, and writing a number with its interval.

A finding is a few short paragraphs, one on each line. The first gives the answer, and the others the evidence and
the caveats.
"""

from collections.abc import Collection
from typing import Any

import pandas as pd

from lesion.core.errors import keyword, listed_in_words
from lesion.core.model.changes import Change
from lesion.core.model.units import UNIT_KINDS, Unit
from lesion.core.stages.settings import Settings
from lesion.core.stats.claims import CONTROL_NAMES, decimals

SUGGEST_CHAT = (
    "This model has a chat template, which was not used. To ask as a chat would, "
    f"use {keyword('chat', True)}."
)
#: The reasons of the table `dropped`, to follow "because".
_REASONS = {
    "answered wrongly": "the model's answer is wrong",
    "would have chosen units on a held-out prompt": "a held-out prompt may not also help to choose the units",
}


def signed(value: float, form: str = ".2f") -> str:
    """Return a number with a true minus sign, and never as −0.00."""
    return f"{value:{form.replace('.', 'z.')}}".replace("-", "−")


def supported(form: str, low: float, high: float) -> str:
    """Return a format such as ".3%" with no more decimals than an interval supports."""
    start, _, rest = form.partition(".")
    scale = 100 if rest.endswith("%") else 1
    return f"{start}.{decimals(scale * low, scale * high, int(rest[:-1]))}{rest[-1]}"


def interval(row: Any, value: str, form: str = ".0%", prefix: str = "") -> str:
    """Return a value and its interval, as "62% [51%, 73%]". `form` gives the most decimals that it may have."""
    low, high = row[f"{prefix}low"], row[f"{prefix}high"]
    if pd.isna(low):
        return signed(row[value], form)
    form = supported(form, low, high)
    return f"{signed(row[value], form)} [{signed(low, form)}, {signed(high, form)}]"


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 pair" or "1,000 pairs"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def row_of(table: pd.DataFrame, **labels: Any) -> pd.Series:
    """The first row with these labels."""
    return table[(table[list(labels)] == pd.Series(labels)).all(axis=1)].iloc[0]


def ties(table: pd.DataFrame, rows: pd.DataFrame, noun: str = "other") -> str:
    """Return a space and a sentence on the other rows that the intervals do not tell from the last of these."""
    last, others = rows.iloc[-1], table.drop(rows.index)
    if pd.isna(last["low"]):
        return " One sample cannot show how far that holds for others."
    least = max(last["low"], -last["high"], 0)
    close = int((others[["low", "high"]].abs().max(axis=1) >= least).sum())
    return f" With {counted(last['n'], 'pair')}, {counted(close, noun)} may be as strong." if close else ""


def paragraphs(*parts: str | None) -> str:
    """Return a finding from its paragraphs, without any that are empty."""
    return "\n".join(part.strip() for part in parts if part and part.strip())


def ablated(settings: Settings, named: bool = False) -> str:
    """The sentence that says what an ablation is, of the study's own units or of those that the user `named`."""
    return f"An ablated unit was {settings.change_words(settings.change(named=named))}."


def writes_in(settings: Settings, change: Change) -> str:
    """Return a space and a caveat if the change writes the counterfactual in, and else ""."""
    if change.action != "resample" or "counterfactual" not in settings.averaged_inputs:
        return ""
    return " Resampling writes the counterfactual in, so it does more than remove what these units carry."


def framing(settings: Settings) -> str:
    """Return a space and a sentence on how texts became chat prompts, or "" if they did not."""
    system = f", after the system message {settings.system!r}" if settings.system else ""
    return f" Each text was the user's message in the model's chat template{system}." if settings.chat else ""


def left_out(tables: Any, settings: Settings) -> str:
    """Return sentences on the user's pairs that no test used, or "" if there are none."""
    if not settings.given_rows or not settings.metric_name:
        return ""
    return " ".join(
        f"Of the {counted(len(settings.given_rows), 'row')}, {count:,} {'was' if count == 1 else 'were'} left out, "
        f"because {_REASONS.get(reason, reason)}."
        for reason, count in tables["dropped"][["reason", "count"]].to_numpy()
    )


def beside_draws(tables: Any, name: str, settings: Settings) -> str:
    """Return the part of a methods sentence that names the controls of a set."""
    if f"{name}_tests" not in tables:
        return f"beside {counted(settings.draws, 'draw')} each of uniform and of layer-matched controls"
    draws = tables[f"{name}_tests"].groupby("control", sort=False)["draws"].agg(["min", "max"])
    sets = " and ".join(
        f"{fewest if fewest == most else f'{fewest} to {most}'} {CONTROL_NAMES[control]}"
        for control, (fewest, most) in zip(draws.index, draws.to_numpy(), strict=True)
    )
    return f"and ranked among {sets} sets"


def with_kinds(units: Collection[Unit], most: int = 8) -> str:
    """Return units by kind and name, as "heads 24.2 and 24.9 and MLP m3"."""
    shown, parts = sorted(units)[:most], []
    more = [f"{len(units) - most:,} more"] if len(units) > most else []
    for noun in dict.fromkeys(unit.noun for unit in shown):
        names = [str(unit) for unit in shown if unit.noun == noun]
        parts.append(
            f"{noun}{'s' if len(names) > 1 else ''} {', '.join(names) if more else listed_in_words(names)}"
        )
    return listed_in_words(parts + more)


def _part_in_words(part: Change) -> str:
    if part.at_mean:
        along = listed_in_words([f"the part along {one}" for one in part.at_mean])
        return f"setting {along} to its second set's mean {part.at()}"
    if part.added:
        said = listed_in_words(
            [f"{one} at strength {one.strength:g}".replace("h -", "h −") for one in part.added]
        )
        first = ", the first included" if any(one.reaches_first_token for one in part.added) else ""
        return f"adding {said} {part.at()}{first}"
    if part.removed:
        named = (
            f"direction{'s' if len(part.removed) > 1 else ''} {listed_in_words(list(map(str, part.removed)))}"
        )
    else:
        named = f"all but {with_kinds(part.units)}" if part.keep_only else with_kinds(part.units)
    their = "their" if len(part.units) > 1 or part.keep_only else "its"
    done = {
        "zero": f"removing {named}" if part.removed else f"zeroing {named}",
        "scale": f"multiplying {named} by {part.amount:g}",
        "mean": f"setting {named} to {their} mean",
        "resample": f"resampling {named}",
    }
    return f"{done[part.action]} {part.at()}"


def change_in_words(change: Change) -> str:
    """Return all that a change does, as "zeroing head 9.9 at the last position and adding d:glad at strength 2…"."""
    return listed_in_words(list(map(_part_in_words, change.parts)))


def unit_names(table: pd.DataFrame) -> pd.Series:
    """Each row's unit as users write it."""
    layers = table["layer"].astype(str)
    if "kind" in table:
        names = table["kind"].map({name: kind.prefix for name, kind in UNIT_KINDS.items()}) + layers
        numbered = table["kind"].map({name: kind.numbered for name, kind in UNIT_KINDS.items()})
        return names.mask(numbered.astype(bool), names + "." + table["index"].astype(str))
    if "neuron" in table:
        return "n" + layers + "." + table["neuron"].astype(str)
    return layers + "." + table["head"].astype(str) if "head" in table else "m" + layers


def largest_rows(table: pd.DataFrame, value: str, count: int) -> pd.DataFrame:
    """The rows of largest magnitude that are not mere estimates, with their units' names."""
    exact = table[table["exact"]] if "exact" in table else table
    rows = exact.loc[exact[value].abs().nlargest(count).index]
    return rows.assign(unit=unit_names(rows))
