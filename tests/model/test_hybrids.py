"""Hybrids, in which most layers are recurrent and have no heads, against plain hooks."""

import numpy as np
import pytest
import tiny
import torch
from reference import Reference

from lesion.core import LesionError, activations, describe_unit, figures, load_model, run_pairs
from lesion.core.data.papers.typos import Span, TypoInputs
from lesion.core.engine.batches import FINAL, record
from lesion.core.engine.scoring import score_under
from lesion.core.experiments.samples import read_targets
from lesion.core.methods import prompting
from lesion.core.methods.deltas import delta_sums
from lesion.core.model.answers import Query
from lesion.core.model.changes import Change
from lesion.core.model.units import Unit, parse_units
from lesion.core.runs.store import PACKAGE

pytestmark = pytest.mark.slow
HEADS = [Unit("head", layer, number) for layer in (1, 3) for number in range(4)]


@pytest.fixture(scope="module", params=list(tiny.HYBRIDS))
def hybrid(request, folder_of):
    return load_model(folder_of(request.param)), Reference(folder_of(request.param))


@pytest.mark.parametrize("room", [1, 2**24])
def test_shared_prefixes_changes_and_replies_equal_plain_hooks(hybrid, room, monkeypatch):
    (model, reference), prefix = hybrid, tuple(range(100, 170))
    monkeypatch.setattr(model, "attention_values", room)
    queries = [Query((*prefix, 5, 6, 7), (8, 9)), Query((*prefix, 5, 4), (3,)), Query((*prefix, 2), (1,))]
    units = tiny.present(model, parse_units("1.2,3.0,n2.5,m0"))
    for where in ("all", "last"):
        found = score_under(model, queries, [Change(), Change(units, "zero", where)]).logprob
        for query, (intact, changed) in zip(queries, found.T, strict=True):
            positions = slice(0 if where == "all" else len(query.prompt) - 1, None)
            zeroed = reference.setting(units, lambda site, layer, x: 0 * x, positions)
            assert intact == pytest.approx(reference.logprob(query.prompt, query.answer), abs=2e-4)
            assert changed == pytest.approx(reference.logprob(query.prompt, query.answer, zeroed), abs=2e-4)
    ids = (5, 6, 7)
    for token in prompting.continuation(model, ids, 4):
        assert token == reference.run(ids)[0][-1].argmax()
        ids += (token,)


@pytest.mark.parametrize("family", ["qwen3_5_text", pytest.param("lfm2", marks=pytest.mark.thorough)])
def test_every_stage_has_only_the_heads_that_exist(folder_of, family):
    model, reference = load_model(folder_of(family)), Reference(folder_of(family))
    stages = ["patch", "knockout", "receivers", "neurons", "circuit", "positions", "total", "dose"]
    pairs = PACKAGE / "core/data/examples/pairs.csv"
    run = run_pairs(pairs, model, stages=stages, top=6, draws=1, receiver_samples=1, metric="logit")
    assert list(zip(run["heads"]["layer"], run["heads"]["head"], strict=True)) == [
        head[1:3] for head in HEADS
    ]
    assert set(stages) <= set(run.findings) and "receivers" in run and figures(run)
    drawn = set().union(*map(parse_units, run["knockout_test_draws"]["drawn"]))
    assert drawn <= set(HEADS)
    samples = [sample.pair for sample in read_targets(run["targets"]) if sample.role == "identify"]

    def change(pair, head):
        patched, plain = (
            reference.frozen(pair.prompt, pair.counterfactual, sender)[0] for sender in (head, None)
        )
        return float((patched - plain)[-1, pair.answer[0]])

    expected = [np.mean([change(pair, head) for pair in samples]) for head in HEADS]
    np.testing.assert_allclose(run["heads"]["raw"], expected, atol=1e-4)
    for given, message in (
        ({"units": "0.1"}, "Only the layers 1, 3 have heads"),
        ({"stages": ["edges"]}, "recurrent"),
    ):
        with pytest.raises(LesionError, match=message):
            run_pairs(pairs, model, **given)


def test_scores_of_heads_and_cards_skip_the_recurrent_layers(hybrid):
    (model, reference), ids = hybrid, (5, 6, 7, 8, 9)
    sums = delta_sums(model, [TypoInputs(ids, ids, ids, (), (Span(1, 2, 1, 2),))])
    maps = torch.cat([reference.run(ids)[1]["attention", layer] for layer in (1, 3)])[:, 1:]
    focus = 1 - torch.special.entr(maps).sum(-1) / torch.arange(2, 6).log()
    np.testing.assert_allclose(sums["head"][0], focus.mean(1), atol=1e-5)
    assert list(np.isnan(activations("a b", model).values).all((1, 2, 3))) == [True, False, True, False, True]
    for unit in ("3.1", "m2"):
        assert describe_unit(unit, model, text=["The sum of 3 and 4", "Snow is white"])["promotes"]


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_narrow_weights_do_not_round_a_recurrent_layers_activations(tmp_path, family):
    folder = tiny.save(tiny.random_net(family).bfloat16(), tmp_path)
    model, ids = load_model(folder, precision="bfloat16"), tuple(range(3, 15))
    logits = model.logits(record(model, [ids], [0], [])[FINAL])
    torch.testing.assert_close(logits, Reference(folder).run(ids)[0], atol=1e-4, rtol=0)
    assert load_model(folder, precision="4bit").shape.recurrent == (0, 2, 4)  # it passed the self-check
