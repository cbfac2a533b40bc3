"""The failure model: the probability that a run goes wrong, and parameter thresholds beyond which runs do.

A run fails if any of a few causes strikes. A cause strikes where all its edges are crossed, and an edge is a logistic
function of a few inputs. The threshold rules give the first causes; one more stands for chance and for smooth trends.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from scipy.special import xlogy
from torch import Tensor

from emulators.core.devices import numpy_on_one_thread, tile_size
from emulators.core.types import Floats, Mask
from emulators.data.categories import OneHot
from emulators.data.ensemble import first_with_same_inputs
from emulators.data.folds import assign_folds
from emulators.data.space import Space
from emulators.errors import DataError, listing

MOST_RULES, MOST_CONDITIONS = 8, 4
MARGIN = 3.0
"""The log-likelihood that a rule must gain beyond the cost of searching. Chance gives it 1 to 5 times in 100."""
MOST_SLOPES = 24
PRIOR_SD = 30.0
"""Of a slope, in log-odds for each standard deviation of an input. It only keeps a clean edge from being a step."""


class Condition(NamedTuple):
    column: int
    above: bool
    threshold: float


FailureRule = tuple[Condition, ...]


def meets(rule: FailureRule, x: Floats) -> Mask:
    inside = np.ones(len(x), dtype=bool)
    for column, above, threshold in rule:
        inside &= (x[:, column] > threshold) == above
    return inside


def find_rules(x: Floats, failed: Mask) -> list[FailureRule]:
    """Sequential covering: each rule is the box that best sets apart the failures that earlier rules left.

    Random failures give none.
    """
    rules: list[FailureRule] = []

    def search(others: list[FailureRule]) -> _RuleSearch:
        left = ~np.any([np.zeros(len(x), dtype=bool), *(meets(rule, x) for rule in others)], axis=0)
        return _RuleSearch(x[left], failed[left])

    while len(rules) < MOST_RULES and (rule := search(rules).best()):
        rules.append(rule)
    # An early rule was placed while the failures of later ones still blurred its edge.
    for i in reversed(range(len(rules))):
        rest = search(rules[:i] + rules[i + 1 :])
        rule = rest.improved(rules[i])
        rules[i : i + 1] = [rule] if rest.score(rule) > 0 else []
    return sorted(rules, key=lambda rule: -int(failed[meets(rule, x)].sum()))


def _search_cost(runs: int, inputs: int) -> float:
    """The logarithm of the number of distinct conditions. Neighbouring thresholds are nearly the same one."""
    return math.log(2 * inputs * math.log(runs + 2)) + 1


class _RuleSearch:
    """A local search for the rule with the highest penalised likelihood ratio."""

    def __init__(self, x: Floats, failed: Mask):
        self.x, self.failed, self.cost = x, failed, _search_cost(*x.shape)
        self.order = np.argsort(x.T, axis=1)
        self.n_log_n = xlogy(np.arange(len(x) + 1), np.arange(len(x) + 1))

    def best(self) -> FailureRule:
        if self.failed.all() or not self.failed.any():
            return ()
        rule = max((self.improved(start) for start in ((), self._best_pair())), key=self.score)
        return rule if self.score(rule) > MARGIN else ()

    def score(self, rule: FailureRule) -> float:
        inside = meets(rule, self.x)
        gain = self._gain(np.array(inside.sum()), np.array(self.failed[inside].sum()))
        return float(gain) - self.cost * len(rule) - MARGIN * max(0, len(rule) - 1)

    def improved(self, rule: FailureRule) -> FailureRule:
        """Add, drop or replace one condition, for as long as that helps."""
        while True:
            shorter = [rule[:i] + rule[i + 1 :] for i in range(len(rule))]
            longer = map(self._extended, shorter + [rule] * (len(rule) < MOST_CONDITIONS))
            best = max([*filter(None, shorter), *longer], key=self.score)
            if rule and self.score(best) <= self.score(rule) + 1e-9:
                return tuple(sorted(rule))
            if not best:
                return ()
            rule = best

    def _gain(self, runs: np.ndarray, failures: np.ndarray) -> Floats:
        """The log-likelihood ratio of two failure rates to one, where the rate among these runs is the higher."""

        def likelihood(n: np.ndarray | int, k: np.ndarray | int) -> Floats:
            return self.n_log_n[k] + self.n_log_n[n - k] - self.n_log_n[n]

        n, k = len(self.failed), int(self.failed.sum())
        gain = likelihood(runs, failures) + likelihood(n - runs, k - failures) - likelihood(n, k)
        return np.where(failures * n > runs * k, gain, 0.0)

    def _gains(self, rule: FailureRule) -> tuple[Floats, Floats]:
        """For each further condition (side, input, threshold), the gain; and each input's values in order."""
        order = self.order[meets(rule, self.x)[self.order]].reshape(len(self.order), -1)
        values, below = np.take_along_axis(self.x.T, order, 1), self.failed[order].cumsum(axis=1)
        runs, total = np.arange(1, order.shape[1]), order.shape[1]
        sides = [self._gain(runs, below[:, :-1]), self._gain(total - runs, below[:, -1:] - below[:, :-1])]
        return np.stack(sides) * (values[:, 1:] > values[:, :-1]), values

    def _extended(self, rule: FailureRule) -> FailureRule:
        gains, values = self._gains(rule)
        if not gains.any():
            return rule
        above, column, at = np.unravel_index(gains.argmax(), gains.shape)
        return (*rule, Condition(int(column), bool(above), _between(*values[column, at : at + 2].tolist())))

    def _best_pair(self) -> FailureRule:
        """On a coarse grid. Two conditions can matter together though each says little alone."""
        gains, values = self._gains(())
        leading = np.argsort(-gains.max(axis=(0, 2)), kind="stable")[:16]
        places = (np.array([0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9]) * (len(self.x) - 2)).astype(int)
        options = [
            Condition(int(column), above, _between(low, values[column][values[column] > low][0]))
            for column in leading
            for low in np.unique(values[column, places]).tolist()
            if low < values[column, -1]
            for above in (False, True)
        ]
        if not options:
            return ()
        inside = np.array([meets((option,), self.x) for option in options], dtype=np.float32)
        failures = inside[:, self.failed]
        gains = self._gain((inside @ inside.T).astype(int), (failures @ failures.T).astype(int))
        return tuple(options[i] for i in set(np.unravel_index(gains.argmax(), gains.shape)))


