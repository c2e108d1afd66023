"""Explanations against plain hooks, and what a user can ask for."""

import re
import shlex
import shutil
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers
from reference import Reference
from transformers import AutoModelForCausalLM

from lesion.core import LesionError, explain, load_model, open_run
from lesion.core.charts.catalogue import figures
from lesion.core.charts.node_graph import node_graph
from lesion.core.charts.node_layout import prompt_row
from lesion.core.cli.parser import main
from lesion.core.data.papers.arithmetic import unrelated_sentences
from lesion.core.export import formats
from lesion.core.inspect.cut_prompt import after_cutting, both_replies
from lesion.core.methods import explaining
from lesion.core.model.nodes import Node, parse_nodes
from lesion.core.model.units import Unit
from lesion.core.requests.execute import run_study
from lesion.core.requests.matching import outdated
from lesion.core.requests.request import Request
from lesion.core.runs.run import shape_of, stage_tables
from lesion.core.runs.store import Store
from lesion.core.stages.progress import Progress
from lesion.core.tasks.explain.retelling import retold
from lesion.core.tasks.explain.roles import USUAL_NODES, nodes_of, roles_of
from lesion.core.tasks.explain.settings import ExplainSettings
from lesion.core.tasks.explain.words import Words
from lesion.core.tasks.registry import TASKS, findings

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

    def token_link(self, node, source):
        """Cut one head's value at the source, and let that one node alone take what the head then gives."""
        (_, layer, head), columns = (
            node.unit,
            self.reference.columns(node.unit, self.intact["head", node.unit.layer]),
        )

        def edit(site, at, x):
            if (site, at) == ("v", layer):
                x[source, head] = self.cut_values("head", layer)[source, columns]

        return self.effect(node, source=self.reference.run(self.ids, edit)[1])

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
        shown = run["nodes"].query("shown")
        directs = [self.effect(node, frozen=True) for node in nodes_of(shown[::every])]
        np.testing.assert_allclose(shown["direct"][::every], directs, atol=1e-4)
        read = shown.dropna(subset="reads_position")
        assert len(read) and read["reads_effect"].abs().max() > 0.01
        through = list(map(self.token_link, nodes_of(read), read["reads_position"]))
        np.testing.assert_allclose(read["reads_effect"], through, atol=1e-4)
        for row in run["looks"][:: 7 * every].itertuples():
            _, layer, head = Unit.parse(row.unit)
            plain = self.intact["attention", layer][head, row.position, row.source]
            assert row.attention == pytest.approx(float(plain), abs=1e-4)
        cuts = pd.concat([cuts, run["graph_cuts"][:: 3 * every]])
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
    plain.assert_equal(run, every=3)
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
    *_, (intact, changed) = both_replies(llama, run, cut, Store(), 12)
    assert (intact[0], changed[0]) == (llama.tokens.decode(tuple(run["reply"]["id"][:12])), said.reply)


def test_what_a_node_writes_is_its_output_through_the_final_norm_and_the_unembedding(folder_of, llama):
    run = explain(PROMPT, llama, ablation="zero", stages=["nodes"])
    plain, writers = Plain(folder_of("llama"), run), run["nodes"].query("writes != ''")
    net, last = plain.reference.net, len(plain.ids) - 1
    assert {node.unit.kind for node in nodes_of(writers)} == {"head", "neuron"}
    streams = []
    with (
        torch.no_grad(),
        net.model.norm.register_forward_pre_hook(lambda _, given: streams.append(given[0][0])),
    ):
        plain.reference.run(plain.ids)
        for (unit, _), row in zip(nodes_of(writers), writers.itertuples(), strict=True):
            layer, values = net.model.layers[unit.layer], plain.intact[unit.kind, unit.layer][last]
            if unit.kind == "neuron":
                read = layer.post_attention_layernorm(
                    plain.intact["resid", unit.layer]
                    + layer.self_attn.o_proj(plain.intact["head", unit.layer])
                )
                values = values * layer.mlp.up_proj(read)[last]
            out = layer.self_attn.o_proj if unit.kind == "head" else layer.mlp.down_proj
            columns = plain.reference.columns(unit, values)
            written = out.weight[:, columns] @ values[columns]
            scores = net.lm_head(net.model.norm(written))[: llama.tokens.size]
            assert row.writes.split(" ") == list(map(llama.tokens.label, scores.topk(5).indices.tolist()))
            without = plain.score(net.lm_head(net.model.norm(streams[0] - written)))
            assert row.writes_effect == pytest.approx(float(without - plain.before), abs=1e-4)
            compared = {
                llama.tokens.label(token): scores[token]
                for token in (plain.answer, *plain.rivals)
                if token < len(scores)
            }
            assert not row.raises or (scores > compared[row.raises]).float().mean() <= 0.01
            assert not row.lowers or (scores < compared[row.lowers]).float().mean() <= 0.01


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
    whole = explaining.estimate_graph(llama, ids, None, None, {})
    for (layer, head, position), direct in zip(whole["head_nodes"][:8], whole["head_directs"], strict=False):
        node = Node(Unit("head", layer, head), position)
        less, more = (plain.effect(node, source=source, frozen=True) for source in nudged)
        assert (less - more) / 0.02 == pytest.approx(direct, abs=0.005)
    llama.gradient_budget = 1
    for name, values in explaining.estimate_graph(llama, ids, None, None, {}).items():
        np.testing.assert_allclose(values, whole[name], atol=1e-5, err_msg=name)


