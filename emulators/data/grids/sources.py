"""Opening gridded files, lists and scenarios, and telling a grid from a table of runs."""

import glob
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd
import xarray as xr

from emulators.core.files import PathLike
from emulators.data.coordinates import LATITUDE, LONGITUDE
from emulators.data.grids.arrays import dataset_parts, place_variables, time_dims
from emulators.data.grids.parts import Origin, Part
from emulators.data.grids.places import CELL
from emulators.data.grids.tables import DATE, YEAR, table_parts
from emulators.data.grids.templates import expand, is_template
from emulators.data.io import reading_from
from emulators.data.io.formats import PARQUET, read_table
from emulators.data.io.netcdf import NETCDF, open_netcdf, within_valid_ranges
from emulators.data.io.table import MEMBER_KEYS, ROW_NAMES, Table, tidy
from emulators.data.names import named
from emulators.errors import DataError

GridSource: TypeAlias = (
    PathLike | pd.DataFrame | xr.Dataset | xr.DataArray | Sequence["GridSource"] | Mapping[str, "GridSource"]
)

ROWS_EXAMINED = 2**20
_KEYS = [key for key in MEMBER_KEYS if key != ROW_NAMES]


@dataclass(frozen=True)
class LongTable:
    """A table that stays on disk: Parquet, or NetCDF or Zarr variables along one dimension of rows."""

    names: list[str]
    rows: int
    batches: Callable[[int], Iterator[Table]]
    """Given the most rows in each."""


@dataclass(frozen=True, eq=False)
class Opened:
    """A source that is open for reading."""

    origin: Origin
    content: xr.Dataset | Table | LongTable

    def parts(self) -> list[Part]:
        content = self.content
        if isinstance(content, xr.Dataset):
            return dataset_parts(content, self.origin)
        if isinstance(content, LongTable):
            tables = list(content.batches(content.rows))
            content = replace(tables[0], frame=pd.concat([table.frame for table in tables], ignore_index=True))
        return table_parts(content, self.origin)


def open_sources(source: GridSource, stack: ExitStack) -> list[Opened]:
    """The files stay open until the stack closes."""
    opened: list[Opened] = []
    for scenario, item in _expanded(list(_flat(source, ""))):
        if isinstance(item, Path):
            origin, content = Origin(str(item), _stem(item), scenario), _open(item, stack)
        else:
            kind = "table" if isinstance(item, pd.DataFrame) else "dataset"
            number = 1 + sum(earlier.origin.scenario == scenario for earlier in opened)
            origin = Origin(f"{kind} {number}{f' of {scenario}' if scenario else ''}", f"{kind}{number}", scenario)
            content = replace(read_table(item), label=origin.label) if kind == "table" else item
        if isinstance(content, xr.Dataset):
            content = within_valid_ranges(content, origin.label)
            content = _long_dataset(content, origin.label) or content
        if isinstance(content, LongTable) and not content.rows:
            raise DataError(f"{origin.label} has no rows.")
        opened.append(Opened(origin, content))
    return opened


def has_cell_years(paths: Iterable[str]) -> bool:
    """Whether any file has places that repeat over time, and nothing that counts runs."""
    for path in paths:
        # The reader that follows reports any fault.
        with suppress(DataError), ExitStack() as stack:
            if any(_repeats(opened.content) for opened in open_sources(path, stack)):
                return True
    return False


def has_map(paths: Iterable[str]) -> bool:
    """Whether any file is NetCDF or Zarr over places and time, or over a map, and so is no table."""
    with ExitStack() as stack:
        arrays = (path for path in paths if Path(path).suffix.lower() in (*NETCDF, ".zarr"))
        contents = [opened.content for path in arrays for opened in open_sources(path, stack)]
        return any(isinstance(content, xr.Dataset) and len(_grid_dims(content)) > 1 for content in contents)


