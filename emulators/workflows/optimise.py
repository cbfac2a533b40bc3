"""`emulators optimise`: from screening, through optimisation, to a check on held-out years."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from emulators.core.files import atomic, reporting
from emulators.core.locks import locked
from emulators.core.types import Floats
from emulators.data.coordinates import is_latitude
from emulators.data.io.formats import read_table
from emulators.data.io.netcdf import NETCDF, observed_names
from emulators.data.names import as_list, select
from emulators.data.observations import Observations
from emulators.data.space import Space, as_space
from emulators.design.run_folders import write_runs
from emulators.design.run_sources import RunSettings
from emulators.emulator import Emulator
from emulators.errors import DataError, EmulatorError, check_choice, counted, listing, warn
from emulators.optimisation.objectives import Goal
from emulators.optimisation.optimise import optimise, screened
from emulators.optimisation.strategy import Search
from emulators.optimisation.validation import Period, as_years, gains, region_masks, split_years
from emulators.report import optimisation as section
from emulators.runs.batches import Runner, Waiting
from emulators.runs.by_hand import record_runs
from emulators.runs.fingerprint import Fingerprint, refuse_changes
from emulators.runs.outputs import read_output
from emulators.runs.program import Program
from emulators.runs.records import FINGERPRINT, SETTINGS, Records
from emulators.workflows.config import given, imported, matching_paths, require_published, with_keys
from emulators.workflows.keys import Names, Paths, Ranges, RunFolderKeys, Settings
from emulators.workflows.printing import noting, show_summary, table
from emulators.workflows.saving import write_csv, write_results
from emulators.workflows.sweeps import publishing_results

SCREENING, SEARCH, DEFAULT = "screening", "search", "default"
"""The folders of runs. Those for held-out years are called check-MEMBER."""
FILES = ("optimisation.nc", "screening.nc", "best.csv", "runs.csv", "pareto.csv", "gain.csv", "report.html")
_FOR_RECORD = ("results", "key", "failed", "replace")
_NEED_OBSERVATIONS = ("outputs", "objective", "weights", "held_out", "regions")
_RUNNING = ("workers", "time_limit", "slurm", "vectorised", "retry", "accept_changes")


@dataclass
class ProgramKeys(RunFolderKeys):
    command: Names | None
    output: Paths | None
    variables: Names | None
    stdin: str | None
    env: dict[str, str | None] | None


@dataclass
class CheckKeys:
    simulator: str | None
    command: Names | None
    template: Paths | None
    namelist: Paths | None


@dataclass
class OptimiseKeys:
    space: Ranges | None
    simulator: str | None
    vectorised: bool
    program: ProgramKeys
    sites: str | None
    observations: Paths | None
    outputs: Names | None
    objective: Names | None
    maximise: bool
    weights: str | None
    held_out: Names | None
    check: CheckKeys
    regions: str | Settings | None
    screen: bool | int | None
    keep: int | None
    screen_outputs: Names | None
    screen_by: str
    method: str
    budget: int
    initial: int | None
    batch: int | None
    patience: int | None
    seed: int
    workers: int | None
    time_limit: float | None
    slurm: Settings | None
    retry: bool
    accept_changes: bool
    step: str
    results: Paths | None
    key: str | None
    failed: Names | None
    replace: bool
    out: Path
    title: str | None


def run(keys: OptimiseKeys) -> float | None:
    check_choice("step", keys.step, ("run", "propose", "record"))
    if keys.step == "record":
        _record(keys)
        return None
    if idle := [key for key in _FOR_RECORD if getattr(keys, key)]:
        raise EmulatorError(f"{idle[0]} is for step=record.")
    if not keys.screen and (idle := list(given(("keep", "screen_outputs"), keys))):
        raise EmulatorError(f"{idle[0]} is for the screening. Add screen=true.")
    require_published(keys.sites)
    with noting() as notes:
        task = OptimisationTask.of(keys)
    # The search's own faults are found before the screening spends its runs.
    batch = 1 if keys.batch is None else keys.batch
    Search(task.space, keys.budget, keys.method, keys.seed, keys.initial, keys.patience, batch)
    with locked(keys.out, wait=False):
        if done := sum(1 for _ in keys.out.glob("*/records/*.nc")):
            print(f"Resuming {keys.out}, which has {counted(done, 'finished run')}.", flush=True)
        try:
            with noting() as more:
                if keys.step == "propose":
                    _check_run_files(keys)
                results = _solve(keys, task)
        except Waiting as waiting:
            _propose(keys, task.space, waiting)
            return None
        _publish(keys, results, [*notes, *more])
    return None if "objective" in results[-1].dims else float(results[-1]["best_value"])


@dataclass
class OptimisationTask:
    """What the keys ask for: the simulator, its space, and how its runs are scored."""

    space: Space
    simulator: Any
    checker: Any
    """Another simulator for the held-out years, if they need one."""
    scoring: dict[str, Any]
    """The arguments of `optimise` that say how a run is scored."""
    held_out: xr.Dataset | None
    regions: str | Settings | None

    @classmethod
    def of(cls, keys: OptimiseKeys) -> "OptimisationTask":
        """Raises all that can be found wrong before a run is made."""
        _require_one_simulator(keys)
        space = None if keys.space is None else as_space(keys.space)
        observed: xr.Dataset | None = None
        simulator: Any
        if keys.sites:
            space, simulator, observed = _at_sites(keys.sites, space)
        else:
            simulator = None if keys.step == "propose" else _simulator(keys, {})
        if (space := space or getattr(simulator, "space", None)) is None:
            raise EmulatorError("Give the parameters' ranges and defaults, as in space=parameters.csv.")
        checker = _checker(keys, space)
        if files := as_list(keys.observations):
            observed = _read([Path(file).expanduser() for file in files])
        if observed is None:
            if idle := list(given(_NEED_OBSERVATIONS, keys)):
                raise EmulatorError(f"{idle[0]} needs observations=FILE. Without it, the simulator returns its score.")
            return cls(space, simulator, None, {"maximise": keys.maximise}, None, None)
        observed, weights = _chosen(observed, keys)
        fitted, held_out = (observed, None) if keys.held_out is None else split_years(observed, as_years(keys.held_out))
        objective = [imported(name) if ":" in name else name for name in as_list(keys.objective or "rmse")]
        scoring = {"observed": fitted, "objective": objective, "weights": weights, "maximise": keys.maximise}
        task = cls(space, simulator, checker, scoring, held_out, keys.regions)
        for years in (fitted, held_out):
            task.goal(years)
        for array in observed.values():
            region_masks(array, keys.regions if array.ndim else None)
        return task

    def goal(self, observed: xr.Dataset | None = None) -> Goal:
        """For the fitted years, or for these other observations."""
        other: dict[str, Any] = {} if observed is None else {"observed": observed}
        return Goal(**self.scoring | other)


def _require_one_simulator(keys: OptimiseKeys) -> None:
    by_files = keys.step == "propose"
    if not (keys.program.command or by_files) and (idle := list(given(vars(keys.program), keys.program))):
        raise EmulatorError(f"program.{idle[0]} needs program.command, or step=propose.")
    sources = {
        "simulator": keys.simulator,
        "program.command": keys.program.command,
        "sites": keys.sites,
        "step=propose": by_files,
    }
    chosen = [key for key, value in sources.items() if value]
    if len(chosen) > 1:
        raise EmulatorError(f"Give one simulator, and not both {chosen[0]} and {chosen[1]}.")
    if not chosen:
        raise EmulatorError(
            "Give the simulator, as simulator=module:function, simulator=FILE.safetensors or "
            "'program.command=[./model]'. To make the runs yourself, give step=propose."
        )


def _checker(keys: OptimiseKeys, space: Space) -> Any:
    changes = given(vars(keys.check), keys.check)
    if not changes:
        return None
    if keys.held_out is None or keys.step == "propose":
        raise EmulatorError("check is a run for the years in held_out. It needs those, and step=run.")
    checker = _simulator(keys, changes)
    if isinstance(checker, Program):  # Its faults would otherwise show only after the search.
        checker.prepared(space, keys.out)
    return checker


def _simulator(keys: OptimiseKeys, changes: dict[str, Any]) -> Any:
    if name := changes.get("simulator") or (None if changes else keys.simulator):
        if not name.endswith(".safetensors"):
            return imported(name)
        from emulators.checkpoint.storage import load

        return load(name)
    program = asdict(keys.program) | changes
    if not program["command"]:
        raise EmulatorError("The check of a function is another function: give check.simulator.")
    return Program(**program)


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
    stated = Observations.read(paths)
    variances = stated.sd**2 + stated.discrepancy**2
    if vague := [name for name, variance in zip(stated.names, variances, strict=True) if not variance > 0]:
        raise DataError(f"To be weighed against the others, {listing(vague)} needs a value, and an sd above 0.")
    rows = zip(stated.names, stated.value, variances, strict=True)
    return xr.Dataset({name: ((), value, {"precision": 1 / variance}) for name, value, variance in rows})


def _chosen(observed: xr.Dataset, keys: OptimiseKeys) -> tuple[xr.Dataset, Any]:
    """The variables to fit, with any that labels the regions as a coordinate; and their weights."""
    weights: Any = None if keys.weights == "equal" else keys.weights
    if weights not in (None, "area"):
        check_choice("choice of weights called", weights, ["area", "equal", *map(str, observed.variables)])
        observed, weights = observed.drop_vars(weights), observed[weights].fillna(0)
    label = keys.regions if isinstance(keys.regions, str) else "region"
    observed = observed.set_coords([label] if label in observed else [])
    observed = observed[select(keys.outputs or "*", observed_names(observed), "observed variable")]
    if not observed.data_vars:
        raise DataError("The observations have no variable left to fit.")
    if keys.weights is None:
        maps = [name for name, array in observed.items() if any(is_latitude(array[dim]) for dim in array.dims)]
        scalars = {name: array.attrs for name, array in observed.items() if not array.ndim}
        precise = {name: attrs["precision"] for name, attrs in scalars.items() if "precision" in attrs}
        weights = dict.fromkeys(maps, "area") | precise or None
    return observed.astype(np.float64), weights


def _solve(keys: OptimiseKeys, task: OptimisationTask) -> list[xr.Dataset]:
    running = given(_RUNNING, keys)
    space = task.space
    results = []
    if keys.screen:
        screening, space = screened(
            task.simulator,
            space,
            None if keys.screen is True else keys.screen,
            keys.keep,
            keys.screen_outputs,
            keys.screen_by,
            task.goal(),
            folder=keys.out / SCREENING,
            **running,
        )
        results.append(screening)
        print(f"Screening keeps {len(space.free)} of the parameters: {listing(space.free, 20)}.", flush=True)
    result = with_keys(optimise, keys)(task.simulator, space, **task.scoring, folder=keys.out / SEARCH, **running)
    result.attrs["emulated"] = int(isinstance(task.simulator, Emulator))
    if "observed" in task.scoring:
        result = result.merge(_gains(task, result, keys.out, running), combine_attrs="override")
    if keys.held_out is not None:
        years = as_years(keys.held_out)
        unbroken = len(years) == years[-1] - years[0] + 1 > 1
        result.attrs["held_out"] = f"{years[0]}–{years[-1]}" if unbroken else listing(years)
    return [*results, result]


def _gains(task: OptimisationTask, result: xr.Dataset, out: Path, running: dict[str, Any]) -> xr.Dataset:
    """The default and the optimum are read from the search's records, and run only where those lack them."""
    space = task.space
    first, best = result.isel(run=0), result.isel(run=int(result["best_run"]))
    recorded = Records(out / SEARCH)

    def output(run: xr.Dataset) -> Any:
        found = recorded.run(run["member"].item(), run["x"].to_numpy())
        return found and found.output

    def made(simulator: Any, rows: list[Floats], folder: str) -> list[Any]:
        prefix = folder.partition("-")[0]
        with Runner(simulator, space, {"runs": rows}, folder=out / folder, prefix=prefix, **running) as runner:
            runs = runner.run(lambda: np.array(rows))
        for failed in (run for run in runs if run.failure):
            warn(f"{failed.member} in {out / folder} failed, so the comparison lacks it. {failed.failure}")
        return [run.output for run in runs]

    defaults = [space.defaults] if np.isfinite(space.defaults).all() and space.allows(space.defaults) else []
    optimal = output(best)
    default = None
    if defaults and np.allclose(first["x"], defaults[0], rtol=1e-12, atol=0):
        default = None if first["failure"].item() else output(first)
    elif defaults:
        (default,) = made(task.simulator, defaults, DEFAULT)
    periods = {section.FITTED: Period(task.goal(), default, optimal)}
    if task.checker is not None:
        pair = made(task.checker, [best["x"].to_numpy(), *defaults], f"check-{best['member'].item()}")
        optimal, default = (*pair, None)[:2]
    if task.held_out is not None and optimal is not None:
        periods[section.HELD_OUT] = Period(task.goal(task.held_out), default, optimal)
    names = np.atleast_1d(result["objective"] if "objective" in result.dims else result.attrs["objective"]).tolist()
    return gains(periods, names, task.regions)


