"""Whatever was chosen before, the panel shows what a fresh computation of the sidebar's and its own words gives.

The random walk needs no browser. `LESION_FRESH_WALK=STEPS,SEED,SEED…` makes it longer.
"""

import os
import random
import shutil
from html import escape
from pathlib import Path

import numpy as np
import pytest
from driving import enter, errors, field, go, numbers, opened, press, query, settle, shown
from steering import FIRST, SECOND

from lesion.core import ask, find_direction, load_model, run_arithmetic
from lesion.core.experiments.samples import read_targets
from lesion.core.inspect import toggles
from lesion.core.inspect.live_runner import LiveRunner
from lesion.core.model.units import parse_units
from lesion.core.runs import directions, sets
from lesion.core.runs.run import model_of
from lesion.core.runs.store import Store
from lesion.core.tasks.registry import from_record
from lesion.ui import sidebar
from lesion.ui.panels import ablations, live
from lesion.ui.state import url

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The prompt ends in a space")]
STEPS, *SEEDS = map(int, os.environ.get("LESION_FRESH_WALK", "24,0").split(","))


class Walker:
    """It keeps its own account of what it chose. An action returns false if the page does not offer it."""

    def __init__(self, models, seed, empty):
        self.models, self.random, self.empty = models, random.Random(seed), empty
        self.model, self.precision, self.task, self.chat = models[0], "auto", "arithmetic", False
        self.units, self.strength, self.page, self.found, self.compared = set(), 0.0, "Find", 0, []
        self.find_again()
        self.app = opened("Find", model=self.model, show="tokens", text="3 plus 4 is", answer="")

    def has(self, kind, label):
        return any(widget.label == label and not widget.disabled for widget in getattr(self.app, kind))

    def other(self, options, own):
        return self.random.choice([option for option in options if option != own])

    def toggle(self, name=None):
        name = name or self.random.choice(["0.1", "1.2", "2.3", "n1.7", "m1"])
        self.units ^= parse_units(name)
        return enter(self.app, "text_input", "Toggle by name", name)

    def how(self):
        label, options = self.random.choice([("Ablation", ["mean", "zero"]), ("Positions", ["all", "last"])])
        if self.has("selectbox", label):
            return enter(
                self.app, "selectbox", label, self.other(options, field(self.app.selectbox, label).value)
            )

    def scale(self):
        return enter(self.app, "number_input", "Scale them by", self.random.choice([None, 0.5, 2.0]))

    def clear(self):
        if self.has("button", "Clear"):
            self.units, self.strength = set(), 0.0
            settle(press(self.app, "Clear"))
            self.check()
            return self.toggle()

    def set_precision(self, precision=None):
        self.precision = precision or self.other(["auto", "8bit", "bfloat16"], self.precision)
        return enter(self.app, "selectbox", "Precision", self.precision)

    def set_model(self):
        if self.chat or self.task != "arithmetic":  # which only one of the two models can do
            return False
        self.model, self.units, self.strength = self.other(self.models, self.model), set(), 0.0
        enter(self.app, "selectbox", "Model", sidebar._ANOTHER)
        enter(self.app, "text_input", "Hugging Face id, or a folder", self.model)
        return self.toggle()

    def set_task(self):
        if self.model == self.models[0]:  # the other has no run of typos
            self.task = self.other(["arithmetic", "typos"], self.task)
            return enter(self.app, "selectbox", "Task", self.task)

    def set_chat(self):
        if self.has("checkbox", "Chat") and self.model == self.models[1]:
            self.chat = not self.chat
            return enter(self.app, "checkbox", "Chat", self.chat)

    def steer(self):
        if self.model == self.models[0]:
            self.strength = self.other([0.0, -1.5, 2.0], self.strength)
            return enter(self.app, "slider", r"Add d\:x", self.strength)

    def find_again(self):
        for run in directions.runs_named(Store(), "x"):
            Store().delete(run.id)
        self.found += 1
        sets = (FIRST, SECOND) if self.found % 2 else (SECOND[1:], FIRST[1:])
        find_direction(*sets, self.models[0], name="x", stages=["layers"])
        return self.found == 1 or settle(self.app)

    def turn_page(self, page=None):
        self.page = page or self.other(["Find", "Playground"], self.page)
        return go(self.app, self.page)

    def new_tab(self):
        self.app = opened(self.page, **query(self.app))
        return settle(self.app)

    def source(self):
        """The run whose samples the page should have. None was made in a chat."""
        for run in Store().runs():
            if (run.study, model_of(run).name) == (self.task, self.model) and not self.chat:
                return run

    def check(self):
        app, run = self.app, self.source()
        for label in ("See the effect", "Load the model"):
            if any(button.label.startswith(label) for button in app.button):
                settle(press(app, label))
        sidebar_says = [field(app.selectbox, label).value for label in ("Precision", "Task")]
        assert sidebar_says == [self.precision, self.task] and query(app)["model"] == self.model
        change = url.read(query(app))[0].change
        if change is None or change.is_empty:
            assert not self.units and not self.strength and "Nothing is switched off" in shown(app)
            return
        assert change.units == self.units
        assert [one.strength for one in change.directions] == [self.strength] * bool(self.strength)
        assert escape(ablations.in_words(change)) in shown(app)
        if run is None and (self.page == "Find" or change.takes_values):
            assert 'id="live-preview"' not in shown(app) and not app.dataframe
            return
        assert not app.error, errors(app)
        model = load_model(self.model, precision=self.precision)
        assert f"{Path(self.model).name} in {model.info.identity.precision}" in shown(app)
        self.compared.append((self._panel if self.page == "Find" else self._playground)(model, run, change))

    def _panel(self, model, run, change):
        settings = toggles.on_panel_samples(
            from_record(run.record).testing(change), read_targets(run["targets"])
        )
        shutil.rmtree(
            self.empty, ignore_errors=True
        )  # it has the direction, and nothing that the app computed
        shutil.copytree(Store().root / "runs", self.empty / "runs")
        runner = LiveRunner(model, run, settings.averaged_inputs, Store(self.empty))
        measured = list(toggles.look(runner, settings))[-1].results[settings.inputs[0]]
        first = 100 * np.exp([measured.intact["logprob"][0], measured.scores["logprob"][0, 1]])
        assert numbers(self.app, "preview") == pytest.approx(first, abs=0.11)
        assert numbers(self.app, "accuracy") == pytest.approx(
            100 * measured.accuracy()["accuracy"][:2], abs=0.51
        )
        return numbers(self.app, "preview")

    def _playground(self, model, run, change):
        sets.save(Store(), "now", self.model, change, run and sets.Source(run.id))
        fresh = ask("3 plus 4 is", model, set="now", chat=self.chat, top=8)["probability"]
        sets.delete(Store(), "now")
        assert list(self.app.dataframe[1].value["probability"]) == pytest.approx(list(fresh), abs=1e-4)
        return list(fresh)