def _between(low: float, high: float) -> float:
    """A number of few digits near the middle."""
    middle = float(low + high) / 2
    rounded = (float(f"{middle:.{digits}g}") for digits in range(1, 18))
    return next((value for value in rounded if abs(value - middle) <= (high - low) / 4 and value < high), float(low))


@dataclass(frozen=True, eq=False)
class FailureModel:
    """A noisy-OR of causes, each a product of logistic edges."""

    weights: Floats
    """(columns, edges), for the inputs in their own units, or the logarithms of those marked in `logs`."""
    bias: Floats
    causes: Floats
    """(edges, causes): 1 where an edge belongs to a cause."""
    logs: Mask
    coding: OneHot
    """Where each of those columns comes from. A category has one of 0 and 1."""

    @property
    def inputs(self) -> int:
        return int(self.coding.owners.max(initial=-1)) + 1

    def reduced(self) -> tuple[list[int], "FailureModel"]:
        """The inputs that it uses, and the model for rows of those alone."""
        used = self.weights.any(axis=1)
        inputs, owners = np.unique(self.coding.owners[used], return_inverse=True)
        coding = OneHot(owners, self.coding.codes[used])
        return inputs.tolist(), FailureModel(self.weights[used], self.bias, self.causes, self.logs[used], coding)

    def probability(self, x: Tensor) -> Tensor:
        """From (rows, inputs) in the parameters' own units to (rows,), on the same device."""
        used = np.flatnonzero(self.weights.any(axis=1))
        columns, logs = (
            torch.as_tensor(at, device=x.device) for at in (self.coding.owners[used], np.flatnonzero(self.logs[used]))
        )
        codes = torch.as_tensor(self.coding.codes[used, None], device=x.device)
        marked = (self.coding.codes[used] >= 0).any()
        weights, bias, causes = (
            torch.tensor(array, dtype=torch.float64, device=x.device)
            for array in (self.weights[used].T, self.bias[:, None], self.causes.T)
        )
        parts = []
        for rows in x.split(tile_size(x.device, 24 * (len(used) + len(bias)))):
            inputs = rows.T[columns].double()
            if marked:
                inputs = torch.where(codes < 0, inputs, (inputs == codes).double())
            if len(logs):
                inputs[logs] = inputs[logs].clamp(min=1e-300).log()
            strikes = (causes @ torch.addmm(bias, weights, inputs).clamp(min=-100).sigmoid().log()).exp()
            parts.append(1 - (1 - strikes).prod(dim=0))
        return torch.cat(parts)

    @classmethod
    def of(cls, analysis: xr.Dataset, space: Space) -> "FailureModel":
        """The model in a result of `failure_analysis`, for parameters in the order of `space`."""
        if not isinstance(analysis, xr.Dataset) or "model_weights" not in analysis:
            raise DataError(
                f"Expected the result of failure_analysis, not a {type(analysis).__name__} of other things."
            )
        names = analysis.get("owner", analysis["input"]).to_numpy().tolist()
        if differ := set(names) ^ set(space.names):
            raise DataError(
                f"The failure analysis and the emulator differ in their parameters: {listing(sorted(differ))}."
            )
        marks = analysis["marks"].to_numpy().tolist() if "marks" in analysis else [""] * len(names)
        # A category that the space lacks gets a position that no row has.
        codes = [
            (*space[name].categories, text).index(text) if text else -1 for name, text in zip(names, marks, strict=True)
        ]
        coding = OneHot(np.array(list(map(space.names.index, names))), np.array(codes))
        weights, bias, causes, logs = (
            analysis[f"model_{name}"].to_numpy() for name in ("weights", "bias", "causes", "logs")
        )
        return cls(weights, bias, causes, logs > 0, coding)


