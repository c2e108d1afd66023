"""Save the model writes the change that is on screen, and no other."""

import pytest
from playwright.sync_api import expect
from steering import found

from lesion.core import ask, load_model

pytestmark = pytest.mark.slow

BODY, FOLDER = '[data-testid="stPopoverBody"]', "A new folder, on the machine that runs Lesion"


def test_the_nearest_change_is_offered_at_once_and_an_outcome_stays_with_its_change(
    app, stocked, trained, tmp_path
):
    found(model := load_model(trained))
    run = stocked["arithmetic"].id
    tab = app().open("Test", run=run, off="1.2", added="d:sums=2", action="mean", at="last")
    tab.press("Save the model").says(BODY, "only at some positions", "a mean of its own", "first token")
    assert not tab.button("Write it").count()
    assert tab.download("Download direction.gguf").startswith(b"GGUF")

    tab.press("Switch to that change").says(BODY, "zeroing head 1.2 at every position", "the first included")
    tab.has_query(lambda query: query["off"].endswith("@every-token,1.2") and query["action"] == "zero")
    tab.type(FOLDER, trained).press("Write it").says(BODY, "is in the way")
    tab.type(FOLDER, str(tmp_path / "out")).press("Write it").says(BODY, "Saved to", 'dtype="float32"')
    tab.page.keyboard.press("Escape")
    tab.settle().page.get_by_test_id("stPopoverButton").filter(has_text="Sets").locator(
        "visible=true"
    ).click()
    tab.type("Save this change as", "shown")
    saved, shown = ask("3 plus 4 is", tmp_path / "out"), ask("3 plus 4 is", model, set="shown")
    assert list(saved["probability"]) == pytest.approx(list(shown["probability"]), abs=1e-4)

    tab.page.keyboard.press("Escape")
    tab.settle().type("Toggle by name", "m0").press("Save the model").says(BODY, "MLP m0")
    expect(tab.page.locator(BODY).first).not_to_contain_text("Saved to")
