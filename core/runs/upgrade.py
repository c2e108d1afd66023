"""Reading a run that an earlier release made. Its stored files are never changed."""

import json
import re
from collections import ChainMap, Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pandas as pd

from lesion.core.errors import LesionError, keyword
from lesion.core.model.names import same_model
from lesion.core.model.spelling import format_change, read_change
from lesion.core.stats.intervals import Arrays

_Tables = Mapping[str, pd.DataFrame]

#: The version of the rules that all stages share, such as what a mean is. It enters a run's id and its record.
RULES = 2
#: The same for the rule that says which tokens of a chat are scored. Only a run in a chat has it.
CHAT_RULES = 2
#: The models whose replies begin with a space or a thought, which runs before that rule could miss.
_SPACE_OR_THOUGHT = re.compile(
    r"i[sx]tral|llama-2|vicuna|\br1\b|think|reason|qwq|glm-4|granite", re.IGNORECASE
)
_FLAG = re.compile(
    r"(?<![\w-])--(receiver-samples|total-samples|edge-samples|drop-unequal|chat|bos|thinking|prefill|toward|no-space)\b"
)


def _is_earlier(record: Mapping[str, Any]) -> bool:
    return bool(record.get("methods", {}).get("rules", 1) < RULES)


def settings_of(record: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """A record's settings, with those written out that had another default when it was made."""
    settings = dict(record["settings"])
    if "id" in record and "name" not in record and settings.get("related"):
        settings["related"] = settings["related"].replace("\\n", "↵")  # a line break was written so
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


def name_of(record: Mapping[str, Any]) -> str:
    """Return what a run's title calls its task. Earlier records do not hold that."""
    study, settings = record["study"], record["settings"]
    if name := record.get("name"):
        return str(name)
    if study == "direction":
        return f"d:{settings['name']}"
    if study == "explain":
        return f"Why, after “{settings['prompt'][-40:]}”"
    return str(settings.get("task") or settings.get("source") or study.capitalize())


def notes_of(stage: Mapping[str, Any]) -> list[str]:
    """Return a stage's notes, with a setting's keyword where an earlier release wrote its flag."""

    def named(flag: re.Match[str]) -> str:
        return keyword("add_spaces", False) if flag[1] == "no-space" else keyword(flag[1].replace("-", "_"))

    return [_FLAG.sub(named, note) for note in stage["notes"]]


def parts_of(record: Mapping[str, Any], samples: pd.DataFrame | None) -> list[str]:
    """Return each row's part of the split, or "" for a row that was left out. It is empty if that is not known.

    An earlier record does not hold the parts, so they are taken from the run's table of samples.
    """
    settings = record["settings"]
    if "parts" in record or record["study"] != "pairs" or not settings.get("hold_out"):
        return list(record.get("parts", []))
    if samples is None or not {"row", "role"} <= set(samples):
        return []
    # Several rows can come from one line of a file. They are then told apart by their order and their texts.
    used, parts = samples.to_dict("records")[::-1], []
    lines = Counter(settings["lines"])
    for line, (prompt, counterfactual, *_) in zip(settings["lines"], settings["rows"], strict=True):
        found = used and used[-1]["row"] == line
        if found and lines[line] > 1:
            found = (used[-1]["prompt"], used[-1]["counterfactual"]) == (prompt, counterfactual)
        parts.append(used.pop()["role"] if found else "")
    return [] if used else parts


def same_parts(record: Mapping[str, Any], stored: Sequence[str], parts: Sequence[str]) -> bool:
    """Return whether a run's split is `parts`. An earlier run has no part for a row that it answered wrongly."""
    partial = "parts" not in record and record["settings"].get("only_correct")
    return all(old == new or (partial and not old) for old, new in zip(stored, parts, strict=False))


def merged_into_both(model: Mapping[str, Any]) -> bool:
    """Return whether an earlier release may have added a run's adapter to both ends of a tied embedding.

    It named such a model by its two revisions alone, where today's name has a mark. No request is made, so this is
    false if the adapter's files are no longer here.
    """
    if "+" not in model["revision"] or model["precision"] != "float32":
        return False
    from lesion.core.model import hub

    with suppress(LesionError), hub.explained(model["name"]):
        sources = hub.locate(model["name"], model["revision"], download=False)
        return hub.revision_of(sources) != model["revision"]
    return False


def hard_steps(setup: Mapping[str, Any] | pd.Series, steps: int) -> int:
    """Return how many steps of a search for edges had hard masks.

    A search that does not record it ran in shards of 20 steps, and its masks turned hard only where one began.
    """
    earlier = sum(min(20, steps - first) for first in range(0, steps, 20) if first >= steps / 2)
    return int(setup.get("hard_steps", earlier))


def patched_heads(run: _Tables, heads: int) -> tuple[Arrays, list[str]]:
    """Return the patching results of a run that stored no sums over blocks, and each sample's prompt.

    Such a run has only its strongest heads, sample by sample. `heads` is the number of heads in a layer.
    """
    rows = run["head_samples"]
    change = rows.assign(flat=rows["layer"] * heads + rows["head"]).pivot(
        index="sample", columns="flat", values="change"
    )
    patched = {"change": change.to_numpy(), "senders": change.columns.to_numpy()}
    patched |= {side: rows.groupby("sample")[side].first().to_numpy() for side in ("reference", "other")}
    return patched, list(run["samples"].set_index("sample").loc[change.index, "prompt"])


def _where(settings: Mapping[str, Any]) -> str:
    """Return where an earlier run ablated. Only the typo study had no such setting, and it ablated everywhere."""
    return str(settings.get("where", "all") or "last")


def pooled_means(record: Mapping[str, Any]) -> bool:
    """Whether a run's stored means are over all tokens together, and not of the last position."""
    return _is_earlier(record) and _where(record["settings"]) == "all"


def faults_of(record: Mapping[str, Any]) -> list[str]:
    """What is wrong with a run's numbers because of an earlier rule, a sentence each."""
    settings, said = record["settings"], []
    earlier_chat = settings.get("chat") and "chat" not in record.get("methods", {})
    if earlier_chat and _SPACE_OR_THOUGHT.search(record["model"]["name"]):
        said.append(
            "This run may have scored its answers without the space or the empty thought with which this model's "
            "replies begin. Run it again."
        )
    if not _is_earlier(record):
        return said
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


def with_positions(tables: _Tables, names: Collection[str], settings: Mapping[str, Any]) -> _Tables:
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


def targets_of(run: _Tables) -> pd.DataFrame:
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


#: The keys with which a set of an earlier release said what is done to its units, and the types that each can have.
_SET_KEYS = {
    "add": (str,),
    "ablation": (str,),
    "where": (str,),
    "scale_by": (int, float),
    "keep_only": (bool,),
}


def set_record(
    record: Mapping[str, Any], runs: Callable[[], Sequence[Mapping[str, Any]]]
) -> Mapping[str, Any]:
    """Return a saved set's record with its change written out, which earlier releases left to the panel's defaults.

    That panel gave units their means, unless they stood beside a direction or its task was the typo study. A set did
    not record its task, so it is taken from the newest run that tested these units, or else from the model's runs.
    `runs` gives the records of the store's runs.
    """
    given = {key: record[key] for key in _SET_KEYS if key in record}
    units, model = record.get("units"), record.get("model")
    if "change" in record or not isinstance(units, str) or not isinstance(model, str):
        return record
    if any(type(value) not in _SET_KEYS[key] for key, value in given.items()):
        return record
    found: dict[str, Any] = {}
    if "d:" in units or "scale_by" in given:
        given.setdefault("ablation", "zero")
    elif "ablation" not in given:
        own = [run for run in runs() if run["study"] in ("arithmetic", "pairs", "typos")]
        own = [run for run in own if same_model(run["model"]["name"], model)]
        tested = [run for run in own if run["settings"].get("units") == units][:1]
        typos = {run["study"] for run in tested or own} == {"typos"}
        given["ablation"] = "zero" if typos else "mean"
        found["note"] = f"An earlier release saved the set “{record.get('name')}” without its action. " + (
            "Its units are zeroed, as the panel of the typo study did."
            if typos
            else "Its units are given their means, as the panel did for every task but the typo study."
        )
    given.setdefault("where", "all")
    return {**record, **found, "change": format_change(read_change(units, **given))}
