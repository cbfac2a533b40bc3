"""Morris's elementary effects."""

import math

import torch
import xarray as xr

from emulators.data.names import Names
from emulators.data.space import SpaceLike
from emulators.devices import shrinking
from emulators.emulator import Emulator, chunks
from emulators.errors import EmulatorError, check_count
from emulators.sensitivity.analysis import REPLICATES, Analysis, shares, varies
from emulators.sensitivity.swaps import Swaps


@shrinking
def morris(
    emulator: Emulator,
    n: int = 1024,
    *,
    levels: int = 4,
    outputs: Names | None = None,
    space: SpaceLike | None = None,
    exact: bool = False,
    seed: int = 0,
) -> xr.Dataset:
    """Step each input alone from `n` points of a grid with an even number of `levels`, by half of those levels.

    An effect is the change in the output for the input's whole range, in the output's units. The result has
    their mean `mu`, their standard deviation `sigma`, and their mean size `mu_star` with its 95 % interval,
    over (output, input). `n` is rounded up to a multiple of 8. The other arguments are those of `sobol`.
    """
    analysis = Analysis(emulator, outputs, space, seed)
    n = math.ceil(check_count("n", n, 16) / REPLICATES) * REPLICATES
    if (levels := check_count("levels", levels, 2, 1000)) % 2:
        raise EmulatorError(f"levels must be even, so that every level is visited as often, not {levels}.")
    inputs = len(analysis.space)
    analysis.check_size(n * (inputs + 1), n * inputs * (2 + len(analysis.outputs)))

    with torch.no_grad():
        start = (analysis.sequence(n)[0] * levels).floor().clamp_max(levels - 1)
        ends = torch.stack([start, (start + levels // 2) % levels]) / (levels - 1)
        a, b = map(analysis.place, ends)
        # A switch steps by whole settings, and so by a different share of its range.
        switch = torch.tensor([p.scale == "switch" for p in analysis.space], device=a.device)
        step = torch.where(switch, (b - a) / analysis.emulator.tensor(analysis.space.upper - analysis.space.lower), 0)
        step = torch.where(switch & (a != b), step, ends[1] - ends[0])
        swaps = Swaps(analysis, a, b, exact=exact)
        y = analysis.predict(a)
        changes = torch.cat([swaps(a[part], b[part], y[part]) for part in chunks(n, swaps.rows, "Morris")], dim=1)
        analysis.watch(a)
    analysis.refuse_undefined(y, changes)
    varying = varies(changes.square().mean(dim=1).amax(dim=0), y[0])
    effects = changes / step.T[..., None] * varying
    sizes = effects.abs().unflatten(1, (REPLICATES, -1)).mean(dim=2).transpose(0, 1)
    variables = {"mu": effects.mean(dim=1), "sigma": effects.std(dim=1)}
    variables |= shares("mu_star", sizes, torch.ones_like(sizes), varying)
    return analysis.result("morris", variables, samples=n, predictions=n * (inputs + 1), levels=levels)
