"""A set beside the draws of its controls: at one strength, and over a range of doses."""

import pandas as pd

from lesion.core.charts import plots
from lesion.core.charts.style import Chart
from lesion.core.runs.run import Tables
from lesion.core.stats.claims import CONTROL_NAMES, p_value

_AXES = {
    "accuracy": ("accuracy", ".0%"),
    "logprob": ("change of log-probability (nats)", ".2f"),
}


def _level(test: pd.Series, side: str, choice: str, row: str) -> dict[str, object]:
    bounds = {"value": test[f"{side}_mean"], "low": test[f"{side}_low"], "high": test[f"{side}_high"]}
    return {"row": row, "choice": choice, **bounds, "n": test["n"]}


def _few(units: str, most: int = 12) -> str:
    names = units.split(",")
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _panel(tests: pd.DataFrame, draws: pd.DataFrame, title: str, measure: str) -> Chart:
    rows, rings = [], []
    for name, part in tests.groupby("name", sort=False):
        rows.append(_level(part.iloc[0], "set", "set", str(name)))
        for _, test in part[part["draws"] > 0].iterrows():
            control = test["control"]
            label = f"{test['draws']} {CONTROL_NAMES[control]} sets, p\xa0=\xa0{p_value(test['p'])}"
            if test["p"] > 0.5:  # the set went the other way, and a verdict may give the p of that way
                label += " for a gain" if test["better"] else " for harm"
            # Rows are keyed by their text, and two sets' controls can read alike.
            label += "\u200b" * sum(str(row["row"]).rstrip("\u200b") == label for row in rows)
            rows.append(_level(test, "control", control, label))
            own = draws[(draws["name"] == name) & (draws["control"] == control)]
            rings += [
                {
                    "row": label,
                    "choice": control,
                    "value": draw[measure],
                    "units": _few(draw.get("drawn", "")),
                }
                for _, draw in own.iterrows()
            ]
    axis, form = _AXES[measure]
    if measure == "accuracy" and tests["intact"].nunique() == 1:
        axis += f" (intact: {tests['intact'].iloc[0]:.0%})"
    return plots.dots(
        pd.DataFrame(rows), "value", "row", title, axis, form, meaning="choice", draws=pd.DataFrame(rings)
    )


def against_draws(
    tables: Tables, stage: str, title: str, name: str, words: dict[str, str] | None = None
) -> dict[str, Chart]:
    """A panel for each measure of a stage's tests. `name` labels a set, with places for the table's columns.

    `words` respells the values of those columns.
    """

    def named(table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(name=[name.format(**row) for _, row in table.replace(words or {}).iterrows()])

    tests, draws = named(tables[f"{stage}_tests"]), named(tables[f"{stage}_test_draws"])
    measures = {"accuracy": "accuracy", "logprob": "log-probability"}
    return {
        str(measure): _panel(part, draws, f"{title}: {measures[str(measure)]}", str(measure))
        for measure, part in tests.groupby("measure", sort=False)
    }


def dose(tables: Tables, units: str) -> dict[str, Chart]:
    """Accuracy and log-probability against the factor, for each input."""
    names = {"top": units, "matched": "layer-matched sets"}
    table, draws = (
        tables[name].assign(scaled=tables[name]["choice"].map(names)) for name in ("dose", "dose_draws")
    )
    panels = {}
    for name, rows in table.groupby("input", sort=False):
        rings = draws[(draws["input"] == name) & (draws["choice"] == "matched")]
        on = "" if name == "prompt" else f" on {name} inputs"
        for measure, shown, words, axis, form in (
            ("accuracy", rows, "Accuracy", "accuracy", ".0%"),
            ("change", plots.bounded(rows, "change", "change_"), "Log-probability", "change (nats)", ".1f"),
        ):
            panels[f"{name} {measure}"] = plots.curves(
                shown,
                "factor",
                measure,
                f"{words}{on}, by dose",
                ("factor (1 is the intact model)", axis),
                form,
                "scaled",
                meaning="choice",
                draws=rings,
            )
    return panels
