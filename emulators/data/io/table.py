"""`Table`, the one type that every source is read as: the grammar of its numbers, and which rows are totals."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from emulators.core.files import PathLike
from emulators.core.types import Floats, Mask
from emulators.data.coordinates import decoded, with_places
from emulators.data.io import reading_from
from emulators.data.names import named, refuse_repeats, respellings
from emulators.data.time_bounds import with_time_bounds
from emulators.errors import DataError, listing, unknown, warn

Source: TypeAlias = PathLike | pd.DataFrame | xr.Dataset | Mapping[str, Any]

ROW_NAMES = "row name"
"""What a first column with no heading is called: R's row names, or a pandas index."""
MEMBER_KEYS = ("member", "run", "member_id", "run_id", "realization", "id", ROW_NAMES)
RUN_DIMENSIONS = ("ens", "ensemble", "ensemble_member", "realisation", "members", "runs", "sample", "simulation")
"""What else files call the dimension of their runs."""
MISSING = r"(?i)|na|n/a|#n/a|<na>|[-+]?nan|null|none|missing|-|--|\*+"
NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eEdD][-+]?\d+)?"
"""A number as Fortran or Python reads it: `12`, `.5`, `1e-3`, `1.0D-3`."""
PRINTED = rf"(?:[-+]?\d*\.\d+[-+]\d{{3}}|{NUMBER}|[-+]?(?i:nan|inf(?:inity)?))"
"""A number as a program prints it. Fortran drops the letter from a three-digit exponent: `1.0-100`."""
TYPED = re.compile(PRINTED.replace(r"\.", "[.,]").replace("[-+]?", "[-+−]?"))
"""A number as a table may show it, which is also with a decimal comma or a typeset minus."""

