"""The user's files from which run folders are made, and the name that each has in a run's folder."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from inspect import signature
from pathlib import Path
from typing import Any

from emulators.core.files import PathLike, Paths, as_paths
from emulators.data.names import Names, as_list
from emulators.design.namelist_syntax import is_user_nl
from emulators.design.parameter_files import ParameterFile, base_files
from emulators.design.ranges import Ranges
from emulators.errors import DataError, EmulatorError, check_choice

RangesLike = Ranges | PathLike | Mapping[str, Any]
"""Ranges, the path of their table, or the arguments of `Ranges.read`."""


@dataclass(frozen=True)
class RunSources:
    """What each run's folder gets, by its name there."""

    paths: dict[Path, Path] = field(default_factory=dict)
    """Where each file, link and subfolder comes from. A folder is before its contents."""
    namelists: set[Path] = field(default_factory=set)
    bases: dict[Path, type[ParameterFile]] = field(default_factory=dict)
    ranges: Ranges | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """Whatever else decides the values in the files, for a fingerprint."""


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The arguments of `write_runs` that say what a run's folder holds."""

    template: Paths = None
    namelist: Paths = None
    netcdf: Paths = None
    json: Paths = None
    ranges: RangesLike | None = None
    multipliers: Names | None = None
    append: Names | None = None
    leave_out: Names | None = None
    ignore: Names | None = None

    @property
    def has_files(self) -> bool:
        return any((self.template, self.namelist, self.netcdf, self.json, self.ranges))

    def read_ranges(self) -> Ranges | None:
        if self.ranges is None or isinstance(self.ranges, Ranges):
            return self.ranges
        given = dict(self.ranges) if isinstance(self.ranges, Mapping) else {"table": self.ranges}
        for key in given:
            check_choice("setting of ranges", key, signature(Ranges.read).parameters)
        return Ranges.read(**{"netcdf": self.netcdf, "json": self.json} | given)

    def sources(self, out: Path | None = None) -> RunSources:
        """A file inside a template keeps its place. The runs' folders will be in `out`."""
        ranges, bases = self.read_ranges(), base_files(self.netcdf, self.json)
        if ranges and not bases:
            bases = {file.path: type(file) for file in ranges.files}
        found = RunSources(ranges=ranges)
        for root in as_paths(self.template):
            _add(found.paths, "template", root, out)
        for root in as_paths(self.namelist):
            names = [name for name in _add(found.paths, "namelist", root, out) if found.paths[name].is_file()]
            # Rose and CIME make ordinary namelists from files of their own, so a folder is read for one kind.
            usual = [name for name in names if root.is_file() or is_namelist(name)]
            found.namelists.update(
                usual or [name for name in names if is_user_nl(name.name) or name.name == "rose-app.conf"]
            )
        for root, kind in bases.items():
            if not root.is_file():
                raise DataError(f"There is no parameter file {root}.")
            found.bases[_add(found.paths, "parameter file", root, out)[0]] = kind
        if not found.paths:
            raise EmulatorError("Run folders need a template, a namelist or a parameter file, with at least one file.")
        settings = {"append": as_list(self.append), "leave_out": as_list(self.leave_out)}
        settings |= {"bases": sorted(map(str, found.bases)), "ranges": _digests(ranges) if ranges else []}
        found.settings.update({key: value for key, value in settings.items() if value})
        return found


def is_namelist(name: Path) -> bool:
    return name.suffix.lower() in (".nml", ".nl", ".namelist") or name.name.lower().startswith("namelist")


def _add(paths: dict[Path, Path], kind: str, root: Path, out: Path | None) -> list[Path]:
    """Add a file, or a folder's contents, and return their names."""
    if not root.exists():
        raise DataError(f"There is no {kind} {root}.")
    if out and out.resolve().is_relative_to(root.resolve()):
        raise EmulatorError(f"{out} is inside the {kind} {root}, which each run copies. Choose another folder.")
    found = dict(_contents(root.resolve(), Path())) if root.is_dir() else {Path(root.name): root.resolve()}
    placed = {source.resolve(): name for name, source in paths.items()}
    names = [placed.get(source.resolve(), name) for name, source in found.items()]
    for name, source in zip(names, found.values(), strict=True):
        earlier = paths.setdefault(name, source)
        if earlier.resolve() != source.resolve() and not (earlier.is_dir() and source.is_dir()):
            raise DataError(f"{earlier} and {source} would have the same name in a run folder.")
    return names


def _contents(folder: Path, name: Path) -> Iterator[tuple[Path, Path]]:
    for path in sorted(folder.iterdir()):
        if path.name not in (".git", ".svn"):
            yield name / path.name, path
            if path.is_dir() and not path.is_symlink():
                yield from _contents(path, name / path.name)


def _digests(ranges: Ranges) -> list[str]:
    return sorted(
        f"{name} {own.variable.name} {own.log} {hashlib.sha256(own.lower.tobytes() + own.upper.tobytes()).hexdigest()}"
        for name, bounds in ranges.bounds.items()
        for own in bounds
    )
