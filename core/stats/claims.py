"""The words for a test's result. A sentence is chosen by the verdict, so it cannot say more than the test."""

import math
from typing import Any

import pandas as pd

from lesion.core.model.positions import at_words
from lesion.core.stats.contrasts import FULL_DRAWS, LEVEL, WORTH, Measure, gain_bounds, ruled_out, verdict

CONTROL_NAMES = {"random": "random", "matched": "layer-matched", "shuffled": "label-shuffled"}
_SETS = {
    "random": "random set{}",
    "matched": "other set{} from the same layers",
    "shuffled": "label-shuffled control{}",
}
_UNITS = {"accuracy": "points", "logprob": "nats"}
_MEASURES = {"accuracy": "accuracy", "logprob": "the answer's log-probability"}


def _size(value: float, measure: Measure) -> str:
    """Return a value's magnitude, with one more digit if it would otherwise read as zero."""
    digits, scaled = (0, 100 * abs(value)) if measure == "accuracy" else (2, abs(value))
    digits += 0 < scaled < 0.5 * 10**-digits
    return f"{scaled:.{digits}f}" if round(scaled, digits) else "0"


def amount(value: float, low: float, high: float, measure: Measure) -> str:
    """Return a difference in words: "12 points lower [4, 20]", or "3 points higher [2 lower, 7 higher]"."""

    def way(number: float) -> str:
        return "lower" if number < 0 else "higher"

    size = _size(value, measure)
    unit = _UNITS[measure].removesuffix("s" if size == "1" else "")
    text = "the same" if size == "0" else f"{size} {unit} {way(value)}"
    if math.isnan(low) or (size == "0" and _size(high - low, measure) == "0"):
        return text
    if low * high > 0 and size != "0":
        return f"{text} [{', '.join(_size(end, measure) for end in sorted([low, high], key=abs))}]"
    return f"{text} [{', '.join(f'{_size(end, measure)} {way(end)}' for end in (low, high))}]"


def p_value(p: float) -> str:
    """Rounded up, so that 0.0504 is not shown as 0.05."""
    step = 0.001 if p < 0.1 else 0.01
    return f"{math.ceil(p / step - 1e-9) * step:.3g}"


def _rank(test: Any) -> str:
    """Return the set's place among the draws. It never says "no more", which only an interval can show."""
    draws, effect = int(test["draws"]), "good" if test["better"] else "harm"
    beaten, sets = (
        draws + 1 - round(test["p"] * (draws + 1)),
        _SETS[test["control"]].format("s" if draws > 1 else ""),
    )
    every = {1: f"the one {sets}", 2: f"both {sets}"}.get(draws, f"all {draws} {sets}")
    if not beaten:
        return f"{every} did at least as much {effect}"
    return f"this did more {effect} than {every if beaten == draws else f'{beaten} of {draws} {sets}'}"


def _remedy(test: Any) -> str:
    """Return what would decide an undecided test."""
    low, high = gain_bounds(test)
    if low > 0:
        return "More sets (draws) would decide."
    return (
        "It takes more than one independent sample to decide."
        if math.isnan(high)
        else ("More samples, or more sets (draws), would decide.")
    )


def claim(test: Any) -> str:
    """Return one row of a tests table as sentences, in which "this" is the change that was just described."""
    sets, measure, draws = _SETS[test["control"]].format("s"), test["measure"], int(test["draws"])
    if not draws:
        return f"There are no {sets} to compare this with."
    p, matter = f"p = {p_value(test['p'])}", "help" if test["better"] else "matter"
    seen = f"Judged by {_MEASURES[measure]}, {_rank(test)}"
    match verdict(test):
        case "more":
            lowest = f", the lowest that {draws} sets can give" if round(test["p"] * (draws + 1)) == 1 else ""
            return f"These units {matter} more than others. {seen} ({p}{lowest})."
        case "no more":
            margin = f"{_size(WORTH[measure], measure)} {_UNITS[measure]}"
            return (
                f"These units {matter} no more than others: any extra {'gain' if test['better'] else 'loss'} in "
                f"{_MEASURES[measure]} is under "
                f"{margin}, compared with {draws} {sets} ({p})."
            )
        case "undecided" if ruled_out(test):
            at, others = at_words(test["where"]), "Earlier" if test["where"] == "last" else "Other"
            return (
                f"A{at[1:]}, these units do not stand out from {draws} {sets} ({p}). {others} positions were not "
                "tested."
            )
        case "undecided":
            return f"It is undecided whether these units {matter} more than others. {seen} ({p}). {_remedy(test)}"
    if test["complete"]:
        return (
            f"{seen}. No more such sets exist, and so few cannot give a p below {p_value(1 / (draws + 1))}."
        )
    return f"{seen}. That is too few sets for a test: a p of {LEVEL} takes {FULL_DRAWS}."


def _leading(rows: list[Any]) -> Any:
    """Return the test, of accuracy or of log-probability, whose verdict is reported. An effect in either counts."""
    if found := [row for row in rows if verdict(row) == "more"]:
        return found[0]
    gains = [row["difference"] if row["better"] else -row["difference"] for row in rows]
    if all(gain < WORTH[row["measure"]] for gain, row in zip(gains, rows, strict=True)):
        return next(filter(ruled_out, rows), rows[0])
    return min([row for row in rows if not ruled_out(row)] or rows, key=lambda row: row["p"])


def read_rows(tests: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that a verdict rests on: the layer-matched control's, unless only the random one has draws."""
    drawn = set(tests.loc[tests["draws"] > 0, "control"]) or set(tests["control"])
    return tests[tests["control"] == ("matched" if "matched" in drawn else min(drawn, default=""))]


def tested(tests: pd.DataFrame) -> str:
    """Return what one set's rows of a tests table show against the control of `read_rows`.

    The verdict comes first, and the figures on a line of their own. Those of both measures are always given, so
    that neither is hidden for its result.
    """
    rows = [row for _, row in read_rows(tests).sort_values("measure").iterrows()]
    figures = [
        f"{_MEASURES[row['measure']]} is {amount(row['difference'], row['low'], row['high'], row['measure'])} "
        f"(p = {p_value(row['p'])})"
        for row in rows
        if row["draws"]
    ]
    evidence = f"\nCompared with the mean of those sets, {', and '.join(figures)}." if figures else ""
    return claim(_leading(rows)) + evidence
