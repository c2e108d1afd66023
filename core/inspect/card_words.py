"""The words of a unit's card, which the app and the command line share. They describe a unit, and never name it."""

from typing import Any

from lesion.core.model.tokens import shown

Card = dict[str, Any]

GROUPS = {
    "top": "The texts that excite it most",
    "moderate": "Other texts that excite it, drawn at random",
    "lowest": "The texts on which it is most negative",
}
SCORES = {
    "previous_token": "the previous token",
    "duplicate_token": "an earlier copy of the same token",
    "induction": "the token after that copy (induction)",
}
DIRECT_PATH = (
    "That is by the direct path to the logits only, where it is most active. In early layers these lists are "
    "often noise."
)


def tokens_of(card: Card, name: str) -> list[str]:
    return [shown(row["token"]) for row in card[name]]


def scores_sentence(card: Card) -> str:
    """Return where a head looks in repeated random tokens, or "" for another kind of unit."""
    if "scores" not in card:
        return ""
    first, second, third = (f"{card['scores'][name]:.0%} to {words}" for name, words in SCORES.items())
    return f"On random tokens that are repeated, it gives this share of its attention: {first}, {second}, and {third}."


def source_sentence(card: Card) -> str:
    what = "its value" if card["unit"].startswith("n") else "the length of its output"
    return " ".join(
        [
            f"The examples are from {card['texts']:,} texts: {card['source']}. Its activation is {what}.",
            *card["notes"],
        ]
    )


def as_text(card: Card) -> str:
    """Return a card for a terminal, with the token of each example in double brackets."""
    lines = [f"{card['unit']} in {card['model']}", ""]
    lines += [f"It {name}: {'  '.join(tokens_of(card, name))}" for name in ("promotes", "suppresses")]
    lines += filter(None, [DIRECT_PATH, scores_sentence(card)])
    for group, heading in GROUPS.items():
        examples = [example for example in card["examples"] if example["group"] == group]
        if examples:
            lines += ["", f"{heading}:"]
        for example in examples:
            tokens, at = example["tokens"], example["position"]
            text = "".join([*tokens[max(0, at - 20) : at], f"[[{tokens[at]}]]", *tokens[at + 1 : at + 6]])
            looks = f"  (looks at {shown(example['looks_at'])})" if "looks_at" in example else ""
            ends = ("…" if at > 20 else ""), ("…" if len(tokens) > at + 6 else "")
            lines.append(f"{example['activation']:8.2f}  {ends[0]}{text.replace('␣', ' ')}{ends[1]}{looks}")
    return "\n".join([*lines, "", source_sentence(card)])
