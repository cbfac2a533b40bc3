"""Rows of totals and means that a spreadsheet's user has put under a table."""

import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from emulators.data.table import Table
from emulators.data.text import ROW_NAMES
from emulators.errors import DataError, listing, warn

_STATISTICS = {
    **dict.fromkeys(("total", "totals", "sum"), "sum"),
    **dict.fromkeys(("mean", "average"), "mean"),
    **dict.fromkeys(("sd", "std", "stdev"), "std"),
    **{word: word for word in ("median", "min", "max")},
}
_POSSIBLE = {
    **dict.fromkeys(("somme", "summe", "gesamt", "suma"), "sum"),
    **dict.fromkeys(("avg", "moyenne", "mittelwert", "promedio"), "mean"),
    **dict.fromkeys(("std dev", "st dev", "stddev", "standard deviation"), "std"),
    **{"minimum": "min", "maximum": "max", "count": "count", "25%": "", "50%": "median", "75%": ""},
}
"""A run could have these names, so only its numbers can show that it is a summary."""
_SUMMARY = re.compile(r"(?:(?:grand|overall|ensemble|multi-?model) )?(.+?) ?:?")
_COLUMNS_EXAMINED = 50
_MOST_ROWS = 12
_FEWEST_ABOVE_UNNAMED = 5


def statistic(name: str) -> str | None:
    """What a row of this name would hold, as pandas calls it."""
    return _STATISTICS.get(_bare(name))


def _bare(name: str) -> str:
    return found[1] if (found := _SUMMARY.fullmatch(name.lower().replace(".", ""))) else ""


def without_summary(table: Table, but: str | None = None) -> Table:
    """A name alone proves nothing, since a parameter may be called `mean`: the row's numbers must bear it out.

    Args:
        but: A column whose names the caller checks itself.
    """
    if not table.from_text:
        return table
    frame, kinds = table.frame.iloc[:, :_COLUMNS_EXAMINED], _STATISTICS | _POSSIBLE
    end = len(frame)
    while end > max(1, len(frame) - _MOST_ROWS) and _is_footnote(frame.iloc[end - 1], kinds):
        end -= 1
    frame = frame.iloc[:end]
    names: list[str] = []
    while end > 1 and len(names) < _MOST_ROWS:
        if not (found := [word for word in _words(frame.iloc[end - 1]) if _bare(word) in kinds]):
            break
        names, end = [found[0], *names], end - 1
    if names and but in table.names and all(map(statistic, table.text(but)[end : len(frame)])):
        return table
    if names:
        numbers = _numbers(table, frame, end)
        above, rows = numbers.iloc[:end], numbers.iloc[end:].to_numpy()
        proven = [_is_statistic(row, above, kinds[_bare(name)]) for row, name in zip(rows, names, strict=True)]
        if not any(proven):
            return table
        end, names = end + proven.index(True), names[proven.index(True) :]
    else:
        end -= 1
        if (
            end < _FEWEST_ABOVE_UNNAMED
            or _words(frame.iloc[-1])
            or not _ends_in_sums(_numbers(table, frame.iloc[:, :8], end))
        ):
            return table
    warn(
        f"Left out the foot of {table.label} ({listing(names) or 'totals with no name'}), which sums up the rows "
        "above. If it is data, move it higher."
    )
    return replace(table, frame=table.frame.iloc[:end]).with_counter()


def _words(row: pd.Series) -> list[str]:
    return [cell.strip() for cell in row if isinstance(cell, str) and re.match(r"\s*([^\W\d]|\d+%)", cell)]


def _is_footnote(row: pd.Series, kinds: Collection[str]) -> bool:
    return len(row) > 2 and row.count() == 1 and any(_bare(word) not in kinds for word in _words(row))


def _numbers(table: Table, frame: pd.DataFrame, end: int) -> pd.DataFrame:
    """The columns that hold numbers, apart from any name in the foot."""
    columns = {}
    for name, cells in frame.drop(columns=ROW_NAMES, errors="ignore").items():
        worded = [row for row in cells.index[end:] if _words(cells[[row]])]
        try:
            columns[name] = replace(table, frame=cells.mask(cells.index.isin(worded)).to_frame()).numbers(name)
        except DataError:
            continue
    return pd.DataFrame(columns, index=frame.index).replace([np.inf, -np.inf], np.nan)


def _is_statistic(row: np.ndarray, above: pd.DataFrame, kind: str) -> bool:
    """In most of its cells. One that only repeats a constant column shows nothing either way."""
    if not kind or (kind != "sum" and len(above) < 3):  # The middle one of three cases is often their mean.
        return False
    telling = ~np.isnan(row) & ~(above == row).all().to_numpy()
    if not telling.any():
        return kind == "sum" and not above.empty and (len(above) == 1 or not np.isfinite(row).any())
    agrees = np.isclose(row, above.agg(kind).to_numpy(dtype=float), rtol=0.01, atol=0)
    return bool(agrees[telling].mean() > 0.5)


def _ends_in_sums(numbers: pd.DataFrame) -> bool:
    """Every cell must agree. Zeros under a balanced design, or ones under single switches, show nothing."""
    above, row = numbers.iloc[:-1], numbers.iloc[-1].dropna()
    above = above[row.index]
    telling = (above.min() < above.max()) & (row != 0) & (above.fillna(0).ne(0).sum() > 2)
    return bool(telling.sum() > 1 and np.isclose(row, above.sum(), rtol=1e-3, atol=0).all())
