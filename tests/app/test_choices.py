"""A choice goes with the prompt, model or file that it was about, and a reload loses nothing."""

import shutil
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
from driving import captions, enter, errors, field, go, opened, press, query, send, settle, shown, sound
from steering import found

from lesion.core import LesionError, ask, load_model, run_arithmetic
from lesion.core.model.changes import Change
from lesion.core.model.units import Unit, parse_units
from lesion.core.runs.store import Store
from lesion.core.stages.edges.stored import FOUND, Stored
from lesion.core.tasks.registry import from_record
from lesion.ui.panels import handing, own
from lesion.ui.state import changing, choices, kept, url
from lesion.ui.state.view import Upload, View

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The prompt ends in a space")]


def pairs_file(name, number):
    rows = f"prompt,counterfactual,answer\n3 plus {number} is,3 plus 1 is,{3 + number}"
    return Upload(name, rows.encode())


def upload(app, file):
    return send(app, partial(own._with_upload, upload=file))


def view_of(app):
    return app.session_state["lesion"].view


def words(app):
    return " ".join(element.value for element in app.markdown).replace("\\", "").replace("\u2060", "")


def test_adding_a_unit_alters_no_other_and_a_second_click_undoes_the_first(stocked):
    run = stocked["arithmetic"]
    start, mlp = View().replace(run=run.id), Unit.parse("m0")
    top = changing.with_top(start, run.id, "head", 3)
    fourth = min(parse_units("0.0,0.1,0.2,0.3") - top.active)
    more = changing.toggled(top, fourth)
    assert more.change.placed == dict.fromkeys([*top.active, fourth], "last")
    assert changing.toggled(more, fourth).change == top.change

    two = changing.named(start, "1.2,2.1")
    placed = changing.toggled(two, mlp, position="B")
    assert placed.change.placed == dict.fromkeys(two.active, "all") | {mlp: "B"}
    assert changing.toggled(placed, mlp, position="B").change == two.change
    assert url.read(url.write(placed)) == (placed, [])

    for unit, position in ((mlp, ""), (Unit.parse("1.2"), "B")):
        without = changing.toggled(placed, unit, position=position)
        assert without.active == placed.active - {unit}
        assert changing.toggled(without, unit, position=position).change == placed.change


def test_what_names_a_models_units_or_a_tasks_positions_goes_with_them():
    view = View().replace(
        settings={"receiver": "24.2:q", "where": "A", "neurons_at": "B", "seed": 3}, edges=8
    )
    assert view.with_model("other").settings == {"where": "A", "neurons_at": "B", "seed": 3}
    assert view.with_model("other").edges is None
    assert view.with_task("ioi").settings == {"receiver": "24.2:q", "seed": 3}
    assert view.replace(settings={"where": "last"}).with_task("ioi").settings == {"where": "last"}


def test_a_set_in_a_link_is_the_one_change_and_is_tested_and_cleared_as_that(trained):
    app = opened("Test", model=trained, samples=8, units="1.2", scale_by=2)
    assert view_of(app).change == Change(parse_units("1.2"), "scale", amount=2)
    assert view_of(app).settings == {"samples": 8}
    assert "Multiplying head 1.2 by 2" in shown(settle(press(app, "Test your change")))
    assert query(press(app, "Clear")) == {"model": trained, "samples": "8"}
    assert "Multiplying" not in shown(app)

    app = press(opened("Runs"), "Open")
    assert app.title[0].value == "Do they matter more than others?" and "Multiplying head 1.2" in shown(app)
    assert "2 units" not in shown(app) and "1 head × 2" in shown(app)
    assert choices.spelt_out(view_of(app)).settings == {"samples": 8}


def test_the_answers_and_the_replys_start_go_with_their_prompt(chatty):
    app = opened("Playground", model=chatty, chat=1, text="2 plus 2", answer="4", versus="5", prefill="It is")
    assert query(enter(app, "text_area", "Prompt", "3 plus 3")).keys() == {"model", "chat", "text", "answer"}
    assert view_of(app).answer == ""
    app = enter(opened("Playground", model=chatty), "text_input", "Answer", "6")
    assert view_of(enter(app, "text_area", "Prompt", "3 plus 3")).answer == "6"  # it was typed first


def test_naming_a_rival_keeps_the_token_that_was_chosen_in_the_reply(chatty):
    app = opened("Playground", model=chatty, text="2 plus 2", answer="", token=2)
    assert view_of(enter(app, "text_input", "Rather than", "5")).token == 2


