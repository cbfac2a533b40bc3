"""The record of a simulator's runs, in a folder that knows the settings that it began with."""

import functools
import hashlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from emulators.core.files import next_folder, read_json, write_json
from emulators.core.folders import read_netcdf, write_netcdf
from emulators.core.types import Floats
from emulators.data.coordinates import decoded
from emulators.data.space import Space
from emulators.errors import DataError, EmulatorError, listing
from emulators.runs.outputs import Run

FORMAT = 2
"""Settings whose space has only ranges are still written as format 1."""
SETTINGS = "settings.json"
FINGERPRINT = "simulator.json"
BY_FILES = "files"
_RESTORE = "Restore it from a copy."
_SCORING = ("observed", "weights", "objective", "maximise")
"""A first design does not depend on these, so a fault found in them when it is over costs no run."""
_RANGE = ("lower", "upper", "default", "scale", "kind")
_LABELS = ("name", "units", "group")
_PARTS = (SETTINGS, "batches", "records", "logs", "runs", "jobs")
_NETCDF_NAME = re.compile(r"\w[^/\x00-\x1f]*(?<!\s)")
"""Any other, such as `ET (mm/day)`, is stored under a stand-in."""


@dataclass(frozen=True)
class Records:
    """A folder of runs: its settings, each batch's parameters, and each run's output and log."""

    folder: Path

    def log(self, member: str) -> Path:
        return self.folder / "logs" / f"{member}.log"

    def workplace(self, member: str) -> Path:
        return self.folder / "runs" / member

    def path(self, member: str) -> Path:
        return self.folder / "records" / f"{member}.nc"

    def settings(self) -> dict[str, Any]:
        if not (path := self.folder / SETTINGS).exists():
            raise EmulatorError(f"No runs have been proposed in {self.folder}.")
        return read_json(path, _RESTORE, FORMAT)

    def space(self) -> Space:
        return Space(self.settings()["space"])

    def resumed(self, settings: Mapping[str, Any], apart_from: Collection[str]) -> dict[str, Any] | None:
        """The stored settings, which must match these `apart_from` some keys; or None if a study starts here."""
        if not (self.folder / SETTINGS).exists():
            if taken := [name for name in _PARTS[:-1] if (self.folder / name).exists()]:
                raise EmulatorError(f"{self.folder} has {taken[0]} but no {SETTINGS}. Choose another folder.")
            return None
        stored = self.settings()
        if self._fruitless(stored):
            self._set_aside()
            return None
        old = {key: value for key, value in stored.items() if key not in apart_from}
        if self.batch(2) is None:
            old |= {key: settings[key] for key in _SCORING if key in settings}
        if changed := differences(old, settings):
            raise EmulatorError(
                f"{self.folder} holds runs made with other settings: {listing(changed, 4)}. "
                "Restore the settings, or choose another folder."
            )
        return stored

    def save_settings(self, settings: Mapping[str, Any]) -> None:
        plain = all(entry.keys() <= {*_RANGE} for entry in settings.get("space", {}).values())
        write_json({**settings, "format": 1 if plain else FORMAT}, self.folder / SETTINGS)

    def batch(self, number: int) -> dict[str, Floats] | None:
        """Each member's parameters, if this batch has been proposed."""
        if not (path := self._batch_path(number)).exists():
            if any(later.name > path.name for later in path.parent.glob("*.json")):
                raise EmulatorError(f"{path} is missing, and it held the parameters of runs. {_RESTORE}")
            return None
        return {member: np.array(x, dtype=np.float64) for member, x in read_json(path, _RESTORE).items()}

    def save_batch(self, number: int, runs: Mapping[str, Floats]) -> None:
        write_json({member: x.tolist() for member, x in runs.items()}, self._batch_path(number), indent=None)

    def proposed(self) -> dict[str, Floats]:
        batches = itertools.takewhile(bool, map(self.batch, itertools.count(1)))
        return {member: x for batch in batches for member, x in (batch or {}).items()}

    def run(self, member: str, x: Floats) -> Run | None:
        """The recorded run, or None until it has ended."""
        if not (path := self.path(member)).exists():
            return None
        record = read_netcdf(path, "Delete it, and that run will be made again.", decode_times=False)
        failure, seconds = str(record.attrs.get("failure", "")), float(record.attrs.get("seconds", np.nan))
        record = record.rename(json.loads(record.attrs.get("names", "{}")))
        return Run(member, x, None if failure else decoded(record).drop_attrs(deep=False), failure, seconds)

    def save(self, run: Run, trace: str = "") -> Run:
        """Returns the run as it was recorded."""
        if run.failure:
            self.note(run.member, f"{trace}\n{run.member} failed. {run.failure}\n")
        record = xr.Dataset() if run.output is None else run.output.drop_encoding().copy()
        for variable in record.variables.values():
            variable.attrs = {key: str(variable.attrs[key]) for key in ("units", "calendar") if key in variable.attrs}
        record.attrs = {"failure": run.failure.encode(errors="replace").decode(), "seconds": run.seconds}
        odd = [
            name for name in dict.fromkeys([*record.variables, *record.dims]) if not _NETCDF_NAME.fullmatch(str(name))
        ]
        if names := {f"renamed_{i}": name for i, name in enumerate(odd)}:
            record = record.rename({name: new for new, name in names.items()}).assign_attrs(names=json.dumps(names))
        try:
            write_netcdf(record, self.path(run.member), atomically=True)
        except DataError as error:
            failure = f"Its output cannot be stored as NetCDF: {error.__cause__}"
            return self.save(run._replace(output=None, failure=failure))
        return run

    def note(self, member: str, text: str) -> None:
        """Add to a run's log."""
        self.log(member).parent.mkdir(exist_ok=True)
        with self.log(member).open("a", encoding="utf-8", errors="replace") as log:
            log.write(text)

    def withdraw(self, member: str) -> None:
        """Move what an earlier attempt left to `earlier/MEMBER-N/`, so that the next starts clean."""
        left = [path for path in (self.path(member), self.log(member), self.workplace(member)) if path.exists()]
        if left:
            earlier = self._earlier(f"{member}-")
            for path in left:
                path.rename(earlier / path.name)

    def keep_copy(self, member: str) -> None:
        """Copy a record that is about to be replaced to `earlier/MEMBER-N/`."""
        shutil.copy(self.path(member), self._earlier(f"{member}-"))

    def _fruitless(self, settings: Mapping[str, Any]) -> bool:
        """Every run is over and has failed, so the user will have mended something."""
        runs = (self.run(member, x) for member, x in self.proposed().items())
        return settings.get("simulator") != BY_FILES and all(run and run.failure for run in runs)

    def _set_aside(self) -> None:
        if left := [self.folder / name for name in _PARTS[1:] if (self.folder / name).exists()]:
            earlier = self._earlier("failed-")
            for path in (*left, *self.folder.glob(FINGERPRINT), self.folder / SETTINGS):
                path.rename(earlier / path.name)

    def _earlier(self, prefix: str) -> Path:
        return next_folder(self.folder / "earlier", prefix)

    def _batch_path(self, number: int) -> Path:
        return self.folder / "batches" / f"{number:06d}.json"


