"""Surrogates of the loss: small Gaussian processes that are refitted for every proposal."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import helmert
from torch import Tensor

from emulators.core.types import Floats
from emulators.data.fields import side_by_side
from emulators.models.gp.kernels import KERNELS
from emulators.models.gp.likelihood import Likelihood, MapEstimate, Newton, restricted_likelihood
from emulators.models.gp.posterior import JITTER, trend_basis
from emulators.models.gp.predictor import GPPredictor
from emulators.optimisation.objectives import ObservedOutput

NUGGET_SD = 4.0

Loss = Callable[[Floats], Floats]
MOST_COMPONENTS = 8
LEFT_OUT = 1e-4
"""Components are dropped while they hold less than this share of the variance, all together."""
DRAWS = 8
KNEES = (1e3, 3)
"""Where a logarithm bends, in units of the median loss above the best. The first is all but straight."""
TILE = 2**20
"""About the most emulated cells that are formed at once."""
TRIED_KERNELS = ("matern52", "rbf")
"""The runs choose between them. The smooth one follows a curved valley in far fewer runs."""


class Hyperprior(NamedTuple):
    """A log-normal prior. Simulators are mostly free of noise, and an optimum's last digits need a small nugget."""

    length_sd: float
    nugget_mean: float
    most_steps: int
    """A looser prior takes more Newton steps."""
    enough: float
    """A gain in log probability too small to change a proposal."""


FIRM, LOOSE = Hyperprior(1.0, -12.0, 10, 0.3), Hyperprior(2.0, -16.0, 15, 0.1)
"""Outputs vary gently, and their errors add up in the loss. A loss itself has steep walls around flat valleys."""


@dataclass(frozen=True, eq=False)
class SurrogateGP:
    """One GP for each column of `y`, whose values are standardised."""

    kernel: str
    x: Tensor
    y: Tensor
    origin: Floats
    logs: Tensor
    """(columns, inputs + 1): the log length scales, and the log nugget."""
    amplitude: Tensor
    centre: Floats
    scale: Floats
    negative_log_probability: Floats
    """Of each column, in its own units."""

    @cached_property
    def _predictor(self) -> GPPredictor:
        inverse_lengths, nugget = (-self.logs[:, :-1]).exp(), self.logs[:, -1].exp()
        return GPPredictor(self.kernel, "constant", self.x, self.y, inverse_lengths, nugget, self.amplitude)

    @cached_property
    def _noise(self) -> Floats:
        return (self.amplitude * (self._predictor.nugget + JITTER)).numpy()

    @property
    def lengths(self) -> Floats:
        return self.logs[:, :-1].exp().numpy()

    def __call__(self, points: Floats) -> tuple[Floats, Floats]:
        """The mean and standard deviation, without noise, each (points, columns)."""
        mean, variance = (moment.numpy() for moment in self._predictor.forward(torch.from_numpy(points - self.origin)))
        return self.centre + self.scale * mean, self.scale * np.sqrt((variance - self._noise).clip(min=1e-20))

    def column(self, i: int) -> "SurrogateGP":
        names = ("y", "logs", "amplitude", "centre", "scale", "negative_log_probability")
        return replace(self, **{name: getattr(self, name)[i : i + 1] for name in names})

    def kriging_believer(self, points: Floats) -> "SurrogateGP":
        """The kriging believer (Ginsbourger et al. 2010): as if these points had given the predicted values."""
        if not len(points):
            return self
        x = torch.from_numpy(points - self.origin)
        return replace(self, x=torch.cat([self.x, x]), y=torch.cat([self.y, self._predictor.mean(x).T], dim=1))


def _fit_gp(points: Floats, values: Floats, kernel: str, prior: Hyperprior = FIRM) -> SurrogateGP:
    """Maximum a posteriori, with length scales whose prior follows the spread of the points."""
    origin, centre, spread = points.mean(axis=0), values.mean(axis=0), values.std(axis=0)
    scale = np.where(spread > 1e-13 * np.abs(centre), spread, 0)
    x = torch.from_numpy(points - origin)
    y = torch.from_numpy(np.ascontiguousarray(((values - centre) / np.where(scale > 0, scale, np.inf)).T))
    columns, inputs = len(y), points.shape[1]
    reach = math.log(max(1e-9, 2 * math.sqrt(points.var(axis=0).sum())))
    mean = x.new_tensor([reach] * inputs + [prior.nugget_mean])
    sd = x.new_tensor([prior.length_sd] * inputs + [NUGGET_SD])
    basis = trend_basis(x, ~y.isnan(), "constant")

    def likelihood(logs: Tensor, rows: Tensor) -> Likelihood:
        inverse_lengths, nugget = (-logs[rows][:, :-1]).exp(), logs[rows][:, -1].exp()
        return restricted_likelihood(KERNELS[kernel], x, y[rows], basis[rows], inverse_lengths, nugget)

    start = x.new_tensor([reach - 0.5] * inputs + [-8.0]).repeat(columns, 1)
    estimate = MapEstimate(Newton(start, torch.from_numpy(scale > 0)), mean, sd, prior.enough)
    for _ in range(prior.most_steps):
        if not estimate.step(likelihood):
            break
    in_own_units = estimate.loss.numpy() + (len(x) - 1) * np.log(np.where(scale > 0, scale, 1))
    return SurrogateGP(kernel, x, y, origin, estimate.best, estimate.amplitude, centre, scale, in_own_units)


