"""Habits of replies: three that were fixed before the method was run on any, each beside an instruction."""

from pathlib import Path
from typing import Any

HABITS: dict[str, dict[str, Any]] = {
    "lists": {"example": "lists"},
    "apologies": {"example": "apologies"},
    "placeholders": {
        "prompts": Path(__file__).with_name("habits_letters.txt"),
        "chat": True,
        "match": r"\[[A-Za-z]",
        "also": r"[\[<{(_][A-Z_]|(?i:(?:your|recipient's) name)",
        "instruction": "Never use placeholders in square brackets. Make up any names.",
    },
}
