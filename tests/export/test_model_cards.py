"""What goes with a saved model's weights: its card, the code in that, and the original's other files."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pandas as pd
import pytest
import tiny
from markdown_it import MarkdownIt
from steering import found
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from lesion.core import ask, generate, load_model, run_pairs, save_model
from lesion.core.cli.parser import main
from lesion.core.errors import LesionError
from lesion.core.export import companions
from lesion.core.model.hub import Source
from lesion.core.runs.store import PACKAGE

SHORT = {"side_text": "The sum of 3 and 4 is 7\nSnow is white"}
PAIRS = PACKAGE / "core/data/examples/pairs.csv"
QUICK = {"stages": ["set"], "test_samples": 4, **SHORT}
UNDATED = tiny.CHAT.replace("{{ strftime_now('%d %b %Y') }}", "")


def card_of(folder):
    return (Path(folder) / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("template", "framing", "line"),
    [
        (tiny.CHAT, {}, "tokenizer.encode(prompt)"),
        (tiny.CHAT, {"bos": False}, "add_special_tokens=False"),
        (UNDATED, {"chat": True, "system": 'Say "hi".\n```'}, "apply_chat_template"),
        (tiny.CHAT, {"chat": True}, "26 Jul 2024"),
        (UNDATED, {"chat": True, "prefill": "It is", "bos": False}, "[1:]"),
    ],
    ids=["plain", "no BOS", "a chat", "a template with a date", "a prefill"],
)
def test_the_cards_code_gives_lesions_reply(tmp_path, monkeypatch, template, framing, line):
    """The original is in 16 bits, samples and penalises repetition, so transformers' defaults give other replies."""
    net = tiny.random_net("gemma2" if framing else "llama").bfloat16()
    net.generation_config = GenerationConfig(do_sample=True, repetition_penalty=3.0, eos_token_id=0)
    net.save_pretrained(source := tmp_path / "source")
    tiny.chat_tokenizer(template).save_pretrained(source)
    model, change = load_model(source), {"zero": "0.1,1.2,m2", "scale": 0.3}
    saved = save_model(tmp_path / "out", model, **change, **framing, **SHORT)
    (code,) = [token.content for token in MarkdownIt().parse(card_of(saved.folder)) if token.type == "fence"]
    assert line in code and code.splitlines()[1:] == saved.code.splitlines()[1:]
    assert code.startswith('folder = "./out"')  # which cannot be taken for a model on the hub
    monkeypatch.chdir(tmp_path)
    exec(code, ran := {})
    reply = generate(ran["prompt"], model, **change, **framing)["text"].iloc[1]
    assert tuple(ran["ids"]) == model.tokens.framed(**framing).encode_prompt(ran["prompt"])
    written = [
        token for token in ran["output"][0, len(ran["ids"]) :].tolist() if token not in model.tokens.endings
    ]
    assert model.tokens.decode(tuple(written)) == reply and len(written) > 8


def test_a_card_quotes_only_a_test_of_its_own_change_on_its_own_model(trained, llama, tmp_path, capsys):
    run = run_pairs(PAIRS, trained, units="1.2,m0", ablation="zero", **QUICK)
    related = "The sum of 1 and 2 is => 3"
    assert main(["save-model", str(tmp_path / "out"), "--run", run.id, "--related", related]) == 0
    card = card_of(tmp_path / "out")
    assert "zeroing head 1.2 and MLP m0" in card and "“3” goes from" in card and "model-written prose" in card
    assert run.record["model"]["revision"] in card and f"The run {run.id} tested this change" in card
    assert str(Path(trained).parent) not in card and "Saved to" in capsys.readouterr().out

    model = load_model(trained)
    direction, *_ = found(model, stages=("layers", "steering"))
    means = run_pairs(PAIRS, model, units="1.2", ablation="mean", **QUICK)
    for number, (on, change, given, why) in enumerate(
        [
            (llama, {"zero": "1.2,m0"}, run, "is of another model"),
            (model, {"zero": "1.2"}, run, "tested another change"),
            (model, {"zero": "1.2,m0", "scale": 0.5}, run, "tested another change"),
            (model, {"zero": "1.2", "ablation": "mean"}, means, "tested another change"),
            (model, {"zero": "d:sums"}, direction, "has no test of one chosen change"),
        ]
    ):
        saved = save_model(tmp_path / str(number), on, run=given, **change, **SHORT)
        assert f"The run {given.id} {why}" in saved.report and "The run" not in card_of(saved.folder)
    with pytest.raises(LesionError, match="a mean of its own"):
        save_model(tmp_path / "means", model, run=means)


def test_related_prompts_are_asked_as_the_run_asked_them_and_the_card_says_how(tmp_path, capsys):
    source = tiny.save(tiny.random_net("llama"), tmp_path / "source", chat=True)
    model, prompt = load_model(source), "The sum of 1 and 2 is"
    pairs = pd.DataFrame(
        {"prompt": ["1 plus 2", "2 plus 2"], "counterfactual": "5 plus 1", "answer": ["3", "4"]}
    )
    run = run_pairs(pairs, model, units="m0", ablation="zero", chat=True, system="Add.", **QUICK)

    def chances(answer, **framing):
        tables = (ask(prompt, model, top=810, zero=zero, **framing).set_index("token") for zero in ("", "m0"))
        return "from {:.2g} to {:.2g}.".format(*(table.loc[answer, "probability"] for table in tables))

    texts = {"related": [(prompt, "3")], **SHORT}
    followed = save_model(tmp_path / "a", model, run=run, **texts).report
    assert (
        chances("3", chat=True, system="Add.") in followed and "after the system message “Add.”" in followed
    )
    assert "The answer opened the reply." in followed
    plain = save_model(tmp_path / "b", model, run=run, chat=False, **texts).report
    assert (
        "outside the model's chat template" in plain and chances("3", chat=True, system="Add.") not in plain
    )
    flags = ["--model", source, "--zero", "m0", "--chat", "--related", f"{prompt} => 3"]
    assert main(["save-model", str(tmp_path / "c"), *flags]) == 0
    assert chances("3", chat=True) in capsys.readouterr().out