def described(value: Any) -> Any:
    """A setting as JSON. Arrays go by a digest of their values and coordinates, and functions by their names."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float | np.generic):
        number = np.asarray(value).item()
        return number if number == number else None
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Space):
        return {
            row["name"]: {key: described(row[key]) for key in row if key not in _LABELS} for row in value.to_records()
        }
    if isinstance(value, pd.Series | pd.DataFrame):
        value = value.to_xarray()
    if isinstance(value, xr.DataArray):
        return digest_of(value.to_numpy(), *(index.to_numpy() for index in value.indexes.values()))
    if isinstance(value, Mapping):
        return {str(key): described(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [described(item) for item in value]
    if isinstance(value, functools.partial):
        return [described(value.func), described(value.args), described(value.keywords)]
    if hasattr(value, "__array__"):
        return digest_of(np.asarray(value.detach().cpu() if hasattr(value, "detach") else value))
    return getattr(value, "__qualname__", type(value).__qualname__)


def digest_of(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(str(array.shape).encode())
        if array.dtype.kind in "biuf":
            digest.update(np.where(np.isnan(array), np.nan, array).astype("<f8").tobytes())
        else:
            digest.update(
                repr((array.astype("M8[s]") if array.dtype.kind == "M" else array).astype(str).tolist()).encode()
            )
    return f"digest {digest.hexdigest()[:16]}"


def differences(old: Mapping[str, Any], new: Mapping[str, Any], within: str = "") -> list[str]:
    """Between two sets of settings, in words."""
    changes = []
    for key in dict.fromkeys([*old, *new]):
        was, now = old.get(key), new.get(key)
        if isinstance(was, dict) and isinstance(now, dict):
            changes += differences(was, now, f"{within}{key}.") or [f"the order of {key}"] * (list(was) != list(now))
        elif was != now:
            plain = "digest" not in f"{was}{now}" and len(f"{was}{now}") < 120
            changes.append(f"{within}{key} was {was}, and is now {now}" if plain else f"{within}{key}")
    return changes
