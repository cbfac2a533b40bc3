"""`emulators optimise`: from screening, through optimisation, to a check on held-out years."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from omegaconf import DictConfig

from emulators.core.files import atomic, publishing
from emulators.core.folders import locked
from emulators.core.types import Floats
from emulators.data.alignment import is_latitude
from emulators.data.io.netcdf import NETCDF, observed_names
from emulators.data.io.sources import read_table
from emulators.data.names import select
from emulators.data.observations import Observations
from emulators.data.space import Space, as_space
from emulators.design.run_folders import RunFolders
from emulators.emulator import Emulator
from emulators.errors import DataError, EmulatorError, check_choice, counted, listing, warn
from emulators.optimisation.gains import Period, as_years, gains, region_masks, split_years
from emulators.optimisation.objectives import Goal
from emulators.optimisation.optimise import optimise, screened
from emulators.optimisation.strategy import Search
from emulators.report import optimisation as section
from emulators.runs.batches import Runner, Waiting
from emulators.runs.by_hand import record_runs
from emulators.runs.outputs import read_output
from emulators.runs.program import Program
from emulators.runs.records import SETTINGS, Records
from emulators.workflows.config import as_source, as_text, as_texts, imported, matching_paths, require_published, typed
from emulators.workflows.printing import noting, show_summary, table
from emulators.workflows.saving import write_csv, write_results


@dataclass
class ProgramKeys:
    command: Any
    template: Any
    namelist: Any
    output: Any
    variables: Any
    stdin: str | None
    env: Any
    multipliers: Any
    ignore: Any


@dataclass
class CheckKeys:
    simulator: str | None
    command: Any
    template: Any
    namelist: Any


@dataclass
class OptimiseKeys:
    space: Any
    simulator: str | None
    vectorised: bool
    program: ProgramKeys
    sites: str | None
    observations: Any
    outputs: Any
    objective: Any
    maximise: bool
    weights: str | None
    held_out: Any
    check: CheckKeys
    regions: Any
    screen: Any
    keep: int | None
    screen_outputs: Any
    screen_by: str
    method: str
    budget: int
    initial: int | None
    batch: int | None
    patience: int | None
    seed: int
    workers: int | None
    time_limit: float | None
    slurm: Any
    retry: bool
    step: str
    results: Any
    key: str | None
    failed: Any
    replace: bool
    out: str
    title: str | None


_NEED_OBSERVATIONS = ("outputs", "objective", "weights", "held_out", "regions")


@dataclass
class OptimisationTask:
    space: Space
    simulator: Any
    checker: Any
    """Another simulator for the held-out years, if they need one."""
    scoring: dict[str, Any]
    """The arguments of `optimise` that say how a run is scored."""
    held_out: xr.Dataset | None
    regions: Any

    @classmethod
    def of(cls, job: OptimiseKeys) -> "OptimisationTask":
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


def _require_one_simulator(job: OptimiseKeys) -> None:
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


def _checker(job: OptimiseKeys, space: Space) -> Any:
    changes = {key: value for key, value in asdict(job.check).items() if value is not None}
    if not changes:
        return None
    if job.held_out is None or job.step == "propose":
        raise EmulatorError("check is a run for the years in held_out. It needs those, and step=run.")
    checker = _simulator(job, changes)
    if isinstance(checker, Program):  # Its faults would otherwise show only after the search.
        checker.prepared(space, Path(job.out).expanduser())
    return checker


def _simulator(job: OptimiseKeys, changes: dict[str, Any]) -> Any:
    if name := changes.get("simulator") or (None if changes else job.simulator):
        if not name.endswith(".safetensors"):
            return imported(name)
        from emulators.checkpoint.storage import load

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


def _chosen(observed: xr.Dataset, job: OptimiseKeys) -> tuple[xr.Dataset, Any]:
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


SCREENING, SEARCH, DEFAULT = "screening", "search", "default"
"""The folders of runs. Those for held-out years are called check-MEMBER."""
FILES = ("optimisation.nc", "screening.nc", "best.csv", "runs.csv", "pareto.csv", "gain.csv", "report.html")
_FOR_RECORD = ("results", "key", "failed", "replace")


def run(config: DictConfig) -> float | None:
    job = typed(config, OptimiseKeys)
    check_choice("step", job.step, ("run", "propose", "record"))
    out = Path(job.out).expanduser()
    if job.step == "record":
        _record(job, out)
        return None
    if idle := [key for key in _FOR_RECORD if getattr(job, key)]:
        raise EmulatorError(f"{idle[0]} is for step=record.")
    if not job.screen and (idle := [key for key in ("keep", "screen_outputs") if getattr(job, key) is not None]):
        raise EmulatorError(f"{idle[0]} is for the screening. Add screen=true.")
    if job.sites:
        require_published(config, job.sites)
    with noting() as notes:
        problem = OptimisationTask.of(job)
    # The search's own faults are found before the screening spends its runs.
    batch = 1 if job.batch is None else job.batch
    Search(problem.space, job.budget, job.method, job.seed, job.initial, job.patience, batch)
    with locked(out, wait=False):
        if done := sum(1 for _ in out.glob("*/records/*.nc")):
            print(f"Resuming {out}, which has {counted(done, 'finished run')}.", flush=True)
        try:
            with noting() as more:
                results = _solve(job, problem, out)
        except Waiting as waiting:
            _propose(job, problem.space, waiting, out)
            return None
        _publish(job, out, results, [*notes, *more])
    return None if "objective" in results[-1].dims else float(results[-1]["best_value"])


def _solve(job: OptimiseKeys, problem: OptimisationTask, out: Path) -> list[xr.Dataset]:
    running = {key: getattr(job, key) for key in ("workers", "time_limit", "slurm", "vectorised", "retry")}
    space = problem.space
    results = []
    if job.screen:
        screening, space = screened(
            problem.simulator,
            space,
            None if job.screen is True else job.screen,
            job.keep,
            as_text(job.screen_outputs),
            job.screen_by,
            problem.goal(),
            folder=out / SCREENING,
            **running,
        )
        results.append(screening)
        print(f"Screening keeps {len(space.free)} of the parameters: {listing(space.free, 20)}.", flush=True)
    options = {key: getattr(job, key) for key in ("method", "batch", "initial", "patience")}
    result = optimise(
        problem.simulator, space, job.budget, job.seed, **problem.scoring, **options, folder=out / SEARCH, **running
    )
    result.attrs["emulated"] = int(isinstance(problem.simulator, Emulator))
    if "observed" in problem.scoring:
        result = result.merge(_gains(problem, result, out, running), combine_attrs="override")
    if job.held_out is not None:
        years = as_years(job.held_out)
        unbroken = len(years) == years[-1] - years[0] + 1 > 1
        result.attrs["held_out"] = f"{years[0]}–{years[-1]}" if unbroken else listing(years)
    return [*results, result]


def _gains(problem: OptimisationTask, result: xr.Dataset, out: Path, running: dict[str, Any]) -> xr.Dataset:
    """The default and the optimum are read from the search's records, and run only where those lack them."""
    space = problem.space
    first, best = result.isel(run=0), result.isel(run=int(result["best_run"]))
    recorded = Records(out / SEARCH)

    def output(run: xr.Dataset) -> Any:
        found = recorded.run(run["member"].item(), run["x"].to_numpy())
        return found and found.output

    def made(simulator: Any, rows: list[Floats], folder: str) -> list[Any]:
        prefix = folder.partition("-")[0]
        with Runner(simulator, space, {"runs": rows}, folder=out / folder, prefix=prefix, **running) as runner:
            runs = runner.run(lambda: np.array(rows))
        for failed in (one for one in runs if one.failure):
            warn(f"{failed.member} in {out / folder} failed, so the comparison lacks it. {failed.failure}")
        return [one.output for one in runs]

    defaults = [space.defaults] if np.isfinite(space.defaults).all() else []
    optimal = output(best)
    default = None
    if defaults and np.allclose(first["x"], defaults[0], rtol=1e-12, atol=0):
        default = None if first["failure"].item() else output(first)
    elif defaults:
        (default,) = made(problem.simulator, defaults, DEFAULT)
    periods = {section.FITTED: Period(problem.goal(), default, optimal)}
    if problem.checker is not None:
        pair = made(problem.checker, [best["x"].to_numpy(), *defaults], f"check-{best['member'].item()}")
        optimal, default = (*pair, None)[:2]
    if problem.held_out is not None and optimal is not None:
        periods[section.HELD_OUT] = Period(problem.goal(problem.held_out), default, optimal)
    names = np.atleast_1d(result["objective"] if "objective" in result.dims else result.attrs["objective"]).tolist()
    return gains(periods, names, problem.regions)