def _publish(keys: OptimiseKeys, results: list[xr.Dataset], notes: list[str]) -> None:
    result = results[-1]
    tables = {"best.csv": section.parameters(result), "runs.csv": section.runs(result)}
    if "pareto" in result:
        tables["pareto.csv"] = section.pareto_runs(result)
    if "gain" in result:
        tables["gain.csv"] = section.gains(result)
    title = keys.title or "Parameter optimisation"
    stored = {part.attrs["section"]: part for part in results}
    with publishing_results(keys.out, FILES) as scratch:
        summary = write_results(scratch, title, stored=stored, tables=tables, drawn=results, notes=notes)
    varied = tables["best.csv"].query("note != 'held'").drop(columns="units")
    print(table("Parameters", varied.replace({np.nan: None}).to_dict("list")))
    show_summary(summary, keys.out)


def _check_run_files(keys: OptimiseKeys) -> None:
    """The templates and namelists are all that can be seen of a simulator that is run by hand."""
    files, runs = with_keys(RunSettings, keys.program)(), keys.out / "runs"
    if files.has_files:
        with reporting("read"):
            fingerprint = Fingerprint.of_files(files.sources(runs))
        begun = (keys.out / FINGERPRINT).exists() and (runs.exists() or any(keys.out.glob("*/records/*.nc")))
        refuse_changes(fingerprint.changes(keys.out) if begun else [], keys.out, keys.accept_changes)
        fingerprint.save(keys.out)


