"""The grammar of conditions such as `wave == 0 and npp > 1`. Nothing in one is ever run as code."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from functools import lru_cache, reduce
from itertools import pairwise
from keyword import iskeyword
from typing import Any

import numpy as np

from emulators.data.io.table import tidy
from emulators.errors import DataError

# Python's own operators serve arrays and tensors alike.
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda values, options: _is_in(values, options),
    ast.NotIn: lambda values, options: ~_is_in(values, options),
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.Not: operator.invert,
}
_MARGINS: dict[type, Callable[..., Any]] = {
    **dict.fromkeys((ast.Lt, ast.LtE), lambda left, right: right - left),
    **dict.fromkeys((ast.Gt, ast.GtE), operator.sub),
    **{
        test: lambda *sides, test=test: np.where(_OPERATORS[test](*sides), 1e6, -1e6)
        for test in (ast.Eq, ast.NotEq, ast.In, ast.NotIn)
    },
    **{ast.And: np.minimum, ast.Or: np.maximum, ast.Not: operator.neg},
}
"""In place of true and false: by how much a condition holds or fails. An equality has no slope to follow."""
_SYMBOLS = {"&": " and ", "|": " or ", "~": " not "}
_TEXT = r"""'[^']*'|"[^"]*\""""
QUOTED_NAME = r"`[^`]*`|\w+(?:\[\w+=[^\]]*\])+"
"""A name in backticks, or one such as `slatop[pft=3]`."""
_PIECES = re.compile(rf"{_TEXT}|({QUOTED_NAME})|&&?|\|\|?|~")
_WORDS = re.compile(rf"{_TEXT}|({QUOTED_NAME}|\w+)")


def evaluate(condition: str, column: Callable[[str, bool], Any], example: str, margin: bool = False) -> Any:
    """Whether each row meets a condition; or the `margin` by which it does, which is negative where it does not.

    `column(name, as_text)` gives an array or a tensor. It is asked for text where it is compared with quoted text.
    `example` shows the user how to write a condition that can be understood.
    """

    operators = _OPERATORS | _MARGINS if margin else _OPERATORS

    def truth(node: ast.expr) -> Any:
        values = value(node)
        if margin:
            return values
        if isinstance(values, np.ndarray | np.generic | list | str):
            values = np.asarray(values)
            if not np.isin(values[values == values], (0, 1)).all():
                raise DataError(
                    f"In the condition {condition!r}, {ast.unparse(node)} is not true or false for each row."
                )
        return values == 1

    def value(node: ast.expr, as_text: bool = False) -> Any:
        match node:
            case ast.Constant(str(text)):
                return tidy(text)
            case ast.Constant(int(number) | float(number)) if not as_text:
                return np.float64(number)
            case ast.Name(name):
                return column(name, as_text)
            case ast.List(items) | ast.Tuple(items):
                return [value(item, as_text) for item in items]
            case ast.BoolOp(join, parts):
                return reduce(operators[type(join)], map(truth, parts))
            case ast.UnaryOp(sign, part):
                return operators[type(sign)](truth(part) if isinstance(sign, ast.Not) else value(part))
            case ast.BinOp(left, sign, right):
                return operators[type(sign)](value(left), value(right))
            case ast.Compare(first, tests, others):
                as_text = any(isinstance(getattr(inner, "value", None), str) for inner in ast.walk(node))
                pairs = pairwise(value(side, as_text) for side in (first, *others))
                return reduce(
                    operators[ast.And], (operators[type(t)](*pair) for t, pair in zip(tests, pairs, strict=True))
                )
        raise SyntaxError

    try:
        with np.errstate(all="ignore"):
            return truth(parsed(condition))
    except (SyntaxError, KeyError, TypeError, ValueError) as error:
        raise DataError(f"Cannot understand the condition {condition!r}. Write {example}.") from error


@lru_cache(1024)
def parsed(condition: str) -> ast.expr:
    """Its syntax tree, in which every name is as the user wrote it. Callers share it, and must not change it."""
    quoted: dict[str, str] = {}

    def to_python(piece: re.Match[str]) -> str:
        if piece[1]:
            quoted[f"_column{len(quoted)}_"] = piece[1].strip("`")
            return list(quoted)[-1]
        return _SYMBOLS.get(piece[0][0], piece[0])

    tree = ast.parse(_PIECES.sub(to_python, condition).strip(), mode="eval").body
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = quoted.get(node.id, node.id)
    return tree


def words_in(condition: str) -> list[str]:
    """Whatever may be a column's name. Those columns must be read as text, in case they are compared with text."""
    return [word.strip("`") for word in re.findall(rf"{QUOTED_NAME}|\w+", condition)]


def substituted(condition: str, new: Mapping[str, str]) -> str:
    """A condition with other text in place of some names."""
    return _WORDS.sub(lambda word: new.get((word[1] or "").strip("`"), word[0]), condition)


def written(name: str) -> str:
    """A name as a condition must spell it."""
    return name if re.fullmatch(rf"[^\W\d]\w*|{QUOTED_NAME}", name) and not iskeyword(name) else f"`{name}`"


def _is_in(values: Any, options: Any) -> Any:
    if isinstance(values, np.ndarray | np.generic | str):
        return np.isin(values, options)
    return reduce(operator.or_, (values == option for option in options))
