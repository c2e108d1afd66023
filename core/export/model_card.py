"""The model card of a changed checkpoint: what was changed, in which model, and what was measured."""

import json
import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lesion.core.export.local_paths import is_path, short_name
from lesion.core.model.changes import Change
from lesion.core.model.info import ModelInfo
from lesion.core.model.spelling import format_members
from lesion.core.stages.sentences import change_in_words

#: What Markdown or the hub would take for formatting, a link, a formula or an emoji. Brackets alone are harmless.
_ACTIVE = re.compile(r"[\\`*_<>#|&!~$@]|\](?=[(\[:])|\[(?=\^)|(?<!\bd):(?=\S)|(?<=www)\.", re.IGNORECASE)
_LINE_BREAK = re.compile(r"\r\n|[\n\r\x0b\x0c\x85\u2028\u2029]")


def _plain(text: str) -> str:
    """Return Markdown that reads as this text, on one line."""
    return _ACTIVE.sub(r"\\\g<0>", _LINE_BREAK.sub("↵", text))


def change_sentence(change: Change) -> str:
    over = " That is one mean for all positions, taken over model-written, unrelated sentences."
    return f"The change is {change_in_words(change)}.{over if change.takes_values else ''}"


def model_card(
    info: ModelInfo,
    change: Change,
    licence: Mapping[str, Any],
    code: str,
    sections: Mapping[str, Sequence[str]],
) -> str:
    """Return the card. `sections` has the paragraphs that are `changed`, `loading`, `measured` and `checked`."""
    name = info.identity.name
    header = {**({} if is_path(name) else {"base_model": name}), "library_name": "transformers", **licence}
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", code)))
    paragraphs = [
        "\n".join(
            ["---", *(f"{key}: {json.dumps(value, default=str)}" for key, value in header.items()), "---"]
        ),
        f"# {_plain(Path(name).name)}, changed",
        _plain(
            f"This is {short_name(name)}, at revision {info.identity.revision}, with a change in its weights that "
            f"Lesion {version('lesion')} made. The licence of the original model applies."
        ),
        "## What was changed",
        *map(_plain, sections["changed"]),
        f"Layers and units count from 0. In full, the change names: `{format_members(change, digests=True)}`",
        "## How to load it",
        f"{fence}python\n{code}\n{fence}",
        *map(_plain, sections["loading"]),
        "## What was measured",
        *map(_plain, sections["measured"]),
        "Nothing else was measured, so the change may have effects that are not listed here.",
        "## How it was checked",
        *map(_plain, sections["checked"]),
    ]
    return "\n\n".join(paragraphs) + "\n"
