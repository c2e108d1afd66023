"""Listing, opening, renaming, deleting, exporting and importing runs, and testing saved sets."""

import io
import json
from functools import partial
from typing import Any

import pandas as pd
import streamlit as st

from lesion.core.export import archive
from lesion.core.export.report import report
from lesion.core.model.names import same_model
from lesion.core.requests.request import Request
from lesion.core.runs import sets, space
from lesion.core.runs.run import MEND, Run, model_of
from lesion.core.runs.store import is_example
from lesion.core.stages.sentences import change_in_words
from lesion.core.tasks.registry import TASKS
from lesion.ui.panels import labels, set_test
from lesion.ui.panels.results import Results
from lesion.ui.state import choices, kept, resources, session
from lesion.ui.state.view import View
from lesion.ui.widgets import controls
from lesion.ui.widgets.text import explained, plain


def _delete(run_id: str, title: str, view: View) -> View:
    """Whatever leaned on the run is spelt out first, so that the user keeps it."""
    if view.run == run_id:
        view = choices.spelt_out(view)
    if view.ranking == run_id:
        view = view.with_change(view.change)
    resources.store().delete(run_id)
    session.session().tell(f"Deleted “{title}” ({run_id}).")
    return view.replace(selected="", data="" if view.data == run_id else view.data)


def _rename(run_id: str, view: View, title: str) -> View:
    resources.store().rename(run_id, title)
    session.session().tell(f"Renamed to “{title.strip()}”.")
    return view


def _downloads(run: Run) -> None:
    for label, file, make, help in (
        (
            "Report",
            f"{run.id}.html",
            lambda: report(run),
            "Every figure and a methods paragraph, in one offline page.",
        ),
        (
            "Archive",
            f"{run.id}.zip",
            lambda: archive.pack(run),
            "To import on another machine, which needs no model.",
        ),
        (
            "run.json",
            "run.json",
            lambda: json.dumps(run.record, indent=1),
            "The settings from which the command line can make this run again.",
        ),
    ):
        st.download_button(label, make, file, help=help, on_click="ignore", icon=":material/download:")
    for stage in TASKS[run.study].steps:
        for file, write in stage.files.items() if stage.made(run) else ():
            st.download_button(file, partial(write, run), file, on_click="ignore", icon=":material/download:")


def _actions(run: Run) -> None:
    """Draw a run's buttons.

    Each key names the run, so that a click cannot reach another after this one is deleted.
    """
    own = next((other for other in resources.runs() if other.id == run.id and not is_example(other)), None)
    with st.container(horizontal=True, key=f"actions-{run.id}"):
        opening = session.going(choices.page_of(run), partial(choices.open_run, run))
        controls.button("Open", opening, type="primary", key=f"open-{run.id}")
        _downloads(run)
        with st.popover("Rename", disabled=own is None, key=f"rename-{run.id}"):
            controls.text("Title", f"title-{run.id}", run.title, partial(_rename, run.id), width=360)
        with st.popover("Delete", disabled=own is None, key=f"confirm-{run.id}"):
            st.markdown(plain(f"Delete the tables of “{run.title}” ({run.id})?"))
            controls.button("Delete this run", partial(_delete, run.id, run.title), key=f"delete-{run.id}")
        labels.copy(partial(Request.of_run, run), f"copy-{run.id}")


def _row(run: Run) -> dict[str, str]:
    record = run.record
    return {
        "title": run.title,
        "settings": labels.settings_words(resources.settings_of(run), record["model"]["name"]),
        "precision": record["model"]["precision"],
        "made (UTC)": "stored example" if is_example(run) else record["created"][:16].replace("T", " "),
        "id": run.id,
        "stages": ", ".join(record["stages"]),
    }


def _choose(label: str, field: str, stored: dict[str, Run], chosen: str) -> Run:
    names = {run_id: labels.run_name(run) for run_id, run in stored.items()}
    return stored[controls.select(label, field, names, chosen)]


