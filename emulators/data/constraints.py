"""Constraints between parameters, such as `t_low < t_upp` or `f1 + f2 + f3 == 1`."""

import ast
import math
import re
from collections.abc import Iterable, Mapping
from itertools import pairwise, product
from typing import Any, NamedTuple

from emulators.data.conditions import QUOTED_NAME, evaluate, parsed, substituted, written
from emulators.errors import DataError

EXAMPLE = "comparisons of parameters, such as t_low < t_upp or f1 + f2 + f3 == 1"
TOLERANCE = 1e-6
"""An equation holds to within this share of the size of its terms, which allows for float32."""
ROUNDING = 1e-12
SEPARATOR = ";"
_LONE_EQUALS = re.compile(rf"{QUOTED_NAME}|(?<![<>=!])(=)(?![<>=])")
_SIGNS = {ast.Lt: ("<", 1), ast.LtE: ("<=", 1), ast.Eq: ("==", 1), ast.Gt: ("<", -1), ast.GtE: ("<=", -1)}

Bounds = Mapping[str, tuple[float, float]]


class LinearConstraint(NamedTuple):
    """A linear constraint: Σ weight × parameter is `<`, `<=` or `==` the limit."""

    weights: dict[str, float]
    sign: str = "=="
    limit: float = 0.0

    def plus(self, factor: float, other: "LinearConstraint") -> "LinearConstraint":
        """Its sum with a multiple of another, which has the stricter of their signs."""
        sums = {n: self.weights.get(n, 0) + factor * other.weights.get(n, 0) for n in self.weights | other.weights}
        weights = {name: w for name, w in sums.items() if abs(w) > ROUNDING * abs(self.weights.get(name, 0))}
        return LinearConstraint(weights, min(self.sign, other.sign), self.limit + factor * other.limit)

    def holds(self, columns: Mapping[str, Any]) -> Any:
        terms = [weight * columns[name] for name, weight in self.weights.items()]
        excess, size = sum(terms) - self.limit, sum(map(abs, terms))
        if self.sign == "==":
            return abs(excess) <= TOLERANCE * size
        return excess < 0 if self.sign == "<" else excess <= ROUNDING * size

    def corner(self, bounds: Bounds, greatest: bool = False) -> dict[str, float]:
        """The point of a box at which the sum is least, or greatest."""
        return {name: bounds[name][(weight > 0) == greatest] for name, weight in self.weights.items()}

    def room(self, bounds: Bounds, greatest: bool = False) -> float:
        """How far the sum can move from that corner before it is at the limit."""
        gap = self.limit - sum(self.weights[name] * value for name, value in self.corner(bounds, greatest).items())
        return -gap if greatest else gap

    def can_hold(self, bounds: Bounds) -> bool:
        sides = (False, True) if self.sign == "==" else (False,)
        return all(self.room(bounds, side) > 0 or self.holds(self.corner(bounds, side)) for side in sides)

    def always_holds(self, bounds: Bounds) -> bool:
        return all(self.holds(self.corner(bounds, side)) for side in (False, True))

    def range_of(
        self, name: str, others: Mapping[str, float], lower: float, upper: float, whole: bool
    ) -> tuple[float, float]:
        """What it leaves of one parameter's range, given the `others`. A switch takes only `whole` numbers."""
        if not (weight := self.weights.get(name)):
            return lower, upper
        edge = (self.limit - sum(w * others[other] for other, w in self.weights.items() if other != name)) / weight
        if self.sign == "==":
            return (min(max(edge, lower), upper),) * 2
        edge = math.nextafter(edge, -weight * math.inf) if self.sign == "<" else edge
        if weight > 0:
            return lower, min(upper, math.floor(edge) if whole else edge)
        return max(lower, math.ceil(edge) if whole else edge), upper

    def __str__(self) -> str:
        terms = (f"{w:.15g} * ".removeprefix("1 * ") + written(name) for name, w in self.weights.items())
        return f"{' + '.join(terms) or 0} {self.sign} {self.limit:.15g}".replace("-1 * ", "-").replace("+ -", "- ")


class Constraint:
    """A condition on some parameters. `rows` has its comparisons, if it is linear, and is otherwise empty."""

    def __init__(self, text: str):
        self.text = text
        try:
            tree = parsed(text)
            if any(isinstance(node, ast.Call) for node in ast.walk(tree)):
                raise SyntaxError
        except (SyntaxError, ValueError) as error:
            raise DataError(f"Cannot understand the constraint {text!r}. Write {EXAMPLE}.") from error
        names = sorted((node.col_offset, node.id) for node in ast.walk(tree) if isinstance(node, ast.Name))
        self.names = list(dict.fromkeys(name for _, name in names))
        try:
            self.rows = comparisons(tree)
        except (TypeError, KeyError, ZeroDivisionError):
            self.rows = []

    def holds(self, columns: Mapping[str, Any]) -> Any:
        """For each row of the named arrays or tensors."""
        if not self.rows:
            return evaluate(self.text, lambda name, as_text: columns[name], EXAMPLE)
        verdict = self.rows[0].holds(columns)
        for row in self.rows[1:]:
            verdict = verdict & row.holds(columns)
        return verdict

    def margins(self, point: Mapping[str, Any]) -> list[float]:
        """By how much one point meets each of its inequalities."""
        if not self.rows:
            return [float(evaluate(self.text, lambda name, as_text: point[name], EXAMPLE, margin=True))]
        inequalities = (row for row in self.rows if row.sign != "==")
        return [row.limit - sum(w * point[name] for name, w in row.weights.items()) for row in inequalities]


