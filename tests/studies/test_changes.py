"""A change with units at different positions, its spelling, its controls, and what is stored of it."""

import shutil
from collections import Counter
from functools import partial

import numpy as np
import pandas as pd
import pytest
from reference import Reference
from steering import FIRST, SECOND, found

from lesion.core import (
    LesionError,
    ask,
    figures,
    find_direction,
    generate,
    load_model,
    open_run,
    run_arithmetic,
)
from lesion.core.cli.parser import main
from lesion.core.engine.scoring import score_under
from lesion.core.experiments.controls import control_changes
from lesion.core.export.methods import methods_paragraph
from lesion.core.methods import prompting
from lesion.core.model.answers import Query
from lesion.core.model.changes import Change
from lesion.core.model.spelling import format_change, parse_change, read_change, tidy_members
from lesion.core.model.units import Shape, Unit
from lesion.core.runs import directions, sets
from lesion.core.runs.store import Store, is_example

PROMPT = "The sum of 3 and 4 is"


def spelt(units, add=None, ablation="zero", where="all", **others):
    return read_change(units, add, ablation=ablation, where=where, **others)


def test_units_at_different_positions_equal_plain_hooks_in_scoring_and_in_generation(llama, folder_of):
    change = spelt("0.1,1.2@last,m0@B,n1.3@2,n1.3@4", scale_by=0.5)
    query = Query((5, 9, 12, 7, 8, 11), (20, 21, 22), named=(("B", (1, 3)),))
    places = {"0.1": slice(None), "1.2": slice(5, None), "m0": [1, 3], "n1.3": [2, 4]}

    def edit(site, layer, x):
        for name, rows in places.items():
            if (unit := Unit.parse(name))[:2] == (site, layer):
                x[rows, llama.shape.columns(unit)] *= 0.5

    reference = Reference(folder_of("llama"))
    expected = reference.run(query.ids, edit)[0].log_softmax(-1)[[5, 6, 7], query.answer].sum()
    others = [spelt("0.1", scale_by=0.5), spelt("m0@B,n1.3@4", scale_by=0.5)]  # which share tokens with it
    scores = score_under(llama, [query], [*others, change]).logprob[:, 0]
    assert scores[2] == pytest.approx(float(expected), abs=1e-4)
    assert np.abs(scores[:2] - scores[2]).min() > 1e-3

    ids = query.prompt
    for _ in range(4):
        ids += (int(reference.run(ids, edit)[0][-1].argmax()),)
    reply = prompting.continuation(llama, query.prompt, 4, prompting.Applied(change, None, query))
    assert tuple(reply) == ids[6:]


@pytest.mark.parametrize(
    ("typed", "tidy"),
    [
        ("m0@B, 24.2 n3.1", "24.2,m0@B,n3.1"),
        ("1.2@difference 1 1.3@last", "1.2@difference 1,1.3@last"),
        ("9.9@13,9.9@2,d:glad", "d:glad,9.9@13,9.9@2"),
        ("1.2@last,1.2@all", "1.2@all"),
    ],
)
def test_a_list_has_one_spelling_and_a_change_is_read_as_it_was_printed(typed, tidy):
    assert tidy_members(typed) == tidy
    for change in (
        spelt(typed, "d:x=-1.5,d:w=mean", "mean", "it's B"),
        spelt(f"{typed},d:y~0a@every-token", "d:y=2"),
    ):
        assert parse_change(format_change(change)) == change


@pytest.mark.parametrize("typed", ["1.2@", "@last", "1.2@@", "d:"])
def test_a_list_that_cannot_be_read_is_refused(typed):
    with pytest.raises(LesionError):
        spelt(typed)


@pytest.mark.parametrize("control", ["matched", "random"])
def test_controls_have_as_many_units_at_each_position(control):
    change = spelt("1.2,1.3,1.4@last,n2.5@B")
    drawn = control_changes(Shape(4, 8, 4, 30, 32, 64), change, control, 0, 19).changes

    def counts(some):
        return Counter(
            (unit.kind, unit.layer if control == "matched" else 0, at) for unit, at in some.placed.items()
        )

    assert len({*drawn, change}) == 20
    assert all(counts(other) == counts(change) for other in drawn if len(other.units) == 4)
    assert sum(len(other.units) == 4 for other in drawn) > 9


