"""Thresholds on the parameters beyond which runs go wrong, found one rule at a time."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from emulators.data.table import Floats, Mask

MOST_RULES, MOST_CONDITIONS = 8, 4
MARGIN = 3.0
"""The log-likelihood that a rule must gain beyond the cost of searching. Chance gives it 1 to 5 times in 100."""


class Condition(NamedTuple):
    column: int
    above: bool
    threshold: float


Rule = tuple[Condition, ...]


def meets(rule: Rule, x: Floats) -> Mask:
    inside = np.ones(len(x), dtype=bool)
    for column, above, threshold in rule:
        inside &= (x[:, column] > threshold) == above
    return inside


def find_rules(x: Floats, failed: Mask) -> list[Rule]:
    """Each rule is the box that best sets apart the failures that earlier rules left. Random failures give none."""
    rules: list[Rule] = []

    def search(others: list[Rule]) -> _Search:
        left = ~np.any([np.zeros(len(x), dtype=bool), *(meets(rule, x) for rule in others)], axis=0)
        return _Search(x[left], failed[left])

    while len(rules) < MOST_RULES and (rule := search(rules).best()):
        rules.append(rule)
    # An early rule was placed while the failures of later ones still blurred its edge.
    for i in reversed(range(len(rules))):
        rest = search(rules[:i] + rules[i + 1 :])
        rule = rest.improved(rules[i])
        rules[i : i + 1] = [rule] if rest.score(rule) > 0 else []
    return sorted(rules, key=lambda rule: -int(failed[meets(rule, x)].sum()))


def search_cost(runs: int, inputs: int) -> float:
    """The logarithm of the number of distinct conditions. Neighbouring thresholds are nearly the same one."""
    return math.log(2 * inputs * math.log(runs + 2)) + 1


class _Search:
    def __init__(self, x: Floats, failed: Mask):
        self.x, self.failed, self.cost = x, failed, search_cost(*x.shape)
        self.order = np.argsort(x.T, axis=1)
        self.n_log_n = xlogy(np.arange(len(x) + 1), np.arange(len(x) + 1))

    def best(self) -> Rule:
        if self.failed.all() or not self.failed.any():
            return ()
        rule = max((self.improved(start) for start in ((), self._best_pair())), key=self.score)
        return rule if self.score(rule) > MARGIN else ()

    def score(self, rule: Rule) -> float:
        inside = meets(rule, self.x)
        gain = self._gain(np.array(inside.sum()), np.array(self.failed[inside].sum()))
        return float(gain) - self.cost * len(rule) - MARGIN * max(0, len(rule) - 1)

    def improved(self, rule: Rule) -> Rule:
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

    def _gains(self, rule: Rule) -> tuple[Floats, Floats]:
        """For each further condition (side, input, threshold), the gain; and each input's values in order."""
        order = self.order[meets(rule, self.x)[self.order]].reshape(len(self.order), -1)
        values, below = np.take_along_axis(self.x.T, order, 1), self.failed[order].cumsum(axis=1)
        runs, total = np.arange(1, order.shape[1]), order.shape[1]
        sides = [self._gain(runs, below[:, :-1]), self._gain(total - runs, below[:, -1:] - below[:, :-1])]
        return np.stack(sides) * (values[:, 1:] > values[:, :-1]), values

    def _extended(self, rule: Rule) -> Rule:
        gains, values = self._gains(rule)
        if not gains.any():
            return rule
        above, column, at = np.unravel_index(gains.argmax(), gains.shape)
        return (*rule, Condition(int(column), bool(above), _between(*values[column, at : at + 2].tolist())))

    def _best_pair(self) -> Rule:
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
