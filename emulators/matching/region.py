"""The part of a space that passes every wave, and that is not likely to fail."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from emulators.data.observations import Observations, Observed, as_observations
from emulators.data.space import Space, SpaceLike, as_space
from emulators.design.failure import FailureModel
from emulators.devices import shrinking
from emulators.emulator import Emulator
from emulators.errors import DataError, EmulatorError, check_number, check_type, listing
from emulators.matching.criterion import Criterion, check_rule
from emulators.matching.sieve import Sieve

CHUNK_ROWS = 32_768
RISK = 0.5
"""By default, a point is kept out if its run is more likely to fail than not."""


class Cut(NamedTuple):
    """One wave's emulator, and the rule by which it rules points out."""

    emulator: Emulator
    criterion: Criterion


@dataclass(frozen=True)
class Region:
    space: Space
    cuts: Sequence[Cut]
    cutoff: float
    device: torch.device
    failures: FailureModel | None = None
    risk: float = RISK

    def __post_init__(self) -> None:
        check_number("risk", self.risk, 0, 1)
        if self.failures is not None:
            size = len(check_type("failures", self.failures, FailureModel).weights)
            if size != len(self.space):
                raise DataError(f"The failure model has {size} parameters, and the emulator has {len(self.space)}.")
        if extra := {name for cut in self.cuts for name in cut.emulator.inputs if name not in self.space}:
            raise DataError(f"The first emulator lacks inputs that a later one needs: {listing(sorted(extra))}.")

    @classmethod
    def of(
        cls,
        emulator: Emulator | Sequence[Emulator],
        observations: Observations | Observed,
        cutoff: float = 3.0,
        nth: int = 1,
        space: SpaceLike | None = None,
        failures: FailureModel | xr.Dataset | None = None,
        risk: float = RISK,
    ) -> "Region":
        """Each emulator is judged on the observations that it predicts. The ranges are the first one's."""
        emulators = as_emulators(emulator)
        observations = as_observations(observations)
        check_rule(observations, cutoff, nth)
        emulators[-1].positions([name for name in observations.names if all(name not in e.outputs for e in emulators)])
        cuts = [cut for one in emulators if (cut := cut_by(one, observations, one.outputs, cutoff, nth))]
        own = emulators[0].space
        own = own if space is None else own.updated(as_space(space))
        if isinstance(failures, xr.Dataset):
            failures = FailureModel.of(failures, own)
        return cls(own, cuts, float(cutoff), emulators[0].device, failures, risk)

    def judge(self, level: float, tolerance: float | None, pilot: Tensor | None) -> Callable[[Tensor], Tensor]:
        """A function from rows to their largest implausibility over the waves, infinite where failure is likely.

        It is on the right side of `level`. With no tolerance that is all, and rows leave as soon as one wave
        rules them out. The last wave goes first, as it usually rules out most.
        """
        sieves = [
            Sieve(one, replace(rule, cutoff=level), tolerance, None if pilot is None else self._for(one.space, pilot))
            for one, rule in reversed(self.cuts)
        ]

        @shrinking
        def chunk(x: Tensor) -> Tensor:
            values = x.new_zeros(len(x))
            if self.failures is not None:
                values.masked_fill_(self.failures.probability(x) > self.risk, torch.inf)
            for sieve in sieves:
                rows = (values <= level if tolerance is None else values.isfinite()).nonzero()[:, 0]
                if len(rows):
                    found = sieve(self._for(sieve.emulator.space, x[rows]), rows[:0]).implausibility
                    values[rows] = torch.maximum(values[rows], found)
            return values

        return lambda x: torch.cat([chunk(part) for part in x.split(CHUNK_ROWS)])

    def contains(self, x: Tensor) -> Tensor:
        """Each row's verdict, computed exactly."""
        with torch.no_grad():
            return self.judge(self.cutoff, None, None)(x) <= self.cutoff

    def worst_observation(self, point: Tensor) -> str:
        """The observation that a point (1, inputs) misses by most, in any wave."""
        misses = [
            (value, name)
            for one, rule in self.cuts
            for value, name in zip(
                rule.at(one.reduced, self._for(one.space, point))[0].nan_to_num(torch.inf).tolist(),
                rule.observations.names,
                strict=True,
            )
        ]
        return max(misses, default=(0, ""))[1]

    def _for(self, space: Space, x: Tensor) -> Tensor:
        names = self.space.names
        return x if space.names == names else x[:, [names.index(name) for name in space.names]]


def as_emulators(emulator: Emulator | Sequence[Emulator]) -> list[Emulator]:
    listed = list(emulator) if isinstance(emulator, list | tuple) else [emulator]
    emulators = [check_type("emulator", one, Emulator) for one in listed]
    if not emulators:
        raise EmulatorError("The list of emulators is empty.")
    if len(devices := {str(one.device) for one in emulators}) > 1:
        raise EmulatorError(f"The emulators are on different devices: {listing(sorted(devices))}.")
    return emulators


def cut_by(
    emulator: Emulator, observations: Observations, names: Collection[str], cutoff: float, nth: int
) -> Cut | None:
    """The cut that the observations of `names` make. Fewer than `nth` of them make none."""
    kept = np.array([name in names for name in observations.names])
    if kept.sum() < nth:
        return None
    parts: dict[str, Any] = {
        key: getattr(observations, key)[kept] for key in ("value", "sd", "discrepancy", "lower", "upper")
    }
    parts |= {key: np.array(getattr(observations, key), dtype=object)[kept].tolist() for key in ("names", "units")}
    fields = {name: field for name, field in observations.fields.items() if name in names}
    return Cut(emulator, Criterion.implausibility(emulator, replace(observations, fields=fields, **parts), cutoff, nth))
