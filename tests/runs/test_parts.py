"""A run records which part of the split each row is in, and a rerun keeps that."""

import json
import shutil

import pandas as pd
import pytest

from lesion.core.requests.execute import run_study
from lesion.core.requests.rerun import request_to_rerun
from lesion.core.runs.store import Store
from lesion.core.tasks.pairs import build
from lesion.core.tasks.pairs.settings import PairSettings

RING = tuple((f"{n} and", f"{(n + 1) % 8} and", "a", "") for n in range(8))
EARLIER = {"store-format-1": "pairs-11f578cae1fb", "store-a212b1c": "pairs-a8228c3811e5"}


def roles(run):
    return dict(zip(run["samples"]["row"], run["samples"]["role"], strict=True))


def test_a_rerun_keeps_the_parts_when_the_rule_of_the_split_has_changed(llama, monkeypatch, tmp_path):
    settings, store = PairSettings(rows=RING, hold_out=True), Store()
    first = run_study(settings, llama, [], store=store)
    assert {row: part for row, part in enumerate(first.record["parts"], 1) if part} == roles(first)
    (tmp_path / "run.json").write_text(json.dumps(first.record))
    assert first.record["parts"].count("") == 1
    assert request_to_rerun(tmp_path / "run.json", store).settings == settings

    monkeypatch.setattr(build, "split_pairs", lambda texts, seed: [n >= 6 for n in range(8)])
    anew = run_study(settings, llama, [], store=store)
    assert anew.id != first.id and roles(anew) != roles(first)
    again = request_to_rerun(tmp_path / "run.json", store).settings
    assert roles(run_study(again, llama, [], store=store)) == roles(first)


@pytest.mark.parametrize("release", EARLIER)
@pytest.mark.parametrize("at_hand", ["the store", "an export"])
def test_a_rerun_of_an_earlier_release_keeps_its_parts(fixtures, llama, tmp_path, release, at_hand):
    old, out = Store(fixtures / release).find(EARLIER[release]), tmp_path / "out"
    out.mkdir()
    (out / "run.json").write_text(json.dumps(old.record))
    if at_hand == "an export":
        old["samples"].to_csv(out / "samples.csv")
    request = request_to_rerun(
        out / "run.json", Store(fixtures / release) if at_hand == "the store" else Store()
    )
    again = run_study(request.settings.changed(units="", graph=""), llama, [], store=Store())
    assert roles(again) == roles(old)


def test_a_released_export_keeps_its_parts_and_its_record_alone_says_that_it_cannot(fixtures, tmp_path):
    export, said = fixtures / "export-format-1", []
    kept = request_to_rerun(export / "run.json", Store(), tell=said.append).settings
    assert (list(build.parts(kept)), said) == (list(pd.read_csv(export / "samples.csv")["role"]), [])
    shutil.copy(export / "run.json", tmp_path)
    anew = request_to_rerun(tmp_path / "run.json", Store(), tell=said.append).settings
    assert build.parts(anew) != build.parts(kept)
    assert "does not say which rows were held out" in said[0]