_TOTALS = ("total", "totals", "sum", "somme", "summe", "gesamt", "suma")
_STATISTICS = ("total", "totals", "sum", "mean", "average", "sd", "std", "stdev", "median", "min", "max")
_FOOT = (
    *(*_TOTALS, *_STATISTICS, "avg", "moyenne", "mittelwert", "promedio", "count", "minimum", "maximum"),
    *("std dev", "st dev", "stddev", "standard deviation"),
)
"""A run could have the further names, so they mark a summary only at the foot of a table."""
_LONGEST_FOOT = 20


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
    over_years: bool = False
    """Whether it is a bare matrix, with a row of years in place of column names."""
    dim: str | None = None
    """The dataset's dimension along which the rows run."""

    @property
    def names(self) -> list[str]:
        return list(self.frame.columns)

    @property
    def rows(self) -> NDArray[np.intp]:
        """Each row's position in the source."""
        return np.arange(len(self.frame)) if self.taken is None else self.taken

    def column(self, name: str) -> pd.Series:
        if name in self.fields:
            raise DataError(
                f"{name!r} in {self.label} has dimensions ({', '.join(self.fields[name])}), but must be one "
                "number a run. Average over or select from its other dimensions first."
            )
        if name not in self.frame:
            raise DataError(f"{self.label}: {unknown('column', name, self.names)}")
        return self.frame[name]

    def variable(self, name: str) -> Hashable:
        """What the dataset calls a column or a field."""
        assert self.dataset is not None
        return next(key for key in self.dataset.variables if tidy(key) == name)

    def array(self, name: str) -> xr.DataArray:
        """A variable of the dataset, for all its rows. Dates in a file are decoded, as xarray would."""
        assert self.dataset is not None
        with reading_from(f"{name!r} from {self.label}"), self.dataset if self.on_disk else nullcontext():
            array = self.dataset[self.variable(name)].compute()
            runs = next(iter(self.fields.get(name, ())), None)
            array = with_time_bounds(with_places(array, self.dataset, runs), self.dataset)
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
        # Fortran's exponents: 1.0D-3 and 1.0-100.
        cells = cells.str.replace(r"(\d\.?)[dD]([-+]?\d+)$", r"\1e\2", regex=True)
        cells = cells.str.replace(r"(\.\d+)([-+]\d{3})$", r"\1e\2", regex=True)
        cells = self._with_decimal_points(name, cells)
        bad = pd.to_numeric(cells, errors="coerce").isna() & (cells != "nan")
        if bad.any():
            row = int(bad.argmax())
            raise DataError(
                f"Column {name!r} of {self.label} holds {column.iloc[row]!r} in data row {self.rows[row] + 1}, "
                "which is not a number. Write NA if the value is missing, or remove the row if it holds no data."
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

    def spelt_as(self, names: Iterable[str]) -> "Table":
        """With these names in place of any headings that differ from them only in case."""
        if not (new := respellings((*self.names, *self.fields), names)):
            return self

        def spelt(name: Any) -> Any:
            return new.get(name, name)

        dataset = self.dataset
        if self.dataset is not None:
            stored = {*self.dataset.variables, *self.dataset.dims}
            dataset = self.dataset.rename({key: new[tidy(key)] for key in stored if tidy(key) in new})
            dataset.set_close(self.dataset.close)
        return replace(
            self,
            frame=self.frame.rename(columns=new),
            units={spelt(name): units for name, units in self.units.items()},
            fields={spelt(name): tuple(map(spelt, dims)) for name, dims in self.fields.items()},
            cut_short={line: spelt(name) for line, name in self.cut_short.items()},
            counter=spelt(self.counter),
            dim=spelt(self.dim),
            dataset=dataset,
        )

    def take(self, rows: Mask) -> "Table":
        return replace(self, frame=self.frame[rows], taken=self.rows[rows])

    def with_counter(self) -> "Table":
        """Row names that are all whole numbers only count the rows."""
        counts = ROW_NAMES in self.frame and all(label.isdigit() for label in self.text(ROW_NAMES))
        return replace(self, counter=ROW_NAMES) if counts else self

    def labels(self, column: str) -> list[str]:
        """A row with no name gets one by which a message can point at it."""
        return [name or f"data row {row + 1}" for row, name in zip(self.rows.tolist(), self.text(column), strict=True)]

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
        return named(self.names, MEMBER_KEYS)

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
            warn(f"Ignored {listing(unused)} in {self.label}. The headings that count are {listing(allowed, 30)}.")
        return replace(self, frame=self.frame.set_axis(names, axis=1))


def tidy(name: object) -> str:
    """A name in Unicode's normal form C, with no outer spaces: macOS and Windows store accents differently."""
    return unicodedata.normalize("NFC", str(name)).strip()


def names_statistic(name: str) -> bool:
    """Whether a row of this name holds a summary statistic wherever it stands, as `Total` or `Ensemble mean` does."""
    return _bare(name) in _STATISTICS


def without_summary(table: Table, but: str | None = None, *, of_runs: bool = True) -> Table:
    """A text table without its totals: a foot that is named so, and any row with no name among named rows.

    Args:
        table: Its rows are named by `but`, by a usual column, or else by the first.
        but: A column in which the caller itself looks for the names of statistics.
        of_runs: Whether the rows are runs. If not, one may be called `mean` or `sd`, and only a total starts a foot.
    """
    key = but or (table.member_key() if of_runs else named(table.names, ["name"]))
    table = without_foot(table, key, _FOOT if of_runs else _TOTALS, leave_statistics=bool(but))
    names = _row_names(table, key)
    has_name = (names != "").to_numpy()
    if has_name.all() or 2 * has_name.sum() <= len(names):
        return table
    if not key and (is_number(names[has_name].iloc[0]) or not names[has_name].is_unique):
        return table  # The first column holds values.
    rows = listing(table.rows[~has_name] + 1)
    warn(f"Left out data row {rows} of {table.label}, with no {names.name}. If it is data, name it.")
    return table.take(has_name).with_counter()


def without_foot(
    table: Table, key: str | None = None, openers: Collection[str] = _FOOT, *, leave_statistics: bool = False
) -> Table:
    """A text table up to the first row that one of the `openers` names, if only summaries and notes lie below it."""
    names = _row_names(table, key)
    start = len(names)
    for row in range(len(names) - 1, max(0, len(names) - _LONGEST_FOOT), -1):
        word = _bare(names.iloc[row])
        if word in openers and (names == names.iloc[row]).sum() == 1:
            start = row
        elif word and word not in _FOOT and not word.endswith("%") and table.frame.iloc[row].count() > 1:
            break
    foot = [name for name in names.iloc[start:] if name]
    if not foot or (leave_statistics and all(map(names_statistic, foot))):
        return table
    warn(f"Left out the foot of {table.label} ({listing(foot)}), as totals. If it is data, move it higher.")
    return table.take(np.arange(len(names)) < start).with_counter()


def without_dashes(table: Table) -> Table:
    """A text table without a first row of dashes, which is a row of units for quantities that have none."""
    first = table.frame.iloc[:1].stack().dropna() if table.from_text else pd.Series()
    if len(first) < 2 or not (first.astype(str).str.strip() == "-").all():
        return table
    return replace(table, frame=table.frame.iloc[1:].reset_index(drop=True), taken=table.rows[1:])


def _row_names(table: Table, key: str | None) -> pd.Series:
    """There are none in a column of numbers, or in a source that people do not add rows to by hand."""
    cells = table.column(key or table.names[0]) if table.from_text else pd.Series(dtype=float)
    return pd.Series(dtype=str) if pd.api.types.is_numeric_dtype(cells) else cells.fillna("").astype(str).str.strip()


def _bare(name: str) -> str:
    """`Grand total:` is `total`."""
    return re.sub(r"^(grand|overall|ensemble|multi-?model) |\.| ?:$", "", name.lower())


def thousands(mark: str) -> str:
    """The pattern of a whole number with this mark between its thousands."""
    return rf"[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+"


def is_number(cell: str) -> bool:
    """Whether a cell holds a number, with a decimal point or a decimal comma."""
    return TYPED.fullmatch(cell) is not None


def as_number(literal: str) -> float:
    """The value of a `NUMBER`."""
    return float(literal.lower().replace("d", "e"))
