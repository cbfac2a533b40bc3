"""The next wave's design: a maximin choice among uniform points of the NROY region."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
import xarray as xr

from emulators.data.ensemble import first_with_same_inputs
from emulators.data.observations import Observations, Observed
from emulators.data.reading import Rows, as_matrix
from emulators.data.space import SpaceLike
from emulators.data.uncertainties import Covariance
from emulators.design.cube_map import CubeMap
from emulators.design.failure_model import FailureModel
from emulators.design.unit_cube import maximin_subset
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, check_count, counted, warn
from emulators.history_matching.failed_runs import failure_map
from emulators.history_matching.nroy_sampling import sample_region
from emulators.history_matching.rule import RISK, Region, RuleOptions, as_emulators, inputs_for
from emulators.models.scaling import InputEncoder

MOST_RUNS = 10_000


def next_wave(
    emulator: Emulator | Sequence[Emulator],
    observations: Observations | Observed,
    n: int = 500,
    *,
    confidence: float | None = None,
    cutoff: float | None = None,
    nth: int | None = None,
    observation_covariance: Covariance | None = None,
    space: SpaceLike | None = None,
    failures: FailureModel | xr.Dataset | None = None,
    risk: float = RISK,
    away_from: Rows | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Design the next wave: NROY parameter sets that are far from each other and from the emulators' training runs.

    Args:
        emulator: One, or each wave's in order.
        observations: `Observations`, or what `Observations.read` takes.
        n: How many runs, up to 10,000.
        confidence: The least chance that the true parameters pass all the emulators.
        cutoff, nth, observation_covariance: With `confidence`, these give the rule, as in `history_match`.
        space: Other ranges than the first emulator's, for some or all parameters.
        failures: The result of `failure_analysis`. By default, the last emulator's own failed runs show where to avoid.
        risk: No run is proposed whose probability of failure is higher.
        away_from: More rows to keep clear of, such as runs that are still in the queue.
        seed: For the draws.

    Returns:
        A row for each run, in the parameters' own units. Its `attrs` has `nroy_fraction` and `nroy_fraction_error`.
        There are fewer than `n`, with a warning, if the region holds no more new sets.

    Raises:
        EmulatorError: Nothing is plausible, every plausible set has been run, or an option is out of its range.
        DataError: The observations, `failures` or `away_from` do not fit the emulators.

    Example:
        >>> line = em.from_function(lambda x: x, {"a": (0, 1)})
        >>> observed = {"name": ["y"], "value": [0.5], "sd": [0.05]}
        >>> design = em.next_wave(line, observed, n=5, cutoff=3)
        >>> design.shape, bool(design["a"].between(0.35, 0.65).all())
        ((5, 1), True)
    """
    options = RuleOptions(confidence, cutoff, nth, observation_covariance)
    region = Region.of(emulator, observations, options, space, failures, risk)
    names, known = region.space.names, []
    for wave in (wave for wave in as_emulators(emulator) if wave.data and {*names} <= {*wave.inputs}):
        found = failure_map(wave)
        known.append(
            inputs_for(region.space, wave.space, torch.tensor(found.x if found else wave.training_data().x)).numpy()
        )
    if failures is None and region.cuts and region.has_inputs_of(region.cuts[-1].emulator):
        region = replace(region, failures=region.cuts[-1].failures)
    if away_from is not None:
        known.append(as_matrix(away_from, region.space)[0])
    return design_within(region, n, np.vstack([np.empty((0, len(names))), *known]), seed)


def design_within(region: Region, n: int, existing: np.ndarray, seed: int) -> pd.DataFrame:
    """A maximin choice among uniform points of the region, away from the `existing` rows."""
    n = check_count("n", n, 1, MOST_RUNS)
    pool = sample_region(region, max(10 * n, 2000), seed, 1)
    if not pool.sizes["point"]:
        raise EmulatorError(f"There is no next wave. {pool.attrs['empty']}")
    existing = existing[np.isfinite(existing).all(axis=1)]
    x = np.vstack([existing, pool["points"].to_numpy()])
    is_first = first_with_same_inputs(x) == np.arange(len(x))
    x = x[len(existing) :][is_first[len(existing) :]]
    if not len(x):
        raise EmulatorError("There is no next wave: every plausible parameter set has been run.")
    if len(x) < n:
        warn(f"The plausible region holds only {counted(len(x), 'new parameter set')}, not {n:,}.")
    scaler = InputEncoder(region.space).to(region.device)
    # Distances add up over the blocks, so that a few shared inputs are not lost among all the others.
    readers = np.zeros(len(region.space))
    for cut in region.cuts[-1:]:
        for block in cut.blocks:
            readers[[region.space.names.index(cut.emulator.inputs[i]) for i in block.reads]] += 1
    weights = torch.tensor(readers.clip(1)[scaler.owners] ** 0.5, device=region.device)
    evened = CubeMap(region.space, region.device).evened
    points, others = (scaler(evened(torch.tensor(rows, device=region.device))) * weights for rows in (x, existing))
    chosen = maximin_subset(points, min(n, len(x)), others[others.isfinite().all(dim=1)])
    design = region.space.table(x[chosen.cpu().numpy()])
    design.attrs = {key: float(pool[key]) for key in ("nroy_fraction", "nroy_fraction_error")}
    return design