def _expanded(items: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """With the scenarios and files of the templates, before the other sources."""
    templates = [(scenario, item) for scenario, item in items if isinstance(item, str)]
    if inside := [item for scenario, item in templates if scenario]:
        raise DataError(f"{inside[0]} names its own scenarios. Put it in a list beside the mapping, not inside it.")
    files = expand([item for _, item in templates]) if templates else ()
    return [*files, *(pair for pair in items if not isinstance(pair[1], str))]


def _flat(source: Any, scenario: str) -> Iterator[tuple[str, Any]]:
    """Each item with its scenario. A file is a `Path`, and a template is text."""
    if isinstance(source, xr.DataArray) and source.name is not None:
        source = source.to_dataset()
    if isinstance(source, pd.DataFrame | xr.Dataset):
        yield scenario, source
    elif is_template(source):
        yield scenario, str(source)
    elif isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        matches = [] if os.path.lexists(path) else sorted(glob.glob(str(path)))  # noqa: PTH207
        yield from ((scenario, Path(match)) for match in matches or [str(path)])
    elif isinstance(source, Mapping) and source and not scenario:
        for name, item in source.items():
            yield from _flat(item, tidy(name))
    elif isinstance(source, Sequence) and not isinstance(source, bytes) and source:
        for item in source:
            yield from _flat(item, scenario)
    else:
        kind = f"{'an empty ' if isinstance(source, Sequence | Mapping) and not source else ''}{type(source).__name__}"
        raise DataError(f"Expected a path, a DataFrame or a Dataset, or a list or a mapping of scenarios, not {kind}.")


def _stem(path: Path) -> str:
    return tidy((Path(path.stem) if path.suffix.lower() == ".gz" else path).stem)


def _open(path: Path, stack: ExitStack) -> xr.Dataset | Table | LongTable:
    suffix = path.suffix.lower()
    if suffix in NETCDF:
        return stack.enter_context(open_netcdf(path))
    if suffix == ".zarr" or any(os.path.lexists(path / name) for name in ("zarr.json", ".zgroup")):
        if "zarr" not in xr.backends.list_engines():
            raise DataError(f"Reading {path} needs Zarr: pip install 'land-emulators[zarr]'.")
        return stack.enter_context(open_netcdf(path, "zarr", consolidated=False))
    if suffix in PARQUET or path.is_dir():
        return _parquet(path)
    return read_table(path, as_text=(*CELL, "scenario"))


def _parquet(path: Path) -> LongTable:
    """One file, or a folder of them, which may be partitioned as `scenario=ssp126/`."""
    import pyarrow as pa
    import pyarrow.dataset as ds
    import pyarrow.parquet as pq

    with reading_from(path):
        dataset = ds.dataset(path, format="parquet", partitioning="hive")
        rows = dataset.count_rows()

    def batches(most: int) -> Iterator[Table]:
        # A file at a time: a scanner reads ahead, by gigabytes.
        with reading_from(path):
            for fragment in dataset.get_fragments():
                shared = ds.get_partition_keys(fragment.partition_expression)
                with pq.ParquetFile(fragment.path, buffer_size=2**16, pre_buffer=False) as file:
                    for batch in file.iter_batches(most, use_threads=False):
                        frame = pa.Table.from_batches([batch]).to_pandas(split_blocks=True).assign(**shared)
                        yield replace(read_table(frame), label=str(path))

    return LongTable([tidy(name) for name in dataset.schema.names if not name.startswith("__index")], rows, batches)


def _long_dataset(dataset: xr.Dataset, label: str) -> LongTable | None:
    """If the dataset is a table: its rows have their own places and years, or have neither."""
    dims = {array.dims for array in dataset.data_vars.values() if array.ndim}
    if len(dims) != 1 or len(only := dims.pop()) != 1:
        return None
    placed = any(name and dataset[name].dims == only for name in place_variables(dataset))
    if placed != (only[0] in time_dims(dataset)):
        return None
    rows = dataset.sizes[only[0]]
    # A table's columns are known by their names alone.
    lon, lat, _ = place_variables(dataset)
    found = ((lon, LONGITUDE), (lat, LATITUDE), (time_dims(dataset).get(only[0]), (*DATE, *YEAR)))
    dataset = dataset.rename_vars(
        {name: usual[0] for name, usual in found if name and not named(dataset.variables, usual)}
    )

    def batches(most: int) -> Iterator[Table]:
        with reading_from(label):
            for start in range(0, rows, most):
                some = xr.decode_cf(dataset.isel({only[0]: slice(start, start + most)}), decode_timedelta=False)
                yield replace(read_table(some, along=[str(only[0])]), label=label)

    return LongTable([tidy(name) for name, array in dataset.variables.items() if array.dims == only], rows, batches)


def _repeats(content: xr.Dataset | Table | LongTable) -> bool:
    if isinstance(content, xr.Dataset):
        return bool(_grid_dims(content) & {dim for dim in time_dims(content) if content.sizes[dim] > 1})
    lon, lat, time = (named(content.names, usual) for usual in (LONGITUDE, LATITUDE, (*YEAR, *DATE)))
    if not (lon and lat and time) or named(content.names, _KEYS):
        return False
    table = next(content.batches(ROWS_EXAMINED)) if isinstance(content, LongTable) else content
    return bool(table.frame[[lon, lat, time]].drop_duplicates().duplicated([lon, lat]).any())


def _grid_dims(dataset: xr.Dataset) -> set[object]:
    """Those of the variables that lie over places and perhaps time. There are none if a dimension may count runs."""
    lon, lat, _ = place_variables(dataset)
    if lon is None or lat is None or named(dataset.dims, _KEYS):
        return set()
    space = {*dataset[lon].dims, *dataset[lat].dims}
    known = {*space, *time_dims(dataset), named(dataset.dims, ["scenario"]), named(dataset.dims, ["month"])}
    shapes = [{dim for dim, size in array.sizes.items() if size > 1 or dim in space} for array in dataset.values()]
    if not space or any(len(dims) == 1 and not dims <= known for dims in shapes):
        return set()
    return {dim for dims in shapes if space <= dims <= known for dim in dims}
