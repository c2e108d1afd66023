"""The tables of arithmetic and of the user's own pairs, recomputed with plain hooks."""

import numpy as np
import pandas as pd
import pytest
import torch
from panel import Panel
from reference import Reference

from lesion.core import LesionError, load_model, patch_heads, run_arithmetic, run_pairs
from lesion.core.experiments.samples import ids_of
from lesion.core.inspect import details
from lesion.core.methods.pruning import Gated
from lesion.core.model.answers import Query
from lesion.core.model.units import Unit, format_units
from lesion.core.runs.run import shape_of
from lesion.core.stages.pairs import ranking
from lesion.core.tasks.ranking import top_units


@pytest.fixture(scope="module")
def run(finished):
    return finished["arithmetic"]


@pytest.fixture(scope="module")
def reference(trained):
    return Reference(trained)


def part(run, role):
    rows = run["samples"].query("role == @role")
    return [
        tuple(ids_of(row[f"{name}_ids"]) for name in ("prompt", "counterfactual", "answer"))
        for _, row in rows.iterrows()
    ]


def knocked_out(run, reference, units, role="evaluate"):
    """Accuracy and mean log-probability on one half."""
    seen = [reference.run(other)[1] for _, other, _ in part(run, "identify")]
    edit = reference.setting(
        units,
        lambda site, layer, x: torch.stack([s[site, layer][-1] for s in seen]).mean(0).expand_as(x),
        slice(-1, None),
    )
    lasts = [
        (reference.run(prompt, edit)[0][-1].log_softmax(-1), answer[0])
        for prompt, _, answer in part(run, role)
    ]
    return np.mean(
        [(int(logprobs.argmax()) == answer, float(logprobs[answer])) for logprobs, answer in lasts], axis=0
    )


def test_samples_are_answered_their_counterfactuals_are_not_and_the_halves_are_apart(run, reference):
    finding, testing = part(run, "identify"), part(run, "evaluate")
    assert len(finding) == len(testing) == len({p for p, _, _ in finding} - {p for p, _, _ in testing}) == 12
    for prompt, other, answer in finding + testing:
        assert len(prompt) == len(other)
        assert reference.run(prompt)[0][-1].argmax() == answer[0] != reference.run(other)[0][-1].argmax()
    assert run["screening"]["n"][0] == run["templates"]["n"].sum() == 24 + run["dropped"]["count"].sum()


def test_head_effects(run, reference):
    pairs = part(run, "identify")
    intact = np.mean([reference.run(prompt)[0][-1, answer[0]] for prompt, _, answer in pairs])
    patched = [
        np.mean([reference.frozen(p, c, head)[0][-1, a[0]] for p, c, a in pairs])
        for head in shape_of(run).units("head")
    ]
    np.testing.assert_allclose(run["heads"]["effect"], (patched - intact) / abs(intact), atol=1e-5)
    assert (run["heads"]["low"] <= run["heads"]["effect"]).all()


def test_knockouts_of_heads_neurons_and_all_but_a_set(run, reference):
    table, ranked, heads = (
        run["knockout"].set_index(["order", "k"]),
        top_units(run, "head", 4),
        set(shape_of(run).units("head")),
    )
    assert list(table.index) == [(order, k) for order in ("effect", "random", "keep") for k in range(5)]
    found = {Unit("head", row.layer, row.head) for row in run["circuit_heads"].itertuples()}
    neuron = run["neurons"].query("exact").nsmallest(1, "effect").iloc[0]
    cases = [
        (table.loc["effect", 0], []),
        (table.loc["effect", 3], ranked[:3]),
        (table.loc["keep", 2], heads - set(ranked[:2])),
        (run["circuit"].iloc[1], heads - found),
        (run["neuron_knockout"].iloc[1], [Unit("neuron", neuron["layer"], neuron["neuron"])]),
    ]
    for row, units in cases:
        assert [row["accuracy"], row["logprob"]] == pytest.approx(
            knocked_out(run, reference, units), abs=1e-4
        )
    searched = knocked_out(run, reference, heads - found, "identify")[0]
    assert run["circuit"]["search_accuracy"][0] == pytest.approx(searched) and searched >= 0.9
    assert 0 < len(found) < len(heads)


@pytest.mark.parametrize("where", ["last", "all"])
def test_prunings_gradient_is_the_slope_at_each_gate(both, where):
    model, reference = both
    shape, query = model.shape, Query((4, 5, 6, 7, 8, 9), (2, 3))
    means, kept = (
        np.broadcast_to(np.float32([0.5, 0.3, -0.2])[:, None], (3, 3, shape.heads * shape.head_width)),
        np.arange(0, shape.count("head"), 2),
    )
    gradients = Gated(model, [Query((4, 5, 1), (2,)), query], means, where).with_only(kept)[1]
    positions = slice(5 if where == "last" else 0, None)
    mean = torch.tensor([0.5, *[0.3] * 4, *[-0.2] * 3])[
        :, None
    ]  # the first token's, those between, and the last's
    others = reference.setting(shape.units("head")[1::2], lambda site, layer, x: x * 0 + mean, positions)

    def opened(gate):
        own = reference.setting(
            [shape.unit("head", 2)], lambda site, layer, x: gate * x + (1 - gate) * mean, positions
        )
        return reference.logprob(query.prompt, query.answer, lambda *args: (others(*args), own(*args)))

    slope = (8 * (opened(1.01) - opened(0.99)) - opened(1.02) + opened(0.98)) / 0.12  # exact to fourth order
    assert gradients[1, 2] == pytest.approx(slope, abs=2e-3)


