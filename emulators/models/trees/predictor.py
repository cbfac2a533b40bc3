"""Decision trees as flat tensors, which all rows and trees walk down together."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from emulators.core.devices import tile_size
from emulators.models.base import OUTPUT_BYTES, Bracket, Moments, Predictor, Shortcut, is_traced

LEVELS_AT_ONCE = 4
"""A CPU drops the walkers that have reached a leaf after this many levels. A GPU would have to wait for that."""
WALK_COST = 4000
"""Of walking one tree, in the units of a shortcut's cost."""


class Trees(Predictor):
    """Gives a trend plus the mean over each forest's trees, and their variance.

    A node's children lie side by side, the left one at `left`. A leaf is its own left child: its threshold is inf.
    """

    feature: Tensor
    threshold: Tensor
    left: Tensor
    value: Tensor
    """(leaves, outputs of the widest forest)."""
    roots: Tensor
    """(forests, trees)."""
    order: Tensor
    """Each output's place among the forests' values."""
    trend: Tensor
    """(inputs + 1, outputs): slopes and intercepts, which are added to the mean."""
    depth: Tensor
    leaf: Tensor

    def __init__(self, **state: Tensor):
        super().__init__(**state)
        self.register_buffer("leaf", self.threshold.isinf().cumsum(0, dtype=torch.int32) - 1, persistent=False)
        self.levels, self.places = int(self.depth), self.order.tolist()
        self.row_bytes = 1024 + 2 * OUTPUT_BYTES * len(self.order)

    @classmethod
    def side_by_side(cls, forests: Sequence["Trees"]) -> "Trees":
        """One from several, of one output each."""
        each = {name: [forest.get_buffer(name) for forest in forests] for name in forests[0].state_dict()}
        firsts = list(accumulate(map(len, each["left"]), initial=0))
        return cls(
            **{name: torch.cat(each[name]) for name in ("feature", "threshold", "value")},
            **{name: torch.cat(list(map(torch.add, each[name], firsts))) for name in ("left", "roots")},
            order=torch.arange(len(forests), device=forests[0].order.device),
            trend=torch.cat(each["trend"], dim=1),
            depth=torch.stack(each["depth"]).max(),
        )

    def forward(self, x: Tensor) -> Moments:
        mean, variance = self._over(self.roots, x)
        return mean[:, self.order] + torch.addmm(self.trend[-1], x, self.trend[:-1]), variance[:, self.order]

    def only(self, output: int, x: Tensor) -> Moments:
        forest, place = divmod(self.places[output], self.value.shape[1])
        mean, variance = self._over(self.roots[forest, None], x)
        return mean[:, place] + x @ self.trend[:-1, output] + self.trend[-1, output], variance[:, place]

    def _over(self, all_roots: Tensor, x: Tensor) -> Moments:
        trees = len(all_roots[0])
        # The thresholds were found among float32 values, so rounding sends each training row the way it went then.
        inputs = x.detach().float().clamp(-1e30, 1e30).contiguous()
        sums = self._traced_sums(all_roots, inputs) if is_traced() else self._sums(all_roots, inputs)
        mean, square = (sums / trees).transpose(1, 2).flatten(2)
        # This passes on a NaN input, and gives the trees' gradient, which is 0.
        nothing = 0 * x.sum(dim=1, keepdim=True)
        return mean + nothing, (square - mean**2).clamp_min(0) * trees / max(trees - 1, 1) + nothing

    def _sums(self, all_roots: Tensor, x: Tensor) -> Tensor:
        """(2, forests, rows, width): over each forest's trees, the sums of the values and of their squares."""
        rows, width = len(x), self.value.shape[1]
        sums = x.new_zeros(2, len(all_roots), rows, width, dtype=torch.float64)
        for forest, roots in enumerate(all_roots):
            # Few trees at a time, so that their nodes stay in the cache.
            for part in roots.split(tile_size(x.device, max(rows, 1) * (24 + 4 * width))):
                values = self.value.index_select(0, self._leaves(x, part)).view(len(part), rows, width).double()
                sums[0, forest] += values.sum(dim=0)
                sums[1, forest] += values.square_().sum(dim=0)
        return sums

    def _traced_sums(self, all_roots: Tensor, x: Tensor) -> Tensor:
        """As `_sums`, with every tree at once."""
        values = self.value.index_select(0, self._leaves(x, all_roots.flatten())).double()
        values = values.view(*all_roots.shape, x.shape[0], self.value.shape[1])
        return torch.stack([values.sum(dim=1), (values * values).sum(dim=1)])

    def _leaves(self, x: Tensor, roots: Tensor) -> Tensor:
        """(trees × rows,): the leaf that each row reaches in each tree."""
        rows, traced = x.shape[0], is_traced()
        node = roots[:, None].repeat(1, rows).view(-1)
        start = (torch.arange(rows, dtype=torch.int32, device=x.device) * x.shape[1]).repeat(len(roots))
        reached, walking, flat = node, None, x.view(-1)
        for level in range(1, self.levels + 1):
            threshold = self.threshold.index_select(0, node)
            if x.is_cpu and level > 8 and not level % LEVELS_AT_ONCE:
                reached = node if walking is None else reached.index_copy_(0, walking, node)
                left = (threshold != torch.inf).nonzero()[:, 0]
                walking = left if walking is None else walking.index_select(0, left)
                node, start, threshold = (part.index_select(0, left) for part in (node, start, threshold))
                if not traced and not len(node):
                    break
            value = flat.index_select(0, self.feature.index_select(0, node).add_(start))
            node = self.left.index_select(0, node).add_(value.gt_(threshold).int())
        return self.leaf.index_select(0, node if walking is None else reached.index_copy_(0, walking, node))


