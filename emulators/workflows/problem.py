"""What `emulators optimise` is asked to solve: the simulator, its parameters and the observations, from their keys."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from emulators.calibration.gains import as_years, region_masks, split_years
from emulators.data.alignment import is_latitude
from emulators.data.names import select
from emulators.data.observations import Observations
from emulators.data.observed_fields import observed_names
from emulators.data.sources import NETCDF, read_table
from emulators.data.space import Space, as_space
from emulators.errors import DataError, EmulatorError, check_choice, listing
from emulators.running.program import Program
from emulators.running.reading import read_output
from emulators.search.goal import Goal
from emulators.workflows.importing import imported
from emulators.workflows.optimise_keys import Optimise
from emulators.workflows.values import as_source, as_text, as_texts

_NEED_OBSERVATIONS = ("outputs", "objective", "weights", "held_out", "regions")


@dataclass
class Problem:
    space: Space
    simulator: Any
    checker: Any
    """Another simulator for the held-out years, if they need one."""
    scoring: dict[str, Any]
    """The arguments of `optimise` that say how a run is scored."""
    held_out: xr.Dataset | None
    regions: Any

    @classmethod
    def of(cls, job: Optimise) -> "Problem":
        """Raises all that can be found wrong before a run is made."""
        _require_one_simulator(job)
        space = None if job.space is None else as_space(as_source(job.space))
        observed: xr.Dataset | None = None
        simulator: Any
        if job.sites:
            space, simulator, observed = _at_sites(job.sites, space)
        else:
            simulator = None if job.step == "propose" else _simulator(job, {})
        if (space := space or getattr(simulator, "space", None)) is None:
            raise EmulatorError("Give the parameters' ranges and defaults, as in space=parameters.csv.")
        checker = _checker(job, space)
        if files := as_texts(job.observations):
            observed = _read([Path(file).expanduser() for file in files])
        if observed is None:
            if idle := [key for key in _NEED_OBSERVATIONS if getattr(job, key) is not None]:
                raise EmulatorError(f"{idle[0]} needs observations=FILE. Without it, the simulator returns its score.")
            return cls(space, simulator, None, {"maximise": job.maximise}, None, None)
        observed, weights = _chosen(observed, job)
        fitted, held_out = (observed, None) if job.held_out is None else split_years(observed, as_years(job.held_out))
        objective = [imported(name) if ":" in name else name for name in as_texts(job.objective or "rmse")]
        scoring = {"observed": fitted, "objective": objective, "weights": weights, "maximise": job.maximise}
        problem = cls(space, simulator, checker, scoring, held_out, job.regions)
        for years in (fitted, held_out):
            problem.goal(years)
        if job.regions is not None and not isinstance(job.regions, str | dict):
            raise EmulatorError("regions is a label in the observations, or {NAME: [south, north, west, east]}.")
        for array in observed.values():
            region_masks(array, job.regions if array.ndim else None)
        return problem

    def goal(self, observed: xr.Dataset | None = None) -> Goal:
        """For the fitted years, or for these other observations."""
        other: dict[str, Any] = {} if observed is None else {"observed": observed}
        return Goal(**self.scoring | other)


def _require_one_simulator(job: Optimise) -> None:
    by_files = job.step == "propose"
    if not job.program.command and not by_files:
        for key, value in asdict(job.program).items():
            if value is not None:
                raise EmulatorError(f"program.{key} needs program.command, or step=propose.")
    sources = {
        "simulator": job.simulator,
        "program.command": job.program.command,
        "sites": job.sites,
        "step=propose": by_files,
    }
    given = [key for key, value in sources.items() if value]
    if len(given) > 1:
        raise EmulatorError(f"Give one simulator, and not both {given[0]} and {given[1]}.")
    if not given:
        raise EmulatorError(
            "Give the simulator, as simulator=module:function, simulator=FILE.safetensors or "
            "'program.command=[./model]'. To make the runs yourself, give step=propose."
        )


def _checker(job: Optimise, space: Space) -> Any:
    changes = {key: value for key, value in asdict(job.check).items() if value is not None}
    if not changes:
        return None
    if job.held_out is None or job.step == "propose":
        raise EmulatorError("check is a run for the years in held_out. It needs those, and step=run.")
    checker = _simulator(job, changes)
    if isinstance(checker, Program):  # Its faults would otherwise show only after the search.
        checker.prepared(space, Path(job.out).expanduser())
    return checker


def _simulator(job: Optimise, changes: dict[str, Any]) -> Any:
    if name := changes.get("simulator") or (None if changes else job.simulator):
        if not name.endswith(".safetensors"):
            return imported(name)
        from emulators.storage import load

        return load(name)
    keys = as_text(asdict(job.program) | changes)
    if not keys["command"]:
        raise EmulatorError("The check of a function is another function: give check.simulator.")
    return Program(**keys)


def _at_sites(path: str, space: Space | None) -> tuple[Space, Callable[..., Any], xr.Dataset]:
    from emulators.simulators.sites import FLUX_SPACE, STREAMS, Sites

    sites = Sites(path)
    space = space or FLUX_SPACE
    for name in space.names:
        check_choice("parameter of the land model called", name, FLUX_SPACE.names)
    months = sites.months
    labels = {name: ("row", months[name].to_numpy(str)) for name in ("site", "igbp") if name in months}
    labels["time"] = ("row", pd.to_datetime(months[["year", "month"]].assign(day=1)).to_numpy())
    variables = {name: ("row", months[name].to_numpy(), {"units": units}) for name, units in STREAMS.items()}
    return space, partial(sites.run, space.names), xr.Dataset(variables, labels)


def _read(paths: list[Path]) -> xr.Dataset:
    """A table of name, value and sd, as for a history match, gives numbers that each count by their precision."""
    if paths[0].suffix.lower() in NETCDF or "name" not in map(str.casefold, read_table(paths[0]).names):
        return read_output(paths)
    given = Observations.read(paths)
    variances = given.sd**2 + given.discrepancy**2
    if vague := [name for name, variance in zip(given.names, variances, strict=True) if not variance > 0]:
        raise DataError(f"To be weighed against the others, {listing(vague)} needs a value, and an sd above 0.")
    rows = zip(given.names, given.value, variances, strict=True)
    return xr.Dataset({name: ((), value, {"precision": 1 / variance}) for name, value, variance in rows})


def _chosen(observed: xr.Dataset, job: Optimise) -> tuple[xr.Dataset, Any]:
    """The variables to fit, with any that labels the regions as a coordinate; and their weights."""
    weights: Any = None if job.weights == "equal" else job.weights
    if weights not in (None, "area"):
        check_choice("choice of weights called", weights, ["area", "equal", *map(str, observed.variables)])
        observed, weights = observed.drop_vars(weights), observed[weights].fillna(0)
    label = job.regions if isinstance(job.regions, str) else "region"
    observed = observed.set_coords([label] if label in observed else [])
    observed = observed[select(as_text(job.outputs) or "*", observed_names(observed), "observed variable")]
    if not observed.data_vars:
        raise DataError("The observations have no variable left to fit.")
    if job.weights is None:
        maps = [name for name, one in observed.items() if any(is_latitude(one[dim]) for dim in one.dims)]
        precise = {
            name: one.attrs["precision"] for name, one in observed.items() if not one.ndim and "precision" in one.attrs
        }
        weights = dict.fromkeys(maps, "area") | precise or None
    return observed.astype(np.float64), weights
