"""Parameter files, which hold arrays over named dimensions: NetCDF, and the JSON of FATES."""

import json
import re
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from emulators.core.files import Paths, as_paths
from emulators.core.types import Floats, Mask
from emulators.data.fill_values import is_fill_code
from emulators.data.io import reading_from
from emulators.design.templates import written
from emulators.errors import DataError, listing, unknown

_ELEMENT = re.compile(r"(.+?)\s*\[(\s*:\s*|[^=,\]]+=[^=,\]]+(?:,[^=,\]]+=[^=,\]]+)*)\]")
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|(-?\d[-+.\deE]*|null|NaN)')


def variable_of(name: str) -> str:
    """`slatop[pft=3]` is in `slatop`."""
    return found[1] if (found := _ELEMENT.fullmatch(name)) else name


@dataclass(frozen=True)
class FileVariable:
    """A variable of numbers, as the file stores them."""

    name: str
    dims: tuple[str, ...]
    values: Floats
    dtype: np.dtype
    fills: tuple[float, ...] = ()
    """Values that mark an element as missing."""
    valid: tuple[float, float] = (-np.inf, np.inf)

    @property
    def present(self) -> Mask:
        """Which elements hold a value. Land models also write -999.9 and the like, with no attribute to say so."""
        values = np.atleast_1d(self.values)
        code = is_fill_code(values) & ((values > 0) | (np.nan_to_num(values) % 10 != 0))
        return (np.isfinite(values) & ~code & ~np.isin(values, self.fills)).reshape(self.values.shape)

    def fault(self, values: Floats) -> str | None:
        """Why it cannot hold one of these values, if that is so."""
        with np.errstate(over="ignore", invalid="ignore"):
            stored = values.astype(self.dtype).astype(float)
        lost = stored != values if self.dtype.kind in "iu" else ~np.isfinite(stored) | ((stored == 0) & (values != 0))
        for wrong, why in (
            (lost, f"its type, {self.dtype}, cannot hold"),
            (np.isin(stored, self.fills), "marks a missing value there"),
            ((stored < self.valid[0]) | (stored > self.valid[1]), "is outside its valid range"),
        ):
            if wrong.any():
                return f"{values[wrong][0]:.15g}, which {why}"
        return None


@dataclass(frozen=True)
class ParameterFile:
    """Those of a file's variables that were asked for, and the labels along their dimensions."""

    path: Path
    names: list[str]
    """Of all its variables."""
    variables: dict[str, FileVariable]
    words: dict[str, list[list[str]]]
    """For each dimension, every variable of text along it, such as `pftname`."""
    numbers: dict[str, Floats]
    """The coordinate variable of each dimension that has one."""

    @classmethod
    def read(cls, path: Path, wanted: Collection[str] | None = None) -> "ParameterFile":
        """The `wanted` variables that it has, which must be plain numbers; by default, all that are."""
        with reading_from(path):
            file = cls._read(path, wanted)
        if odd := [name for name in wanted or () if name in file.names and name not in file.variables]:
            raise DataError(f"{path} stores {listing(odd)} as text or packed, and only plain numbers can be set.")
        return file

    @classmethod
    def _read(cls, path: Path, wanted: Collection[str] | None) -> "ParameterFile":
        raise NotImplementedError

    def write(self, path: Path, values: Mapping[str, Floats]) -> None:
        """Write a copy in which these variables have these values."""
        raise NotImplementedError

    def matches(self, path: Path, values: Mapping[str, Floats]) -> bool:
        """Whether a file holds the numbers that `write` would give it."""
        found = type(self).read(path).variables
        return found.keys() == self._all.keys() and all(
            np.array_equal(values.get(name, old.values).astype(old.dtype), found[name].values, equal_nan=True)
            for name, old in self._all.items()
        )

    @cached_property
    def _all(self) -> dict[str, FileVariable]:
        return type(self).read(self.path).variables

    def labels(self, variable: FileVariable, dim: str) -> list[str]:
        """The number of each element: that of the coordinate variable, or else its position as the model counts."""
        first = int(dim.startswith("fates_"))
        numbers = self.numbers.get(dim, first + np.arange(variable.values.shape[variable.dims.index(dim)]))
        return [f"{number:.7g}" for number in numbers]

    def position(self, variable: FileVariable, dim: str, label: str) -> int | None:
        """Of the one element that has this number or this name."""
        for labels in (self.labels(variable, dim), *self.words.get(dim, [])):
            own = f"{float(label):.7g}" if re.fullmatch(r"-?\d+\.?\d*(e[-+]?\d+)?", label) else label
            if labels.count(own) == 1:
                return labels.index(own)
        return None

    def elements(self, variable: FileVariable, name: str) -> Mask:
        """Those of the variable that a name such as `kmax[pft=3]` selects."""
        index: dict[str, int] = {}
        found = _ELEMENT.fullmatch(name)
        for dim, label in re.findall(r"\s*([^=,]+?)\s*=\s*([^,]*[^,\s])", found[2] if found else ""):
            dim = f"fates_{dim}" if f"fates_{dim}" in variable.dims else dim
            if dim not in variable.dims or dim in index:
                raise DataError(
                    f"{name}: {variable.name} in {self.path} has the dimensions ({listing(variable.dims)})."
                )
            if (position := self.position(variable, dim, label)) is None:
                labels = self.labels(variable, dim)
                names = [word for words in self.words.get(dim, []) for word in words]
                hint = f" {unknown(dim, label, names)}" if names and not label.isdigit() else ""
                raise DataError(
                    f"{name} is not in {self.path}, where {dim} runs from {labels[0]} to {labels[-1]}.{hint}"
                )
            index[dim] = position
        chosen = np.zeros(variable.values.shape, dtype=bool)
        chosen[tuple(index.get(dim, slice(None)) for dim in variable.dims)] = True
        return chosen


