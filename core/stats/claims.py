"""The words for a test's result. A sentence is chosen by the verdict, so it cannot say more than the test."""

import math
from typing import Any

import pandas as pd

from lesion.core.model.changes import at_words
from lesion.core.stats.contrasts import FULL_DRAWS, LEVEL, WORTH, Measure, gain_bounds, ruled_out, verdict

CONTROL_NAMES = {"random": "random", "matched": "layer-matched"}
_UNITS = {"accuracy": "points", "logprob": "nats"}
_MEASURES = {"accuracy": "accuracy", "logprob": "log-probability"}


def _number(value: float, measure: Measure) -> str:
    digits = 0 if measure == "accuracy" else 2
    scaled = 100 * value if measure == "accuracy" else value
    # Keep a digit that shows which side of zero a value is on.
    digits += 0 < abs(scaled) < 0.5 * 10**-digits
    rounded = round(scaled, digits)
    return f"{rounded:+.{digits}f}".replace("-", "−") if rounded else "0"


def amount(value: float, low: float, high: float, measure: Measure) -> str:
    """A difference, as "−12 points [−20, −4]" or "+0.31 nats [+0.10, +0.52]"."""
    text = f"{_number(value, measure)} {_UNITS[measure]}"
    return text if math.isnan(low) else f"{text} [{_number(low, measure)}, {_number(high, measure)}]"


def p_value(p: float) -> str:
    """Rounded up, so that 0.0504 is not shown as 0.05."""
    step = 0.001 if p < 0.1 else 0.01
    return f"{math.ceil(p / step - 1e-9) * step:.3g}"


def _seen(test: Any, control: str, does: str) -> str:
    """The set's place among too few draws. It never says "no more than", which only an interval can show."""
    draws = int(test["draws"])
    beaten = draws + 1 - round(test["p"] * (draws + 1))
    sets = f"{'other ' if test['complete'] else ''}{control} set"
    among = f"{'the ' if test['complete'] else ''}{draws} {sets}s"
    if draws == 1:
        return f"{does} more than the one {sets}" if beaten else f"is equalled or passed by the one {sets}"
    if not beaten:
        return f"is equalled or passed by each of {among}"
    if beaten == draws:
        return f"{does} more than {'either' if draws == 2 else 'any'} of {among}"
    return f"{does} more than {beaten} of {among}"


def _remedy(test: Any) -> str:
    """What would decide an undecided test."""
    low, high = gain_bounds(test)
    if low > 0:
        rivals = round(test["p"] * (test["draws"] + 1)) - 1
        return f"{rivals} of the draws did as much, so it takes more draws to decide"
    if math.isnan(high):
        return "it takes more than one independent sample to decide"
    return "it takes more samples, or more draws, to decide"


def claim(test: Any, subject: str = "the set") -> str:
    """One row of a tests table as a sentence. `subject` is singular, such as "the set" or "the group"."""
    control, measure, draws = CONTROL_NAMES[test["control"]], test["measure"], int(test["draws"])
    if not draws:
        return f"No other {control} set exists to test {subject} against."
    apart = amount(test["difference"], test["low"], test["high"], measure)
    figures = f"{apart} in {_MEASURES[measure]}"
    ranked = f"{figures}, p = {p_value(test['p'])} from {draws} draws"
    start, does = subject[0].upper() + subject[1:], "helps" if test["better"] else "costs"
    match verdict(test):
        case "more":
            return f"{start} {'beats' if test['better'] else 'matters more than'} {control} sets: {ranked}."
        case "no more":
            margin = _number(WORTH[measure], measure).lstrip("+")
            return (
                f"{start} {does} no more than {control} sets, to within {margin} {_UNITS[measure]}: {ranked}."
            )
        case "undecided" if ruled_out(test):
            at, others = at_words(test["where"]), "Earlier" if test["where"] == "last" else "Other"
            return (
                f"A{at[1:]}, {subject} does not stand out from {control} sets: {ranked}. {others} positions were "
                "not tested."
            )
        case "undecided":
            return (
                f"Whether {subject} {does} more than {control} sets is undecided: {ranked}; {_remedy(test)}."
            )
    if test["complete"]:
        limit = (
            f"p = {p_value(test['p'])}, and with so few sets none can fall below {p_value(1 / (draws + 1))}"
        )
    else:
        limit = f"too few to test, as p ≤ {LEVEL} takes {FULL_DRAWS}"
    return f"{start} {_seen(test, control, does)} ({figures}): {limit}."


def _leading(rows: list[Any]) -> Any:
    """Of a set's two measures, the one whose verdict is said. One that shows nothing does not clear the set."""
    if found := [row for row in rows if verdict(row) == "more"]:
        return found[0]
    gains = [row["difference"] if row["better"] else -row["difference"] for row in rows]
    if all(gain < WORTH[row["measure"]] for gain, row in zip(gains, rows, strict=True)):
        return next(filter(ruled_out, rows), rows[0])
    return min([row for row in rows if not ruled_out(row)] or rows, key=lambda row: row["p"])


def read_rows(tests: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that a verdict rests on: the layer-matched control's, unless only the random one has draws."""
    drawn = set(tests.loc[tests["draws"] > 0, "control"]) or set(tests["control"])
    return tests[tests["control"] == ("matched" if "matched" in drawn else "random")]


def tested(tests: pd.DataFrame, subject: str = "the set") -> str:
    """What one set's rows of a tests table show against the control of `read_rows`.

    The figures of both measures are always given, so neither is hidden for its result.
    """
    rows = [row for _, row in read_rows(tests).sort_values("measure").iterrows()]
    leading = _leading(rows)
    others = [
        f" In {_MEASURES[row['measure']]} the difference is "
        f"{amount(row['difference'], row['low'], row['high'], row['measure'])}, p = {p_value(row['p'])}."
        for row in rows
        if row is not leading and row["draws"]
    ]
    return claim(leading, subject) + "".join(others)