class ForestPredictor(Predictor):
    """The trees' mean, with a variance that is a constant plus a multiple of their disagreement."""

    columns: Tensor
    centre: Tensor
    scale: Tensor
    factors: Tensor

    def __init__(self, trees: Trees, **state: Tensor):
        super().__init__(**state)
        self.trees = trees
        self.row_bytes = trees.row_bytes

    def forward(self, x: Tensor) -> Moments:
        mean, spread = (moment[:, self.columns] for moment in self.trees(x))
        return torch.addcmul(self.centre, mean, self.scale), torch.addcmul(self.factors[0], spread, self.factors[1])

    def shortcuts(self, output: int) -> list[Shortcut]:
        """Where outputs have forests of their own, those that nobody observed need not be walked."""
        column = int(self.columns[output])

        def exactly(x: Tensor) -> Bracket:
            mean, spread = self.in_chunks(x, lambda rows: self.trees.only(column, rows))
            mean = self.centre[output] + mean * self.scale[output]
            variance = self.factors[0, output] + spread * self.factors[1, output]
            return Bracket(mean, mean, variance, variance)

        return [Shortcut(exactly, WALK_COST * self.trees.roots.shape[1])] if self.trees.value.shape[1] == 1 else []


class GrownTree(NamedTuple):
    """A tree, under the names that scikit-learn's `tree_` has. A row at a threshold goes left."""

    children_left: np.ndarray
    children_right: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    value: np.ndarray
    """(nodes, outputs, 1)."""
    max_depth: int


def frozen_trees(
    grown: Sequence[GrownTree], forests: Sequence[np.ndarray], inputs: np.ndarray, trend: np.ndarray
) -> Trees:
    """From trees that come forest by forest. `forests` has the outputs of each."""
    width, first = max(map(len, forests)), np.cumsum([0, *(len(tree.feature) for tree in grown)])
    parts: dict[str, list[np.ndarray]] = {"feature": [], "threshold": [], "left": [], "value": []}
    for tree, root in zip(grown, first, strict=False):
        splits = np.flatnonzero(tree.children_left >= 0)
        old = np.append(0, np.column_stack([tree.children_left[splits], tree.children_right[splits]]))
        new = np.argsort(old)
        is_leaf = tree.children_left[old] < 0
        threshold = tree.threshold[old]
        # The greatest float32 that is not above the threshold divides float32 values in the same way.
        narrow = threshold.astype(np.float32)
        narrow = np.where(narrow > threshold, np.nextafter(narrow, np.float32(-np.inf)), narrow)
        parts["threshold"].append(np.where(is_leaf, np.float32(np.inf), narrow))
        parts["feature"].append(inputs[tree.feature[old].clip(0)].astype(np.int32))
        parts["left"].append((root + new[np.where(is_leaf, old, tree.children_left[old])]).astype(np.int32))
        values = np.zeros((is_leaf.sum(), width), np.float32)
        values[:, : tree.value.shape[1]] = tree.value[old[is_leaf], :, 0]
        parts["value"].append(values)
    places = np.concatenate([i * width + np.arange(len(outputs)) for i, outputs in enumerate(forests)])
    return Trees(
        **{name: torch.from_numpy(np.concatenate(arrays)) for name, arrays in parts.items()},
        roots=torch.tensor(first[:-1].reshape(len(forests), -1), dtype=torch.int32),
        order=torch.tensor(places[np.argsort(np.concatenate(forests))]),
        trend=torch.tensor(trend),
        depth=torch.tensor(max(tree.max_depth for tree in grown)),
    )
