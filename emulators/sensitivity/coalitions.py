"""Shapley values on the device: exactly, over every coalition, or from random orders of the players.

A coalition is worth the mean, over the background, of the prediction at a point that takes the coalition's
inputs from the row and the other inputs from a background row. Points are mixed as `row * mask + other * (1 - mask)`,
which is exact for finite values and several times faster than `torch.where`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from emulators.emulator import chunks

ORDERS_EACH = 4
"""A draw is two independent orders and their reverses: the fewest that tell their own variance."""


class Game(NamedTuple):
    views: Callable[[Tensor], Tensor]
    """From rows to what is mixed, which may hold each input several times: see `Predictor.views`."""
    predict: Callable[[Tensor], Tensor]
    """From mixed views to (points, outputs)."""
    tile: int
    """How many points to hold at once."""
    player: Tensor
    """(inputs,): the player that each input belongs to."""
    group: Tensor
    """(players,): the group that each player's value is added to."""
    groups: int
    background: Tensor
    """(background, inputs): distinct rows."""
    weights: Tensor
    """(background,): their shares, which add up to 1."""
    background_y: Tensor
    """(background, outputs)."""

    def viewed(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
        """The views of the rows and of the background, each of their columns' player, and the tile for them."""
        x, background = self.views(x), self.views(self.background)
        copies = x.shape[1] // len(self.player)
        return x, background, self.player.repeat(copies), max(1, self.tile * 8 // (copies * x.element_size()))

    def at(self, points: Tensor) -> Tensor:
        return self.predict(points.flatten(end_dim=-2)).unflatten(0, points.shape[:-1])

    def by_group(self, values: Tensor, dim: int) -> Tensor:
        sums = values.new_zeros(*values.shape[:dim], self.groups, *values.shape[dim + 1 :])
        return sums.index_add_(dim, self.group, values)


def enumerated(game: Game, x: Tensor, y: Tensor, *, mirrored: bool = False) -> Tensor:
    """Exact values (rows, groups, outputs), given the predictions `y` at the rows `x`.

    If `mirrored`, the rows are the background. The point of rows (i, j) in a coalition is then that of (j, i)
    in its complement, whose Shapley weights are the opposite, so half of the coalitions give all the values.
    """
    players, weights = len(game.group), game.weights
    x, background, player, tile = game.viewed(x)
    # The empty and the full coalition need no new predictions.
    values = ((y - weights @ game.background_y) / players).expand(players, -1, -1).clone()
    bits = torch.arange(players, device=x.device)
    by_size = y.new_tensor([1 / (players * math.comb(players - 1, size)) for size in range(players)])
    across = _even(len(background), tile)
    down = _even(len(x), tile // across)
    total = 2 ** (players - 1) - 1 if mirrored else 2**players - 2
    for part in chunks(total, max(1, tile // (across * down)), "Shapley values"):
        inside = (torch.arange(part.start + 1, part.stop + 1, device=x.device)[:, None] >> bits) & 1
        size = inside.sum(dim=1, keepdim=True)
        shares = torch.where(inside == 1, by_size[size - 1], -by_size[size]).T
        mask = inside[:, None, None, player].to(x.dtype)
        for others in _slices(len(background), across):
            rest = background[others] * (1 - mask)
            for rows in _slices(len(x), down):
                f = game.at(torch.addcmul(rest, x[rows, None], mask))
                values[:, rows] += torch.tensordot(shares, weights[others] @ f, 1)
                if mirrored:
                    values[:, others] -= torch.tensordot(shares, torch.einsum("r,crbo->cbo", weights[rows], f), 1)
    return game.by_group(values.transpose(0, 1), 1)


def sampled(game: Game, x: Tensor, y: Tensor, draws: int, seed: int) -> tuple[Tensor, Tensor]:
    """Estimates and their standard errors (rows, groups, outputs), from `draws` for each background row.

    The players join one by one, and each is credited with the change that it makes, so every order adds up.
    An order with its reverse is exact for interactions in pairs. Each background row has orders of its own,
    which costs no more than sharing them and averages away far more of the error. All rows use the same ones.
    """
    players = len(game.group)
    x, background, player, tile = game.viewed(x)
    total = len(game.background) * draws
    keys = np.random.default_rng(seed).random((total, 2, players))
    ranks = torch.tensor(keys.argsort(axis=-1), device=x.device)
    steps = torch.arange(1, players, device=x.device)[:, None]
    values, variance = y.new_zeros(2, len(x), game.groups, y.shape[1])
    each = ORDERS_EACH * max(1, players - 1)
    across = _even(total, tile // each)
    down = _even(len(x), tile // (each * across))
    for part in chunks(total, across, "Shapley values"):
        others = torch.arange(part.start, part.stop, device=x.device) // draws
        share = game.weights[others] / draws
        joined = ranks[part, :, None, player] < steps
        mask = torch.stack([joined, ~joined]).to(x.dtype)  # (direction, draw, order, step, input)
        rest = background[others, None, None] * (1 - mask)
        # Who joins at each step, and so leaves at that step of the reverse: (draw, order, group, step).
        credit = game.by_group(torch.nn.functional.one_hot(ranks[part], players).to(y.dtype), 2) / 2
        for rows in _slices(len(x), down):
            f = game.at(torch.addcmul(rest, mask, x[rows, None, None, None, None]))
            whole = (y[rows, None] - game.background_y[others])[:, :, None, None].expand(-1, -1, 2, -1, -1)
            first, second = (credit @ (f[:, 0] - f[:, 1]).diff(dim=-2, prepend=-whole, append=whole)).unbind(2)
            values[rows] += torch.einsum("d,rdgo->rgo", share / 2, first + second)
            variance[rows] += torch.einsum("d,rdgo->rgo", (share / 2) ** 2, (first - second).square_())
    return values, variance.sqrt()


def _even(total: int, most: int) -> int:
    """The size, up to `most` and at least 1, that cuts `total` into the most equal parts."""
    return max(1, math.ceil(total / max(1, math.ceil(total / max(1, most)))))


def _slices(total: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, total, size)]
