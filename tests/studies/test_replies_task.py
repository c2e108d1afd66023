"""A habit of whole replies: telling it, ranking its units against plain hooks, and what the verdict says."""

import hashlib
import json
import re
from functools import cache

import numpy as np
import pandas as pd
import planted_habit
import pytest
import tiny
import torch
from planted_habit import CAUSES, NEEDED, PROMPTS
from reference import Reference
from transformers import AutoModelForCausalLM, AutoTokenizer

from lesion.core import LesionError, figures, generate, load_model, run_replies, save_model
from lesion.core.charts import reply_figures
from lesion.core.cli.parser import main
from lesion.core.errors import Cancelled
from lesion.core.export.methods import methods_paragraph
from lesion.core.methods import ablation, habits
from lesion.core.methods.habit_matching import Habit, Marked, Reply, first_loop, words_pattern
from lesion.core.model.answers import Query
from lesion.core.model.changes import INTACT, Change
from lesion.core.model.units import parse_units
from lesion.core.requests.asked_change import change_of_run
from lesion.core.runs import runner
from lesion.core.runs.run import stage_tables
from lesion.core.stages.sentences import unit_names
from lesion.core.tasks.registry import REPLIES
from lesion.core.tasks.replies.reading import read_prompts
from lesion.core.tasks.replies.settings import ReplySettings
from lesion.core.tasks.replies.verdict import side_effects


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    @cache
    def model(instead="six"):
        folder = tmp_path_factory.mktemp(instead)
        return load_model(tiny.save(planted_habit.net(instead), folder, planted_habit.tokenizer()))

    return model


@pytest.fixture
def few_lines():
    """Short text to spare, since the packaged prose is a token for each letter here."""
    return ["one two three", "a b c d", "two three four", "e f g h"]


def matches(run, choice):
    return run["rates"].query("choice == @choice")["matches"].tolist()


def test_a_planted_habit_is_traced_to_its_neurons_and_saved_without_it(planted, tmp_path):
    model = planted()
    run = run_replies(PROMPTS, model, words="sorry")
    neurons = run["neurons"].assign(unit=unit_names(run["neurons"])).set_index("unit")
    assert set(neurons.query("top").index) == set(CAUSES)
    assert neurons["effect"].idxmax() == NEEDED  # which a ranking by effect alone would take first
    assert change_of_run(run) == Change(parse_units(",".join(CAUSES)))
    assert [matches(run, choice) for choice in ("intact", "top", "matched")] == [[12], [0], [12] * 19]
    assert run["rates_test"]["outcome"].item() == "removed"
    assert run.findings["rates"].startswith(
        "Switching off 3 neurons removes the habit. Of 12 held-out replies, 0"
    )
    for stage, names in stage_tables(run).items():
        for name in names:
            assert set(run[name].columns) == set(REPLIES.stages[stage].tables[name].columns), name
    assert all(chart.to_dict() for chart in figures(run).values()) and len(figures(run)) == 3
    assert "36 prompts" in methods_paragraph(run)

    saved = save_model(tmp_path / "out", model, run=run)
    card = (saved.folder / "README.md").read_text()
    assert "0 have it, against 12" in card and "the KL from the intact model" in card
    net, words = (kind.from_pretrained(saved.folder) for kind in (AutoModelForCausalLM, AutoTokenizer))
    for row in run["replies"].query("choice == 'top'")[:3].itertuples():
        ids = words(row.prompt, return_tensors="pt").input_ids
        written = net.generate(ids, max_new_tokens=64, do_sample=False)[0, ids.shape[1] : -1]
        assert words.decode(written).strip() == row.text
    other = save_model(tmp_path / "other", model, zero=CAUSES[:2], run=run)
    assert "held-out replies" not in (other.folder / "README.md").read_text()
    assert ["sorry" in text for text in generate("z two", model, run=run)["text"]] == [True, False]


