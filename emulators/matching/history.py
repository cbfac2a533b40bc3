"""The history match, each row's implausibility, and the simpler test of the mean against limits."""

import math
from typing import Any

import numpy as np
import torch
import xarray as xr

from emulators.data.observations import Observations, Observed
from emulators.data.rows import Rows
from emulators.data.space import Space, SpaceLike
from emulators.emulator import Emulator, row_labels
from emulators.errors import check_count, check_number, warn
from emulators.matching.candidates import Candidates
from emulators.matching.criterion import Criterion
from emulators.matching.safety import held_out_check
from emulators.matching.sifting import sift

TOLERANCE = 1e-3
AUDITED = 50_000
"""How many candidates every observation judges. The others are dropped as soon as they are ruled out."""


def implausibility(
    emulator: Emulator,
    observations: Observations | Observed,
    rows: Rows,
    *,
    nth: int = 1,
    cutoff: float = 3.0,
    tolerance: float = TOLERANCE,
) -> xr.DataArray:
    """Each row's largest implausibility over the observations, or its `nth` largest.

    Values are within `tolerance` of exact float64 ones, and on the same side of `cutoff`.
    A row whose prediction is NaN gets infinity.
    """
    check_number("tolerance", tolerance, 0, math.inf)
    criterion = Criterion.implausibility(emulator, observations, cutoff, nth)
    candidates = Candidates.from_rows(emulator, rows)
    values, *_ = sift(candidates, criterion, tolerance, 0, "Implausibility")
    return xr.DataArray(values, {"row": row_labels(candidates.labels)}, "row", "implausibility")


