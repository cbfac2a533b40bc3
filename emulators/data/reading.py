"""`read`: from tables and fields, joined by their member key, to a checked `Ensemble`; and rows to predict at."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from os import PathLike
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from emulators.core.types import Floats, Mask
from emulators.data.alignment import aligned
from emulators.data.areas import area_weights
from emulators.data.categories import (
    Categories,
    as_words,
    found_categories,
    holds_words,
    input_matrix,
    points_table,
    spelt,
)
from emulators.data.checks import check_with_fields, shared_names
from emulators.data.conditions import words_in
from emulators.data.ensemble import LARGE_TABLE, Ensemble, Finding, OtherRuns, describe, row_noun
from emulators.data.fields import Field, Weight, Weights, on_grid
from emulators.data.io import reading_from
from emulators.data.io.formats import read_table
from emulators.data.io.table import Source, Table, tidy, without_dashes, without_summary
from emulators.data.joining import in_design_order, join, run_keys, spelt_alike, with_series
from emulators.data.names import Names, by_name, names_in, select
from emulators.data.periods import Periods, with_period_means
from emulators.data.selection import rows_meeting
from emulators.data.space import Space, SpaceLike, as_space, warn_of_breaches
from emulators.errors import DataError, check_type, counted, listing, warn

Rows: TypeAlias = Source | Ensemble | pd.Series | xr.DataArray | ArrayLike


def read(
    source: Source | Sequence[Source],
    inputs: Names | None = None,
    outputs: Names | None = None,
    space: SpaceLike | None = None,
    *,
    key: str | None = None,
    where: str | None = None,
    collapsed: str | None = None,
    units: Mapping[str, str] | None = None,
    keep_extremes: bool = False,
    weights: Weights = None,
    periods: Periods | None = None,
    first_run: int | None = None,
) -> Ensemble:
    """Read an ensemble of simulator runs from tables or NetCDF files, and check it.

    Failed runs, fill values and blow-ups are left out. One warning lists them, and says why.

    Args:
        source: A path, DataFrame or Dataset; or a list of them, put together by the member key.
            Beside a design, a bare matrix with the years in its first row and a run in each other is one output.
        inputs: Names, patterns (`k_*`), ranges (`first:last`) or exclusions (`!name`).
            By default, the parameters of `space`. A heading that differs only in case takes the name given here.
            A column of text, with no number in it, holds unordered categories.
        outputs: Likewise. Patterns pass over the inputs and the key.
            A NetCDF variable with dimensions besides that of the runs is a field.
        space: The parameters' ranges. By default, the range of the runs.
        key: The column or dimension that names each run. `member`, `run` and `id` are found unasked.
        where: A condition that rows must meet, such as `"wave == 0"`.
        collapsed: A condition, such as `"npp < 1"`, met by runs that finished but are of no use. Like failed runs,
            they are left out of the fit, and tell a history match where the simulator goes wrong.
        units: Units by name or pattern, for sources that do not carry their own.
        keep_extremes: Keep finite values however far out they lie.
        weights: How much each cell of a field counts: `"area"`, the name of a variable, or an array;
            or these by field name. By default, all count the same.
        periods: Turn each time series `NAME` into outputs `NAME_LABEL`, as `period_means` does:
            `{"modern": "1995-2014", "anom": "1995-2014 minus 1850-1869"}`.
        first_run: For a NetCDF file whose runs have no names: the position, from 0, of the design's first run.
            The others follow in the design's order, and any before it are passed over.

    Returns:
        The runs that passed the checks. Its `left_out` names the others.

    Raises:
        DataError: If a source cannot be read, a name matches no column, a cell is not a number, or no run is usable.

    Example:
        >>> table = {"member": ["p", "q", "r"], "a": [0.1, 0.5, 0.9], "npp": [40, 55, 61], "wave": [0, 0, 1]}
        >>> data = em.read(table, inputs=["a"], outputs=["npp"], where="wave == 0")
        >>> data.members, data.y.tolist()
        (['p', 'q'], [[40.0], [55.0]])
    """
    space = None if space is None else as_space(space)
    runs = read_unchecked(source, inputs, outputs, space, key, where, units, weights, periods, collapsed, first_run)
    return runs.checked(space, keep_extremes).with_seen_categories()


class Unchecked(NamedTuple):
    """Runs before quality control: every row that meets the user's condition, failed runs included."""

    source: str
    """As messages name it."""
    members: np.ndarray
    inputs: list[str]
    outputs: list[str]
    x: Floats
    y: Floats
    units: Mapping[str, str]
    fields: Mapping[str, Field]
    filtered: int = 0
    named: bool = False
    """Whether the members are the user's names, and not the numbers of rows."""
    collapsed: Mask | None = None
    labels: Mapping[str, np.ndarray] = {}
    categories: Categories = MappingProxyType({})

    def space_of(self, x: Floats, space: Space | None) -> Space:
        """The given space, checked against these of the rows; or else the one that they span."""
        if space is None:
            return Space.spanning(self.inputs, x, self.units, self.categories)
        return matched_space(space, self.inputs, x, row_noun(self.labels))

    def checked(self, space: Space | None, keep_extremes: bool, found: Sequence[Finding] = ()) -> Ensemble:
        """The rows that pass the checks. One warning lists the others, after any that were `found` wanting earlier."""
        source, members, inputs, outputs, x, y, units, fields, *_ = self
        # A grid has one row for each cell and year, so none repeats another, whatever values they share.
        noun, identity = row_noun(self.labels), np.arange(len(x))[:, None] if self.labels else None
        checked = check_with_fields(
            members.tolist(), inputs, outputs, x, y, keep_extremes, fields, self.collapsed, identity
        )
        keep, y, others = checked.keep, checked.y, None
        # The rows of a grid are no design, so where they fail says nothing of any parameter.
        if not self.labels and len(x) <= LARGE_TABLE and (bad := ~keep & (checked.status != "")).any():
            others = OtherRuns(members[bad].tolist(), x[bad], y[bad], checked.status[bad], checked.extreme)
        kept = members[keep].tolist()
        findings = [*found, *checked.findings, *(shared_names(kept) if self.named else ())]
        if not keep.any():
            raise DataError(" ".join([f"There is no usable {noun} in {source}.", *describe(findings, noun)]))
        x, y = np.ascontiguousarray(x[keep]), np.ascontiguousarray(y[keep])
        space = self.space_of(x, space)
        units = {name: units[name] for name in outputs if name in units}
        labels = {name: values[keep] for name, values in self.labels.items()}
        ensemble = Ensemble(
            space, outputs, kept, x, y, units, findings, self.filtered, labels, fields=checked.fields, others=others
        )
        if notes := ensemble.notes():
            warn("\n".join(notes))
        return ensemble


