"""From one prompt to many: taking a change, and the prompt that it was found on, to Own data."""

from lesion.core.model.changes import Change
from lesion.ui.state import choices, session, typed_prompts
from lesion.ui.state.view import View


def to_own_prompts(
    view: View, change: Change, prompt: str, prefill: str, answer: str, wrong_answer: str = ""
) -> View:
    """Return the view that tests this change on prompts of the user's, of which this one is the first.

    The chat and its system message stay as they are. So do the lines that the user has already added to this prompt.
    """
    view, earlier = choices.spelt_out(view), view.uploads.get("prompts")
    start = prefill.replace("{", "{{").replace("}", "}}")
    rows = typed_prompts.rows(earlier) if earlier and earlier.name == typed_prompts.NAME else []
    if not any(row[0] == prompt for row in rows) or start != view.reply_start:
        rows = [[prompt, answer, wrong_answer]]
    view = view.with_upload("prompts", typed_prompts.upload(typed_prompts.as_lines(rows)))
    session.session().tell(
        "Your prompt is the first line. Add some like it, each with the answer that the model should give, and then "
        "test your change."
    )
    return choices.on_own_data(view.replace(source="prompts", reply_start=start)).with_change(change)
