"""The rule of a wave, at a stated confidence or at the papers' cutoff, and the NROY region that all waves leave."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from emulators.core.devices import shrinking
from emulators.data.ensemble import BLOWN_UP, COLLAPSED
from emulators.data.folds import order_by_inputs
from emulators.data.observations import Observations, Observed, as_observations
from emulators.data.space import Space, SpaceLike
from emulators.data.uncertainties import Covariance, read_covariance
from emulators.design.failure_model import FailureModel
from emulators.design.unit_cube import UniformSampler
from emulators.emulator import Component, Emulator
from emulators.errors import DataError, EmulatorError, check_number, check_type, listing
from emulators.history_matching.blocks import BlockFailures, joined_terms, observed_blocks
from emulators.history_matching.conformal_cutoffs import CONFIDENCE, CUTOFF, FARTHEST, Score, Twins
from emulators.history_matching.failed_runs import Collapse, Extremes, design_space, failure_map
from emulators.history_matching.implausibility import Criterion, Terms, check_rule
from emulators.history_matching.sieve import BlockSieve, JointSieve, Sieve, Sifted, sift_blocks
from emulators.validation.cross_validation import held_out_errors
from emulators.validation.error_model import TINY, ErrorModel, jackknifed

MOST_TERMS = 5000
PROBES = 256
"""A wrapped function has no runs, so this many points show its variance, and how its outputs move together."""
FEWEST_INSIDE = 30
"""With this many held-out runs inside the region that earlier waves left, those alone set a wave's cutoffs."""
LOST_TWINS = 100
"""Twins are drawn until about this many would be lost at a rule's risk."""
TRUTH_KEPT = "estimated chance that the true parameters are not ruled out"
CHUNK_ROWS = 32_768
RISK = 0.5
"""By default, a point is kept out if its run is more likely to fail than not."""


class RuleOptions(NamedTuple):
    """A rule as users state it: by `confidence`, or else by `cutoff` and `nth`."""

    confidence: float | None = None
    cutoff: float | None = None
    nth: int | None = None
    observation_covariance: Covariance | None = None

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> "RuleOptions":
        return cls(*(options[key] for key in cls._fields))

    def checked(self, observations: Observations) -> "RuleOptions":
        """With the defaults filled in: either `confidence`, or both `cutoff` and `nth`."""
        cutoff, nth = CUTOFF if self.cutoff is None else self.cutoff, 1 if self.nth is None else self.nth
        check_rule(observations, cutoff, nth)
        if self.cutoff is None and self.nth is None:
            confidence = CONFIDENCE if self.confidence is None else self.confidence
            check_number("confidence", confidence, 0.5, 0.999)
            return self._replace(confidence=float(confidence))
        if self.confidence is not None:
            raise EmulatorError("Give either a confidence, or the papers' rule as cutoff and nth, but not both.")
        return self._replace(cutoff=float(cutoff), nth=int(nth))

    @property
    def attrs(self) -> dict[str, float]:
        """What a result records of it."""
        return {key: value for key in ("confidence", "cutoff", "nth") if (value := getattr(self, key)) is not None}


class BlockCut(NamedTuple):
    """One block's own rule, with the positions of its inputs and of its terms among those of the whole."""

    label: str
    rule: "Rule"
    inputs: list[int]
    terms: Tensor

    @property
    def reads(self) -> list[int]:
        """Those of its inputs that its verdicts depend on."""
        return [self.inputs[i] for i in self.rule.reads]