def read_unchecked(
    source: Source | Sequence[Source],
    inputs: Names | None,
    outputs: Names | None,
    space: Space | None,
    key: str | None = None,
    where: str | None = None,
    units: Mapping[str, str] | None = None,
    weights: Weights = None,
    periods: Periods | None = None,
    collapsed: str | None = None,
    first_run: int | None = None,
) -> Unchecked:
    """As `read`, short of the checks."""
    space, inputs, outputs = requested(space, inputs, outputs)
    key = check_type("key", "" if key is None else key, str)
    where = check_type("where", "" if where is None else where, str)
    collapsed = check_type("collapsed", "" if collapsed is None else collapsed, str)
    sources = source if isinstance(source, list | tuple) else [source]
    words = words_in(f"{where} {collapsed}")
    along = [key, *inputs, *outputs]
    series = [_without_period(item, periods) for item in outputs]
    tables = [
        read_table(item, as_text=[key, *words, *(space.categories if space else ())], along=along, or_years=True)
        for item in sources
    ]
    tables = spelt_alike(tables, names_in([*inputs, *outputs, *series]), key)
    tables = [without_summary(table, but=key if key in table.names else table.member_key()) for table in tables]
    tables = with_series(tables if first_run is None else in_design_order(tables, first_run, key), series, key)
    if periods is not None:
        wanted = [*(["*"] if outputs[0].startswith("!") else outputs), *inputs, *words]
        tables, renamed = with_period_means(tables, periods, wanted, along)
        outputs = [name for item in outputs for name in _with_periods(item, renamed)]
        if isinstance(units, Mapping):
            units = {name: unit for item, unit in units.items() for name in _with_periods(str(item), renamed)}
    table = tables[0] if len(tables) == 1 else join(tables, key)
    given_key, key = key, key or table.member_key()
    available = [name for name in (*table.names, *table.fields) if name != key or name in inputs]
    input_names, output_names = chosen_columns(inputs, outputs, available)
    table.refuse_short_lines((key, *input_names))

    total = len(table.frame)
    if where:
        table = table.take(rows_meeting(table, where))
    members = np.array(table.labels(key) if key else list(map(str, table.frame.index)), dtype=object)
    categories = space.spelt_as(input_names).categories if space else _categories_in(table, input_names)
    x = input_matrix(table, input_names, categories)
    y, fields = gather_outputs(output_names, tables, table, given_key, weights)
    all_units = table.units | by_name(units, available, "column")
    named = key not in (None, table.counter)
    met = rows_meeting(table, collapsed, or_none=True) if collapsed else None
    filtered = total - len(members)
    runs = Unchecked(table.label, members, input_names, output_names, x, y, all_units, fields, filtered, named, met)
    return runs._replace(categories=categories)


