"""What an ablation does away from its task: on prose, and on the user's related prompts."""

from typing import Any

import numpy as np
import pandas as pd

from lesion.core.data.reading import side_texts
from lesion.core.data.reading.cells import hidden_characters
from lesion.core.experiments.conditions import Condition
from lesion.core.experiments.controls import control_read, controls_of
from lesion.core.experiments.samples import Sample
from lesion.core.experiments.spared_text import last_tokens, related_prompts
from lesion.core.model.changes import Change
from lesion.core.model.positions import Where
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.sentences import counted
from lesion.core.stages.set_tests import described_tests, tests_tables
from lesion.core.stages.settings import Settings
from lesion.core.stages.stage import Table
from lesion.core.stages.study import Study
from lesion.core.stats.claims import amount
from lesion.core.stats.contrasts import WORTH, verdict

#: So many of each text's last tokens are predicted.
_TOKENS = 6


def _prose(study: Study[Any], where: Where) -> list[Sample]:
    settings = study.settings
    return last_tokens(study.info, settings.side_text, settings.bos, where, 8 * settings.draws, _TOKENS)


def _related(study: Study[Any]) -> tuple[list[tuple[str, str]], list[Sample]]:
    return related_prompts(study.info, study.tokens, study.settings.related)


def check(study: Study[Any]) -> None:
    """Refuse texts that the model cannot read, before any work."""
    _prose(study, "all")
    _related(study)


def side_effects(study: Study[Any], prefix: str, change: Change, named: bool = False) -> Tables:
    """Return the tables of `described`."""
    if any(part.positions not in ("all", "last") for part in change.parts):
        study.note(
            "Other text has no such positions, so side effects are those of a change at every position."
        )
        change = change.moved("all")
    # At every position a draw is costly, so only the control that the sentence reads is drawn.
    controls = controls_of(change) if change.where == "last" else [control_read(study.shape, change)]
    conditions = [Condition(change, controls=dict.fromkeys(controls, study.settings.test_draws(named)))]
    samples = _prose(study, change.where)
    measured = study.measure("Reading unrelated text", samples, conditions)
    changed = measured.scores["top"][:, :, 0] != measured.intact["top"][:, :1]
    table = measured.summary(
        **measured.gains("logprob", "loss", "", sign=-1),
        **measured.levels(changed, "accuracy", "changed"),
        n=len(samples),
        sentences=len({sample.group for sample in samples}),
    )
    tables = {f"{prefix}unrelated": table}
    tables |= tests_tables(f"{prefix}unrelated", measured.tests(measures=["logprob"]))
    texts, related = _related(study)
    if not texts:
        return tables
    for note in hidden_characters(texts, answer_column=1):
        study.note(f"Among the related prompts: {note}")
    measured = study.measure("Reading related prompts", related, conditions)
    tables[f"{prefix}related"] = pd.DataFrame(texts, columns=["prompt", "answer"]).assign(
        before=np.exp(measured.intact["logprob"], dtype=float),
        after=np.exp(measured.scores["logprob"][:, 0], dtype=float),
    )
    return {**tables, **tests_tables(f"{prefix}related", measured.tests(measures=["logprob"]))}


def _cost_on(tests: pd.DataFrame, what: str, each: str) -> str:
    """What the change costs on some text, and what follows from that."""
    test = tests[tests["draws"] > 0].iloc[-1] if tests["draws"].any() else tests.iloc[-1]
    change = amount(test["set_mean"], test["set_low"], test["set_high"], "logprob")
    if pd.isna(test["set_low"]):
        follows = "One text cannot show whether that holds for others."
    elif test["set_low"] > 0 and test["set_mean"] >= WORTH["logprob"]:
        follows = "So it helps there."
    elif test["set_low"] > -WORTH["logprob"]:
        follows = f"So it costs less than {WORTH['logprob']} nats there."
    elif not test["set_high"] < 0:
        follows = "That leaves open whether it does harm there."
    elif verdict(test) == "more":
        follows = "That is more harm than other sets do, so these units also serve that text."
    else:
        follows = "So it does harm there."
    return f"On {what}, the same change leaves {each}'s log-probability {change}. {follows}"


def finding(tables: Tables, prefix: str, settings: Settings) -> str:
    """Return the sentences on side effects, or nothing for a run that has no test of them."""
    if f"{prefix}unrelated_tests" not in tables:
        return ""
    said = _cost_on(tables[f"{prefix}unrelated_tests"], prose_words(settings), "the next token")
    if f"{prefix}related" not in tables:
        return f"{said} No related prompts were given, so harm to similar tasks was not looked for."
    table = tables[f"{prefix}related"]
    said += " " + _cost_on(
        tables[f"{prefix}related_tests"], f"your {counted(len(table), 'related prompt')}", "the answer"
    )
    worst = table.iloc[int((table["after"] / table["before"]).fillna(1).argmin())]
    if worst["after"] < worst["before"]:
        said += (
            f" The largest fall is after “{worst['prompt']}”, where the probability of “{worst['answer']}” goes "
            f"from {worst['before']:.2g} to {worst['after']:.2g}."
        )
    return said


def prose_words(settings: Settings) -> str:
    return "your own text" if settings.side_text else "unrelated, model-written prose"


def methods(tables: Tables, prefix: str, settings: Settings) -> str:
    if f"{prefix}unrelated" not in tables:
        return ""
    row, name = tables[f"{prefix}unrelated"].iloc[0], f"{prefix}related"
    prose = "the user's own text" if settings.side_text else "model-written, unrelated prose"
    related = f", and on {counted(len(tables[name]), 'related prompt')}" if name in tables else ""
    lines = counted(row["sentences"], "line")
    return f" Side effects were measured on the last {_TOKENS} tokens of {lines} of {prose}{related}."


def cost(settings: Settings, conditions: int, everywhere: bool) -> float:
    """Return what measuring side effects costs, in tokens through the whole model."""
    texts = len(side_texts.lines(settings.side_text)) or 8 * settings.draws
    related = len(side_texts.lines(settings.related))
    return (texts + related) * 16 * (2 + conditions * (0.3 if everywhere else _TOKENS / 16))


def described(prefix: str, what: str) -> dict[str, Table]:
    return {
        f"{prefix}unrelated": Table(
            "The same change on prose that has nothing to do with the task",
            c.CHOICE
            | c.bounded("loss", "The next token's log-probability lost, in nats", "")
            | c.bounded("changed", "The share of tokens whose likeliest successor changes")
            | {"n": "Tokens predicted", "sentences": "Sentences that they come from"},
        ),
        **described_tests(f"{prefix}unrelated", f"{what} on unrelated prose"),
        f"{prefix}related": Table(
            "The same change on each related prompt, if any were given",
            {"prompt": "The text", "answer": "What should follow it"}
            | {"before": "The answer's probability in the intact model", "after": "And with the change"},
        ),
        **described_tests(f"{prefix}related", f"{what} on the related prompts"),
    }
