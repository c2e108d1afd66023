"""A message names a setting once, and each front end words it in its own way."""

import pytest

from lesion.core.errors import keyword
from lesion.core.interface.terminal import with_flags
from lesion.ui.state.fields import with_labels


@pytest.mark.parametrize(
    ("named", "python", "command", "app"),
    [
        (("seed",), "‹seed›", "--seed", "“Seed”"),
        (("chat", True), "‹chat=True›", "--chat", "“Chat”"),
        (("add_spaces", False), "‹add_spaces=False›", "--no-space", "“Add spaces” off"),
        (("bos", False), "‹bos=False›", "--no-bos", "“Start token (BOS)” off"),
        (("seed", 1), "‹seed=1›", "--seed 1", "“Seed” set to 1"),
        (("encoding", "NAME"), "‹encoding='NAME'›", "--encoding NAME", "“Encoding”"),
        (("columns", {"answer": "a"}), "‹columns={'answer': 'a'}›", "--column answer=a", "“Columns”"),
    ],
)
def test_each_front_end_words_a_setting(named, python, command, app):
    message = f"Use {keyword(*named)}."
    assert (message, with_flags(message), with_labels(message)) == tuple(
        f"Use {words}." for words in (python, command, app)
    )


def test_the_users_own_text_is_not_reworded():
    message = "The prompt 'ls --chat ‹a=b c›' is too long."
    assert with_flags(message) == with_labels(message) == message
