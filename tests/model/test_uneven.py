"""Gemma 4, whose layers have heads of two widths, inputs of their own and shared keys, against plain hooks."""

import numpy as np
import pytest
import tiny
import torch
from reference import Reference
from transformers import AutoModelForCausalLM

from lesion.core import (
    LesionError,
    activations,
    describe_unit,
    explain,
    find_direction,
    load_model,
    run_pairs,
    save_model,
)
from lesion.core.engine import edits
from lesion.core.engine.batches import FINAL, record
from lesion.core.engine.packing import Row, pack
from lesion.core.engine.scoring import score_under
from lesion.core.methods import prompting
from lesion.core.methods.ablation import unit_means
from lesion.core.methods.means import MeanPlan
from lesion.core.methods.patching import patch_to_logits
from lesion.core.model.answers import Pair, Query
from lesion.core.model.changes import Change
from lesion.core.model.units import parse_units
from lesion.core.runs.store import PACKAGE

pytestmark = pytest.mark.slow
_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
KINDS = {
    "as E4B": ("gemma4_text", {}),
    "as E2B": ("gemma4_text", {"use_double_wide_mlp": True}),
    "as 12B": ("gemma4_unified_text", {}),
    "as 26B-A4B": ("gemma4_text", _EXPERTS | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}),
}


@pytest.fixture(
    scope="module",
    params=["as E4B", *(pytest.param(kind, marks=pytest.mark.thorough) for kind in list(KINDS)[1:])],
)
def gemma(request, tmp_path_factory):
    family, changes = KINDS[request.param]
    folder = tiny.save(tiny.random_net(family, **changes), tmp_path_factory.mktemp("gemma"))
    model, reference = load_model(folder), Reference(folder)
    reference.dense = request.param in ("as E4B", "as 12B")
    assert model.shape.neurons == (48 if reference.dense else 0)
    return model, reference


def test_shared_prefixes_changes_and_replies_equal_plain_hooks(gemma):
    (model, reference), prefix = gemma, tuple(range(100, 170))
    queries = [Query((*prefix, 5, 6, 7), (8, 9)), Query((*prefix, 5, 4), (3,)), Query((*prefix, 2), (1,))]
    for names in (
        "0.2,1.0,n2.5,m0",
        "2.1",
        "3.3,m3",
    ):  # the later ones come after the layers whose keys they use
        units = tiny.present(model, parse_units(names))
        for where in ("all", "last"):
            found = score_under(model, queries, [Change(units, "zero", where)]).logprob[0]
            for query, changed in zip(queries, found, strict=True):
                positions = slice(0 if where == "all" else len(query.prompt) - 1, None)
                zeroed = reference.setting(units, lambda site, layer, x: 0 * x, positions)
                assert changed == pytest.approx(
                    reference.logprob(query.prompt, query.answer, zeroed), abs=2e-4
                )
    ids = (5, 6, 7)
    for token in prompting.continuation(model, ids, 4):
        assert token == reference.run(ids)[0][-1].argmax()
        ids += (token,)


def test_means_of_heads_of_either_width_equal_plain_hooks(gemma):
    (model, reference), units = gemma, parse_units("0.2,1.3,2.3")
    queries = [Query((5, 6, last), (8,)) for last in (7, 9, 11)]
    means = unit_means(model, MeanPlan([query.prompt for query in queries], "last"))
    seen = [reference.run(query.prompt)[1] for query in queries]

    def mean(site, layer, x):
        return torch.stack([own[site, layer][-1] for own in seen]).mean(0).expand_as(x)

    expected = [
        reference.logprob(q.prompt, q.answer, reference.setting(units, mean, slice(2, None))) for q in queries
    ]
    found = score_under(model, queries, [Change(units, "mean", "last")], means).logprob[0]
    np.testing.assert_allclose(found, expected, atol=2e-4)


def test_path_patching_equals_plain_hooks(gemma):
    (model, reference), pairs = (
        gemma,
        [Pair((n, 20, 30, 40 + n), (n + 9, 21, 30, 40 + n), (7,)) for n in (1, 2)],
    )
    found = patch_to_logits(model, pairs, metric="logit")["change"]
    for pair, changes in zip(pairs, found, strict=True):
        plain, *patched = (
            float(reference.frozen(pair.prompt, pair.counterfactual, head)[0][-1, 7])
            for head in (None, *model.shape.units("head"))
        )
        np.testing.assert_allclose(changes, np.subtract(patched, plain), atol=2e-4)


def test_what_is_taken_out_of_every_writer_is_nowhere_in_the_stream(gemma):
    model, seen = gemma[0], []
    places = [("resid", 0), *((site, n) for site in ("attention_write", "mlp_write") for n in range(4))]
    taps = edits.taps(edits.Edit(place, columns=slice(0, 1)) for place in places)
    model.run(pack([Row((5, 6, 7))]), taps | {("resid", 3): seen.append})
    assert not seen[0][:, 0].any() and seen[0][:, 1].all()


def test_every_kind_of_study_runs(gemma):
    model, pairs = gemma[0], PACKAGE / "core/data/examples/pairs.csv"
    stages = ["patch", "knockout", "receivers", "neurons", "circuit", "positions", "total", "dose"]
    run = run_pairs(pairs, model, stages=stages, top=3, draws=1, receiver_samples=1, metric="logit")
    assert len(run["heads"]) == 16 and set(stages) <= set(run.findings)
    assert explain("The sum of 3 and 4 is", model).findings
    texts = [[f"{word} {n} and 4" for n in range(1, 9)] for word in ("The sum of", "What is")]
    assert find_direction(*texts, model, name="sums").findings
    assert activations("a b", model).values.shape[0] == 4
    for unit in ("0.1", "3.1", "m2"):
        assert describe_unit(unit, model, text=["The sum of 3 and 4", "Snow is white"])["promotes"]
    with pytest.raises(LesionError, match="no circuit of edges"):
        run_pairs(pairs, model, stages=["edges"])


def test_narrow_weights_round_no_activation(tmp_path):
    # Widths that are squares of a power of two, whose roots scale the embeddings and are exact in bfloat16.
    net = tiny.random_net("gemma4_text", hidden_size=64, hidden_size_per_layer_input=16).bfloat16()
    model, ids = load_model(tiny.save(net, tmp_path), precision="bfloat16"), tuple(range(3, 15))
    logits = model.logits(record(model, [ids], [0], [])[FINAL])
    torch.testing.assert_close(logits, Reference(tmp_path).run(ids)[0], atol=2e-4, rtol=0)
    assert load_model(tmp_path, precision="8bit").shape.head_width == 16  # it passed the self-check


def test_a_saved_model_holds_the_change_of_heads_of_either_width(gemma, tmp_path):
    model, reference = gemma
    units, ids = tiny.present(model, parse_units("0.1,1.3,n2.5,m0")), (5, 300, 41, 77, 9, 640)
    save_model(tmp_path / "saved", model, zero=map(str, units), side_text="Snow is white\nThe sum of 3 and 4")
    expected = reference.run(ids, reference.setting(units, lambda site, layer, x: 0 * x))[0]
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(saved(torch.tensor([ids])).logits[0], expected, atol=2e-4, rtol=0)
