"""Explanations against plain hooks, and what a user can ask for."""

import shlex

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from reference import Reference

from lesion.core import LesionError, explain, load_model, open_run
from lesion.core.cli.parser import main
from lesion.core.data.papers.arithmetic import unrelated_sentences
from lesion.core.inspect.cut_prompt import after_cutting
from lesion.core.methods import explaining
from lesion.core.model.nodes import Node, parse_nodes
from lesion.core.model.units import Unit
from lesion.core.requests.execute import run_study
from lesion.core.requests.request import Request
from lesion.core.runs.run import stage_tables
from lesion.core.runs.store import Store
from lesion.core.stages.progress import Progress
from lesion.core.tasks.explain.nodes import nodes_of
from lesion.core.tasks.explain.settings import ExplainSettings
from lesion.core.tasks.registry import TASKS

PROMPT = "The sum of 3 and 4 is"


class Plain:
    """An explanation's measurements, each by one whole pass with hooks."""

    def __init__(self, folder, run, means=None):
        self.reference, self.ids = Reference(folder), run["samples"]["prompt_ids"][0].tolist()
        self.answer, self.means = int(run["answer"]["id"][0]), means
        logits, self.intact = self.reference.run(self.ids)
        self.rivals = [token for token in logits[-1].topk(11).indices.tolist() if token != self.answer][:10]
        self.before = self.score(logits)

    def score(self, logits):
        return logits[-1, self.answer] - logits[-1, self.rivals].mean()

    def cut_values(self, site, layer):
        values = torch.zeros_like(self.intact[site, layer])
        if self.means:
            values[0], values[1:] = self.means[site, layer]
        return values

    def run(self, nodes, source=None, frozen=False):
        def edit(site, layer, x):
            if frozen and site in ("head", "recurrent"):
                x[:] = self.intact[site, layer]
            for unit, position in nodes:
                if (unit.kind, unit.layer) == (site, layer):
                    columns = self.reference.columns(unit, x)
                    x[position, columns] = (source[site, layer] if source else self.cut_values(site, layer))[
                        position, columns
                    ]

        return self.reference.run(self.ids, edit)

    def effect(self, node, **how):
        return float(self.score(self.run([node], **how)[0]) - self.before)

    def link(self, row):
        sender = Node(Unit.parse(row.sender), row.sender_position)
        if row.receiver == "logits":
            return self.effect(sender, frozen=True)
        return self.effect(
            Node(Unit.parse(row.receiver), row.receiver_position), source=self.run([sender])[1]
        )

    def assert_equal(self, run, every=1):
        nodes, links, cuts = (
            run["nodes"].query("exact")[::every],
            run["links"][::every],
            run["cuts"][:: 3 * every],
        )
        assert {True, False} == set(run["links"]["receiver"] == "logits")
        np.testing.assert_allclose(
            nodes["effect"], [self.effect(node) for node in nodes_of(nodes)], atol=1e-4
        )
        np.testing.assert_allclose(links["effect"], [self.link(row) for row in links.itertuples()], atol=1e-4)
        expected = [
            float(self.run(parse_nodes(cut))[0][-1].softmax(-1)[self.answer]) for cut in cuts["nodes"]
        ]
        np.testing.assert_allclose(cuts["probability"], expected, rtol=1e-3)


@pytest.mark.parametrize(
    "family",
    [
        f if f in ("gpt2", "mixtral") else pytest.param(f, marks=pytest.mark.slow)
        for f in tiny.FAMILIES | tiny.HYBRIDS
    ],
)
def test_effects_links_and_cuts_equal_plain_hooks(folder_of, family):
    run = explain(PROMPT, folder_of(family), ablation="zero")
    Plain(folder_of(family), run).assert_equal(run, every=3)
    kinds = {node.unit.kind for node in nodes_of(run["nodes"])}
    assert kinds == {"head", "neuron" if run.record["shape"]["neurons"] else "mlp"}


def test_a_cut_gives_the_mean_over_unrelated_sentences_and_the_first_position_has_its_own(folder_of, llama):
    run, reference = explain(PROMPT, llama), Reference(folder_of("llama"))
    seen = [reference.run(llama.tokens.encode(text))[1] for text in unrelated_sentences()]
    means = {
        place: (
            torch.stack([s[place][0] for s in seen]).mean(0),
            torch.cat([s[place][1:] for s in seen]).mean(0),
        )
        for place in seen[0]
        if place[0] in ("head", "neuron")
    }
    plain = Plain(folder_of("llama"), run, means)
    plain.assert_equal(run)
    assert 0 in set(run["nodes"].query("exact")["position"])

    cut = frozenset(nodes_of(run["nodes"][:3]))
    *_, said = after_cutting(llama, run, cut, Store())
    assert said.probability == pytest.approx(float(plain.run(cut)[0][-1].softmax(-1)[plain.answer]), rel=1e-3)
    reply = []
    for _ in range(12):
        reply.append(int(plain.run(cut)[0][-1].argmax()))
        plain.ids.append(reply[-1])
        plain.intact = reference.run(plain.ids)[1]
    assert said.reply == llama.tokens.decode(tuple(reply))


def test_estimates_are_first_order_and_the_same_when_a_long_prompt_goes_back_in_parts(folder_of, llama):
    run = explain(PROMPT, llama, ablation="zero")
    plain, ids = Plain(folder_of("llama"), run), tuple(run["samples"]["prompt_ids"][0].tolist())
    for node, estimate in zip(nodes_of(run["nodes"][:5]), run["nodes"]["estimate"], strict=False):
        nudged = [
            {place: factor * values for place, values in plain.intact.items()} for factor in (0.99, 1.01)
        ]
        assert (
            plain.effect(node, source=nudged[0]) - plain.effect(node, source=nudged[1])
        ) / 0.02 == pytest.approx(estimate, rel=0.01)
    whole = explaining.estimate_nodes(llama, ids, None, None, {})
    llama.gradient_budget = 1
    for name, values in explaining.estimate_nodes(llama, ids, None, None, {}).items():
        np.testing.assert_allclose(values, whole[name], atol=1e-5, err_msg=name)