@pytest.mark.parametrize("control", ["Chat", "Model", "Precision", "Start token (BOS)"])
def test_the_token_and_the_cuts_go_when_the_model_reads_other_tokens(chatty, trained, control):
    app = opened("Playground", model=chatty, text="2 plus 2", token=2, cuts="1.2@1")
    assert view_of(go(go(app, "Runs"), "Playground")).token == 2
    if control == "Model":
        send(app, lambda view: view.with_model(trained))
    else:
        kind, value = {"Chat": ("checkbox", True), "Precision": ("selectbox", "8bit")}.get(
            control, ("selectbox", True)
        )
        enter(app, kind, control, value)
    assert not {"token", "cuts"} & set(query(app))


def test_the_start_of_the_reply_acts_in_every_view(chatty):
    app = opened(
        "Playground", model=chatty, chat=1, text="3 plus 4", other="3 plus 5", show="tokens", length=3
    )
    enter(settle(press(app, "Load the model")), "text_input", "Answer", "")
    for view in ("tokens", "reply", "lens", "attention", "neuron", "patching", "changes"):
        send(app, lambda was, view=view: was.replace(show=view, answer="7" * (view == "patching")))
        results = [
            repr(
                enter(app, "text_input", "The reply begins", start)
                .session_state["lesion"]
                .work["playground"]
                .value
            )
            for start in ("It is", "The sum of 2 and 2 is")
        ]
        assert results[0] != results[1] and not app.error, (view, errors(app))
    send(app, lambda view: view.replace(show="tokens"))
    expected = ask("3 plus 4", chatty, chat=True, prefill="The sum of 2 and 2 is", top=8)["probability"]
    assert list(app.dataframe[0].value["probability"]) == pytest.approx(list(expected), abs=1e-5)


def test_a_message_stays_on_its_page_and_a_refused_text_stays_beside_it(trained):
    app = enter(opened("Find", model=trained), "text_input", "Toggle by name", "9.9")
    assert "has no 9.9" in errors(app) and field(app.text_input, "Toggle by name").value == "9.9"
    assert not go(app, "Test").error and field(app.text_input, "Toggle by name").value == ""


def test_a_refusal_goes_with_the_run_that_it_names(trained, monkeypatch):
    run = found(load_model(trained))[0]

    def refuse(*given, **named):
        raise LesionError(f"The run {run.id} is in the way.")

    monkeypatch.setattr("lesion.core.requests.execute.run_study", refuse)
    app = settle(press(opened("Find", model=trained), "Run this page"))
    assert run.id in errors(app)
    Store().delete(run.id)
    assert not sound(app.run()).error


def test_own_data_and_find_show_one_file(trained):
    app = settle(press(upload(opened("Own_data", model=trained), pairs_file("first.csv", 4)), "Run ("))
    assert "Your run</b>Own pairs from first.csv" in shown(go(app, "Find"))
    upload(go(app, "Own_data"), pairs_file("second.csv", 5))
    assert "Not run yet</b>Own pairs from second.csv" in shown(go(app, "Find"))

    press(go(app, "Runs"), "Open")
    assert "first.csv" in words(go(app, "Own_data")) and "second.csv" not in words(app)
    assert app.dataframe[0].value["prompt"].tolist() == ["3 plus 4 is"]
    assert "second.csv" in words(press(app, "Use other data")) and "second.csv" in shown(go(app, "Find"))
    press(go(app, "Own_data"), "Use another file")
    assert "none is open" in go(app, "Find").info[0].value


def test_a_reload_brings_back_a_template_a_file_and_a_long_prompt(trained):
    app = opened("Own_data", model=trained, source="template")
    assert "the example template" in shown(app)
    typed = field(app.text_area, "Template").value.replace('prompt = "', 'prompt = "Well. ')
    enter(app, "text_area", "Template", typed)
    file = pairs_file("mine.csv", 4)._replace(columns=(("answer", "answer"),), encoding="utf-8")
    send(app, lambda view: view.with_upload("pairs", file).replace(text="é " * 9000))
    link = query(app)
    assert len(str(link)) < 500

    again = opened("Own_data", **link)
    assert view_of(again) == view_of(app) and field(again.text_area, "Template").value == typed
    assert "your template" in shown(again) and "Well. " in again.dataframe[0].value["prompt"].iloc[0]

    press(opened("Runs"), "Delete the uploads")
    assert not kept.files(Store())
    assert "give them again" in opened("Own_data", **link).warning[0].value
    assert url.read({"file-pairs": "../store.json"})[0] == View()


