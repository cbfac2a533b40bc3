"""Rows of totals and means that a spreadsheet's user has put under a table."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from emulators.data.table import Table
from emulators.errors import DataError, listing, warn

_STATISTICS = {
    **dict.fromkeys(("total", "totals", "sum"), "sum"),
    **dict.fromkeys(("mean", "average"), "mean"),
    **dict.fromkeys(("sd", "std", "stdev"), "std"),
    **{word: word for word in ("median", "min", "max")},
}
_SUMMARY = re.compile(rf"(?i)(?:(?:grand|overall|ensemble|multi-?model) )?({'|'.join(_STATISTICS)}) ?:?")
_COLUMNS_EXAMINED = 50
_MOST_ROWS = 12
_FEWEST_ABOVE_UNNAMED = 5


def statistic(name: str) -> str | None:
    """What a row of this name would hold, as pandas calls it."""
    return _STATISTICS[found[1].lower()] if (found := _SUMMARY.fullmatch(name)) else None


def without_summary(table: Table, but: str | None = None) -> Table:
    """A name alone proves nothing, since a parameter may be called `mean`: the row's numbers must bear it out.

    Args:
        but: A column whose names the caller checks itself.
    """
    if not table.from_text:
        return table
    frame, end = table.frame.iloc[:, :_COLUMNS_EXAMINED], len(table.frame)
    names: list[str] = []
    while end > 1 and len(names) < _MOST_ROWS and (name := next(filter(statistic, _words(frame.iloc[end - 1])), None)):
        names, end = [name, *names], end - 1
    if names and but in table.names and statistic(table.text(but)[-1]):
        return table
    if not names:
        if end <= _FEWEST_ABOVE_UNNAMED or _words(frame.iloc[-1]):
            return table
        frame, end = frame.iloc[:, :8], end - 1
    numbers = _numbers(table, list(frame), end)
    above, rows = numbers.iloc[:end], numbers.iloc[end:].to_numpy()
    if names:
        proven = [_is_statistic(row, above, str(statistic(name)), 0.01) for row, name in zip(rows, names, strict=True)]
        if not any(proven):
            return table
        end, names = end + proven.index(True), names[proven.index(True) :]
    elif (np.isfinite(rows[0]) & (above.min() < above.max())).sum() < 2 or not _is_statistic(
        rows[0], above, "sum", 1e-3
    ):
        return table
    warn(
        f"Left out the foot of {table.label} ({listing(names) or 'totals with no name'}), which sums up the rows "
        "above. If it is data, move it higher."
    )
    return replace(table, frame=table.frame.iloc[:end]).with_counter()


def _words(row: pd.Series) -> list[str]:
    return [cell.strip() for cell in row if isinstance(cell, str) and re.match(r"\s*[^\W\d]", cell)]


def _numbers(table: Table, names: list[str], end: int) -> pd.DataFrame:
    """The columns that hold numbers, apart from any name in the foot."""
    columns = {}
    for name in names:
        cells = table.frame[name]
        worded = [row for row in cells.index[end:] if _words(cells[[row]])]
        try:
            columns[name] = replace(table, frame=cells.mask(cells.index.isin(worded)).to_frame()).numbers(name)
        except DataError:
            continue
    return pd.DataFrame(columns, index=table.frame.index).replace([np.inf, -np.inf], np.nan)


def _is_statistic(row: np.ndarray, above: pd.DataFrame, kind: str, tolerance: float) -> bool:
    """In most of its cells. One that only repeats a constant column shows nothing either way."""
    telling = ~np.isnan(row) & ~(above == row).all().to_numpy()
    if not telling.any():
        return kind == "sum" and not above.empty and (len(above) == 1 or not np.isfinite(row).any())
    agrees = np.isclose(row, above.agg(kind).to_numpy(dtype=float), rtol=tolerance, atol=0)
    return bool(agrees[telling].mean() > 0.5)