def _publish(job: OptimiseKeys, out: Path, results: list[xr.Dataset], notes: list[str]) -> None:
    result = results[-1]
    tables = {"best.csv": section.parameters(result), "runs.csv": section.runs(result)}
    if "pareto" in result:
        tables["pareto.csv"] = section.pareto_runs(result)
    if "gain" in result:
        tables["gain.csv"] = section.gains(result)
    title = job.title or "Parameter optimisation"
    stored = {one.attrs["section"]: one for one in results}
    with publishing(out, FILES) as scratch:
        summary = write_results(scratch, title, stored=stored, tables=tables, drawn=results, notes=notes)
    varied = tables["best.csv"].query("note != 'held'").drop(columns="units")
    print(table("Parameters", varied.replace({np.nan: None}).to_dict("list")))
    show_summary(summary, out)


def _propose(job: OptimiseKeys, space: Space, waiting: Waiting, out: Path) -> None:
    """A table that is already there is left alone, as the user may be filling it in."""
    runs = waiting.table
    members = runs["member"].tolist()
    path = out / "proposed" / f"{members[0]}-{members[-1]}.csv"
    keys = as_text(asdict(job.program))
    template, namelist = keys["template"], keys["namelist"]
    if template or namelist:
        RunFolders.plan(runs, out / "runs", template, namelist, space, keys["multipliers"], keys["ignore"]).write()
    if not path.exists():
        with atomic(path) as scratch:
            write_csv(runs, scratch)
    print(f"{counted(len(runs), 'run')} to make: {path}")
    if template or namelist:
        print(f"Their folders are in {out / 'runs'}")
    print("Then give their results with step=record results=FILE.")


def _record(job: OptimiseKeys, out: Path) -> None:
    if not (folders := [out / name for name in (SCREENING, SEARCH, DEFAULT) if (out / name / SETTINGS).exists()]):
        raise EmulatorError(f"No runs have been proposed in {out}. Start with step=propose, or give the right out=.")
    counts = record_runs(
        folders,
        [] if job.results is None else matching_paths(job.results),
        key=job.key,
        variables=as_text(job.program.variables),
        failed=as_text(job.failed) or (),
        replace=job.replace,
    )
    print(counts.sentence)
    if counts.without_output:
        print(f"In the whole study, {counted(counts.without_output, 'run')} count as failed, unless values come later.")
    if not counts.waiting:
        print("Go on with step=propose.")
