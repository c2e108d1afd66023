"""Every page in each of its states, without a browser."""

import gc
import re
import shutil
import subprocess
import sys
import threading
import weakref
from types import SimpleNamespace

import pytest
import tiny
from driving import captions, enter, errors, every_word, field, markup, opened, press, settle, shown, sound
from streamlit.runtime.scriptrunner_utils.script_requests import RerunData, ScriptRequests

from lesion.core import run_arithmetic
from lesion.core.charts import tokens
from lesion.core.charts.catalogue import catalogue
from lesion.core.model.spec import ModelSpec
from lesion.core.model.units import parse_units
from lesion.core.runs import runner, sets
from lesion.core.runs.store import PACKAGE, Store
from lesion.core.tasks.registry import TASKS
from lesion.ui import navigation
from lesion.ui.jobs.job import Job
from lesion.ui.jobs.models import Models
from lesion.ui.jobs.studies import StudyJob
from lesion.ui.panels import explanation, live
from lesion.ui.state import fields, resources, session
from lesion.ui.widgets import bridge, controls, figures

pytestmark = pytest.mark.slow


#: A flag, a setting by its field or as a keyword, or a commit.
_FIELDS = "|".join(name for name in fields.OPTIONS if "_" in name)
_COMMITS = r"\b(?:bc1a159|a212b1c|7d3d3a7)"
INTERNAL = rf"(?<![\w-])--[a-z][\w-]*|\b(?:{_FIELDS})\b(?!\.csv|\.pdf|\.svg|\.png|\.one)|‹\w+|{_COMMITS}"
STUDY_PAGES = [
    (study, page.name)
    for study, task in TASKS.items()
    for page in navigation.PAGES.values()
    if (set(page.stages) & set(task.stages)) - {"set"} and task.tests_sets
]


@pytest.mark.parametrize(("study", "page"), STUDY_PAGES)
def test_a_stored_run_opens_with_its_answer_and_charts_and_no_model(stocked, study, page, monkeypatch):
    monkeypatch.delattr(Models, "load")
    app = opened(page, run=stocked[study].id, off="1.2", unit="1.2")
    assert 'class="finding"' in shown(app) and "Your run" in shown(app)
    assert app.get("vega_lite_chart") and "<b>answer</b>" in shown(app) and "<abbr" in markup(app)
    assert not app.error
    assert not re.findall(rf"{INTERNAL}|\b1 (?:units|heads|pairs)", every_word(app))


@pytest.mark.parametrize("page", ["Runs", "Own_data", "Playground", "Test"])
def test_older_runs_and_the_settings_are_worded_without_flags_fields_or_commits(
    stocked, store, fixtures, page
):
    shutil.copytree(fixtures / "store-format-1" / "runs", store / "runs", dirs_exist_ok=True)
    oldest = next((fixtures / "store-format-1" / "runs").glob("arithmetic-*")).name
    app = opened(page, run=oldest, compared=f"{oldest},{stocked['arithmetic'].id}")
    said = every_word(press(press(app, "Settings"), "More settings"))
    assert "Steps of the circuit search" in said or page == "Own_data"
    assert not re.findall(rf"{INTERNAL}|\b[Oo]n (?:the app's |the )?{page.replace('_', ' ')}\b", said)


def test_every_file_in_pages_is_in_the_navigation_and_every_figure_on_a_page():
    sources = {path.stem: path.read_text(encoding="utf-8") for path in (PACKAGE / "pages").glob("*.py")}
    assert set(sources) == set(navigation.PAGES) - {"app"}
    sections = [section for page in navigation.PAGES.values() for section in page.sections]
    named = {name for section in sections for name in (*section.figures, *dict(section.folded).values())}
    assert {*catalogue("typos"), *catalogue("pairs"), *catalogue("direction")} - named == {
        "edges",
        "imported_edges",
    }  # drawn to be clicked
    stages = {name for task in TASKS.values() for name in task.stages}
    assert stages - {section.stage for section in sections} == {"samples", *explanation.STAGES}