@pytest.fixture
def walker(as_examples, trained, chatty, store, tmp_path, monkeypatch):
    monkeypatch.setattr(live, "_UNASKED_SECONDS", 0)
    monkeypatch.setattr("lesion.ui.panels.results.Results.figure", lambda self, name: None)
    monkeypatch.setattr("lesion.ui.panels.details.panel", lambda results: None)
    run = run_arithmetic(chatty, samples=8, stages=["patch"])
    shutil.move(store / "runs" / run.id, tmp_path / "examples")
    return lambda seed=0: Walker([trained, chatty], seed, tmp_path / "empty")


def test_the_panel_follows_the_precision(walker):
    walk = walker()
    for step in (lambda: walk.toggle("1.2,m1"), lambda: walk.set_precision("4bit"), walk.new_tab):
        step()
        walk.check()
    assert walk.compared[0] != walk.compared[1] == walk.compared[2]


@pytest.mark.parametrize("page", ["Find", "Playground"])
def test_a_result_follows_a_directions_vector_in_a_new_tab_too(walker, page):
    walk = walker()
    walk.turn_page(page)
    for step in (walk.steer, walk.find_again, walk.new_tab):
        step()
        walk.check()
    assert walk.compared[0] != walk.compared[1] == walk.compared[2]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_walk(walker, seed):
    walk = walker(seed)
    actions = [
        walk.toggle,
        walk.how,
        walk.scale,
        walk.clear,
        walk.set_precision,
        walk.set_model,
        walk.set_task,
    ]
    actions += [walk.set_chat, walk.steer, walk.find_again, walk.turn_page, walk.new_tab]
    taken = []
    walk.toggle()
    while len(taken) < STEPS:
        # What was done least is tried first, so that a short walk does nearly everything.
        for action in sorted(actions, key=lambda action: taken.count(action) + 2 * walk.random.random()):
            if action() not in (None, False):
                break
        taken.append(action)
        print(action.__name__, walk.page, query(walk.app))
        walk.check()
    assert len(walk.compared) > STEPS // 3