@pytest.mark.parametrize(
    ("instead", "given", "said"),
    [
        (
            "pardon",
            {"also": "pardon"},
            "still there in other words: with the wider pattern, 12 replies have it",
        ),
        ("again", {}, "More replies loop: 12, against 0 before"),
        ("end", {}, "More replies stop far too early: 12, against 0 before"),
    ],
)
def test_the_verdict_says_what_took_the_habits_place(planted, few_lines, monkeypatch, instead, given, said):
    """No set cures these replies, so the growth would not stop at the causes. It is made to."""
    monkeypatch.setattr("lesion.core.tasks.replies.growth.faults", lambda reply, intact: {})
    run = run_replies(PROMPTS, planted(instead), match="sorry", reply_tokens=20, side_text=few_lines, **given)
    assert run["rates_test"]["outcome"].item() == "removed with side effects"
    assert said in run.findings["rates"].splitlines()[0]
    assert (instead in set(run["new_words"]["word"])) == (instead != "end")


def test_a_set_that_spoils_the_replies_is_not_enough(planted, few_lines):
    run = run_replies(
        PROMPTS, planted("again"), match="sorry", reply_tokens=20, side_text=few_lines, most_units=3
    )
    assert run["growth"]["spoilt"].tolist() == [0, 0, 12] and not run["growth"]["enough"].any()
    assert run.findings["growth"].startswith(
        "No set of up to 3 neurons removes the habit without spoiling replies."
    )


def test_empty_replies_are_no_cure(planted, few_lines, monkeypatch):
    monkeypatch.setattr("lesion.core.tasks.replies.growth.faults", lambda reply, intact: {})
    run = run_replies([f"{n} five" for n in range(30)], planted("end"), words=["Sorry"], side_text=few_lines)
    assert "More replies are empty: 10, against 0 before" in run.findings["rates"].splitlines()[0]


def test_garbled_replies_and_damage_to_other_text_are_said(planted, few_lines, monkeypatch):
    wrecked = Change(parse_units("m0,m1"), "scale", amount=4.0)
    monkeypatch.setattr("lesion.core.tasks.replies.rates.chosen_change", lambda study: wrecked)
    run = run_replies(PROMPTS, planted(), match="sorry", reply_tokens=6, side_text=few_lines)
    answer = run.findings["rates"].splitlines()[0]
    assert "More replies are garbled" in answer and "The model is worse on other text" in answer
    assert "no other set of this size" in run.findings["rates"] and "habit_rates" in figures(run)


def test_a_habit_that_only_comes_later_is_said_to(planted, few_lines):
    tables = dict(run_replies(PROMPTS, planted(), match="sorry", reply_tokens=8, side_text=few_lines))
    tables["rates"].loc[tables["rates"]["choice"] == "longer", "matches"] = 9
    (said,) = side_effects(tables, ReplySettings(prompts=PROMPTS, match="sorry"))
    assert said == "The habit comes later: in replies that may be twice as long, 9 have it."


def even_hash(salt):
    return lambda text: (
        (0, len(text)) if hashlib.sha256(f"{salt}{text}".encode()).digest()[0] % 2 == 0 else None
    )


@pytest.mark.parametrize("trials", [2, pytest.param(40, marks=pytest.mark.thorough)])
def test_a_pattern_that_no_unit_causes_seldom_passes(llama, few_lines, trials):
    prompts = [f"{n} and {n * n}" for n in range(60)]
    runs = [
        run_replies(prompts, llama, match=even_hash(salt), reply_tokens=6, side_text=few_lines, seed=salt)
        for salt in range(trials)
    ]
    outcomes = [run["rates_test"]["outcome"].item() for run in runs if "rates_test" in run]
    print(outcomes)
    assert len(outcomes) >= 0.9 * trials
    assert sum(outcome != "not shown" for outcome in outcomes) <= 0.1 * len(outcomes)


def test_a_rare_habit_is_said_to_be_so_and_nothing_long_runs(planted, tmp_path, capsys):
    (path := tmp_path / "prompts.txt").write_text(
        "\n".join([*PROMPTS[:2], *(f"{n} seven" for n in range(20))])
    )
    assert main(["replies", str(path), "--words", "sorry", "--model", planted().info.spec.name]) == 0
    out, err = capsys.readouterr()
    assert "too rare to study: it shows in 2 of 22 replies" in out and "Ranking" not in err


