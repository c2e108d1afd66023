"""Figures, folders, reports and archives."""

import base64
import html
import io
import json
import re
import shutil
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from steering import found

from lesion.core import LesionError, export_run, figures, open_run, run_pairs
from lesion.core.charts import compare, maps, tokens
from lesion.core.charts.catalogue import captions, catalogue
from lesion.core.data.reading.cells import visible
from lesion.core.export import archive
from lesion.core.export.formats import as_image
from lesion.core.export.report import report
from lesion.core.methods.effects import shown_metric
from lesion.core.runs.run import Run, folder_of, stage_tables, write_stage
from lesion.core.runs.store import Store
from lesion.core.tasks.registry import TASKS, findings, from_record

pytestmark = pytest.mark.slow

MARKUP = "Pay $4 or $9 for <b>a_b_c</b> *now* :red[x]"


def texts(chart):
    return re.findall(r"<(?:text|tspan)[^>]*>([^<]+)<", as_image(chart, "svg").decode())


@pytest.mark.parametrize(
    ("study", "lacks"),
    [
        ("arithmetic", {"positions", "position_spans", "imported_edges", "imported_faithfulness"}),
        ("typos", set()),
    ],
)
def test_every_figure_of_a_study_draws_and_every_stage_has_its_sentence(finished, study, lacks):
    run = finished[study]
    drawn, tested = figures(run), {n for name in run if name.endswith("_tests") for n in run[name]["n"]}
    assert set(catalogue(study)) - set(drawn) == lacks | {"named_set"}
    for name, chart in drawn.items():
        chart.to_dict()
        shown = " ".join(texts(chart))
        counts = set(map(int, re.findall(r"(\d+)(?= (?:to \d+ )?samples?(?:;| |$))", shown)))
        table = run[catalogue(study)[name].tables[0]]
        traced = set(run["receivers"]["n"]) if name == "circuit" else set()
        if "n" in table and name != "leak":
            assert counts and counts <= set(table["n"]) | tested | traced, name
        assert not re.search(r"(?i)\b(hover|click|nan)\b", shown), name
    for stage in run.record["stages"][1:]:
        assert re.fullmatch(r"(?s)(?!.*\bnan\b).*\d.*\.", run.findings[stage])
    for caption in captions(run).values():
        assert not re.search(r"(?i)\b(hover|click)", caption)


def test_a_sentence_and_its_figure_give_the_numbers_of_their_table(finished):
    run = finished["arithmetic"]
    heads, knockout = run["heads"], run["knockout"]
    top = heads.loc[heads["effect"].abs().idxmax()]
    name, sentence = f"{int(top['layer'])}.{int(top['head'])}", run.findings["patch"]
    assert sentence.startswith(f"Head {name} matters most")
    assert (
        f"lowers the answer's logit by {-top['effect']:.1%} [{-top['high']:.1%}, {-top['low']:.1%}]"
        in sentence.replace("−", "-")
    )
    assert f"measured on {(run['samples']['role'] == 'identify').sum()} pairs" in sentence
    last = knockout[knockout["order"] == "effect"].sort_values("k").iloc[-1]
    sentence = run.findings["knockout"]
    assert f"top {last['k']} heads" in sentence
    assert f"{last['accuracy']:.0%} [{last['low']:.0%}, {last['high']:.0%}]" in sentence
    assert any(f"{heads['n'].iloc[0]} samples" in text for text in texts(figures(run)["heads"]))


def test_any_name_that_a_file_can_have_names_a_stage_or_a_table(finished, store, tmp_path):
    run = archive.unpack(io.BytesIO(archive.pack(finished["pairs"])), Store())
    table, facts = pd.DataFrame({"a": [1]}), {"order": 99, "seconds": 0, "workers": [], "notes": []}
    write_stage(folder_of(run), "Top-10 v2", {"seed_1": table, "größe.x": table}, **facts)
    moved = archive.unpack(io.BytesIO(archive.pack(run)), Store(tmp_path / "other"))
    assert stage_tables(moved)["Top-10 v2"] == ["seed_1", "größe.x"]
    pd.testing.assert_frame_equal(moved["seed_1"], table)
    for name in ("../up", "a/b", "a\\b", ".hidden", "C:x", "nul", ""):
        with pytest.raises(ValueError, match="cannot name"):
            write_stage(folder_of(run), "other", {name: table}, **facts)


