"""A user's paths through the app, in Chromium. Each begins with a new session and a cold URL."""

import csv
import io
import json
import re

import numpy as np
import psutil
import pytest
from panel import Panel
from playwright.sync_api import expect

from lesion.core import generate, load_model, run_arithmetic, run_pairs
from lesion.core.model.changes import Change
from lesion.core.model.units import parse_units
from lesion.core.runs import sets
from lesion.core.runs.store import PACKAGE, Store
from lesion.core.stages.edges.stored import FOUND, IMPORTED, Stored
from lesion.core.tasks.registry import from_record

pytestmark = pytest.mark.slow

MARKUP = "Pay $4 or $9 for <b>a_b_c</b> *now* :red[x] :smile: :material/home: -> `so`"


@pytest.mark.real
def test_a_newcomer_clicks_a_head_and_sees_the_answer_fall_without_scrolling(app):
    tab = app().open().go("Find")
    head = tab.says(".label", "Stored example").has_query({}).mark("24.2")
    before = head.bounding_box()
    head.click(force=True)
    expect(tab.button("See the effect").or_(tab.page.locator("#live-preview")).first).to_be_visible()
    if tab.button("See the effect").count():  # on a fresh machine
        tab.button("See the effect (downloads 0.7 GB)").click()
    for row in ("preview", "accuracy"):  # the other sets come later, and on a slow machine much later
        intact, ablated = tab.numbers(row)
        assert ablated < intact - 10
        assert tab.in_sight(tab.page.locator(f"#live-{row}"))
    for last in (tab.page.locator("#live-model"), tab.button("Save the model"), tab.button("Settings")):
        assert tab.in_sight(last)
    assert tab.in_sight(head) and head.bounding_box() == before


def test_the_charts_in_sight_are_drawn_first_and_the_others_follow_unscrolled(app):
    tab = app()
    tab.page.add_init_script(
        """new MutationObserver(changes => changes.forEach(({target}) => {
            target.dataset.drawnBefore = document.querySelectorAll(".marks").length
        })).observe(document, {subtree: true, attributeFilter: ["data-shown"]})"""
    )
    charts = tab.open("Find").page.locator('[class*="st-key-chart-"]')
    expect(charts.locator(".marks")).to_have_count(charts.count())
    before = charts.evaluate_all("charts => charts.map(chart => +chart.dataset.drawnBefore)")
    # On a busy machine Streamlit draws a few before the stylesheet hides them, so the counts can run ahead.
    assert before == sorted(before) and before[0] < before[-1] and len(before) > 4
    below = [place for place in range(len(before)) if charts.nth(place).bounding_box()["y"] > 1600]
    assert below and all(before[place] >= place for place in below)


def test_a_link_changes_nothing_in_the_query_and_a_bad_value_is_named(app, trained):
    tab = app()
    for path, query, link in (
        ("Find", {"model": trained, "seed": "3"}, "Test"),
        ("Unit", {"off": "24.2", "scale": "0.5", "at": "all"}, "Runs"),
        ("Circuit", {"task": "typos", "kind": "swap"}, "Unit"),
    ):
        assert tab.open(path, **query).go(link).has_query(query).settle().query == query
    tab.open("Unit", seed="-1", revision="step 1000", scale="nan", off="99.99", top="3").has_query(
        {"top": "3"}
    )
    assert "24.2" not in tab.says(
        ".st-key-message", "seed=-1", "revision=step 1000", "scale=nan", "99.99"
    ).text(".headline")


def test_each_click_toggles_once_and_scaling_is_not_called_off(app, stocked, trained):
    tab = app().open("Find", run=stocked["arithmetic"].id)
    for unit in ("0.1", "1.2", "2.3", "1.2"):
        tab.mark(unit).click()  # with no wait between
    assert tab.has_query(lambda query: query.get("off") == "0.1,2.3").settle().query["off"] == "0.1,2.3"
    tab.go("Circuit").click("m1", "circuit-0").go("Find").click("0.1")
    assert tab.has_query(lambda query: query.get("off") == "2.3,m1").settle().query["off"] == "2.3,m1"
    tab.type("Scale them by", "1.5").reads(tab.page.locator(".headline").first, ["2 units × 1.5"])
    tab.type("Toggle by name", "9.9").says(".st-key-message", "has no 9.9")
    verdict = Panel(load_model(trained), stocked["arithmetic"]).verdict(parse_units("2.3,m1"), scale_by=1.5)
    tab.says("#live-test", *verdict.lead).settle()  # it is quick, so it comes unasked
    expect(tab.page.locator("#live-draws .drawn")).to_have_count(3)  # the other heads of layer 2
    tab.press("Clear").has_query({"run": stocked["arithmetic"].id})


