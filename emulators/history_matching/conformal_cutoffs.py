"""Conformal cutoffs, which keep the truth with a stated confidence, from twin experiments on held-out runs.

Each held-out run plays the truth and is observed with noise. The cutoffs are those that most such twins pass.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from emulators.data.folds import assign_folds
from emulators.validation.error_model import TINY, ErrorModel

CONFIDENCE, CUTOFF = 0.95, 3.0
FOLDS = 10
MARGIN = 0.8
"""The share of the risk that is spent. The rest allows for the luck of one set of held-out runs."""
OWN_SHARE = 0.1
"""The share of the risk that goes on each term's own cutoff, so that one wild output does not loosen all the others."""
LARGEST_SLACK = 1.3
"""The largest misfit's cutoff is this much looser than the joint distance's, which has more power."""
LACK_OF_FIT = 0.1
"""The weight, in the joint distance, of a pattern of misfits that no change of the parameters could produce."""
TAIL = 3.0
"""The Pareto index of how far a new run's error exceeds the worst one seen, when it does."""
STEEPEST = 0.5
"""Cutoffs grow as at most this power of the novelty. A faster growth would lean on its estimate, which is noisy."""
NEW_RUN_DRAWS = 500
FARTHEST = 1e4


@dataclass(frozen=True, eq=False)
class Score:
    """The nonconformity score: from standardised misfits (..., terms) to an implausibility to compare with `cutoff`.

    It is the `nth` largest misfit, or the joint distance if that is larger. With `shares`, terms are first
    pooled into observations, by their root mean square.
    """

    cutoff: float
    nth: int = 1
    shares: Tensor | None = None
    """(terms, observations)."""
    whitening: Tensor | None = None
    """(terms, terms): the joint distance is the length of `misfit @ whitening`, on the scale of the cutoff."""
    kept: float = math.nan
    """The estimated chance that the true parameters pass."""
    gains: Tensor | None = None
    """(terms,): above 1 for a term that is held to a lower cutoff of its own."""
    blocks: Tensor | None = None
    """(terms, blocks): 1 where a term is in a block. Each block then has a joint distance of its own."""

    @classmethod
    def of_blocks(cls, scores: Sequence["Score"], places: Sequence[Tensor]) -> "Score":
        """The largest of several blocks' scores, on the scale of the highest cutoff. `places` are of their terms."""
        cutoff, order = max(score.cutoff for score in scores), torch.cat(list(places)).argsort()
        shares, whitening, gains, blocks = [], [], [], []
        for score, own in zip(scores, places, strict=True):
            ones, ratio = torch.ones(len(own), dtype=torch.float64), cutoff / score.cutoff
            shares.append(ones.diag() if score.shares is None else score.shares)
            whitening.append(0 * ones.diag() if score.whitening is None else ratio * score.whitening)
            gains.append(ratio * (ones if score.gains is None else score.gains))
            blocks.append(ones[:, None])
        if any(score.shares is not None for score in scores):
            return cls(cutoff, shares=torch.block_diag(*shares)[order])
        joint, members = torch.block_diag(*whitening)[order][:, order], torch.block_diag(*blocks)[order]
        return cls(cutoff, whitening=joint, gains=torch.cat(gains)[order], blocks=members)

    def each(self, misfit: Tensor) -> Tensor:
        if self.shares is not None:
            return (misfit.square().clamp_max(1e300) @ self.shares).sqrt()
        return misfit.abs() if self.gains is None else misfit.abs().mul_(self.gains)

    def largest(self, misfit: Tensor) -> Tensor:
        each = self.each(misfit)
        return each.amax(dim=-1) if self.nth == 1 else each.topk(self.nth, dim=-1).values[..., -1]

    def distances(self, misfit: Tensor) -> Tensor:
        """(..., blocks): each one's joint distance."""
        if self.whitening is None:
            return misfit.new_zeros(*misfit.shape[:-1], 1)
        if self.blocks is None:
            return torch.linalg.vector_norm(misfit @ self.whitening, dim=-1, keepdim=True)
        return ((misfit @ self.whitening).square_().clamp_max_(1e300) @ self.blocks).sqrt()

    def joint(self, misfit: Tensor) -> Tensor:
        return self.distances(misfit).amax(dim=-1)

    def __call__(self, misfit: Tensor) -> Tensor:
        """A NaN is infinitely implausible."""
        return torch.maximum(self.largest(misfit), self.joint(misfit)).nan_to_num(torch.inf, torch.inf)

    @cached_property
    def metric(self) -> Tensor | None:
        return None if self.whitening is None else self.whitening @ self.whitening.T

    def to(self, device: torch.device) -> "Score":
        tensors = {key: getattr(self, key) for key in ("shares", "whitening", "gains", "blocks")}
        return replace(self, **{key: tensor.to(device) for key, tensor in tensors.items() if tensor is not None})