@dataclass(frozen=True, eq=False)
class Rule:
    """How one emulator rules parameters out.

    With a `risk`, conformal cutoffs lose the truth that often at most. With none, `criterion` has the cutoff.
    Nothing is computed before it is needed.
    """

    emulator: Emulator
    criterion: Criterion
    risk: float | None
    inside: Callable[[Tensor], Tensor] | None = None
    """Which rows earlier waves left."""
    recorded: Score | None = None
    """The calibration that a study stored, which then stands."""

    @classmethod
    def of(
        cls,
        emulator: Emulator,
        observations: Observations | Observed,
        options: RuleOptions,
        share: float = 1.0,
        inside: Callable[[Tensor], Tensor] | None = None,
    ) -> "Rule":
        """`share` is this emulator's part of the risk that the options allow."""
        criterion = Criterion.implausibility(emulator, observations, CUTOFF, 1, options.observation_covariance)
        confidence, cutoff, nth, _ = options.checked(criterion.observations)
        if confidence is None:
            return cls.by(emulator, replace(criterion, cutoff=cutoff or CUTOFF, nth=nth or 1), None)
        rule = cls.by(emulator, criterion, (1 - confidence) * share, inside)
        if len(rule.terms) > MOST_TERMS:
            raise EmulatorError(
                f"A match at a stated confidence takes up to {MOST_TERMS:,} observed values, not {len(rule.terms):,}. "
                "Emulate them as a field, or give a cutoff."
            )
        return rule

    @staticmethod
    def by(
        emulator: Emulator, criterion: Criterion, risk: float | None, inside: Callable[[Tensor], Tensor] | None = None
    ) -> "Rule":
        """Block by block, where there are blocks. That any n - 1 observations may disagree would tie them together."""
        return (BlockRule if emulator.parts and criterion.nth == 1 else Rule)(emulator, criterion, risk, inside)

    @property
    def observations(self) -> Observations:
        return self.criterion.observations

    @property
    def cutoff(self) -> float:
        return self.criterion.cutoff if self.risk is None else self.score.cutoff

    @property
    def truth_kept(self) -> float:
        """The estimated chance that the true parameters pass."""
        kept = self.twins.tested(self._score).kept if self.risk is None else self.score.kept
        return kept - (self.collapse.risk if self.collapse else 0)

    @cached_property
    def terms(self) -> Terms:
        return Terms(self.emulator, self.criterion, pooled=self.risk is not None)

    @cached_property
    def blocks(self) -> list[BlockCut]:
        """The rules that a candidate must all pass."""
        terms = torch.arange(len(self.terms), device=self.emulator.device)
        return [BlockCut("", self, list(range(len(self.emulator.space))), terms)]

    @cached_property
    def reads(self) -> list[int]:
        """The positions of the inputs that its verdicts depend on."""
        if self.collapse or self.extremes:
            return list(range(len(self.emulator.space)))
        observed = set(self.terms.cells.tolist())
        return sorted(
            {i for block in self.emulator.blocks if observed.intersection(block.columns) for i in block.inputs}
        )

    @cached_property
    def score(self) -> Score:
        return self._score.to(self.emulator.device)

    @cached_property
    def collapse(self) -> Collapse | None:
        return None if self.risk is None else Collapse.of(self.terms, self.risk)

    @cached_property
    def extremes(self) -> Extremes | None:
        return None if self.risk is None else Extremes.of(self.terms)

    @property
    def harmless(self) -> tuple[str, ...]:
        """The kinds of left-out run that may meet the observations, so that a next wave need not keep away."""
        collapsed = self.collapse is not None and not self.collapse.ruled_out
        return (COLLAPSED,) * collapsed + (BLOWN_UP,) * bool(self.extremes and self.extremes.promising)

    @property
    def failures(self) -> FailureModel | BlockFailures | None:
        """Where the emulator's own runs went wrong, unless that was by chance."""
        found = failure_map(self.emulator)
        return found.failing(self.harmless) if found else None

    @property
    def space(self) -> Space:
        """Where candidates are drawn, unless other ranges are given."""
        return self.emulator.space if self.risk is None else design_space(self.emulator)

    @cached_property
    @torch.no_grad()
    def twins(self) -> Twins:
        """The twin experiments, on the CPU, so that every device and rank finds the same cutoffs."""
        emulator, terms, error = self.emulator, self.terms, None
        if (held_out := held_out_errors(emulator)) is None:
            x = UniformSampler(emulator.space, 0, emulator.device)(torch.arange(PROBES, device=emulator.device))
            mean, variance = terms.at(x)
        else:
            x = emulator.tensor(held_out.x)
            true, error, variance = terms.held_out(held_out)
            variance = jackknifed(error, variance) * terms.inflation
            mean = true - error
            mean = torch.where(mean.isnan(), terms.at(x)[0], mean) if mean.isnan().any() else mean
        runs = self._calibrating_runs(x, mean, error)
        observed = terms.variance if terms.covariance is None else terms.covariance
        error = None if error is None else error[runs].cpu()
        errors = ErrorModel.of(error, variance[runs].cpu(), observed.cpu(), terms.order)
        mean, total = mean[runs].cpu(), (variance[runs] + terms.variance).clamp_min(TINY).sqrt().cpu()
        centre, typical = (part.nanmedian(dim=0).values.nan_to_num(1.0) for part in (mean, total))
        signal, stretch = ((part / typical).clamp(-FARTHEST, FARTHEST) for part in (mean - centre, total))
        draws = int(LOST_TWINS / self.risk) if self.risk else 0
        return Twins(errors, centre, typical, signal.nan_to_num(0.0), stretch.nan_to_num(1.0), draws)

    def _calibrating_runs(self, x: Tensor, mean: Tensor, error: Tensor | None) -> Tensor:
        """The positions of the runs that set the cutoffs, in an order that their inputs settle."""
        usable = mean.isfinite().all(dim=1) if error is None else ~error.isnan().all(dim=1)
        if self.inside is not None and (inside := usable & self.inside(x)).sum() >= FEWEST_INSIDE:
            usable = inside
        order = order_by_inputs(x.cpu().numpy(), self.emulator.space)
        rows = torch.tensor(order, device=x.device)
        return rows[usable[rows]] if usable.any() else rows

    @cached_property
    def _score(self) -> Score:
        return self.recorded or self.score_of(None)

    def score_of(self, chosen: Tensor | None, twins: Twins | None = None, extra: Tensor | None = None) -> Score:
        """On the CPU: the rule as it would be with only the `chosen` terms, other errors, or `extra` variances."""
        if self.risk is not None:
            twins, value = twins or self.twins, self.terms.value.cpu()
            twins = twins if extra is None else twins.with_variance(extra)
            twins, value = (twins, value) if chosen is None else (twins.of_terms(chosen), value[chosen])
            left = self.risk - (self.collapse.risk if self.collapse else 0)
            return twins.conformal_cutoffs(left).score(twins.scaled(value))
        criterion, terms = self.criterion, self.terms
        owner = terms.owner if chosen is None else terms.owner[chosen]
        owners, owner = owner.unique(return_inverse=True)
        if len(owners) < criterion.nth:
            return Score(torch.inf)
        if not criterion.fields:
            return Score(criterion.cutoff, criterion.nth)
        weights = torch.cat([torch.ones_like(criterion.low), *(term.weights for term in criterion.fields)]).cpu()
        shares = torch.nn.functional.one_hot(owner) * (weights if chosen is None else weights[chosen])[:, None]
        return Score(criterion.cutoff, criterion.nth, shares / shares.sum(dim=0))

    def sieve(self, level: float, tolerance: float | None, pilot: Tensor | None) -> Callable[[Tensor, Tensor], Sifted]:
        """A judge of rows whose implausibilities are on the right side of `level`, and within any `tolerance`."""
        if self.risk is None:
            return Sieve(self.emulator, replace(self.criterion, cutoff=level), tolerance, pilot)
        sieve = JointSieve(self.terms, self.score, level, tolerance, pilot)
        if not (self.collapse or self.extremes):
            return sieve

        def judged(x: Tensor, audited: Tensor) -> Sifted:
            sifted = sieve(x, audited)
            return sifted._replace(implausibility=self.amended(x, sifted.implausibility, sifted.undefined))

        return judged

    def judged(self, x: Tensor, misfit: Tensor, undefined: Tensor) -> Tensor:
        """The implausibility of rows that have these misfits."""
        return self.amended(x, self.score(misfit), undefined)

    def amended(self, x: Tensor, values: Tensor, undefined: Tensor) -> Tensor:
        """The emulator's implausibilities, but for where the runs that it lacks know better."""
        if self.extremes and len(rows := (self.extremes(x) & ~undefined).nonzero()[:, 0]):
            others = self.terms.misfit(*self.terms.at(x[rows])).masked_fill(self.extremes.terms, 0)
            values = values.index_copy(0, rows, self.score.largest(others))
        if self.collapse:
            values = values.masked_fill(self.collapse(x) & ~undefined, torch.inf if self.collapse.ruled_out else 0)
        return values