def _propose(keys: OptimiseKeys, space: Space, waiting: Waiting) -> None:
    """A table that is already there is left alone, as the user may be filling it in."""
    runs = waiting.table
    members = runs["member"].tolist()
    path = keys.out / "proposed" / f"{members[0]}-{members[-1]}.csv"
    program = keys.program
    if folders := with_keys(RunSettings, program)().has_files:
        with_keys(write_runs, program)(runs, keys.out / "runs", space=space)
    if not path.exists():
        with atomic(path) as scratch:
            write_csv(runs, scratch)
    print(f"{counted(len(runs), 'run')} to make: {path}")
    if folders:
        print(f"Their folders are in {keys.out / 'runs'}")
    print("Then give their results with step=record results=FILE.")


def _record(keys: OptimiseKeys) -> None:
    out = keys.out
    if not (folders := [out / name for name in (SCREENING, SEARCH, DEFAULT) if (out / name / SETTINGS).exists()]):
        raise EmulatorError(f"No runs have been proposed in {out}. Start with step=propose, or give the right out=.")
    record = with_keys(record_runs, keys, keys.program)
    counts = record(folders, matching_paths(keys.results), failed=as_list(keys.failed))
    print(counts.sentence)
    if counts.without_output:
        print(f"In the whole study, {counted(counts.without_output, 'run')} count as failed, unless values come later.")
    if not counts.waiting:
        print("Go on with step=propose.")