class _Metrics(NamedTuple):
    """Two quadratic forms. At the truth, misfits have the covariance C; predictions vary with the covariance G."""

    joint: Tensor
    """The log likelihood ratio of the truth to other parameters, C⁻¹ - (C + 2G)⁻¹, plus a little of C⁻¹."""
    centre: Tensor
    outward: Tensor
    """(terms, runs): for the Mahalanobis distance from the runs' centre, in the directions that predictions span."""

    @classmethod
    def of(cls, errors: ErrorModel, signal: Tensor) -> "_Metrics":
        covariance, centre = errors.covariance(), signal.mean(dim=0)
        root = (signal - centre) / len(signal) ** 0.5
        root = torch.linalg.qr(root, mode="r").R if len(root) > root.shape[1] else root
        at_truth = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
        covariance += 2 * root.T @ root  # In place from here, as each matrix takes the square of the terms.
        elsewhere = torch.cholesky_inverse(torch.linalg.cholesky(covariance), out=covariance)
        outward = elsewhere @ root.T
        return cls(at_truth.sub_(elsewhere.mul_(1 - LACK_OF_FIT)), centre, outward)

    def novelty(self, observed: Tensor) -> Tensor:
        """The logarithm of how far out observed values lie among the runs."""
        return torch.linalg.vector_norm((observed - self.centre) @ self.outward, dim=-1).clamp_min(1e-9).log()


@dataclass(frozen=True, eq=False)
class ConformalCutoffs:
    """The cutoffs of the largest misfit and of the joint distance.

    They grow with the observations' novelty, their distance from the runs' predictions, as errors do.
    """

    base: Tensor
    least: float
    slope: float
    novelties: tuple[float, float]
    """The range over which the twins show that growth."""
    metrics: _Metrics | None = None
    kept: float = math.nan
    own: tuple[Tensor, float] | None = None
    """Each term's own cutoff, and the most chance that any one of them has of losing the truth."""

    def growth(self, novelty: Tensor) -> Tensor:
        return (self.slope * (novelty.clamp(*self.novelties) - self.novelties[0])).exp()

    def score(self, observed: Tensor) -> Score:
        """The rule for these observed values, which are in the units of the twins' `signal`."""
        if self.metrics is None or self.own is None:
            return Score(max(self.least, float(_rounded_up(self.base[0]))), kept=self.kept)
        largest, joint = (
            _rounded_up(self.base * self.growth(self.metrics.novelty(observed))).clamp_min(self.least).tolist()
        )
        gains = (largest / _rounded_up(self.own[0]).clamp_min(self.least)).clamp_min(1)
        kept = self.kept - self.own[1] * int((gains > 1).sum())
        return Score(largest, whitening=self._root * (largest / joint), kept=kept, gains=gains)

    @cached_property
    def _root(self) -> Tensor:
        assert self.metrics
        return torch.linalg.cholesky(self.metrics.joint)


