"""Reading a run that was made under earlier defaults. Its stored files are never changed."""

import json
import re
from collections import ChainMap
from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd

from lesion.core.runs.run import Tables

#: The version of the rules that all stages share, such as what a mean is. It enters a run's id and its record.
RULES = 2


def _is_earlier(record: Mapping[str, Any]) -> bool:
    return bool(record.get("methods", {}).get("rules", 1) < RULES)


def settings_of(record: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """A record's settings, with those written out that had another default when it was made."""
    settings = dict(record["settings"])
    if not _is_earlier(record):
        return settings
    # Format 1 stored a switch as it was given, and went by its truth.
    settings |= {
        name: bool(settings[name]) for name in settings if name in options and options[name].kind is bool
    }
    settings["bos"] = None if settings.get("bos", True) else False  # True meant as the tokenizer does
    if "mean_over" in options:
        settings.setdefault("mean_over", "counterfactuals")
    if settings.get("metric") in ("logit-diff", "prob-diff"):
        settings.setdefault("effect_scale", "mean")
    return settings


def _where(settings: Mapping[str, Any]) -> str:
    """Return where an earlier run ablated. Only the typo study had no such setting, and it ablated everywhere."""
    return str(settings.get("where", "all") or "last")


def pooled_means(record: Mapping[str, Any]) -> bool:
    """Whether a run's stored means are over all tokens together, and not of the last position."""
    return _is_earlier(record) and _where(record["settings"]) == "all"


def faults_of(record: Mapping[str, Any]) -> list[str]:
    """What is wrong with a run's numbers because of an earlier rule, a sentence each."""
    settings, said = record["settings"], []
    if not _is_earlier(record):
        return []
    ablation = settings.get("ablation") or ("zero" if record["study"] == "typos" else "mean")
    if ablation == "mean" and pooled_means(record):
        said.append(
            "This run's means pooled the first token, where values are huge, with all others. Its ablations can "
            "show harm that is not there. Run it again."
        )
    if settings.get("chat") and re.search("qwen3|smollm3|r1-distill", record["model"]["name"], re.IGNORECASE):
        said.append(
            "If this model can think, this run scored answers where its thought would begin. Run it again."
        )
    if record["study"] == "pairs":
        said.append(
            "This run did not check that the pairs contrast, and its held-out half depended on the model's "
            "tokenizer. Run it again for both."
        )
    return said


def with_positions(tables: Tables, names: Collection[str], settings: Mapping[str, Any]) -> Tables:
    """The tables, with the column `where` in those of the named tests tables that were stored without it."""
    tests = {name: tables[name] for name in names if name.endswith("_tests") and name in tables}
    filled = {
        name: table.assign(where=_where(settings)) for name, table in tests.items() if "where" not in table
    }
    return ChainMap(filled, tables) if filled else tables  # type: ignore[arg-type]


def with_target_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return a stored table of token ids with the columns that were added after it was written."""
    usual: dict[str, Any] = {"positions": "[]", "whole_word": False}
    return table.assign(**{name: value for name, value in usual.items() if name not in table})


def targets_of(run: Tables) -> pd.DataFrame:
    """Return a run's `targets` table. For a run that stored none, make it from the `samples` table."""
    if "targets" in run:
        return with_target_columns(run["targets"])
    samples = run["samples"]
    typos = "typo_ids" in samples
    inputs = ["typo", "clean", "split"] if typos else ["prompt", "counterfactual"]
    table = samples[["sample", "role", *(f"{name}_ids" for name in inputs)]].assign(
        group=samples["sample"] if typos else pd.factorize(samples["prompt_ids"].map(tuple))[0],
        right_ids=[json.dumps([answer.tolist()]) for answer in samples["answer_ids"]],
        wrong_ids=pd.Series([[]] * len(samples), samples.index),
        shared=0,
        whole_word=typos,
    )
    if typos:  # an input's marked tokens are those that the typo changed, and its last
        table["positions"] = [
            json.dumps([["changed", *(marked.tolist()[:-1] or marked.tolist() for marked in row)]])
            for row in samples[[f"{name}_marked" for name in inputs]].to_numpy()
        ]
    return with_target_columns(table)
