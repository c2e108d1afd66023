"""Where a change stands among its controls, in words that claim no more than its test shows.

A p ranks the change among the drawn sets, so it stands beside that rank and the sets' range, and never beside the
interval of a mean.
"""

import math
from typing import Any, NamedTuple

import pandas as pd

from lesion.core.errors import keyword
from lesion.core.model.positions import at_words
from lesion.core.stages.sentences import signed
from lesion.core.stats.claims import UNITS, p_value, size
from lesion.core.stats.contrasts import (
    FULL_DRAWS,
    LEVEL,
    WORTH,
    Measure,
    gain_bounds,
    rank_p,
    ruled_out,
    verdict,
)

MEASURE_WORDS = {"accuracy": "accuracy", "logprob": "the answer's log-probability"}
_SETS = {
    "random": "random set{}",
    "matched": "other set{} from the same layers",
    "shuffled": "control direction{}",
}


class Standing(NamedTuple):
    #: One sentence, in which "it" is the change.
    answer: str
    #: What the controls did, and what would decide an open test.
    evidence: str
    #: Whether the change clearly does more than its controls.
    stands_out: bool


def read_rows(table: pd.DataFrame, tests: pd.DataFrame) -> pd.DataFrame:
    """Return a table's rows of the control that a verdict rests on: the layer-matched one, if that has draws."""
    drawn = set(tests.loc[tests["draws"] > 0, "control"]) or set(tests["control"])
    return table[table["control"] == ("matched" if "matched" in drawn else min(drawn, default=""))]


def _ranked(test: pd.Series, draws: pd.DataFrame, better: bool) -> dict[Any, Any]:
    """Return a test of the question `better`, with how many draws the change beats.

    If the test was planned for the other question, either result would have been reported, so its p is doubled.
    """
    turned = better != test["better"]
    p = rank_p(test["set_mean"], draws[test["measure"]].to_numpy(), better) if turned else test["p"]
    beaten = test["draws"] + 1 - round(p * (test["draws"] + 1))
    return dict(test) | {"better": better, "turned": turned, "beaten": beaten, "p": min(1, p * (1 + turned))}


def _leading(rows: list[Any]) -> Any:
    """Return the test, of accuracy or of log-probability, that is reported. An effect in either counts."""
    if found := [row for row in rows if verdict(row) == "more"]:
        return found[0]
    gains = [row["difference"] if row["better"] else -row["difference"] for row in rows]
    small = all(gain < WORTH[row["measure"]] for gain, row in zip(gains, rows, strict=True))
    if small and (found := list(filter(ruled_out, rows))):
        return found[0]
    return max([row for row in rows if not ruled_out(row)] or rows, key=lambda row: row["beaten"])


def _rank(test: Any, does: str) -> str:
    """Return the change's place among the draws. It never says "no more", which only an interval can show."""
    draws, beaten = int(test["draws"]), int(test["beaten"])
    sets = _SETS[test["control"]].format("s" if draws > 1 else "")
    every = {1: f"the one {sets}", 2: f"both {sets}"}.get(draws, f"all {draws} {sets}")
    judged = f"judged by {MEASURE_WORDS[test['measure']]}"
    if not beaten:
        as_much = "as well" if does == "better" else does.replace("more", "as much")
        return f"{every} {'do' if draws > 1 else 'does'} at least {as_much}, {judged}"
    return f"it does {does} than {every if beaten == draws else f'{beaten} of {draws} {sets}'}, {judged}"


def _sentences(test: Any, does: str) -> tuple[str, str]:
    """Return what a test shows, and a remedy if it leaves the question open."""
    draws, measure, sets = int(test["draws"]), test["measure"], _SETS[test["control"]].format("s")
    rank, p = _rank(test, does), f"p = {p_value(test['p'])}"
    rank_first = f"{rank[0].upper()}{rank[1:]}"
    match verdict(test):
        case "more":
            lowest = (
                f"With {draws} sets, no p can be lower than {p_value(test['p'])}."
                if test["beaten"] == draws
                else ""
            )
            return f"{rank_first} ({p}).", lowest
        case "no more":
            margin = f"{size(WORTH[measure], measure, 1)} {UNITS[measure]}"
            return (
                f"It does no {does} than {draws} {sets}: any extra {'gain' if test['better'] else 'loss'} in "
                f"{MEASURE_WORDS[measure]} is under {margin}.",
                "",
            )
        case "undecided" if ruled_out(test):
            return (
                f"A{at_words(test['where'])[1:]}, it does not stand out from {draws} {sets}.",
                not_tested(test["where"]),
            )
        case "undecided" if test["turned"] and test["beaten"] == draws and test["p"] > LEVEL:
            return (
                f"{rank_first} ({p}).",
                f"The p is doubled, because the test expected {'harm' if test['better'] else 'a gain'}. It takes "
                f"{2 * FULL_DRAWS + 1} sets to reach {LEVEL} ({keyword('draws')}).",
            )
        case "undecided":
            low, high = gain_bounds(test)
            more = "More prompts, or more sets," if test["p"] > LEVEL else "More prompts"
            remedy = f"{'More sets' if low > 0 else more} would decide whether it stands out."
            if test["p"] <= LEVEL:
                few = "one prompt is" if math.isnan(high) else "these prompts are"
                return f"{rank_first} ({p}), but {few} too few to be sure.", remedy
            return f"It is undecided whether it stands out: {rank} ({p}).", remedy
    if test["complete"]:
        return (
            f"{rank_first}.",
            f"There {'are' if draws > 1 else 'is'} only {draws} to compare with, which is too few for a firm test.",
        )
    return f"{rank_first}.", f"A firm test takes {FULL_DRAWS} sets, and this one has only {draws}."


def not_tested(positions: str) -> str:
    return f"{'Earlier' if positions == 'last' else 'Other'} positions were not tested."


def _spread(draws: pd.DataFrame, measure: Measure) -> str:
    values = draws[measure]
    low, high = (
        f"{end:.0%}" if measure == "accuracy" else signed(end) for end in (values.min(), values.max())
    )
    if measure == "accuracy":
        return f"accuracy is {low if low == high else f'between {low} and {high}'}"
    return f"the log-probability changes by {low if low == high else f'{low} to {high}'} nats"


def standing(
    tests: pd.DataFrame,
    draws: pd.DataFrame,
    better: bool | None = None,
    first: Measure = "accuracy",
    keep_only: bool = False,
) -> Standing:
    """Return what one change's rows of a tests table, and of the table of its draws, show.

    `better` is whether the change did good, if that is known. Of two measures that show as much, `first` is named.
    """
    draws, read = read_rows(draws, tests), read_rows(tests, tests)
    if not read["draws"].any():
        sets = _SETS[read["control"].iloc[0]].format("s")
        return Standing(f"There are no {sets} to compare it with.", "", False)
    better = bool(read["better"].iloc[0]) if better is None else better
    rows = sorted(
        (_ranked(row, draws, better) for _, row in read.iterrows()), key=lambda r: r["measure"] != first
    )
    test = _leading(rows)
    answer, remedy = _sentences(test, "better" if keep_only else "more good" if better else "more harm")
    if verdict(test) == "untested":
        answer = f"{answer[:-1]}, but that is no firm test."
    spreads = ", and ".join(_spread(draws, measure) for measure in sorted(read["measure"]))
    others = "With the control directions" if test["control"] == "shuffled" else "With the other sets"
    return Standing(answer, f"{remedy} {others}, {spreads}.".strip(), verdict(test) == "more")