@dataclass(frozen=True, eq=False)
class Twins:
    """Twin experiments. Values are measured from `centre`, in each term's `typical` total sd."""

    errors: ErrorModel
    centre: Tensor
    typical: Tensor
    signal: Tensor
    """(runs, terms): each run's prediction."""
    stretch: Tensor
    """(runs, terms): each run's total sd."""
    draws: int = 0
    """How many a small risk needs, if that is more than the usual."""

    @cached_property
    def misfits(self) -> Tensor:
        """(1 + repeats, runs, terms): each run's own errors, and then those with noise."""
        return torch.cat([self.errors.error[None], self.errors.draw(self.draws)])

    def scaled(self, values: Tensor) -> Tensor:
        return ((values - self.centre) / self.typical).clamp(-FARTHEST, FARTHEST)

    def of_terms(self, terms: Tensor) -> "Twins":
        centre, typical, signal = self.centre[terms], self.typical[terms], self.signal[:, terms]
        return Twins(self.errors.of_terms(terms), centre, typical, signal, self.stretch[:, terms], self.draws)

    def with_variance(self, extra: Tensor) -> "Twins":
        """The twins as they would be if each observation had this much more variance."""
        total, typical = self.stretch * self.typical, (self.typical**2 + extra).sqrt()
        errors = self.errors.with_noise((extra.sqrt() / total).clamp_max(1e100))
        signal, stretch = self.signal * self.typical / typical, (total**2 + extra).sqrt() / typical
        return Twins(errors, self.centre, typical, signal, stretch, self.draws)

    def without_emulator(self, variance: Tensor) -> "Twins":
        """The twins as they would be with a perfect emulator, and observations of this variance."""
        sd = variance.clamp_min(TINY).sqrt()
        signal = (self.signal * self.typical / sd).clamp(-FARTHEST, FARTHEST)
        return Twins(self.errors.without_emulator(), self.centre, sd, signal, torch.ones_like(signal), self.draws)

    def tested(self, score: Score) -> Score:
        """A given rule, with its chance of keeping the truth."""
        values = score(self.misfits)[None]
        (values,), weights = _with_a_new_run(values, int(values[0, 0].argmax()))
        return replace(score, kept=_share(weights, values <= score.cutoff))

    def conformal_cutoffs(self, risk: float) -> ConformalCutoffs:
        """Cutoffs that lose the truth with at most the chance `risk`. Neither is below that of three sigma."""
        distances, novelty = self._cross_fitted()
        values = torch.stack([self.misfits.abs().amax(dim=-1), distances])
        least = min(CUTOFF, CUTOFF * math.sqrt((1 - CONFIDENCE) / risk))
        novelties = float(novelty[1:].quantile(0.2)), float(novelty[1:].max())
        slope = _slope(novelty[1:].clamp(*novelties), distances[1:].clamp_min(1e-9).log()) if self._has_errors else 0
        cutoffs = ConformalCutoffs(values.new_ones(2), least, slope, novelties)
        growth = cutoffs.growth(novelty)
        values = values / growth
        # One quantile of few runs is all that they can set. So the ratio of the two cutoffs comes from their body.
        units = values[:, 1:].flatten(1).quantile(0.9, dim=1).clamp_min(1e-9) * values.new_tensor([LARGEST_SLACK, 1])
        worst = int((values[:, 0].T / units).amax(dim=1).argmax())
        values, weights = _with_a_new_run(values, worst)
        scores, order = (values.T / units).amax(dim=1).sort(descending=True)
        base = units * scores[(weights[order].cumsum(dim=0) <= MARGIN * risk).sum().clamp_max(len(scores) - 1)]
        growth = torch.cat([growth[1:].flatten(), growth[0, worst].expand(NEW_RUN_DRAWS)])[:, None]
        kept = _share(weights, (torch.maximum(base * (1 + 1e-12), least / growth) >= values.T).all(dim=1))
        metrics = _Metrics.of(self.errors, self.signal) if len(self.centre) > 1 else None
        return replace(cutoffs, base=base, metrics=metrics, kept=kept, own=self._own_cutoffs(OWN_SHARE * risk))

    def _own_cutoffs(self, risk: float) -> tuple[Tensor, float]:
        """Each term's own cutoff: its worst held-out error, enlarged by the tail of a new run's, plus its noise."""
        errors, each = self.errors, risk / len(self.centre)
        tail = max(1, (each / 2 * (len(errors) + 1)) ** (-1 / TAIL))
        noise = torch.hypot(errors.observed, errors.unknown).amax(dim=0) * NormalDist().inv_cdf(1 - each / 2)
        return torch.hypot(errors.error.abs().amax(dim=0) * tail, noise), each

    @property
    def _has_errors(self) -> bool:
        return bool(self.errors.error.any())

    def _cross_fitted(self) -> Tensor:
        """(2, 1 + repeats, runs): each twin's joint distance and novelty, by metrics that the other folds give."""
        found = self.misfits.new_zeros(2, *self.misfits.shape[:-1])
        runs, terms = self.signal.shape
        if terms == 1:
            return found
        folds = min(runs, FOLDS if terms <= 500 else 4) if self._has_errors else 1
        fold = torch.from_numpy(assign_folds(np.arange(runs), folds))
        for held in (fold == i for i in range(folds)):
            rest = ~held if folds > 1 else held
            metrics, misfits = _Metrics.of(self.errors.of_runs(rest), self.signal[rest]), self.misfits[:, held]
            found[0][:, held] = (misfits @ metrics.joint).mul_(misfits).sum(dim=-1).clamp_min(0).sqrt()
            found[1][:, held] = metrics.novelty(torch.addcmul(self.signal[held], misfits, self.stretch[held]))
            del metrics  # Or it would be held while the next is made.
        return found


def _rounded_up(cutoffs: Tensor) -> Tensor:
    """To three decimals, so that no machine's or rank's own rounding shows in them."""
    return (cutoffs * 1000).ceil() / 1000


def _slope(x: Tensor, y: Tensor) -> float:
    """The slope of the least squares line, held between 0 and `STEEPEST`."""
    x = x - x.mean()
    slope = ((x * y).sum() / (x * x).sum()).nan_to_num(0, 0, 0).clamp(0, STEEPEST)
    return float(slope) if x.abs().max() > 1e-9 else 0.0


def _with_a_new_run(values: Tensor, worst: int) -> tuple[Tensor, Tensor]:
    """From statistics (kinds, 1 + repeats, runs) to their draws (kinds, draws), and those draws' weights.

    One time in runs + 1, a new run errs by more than any that was held out. It is drawn as the `worst` of those,
    with the emulator's part of its misfit enlarged.
    """
    kinds, repeats, runs = values[:, 1:].shape
    count = NEW_RUN_DRAWS
    growth = ((torch.arange(count, dtype=values.dtype) + 0.5) / count) ** (-2 / TAIL) - 1
    # Where the emulator's part is nil, any run's draws serve. Taking the worst one's alone would repeat a few.
    noisy = values[:, 1:, worst] if values[:, 0, worst].any() else values[:, 1:].flatten(1)
    beyond = noisy[:, torch.arange(count) * 7919 % noisy.shape[1]].square() + growth * values[:, 0, worst, None] ** 2
    weights = torch.cat([values.new_full((repeats * runs,), 1 / repeats), values.new_full((count,), 1 / count)])
    return torch.cat([values[:, 1:].reshape(kinds, -1), beyond.sqrt()], dim=1), weights / (runs + 1)


def _share(weights: Tensor, chosen: Tensor) -> float:
    return min(1.0, float(weights[chosen].sum()))
