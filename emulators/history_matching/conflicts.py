"""Conflicts among observations: the sets that cannot be met together, and the discrepancy that would settle them."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import combinations
from statistics import NormalDist

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from emulators.core.devices import gathered
from emulators.core.progress import progress
from emulators.data.observations import Observations, Observed
from emulators.data.space import Space, SpaceLike
from emulators.data.uncertainties import Covariance
from emulators.design.allowed_region import AllowedRegion
from emulators.emulator import Emulator
from emulators.errors import counted, listing
from emulators.history_matching.conformal_cutoffs import Score
from emulators.history_matching.rule import Rule, RuleOptions
from emulators.models.base import CHUNK_BYTES
from emulators.validation.error_model import standardised

Subset = frozenset[int]

MOST_NAMED = 300
"""Up to this many observed values, each cell of a field is an observation of its own. Past it, a field is one."""
POINTS, STARTS, STEPS = 4096, 3, 60
DONORS = 32
"""A block tries the own inputs of this many of its best points, and of as many uniform ones."""
POWERS = (8, 64)
"""A descent lowers a norm of the misfits and the joint distance, as a smooth stand-in for their largest.
Its power starts at the first of these, and doubles at each stall."""
NEAR_MISS = 1.2
"""In cutoffs. A set that fails by less is searched again."""
FAR = 1e6
"""The misfit of a point that cannot be plausible."""
MOST_DESCENTS = 80
"""Past this many, no further conflict is looked for, and the largest set that can be met is found greedily."""
MOST_SCREENED = 20_000
"""All the sets of one size are looked at, up to three observations, while there are no more than this."""
PLAINLY_MET = 1.5
"""Observations that are all within this many standard deviations of one point need no closer look."""
ROOM = 0.9
"""A needed discrepancy brings the implausibility to this share of the cutoff, so that NROY is more than a point."""
SUSPECTS = 3
CHANCE_TENSION = 0.02


def conflicts(
    emulator: Emulator,
    observations: Observations | Observed,
    *,
    confidence: float | None = None,
    cutoff: float | None = None,
    nth: int | None = None,
    observation_covariance: Covariance | None = None,
    space: SpaceLike | None = None,
) -> xr.Dataset:
    """Find the smallest sets of observations that no parameters can meet together.

    Args:
        emulator: It must predict every observed output.
        observations: `Observations`, or what `Observations.read` takes.
        confidence: A set can be met if a `history_match` of it alone, at this confidence, would keep some point.
        cutoff, nth, observation_covariance: With `confidence`, these give the rule, as in `history_match`.
        space: Other ranges to search, for some or all parameters.

    Returns:
        A Dataset. `conflicting`, over (conflict, observation), has the smallest set first, and no set holds another.
        The attribute `conflicts` says it all in sentences. Over `observation`:
        `compatible`, whether it is in the largest set that can be met; `needed_discrepancy`, the standard deviation
        in its own units with which it could be met too; and `tension` and `in_tension`, how far the rest of
        that set pull against it. `best`, over `input`, is the point that meets that set best.

    Raises:
        EmulatorError: An option is out of its range.
        DataError: The observations or their covariance do not fit the emulator.

    Example:
        >>> twice = em.from_function(lambda x: x[:, [0, 0, 1]], {"a": (0, 1), "b": (0, 1)}, ["north", "south", "lai"])
        >>> found = em.conflicts(twice, {"name": twice.outputs, "value": [0.2, 0.8, 0.5], "sd": [0.05, 0.05, 0.005]})
        >>> found["conflicting"].values.tolist()
        [[True, True, False]]
    """
    rule = Rule.of(emulator, observations, RuleOptions(confidence, cutoff, nth, observation_covariance))
    return find_conflicts(rule, rule.space if space is None else rule.space.updated(space))


@torch.no_grad()
def find_conflicts(rule: Rule, space: Space, starts: np.ndarray | None = None) -> xr.Dataset:
    """The result of `conflicts` for this rule. `starts` are promising points."""
    search = _SubsetSearch(rule, space, starts)
    for _ in range(3):  # The search for discrepancies can come upon a point that disproves a conflict.
        found, compatible, complete = ([], search.all, True) if search.passes(search.all) else _conflicts(search)
        needed = _needed_variance(search, search.all - compatible, compatible)
        if needed is None:  # The rest only just pass, as under a shared bias, so they must give way too.
            needed, complete = _needed_variance(search, search.all, frozenset()), False
        if not any(map(search.passes, found)):
            break
    assert needed is not None
    cures = needed > 0
    found.sort(key=lambda conflict: (len(conflict), sorted(search.names[i] for i in conflict)))
    count = len(search.names)
    flags = np.array([[i in subset for i in range(count)] for subset in (compatible, *found)])
    for i in compatible.intersection(set().union(*found)) if complete else ():
        # Its rivals take its place, if they can be met without it.
        rivals = frozenset().union(*(conflict for conflict in found if i in conflict)) - {i}
        choices = ((compatible | rivals) - {i}, *(conflict - {i} for conflict in found if i in conflict))
        own = _needed_variance(search, frozenset([i]), next(filter(search.passes, choices), frozenset()))
        needed += 0 if own is None else own
    tension, row = _tension(search, compatible)
    stated = _stated_discrepancy(search)
    result = xr.Dataset(
        {
            "conflicting": (("conflict", "observation"), flags[1:]),
            "compatible": ("observation", flags[0], {"long_name": "in the largest set that can be met"}),
            "needed_discrepancy": ("observation", np.where(needed > 0, np.sqrt(stated**2 + needed), 0)),
            "tension": ("observation", tension, {"long_name": "misfit once the others are met, in sds"}),
            "in_tension": ("observation", tension > _tension_limit(search, compatible)),
            "best": ("input", search.point(row)),
        },
        {"observation": search.names, "input": space.names},
        {"section": "conflicts", "complete": int(complete)},
    )
    relative = needed / np.array([float(search.variance[row, terms].mean()) + 1e-300 for terms in search.units])
    responsible = search.names[np.lexsort([relative, flags[1:].sum(axis=0), ~flags[0]])[-1]]
    if rule.emulator.parts and rule.criterion.nth == 1:
        labels = {term: block.label for block in rule.blocks for term in block.terms.tolist()}
        result["in_block"] = ("observation", [labels[int(terms[0])] for terms in search.units])
    return result.assign_attrs(responsible=responsible if found else "", conflicts=_sentences(result, cures))


class _SubsetSearch:
    """The search for a point that meets a subset of the observations.

    It keeps every point that it has tried, with its misfits, as one subset's best point is a good start for the next.
    A subset that passes is certain. One that fails has failed a local descent from its best few points.
    """

    def __init__(self, rule: Rule, space: Space, starts: np.ndarray | None = None):
        self.rule, self.terms = rule, rule.terms
        self.names, self.units = _units(rule)
        """The observations, and each one's terms."""
        self.all = frozenset(range(len(self.names)))
        self.region, self.random = AllowedRegion(space, torch.device("cpu")), torch.Generator().manual_seed(0)
        self.descents, self.settled = 0, False
        self.reads = torch.zeros(len(space), len(rule.blocks), dtype=torch.bool)
        """(inputs, blocks): whether each block depends on each input."""
        for own, block in zip(self.reads.T, rule.blocks, strict=True):
            own[block.reads] = True
        # Where a step breaks one constraint, all the constrained inputs are drawn back.
        tied = {name for part in space.constrained_parts() for name in part.names}
        self.moves = self.reads | torch.tensor([name in tied for name in space.names])[:, None]
        self.colours = _colours(self.moves)
        self._scores: dict[Subset, Score] = {}
        self._searched: set[Subset] = set()
        count = int(np.clip(2e7 // len(self.terms), 64, POINTS))
        unit = self.region.filled(torch.rand(count, len(space), generator=self.random, dtype=torch.float64))
        self.unit = (
            unit
            if starts is None
            else torch.cat([self.region.inverse(torch.tensor(starts)).clamp(1e-9, 1 - 1e-9), unit])
        )
        self._drawn = len(self.unit)
        self._most_variance = torch.tensor(torch.inf, dtype=torch.float64)
        self.error, self.variance = self._evaluate(self.unit)
        # A descent would find corners that pass only as the emulator knows nothing there, and that no match would draw.
        self._most_variance = self.variance.amax(dim=0)

    def terms_of(self, subset: Iterable[int]) -> Tensor:
        return torch.cat([self.units[i] for i in sorted(subset)])

    def score(self, subset: Subset, extra: Tensor | float = 0.0) -> Score:
        """The rule that a match of these observations alone would use, with any `extra` variance for each term."""
        if isinstance(extra, Tensor) and self.rule.risk is not None:
            return self.rule.score_of(self.terms_of(subset), extra=extra)
        if subset not in self._scores:
            if sum(len(scored) ** 2 for scored in (*self._scores, subset)) > 1e7:  # Each holds square matrices.
                self._scores.clear()
            self._scores[subset] = self.rule.score_of(self.terms_of(subset))
        return self._scores[subset]

    def misfits(self, rows: Tensor | slice | int, extra: Tensor | float = 0.0) -> Tensor:
        """Of the points tried so far. `extra` is a further variance for each term."""
        return standardised(self.error[rows], self.variance[rows] + extra)

    def of_points(self, measure: Callable[[Tensor], Tensor], extra: Tensor | float = 0.0) -> Tensor:
        """A measure of the misfits of each point tried so far, from a few points at a time."""
        count, size = len(self.unit), max(1, CHUNK_BYTES // (64 * len(self.terms)))
        parts = ([measure(self.misfits(slice(start, start + size), extra))] for start in range(0, count, size))
        return gathered(parts, count)[0]

    def by_observation(self, misfit: Tensor) -> Tensor:
        """(..., observations): the size of each one's misfit, which for a whole field is the RMS."""
        if len(self.units) == misfit.shape[-1]:
            return misfit.abs()
        return torch.stack([misfit[..., terms].square().mean(dim=-1).sqrt() for terms in self.units], dim=-1)

    def settle(self, subset: Subset) -> None:
        """Let the points found so far decide this subset, with no search of its own."""
        self.settled = True
        self._searched.add(subset)

    def passes(self, subset: Subset) -> bool:
        """A subset is searched for once. After that, only the points that other searches find can redeem it."""
        enough = torch.inf if subset in self._searched else 1.0
        self._searched.add(subset)
        return not subset or self.best(subset, enough)[1] <= 1

    def best(self, subset: Subset, enough: float = 0.0, extra: Tensor | float = 0.0) -> tuple[int, float]:
        """The least implausible point, and its implausibility over the cutoff. The search stops at `enough`."""
        score, terms = self.score(subset, extra), self.terms_of(subset)
        if score.cutoff == torch.inf:
            return 0, 0.0
        scored = partial(self.of_points, lambda misfit: score(misfit[:, terms]) / score.cutoff, extra)
        values = scored()
        if values.min() > enough:
            self._descend(values.topk(STARTS, largest=False).indices, score, terms, enough, extra)
            values = scored()
        if enough >= 1 and enough < values.min() < NEAR_MISS:
            # The best points so far may all lie in one hollow, so these starts are from the first, uniform ones.
            starts = values[: self._drawn].topk(3 * STARTS, largest=False).indices
            self._descend(starts, score, terms, enough, extra)
            values = scored()
        return int(values.argmin()), float(values.min())

    def point(self, row: int) -> np.ndarray:
        return self._placed(self.unit[[row]])[0].numpy()

    def _placed(self, unit: Tensor) -> Tensor:
        return self.region.transform(self.region.retracted(unit).clone())

    def _evaluate(self, unit: Tensor, wanted: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Observed minus predicted, and the variance of that, for each term. Blocks with no `wanted` term get none."""
        x, blocks = self._placed(unit).to(self.rule.emulator.device), self.rule.blocks
        blocks = [block for block in blocks if wanted is None or torch.isin(block.terms.cpu(), wanted).any()]
        if len(blocks) == len(self.rule.blocks):
            mean, variance = self.terms.at(x)
        else:
            mean, variance = self.terms.value.repeat(len(x), 1), x.new_ones(len(x), len(self.terms))
            for _, own, inputs, terms in blocks:
                mean[:, terms], variance[:, terms] = own.terms.at(x[:, inputs])
        error, variance = mean.neg_().add_(self.terms.value), variance.add_(self.terms.variance)
        for _, own, inputs, terms in blocks:
            if own.extremes:
                error[own.extremes(x[:, inputs]).nonzero(), terms[own.extremes.terms]] = 0
            if own.collapse:
                error[own.collapse(x[:, inputs]).nonzero(), terms] = torch.nan if own.collapse.ruled_out else 0
        lost = (error + variance).isnan()
        variance = torch.where(lost, self.terms.variance, variance).cpu().clamp_max_(self._most_variance)
        return error.masked_fill_(lost, FAR).cpu(), variance

    def _recombined(self, unit: Tensor, score: Score, terms: Tensor, extra: Tensor | float) -> Tensor:
        """These points, with each block's own inputs taken from whichever other point suits their shared ones best."""
        starts = torch.arange(len(unit))
        for block, own in zip(self.rule.blocks, self.reads.T & (self.reads.sum(dim=1) == 1), strict=True):
            if own.all() or not own.any() or not (is_its := torch.isin(terms, block.terms.cpu())).any():
                continue
            its = terms[is_its]
            near = self.of_points(lambda misfit, its=its: misfit[:, its].norm(dim=1), extra)  # type: ignore[misc]
            donors = torch.cat([self.unit[near.topk(DONORS, largest=False).indices], self.unit[:DONORS]])
            points = torch.cat([unit[:, None], torch.where(own, donors, unit[:, None])], dim=1)
            error, variance = self._evaluate(points.flatten(0, 1), its)
            values = score(standardised(error, variance + extra)[:, terms].masked_fill(~is_its, 0))
            unit = points[starts, values.view(len(unit), -1).argmin(dim=1)]
        return unit

    def _descend(self, rows: Tensor, score: Score, terms: Tensor, enough: float, extra: Tensor | float) -> None:
        """Damped Gauss-Newton steps on differences, beside random ones for a surface with no slope."""
        self.descents += 1
        unit, error, variance = self.unit[rows], self.error[rows], self.variance[rows]
        reads = torch.zeros(unit.shape[1], len(self.terms), dtype=torch.bool)
        for block, inputs in zip(self.rule.blocks, self.moves.T, strict=True):
            reads[:, block.terms.cpu()] = inputs[:, None]
        if has_blocks := len(self.rule.blocks) > 1:
            error, variance = self._evaluate(unit := self._recombined(unit, score, terms, extra), terms)
        together = torch.nn.functional.one_hot(self.colours).T
        starts, size = torch.arange(len(unit)), unit.shape[1]

        def misfit(error: Tensor, variance: Tensor) -> Tensor:
            return standardised(error, variance + extra)[..., terms].clamp(-FAR, FAR) / score.cutoff

        def tried(points: Tensor) -> tuple[Tensor, ...]:
            return tuple(part.unflatten(0, points.shape[:2]) for part in self._evaluate(points.flatten(0, 1), terms))

        power, losses = POWERS[0], list[float]()
        reach = torch.logspace(-2.5, -0.5, 6)[:, None]
        for step in range(STEPS):
            here, width = misfit(error, variance), torch.where(unit > 0.5, -1, 1) * max(0.01 * 0.8**step, 1e-4)
            changes = misfit(*tried(unit[:, None] + together * width[:, None])) - here[:, None]
            slopes = changes[:, self.colours].mul_(reads[:, terms]).div_(width[..., None])
            jumps = torch.randn(len(unit), len(reach), size, generator=self.random).double() * reach
            steps = [torch.zeros_like(unit[:, None]), _newton_steps(score, unit, here, slopes, power), jumps]
            points = (unit[:, None] + torch.cat(steps, dim=1)).clamp(1e-9, 1 - 1e-9)
            errors, variances = tried(points)
            loss, chosen = _loss(score, misfit(errors, variances), power).min(dim=1)
            unit, error, variance = (part[starts, chosen] for part in (points, errors, variances))
            losses.append(float(loss.min()))
            if (value := float(score(misfit(error, variance)).min())) <= enough:
                break
            if len(losses) < 3:
                continue
            pace = (losses[-3] - losses[-1]) / 2
            # It would not get there in ten more steps, nor by coming nearer to the largest misfit itself.
            if enough and value - 10 * pace > enough * len(terms) ** (0.5 / power) + 0.02:
                break
            if pace < 0.003 * losses[-1]:
                if not enough or power == POWERS[1]:
                    break
                power, losses = 2 * power, []
        error, variance = self._evaluate(unit) if has_blocks else (error, variance)
        self.unit, self.error = torch.cat([self.unit, unit]), torch.cat([self.error, error])
        self.variance = torch.cat([self.variance, variance])


def _colours(reads: Tensor) -> Tensor:
    """Curtis, Powell and Reid's colouring: inputs that have no block in common share one finite difference."""
    taken, colours = reads.new_zeros(reads.shape), []
    for blocks in reads:
        colours.append(colour := int((taken & blocks).any(dim=1).int().argmin()))
        taken[colour] |= blocks
    return torch.tensor(colours)


def _counted(score: Score, misfit: Tensor) -> Tensor:
    """Each observation's misfit, or 0 for those that the rule lets disagree."""
    each = score.each(misfit)
    return each.scatter(-1, each.topk(score.nth - 1, dim=-1).indices, 0)


def _loss(score: Score, misfit: Tensor, power: int) -> Tensor:
    parts = torch.cat([_counted(score, misfit), score.distances(misfit)], dim=-1)
    largest = parts.amax(dim=-1, keepdim=True).clamp_min(1e-12)
    return largest[..., 0] * torch.linalg.vector_norm(parts / largest, power, dim=-1)


def _newton_steps(score: Score, unit: Tensor, misfit: Tensor, slopes: Tensor, power: int) -> Tensor:
    """Gauss-Newton steps (starts, trials, inputs), by reweighting, from `slopes` (starts, inputs, terms)."""
    scale = _loss(score, misfit, power).clamp_min(1e-12)[:, None]
    weights = (_counted(score, misfit) / scale) ** (power - 2)
    weights = weights if score.gains is None else weights * score.gains**2
    weighted = slopes * (weights if score.shares is None else weights @ score.shares.T)[:, None]
    if score.metric is not None:
        pulls = (score.distances(misfit) / scale) ** (power - 2)
        weighted += slopes @ score.metric * (pulls if score.blocks is None else pulls @ score.blocks.T)[:, None]
    gradient = (weighted @ misfit[..., None])[..., 0]
    free = ~(((unit < 1e-6) & (gradient > 0)) | ((unit > 1 - 1e-6) & (gradient < 0)))
    curvature = weighted @ slopes.mT * free[:, None] * free[..., None]
    size = curvature.diagonal(dim1=1, dim2=2).mean(dim=1).clamp_min(1e-30)
    damping = size[:, None] * unit.new_tensor([1e-5, 1e-2, 0.3, 5])
    damped = curvature[:, None] + damping[..., None, None] * torch.eye(unit.shape[1])
    steps = -torch.linalg.solve_ex(damped, (gradient * free)[:, None, :, None].expand(-1, 4, -1, -1)).result[..., 0]
    return torch.cat([steps * length for length in (1, power**-0.5, 1 / (power - 1))], dim=1).nan_to_num()


def _units(rule: Rule) -> tuple[list[str], list[Tensor]]:
    terms = rule.terms
    if rule.risk is not None and len(terms) == len(terms.cells) <= MOST_NAMED:
        return terms.labels, list(torch.arange(len(terms))[:, None])
    units: dict[str, Tensor] = {}
    for i, name in enumerate(terms.slices):
        each = {block.label: block.terms.cpu()[terms.owner[block.terms.cpu()] == i] for block in rule.blocks}
        each = {label: own.sort().values for label, own in each.items() if len(own)}
        units |= {f"{name}[{label}]" if len(each) > 1 else name: own for label, own in each.items()}
    return list(units), list(units.values())


def _conflicts(search: _SubsetSearch) -> tuple[list[Subset], Subset, bool]:
    """Minimal conflicts, the largest set that can be met, and whether the search ran to its end.

    Small sets are tried outright. Then, by turns, the fewest observations that break every known conflict are
    left out, and a conflict is found among the rest, until there is none (an implicit hitting set).
    """
    found: list[Subset] = []
    with progress("Looking for conflicts", MOST_DESCENTS) as update:
        for size in (size for size in (1, 2, 3) if 0 < math.comb(len(search.all), size) <= MOST_SCREENED):
            cleared = 0
            for subset in _suspects(search, size):
                update(min(search.descents, MOST_DESCENTS))
                if size == 1 and search.descents > MOST_DESCENTS:
                    search.settle(subset)
                if size > 1 and (cleared > 20 or search.descents > MOST_DESCENTS * size / 4):
                    break
                if not any(conflict <= subset for conflict in found):
                    found += [] if search.passes(subset) else [subset]
                    cleared += subset not in found
        while not search.passes(rest := search.all - _hitting_set(search, found)):
            limit = MOST_DESCENTS * (1 if found else 3)
            if (conflict := _minimal(search, rest, limit)) is None:
                return found or [rest], _grown(search, _pruned(search, rest)), False
            found = [*(known for known in found if not search.passes(known)), conflict]
    return found, rest, not search.settled


def _suspects(search: _SubsetSearch, size: int) -> list[Subset]:
    """The sets of this size that no point so far plainly meets, the farthest from it first."""
    sizes = search.of_points(lambda misfit: search.by_observation(misfit).float()).T.contiguous()
    sets = torch.tensor(list(combinations(_by_name(search), size)))
    least = torch.cat([sizes[some].amax(dim=1).amin(dim=1) for some in sets.split(256)])
    least, order = least.sort(descending=True, stable=True)
    return [frozenset(members) for members in sets[order[least > PLAINLY_MET]].tolist()]


def _by_name(search: _SubsetSearch) -> list[int]:
    return sorted(search.all, key=search.names.__getitem__)


def _hitting_set(search: _SubsetSearch, found: list[Subset]) -> Subset:
    """The fewest observations that include one of every conflict. Among equals, later names go first."""
    from scipy.optimize import LinearConstraint, milp

    if not found:
        return frozenset()
    order = _by_name(search)
    costs = 1 + np.arange(len(order))[::-1] / len(order) ** 2
    covers = LinearConstraint([[i in conflict for i in order] for conflict in found], lb=1)
    chosen = milp(costs, constraints=covers, integrality=np.ones(len(order)), bounds=(0, 1), options={"mip_rel_gap": 0})
    return frozenset(i for i, left_out in zip(order, chosen.x, strict=True) if left_out > 0.5)


def _worst_first(search: _SubsetSearch, subset: Subset) -> list[int]:
    """The observations, by their misfits at the subset's best point so far."""
    sizes = search.by_observation(search.misfits(search.best(subset, enough=math.inf)[0]))
    return sorted(subset, key=lambda i: (-sizes[i], search.names[i]))


def _minimal(search: _SubsetSearch, subset: Subset, limit: int) -> Subset | None:
    """A conflict within one, from which no observation can be dropped; or None, once the descents reach `limit`."""
    order, size = _worst_first(search, subset), 2
    while size < len(order) and search.passes(frozenset(order[:size])):
        size = math.ceil(1.5 * size)
    conflict = frozenset(order[:size])
    for i in reversed(order[:size]):
        if search.descents >= limit:
            return None
        if not search.passes(conflict - {i}):
            conflict -= {i}
    return conflict


def _pruned(search: _SubsetSearch, subset: Subset) -> Subset:
    share = 0.03
    while not search.passes(subset):
        subset, share = frozenset(_worst_first(search, subset)[1 + int(share * len(subset)) :]), min(0.5, 1.3 * share)
    return subset


def _grown(search: _SubsetSearch, subset: Subset) -> Subset:
    """The subset with each other observation that can join it, nearest first, until a few in a row cannot."""
    sizes, refused = search.by_observation(search.misfits(search.best(subset)[0] if subset else 0)), 0
    for i in sorted(search.all - subset, key=lambda i: (sizes[i], search.names[i])):
        subset, refused = (subset | {i}, 0) if search.passes(subset | {i}) else (subset, refused + 1)
        if refused > 5 or search.descents > 4 * MOST_DESCENTS or len(subset) > MOST_NAMED:
            break
    return subset


def _needed_variance(search: _SubsetSearch, loose: Subset, firm: Subset) -> np.ndarray | None:
    """For each observation, the further variance with which the `loose` ones could all be met beside the `firm`.

    They are brought to one size of misfit, the largest that passes. The point and the variances are found by turns.
    It gives None if the firm ones leave no room for that.
    """
    needed = torch.zeros(len(search.names), dtype=torch.float64)
    if not loose:
        return needed.numpy()
    both, owner = loose | firm, torch.cat([torch.full_like(terms, i) for i, terms in enumerate(search.units)])
    score, terms = search.score(both), search.terms_of(both)
    is_loose = torch.tensor([i in loose for i in range(len(needed))])
    row, room = search.best(firm or both, enough=ROOM / 2)
    room = max(ROOM, (1 + room) / 2) if firm else ROOM
    for _ in range(3):
        error, variance = search.error[row].square(), search.variance[row]
        # One variance serves all the cells of a field, so it is the one that the worst cell needs.
        sizes = torch.logspace(math.log10(score.cutoff), -0.3 if firm else -1, 200, dtype=torch.float64)[:, None]
        options = needed.new_zeros(200, len(needed))
        options.scatter_reduce_(1, owner.expand(200, -1), error / sizes**2 - variance, "amax")
        options = torch.cat([options[:1] * torch.linspace(0, 1, 50)[:, None] ** 2, options]) * is_loose
        passing = score(search.misfits(row, options[:, owner])[:, terms]) <= room * score.cutoff
        if not passing.any() and firm:
            return None
        needed = options[passing.int().argmax() if passing.any() else -1]
        row, score = search.best(both, extra=needed[owner])[0], search.score(both, needed[owner])
    for _ in range(3 if firm else 8):  # The rule itself changes with the variances.
        if search.best(both, enough=room, extra=needed[owner])[1] <= (1 + room) / 2:
            return needed.numpy()
        needed = needed * 1.5
    return None if firm else needed.numpy()


def _stated_discrepancy(search: _SubsetSearch) -> np.ndarray:
    criterion = search.rule.criterion
    stated = criterion.observations.discrepancy
    if len(search.names) < len(search.terms.cells):
        return stated[[int(search.terms.owner[terms[0]]) for terms in search.units]]
    return np.concatenate([stated[: len(criterion.outputs)], *(term.discrepancy for term in criterion.fields)])


def _tension(search: _SubsetSearch, compatible: Subset) -> tuple[np.ndarray, int]:
    """For each of these observations, the root of what it adds to the least squared misfit; and the best point.

    With Gaussian errors that is a standardised residual, given all the others.
    """
    tension = np.full(len(search.names), np.nan)
    if not compatible:
        return tension, search.best(search.all, enough=math.inf)[0]
    members, row = sorted(compatible), search.best(compatible)[0]
    precision = _precision(search, members)
    pull = (_signed(search, members, search.misfits(row)) @ precision).abs() / precision.diagonal().sqrt()
    for i in pull.topk(min(SUSPECTS, len(members) - 1)).indices.tolist():
        search.best(compatible - {members[i]})

    def squares(misfit: Tensor) -> Tensor:
        """The squared misfit of all the members, and then without each."""
        signed = _signed(search, members, misfit)
        pull = signed @ precision
        whole = (pull * signed).sum(dim=1, keepdim=True)
        return torch.cat([whole, whole - pull**2 / precision.diagonal()], dim=1)

    least = search.of_points(squares).amin(dim=0)
    tension[members] = (least[0] - least[1:]).clamp_min(0).sqrt().numpy()
    return tension, row


def _signed(search: _SubsetSearch, members: list[int], misfit: Tensor) -> Tensor:
    """From misfits (..., terms) to (..., members), with their signs. A whole field stands as its RMS misfit."""
    return (misfit if len(search.units) == misfit.shape[-1] else search.by_observation(misfit))[..., members]


def _precision(search: _SubsetSearch, members: list[int]) -> Tensor:
    """The inverse covariance of these observations' misfits. Whole fields are taken to be independent."""
    if len(search.units) < len(search.terms):
        return torch.eye(len(members), dtype=torch.float64)
    return torch.linalg.inv(search.rule.twins.errors.of_terms(torch.tensor(members)).covariance())


def _tension_limit(search: _SubsetSearch, compatible: Subset) -> float:
    """What the largest of as many honest residuals seldom passes. An emulator's heavy tails raise it."""
    if not compatible or len(search.units) < len(search.terms):
        return NormalDist().inv_cdf(1 - CHANCE_TENSION / 2 / len(search.units))
    twins = search.rule.twins.of_terms(search.terms_of(compatible))
    precision = torch.linalg.inv(twins.errors.covariance())
    residuals = twins.misfits[1:].flatten(0, 1) @ precision / precision.diagonal().sqrt()
    return float(residuals.abs().amax(dim=1).quantile(1 - CHANCE_TENSION))


def _sentences(result: xr.Dataset, cured: np.ndarray) -> str:
    names, needed = result["observation"].to_numpy(), result["needed_discrepancy"].to_numpy()
    sets = [[repr(str(name)) for name in names[row]] for row in result["conflicting"].to_numpy()]
    lines = []
    if alone := listing((quoted[0] for quoted in sets if len(quoted) == 1), 5):
        lines.append(f"No parameters meet the observation of {alone}, even alone. Check its units and errors.")
    if together := [_and(quoted) for quoted in sets if quoted[1:]]:
        more = [f"and {counted(len(together) - 3, 'more such set')}"] if len(together) > 3 else []
        lines.append(f"These observations cannot be met together: {'; '.join([*together[:3], *more])}.")
    if sets and "in_block" in result:
        blocks = [sorted({*result["in_block"].to_numpy()[row].tolist()}) for row in result["conflicting"].to_numpy()]
        if empty := listing(dict.fromkeys(repr(own[0]) for own in blocks if len(own) == 1), 5):
            lines.append(f"Whatever the shared inputs, nothing is plausible in the block {empty}.")
        if rivals := next((own for own in blocks if len(own) > 1), None):
            lines.append(f"The blocks {_and(list(map(repr, rivals)))} need different values of the shared inputs.")
    if sets:
        left_out = np.flatnonzero(~result["compatible"].to_numpy())
        cures = listing((f"{needed[i]:.3g} for {str(names[i])!r}" for i in np.flatnonzero(cured)), 4)
        most = "At most" if result.attrs["complete"] else "As far as the search went,"
        lines.append(f"{most} {len(names) - len(left_out):,} of the {len(names):,} can be met at once.")
        lines += [f"All could be, with a discrepancy of {cures}."] if cures else []
        if cured.sum() > 3:
            lines.append("If they share an error, such as a bias, give it as observation_covariance instead.")
    if tense := [repr(str(name)) for name in names[result["in_tension"].to_numpy()]]:
        lines.append(f"In tension with the rest, though not in conflict: {listing(tense, 5)}.")
    return " ".join(lines) or "The observations can be met together, and none is in tension with the rest."


def _and(names: list[str]) -> str:
    return listing(names, 3) if len(names) > 6 else f"{listing(names[:-1])} and {names[-1]}"