def history_match(
    emulator: Emulator,
    observations: Observations | Observed,
    candidates: int | Rows = 1_000_000,
    *,
    cutoff: float = 3.0,
    nth: int = 1,
    space: SpaceLike | None = None,
    keep: int | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """Find the candidates that are not ruled out yet (NROY).

    Args:
        emulator: It must predict every observed output.
        observations: `Observations`, or what `Observations.read` takes.
        candidates: How many uniform points to draw, or rows as `predict` takes them.
        cutoff: A candidate is ruled out if its implausibility is above this.
        nth: Judge by the n-th largest implausibility, so that n - 1 observations may disagree.
        space: Other ranges to draw some or all parameters from.
        keep: The most NROY points to return. By default, all.
        seed: For the drawn candidates.

    Returns:
        `nroy`, a verdict for each candidate; `nroy_fraction` and `nroy_fraction_error`; `points`;
        `ruled_out` and `ruled_out_alone` for each observation; and the check on held-out runs.
        docs/history-matching.md lists every variable.
    """
    criterion = Criterion.implausibility(emulator, observations, cutoff, nth)
    pool = Candidates.of(emulator, candidates, space, seed)
    result = _match(pool, criterion, keep, "nroy").assign_attrs(cutoff=criterion.cutoff, nth=criterion.nth)
    if not result["nroy_count"]:
        result = _explain_empty(result, pool, criterion)
    return result.merge(held_out_check(emulator, criterion), combine_attrs="no_conflicts")


def within_limits(
    emulator: Emulator,
    observations: Observations | Observed,
    candidates: int | Rows = 1_000_000,
    *,
    space: SpaceLike | None = None,
    keep: int | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """Find the candidates whose predicted mean is within every observation's limits.

    This ignores the emulator's error, so it rules out far more than `history_match` may.
    The result is laid out as that function's, with `within` in place of `nroy`.
    """
    criterion = Criterion.limits(emulator, observations)
    return _match(Candidates.of(emulator, candidates, space, seed), criterion, keep, "within")


def _match(pool: Candidates, criterion: Criterion, keep: int | None, name: str) -> xr.Dataset:
    keep = pool.count if keep is None else check_count("keep", keep, 0)
    verdicts, counts, audited, undefined = sift(pool, criterion, None, AUDITED, "Judging candidates")
    passed = int(np.count_nonzero(verdicts))
    fraction = passed / pool.count
    error = binomial_error(passed, pool.count)
    numbers = _first_true(verdicts, min(keep, passed))
    observed, space = criterion.observations, pool.space
    return xr.Dataset(
        {
            name: ("row", verdicts),
            f"{name}_count": passed,
            f"{name}_fraction": fraction,
            f"{name}_fraction_error": ((), error, {"long_name": "standard error from sampling"}),
            "points": (("point", "input"), pool.gather(numbers)),
            "ruled_out": (
                "observation",
                counts[0] / audited,
                {"long_name": "share of candidates that fail this observation"},
            ),
            "ruled_out_alone": (
                "observation",
                counts[1] / audited,
                {"long_name": "share that would pass without this observation"},
            ),
            "audited": ((), audited, {"long_name": "candidates behind ruled_out and ruled_out_alone"}),
            "undefined": ((), undefined, {"long_name": "candidates whose prediction is NaN"}),
            "skipped_observations": len(observed.skipped),
            **{
                f"observed_{key}": ("observation", getattr(observed, key))
                for key in ("value", "sd", "discrepancy", "lower", "upper")
            },
            **_cell_counts(criterion),
        },
        {
            "observation": observed.names,
            "point_row": ("point", numbers, {"long_name": "position among the candidates"}),
            **input_coords(space),
            **({} if pool.labels is None else {"row": row_labels(pool.labels)}),
        },
        {"candidates": "uniform" if pool.labels is None else "table"},
    )


def binomial_error(passed: int, count: int) -> float:
    """With none or all passing, the usual formula would claim certainty."""
    return math.sqrt(passed / count * (1 - passed / count) / count) or 1 / count


def input_coords(space: Space) -> dict[str, Any]:
    """What plots of points need to know of their space."""
    return {
        "input": space.names,
        "lower": ("input", space.lower),
        "upper": ("input", space.upper),
        "default": ("input", space.defaults),
        "scale": ("input", [parameter.scale for parameter in space]),
        "units": ("input", [parameter.units for parameter in space]),
    }


def _cell_counts(criterion: Criterion) -> dict[str, tuple[str, list[int], dict[str, str]]]:
    if not criterion.fields:
        return {}
    counts = [(1, 0, 0)] * len(criterion.outputs)
    counts += [(len(term.cells), term.unobserved, term.unemulated) for term in criterion.fields]
    meanings = {
        "cells": "cells compared",
        "cells_unobserved": "emulated cells with no observed value",
        "cells_unemulated": "observed cells that the emulator does not predict",
    }
    columns = zip(meanings.items(), zip(*counts, strict=True), strict=True)
    return {name: ("observation", list(column), {"long_name": meaning}) for (name, meaning), column in columns}


def _first_true(flags: np.ndarray, count: int) -> np.ndarray:
    """The positions of the first `count` true flags, without listing all the rest."""
    stop = count
    while np.count_nonzero(flags[:stop]) < count:
        stop *= 2
    return np.flatnonzero(flags[:stop])[:count]


def _explain_empty(result: xr.Dataset, pool: Candidates, criterion: Criterion) -> xr.Dataset:
    """Name the observation that stands in the way, and the candidate that came closest."""
    values, *_ = sift(pool, criterion, TOLERANCE, 0, "Finding the closest candidate", quiet=True)
    closest = pool.gather(np.array([values.argmin()]))
    with torch.no_grad():
        each = criterion.at(pool.emulator.reduced, pool.emulator.tensor(closest))
    least = float(criterion.combined(each))
    # The one that rules out most; among equals, the one that the closest candidate misses most.
    worst = np.lexsort([each[0].nan_to_num(torch.inf).cpu().numpy(), result["ruled_out"].to_numpy()])[-1]
    name = criterion.observations.names[worst]
    warn(
        f"No candidate is plausible. The observation of {name!r} rules out "
        f"{100 * float(result['ruled_out'][worst]):.4g} % of them, and the least implausibility found is "
        f"{least:.3g}, against a cutoff of {criterion.cutoff:g}."
    )
    return result.assign(least_implausibility=least, closest=("input", closest[0]), responsible=name)
