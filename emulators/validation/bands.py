"""The bands of a rollout: its standard deviation at each lead time, calibrated on held-out rollouts.

sd = factor(lead) × (variance / typical) ** (power / 2). `variance` is that of one step, which for a state is averaged
over the steps so far. So bands are wider where the steps were less sure, as far as held-out errors bear that out.
"""

from collections.abc import Sequence

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from emulators.core.types import Floats, Ints
from emulators.data.folds import spread_sample
from emulators.data.grids.chains import Chains
from emulators.emulator import Emulator
from emulators.validation.scores import half_width

LEVEL = 0.9
"""The band whose coverage is matched, and scored."""
POWERS = (0.0, 0.5, 1.0)
WIDENING = 1.3
"""Each span of lead times whose errors are pooled is so much longer than the one before."""
FEWEST_ERRORS = 50
"""In a span."""
MOST_KEPT, MOST_LEADS = 300, 500
"""Of the held-out rollouts, whose standardised errors are kept."""
_TINY = 1e-300


def fit_bands(outputs: Sequence[str], chains: Chains, error: Floats, variance: Floats, whole: np.ndarray) -> xr.Dataset:
    """From held-out rollouts: true minus predicted, and the variance, each (entries, outputs).

    The standardised errors of some of the chains that are marked `whole` are kept too.
    """
    lead = chains.lead + 1
    span = _spans(lead)
    knots = np.bincount(span, lead) / np.bincount(span)
    typical = np.nan_to_num(np.ma.median(np.ma.masked_invalid(variance), axis=0).filled(0))
    relative = _relative(torch.tensor(variance), torch.tensor(typical)).numpy()
    powers, factors = zip(
        *(_fitted(np.abs(own), size, lead, span, knots) for own, size in zip(error.T, relative.T, strict=True)),
        strict=True,
    )
    bands = xr.Dataset(
        {
            "factor": (("output", "lead"), np.array(factors)),
            "power": ("output", np.array(powers)),
            "typical": ("output", typical),
        },
        {"output": list(outputs), "lead": knots},
        {"longest": int(lead.max())},
    )
    firsts = np.flatnonzero(~chains.follows & whole)
    firsts = firsts[spread_sample(len(firsts), MOST_KEPT)]
    steps = np.unique(np.linspace(1, lead.max(), MOST_LEADS).round().astype(np.int64))
    # A shorter rollout's last error stands for its later ones.
    at = np.minimum(firsts[:, None] + steps - 1, chains.last[firsts, None]).ravel()
    z = error[at] / (_factors(bands, lead[at]) * relative[at] ** (np.array(powers) / 2) + _TINY)
    z = z.clip(-1e6, 1e6).reshape(len(firsts), len(steps), -1).astype(np.float32)
    return bands.assign(standardised_error=(("rollout", "steps", "output"), z)).assign_coords(steps=steps)


def band_sd(emulator: Emulator, lead: Ints, variance: Tensor) -> Tensor:
    """From variances (..., leads, outputs) to sds."""
    bands = _bands(emulator)
    typical, power = (variance.new_tensor(bands[name].to_numpy()) for name in ("typical", "power"))
    growth = (_relative(variance[..., : len(typical)], typical).log() * (power / 2)).exp()  # Quicker than a power.
    sd = variance.new_tensor(_factors(bands, lead)) * growth
    return torch.cat([sd, derived_sd(emulator, sd)], dim=-1) if emulator.derived else sd


def derived_sd(emulator: Emulator, sd: Tensor) -> Tensor:
    """From the fitted outputs' sds (..., outputs) to the derived ones', allowing for errors that go together."""
    z = np.nan_to_num(_bands(emulator)["standardised_error"].to_numpy().astype(float))
    moments = np.einsum("rli,rlj->ij", z, z) + _TINY * np.eye(z.shape[2])
    size = np.sqrt(moments.diagonal())
    terms = sd[..., None, :] * sd.new_tensor(_weights(emulator))
    squares = ((terms @ sd.new_tensor(moments / size / size[:, None])) * terms).sum(dim=-1)
    return squares.clamp_min(_TINY).sqrt()


