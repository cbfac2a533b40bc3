"""Tree models: CART and random forests from scikit-learn, and gradient boosting from XGBoost, frozen to tensors."""

import json
import math
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from emulators.core.progress import progress
from emulators.data.folds import spread_sample, with_same_gaps
from emulators.errors import EmulatorError, check_choice, check_count, check_number, check_type, optional
from emulators.models.base import Fit, Predictor
from emulators.models.per_output import Learned, PerOutput, Placed, Regressor, joined_buffers
from emulators.models.training_table import SMALL, TRIAL_SHARE, TrainingTable, setting, variance_factors
from emulators.models.trees.predictor import ForestPredictor, GrownTree, Trees, frozen_trees

MOST_SEPARATE = 32
"""By default, more outputs than this share one forest."""
ROWS_IN_A_TREE = 50_000
LEAVES_IN_A_TREE = 2_500
MOST_BYTES = 8e9
MOST_LEAVES = 20_000
"""Of CART's one tree."""


@dataclass(frozen=True)
class TreeModel(PerOutput):
    """A model whose predictor is a `ForestPredictor`."""

    def joined(self, predictors: Sequence[ForestPredictor], placed: Placed) -> Predictor:
        trees = Trees.side_by_side([predictor.trees for predictor in predictors])
        state = joined_buffers(predictors, ("centre", "scale", "factors"), placed)
        return ForestPredictor(trees, columns=placed(trees.order), **state)

    def rebuild(self, state: Mapping[str, Tensor]) -> Predictor:
        trees = Trees(**{name.removeprefix("trees."): value for name, value in state.items() if "." in name})
        return ForestPredictor(trees, **{name: value for name, value in state.items() if "." not in name})


def _predictor(trees: Trees, table: TrainingTable, factors: Tensor) -> ForestPredictor:
    """From trees of the table's outputs, and the factors (2, outputs) of their variance in the problem's units."""
    # Each fitted output's column among the trees'. A constant one may take any, as its scale is 0.
    columns = torch.arange(len(table.outputs), device=factors.device)
    state = {"columns": columns, "centre": table.y_centre, "scale": table.y_scale, "factors": factors}
    return ForestPredictor(trees, **{name: table.placed(values) for name, values in state.items()})


class _ThreadRandom(threading.local):
    """Making a RandomState takes as long as growing a small tree, so each thread seeds one again and again."""

    def __init__(self) -> None:
        self.state = np.random.RandomState()


_RANDOM = _ThreadRandom()