def test_a_head_map_is_centred_on_zero_with_layers_in_order():
    table = pd.DataFrame(
        {"layer": range(12), "head": 0, "effect": [-0.3] + [0.1] * 11, "low": 0.0, "high": 0.0, "n": 5}
    )
    chart = maps.head_map(table, "effect", "title", "effect", ".0%")
    assert chart.to_dict()["layer"][0]["encoding"]["color"]["scale"]["domain"] == [-0.3, 0.3]
    assert "|0|1|2|3|4|5|6|7|8|9|10|11|" in "|" + "|".join(texts(chart)) + "|"


def test_repeated_tokens_each_keep_their_cell():
    words = ["so", "the", "dog", "and", "the", "cat", "and", "the", "bird", "and", "the", "<b>"]
    cells = pd.DataFrame(
        [{"input": "clean", "query": q, "key": k, "attention": 0.1} for q in range(12) for k in range(q + 1)]
    )
    shown = texts(tokens.attention_maps(cells, {"clean": words}, "title"))
    assert shown[1:13] == [f"{n} {word}".replace("<b>", "&lt;b&gt;") for n, word in enumerate(words)]


@pytest.fixture
def marked_up(trained):
    prompts = [MARKUP, "=1+2 is", "@home is", "so the dog is"]
    pairs = pd.DataFrame(
        {"prompt": prompts, "counterfactual": "3 plus 5 is", "answer": ["None", "007", "=A1", "1.50"]}
    )
    return run_pairs(pairs, trained, hold_out=True, stages=["patch", "knockout"], top=2)


def test_an_export_is_whole_inert_and_reads_back(marked_up, trained, tmp_path):
    export_run(marked_up, out := tmp_path / "out")
    assert {path.stem for path in out.glob("*.csv")} == set(marked_up)
    assert list(pd.read_csv(out / "heads.csv").columns[:5]) == ["layer", "head", "effect", "low", "high"]
    for kind, start in (("svg", b"<svg"), ("pdf", b"%PDF"), ("png", b"\x89PNG")):
        assert (out / f"figures/heads.{kind}").read_bytes().startswith(start)
    assert list(pd.read_csv(out / "samples.csv", dtype=str, keep_default_na=False)["answer"]) == [
        "None",
        "007",
        "'=A1",
        "1.50",
    ]
    again = run_pairs(out / "samples.csv", trained, hold_out=True, stages=["patch"])
    assert again.record["settings"]["rows"] == marked_up.record["settings"]["rows"]
    record = json.loads((out / "run.json").read_text())
    assert record["model"]["precision"] == "float32"
    assert {"revision"} <= set(record["model"])
    assert {"data_hash", "versions", "workers", "settings"} <= set(record)

    export_run(again, out)  # replaces the earlier export, and leaves none of it behind
    assert not (out / "knockout.csv").exists()


def test_an_export_overwrites_no_file_of_the_users(marked_up, tmp_path):
    (tmp_path / "heads.csv").write_text("mine")
    with pytest.raises(LesionError, match="would overwrite"):
        export_run(marked_up, tmp_path)
    assert (tmp_path / "heads.csv").read_text() == "mine"


def test_a_report_is_offline_and_keeps_text_as_text(marked_up):
    Store().rename(marked_up.id, MARKUP)
    page = report(marked_up)
    images = "".join(base64.b64decode(data).decode() for data in re.findall(r'base64,([^"]+)', page))
    assert "<h1>Pay $4 or $9 for &lt;b&gt;a_b_c&lt;/b&gt; *now* :red[x]</h1>" in page
    assert not re.search(r"<script|https?://|<b>a_b_c", page)
    assert "<b>" not in images
    assert "On 2 pairs, each head&#x27;s counterfactual output was path-patched" in page


def test_a_report_gives_a_directions_steered_replies(llama):
    run, *_ = found(llama, stages=("layers", "steering"))
    cases = TASKS[run.study].stages["steering"].cases(run, from_record(run.record))
    page = report(run, lambda name: b"")
    assert cases and all(f"<p>{visible(html.escape(line))}</p>" in page for line in cases)