def test_the_head_map_keeps_its_colour_bar_after_a_change_of_precision_and_a_click(app, stocked, trained):
    run = stocked["arithmetic"]
    options, changed = from_record(run.record).options(), from_record(run.record).differences()[1]
    run_arithmetic(trained, precision="8bit", stages=["patch"], **changed)
    tab = app().open("Find", model=trained, **{name: options[name].text(v) for name, v in changed.items()})
    tab.choose("Precision", "8bit").says(".label", "Your run", "8bit").click("1.2").says(
        "#live-model", "in 8bit"
    )
    # The bar is filled by a gradient, which is found by its id among all those of the page.
    assert tab.page.locator(".st-key-chart-heads-0 .role-legend-gradient path[fill^=url]").evaluate(
        """bar => {
            const gradient = document.getElementById(bar.getAttribute("fill").match(/#([^)]+)/)[1])
            return bar.ownerSVGElement.contains(gradient) && !bar.getAttribute("fill").includes("?")
        }"""
    )


def test_a_click_in_the_map_of_many_typos_opens_that_maps_value(app, stocked):
    run = stocked["typos"]
    tab = app().open("Transfer", run=run.id)
    row = (
        (run["heads"]["delta"] - run["many_heads"]["delta"]).abs().idxmax()
    )  # where the two maps differ most
    head = f"{run['heads']['layer'][row]}.{run['heads']['head'][row]}"
    values = [f"{run[name]['delta'][row]:z.3f}".replace("-", "−") for name in ("heads", "many_heads")]
    assert len(set(values)) == 2
    for panel, value in enumerate(values):
        tab.click(head, f"many_heads-{panel}").says(".st-key-details .finding", f"is {value}")
    expect(tab.click(head, "many_heads-0").page.locator("tr.accuracy")).to_have_count(3)


def test_edges_are_cut_and_put_back_and_the_graph_is_saved_and_imported(app, stocked):
    run = stocked["arithmetic"]
    tab = app().open("Circuit", run=run.id, edges=16)

    def faithfulness(row):
        return tab.page.locator("table.live tr", has_text=row).locator(".big").first

    stored = run["faithfulness"].query("order == 'learned' and edges == 16")["faithfulness"].item()
    node = tab.page.locator(".st-key-chart-edges-0 text", has_text=re.compile("^logits$"))
    node.click()
    tab.has_query(lambda query: query.get("cut") == "logits")
    expect(
        tab.page.locator("#live-circuit")
    ).to_be_visible()  # the table gets this id when its numbers are final
    tab.reads(faithfulness("circuit"), [f"{stored:.2f}".replace("-", "−")])
    expect(faithfulness("circuit without what you cut")).to_have_text(re.compile(r"^−?0\.00$"))
    tab.settle()
    node.click()
    tab.has_query(lambda query: "cut" not in query).settle()

    tab.page.locator(".st-key-figure-edges").get_by_role("button", name="Save").click()
    graph = tab.download("graph.json")
    assert sum(edge["in_graph"] for edge in json.loads(graph)["edges"].values()) == 16
    tab.page.keyboard.press("Escape")
    tab.upload("graph.json", graph).press("Run this page")
    tab.says(".finding", "The file marks 16", f"faithfulness of {stored:z.2f}".replace("-", "−"))
    tab.page.reload()
    tab.settle().says(".finding", "The file marks 16")


def test_edges_csv_marks_what_is_on_screen_and_an_imported_circuit_returns_at_its_size(
    stocked, trained, tmp_path
):
    found = Stored(stocked["arithmetic"], FOUND)
    cut = [f"{row.sender}->{row.receiver}" for row in found.edges[:3].itertuples()]
    assert list(np.flatnonzero(found.marked(20, cut)["in_graph"])) == list(range(3, 20))
    (tmp_path / "graph.json").write_bytes(found.file(20, cut))
    imported = Stored(run_arithmetic(trained, samples=8, graph=tmp_path / "graph.json"), IMPORTED)
    assert list(imported.at(17).index) == list(range(3, 20)) and imported.measured(17)["order"] == "marked"