def listed_constraints(given: object) -> list[str]:
    """From one text or several, any of which may hold more than one."""
    texts: list[Any] = [given] if isinstance(given, str) else list(given) if isinstance(given, Iterable) else [given]
    if given is not None and (isinstance(given, Mapping) or not all(isinstance(text, str) for text in texts)):
        raise DataError(f"Give constraints as a list of text: {EXAMPLE}; not {given!r}.")
    parts = (part.strip() for text in texts if text for part in text.split(SEPARATOR))
    return [_LONE_EQUALS.sub(lambda found: "==" if found[1] else found[0], part) for part in parts if part]


def connected(constraints: Iterable[Constraint], free: Iterable[str]) -> list[list[Constraint]]:
    """The constraints in groups, such that no two groups share a `free` parameter."""
    groups: list[tuple[set[str], list[Constraint]]] = []
    free = set(free)
    for constraint in constraints:
        names, members = free.intersection(constraint.names), [constraint]
        for group in [group for group in groups if group[0] & names]:
            groups.remove(group)
            names, members = names | group[0], group[1] + members
        groups.append((names, members))
    return [members for _, members in groups]


def without(constraints: list[Constraint], name: str, bounds: Bounds) -> list[Constraint]:
    """What constraints still require of the other parameters once one is left out: Fourier-Motzkin elimination."""
    own = [constraint for constraint in constraints if name in constraint.names]
    lower, upper = bounds[name]
    if lower == upper:
        valued = (Constraint(substituted(constraint.text, {name: f"({lower!r})"})) for constraint in constraints)
        return [constraint for constraint in valued if constraint.names]
    if curved := [constraint.text for constraint in own if not constraint.rows]:
        raise DataError(f"The constraint {curved[0]!r} needs {name!r}. Keep that parameter, or drop the constraint.")
    rows = [row for constraint in own for row in constraint.rows]
    rows += [LinearConstraint({name: -1}, "<=", -lower), LinearConstraint({name: 1}, "<=", upper)]
    kept, rows = [row for row in rows if name not in row.weights], [row for row in rows if name in row.weights]
    pairs = product((row for row in rows if row.weights[name] > 0), (row for row in rows if row.weights[name] < 0))
    equations = [row for row in rows if row.sign == "=="]
    for first, second in product(rows, equations[-1:]) if equations else pairs:
        kept.append(first.plus(-first.weights[name] / second.weights[name], second))
    texts = dict.fromkeys(str(row) for row in kept if row.weights and not row.always_holds(bounds))
    return [constraint for constraint in constraints if constraint not in own] + [*map(Constraint, texts)]


def comparisons(node: ast.expr) -> list[LinearConstraint]:
    """Each as left less right. What is not linear raises a TypeError, and another test a KeyError."""
    match node:
        case ast.BoolOp(ast.And(), parts):
            return [row for part in parts for row in comparisons(part)]
        case ast.Compare(first, tests, others):
            rows = []
            for test, (left, right) in zip(tests, pairwise(map(_sum, (first, *others))), strict=True):
                sign, factor = _SIGNS[type(test)]
                rows.append(LinearConstraint({}, sign).plus(factor, left.plus(-1, right)))
            return rows
    raise TypeError


def _sum(node: ast.expr) -> LinearConstraint:
    """An expression as Σ weight × parameter − limit. Any other raises a TypeError."""
    match node:
        case ast.Constant(int(number) | float(number)):
            return LinearConstraint({}, limit=-float(number))
        case ast.Name(name):
            return LinearConstraint({name: 1.0})
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, part):
            return LinearConstraint({}).plus(1 if isinstance(sign, ast.UAdd) else -1, _sum(part))
        case ast.BinOp(left, ast.Add() | ast.Sub() as sign, right):
            return _sum(left).plus(1 if isinstance(sign, ast.Add) else -1, _sum(right))
        case ast.BinOp(left, ast.Mult(), right):
            factor, other = sorted((_sum(left), _sum(right)), key=lambda side: len(side.weights))
            if not factor.weights:
                return LinearConstraint({}).plus(-factor.limit, other)
        case ast.BinOp(left, ast.Div(), right) if not _sum(right).weights:
            return LinearConstraint({}).plus(-1 / _sum(right).limit, _sum(left))
    raise TypeError
