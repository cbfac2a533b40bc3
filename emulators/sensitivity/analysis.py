"""What the global methods share: where inputs vary, what is predicted, intervals, and the labels of a result."""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from itertools import compress
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from emulators.data.names import Names
from emulators.data.space import SpaceLike, as_space
from emulators.design.sampling import Placer
from emulators.emulator import Emulator, RangeWatch, chunks
from emulators.errors import DataError, EmulatorError, check_count, check_type, listing
from emulators.sensitivity.targets import Targets, chosen_outputs

MOST_POINTS = 10**9
MOST_VALUES = 10**8
REPLICATES = 8
CONFIDENCE = 0.95
PROBES = 64
ROUNDING = 1e-3
"""The RMS error allowed to a quick prediction, as a share of the output's standard deviation."""
CHUNK = 8192


class Analysis:
    """Some outputs of an emulator, with its inputs uniform on their own scales."""

    def __init__(self, emulator: Emulator, outputs: Names | None, space: SpaceLike | None = None, seed: int = 0):
        self.emulator = check_type("emulator", emulator, Emulator)
        self.targets = Targets(emulator, chosen_outputs(emulator, outputs))
        self.outputs, self.device = self.targets.names, emulator.device
        self.space = emulator.space if space is None else emulator.space.updated(as_space(space))
        self.rng = np.random.default_rng(check_count("seed", seed, 0))
        self.by_name = np.argsort(np.argsort(self.space.names))
        """Random numbers go to the inputs in the order of their names, so that the order of columns changes nothing."""
        self._place = Placer(self.space, self.device)
        self._watch = RangeWatch(emulator)
        self.exact = True

    def of_outputs(self, which: Tensor) -> "Analysis":
        """For those that a mask marks. It adds to the same count of rows outside the training range."""
        part = copy(self)
        part.outputs = list(compress(self.outputs, which.tolist()))
        part.targets = Targets(self.emulator, part.outputs)
        return part

    def place(self, unit: Tensor) -> Tensor:
        """From the unit cube to the inputs' own units."""
        return self._place(unit.to(self.device, torch.float64, copy=True))

    def sequence(self, n: int, copies: int = 1) -> list[Tensor]:
        """Independent samples (n, inputs) of the unit cube, from one scrambled Sobol sequence."""
        return self.sampler(copies)(n)

    def sampler(self, copies: int) -> Callable[[int], list[Tensor]]:
        """As `sequence`, for a sample that grows: each call gives the next rows."""
        size, most = len(self.space), torch.quasirandom.SobolEngine.MAXDIM // copies
        if size > most:
            raise EmulatorError(f"This method takes at most {most:,} inputs, and the emulator has {size:,}.")
        engine = torch.quasirandom.SobolEngine(size * copies, scramble=True, seed=int(self.rng.integers(2**62)))

        def draw(n: int) -> list[Tensor]:
            unit = engine.draw(n, dtype=torch.float64).to(self.device)
            return [unit[:, self.by_name * copies + copy] for copy in range(copies)]

        return draw

    def check_size(self, points: int, values: int) -> None:
        """`values` are the numbers held at once."""
        if points > MOST_POINTS or values > MOST_VALUES:
            raise EmulatorError(
                f"This would take {points:,} predictions and hold {values:,} values, and the limits are "
                f"{MOST_POINTS:,} and {MOST_VALUES:,}. Use fewer samples, or choose outputs."
            )

    def allow_float32(self, x: Tensor) -> None:
        """From here on, predict in float32 if that is close enough on a sample of these rows."""
        y = self.targets(x := probes(x))
        self.exact = not (rms(self.targets.quick(x) - y) <= ROUNDING * (y - y[0]).std(dim=0)).all()

    def predict(self, x: Tensor) -> Tensor:
        means = self.targets if self.exact else self.targets.quick
        size = CHUNK if x.is_cpu else 32 * CHUNK
        return torch.cat([means(x[part]) for part in chunks(len(x), size, "Predicting")])

    def watch(self, x: Tensor) -> None:
        self._watch.see(x)

    def refuse_undefined(self, *results: Tensor) -> None:
        """Each has the outputs last, and is not finite if a prediction behind it was not."""
        sound = torch.stack([one.isfinite().reshape(-1, len(self.outputs)).all(dim=0) for one in results]).all(dim=0)
        if spoiled := [name for name, fine in zip(self.outputs, sound.tolist(), strict=True) if not fine]:
            raise DataError(
                f"The prediction of {listing(spoiled)} is NaN or infinite at some of the sampled inputs, so its "
                "sensitivity is undefined. Narrow the ranges with space, or choose other outputs."
            )

    def result(
        self, method: str, variables: Mapping[str, Any], inputs: Sequence[str] | None = None, **attrs: Any
    ) -> xr.Dataset:
        """A tensor is over (inputs, outputs), or (outputs,). Anything else is as xarray takes it."""
        self._watch.warn()
        labelled = {
            name: (("output", "input")[: one.ndim], one.cpu().numpy().T) if isinstance(one, Tensor) else one
            for name, one in variables.items()
        }
        coordinates = {
            "output": self.outputs,
            "input": list(inputs or self.space.names),
            "units": ("output", self.emulator.units_of(self.outputs)),
        }
        attrs |= {"fields": listing(self.targets.weights)} if self.targets.weights else {}
        return xr.Dataset(labelled, coordinates, {"section": "sensitivity", "method": method, **attrs})


def probes(x: Tensor) -> Tensor:
    """A few rows from all over a sample, at steps that fall in with no period of it."""
    return x[torch.arange(PROBES, device=x.device) * 2654435761 % len(x)]


def rms(values: Tensor) -> Tensor:
    return values.square().mean(dim=0).sqrt()


def varies(variance: Tensor, level: Tensor) -> Tensor:
    """Whether an output of about this size moves by more than rounding."""
    return variance.sqrt() > 4 * torch.finfo(variance.dtype).eps * level.abs()


def shares(name: str, parts: Tensor, variances: Tensor, varying: Tensor) -> dict[str, Tensor]:
    """A share of the variance and its interval, from replicates along the first dimension of both.

    An output that is not `varying` has shares of 0.
    """
    from scipy.special import stdtrit

    scale = torch.where(varying, 1 / variances.mean(dim=0), 0)
    share = parts.mean(dim=0) * scale
    error = ((parts - share * variances) * scale).std(dim=0) / math.sqrt(len(parts))
    reach = float(stdtrit(len(parts) - 1, (1 + CONFIDENCE) / 2)) * error
    return {name: share, f"{name}_low": share - reach, f"{name}_high": share + reach}


def verdict(indices: Mapping[str, Tensor], tolerance: float) -> dict[str, Tensor]:
    """For each output, the farthest that an interval reaches from its index, and whether that is near enough."""
    reaches = [indices[f"{name}_high"] - indices[name] for name in ("first", "total") if name in indices]
    error = torch.cat(reaches).amax(dim=0)
    return {"error": error, "converged": error <= tolerance}
