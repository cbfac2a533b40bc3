"""Sampling the NROY region uniformly, by rejection or by subset simulation.

Subset simulation (Au and Beck 2001) lowers the cutoff level by level. Each level keeps the least implausible points,
copies them, and moves the copies about within that level's cutoff. The volume is the product of the shares kept.
Results call this method the `ladder`, and a level a `rung`.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from emulators.core.progress import progress
from emulators.data.observations import Observations, Observed, as_observations
from emulators.data.space import SpaceLike
from emulators.data.uncertainties import Covariance
from emulators.design.failure_model import FailureModel
from emulators.design.unit_cube import Placer, UniformSampler, maximin_subset
from emulators.emulator import Emulator
from emulators.errors import check_count, counted, warn
from emulators.history_matching.block_sampling import sample_blocks
from emulators.history_matching.candidates import MOST_CANDIDATES, PILOT_ROWS, TOLERANCE, binomial_error
from emulators.history_matching.conflicts import find_conflicts
from emulators.history_matching.rule import CHUNK_ROWS, RISK, TRUTH_KEPT, Region, RuleOptions

MOST_POINTS = 200_000
CANDIDATES = 100_000
LEAST_POPULATION = 6000
DRAWS_PER_POINT = 100
"""About what subset simulation spends on each of its points. Rejection serves where it costs less."""
KEPT = 0.25
"""The share of points that each level keeps."""
MOST_LEVELS = 40
"""That reaches a volume of 1e-24."""
MOST_COMPONENTS = 8
MOST_FITTED = 10_000
_EDGE = 1e-12


class _Subsets(NamedTuple):
    """The outcome of subset simulation."""

    points: Tensor
    """In the parameters' own units. If the cutoff was not `reached`, the one least implausible point."""
    reached: bool
    fraction: float
    """The volume within the last cutoff."""
    error: float
    cutoffs: list[float]
    least: float


def sample_nroy(
    emulator: Emulator | Sequence[Emulator],
    observations: Observations | Observed,
    n: int = 10_000,
    *,
    confidence: float | None = None,
    cutoff: float | None = None,
    nth: int | None = None,
    observation_covariance: Covariance | None = None,
    space: SpaceLike | None = None,
    failures: FailureModel | xr.Dataset | None = None,
    risk: float = RISK,
    candidates: int = CANDIDATES,
    seed: int = 0,
) -> xr.Dataset:
    """Sample the NROY region uniformly, and estimate its volume.

    Points come by rejection or, from a small region, by subset simulation, which reaches volumes of about 1e-24.
    A combined or freed emulator is sampled block by block, given the shared inputs, and has no such limit.

    Args:
        emulator: One, or each wave's in order. A point must pass them all, each on the observations that it predicts.
        observations: `Observations`, or what `Observations.read` takes.
        n: How many points, up to 200,000.
        confidence: The least chance that the true parameters pass all the emulators.
        cutoff, nth, observation_covariance: With `confidence`, these give the rule, as in `history_match`.
        space: Other ranges than the first emulator's, for some or all parameters.
        failures: The result of `failure_analysis`.
        risk: Points with a higher probability of failure are left out of the region.
        candidates: The fewest uniform candidates to judge. More give a finer estimate of a large volume.
        seed: For the draws.

    Returns:
        A Dataset with `points` over (point, input), `nroy_fraction`, `nroy_fraction_error`, `truth_kept`, and the
        `cutoffs` that led there, over `rung`. A sample of blocks has `effective_points` too: how many independent
        points it is worth. If nothing is plausible there is a warning and no point, and
        `responsible`, `least_implausibility` and `closest` say why.

    Raises:
        EmulatorError: An option is out of its range, or the emulators are on different devices.
        DataError: The observations or `failures` do not fit the emulators.

    Example:
        >>> line = em.from_function(lambda x: x, {"a": (0, 1)})
        >>> observed = {"name": ["y"], "value": [0.5], "sd": [0.05]}
        >>> sample = em.sample_nroy(line, observed, n=1000, cutoff=3)
        >>> round(sample["nroy_fraction"].item(), 2), bool((abs(sample["points"] - 0.5) <= 0.15).all())
        (0.3, True)
    """
    observations, options = as_observations(observations), RuleOptions(confidence, cutoff, nth, observation_covariance)
    region = Region.of(emulator, observations, options, space, failures, risk)
    result = sample_region(region, n, seed, candidates)
    result["truth_kept"] = ((), region.truth_kept, {"long_name": TRUTH_KEPT})
    if not result.sizes["point"]:
        warn(result.attrs["empty"])
    return result.assign_attrs({"nth": 1} | options.checked(observations).attrs)