def test_no_estimate_outranks_a_shown_node_and_controls_match_kind_layer_and_position(llama):
    run = explain(PROMPT, llama)
    nodes = run["nodes"]
    assert nodes.query("shown")["exact"].all() and nodes["shown"].sum() == 40
    assert nodes.loc[nodes[["effect", "direct"]].abs().max(axis=1).nlargest(28).index, "shown"].all()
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


@pytest.mark.parametrize("chat", [False, True])
def test_a_later_token_of_the_reply_can_be_contrasted(trained, tmp_path, chat):
    net = transformers.AutoModelForCausalLM.from_pretrained(trained)
    model = load_model(tiny.save(net, tmp_path / "model", chat=True))
    later = explain("The sum of", model, token=1, versus="plus", chat=chat, stages=["nodes"])
    row, ids = later["answer"].iloc[0], later["samples"]["prompt_ids"][0].tolist()
    logits, (rival,) = net(torch.tensor([ids])).logits[0, -1].detach(), model.tokens.encode(" plus")[-1:]
    assert row["versus"] == "␣plus" and row["id"] == logits.argmax()
    assert row["score"] == pytest.approx(float(logits.max() - logits[rival]), abs=1e-3)


def test_an_answer_of_several_tokens_an_unlikely_one_and_a_contrast(trained):
    several = explain(PROMPT, trained, answer=" zqxj")
    assert "tokens (" in several.record["notes"]["samples"][0]
    assert several.findings["nodes"].startswith("The model would say")
    assert "ranks number" in several.findings["nodes"]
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
        (PROMPT, {"answer": " zqxj", "versus": " 7", "token": 1}, "no later token"),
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


def test_no_strong_node_is_missed_for_a_poor_estimate(tmp_path):
    config = tiny.random_net("llama", initializer_range=0.5, num_key_value_heads=8).config
    torch.manual_seed(0)
    folder = tiny.save(AutoModelForCausalLM.from_config(config).eval(), tmp_path / "sharp")
    run = explain(PROMPT, folder, ablation="zero", stages=["nodes"])
    plain, nodes = Plain(folder, run), run["nodes"]
    heads = [Node(unit, at) for unit in shape_of(run).units("head") for at in range(len(plain.ids))]
    strongest = sorted(heads, key=lambda node: -abs(plain.effect(node)))[:6]
    assert set(strongest) <= set(nodes_of(nodes.query("shown and exact")))
    best_guesses = nodes_of(nodes[~nodes["unit"].str.startswith("n")].sort_values("estimate", key=abs)[-28:])
    assert not set(strongest) <= set(best_guesses), "the estimates are too good here to show anything"


def test_a_chat_template_is_folded_and_the_users_words_and_the_reply_are_not(tmp_path):
    folder = tiny.save(tiny.random_net("llama"), tmp_path / "chat", chat=True)
    run = explain("user 3", folder, chat=True, system="Be kind", prefill="It is", token=1, stages=["nodes"])
    words = Words.of(run)
    own = "".join(label for at, label in enumerate(words.labels) if at not in words.template)
    assert own.replace("␣", "") == "Bekinduser3Itis" + words.labels[-1].replace("␣", "")
    row = prompt_row(words, [])
    assert [word.text for word in row if word.folded] == ["template"] * 3
    assert words.name(min(words.template)) == "the chat template"


def test_a_word_is_named_whole_and_by_its_turn():
    words = Words(["When", "␣John", "␣met", "␣Port", "ugal", ",", "␣John", "␣", "1", "2"])
    assert [words.name(at) for at in (1, 4, 6, 7, 9)] == [
        *("the first “John”", "“Portugal”", "the second “John”", "the space", "“2”"),
    ]


@pytest.mark.parametrize("prompt", ["7", PROMPT, "One two three four five six seven eight nine ten. " * 4])
def test_a_graph_of_any_size_has_its_nodes_in_boxes_that_do_not_overlap(llama, prompt):
    run = explain(prompt, llama, stages=["nodes"])
    for count in (1, USUAL_NODES, 40):
        _, _, frames, _, nodes, _ = (layer.data for layer in node_graph(run, count).layer)
        assert set(map(Node.parse, nodes["part"])) == set(nodes_of(run["nodes"][:count]))
        for table in (frames, nodes):
            assert table["x"].min() >= 0
            for one, other in combinations(table.itertuples(), 2):
                assert one.x2 <= other.x or other.x2 <= one.x or one.y2 <= other.y or other.y2 <= one.y
        assert 1 <= len(retold(run, count)[0]) <= 5