def standardised_errors(emulator: Emulator, leads: Ints) -> Floats:
    """(rollouts, leads, outputs): those of held-out rollouts."""
    bands = _bands(emulator)
    z = bands["standardised_error"].sel(steps=leads, method="nearest").to_numpy().astype(float)
    sd = band_sd(emulator, leads, torch.tensor(bands["typical"].to_numpy()).expand(len(leads), -1)).numpy()
    fitted, weights = z.shape[2], _weights(emulator)
    sums = np.where(weights != 0, (z * sd[:, :fitted])[..., None, :] * weights, 0).sum(axis=-1)
    return np.concatenate([z, sums / sd[:, fitted:]], axis=-1)


def past_the_bands(emulator: Emulator, lead: int) -> list[str]:
    """A warning, if no held-out rollout was this long."""
    longest = _bands(emulator).attrs["longest"]
    return [f"The bands are extrapolated past {longest:,} steps, the longest held-out rollout."] * (lead > longest)


def _bands(emulator: Emulator) -> xr.Dataset:
    assert emulator.dynamics is not None and emulator.dynamics.bands is not None
    return emulator.dynamics.bands


def _weights(emulator: Emulator) -> Floats:
    """(derived outputs, fitted outputs)."""
    weights = np.zeros((len(emulator.derived), len(emulator.outputs) - len(emulator.derived)))
    for row, total in zip(weights, emulator.derived.values(), strict=True):
        columns, own = total.on(emulator.layout)
        row[columns] = own
    return weights


def _relative(variance: Tensor, typical: Tensor) -> Tensor:
    return torch.where(typical > 0, variance / typical.clamp_min(_TINY), 1) + 1e-6


def _factors(bands: xr.Dataset, lead: Ints) -> Floats:
    """(rows, outputs). Past the longest held-out rollout, they grow as a random walk does."""
    leads = np.arange(lead.max(initial=0) + 1)
    table = np.column_stack([np.interp(leads, bands["lead"], own) for own in bands["factor"].to_numpy()])
    return (table * np.sqrt(np.maximum(1, leads / bands.attrs["longest"]))[:, None])[lead]


def _spans(lead: Ints) -> Ints:
    """A number from 0 for each error, that rises with its lead time."""
    counts, span, size, first = np.bincount(lead), np.zeros(lead.max() + 1, dtype=np.int64), 0, 1
    for own in range(1, len(counts)):
        new = size >= FEWEST_ERRORS and own > WIDENING * first and counts[own:].sum() >= FEWEST_ERRORS
        span[own] = span[own - 1] + new
        size, first = (counts[own], own) if new else (size + counts[own], first)
    return span[lead]


def _fitted(size: Floats, relative: Floats, lead: Ints, span: Ints, knots: Floats) -> tuple[float, Floats]:
    """One output's power, by the Laplace likelihood of its absolute errors; and its factors, which never fall."""
    from scipy.optimize import isotonic_regression

    known = np.isfinite(size) & np.isfinite(relative)
    if not known.any():
        return 0.0, np.full(len(knots), np.nan)
    size, relative, lead, span = size[known], relative[known], lead[known], span[known]
    spans, counts = np.unique(span, return_counts=True)
    found = []
    for power in POWERS:
        shape = relative ** (power / 2)
        scaled = size / shape
        # The quantile that a new error falls under with this chance.
        levels = np.minimum(1, LEVEL * (1 + 1 / counts))
        widths = [np.quantile(scaled[span == own], level) for own, level in zip(spans, levels, strict=True)]
        factor = np.interp(knots, knots[spans], isotonic_regression(widths, weights=counts).x) / half_width(LEVEL)
        sd = np.interp(lead, knots, factor) * shape + _TINY
        found.append((np.mean(np.log(sd) + np.minimum(1.4 * size / sd, 10)), power, factor))
    return min(found, key=lambda own: own[:2])[1:]
