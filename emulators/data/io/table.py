"""One table type for every source: how its cells become numbers or names, and which rows are totals."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from emulators.core.files import PathLike
from emulators.core.types import Floats, Mask
from emulators.data.alignment import decoded
from emulators.data.names import refuse_repeats
from emulators.errors import DataError, listing, unknown, warn

Source: TypeAlias = PathLike | pd.DataFrame | xr.Dataset | Mapping[str, Any]

ROW_NAMES = "row name"
"""What a first column with no heading is called: R's row names, or a pandas index."""
MEMBER_KEYS = ("member", "run", "member_id", "run_id", "realization", "id", ROW_NAMES)
MISSING = r"(?i)|na|n/a|#n/a|<na>|[-+]?nan|null|none|missing|-|--|\*+"


@dataclass(frozen=True)
class Table:
    """Columns as they were stored. They become numbers only when asked for, so other columns may hold anything."""

    frame: pd.DataFrame
    label: str
    units: dict[str, str] = field(default_factory=dict)
    fields: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """NetCDF variables that are not one number a row, with their dimensions. That of the rows comes first."""
    decimal_comma: bool = False
    cut_short: dict[str, str] = field(default_factory=dict)
    """Each line of text that has too few cells, and the last column that it reaches."""
    counter: str | None = None
    """A column that only counts the rows, and so cannot be trusted to name the runs."""
    dataset: xr.Dataset | None = None
    """Where the fields are. Those of a file are read only when asked for."""
    on_disk: bool = False
    taken: NDArray[np.intp] | None = None
    """If these are only some of the source's rows, their positions in it."""
    from_text: bool = False
    """Whether it is a text file or a sheet, where people add rows by hand."""

    @property
    def names(self) -> list[str]:
        return list(self.frame.columns)

    def column(self, name: str) -> pd.Series:
        if name in self.fields:
            raise DataError(
                f"{name!r} in {self.label} has dimensions ({', '.join(self.fields[name])}), but must be one "
                "number a run. Average over or select from its other dimensions first."
            )
        if name not in self.frame:
            raise DataError(f"{self.label}: {unknown('column', name, self.names)}")
        return self.frame[name]

    def array(self, name: str) -> xr.DataArray:
        """A variable of the dataset, for all its rows. Dates in a file are decoded, as xarray would."""
        assert self.dataset is not None
        try:
            with self.dataset if self.on_disk else nullcontext():
                array = self.dataset[next(key for key in self.dataset.variables if tidy(key) == name)].compute()
        except (OSError, RuntimeError) as error:
            raise DataError(f"Cannot read {name!r} from {self.label}: {error}.") from error
        array = array.transpose(*self.fields.get(name, ()))
        return decoded(array) if self.on_disk else array

    def text(self, name: str) -> list[str]:
        return [tidy(cell) for cell in self.column(name).astype("string").fillna("")]

    def matrix(self, names: Sequence[str]) -> Floats:
        """The named columns as an array of shape (rows, names)."""
        values = np.empty((len(self.frame), len(names)), order="F")
        for i, name in enumerate(names):
            values[:, i] = self.numbers(name)
        return values

    def numbers(self, name: str) -> Floats:
        """One column as floats, NaN where a value is missing."""
        column = self.column(name)
        if pd.api.types.is_numeric_dtype(column):
            return column.to_numpy(dtype=np.float64, na_value=np.nan)
        cells = column.astype("string").fillna("").str.strip().str.replace("−", "-")
        cells = cells.mask(cells.str.fullmatch(MISSING), "nan")
        cells = cells.str.replace(r"(?i)^\.?true\.?$", "1", regex=True)
        cells = cells.str.replace(r"(?i)^\.?false\.?$", "0", regex=True)
        # Fortran writes 1.0D-3, and drops the letter from three-digit exponents: 1.0-100.
        cells = cells.str.replace(r"(\d\.?)[dD]([-+]?\d+)$", r"\1e\2", regex=True)
        cells = cells.str.replace(r"(\.\d+)([-+]\d{3})$", r"\1e\2", regex=True)
        cells = self._with_decimal_points(name, cells)
        bad = pd.to_numeric(cells, errors="coerce").isna() & (cells != "nan")
        if bad.any():
            row = int(bad.argmax())
            raise DataError(
                f"Column {name!r} of {self.label} holds {column.iloc[row]!r} in data row {row + 1}, which is "
                "not a number. Write NA if the value is missing, or remove the row if it holds no data."
            )
        return cells.to_numpy(dtype=object).astype(np.float64)

    def _with_decimal_points(self, name: str, cells: pd.Series) -> pd.Series:
        """Refuse the other mark where it could separate thousands, or where one column has both."""
        usual, other = ",." if self.decimal_comma else ".,"
        odd = cells[cells.str.contains(other, regex=False)]
        if len(odd) and (odd.str.fullmatch(thousands(other)).all() or cells.str.contains(usual, regex=False).any()):
            raise DataError(
                f"Column {name!r} of {self.label} holds {odd.iloc[0]!r}, where {other!r} could mark decimals "
                "or thousands. Save it with one decimal mark and no thousands separators."
            )
        return cells.str.replace(",", ".")

    def refuse_short_lines(self, may_end_at: Collection[str | None] = ()) -> None:
        """A line that stops with its inputs is a failed run. One that stops later may have lost any cell."""
        for line, last in self.cut_short.items():
            if last not in may_end_at:
                raise DataError(
                    f"{line} has too few cells, so its values may be under the wrong headings. "
                    "Is the file still being written?"
                )

    def take(self, rows: Mask) -> "Table":
        taken = np.flatnonzero(rows) if self.taken is None else self.taken[rows]
        return replace(self, frame=self.frame[rows], taken=taken)

    def with_counter(self) -> "Table":
        """Row names that are all whole numbers only count the rows."""
        counts = ROW_NAMES in self.frame and all(label.isdigit() for label in self.text(ROW_NAMES))
        return replace(self, counter=ROW_NAMES) if counts else self

    def labels(self, column: str) -> list[str]:
        """A row with no name gets one by which a message can point at it."""
        rows = range(len(self.frame)) if self.taken is None else self.taken.tolist()
        return [name or f"data row {row + 1}" for row, name in zip(rows, self.text(column), strict=True)]

    def row_names(self, column: str) -> list[str]:
        """A column in which every row must have a name."""
        names = self.text(column)
        if "" in names:
            row = names.index("")
            place = f"Data row {row + 1} of {self.label}" + (f", below {names[row - 1]!r}," if row else "")
            raise DataError(f"{place} has no {column}. Fill it in, or remove the row.")
        return names

    def member_key(self) -> str | None:
        """The column that names each run, if one has a usual name."""
        folded = {name.casefold(): name for name in self.names}
        return next((folded[key] for key in MEMBER_KEYS if key in folded), None)

    def with_columns(self, allowed: Sequence[str]) -> "Table":
        """For tables with fixed headings: ignore their case, catch a misspelt one, and name any that go unused."""
        names = [name.casefold() for name in self.names]
        if "name" not in names and not self.counter:
            names = ["name" if name == ROW_NAMES else name for name in names]
        absent = tuple(name for name in allowed if name not in names)
        unused = [name for name in names if name not in (*allowed, ROW_NAMES, self.counter)]
        for name in unused:
            if name.startswith(absent) or difflib.get_close_matches(name, absent, cutoff=0.75):
                raise DataError(f"{self.label}: {unknown('heading', name, allowed)}")
        refuse_repeats(names, f"The headings of {self.label}")
        if unused:
            warn(f"Ignored {listing(unused)} in {self.label}. The headings that count are {listing(allowed)}.")
        return replace(self, frame=self.frame.set_axis(names, axis=1))


def tidy(name: object) -> str:
    """One spelling for text that looks the same: macOS and Windows store accents differently."""
    return unicodedata.normalize("NFC", str(name)).strip()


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


def thousands(mark: str) -> str:
    """The pattern of a whole number with this mark between its thousands."""
    return rf"[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+"


NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eEdD][-+]?\d+)?"


def as_number(literal: str) -> float:
    return float(literal.lower().replace("d", "e"))
