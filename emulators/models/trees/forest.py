"""Random forests, grown by scikit-learn and frozen to tensors."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from emulators.core.progress import progress
from emulators.data.folds import spread_sample, with_same_gaps
from emulators.errors import EmulatorError, check_choice, check_count, check_number, check_type
from emulators.models.base import Fit, Predictor
from emulators.models.per_output import InParts, Learned
from emulators.models.table import KEPT, TrainingTable, calibrate
from emulators.models.trees.predictor import ForestPredictor, GrownTree, Trees, frozen_trees, restored_forest

MOST_SEPARATE = 32
"""By default, more outputs than this share one forest."""
ROWS_IN_A_TREE = 50_000
LEAVES_IN_A_TREE = 2_500
MOST_BYTES = 8e9


class _Splits(threading.local):
    """Making a RandomState takes as long as growing a small tree, so each thread seeds one again and again."""

    def __init__(self) -> None:
        self.state = np.random.RandomState()


_SPLITS = _Splits()


@dataclass(frozen=True)
class RandomForest(InParts):
    """A setting of None is chosen from the size of the table."""

    ranges: ClassVar[Mapping[str, tuple | list]] = {
        "max_features": (0.2, 1.0),
        "min_samples_split": (2, 40, "log"),
        "extra_trees": (0.0, 1.0),
        "trend": ["constant", "linear"],
    }

    trees: int = 200
    max_samples: float | None = None
    max_features: float = 0.7
    min_samples_split: int | None = None
    extra_trees: float = 0.5
    """The share of trees whose thresholds are random (Geurts et al. 2006). They follow smooth responses better."""
    trend: str = "linear"
    """Trees draw a slope badly, so by default they learn what a ridge regression leaves."""
    joint: bool | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "trees", check_count("trees", self.trees, 2, 10_000))
        check_number("max_features", self.max_features, 1e-6, 1)
        check_choice("trend", self.trend, ("constant", "linear"))
        check_number("extra_trees", self.extra_trees, 0, 1)
        if self.max_samples is not None:
            check_number("max_samples", self.max_samples, 1e-6, 1)
        if self.min_samples_split is not None:
            check_count("min_samples_split", self.min_samples_split, 2)
        if self.joint is not None:
            check_type("joint", self.joint, bool)

    def fit_table(self, table: TrainingTable) -> Fit:
        x, y, fold = table.problem.x[table.rows], table.y, table.fold
        test_x = table.problem.validation[0] if table.given and table.problem.validation else x[fold != KEPT]
        final = self._grow(table, x, slice(None) if table.small else fold == KEPT, self.trees)
        mean, spread = y.new_zeros(2, len(test_x), y.shape[1], dtype=torch.float64)
        for i in range(table.folds):
            # Out-of-bag errors would come free, but they flatter where runs repeat or share a cell.
            trial = self._grow(table, x, fold != i, min(self.trees, max(30, self.trees // 5))) if table.small else final
            held = table.tests[2] == i
            mean[held], spread[held] = trial.in_chunks(test_x[held])
        terms = torch.stack([torch.ones_like(spread), spread])
        factors = calibrate(mean - table.tests[1], terms)
        # Each fitted output's column among the trees'. A constant one may take any, as its scale is 0.
        columns = table.placed(torch.arange(y.shape[1], device=x.device))
        state = {"columns": columns, "centre": table.placed(table.y_centre), "scale": table.placed(table.y_scale)}
        predictor = ForestPredictor(final, factors=table.placed(factors * table.y_scale**2), **state)
        return Fit(predictor, table.failures, table.held_out(mean, (factors[:, None] * terms).sum(dim=0)))

    def parts(self, table: TrainingTable) -> list[np.ndarray]:
        forests = self._forests(~table.y.isnan().cpu().numpy(), self.trees)
        return [np.concatenate(forests)] if self._is_joint(len(table.outputs)) else forests

    def joined(self, predictors: Sequence[ForestPredictor], placed: Callable[[Tensor], Tensor]) -> Predictor:
        trees = _side_by_side([one.trees for one in predictors])
        names = ("centre", "scale", "factors")
        state = {name: placed(torch.cat([one.get_buffer(name) for one in predictors], dim=-1)) for name in names}
        return ForestPredictor(trees, columns=placed(trees.order), **state)

    def rebuild(self, state: Mapping[str, Tensor]) -> Predictor:
        return restored_forest(state)

    def learn(self, x: np.ndarray, y: np.ndarray, seed: int) -> Learned:
        """One output's trees, with no trend. An input's importance is its mean share of the fall in impurity."""
        grown = [self._tree(x, y[:, None], np.arange(len(y)), seed, number, self.trees) for number in range(self.trees)]
        importance = np.mean([tree.compute_feature_importances() for tree in grown], axis=0)
        return Learned(lambda rows: np.mean([tree.predict(rows) for tree in grown], axis=0).ravel(), importance)

    def _sizes(self, rows: int) -> tuple[float, int]:
        """The share of the rows that a tree draws, and the fewest that it splits."""
        share = self.max_samples or min(1, ROWS_IN_A_TREE / rows)
        return share, int(self.min_samples_split or max(5, 1.5 * share * rows / LEAVES_IN_A_TREE))

    def _tree(self, x: np.ndarray, y: np.ndarray, usable: np.ndarray, seed: int, number: int, trees: int) -> Any:
        from sklearn import config_context
        from sklearn.tree import DecisionTreeRegressor

        share, least = self._sizes(len(y))
        random = np.random.default_rng([seed, number])
        extra = number < self.extra_trees * trees
        drawn = random.choice(usable, math.ceil(share * len(usable)), replace=not extra)
        chosen, weights = np.unique(drawn, return_counts=True)
        kind = {"splitter": "random"} if extra else {"max_features": max(1, round(self.max_features * x.shape[1]))}
        _SPLITS.state.seed(int(random.integers(2**31)))
        tree = DecisionTreeRegressor(**kind, min_samples_split=least, random_state=_SPLITS.state)
        with config_context(assume_finite=True, skip_parameter_validation=True):
            return tree.fit(x[chosen], y[chosen], weights.astype(float), check_input=False).tree_

    def _is_joint(self, outputs: int) -> bool:
        return outputs > MOST_SEPARATE if self.joint is None else self.joint

    def _forests(self, known: np.ndarray, trees: int) -> list[np.ndarray]:
        """The outputs of each forest, given which values (rows, outputs) are known. Too much is refused."""
        rows, outputs = known.shape
        # A joint forest learns from whole rows, so outputs share one only where they have the same gaps.
        forests = with_same_gaps(known) if self._is_joint(outputs) else list(np.arange(outputs)[:, None])
        share, least = self._sizes(rows)
        leaves = share * rows * min(1, 2.5 / least)
        if (size := trees * leaves * len(forests) * (24 + 4 * max(map(len, forests)))) > MOST_BYTES:
            raise EmulatorError(
                f"These forests would take about {size / 1e9:,.0f} GB, and the limit is {MOST_BYTES / 1e9:.0f}. "
                "Use fewer trees, or a larger min_samples_split."
            )
        return forests

    def _grow(self, table: TrainingTable, x: Tensor, rows: Tensor | slice, trees: int) -> Trees:
        inputs, y = x[rows][:, table.inputs].float().cpu().numpy(), table.y[rows].double().cpu().numpy()
        known = ~np.isnan(y)
        forests = self._forests(known, trees)
        trend = np.zeros((x.shape[1] + 1, y.shape[1]))
        if self.trend == "linear":
            y, trend = _detrended(table, rows, y)

        def grow(job: tuple[np.ndarray, np.ndarray, int]) -> GrownTree:
            own, usable, number = job
            return self._tree(inputs, own, usable, table.problem.seed, number, trees)

        each = [(y[:, columns], np.flatnonzero(known[:, columns[0]])) for columns in forests]
        jobs = [(*forest, number) for forest in each for number in range(trees)]
        grown = []
        # Small trees are mostly Python, where threads only get in each other's way.
        threads = torch.get_num_threads() if inputs.size > 5000 else 1
        with progress("Growing trees", len(jobs)) as update, ThreadPoolExecutor(threads) as pool:
            for tree in pool.map(grow, jobs):
                grown.append(tree)
                update(len(grown))
        return frozen_trees(grown, forests, table.inputs.cpu().numpy(), trend).to(x.device)


def _side_by_side(forests: Sequence[Trees]) -> Trees:
    """From forests of one output each."""
    firsts = accumulate((len(one.left) for one in forests), initial=0)
    moved = list(zip(forests, firsts, strict=False))
    return Trees(
        **{name: torch.cat([one.get_buffer(name) for one in forests]) for name in ("feature", "threshold", "value")},
        **{name: torch.cat([one.get_buffer(name) + first for one, first in moved]) for name in ("left", "roots")},
        order=torch.arange(len(forests), device=forests[0].order.device),
        trend=torch.cat([one.trend for one in forests], dim=1),
        depth=torch.stack([one.depth for one in forests]).max(),
    )


def _detrended(table: TrainingTable, rows: Tensor | slice, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What a ridge regression leaves of `y`; and its slopes in the problem's inputs, with the intercepts last."""
    from sklearn.linear_model import RidgeCV

    x = table.x[rows].double().cpu().numpy()
    slopes, intercepts = np.zeros((len(table.inputs), y.shape[1])), np.zeros(y.shape[1])
    sample = spread_sample(len(x), ROWS_IN_A_TREE)
    gaps = np.isnan(y[sample]).any(axis=0)
    for columns in filter(len, [np.flatnonzero(~gaps), *np.flatnonzero(gaps)[:, None]]):
        known = sample[~np.isnan(y[sample, columns[0]])]
        if len(known) > 2:
            ridge = RidgeCV(np.logspace(-3, 5, 17), alpha_per_target=True).fit(x[known], y[known][:, columns])
            slopes[:, columns], intercepts[columns] = ridge.coef_.reshape(len(columns), -1).T, ridge.intercept_
    centre, scale, inputs = (one.cpu().numpy() for one in (table.x_centre, table.x_scale, table.inputs))
    trend = np.zeros((table.problem.x.shape[1] + 1, y.shape[1]))
    trend[inputs], trend[-1] = slopes / scale[:, None], intercepts - (centre / scale) @ slopes
    return y - x @ slopes - intercepts, trend
