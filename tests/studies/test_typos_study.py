"""The typo study's tables, recomputed from its exported samples with plain hooks."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
import tiny
from panel import Panel
from reference import Reference
from scipy import stats

from lesion.core import LesionError, figures, load_model, run_typos
from lesion.core.charts.catalogue import captions
from lesion.core.data.papers.typos import INPUTS
from lesion.core.data.papers.words import DEFAULT_PROMPT, SLOT
from lesion.core.experiments.samples import ids_of
from lesion.core.export.methods import methods_paragraph
from lesion.core.inspect import details
from lesion.core.model.units import Unit
from lesion.core.runs.run import shape_of
from lesion.core.runs.store import Store, is_example
from lesion.core.tasks.registry import TASKS, findings
from lesion.core.tasks.typos import blocks


@pytest.fixture(scope="module")
def run(finished):
    return finished["typos"]


@pytest.fixture(scope="module")
def reference(trained):
    return Reference(trained)


def part(run, role):
    return [row for _, row in run["samples"].iterrows() if row["role"] == role]


def answers(reference, row, name, edit=None):
    prompt, answer = ids_of(row[f"{name}_ids"]), ids_of(row["answer_ids"])
    *said, following = reference.run(prompt + answer, edit)[0][len(prompt) - 1 :].argmax(-1).tolist()
    after = tiny.byte_level().decode([following])[:1]
    return tuple(said) == answer and not (after.isalnum() or after == "-")


def top_units(run, kind):
    return [Unit(kind, row.layer, getattr(row, kind)) for row in run[f"{kind}s"].query("top").itertuples()]


def test_every_stage_has_tables_and_the_parts_share_no_word(run):
    assert run.record["stages"] == [
        "samples",
        "deltas",
        "ablation",
        "curve",
        "many",
        "kinds",
        "damage",
        "roles",
        "dose",
    ]
    assert {"curve", "many_layers", "kind_overlap", "damage_layers", "roles", "stability"} <= set(run)
    identify, evaluate = ({row["word"] for row in part(run, role)} for role in ("identify", "evaluate"))
    assert (len(identify), len(evaluate), identify & evaluate) == (8, 16, set())


def test_typos_go_into_the_most_important_tokens(run, reference):
    for row in part(run, "identify"):
        weights = reference.importance(ids_of(row["clean_ids"]), ids_of(row["answer_ids"]))
        opening, closing = (n for n, token in enumerate(row["clean_tokens"][:-1]) if '"' in token)
        letters = [n for n in range(opening + 1, closing) if any(map(str.isalpha, row["clean_tokens"][n]))]
        assert set(sorted(letters, key=lambda n: -weights[n])[:3]) <= set(row["clean_marked"])


def test_delta_and_its_interval(run, reference):
    found = [
        [
            reference.typo_scores(ids_of(row[f"{name}_ids"]), list(row[f"{name}_marked"]))
            for row in part(run, "identify")
        ]
        for name in INPUTS
    ]
    for kind, pick, count in (("neuron", lambda s: s[0], 12), ("head", lambda s: s[1].mean(0), 2)):
        clean, typo, split = np.array([[pick(scores) for scores in rows] for rows in found])
        difference = typo - np.where(clean.mean(0) >= split.mean(0), clean, split)
        delta, table = difference.mean(0), run[f"{kind}s"]
        np.testing.assert_allclose(table["delta"], delta, atol=1e-5)
        clear = np.abs(clean.mean(0) - split.mean(0)) > 1e-5
        np.testing.assert_allclose(
            (table["high"] - delta)[clear], (2.3646 * difference.std(0, ddof=1) / 8**0.5)[clear], atol=1e-4
        )
        assert set(table.index[table["top"]]) == set(
            np.argsort(-(delta if kind == "neuron" else abs(delta)))[:count]
        )
        assert list(run["delta_summary"].query("kind == @kind")["value"]) == pytest.approx(
            [delta.mean(), delta.std()], abs=1e-5
        )
    assert list(run["neuron_layers"]["count"]) == list(run["neurons"].groupby("layer")["top"].sum())


def test_the_ablation_table_and_its_specificity(run, reference):
    table, rows = run["ablation"].set_index(["units", "choice", "input"])["accuracy"], part(run, "evaluate")
    assert len(table) == 7 * 3
    assert table["none", "none", "clean"] == 1
    for kind in ("neuron", "head"):
        edit = reference.setting(top_units(run, kind), lambda site, layer, x: x * 0)
        for name in INPUTS:
            assert table[f"{kind}s", "top", name] == np.mean(
                [answers(reference, row, name, edit) for row in rows]
            )
    draws = run["ablation_draws"].groupby(["units", "choice", "input"])["accuracy"].mean()
    pd.testing.assert_series_equal(draws, table.sort_index())
    for row in run["specificity"].query("measure == 'accuracy'").itertuples():
        loss = table.sort_index()["none", "none"] - table.sort_index()[row.units, row.choice]
        assert row.specificity == pytest.approx(loss["typo"] - loss["clean"])


def test_the_curve_starts_clean_and_meets_the_ablation_table(trained, words_file):
    run = run_typos(trained, words=words_file, typos=2, stages=["ablation", "curve"])
    curve, intact = (
        run["curve"].set_index(["typos", "input"])["accuracy"],
        run["ablation"].query("units == 'none'"),
    )
    assert list(curve[0]) == [1, 1]
    assert dict(curve[2]) == dict(intact.set_index("input")["accuracy"].drop("clean"))


def test_damage_compares_equally_many_samples(run, reference):
    survived = sum(answers(reference, row, "typo") for _, row in run["samples"].iterrows())
    assert set(run["damage_layers"]["n"]) == {min(survived, 24 - survived)}


def test_many_typos_under_the_threshold_of_few(run):
    threshold = run["neurons"].query("top")["delta"].min()
    above = run["many_bands"][run["many_bands"]["view"].str.contains("threshold")]
    assert above["count"].sum() == (run["many_neurons"]["delta"] >= threshold).sum()


def test_a_role_is_a_real_intervention_on_held_out_words(trained, words_file, reference):
    run = run_typos(trained, words=words_file, stages=["roles"], neuron_share=0.05)
    members = run["role_members"].query("kind == 'neuron' and nominated == 'damage'")
    group = [Unit(*row) for row in members[["kind", "layer", "index"]].itertuples(index=False)]
    single = run["roles"].iloc[-1]

    def effect(units, name):
        changes = []
        for row in part(run, "evaluate"):
            prompt, clean, answer = (ids_of(row[f"{key}_ids"]) for key in (name, "clean", "answer"))
            donor, shift = reference.run(clean + answer)[1], len(prompt) - len(clean)
            carried = range(row[f"{name}_marked"][-2], len(prompt + answer))
            sources = [max(0, n - shift) for n in range(len(prompt + answer))]
            edit = reference.setting(
                units, lambda site, layer, x, d=donor, s=sources: d[site, layer][s], list(carried)
            )
            changes.append(reference.logprob(prompt, answer, edit) - reference.logprob(prompt, answer))
        return np.mean(changes)

    for row, units in (
        (run["role_groups"].iloc[1], group),
        (single, [Unit(single["kind"], single["layer"], single["index"])]),
    ):
        typo, split = effect(units, "typo"), effect(units, "split")
        assert [row["typo_effect"], row["split_effect"], row["specific"]] == pytest.approx(
            [typo, split, typo - split], abs=1e-4
        )
    by_unit = run["role_samples"].pivot(index="sample", columns="units", values="typo_effect")
    effects = by_unit[[str(Unit(*unit)) for unit in run["roles"][["kind", "layer", "index"]].to_numpy()]]
    p = stats.ttest_1samp(effects, 0).pvalue
    np.testing.assert_allclose(run["roles"]["p"], np.nan_to_num(p, nan=1), atol=1e-6)
    signs = np.where(effects.mean() < 0, "compensation", "damage")
    decided = stats.false_discovery_control(run["roles"]["p"]) <= 0.05
    assert list(run["roles"]["role"]) == list(np.where(decided, signs, "undecided"))


def test_a_steady_effect_gets_its_role_and_noise_gets_none(trained, words_file, monkeypatch):
    def planted(measured, choice="top"):
        arms = sum(arm.choice == choice for arm in measured.arms)
        effects = np.tile([[0.1], [-0.1]], (len(measured.samples) // 2, arms))
        effects[:, :2] += [-1, 1]
        return effects

    monkeypatch.setattr("lesion.core.tasks.typos.roles._changes", planted)
    roles = run_typos(trained, words=words_file, samples=12, stages=["roles"], draws=1)["roles"]["role"]
    assert list(roles) == ["compensation", "damage", *["undecided"] * (len(roles) - 2)]


def test_live_toggles_and_details_agree_with_the_stored_tables(run, trained):
    model = load_model(trained)
    live = Panel(model, run).look(top_units(run, "neuron"))
    stored = run["ablation"].query("units == 'neurons' and choice == 'top'").set_index("input")
    assert {name: measured.accuracy()["accuracy"][1] for name, measured in live.items()} == dict(
        stored["accuracy"]
    )
    unchanged = Panel(model, run).preview(shape_of(run).units("head"), scale_by=1)
    assert np.ptp(unchanged["answer_probability"]) < 1e-5
    neuron = top_units(run, "neuron")[0]
    exciting = details.exciting_samples(model, run, neuron).query("input == 'typo'")
    assert exciting["score"].is_monotonic_decreasing
    assert exciting["score"].mean() >= run["neurons"].loc[model.shape.flat(neuron), "typo"]


def test_a_sample_depends_on_the_seed_and_on_itself_alone(trained, words_file):
    table = pd.read_csv(words_file)
    inputs = [
        run_typos(trained, words=words, seed=seed, stages=[])["samples"]
        .set_index("word")["split_ids"]
        .map(tuple)
        for words, seed in ((table, 0), (table[::-2], 0), (table, 1))
    ]
    assert dict(inputs[1]).items() <= dict(inputs[0]).items()
    assert dict(inputs[2]) != dict(inputs[0])


def test_screening_all_keeps_the_likeliest(trained, words_file):
    everything = run_typos(trained, words=words_file, stages=[])["samples"]
    best = run_typos(trained, words=words_file, stages=[], samples=6, screen_all=True)["samples"]
    assert list(best["word"]) == list(everything.nlargest(6, "logprob")["word"])


def test_models_of_one_tokenizer_share_samples_and_importance(trained, words_file, tmp_path):
    net = Reference(trained).net
    net.model.layers[0].self_attn.o_proj.weight.data *= 0.7
    sibling, options = (
        tiny.save(net, tmp_path / "sibling"),
        {"words": words_file, "stages": [], "samples": 8, "screen_all": True},
    )

    def inputs(model, **helpers):
        return dict(
            run_typos(model, **options, **helpers)["samples"].set_index("word")["typo_ids"].map(tuple)
        )

    assert inputs(sibling) != inputs(trained)
    assert inputs(sibling, samples_from=trained, importance_from=trained) == inputs(trained)
    stranger = shutil.copytree(trained, tmp_path / "stranger")
    tiny.save(net, stranger, tiny.byte_level(split_digits=False))
    with pytest.raises(LesionError, match="different tokenizers"):
        inputs(trained, importance_from=str(stranger))


def test_dropped_words_are_counted_by_reason(trained, words_file):
    table = pd.read_csv(words_file)
    odd = pd.DataFrame(
        {"word": ["dog", "zzz", "cat", "cow"], "definition": ["a Dog", "a farm animal", "123", "moo " * 3000]}
    )
    run = run_typos(trained, words=pd.concat([table, table[:2], odd]), stages=[])
    assert dict(run["dropped"].itertuples(index=False)) == {
        "listed twice": 2,
        "the definition contains the word": 1,
        "answered wrongly": 1,
        "no token can take a typo": 1,
        "the prompt is too long for the model": 1,
    }
    assert "24 samples and not 48" in run.record["notes"]["samples"][0]
    assert run.title.endswith(", 24 samples")


def test_a_model_that_knows_no_word_gets_a_sentence_and_leaves_no_run(folder_of, words_file, store):
    with pytest.raises(LesionError, match=r"Too few samples.*24 answered wrongly.*stronger model"):
        run_typos(folder_of("llama"), words=words_file)
    assert not (store / "runs").exists()


def test_identifying_on_all_leaves_nothing_to_ablate_and_says_so(trained, words_file):
    run = run_typos(trained, words=words_file, identify=24, stages=["deltas", "ablation"])
    assert run["heads"]["n"][0] == 24
    assert "No sample is held out" in run.record["notes"]["ablation"][0]


def test_the_sums_held_do_not_grow_with_the_samples(trained, words_file, monkeypatch):
    held = []
    monkeypatch.setattr(blocks, "BLOCKS", 3)
    monkeypatch.setattr(
        blocks.DeltaBlocks, "summary", lambda self: held.append((self.n, self.count)) or pd.DataFrame()
    )
    for identify in (6, 24):
        run_typos(trained, words=words_file, identify=identify, stages=["deltas"])
    assert held == [(6, 3), (24, 3)]


def test_the_example_says_how_much_of_its_strongest_heads_change_needs_no_typo():
    example = next(run for run in Store().runs() if is_example(run) and run.study == "typos")
    assert re.search(r"[Hh]ead 22\.8 .* 94% of its change", findings(example)["deltas"])
    tables = figures(example)["strongest_heads"].to_dict()["datasets"].values()
    rows = [row for table in tables for row in table if row.get("unit") == "22.8"]
    assert any("94%" in row.get("text", "") for row in rows)
    changes = {row["input"]: row["change"] for row in rows if "change" in row}
    assert changes == pytest.approx({"typo": 0.691 - 0.729, "split": 0.693 - 0.729}, abs=0.001)


@pytest.mark.parametrize(
    ("typo", "split", "said"),
    [
        (0.3, 0.35, "75% of its change"),
        (0.9, 0.6, "25% of its change"),
        (0.6, 0.8, "even further"),
        (0.3, 0.6, "the other way"),
        (0.5, 0.8, "typo leaves it unchanged"),
    ],
)
def test_a_units_change_with_a_split_is_put_in_words_for_every_order_of_its_scores(typo, split, said):
    assert said in blocks.split_words(pd.DataFrame({"clean": [0.5], "typo": [typo], "split": [split]}))[0]


def prompts(words, copies=1):
    """The tiny model's own questions. Copies differ in one letter of their misspelling, and share an answer."""
    return [
        {"prompt": text, "answer": word.word}
        | ({"misspelt": text.replace("means", f"me{'xqzj'[copy]}ans")} if copies > 1 else {})
        for word in words
        for text in [DEFAULT_PROMPT.replace(SLOT, word.definition)]
        for copy in range(copies)
    ]


