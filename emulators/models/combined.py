"""The frozen predictor of a combined or freed emulator: other predictors side by side, each on some of the inputs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from emulators.models.base import OUTPUT_BYTES, Bracket, Moments, Predictor, Shortcut


class Piece(NamedTuple):
    """A predictor, the positions of the inputs that it is given, and those of the columns that it fills."""

    predictor: Predictor
    inputs: list[int]
    columns: list[int]


class Combined(Predictor):
    """Every column comes from one of its `pieces`. Several pieces may share a predictor, and so its weights."""

    order: Tensor

    def __init__(self, pieces: Sequence[Piece], device: torch.device):
        super().__init__()
        self.pieces = list(pieces)
        self.predictors = nn.ModuleList(dict.fromkeys(piece.predictor for piece in pieces))
        self.sources = {column: (i, j) for i, piece in enumerate(pieces) for j, column in enumerate(piece.columns)}
        """For each column, its piece and its place there."""
        self.row_bytes = max(piece.predictor.row_bytes for piece in pieces) + OUTPUT_BYTES * len(self.sources)
        self.register_buffer("order", torch.tensor(np.argsort(list(self.sources)), device=device))
        for i, piece in enumerate(pieces):
            self.register_buffer(f"inputs_{i}", torch.tensor(piece.inputs, device=device))

    def forward(self, x: Tensor) -> Moments:
        means, variances = zip(*(predictor(own) for predictor, own in self._each(x)), strict=True)
        return self._joined(means), self._joined(variances)

    def rough(self, x: Tensor) -> Moments:
        means, variances = zip(*(predictor.rough(own) for predictor, own in self._each(x)), strict=True)
        return self._joined(means), self._joined(variances)

    def mean(self, x: Tensor, *, exact: bool = True) -> Tensor:
        return self._joined([predictor.mean(own, exact=exact) for predictor, own in self._each(x)])

    def selected(self, outputs: list[int]) -> Predictor:
        pieces, chosen = [], {}
        for i, (own, places) in self._by_piece(outputs).items():
            predictor, inputs, columns = self.pieces[i]
            if (key := (predictor, *own)) not in chosen:
                chosen[key] = predictor if own == list(range(len(columns))) else predictor.selected(own)
            pieces.append(Piece(chosen[key], inputs, places))
        return Combined(pieces, self.order.device)

    def shortcuts(self, output: int) -> list[Shortcut]:
        i, own = self.sources[output]
        return [self._carried(i, shortcut) for shortcut in self.pieces[i].predictor.shortcuts(own)]

    def joint_shortcuts(self, outputs: list[int]) -> list[Shortcut]:
        groups = self._by_piece(outputs)
        order = torch.tensor(np.argsort([i for _, places in groups.values() for i in places]), device=self.order.device)
        each = [
            [self._carried(i, shortcut) for shortcut in self.pieces[i].predictor.joint_shortcuts(own)]
            for i, (own, _) in groups.items()
        ]

        def joined(level: tuple[Shortcut, ...], x: Tensor) -> Bracket:
            ends = zip(*(step.bracket(x) for step in level), strict=True)
            return Bracket(*(torch.cat(end, dim=1)[:, order] for end in ends))

        # Every list ends with its exact bracket, so they are lined up from there.
        levels = list(zip(*map(reversed, each), strict=False))[::-1]
        return [Shortcut(partial(joined, level), sum(step.cost for step in level)) for level in levels]

    def _carried(self, piece: int, shortcut: Shortcut) -> Shortcut:
        prepare: Callable[[Tensor], Tensor] = self.pieces[piece].predictor.prepare
        return Shortcut(lambda x: shortcut.bracket(prepare(self._inputs(piece, x))), shortcut.cost)

    def _by_piece(self, outputs: list[int]) -> dict[int, tuple[list[int], list[int]]]:
        """For each piece that these columns need: its own columns, and their places among `outputs`."""
        groups: dict[int, tuple[list[int], list[int]]] = {}
        for place, output in enumerate(outputs):
            piece, column = self.sources[output]
            own, places = groups.setdefault(piece, ([], []))
            own.append(column)
            places.append(place)
        return groups

    def _inputs(self, piece: int, x: Tensor) -> Tensor:
        return x.index_select(1, getattr(self, f"inputs_{piece}"))

    def _each(self, x: Tensor) -> Iterator[tuple[Predictor, Tensor]]:
        return ((piece.predictor, self._inputs(i, x)) for i, piece in enumerate(self.pieces))

    def _joined(self, values: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(values), dim=1).index_select(1, self.order)
