"""The part of a space that passes every wave, and that is not likely to fail."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from emulators.core.devices import shrinking
from emulators.data.observations import Observations, Observed, as_observations
from emulators.data.space import Space, SpaceLike, as_space
from emulators.data.uncertainties import read_covariance
from emulators.design.failure_model import FailureModel
from emulators.emulator import Emulator
from emulators.errors import DataError, EmulatorError, check_number, check_type, listing
from emulators.history_matching.confidence import CUTOFF
from emulators.history_matching.conflicts import find_conflicts
from emulators.history_matching.failures import design_space
from emulators.history_matching.rule import Rule, RuleOptions

CHUNK_ROWS = 32_768
RISK = 0.5
"""By default, a point is kept out if its run is more likely to fail than not."""


@dataclass(frozen=True)
class Region:
    space: Space
    cuts: Sequence[Rule]
    """Each wave's."""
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
        options: RuleOptions,
        space: SpaceLike | None = None,
        failures: FailureModel | xr.Dataset | None = None,
        risk: float = RISK,
    ) -> "Region":
        """Each emulator is judged on the observations that it predicts. The ranges are the first one's.

        They share the risk as a study's waves do, but the last takes all that is left.
        """
        emulators = as_emulators(emulator)
        outputs = dict.fromkeys(name for one in emulators for name in (*one.outputs, *one.failures))
        observations = as_observations(observations).predicted(outputs, {})
        options = labelled(options.checked(observations), observations)
        emulators[-1].positions([name for name in observations.names if all(name not in e.outputs for e in emulators)])
        own = design_space(emulators[0]) if options.confidence else emulators[0].space
        own = own if space is None else own.updated(as_space(space))
        if isinstance(failures, xr.Dataset):
            failures = FailureModel.of(failures, own)
        region, shares = cls(own, [], emulators[0].device), [risk_share(i) for i in range(len(emulators) - 1)]
        for one, share in zip(emulators, [*shares, 1 - sum(shares)], strict=True):
            region = region.cut_by(one, observations.select(one.outputs), options, share)
        return replace(region, failures=failures, risk=risk)

    def cut_by(self, emulator: Emulator, observations: Observations, options: RuleOptions, share: float) -> "Region":
        """What one more emulator leaves of this region. Fewer observations than the rule's `nth` make no cut."""
        if len(observations) < (options.nth or 1):
            return self
        inside = None
        if self.cuts and set(emulator.inputs) == set(self.space.names):
            columns = [emulator.inputs.index(name) for name in self.space.names]
            inside = lambda x: self.contains(x[:, columns])  # noqa: E731
        return replace(self, cuts=[*self.cuts, Rule.of(emulator, observations, options, share, inside)])

    @property
    def cutoff(self) -> float:
        """The last wave's. The others' implausibilities are put on its scale."""
        return self.cuts[-1].cutoff if self.cuts else CUTOFF

    @property
    def truth_kept(self) -> float:
        """The estimated chance that the true parameters pass every wave. It takes no two waves to lose the same."""
        return max(0.0, 1 - sum(1 - cut.truth_kept for cut in self.cuts))

    def judge(self, level: float, tolerance: float | None, pilot: Tensor | None) -> Callable[[Tensor], Tensor]:
        """A function from rows to their largest implausibility over the waves, infinite where failure is likely.

        It is on the right side of `level`. With no tolerance that is all, and rows leave as soon as one wave
        rules them out. The last wave goes first, as it usually rules out most.
        """
        sieves = []
        for cut in reversed(self.cuts):
            space, ratio = cut.emulator.space, cut.cutoff / self.cutoff
            own = cut.sieve(level * ratio, tolerance, None if pilot is None else self._for(space, pilot))
            sieves.append((own, space, ratio))

        @shrinking
        def chunk(x: Tensor) -> Tensor:
            values = x.new_zeros(len(x))
            if self.failures is not None:
                values.masked_fill_(self.failures.probability(x) > self.risk, torch.inf)
            for sieve, space, ratio in sieves:
                rows = (values <= level if tolerance is None else values.isfinite()).nonzero()[:, 0]
                if len(rows):
                    found = sieve(self._for(space, x[rows]), rows[:0]).implausibility
                    values[rows] = torch.maximum(values[rows], found / ratio)
            return values

        return lambda x: torch.cat([chunk(part) for part in x.split(CHUNK_ROWS)])

    def contains(self, x: Tensor) -> Tensor:
        """Each row's verdict, computed exactly."""
        with torch.no_grad():
            return self.judge(self.cutoff, None, None)(x) <= self.cutoff

    def conflicts(self, point: Tensor) -> tuple[str, str]:
        """Why the region is empty, given its closest point (1, inputs): an observation's name, and a sentence.

        The sentence is empty if no wave's own observations are in conflict.
        """
        misses: list[tuple[float, str]] = []
        for cut in reversed(self.cuts):
            own = self._for(cut.emulator.space, point)
            found = find_conflicts(cut, self.space.select(cut.emulator.inputs), own.cpu().numpy())
            if found.sizes["conflict"]:
                return found.attrs["responsible"], found.attrs["conflicts"]
            each = cut.criterion.at(cut.emulator.reduced, own)[0].nan_to_num(torch.inf).tolist()
            misses += zip(each, cut.observations.names, strict=True)
        return max(misses, default=(0, ""))[1], ""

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


def risk_share(wave: int) -> float:
    """The part of a study's risk that a wave may take: 0.4, 0.2, 0.11 and so on, which add up to 1 however many."""
    return 24 / ((wave + 3) * (wave + 4) * (wave + 5))


def labelled(options: RuleOptions, observations: Observations) -> RuleOptions:
    """With names on a bare covariance matrix, so that each emulator can take its own part of it."""
    if (given := options.observation_covariance) is None or observations.fields:
        return options
    matrix = read_covariance(given, observations.names, "the observation covariance")
    return options._replace(observation_covariance=pd.DataFrame(matrix, observations.names, observations.names))