@dataclass(frozen=True)
class Surrogate:
    """A surrogate of the loss: a GP of it, or of the values that it is computed from."""

    gp: SurrogateGP
    loss: Loss | None = None
    """From (..., the GP's columns) to (...). Without it, the one column is the loss."""
    draws: Floats | None = None
    """Standard normal values (draws, columns), the same for every point, so that the result is smooth."""

    def __call__(self, points: Floats) -> tuple[Floats, Floats]:
        """The mean and standard deviation of the loss, or of a rising function of it."""
        mean, sd = self.gp(points)
        if self.loss is None or self.draws is None:
            return mean[:, 0], sd[:, 0]
        losses = self.loss(mean + sd * self.draws[:, None])
        return losses.mean(axis=0), losses.std(axis=0)


def of_loss(x: Floats, loss: Floats) -> Surrogate:
    """A GP of the loss or of a logarithm of it, whichever makes the runs more probable.

    The logarithm keeps a few terrible runs from hiding the differences among the good ones.
    """
    excess = loss - loss.min()
    if not excess.any():
        return Surrogate(_fit_gp(x, excess[:, None], TRIED_KERNELS[0]))
    knees = np.median(excess[excess > 0]) * np.array(KNEES)
    logs = np.log1p(excess[:, None] / knees)
    fits = [_fit_gp(x, knees * logs, kernel, LOOSE) for kernel in TRIED_KERNELS]
    jacobian = logs.sum(axis=0)
    kernel, knee = divmod(int(np.argmin([gp.negative_log_probability + jacobian for gp in fits])), len(knees))
    return Surrogate(fits[kernel].column(knee))


def of_losses(x: Floats, losses: Floats, combined: Loss, rng: np.random.Generator) -> Surrogate:
    """A GP of each objective, since their combination has kinks."""
    return Surrogate(_likeliest(x, losses), combined, _antithetic_draws(losses.shape[1], rng))


def of_outputs(x: Floats, streams: Sequence[ObservedOutput], combined: Loss, rng: np.random.Generator) -> Surrogate:
    """GPs of the outputs' components (Astudillo and Frazier 2019), exact at the first run, which is the centre."""
    reduced = [_reduced(stream) for stream in streams]
    parts = side_by_side({str(i): scores.shape[1] for i, (scores, _) in enumerate(reduced)}).values()

    def loss(scores: Floats) -> Floats:
        each = [losses(scores[..., part]) for (_, losses), part in zip(reduced, parts, strict=True)]
        return combined(np.concatenate(each, axis=-1))

    scores = np.hstack([scores for scores, _ in reduced])
    draws = _antithetic_draws(scores.shape[1], rng) if is_quick(streams) else np.zeros((1, scores.shape[1]))
    return Surrogate(_likeliest(x, scores), loss, draws)


def is_quick(streams: Sequence[ObservedOutput]) -> bool:
    """Whether the objectives can be computed without forming every cell."""
    return all(objective.of_moments for stream in streams for objective in stream.objectives)


def _likeliest(x: Floats, values: Floats) -> SurrogateGP:
    fits = (_fit_gp(x, values, kernel) for kernel in TRIED_KERNELS)
    return min(fits, key=lambda gp: gp.negative_log_probability[gp.scale > 0].sum())


def _antithetic_draws(columns: int, rng: np.random.Generator) -> Floats:
    """Normal draws in opposite pairs, with unit covariance."""
    count = max(DRAWS, columns)
    half = np.linalg.qr(rng.standard_normal((count, columns)))[0] * np.sqrt(count)
    return np.vstack([half, -half])


def _reduced(stream: ObservedOutput) -> tuple[Floats, Loss]:
    """Each run's scores (runs, components), and the function from scores to losses.

    The first component is the centre's own misfit. So the slope of the squared error is kept whole, however many
    components are dropped.
    """
    root = np.sqrt(stream.weights)
    centre = stream.simulated[0]
    changes, misfit = (stream.simulated - centre) * root, (centre - stream.observed) * root
    first = misfit / (np.linalg.norm(misfit) or 1)
    along = changes @ first
    changes -= along[:, None] * first
    variances, vectors = (part[..., ::-1] for part in np.linalg.eigh(changes @ changes.T))
    tails = variances[::-1].cumsum()[::-1]
    count = min(MOST_COMPONENTS - 1, int((tails > LEFT_OUT * (tails[0] + along @ along)).sum()))
    rest = (vectors[:, :count] / np.sqrt(variances[:count])).T @ changes
    scores = np.column_stack([along, changes @ rest.T])
    basis = np.vstack([first, rest]) / root
    if is_quick([stream]):
        small = _miniature(np.vstack([stream.observed, centre, basis]), root)
        stream = stream._replace(observed=small[0], weights=np.full(small.shape[1], 1 / small.shape[1]))
        return scores, lambda values: stream.losses(small[1] + values @ small[2:])

    def losses(values: Floats) -> Floats:
        parts = np.array_split(values, min(values.shape[-2], 1 + values.shape[-2] * len(centre) // TILE), axis=-2)
        return np.concatenate([stream.losses(centre + part @ basis) for part in parts], axis=-2)

    return scores, losses


def _miniature(series: Floats, root: Floats) -> Floats:
    """Series of a few equal cells that have the same means, variances and covariances as these weighted ones."""
    triangle = np.asarray(np.linalg.qr(np.column_stack([root, (series * root).T]), mode="r"))
    return triangle[:, 1:].T @ helmert(len(triangle), full=True) * np.sqrt(len(triangle)) * np.sign(triangle[0, 0])
