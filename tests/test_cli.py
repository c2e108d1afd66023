import json
import os
import re
import subprocess
import sys

import pandas as pd
import pytest
from reference import Reference

from lesion.core import load_model
from lesion.core.cli import main
from lesion.core.model.units import Unit
from lesion.core.runs.store import PACKAGE

pytestmark = pytest.mark.slow
EXAMPLES = PACKAGE / "core/data/examples"


@pytest.fixture
def lesion(capsys):
    def run(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return run


def columns(path, count):
    return ",".join(pd.read_csv(path).columns[:count])


@pytest.mark.usefixtures("undrawn")
def test_arithmetic_exports_samples_that_patch_reads_and_a_record_that_reruns(
    lesion, trained, tmp_path, monkeypatch
):
    out = tmp_path / "out"
    printed = lesion(
        "arithmetic",
        "--model",
        trained,
        "--samples",
        12,
        "--stages",
        "patch,knockout",
        "--seed",
        3,
        "--metric",
        "logit-diff",
        "--out",
        out,
    )
    assert "Switching off the top 10" in printed
    assert columns(out / "knockout.csv", 5) == "order,k,accuracy,low,high"
    samples = pd.read_csv(out / "samples.csv", dtype=str)
    samples[samples["role"] == "identify"].to_csv(tmp_path / "half.csv", index=False)
    lesion(
        "patch",
        tmp_path / "half.csv",
        "--model",
        trained,
        "--metric",
        "logit-diff",
        "--seed",
        3,
        "--out",
        tmp_path / "patched",
    )
    monkeypatch.setenv("LESION_CACHE", str(tmp_path / "elsewhere"))
    lesion("rerun", out / "run.json", "--out", tmp_path / "again")
    for folder, table in (("patched", "heads"), ("again", "heads"), ("again", "knockout")):
        pd.testing.assert_frame_equal(
            pd.read_csv(tmp_path / folder / f"{table}.csv"), pd.read_csv(out / f"{table}.csv")
        )
    assert "would overwrite" in lesion(
        "patch", out / "samples.csv", "--model", trained, "--out", out, status=2
    )


@pytest.mark.usefixtures("undrawn")
def test_typos_exports_the_designed_columns(lesion, trained, words_file, tmp_path):
    lesion(
        "typos",
        "--model",
        trained,
        "--words",
        words_file,
        "--samples",
        9,
        "--kind",
        "swap",
        "--stages",
        "deltas,ablation,roles",
        "--out",
        tmp_path,
    )
    assert columns(tmp_path / "neurons.csv", 6) == "layer,neuron,clean,typo,split,delta"
    assert columns(tmp_path / "heads.csv", 6) == "layer,head,clean,typo,split,delta"
    assert columns(tmp_path / "ablation.csv", 6) == "units,choice,input,accuracy,low,high"
    assert (
        columns(tmp_path / "roles.csv", 9)
        == "kind,layer,index,typo_effect,split_effect,specific,low,high,role"
    )
    lines = [json.loads(line) for line in (tmp_path / "samples.jsonl").read_text().splitlines()]
    assert sorted(line["role"] for line in lines) == ["evaluate"] * 6 + ["identify"] * 3
    assert {"word", "definition", "answer_ids"} <= set(lines[0])
    assert all(
        lines[0][name]["marked"][-1] == len(lines[0][name]["ids"]) - 1 for name in ("clean", "typo", "split")
    )


def test_ask_and_check(lesion, trained):
    reference, ids = Reference(trained), load_model(trained).tokens.encode("3 plus 4 is ")
    units = [Unit("head", 1, 2), Unit("head", 2, 0), Unit("neuron", 0, 5)]
    expected = (
        reference.run(ids, reference.setting(units, lambda site, layer, x: x * 0))[0][-1].softmax(-1).topk(10)
    )
    found = json.loads(
        lesion(
            "ask",
            "3 plus 4 is ",
            "--model",
            trained,
            "--zero-heads",
            "1.2,2.0",
            "--zero-neurons",
            "0.5",
            "--json",
        )
    )
    assert [list(row) for row in found] == [["id", "token", "probability"]] * 10
    assert [row["id"] for row in found] == expected.indices.tolist()
    assert [row["probability"] for row in found] == pytest.approx(expected.values.tolist(), abs=1e-5)
    assert lesion("check", "--model", trained).count("\nok ") == 6


def test_a_console_without_greek_still_gets_its_summary(trained, words_file):
    command = [
        sys.executable,
        "-m",
        "lesion.core.cli",
        "typos",
        "--model",
        trained,
        "--words",
        words_file,
        "--stages=deltas",
    ]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, check=True
    )
    assert b"typo neurons" in done.stdout