def test_a_set_of_means_without_a_run_is_refused_and_takes_the_run_that_is_given(trained, finished):
    assert main(["sets", "save", "adders", "--units", "1.2", "--model", trained]) == 0
    with pytest.raises(LesionError, match="their means over a task's samples"):
        ask(PROMPT, trained, set="adders")
    run = finished["arithmetic"]
    with_means = ask(PROMPT, trained, set="adders", run=run)
    pd.testing.assert_frame_equal(with_means, ask(PROMPT, trained, zero="1.2", run=run))
    assert not with_means.equals(ask(PROMPT, trained, zero="1.2"))
    assert main(["sets", "save", "off", "--units", "1.2", "--model", trained, "--ablation", "zero"]) == 0
    pd.testing.assert_frame_equal(generate(PROMPT, trained, set="off"), generate(PROMPT, trained, zero="1.2"))
    pd.testing.assert_frame_equal(ask(PROMPT, trained, zero=None), ask(PROMPT, trained))


def test_a_run_and_a_set_never_take_another_vector_of_their_directions_name(trained):
    model = load_model(trained)
    first, *_ = found(model)
    run = run_arithmetic(model, samples=4, stages=["set"], add="d:sums=2")
    assert main(["sets", "save", "steered", "--add", "d:sums=2", "--model", trained]) == 0
    before = ask(PROMPT, model, run=run)
    pd.testing.assert_frame_equal(before, ask(PROMPT, model, set="steered"))
    Store().delete(first.id)
    find_direction(SECOND, FIRST, model, name="sums", stages=["layers"])
    assert not ask(PROMPT, model, add="d:sums=2").equals(before)
    for given in ({"run": run}, {"set": "steered"}):
        with pytest.raises(LesionError, match="another vector"):
            ask(PROMPT, model, **given)
    assert run_arithmetic(model, samples=4, stages=["set"], add="d:sums=2").id != run.id


class TestWhatRelease7d3d3a7Stored:
    @pytest.fixture(autouse=True)
    def released(self, fixtures, store):
        shutil.copytree(fixtures / "store-7d3d3a7", store)

    def test_its_runs_open_whole(self, store):
        runs = [open_run(run.id) for run in Store().runs() if not is_example(run)]
        assert sorted(run.study for run in runs) == ["arithmetic", "arithmetic", "direction", "explain"]
        assert not Store().damaged()
        for run in runs:
            for path in (store / "runs" / run.id).glob("*/*.parquet"):
                stored = pd.read_parquet(path)
                pd.testing.assert_frame_equal(run[path.stem][stored.columns], stored)
            assert set(run.record["stages"][1:]) - {"reply"} <= set(run.findings)
            assert figures(run)
        assert directions.of_model(Store(), "tiny-llama", "sums").vectors.shape[0] == 20

    def test_its_direction_keeps_its_vector_and_the_words_of_its_own_test(self):
        run = open_run("direction-ffe61d9e07ef")
        assert "strength 1 alone" in run.findings["steering"] and "can miss a direction" in str(run)
        assert "scaled to the same length" in methods_paragraph(run)
        find = partial(directions.of_model, Store(), "tiny-llama")
        (added,) = spelt("", "d:sums=2").with_directions(find).directions
        ((layer, shift),) = added.shifts.items()
        assert layer == run["direction"]["layer"][0] and (shift == 2 * run["direction"]["values"][0]).all()
        with pytest.raises(LesionError, match="found by an earlier Lesion"):
            spelt("", "d:sums=mean").with_directions(find)

    def test_its_sets_mean_what_their_panel_did(self):
        assert {named.name: named.change for named in sets.saved(Store())} == {
            "No named action": spelt("1.2,n2.5", ablation="mean"),
            "At the last": spelt("1.2,n2.5", ablation="mean", where="last"),
            "Zeroed": Change(frozenset([Unit("head", 1, 2)])),
            "Resampled": spelt("1.2", ablation="resample", keep_only=True),
            "Doubled": spelt("m1", scale_by=2),
            "Steered": spelt("1.2", "d:sums=2"),
            "Removed": spelt("d:sums"),
        }
        assert "without its action" in sets.find(Store(), "At the last").note

    def test_a_set_of_a_model_with_only_typo_runs_is_zeroed(self, fixtures, store):
        shutil.rmtree(store / "runs")
        name = "runs/typos-ceab8dd4d533"
        shutil.copytree(fixtures / "store-a212b1c" / name, store / name)
        assert sets.find(Store(), "No named action").change.action == "zero"
