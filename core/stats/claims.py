"""Numbers in words, with no more digits than their intervals support."""

import math

from lesion.core.stats.contrasts import Measure

CONTROL_NAMES = {"random": "random", "matched": "layer-matched", "shuffled": "control-direction"}
UNITS = {"accuracy": "points", "logprob": "nats"}


def decimals(low: float, high: float, most: int) -> int:
    """Return how many decimals an interval supports, which is enough to give its width two digits."""
    width = abs(high - low)
    return min(most, max(0, 1 - math.floor(math.log10(width)))) if 0 < width < math.inf else most


def size(value: float, measure: Measure, digits: int = 2) -> str:
    """Return a value's magnitude, with one more digit if it would otherwise read as zero."""
    digits, scaled = (0, 100 * abs(value)) if measure == "accuracy" else (digits, abs(value))
    digits += 0 < scaled < 0.5 * 10**-digits
    return f"{scaled:.{digits}f}" if round(scaled, digits) else "0"


def amount(value: float, low: float, high: float, measure: Measure, unit: str | None = None) -> str:
    """Return a difference in words: "12 points lower [4, 20]", or "3 points higher [2 lower, 7 higher]"."""
    digits, unit = max(1, decimals(low, high, 2)), UNITS[measure] if unit is None else unit

    def number(of: float) -> str:
        return size(of, measure, digits)

    def with_unit(of: float) -> str:
        return f"{number(of)} {unit.removesuffix('s' if number(of) == '1' else '')}".rstrip()

    def way(of: float) -> str:
        return "lower" if of < 0 else "higher"

    if number(value) == "0":
        missed = max(abs(low), abs(high))
        certain = math.isnan(missed) or number(missed) == "0"
        return "the same" if certain else f"the same, though a change of {with_unit(missed)} could be missed"
    text = f"{with_unit(value)} {way(value)}"
    if math.isnan(low):
        return text
    if low * high > 0:
        return f"{text} [{', '.join(map(number, sorted([low, high], key=abs)))}]"
    ends = [number(end) if number(end) == "0" else f"{number(end)} {way(end)}" for end in (low, high)]
    return f"{text} [{', '.join(ends)}]"


def p_value(p: float) -> str:
    """Rounded up, so that 0.0504 is not shown as 0.05."""
    step = 0.001 if p < 0.1 else 0.01
    return f"{math.ceil(p / step - 1e-9) * step:.3g}"
