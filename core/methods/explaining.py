"""Why one token follows one prompt: the measured effects of nodes, what they read and write, and their links."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lesion.core.engine.attention import Place
from lesion.core.engine.edits import Means, cut_value
from lesion.core.engine.model import Model
from lesion.core.engine.node_passes import NodePasses, Outcome, Watched
from lesion.core.engine.replay import Replay
from lesion.core.methods import prompting
from lesion.core.methods.cards import token_scores
from lesion.core.methods.node_estimates import Score, estimate_graph
from lesion.core.methods.node_lists import FIRST_MEASURED, LINKS, READERS, SHOWN, SINK, WRITTEN, Listed
from lesion.core.model.answers import BETWEEN, FIRST
from lesion.core.model.nodes import node_kinds
from lesion.core.model.tokens import Ids
from lesion.core.stats.intervals import Arrays

__all__ = ["estimate_graph", "greedy_reply", "measure_graph"]

#: A link whose estimate is smaller than this, in logits, is rounding.
_NO_LINK = 1e-5
#: More nodes are measured, whatever their estimates, while that takes fewer operations than this: a blink of a CPU.
_SPARE_OPERATIONS = 5e9


class _Graph:
    """The measurements of one explanation. Nodes are numbered as in `Listed`."""

    def __init__(self, model: Model, ids: Ids, estimated: Arrays, means: Means, template: Ids) -> None:
        self.model, self.means, self.last = model, means, len(ids) - 1
        self.passes, self.score = NodePasses(model, ids), Score.of(estimated)
        self.listed = Listed(model.shape, estimated, template)
        self.nodes, kinds = self.listed.nodes, node_kinds(model.shape)
        self.watched = {
            kind: Watched(*(torch.tensor(estimated[f"{kind}_{name}"]) for name in ("nodes", "values")))
            for kind in kinds
        }
        self.gradients = {kind: torch.tensor(estimated[f"{kind}_gradients"]) for kind in kinds}
        #: Each node's place among those of its kind.
        self.ranks = [rank for kind in kinds for rank in range(len(self.watched[kind].nodes))]
        self.unread = torch.tensor(estimated["head_unread"])
        self.effects, self.directs = self.listed.estimates.copy(), self.listed.directs.copy()
        self.cut: dict[int, Outcome] = {}
        self.replay = Replay(model, self.passes.trace.take(slice(self.last, None)), may_round=False)

    def _changes(self, finals: Sequence[Tensor]) -> np.ndarray:
        with self.model.locked():
            scores = self.score(self.model, torch.stack([self.passes.intact[0], *finals]))
        return (scores[1:] - scores[0]).cpu().numpy()

    def _measure(self, numbers: list[int]) -> None:
        model, nodes = self.model, self.nodes
        cuts = [{nodes[n]: cut_value(model.shape, nodes[n], self.means)} for n in numbers]
        self.cut.update(zip(numbers, self.passes.run(cuts, self.watched), strict=True))
        self.effects[numbers] = self._changes([self.cut[n].final for n in numbers])
        if not (
            last := sorted(
                (n for n in numbers if nodes[n].position == self.last), key=lambda n: nodes[n].depth
            )
        ):
            return
        donor: dict[Place, Tensor] = {}
        for unit in (nodes[n].unit for n in last):
            zeros = np.zeros(model.shape.columns_of(unit.kind), np.float32)
            row = self.means[unit.kind][unit.layer][BETWEEN if self.last else FIRST] if self.means else zeros
            donor[unit.kind, unit.layer] = torch.tensor(row)[None]
        with model.locked():
            streams = self.replay.patched([nodes[n].unit for n in last], donor)[:, 0]
            self.directs[last] = self._changes(list(model.normalise(streams)))

    def _first(self) -> list[int]:
        """Return the nodes that are measured whatever the others turn out to do."""
        turns = [
            rank / FIRST_MEASURED[node.unit.kind] for rank, node in zip(self.ranks, self.nodes, strict=True)
        ]
        order = np.argsort(turns, kind="stable")
        tokens = np.cumsum([self.last + 1 - self.nodes[n].position for n in order])
        cheap = 2 * self.model.info.identity.parameters * tokens < _SPARE_OPERATIONS
        readers = self.listed.readers(self.effects, self.directs)[:READERS]
        return sorted({*order[cheap | (np.sort(turns) < 1)].tolist(), *readers})

    def measure_nodes(self) -> list[int]:
        """Measure nodes until all that a graph would show are measured, and return those."""
        todo = self._first()
        while todo:
            self._measure(todo)
            shown = self.listed.shown(self.effects, self.directs)
            if todo := [n for n in shown if n not in self.cut]:
                # Some will prove weaker than their estimates, and another round costs more than a few more nodes.
                wider = self.listed.shown(self.effects, self.directs, SHOWN + 6)
                todo = [n for n in wider if n not in self.cut]
        return shown

    def _after(self, sender: int, receiver: int) -> Tensor:
        """Return the receiver's value when the sender is cut."""
        return self.cut[sender].seen[self.nodes[receiver].unit.kind][self.ranks[receiver]]

    def _strongest_links(self, shown: list[int]) -> list[tuple[int, int]]:
        """Return, by their estimates, the strongest link into each of the first nodes, and the strongest others."""
        guesses = {}
        for sender in shown:
            row = torch.cat(
                [
                    ((self.cut[sender].seen[kind] - own.values) * self.gradients[kind]).sum(1)
                    for kind, own in self.watched.items()
                ]
            ).abs()
            for n, guess in zip(shown, row[shown].tolist(), strict=True):
                if guess > _NO_LINK and self.nodes[sender].can_reach(self.nodes[n]):
                    guesses[sender, n] = guess
        ranked = sorted(guesses, key=lambda link: -guesses[link])
        into = {link[1]: link for link in reversed(ranked)}
        return list(dict.fromkeys([*(into[n] for n in shown[: LINKS // 2] if n in into), *ranked]))[:LINKS]

    def links(self, shown: list[int]) -> Arrays:
        links, reads = self._strongest_links(shown), self.listed.reads
        readers = [n for n in shown if reads[n] != SINK]
        passes = [{self.nodes[n]: self._after(sender, n)} for sender, n in links]
        passes += [{self.nodes[n]: self.unread[n]} for n in readers]
        effects = self._changes([outcome.final for outcome in self.passes.run(passes)])
        return {
            "links": np.array(links, int).reshape(-1, 2),
            "link_effects": effects[: len(links)],
            "readers": np.array(readers, int),
            "read_effects": effects[len(links) :],
        }

    def writes(self, shown: list[int]) -> Arrays:
        """Return what the nodes at the last position add to the logits with nothing in between.

        `standing` has, for the answer and each rival, the share of all tokens that the node raises less.
        """
        model, writers = self.model, [n for n in shown if self.nodes[n].position == self.last]
        if not writers:
            return {"writers": np.array([], int)}
        written = torch.stack([self.cut[n].unwritten for n in writers])
        stream = self.passes.stream
        with model.locked():
            straight = self._changes(list(model.normalise(stream - written.to(stream))))
        scores = token_scores(model, written)
        # A model may have more logits than its tokenizer has tokens. Those count as neither raised nor lowered.
        padded = torch.nn.functional.pad(scores, (0, max(0, model.info.config.vocab_size - scores.shape[1])))
        own = padded[:, [self.score.answer, *self.score.rivals]].numpy()
        below = [(row < some[:, None]).mean(1) for row, some in zip(scores.numpy(), own, strict=True)]
        return {
            "writers": np.array(writers),
            "write_effects": straight,
            "written": scores.topk(WRITTEN).indices.numpy(),
            "standing": np.stack(below),
        }


def measure_graph(model: Model, ids: Ids, estimated: Arrays, means: Means, template: Ids) -> Arrays:
    """Measure the strongest nodes of `estimate_graph`, and the links, readings and writings of those that are shown.

    `template` has the positions that are no words of the user's. `effects` and `directs` have an entry for every
    listed node, which is its estimate unless it is among the `measured`.
    """
    graph = _Graph(model, ids, estimated, means, template)
    shown = graph.measure_nodes()
    found = {"measured": np.array(list(graph.cut)), "effects": graph.effects, "directs": graph.directs}
    return found | graph.links(shown) | graph.writes(shown)


def greedy_reply(model: Model, ids: Ids, length: int) -> Arrays:
    return {"ids": np.array(list(prompting.continuation(model, ids, length)))}
