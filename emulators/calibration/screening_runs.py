"""The runs that tell which parameters are worth optimising: the default, and a lattice over all the parameters."""

from typing import Any

import numpy as np
import xarray as xr

from emulators.data.names import Names, select
from emulators.data.reading import read
from emulators.data.space import Space
from emulators.design.designs import MOST_RUNS, design
from emulators.errors import EmulatorError, check_choice, check_count, counted, listing, warn
from emulators.ranking.screening import reduced_space, screen
from emulators.running.runs import Runner
from emulators.search.goal import Goal

RUNS_A_PARAMETER = 10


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
    if lacking := [one.name for one in space if one.default is None]:
        raise EmulatorError(f"Screening holds parameters at their defaults, and there is none for {listing(lacking)}.")
    with Runner(simulator, space, {"screen": runs}, prefix="screen", **running) as runner:
        default, *others = runner.run(lambda: design(space, runs, "lattice", default_run=True).to_numpy())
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
    ensemble = ensemble.assign({name: ("member", x[:, i]) for i, name in enumerate(space.names)})
    reference = default.member if by == "rmse" else None
    options: dict[str, Any] = {} if keep is None else {"most": keep, "threshold": 0}
    result = screen(read(ensemble, space.names, names, space), reference=reference, **options)
    return result, reduced_space(space, result)


def _alike(output: xr.Dataset, default: xr.Dataset, names: list[str]) -> bool:
    return all(name in output and output[name].notnull().equals(default[name].notnull()) for name in names)