def _categories_in(table: Table, names: Sequence[str]) -> Categories:
    """Those of each column of text."""
    texts = (name for name in names if holds_words(table.column(name)))
    found = {name: found_categories(name, set(as_words(table.column(name).to_numpy()))) for name in texts}
    for name in (name for name, own in found.items() if len(own) == len(table.frame) > 2):
        raise DataError(
            f"The input {name!r} holds another text in each row of {table.label}, such as {found[name][0]!r}, so it is "
            "neither numbers nor categories. Correct it, or leave it out."
        )
    return found


def as_matrix(rows: Rows, space: Space | Sequence[str]) -> tuple[Floats, pd.Index]:
    """An array of shape (rows, inputs), and the rows' labels. Labelled columns are matched by name.

    Categories become their positions in the space. Inputs that are given only by name hold numbers.
    """
    space = space if isinstance(space, Space) else Space(dict.fromkeys(space, (0, 0)))
    inputs, categories = space.names, space.categories
    if isinstance(rows, Ensemble):
        return rows.inputs_in(space), pd.Index(rows.members)
    if isinstance(rows, xr.DataArray) and "categories" in rows.coords and "input" in rows.dims:
        rows = points_table(rows.expand_dims("row") if rows.ndim == 1 else rows.transpose(..., "input"))
    if isinstance(rows, xr.DataArray):
        named = [dim for dim, index in rows.indexes.items() if index.isin(inputs).any()]
        rows = rows.transpose(..., named[0]).to_pandas() if named and rows.ndim <= 2 else rows.to_numpy()
    if isinstance(rows, pd.Series):
        rows = rows.to_frame() if rows.name in inputs else rows.to_frame().T.infer_objects()
    if isinstance(rows, xr.Dataset) and not rows.sizes:
        rows = rows.expand_dims("row").reset_coords()
    if isinstance(rows, list) and rows and isinstance(rows[0], Mapping):
        rows = pd.DataFrame(rows)
    if categories and isinstance(rows, list | tuple | np.ndarray):
        rows = _array_as_table(rows, space)
    if isinstance(rows, str | PathLike | pd.DataFrame | xr.Dataset | Mapping):
        table = without_summary(without_dashes(read_table(rows, categories, inputs).spelt_as(inputs)))
        table.refuse_short_lines(inputs)
        key = table.member_key() if isinstance(rows, str | PathLike) else None
        return input_matrix(table, inputs, categories), pd.Index(table.text(key)) if key else table.frame.index
    try:
        array = rows.detach().cpu().numpy() if hasattr(rows, "detach") else rows
        x = np.ma.asarray(array, dtype=np.float64).filled(np.nan)
    except (TypeError, ValueError) as error:
        raise DataError(f"The rows are not an array of numbers: {error}.") from error
    x = _two_dimensional(x, inputs)
    for name, own in categories.items():
        column = x[:, inputs.index(name)]
        if len(bad := column[~np.isin(column, np.arange(len(own))) & ~np.isnan(column)]):
            codes = listing((f"{i} for {text}" for i, text in enumerate(own)), 30)
            raise DataError(f"{name!r} has no category at position {bad[0]:g}. An array holds {codes}.")
    return x, pd.RangeIndex(len(x))


def _array_as_table(rows: Any, space: Space) -> Any:
    """An array with words in it is a table with no headings. One of numbers holds positions, and stays as it is."""
    if np.asarray(rows).dtype.kind in "OUS":
        return pd.DataFrame(_two_dimensional(np.array(rows, dtype=object), space.names), columns=space.names)
    for name, own in space.categories.items():
        if (options := spelt(own)).dtype != object and (options != np.arange(len(own))).any():
            raise DataError(
                f"An array does not say whether it holds the options of {name!r} ({listing(own)}) or their positions. "
                "Give a table of the options, or a tensor of the positions."
            )
    return rows