class NetcdfParameters(ParameterFile):
    """A copy is changed in place, so its format, types, attributes and compression stay."""

    @classmethod
    def _read(cls, path: Path, wanted: Collection[str] | None) -> ParameterFile:
        import netCDF4

        with netCDF4.Dataset(path) as dataset:
            dataset.set_auto_maskandscale(False)
            dataset.set_auto_chartostring(False)
            file = cls(path, list(dataset.variables), {}, {}, {})
            for name, stored in dataset.variables.items():
                kind, dims = np.dtype(stored.dtype).kind, stored.dimensions
                if (kind, len(dims)) in (("S", 2), ("U", 1)):
                    words = netCDF4.chartostring(stored[:], "latin-1") if kind == "S" else stored[:]
                    file.words.setdefault(dims[0], []).append([word.strip() for word in words])
                elif kind in "iuf":
                    if dims == (name,):
                        file.numbers[name] = stored[:]
                    if (wanted is None or name in wanted) and (variable := _plain(stored, netCDF4.default_fillvals)):
                        file.variables[name] = variable
        return file

    def write(self, path: Path, values: Mapping[str, Floats]) -> None:
        import netCDF4

        shutil.copyfile(self.path, path)
        if values:
            with netCDF4.Dataset(path, "r+") as dataset:
                for name, new in values.items():
                    dataset[name].set_auto_maskandscale(False)
                    dataset[name][...] = new.astype(self.variables[name].dtype)


def _plain(stored: Any, default_fills: Mapping[str, Any]) -> FileVariable | None:
    attrs, dtype = vars(stored), np.dtype(stored.dtype)
    if attrs.get("scale_factor", 1) != 1 or attrs.get("add_offset", 0) != 0 or "_Unsigned" in attrs:
        return None
    codes = [attrs.get("_FillValue", default_fills[dtype.str[1:]]), *np.ravel(attrs.get("missing_value", []))]
    fills = np.array([code for code in codes if not isinstance(code, str)], dtype=float)
    valid = attrs.get("valid_range", (attrs.get("valid_min", -np.inf), attrs.get("valid_max", np.inf)))
    limits = np.array((-np.inf, np.inf) if isinstance(valid, str) else valid, dtype=float)
    if dtype.kind == "f":
        fills, limits = fills.astype(dtype), limits.astype(dtype)
    values = np.asarray(stored[...], dtype=float)
    return FileVariable(stored.name, stored.dimensions, values, dtype, tuple(fills.tolist()), tuple(limits.tolist()))


@dataclass(frozen=True)
class JsonParameters(ParameterFile):
    """Only the numbers that change are written again, as FATES reads the file with a parser of its own."""

    text: str
    spans: dict[str, list[tuple[int, int]]]
    """Where each element of each variable stands in the text."""

    @classmethod
    def _read(cls, path: Path, wanted: Collection[str] | None) -> ParameterFile:
        text = path.read_bytes().decode("utf-8", "surrogateescape")
        json.loads(text)  # So that a fault is reported at its own place.
        # With each number replaced by its span, the parser says where every element stands.
        root = json.loads(_JSON_TOKEN.sub(lambda at: f'{{"at": {list(at.span())}}}' if at[1] else at[0], text))
        entries = root.get("parameters") if isinstance(root, dict) else None
        if not (isinstance(entries, dict) and all(isinstance(entry, dict) for entry in entries.values())):
            raise DataError(f'{path} has no "parameters" as FATES lists them. Other JSON takes a template.')
        file = cls(path, list(entries), {}, {}, {}, text, {})
        for name, entry in entries.items():
            dims = tuple(dim for dim in entry["dims"] if dim != "scalar")
            data = np.array(entry["data"], dtype=object)
            if not all(isinstance(item, dict) for item in data.flat):
                if len(dims) == 1:
                    file.words.setdefault(dims[0], []).append([str(word).strip() for word in data.flat])
            elif wanted is None or name in wanted:
                file.spans[name] = [tuple(item["at"]) for item in data.flat]
                values = np.array([float(text[slice(*span)].replace("null", "nan")) for span in file.spans[name]])
                shape = [int(text[slice(*root["dimensions"][dim]["at"])]) for dim in dims]
                dtype = np.dtype(np.int32 if entry["dtype"].startswith("int") else np.float64)
                file.variables[name] = FileVariable(name, dims, values.reshape(shape), dtype)
        return file

    def write(self, path: Path, values: Mapping[str, Floats]) -> None:
        changes = []
        for name, new in values.items():
            variable = self.variables[name]
            for span, old, value in zip(self.spans[name], variable.values.flat, new.ravel().tolist(), strict=True):
                if value != old and not np.isnan(value):
                    changes.append((span, written(value) if variable.dtype.kind == "i" else repr(value)))
        text = self.text
        for (start, end), literal in sorted(changes, reverse=True):
            text = text[:start] + literal + text[end:]
        path.write_bytes(text.encode("utf-8", "surrogateescape"))


def base_files(netcdf: Paths, json: Paths) -> dict[Path, type[ParameterFile]]:
    """Each file with its format."""
    return dict.fromkeys(as_paths(netcdf), NetcdfParameters) | dict.fromkeys(as_paths(json), JsonParameters)