def runs() -> None:
    stored, view = resources.distinct_runs(), session.view()
    if not stored:
        st.info("There are no runs yet. Open a study to make one, or import one below.")
        return
    st.dataframe(pd.DataFrame(map(_row, resources.runs())), hide_index=True)
    _actions(_choose("Run", "selected", stored, view.selected or view.run))


def _import(view: View, upload: Any) -> View:
    run = archive.unpack(io.BytesIO(upload.getvalue()), resources.store())
    session.session().tell(f"Imported “{run.title}” ({run.id}). It is selected above.")
    return view.replace(selected=run.id)


def importer() -> None:
    st.header("Import a run")
    controls.upload("A run.zip from an export, or from the Archive button", "archive", _import, type="zip")


def _free(view: View) -> View:
    session.session().tell(
        f"Freed {space.readable(space.free(resources.store()))}. Every run and set is kept."
    )
    return view


def _forget(view: View) -> View:
    kept.forget(resources.store())
    session.session().tell("Deleted the uploads. Every run keeps its own rows.")
    return view.replace(uploads={})


def _delete_damaged(run_id: str, view: View) -> View:
    resources.store().delete(run_id)
    session.session().tell(f"Deleted the damaged run {run_id}.")
    return view


def storage() -> None:
    st.header("The store")
    with st.container(horizontal=True, vertical_alignment="center"):
        st.caption(plain(str(space.usage(resources.store()))))
        with st.popover("Free space", key="confirm-free"):
            st.markdown(
                "Lesion keeps partial results, called shards, so that it need not compute them twice. Deleting "
                "them loses no run."
            )
            controls.button("Delete the shards", _free, key="free")
            if uploads := kept.files(resources.store()):
                st.markdown(
                    f"It also keeps {space.readable(space.bytes_in(uploads))} of files, templates and long texts that "
                    "you gave it, so that a reload or a link brings them back."
                )
                controls.button("Delete the uploads", _forget, key="forget")
    for run_id, files in resources.store().damaged().items():
        with st.container(horizontal=True, vertical_alignment="center"):
            st.warning(plain(f"The run {run_id} has damaged files: {', '.join(files[:4])}. {MEND}"))
            with st.popover("Delete it", key=f"confirm-damaged-{run_id}"):
                controls.button(
                    f"Delete {run_id}", partial(_delete_damaged, run_id), key=f"delete-damaged-{run_id}"
                )


def _delete_set(named: sets.NamedSet, view: View) -> View:
    sets.delete(resources.store(), named.name)
    session.session().tell(f"Deleted the set “{named.name}”: {change_in_words(named.change)}.")
    return view.replace(named="")


def saved_sets() -> None:
    st.header("Test a saved set on other data")
    saved, view = {named.name: named for named in sets.saved(resources.store())}, session.view()
    if not saved:
        st.caption("Switch some units off in the panel, and save them under Sets.")
        return
    named = saved[controls.select("Set", "named", list(saved), view.named)]
    with st.container(horizontal=True, vertical_alignment="center"):
        st.caption(plain(f"{named.model}: {change_in_words(named.change)}. {named.note}"))
        with st.popover("Delete the set", type="tertiary", key=f"confirm-set-{named.name}"):
            label = plain(f"Delete “{named.name}”")
            controls.button(label, partial(_delete_set, named), key=f"delete-set-{named.name}")
    others = {
        run_id: run
        for run_id, run in resources.distinct_runs().items()
        if same_model(model_of(run).name, named.model)
        and TASKS[run.study].tests_sets
        and not resources.settings_of(run).units
    }
    if not others:
        st.caption("Run a study on that model, and its samples can be chosen here.")
        return
    run = _choose("On the samples of", "tested_on", others, view.tested_on)
    with explained():
        stored = resources.settings_of(run)
        settings = stored.changed(**named.settings_among(stored.options()))
        request = Request(settings, model_of(run, view.device))
        set_test.draw(Results(request, ["set"], examples=False), "Test the set")