def test_a_click_at_a_position_switches_the_head_off_there_and_the_whole_change_is_saved(app, stocked):
    run = stocked["arithmetic"]
    tab = app().open("Find", run=run.id)
    cell = tab.page.locator('.st-key-chart-total_heads-0 [data-at="A"][data-unit^="0."]').first
    head = cell.get_attribute("data-unit")
    tab.reach(cell).click(force=True)
    tab.has_query(
        {
            "run": run.id,
            "off": f"{head}@A",
            "action": "mean",
            "at": "all",
            "unit": head,
            "chart": "total_heads-0",
        }
    )
    tab.settle().says(".st-key-live .status", f"head {head}", "mean", "at “A”").type("Scale them by", "2")
    tab.press(re.compile(r"\bSets")).type("Save this change as", "doubled")
    assert sets.find(Store(), "doubled").change.parts == (Change(parse_units(head), "scale", "A", 2),)
    tab.page.keyboard.press("Escape")
    tab.press("Clear").has_query({"run": run.id}).press(re.compile(r"\bSets")).press("Use “doubled”")
    tab.has_query({"run": run.id, "off": f"{head}@A", "at": "all", "scale": "2.0"})


def test_the_run_of_a_second_file_is_the_one_that_the_pages_show(app, trained):
    tab = app().open("Own_data", model=trained)
    for name, number in (("first.csv", 4), ("second.csv", 5)):
        if tab.button("Use another file").count():
            tab.press("Use another file")
        tab.upload(
            name, f"prompt,counterfactual,answer\n3 plus {number} is,3 plus 1 is,{3 + number}".encode()
        )
        tab.press(re.compile(r"^Run \(")).says(".label", "Your run")
        tab.go("Find").says(".label", "Your run", name).go("Own data")
    assert {run.title.split(":")[0] for run in Store().runs()} >= {"first.csv", "second.csv"}


def test_runs_are_renamed_deleted_and_imported_each_with_a_word(app, trained):
    first, second = (
        run_pairs(PACKAGE / "core/data/examples/pairs.csv", trained, seed=seed) for seed in (1, 2)
    )
    tab = app().open("Runs", selected=first.id)
    packed = tab.download("Archive")
    tab.press("Rename").type("Title", "Zebra").says(".st-key-message", "Zebra")
    assert (tab.query["selected"], first.title) == (first.id, "Zebra")
    tab.page.keyboard.press("Escape")
    tab.press("Delete").press("Delete this run")
    tab.says(".st-key-message", "Deleted “Zebra”")
    expect(tab.button("Delete this run")).to_be_hidden()
    assert [run.id for run in Store().runs() if run.id in (first.id, second.id)] == [second.id]
    tab.upload("run.zip", packed).says(".st-key-message", "Imported").settle()
    tab.press("Free space").press("Delete the shards").says(".st-key-message", "Freed")
    assert len(first["heads"]) == 12


