"""A set that is tested on prompts with answers, and no counterfactuals."""

import numpy as np
import pytest
import tiny
import torch
from panel import Panel
from reference import Reference

from lesion.core import LesionError, ask, load_model, run_pairs, run_prompts
from lesion.core.cli.parser import main
from lesion.core.data.papers.arithmetic import unrelated_sentences
from lesion.core.experiments.samples import read_targets
from lesion.core.model.units import parse_units

pytestmark = pytest.mark.filterwarnings("ignore:The (prompt|prefill) ends in a space")
ROWS = [
    {"prompt": f"The sum of {n} and 1 is", "answer": answer}
    for n, answer in enumerate(["2", "9", "4", "x"], 1)
]
UNITS = "1.2,n1.3"


@pytest.fixture(scope="module")
def model(trained):
    return load_model(trained)


@pytest.mark.parametrize("action", ["zero", "mean"])
def test_every_prompt_is_tested_as_plain_hooks_would(trained, model, action):
    run, reference = run_prompts(ROWS, model, units=UNITS, ablation=action), Reference(trained)
    seen = [
        reference.run(model.tokens.encode(text)[: model.shape.context])[1] for text in unrelated_sentences()
    ]

    def value(site, layer, x):
        first = torch.stack([values[site, layer][0] for values in seen]).mean(0)
        rest = torch.cat([values[site, layer][1:] for values in seen]).mean(0)
        return torch.stack([first, *[rest] * (len(x) - 1)]) * (action == "mean")

    queries = [sample.inputs["prompt"] for sample in read_targets(run["targets"])]
    edit, prompts = reference.setting(parse_units(UNITS), value), run["set_prompts"]
    expected = [reference.logprob(query.prompt, query.answer, edit) for query in queries]
    np.testing.assert_allclose(prompts["logprob_after"], expected, atol=1e-3)
    assert len(prompts) == 4 and not prompts["correct_before"].all()
    assert run.findings["set"].startswith(str(Panel(model, run).verdict(UNITS)))
    asked = ask(ROWS[0]["prompt"] + " ", model, run=run, top=1000).set_index("id")["probability"]
    assert np.log(asked[queries[0].answer[0]]) == pytest.approx(expected[0], abs=1e-3)


def test_a_chat_is_scored_from_the_middle_of_each_reply(tmp_path):
    chatty = load_model(tiny.save(tiny.random_net("llama"), tmp_path, chat=True))
    rows = [row | {"wrong_answer": "7", "start": f"Sum {n} is"} for n, row in enumerate(ROWS)]
    run = run_prompts(rows, chatty, units="1.2", ablation="zero", chat=True, prefill="Well. {start}")
    for row, sample, after in zip(
        rows, read_targets(run["targets"]), run["set_prompts"]["logprob_after"], strict=True
    ):
        query, start = sample.inputs["prompt"], f"Well. {row['start']}"
        assert chatty.tokens.decode(query.prompt + query.answer).endswith(f"{start} {row['answer']}")
        asked = ask(row["prompt"], chatty, chat=True, prefill=f"{start} ", zero="1.2", top=1000).set_index(
            "id"
        )
        assert np.log(asked["probability"][query.answer[0]]) == pytest.approx(after, abs=1e-3)
    assert "he logit difference goes from" in run.findings["set"]


def test_the_command_prints_the_answer_and_the_evidence_on_request(trained, tmp_path, capsys):
    file = tmp_path / "mine.csv"
    file.write_text("question;answer\n" + "".join(f"{row['prompt']};{row['answer']}\n" for row in ROWS))
    command = ["test", str(file), "--model", trained, "--units", UNITS]
    assert main(command) == 0
    short = capsys.readouterr().out
    assert short.splitlines()[1].startswith("set: Switching off head 1.2 and neuron n1.3 at every position")
    assert "add --details" in short and "On unrelated" not in short
    assert main([*command, "--details", "--out", str(tmp_path / "out")]) == 0
    assert "On unrelated" in capsys.readouterr().out and (tmp_path / "out/set_prompts.csv").exists()
    assert main(["rerun", str(tmp_path / "out/run.json")]) == 0


def test_patching_rows_without_counterfactuals_leads_here(model):
    with pytest.raises(LesionError, match="`lesion test`"):
        run_pairs(ROWS, model, units="1.2")


@pytest.mark.parametrize(
    ("rows", "given", "message"),
    [
        ([{"prompt": "a"}], {}, "answer"),
        ([{"prompt": "a", "answer": ""}], {}, "it is empty"),
        (None, {}, "Give your prompts"),
        (ROWS, {"prefill": "So"}, "belong in a chat"),
        (ROWS[:1], {"ablation": "resample"}, "there is only one"),
        (ROWS, {"where": "subject"}, "no position “subject”"),
    ],
)
def test_what_cannot_be_tested_is_refused_with_the_cause(model, rows, given, message):
    with pytest.raises(LesionError, match=message):
        run_prompts(rows, model, units="1.2", **given)
