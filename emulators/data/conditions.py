"""Filtering rows by a condition such as `wave == 0 and f0_io < 1`."""

import ast
import re
from contextlib import suppress

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from emulators.data.table import Table
from emulators.errors import DataError

_ALLOWED = (
    *(
        ast.Expression,
        ast.BoolOp,
        ast.BinOp,
        ast.UnaryOp,
        ast.Compare,
        ast.Name,
        ast.Constant,
        ast.List,
        ast.Tuple,
    ),
    *(ast.boolop, ast.operator, ast.unaryop, ast.cmpop, ast.Load),
)


def rows_meeting(table: Table, condition: str) -> NDArray[np.bool_]:
    """Evaluate comparisons of columns. Names with spaces go in backticks. Nothing can be called."""
    quoted = re.findall(r"`([^`]*)`", condition)
    help_text = "Write comparisons of columns, such as: wave == 0 and (npp > 1 or site in ['a', 'b'])."
    try:
        nodes = list(ast.walk(ast.parse(re.sub(r"`[^`]*`", "0", condition).strip(), mode="eval")))
    except SyntaxError:
        nodes = []
    if not nodes or not all(isinstance(node, _ALLOWED) for node in nodes):
        raise DataError(f"Cannot understand the condition {condition!r}. {help_text}")
    columns = {}
    for name in [*quoted, *(node.id for node in nodes if isinstance(node, ast.Name))]:
        columns[name] = table.text(name)
        with suppress(DataError):
            columns[name] = table.numbers(name)  # type: ignore[assignment]
    try:
        verdicts = pd.DataFrame(columns).eval(condition.strip(), engine="python", local_dict={}, global_dict={})
    except (TypeError, ValueError, NotImplementedError) as error:
        raise DataError(f"Cannot apply the condition {condition!r}: {error}.") from error
    if not isinstance(verdicts, pd.Series) or not pd.api.types.is_bool_dtype(verdicts):
        raise DataError(f"The condition {condition!r} is not true or false for each row. {help_text}")
    if not verdicts.any():
        raise DataError(f"No row of {table.label} meets the condition {condition!r}.")
    return verdicts.to_numpy(dtype=bool)