class BlockRule(Rule):
    """The rule of a combined or freed emulator: a candidate must pass the rule of every block that is observed.

    The blocks take equal shares of the risk. So by Bonferroni's inequality the confidence holds however their errors
    are related, which tied runs could not show for a point that is not tied. Implausibilities are on the scale of the
    highest cutoff.
    """

    @cached_property
    def _rules(self) -> list[tuple[Component, Rule, Tensor]]:
        found = list(observed_blocks(self.emulator, self.criterion))
        risk = self.risk and self.risk / len(found)
        return [(part, Rule(part.emulator, criterion, risk), cells) for part, criterion, cells in found]

    @cached_property
    def terms(self) -> Terms:
        return joined_terms(self.emulator, self.criterion, [(rule.terms, cells) for _, rule, cells in self._rules])

    @cached_property
    def blocks(self) -> list[BlockCut]:
        blocks = []
        for part, rule, cells in self._rules:
            terms = cells.new_empty(len(rule.terms)).index_put_((rule.terms.pools[0],), self.terms.pools[0][cells])
            blocks.append(BlockCut(part.label, rule, part.inputs, terms))
        return blocks

    @property
    def cutoff(self) -> float:
        return max(block.rule.cutoff for block in self.blocks)

    @property
    def truth_kept(self) -> float:
        return math.prod(block.rule.truth_kept for block in self.blocks)

    @property
    def failures(self) -> BlockFailures | None:
        models = [(rule.failures, inputs) for _, rule, inputs, _ in self.blocks]
        found = [(model, inputs) for model, inputs in models if isinstance(model, FailureModel)]
        return BlockFailures(found) if found else None

    def score_of(self, chosen: Tensor | None, twins: Twins | None = None, extra: Tensor | None = None) -> Score:
        """Each block keeps its share of the risk, however few are chosen."""
        assert twins is None
        chosen = torch.arange(len(self.terms)) if chosen is None else chosen
        place = torch.full((len(self.terms),), -1).index_put_((chosen,), torch.arange(len(chosen)))
        scores, places = [], []
        for _, rule, _, terms in self.blocks:
            at, more = place[terms.cpu()], None if extra is None else extra[terms.cpu()]
            if len(own := (at >= 0).nonzero()[:, 0]):
                as_it_is = len(own) == len(at) and (more is None or not more.any())
                scores.append(rule._score if as_it_is else rule.score_of(own, extra=more))
                places.append(at[own])
        return Score.of_blocks(scores, places)

    def sieve(self, level: float, tolerance: float | None, pilot: Tensor | None) -> Callable[[Tensor, Tensor], Sifted]:
        sieves, names = [], self.observations.names
        for _, rule, inputs, _ in self.blocks:
            ratio = self.cutoff / rule.cutoff
            own = rule.sieve(
                level / ratio, tolerance and tolerance / ratio, None if pilot is None else pilot[:, inputs]
            )
            sieves.append(BlockSieve(own, inputs, [names.index(name) for name in rule.observations.names], ratio))
        return partial(sift_blocks, sieves, len(names), level, tolerance)

    def judged(self, x: Tensor, misfit: Tensor, undefined: Tensor) -> Tensor:
        each = [
            rule.judged(x[:, inputs], misfit[:, terms], undefined) * (self.cutoff / rule.cutoff)
            for _, rule, inputs, terms in self.blocks
        ]
        return torch.stack(each).amax(dim=0)