def test_live_toggles_equal_the_stored_knockout_and_reuse_the_cache(run, trained, reference):
    model = load_model(trained)
    panel, tokens = Panel(model, run), []
    panel.look([Unit("head", 0, 0)], where="last")
    model.layers[-1].mlp.register_forward_hook(lambda _, args, out: tokens.append(out.shape[1]))
    live = panel.look(top_units(run, "head", 4), draws=1, where="last")["prompt"]
    intact, ablated, control = live.draws()["accuracy"]
    assert [intact, ablated] == [1, run["knockout"].query("k == 4 and order == 'effect'")["accuracy"].item()]
    drawn = live.arms[-1].change.units
    assert format_units(drawn) == run["knockout_test_draws"].query("control == 'matched'")["drawn"].iloc[0]
    assert control == knocked_out(run, reference, drawn)[0]
    assert sum(tokens) == 2 * 12


def test_one_pass_serves_the_details_of_every_head(run, trained, monkeypatch):
    model, heads = load_model(trained), [Unit("head", 0, 1), Unit("head", 1, 0)]
    alone = details.head_behaviour(load_model(trained), run, heads[1])
    details.on_samples(model, run, heads[0])  # other rows, which must not be taken for these
    first = details.head_behaviour(model, run, heads[0])
    monkeypatch.setattr(model, "run", None)
    second = details.head_behaviour(model, run, heads[1])
    assert second.equals(alone)
    assert not np.allclose(first["writes"], second["writes"])


def test_behaviour_of_any_head_and_neuron(run, trained, reference):
    model, head = load_model(trained), top_units(run, "head", 1)[0]
    shares = []
    for prompt, _, _ in part(run, "evaluate"):
        digits = [model.tokens.text(token).isdigit() for token in prompt]
        shares.append(float(reference.run(prompt)[1]["attention", head.layer][head.number, -1, digits].sum()))
    row = run["attention_share"].query("sentences == 'addition'").iloc[model.shape.flat(head)]
    assert row["numbers"] == pytest.approx(np.mean(shares), abs=1e-5)
    live = details.head_behaviour(model, run, head).query("sentences == 'addition'")
    np.testing.assert_allclose(live["writes"], run["behaviour_tokens"]["writes"][: len(live)], atol=1e-5)
    cell = details.neuron_grid(model, run, Unit("neuron", 1, 3)).query("a == 2 and b == 5").iloc[0]
    assert cell["activation"] == pytest.approx(
        float(reference.run(model.tokens.encode(cell["prompt"]))[1]["neuron", 1][-1, 3]), abs=1e-5
    )


def test_the_side_studies(run):
    transfer, screening = run["transfer"].query("choice == 'none'"), run["transfer_screening"]
    assert set(transfer["accuracy"]) == {1}
    assert len(screening) == 14
    assert transfer["n"].sum() == round((screening["accuracy"] * screening["n"]).sum())
    maps = {
        name: set(rows.nsmallest(4, "effect").index % 12)
        for name, rows in run["operation_heads"].groupby("operation")
    }
    for row in run["operation_overlap"].itertuples():
        assert row.overlap == len(maps[row.first] & maps[row.second]) / 4
    assert list(run["receivers"].groupby("input")["exact"].sum()) == [3, 3, 3]
    assert list(run["unrelated"]["choice"]) == ["top", "random", "matched"]


def test_word_swaps_take_the_least_leaky_and_leaks_can_be_kept(trained, reference):
    run = run_arithmetic(trained, samples=12, counterfactual="words", keep_leaks=True, stages=[])
    leaks = [
        bool(reference.run(ids_of(row.counterfactual_ids))[0][-1].argmax() == row.answer_ids[0])
        for row in run["samples"].itertuples()
    ]
    assert list(run["samples"]["leak"]) == leaks
    assert run["screening"]["leak"][0] == np.mean(leaks)


@pytest.mark.parametrize(
    ("group", "key"), [("template", lambda r: r.template), ("operands", lambda r: frozenset((r.a, r.b)))]
)
def test_holding_out_whole_groups(trained, group, key):
    samples = run_arithmetic(trained, samples=30, group=group, stages=[])["samples"]
    first, second = (set(map(key, rows.itertuples())) for _, rows in samples.groupby("role"))
    assert not first & second


