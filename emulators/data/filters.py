"""Row filters such as `wave == 0 and f0_io > 0.8`, and how many runs each stage of them leaves."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from emulators.data.io.sources import read_table
from emulators.data.io.table import Source, Table, tidy
from emulators.data.observations import Observations, Observed, as_observations
from emulators.errors import DataError

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: np.isin,
    ast.NotIn: lambda values, options: ~np.isin(values, options),
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.float_power,
    ast.Mod: np.mod,
    ast.USub: np.negative,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Not: np.logical_not,
}
_SYMBOLS = {"&": " and ", "|": " or ", "~": " not "}
_PIECES = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|&&?|\|\|?|~""")


def words_in(condition: str) -> list[str]:
    """Whatever may be a column's name. Those columns must be read as text, in case they are compared with text."""
    return [word.strip("`") for word in re.findall(r"`[^`]*`|\w+", condition)]


def rows_meeting(table: Table, condition: str, *, or_none: bool = False) -> NDArray[np.bool_]:
    """A column is text where it is compared with quoted text, and numbers elsewhere."""
    quoted: dict[str, str] = {}

    def to_python(piece: re.Match[str]) -> str:
        if piece[0][0] == "`":
            quoted[f"_column{len(quoted)}_"] = piece[0].strip("`")
            return list(quoted)[-1]
        return _SYMBOLS.get(piece[0][0], piece[0])

    def truth(node: ast.expr) -> Any:
        values = np.asarray(value(node))
        if not np.isin(values[values == values], (0, 1)).all():
            raise DataError(f"In the condition {condition!r}, {ast.unparse(node)} is not true or false for each row.")
        return values == 1

    def value(node: ast.expr, as_text: bool = False) -> Any:
        match node:
            case ast.Constant(str(text)):
                return tidy(text)
            case ast.Constant(int(number) | float(number)) if not as_text:
                return float(number)
            case ast.Name(name) if name.lower() in ("true", "false") and name not in table.names:
                return float(name.lower() == "true")
            case ast.Name(name):
                name = quoted.get(name, name)
                return np.array(table.text(name)) if as_text else table.numbers(name)
            case ast.List(items) | ast.Tuple(items):
                return [value(item, as_text) for item in items]
            case ast.BoolOp(join, parts):
                return reduce(_OPERATORS[type(join)], map(truth, parts))
            case ast.UnaryOp(sign, part):
                return _OPERATORS[type(sign)](truth(part) if isinstance(sign, ast.Not) else value(part))
            case ast.BinOp(left, sign, right):
                return _OPERATORS[type(sign)](value(left), value(right))
            case ast.Compare(first, tests, others):
                as_text = any(isinstance(getattr(inner, "value", None), str) for inner in ast.walk(node))
                pairs = pairwise(value(side, as_text) for side in (first, *others))
                return reduce(
                    np.logical_and, (_OPERATORS[type(t)](*pair) for t, pair in zip(tests, pairs, strict=True))
                )
        raise SyntaxError

    try:
        with np.errstate(all="ignore"):
            verdicts = truth(ast.parse(_PIECES.sub(to_python, condition).strip(), mode="eval").body)
    except (SyntaxError, KeyError, TypeError, ValueError) as error:
        raise DataError(
            f"Cannot understand the condition {condition!r}. Write comparisons of columns, such as: "
            "wave == 0 and (npp > 1 or site in ['a', 'b'])."
        ) from error
    if not (or_none or verdicts.any()):
        raise DataError(f"No row of {table.label} meets the condition {condition!r}.")
    return np.broadcast_to(verdicts, len(table.frame))


def count_runs(source: Source, stages: Mapping[str, str], limits: Observations | Observed | None = None) -> xr.Dataset:
    """Count the rows of a table, failed runs included, that meet each condition.

    Args:
        source: A path, DataFrame or Dataset.
        stages: A condition for each stage, by name. One that starts with `and` narrows the stage before it.
        limits: If given, each stage's runs whose outputs are within all these limits are counted too.
    """
    if not isinstance(stages, Mapping) or not stages or not all(isinstance(one, str) for one in stages.values()):
        raise DataError("Give the stages as conditions by name, such as {first: wave == 0, alive: and npp > 1}.")
    table = read_table(source, [word for condition in stages.values() for word in words_in(condition)])
    chosen, before = [], np.ones(len(table.frame), dtype=bool)
    for condition in map(str.strip, stages.values()):
        narrows = condition.startswith("and ")
        before = rows_meeting(table, condition.removeprefix("and "), or_none=True) & (before if narrows else True)
        chosen.append(before)
    counts = {"runs": ("stage", np.sum(chosen, axis=1))}
    if limits is not None:
        limits = as_observations(limits)
        counts["within_limits"] = ("stage", np.sum(chosen & limits.within(table.matrix(limits.names)), axis=1))
    coords = {"stage": list(map(str, stages)), "condition": ("stage", list(stages.values()))}
    return xr.Dataset(counts, coords, {"section": "learned", "kind": "stages"})
