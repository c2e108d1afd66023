"""The model card of a changed checkpoint: what was changed, in which model, and what was measured."""

import json
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from lesion.core.model.changes import Change
from lesion.core.model.info import ModelInfo
from lesion.core.model.spec import local_folder
from lesion.core.model.spelling import format_members
from lesion.core.stages.sentences import change_in_words, with_kinds


def _plain(text: str) -> str:
    """Return Markdown that reads as this text."""
    return re.sub(r"[\\`*_<>#|&!]|\](?=\()", r"\\\g<0>", text)


def change_sentence(change: Change) -> str:
    if change.action == "mean":
        return (
            f"The change is giving {'all but ' * change.keep_only}{with_kinds(change.units)} one mean at every "
            "position, taken over model-written, unrelated sentences."
        )
    return f"The change is {change_in_words(change)}."


def model_card(
    info: ModelInfo, change: Change, untied: bool, checks: Sequence[str], measured: Sequence[str]
) -> str:
    name, on_hub = info.identity.name, not local_folder(info.identity.name)
    shown = name if on_hub else Path(name).name  # a folder's path is nobody else's business
    header = ["---", *[f"base_model: {json.dumps(name)}"] * on_hub, "library_name: transformers", "---"]
    untying = ["The unembedding is now a copy of the original embedding, to which it was tied."] * untied
    paragraphs = [
        "\n".join(header),
        f"# {_plain(Path(name).name)}, changed",
        _plain(
            f"This is {shown}, at revision {info.identity.revision}, with a change in its weights that Lesion "
            f"{version('lesion')} made. It loads with plain transformers. The licence of the original model applies."
        ),
        "## What was changed",
        *map(_plain, [change_sentence(change), *untying]),
        f"Layers and units count from 0. In full, the units are: `{format_members(change)}`",
        "## What was measured",
        *map(_plain, measured),
        "Nothing else was measured, so the change may have effects that are not listed here.",
        "## How it was checked",
        *map(_plain, checks),
    ]
    return "\n\n".join(paragraphs) + "\n"
