"""What the records of settings and stages promise is what the studies do."""

import re
import runpy
import shlex

import numpy as np
import pytest
import tiny
from panel import Panel
from reference import Reference

from lesion.core import (
    LesionError,
    figures,
    load_model,
    run_arithmetic,
    run_pairs,
    run_prompts,
    run_task,
    run_typos,
)
from lesion.core.cli.parser import main
from lesion.core.experiments.samples import read_targets
from lesion.core.export.methods import methods_paragraph
from lesion.core.model.units import parse_units
from lesion.core.requests.request import Request
from lesion.core.runs.run import stage_tables
from lesion.core.runs.store import PACKAGE
from lesion.core.tasks.registry import TASKS

pytestmark = pytest.mark.slow
STUDIES = [name for name, task in TASKS.items() if task.tests_sets]

PAIRS = PACKAGE / "core/data/examples/pairs.csv"
RUN = {
    "arithmetic": run_arithmetic,
    "typos": run_typos,
    "pairs": lambda **given: run_pairs(PAIRS, **given),
    "prompts": lambda **given: run_prompts(PAIRS, **given),
}


def assert_declared(run):
    for stage, names in stage_tables(run).items():
        for name in names:
            declared = TASKS[run.study].stages[stage].tables[name].columns
            assert not set(run[name].columns) - set(declared), name


@pytest.mark.parametrize("study", STUDIES)
def test_every_table_has_just_the_columns_that_its_stage_declares(finished, study):
    run = finished[study]
    assert_declared(run)
    for stage in run.record["stages"]:
        for name, table in TASKS[study].stages[stage].tables.items():
            if name != "heads_by_template" or study == "arithmetic":
                assert set(table.columns) - set(run[name].columns) <= {
                    "estimate",
                    "magnitude",
                    "exact",
                    "metric_before",
                    "metric_after",
                } | ({"position"} if name == "neurons" else set()), name


@pytest.mark.parametrize("study", STUDIES)
def test_a_set_stage_is_declared_too(finished, trained, words_file, study):
    given = {"typos": {"words": words_file, "samples": 8}, "arithmetic": {"samples": 8}}.get(study, {})
    run = RUN[study](model=trained, units="1.2,m0", **given)
    assert run.record["stages"] == ["samples", "set"]
    assert_declared(run)
    assert "Switching off head 1.2 and MLP m0 at every position" in run.findings["set"]
    assert (
        set(run["set_tests"].query("control == 'random'")["draws"]) == {19}
        and "unrelated, model-written prose" in run.findings["set"]
    )
    assert "named_set" in figures(run)


