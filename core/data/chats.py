"""What surrounds a row's message in a chat: the turns before it, and the start of the reply after it."""

#: The turns before the user's last message, each as a role and its content, and the start of the reply or "".
Side = tuple[tuple[tuple[str, str], ...], str]
#: The prompt's side and the counterfactual's.
Chat = tuple[Side, Side]
#: One chat for each row, or `()` if the rows are plain texts.
Chats = tuple[Chat, ...]

BARE: Side = ((), "")


def whole_text(message: str, side: Side) -> str:
    """Return all the text of one side of a pair, in order. Prompts are compared by this text."""
    turns, reply_start = side
    return "\n".join(filter(None, (*(content for _, content in turns), message, reply_start)))