def test_no_estimate_outranks_a_shown_node_and_controls_match_kind_layer_and_position(llama):
    run = explain(PROMPT, llama)
    nodes = run["nodes"]
    assert nodes.query("shown")["exact"].all() and nodes["shown"].sum() == 40
    assert nodes.query("not exact")["effect"].abs().max() <= nodes.query("shown")["effect"].abs().min()
    for k, rows in run["cuts"].groupby("k"):
        sets = list(map(parse_nodes, rows["nodes"]))
        assert sets[0] == set(nodes_of(nodes.query("exact").nsmallest(k, "effect")))
        assert (
            len({tuple(sorted((n.unit.kind, n.unit.layer, n.position) for n in some)) for some in sets}) == 1
        )
        assert len(set(sets)) == len(sets) and (k < 5 or len(sets) == 20)
    for stage, names in stage_tables(run).items():
        for name in names:
            assert list(run[name].columns) == list(TASKS["explain"].stages[stage].tables[name].columns)


def test_a_graph_of_estimates_comes_first(llama):
    early = []

    class Watching(Progress):
        def partial(self, tables):
            early.append(tables())

    run = run_study(ExplainSettings(prompt=PROMPT), llama, progress=Watching(), store=Store())
    assert not early[0]["nodes"]["exact"].any() and early[0]["nodes"]["shown"].sum() == 40
    assert set(early[0]["nodes"]["effect"]) == set(run["nodes"]["estimate"].astype(float))


def test_a_later_token_has_the_earlier_ones_in_its_prompt(llama):
    first, later = explain(PROMPT, llama), explain(PROMPT, llama, token=2)
    reply = first["reply"]["id"].tolist()
    assert first["answer"]["id"][0] == reply[0] and later["answer"]["id"][0] == reply[2]
    assert later["samples"]["prompt_ids"][0].tolist() == [*first["samples"]["prompt_ids"][0], *reply[:2]]


def test_an_answer_of_several_tokens_an_unlikely_one_and_a_contrast(trained):
    several = explain(PROMPT, trained, answer=" zqxj")
    assert "tokens (" in several.record["notes"]["samples"][0]
    assert "It would not say that: it ranks number" in several.findings["nodes"]
    assert " 0%" not in several.findings["nodes"] + several.findings["cuts"]
    contrasted = explain(PROMPT + " ", trained, answer="7", versus="8")
    row = contrasted["answer"].iloc[0]
    assert (row["token"], row["versus"]) == ("7", "8")
    assert row["score"] == pytest.approx(np.log(row["probability"] / row["versus_probability"]), abs=1e-4)


@pytest.mark.parametrize(
    ("prompt", "given", "message"),
    [
        ("", {}, "prompt is empty"),
        (3, {}, "Give one text"),
        ("a b " * 400, {}, "reads at most 160"),
        (PROMPT, {"answer": " 7", "token": 5}, "has no token 5"),
        (PROMPT, {"answer": " 7", "versus": " 7"}, "cannot be explained"),
        (PROMPT, {"versus": " 7", "token": 1}, "no later token"),
        (PROMPT, {"ablation": "resample"}, "one of mean, zero"),
        (PROMPT, {"units": "1.2"}, "no setting units"),
    ],
)
def test_what_cannot_be_explained_is_refused_with_the_reason(llama, prompt, given, message):
    with pytest.raises(LesionError, match=message):
        explain(prompt, llama, **given)


@pytest.mark.slow
def test_the_command_python_and_an_export_give_one_run(folder_of, tmp_path, capsys, monkeypatch):
    folder = tiny.save(tiny.random_net("llama"), tmp_path / "chat", chat=True)
    run = explain("-3 + <b>4</b>", folder, answer="-7", chat=True, prefill="It is ", ablation="zero")
    request, names = Request.of_run(run), {}
    exec(request.python(), names)
    command = shlex.split(request.command())[1:]
    assert main([command[0], "--out", str(tmp_path / "out"), *command[1:]]) == 0
    assert run.id == names["run"].id and run.id in capsys.readouterr().out
    for name, columns in {
        "nodes": "unit position token effect exact",
        "links": "sender sender_position receiver receiver_position effect",
        "cuts": "k choice draw probability",
    }.items():
        assert " ".join(pd.read_csv(tmp_path / f"out/{name}.csv").columns).startswith(columns)
    assert (tmp_path / "out/figures/graph.pdf").exists() and "<b>4" not in (
        tmp_path / "out/report.html"
    ).read_text()
    monkeypatch.setenv("LESION_CACHE", str(tmp_path / "elsewhere"))
    assert open_run(tmp_path / "out/run.zip").findings == run.findings


@pytest.mark.real
def test_gpt2_names_mary_through_the_heads_that_wang_et_al_found():
    prompt = "When Mary and John went to the store, John gave a drink to"
    run = explain(prompt, load_model("openai-community/gpt2"))
    shown = run["nodes"].query("shown and position == 13").set_index("unit")["effect"]
    assert run["answer"]["token"][0] == "␣Mary"
    direct = (
        run["links"].query("receiver == 'logits' and sender_position == 13").set_index("sender")["effect"]
    )
    assert {"9.6", "10.0"} == set(direct.nsmallest(2).index)  # name movers
    assert {"10.7", "11.10"} == set(shown.nlargest(2).index)  # negative name movers
    assert shown["10.0"] < 0 < shown["9.6"]  # later heads more than make up for 9.6
