"""One regression tree from scikit-learn, and boosted trees from XGBoost, frozen as forests are."""

import json
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from emulators.errors import check_count, check_number, optional
from emulators.models.base import Predictor
from emulators.models.per_output import Learned, OutputFit, Separate
from emulators.models.table import SMALL, TrainingTable
from emulators.models.trees.predictor import ForestPredictor, GrownTree, frozen_trees, restored_forest

MOST_LEAVES = 20_000


@dataclass(frozen=True)
class TreeSum(Separate):
    threaded_from: ClassVar[float] = 2000

    @abstractmethod
    def grown(self, learned: Learned) -> list[GrownTree]:
        """Trees whose mean is the prediction."""

    def freeze(self, parts: Sequence[OutputFit], table: TrainingTable, variance: Tensor) -> Predictor:
        grown = [
            tree._replace(feature=part.inputs[tree.feature.clip(0)])
            for part in parts
            for tree in self.grown(part.learned)
        ]
        inputs, outputs = np.arange(table.problem.x.shape[1]), np.arange(len(parts))
        no_trend = np.zeros((len(inputs) + 1, len(outputs)))
        trees = frozen_trees(grown, forests=list(outputs[:, None]), inputs=inputs, trend=no_trend)
        return ForestPredictor(
            trees.to(variance.device),
            columns=table.placed(torch.as_tensor(outputs, device=variance.device)),
            centre=table.placed(variance.new_tensor([part.centre for part in parts])),
            scale=table.placed(variance.new_tensor([part.scale for part in parts])),
            factors=table.placed(torch.stack([variance, torch.zeros_like(variance)])),
        )

    def rebuild(self, state: Mapping[str, Tensor]) -> Predictor:
        return restored_forest(state)


@dataclass(frozen=True)
class Cart(TreeSum):
    ranges: ClassVar[Mapping[str, tuple | list]] = {"max_depth": (2, 20), "min_samples_leaf": (1, 30, "log")}

    max_depth: int | None = None
    min_samples_leaf: int | None = None
    """By default 2, or more in a large table."""

    def __post_init__(self) -> None:
        for name in ("max_depth", "min_samples_leaf"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check_count(name, value, 1))

    def learn(self, x: np.ndarray, y: np.ndarray, seed: int) -> Learned:
        from sklearn.tree import DecisionTreeRegressor

        least = self.min_samples_leaf or max(2, len(y) // MOST_LEAVES)
        tree = DecisionTreeRegressor(max_depth=self.max_depth, min_samples_leaf=least, random_state=seed % 2**32)
        tree.fit(x, y)
        return Learned(tree.predict, tree.feature_importances_, tree.tree_)

    def grown(self, learned: Learned) -> list[GrownTree]:
        return [GrownTree(*(getattr(learned.state, name) for name in GrownTree._fields))]


@dataclass(frozen=True)
class XGBoost(TreeSum):
    ranges: ClassVar[Mapping[str, tuple | list]] = {
        "trees": (50, 600, "log"),
        "max_depth": (1, 8),
        "learning_rate": (0.01, 0.4, "log"),
        "subsample": (0.3, 1.0),
    }

    trees: int = 150
    max_depth: int | None = None
    """By default 3 for a hundred rows, and one more for each tenfold."""
    learning_rate: float = 0.1
    subsample: float = 0.7

    def __post_init__(self) -> None:
        object.__setattr__(self, "trees", check_count("trees", self.trees, 1, 10_000))
        if self.max_depth is not None:
            object.__setattr__(self, "max_depth", check_count("max_depth", self.max_depth, 1, 20))
        check_number("learning_rate", self.learning_rate, 1e-4, 1)
        check_number("subsample", self.subsample, 0.05, 1)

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
