"""Passes and interventions, against plain hooks, on every family."""

from functools import partial

import numpy as np
import pytest
import tiny
import torch

from lesion.core.engine.batches import FINAL, record
from lesion.core.engine.scoring import Baseline, score, score_under
from lesion.core.methods import prompting
from lesion.core.methods.ablation import unit_means
from lesion.core.methods.means import MeanPlan
from lesion.core.model.answers import Donor, Query
from lesion.core.model.changes import Change
from lesion.core.model.units import Unit

TEXTS = [
    "Snow is",
    "Snow is cold",
    "Snow is cold",
    "Snow <|endoftext|> is a pet animal that barks and wags its tail",
    "a",
]
UNITS = frozenset([Unit("head", 1, 3), Unit("head", 2, 0), Unit("neuron", 1, 7), Unit("mlp", 2)])


def queries_of(model):
    return [Query(model.tokens.encode(text), (5 + n, 9)[: 1 + n % 2]) for n, text in enumerate(TEXTS)]


@pytest.mark.parametrize("budget", [1000, 5])
def test_every_position_of_a_batch_has_the_models_own_logits(both, budget, monkeypatch):
    model, reference = both
    monkeypatch.setattr(model, "budget", budget)
    rows = [model.tokens.encode(text) for text in TEXTS]
    ours = model.logits(record(model, rows, [0] * len(rows), [])[FINAL])
    torch.testing.assert_close(ours, torch.cat([reference.run(row)[0] for row in rows]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("where", ["last", "all"])
@pytest.mark.parametrize("budget", [1000, 7])
def test_zero_scale_and_mean_equal_plain_hooks(both, where, budget, monkeypatch):
    model, reference = both
    monkeypatch.setattr(model, "budget", budget)
    queries = queries_of(model)
    means = unit_means(model, MeanPlan([query.prompt for query in queries], where))
    seen = [reference.run(query.prompt)[1] for query in queries]
    first = -1 if where == "last" else 0

    def mean(length, site, layer, x):
        """The first token is averaged with no other, even where it is a whole prompt."""
        rows = [s[site, layer] for s in seen]
        opening = torch.stack([row[0] for row in rows]).mean(0)
        between = torch.cat([row[1:-1] for row in rows]).mean(0)
        last = torch.stack([row[-1] for row in rows if len(row) > 1]).mean(0)
        return torch.stack([opening, *(between if n < length - 1 else last for n in range(1, len(x)))])

    values = {
        "zero": lambda length, site, layer, x: x * 0,
        "scale": lambda length, site, layer, x: x * 2.5,
        "mean": mean,
    }
    sets = [tiny.present(model, UNITS), frozenset(), frozenset([Unit("head", 0, 1)])]
    interventions = [Change(units, mode, where, 2.5) for mode in values for units in sets]
    expected = [
        [
            reference.logprob(
                q.prompt,
                q.answer,
                reference.setting(
                    i.units,
                    partial(values[i.action], len(q.prompt)),
                    slice(len(q.prompt) - 1 if first else 0, None),
                ),
            )
            for q in queries
        ]
        for i in interventions
    ]
    assert np.abs(np.subtract(expected[0], expected[1])).max() > 1e-2
    np.testing.assert_allclose(score_under(model, queries, interventions, means).logprob, expected, atol=1e-4)


def test_resampling_takes_each_positions_own_donor(both):
    model, reference = both
    prompt, source = (11, 12, 13, 14, 15), (21, 22, 23, 24)
    positions = (-1, -1, 1, -1, 2, 3)
    queries = [Query(prompt, (7, 8), donor=Donor(ids, positions)) for ids in (source, source[::-1])]

    def expected(query):
        donor = reference.run(query.donor.ids)[1]
        edit = reference.setting(UNITS, lambda site, layer, x: donor[site, layer][[*positions, 0]], [2, 4, 5])
        return reference.logprob(prompt, (7, 8), edit)

    ours = score_under(model, queries, [Change(tiny.present(model, UNITS), "resample")]).logprob[0]
    np.testing.assert_allclose(ours, [expected(query) for query in queries], atol=1e-4)


def test_a_head_is_its_columns_of_the_output_projection(folder_of):
    from reference import Reference

    from lesion.core import load_model

    model, reference = load_model(folder_of("qwen3")), Reference(folder_of("qwen3"))
    reference.layers[1].self_attn.o_proj.weight.data[:, 48:64] = 0
    ids = model.tokens.encode("Snow is cold")
    ours = prompting.next_probabilities(
        model, ids, prompting.Applied(Change(frozenset([Unit("head", 1, 3)])))
    )
    torch.testing.assert_close(ours, reference.run(ids)[0][-1].softmax(-1))


def test_correct_means_that_greedy_decoding_gives_the_whole_answer(both):
    model, reference = both
    prompt = model.tokens.encode("Snow is")
    greedy = prompt
    for _ in range(3):
        greedy += (int(reference.run(greedy)[0][-1].argmax()),)
    first, second, third = answer = greedy[len(prompt) :]
    assert tuple(prompting.continuation(model, prompt, 3)) == answer
    queries = [
        Query(prompt, (first, second)),
        Query(prompt, (first, second + 1)),
        Query(prompt, (first, second), True),
    ]
    assert list(score(model, queries).correct) == [True, False, not model.tokens.continues_word(third)]


def test_the_logit_lens_reads_each_layers_output(both):
    model, reference = both
    ids = model.tokens.encode("Snow is cold")
    logits, seen = reference.run(ids)
    lens = prompting.logit_lens(model, ids).query("rank == 1")

    def skip_later_layers(module, args):
        return (seen["resid", 1][None],)

    with reference.net.base_model.get_submodule(model.info.family.final_norm).register_forward_pre_hook(
        skip_later_layers
    ):
        early = reference.run(ids)[0]
    expected = [float(values[-1].softmax(-1).max()) for values in (early, logits)]
    np.testing.assert_allclose(lens["probability"].iloc[[0, -1]], expected, atol=1e-5)


def test_a_last_position_knockout_runs_one_token_a_query_from_its_own_layer(llama):
    queries = [Query(llama.tokens.encode(f"{text} is a pet animal"), (5,)) for text in ("dog", "cat", "cow")]
    knockout = Change(frozenset([Unit("head", 2, 0)]), "zero", "last")
    baseline, seen = Baseline(llama, queries, [knockout]), []
    for number, layer in enumerate(llama.layers):
        layer.mlp.register_forward_hook(
            lambda _, args, out, number=number: seen.append((number, out.shape[1]))
        )
    baseline.under([knockout])
    assert seen == [(2, 3)]
