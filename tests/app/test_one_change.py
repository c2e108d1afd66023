"""A change that was made by clicks means the same on every road that it can take, or that road refuses it."""

import random
import shlex
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from steering import found

from lesion.core import LesionError, ask, generate, load_model, save_model
from lesion.core.cli.parser import main
from lesion.core.inspect import toggles
from lesion.core.inspect.live_runner import LiveRunner
from lesion.core.model.spelling import format_change, parse_change
from lesion.core.model.units import KINDS
from lesion.core.runs import sets
from lesion.core.runs.store import Store
from lesion.core.stages.named_set import set_samples
from lesion.core.stages.settings import Settings
from lesion.ui.panels import live
from lesion.ui.panels.shown import ShownResults
from lesion.ui.state import changing, url
from lesion.ui.state.view import View

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The prompt ends in a space")]
ACTIONS, POSITIONS = ("zero", "mean", "resample", "scale"), ("all", "last", "A", "B")
GROUPS, EACH = 8, 26


def clicked(view, number, shape, generator):
    """Return a view after some clicks. The numbers together meet every action, position and kind of unit."""
    action, at, kind = ACTIONS[number % 4], POSITIONS[number // 4 % 4], KINDS[number // 16 % 3]
    units = generator.sample(shape.units(kind), generator.choice([1, 2]))
    for unit in units:
        view = changing.toggled(view, unit)
    view = changing.with_positions(view, at)
    if action == "scale":
        view = changing.with_scale(view, generator.choice([0, 0.5, 2.5]))
    else:
        view = changing.with_action(view, action)
    extra = generator.choice(["nothing", "nothing", "only", "elsewhere", "add", "remove"])
    if extra == "only":
        return changing.keeping_only(view, True)
    if extra == "elsewhere":
        other = generator.choice(sorted(set(shape.units(generator.choice(KINDS))) - set(units)))
        return changing.toggled(view, other, position=generator.choice(POSITIONS))
    strength = {
        "nothing": 0,
        "add": generator.choice([-1.5, 2.0]),
        "remove": generator.choice([None, "mean"]),
    }[extra]
    return changing.steered(view, "sums", strength)


def unless_refused(road, reason):
    try:
        return road()
    except LesionError as error:
        assert any(words in str(error) for words in reason), error
        return None


def roads_taken(view, run, model, runner, name, capsys):
    """Take a view's change down every road, and return the names of those that did not refuse it."""
    change, store = view.change, Store()
    request = live.request_of(ShownResults.of(view, "samples"), run, view)
    settings = request.settings
    assert settings.set_change == change == parse_change(format_change(change))
    assert url.read(url.write(view)) == (view, [])

    shown = toggles.preview(runner, settings, 0, "prompt").query("condition == 'changed'")
    sample = set_samples(settings, runner.samples, print)[0]
    answer = float(shown["answer_probability"].iloc[0])
    (panel,) = list(toggles.look(runner, settings))[-1].results.values()
    assert np.exp(panel.scores["logprob"][0, 1]) == pytest.approx(answer, rel=1e-3)

    names = {}
    exec(request.python(), names)
    assert main(shlex.split(request.command())[1:]) == 0
    assert names["run"].id in capsys.readouterr().out
    row = names["run"]["set_samples"].query(f"choice == 'top' and sample == {sample.number}")
    assert np.exp(row["logprob"].item()) == pytest.approx(answer, rel=1e-3)
    store.delete(names["run"].id)

    sets.save(store, name, view.model, change, sets.Source(run.id))
    prompt, taken = model.tokens.decode(sample.ids("prompt")), ["panel"]
    asked = unless_refused(lambda: ask(prompt, model, set=name, top=5), ["counterfactual"])
    assert (asked is None) == (change.action == "resample")
    if asked is not None:
        np.testing.assert_allclose(asked["probability"], shown["probability"], rtol=2e-3, atol=1e-6)
        reply = generate(prompt, model, set=name, tokens=1).iloc[-1]
        assert reply["text"] == model.tokens.decode((int(asked["id"][0]),)) or reply["finished"]
        taken.append("ask")

    if unless_refused(lambda: save_model(name, model, set=name), ["cannot hold", "changes nothing"]):
        net = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        plain = net(torch.tensor([sample.ids("prompt")])).logits[0, -1].softmax(-1).topk(5).values
        np.testing.assert_allclose(plain.detach(), shown["probability"], rtol=5e-3, atol=1e-5)
        taken.append("weights")
    plain_change = change.action in ("zero", "scale") and not (change.directions or change.keep_only)
    assert "weights" in taken or not (plain_change and set(change.placed.values()) == {"all"})
    return taken


@pytest.fixture
def stage(finished, trained, store, tmp_path, monkeypatch):
    run = finished["arithmetic"]
    shutil.copytree(finished["root"] / "runs" / run.id, store / "runs" / run.id)
    monkeypatch.chdir(tmp_path)
    # The controls and the side effects have tests of their own, and would take most of the time.
    monkeypatch.setattr(toggles, "MOST_SAMPLES", 2)
    monkeypatch.setattr(Settings, "test_draws", lambda self, named=False: 1)
    monkeypatch.setattr("lesion.core.stages.side_effects.side_effects", lambda *given, **named: {})
    model = load_model(trained)
    monkeypatch.setattr("lesion.core.requests.execute.load_checked", lambda *given: model)
    found(model)
    runner = LiveRunner(model, run, ("counterfactual",), Store())
    return View().replace(model=trained, run=run.id), run, model, runner


@pytest.mark.parametrize("group", range(GROUPS))
def test_every_road_gives_the_panels_probability_or_refuses(stage, group, capsys):
    start, run, model, runner = stage
    generator, taken = random.Random(group), Counter()
    for number in range(group * EACH, (group + 1) * EACH):
        view = clicked(start, number, model.shape, generator)
        print(number, format_change(view.change))
        taken.update(roads_taken(view, run, model, runner, f"set-{number}", capsys))
    assert taken["panel"] == EACH and taken["ask"] > EACH // 2


def test_the_contract_fails_if_a_saved_set_forgets_its_action(stage, capsys, monkeypatch):
    start, run, model, runner = stage
    view = changing.toggled(start, model.shape.units("head")[1])
    assert view.change.action == "mean"
    assert roads_taken(view, run, model, runner, "kept", capsys) == ["panel", "ask"]
    zeroed = changing.with_action(view, "zero")
    assert roads_taken(zeroed, run, model, runner, "zeroed", capsys) == ["panel", "ask", "weights"]
    monkeypatch.setattr(sets, "parse_change", lambda text: replace(parse_change(text), action="zero"))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        roads_taken(view, run, model, runner, "forgotten", capsys)
