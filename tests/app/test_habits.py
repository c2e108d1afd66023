"""A habit in the app: from a file of prompts to a saved model."""

import planted_habit
import pytest
import tiny
from driving import enter, errors, go, opened, press, send, settle, shown

from lesion.ui.navigation import PAGES
from lesion.ui.state.view import Upload

pytestmark = pytest.mark.slow
PROMPTS = "\n".join(planted_habit.PROMPTS).encode()
SPARED = "one two three\na b c d\ntwo three four\ne f g h"


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return tiny.save(planted_habit.net(), tmp_path_factory.mktemp("habit"), planted_habit.tokenizer())


def test_a_habit_is_previewed_before_its_units_are_looked_for(planted):
    app = opened(
        "Own_data", source="habit", model=planted, told_by="match", reply_tokens=12, side_text=SPARED
    )
    app = send(app, lambda view: view.with_upload("habit", Upload("mine.txt", PROMPTS)))
    assert "matches the empty text" in errors(enter(app, "text_input", "Pattern", "x*"))
    app = settle(press(enter(app, "text_input", "Pattern", "never"), "Write the replies"))
    assert "too rare to study" in shown(app) and not any("Find the units" in b.label for b in app.button)
    app = settle(press(enter(app, "text_input", "Pattern", "sor+y"), "Write the replies"))
    assert "36 of 36 replies" in shown(app) and "five <mark>sorry</mark> six" in shown(app)
    app = settle(press(app, "Find the units"))
    assert "Switching off 3 neurons removes the habit" in shown(app)
    app = press(app, "Open the results")
    for page in list(PAGES)[1:]:
        assert not errors(go(app, page)), page


def test_the_panel_writes_replies_and_the_saved_card_has_the_rates(app, planted, tmp_path):
    from lesion.core import run_replies

    run = run_replies(planted_habit.PROMPTS, planted, words="sorry", reply_tokens=12, side_text=SPARED)
    tab = app().open("Test", run=run.id).says("table.habit", "3 neurons off", "five sorry six", "five six")
    tab.press("Switch off the 3 neurons").says("#live-replies div", "With the change", "five six")
    tab.press("Count the habit").says(".st-key-live", "0 of 12 held-out replies have the habit")
    tab.press("Save the model").type("A new folder, on the machine that runs Lesion", str(tmp_path / "out"))
    tab.press("Write it").says('[data-testid="stPopoverBody"]', "Saved to")
    assert "0 have it, against 12" in (tmp_path / "out/README.md").read_text()
    tab.page.keyboard.press("Escape")
    tab.settle().go("Find").click("n1.5", "habit_neurons-0").says(".st-key-details", "in the ranking")
    tab.says("#live-replies div", "With the change", "five sorry six")
