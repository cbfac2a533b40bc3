"""Whether each output's emulator may rule space out, and whether a better one could rule out more."""

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from emulators.data.observations import Observations
from emulators.matching.rule import Rule
from emulators.validation.error_model import VALUES, standardised

FEWEST_RUNS = 10
MOST_MISSED = 0.05
"""Pukelsheim's three-sigma rule, on which the cutoff rests, allows this chance of ruling out the truth."""
AIM = 0.005
"""An emulator's sd is widened until its chance is this low. The losses of all outputs and waves add up."""
WIDENINGS = np.geomspace(1, 10, 60)
LEAST_R2 = 0.2
CHECKS = ("tested_runs", "r2", "rmse", "held_back", "missed", "widening")


def check_outputs(
    held_out: xr.Dataset, inside: np.ndarray, observations: Observations, widened: bool, strict: bool = True
) -> xr.Dataset:
    """Test each observed output on held-out runs. Those `inside` the region so far count most, as it is used there.

    `held_back` is the reason that an output must not rule anything out, or is empty. Unless `strict`, the one
    reason is that it could not be fitted. A `widened` study also gets `widening`, a factor for the emulator's sd.
    """
    rows = []
    for name, variance in zip(observations.names, observations.variance, strict=True):
        if name not in held_out["output"]:
            rows.append((0, np.nan, np.nan, "it could not be fitted", np.nan, 1.0))
            continue
        own = held_out.sel(output=name)
        error, sd = (own["predicted"] - own["true"]).to_numpy(), own["sd"].to_numpy()
        scored = np.isfinite(error + sd)
        used = scored & inside if (scored & inside).sum() >= 2 * FEWEST_RUNS else scored
        if used.sum() < FEWEST_RUNS:
            reason = f"fewer than {FEWEST_RUNS} held-out runs can test it"
            rows.append((used.sum(), np.nan, np.nan, reason * strict, np.nan, 1.0))
            continue
        missed, widening = _widening(error[used], sd[used], variance) if widened and not own["constant"] else (0, 1)
        r2, reason = float(own["r2"]), ""
        if missed > MOST_MISSED:
            reason = f"it is too sure of itself, and would rule out the truth {100 * missed:.1f} % of the time"
        elif r2 < LEAST_R2:
            reason = f"it explains little of the runs' variation, with R² of {r2:.2f}"
        rows.append((used.sum(), r2, np.sqrt(np.mean(error[used] ** 2)), reason * strict, missed, widening))
    columns = zip(CHECKS if widened else CHECKS[:-2], zip(*rows, strict=True), strict=False)
    return xr.Dataset(
        {key: ("observation", np.array(values)) for key, values in columns}, {"observation": observations.names}
    )


def _widening(error: np.ndarray, sd: np.ndarray, variance: float) -> tuple[float, float]:
    """The rule of a study of format 1: an output's chance of losing the truth, and the factor that makes it `AIM`."""
    chances = np.array([chance_of_ruling_out(error, (factor * sd) ** 2, variance) for factor in WIDENINGS])
    return chances[0], WIDENINGS[min((chances > AIM).sum(), len(WIDENINGS) - 1)]


def chance_of_ruling_out(error: np.ndarray, emulator_variance: np.ndarray, observed_variance: float) -> float:
    """Were one of these runs the truth, and observed with error, the chance that its implausibility would pass 3."""
    reach = 3 * np.sqrt(emulator_variance + observed_variance)
    if not observed_variance:
        return float(np.mean(np.abs(error) > reach))
    tails = torch.tensor(np.stack([error - reach, -error - reach]) / np.sqrt(observed_variance))
    return float(torch.special.ndtr(tails).sum(dim=0).mean())


@torch.no_grad()
def share_removable(rule: Rule, points: Tensor, seed: int) -> float:
    """The share of NROY `points` that a perfect emulator is expected to rule out. No number of runs can do more."""
    terms, twins = rule.terms, rule.twins
    mean, variance = (one.cpu() for one in terms.at(points[: max(100, VALUES // len(terms))]))
    observed, value = terms.variance.cpu(), terms.value.cpu()
    runs = torch.randint(len(twins.errors), (len(mean),), generator=torch.Generator().manual_seed(seed))
    simulated = mean + twins.errors.error[runs] * (variance + observed).sqrt()
    perfect = rule.score_of(None, twins.without_emulator(observed))
    return float((perfect(standardised(value - simulated, observed)) > perfect.cutoff).double().mean())