def test_the_manuals_reference_tables_are_up_to_date():
    for path, text in runpy.run_path(str(PACKAGE / "tools/make_docs.py"))["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "run `make docs`"


@pytest.mark.parametrize(
    ("study", "name"), [(s, name) for s in STUDIES for name in TASKS[s].settings.options()]
)
def test_a_setting_of_a_wrong_type_is_named(study, name):
    option = TASKS[study].settings.options()[name]
    for wrong in ({}, 3 if option.kind in (str, tuple, bool) else "3", "no" if option.kind is bool else True):
        if name != "words":  # that argument takes data too
            with pytest.raises(LesionError, match=f"setting ‹{name}› "):
                RUN[study](model="no/model", **{name: wrong})


def test_a_receiver_and_a_set_both_run(trained):
    assert run_pairs(PAIRS, trained, receiver="2.1:v", units="1.2").record["stages"] == [
        "samples",
        "patch",
        "set",
    ]


def test_the_methods_describe_every_stage_that_worked_and_no_other(finished, trained):
    one = [{"prompt": "3 plus 4 is", "counterfactual": "3 plus 5 is", "answer": "7"}]
    paragraph = methods_paragraph(run_pairs(one, trained, stages=["patch", "knockout"]))
    assert "1 pair" in paragraph
    assert "knocked out" not in paragraph
    for study in STUDIES:
        run, settings = finished[study], TASKS[study].settings(**finished[study].record["settings"])
        for stage in run.record["stages"]:
            assert TASKS[study].stages[stage].methods(run, settings)[:60] in methods_paragraph(run)


@pytest.mark.parametrize("family", tiny.EXPERTS)
def test_a_mixture_of_experts_has_heads_and_mlps_in_every_stage_and_no_neurons(folder_of, family):
    model = load_model(folder_of(family))
    stages = ["patch", "knockout", "receivers", "neurons", "circuit", "positions", "total", "dose"]
    run = run_pairs(PAIRS, model, stages=stages, top=6, draws=1, receiver_samples=1)
    assert set(stages) <= set(run.findings)
    assert "mlps" in run and "neurons" not in run
    assert "need a dense MLP" in run.record["notes"]["neurons"][0]
    assert {"heads", "knockout", "mlps", "total_heads"} <= set(figures(run)) and "neurons" not in figures(run)
    with pytest.raises(LesionError, match="need a dense MLP"):
        run_pairs(PAIRS, model, units="n1.2")


def test_typos_on_a_mixture_of_experts(tmp_path, trained, words_file, monkeypatch):
    """No tiny mixture can name a word, so every answer is taken for right."""
    from lesion.core.runs import runner

    compute = runner.compute

    def lenient(model, routine, arguments):
        arrays, worker = compute(model, routine, arguments)
        return arrays | (
            {"correct": arrays["correct"] | True} if routine.__name__ == "answer" else {}
        ), worker

    monkeypatch.setattr(runner, "compute", lenient)
    run = run_typos(
        tiny.save(tiny.random_net("mixtral"), tmp_path / "m"), words=words_file, samples=9, draws=1, curve=[1]
    )
    assert {"deltas", "ablation", "curve", "roles"} == set(run.findings)
    assert set(run["ablation"]["units"]) == {"none", "heads"}
    assert all(
        "need a dense MLP" in run.record["notes"][stage][0] for stage in ("deltas", "many", "kinds", "damage")
    )
    assert {"heads", "ablation", "curve"} <= set(figures(run)) and "neurons" not in figures(run)


def from_the_manual(number, name):
    names = {}
    exec(
        re.findall(r"```python\n(.*?)```", (PACKAGE / "docs/architecture.md").read_text(), re.DOTALL)[number],
        names,
    )
    return names[name]


def test_the_manuals_new_stage_works(trained, finished, monkeypatch):
    monkeypatch.setitem(TASKS["pairs"].stages, "strongest", from_the_manual(0, "STRONGEST"))
    pairs = finished["pairs"]["samples"][["prompt", "counterfactual", "answer"]]
    run = run_pairs(pairs, trained, stages=["strongest", "knockout"], top=1)
    assert_declared(run)
    alone = run["knockout"].query("order == 'effect' and k == 1")
    assert run["strongest"]["logprob"][0] == pytest.approx(alone["logprob"].item(), abs=1e-5)
    assert run.findings["strongest"] == f"Without it, accuracy is {alone['accuracy'].item():.0%}."


def test_the_manuals_new_task_works(trained, monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(TASKS, "counting", from_the_manual(1, "COUNTING"))
    run, units = run_task("counting", trained, samples=6, units="1.2", ablation="zero"), parse_units("1.2")
    assert_declared(run)
    reference = Reference(trained)
    zeroed = reference.setting(units, lambda site, layer, x: 0 * x)
    queries = [sample.inputs["prompt"] for sample in read_targets(run["targets"])]
    expected = [reference.logprob(query.prompt, query.answer, zeroed) for query in queries]
    np.testing.assert_allclose(run["set_samples"].query("choice == 'top'")["logprob"], expected, atol=1e-4)
    live = Panel(load_model(trained), run).look(units)["prompt"]
    np.testing.assert_allclose(live.scores["logprob"][:, 1], expected, atol=1e-4)
    assert main(shlex.split(Request.of_run(run).command())[1:]) == 0
    assert run.id in capsys.readouterr().out
    assert "We used 6 prompts." in methods_paragraph(run) and list(figures(run)) == ["named_set"]