def test_upload_pairs_run_toggle_reload_and_take_the_results_away(app, serve, trained):
    tab, requested = app(serve()), []  # one that holds no model yet
    tab.page.on("request", lambda request: requested.append(request.url))
    tab.open("Own_data", model=trained)

    def upload(rows):
        text = io.StringIO()
        csv.writer(text, delimiter=";").writerows(rows)
        tab.upload("mine.csv", text.getvalue().encode("utf-16"))

    upload([[MARKUP, "answer"], ["a", "b"]])
    tab.says('[data-testid="stAlertContentError"]', MARKUP, "Which is the prompt, and which the").settle()
    tab.press("Use another file")
    upload([["Clean", "Corrupted", "Sum"], [MARKUP, "3 plus 5 is", "7"], ["2 plus 2 is", "2 plus 5 is", "4"]])
    tab.choose("Column for answer", "Sum").choose("Metric", "kl").go("Runs").go("Own data")
    expect(tab.page.get_by_text("mine.csv", exact=True)).to_be_visible()
    for label in ("Check with the model", re.compile(r"^Run \("), "Open the results on Find"):
        tab.press(label)
    tokens = tab.says(".label", "metric kl").page.locator(".st-key-live .strip .token")
    expect(tokens.first).to_be_visible()
    shown = "".join(tokens.all_inner_texts())
    assert shown.replace("␣", " ").strip() == MARKUP

    before = tab.click("2.1").says(".headline", "1 head off").numbers("preview")
    tab.page.reload()
    tab.reads(tab.page.locator(".headline").first, ["1 head off"])
    assert tab.numbers("preview") == before

    tab.page.locator(".st-key-figure-heads").get_by_role("button", name="Save").click()
    assert tab.download("heads.pdf").startswith(b"%PDF")
    assert tab.download("heads.csv").startswith(b"layer,head,effect")
    tab.page.keyboard.press("Escape")
    tab.press("Settings").choose("Metric", "answer-logprob")
    assert tab.says(".label", "Not run yet").settle().query["task"] == "pairs"
    assert b"Methods" in tab.go("Runs").download("Report")

    assert not [url for url in requested if not url.startswith((tab.address, "data:", "blob:"))]
    connections = psutil.Process(tab.server.pid).net_connections()
    assert {c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_replies_stream_side_by_side_and_the_server_stops_cleanly_after_a_toggle(app, serve, trained):
    tab = app(serve(env={"LESION_PRELOAD": "1"}))
    tab.open("Playground", model=trained, text="3 plus 4 is ", show="reply", length=6)
    expect(tab.page.locator(".reply")).to_have_count(1)  # the model was loaded unasked
    every = ",".join(f"m{layer},{layer}.0,{layer}.1,{layer}.2,{layer}.3" for layer in range(3))
    tab.type("Toggle by name", every)
    expected = list(generate("3 plus 4 is ", trained, zero=every, tokens=6)["text"])
    assert len(set(expected)) == 2
    tab.reads(tab.page.locator(".reply"), expected)  # a reply that is still being written ends in a cursor
    tab.type("Longest reply, in tokens", "8")
    tab.page.get_by_label("Longest reply, in tokens").fill("1000")
    tab.page.keyboard.press("Enter")
    tab.page.wait_for_url(re.compile("length=1000"))
    tab.server.terminate()
    assert tab.server.wait(60) == 0


def test_settings_stay_open_and_a_refused_value_is_named_beside_them(app, trained):
    tab = app().open("Find", model=trained).press("Settings").type("Seed", "3").type("Samples", "12")
    tab.has_query({"model": trained, "seed": "3", "samples": "12"}).type("Seed", "-1")
    assert tab.says(".st-key-message", "“Seed”").in_sight(tab.page.locator(".st-key-message"))
    tab.go("Test").press("More settings").type("Device", "cuda:7").has_query(lambda query: "device" in query)
    tab.press("Back to the defaults").has_query({"model": trained})


def test_a_models_name_can_be_corrected_and_a_task_opens_on_its_stored_example(app, trained):
    tab = app().open("Find", off="24.2", unit="24.2").choose("Task", "Indirect objects")
    tab.says(".label", "Stored example", "gpt2").has_query({"task": "ioi", "model": "openai-community/gpt2"})
    tab.choose("Model", "Another model").type("Hugging Face id, or a folder", trained[:-1])
    tab.type("Hugging Face id, or a folder", trained).has_query({"task": "ioi", "model": trained})
    tab.open("Find", model=trained, off="24.2").says(".st-key-message", "has no 24.2")
    tab.type("Toggle by name", "1.2 m9").says(".st-key-message", "has no m9")
    expect(tab.page.get_by_label("Toggle by name", exact=True)).to_have_value("1.2 m9")
    tab.type("Toggle by name", "1.2 m1").has_query(lambda query: query.get("off") == "1.2,m1")


def test_own_data_keeps_its_pickers_and_says_what_is_wrong_before_a_run(app, trained):
    tab = app().open("Own_data", model=trained)
    tab.upload("mine.csv", b"prompt,counterfactual,answer,note\n1 plus 1 is,1 plus 2 is,2,\n")
    tab.choose("Column for answer", "note").says('[data-testid="stAlertContentError"]', "it is empty")
    tab.choose("Column for answer", "answer").choose("Metric", "logit-diff")
    tab.says('[data-testid="stAlertContentError"]', "needs a wrong answer in every row")
    tab.page.reload()
    tab.settle().says(".st-key-charts", "mine.csv", "1 row was read", "needs a wrong answer in every row")