def test_an_archive_opens_in_a_store_that_lacks_the_model(finished, tmp_path, monkeypatch):
    monkeypatch.delattr("lesion.core.loading.loading.describe")
    run = finished["typos"]
    (tmp_path / "run.zip").write_bytes(archive.pack(run))
    for _ in range(2):
        opened = open_run(tmp_path / "run.zip")
    sent = run.record | {
        "model": run.record["model"] | {"name": f"./{Path(run.record['model']['name']).name}"}
    }
    assert opened.record == open_run(run.id).record == sent
    pd.testing.assert_frame_equal(opened["ablation"], run["ablation"])
    Store().delete(run.id)
    with pytest.raises(LesionError, match="no run"):
        open_run(run.id)


def test_what_is_sent_has_no_path_of_a_local_model_and_still_opens_whole(finished, tmp_path, undrawn):
    model = Path(finished["typos"].record["model"]["name"])
    run = Run(shutil.copytree(folder_of(finished["typos"]), Store().run_folder(finished["typos"].id)))
    for name, change in {
        "run.json": lambda old: {"settings": old["settings"] | {"samples_from": str(model.parent / "other")}},
        "samples/stage.json": lambda old: {"notes": [f"{model} left few."]},
    }.items():
        old = json.loads((path := folder_of(run) / name).read_text())
        path.write_text(json.dumps(old | change(old)))
    Store().rename(run.id, f"My run on {model}")
    export_run(run := open_run(run.id), out := tmp_path / "out")
    copy = archive.unpack(out / "run.zip", Store(tmp_path / "other"))
    texts = [(out / "report.html").read_text(), (out / "figures/captions.txt").read_text()]
    texts += [path.read_text() for path in folder_of(copy).rglob("*.json")]
    texts += [copy[name].to_csv() for name in copy]
    assert not [text for text in texts if str(model.parent) in text]
    assert f"We studied {model.name} (revision" in texts[0] and copy.title == f"My run on {model.name}"
    assert (copy.id, list(copy), set(figures(copy))) == (run.id, list(run), set(figures(run)))
    assert findings(copy) == findings(run)


def altered(run, changes):
    source, result = zipfile.ZipFile(io.BytesIO(archive.pack(run))), io.BytesIO()
    with zipfile.ZipFile(result, "w", zipfile.ZIP_DEFLATED) as target:
        for name, data in ({name: source.read(name) for name in source.namelist()} | changes).items():
            target.writestr(name, data)
    return result


def test_a_bad_archive_is_refused_and_writes_nothing(finished, store, tmp_path, monkeypatch):
    run = finished["pairs"]
    stage = {"format": 1, "order": 1, "seconds": 0, "workers": [], "notes": []}
    cases = [
        ({"../escape.json": "{}"}, "it holds"),
        ({"patch/model.pkl": ""}, "it holds"),
        ({"run.json": json.dumps(run.record | {"id": "../../escape"})}, "not whole"),
        ({"run.json": json.dumps(run.record | {"format": 9})}, "Upgrade"),
        ({"patch/heads.parquet": "cut short"}, "not a whole"),
        ({"patch/heads.parquet": pd.DataFrame({"other": [1]}).to_parquet()}, "not a whole"),
        ({"patch/stage.json": json.dumps(stage | {"tables": ["../../escape"]})}, "not whole"),
        ({"patch/big.parquet": bytes(3_000_000)}, "past the limits"),
    ]
    monkeypatch.setattr(archive, "MAX_BYTES", 2_000_000)
    for changes, sentence in cases:
        with pytest.raises(LesionError, match=sentence):
            archive.unpack(altered(run, changes), Store())
    with pytest.raises(LesionError, match="not a whole"):
        archive.unpack(io.BytesIO(b"no zip"), Store())
    assert list(tmp_path.rglob("*")) == [store, store / "store.json"]


def test_a_run_keeps_its_colour_in_a_comparison_that_lacks_another(finished):
    lacking = Run(folder_of(finished["pairs"]), ["samples", "patch"])
    runs = {"first": lacking, "second": finished["arithmetic"]}

    def colours(drawn):
        scale = drawn[0].to_dict()["layer"][-1]["encoding"]["color"]["scale"]
        return dict(zip(scale["domain"], scale["range"], strict=True))

    metric = shown_metric(lacking, lacking.record["settings"])
    everyone, some = colours(compare.head_depths(runs, metric, True)), colours(compare.knockouts(runs, True))
    assert len(some) == 2 and some.items() < everyone.items()