class Factor(NamedTuple):
    """A condition on some of a region's inputs."""

    inputs: list[int]
    judge: Callable[[float | None, Tensor], Callable[[Tensor], Tensor]]
    """From a tolerance and pilot rows, a function from rows of those inputs to values that pass up to 1."""
    cost: float = 0.0
    """Of a row, in the units of a shortcut's cost, where that is known."""
    predict: Callable[[Tensor], Tensor] | None = None
    """From rows of those inputs to roughly the predictions that it judges."""

    @classmethod
    def of_rule(cls, inputs: list[int], rule: Rule) -> "Factor":
        """`inputs` has the position of each input of the rule's emulator."""
        emulator, terms = rule.emulator, rule.terms
        idle = UniformSampler(emulator.space, 0, emulator.device)(torch.arange(1, device=emulator.device))
        reads = torch.tensor(rule.reads, device=emulator.device)

        def whole(x: Tensor) -> Tensor:
            return x if len(reads) == len(inputs) else idle.repeat(len(x), 1).index_copy_(1, reads, x)

        def judge(tolerance: float | None, pilot: Tensor) -> Callable[[Tensor], Tensor]:
            own = Region.of_rule(rule).in_cutoffs(tolerance, whole(pilot))
            return lambda x: own(whole(x))

        def predict(x: Tensor) -> Tensor:
            mean = terms.reduced.predictor.mean(whole(x), exact=False)[:, terms.columns].double()
            return terms.moments(mean, torch.zeros_like(mean))[0]

        cost = sum(step.cost for step in terms.shortcuts(terms.columns)[-1:])
        return cls([inputs[i] for i in rule.reads], judge, cost, predict)

    @classmethod
    def of_failures(cls, inputs: list[int], model: FailureModel, risk: float) -> "Factor":
        used, model = model.reduced()

        def values(x: Tensor) -> Tensor:
            return x.new_zeros(len(x)).masked_fill_(model.probability(x) > risk, torch.inf)

        return cls([inputs[i] for i in used], lambda *_: values)