@pytest.mark.parametrize("page", ["Unit", "Circuit", "Transfer"])
@pytest.mark.parametrize("study", ["typos", "pairs"])
def test_a_page_of_which_a_task_has_no_section_keeps_the_task_and_says_something(stocked, study, page):
    app = opened(page, run=stocked[study].id)
    assert not app.error and dict(app.query_params) == {"run": stocked[study].id}
    assert app.info or 'class="finding"' in shown(app)


@pytest.mark.parametrize("page", navigation.PAGES)
def test_with_nothing_stored_no_page_fails_or_starts_work(trained, page):
    app = opened(page, model=trained)
    assert not app.error
    assert not resources.jobs()
    assert resources.models().held(ModelSpec(trained)) is None


def test_the_first_page_shows_the_examples_without_importing_torch():
    script = f"""
import sys
from streamlit.testing.v1 import AppTest
app = AppTest.from_file({str(PACKAGE / "app.py")!r}, default_timeout=120).run()
assert not app.exception and len(app.get("vega_lite_chart")) == 2
assert sum("Stored example" in element.proto.body for element in app.get("html")) == 3
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_card_on_typo_neurons_switches_neurons_off(as_examples, trained):
    app = settle(sound(opened("app", model=trained).button(key="ablate-typos").click().run()))
    assert {unit.kind for unit in app.session_state["lesion"].view.active} == {"neuron"}


def test_a_job_can_be_cancelled_and_resumed_and_hides_no_example(trained, as_examples, monkeypatch):
    compute, reached, go_on = runner.compute, threading.Event(), threading.Event()

    def held_up(model, routine, arguments):
        if routine.__name__ == "activation_sums":
            reached.set()
            go_on.wait()
        return compute(model, routine, arguments)

    monkeypatch.setattr(runner, "compute", held_up)
    app = press(opened("Find", model=trained, samples=12), "Run it yourself")
    assert reached.wait(120)
    assert "So far:" in shown(sound(app.run()))
    press(app, "Cancel")
    go_on.set()
    assert "cancelled" in captions(settle(app))
    assert "Stored example" in shown(app) and "measured on 12 pairs" in shown(app)
    assert "measured on 6 pairs" in shown(settle(press(app, "Go on with the run")))
    assert "Your run</b>" in shown(app) and "cancelled" not in captions(app)
    assert any(button.label.startswith("Run the rest of the study") for button in app.button)


@pytest.mark.parametrize("task", ["arithmetic", "typos"])
def test_a_first_look_is_drawn_before_anything_is_stored(trained, monkeypatch, task):
    partial, reached, go_on = StudyJob.partial, threading.Event(), threading.Event()
    monkeypatch.setattr(StudyJob, "partial", lambda *given: partial(*given) or reached.set() or go_on.wait())
    monkeypatch.setattr("lesion.core.tasks.typos.build.starter_words", lambda: tiny.WORDS)
    app = press(opened("Find", task=task, model=trained, samples=12, off="1.2", unit="1.2"), "Run this page")
    try:
        assert reached.wait(120)
        assert re.search("(?s)So far: .*measured on 4 ", shown(sound(app.run()))) and app.get(
            "vega_lite_chart"
        )
    finally:
        go_on.set()
    assert "So far" not in shown(settle(app)) and not app.error


@pytest.mark.thorough
def test_a_run_on_ray_workers_from_the_app(trained):
    app = settle(press(opened("Find", model=trained, samples=12, workers=1), "Run this page"))
    assert "measured on 6 pairs" in shown(app), errors(app)
    assert resources.models().held(ModelSpec(trained)) is None


def test_failures_are_sentences(folder_of, tmp_path):
    app = settle(press(opened("Find", model=folder_of("llama")), "Run this page"))
    assert "Too few samples" in errors(app)
    assert not app.get("vega_lite_chart")
    assert "has no config.json" in errors(opened("Find", task="typos", model=tmp_path))
    assert "no slot" in opened("Find", task="typos", prompt="no slot").warning[0].value


def test_ablations_are_a_top_k_with_hand_toggles_and_follow_the_user(stocked):
    run = stocked["typos"]
    app = opened("Find", task="typos", run=run.id)
    settle(field(app.slider, "Top neurons").set_value(12).run())
    stored = (
        run["ablation"].query("units == 'neurons' and choice == 'top' and input == 'typo'")["accuracy"].item()
    )
    tried = app.session_state["lesion"].work["accuracy"].value
    assert tried.results["typo"].accuracy()["accuracy"][1] == stored
    top = run["neurons"].nlargest(1, "delta").iloc[0]
    strongest = f"n{top['layer']}.{top['neuron']}"
    settle(field(app.text_input, "Toggle by name").set_value(f"1.2, {strongest}").run())
    assert {"neurons": "12", "off": "1.2", "on": strongest, "ranking": run.id}.items() <= dict(
        app.query_params
    ).items()
    assert "12 units off" in shown(settle(app.switch_page("pages/Test.py").run()))
    settle(field(press(app, "Compensation neurons").number_input, "Scale them by").set_value(2).run())
    assert "by 2 at every position" in shown(app)


def test_a_quick_verdict_comes_unasked_and_a_slow_one_waits_for_its_button(stocked, monkeypatch):
    app = opened("Find", run=stocked["arithmetic"].id)
    assert 'id="live-test"' in shown(settle(field(app.text_input, "Toggle by name").set_value("1.2").run()))
    monkeypatch.setattr(live, "_UNASKED_SECONDS", 0)
    settle(field(app.text_input, "Toggle by name").set_value("2.1").run())
    assert 'id="live-test"' not in shown(app) and "median of 3" in shown(app)
    assert 'id="live-test"' in shown(settle(press(app, "Test against all other sets")))


@pytest.mark.parametrize(
    ("study", "page", "unit", "sign"),
    [
        ("typos", "Unit", "n1.3", "excites it most"),
        ("typos", "Find", "1.3", "same word"),
        ("arithmetic", "Find", "0.3", "copies what"),
        ("arithmetic", "Unit", "n1.3", "Its activation"),
        ("pairs", "Find", "1.3", "Its attention from the last position"),
    ],
)
def test_any_units_details(stocked, study, page, unit, sign):
    app = opened(page, run=stocked[study].id)
    assert sign in captions(settle(field(app.text_input, "Toggle by name").set_value(unit).run()))


def test_a_heads_charts_are_built_once_and_each_head_has_its_own(stocked, monkeypatch):
    built, last_rows = [], tokens.last_rows
    monkeypatch.setattr(
        tokens, "last_rows", lambda table, title: built.append(title) or last_rows(table, title)
    )
    figures.built_once.clear()
    app = opened("Find", run=stocked["arithmetic"].id)
    for head in ("0.3", "1.2"):
        settle(settle(field(app.text_input, "Toggle by name").set_value(head).run()).run())
        title = f"Where head {head} looks from the last position"
        assert built.count(title) == 1
        assert any(title in chart.proto.spec for chart in app.get("vega_lite_chart"))


def test_the_playgrounds_views(trained):
    app = settle(press(opened("Playground", model=trained, off="1.2", show="tokens"), "Load the model"))
    settle(field(app.text_area, "Prompt").set_value("Pay $4 for <b>a_b</b> and 3").run())
    assert "the answer has" not in shown(app)  # the opening example's answer is not this prompt's
    field(app.text_area, "Second prompt").set_value("Pay 5").run()
    settle(field(app.text_input, "Answer").set_value("7").run())
    assert shown(app).count("the answer has") == 2
    assert "<b>a_b" not in shown(app)
    for view in ("reply", "lens", "attention", "neuron", "patching", "changes"):
        settle(app.segmented_control[0].set_value(view).run())
        assert app.get("vega_lite_chart") or view in ("reply", "neuron")
        assert not app.error
    assert "one token has nothing to attend to" in errors(enter(app, "text_area", "Prompt", "3"))
    assert "reads at most" in errors(enter(app, "text_area", "Prompt", "a " * 3000))
    assert "reads at most" in errors(settle(app.segmented_control[0].set_value("reply").run()))


def test_a_template_is_previewed_checked_and_run(trained):
    app = opened("Own_data", model=trained, source="template")
    assert len(app.dataframe[0].value) == 64
    assert "of the first 32 rows" in shown(settle(press(app, "Check with the model")))
    press(settle(press(app, "Run (")), "Open the results")
    assert app.title[0].value == "Which units do the job?"
    assert "The model gets 0 of 64 prompts right" in shown(app) and "no unit is said to do the job" in shown(
        app
    )
    assert "32 samples" in str(app.get("vega_lite_chart")[0].proto)


def test_runs_are_compared_and_a_set_is_tested_on_another_runs_samples(stocked, trained):
    other = run_arithmetic(trained, samples=24, estimate=True, stages=["patch"])
    app = opened(
        "Runs", compared=",".join(run.id for run in (stocked["arithmetic"], other, stocked["typos"]))
    )
    assert "in common" in shown(app) and "between the two runs" in shown(app)
    assert "“Estimate weak heads (faster)” (off and on)" in shown(app)
    assert not app.error
    app = opened("Find", run=stocked["arithmetic"].id, off="1.2,2.1")
    sound(field(app.text_input, "Save this change as").set_value("*mine*").run())
    assert sets.find(Store(), "*mine*").change.units == parse_units("1.2,2.1")
    app = settle(press(opened("Transfer"), "Test the set"))
    assert "Switching off heads 1.2 and 2.1 at every position" in shown(app) and "the set “*mine*”" in shown(
        app
    )


def test_changing_model_frees_the_old_one_and_sweeps_keep_nothing(folder_of):
    import torch

    from lesion.core.methods.patching import patch_to_logits
    from lesion.core.model.answers import Pair

    def tensors():
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    models, counts = Models(Store), []
    for sweep in range(30):
        patch_to_logits(
            models.get(ModelSpec(folder_of("llama"))), [Pair((1, 2, 3), (4, 5, 3), (6,))], exact=3
        )
        counts += [tensors()] if sweep in (0, 29) else []
    assert counts[1] <= counts[0]
    nets = [
        weakref.ref(models.get(ModelSpec(folder_of(family))).net)
        for family in ("llama", "gpt2", "phi", "qwen2")
    ]
    assert [net() is None for net in nets] == [True, True, True, False]


def test_a_widget_that_reports_its_old_value_after_it_was_replaced_moves_nothing(monkeypatch):
    tab, state = session.Session(), {}
    monkeypatch.setattr(session, "session", lambda: tab)
    monkeypatch.setattr(controls.st, "session_state", state)
    old = controls._bound("sample", 5, None)
    state[old["key"]] = 5
    old["on_change"]()  # its own value, again
    new = controls._bound("sample", 0, None)  # as after Clear
    state[old["key"]] = 7
    old["on_change"]()
    assert tab.view.sample == 0
    state[new["key"]] = 3
    new["on_change"]()
    assert tab.view.sample == 3


def test_a_job_that_ends_just_before_it_is_watched_leaves_no_page_waiting():
    tab, running, ended = session.Session(), Job(), Job()
    ended.finished.set()
    for job in (running, ended):
        tab.watch_job(job, lambda: 0)
    assert [probe.stale for probe in tab.probes] == [False, True]
    running.finished.set()
    assert tab.probes[0].stale


@pytest.mark.parametrize(
    ("fragments", "event", "naps"),
    [
        (["poll"], "the job ends", 3),
        (["poll"], "a click", 3),
        (["poll"], "the tab closes", 3),
        (["poll"], "nothing", bridge._LONGEST_POLL),
        (["poll", "redraw"], "nothing", 0),
        (None, "nothing", 0),
    ],
)
def test_a_poll_waits_for_news_but_holds_nothing_else_up(monkeypatch, fragments, event, naps):
    tab, job, requests, taken = session.Session(), Job(), ScriptRequests(), []
    tab.watch_job(job, lambda: 0)
    happen = {
        "the job ends": job.finished.set,
        "a click": lambda: requests.request_rerun(RerunData(fragment_id="redraw")),
        "the tab closes": requests.request_stop,
        "nothing": lambda: None,
    }[event]

    def nap(seconds):
        taken.append(seconds)
        if len(taken) == 3:
            happen()

    context = SimpleNamespace(script_requests=requests, fragment_ids_this_run=fragments)
    monkeypatch.setattr(bridge, "get_script_run_ctx", lambda: context)
    monkeypatch.setattr(bridge, "time", SimpleNamespace(sleep=nap, monotonic=lambda: len(taken)))
    bridge._wait_for_news(tab)
    assert len(taken) == naps
