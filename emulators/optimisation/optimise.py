"""`optimise`: the best parameters of a simulator from few runs, and the screening runs that choose which to move."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from emulators.core.files import PathLike
from emulators.core.progress import progress
from emulators.data.categories import category_coords
from emulators.data.fields import Weights
from emulators.data.names import Names, select
from emulators.data.reading import read
from emulators.data.space import Space, SpaceLike, as_space
from emulators.design.space_filling import MOST_RUNS, make_design
from emulators.errors import DataError, EmulatorError, check_choice, check_count, counted, listing, warn
from emulators.optimisation.objectives import Goal, Tally
from emulators.optimisation.state import History, compromise, pareto_set
from emulators.optimisation.strategy import Search
from emulators.runs.batches import Runner
from emulators.runs.outputs import Run
from emulators.sensitivity.screening import reduced_space, screen

RUNS_A_PARAMETER = 10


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
    folder: PathLike | None = None,
    workers: int | None = None,
    time_limit: float | None = None,
    slurm: Mapping[str, Any] | None = None,
    vectorised: bool = False,
    retry: bool = False,
    accept_changes: bool = False,
) -> xr.Dataset:
    """Bayesian optimisation of a simulator: minimise what `f` returns or, given `observed`, its misfit.

    Args:
        f: A function of an array of the parameters in the order of `space`, a `Program`, an `Emulator`,
            or None to exchange runs by files.
        space: The parameters and their ranges, as `Space` takes them. If all have defaults, those are run first.
        budget: The most runs to make, failed ones included.
        seed: For the first design and the proposals.
        observed: What `f` should return: an array, a Series or a DataArray, or these by name. NaN is a gap.
        objective: `rmse` (the default), `nse`, `kge`, `mae`, or a function of (simulated, observed).
            A list of them, or several observed outputs, give a Pareto set.
        weights: `area`, or a weight for each observed value, or these by name.
        maximise: Whether a score of your own, from `f` or `objective`, is better when higher.
        method: `gp`, or `asmo` for the method of the CLM4 study.
        batch: How many runs are proposed at once. By default, one for each worker.
        initial: The size of the first design.
        patience: Stop when this many runs in a row bring no gain. For `asmo` it is five for each parameter.
        folder: Where each run is recorded as it ends. The same call resumes from it.
        workers: How many runs go on at once. By default one, or on Slurm the whole batch.
        time_limit: Seconds after which a run is stopped, and counts as failed.
        slurm: Options for submitit, such as `partition`. Each run is then a job.
        vectorised: Whether `f` takes (runs, parameters), and gives a result for each row.
        retry: Whether to make the folder's failed runs again.
        accept_changes: Whether to keep the folder's runs although the simulator has changed since it made them.

    Returns:
        A Dataset with `best_x` over `input`, `best_value`, `best_run` and `default_value`; `x` over (run, input); and
        `value`, `best_so_far`, `member` and `failure` over `run`. With several objectives, the values have a last
        dimension `objective`, `pareto` marks the Pareto set, and the best run is the best compromise.

    Raises:
        DataError: If what `f` returns does not fit `observed`.
        EmulatorError: If an option is out of range, no run gives a score, or `folder` was made with other settings or
            another simulator.
        Waiting: If `f` is None, and the proposed runs have not been recorded yet.

    Example:
        >>> result = em.optimise(lambda x: (x[0] - 0.3) ** 2, {"a": (0, 1)}, budget=15)
        >>> result["best_x"].round(2).item(), result.sizes["run"]
        (0.3, 15)
    """
    space = as_space(space)
    goal = Goal(objective, observed, weights, maximise)
    settings = {"method": method, "seed": seed, "maximise": maximise, "observed": goal.observed}
    settings |= {"weights": goal.recorded_weights, "objective": [score.name for score in goal.objectives]}
    running: dict[str, Any] = {"time_limit": time_limit, "slurm": slurm, "vectorised": vectorised, "retry": retry}
    runner = Runner(f, space, settings, folder=folder, workers=workers, accept_changes=accept_changes, **running)
    search = Search(space, budget, method, seed, initial, patience, runner.workers if batch is None else batch)
    record = _Record(search, goal)
    with runner, progress("Optimising", search.budget) as update:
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
    """The result of `optimise`. With one objective, that dimension is left out."""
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
            **{name: ("input", [getattr(p, name) for p in space]) for name in ("units", "scale")},
            **category_coords(space.categories, space.names),
        },
        {"section": "optimisation", "method": search.method, "seed": search.seed},
    )
    if len(goal.names) > 1:
        return result
    return result.drop_vars("pareto").isel(objective=0, drop=True).assign_attrs(objective=goal.names[0])


def screened(
    simulator: Any,
    space: Space,
    runs: int | None,
    keep: int | None,
    outputs: Names | None,
    by: str,
    goal: Goal,
    **running: Any,
) -> tuple[xr.Dataset, Space]:
    """The screening, and the space with every other parameter held at its default. No observed value is used.

    By `rmse`, each output is its distance from the default run, as in the CLM4 study. That folds each effect in two,
    which MARS fits less well than the `whole` output.
    """
    check_choice("screen_by", by, ("whole", "rmse"))
    free = len(space.free)
    runs = check_count("screen", RUNS_A_PARAMETER * free if runs is None else runs, 2 * free + 5, MOST_RUNS["lattice"])
    if keep is not None:
        check_count("keep", keep, 1, free)
    if lacking := [p.name for p in space if p.default is None]:
        raise EmulatorError(f"Screening holds parameters at their defaults, and there is none for {listing(lacking)}.")
    with Runner(simulator, space, {"screen": runs}, prefix="screen", **running) as runner:
        default, *others = runner.run(lambda: space.matrix(make_design(space, runs, "lattice", default_run=True)))
    if default.output is None:
        raise EmulatorError(f"Screening needs the default run, {default.member}, which failed. {default.failure}")
    goal.vector(default.output)  # Outputs that do not fit the observations are refused before more runs are spent.
    given = list(map(str, default.output))
    names = select(outputs or [name for name in goal.observed if name in given] or "*", given, "simulated output")
    whole = [default, *(run for run in others if run.output is not None and _alike(run.output, default.output, names))]
    if lost := sorted({run.member for run in others} - {run.member for run in whole}):
        warn(f"The screening leaves out {counted(len(lost), 'run')} that failed or fell short: {listing(lost, 5)}.")
    x = np.array([run.x for run in whole])
    ensemble = xr.concat(
        [run.output[names] for run in whole if run.output is not None], "member", coords="minimal", compat="override"
    )
    ensemble = ensemble.assign_coords(member=[run.member for run in whole])
    ensemble = ensemble.assign({name: ("member", space[name].shown(x[:, i])) for i, name in enumerate(space.names)})
    reference = default.member if by == "rmse" else None
    options: dict[str, Any] = {} if keep is None else {"most": keep, "threshold": 0}
    result = screen(read(ensemble, space.names, names, space), reference=reference, **options)
    return result, reduced_space(space, result)


def _alike(output: xr.Dataset, default: xr.Dataset, names: list[str]) -> bool:
    return all(name in output and output[name].notnull().equals(default[name].notnull()) for name in names)