@dataclass(frozen=True)
class Region:
    """The NROY region: the part of a space that passes every wave, and where runs are not likely to fail."""

    space: Space
    cuts: Sequence[Rule]
    """Each wave's rule."""
    device: torch.device
    failures: FailureModel | BlockFailures | None = None
    risk: float = RISK

    def __post_init__(self) -> None:
        check_number("risk", self.risk, 0, 1)
        if not isinstance(self.failures, BlockFailures | None):
            size = check_type("failures", self.failures, FailureModel).inputs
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
        outputs = dict.fromkeys(name for wave in emulators for name in (*wave.outputs, *wave.failures))
        observations = as_observations(observations).predicted(outputs, {})
        options = labelled(options.checked(observations), observations)
        emulators[-1].positions([name for name in observations.names if all(name not in e.outputs for e in emulators)])
        own = design_space(emulators[0]) if options.confidence else emulators[0].space
        own = own if space is None else own.updated(space)
        if isinstance(failures, xr.Dataset):
            failures = FailureModel.of(failures, own)
        region, shares = cls(own, [], emulators[0].device), [risk_share(i) for i in range(len(emulators) - 1)]
        for wave, share in zip(emulators, [*shares, 1 - sum(shares)], strict=True):
            region = region.cut_by(wave, observations.select(wave.outputs), options, share)
        return replace(region, failures=failures, risk=risk)

    @classmethod
    def of_rule(cls, rule: Rule) -> "Region":
        return cls(rule.emulator.space, [rule], rule.emulator.device)

    def cut_by(self, emulator: Emulator, observations: Observations, options: RuleOptions, share: float) -> "Region":
        """What one more emulator leaves of this region. Fewer observations than the rule's `nth` make no cut."""
        if len(observations) < (options.nth or 1):
            return self
        inside = None
        if self.cuts and set(emulator.inputs) == set(self.space.names):
            inside = lambda x: self.contains(inputs_for(self.space, emulator.space, x))  # noqa: E731
        return replace(self, cuts=[*self.cuts, Rule.of(emulator, observations, options, share, inside)])

    @property
    def cutoff(self) -> float:
        """The last wave's cutoff. The others' implausibilities are put on its scale."""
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
            own = cut.sieve(
                level * ratio, tolerance, None if pilot is None else self.inputs_of(space, pilot).nan_to_num()
            )
            sieves.append((own, space, ratio))

        @shrinking
        def chunk(x: Tensor) -> Tensor:
            values = x.new_zeros(len(x))
            if self.failures is not None:
                values.masked_fill_(self.failures.probability(x) > self.risk, torch.inf)
            for sieve, space, ratio in sieves:
                rows = (values <= level if tolerance is None else values.isfinite()).nonzero()[:, 0]
                if not space.categories.items() <= self.space.categories.items():
                    # A wave with no runs of a category has no say on it.
                    rows = rows[self.inputs_of(space, x[rows].nan_to_num()).isfinite().all(dim=1)]
                if len(rows):
                    found = sieve(self.inputs_of(space, x[rows]), rows[:0]).implausibility
                    values[rows] = torch.maximum(values[rows], found / ratio)
            return values

        return lambda x: torch.cat([chunk(part) for part in x.split(CHUNK_ROWS)])

    def in_cutoffs(self, tolerance: float | None, pilot: Tensor) -> Callable[[Tensor], Tensor]:
        """A judge whose values pass up to 1."""
        judge = self.judge(self.cutoff, tolerance, pilot)
        return lambda x: judge(x) / self.cutoff

    @torch.no_grad()
    def contains(self, x: Tensor, pilot: Tensor | None = None) -> Tensor:
        """Each row's verdict. With a `pilot` to plan them on, shortcuts give the same verdicts sooner."""
        return self.judge(self.cutoff, None, pilot)(x) <= self.cutoff

    def factors(self) -> list[Factor]:
        """The conditions that make the region: one for each block of each wave, and any on failures."""
        factors, names = [], self.space.names
        for cut in self.cuts:
            places = [names.index(name) for name in cut.emulator.inputs]
            if cut.emulator.space.categories.items() <= self.space.categories.items():
                factors += [Factor.of_rule([places[i] for i in block.inputs], block.rule) for block in cut.blocks]
            else:  # Only a region translates categories.
                own = Region(self.space, [cut], self.device)
                factors.append(Factor(list(range(len(names))), own.in_cutoffs))
        models = [(self.failures, list(range(len(names))))] if isinstance(self.failures, FailureModel) else []
        models = self.failures.models if isinstance(self.failures, BlockFailures) else models
        return factors + [Factor.of_failures(inputs, model, self.risk) for model, inputs in models]

    def inputs_of(self, space: Space, x: Tensor) -> Tensor:
        """The columns of `x` that an emulator of this `space` takes."""
        return inputs_for(space, self.space, x)

    def has_inputs_of(self, emulator: Emulator) -> bool:
        return (emulator.inputs, emulator.space.categories) == (self.space.names, self.space.categories)