def test_the_command_shows_marked_replies_before_it_ranks(planted, tmp_path, capsys):
    (path := tmp_path / "p.csv").write_text(
        "prompt,response\n" + "".join(f"{p},Not used.\n" for p in PROMPTS)
    )
    command = ["replies", str(path), "--match", "sor+y", "--tokens", "8", "--model", planted().info.spec.name]
    assert main([*command, "--preview", "--json"]) == 0
    out, err = capsys.readouterr()
    assert (
        "five ⟦sorry⟧ six" in err
        and "36 of 36 replies" in err
        and "growth" not in json.dumps(json.loads(out)["findings"])
    )


def test_a_stopped_run_resumes(planted, few_lines, monkeypatch):
    compute, done = runner.compute, []

    def stopping(model, routine, arguments):
        if len(done) == 12 and not resumed:
            raise Cancelled
        done.append(runner.shard_key(model.info.identity, routine, arguments))
        return compute(model, routine, arguments)

    monkeypatch.setattr(runner, "compute", stopping)
    resumed, given = False, {"match": "sorry", "reply_tokens": 8, "side_text": few_lines}
    with pytest.raises(Cancelled):
        run_replies(PROMPTS, planted(), **given)
    resumed = True
    assert matches(run_replies(PROMPTS, planted(), **given), "top") == [0]
    assert len(done) == len(set(done)) > 12


def test_heads_an_instruction_and_sampling_in_a_chat(tmp_path, few_lines):
    model = load_model(tiny.save(tiny.random_net("llama"), tmp_path / "m", chat=True))
    given = {"chat": True, "system": "Be.", "instruction": "No.", "temperature": 1, "unit_kind": "head"}
    run = run_replies(
        PROMPTS, model, match="[a-z]", reply_tokens=6, side_text=few_lines, most_units=2, **given
    )
    assert {unit.kind for unit in change_of_run(run).units} == {"head"} and "habit_heads" in figures(run)
    row = run["replies"].query("choice == 'instruction'").iloc[0]
    told = generate(row["prompt"], model, chat=True, system="Be. No.", temperature=1, tokens=6)["text"][0]
    assert told.removeprefix(" ").rstrip("�") == row["text"].rstrip("�")


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"match": "(a"}, "not a valid regular expression"),
        ({"match": "a*"}, "matches the empty text"),
        ({"match": r"\b"}, "matches the empty text"),
        ({"match": "a", "also": "b|"}, "matches the empty text"),
        ({"match": "(a|aa)+$"}, "takes too long"),
        ({"words": " , "}, "has no word"),
        ({}, "Say how to tell the habit"),
        ({"match": "a", "loops": True}, "only one way"),
        ({"match": "a", "instruction": "No."}, "Turn on ‹chat›"),
        ({"match": "a", "prompts": ["a", "b"] * 20}, "too few different prompts: 2"),
    ],
)
def test_what_cannot_work_is_refused_before_a_model_is_read(given, said):
    with pytest.raises(LesionError, match=re.escape(said)):
        run_replies(**{"prompts": PROMPTS} | given, model="no/model")


def test_a_function_must_return_a_span(planted):
    with pytest.raises(LesionError, match="must return the start and the end"):
        run_replies(PROMPTS, planted(), match=lambda text: "sorry", reply_tokens=4)


@pytest.mark.parametrize(
    ("words", "text", "found"),
    [
        ("sorry, apolog*", "I Apologise.", "Apologise"),
        ("sorry", "sorrys", None),
        ("I'm  sorry", "I’m\nsorry", "I’m\nsorry"),
        ("对不起，c++", "真对不起你", "对不起"),
        ("c++", "in c++ too", "c++"),
        ("**", "a **b**", "**"),
    ],
)
def test_words_are_whole_words_in_any_case(words, text, found):
    span = Habit(words_pattern(words)).span(text)
    assert (span and text[slice(*span)]) == found


def test_a_loop_is_marked_at_its_first_repetition():
    line = "Water the plants on the windowsill every day.\n"
    assert first_loop(f"1. {line}2. Feed the cat.") is None
    assert first_loop(f"1. {line}2. {line}")[0] == len(f"1. {line}")