def test_a_set_saved_from_one_run_is_tested_on_other_data(lesion, trained, words_file, folder_of, tmp_path):
    run = re.match(
        r"Run (\S+):", lesion("patch", EXAMPLES / "template.toml", "--samples", 4, "--model", trained)
    )[1]
    lesion("sets", "save", "my heads", "--run", run, "--heads", 3, "--units", "n1.5")
    assert re.search(r"my heads .* (\d\.\d,){3}n1\.5", lesion("sets", "list"))
    for command in (["arithmetic", "--samples", 12], ["typos", "--words", words_file]):
        assert re.search(
            r"set: Switching off .*n1\.5 at every position .*accuracy",
            lesion(*command, "--model", trained, "--set", "my heads"),
        )
    assert "means nothing in" in lesion("typos", "--model", folder_of("llama"), "--set", "my heads", status=2)
    lesion("sets", "delete", "my heads")
    assert lesion("sets", "list") == ""

    lesion("runs", "rename", run, "Names")
    lesion("runs", "export", run, tmp_path / "run.zip")
    lesion("runs", "delete", run)
    assert "Names" not in lesion("runs", "list")
    lesion("runs", "import", tmp_path / "run.zip")
    assert "Names" in lesion("runs", "list")


@pytest.mark.parametrize(
    ("arguments", "sentence"),
    [
        (["patch", "missing.csv"], "Could not read missing.csv"),
        (["typos", "--samples", 0], "samples is 0"),
        (["typos", "--prompt", "no slot"], "{definition} exactly once"),
        (["typos", "--neuron-share", 5], "0.005 for 0.5%"),
        (["typos", "--workers", 0], "at least 1"),
        (["arithmetic", "--stages", "deltas"], "no stage 'deltas'"),
        (["arithmetic", "--device", "tpu"], "no device 'tpu'"),
        (["arithmetic", "--out", EXAMPLES / "pairs.csv"], "Could not write"),
        (["ask", "x", "--zero-heads", "7.0"], "layers are 0 to 2"),
        (["ask", ""], "prompt is empty"),
    ],
)
def test_bad_input_exits_2_with_a_sentence(lesion, trained, arguments, sentence):
    assert sentence in lesion(*arguments, "--model", trained, status=2)


@pytest.mark.parametrize(
    "content",
    ["", "[]", '{"format": 1}', '{"format": 1, "study": "typos", "settings": {}, "stages": [], "model": 3}'],
)
def test_a_file_that_is_no_record_cannot_be_rerun(lesion, tmp_path, content):
    (tmp_path / "run.json").write_text(content)
    assert "run" in lesion("rerun", tmp_path / "run.json", status=2)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
def test_inputs_past_the_limits_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    import zipfile

    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(50 * 10**9)  # sparse
    (tmp_path / "long.csv").write_text("prompt,counterfactual,answer\n" + "a,b,c\n" * 5_000_000)
    (tmp_path / "long.jsonl").write_text('{"prompt":"a","counterfactual":"b","answer":"c"}\n' * 1_900_000)
    (tmp_path / "wide.csv").write_text("prompt,counterfactual,answer\n" + "ab," * 30_000_000)
    (tmp_path / "wide.toml").write_text(
        f'prompt="{"{x}" * 9999}"\ncounterfactual="c"\nanswer="d"\n[slots]\nx=["{"a" * 900_000}"]'
    )
    with (
        zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as bomb,
        bomb.open("run.json", "w") as member,
    ):
        for _ in range(32):
            member.write(bytes(10**7))
    script = f"""
import resource
from lesion.core import cli
for limit, most in ((resource.RLIMIT_DATA, 1500 * 10**6), (resource.RLIMIT_CPU, 120)):
    resource.setrlimit(limit, (most, most))
for name in {sorted(path.name for path in tmp_path.iterdir())}:
    assert cli.main(["patch", name]) == 2
assert cli.main(["runs", "import", "bomb.zip"]) == 2
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    assert len(re.findall("too many|could expand|past the limits", done.stderr)) == 7, done.stderr[-2000:]


def test_a_reader_that_stops_early_causes_no_traceback():
    command = [sys.executable, "-m", "lesion.core.cli", "runs", "list"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 0)