def test_markdown_in_a_prompt_or_a_name_stays_text(folder_of, tmp_path):
    prompts = [
        "~~gone~~ **bold** _a_ `b` <i>c</i> &amp; $x$ :smile:",
        "first\n# heading\n\n- item\n===\n    code",
        "[link](https://example.org) ![image][x] www.example.org https://example.org [^1] a@example.org",
        r"C:\new\_ | a | b |",
    ]
    source = shutil.copytree(folder_of("llama"), tmp_path / "~~my~~ [model](x) #1")
    saved = save_model(
        tmp_path / "```", source, zero="1.2", related=[(text, "*7*") for text in prompts], **SHORT
    )
    body = card_of(saved.folder).split("---\n", 2)[2]
    tokens = MarkdownIt().enable(["strikethrough", "table"]).parse(body)
    assert {token.tag for token in tokens} == {"h1", "h2", "p", "code", ""}
    parts = [part for token in tokens for part in token.children or () if part.content != "1.2"]
    assert {part.type for part in parts} == {"text"}
    read = "\n".join(part.content for part in parts)
    assert read.startswith("~~my~~ [model](x) #1, changed")
    assert all(f"After “{text.replace(chr(10), '↵')}”, the probability of “*7*”" in read for text in prompts)
    assert not re.search(r"https://|www\.|:smile:|(?<!\\)[$@]", body)  # which the hub would act on


OTHER_FILES = {
    "additional_chat_templates/tools.jinja": "{{ messages }}",
    "chat_template.jinja": tiny.CHAT,
    "chat_template.json": json.dumps({"chat_template": tiny.CHAT}),
    "preprocessor_config.json": "{}",
    "LICENSE.md": "Use it well.",
    "USE_POLICY.md": "Do no harm.",
    "modeling_own.py": "raise RuntimeError('the code of the original ran')",
}
NOT_COPIED = ["flax_model.msgpack", "onnx/model.onnx", "onnx/config.json", ".git/config", "optimizer.pt"]


@pytest.fixture
def published(folder_of, tmp_path):
    source = Path(shutil.copytree(folder_of("llama"), tmp_path / "source"))
    card = (
        "---\nlicense: other\nlicense_name: own\nlicense_link: LICENSE.md\ntags: [best]\n---\nThe best model."
    )
    for name, content in (OTHER_FILES | dict.fromkeys(NOT_COPIED, "{}") | {"README.md": card}).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(content)
    return source


def test_every_other_file_and_the_licence_go_along_and_no_code_of_its_own_is_named(published, tmp_path):
    for name, code in {
        "config.json": {"AutoConfig": "modeling_own.Own", "AutoModelForCausalLM": "modeling_own.Own"},
        "tokenizer_config.json": {"AutoTokenizer": ["modeling_own.Own", "modeling_own.Own"]},
    }.items():
        (published / name).write_text(
            json.dumps(json.loads((published / name).read_text()) | {"auto_map": code})
        )
    saved = save_model(tmp_path / "out", published, zero="1.2", **SHORT)
    assert {name: (saved.folder / name).read_text() for name in OTHER_FILES} == OTHER_FILES
    assert not [name for name in NOT_COPIED if (saved.folder / name).exists()]
    assert len({path.stat().st_mode for path in saved.folder.glob("*.*")}) == 1
    assert "unchanged weights: flax_model.msgpack, onnx, optimizer.pt." in saved.report
    header = huggingface_hub.metadata_load(saved.folder / "README.md")
    assert header == {
        "library_name": "transformers",
        **{"license": "other", "license_name": "own", "license_link": "LICENSE.md"},
    }
    for trust in (True, False):
        net = AutoModelForCausalLM.from_pretrained(saved.folder, trust_remote_code=trust)
        assert type(net).__name__ == "LlamaForCausalLM"
        assert AutoTokenizer.from_pretrained(saved.folder, trust_remote_code=trust).encode("Snow")


@pytest.mark.parametrize("lists", [True, False])
def test_a_hub_models_other_files_are_fetched_and_any_doubt_is_said(published, tmp_path, monkeypatch, lists):
    def listing(api, name, revision, recursive):
        if not lists:
            raise ConnectionError
        files = [path for path in published.rglob("*") if path.is_file()]
        return [SimpleNamespace(path=path.relative_to(published).as_posix(), size=9) for path in files]

    def fetch(source, name):
        (source.folder / name).parent.mkdir(exist_ok=True)
        return shutil.copy(published / name, source.folder / name)

    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_tree", listing)
    monkeypatch.setattr(Source, "fetch", fetch)
    (cache := tmp_path / "cache").mkdir()
    shutil.copy(published / "config.json", cache)
    said = companions.copy(source := Source("lab/model", cache, "a" * 40), out := tmp_path / "out")
    assert not [name for name in NOT_COPIED if (cache / name).exists()]
    assert (out / "USE_POLICY.md").exists() and companions.licence(source)["license_name"] == "own"
    assert (out / "additional_chat_templates/tools.jinja").exists() == lists == (not said)
