"""Opening the user's files, lists and scenarios, without yet reading what is large."""

import glob
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd
import xarray as xr

from emulators.data.sources import NETCDF, PARQUET, open_netcdf, read_table
from emulators.data.table import Table, tidy
from emulators.data.valid_ranges import within_valid_ranges
from emulators.errors import DataError
from emulators.files import PathLike
from emulators.grids.arrays import dataset_parts, place_variables, time_variables
from emulators.grids.parts import Origin, Part
from emulators.grids.places import CELL
from emulators.grids.tables import table_parts

GridSource: TypeAlias = (
    PathLike | pd.DataFrame | xr.Dataset | xr.DataArray | Sequence["GridSource"] | Mapping[str, "GridSource"]
)


@dataclass(frozen=True)
class LongTable:
    """A table that stays on disk: Parquet, or NetCDF or Zarr variables along one dimension of rows."""

    names: list[str]
    rows: int
    batches: Callable[[int], Iterator[Table]]
    """Given the most rows in each."""


@dataclass(frozen=True)
class Opened:
    origin: Origin
    content: xr.Dataset | Table | LongTable

    def parts(self) -> list[Part]:
        content = self.content
        if isinstance(content, xr.Dataset):
            return dataset_parts(content, self.origin)
        if isinstance(content, LongTable):
            tables = list(content.batches(content.rows))
            content = replace(tables[0], frame=pd.concat([one.frame for one in tables], ignore_index=True))
        return table_parts(content, self.origin)


def open_sources(source: GridSource, stack: ExitStack) -> list[Opened]:
    """The files stay open until the stack closes."""
    opened: list[Opened] = []
    for scenario, item in _flat(source, ""):
        if isinstance(item, Path):
            origin, content = Origin(str(item), _stem(item), scenario), _open(item, stack)
        else:
            kind = "table" if isinstance(item, pd.DataFrame) else "dataset"
            number = 1 + sum(one.origin.scenario == scenario for one in opened)
            origin = Origin(f"{kind} {number}{f' of {scenario}' if scenario else ''}", f"{kind}{number}", scenario)
            content = replace(read_table(item), label=origin.label) if kind == "table" else item
        if isinstance(content, xr.Dataset):
            content = within_valid_ranges(content, origin.label)
            content = _long_dataset(content, origin.label) or content
        if isinstance(content, LongTable) and not content.rows:
            raise DataError(f"{origin.label} has no rows.")
        opened.append(Opened(origin, content))
    return opened


def _flat(source: Any, scenario: str) -> Iterator[tuple[str, Any]]:
    if isinstance(source, xr.DataArray) and source.name is not None:
        source = source.to_dataset()
    if isinstance(source, pd.DataFrame | xr.Dataset):
        yield scenario, source
    elif isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        matches = [] if os.path.lexists(path) else sorted(glob.glob(str(path)))  # noqa: PTH207
        yield from ((scenario, Path(one)) for one in matches or [str(path)])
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


@contextmanager
def _reading(label: object) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError, KeyError) as error:
        cause = "No such file or directory" if isinstance(error, FileNotFoundError) else str(error).rstrip(".")
        raise DataError(f"Cannot read {label}: {cause}.") from error


def _open(path: Path, stack: ExitStack) -> xr.Dataset | Table | LongTable:
    suffix = path.suffix.lower()
    if suffix in NETCDF:
        return stack.enter_context(open_netcdf(path))
    if suffix == ".zarr" or any(os.path.lexists(path / name) for name in ("zarr.json", ".zgroup")):
        if "zarr" not in xr.backends.list_engines():
            raise DataError(f"Reading {path} needs Zarr: pip install 'land-emulators[zarr]'.")
        with _reading(path):
            options: dict[str, Any] = {"decode_times": False, "decode_timedelta": False, "consolidated": False}
            return stack.enter_context(xr.open_dataset(path, engine="zarr", cache=False, **options))
    if suffix in PARQUET or path.is_dir():
        return _parquet(path)
    return read_table(path, as_text=(*CELL, "scenario"))


def _parquet(path: Path) -> LongTable:
    """One file, or a folder of them, which may be partitioned as `scenario=ssp126/`."""
    import pyarrow as pa
    import pyarrow.dataset as ds
    import pyarrow.parquet as pq

    with _reading(path):
        dataset = ds.dataset(path, format="parquet", partitioning="hive")
        rows = dataset.count_rows()

    def batches(most: int) -> Iterator[Table]:
        # A file at a time: a scanner reads ahead, by gigabytes.
        with _reading(path):
            for fragment in dataset.get_fragments():
                shared = ds.get_partition_keys(fragment.partition_expression)
                with pq.ParquetFile(fragment.path, buffer_size=2**16, pre_buffer=False) as file:
                    for batch in file.iter_batches(most, use_threads=False):
                        frame = pa.Table.from_batches([batch]).to_pandas(split_blocks=True).assign(**shared)
                        yield replace(read_table(frame), label=str(path))

    return LongTable([tidy(name) for name in dataset.schema.names if not name.startswith("__index")], rows, batches)


def _long_dataset(dataset: xr.Dataset, label: str) -> LongTable | None:
    """If the dataset is a table: its rows have their own places and years, or have neither."""
    dims = {one.dims for one in dataset.data_vars.values() if one.ndim}
    if len(dims) != 1 or len(only := dims.pop()) != 1:
        return None
    placed = any(name and dataset[name].dims == only for name in place_variables(dataset))
    if placed != (only[0] in time_variables(dataset)):
        return None
    rows = dataset.sizes[only[0]]

    def batches(most: int) -> Iterator[Table]:
        with _reading(label):
            for start in range(0, rows, most):
                some = xr.decode_cf(dataset.isel({only[0]: slice(start, start + most)}), decode_timedelta=False)
                yield replace(read_table(some, along=[str(only[0])]), label=label)

    return LongTable([tidy(name) for name, one in dataset.variables.items() if one.dims == only], rows, batches)
