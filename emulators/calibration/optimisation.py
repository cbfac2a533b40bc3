"""`optimise`: the best parameters of a simulator, from few runs of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from emulators.data.gathering import Weights
from emulators.data.space import SpaceLike, as_space
from emulators.errors import DataError, EmulatorError, counted, warn
from emulators.progress import progress
from emulators.running.runs import Run, Runner
from emulators.search.goal import Goal
from emulators.search.history import History
from emulators.search.pareto import compromise, pareto_set
from emulators.search.strategy import Search
from emulators.search.tally import Tally


def optimise(
    f: Any,
    space: SpaceLike,
    budget: int = 133,
    seed: int = 0,
    *,
    observed: Any = None,
    objective: Any = None,
    weights: Weights = None,
    maximise: bool = False,
    method: str = "gp",
    batch: int | None = None,
    initial: int | None = None,
    patience: int | None = None,
    **running: Any,
) -> xr.Dataset:
    """Minimise what `f` returns or, given `observed`, its misfit. The result has `best_value`, `best_x` and every run.

    Args:
        f: A function of an array of the parameters in the order of `space`, a `Program`, an `Emulator`,
            or None to exchange runs by files.
        budget: The most runs to make, failed ones included.
        observed: What `f` should return: an array, a Series or a DataArray, or these by name. NaN is a gap.
        objective: `rmse` (the default), `nse`, `kge`, `mae`, or a function of (simulated, observed).
            A list of them, or several observed outputs, give a Pareto set.
        weights: `area`, or a weight for each observed value, or these by name.
        maximise: Whether a score of your own, from `f` or `objective`, is better when higher.
        method: `gp`, or `asmo` for the method of the CLM4 study.
        batch: How many runs are proposed at once. By default, one for each worker.
        initial: The size of the first design.
        patience: Stop when this many runs in a row bring no gain. For `asmo` it is five for each parameter.
        running: How runs are made and kept, such as `workers` and `folder`. See docs/simulators.md.
    """
    space = as_space(space)
    goal = Goal(objective, observed, weights, maximise)
    # Faults are found before the runner makes a folder.
    Search(space, budget, method, seed, initial, patience, 1 if batch is None else batch)
    settings = {"method": method, "seed": seed, "maximise": maximise, "observed": goal.observed}
    settings |= {"weights": goal.weights, "objective": [one.name for one in goal.objectives]}
    with Runner(f, space, settings=settings, **running) as runner:
        search = Search(space, budget, method, seed, initial, patience, batch or runner.workers)
        record = _Record(search, goal)
        with progress("Optimising", search.budget) as update:
            while not (stopped := search.stopped(record.history)):
                record.add(runner.run(lambda: search.propose(record.history)))
                update(len(record.runs))
    result = _result(search, record).assign_attrs(stopped=stopped)
    if (failed := int(record.history.failed.sum())) > len(record.runs) / 2:
        warn(f"{failed:,} of the {len(record.runs):,} runs failed. The first: {next(filter(None, record.faults))}")
    return result


class _Record:
    """The finished runs, and their scores."""

    def __init__(self, search: Search, goal: Goal):
        self.goal, self.tally = goal, Tally(goal)
        self.runs: list[Run] = []
        self.batches: list[int] = []
        self.history = History(np.empty((0, len(search.cube.space))), np.empty((0, 1)))
        self._any_output = False

    def add(self, runs: Sequence[Run]) -> None:
        """An output that does not fit the observations is that run's fault if another's fits, and else the user's."""
        self.batches += [self.batches[-1] + 1 if self.batches else 0] * len(runs)
        vectors, misfits = [], []
        for run in runs:
            vector, failure = None, run.failure
            try:
                if run.output is not None:
                    vector = self.goal.vector(run.output)
            except DataError as error:
                failure = str(error)
                misfits.append(error)
            vectors.append(vector)
            self._any_output |= vector is not None
            self.runs.append(run._replace(output=None, failure=failure))
        if misfits and not self._any_output:
            raise misfits[0]
        self.tally.add(vectors)
        x = np.vstack([self.history.x, *(run.x for run in runs)])
        self.history = History(x, self.tally.losses, self.tally.streams, self.history.initial or len(runs))
        if self.history.failed.all() and self._any_output and len(x) > 2:
            raise self.nothing_worked()

    @property
    def faults(self) -> list[str]:
        return [run.failure or fault for run, fault in zip(self.runs, self.tally.faults, strict=True)]

    def nothing_worked(self) -> EmulatorError:
        return EmulatorError(f"None of the {counted(len(self.runs), 'run')} gave a score. The first: {self.faults[0]}")


def _result(search: Search, record: _Record) -> xr.Dataset:
    """With several objectives, the best run is the best compromise. With one, that dimension is left out."""
    space, history, goal, values = search.cube.space, record.history, record.goal, record.tally.values
    if history.failed.all():
        raise record.nothing_worked()
    best = compromise(history.losses)
    sign = np.where(goal.maximised, -1, 1)
    has_default = search.default is not None and np.allclose(history.x[0], search.default, rtol=1e-12, atol=0)
    result = xr.Dataset(
        {
            "x": (("run", "input"), history.x),
            "value": (("run", "objective"), values),
            "best_so_far": (("run", "objective"), sign * np.fmin.accumulate(sign * values)),
            "member": ("run", [run.member for run in record.runs]),
            "failure": ("run", record.faults),
            "batch": ("run", record.batches),
            "initial": ("run", np.equal(record.batches, 0)),
            "pareto": ("run", pareto_set(history.losses)),
            "best_run": best,
            "best_x": ("input", history.x[best]),
            "best_value": ("objective", values[best]),
            "default_value": ("objective", np.where(has_default, values[0], np.nan)),
            "maximise": ("objective", goal.maximised),
            **{name: ("input", getattr(space, name)) for name in ("lower", "upper")},
            "default": ("input", space.defaults),
        },
        {
            "input": space.names,
            "objective": goal.names,
            **{name: ("input", [getattr(one, name) for one in space]) for name in ("units", "scale")},
        },
        {"section": "optimisation", "method": search.method, "seed": search.seed},
    )
    if len(goal.names) > 1:
        return result
    return result.drop_vars("pareto").isel(objective=0, drop=True).assign_attrs(objective=goal.names[0])