@numpy_on_one_thread()
def fit_failures(space: Space, x: ArrayLike, failed: ArrayLike, rules: list[FailureRule] | None = None) -> FailureModel:
    """Fit the failure model. Where failures are random, or there are none, the probability is the same everywhere."""
    x, failed = np.array(x, dtype=float), np.asarray(failed, dtype=bool)
    if x.shape != (len(failed), len(space)) or not len(x) or not np.isfinite(x).all():
        raise DataError(f"A failure model needs finite values of {len(space)} parameters, and a verdict, for each run.")
    coding = space.one_hot
    x = coding(x)
    rules = find_rules(x, failed) if rules is None else rules
    logs = np.array([parameter.scale == "log" for parameter in space])[coding.owners] & (x > 0).all(axis=0)
    x[:, logs] = np.log(x[:, logs])
    centre, spread = x.mean(axis=0), np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), np.inf)

    conditions = [condition for rule in rules for condition in rule]
    start = np.zeros((x.shape[1] + 1, len(conditions) + 1))
    start[-1, -1] = math.log((failed.sum() + 0.5) / ((~failed).sum() + 0.5)) - 2 * bool(rules)
    for edge, (column, above, threshold) in enumerate(conditions):
        at = ((math.log(threshold) if logs[column] else threshold) - centre[column]) / spread[column]
        start[[column, -1], edge] = np.array([1, -at]) * (8 if above else -8)
    causes = np.repeat(np.eye(len(rules) + 1), [*map(len, rules), 1], axis=0)
    fitted = _Likelihood(np.column_stack([(x - centre) / spread, np.ones(len(x))]), failed, causes).grown(start)
    weights = fitted[:-1] / spread[:, None]
    return FailureModel(weights, fitted[-1] - centre @ weights, causes, logs, coding)


def cross_validated(space: Space, x: Floats, bad: Mask, folds: int = 5, seed: int = 0) -> Floats:
    """Each run's held-out probability, or NaN if there are too few of either kind.

    Rules and model are found afresh in each fold. Folds share the bad runs evenly, and keep repeats together.
    """
    probability = np.full(len(x), np.nan)
    firsts, group = np.unique(first_with_same_inputs(x), return_inverse=True)
    if min(bad[firsts].sum(), (~bad[firsts]).sum()) >= 2:
        order = np.lexsort((np.random.default_rng(seed).random(len(firsts)), bad[firsts]))
        fold = assign_folds(firsts, folds, order=order)[group]
        for held in (fold == number for number in np.unique(fold)):
            probability[held] = fit_failures(space, x[~held], bad[~held]).probability(torch.tensor(x[held])).numpy()
    return probability


@dataclass
class _Likelihood:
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
        narrow = _Likelihood(self.z[:, used], self.failed, self.causes)

        def objective(values: Floats) -> tuple[float, Floats]:
            weights[free] = values
            loss, pull, prior = narrow._terms(weights[used])
            return loss, (narrow.z.T @ pull + prior)[free[used]]

        found = minimize(objective, start[free], jac=True, method="L-BFGS-B", options={"maxiter": 150, "ftol": 1e-6})
        weights[free] = found.x
        return weights, float(found.fun)
