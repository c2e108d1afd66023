"""Dividing samples into those that choose units and those that test them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from lesion.core.seeds import digest


def choose_part(groups: Sequence[str], size: int, seed: int) -> list[bool]:
    """Mark up to `size` samples, in whole groups and in a seeded order, so that no group is in both parts."""
    counts, chosen = Counter(groups), set()
    for group in sorted(counts, key=lambda group: digest(seed, "part", group)):
        if counts[group] <= size:
            chosen.add(group)
            size -= counts[group]
    return [group in chosen for group in groups]


def _linked_groups(texts: Sequence[tuple[str, str]], links: Iterable[tuple[str, str]]) -> list[str]:
    """Return a group's name for each pair. Two prompts are in one group if a chain of `links` joins them."""
    from scipy.cluster.hierarchy import DisjointSet

    groups = DisjointSet(prompt for prompt, _ in texts)
    for prompt, counterfactual in links:
        if counterfactual in groups:
            groups.merge(prompt, counterfactual)
    names = {prompt: name for group in groups.subsets() for name in [min(group)] for prompt in group}
    return [names[prompt] for prompt, _ in texts]


def split_pairs(texts: Sequence[tuple[str, str]], seed: int) -> list[bool]:
    """Mark about half of some prompts and counterfactuals as held out, by their texts, so alike for every model.

    Rows of one prompt stay together, and so do rows of which one's prompt is the other's counterfactual. Where
    that ties most rows to each other, the finding half is grown along those ties, so that few are cut. A pair
    then still stays with its mirror, which has the same two texts the other way round, unless mirrors alone tie
    most rows together.
    """
    held_out = choose_part(_linked_groups(texts, texts), len(texts) // 2, seed)
    if sum(held_out) >= len(texts) / 3:
        return held_out
    groups = _linked_groups(texts, set(texts) & {(second, first) for first, second in texts})
    if max(Counter(groups).values()) > 2 * len(texts) / 3:
        groups = [prompt for prompt, _ in texts]
    group_of = {prompt: group for (prompt, _), group in zip(texts, groups, strict=True)}
    counts, links = Counter(groups), defaultdict(list)
    for prompt, counterfactual in texts:
        if counterfactual in group_of:
            links[group_of[prompt]].append(group_of[counterfactual])
    waiting = sorted(counts, key=lambda group: digest(seed, "part", group))
    finding, room = set[str](), len(texts) - len(texts) // 2
    while room > 0 and len(finding) < max(1, len(counts) - 1):
        if (group := waiting.pop()) not in finding:
            finding.add(group)
            room -= counts[group]
            waiting += links[group]
    return [group not in finding for group in groups]