OF_WORD_LISTS = re.compile(r"\b(words?|definitions?)\b", re.IGNORECASE)


def test_a_run_on_prompts_never_speaks_of_words_and_definitions(trained, monkeypatch):
    said = []
    monkeypatch.setattr(
        "lesion.core.interface.notebook.ProgressBar.advance", lambda _, label, *rest: said.append(label)
    )
    stages = [name for name, stage in TASKS["typos"].stages.items() if not stage.given]
    run = run_typos(trained, words=prompts(tiny.WORDS[:12]), stages=stages, draws=1, curve=[0, 2], many=2)
    assert set(stages) - set(run.findings) <= {"samples", "damage"}
    said += [
        *run.findings.values(),
        *captions(run).values(),
        methods_paragraph(run),
        *run["dropped"]["reason"],
    ]
    said += [note for notes in run.record["notes"].values() for note in notes]
    said += [stage.question for stage in TASKS["typos"].stages.values()]
    said += [
        text for chart in figures(run).values() for text in re.findall(r'"text": "[^"]*"', chart.to_json())
    ]
    assert [text for text in said if OF_WORD_LISTS.search(text)] == []


def test_refusals_of_prompts_speak_of_prompts_and_answers(trained, folder_of):
    for model, rows, given, sentence in (
        (trained, prompts(tiny.WORDS[:1], 4), {}, "All 4 prompts .* the same answer"),
        (trained, prompts(tiny.WORDS[:2], 4), {"identify": 2}, "Every answer has more than 2 prompts.*to 4"),
        (folder_of("llama"), prompts(tiny.WORDS), {}, "0 usable prompts"),
    ):
        with pytest.raises(LesionError, match=sentence) as refusal:
            run_typos(model, words=rows, stages=[], **given)
        assert not OF_WORD_LISTS.search(str(refusal.value))


def test_prompts_with_only_two_answers_are_split_between_them(trained):
    run = run_typos(trained, words=prompts(tiny.WORDS[:2], 4), stages=[])
    assert run["samples"].groupby("role")["word"].agg(["nunique", "size"]).to_numpy().tolist() == [[1, 4]] * 2
    assert any("share no answer" in note for note in run.record["notes"]["samples"])
