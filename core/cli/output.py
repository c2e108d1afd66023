"""How a command prints its result: as text, or with `--json` as one JSON value."""

import json
from argparse import Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

    from lesion.core.runs.run import Run

#: A run's JSON has the tables of at most so many rows. It names the larger ones, which `--out` exports.
MOST_ROWS = 1000
JSON_HELP = "print the result as JSON"


def show(arguments: Namespace, text: str, data: Callable[[], Any]) -> None:
    """Print the text, or what `data` gives if JSON was asked for."""
    if arguments.json:
        print(json.dumps(data()))
    elif text:
        print(text)


def rows_of(table: "pd.DataFrame") -> Any:
    """Return a table as a list of objects, with `null` for a missing value."""
    return json.loads(table.to_json(orient="records", double_precision=15))


def run_data(run: "Run") -> dict[str, Any]:
    from lesion.core.tasks.registry import findings

    record = run.record
    # A column of vectors, such as a unit's mean, would outweigh everything else.
    tables = {name: run[name] for name in run}
    whole = {name for name, table in tables.items() if len(table) <= MOST_ROWS and "values" not in table}
    return {name: record[name] for name in ("id", "study", "model", "stages", "notes")} | {
        "findings": findings(run),
        "tables": {name: rows_of(table) for name, table in tables.items() if name in whole},
        "tables_left_out": {name: len(table) for name, table in tables.items() if name not in whole},
    }
