"""The keys and values of a batch of replies that are being written, and attention over them.

Each row has its own slots, which attention reads where they lie, so a new token copies nothing but itself. A beginning
that several rows share, such as a system prompt, is kept once.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lesion.core.engine.attention import Place, Weigh, gathered, grouped_product
from lesion.core.engine.packing import filled

#: The position of an empty slot, which is later than any token's.
_EMPTY = 2**40
#: A row starts with room for at most so many tokens of its reply. The room doubles when it is full.
_FIRST_ROOM = 128


class ReplyCache:
    """Rows' keys and values: those of the beginning that each shares, and its own.

    `shared` has the length of each beginning, and `groups` says which of them each row has. `own` is the number of
    tokens in the rest of each row's prompt, and `length` is the most that a reply adds.
    """

    def __init__(self, shared: Sequence[int], groups: Sequence[int], own: Sequence[int], length: int) -> None:
        self._count, self._groups = len(shared), torch.tensor(groups)
        #: Rows end at the same slot, so shorter prompts have empty slots before them.
        self._used, self._room = max(own), max(own) + min(length, _FIRST_ROOM)
        #: At each place, as beginnings or rows × heads × slots × width.
        self._beginnings: dict[Place, Tensor] = {}
        self._own: dict[Place, Tensor] = {}
        starts = torch.tensor(shared)[self._groups, None]
        first = torch.arange(max(shared))
        rest = torch.arange(self._used) - self._used + torch.tensor(own)[:, None]
        #: The position in its row of each slot's token, the beginning's slots first.
        self._positions = torch.cat(
            [first.where(first < starts, _EMPTY), (starts + rest).where(rest >= 0, _EMPTY)], 1
        )
        self._layouts: dict[tuple[torch.device, int | None], tuple[Tensor, ...]] = {}

    def share(self, place: Place, beginnings: Tensor) -> None:
        """Keep the beginnings' keys or values, which are given as beginnings × tokens × heads × width."""
        self._beginnings[place] = beginnings.transpose(1, 2).contiguous()

    def fill(self, rows: slice, paths: Sequence[list[int]], place: Place, nodes: Tensor) -> None:
        """Keep some rows' keys or values from a pass over their prompts, in which `paths` has each row's nodes."""
        if place not in self._own:
            self._own[place] = nodes.new_empty(len(self._groups), nodes.shape[1], self._room, nodes.shape[2])
        index = torch.tensor([path[:1] * (self._used - len(path)) + path for path in paths])
        self._own[place][rows, :, : self._used] = gathered(nodes, index.to(nodes.device))

    def advance(self) -> Tensor:
        """Give each row a slot for its next token, and return the positions of those tokens."""
        if self._used == self._room:
            self._room *= 2
            for place, own in self._own.items():
                self._own[place] = torch.cat([own, torch.empty_like(own)], dim=2)
        self._used, self._layouts = self._used + 1, {}
        self._positions = torch.cat([self._positions, self._positions[:, -1:] + 1], dim=1)
        return self._positions[:, -1]

    def keep(self, rows: Sequence[int]) -> list[int]:
        """Drop all but these rows, and return them in their new order. Only those that fill a gap are moved."""
        movers, kept = [row for row in rows if row >= len(rows)], set(rows)
        gaps = [row for row in range(len(rows)) if row not in kept]
        for place, own in self._own.items():
            if gaps:
                own[gaps, :, : self._used] = own[movers, :, : self._used]
            self._own[place] = own[: len(rows)]
        moved = dict(zip(gaps, movers, strict=True))
        order = [moved.get(row, row) for row in range(len(rows))]
        self._groups, self._positions = self._groups[order], self._positions[order]
        return order

    def _layout(self, device: torch.device, window: int | None) -> tuple[Tensor, ...]:
        """Return the mask, each beginning's rows, and each row's place among all of those. They last for one token."""
        if (device, window) not in self._layouts:
            distance = (self._positions[:, -1:] - self._positions)[:, None, None]
            hidden = (distance < 0) | (distance >= window) if window else distance < 0
            members = [(self._groups == group).nonzero()[:, 0].tolist() for group in range(self._count)]
            grid = filled([rows or [0] for rows in members])
            places = {
                row: n * grid.shape[1] + at for n, rows in enumerate(members) for at, row in enumerate(rows)
            }
            parts = hidden, grid, torch.tensor([places[row] for row in range(len(places))])
            self._layouts[device, window] = tuple(part.to(device) for part in parts)
        return self._layouts[device, window]

    def _extended(self, place: Place, new: Tensor) -> Tensor:
        """Keep the new tokens' keys or values, and return all of the rows' own."""
        self._own[place][:, :, self._used - 1] = new
        return self._own[place][:, :, : self._used]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, weigh: Weigh) -> Tensor:
        hidden, grid, places = self._layout(query.device, weigh.window)

        def with_beginnings(left: Tensor, right: Tensor) -> Tensor:
            products = grouped_product(left[grid, :, 0].transpose(1, 2), right)
            return products.transpose(1, 2).flatten(0, 1)[places, :, None]

        asking = query[0].transpose(0, 1)[:, :, None] * weigh.scaling
        scores = grouped_product(asking, self._extended(("k", layer), key[0].transpose(0, 1)).mT)
        if self._beginnings:
            scores = torch.cat([with_beginnings(asking, self._beginnings["k", layer].mT), scores], dim=-1)
        weights = weigh(scores, hidden)
        output = grouped_product(
            weights[..., -self._used :], self._extended(("v", layer), value[0].transpose(0, 1))
        )
        if self._beginnings:
            output += with_beginnings(weights[..., : -self._used], self._beginnings["v", layer])
        return output[:, :, 0]

    def recur(self, forward: Callable[..., Tensor], layer: int, states: Tensor) -> Tensor:
        inputs = self._extended(("k", layer), states.transpose(0, 1))[:, 0]
        if self._beginnings:
            inputs = torch.cat([self._beginnings["k", layer][self._groups, 0], inputs], dim=1)
        positions = self._positions.to(states.device)[..., None]
        mixed = forward(hidden_states=inputs.take_along_dim(positions.argsort(1), dim=1))
        return mixed.take_along_dim(positions[:, -1:], dim=1).transpose(0, 1)
