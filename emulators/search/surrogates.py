"""Beliefs about the loss at points that have not been run: from the losses alone, or from the outputs behind them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from emulators.data.fields import side_by_side
from emulators.data.table import Floats
from emulators.search.history import Stream
from emulators.search.process import LOOSE, Process, fit_process

Loss = Callable[[Floats], Floats]
MOST_COMPONENTS = 8
LEFT_OUT = 1e-4
"""Components are dropped while they hold less than this share of the variance, all together."""
DRAWS = 8
KNEES = (1e3, 3)
"""Where a logarithm bends, in units of the median loss above the best. The first is all but straight."""
TILE = 2**20
"""About the most emulated cells that are formed at once."""
KERNELS = ("matern52", "rbf")
"""The runs choose between them. The smooth one follows a curved valley in far fewer runs."""


@dataclass(frozen=True)
class Surrogate:
    process: Process
    loss: Loss | None = None
    """From (..., the process's columns) to (...). Without it, the one column is the loss."""
    draws: Floats | None = None
    """Standard normal values (draws, columns), the same for every point, so that the result is smooth."""

    def __call__(self, points: Floats) -> tuple[Floats, Floats]:
        """The mean and standard deviation of the loss, or of a rising function of it."""
        mean, sd = self.process(points)
        if self.loss is None or self.draws is None:
            return mean[:, 0], sd[:, 0]
        losses = self.loss(mean + sd * self.draws[:, None])
        return losses.mean(axis=0), losses.std(axis=0)

    def believing(self, points: Floats) -> "Surrogate":
        return replace(self, process=self.process.believing(points))


def of_loss(x: Floats, loss: Floats) -> Surrogate:
    """A GP of the loss or of a logarithm of it, whichever makes the runs more probable.

    The logarithm keeps a few terrible runs from hiding the differences among the good ones.
    """
    excess = loss - loss.min()
    if not excess.any():
        return Surrogate(fit_process(x, excess[:, None], KERNELS[0]))
    knees = np.median(excess[excess > 0]) * np.array(KNEES)
    logs = np.log1p(excess[:, None] / knees)
    fits = [fit_process(x, knees * logs, kernel, LOOSE) for kernel in KERNELS]
    surprise = np.stack([one.surprise for one in fits]) + logs.sum(axis=0)  # That sum is the Jacobian's part.
    kernel, knee = divmod(int(surprise.argmin()), len(knees))
    return Surrogate(fits[kernel].column(knee))


def of_losses(x: Floats, losses: Floats, combined: Loss, rng: np.random.Generator) -> Surrogate:
    """A GP of each objective, since their combination has kinks."""
    return Surrogate(_likeliest(x, losses), combined, _draws(losses.shape[1], rng))


def of_outputs(x: Floats, streams: Sequence[Stream], combined: Loss, rng: np.random.Generator) -> Surrogate:
    """GPs of the outputs' components (Astudillo and Frazier 2019), exact at the first run, which is the centre."""
    reduced = [_reduced(stream) for stream in streams]
    parts = side_by_side({str(i): scores.shape[1] for i, (scores, _) in enumerate(reduced)}).values()

    def loss(scores: Floats) -> Floats:
        each = [losses(scores[..., part]) for (_, losses), part in zip(reduced, parts, strict=True)]
        return combined(np.concatenate(each, axis=-1))

    scores = np.hstack([scores for scores, _ in reduced])
    draws = _draws(scores.shape[1], rng) if is_quick(streams) else np.zeros((1, scores.shape[1]))
    return Surrogate(_likeliest(x, scores), loss, draws)


def is_quick(streams: Sequence[Stream]) -> bool:
    """Whether the objectives can be computed without forming every cell."""
    return all(one.of_moments for stream in streams for one in stream.objectives)


def _likeliest(x: Floats, values: Floats) -> Process:
    return min(
        (fit_process(x, values, kernel) for kernel in KERNELS), key=lambda one: one.surprise[one.scale > 0].sum()
    )


def _draws(columns: int, rng: np.random.Generator) -> Floats:
    """In opposite pairs, with unit covariance."""
    count = max(DRAWS, columns)
    half = np.linalg.qr(rng.standard_normal((count, columns)))[0] * np.sqrt(count)
    return np.vstack([half, -half])


def _reduced(stream: Stream) -> tuple[Floats, Loss]:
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
    variances, vectors = (one[..., ::-1] for one in np.linalg.eigh(changes @ changes.T))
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
    from scipy.linalg import helmert

    triangle = np.asarray(np.linalg.qr(np.column_stack([root, (series * root).T]), mode="r"))
    return triangle[:, 1:].T @ helmert(len(triangle), full=True) * np.sqrt(len(triangle)) * np.sign(triangle[0, 0])