def _two_dimensional(x: np.ndarray, inputs: Sequence[str]) -> np.ndarray:
    if x.ndim == 1:
        x = x[:, None] if len(inputs) == 1 else x[None, :]
    if x.ndim != 2 or x.shape[1] != len(inputs):
        raise DataError(
            f"An array of rows needs one column for each of {listing(inputs)} ({len(inputs)} in all), "
            f"but this one has shape {x.shape}."
        )
    return x


def requested(
    space: SpaceLike | None, inputs: Names | None, outputs: Names | None
) -> tuple[Space | None, list[str], list[str]]:
    """The inputs are by default the parameters of the space."""
    given = None if space is None else as_space(space)
    if inputs is None and given:
        inputs = given.names
    return given, listed_names("inputs", inputs), listed_names("outputs", outputs)


def listed_names(what: str, names: Names | None) -> list[str]:
    """Names as a list, which must not be empty."""
    listed = [names] if isinstance(names, str) else list(names) if isinstance(names, Iterable) else []
    if not listed:
        raise DataError(f"Name the {what} in a list{', or give a space' if what == 'inputs' else ''}.")
    return list(map(tidy, listed))


def chosen_columns(inputs: list[str], outputs: list[str], available: list[str]) -> tuple[list[str], list[str]]:
    """Expand the patterns. Only a wildcard that also finds other columns may pass over an input."""
    input_names = select(inputs, available, "column")
    taken, known = set(input_names), set(available)
    for item in outputs:
        if item in known or not item.startswith("!"):
            matches = {item} if item in known else set(select(item, available, "column"))
            if (both := matches & taken) and (both == matches or not {"*", "?"} & set(item)):
                raise DataError(f"A column cannot be both an input and an output: {listing(sorted(both))}.")
    output_names = [name for name in select(outputs, available, "column") if name not in taken]
    if not input_names or not output_names:
        raise DataError(f"The patterns leave no {'output' if input_names else 'input'}.")
    return input_names, output_names


def matched_space(space: Space, names: list[str], x: np.ndarray, noun: str = "run") -> Space:
    """The parameters that are inputs, checked against the runs."""
    space = space.spelt_as(names).select(names)
    for parameter, column in zip(space, x.T, strict=True):
        if parameter.scale == "log" and (column <= 0).any():
            raise DataError(f"Parameter {parameter.name!r} has a log scale, but a {noun} sets it to {column.min():g}.")
    slack = 0.01 * (space.upper - space.lower)
    outside = (x < space.lower - slack) | (x > space.upper + slack)
    if outside.any():
        warn(
            f"Kept {counted(int(outside.any(axis=1).sum()), noun)} outside the bounds given for "
            f"{listing(np.array(names)[outside.any(axis=0)])}. Check that both use the same units."
        )
    warn_of_breaches(space, x, noun)
    return space


def _with_periods(item: str, renamed: Mapping[str, list[str]]) -> list[str]:
    """The name of a time series stands for all its periods."""
    sign = "!" if item.startswith("!") else ""
    return [sign + name for name in renamed.get(item.removeprefix("!"), [item.removeprefix("!")])]


def _without_period(item: str, periods: Periods | None) -> str:
    """The time series that `npp_anom` is made from."""
    ends = [f"_{label}" for label in periods if item.endswith(f"_{label}")] if isinstance(periods, Mapping) else []
    return item.removesuffix(max(ends, key=len, default=""))


def gather_outputs(
    names: Sequence[str], tables: Sequence[Table], chosen: Table, key: str, weights: Weights
) -> tuple[Floats, dict[str, Field]]:
    """The columns of these outputs for the rows of `chosen`, which is the tables joined and filtered."""
    wanted = [name for name in names if name in chosen.fields]
    if weights is not None and not wanted:
        raise DataError("Weights are for the cells of a field, and every output here is one number a run.")
    if not wanted:
        return chosen.matrix(names), {}
    each = by_name(weights, wanted, "field") if isinstance(weights, Mapping) else dict.fromkeys(wanted, weights)
    fields, values = {}, {}
    for name in wanted:
        grid, values[name] = _gather(name, tables, chosen, key)
        weight = each.get(name)
        # One setting for all the fields passes over a time series among maps.
        lacks_area = isinstance(weights, str) and weights == "area" and _areas(name, tables) is None
        if lacks_area and any(_areas(output, tables) is not None for output in wanted):
            weight = None
        fields[name] = Field(grid.copy(data=cell_weights(name, grid, weight, tables, values[name])))
    _refuse_clashes(fields, names)
    return np.hstack([values[name] if name in fields else chosen.matrix([name]) for name in names]), fields


