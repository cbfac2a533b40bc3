"""Candidates, drawn on the device or given, and one pass of the sieve over them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from emulators.core import distributed
from emulators.core.devices import GPU_TILE_BYTES, room, shrinking
from emulators.data.reading import Rows, as_matrix
from emulators.data.space import Space, SpaceLike, warn_of_breaches
from emulators.design.unit_cube import UniformSampler
from emulators.emulator import Emulator, RangeWatch, chunks
from emulators.errors import DataError, check_count, counted, warn
from emulators.history_matching.rule import Rule

MOST_CANDIDATES = 2_000_000_000
TOLERANCE = 1e-3
FEW_ROWS = 4096
"""Up to here, exact evaluation costs little more than planning shortcuts would."""
PILOT_ROWS = 512
PRIOR_POINTS = 50_000
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Candidates:
    emulator: Emulator
    space: Space
    count: int
    at: Callable[[Tensor], Tensor]
    """The rows with these numbers."""
    labels: pd.Index | None = None
    """A table's own labels. Generated candidates have none."""

    @classmethod
    def of(
        cls, emulator: Emulator, candidates: int | Rows, space: SpaceLike | None, seed: int, base: Space | None = None
    ) -> "Candidates":
        """Rows; or a number of uniform points of `base` or the emulator's space, with any ranges of `space`."""
        if not isinstance(candidates, Real):
            if space is not None:
                raise DataError("A space says where to draw candidates, so it cannot go with a table of them.")
            return cls.from_rows(emulator, candidates)
        base = base or emulator.space
        space = base if space is None else base.updated(space)
        count = check_count("candidates", candidates, 1, MOST_CANDIDATES)
        return cls(emulator, space, count, UniformSampler(space, seed, emulator.device))

    @classmethod
    def from_rows(cls, emulator: Emulator, rows: Rows) -> "Candidates":
        x, labels = as_matrix(rows, emulator.space)
        if not len(x):
            raise DataError("The table of candidates has no rows.")
        warn_of_breaches(emulator.space, x, "row")

        def at(index: Tensor) -> Tensor:
            numbers = index.cpu().numpy()
            unbroken = len(numbers) and (np.diff(numbers) == 1).all()
            return emulator.tensor(x[numbers[0] : numbers[-1] + 1] if unbroken else x[numbers])

        return cls(emulator, emulator.space, len(x), at, labels)

    @property
    def chunk_rows(self) -> int:
        per_row = 8 * (len(self.space) + len(self.emulator.specs) + 32)
        device = self.emulator.device
        return max(1, room(device, 2**25 if device.type == "cpu" else GPU_TILE_BYTES) // per_row)

    def pilot(self) -> Tensor | None:
        """Rows from all over the list to plan shortcuts on, if it is long enough to repay that."""
        if self.count <= FEW_ROWS:
            return None
        spots = torch.arange(PILOT_ROWS, dtype=torch.float64, device=self.emulator.device) * _GOLDEN
        return self.at((spots.frac() * self.count).long())

    def stream(
        self, share: range, description: str, audit: int, watch: RangeWatch | None
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each chunk's place in `share`, its rows, and where in it an even sample of about `audit` of all rows is."""
        for part in chunks(len(share), self.chunk_rows, description):
            index = torch.arange(share[part].start, share[part].stop, device=self.emulator.device)
            x = self.at(index)
            if watch is not None:
                watch.see(x)
            # Steps of the golden ratio do not fall in with any period that a table may have.
            yield part, x, ((index.double() * _GOLDEN).frac_() < audit / self.count).nonzero()[:, 0]

    @shrinking
    def gather(self, numbers: np.ndarray) -> np.ndarray:
        """These rows on the host. Making them again, in place, avoids ever holding two copies."""
        points = np.empty((len(numbers), len(self.space)))
        for part in chunks(len(numbers), self.chunk_rows, "Collecting points"):
            torch.from_numpy(points[part]).copy_(self.at(torch.from_numpy(numbers[part]).to(self.emulator.device)))
        return points


def prior_points(space: Space) -> dict[str, tuple[tuple[str, str], np.ndarray]]:
    """For a result whose candidates do not fill their box evenly: a sample of them, to compare NROY with."""
    if not space.constraints and all(parameter.is_uniform for parameter in space):
        return {}
    points = UniformSampler(space, 0, torch.device("cpu"))(torch.arange(PRIOR_POINTS))
    return {"prior_points": (("prior_point", "input"), points.numpy())}


class Sifting(NamedTuple):
    answers: np.ndarray
    """Each row's implausibility, or its verdict if there was no tolerance."""
    counts: np.ndarray
    """(2, observations): the audited rows that each rules out, and that would pass without it."""
    audited: int
    undefined: int


def sift(
    pool: Candidates, rule: Rule, tolerance: float | None, audit: int, description: str, quiet: bool = False
) -> Sifting:
    """A row's verdict, and whether it is audited, depend on its number alone: not on the chunks or the ranks."""

    @shrinking
    @torch.no_grad()
    def sift_share(share: range) -> tuple[Sifting, int, np.ndarray]:
        answers = np.empty(len(share), dtype=bool if tolerance is None else float)
        counts = torch.zeros(2, len(rule.observations), dtype=torch.int64, device=pool.emulator.device)
        undefined, audited, watch = counts.new_zeros(()), 0, RangeWatch(pool.emulator)
        sieve = rule.sieve(rule.cutoff, tolerance, pool.pilot())
        for part, x, sample in pool.stream(share, description, audit, None if quiet else watch):
            sifted = sieve(x, sample)
            found = sifted.implausibility <= rule.cutoff if tolerance is None else sifted.implausibility
            torch.from_numpy(answers[part]).copy_(found)
            counts += torch.stack([sifted.rules_out, sifted.decisive]).sum(dim=1)
            undefined += sifted.undefined.count_nonzero()
            audited += len(sample)
        sifting = Sifting(answers, counts.cpu().numpy(), audited, int(undefined))
        return sifting, int(watch.rows), watch.inputs.cpu().numpy()

    distributed.agree("candidates or observations", lambda: _outline(pool, rule))
    shares, watch = distributed.spread(sift_share, pool.count), RangeWatch(pool.emulator)
    for _, rows, inputs in shares:
        watch.add(rows, inputs)
    watch.warn()
    answers, *tallies = zip(*(share[0] for share in shares), strict=True)
    whole = Sifting(np.concatenate(answers) if len(answers) > 1 else answers[0], *map(sum, tallies))  # type: ignore[arg-type]
    if whole.undefined and not quiet:
        warn(f"The prediction is NaN in {counted(whole.undefined, 'row')}, which cannot be plausible.")
    return whole


def binomial_error(passed: int, count: int) -> float:
    """The binomial standard error of a share. With none or all passing, where that would be 0, it is 1 / count."""
    return math.sqrt(passed / count * (1 - passed / count) / count) or 1 / count


def _outline(pool: Candidates, rule: Rule) -> list[object]:
    """Enough to tell two jobs apart, and nothing that two devices would round differently."""
    emulator, observed = pool.emulator, rule.observations
    numbers = (pool.gather(np.array([0, pool.count - 1])), observed.value, observed.sd, observed.lower, observed.upper)
    return [
        *(emulator.model, emulator.seed, emulator.settings, emulator.data and emulator.data.hash),
        *(pool.count, observed.names, rule.risk, rule.criterion.cutoff, rule.criterion.nth),
        *(f"{number:.6g}" for values in numbers for number in values.flat),
    ]