@torch.no_grad()
def sample_region(region: Region, n: int, seed: int, candidates: int = CANDIDATES) -> xr.Dataset:
    """Uniform points of a region, as `sample_nroy` returns them. If it is empty, the attribute `empty` says why."""
    n, seed = check_count("n", n, 1, MOST_POINTS), check_count("seed", seed, 0)
    population = max(n, LEAST_POPULATION)
    least = check_count("candidates", candidates, 1, MOST_CANDIDATES)
    points, passed, drawn = _reject(region, n, seed, least, DRAWS_PER_POINT * population)
    blame = "", ""

    def in_conflict(closest: Tensor) -> bool:
        nonlocal blame
        blame = blame if passed or blame[1] else _responsible(region, closest)
        return bool(blame[1])

    if len(points) < n and (found := sample_blocks(region, n, seed, in_conflict)):
        cutoffs = [level * region.cutoff for level in found.levels]
        if found.effective:
            result = _result(region, found.points, found.fraction, found.error, cutoffs, "blocks")
            return result.assign(effective_points=found.effective)
        # Unless observations conflict, the region may only be too thin for those proposals.
        if found.least > 1 and in_conflict(found.points):
            return _empty(region, _Subsets(found.points, False, 0, 0, cutoffs, found.least * region.cutoff), *blame)
    if len(points) < n:
        subsets = _subset_simulation(region, population, seed)
        if subsets.reached:
            return _result(region, subsets.points[:n], subsets.fraction, subsets.error, subsets.cutoffs, "ladder")
        if not passed:
            return _empty(region, subsets, *_responsible(region, subsets.points))
        # The implausibility gave subset simulation no slope to follow, but the region is there.
        points, passed, drawn = _reject(region, n, seed, max(drawn, DRAWS_PER_POINT * population), 0)
        warn(f"Found only {counted(len(points), 'plausible point')} among {drawn:,} candidates.")
    return _result(region, points, passed / drawn, binomial_error(passed, drawn), [region.cutoff], "rejection")


def _reject(region: Region, n: int, seed: int, least: int, most: int) -> tuple[Tensor, int, int]:
    """Rejection sampling: up to `n` points, and the counts passed and drawn. It stops if `most` draws look too few."""
    sampler = UniformSampler(region.space, seed, region.device)
    numbers = torch.arange(CHUNK_ROWS, device=region.device)
    judge = region.judge(region.cutoff, None, sampler(numbers[:PILOT_ROWS]))
    found, passed, drawn = [], 0, 0
    with progress("Judging candidates", max(least, most)) as update:
        while drawn < least or (passed < n and _upper_count(passed) * most >= n * drawn):
            x = sampler(numbers + drawn)
            x = x[judge(x) <= region.cutoff]
            found.append(x[: max(0, n - passed)].clone())
            passed, drawn = passed + len(x), drawn + CHUNK_ROWS
            update(drawn)
    return torch.cat(found), passed, drawn


def _upper_count(seen: int) -> float:
    """About the most that a count would be on average, given that this many were seen."""
    return seen + 2 * math.sqrt(seen) + 3


