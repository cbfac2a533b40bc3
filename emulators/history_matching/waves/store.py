"""A study's files. Each step ends in one atomic write, so a killed step leaves the study as it was before or after."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xarray as xr

from emulators.checkpoint.storage import load
from emulators.core.devices import Device
from emulators.core.folders import locked, read_netcdf, write_netcdf
from emulators.emulator import Emulator
from emulators.errors import EmulatorError
from emulators.history_matching.waves.ledger import Ledger
from emulators.history_matching.waves.settings import Settings

RUNS, EMULATOR, VERDICTS = "runs.nc", "emulator.safetensors", "verdicts.nc"
_PER_RUN = ("wave", "imported", "recorded")
_SCRATCH = f".{'[0-9a-f]' * 32}.part"
"""What a killed `atomic` leaves. Downloads and copies have names that end so too, and those are the user's."""


@dataclass(frozen=True)
class Store:
    folder: Path

    def of_wave(self, wave: int) -> Path:
        return self.folder / f"wave-{wave}"

    @contextmanager
    def locked(self) -> Iterator[None]:
        with locked(self.folder):
            for left in (*self.folder.glob(_SCRATCH), *self.folder.glob(f"wave-*/{_SCRATCH}")):
                left.unlink(missing_ok=True)
            yield

    def ledger(self, settings: Settings) -> Ledger:
        if not (path := self.folder / RUNS).exists():
            if any(self.folder.glob(f"wave-*/{VERDICTS}")):
                raise EmulatorError(f"{path} is missing, and it held the study's runs. Restore it from a copy.")
            return Ledger.waiting([], 0, np.empty((0, len(settings.space))), len(settings.recorded))
        runs = read_netcdf(path, "Restore it from a copy.")
        try:
            x, y = runs["x"].sel(input=settings.space.names), runs["y"].reindex(output=settings.recorded)
            wave, imported, recorded = (runs[name].to_numpy() for name in _PER_RUN)
        except KeyError as error:
            raise EmulatorError(f"{path} does not have the parameters of this study.") from error
        return Ledger(runs["member"].to_numpy().astype(object), wave, imported, x.to_numpy(), y.to_numpy(), recorded)

    def save_ledger(self, ledger: Ledger, settings: Settings) -> None:
        runs = xr.Dataset(
            {"x": (("member", "input"), ledger.x), "y": (("member", "output"), ledger.y)},
            {"member": ledger.members.astype(str), "input": settings.space.names, "output": settings.recorded},
        )
        runs = runs.assign({name: ("member", getattr(ledger, name)) for name in _PER_RUN})
        write_netcdf(runs, self.folder / RUNS, atomically=True)

    def verdicts(self, ledger: Ledger, settings: Settings) -> list[xr.Dataset]:
        """Those of the first waves, up to one that is not matched, or whose results or rules have since changed."""
        found: list[xr.Dataset] = []
        for wave in range(ledger.waves):
            if not (path := self.of_wave(wave) / VERDICTS).exists():
                break
            verdict = read_netcdf(path, "Delete it and match again.")
            if "member" not in verdict.coords or (rows := ledger.positions(verdict["member"].to_numpy())).min() < 0:
                break
            if verdict.attrs.get("fingerprint") != fingerprint(settings, ledger[rows], found):
                break
            found.append(verdict)
        return found

    def emulator(self, wave: int, device: Device) -> Emulator:
        return load(self.of_wave(wave) / EMULATOR, device)

    def save_match(self, wave: int, emulator: Emulator, verdict: xr.Dataset) -> None:
        """The verdict goes first and comes back last, so it never stands beside an emulator that it is not from."""
        path = self.of_wave(wave) / VERDICTS
        path.unlink(missing_ok=True)
        emulator.save(self.of_wave(wave) / EMULATOR)
        write_netcdf(verdict, path, atomically=True)


def fingerprint(settings: Settings, runs: Ledger, earlier: list[xr.Dataset]) -> str:
    """A hash of all that a verdict depends on. Stored studies rely on it, so it is part of the format."""
    rules: list[object] = [settings.observed, settings.cutoff, settings.nth, settings.model, settings.transforms]
    rules.append(settings.collapsed)
    if not settings.widened:
        rules += [settings.confidence, settings.attached]
    before = [one.attrs["fingerprint"] for one in earlier]
    digest = hashlib.sha256(json.dumps([rules, settings.seed, before, list(runs.members)], sort_keys=True).encode())
    for values in (settings.space.lower, settings.space.upper, runs.x, np.where(np.isnan(runs.y), np.nan, runs.y)):
        digest.update(values.astype("<f8").tobytes())
    return digest.hexdigest()