def test_the_sentences_say_what_the_tables_hold():
    row = {
        "position": 3,
        "token": "␣to",
        "exact": True,
        "shown": True,
        "reads_share": 0.9,
        "reads_position": 0,
        "raises": "",
        "lowers": "",
    }
    nodes = [
        row | {"unit": "9.9", "effect": -0.1, "direct": -2, "writes_effect": -2, "raises": "␣Ann"},
        row | {"unit": "8.6", "effect": -1, "direct": 0, "reads_position": 2, "reads_effect": -0.9},
        # The measured link carries little of this head's effect, so it is not said to read that token.
        row | {"unit": "7.3", "effect": -0.5, "direct": 0, "reads_position": 1, "reads_effect": 0.4},
        row | {"unit": "10.7", "effect": 1, "direct": 1, "writes_effect": 1, "lowers": "␣Ann"},
    ]
    answer = {"token": "␣Ann", "probability": 0.5, "rank": 1, "versus": "", "likeliest": "␣Ann"}
    tables = {
        "nodes": pd.DataFrame(nodes),
        "answer": pd.DataFrame([answer]),
        "samples": pd.DataFrame([{"prompt_tokens": ["Ann", "␣Bob", "␣Bob", "␣to"]}]),
        "graph_cuts": pd.DataFrame([{"k": 3, "probability": 0.02, "likeliest": "␣the"}]),
    }
    assert retold(tables) == (
        [
            "The model says “Ann” (50%), and its strongest heads take most from “Ann”.",
            "Head 9.9 reads “Ann” and raises “Ann”, and head 8.6 reads the second “Bob”.",
            "Head 7.3 supports “Ann”.",
            "Other nodes make up for head 9.9: cutting it alone takes away less than half of what it gives “Ann”.",
            "Cutting the 3 drawn nodes that support “Ann” takes it from 50% to 2%, and the model then says “the”.",
        ],
        ["On the other side, head 10.7 reads “Ann” and lowers “Ann”."],
    )


def test_an_explanation_of_the_last_release_is_told_and_drawn_without_what_it_lacks(fixtures, store):
    shutil.copytree(fixtures / "store-7d3d3a7", store)
    (run,) = (run for run in Store().runs() if run.id == "explain-2f7e05e014de")
    assert "direct" not in run["nodes"] and "does not say what its nodes read" in outdated(run)[0]
    said = findings(run)["nodes"]
    assert said.startswith("The model ") and " read" not in said and "make up" not in said
    graph = figures(run)["graph"]
    assert list(graph.layer[-1].data["unit"].sort_values()) == sorted(run["nodes"]["unit"][:USUAL_NODES])
    assert formats.as_image(graph, "svg").count(b"<text") > USUAL_NODES


def drawn(run):
    """The nodes of the usual graph at the last position, each with the words on its box."""
    roles = roles_of(run, words := Words.of(run), USUAL_NODES)
    return {
        role.row.unit: ", ".join(deed.said() for deed in (role.takes, role.gives) if deed)
        for role in roles
        if role.node.position == words.last
    }


@pytest.mark.real
def test_gpt2_is_told_as_the_papers_on_indirect_objects_and_induction_tell_it():
    model = load_model("openai-community/gpt2")
    run = explain("When Mary and John went to the store, John gave a drink to", model, stages=["nodes"])
    labels, told = drawn(run), " ".join(retold(run)[0])
    assert {labels[head] for head in ("9.9", "9.6", "10.0")} == {"reads “Mary”, raises “Mary”"}
    assert labels["10.7"] == "reads “Mary”, lowers “Mary”"
    assert any(
        labels.get(head, "").startswith("reads the second “John”") for head in ("7.3", "7.9", "8.6", "8.10")
    )
    assert re.search(r"Other nodes make up for [^:]*9\.9\b", told) and "reads the second “John”" in told

    run = explain("Here is a list: lamp quartz maple doctor river lamp quartz", model, stages=["nodes"])
    induction = {"5.1", "5.5", "6.9", "7.2", "7.10"}
    assert any(label.startswith("reads “maple”") for head, label in drawn(run).items() if head in induction)


@pytest.mark.real
def test_two_heads_of_the_default_model_each_read_one_operand():
    run = explain("The sum of 3 and 4 is ", load_model(), stages=["nodes"])
    labels, told = drawn(run), " ".join(retold(run)[0])
    assert labels["24.2"].startswith("reads “3”") and labels["24.9"].startswith("reads “4”")
    assert "24.2 reads “3”" in told and "24.9 reads “4”" in told