def _result(
    region: Region, points: Tensor, fraction: float, error: float, cutoffs: list[float], method: str
) -> xr.Dataset:
    return xr.Dataset(
        {
            "points": (("point", "input"), points.cpu().numpy()),
            "nroy_fraction": fraction,
            "nroy_fraction_error": ((), error, {"long_name": "standard error from sampling"}),
            "cutoffs": ("rung", np.array(cutoffs, dtype=float)),
        },
        region.space.to_coords(),
        {"method": method, "cutoff": region.cutoff},
    )


def _empty(region: Region, subsets: _Subsets, name: str, why: str) -> xr.Dataset:
    if math.isfinite(subsets.least):
        why = why or f"At the closest, the observation of {name!r} is missed by most."
        why += f" The least implausibility found is {subsets.least:.3g}, against a cutoff of {region.cutoff:.3g}."
    else:
        why = "Every point tried is likely to fail, or " if region.failures else "Every point tried "
        why += f"has a NaN prediction or misses an observation that has no error, such as that of {name!r}."
    result = _result(region, subsets.points[:0], 0.0, 0.0, subsets.cutoffs, "ladder")
    closest = ("input", subsets.points[0].cpu().numpy())
    result = result.assign(least_implausibility=subsets.least, closest=closest, responsible=name)
    return result.assign_attrs(empty=f"No parameter set is plausible. {why}")


def _responsible(region: Region, point: Tensor) -> tuple[str, str]:
    """Why the region is empty, given its closest point (1, inputs): an observation's name, and a sentence.

    The sentence is empty if no wave's own observations are in conflict.
    """
    misses: list[tuple[float, str]] = []
    for cut in reversed(region.cuts):
        own = region.inputs_of(cut.emulator.space, point)
        found = find_conflicts(cut, region.space.select(cut.emulator.inputs), own.cpu().numpy())
        if found.sizes["conflict"]:
            return found.attrs["responsible"], found.attrs["conflicts"]
        each = cut.criterion.at(cut.emulator.reduced, own)[0].nan_to_num(torch.inf).tolist()
        misses += zip(each, cut.observations.names, strict=True)
    return max(misses, default=(0, ""))[1], ""


