"""The stored stage, the live panel, the copied command and the copied Python are one experiment."""

import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from lesion.core import load_model, run_pairs
from lesion.core.cli.parser import main
from lesion.core.experiments.samples import read_targets
from lesion.core.inspect import toggles
from lesion.core.inspect.live_runner import LiveRunner
from lesion.core.model.changes import Change
from lesion.core.model.units import parse_units
from lesion.core.requests.matching import matches
from lesion.core.requests.request import Request
from lesion.core.runs.store import PACKAGE, Store
from lesion.core.tasks.registry import TASKS, from_record
from lesion.ui.panels import live
from lesion.ui.panels.results import Results
from lesion.ui.state import changing
from lesion.ui.state.view import View

pytestmark = pytest.mark.slow
STUDIES = [name for name, task in TASKS.items() if task.tests_sets]

UNITS = {"head": "1.2,2.1", "neuron": "n0.5,n1.7", "mlp": "m1"}
ACTIONS = ("zero", "mean", "resample", "scale")
NAMED = {"arithmetic": "A", "typos": "changed", "pairs": "difference 1", "prompts": "last"}


@pytest.fixture(scope="module")
def model(trained):
    return load_model(trained)


@pytest.fixture
def stocked(finished, store, tmp_path, monkeypatch):
    shutil.copytree(finished["root"] / "runs", store / "runs")
    monkeypatch.chdir(tmp_path)
    return finished


def copied(request, capsys):
    """The run that the copied Python makes, once the copied command has named the same."""
    if file := request.file():
        Path(file.name).write_bytes(file.data)
    names = {}
    exec(request.python(), names)
    assert main(shlex.split(request.command())[1:]) == 0
    assert names["run"].id in capsys.readouterr().out
    return names["run"]


def assert_one_experiment(run, model, view, capsys):
    request = live.request_of(Results(Request.of_run(run), ["set"], run.id), run, view)
    settings = request.settings
    *_, shown = toggles.full_test(LiveRunner(model, run, settings.averaged_inputs, Store()), settings)
    stage = copied(request, capsys)
    for name, measured in shown.results.items():
        rows = measured.rows(input=name)
        both = rows.merge(stage["set_samples"], on=["sample", "choice", "draw", "input"])
        assert len(both) == len(rows) > 2 * len(measured.samples)
        assert set(stage["set_samples"]["sample"]) == set(rows["sample"])
        np.testing.assert_allclose(both["logprob_x"], both["logprob_y"], atol=1e-4)
        assert both["correct_x"].equals(both["correct_y"])
    answer, *evidence = stage.findings["set"].splitlines()
    assert answer == " ".join(shown.verdict.lead) and set(shown.verdict.evidence) <= set(evidence)
    return stage


@pytest.mark.parametrize("kind", UNITS)
@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.parametrize("task", STUDIES)
def test_each_task_action_and_kind_of_unit(stocked, model, task, action, kind, capsys):
    """The positions take turns, so that each task, each action and each kind meets each of them."""
    turn = STUDIES.index(task) + ACTIONS.index(action) + list(UNITS).index(kind)
    at, only = ["all", "last", NAMED[task]][turn % 3], turn % 4 == 3
    change = Change(parse_units(UNITS[kind]), action, at, 2.0 * (action == "scale"), only)
    stage = assert_one_experiment(stocked[task], model, View().with_change(change), capsys)
    assert from_record(stage.record).set_change == change


def test_the_top_heads_of_a_slider_get_the_knockouts_test(stocked, model, capsys):
    run = stocked["arithmetic"]
    stage = assert_one_experiment(run, model, changing.with_top(View(), run.id, "head", 4), capsys)
    numbers = ["difference", "low", "high", "p", "set_mean", "n", "independent"]
    np.testing.assert_allclose(stage["set_tests"][numbers], run["knockout_tests"][numbers], atol=1e-4)


def test_the_users_ablation_holds_on_a_run_that_was_made_with_another(stocked, model, capsys):
    run = stocked["arithmetic"]
    view = changing.named(View().replace(settings={"ablation": "zero"}), "1.2")
    stage = assert_one_experiment(run, model, view, capsys)
    assert stage.record["settings"]["ablation"] == "zero"


def test_a_templates_slots_come_with_the_copy(stocked, model, trained, capsys):
    run = run_pairs(PACKAGE / "core/data/examples/template.toml", trained, samples=8, stages=[])
    slot = next(name for name in read_targets(run["targets"])[0].positions if name != "beginning")
    assert_one_experiment(run, model, View().with_change(Change(parse_units("0.1"), "mean", slot)), capsys)


@pytest.mark.parametrize("task", [name for name in STUDIES if TASKS[name].finding])
def test_a_runs_own_copy_makes_its_tables_again(stocked, task, capsys):
    run = stocked[task]
    Store().delete(run.id)
    again = copied(replace(Request.of_run(run), stages=(run.record["stages"][1],)), capsys)
    assert again["heads"].equals(run["heads"])


def test_a_branch_is_copied_and_its_run_is_found(stocked):
    run = stocked["arithmetic"]
    run = Store().find(run.id)
    run._record["model"] |= {"name": "some/model", "asked_revision": "step1000", "revision": "a" * 40}
    request = Request.of_run(run)
    assert "--revision step1000" in request.command() and "revision='step1000'" in request.python()
    found = {
        name: matches(run, request.settings, replace(request.spec, revision=name), Store())
        for name in ("step1000", "a" * 40, "step2000", None)
    }
    assert found == {"step1000": True, "a" * 40: True, "step2000": False, None: False}
