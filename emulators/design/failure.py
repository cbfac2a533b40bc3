"""The probability that a run goes wrong, as a function of its parameters.

A run fails if any of a few causes strikes. A cause strikes where all its edges are crossed, and an edge is a logistic
function of a few inputs. The threshold rules give the first causes; one more stands for chance and for smooth trends.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor

from emulators.data.ensemble import first_with_same_inputs
from emulators.data.space import Space
from emulators.data.table import Floats, Mask
from emulators.design.rules import MARGIN, Rule, find_rules
from emulators.devices import numpy_on_one_thread, tile_size
from emulators.errors import DataError, listing

MOST_SLOPES = 24
PRIOR_SD = 30.0
"""Of a slope, in log-odds for each standard deviation of an input. It only keeps a clean edge from being a step."""


@dataclass(frozen=True, eq=False)
class FailureModel:
    weights: Floats
    """(inputs, edges), for the inputs in their own units, or the logarithms of those marked in `logs`."""
    bias: Floats
    causes: Floats
    """(edges, causes): 1 where an edge belongs to a cause."""
    logs: Mask

    def probability(self, x: Tensor) -> Tensor:
        """From (rows, inputs) in the parameters' own units to (rows,), on the same device."""
        used = np.flatnonzero(self.weights.any(axis=1))
        columns, logs = (torch.as_tensor(at, device=x.device) for at in (used, np.flatnonzero(self.logs[used])))
        weights, bias, causes = (
            torch.tensor(array, dtype=torch.float64, device=x.device)
            for array in (self.weights[used].T, self.bias[:, None], self.causes.T)
        )
        parts = []
        for rows in x.split(tile_size(x.device, 24 * (len(used) + len(bias)))):
            inputs = rows.T[columns].double()
            if len(logs):
                inputs[logs] = inputs[logs].clamp(min=1e-300).log()
            strikes = (causes @ torch.addmm(bias, weights, inputs).clamp(min=-100).sigmoid().log()).exp()
            parts.append(1 - (1 - strikes).prod(dim=0))
        return torch.cat(parts)

    def state(self) -> dict[str, np.ndarray]:
        return {name: np.array(array, dtype=float, order="C") for name, array in vars(self).items()}

    @classmethod
    def from_state(cls, space: Space, state: Mapping[str, ArrayLike]) -> "FailureModel":
        """`space` must have the same parameters in the same order. Its bounds may have moved."""
        weights, bias, causes, logs = (np.asarray(state[name], dtype=float) for name in cls.__dataclass_fields__)
        if len(weights) != len(space):
            raise DataError(f"The failure model has {len(weights)} parameters, and the space has {len(space)}.")
        return cls(weights, bias, causes, logs > 0)

    @classmethod
    def of(cls, analysis: xr.Dataset, space: Space) -> "FailureModel":
        """The model in a result of `failure_analysis`, for parameters in the order of `space`."""
        if not isinstance(analysis, xr.Dataset) or "model_weights" not in analysis:
            raise DataError(
                f"Expected the result of failure_analysis, not a {type(analysis).__name__} of other things."
            )
        if differ := set(analysis["input"].to_numpy().tolist()) ^ set(space.names):
            raise DataError(
                f"The failure analysis and the emulator differ in their parameters: {listing(sorted(differ))}."
            )
        ordered = analysis.sel(input=space.names)
        return cls.from_state(space, {name: ordered[f"model_{name}"] for name in cls.__dataclass_fields__})


@numpy_on_one_thread()
def fit_failures(space: Space, x: ArrayLike, failed: ArrayLike, rules: list[Rule] | None = None) -> FailureModel:
    """Where failures are random, or there are none, the probability is the same everywhere."""
    x, failed = np.array(x, dtype=float), np.asarray(failed, dtype=bool)
    if x.shape != (len(failed), len(space)) or not len(x) or not np.isfinite(x).all():
        raise DataError(f"A failure model needs finite values of {len(space)} parameters, and a verdict, for each run.")
    rules = find_rules(x, failed) if rules is None else rules
    logs = np.array([one.scale == "log" for one in space]) & (x > 0).all(axis=0)
    x[:, logs] = np.log(x[:, logs])
    centre, spread = x.mean(axis=0), np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), np.inf)

    conditions = [condition for rule in rules for condition in rule]
    start = np.zeros((len(space) + 1, len(conditions) + 1))
    start[-1, -1] = math.log((failed.sum() + 0.5) / ((~failed).sum() + 0.5)) - 2 * bool(rules)
    for edge, (column, above, threshold) in enumerate(conditions):
        at = ((math.log(threshold) if logs[column] else threshold) - centre[column]) / spread[column]
        start[[column, -1], edge] = np.array([1, -at]) * (8 if above else -8)
    causes = np.repeat(np.eye(len(rules) + 1), [*map(len, rules), 1], axis=0)
    fitted = _Fit(np.column_stack([(x - centre) / spread, np.ones(len(x))]), failed, causes).grown(start)
    weights = fitted[:-1] / spread[:, None]
    return FailureModel(weights, fitted[-1] - centre @ weights, causes, logs)


