"""The words for a test's result. A sentence is chosen by the verdict, so it cannot say more than the test."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from lesion.core.methods.contrasts import FULL_DRAWS, LEVEL, WORTH, Measure, verdict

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
    low, high = (test["low"], test["high"]) if test["better"] else (-test["high"], -test["low"])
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


def wants_draws(tables: Mapping[str, pd.DataFrame]) -> bool:
    """Whether a test among these tables has too few draws, where more exist."""
    tests = [tables[name] for name in tables if name.endswith("_tests")]
    return any(((table["draws"] < FULL_DRAWS) & ~table["complete"]).any() for table in tests)


def tested(tests: pd.DataFrame, subject: str = "the set") -> str:
    """What one set's rows of a tests table show against the layer-matched control.

    Accuracy comes first. Log-probability follows where its verdict differs, so neither is picked for its result.
    """
    rows = [row for _, row in tests[tests["control"] == "matched"].sort_values("measure").iterrows()]
    shown = rows if len({verdict(row) for row in rows}) > 1 else rows[:1]
    return " ".join(claim(row, subject) for row in shown)
