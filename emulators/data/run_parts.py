"""A run whose output is split over several files in time, as WRF and JULES write it."""

import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import xarray as xr

from emulators.data.run_files import FailedRun, RunFile, Shape, opened
from emulators.errors import DataError, listing


class Header(NamedTuple):
    shapes: tuple[Shape, ...]
    grid: int
    stamps: tuple[str, ...]
    clock: str

    @classmethod
    def of(cls, file: RunFile, variables: Sequence[str], where: str) -> "Header":
        if lacking := [name for name in variables if name not in file.numeric]:
            raise FailedRun("failed, with a variable missing", listing(lacking) + where)
        return cls(tuple(map(file.shape, variables)), file.grid(variables), file.stamps, file.clock)


class Run(NamedTuple):
    header: Header
    """With the times of all the files."""
    parts: dict[Path, int]
    """The files in the order of time, and how many of each one's times count, from its first."""

    def time_axis(self) -> xr.Variable:
        axes = []
        for path, kept in self.parts.items():
            with opened(path) as file:
                axes.append(file.times[1][:kept])
        # A run to 2300 passes the last date that NumPy holds.
        if calendar := next((axis.dt.calendar for axis in axes if axis.dtype == object), None):
            axes = [axis.convert_calendar(calendar, use_cftime=True) if axis.dtype != object else axis for axis in axes]
        return xr.Variable.concat([axis["time"].variable.to_base_variable() for axis in axes], "time")


def joined(member: str, headers: dict[Path, Header]) -> Run:
    """After a restart, a file may begin with the last times of the one before. The later file then counts."""

    def refuse(one: Path, other: Path, fault: str) -> DataError:
        return DataError(
            f"Member {member} has more than one file, but {one} and {other} {fault}, so they are not parts of one "
            "series. Narrow the pattern to one domain or output profile."
        )

    paths = sorted(headers, key=lambda path: [_moment(stamp) for stamp in headers[path].stamps[:1]])
    parts = {path: len(headers[path].stamps) for path in paths}
    for one, other in pairwise(paths):
        earlier, later = headers[one], headers[other]
        if not earlier.stamps:
            raise refuse(one, other, "do not both have times")
        if earlier[:2] != later[:2]:
            raise refuse(one, other, "differ in their grids or units")
        if earlier.clock != later.clock:
            raise refuse(one, other, f"count time differently ({earlier.clock}; {later.clock})")
        start = _moment(later.stamps[0])
        parts[one] = kept = sum(_moment(stamp) < start for stamp in earlier.stamps)
        if not kept or earlier.stamps[kept:] != later.stamps[: len(earlier.stamps) - kept]:
            raise refuse(one, other, "overlap in time")
    stamps = tuple(stamp for path, kept in parts.items() for stamp in headers[path].stamps[:kept])
    return Run(headers[paths[0]]._replace(stamps=stamps), parts)


def _moment(stamp: str) -> tuple[float, ...]:
    """Dates of any calendar, or plain numbers, in a form that sorts."""
    return tuple(map(float, re.split(r"(?<=\d)[- T:]", stamp)))
