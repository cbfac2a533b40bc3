"""Whether each output's emulator may rule space out, and whether a better one could rule out more."""

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from emulators.data.observations import Observations
from emulators.matching.region import Cut

FEWEST_RUNS = 10
MOST_MISSED = 0.05
"""Pukelsheim's three-sigma rule, on which the cutoff rests, allows this chance of ruling out the truth."""
AIM = 0.005
"""An emulator's sd is widened until its chance is this low. The losses of all outputs and waves add up."""
WIDENINGS = np.geomspace(1, 10, 60)
LEAST_R2 = 0.2
DRAWS = 20_000
CHECKS = ("tested_runs", "r2", "rmse", "missed", "widening", "held_back")


def check_outputs(held_out: xr.Dataset, inside: np.ndarray, observations: Observations) -> xr.Dataset:
    """Test each observed output on held-out runs. Those `inside` the region so far count most, as it is used there.

    `held_back` is the reason that an output must not rule anything out, or is empty. `widening` is a factor for
    the emulator's sd.
    """
    rows = []
    for name, variance in zip(observations.names, observations.variance, strict=True):
        if name not in held_out["output"]:
            rows.append((0, np.nan, np.nan, np.nan, 1.0, "it could not be fitted"))
            continue
        own = held_out.sel(output=name)
        error, sd = (own["predicted"] - own["true"]).to_numpy(), own["sd"].to_numpy()
        scored = np.isfinite(error + sd)
        used = scored & inside if (scored & inside).sum() >= 2 * FEWEST_RUNS else scored
        if used.sum() < FEWEST_RUNS:
            rows.append(
                (used.sum(), np.nan, np.nan, np.nan, 1.0, f"fewer than {FEWEST_RUNS} held-out runs can test it")
            )
            continue
        chances = np.array([chance_of_ruling_out(error[used], (f * sd[used]) ** 2, variance) for f in WIDENINGS])
        missed, r2 = chances[0], float(own["r2"])
        widening = 1.0 if own["constant"] else WIDENINGS[min((chances > AIM).sum(), len(WIDENINGS) - 1)]
        reason = ""
        if missed > MOST_MISSED and not own["constant"]:
            reason = f"it is too sure of itself, and would rule out the truth {100 * missed:.1f} % of the time"
        elif r2 < LEAST_R2:
            reason = f"it explains little of the runs' variation, with R² of {r2:.2f}"
        rows.append((used.sum(), r2, np.sqrt(np.mean(error[used] ** 2)), missed, widening, reason))
    columns = zip(CHECKS, zip(*rows, strict=True), strict=True)
    return xr.Dataset(
        {key: ("observation", np.array(values)) for key, values in columns}, {"observation": observations.names}
    )


def chance_of_ruling_out(error: np.ndarray, emulator_variance: np.ndarray, observed_variance: float) -> float:
    """Were one of these runs the truth, and observed with error, the chance that its implausibility would pass 3."""
    reach = 3 * np.sqrt(emulator_variance + observed_variance)
    if not observed_variance:
        return float(np.mean(np.abs(error) > reach))
    tails = torch.tensor(np.stack([error - reach, -error - reach]) / np.sqrt(observed_variance))
    return float(torch.special.ndtr(tails).sum(dim=0).mean())


@torch.no_grad()
def share_removable(cut: Cut, points: Tensor, seed: int) -> float:
    """The share of NROY `points` that a perfect emulator is expected to rule out. No number of runs can do more."""
    mean, variance = (one[:, cut.criterion.outputs] for one in cut.emulator.moments(points))
    if cut.criterion.inflation is not None:
        variance = variance * cut.criterion.inflation
    rows = torch.arange(DRAWS, device=points.device) % len(points)
    noise = torch.empty_like(mean[rows]).normal_(generator=torch.Generator(points.device).manual_seed(seed))
    each = cut.criterion.each(mean[rows] + variance[rows].sqrt() * noise, torch.zeros_like(noise))
    return float((cut.criterion.combined(each) > cut.criterion.cutoff).double().mean())
