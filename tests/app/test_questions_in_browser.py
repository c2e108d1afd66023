"""Explaining a token, and steering with a direction, by real clicks."""

import re

import pytest
from playwright.sync_api import expect
from steering import FIRST, SECOND

from lesion.core import ask, generate
from lesion.core.runs.store import Store, is_example

pytestmark = pytest.mark.slow


def own_runs():
    return [run for run in Store().runs() if not is_example(run)]


def test_the_stored_explanation_opens_and_is_pruned_with_no_model(app):
    tab = (
        app()
        .open()
        .press("See the graph")
        .says(".label", "Stored example")
        .says(".finding", "does most for “7”")
    )
    boxes = tab.page.locator(".st-key-chart-graph-0 .mark-symbol > path")
    expect(boxes).to_have_count(16)
    tab.page.get_by_role("slider", name="Nodes to show").press("ArrowLeft")
    expect(boxes).to_have_count(15)
    tab.says(".st-key-charts", "15 strongest nodes. It leaves out")
    assert tab.query["nodes"] == "15" and not own_runs()


def test_a_prompt_is_explained_cut_and_taken_to_more_prompts(app, trained):
    tab = app().open("Playground", model=trained).type("Prompt", "3 plus 4 is ").press("Explain it")
    tab.says(".st-key-charts", "What is left of the answer").settle()
    (run,) = own_runs()
    top = run["nodes"].iloc[0]
    tab.reach(tab.page.locator(".st-key-chart-graph-0 .mark-symbol > path").first).click(force=True)
    tab.has_query(lambda query: query.get("cuts") == f"{top['unit']}@{top['position']}")
    expect(tab.page.locator("#cut-probability .big")).to_have_text([re.compile(r"\d")] * 2)
    tab.open("Playground", **tab.query, texts="packaged").says(".headline", "1 node cut")
    tab.press("texts for its card").says(".st-key-card", "Promotes", "excite it most", "model-written")
    tab.page.locator(".st-key-reply-1 button").click()
    tab.has_query(lambda query: query.get("token") == "1" and "cuts" not in query)
    tab.says(".st-key-charts", "What is left of the answer").settle()
    assert {run.record["settings"]["token"] for run in own_runs()} == {0, 1}
    tab.press("Test on more prompts").has_query(
        lambda query: "units" in query and query["units"] == query["off"]
    )
    tab.press("Try the example").press(re.compile(r"^Run \(")).press("Open the results")
    tab.says("h1", "Do they matter more").says(".finding", "Switching off")


def test_two_files_become_a_direction_that_steers_a_reply_and_is_saved_away(app, trained, tmp_path):
    tab = app().open("Own_data", model=trained, source="texts")
    for name, texts in (("sums.txt", FIRST), ("prose.txt", SECOND)):
        tab.upload(name, "\n".join(texts).encode())
    tab.press("Find and test the direction").press("Open the results").says(".finding", "“sums” from “prose”")
    tab.go("Test").says(".finding", "Adding d:sums").press("Steer a reply")
    tab.has_query(lambda query: query.get("added") == "d:sums=2")
    replies = generate(tab.query["text"], trained, add={"d:sums": 2}, tokens=40)["text"]
    expect(tab.page.locator(".reply")).to_have_text([" ".join(reply.split()) for reply in replies])
    tab.page.get_by_text("Remove", exact=True).click()
    tab.has_query(lambda query: query.get("off") == "d:sums" and "added" not in query).settle()
    tab.press("Save the model").type("A new folder, on the machine that runs Lesion", str(tmp_path / "out"))
    tab.press("Write it").says('[data-testid="stPopoverBody"]', "Saved to")
    saved, live = ask("3 plus 4 is", tmp_path / "out"), ask("3 plus 4 is", trained, zero="d:sums")
    assert list(saved["probability"]) == pytest.approx(list(live["probability"]), abs=1e-4)