def inputs_for(space: Space, given: Space, x: Tensor) -> Tensor:
    """Rows of the `given` space as those of another. A category that it lacks becomes NaN."""
    names = given.names
    x = x if space.names == names else x[:, [names.index(name) for name in space.names]]
    for name, own in space.categories.items():
        if (theirs := given[name].categories) != own:
            if not theirs:
                raise DataError(f"{name!r} has categories in one emulator, and numbers in another.")
            codes = x.new_tensor([own.index(text) if text in own else torch.nan for text in theirs] + [torch.nan])
            i = space.names.index(name)
            x = x.select_scatter(codes[x[:, i].nan_to_num(-1).long()], 1, i)
    return x


def as_emulators(emulator: Emulator | Sequence[Emulator]) -> list[Emulator]:
    listed = emulator if isinstance(emulator, list | tuple) else [emulator]
    emulators = [check_type("emulator", wave, Emulator) for wave in listed]
    if not emulators:
        raise EmulatorError("The list of emulators is empty.")
    if len(devices := {str(wave.device) for wave in emulators}) > 1:
        raise EmulatorError(f"The emulators are on different devices: {listing(sorted(devices))}.")
    return emulators


def risk_share(wave: int) -> float:
    """The part of a study's risk that a wave may take: 0.4, 0.2, 0.11 and so on, which add up to 1 however many."""
    return 24 / ((wave + 3) * (wave + 4) * (wave + 5))


def labelled(options: RuleOptions, observations: Observations) -> RuleOptions:
    """The options with names on a bare covariance matrix, so that each emulator can take its own part."""
    if (given := options.observation_covariance) is None or observations.fields:
        return options
    matrix = read_covariance(given, observations.names, "the observation covariance")
    return options._replace(observation_covariance=pd.DataFrame(matrix, observations.names, observations.names))
