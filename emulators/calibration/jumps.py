"""Moves for emcee whose proposals do not depend on where the walkers are, and so can be evaluated in bulk."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from scipy import special, stats

from emulators.calibration.posterior import Fit
from emulators.data.table import Floats

FREEDOM = 5
"""Of the Student's t that proposes points from the Hessian posterior. Its tails must outreach the true ones."""
COMPONENTS = 6
MOST_LEARNED = 5000
POINTS_AHEAD = 512

LogDensity: TypeAlias = Callable[[Floats], Floats]


@dataclass
class Jump:
    """An independence sampler's step, for all walkers."""

    draw: Callable[[int, np.random.RandomState], Floats]
    proposal: LogDensity
    target: LogDensity
    _ahead: list[tuple[Floats, Floats, Floats]] = field(default_factory=list)

    def propose(self, model: Any, state: Any) -> tuple[Any, np.ndarray]:
        walkers = len(state.coords)
        if not self._ahead:
            steps = 1 + POINTS_AHEAD // walkers
            points = self.draw(steps * walkers, model.random)
            values = (points, self.target(points), self.proposal(points))
            self._ahead = list(zip(*(np.split(one, steps) for one in values), strict=True))
        points, target, proposal = self._ahead.pop()
        gain = (target - proposal) - (state.log_prob - self.proposal(state.coords))
        accepted = np.log(model.random.rand(walkers)) < gain
        state.coords[accepted], state.log_prob[accepted] = points[accepted], target[accepted]
        return state, accepted


def from_hessian(fit: Fit, target: LogDensity) -> Jump:
    centre, root = fit.optimum.point[0], np.linalg.cholesky(fit.optimum.covariance[0])
    student = stats.multivariate_t(df=FREEDOM, shape=np.eye(len(centre)))
    return Jump(
        lambda count, random: centre + student.rvs(count, random).reshape(count, -1) @ root.T,
        lambda points: student.logpdf(np.linalg.solve(root, (points - centre).T).T),
        target,
    )


def from_mixture(early: Floats, target: LogDensity, random: np.random.RandomState) -> Jump:
    """Gaussians fitted to the warm-up follow a bent ridge. In normal scores of the cube, they keep within it."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    learned = _normal_scores(early[:: 1 + len(early) // MOST_LEARNED])
    centre, scale = learned.mean(axis=0), learned.std(axis=0)
    mixture = GaussianMixture(COMPONENTS, random_state=random)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # Any proposal is valid.
        mixture.fit((learned - centre) / scale)
    roots = mixture.precisions_cholesky_
    levels = np.log(mixture.weights_) + np.linalg.slogdet(roots)[1]

    def draw(count: int, random: np.random.RandomState) -> Floats:
        # The mixture lists its samples by component.
        return special.ndtr(centre + scale * random.permutation(mixture.sample(count)[0]))

    def density(points: Floats) -> Floats:
        """As `score_samples`, whose checks take ten times as long as its sums."""
        scores = _normal_scores(points)
        whitened = ((scores - centre) / scale - mixture.means_[:, None]) @ roots
        return np.logaddexp.reduce(levels[:, None] - (whitened**2).sum(axis=2) / 2) + (scores**2).sum(axis=1) / 2

    return Jump(draw, density, target)


def _normal_scores(points: Floats) -> Floats:
    return special.ndtri(points.clip(1e-15, 1 - 1e-15))
