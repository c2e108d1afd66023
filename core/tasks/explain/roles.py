"""What each node of a graph does, in words, and which nodes are drawn first. All of it comes from the tables."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from math import isnan
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lesion.core.model.nodes import Node
from lesion.core.model.units import Unit
from lesion.core.runs.run import Tables
from lesion.core.tasks.explain.words import Words, bare, quoted

#: How many nodes a graph has until the user asks for more.
USUAL_NODES = 12
#: A path that carries less than this share of a node's effect does not describe the node.
REAL_PART = 1 / 3
#: So many of the strongest nodes come first whatever they do, and then a reader for each of so many words.
_STRONGEST, _WORDS = 3, 3
#: A reader that takes less than this share of what the best one takes is not worth a sentence.
_FAINT = 1 / 8
#: The columns that are empty for some nodes, or until they are measured, or in an earlier release's run.
_OPTIONAL: dict[str, Any] = {
    "direct": np.nan,
    "reads_position": np.nan,
    "reads_token": "",
    "reads_share": np.nan,
    "reads_effect": np.nan,
    "writes": "",
    "writes_effect": np.nan,
    "raises": "",
    "lowers": "",
}


def _or_zero(value: float) -> float:
    return 0.0 if isnan(value) else float(value)


class Deed(NamedTuple):
    """One thing that a node does, such as: reads “Mary”."""

    verb: str
    rest: str

    def said(self, plural: bool = False) -> str:
        return f"{self.verb}{'' if plural else 's'} {self.rest}"


class Role(NamedTuple):
    """A node, and what it does."""

    node: Node
    #: Its row of the table `nodes`.
    row: Any
    #: What it takes from the prompt, and what it does to the answer.
    takes: Deed | None
    gives: Deed | None
    supports: bool
    #: Whether it clearly raises or lowers the answer or a rival, and later nodes do not overturn that.
    writes: bool
    #: The position of the token that it clearly reads, if there is one.
    reads: int | None
    #: The position at which that token's word begins, if it is one of the user's and not the node's own.
    word: int | None

    @property
    def own_effect(self) -> float:
        """What it does to the score before other nodes can make up for it."""
        return float(self.row.writes_effect) if self.writes else _or_zero(self.row.direct)

    @property
    def strength(self) -> float:
        return max(abs(float(self.row.effect)), abs(_or_zero(self.row.direct)))

    @property
    def weight(self) -> float:
        return max(self.strength, abs(self.own_effect))

    @property
    def made_up_for(self) -> bool:
        """Whether cutting it costs the answer less than half of what it gives."""
        return bool(self.row.exact and self.supports and self.row.effect > self.own_effect / 2 < 0)

    @property
    def story(self) -> tuple[Deed | None, Deed | None, bool]:
        """What nodes that share a box have in common."""
        return self.takes, self.gives, self.supports


def nodes_of(table: pd.DataFrame) -> list[Node]:
    return [
        Node(Unit.parse(unit), int(at)) for unit, at in zip(table["unit"], table["position"], strict=True)
    ]


def with_every_column(nodes: pd.DataFrame) -> pd.DataFrame:
    lacking = {name: empty for name, empty in _OPTIONAL.items() if name not in nodes}
    return nodes.assign(**lacking) if lacking else nodes


def _clearly_read(row: Any) -> int | None:
    """Return the position that a head reads, unless the estimate or the measured link gives it a small part."""
    if pd.isna(row.reads_position) or row.reads_share < REAL_PART:
        return None
    # Where others make up for a head, its total effect is too small to hold the link against.
    judged = pd.notna(row.reads_effect) and abs(row.effect) > abs(row.direct) / 2
    return (
        None
        if judged and row.reads_effect * row.effect < REAL_PART * row.effect**2
        else int(row.reads_position)
    )


def _role(node: Node, row: Any, words: Words, answer: str) -> Role:
    reads, at, early = _clearly_read(row), words.name(node.position), node.position < words.last
    stronger = row.direct if abs(row.direct) > abs(row.effect) else row.effect
    moved, written = row.raises or row.lowers, row.writes_effect
    overturned = all(effect * written < -REAL_PART * written**2 for effect in (row.effect, row.direct))
    writes = bool(moved) and not overturned
    supports = bool((written if writes else stronger) < 0)
    elsewhere = reads is not None and words.starts[reads] != words.starts[node.position]
    takes = gives = None
    if reads is not None and (elsewhere or not early):
        takes = Deed("read", words.name(reads) + (f" while at {at}" if early else ""))
    elif early:
        takes = Deed("work", f"on {at}")
    elif pd.isna(row.reads_position) and row.reads_share >= REAL_PART:
        takes = Deed("read", "nothing in particular")
    if moved:
        alike = moved != answer and bare(moved) == bare(answer)
        rest = f"the token “{moved}”" if alike else quoted(moved)
        gives = Deed(
            "raise" if row.raises else "lower", f"{rest} (which later nodes overturn)" if overturned else rest
        )
    elif not early:
        gives = Deed("support" if supports else "oppose", quoted(answer))
    word = words.starts[reads] if reads is not None and elsewhere and reads not in words.template else None
    return Role(node, row, takes, gives, supports, writes, reads, word)


def roles_of(tables: Tables, words: Words, count: int | None = None) -> list[Role]:
    """Return the first `count` nodes that a graph can show, with what each does."""
    nodes = tables["nodes"]
    nodes, answer = with_every_column(nodes[nodes["shown"]][:count]), tables["answer"]["token"][0]
    return [
        _role(node, row, words, answer) for node, row in zip(nodes_of(nodes), nodes.itertuples(), strict=True)
    ]


def links_of(tables: Tables) -> dict[tuple[Node, Node], float]:
    """Return the measured links between nodes."""
    return {
        (Node.parse(f"{sender}@{start}"), Node.parse(f"{receiver}@{end}")): effect
        for sender, start, receiver, end, effect in tables["links"].itertuples(index=False)
        if receiver != "logits"
    }


def grouped(roles: Iterable[Role]) -> list[list[Role]]:
    """Return the nodes that do the same thing together, with the weightiest groups and nodes first."""
    groups = defaultdict(list)
    for role in sorted(roles, key=lambda role: -role.weight):
        groups[role.story].append(role)
    return sorted(groups.values(), key=lambda group: -sum(role.weight for role in group))


def taken(role: Role) -> float:
    """Return how much a head takes from the word that it reads. One that only passes it to another word counts less."""
    return float(role.weight * role.row.reads_share * (1 if role.gives else REAL_PART))


def readers_by_word(roles: Iterable[Role]) -> list[list[Role]]:
    """Return the readers of each of the user's words, from the word that they take most from.

    A word is left out if its best reader takes very little beside the best of all.
    """
    readers = defaultdict(list)
    for role in sorted((role for role in roles if role.word is not None), key=lambda role: -taken(role)):
        readers[role.word].append(role)
    least = _FAINT * max((taken(some[0]) for some in readers.values()), default=0)
    clear = [some for some in readers.values() if taken(some[0]) >= least]
    return sorted(clear, key=lambda some: -sum(map(taken, some)))


def _next(waiting: Sequence[Role], drawn: Sequence[Role], links: dict[tuple[Node, Node], float]) -> Role:
    """Return the node that adds most to a graph.

    A node counts for more if it reads a word, if it writes, and if it lies on a strong path to a node that is drawn.
    It counts for less if it opposes the answer, if it needs a box of its own, and if its box is crowded.
    """
    told, strengths = Counter(role.story for role in drawn), {role.node: role.strength for role in drawn}
    feeding = {
        sender
        for (sender, receiver), effect in links.items()
        if abs(effect) >= REAL_PART * strengths.get(receiver, np.inf)
    }

    def worth(role: Role) -> float:
        novelty = 0.9 ** told[role.story] if role.story in told else 0.6
        more = 1 + (role.word is not None) * _or_zero(role.row.reads_share) + 0.5 * role.writes
        return role.weight * (more + (role.node in feeding)) * (1 if role.supports else 0.6) * novelty

    return max(waiting, key=worth)


def drawing_order(tables: Tables, words: Words) -> list[int]:
    """Return the index of the table `nodes` in the order in which a growing graph takes them."""
    roles, links = roles_of(tables, words), links_of(tables)
    first = sorted(roles, key=lambda role: -role.strength)[:_STRONGEST]
    first += [readers[0] for readers in readers_by_word(roles)[:_WORDS]]
    drawn = {role.node: role for role in first}
    while waiting := [role for role in roles if role.node not in drawn]:
        role = _next(waiting, list(drawn.values()), links)
        drawn[role.node] = role
    return [role.row.Index for role in drawn.values()]
