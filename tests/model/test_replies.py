"""Replies in batches, against one whole pass of plain transformers for each token."""

import numpy as np
import pytest
import tiny
import torch
from reference import Reference
from scipy.stats import chisquare

from lesion.core import LesionError, generate, load_model
from lesion.core.engine import generation, reply_cache
from lesion.core.engine.generation import Sampling, write_replies
from lesion.core.methods.ablation import replies, unit_means
from lesion.core.methods.means import MeanPlan
from lesion.core.model.answers import LAST, Query
from lesion.core.model.changes import INTACT, Change
from lesion.core.model.units import Unit

SYSTEM = tuple(range(20, 31))
PROMPTS = [(*SYSTEM, 5, 6, 7, 8), (*SYSTEM, 9), (*SYSTEM, 5, 6, 40)]
UNITS = frozenset([Unit("head", 1, 1), Unit("mlp", 0, 0)])
CHANGES = [INTACT, Change(UNITS), Change(UNITS, "scale", "last", -2.0)]


def plain_reply(model, reference, prompt, change, length, value=None):
    start = 0 if change.positions == "all" else len(prompt) - 1
    edit = reference.setting(
        change.units, value or (lambda site, layer, x: change.amount * x), slice(start, None)
    )
    ids = prompt
    while len(ids) < len(prompt) + length and (ids == prompt or ids[-1] not in model.tokens.endings):
        ids += (int(reference.run(ids, edit)[0][-1].argmax()),)
    return list(ids[len(prompt) :])


def written(model, prompts, changes, length, **options):
    found = replies(model, [Query(prompt, ()) for prompt in prompts], changes, length, **options)
    assert ((found["tokens"] >= 0).sum(-1) == found["lengths"]).all()
    return [[[token for token in row if token >= 0] for row in rows] for rows in found["tokens"].tolist()]


def plain_replies(model, reference, prompts, changes, length):
    return [
        [plain_reply(model, reference, prompt, change, length) for change in changes] for prompt in prompts
    ]


def test_every_family_writes_what_plain_hooks_do(both):
    model, reference = both
    assert written(model, PROMPTS[:2], CHANGES[1:], 4) == plain_replies(
        model, reference, PROMPTS[:2], CHANGES[1:], 4
    )


@pytest.mark.parametrize("family", ["qwen3_5_text", "gpt_oss"])
@pytest.mark.parametrize("prompts", [PROMPTS[:2], [(5, 6, 7), (9,)]])
def test_recurrent_layers_and_sinks(folder_of, family, prompts):
    model, reference = load_model(folder_of(family)), Reference(folder_of(family))
    changes = [Change(frozenset([Unit("mlp", 0, 0)]))]
    assert written(model, prompts, changes, 4) == plain_replies(model, reference, prompts, changes, 4)


@pytest.mark.parametrize("rows", [2, 128])
def test_replies_end_one_by_one_and_outgrow_their_room(llama, folder_of, monkeypatch, rows):
    endings = frozenset(
        reply[2 + 3 * n] for n, reply in enumerate(written(llama, PROMPTS[:1], CHANGES, 9)[0])
    )
    monkeypatch.setitem(vars(llama.tokens), "endings", endings)
    monkeypatch.setattr(reply_cache, "_FIRST_ROOM", 1)
    monkeypatch.setattr(generation, "_CPU_REPLIES", rows)
    expected = plain_replies(llama, Reference(folder_of("llama")), PROMPTS, CHANGES, 24)
    assert len({len(reply) for rows in expected for reply in rows}) > 3
    sizes, step = [], llama.step
    monkeypatch.setattr(llama, "step", lambda tokens, *rest: sizes.append(len(tokens)) or step(tokens, *rest))
    assert written(llama, PROMPTS, CHANGES, 24) == expected
    assert sum(sizes) == sum(len(reply) - 1 for rows in expected for reply in rows)
    assert max(sizes) <= rows


