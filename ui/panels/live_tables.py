"""The live panel's numbers as HTML. Each table is as tall without numbers as with them."""

from collections.abc import Sequence
from html import escape

import numpy as np
import pandas as pd

from lesion.core.experiments.measurements import Measurements
from lesion.core.inspect.toggles import Tried
from lesion.core.stages.sentences import counted, signed
from lesion.core.stages.settings import Settings
from lesion.ui.widgets.text import members_named, token

_TOKENS = 3
_BLANK = ['<span class="big blank">–</span>'] * 3


def _row(name: str, cells: Sequence[str], attributes: str = "") -> str:
    return f"<tr{attributes}><th>{name}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"


def _percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def _drawn(measured: Measurements, score: str) -> np.ndarray:
    """One score as samples × the control's draws."""
    return np.asarray(measured.scores[score][:, [arm.is_control for arm in measured.arms]], float)


def _answer(
    preview: pd.DataFrame | None, tried: Tried | None, shown: tuple[int, str], metric: str
) -> list[str]:
    first, cells = None if preview is None else preview.drop_duplicates("condition"), list(_BLANK)
    if first is not None:
        shares = list(first["answer_probability"])
        if tried and (drawn := _drawn(tried.results[shown[1]], "logprob")).size:
            shares.append(np.median(np.exp(drawn[shown[0]])))
        cells[: len(shares)] = [f'<span class="big">{escape(_percent(share))}</span>' for share in shares]
    rows = [_row("Answer's<br>probability", cells, ' id="live-preview"' if first is not None else "")]
    if metric not in ("", "logit"):
        values = ["–"] * 2
        if first is not None and first["metric"].notna().all():
            values = [signed(value) for value in first["metric"]]
        rows.append(_row(f"<small>{escape(metric[:14])}</small>", [*values, ""], ' id="live-metric"'))
    return rows


def _accuracy(tried: Tried | None, inputs: Sequence[str]) -> list[str]:
    rows = []
    for name in inputs:
        cells = [f"{cell}<br><small>&nbsp;</small>" for cell in _BLANK]
        if tried:
            measured = tried.results[name]
            shown = [
                (row["accuracy"], f"{100 * row['low']:.0f}–{row['high']:.0%}")
                for _, row in measured.accuracy()[:2].iterrows()
            ]
            if (drawn := _drawn(measured, "correct")).size:
                shown.append((np.median(drawn.mean(axis=0)), f"median of {drawn.shape[1]}"))
            cells[: len(shown)] = [
                f'<span class="big">{big:.0%}</span><br><small>{small}</small>' for big, small in shown
            ]
        heading = "Accuracy" if len(inputs) == 1 else f"Accuracy,<br>{name} input"
        done = tried is not None and tried.progress == 1 and name == inputs[0]
        rows.append(
            _row(
                heading,
                cells,
                f' class="accuracy" data-input="{name}"' + (' id="live-accuracy"' if done else ""),
            )
        )
    return rows


def _dots(measured: Measurements | None) -> str:
    """Each draw's change of log-probability as a dot on a line, with the chosen set's. A dot names its units."""
    if measured is None:
        return '<div class="draws"></div>'
    arms = measured.arms[1:]
    changes = measured.scores["logprob"][:, 1:].mean(axis=0) - measured.intact["logprob"].mean()
    low, high = min(changes.min(), -0.05), max(changes.max(), 0.05)
    marks = [f'<b style="left:{-low / (high - low):.1%}"></b>']
    for arm, change, accuracy in zip(
        arms, changes, measured.scores["correct"][:, 1:].mean(axis=0), strict=True
    ):
        title = escape(
            f"{members_named(arm.change, 20)}: {signed(change, '+.2f')} nats, accuracy {accuracy:.0%}"
        )
        style = f"left:{(change - low) / (high - low):.1%}"
        marks.append(
            f'<i class="{"drawn" if arm.is_control else "own"}" style="{style}" title="{title}"></i>'
        )
    ends = [f"<small>{signed(end, '+.2f')}{unit}</small>" for end, unit in ((low, ""), (high, " nats"))]
    return f'<div class="draws" id="live-draws">{ends[0]}<span>{"".join(marks)}</span>{ends[1]}</div>'


def _status(tried: Tried | None, settings: Settings, doing: str) -> str:
    """Return the verdict in a few words. Until there is one, only count the answers that flip, and say on what."""
    if tried is None:
        return escape(doing)
    if tried.verdict:
        return f"<b>It {escape(tried.verdict.does)}.</b> The whole verdict is below."
    measured = tried.results[settings.inputs[0]]
    count, held_out = len(measured.samples), all(sample.role == "evaluate" for sample in measured.samples)
    basis = counted(tried.total, f"held-out {settings.noun}" if held_out else settings.noun)
    basis = f"the first {count:,} of {basis}" if count < tried.total else basis
    if tried.progress < 1:
        return f"On {basis} so far…"
    gained = measured.scores["correct"][:, 1].astype(int) - measured.intact["correct"]
    waiting = " Drawing other sets…" if doing and not _drawn(measured, "logprob").size else ""
    return (
        f"On {basis}, {(gained < 0).sum():,} turned wrong and {(gained > 0).sum():,} turned right.{waiting}"
    )


def numbers(
    model: str,
    columns: Sequence[str],
    settings: Settings,
    shown: tuple[int, str],
    preview: pd.DataFrame | None,
    tried: Tried | None,
    doing: str,
) -> str:
    """One sample's answer, accuracy over all of them, and the control's draws. `doing` says what is unfinished."""
    head = "".join(f"<th>{escape(name)}</th>" for name in ("", *columns))
    rows = [*_answer(preview, tried, shown, settings.metric_name), *_accuracy(tried, settings.inputs)]
    return (
        f'<p class="model" id="live-model">Measured on {escape(model)}</p>'
        f'<table class="live"><thead><tr>{head}</tr></thead><tbody>{"".join(rows)}</tbody></table>'
        f"{_dots(tried.results[settings.inputs[0]] if tried else None)}"
        f'<p class="status" id="live-difference">{_status(tried, settings, doing)}</p>'
    )


def tokens(preview: pd.DataFrame | None) -> str:
    """The likeliest next tokens under each condition. Those that begin a right answer are outlined."""
    grid = [[""] * 2 for _ in range(_TOKENS)]
    if preview is not None:
        for column, (_, rows) in enumerate(preview.groupby("condition", sort=False)):
            for rank, row in enumerate(rows[:_TOKENS].to_dict("records")):
                share = f"<small>{row['probability']:.0%}</small>"
                grid[rank][column] = f"{share} {token(row['token'], row['begins_answer'])}"
    names = ["Next token", *[""] * (_TOKENS - 1)]
    return f'<table class="live" id="live-tokens"><tbody>{"".join(map(_row, names, grid))}</tbody></table>'