def test_a_match_is_traced_to_the_tokens_that_spell_it(tokens):
    reply = Reply.of(tokens, tokens.encode("a 雪 sorry b")[len(tokens.opening) :])
    for word in ("雪", "sorry"):
        places = reply.tokens_in(Habit(word).span(reply.text))
        assert tokens.decode(tuple(reply.ids[place] for place in places)).strip() == word


def test_the_prompts_of_a_chat_file_keep_their_earlier_turns():
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello")]
    read = read_prompts([{"messages": [{"role": role, "content": said} for role, said in turns]}])
    assert (read["prompts"], read["before"]) == (("Hi",), ((turns[0],),))


@pytest.mark.parametrize("pattern", ["[a-m]", "[a-z]$", r"[a-z]\b", "[a-z](?!.*[0-9])"])
def test_stopping_at_the_habit_changes_no_count(llama, pattern):
    queries, habit = [Query(llama.tokens.encode(prompt), ()) for prompt in PROMPTS], Habit(pattern)
    changes = [INTACT, Change(parse_units("0.1,n1.3"))]
    whole, cut = (
        [
            Reply.of(llama.tokens, tuple(row[row >= 0].tolist())).text
            for row in found["tokens"].reshape(-1, 12)
        ]
        for found in (
            ablation.replies(llama, queries, changes, 12, None, 1.0, 0),
            habits.replies_until(llama, queries, changes, 12, habit, 1.0, 0),
        )
    )
    assert [bool(habit.span(text)) for text in cut] == [bool(habit.span(text)) for text in whole]
    assert all(map(str.startswith, whole, cut)) and (pattern != "[a-m]" or cut != whole)


def scaled(reference, ids, unit, factor, off=()):
    zeroed = reference.setting(off, lambda site, layer, x: 0 * x)
    times = reference.setting([unit], lambda site, layer, x: factor * x)

    def edit(site, layer, x):
        zeroed(site, layer, x)
        times(site, layer, x)

    return reference.run(ids, edit)[0].double().log_softmax(-1)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("name", ["n0.3", "1.2"])
def test_effect_cost_and_kl_are_those_of_plain_hooks(folder_of, family, name):
    model, reference = load_model(folder_of(family)), Reference(folder_of(family))
    (unit,), off, ids = parse_units(name), parse_units("n0.5,0.1"), model.tokens.encode("The sum of 3 and 4")
    marks, flat = (len(ids) - 2, len(ids) - 1), model.shape.flat(unit)

    def log_odds(factor):
        logprobs = scaled(reference, ids, unit, factor, off)[
            [at - 1 for at in marks], [ids[at] for at in marks]
        ]
        return float((logprobs - torch.log1p(-logprobs.exp())).mean())

    texts = [Marked(ids, marks, ()), Marked(ids, marks, (1,))]
    effect = habits.effects_and_costs(model, texts, unit.kind, Change(off), 0)["effect"][flat]
    assert effect / 2 == pytest.approx((log_odds(1.02) - log_odds(0.98)) / 0.04, rel=0.02, abs=1e-4)

    def kl(factor):
        intact, changed = (scaled(reference, ids, unit, x)[:-1] for x in (1, factor))
        return float((intact.exp() * (intact - changed)).sum())

    spared = [Marked(ids, (), tuple(range(1, len(ids))))]
    costs = [
        habits.effects_and_costs(model, spared, unit.kind, INTACT, seed)["cost"][flat] for seed in range(60)
    ]
    assert abs(np.mean(costs) - kl(0.95) / 0.05**2) < 3 * np.std(costs) / 60**0.5
    measured = habits.divergences(model, [Query(ids[:1], ids[1:])], Change(frozenset([unit])))["kl"].item()
    assert measured == pytest.approx(kl(0), rel=0.01, abs=1e-5)


def test_of_sets_on_one_spot_the_tested_or_else_the_largest_is_named():
    rows = [(0, 1, 0), (1, 0.8, 0), (3, 1, 0), (10, 0, 0.1), (20, 0, 0.101), (40, 0, 0.2)]
    growth = pd.DataFrame(rows, columns=["k", "rate", "loss"]).assign(chosen=lambda own: own["k"] == 10)
    assert sorted(growth.loc[reply_figures._named(growth), "k"]) == [1, 3, 10, 40]
