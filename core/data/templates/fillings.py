"""Which values a template's slots take, and in which order the fillings are drawn."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from lesion.core.data.templates.parsing import Form, Mention, Template, Value
from lesion.core.seeds import rng

#: For each slot, the values that its draws may take.
Pools = Mapping[str, Sequence[Value]]
#: The number of a form, and the value of each draw.
Filling = tuple[int, dict[str, Value]]


def _mentions(form: Form, column: str) -> list[Mention]:
    return [piece for piece in form[column][0] if isinstance(piece, Mention)]


def _arrangements(draws: Mapping[str, str], pools: Pools) -> int:
    return math.prod(math.perm(len(pools[slot]), count) for slot, count in Counter(draws.values()).items())


def count_fillings(template: Template) -> int:
    return len(template.forms) * _arrangements(template.draws(), template.slots)


def _values(number: int, draws: Mapping[str, str], pools: Pools) -> dict[str, Value]:
    """The values of one numbered filling. Each draw is a digit of the number, and the first is the lowest."""
    taken: dict[str, list[int]] = {slot: [] for slot in draws.values()}
    chosen = {}
    for name, slot in draws.items():
        number, place = divmod(number, len(pools[slot]) - len(taken[slot]))
        for earlier in sorted(taken[slot]):
            place += earlier <= place
        taken[slot].append(place)
        chosen[name] = pools[slot][place]
    return chosen


def _shuffled(total: int, seed: int, purpose: str) -> Iterator[int]:
    """The numbers below `total` in a random order, without listing them."""
    generator, seen = rng(seed, "template", purpose), set[int]()
    while len(seen) < total:
        if (number := generator.randrange(total)) not in seen:
            seen.add(number)
            yield number


def fillings(template: Template, pools: Pools, seed: int) -> Iterator[Filling]:
    """Every filling once. Each way to fill the prompt has its turn before any has a second counterfactual."""
    in_prompts = {
        term.draw: term.slot
        for form in template.forms
        for mention in _mentions(form, "prompt")
        for term in mention.drawn
    }
    draws, forms = in_prompts | template.draws(), len(template.forms)
    prompts = _arrangements(in_prompts, pools)
    others = _arrangements(draws, pools) // max(prompts, 1)
    for turn in _shuffled(others, seed, "counterfactuals"):
        starts = rng(seed, "template", "starts")  # the same in every turn, so that no filling comes twice
        for number in _shuffled(forms * prompts, seed, "prompts"):
            prompt, form = divmod(number, forms)
            other = (starts.randrange(others) + turn) % others
            yield form, _values(prompt + prompts * other, draws, pools)


def slot_to_split(template: Template) -> str | None:
    """The slot whose values are divided between the two halves, or `None` if none has enough values.

    It is in every prompt, so no text can be in both halves. One that the counterfactual changes is preferred,
    since the test is then on new cases of what is being studied.
    """
    needed = Counter(template.draws().values())

    def slots(mentions: Sequence[Mention]) -> set[str]:
        return {term.slot for mention in mentions for term in mention.drawn}

    everywhere, changed = set(needed), set[str]()
    for form in template.forms:
        own, other = _mentions(form, "prompt"), _mentions(form, "counterfactual")
        everywhere &= slots(own)
        padded = [*other, *[None] * len(own)]
        changed |= slots(
            [mention for mention, partner in zip(own, padded, strict=False) if mention != partner]
        )
    usable = [slot for slot in needed if slot in everywhere and len(template.slots[slot]) >= 2 * needed[slot]]
    return max(usable, key=lambda slot: (slot in changed, len(template.slots[slot])), default=None)


def halved(template: Template, slot: str, seed: int) -> list[Pools]:
    """Return the pools of the half that finds units, and those of the half that is held out.

    Values with the same texts in other fields, such as John and Mary beside Mary and John, stay in one half.
    """
    mirrors: dict[tuple[tuple[str, ...], ...], list[Value]] = {}
    for value in template.slots[slot]:
        mirrors.setdefault(tuple(sorted(value.values())), []).append(value)
    groups = list(mirrors.values())
    rng(seed, "template", "halves").shuffle(groups)
    halves: tuple[list[Value], list[Value]] = [], []
    for group in groups:
        min(halves, key=len).extend(group)
    return [{**template.slots, slot: half} for half in halves]
