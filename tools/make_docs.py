"""Write the manual's reference pages from the records of the settings and the stages (`make docs`)."""

from collections import Counter
from pathlib import Path

from lesion.core.glossary import TERMS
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
    common = list(Settings.options())
    lines += ["", "## Shared by arithmetic, typos and pairs", "", *_settings(Settings, common)]
    for task in TASKS.values():
        kind = task.settings
        presets = {name for preset in kind.presets.values() for name in preset}
        lines += ["", f"## {task.title}: `lesion {task.command}`", ""]
        own = [name for name in kind.options() if name not in common or name in presets]
        lines += _settings(kind, own if task.tests_sets else list(kind.options()))
    return "\n".join(lines) + "\n"


def _columns(table: Table) -> dict[str, str]:
    """Each column's line. An interval's two columns are named beside the column that they bound."""
    lines = {}
    for column, line in table.columns.items():
        bounds = [f"`{other}`" for other, about in table.columns.items() if about == f"{BOUND}`{column}`"]
        if not line.startswith(BOUND):
            lines[f"`{column}`" + (f" [{', '.join(bounds)}]" if bounds else "")] = line
    return lines


def _when(stage: Stage) -> str:
    if stage.given:
        return f" Runs when `{'--units' if stage.name == 'set' else '--graph'}` is given."
    usual = ", except in `lesion patch`" if stage.name in TASKS["pairs"].finding else ""
    return "" if stage.default else f" Runs only when named{usual}."


def tables_page() -> str:
    users: dict[int, tuple[Stage, list[str]]] = {}
    for task in TASKS.values():
        for stage in task.stages.values():
            users.setdefault(id(stage), (stage, []))[1].append(f"`lesion {task.command}`")
    tables = {
        (name, table.about): table for stage, _ in users.values() for name, table in stage.tables.items()
    }
    counts = Counter(item for table in tables.values() for item in _columns(table).items())
    shared: dict[str, str] = {}
    for (column, line), count in counts.most_common():  # a column's commonest meaning is the shared one
        if count > 1:
            shared.setdefault(column, line)
    lines = ["# Stages and their tables", "", _MADE, ""]
    lines += [
        "Each table is `run[NAME]` in Python, and `NAME.csv` in an export. Two columns in brackets bound a 95% "
        "interval. A column that is only named under a table is explained in [Shared columns](#shared-columns). A "
        "run that an earlier Lesion made lacks the newer tables."
    ]
    for stage, commands in users.values():
        lines += [
            "",
            f"## `{stage.name}`: {stage.question}",
            "",
            f"In {' and '.join(commands)}.{_when(stage)}",
            "",
        ]
        for name, table in stage.tables.items():
            columns = _columns(table)
            common = [column.split(" ")[0] for column, line in columns.items() if shared.get(column) == line]
            lines += [
                f"- **`{name}`**: {table.about}."
                + (f" Shared columns: {', '.join(common)}." if common else "")
            ]
            lines += [
                f"  - {column}: {line}" for column, line in columns.items() if shared.get(column) != line
            ]
    lines += [
        "",
        "## Shared columns",
        "",
        *(f"- {column}: {line}" for column, line in sorted(shared.items())),
    ]
    return "\n".join(lines) + "\n"


def glossary_page() -> str:
    lines = ["# Glossary", "", _MADE, "", "The app shows these as tooltips, on words with a dotted line.", ""]
    return "\n".join([*lines, *(f"- **{term.name}.** {term.meaning}" for term in TERMS)]) + "\n"


def pages() -> dict[Path, str]:
    made = {"settings": settings_page(), "tables": tables_page(), "glossary": glossary_page()}
    return {PACKAGE / f"docs/{name}.md": text for name, text in made.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
