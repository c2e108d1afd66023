"""Write the manual's reference pages from the records of the settings and the stages (`make docs`)."""

from pathlib import Path

from lesion.core.runs.store import PACKAGE
from lesion.core.stages.columns import BOUND
from lesion.core.stages.settings import PRESETS, Settings
from lesion.core.stages.stage import Stage, Table
from lesion.core.tasks.registry import TASKS

_MADE = "<!-- Written by `make docs`. -->"


def _cell(text: str) -> str:
    return text.replace("|", "\\|").replace("\n", "\\n")


def _settings(kind: type[Settings], names: list[str]) -> list[str]:
    lines = ["| Setting | Flag | Default | What it does |", "|---|---|---|---|"]
    for name in names:
        option = kind.options()[name]
        values = [kind.presets.get(preset, {}).get(name, option.default) for preset in PRESETS]
        shown = [
            "none" if value in (None, "") else f"`{option.text(value) if option.kind is tuple else value}`"
            for value in values
        ]
        default = " / ".join(shown if len(set(shown)) > 1 else shown[:1])
        choices = (
            f" One of {', '.join(f'`{choice}`' for choice in option.choices)}." if option.choices else ""
        )
        flags = ", ".join(
            f"`{flag}`" for flag in (option.switches() if option.kind is bool else [option.flag])
        )
        lines.append(f"| `{name}` | {flags} | {_cell(default)} | {_cell(option.help)}{choices} |")
    return lines


def settings_page() -> str:
    lines = [
        "# Settings",
        "",
        _MADE,
        "",
        "A setting has one name in Python and in a URL, and a flag on the command line. Three defaults are those of "
        "the presets `quick`, `standard` and `paper`.",
    ]
    for study, task in TASKS.items():
        kind = task.settings
        lines += ["", f"## {TASKS[study].title}: `lesion {TASKS[study].command}`", ""]
        lines += _settings(kind, list(kind.options()))
    return "\n".join(lines) + "\n"


def _table(name: str, table: Table) -> list[str]:
    """An interval's two columns are named beside the column that they bound."""
    lines = ["", f"**`{name}`**: {table.about}.", ""]
    for column, line in table.columns.items():
        bounds = [f"`{other}`" for other, about in table.columns.items() if about == f"{BOUND}`{column}`"]
        if not line.startswith(BOUND):
            lines.append(f"- `{column}`" + (f" [{', '.join(bounds)}]" if bounds else "") + f": {line}")
    return lines


def tables_page() -> str:
    lines = [
        "# Stages and their tables",
        "",
        _MADE,
        "",
        "Each table is `run[NAME]` in Python, and `NAME.csv` in an export. Two columns in brackets bound a 95% "
        "interval. A run that an earlier Lesion made lacks the newer tables.",
    ]
    users: dict[int, tuple[Stage, list[str]]] = {}
    for kind in TASKS.values():
        for stage in kind.stages.values():
            users.setdefault(id(stage), (stage, []))[1].append(f"`lesion {kind.command}`")
    for stage, commands in users.values():
        when = (
            f" Runs when `{'--units' if stage.name == 'set' else '--graph'}` is given."
            if stage.given
            else ""
            if stage.default
            else " Runs only when named, except in `lesion patch`."
            if stage.name in TASKS["pairs"].finding
            else " Runs only when named."
        )
        lines += ["", f"## `{stage.name}`: {stage.question}", "", f"In {' and '.join(commands)}.{when}"]
        for name, table in stage.tables.items():
            lines += _table(name, table)
    return "\n".join(lines) + "\n"


def pages() -> dict[Path, str]:
    return {PACKAGE / "docs/settings.md": settings_page(), PACKAGE / "docs/tables.md": tables_page()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
