"""`emulators optimise`: from screening, through optimisation, to a check on held-out years."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from omegaconf import DictConfig

from emulators.calibration.gains import Period, as_years, gains
from emulators.calibration.optimisation import optimise
from emulators.calibration.screening_runs import screened
from emulators.data.space import Space
from emulators.data.table import Floats
from emulators.design.folders import RunFolders
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, check_choice, counted, listing, warn
from emulators.files import atomic, publishing
from emulators.report import optimisation as section
from emulators.running.recording import record_runs
from emulators.running.records import SETTINGS, Records
from emulators.running.runs import Runner, Waiting
from emulators.search.strategy import Search
from emulators.waves.disk import locked
from emulators.workflows.config import require_published, typed
from emulators.workflows.notes import noting
from emulators.workflows.optimise_keys import Optimise
from emulators.workflows.printing import show_summary, table
from emulators.workflows.problem import Problem
from emulators.workflows.saving import write_csv, write_results
from emulators.workflows.values import as_text, matching_paths

SCREENING, SEARCH, DEFAULT = "screening", "search", "default"
"""The folders of runs. Those for held-out years are called check-MEMBER."""
FILES = ("optimisation.nc", "screening.nc", "best.csv", "runs.csv", "pareto.csv", "gain.csv", "report.html")
_FOR_RECORD = ("results", "key", "failed", "replace")


def run(config: DictConfig) -> float | None:
    job = typed(config, Optimise)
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
        problem = Problem.of(job)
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


def _solve(job: Optimise, problem: Problem, out: Path) -> list[xr.Dataset]:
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


def _gains(problem: Problem, result: xr.Dataset, out: Path, running: dict[str, Any]) -> xr.Dataset:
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


def _publish(job: Optimise, out: Path, results: list[xr.Dataset], notes: list[str]) -> None:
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


def _propose(job: Optimise, space: Space, waiting: Waiting, out: Path) -> None:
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


def _record(job: Optimise, out: Path) -> None:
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
