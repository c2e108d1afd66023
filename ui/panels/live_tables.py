"""The live panel's numbers as HTML. Each table is as tall without numbers as with them."""

from collections.abc import Sequence
from html import escape

import pandas as pd

from lesion.core.inspect.trials import inputs_of
from lesion.core.stages.settings import Settings
from lesion.core.stats.claims import CONTROL_NAMES, amount
from lesion.ui.widgets.text import token

_TOKENS = 5
_BLANK = ['<span class="big blank">–</span>'] * 3


def _row(name: str, cells: Sequence[str], attributes: str = "") -> str:
    return f"<tr{attributes}><th>{name}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"


def _percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def _answer(preview: pd.DataFrame | None, settings: Settings) -> list[str]:
    first = None if preview is None else preview.drop_duplicates("condition")
    cells = _BLANK
    if first is not None:
        cells = [
            f'<span class="big">{escape(_percent(share))}</span>' for share in first["answer_probability"]
        ]
    rows = [_row("Answer's<br>probability", cells, ' id="live-preview"' if first is not None else "")]
    if (metric := getattr(settings, "metric", "logit")) != "logit":
        values = ["–"] * 3
        if first is not None and first["metric"].notna().all():
            values = [f"{value:.2f}".replace("-", "−") for value in first["metric"]]
        rows.append(_row(f"<small>{escape(metric[:14])}</small>", values, ' id="live-metric"'))
    return rows


def _accuracy(accuracy: pd.DataFrame | None, inputs: Sequence[str], done: bool) -> list[str]:
    rows = []
    for name in inputs:
        cells = [f"{cell}<br><small>&nbsp;</small>" for cell in _BLANK]
        if accuracy is not None:
            cells = [
                f'<span class="big">{row["accuracy"]:.0%}</span><br>'
                f"<small>{100 * row['low']:.0f} to {100 * row['high']:.0f}</small>"
                for _, row in accuracy[accuracy["input"] == name].iterrows()
            ]
        heading = "Accuracy" if name == "prompt" else f"Accuracy,<br>{name} input"
        marks = f' class="accuracy" data-input="{name}"'
        rows.append(
            _row(heading, cells, marks + (' id="live-accuracy"' if done and name == inputs[0] else ""))
        )
    return rows


def _difference(accuracy: pd.DataFrame | None, name: str, control: str, doing: str, held_out: bool) -> str:
    """The paired difference from the one draw of the control, and what it rests on."""
    if accuracy is None:
        return escape(doing)
    row = accuracy[(accuracy["input"] == name) & (accuracy["condition"] == "ablated")].iloc[0]
    apart = amount(row["difference"], row["difference_low"], row["difference_high"], "accuracy")
    on = "" if name == "prompt" else f" on {name} input"
    basis = f"{row['n']} {'held-out samples' if held_out else 'samples, none held out'}"
    return (
        f"<b>{apart}</b>{on} against one {CONTROL_NAMES[control]} set. "
        f"{basis}{' so far…' if doing else '; 95% intervals.'}"
    )


def numbers(
    columns: Sequence[str],
    settings: Settings,
    preview: pd.DataFrame | None,
    accuracy: pd.DataFrame | None,
    doing: str,
    held_out: bool,
) -> str:
    """One sample's answer, and accuracy over all of them. `doing` says what is unfinished."""
    inputs = inputs_of(settings)
    head = "".join(f"<th>{escape(name)}</th>" for name in ("", *columns))
    rows = [*_answer(preview, settings), *_accuracy(accuracy, inputs, accuracy is not None and not doing)]
    return (
        f'<table class="live"><thead><tr>{head}</tr></thead><tbody>{"".join(rows)}</tbody></table>'
        f'<p class="status" id="live-difference">{_difference(accuracy, inputs[0], columns[-1], doing, held_out)}</p>'
    )


def tokens(preview: pd.DataFrame | None) -> str:
    """The likeliest next tokens under each condition. Those that begin a right answer are outlined."""
    grid = [[""] * 3 for _ in range(_TOKENS)]
    if preview is not None:
        for column, (_, rows) in enumerate(preview.groupby("condition", sort=False)):
            for rank, row in enumerate(rows.to_dict("records")):
                share = f"<small>{row['probability']:.0%}</small>"
                grid[rank][column] = f"{share} {token(row['token'], row['begins_answer'])}"
    names = ["Next token", *[""] * (_TOKENS - 1)]
    return f'<table class="live" id="live-tokens"><tbody>{"".join(map(_row, names, grid))}</tbody></table>'


def verdict(sentences: str) -> str:
    return f'<div id="live-test"><p>{escape(sentences)}</p></div>'
