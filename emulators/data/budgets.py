"""Budgets such as `Total = VegC + LitterC + SoilC`: their grammar, and whether the training data close them."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from emulators.core.types import Floats
from emulators.data.conditions import QUOTED_NAME, parsed
from emulators.data.constraints import ROUNDING, SEPARATOR, TOLERANCE, LinearConstraint, comparisons
from emulators.data.ensemble import Ensemble
from emulators.errors import DataError, counted, unknown, warn

EXAMPLE = "a linear equation, such as Total = VegC + LitterC + SoilC, or change(VegC) + change(SoilC) = -NEE"
MOST_DIGITS = 12
COARSE = 0.01
"""A step of more than this share of a column's size, or of the terms' spread, is too large to pass for rounding."""
_SIGNS = {"=": "==", "\N{MINUS SIGN}": "-", "\n": " "}
_SPELLING = re.compile(
    rf"{QUOTED_NAME}|\b(?P<kind>previous|change)\(\s*(?P<name>{QUOTED_NAME}|\w+)\s*\)|==|{'|'.join(_SIGNS)}"
)
_WITHIN = re.compile(r"\s+within\s+(?=[\d.][\d.eE+-]*$)")


class Budget(NamedTuple):
    """A conservation law: Σ weight × (output or input) is a constant. `a = b = c` has two such `equations`."""

    text: str
    equations: list[LinearConstraint]
    within: float
    """The residual that the user allows the training data."""

    @classmethod
    def parse(cls, text: str) -> "Budget":
        equation, within, *_ = *_WITHIN.split(text), "0"
        try:
            rows = comparisons(parsed(_SPELLING.sub(_as_condition, equation)))
            numbers = [float(within), *(n for row in rows for n in (row.limit, *row.weights.values()))]
            if any(row.sign != "==" or not row.weights for row in rows) or not all(map(math.isfinite, numbers)):
                raise ValueError
        except (SyntaxError, ValueError, TypeError, KeyError, ArithmeticError) as error:
            raise DataError(
                f"Cannot understand the budget {text!r}. Write {EXAMPLE}. Put a name with spaces or signs in backticks."
            ) from error
        return cls(text, rows, float(within))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.equations for name in row.weights))


def _as_condition(found: re.Match[str]) -> str:
    """`previous(X)` is the name of an input, and `change(X)` is X less that."""
    if not found["kind"]:
        return _SIGNS.get(found[0], found[0])
    before = f"`previous({found['name'].strip('`')})`"
    return before if found["kind"] == "previous" else f"({found['name']} - {before})"


def read_budgets(given: str | Iterable[str] | None, data: Ensemble) -> list[Budget]:
    """The user's budgets, once each is known to name scalars of the data, and to hold in every row that has them."""
    texts = (
        [] if given is None else list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    )
    if isinstance(given, Mapping) or not all(isinstance(text, str) for text in texts):
        raise DataError(f"Give budgets as a list of text, each {EXAMPLE}; not {given!r}.")
    parts = (part.strip() for text in texts for part in re.findall(rf"(?:`[^`]*`|[^{SEPARATOR}])+", str(text)))
    budgets = [Budget.parse(text) for text in dict.fromkeys(parts) if text]
    for budget in budgets:
        _check_names(budget, data)
        for equation in budget.equations:
            _check_closure(budget, equation, data)
    return budgets


def _check_names(budget: Budget, data: Ensemble) -> None:
    start = f"In the budget {budget.text!r}:"
    for name in budget.names:
        if name.startswith("previous(") and name not in data.inputs:
            raise DataError(f"{start} There is no input {name}. previous and change are for the outputs in `state`.")
        if name not in data.inputs and name not in data.outputs:
            raise DataError(f"{start} {unknown('output or input', name, [*data.outputs, *data.inputs])}")
        if name in data.fields:
            raise DataError(
                f"{start} {name!r} is a field, and budgets are for outputs that are one number a row. Read the cells "
                "or steps as rows, or read a total or a period's mean as an output."
            )
        if name in data.inputs and data.space[name].categories:
            raise DataError(f"{start} {name!r} is a category, which cannot be added up.")
    if not set(budget.names) & set(data.outputs):
        raise DataError(f"{start} It names no output. An equation between inputs is a constraint of the space.")


def _check_closure(budget: Budget, equation: LinearConstraint, data: Ensemble) -> None:
    values, weights = data.columns(list(equation.weights)), np.array(list(equation.weights.values()))
    if not len(rows := np.flatnonzero(np.isfinite(values).all(axis=1))):
        warn(f"No {data.noun} has every term of the budget {budget.text!r}, so it could not be checked.")
        return
    values = values[rows]
    residual, size = values @ weights - equation.limit, np.abs(values) @ np.abs(weights)
    arithmetic = np.minimum(TOLERANCE * size, COARSE * (values * weights).std(axis=0).max()) + ROUNDING * size
    allowed = np.maximum(_rounding(values, np.abs(weights)) + arithmetic, budget.within)
    if (broken := np.abs(residual) > allowed).any():
        worst = np.abs(residual * broken).argmax()
        raise DataError(
            f"The training data break the budget {budget.text!r} in {broken.sum():,} of "
            f"{counted(len(rows), data.noun)}. The residual, left side less right, reaches {residual[worst]:.3g} in "
            f"{data.noun} {data.members[rows[worst]]}, where {allowed[worst]:.2g} is allowed for rounding, and its "
            f"mean is {residual.mean():.3g}. Look for a missing term, a wrong sign or other units. If the simulator "
            "itself closes it no better, end the budget with `within` and the residual to allow."
        )


def _rounding(values: Floats, weights: Floats) -> Floats:
    """(rows,): the most that the rounding of (rows, terms) can add to their weighted sum."""
    steps = np.column_stack([_printed_step(column) for column in values.T])
    # Zeros, or the few levels of a design, look far more rounded than they are. The other terms show the digits.
    coarse = steps.max(axis=0) > COARSE * np.abs(values).max(axis=0)
    steps *= weights
    if not coarse.all():
        steps = np.minimum(steps, steps[:, ~coarse].max())
    return steps.sum(axis=1) / 2


def _printed_step(column: Floats) -> Floats:
    """The unit of each value's last digit, whether they were written to fixed decimals or to significant digits."""
    with np.errstate(over="ignore"):
        single = np.array_equal(column.astype(np.float32), column)
    least = np.abs(column) * np.finfo(np.float32 if single else np.float64).eps
    if not (shown := np.abs(column) > 1e-290).any():
        return np.ones_like(column)
    leading = 10 ** np.floor(np.log10(np.abs(column[shown])) + 1e-7)
    last = np.zeros_like(leading)
    for digits in reversed(range(MOST_DIGITS)):
        step = leading / 10**digits
        last = np.where(np.abs(np.round(column[shown] / step) * step - column[shown]) <= 2 * least[shown], step, last)
    steps = np.maximum(least, last.min())
    steps[shown] = np.maximum(steps[shown], leading * (last / leading).min())
    return steps