def cross_validated(space: Space, x: Floats, bad: Mask, folds: int = 5, seed: int = 0) -> Floats:
    """Each run's held-out probability, or NaN if there are too few of either kind.

    Rules and model are found afresh in each fold. Folds share the bad runs evenly, and keep repeats together.
    """
    probability = np.full(len(x), np.nan)
    firsts, group = np.unique(first_with_same_inputs(x), return_inverse=True)
    if min(bad[firsts].sum(), (~bad[firsts]).sum()) >= 2:
        order = np.lexsort((np.random.default_rng(seed).random(len(firsts)), bad[firsts]))
        fold = (np.argsort(order) % folds)[group]
        for held in (fold == number for number in np.unique(fold)):
            probability[held] = fit_failures(space, x[~held], bad[~held]).probability(torch.tensor(x[held])).numpy()
    return probability


@dataclass
class _Fit:
    """Penalised maximum likelihood. `z` is standardised and ends in a column of ones, whose weights are biases."""

    z: Floats
    failed: Mask
    causes: Floats

    def grown(self, weights: Floats) -> Floats:
        """Let edges tilt, one input at a time, while the gain is more than chance would give the best of them."""
        free = weights != 0
        free[-1] = True
        weights, loss = self._optimised(weights, free)
        for _ in range(MOST_SLOPES):
            _, pull, _ = self._terms(weights)
            promise = (self.z.T @ pull) ** 2 / ((self.z**2).T @ pull**2 + 0.1) * ~free
            trials = [free | (promise == value) for value in np.sort(promise, axis=None)[-3:] if value > 1]
            fits = [(*self._optimised(weights, trial), trial) for trial in trials]
            if not fits or (best := min(fits, key=lambda fit: fit[1]))[1] > loss - math.log(free.size) - MARGIN:
                break
            weights, loss, free = best
        return weights

    def _terms(self, weights: Floats) -> tuple[float, Floats, Floats]:
        """The loss, and its derivatives by each run's log-odds at each edge, and of the prior by each weight."""
        crossed = 1 / (1 + np.exp(-(self.z @ weights).clip(-100, 30)))
        strikes = np.exp(np.log(crossed) @ self.causes)
        log_sound = np.log1p(-strikes).sum(axis=1)
        fails = -np.expm1(log_sound)
        loss = -np.log(fails[self.failed]).sum() - log_sound[~self.failed].sum()
        by_log_sound = np.where(self.failed, (1 - fails) / fails, -1.0)
        pull = -by_log_sound[:, None] * ((strikes / (1 - strikes)) @ self.causes.T) * (1 - crossed)
        prior = weights / PRIOR_SD**2
        prior[-1] = 0
        # Half a run of each kind, at the last edge, keeps the chance of failure off 0 and 1.
        chance = weights[-1, -1]
        loss += (prior * weights).sum() / 2 + np.logaddexp(chance / 2, -chance / 2)
        prior[-1, -1] = math.tanh(chance / 2) / 2
        return float(loss), pull, prior

    def _optimised(self, start: Floats, free: Mask) -> tuple[Floats, float]:
        from scipy.optimize import minimize

        used, weights = free.any(axis=1), np.zeros(start.shape)
        narrow = _Fit(self.z[:, used], self.failed, self.causes)

        def objective(values: Floats) -> tuple[float, Floats]:
            weights[free] = values
            loss, pull, prior = narrow._terms(weights[used])
            return loss, (narrow.z.T @ pull + prior)[free[used]]

        found = minimize(objective, start[free], jac=True, method="L-BFGS-B", options={"maxiter": 150, "ftol": 1e-6})
        weights[free] = found.x
        return weights, float(found.fun)
