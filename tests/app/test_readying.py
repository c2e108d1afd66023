"""What a click would wait for is done while the user reads, and done once."""

from functools import partial

import numpy as np
import pytest
import torch
from driving import enter, numbers, opened, settle

from lesion.core import load_model
from lesion.core.engine import scoring
from lesion.core.inspect import live_runner, toggles
from lesion.core.inspect.live_runner import LiveRunner
from lesion.core.methods.changed_metric import metric_under
from lesion.core.model.changes import Change
from lesion.core.model.memory import Room
from lesion.core.model.spec import GB, ModelSpec
from lesion.core.model.units import parse_units
from lesion.core.runs import space
from lesion.core.runs.store import Store
from lesion.core.tasks.registry import from_record
from lesion.ui import readying
from lesion.ui.panels import live
from lesion.ui.state import resources
from lesion.ui.state.session import Expected

pytestmark = pytest.mark.slow


@pytest.fixture
def computed(monkeypatch):
    """Lists each pass for means, and each plain pass, that the panel makes."""
    passes = []
    for name in ("compute", "Baseline"):
        slow = getattr(live_runner, name)
        monkeypatch.setattr(
            live_runner, name, lambda *given, slow=slow: passes.append(slow.__name__) or slow(*given)
        )
    return passes


def read(app):
    """Do as the browser does once it has drawn the page, and wait."""
    tab = app.session_state["lesion"]
    readying.begin(tab)
    assert tab.readying.finished.wait(120) and not tab.readying.error
    return app


def test_after_reading_a_click_and_the_slider_compute_only_their_own_change(stocked, computed, monkeypatch):
    monkeypatch.setattr(
        live, "_UNASKED_SECONDS", 0
    )  # the verdict also resamples, which has passes of its own
    app = read(opened("Find", run=stocked["arithmetic"].id))
    assert "compute" in computed and "Baseline" in computed
    computed.clear()
    assert numbers(enter(app, "text_input", "Toggle by name", "1.2"), "accuracy")
    assert not computed
    enter(enter(app, "text_input", "Toggle by name", "1.2"), "slider", "Top heads", 1)
    assert app.session_state["lesion"].view.change.positions == "last" and not computed


@pytest.mark.parametrize(("clicked_in", "batches"), [("passes", 3), ("spare", 4), (None, 6)])
def test_a_click_waits_only_for_a_step_that_it_needs_too(trained, clicked_in, batches):
    tab, done = opened("Find", model=trained).session_state["lesion"], []

    def step(name):
        for _ in range(3):
            with resources.models().get(ModelSpec(trained)).locked():
                done.append(name)
                if name == clicked_in:
                    readying.give_way(tab)
        yield

    tab.expected = Expected(ModelSpec(trained), "key", partial(step, "passes"), partial(step, "spare"))
    readying.begin(tab)
    assert tab.readying.finished.wait(120) and not tab.readying.error
    assert len(done) == batches


def test_a_page_that_offered_to_load_the_model_goes_on_by_itself(stocked):
    app = opened("Find", run=stocked["arithmetic"].id, off="1.2")
    assert any(button.label.startswith("See the effect") for button in app.button)
    assert read(app).session_state["lesion"].redraw and numbers(settle(app), "accuracy")


@pytest.mark.parametrize("reason", ["little room", "not downloaded", "turned off", "another tab's model"])
def test_a_model_is_not_loaded_unasked(trained, chatty, monkeypatch, reason):
    if reason == "little room":
        monkeypatch.setattr(resources, "room", lambda device: Room(2 * GB, ""))
    elif reason == "not downloaded":
        monkeypatch.setattr(readying, "on_disk", lambda *given: None)
    elif reason == "turned off":
        monkeypatch.setenv("LESION_PRELOAD", "0")
    else:
        resources.models().get(ModelSpec(chatty))
    read(opened("Find", model=trained))
    assert resources.models().held(ModelSpec(trained)) is None


def test_the_model_follows_this_tabs_own_choice(trained):
    app = read(opened("Find", model=trained))
    read(enter(app, "selectbox", "Precision", "8bit"))
    assert resources.models().held(ModelSpec(trained, "8bit")).info.identity.precision == "8bit"


@pytest.mark.parametrize("positions", ["last", "all"])
def test_a_second_verdict_makes_no_plain_pass_and_has_the_stages_metric(
    stocked, trained, positions, monkeypatch
):
    run, model = stocked["arithmetic"], load_model(trained)
    stored = from_record(run.record)
    runner = LiveRunner(model, run, stored.averaged_inputs, Store())
    first, second = (
        stored.testing(Change(frozenset(parse_units(units)), "mean", positions)) for units in ("1.2", "0.1")
    )
    list(toggles.full_test(runner, first))
    change = second.set_change
    rows = [(runner.query(sample, "prompt", change), sample.pair) for sample in runner.samples]
    expected = metric_under(model, rows, change, "logit", runner.means_for(change))["metric"]
    np.testing.assert_allclose(runner.metric(rows, change, "logit"), expected, atol=1e-4)
    for (_, pair), intact in zip(rows, expected[:, 0], strict=True):
        logits = model.net(torch.tensor([pair.prompt + pair.answer[: pair.shared]])).logits
        assert intact == pytest.approx(logits[0, -1, pair.answer[pair.shared]].item(), abs=1e-3)
    assert np.abs(np.diff(expected)).max() > 1e-2
    monkeypatch.setattr(scoring, "record", lambda *given: pytest.fail("a plain pass was made again"))
    assert [*toggles.full_test(runner, second)][-1].verdict


def test_means_are_stored_for_one_precision_and_accuracy_begins_with_eight_samples(
    stocked, trained, computed
):
    run = stocked["arithmetic"]
    settings = from_record(run.record).changed(units="1.2")

    def looks(precision):
        runner = LiveRunner(load_model(trained, precision=precision), run, settings.averaged_inputs, Store())
        return [tried.results["prompt"] for tried in toggles.look(runner, settings)]

    fresh, stored = looks("float32"), looks("float32")
    assert [len(step.samples) for step in fresh] == [8, 24] and computed.count("compute") == 1
    np.testing.assert_array_equal(fresh[-1].scores["logprob"], stored[-1].scores["logprob"])
    looks("8bit")
    space.free(Store())
    looks("float32")
    assert computed.count("compute") == 3