def test_the_estimate_is_exact_where_it_says_so(run, trained, monkeypatch):
    monkeypatch.setattr(ranking, "CHOOSING_SAMPLES", 5)
    monkeypatch.setattr(ranking, "EXACT_UNITS", 4)
    table = run_arithmetic(trained, samples=24, estimate=True, stages=["patch"])["heads"]
    exact, columns = table["exact"], ["effect", "low", "high"]
    assert exact.sum() == 4
    np.testing.assert_allclose(table.loc[exact, columns], run["heads"].loc[exact, columns], atol=1e-5)
    assert table.loc[~exact, "low"].isna().all()
    assert (table.loc[~exact, "effect"] == table.loc[~exact, "estimate"]).all()


def test_a_model_that_cannot_add_gets_a_sentence(folder_of):
    with pytest.raises(LesionError, match=r"Too few samples.*answered wrongly.*stronger model"):
        run_arithmetic(folder_of("llama"))


PAIRS = pd.DataFrame(
    {
        "prompt": ["The cat sat on the", "3 plus 4 is"],
        "counterfactual": ["The axolotl sat on the", "3 plus 5 is"],
        "answer": ["farm", "7"],
    }
)


def test_unequal_lengths_work_in_every_method_and_are_counted(trained):
    run = run_pairs(PAIRS, trained, stages=["patch", "positions"])
    assert run["heads"]["n"][0] == run["position_spans"]["n"].max() == 2
    assert "2 of 2 rows" in run.record["notes"]["samples"][0]
    into = run_pairs(PAIRS, trained, receiver="2.1:v,m1")
    assert into["heads"]["n"][0] == 2 and into["heads"]["effect"].abs().max() > 1e-4
    assert "of 2 pairs the two prompts differ in length" in into.record["notes"]["patch"][0]


def test_characters_that_cannot_be_seen_are_kept_and_pointed_out(trained):
    run = run_pairs(
        PAIRS.assign(prompt=["The\xa0cat", "3 plus 4 is"], answer=["farm", "7 "]), trained, stages=[]
    )
    first, second, *_ = run.record["notes"]["samples"]
    assert "1 of 2 rows hold a no-break space" in first
    assert "1 of 2 rows have an answer that ends in a space" in second
    assert run["samples"]["prompt"][0] == "The\xa0cat"


def test_a_receiver_replaces_the_logits(trained, reference):
    run = run_pairs(PAIRS[1:], trained, receiver="2.1:v")
    ((prompt, other, answer),) = part(run, "identify")
    intact = reference.run(prompt)[0][-1, answer[0]]
    patched = reference.into(prompt, other, Unit("head", 0, 3), Unit("head", 2, 1), "v")[answer[0]]
    assert len(run["heads"]) == 8
    assert run["heads"]["effect"][3] == pytest.approx(float((patched - intact) / abs(intact)), abs=1e-5)


def test_an_answer_with_or_without_its_space_gives_the_same(trained):
    tables = [
        run_pairs(PAIRS.assign(prompt=PAIRS["prompt"] + end, answer=start + PAIRS["answer"]), trained)[
            "heads"
        ]
        for end, start in (("", ""), ("", " "), (" ", ""), (" ", " "))
    ]
    for table in tables[1:]:
        pd.testing.assert_frame_equal(table, tables[0])
    assert not run_pairs(PAIRS, trained, add_spaces=False)["heads"].equals(tables[0])


def test_a_loaded_model_with_a_metric_of_ones_own(trained):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    net = AutoModelForCausalLM.from_pretrained(trained)
    model = load_model(net, AutoTokenizer.from_pretrained(trained))
    own = patch_heads(PAIRS, model, lambda logits, answers: 2 * logits[range(len(answers)), answers])
    np.testing.assert_allclose(
        own["effect"], 2 * run_pairs(PAIRS, model, metric="logit")["heads"]["raw"], atol=1e-4
    )
    assert net.config._attn_implementation == "sdpa"
    with pytest.raises(LesionError, match="one finite number for each row"):
        patch_heads(PAIRS, model, lambda logits, answers: logits)
    before = run_pairs(PAIRS, model, metric="logit")
    net.lm_head.weight.data *= 2  # a change in memory must not find the stored run
    np.testing.assert_allclose(
        run_pairs(PAIRS, model, metric="logit")["heads"]["raw"], 2 * before["heads"]["raw"], atol=1e-4
    )


@pytest.mark.parametrize(
    ("options", "sentence"),
    [
        ({"metric": "logit-diff"}, "row 1, column wrong_answer"),
        ({"receiver": "2.1"}, "24.2:q"),
        ({"receiver": "9.1:q"}, "no 9.1"),
        ({"stages": ["nothing"]}, "Choose from patch"),
        ({"draws": 0}, "whole number"),
        ({"sample": 3}, "no setting sample"),
    ],
)
def test_bad_settings_get_their_remedy(trained, options, sentence):
    with pytest.raises(LesionError, match=sentence):
        run_pairs(PAIRS, trained, **options)