def test_an_imported_circuit_opens_on_its_page(stocked, trained, tmp_path):
    (tmp_path / "theirs.json").write_bytes(Stored(stocked["arithmetic"], FOUND).file(16))
    run = run_arithmetic(trained, samples=8, graph=tmp_path / "theirs.json")
    app = press(opened("Runs", selected=run.id), "Open")
    assert app.title[0].value == "How are they wired?" and "The file marks 16" in shown(app)
    assert run.title.startswith("theirs.json")


def test_the_sentence_above_a_circuit_follows_its_slider(stocked):
    run = stocked["arithmetic"]
    measured = run["faithfulness"].query("order == 'learned'").set_index("edges")["faithfulness"]
    size = next(size for size in measured.index if size != run["edge_setup"]["circuit"][0])
    answer = shown(opened("Circuit", run=run.id, edges=size)).split('class="finding"')[1].partition("</p>")[0]
    assert f"the best {size} of" in answer and f"{measured[size]:z.2f}".replace("-", "−") in answer
    assert 7 not in measured and "These are the best 7 of" in shown(opened("Circuit", run=run.id, edges=7))


def test_what_is_computed_in_another_precision_than_the_run_says_so(as_examples, trained):
    said = "This is computed in 8bit, as the sidebar says. The stored results are in float32."
    app = enter(opened("Find", model=trained), "text_input", "Toggle by name", "0.3")
    charts = [chart.proto.datasets for chart in app.get("vega_lite_chart")]
    assert "This is computed in" not in captions(app)
    assert said in captions(enter(app, "selectbox", "Precision", "8bit"))
    assert charts != [chart.proto.datasets for chart in app.get("vega_lite_chart")]
    assert "From the stored run, in float32" in shown(send(go(app, "Circuit"), View.cleared))
    send(app, lambda view: view.with_cut_toggled("logits"))
    assert said in captions(app) and "in 8bit" in shown(app)


def test_work_is_done_again_when_a_folders_weights_are_replaced(trained, chatty, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "model")
    app = opened("Playground", model=folder, show="tokens", text="3 plus 4 is", answer="", off="1.2")
    before = settle(press(app, "Load the model")).dataframe[0].value
    shutil.copy(f"{chatty}/model.safetensors", folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    after = settle(app).dataframe[0].value
    assert list(after["probability"]) == pytest.approx(list(ask("3 plus 4 is", folder, top=8)["probability"]))
    assert not after.equals(before)


def test_one_prompt_is_handed_on_with_its_change_its_chat_and_the_start_of_its_reply(chatty):
    change = Change(parse_units("1.2,n1.7"), "mean", "last")
    hand = partial(
        handing.to_own_prompts,
        change=change,
        prompt="3 plus\n4",
        prefill="It {is}",
        answer=" 8",
        wrong_answer=" 7",
    )
    app = opened("Own_data", model=chatty, chat=1)
    with patch("lesion.ui.state.session.session", lambda: app.session_state["lesion"]):
        app.session_state["lesion"].send(hand)
    box = "One on each line: prompt => answer => wrong answer, which is optional"
    first = field(press(settle(app), "Swap the answers").text_area, box).value
    assert first == "3 plus↵4 =>  7 =>  8"
    assert "no arrow" in errors(enter(app, "text_area", box, f"{first}\n2 plus 2"))
    enter(app, "text_area", box, f"{first}\n\n2 plus 2 => 4 => 5")
    press(settle(press(app, "Test your change")), "Open the results on Test")

    (run,) = (run for run in Store().runs() if run.study == "prompts")
    assert from_record(run.record).set_change == change == view_of(app).change
    said = np.exp(run["set_prompts"]["logprob_before"][0])
    asked = ask("3 plus\n4", chatty, chat=True, prefill="It {is} ", top=50).set_index("token")["probability"]
    assert said == pytest.approx(asked["7"], rel=1e-3)  # the space is no part of what tells the answers apart
    assert "2 plus 2" in field(go(app, "Own_data").text_area, box).value


def test_a_file_is_asked_which_column_is_which_and_can_do_without_counterfactuals(trained):
    app = upload(opened("Own_data", model=trained), Upload("mine.csv", b"sentence,other,result\na,b,c"))
    assert errors(app) == (
        "The columns are “sentence”, “other” and “result”. Which is the prompt, which the counterfactual, and which "
        "the answer?"
    )
    upload(app, Upload("mine.csv", b"prompt,answer\n2 plus 2 is,4"))
    assert list(press(app, "Use it as prompts").dataframe[0].value) == ["prompt", "answer", "wrong_answer"]
    enter(app, "text_input", "Toggle by name", "1.2")
    assert any(button.label.startswith("Test your change") for button in app.button)
