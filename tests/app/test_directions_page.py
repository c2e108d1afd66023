"""Finding, replacing, removing and bringing in a direction in the app."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from driving import enter, errors, markup, opened, press, query, send, settle
from playwright.sync_api import expect
from steering import FIRST, SECOND, found

from lesion.core import ask, find_direction, generate, load_model
from lesion.core.model.control_vectors import ControlVector, as_gguf
from lesion.core.runs import directions, imported
from lesion.core.runs.store import Store
from lesion.ui.panels import steering, two_sets
from lesion.ui.state.view import Upload

pytestmark = pytest.mark.slow


def with_texts(app, **files):
    for side, (name, lines) in files.items():
        send(app, partial(two_sets._keep, side, upload=Upload(name, "\n".join(lines).encode())))
    return app


def test_a_taken_name_is_offered_for_replacing_and_the_change_follows_the_new_vector(trained):
    old, *_ = found(load_model(trained))
    app = opened("Own_data", model=trained, source="texts", added="d:sums=2")
    before = query(app)["off"]
    with_texts(app, first=("sums.txt", SECOND), second=("other.txt", FIRST))
    assert (
        "already has a direction" in app.warning[0].value and directions.runs_named(Store())[0].id == old.id
    )
    settle(press(app, "Replace"))
    (new,) = directions.runs_named(Store(), "sums")
    assert new.id != old.id and "removal" in new
    assert before != query(app)["off"] == f"d:sums~{directions.direction_in(new, 'sums').digest}"


def test_replies_stand_beside_both_verdicts_and_steering_a_reply_adds_that_direction_alone(trained):
    model = load_model(trained)
    found(model)
    run = find_direction([f"<b>{text}" for text in SECOND], FIRST, model, name="prose", side_text="a b c")
    app = opened("Test", run=run.id, added="d:sums=2")
    assert markup(app).count('<table class="replies">') == 2 and "<th>&lt;b" in markup(app)
    assert query(press(app, "Steer a reply"))["added"] == "d:prose=2"
    (remove,) = [box for box in app.checkbox if box.key.startswith("remove-prose")]
    assert query(remove.check().run())["added"] == "d:prose=mean" and not errors(settle(app))


def test_a_tables_columns_are_chosen_as_on_the_command_line(trained):
    rows = [
        f"Is {n} small?\t{one}\t{other}\tAll is well at {n} now"
        for n, (one, other) in enumerate(zip(FIRST, SECOND, strict=True))
    ]
    app = opened("Own_data", model=trained, source="texts")
    with_texts(app, first=("my food texts.tsv", ["asked\tsum\tprose\tother", *rows]))
    assert query(app)["name"] == "my-food-texts"
    for role, column in (("have the behaviour", "other"), ("lack it", "sum")):
        enter(app, "selectbox", f"Column for the texts that {role}", column)
    enter(app, "selectbox", "Column for the question that they answer", "asked")
    assert not errors(app)
    assert list(app.dataframe[0].value.iloc[0].items()) == [
        ("before both", "Is 0 small?"),
        ("other", "All is well at 0 now"),
        ("sum", FIRST[0]),
    ]


def test_a_control_vector_is_uploaded_tested_on_texts_and_forgotten(trained):
    def file(width):
        data = as_gguf(ControlVector(dict.fromkeys((2, 3), np.ones(width, np.float32)), True), "llama", 3)
        return partial(steering._brought, file=SimpleNamespace(name="happy.gguf", getvalue=lambda: data))

    found(model := load_model(trained))
    app = send(opened("Own_data", model=trained, source="texts"), file(8))
    assert not imported.every(Store()) and "added" not in query(app)
    send(app, file(model.shape.hidden))
    (kept,) = imported.every(Store())
    assert query(app)["added"] == f"d:{kept.name}=1"
    settle(press(with_texts(app, first=("a.txt", FIRST), second=("b.txt", SECOND)), "Test it on the texts"))
    assert f"Adding d:{kept.name}" in markup(app).replace("\u2060", "")
    press(app, "Forget it")
    assert not imported.every(Store()) and "added" not in query(app)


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
    tab.has_query(lambda query: query.get("added") == "d:sums=mean").settle()
    tab.press("Save the model").press("Switch to that change").has_query(lambda query: "added" not in query)
    tab.type("A new folder, on the machine that runs Lesion", str(tmp_path / "out"))
    tab.press("Write it").says('[data-testid="stPopoverBody"]', "Saved to")
    with pytest.warns(UserWarning, match="zero lies"):
        saved, live = ask("3 plus 4 is", tmp_path / "out"), ask("3 plus 4 is", trained, zero="d:sums")
    assert list(saved["probability"]) == pytest.approx(list(live["probability"]), abs=1e-4)