def _subset_simulation(region: Region, count: int, seed: int) -> _Subsets:
    """Move `count` points down to the region's cutoff."""
    generator = torch.Generator(region.device).manual_seed(seed)
    placer, moves = Placer(region.space, region.device), _MetropolisMoves(len(region.space), generator)

    def place(unit: Tensor) -> Tensor:
        return placer.transform(unit.clone())

    def mixed(unit: Tensor, level: float) -> Tensor:
        judge = region.judge(level, None, place(unit[:: len(unit) // PILOT_ROWS + 1]))
        rounds, renewed = (30, 0.99) if level == region.cutoff else (8, 0.8)
        return moves.mix(unit, lambda points: placer.passing(points, lambda x: judge(x) <= level), rounds, renewed)

    unit = torch.rand(count, len(region.space), generator=generator, dtype=torch.float64, device=region.device)
    unit = placer.redrawn(unit)
    ancestors = numbers = torch.arange(count, device=region.device)
    fraction, cutoffs = 1.0, list[float]()
    with progress("Lowering the cutoff", MOST_LEVELS) as update:
        while region.cutoff not in cutoffs:
            update(len(cutoffs))
            x = place(unit)
            values = region.judge(region.cutoff, TOLERANCE, x[:: count // PILOT_ROWS + 1])(x)
            level = _next_level(values, region.cutoff)
            if level is None or (level > region.cutoff and _out_of_reach([*cutoffs, level], region.cutoff)):
                return _Subsets(x[values.argmin()][None], False, fraction, 0.0, cutoffs, float(values.min()))
            kept = (values <= level).nonzero()[:, 0]
            fraction *= len(kept) / count
            cutoffs.append(level)
            # Copies stay side by side, so the two halves of the population have different parents.
            parents = kept[numbers * len(kept) // count]
            unit, ancestors = mixed(unit[parents], level), ancestors[parents]
    error = fraction * _chan_lai_error(ancestors)
    shuffled = unit[torch.randperm(count, generator=generator, device=region.device)]
    return _Subsets(place(shuffled), True, fraction, error, cutoffs, float(values.min()))


def _chan_lai_error(ancestors: Tensor) -> float:
    """The volume's relative standard error, from how unevenly the first points left descendants (Chan and Lai 2013)."""
    count = len(ancestors)
    return float((ancestors.bincount(minlength=count) / count - 1 / count).norm())


def _next_level(values: Tensor, cutoff: float) -> float | None:
    """Where most points share the highest value, as with switches, the next one down. None if all share it."""
    level, highest = float(values.kthvalue(int(KEPT * len(values))).values), float(values.max())
    if level >= highest > cutoff:
        lower = values[values < highest]
        if not len(lower):
            return None
        level = float(lower.max())
    return max(level, cutoff)


def _out_of_reach(cutoffs: list[float], target: float) -> bool:
    """Whether the levels are closing up, and would stop short of the target even at their present spacing."""
    if len(cutoffs) < 9:
        return False
    earlier, lately = cutoffs[-7] - cutoffs[-4], cutoffs[-4] - cutoffs[-1]
    left = MOST_LEVELS - len(cutoffs)
    return left < 0 or (lately <= earlier < math.inf and cutoffs[-1] - left * lately / 3 > target)


class _MixtureProposal:
    """A Gaussian mixture in the points' normal scores, where an input that the region leaves free is fitted exactly."""

    def __init__(self, unit: Tensor):
        z = _normal_scores(unit[:: math.ceil(len(unit) / MOST_FITTED)])
        count, size = z.shape
        spread = z.std(dim=0) + _EDGE
        # Starting from the points farthest apart gives even a small, distant piece its own component.
        starts = z[maximin_subset(z, max(1, min(MOST_COMPONENTS, count // (15 * size))))]
        shares = torch.nn.functional.one_hot(torch.cdist(z, starts).argmin(dim=1), len(starts)).T.to(z)
        for _ in range(4):
            weights = shares.sum(dim=1) + _EDGE
            self.means = shares @ z / weights[:, None]
            offsets = z - self.means[:, None]
            scatter = (offsets * shares[..., None]).mT @ offsets
            # A component with few points borrows the others' shape.
            covariance = (scatter + 2 * scatter.sum(dim=0) / count) / (weights[:, None, None] + 2)
            self.factors = torch.linalg.cholesky_ex(covariance + torch.diag(1e-10 * spread**2)).L
            self.weights = weights / count
            shares = self._each(z).softmax(dim=0)

    def _each(self, z: Tensor) -> Tensor:
        whitened = torch.linalg.solve_triangular(self.factors.mT, z - self.means[:, None], upper=True, left=False)
        heights = self.weights.log() - self.factors.diagonal(dim1=1, dim2=2).log().sum(dim=1)
        return heights[:, None] - whitened.square_().sum(dim=2) / 2

    def log_density(self, unit: Tensor) -> Tensor:
        """The log density in the unit cube, but for a constant."""
        z = _normal_scores(unit)
        return self._each(z).logsumexp(dim=0) + z.square().sum(dim=1) / 2

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        which = torch.multinomial(self.weights.nan_to_num(1.0), count, replacement=True, generator=generator)
        noise = self.means.new_empty(count, self.means.shape[1]).normal_(generator=generator)
        z = self.means[:, None] + noise @ self.factors.mT
        return torch.special.ndtr(z[which, torch.arange(count, device=z.device)]).clamp_(_EDGE, 1 - _EDGE)


class _MetropolisMoves:
    """Metropolis moves that keep points uniform within a region.

    Jumps carry points between separate pieces, which keeps those in proportion. Steps follow any shape. In a thin
    region both can be slow, so the inputs that it leaves free are also drawn afresh. Each half of the population moves
    by what the other half looks like, so every step is a valid Metropolis step.
    """

    def __init__(self, size: int, generator: torch.Generator):
        self.generator = generator
        self.freedom = torch.zeros(size, dtype=torch.float64, device=generator.device)
        self.stride = torch.tensor(0.5, dtype=torch.float64, device=generator.device)

    def mix(self, unit: Tensor, inside: Callable[[Tensor], Tensor], rounds: int, renewed: float) -> Tensor:
        """Move for some `rounds`, or until the share `renewed` of the points has jumped."""
        halves = list(unit.clone().chunk(2))
        mixtures = [_MixtureProposal(half) for half in reversed(halves)]
        jumped = [torch.zeros(len(half), dtype=torch.bool, device=unit.device) for half in halves]
        for _ in range(rounds):
            for half, other, mixture, done in zip(halves, reversed(halves), mixtures, jumped, strict=True):
                done |= self._jump(half, mixture, inside)
                self._step(half, other, inside)
                self._redraw(half, inside)
            if torch.cat(jumped).double().mean() >= renewed:
                break
        return torch.cat(halves)

    def _jump(self, unit: Tensor, mixture: _MixtureProposal, inside: Callable[[Tensor], Tensor]) -> Tensor:
        proposed = mixture.draw(len(unit), self.generator)
        taken = self._uniform(unit[:, 0]).log() < mixture.log_density(unit) - mixture.log_density(proposed)
        taken[taken.clone()] = inside(proposed[taken])
        unit.copy_(torch.where(taken[:, None], proposed, unit))
        return taken

    def _step(self, unit: Tensor, other: Tensor, inside: Callable[[Tensor], Tensor]) -> None:
        """Differential evolution (ter Braak 2006), in all inputs or in a few. The cube's faces wrap round."""
        first, second = torch.randint(len(other), (2, len(unit)), generator=self.generator, device=unit.device)
        share, reach, whole = (self._uniform(unit[:, :1]) for _ in range(3))
        draws = self._uniform(unit)
        moving = (draws < 2 * share) | (draws == draws.amin(dim=1, keepdim=True))
        length = self.stride * (3 * reach - 1.5).exp() / moving.sum(dim=1, keepdim=True).sqrt()
        length = torch.where(whole < 0.1, 1.0, length)
        proposed = (unit + length * moving * (other[first] - other[second])).remainder_(1).clamp_(_EDGE, 1 - _EDGE)
        taken = inside(proposed)
        unit.copy_(torch.where(taken[:, None], proposed, unit))
        self.stride = (self.stride * (2 * (taken.double().mean() - 0.3)).exp()).clamp_max(math.sqrt(unit.shape[1]))

    def _redraw(self, unit: Tensor, inside: Callable[[Tensor], Tensor]) -> None:
        """Half of the points draw one input anew. The others draw all those for which that is seldom refused."""
        draws, probing = self._uniform(unit), len(unit) // 2
        moving = draws == draws.amin(dim=1, keepdim=True)
        moving[probing:] = self._uniform(unit[probing:]) < self.freedom ** (1 + len(self.freedom) / 4)
        proposed = torch.where(moving, self._uniform(unit), unit)
        taken = inside(proposed)
        unit.copy_(torch.where(taken[:, None], proposed, unit))
        self.freedom = (moving & taken[:, None])[:probing].sum(dim=0) / (moving[:probing].sum(dim=0) + 1.0)

    def _uniform(self, like: Tensor) -> Tensor:
        return like.new_empty(like.shape).uniform_(generator=self.generator)


def _normal_scores(unit: Tensor) -> Tensor:
    return torch.special.ndtri(unit.clamp(_EDGE, 1 - _EDGE))
