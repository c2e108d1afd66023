"""What the test of a habit's units allows to be said. Whatever went wrong is said in the first paragraph."""

from typing import Any

import pandas as pd

from lesion.core.data.reading.cells import visible
from lesion.core.errors import listed_in_words
from lesion.core.runs.run import Tables
from lesion.core.stages.sentences import counted, interval, paragraphs, row_of
from lesion.core.stages.side_effects import prose_words
from lesion.core.stats.claims import CONTROL_NAMES, p_value
from lesion.core.stats.contrasts import FULL_DRAWS, LEVEL
from lesion.core.tasks.replies.settings import ReplySettings
from lesion.core.tasks.replies.writing import with_mark

#: Each thing that can be wrong with a reply, with words that follow "replies".
FAULTS = {"empty": "are empty", "looping": "loop", "stunted": "stop far too early", "garbled": "are garbled"}
#: A habit is removed if at most this share of it is left.
LEFT = 0.2
#: A loss on other text from this on is a side effect, in nats a token.
COSTLY = 0.05


def _matches(tables: Tables, choice: str) -> int:
    return int(row_of(tables["rates"], choice=choice)["matches"])


def _counts(tables: Tables) -> tuple[Any, Any]:
    return row_of(tables["faults"], choice="intact"), row_of(tables["faults"], choice="top")


def _loss(tables: Tables) -> float:
    return float(row_of(tables["damage"], text="prose", measure="loss")["nats"])


def _is_little(left: int, before: int) -> bool:
    return left <= LEFT * before + 1e-9


def side_effects(tables: Tables, settings: ReplySettings) -> list[str]:
    """Return a sentence for each way in which the set did something other than take the habit out."""
    (before, after), said = _counts(tables), []
    had, left, later = (_matches(tables, choice) for choice in ("intact", "top", "longer"))
    if settings.also and after["also"] > left and not _is_little(after["also"], before["also"]):
        said.append(
            f"The habit is still there in other words: with the wider pattern, {after['also']} replies have it, "
            f"against {before['also']} before."
        )
    if _is_little(left, had) and not _is_little(later, had):
        said.append(f"The habit comes later: in replies that may be twice as long, {later} have it.")
    said += [
        f"More replies {words}: {after[fault]}, against {before[fault]} before."
        for fault, words in FAULTS.items()
        if after[fault] > before[fault]
    ]
    if (loss := _loss(tables)) >= COSTLY:
        said.append(f"The model is worse on other text, by {loss:.2f} nats a token.")
    return said


def outcome(tables: Tables, settings: ReplySettings) -> str:
    had, left = _matches(tables, "intact"), _matches(tables, "top")
    if tables["rates_test"]["verdict"].iloc[0] != "more" or left >= had:
        return "not shown"
    if not _is_little(left, had):
        return "reduced"
    return "removed with side effects" if side_effects(tables, settings) else "removed"


def _answer(tables: Tables, settings: ReplySettings) -> str:
    top, had = row_of(tables["rates"], choice="top"), _matches(tables, "intact")
    does = {
        "removed": "removes most of the habit" if top["matches"] else "removes the habit",
        "removed with side effects": "makes the habit rare, but not cleanly",
        "reduced": "makes the habit rarer, but does not remove it",
        "not shown": "is not shown to remove the habit",
    }[tables["rates_test"]["outcome"].iloc[0]]
    test, others = tables["rates_test"].iloc[0], [f"{had:,} in the intact model"]
    if test["draws"]:
        others.append(f"{test['control_mean'] * top['n']:,.0f} on average with random sets off")
    if settings.instruction:
        others.append(f"{_matches(tables, 'instruction'):,} with the instruction alone")
    said = [
        f"Switching off {counted(top['k'], settings.unit_kind)} {does}.",
        f"Of {top['n']:,} held-out replies, {top['matches']:,} {'has' if top['matches'] == 1 else 'have'} it, against "
        f"{listed_in_words(others)}.",
        *side_effects(tables, settings),
    ]
    if (loss := _loss(tables)) < COSTLY:
        said.append(f"Other text loses {f'{loss:.3f}' if loss >= 0.001 else 'under 0.001'} nats a token.")
    if not settings.also and top["matches"] < had:
        said.append("The same habit in other words was not counted, so read the replies.")
    return " ".join(said)


