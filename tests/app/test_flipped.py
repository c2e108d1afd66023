"""The prompts that a change flipped, a click away from its verdict."""

import pytest
from driving import markup, opened, sound

from lesion.core.runs.run import Run
from lesion.core.runs.store import EXAMPLES
from lesion.ui.panels import verdict

pytestmark = pytest.mark.slow


def test_a_page_lists_the_prompts_that_flipped_each_way_on_request():
    run = Run(next(EXAMPLES.glob("pairs-*")))
    prompts, app = run["circuit_prompts"], opened("Test", run=run.id)
    assert 'class="flipped"' not in markup(app)
    app.session_state["flipped-circuit"] = True
    lists = [part for part in markup(sound(app.run())).splitlines() if 'class="flipped"' in part]
    for way, listed in zip(("to wrong", "to right"), lists, strict=True):
        expected = prompts.loc[prompts["flip"] == way, "prompt"]
        assert listed.count("<p>") == len(expected) and all(prompt in listed for prompt in expected)


def test_a_flipped_prompt_stays_text():
    row = {"prompt": "<i>a", "answers": ["<i>b"], "said_before": "<i>c", "said_after": "<i>d"}
    listed = verdict._case(row | {"logprob_before": 0.0, "logprob_after": -1.0})
    assert "<i>" not in listed and listed.count("&lt;i&gt;") == 4 and "from 100% to 37%" in listed