def _gather(name: str, tables: Sequence[Table], chosen: Table, key: str) -> tuple[xr.DataArray, Floats]:
    grid, values = None, np.empty(0)
    for table in (table for table in tables if name in table.fields):
        array = table.array(name)
        if array.dtype.kind not in "biuf" or not array.size:
            raise DataError(f"{name!r} in {table.label} must hold numbers, in at least one cell.")
        own = array.dims[0]
        array = array.reset_index([dim for dim in array.dims if isinstance(array.indexes.get(dim), pd.MultiIndex)])
        array = array.drop_vars([label for label, coord in array.coords.items() if own in coord.dims or not coord.ndim])
        if grid is None:
            grid = array.isel({own: 0}).astype(float)
            # Others, such as valid_range, need not hold for a prediction or its sd.
            grid.attrs = {key: str(array.attrs[key]) for key in ("long_name", "standard_name") if key in array.attrs}
            values = np.full((len(chosen.frame), grid.size), np.nan)
        else:
            array = aligned(array, grid, f"{name!r} in {table.label}", "the earlier file", keep=own, whole=True)
        rows = chosen.rows if len(tables) == 1 else pd.Index(run_keys(table, key)).get_indexer(chosen.frame.index)
        new, earlier = array.to_numpy().reshape(len(array), -1)[rows[rows >= 0]], values[rows >= 0]
        if (np.abs(new - earlier) > 0).any():
            raise DataError(f"{table.label} and an earlier file give different values of {name} for the same member.")
        values[rows >= 0] = np.where(np.isnan(earlier), new, earlier)
    assert grid is not None
    return grid, values


def _areas(name: str, tables: Sequence[Table]) -> xr.DataArray | None:
    """By what the first file that has the field says of its cells."""
    for table in tables:
        if table.dataset is not None and name in table.fields:
            with reading_from(table.label), table.dataset if table.on_disk else nullcontext():
                return area_weights(table.dataset, table.variable(name), table.fields[name][0])
    return None


def cell_weights(name: str, grid: xr.DataArray, weight: Weight, tables: Sequence[Table], values: Floats) -> Floats:
    """Each cell's weight: 1, its area, or that of a named variable or an array."""
    if weight is None:
        return np.ones(grid.shape)
    if isinstance(weight, str):
        weight = _named_weights(name, grid, weight, tables)
    weights = on_grid(weight, grid, f"The weights of {name!r}")
    used = weights.ravel()[~np.isnan(values).all(axis=0)]
    if len(used) and not (np.isfinite(used).all() and used.min() >= 0 and used.max() > 0):
        raise DataError(f"The weights of {name!r} must be finite and not negative wherever it has values, nor all 0.")
    return np.nan_to_num(weights)


def _named_weights(name: str, grid: xr.DataArray, weight: str, tables: Sequence[Table]) -> xr.DataArray:
    holder = next((table for table in tables if table.dataset is not None and weight in table.dataset.variables), None)
    if weight == "area" and (holder is None or name in holder.fields):
        areas = _areas(name, tables) if tables else area_weights(grid.to_dataset(name=name), name)
        if areas is not None:
            return areas
    if holder is not None:
        return holder.array(weight)
    if weight != "area":
        raise DataError(f"There is no variable {weight!r} to weight {name!r} by. Name one, or give 'area' or an array.")
    raise DataError(
        f"Area weights need a latitude in degrees, but {name!r} has only {listing(grid.coords or grid.dims)}."
    )


def _refuse_clashes(fields: Mapping[str, Field], outputs: Sequence[str]) -> None:
    """One Dataset holds all the predictions, so each name must mean one thing."""
    try:
        together = xr.merge([field.grid.rename(name) for name, field in fields.items()], join="exact", compat="equals")
    except ValueError as error:
        raise DataError(
            f"The fields {listing(fields)} give different values to a coordinate of the same name. Rename it in one."
        ) from error
    if taken := [name for name in outputs if name in together.coords or name in together.dims]:
        raise DataError(f"{taken[0]!r} names both an output and a coordinate of a field. Rename one.")
