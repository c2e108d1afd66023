"""The live panel of a habit: a held-out prompt's reply with and without the change, and the habit's rate under it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, cast

import streamlit as st

from lesion.core.data.reading.texts import Text
from lesion.core.methods import routines
from lesion.core.methods.habit_matching import Reply
from lesion.core.model.changes import INTACT, Change
from lesion.core.model.spec import ModelSpec
from lesion.core.runs import directions
from lesion.core.runs.run import Run
from lesion.core.runs.store import Store
from lesion.core.stages.sentences import counted
from lesion.core.tasks.registry import TASKS
from lesion.core.tasks.replies.prompts import query_of
from lesion.core.tasks.replies.settings import ReplySettings
from lesion.ui import work
from lesion.ui.jobs.models import Models
from lesion.ui.panels import ablations
from lesion.ui.panels.habits import marked
from lesion.ui.panels.results import Results
from lesion.ui.state import changing, choices, resources, session
from lesion.ui.state.view import View
from lesion.ui.widgets import controls, text

_WORK = ("preview", "test")
#: The panel has this many of the held-out prompts.
_MOST = 32


def _written(
    models: Models,
    store: Store,
    spec: ModelSpec,
    settings: ReplySettings,
    prompts: Sequence[Text],
    changes: Sequence[Change],
    until_habit: bool,
) -> Iterator[list[Reply]]:
    """Yield the replies to each prompt under each change, a token further each time."""
    model = models.get(spec)
    tokens, find = (
        model.tokens.framed(**settings.framing),
        partial(directions.find, store, model.info.identity),
    )
    asked = [
        (query_of(tokens, prompt), change.with_directions(find)) for prompt in prompts for change in changes
    ]
    until = settings.habit if until_habit else None
    for written in routines.habits.growing_replies(
        model, asked, settings.reply_tokens, until, settings.temperature, settings.seed
    ):
        yield [Reply.of(tokens, ids) for ids in written]


def _shown(settings: ReplySettings, title: str, reply: Reply | None, writing: bool) -> str:
    if reply is None:
        return f"<div><b>{title}</b></div>"
    span = None if settings.function else settings.habit.span(reply.text)
    return f"<div><b>{title}</b>{marked(reply.text, span, '' if reply.finished else ' ▍' if writing else '…')}</div>"


def _count(
    run: Run, settings: ReplySettings, before: int, prompts: Sequence[Text], write: Any, key: Any
) -> None:
    """Draw the button that counts the habit under the change, or the count."""
    tab, spec = session.session(), choices.live_spec(session.view())

    def ask(view: View) -> View:
        tab.tested = key
        return view

    if tab.tested != key:
        work.drop("test")
        label = f"Count the habit in {len(prompts)} held-out replies"
        controls.button(label, ask, key="count-habit", disabled=write is None, width="stretch")
        return
    job = work.run_in_background("test", spec, key, write, "preview", pace=2)
    if job.error:
        work.failed(job, "test")
    elif job.active:
        st.progress(
            max((len(reply.ids) for reply in job.value or ()), default=0) / settings.reply_tokens, "Writing…"
        )
    else:
        count = sum(settings.habit.span(reply.text) is not None for reply in job.value)
        said = (
            f"With this change, {count} of {len(prompts)} held-out replies have the habit, against {before} in the "
            "run's intact model."
        )
        text.evidence([said, "That count has no controls, and does not check the replies for damage."])


def _replies(results: Results, run: Run, change: Change) -> None:
    view, settings = session.view(), cast(ReplySettings, results.settings)
    rows, distinct = (
        results.tables["samples"].query("role == 'test'")[:_MOST],
        list(dict.fromkeys(settings.texts)),
    )
    prompts, spec = [distinct[number] for number in rows["sample"]], choices.live_spec(view)
    names = {n: f"{n + 1}. {prompt.text[:200]}" for n, prompt in enumerate(prompts)}
    place = controls.select("Held-out prompt", "sample", names, view.sample, label_visibility="collapsed")
    needs_samples = change.takes_values or change.named_positions
    ready = not change.is_empty and not needs_samples and work.allowed(spec)
    write = partial(_written, resources.models(), resources.store(), spec, settings)
    if ready:
        job = work.run_in_background(
            "preview",
            spec,
            (run.id, change, place),
            partial(write, [prompts[place]], [change, INTACT], False),
            pace=0.4,
        )
        if job.error:
            work.failed(job, *_WORK)
            return
        changed, intact = job.value or (None, None)
        title = "With the change" if changed else work.doing(spec, "Writing")
        boxes = _shown(settings, title, changed, job.active) + _shown(settings, "Intact", intact, job.active)
    else:
        work.drop(*_WORK)
        row = rows.iloc[place]
        span = (row["start"], row["end"]) if row["matched"] else None
        boxes = f"<div><b>Intact</b>{marked(row['text'], span, '' if row['finished'] else '…')}</div>"
    st.html(f'<div id="live-replies" class="habit">{boxes}</div>')
    if needs_samples:
        st.info(
            "This change takes means or positions from another task's samples, which replies do not have."
        )
        controls.button("Zero these units everywhere", lambda view: view.with_change(INTACT.of(change.units)))
    elif not settings.function:
        counting = partial(write, prompts, [change], True) if ready else None
        _count(run, settings, int(rows["matched"].sum()), prompts, counting, (run.id, spec, change, ready))
    if sentence := work.beside(run, spec):
        st.caption(sentence)


def panel(results: Results) -> None:
    run, view = results.run, session.view()
    if run is None or "samples" not in run:
        work.drop(*_WORK)
        ablations.panel()
        return
    change, spec, (kind, count) = (
        changing.current(view),
        choices.live_spec(view),
        TASKS[run.study].chosen(run),
    )
    if change.is_empty and count:
        ablations.header("")
        agree = work.agreeing(spec.name)
        label = f"Switch off the {counted(count, kind)} ({work.loading_cost(spec.name, spec.revision)})"
        with st.container(key="ask"):
            controls.button(
                label, lambda view: agree(changing.with_top(view, run.id, kind, count)), type="primary"
            )
    elif change.is_empty or work.allowed(spec):
        ablations.header(
            "Name a unit, to see the reply without it." if change.is_empty else ablations.in_words(change)
        )
    else:
        ablations.header("")
        with st.container(key="ask"):
            work.may_load(spec, "See the reply")
    if count:
        ablations.top_slider(run, kind)
    ablations.by_name_and_scale()
    _replies(results, run, change)
    with st.container(horizontal=True, gap="xsmall"):
        ablations.more(sliders=True)
