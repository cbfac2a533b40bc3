"""`optimise`: the best parameters of a simulator, from few runs of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from emulators.data.gathering import Weights
from emulators.data.space import SpaceLike, as_space
from emulators.data.table import Floats
from emulators.errors import DataError, EmulatorError, counted, warn
from emulators.progress import progress
from emulators.running.runs import Run, Runner
from emulators.search.goal import Goal, Scored
from emulators.search.history import History
from emulators.search.pareto import compromise, pareto_set
from emulators.search.strategy import Search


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

    scored: Scored

    def __init__(self, search: Search, goal: Goal):
        self.goal = goal
        self.runs: list[Run] = []
        self.batches: list[int] = []
        self.history = History(np.empty((0, len(search.cube.space))), np.empty((0, 1)))
        self._vectors: list[Floats | None] = []

    def add(self, runs: Sequence[Run]) -> None:
        """An output that does not fit the observations is that run's fault if another's fits, and else the user's."""
        self.batches += [self.batches[-1] + 1 if self.batches else 0] * len(runs)
        misfits = []
        for run in runs:
            vector, failure = None, run.failure
            try:
                if run.output is not None:
                    vector = self.goal.vector(run.output)
            except DataError as error:
                failure = str(error)
                misfits.append(error)
            self._vectors.append(vector)
            self.runs.append(run._replace(output=None, failure=failure))
        if misfits and all(one is None for one in self._vectors):
            raise misfits[0]
        self.scored = self.goal.scored(self._vectors)
        x = np.array([run.x for run in self.runs])
        self.history = History(x, self.scored.losses, self.scored.streams, self.batches.count(0))
        if self.history.failed.all() and any(one is not None for one in self._vectors) and len(x) > 2:
            raise self.nothing_worked()

    @property
    def faults(self) -> list[str]:
        rows = zip(self.runs, self._vectors, self.scored.faults, strict=True)
        return [run.failure if vector is None else fault for run, vector, fault in rows]

    def nothing_worked(self) -> EmulatorError:
        return EmulatorError(f"None of the {counted(len(self.runs), 'run')} gave a score. The first: {self.faults[0]}")


def _result(search: Search, record: _Record) -> xr.Dataset:
    """With several objectives, the best run is the best compromise. With one, that dimension is left out."""
    space, history, scored = search.cube.space, record.history, record.scored
    if history.failed.all():
        raise record.nothing_worked()
    best = compromise(history.losses)
    sign = np.where(scored.maximise, -1, 1)
    has_default = search.default is not None and np.allclose(history.x[0], search.default, rtol=1e-12, atol=0)
    result = xr.Dataset(
        {
            "x": (("run", "input"), history.x),
            "value": (("run", "objective"), scored.values),
            "best_so_far": (("run", "objective"), sign * np.fmin.accumulate(sign * scored.values)),
            "member": ("run", [run.member for run in record.runs]),
            "failure": ("run", record.faults),
            "batch": ("run", record.batches),
            "initial": ("run", np.equal(record.batches, 0)),
            "pareto": ("run", pareto_set(history.losses)),
            "best_run": best,
            "best_x": ("input", history.x[best]),
            "best_value": ("objective", scored.values[best]),
            "default_value": ("objective", np.where(has_default, scored.values[0], np.nan)),
            "maximise": ("objective", scored.maximise),
            **{name: ("input", getattr(space, name)) for name in ("lower", "upper")},
            "default": ("input", space.defaults),
        },
        {
            "input": space.names,
            "objective": scored.names,
            **{name: ("input", [getattr(one, name) for one in space]) for name in ("units", "scale")},
        },
        {"section": "optimisation", "method": search.method, "seed": search.seed},
    )
    if len(scored.names) > 1:
        return result
    return result.drop_vars("pareto").isel(objective=0, drop=True).assign_attrs(objective=scored.names[0])