def test_some_rows_of_a_batch_share_a_beginning_and_others_do_not(llama, folder_of):
    asked = [*((prompt, INTACT) for prompt in PROMPTS), ((5, 6), CHANGES[1]), (PROMPTS[0], CHANGES[1])]
    steps = list(write_replies(llama, [(Query(prompt, ()), change) for prompt, change in asked], 4))
    for number, (prompt, change) in enumerate(asked):
        expected = plain_reply(llama, Reference(folder_of("llama")), prompt, change, 4)
        assert [step[number] for step in steps if number in step] == expected


def test_a_system_prompt_runs_once_for_the_changes_that_treat_it_alike(llama):
    tokens = []
    with llama.net.get_input_embeddings().register_forward_hook(
        lambda _, ids, out: tokens.extend(ids[0].tolist())
    ):
        written(llama, PROMPTS, CHANGES, 1)
    assert tokens.count(SYSTEM[3]) == 2


def test_a_reply_takes_the_mean_of_the_last_position(llama, folder_of):
    means, change = unit_means(llama, MeanPlan(PROMPTS, "last")), Change(UNITS, "mean", "last")

    def mean(site, layer, x):
        return torch.tensor(means[site][layer][LAST]).expand_as(x)

    expected = plain_reply(llama, Reference(folder_of("llama")), PROMPTS[0], change, 5, mean)
    assert written(llama, PROMPTS, [change], 5, means=means)[0] == [expected]


def test_little_memory_makes_smaller_batches(llama):
    expected = written(llama, PROMPTS, CHANGES, 5)
    llama.reply_budget = 30
    steps = list(write_replies(llama, [(Query(prompt, ()), INTACT) for prompt in PROMPTS], 5))
    assert max(map(len, steps)) < 3
    assert written(llama, PROMPTS, CHANGES, 5) == expected


def test_a_sampled_reply_depends_on_its_seed_and_not_on_its_batch(llama):
    together = written(llama, PROMPTS, CHANGES, 8, temperature=1.0, seed=3)
    assert written(llama, PROMPTS[2:], CHANGES[1:2], 8, temperature=1.0, seed=3) == [together[2][1:2]]
    assert written(llama, PROMPTS, CHANGES, 8, temperature=1.0, seed=4) != together
    assert written(llama, PROMPTS, CHANGES, 8) != together


def test_tokens_are_drawn_from_the_softmax_at_the_temperature():
    logits = torch.tensor([[0.0, 1.0, -1.0, 2.0]])
    choose = generation._Chooser(Sampling(2.0, 0))
    drawn = choose(logits.expand(1000, -1), [(n,) for n in range(1000)])
    drawn += [choose(logits, [(0,)])[0] for _ in range(1000)]
    assert chisquare(np.bincount(drawn), 2000 * (logits[0].double() / 2).softmax(0).numpy()).pvalue > 0.001


def test_generate_samples_both_replies_with_the_same_random_numbers(llama):
    options = {"zero": "1.1", "tokens": 12, "temperature": 1.0}
    table = generate("Snow is", llama, scale=1.0001, seed=1, **options)
    assert table["text"][0] == table["text"][1] != generate("Snow is", llama, seed=2, **options)["text"][0]


@pytest.mark.parametrize(
    "options", [{"temperature": -1}, {"temperature": float("nan")}, {"temperature": "hot"}, {"seed": 1.5}]
)
def test_a_bad_temperature_or_seed_is_refused(options):
    with pytest.raises(LesionError, match=f"The {next(iter(options))} is"):
        generate("Snow is", "a model that is never loaded", **options)


def test_a_reply_stops_at_the_end_of_the_context_and_a_longer_prompt_is_refused(tmp_path):
    model = load_model(tiny.save(tiny.random_net("gpt2", max_position_embeddings=16), tmp_path))
    assert [len(reply) for (reply,) in written(model, PROMPTS, [INTACT], 9)] == [2, 5, 3]
    with pytest.raises(LesionError, match="reads at most 16"):
        generate("Snow is white. " * 20, model)