@dataclass(frozen=True)
class RandomForest(TreeModel):
    """A random forest (Breiman 2001). A setting of None is chosen from the size of the table."""

    trees: int = setting(200, check_count, 2, 10_000)
    max_samples: float | None = setting(None, check_number, 1e-6, 1)
    max_features: float = setting(0.7, check_number, 1e-6, 1, tuned=(0.2, 1.0))
    min_samples_split: int | None = setting(None, check_count, 2, tuned=(2, 40, "log"))
    extra_trees: float = setting(0.5, check_number, 0, 1, tuned=(0.0, 1.0))
    """The share of trees whose thresholds are random (Geurts et al. 2006). They follow smooth responses better."""
    trend: str = setting("linear", check_choice, ("constant", "linear"), tuned=["constant", "linear"])
    """Trees draw a slope badly, so by default they learn what a ridge regression leaves."""
    joint: bool | None = setting(None, check_type, bool)

    def batches(self, table: TrainingTable) -> list[np.ndarray]:
        forests = self._forests(~table.y.isnan().cpu().numpy(), self.trees)
        return forests if table.small and not self._is_joint(len(table.outputs)) else [np.concatenate(forests)]

    def fit_table(self, table: TrainingTable) -> Fit:
        x, (test_x, _, test_fold) = table.problem.x[table.rows], table.unscaled_tests()
        *without_each, training = table.training_sets(table.fold)
        final = self._grow(table, x, training, self.trees)
        # Out-of-bag errors would come free, but they flatter where runs repeat or share a cell.
        trees = max(30, self.trees // 5)
        trees = trees if table.small else min(trees, max(10, round(TRIAL_SHARE * self.trees / table.folds)))
        trials = (self._grow(table, x, rows, min(self.trees, trees)) for rows in without_each)
        mean, spread = x.new_zeros(2, len(test_x), len(table.outputs))
        for i, trial in enumerate(trials if table.refits else [final]):
            mean[test_fold == i], spread[test_fold == i] = trial.in_chunks(test_x[test_fold == i])
        terms = torch.stack([torch.ones_like(spread), spread])
        factors = variance_factors(mean - table.tests[1], terms)
        held_out = table.held_out(mean, (factors[:, None] * terms).sum(dim=0))
        return Fit(_predictor(final, table, factors * table.y_scale**2), table.failures, held_out)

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
        _RANDOM.state.seed(int(random.integers(2**31)))
        tree = DecisionTreeRegressor(**kind, min_samples_split=least, random_state=_RANDOM.state)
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

    def _grow(self, table: TrainingTable, x: Tensor, rows: Tensor, trees: int) -> Trees:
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


def _detrended(table: TrainingTable, rows: Tensor, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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
    centre, scale, inputs = (part.cpu().numpy() for part in (table.x_centre, table.x_scale, table.inputs))
    trend = np.zeros((table.problem.x.shape[1] + 1, y.shape[1]))
    trend[inputs], trend[-1] = slopes / scale[:, None], intercepts - (centre / scale) @ slopes
    return y - x @ slopes - intercepts, trend


@dataclass(frozen=True)
class TreeRegressor(TreeModel, Regressor):
    """Trees of one output, whose disagreement says nothing of their error."""

    threaded_from: ClassVar[float] = 2000

    def grown(self, learned: Learned) -> list[GrownTree]:
        """Trees whose mean is the prediction."""
        return [learned.state]

    def freeze(self, learned: Learned, table: TrainingTable, variance: Tensor) -> Predictor:
        no_trend = np.zeros((table.problem.x.shape[1] + 1, 1))
        trees = frozen_trees(self.grown(learned), [np.arange(1)], table.inputs.cpu().numpy(), no_trend)
        return _predictor(trees.to(variance.device), table, torch.stack([variance, torch.zeros_like(variance)]))


@dataclass(frozen=True)
class Cart(TreeRegressor):
    """One regression tree."""

    max_depth: int | None = setting(None, check_count, 1, tuned=(2, 20))
    min_samples_leaf: int | None = setting(None, check_count, 1, tuned=(1, 30, "log"))
    """By default 2, or more in a large table."""

    def learn(self, x: np.ndarray, y: np.ndarray, seed: int) -> Learned:
        from sklearn.tree import DecisionTreeRegressor

        least = self.min_samples_leaf or max(2, len(y) // MOST_LEAVES)
        tree = DecisionTreeRegressor(max_depth=self.max_depth, min_samples_leaf=least, random_state=seed % 2**32)
        tree.fit(x, y)
        return Learned(tree.predict, tree.feature_importances_, tree.tree_)


@dataclass(frozen=True)
class XGBoost(TreeRegressor):
    """Gradient-boosted trees."""

    trees: int = setting(150, check_count, 1, 10_000, tuned=(50, 600, "log"))
    max_depth: int | None = setting(None, check_count, 1, 20, tuned=(1, 8))
    """By default 3 for a hundred rows, and one more for each tenfold."""
    learning_rate: float = setting(0.1, check_number, 1e-4, 1, tuned=(0.01, 0.4, "log"))
    subsample: float = setting(0.7, check_number, 0.05, 1, tuned=(0.3, 1.0))

    def learn(self, x: np.ndarray, y: np.ndarray, seed: int) -> Learned:
        """An input's importance is the total gain of its splits, which is the fall in impurity."""
        xgboost = optional("xgboost", "xgboost")
        small = len(y) <= SMALL
        settings = {
            "max_depth": self.max_depth or max(2, round(np.log10(len(y))) + 1),
            "eta": self.learning_rate,
            "subsample": self.subsample,
            "tree_method": "exact" if small else "hist",
            "nthread": 1 if small else torch.get_num_threads(),
            "base_score": 0.0,
            "seed": seed,
        }
        booster = xgboost.train(settings, xgboost.DMatrix(x, y, nthread=settings["nthread"]), self.trees)
        gains = booster.get_score(importance_type="total_gain")
        importance = np.array([gains.get(f"f{i}", 0.0) for i in range(x.shape[1])])
        return Learned(booster.inplace_predict, importance, booster)

    def grown(self, learned: Learned) -> list[GrownTree]:
        saved = json.loads(learned.state.save_raw("json"))
        grown = []
        for tree in saved["learner"]["gradient_booster"]["model"]["trees"]:
            left, right, feature = (np.array(tree[key]) for key in ("left_children", "right_children", "split_indices"))
            depth = np.zeros(len(left), int)
            for node in np.flatnonzero(left >= 0):
                depth[[left[node], right[node]]] = depth[node] + 1
            # One list holds the splits' thresholds and the leaves' values. A row at a threshold goes right.
            numbers = np.array(tree["split_conditions"], np.float32)
            below = np.nextafter(numbers, np.float32(-np.inf))
            values = numbers[:, None, None] * self.trees  # Boosted trees add up, where a forest's are averaged.
            grown.append(GrownTree(left, right, feature, below, values, depth.max()))
        return grown
