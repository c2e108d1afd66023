"""Explaining a token, by real clicks."""

import re

import pytest
import tiny
from playwright.sync_api import expect

from lesion.core.runs.store import Store, is_example

pytestmark = pytest.mark.slow


def own_runs():
    return [run for run in Store().runs() if not is_example(run)]


def nodes(tab):
    return tab.page.locator('.st-key-chart-graph-0 .mark-rect > path[aria-label*="unit: "]')


def click_node(tab, unit):
    tab.reach(
        tab.page.locator(".st-key-chart-graph-0 text", has_text=re.compile(f"^{re.escape(unit)}$")).first
    ).click()
    return tab.settle()


def test_the_stored_explanation_is_told_pruned_and_looked_into_with_no_model(app):
    tab = app().open().press("See the graph").says(".label", "Stored example")
    tab.says(".finding", "The model says “7”", "24.2 reads “3”", "drawn nodes that support “7”")
    expect(nodes(tab)).to_have_count(12)
    click_node(tab, "24.9").says(".st-key-node", "Head 24.9", "reads “4”", "Looks at")
    assert tab.in_sight(tab.page.locator(".st-key-node")) and "cuts" not in tab.query
    expect(tab.page.locator(".st-key-node .token.marked")).to_have_text("4")
    tab.page.get_by_role("slider", name="Nodes to show").press("ArrowLeft")
    expect(nodes(tab)).to_have_count(11)
    tab.has_query(lambda query: query.get("nodes") == "11")
    assert not own_runs()


def test_a_node_is_cut_from_its_card_and_stays_cut_in_the_reply(app, trained):
    tab = app().open("Playground", model=trained).type("Prompt", "3 plus 4 is ").press("Explain it")
    tab.says(".st-key-charts", "What is left of the answer").settle()
    (run,) = own_runs()
    click_node(tab, run["nodes"]["unit"][0]).has_query(lambda query: "node" in query and "cuts" not in query)
    tab.press("Cut it").has_query(lambda query: query.get("cuts") == query["node"])
    expect(tab.page.locator("#cut-probability .big")).to_have_text([re.compile(r"\d")] * 2)
    tab.open("Playground", **tab.query, texts="packaged").says(".st-key-live", "1 node cut")
    tab.page.get_by_text("What it does on other texts").click()
    tab.press("texts for its card").says(".st-key-card", "Promotes", "excite it most", "model-written")

    tab.press("Close").press("supporting node").has_query(
        lambda query: query["cuts"] == run["graph_cuts"]["nodes"][11]
    )
    tab.open("Playground", **tab.query, show="reply", length=1).says(".st-key-charts", "nodes cut")
    said = (run["answer"]["likeliest"][0], run["graph_cuts"]["likeliest"][11])
    assert said[0] != said[1]
    expect(tab.page.locator(".st-key-charts .reply")).to_have_text([token.strip("␣↵") for token in said])

    tab.page.get_by_text("Why", exact=True).click()
    tab.page.locator(".st-key-reply-1 button").click()
    tab.has_query(lambda query: query.get("token") == "1" and "cuts" not in query)
    tab.says(".st-key-charts", "What is left of the answer").settle()
    assert {run.record["settings"]["token"] for run in own_runs()} == {0, 1}


def test_a_token_in_the_middle_of_a_chat_reply_is_taken_to_more_prompts(app, tmp_path):
    folder = tiny.save(tiny.random_net("llama"), tmp_path / "chat", chat=True)
    asked = {"text": "3 plus 4", "chat": 1, "prefill": "It is", "answer": " seven", "token": 1}
    tab = app().open("Playground", model=folder, **asked).press("Explain it")
    tab.says(".st-key-charts", "What is left of the answer").settle()
    (run,) = own_runs()
    begun = run["samples"]["continued"][0]
    assert "It is" < begun < "It is seven"
    tab.press("Test on more prompts").has_query(
        lambda query: "off" in query and query.get("action") == "mean"
    )
    tab.press("Test your change").press("Open the results on Test").says("h1", "Do they matter more")
    (tested,) = (other for other in own_runs() if other.study == "prompts" and "set" in other)
    assert tested["targets"]["prompt_ids"][0].tolist() == run["samples"]["prompt_ids"][0].tolist()