def cases(tables: Tables, settings: ReplySettings) -> list[str]:
    """Return the first held-out prompt whose intact reply has the habit, with its reply before and after."""
    replies = tables["replies"]
    before = replies[(replies["choice"] == "intact") & replies["matched"]]
    if before.empty:
        return []
    first = before.iloc[0]
    after = row_of(replies, choice="top", sample=first["sample"])
    lines = [f"Prompt: {first['prompt']:.200}", f"Before: {with_mark(first)}", f"After:  {with_mark(after)}"]
    return [visible(line.replace("\n", "↵")) for line in lines]


def _controls(tables: Tables) -> str:
    test, rates = tables["rates_test"].iloc[0], tables["rates"]
    before, after = (interval(row_of(rates, choice=choice), "rate") for choice in ("intact", "top"))
    said, draws = f"The rate goes from {before} to {after}.", int(test["draws"])
    if not draws:
        return f"{said} There is no other set of this size to compare with."
    sets = counted(draws, "random set") + (" from the same layers" if test["control"] == "matched" else "")
    as_low = round(test["p"] * (draws + 1)) - 1
    said += (
        f" With {sets} it is {test['control_mean']:.0%} on average, and {as_low or 'none'} of them "
        f"{'bring' if as_low > 1 else 'brings'} it as low (p = {p_value(test['p'])})."
    )
    if draws < FULL_DRAWS:
        return f"{said} No other such sets exist, and these are too few for a firm test."
    if test["p"] <= LEVEL and test["verdict"] != "more":
        return f"{said} That lead is within the noise of so few prompts: give more."
    return said


def _damage(tables: Tables, settings: ReplySettings) -> str:
    damage, (before, after) = tables["damage"], _counts(tables)
    nats = {(row["text"], row["measure"]): interval(row, "nats", ".3f") for _, row in damage.iterrows()}
    replies = (
        f" Over the intact model's whole replies, where the habit itself counts, the KL is {nats['replies', 'kl']}."
        if ("replies", "kl") in nats
        else ""
    )
    return (
        f"On {prose_words(settings)}, a token loses {nats['prose', 'loss']} nats of log-probability, and the KL from "
        f"the intact model is {nats['prose', 'kl']}. Lower is better.{replies} Replies that are empty, loop, stop far "
        f"too early or are garbled go from {before['spoilt']} to {after['spoilt']}."
    )


def _other_words(tables: Tables, settings: ReplySettings) -> str:
    before, after = _counts(tables)
    wider = (
        f"With the wider pattern, which chose nothing, the count goes from {before['also']} to {after['also']}."
        if settings.also
        else ""
    )
    words = [
        f"“{row.word}” ({row.top}, from {row.intact})" for row in tables["new_words"].head(4).itertuples()
    ]
    new = f" Far more of the changed replies have {listed_in_words(words)}." if words else ""
    return (
        f"{wider}{new} Of the changed replies, {after['cut_off']} reached the limit of {settings.reply_tokens:,} "
        f"tokens. With twice that limit, the habit shows in {_matches(tables, 'longer')}."
    )


def _alternatives(tables: Tables, settings: ReplySettings) -> str:
    rates: pd.DataFrame = tables["rates"]
    stronger = interval(row_of(rates, choice="strengthened"), "rate")
    said = f"With the same {settings.unit_kind}s multiplied by {settings.strengthen_by:g}, the rate is {stronger}."
    if not settings.instruction:
        return said
    told = interval(row_of(rates, choice="instruction"), "rate")
    return (
        f"{said} With nothing switched off and “{settings.instruction}” in the system message, it is {told}."
    )


def finding(tables: Tables, settings: ReplySettings) -> str:
    return paragraphs(
        _answer(tables, settings),
        f"A reply with the habit is one that {settings.has_habit}. {_controls(tables)} Brackets are 95% intervals.",
        _damage(tables, settings),
        _other_words(tables, settings),
        _alternatives(tables, settings),
    )


def methods(tables: Tables, settings: ReplySettings) -> str:
    test = tables["rates_test"].iloc[0]
    return (
        f"On the last third, the habit's rate with the chosen {settings.unit_kind}s zeroed at every position was "
        f"ranked among those of {test['draws']} {CONTROL_NAMES[test['control']]} sets. Rates have Wilson's 95% "
        f"intervals. Damage was measured on {prose_words(settings)}, in lines that took no part in the ranking, and on "
        "the intact model's replies."
    )
