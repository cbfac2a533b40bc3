"""The error model: the joint distribution of an emulator's errors, and draws from it.

An emulator's errors have heavy tails, and outputs share them. So no form is assumed. A draw is one held-out run's
errors, whole, plus Gaussian observation noise. docs/methods.md has the method.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from emulators.data.folds import order_by_inputs, spread_sample
from emulators.data.names import Names, select
from emulators.data.reading import Rows, as_matrix
from emulators.emulator import MOST_FIELD_BYTES, Emulator, RangeWatch, row_labels
from emulators.errors import EmulatorError, check_count, check_type
from emulators.models.principal_components import fill_gaps
from emulators.validation.cross_validation import held_out_errors

TINY = 1e-300
OUTLYING = 5.0
"""In the covariance, a standardised error counts as at most this, so that no one run decides it."""
LEAST_VARIANCE = 1e-3
"""Added to each standardised variance, so that exact observations of an exact function can be factorised."""
VALUES, DRAWS = 1_000_000, (200, 20_000)
"""About how many values are drawn, and the fewest and most draws that this may mean."""
MOST_ERRORS, FEWEST_RUNS = 20_000_000, 200
"""Of large fields, only some held-out runs are used."""


def draw(emulator: Emulator, rows: Rows, n: int = 100, *, outputs: Names | None = None, seed: int = 0) -> xr.Dataset:
    """Draw predictions jointly over outputs and cells: what runs of the simulator at these rows might give.

    Each draw is the mean plus one held-out run's errors, scaled to the row's own sds. So totals, differences and
    ratios of the draws have the right spread. Rows are drawn independently of each other.

    Args:
        emulator: For a wrapped function, errors are independent and Gaussian.
        rows: As `predict` takes them.
        n: How many draws at each row.
        outputs: Names or patterns. By default, all.
        seed: For the draws.

    Returns:
        A variable for each output, over (draw, row, its own dimensions).

    Raises:
        DataError: If the rows lack an input, or an output is unknown.
        EmulatorError: If `n` is below 1, or the draws would take more than 16 GB.

    Example:
        >>> noisy = em.from_function(lambda x: (x, 0.1 + 0 * x), {"a": (0, 1)})
        >>> round(em.draw(noisy, {"a": [0.5]}, 4000)["y"].std().item(), 2)
        0.1
    """
    names = check_type("emulator", emulator, Emulator).outputs
    names = names if outputs is None else select(outputs, names, "emulated output")
    (x, labels), columns = as_matrix(rows, emulator.space), np.array(emulator.positions(names))
    if (size := 32 * check_count("n", n, 1) * len(x) * len(columns)) > MOST_FIELD_BYTES:
        raise EmulatorError(f"These draws would take {size / 1e9:,.0f} GB. Take fewer draws, rows or outputs.")
    watch = RangeWatch(emulator)
    watch.see_array(x)
    watch.warn()
    values = runs_at(emulator, emulator.tensor(x), columns, seed, n).unflatten(0, (n, len(x))).cpu().numpy()
    result = emulator.layout.select(names).fold(values, ["draw", "row"], {"row": row_labels(labels)})
    for name, units in zip(names, emulator.units_of(names), strict=True):
        result[name].attrs["units"] = units
    return result


def standardised(misfit: Tensor, variance: Tensor) -> Tensor:
    """A misfit in standard deviations. An exact match is 0 even with no variance."""
    return misfit * variance.clamp_min(TINY).rsqrt_()


@dataclass(frozen=True)
class ErrorModel:
    """The joint distribution of misfits at the true parameters: the emulator's errors plus the observations'.

    Tensors have shape (runs, terms), and are on the CPU. Each is in units of the term's total sd at that run.
    """

    error: Tensor
    """True minus predicted."""
    unknown: Tensor
    """The sd of any part of the error that no run shows: at a missing value, or for a wrapped function."""
    observed: Tensor
    """The sd of the observation's own error, discrepancy included."""
    correlation: Tensor | None
    """(terms, terms), of the observations' errors, unless they are independent."""
    order: Tensor
    """(terms,): their places when sorted by name, so that the order of the observations changes no draw."""

    @classmethod
    def of(cls, error: Tensor | None, variance: Tensor, observed: Tensor, order: Tensor) -> "ErrorModel":
        """The joint distribution, from held-out errors and their predicted variances, in the terms' own units.

        Args:
            error: (runs, terms), NaN where missing. With None, errors are independent and Gaussian, as stated.
            variance: (runs, terms).
            observed: The observations' variances (terms,), or their covariance (terms, terms).
            order: Each term's place by name.
        """
        own = observed if observed.ndim == 1 else observed.diagonal()
        variance = torch.where(variance.isfinite(), variance, variance.nanmedian(dim=0).values.nan_to_num())
        emulated, noise = (standardised(part.sqrt(), variance + own) for part in (variance, own))
        z, unknown = torch.zeros_like(variance), torch.ones_like(variance)
        if error is not None:
            z, unknown = _filled(standardised(error, variance + own), emulated)
        correlation = None if observed.ndim == 1 else observed * (own * own[:, None]).rsqrt()
        return cls(z, unknown * emulated, noise, correlation, order)

    def __len__(self) -> int:
        return len(self.error)

    def of_runs(self, runs: Tensor) -> "ErrorModel":
        return replace(self, error=self.error[runs], unknown=self.unknown[runs], observed=self.observed[runs])

    def of_terms(self, terms: Tensor) -> "ErrorModel":
        correlation = None if self.correlation is None else self.correlation[terms][:, terms]
        error, unknown, observed = (part[:, terms] for part in (self.error, self.unknown, self.observed))
        return ErrorModel(error, unknown, observed, correlation, self.order[terms].argsort().argsort())

    def without_emulator(self) -> "ErrorModel":
        """What would be left with a perfect emulator: the observations' errors alone."""
        zeros = torch.zeros_like(self.error)
        return replace(self, error=zeros, unknown=zeros, observed=self.observed.sign())

    def with_noise(self, sd: Tensor) -> "ErrorModel":
        """With a further, independent error in each observation. `sd` is (runs, terms), in the same units."""
        total, observed, correlation = (1 + sd**2).sqrt(), torch.hypot(self.observed, sd), self.correlation
        if correlation is not None:
            share = self.observed[0] / observed[0]
            correlation = (correlation * share * share[:, None]).fill_diagonal_(1)
        return ErrorModel(self.error / total, self.unknown / total, observed / total, correlation, self.order)

    @property
    def limited(self) -> Tensor:
        """The errors as a covariance counts them."""
        return self.error.clamp(-OUTLYING, OUTLYING)

    @property
    def patterns(self) -> Tensor:
        """(runs, terms), whose outer products sum to the errors' second moments."""
        return self.limited / len(self) ** 0.5

    @property
    def unseen(self) -> Tensor:
        """(terms,): the variance that the patterns lack."""
        return self.unknown.square().mean(dim=0)

    def ridge(self) -> float:
        """The independent variance that a new run has beside the patterns of these, by leave-one-out likelihood."""
        runs, terms = len(self), int((self.error.any(dim=0) | self.unknown.any(dim=0)).sum())  # Constants have none.
        left, energy = principal_mixes(self.patterns)
        ridges = torch.logspace(-6, 0, 25, dtype=torch.float64)[:, None]
        total = ridges + self.unseen.sum() / max(1, terms)
        leverage = (energy / (energy + total)) @ left.square().T
        of_run = runs * leverage / (1 - leverage) + (1 - leverage).log()  # By the Sherman-Morrison formula.
        log_determinant = (energy / total).log1p().sum(dim=1) + terms * total[:, 0].log()
        return float(ridges[(of_run.mean(dim=1) + log_determinant).argmin(), 0])

    def covariance(self) -> Tensor:
        """(terms, terms), of the standardised misfit at the true parameters. It is positive definite."""
        shared = ledoit_wolf(self.limited)
        own = self.unseen + LEAST_VARIANCE
        if self.correlation is None:
            return shared.add_(torch.diag(own + self.observed.square().mean(dim=0)))
        return shared + torch.diag(own) + self.correlation * (self.observed.T @ self.observed) / len(self)

    def choose(self, count: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
        """For `sample`: so many runs, each as often as the next, and a sign for each."""
        turn = torch.randperm(count, generator=random) + torch.randint(2 * len(self), (), generator=random)
        return turn // 2 % len(self), 2.0 * (turn % 2) - 1

    def sample(self, runs: Tensor, factors: Tensor, random: torch.Generator) -> Tensor:
        """(draws, terms): the emulator's errors in these runs, times their factors, and with the unknown part drawn."""
        errors = self.error[runs].mul_(factors[:, None])
        if self.unknown.any():
            errors.addcmul_(torch.randn(errors.shape, generator=random).double(), self.unknown[runs])
        return errors

    def draw(self, wanted: int = 0) -> Tensor:
        """(repeats, runs, terms): the standardised misfit, were each run the truth and observed afresh each time."""
        runs, terms = self.error.shape
        repeats = max(1, round(int(np.clip(VALUES / terms, DRAWS[0], max(DRAWS[1], wanted))) / runs))
        random, by_name = torch.Generator().manual_seed(0), self.order.argsort()

        def normal() -> Tensor:
            return torch.randn(repeats, runs, terms, generator=random).double()

        if self.correlation is None:
            return torch.addcmul(self.error, normal()[..., self.order], torch.hypot(self.observed, self.unknown))
        root = torch.linalg.cholesky(self.correlation[by_name][:, by_name])
        noise = (normal() @ root.T)[..., self.order] * self.observed
        return self.error + noise + normal()[..., self.order] * self.unknown


def principal_mixes(errors: Tensor) -> tuple[Tensor, Tensor]:
    """The left singular vectors of (..., runs, terms), and the squares of the singular values, largest first."""
    if errors.shape[-1] <= errors.shape[-2]:
        left, size, _ = torch.linalg.svd(errors, full_matrices=False)
        return left, size**2
    energy, left = torch.linalg.eigh(errors @ errors.mT)  # For a large field, a tenth of the time.
    return left.flip(-1), energy.flip(-1).clamp_min(0)


def jackknifed(error: Tensor, variance: Tensor) -> Tensor:
    """Held-out variances (runs, terms) as they would be had each run's own error not helped to set them.

    Every fit scales its variance to its held-out errors, which makes those errors look tamer than a new run's.
    """
    squares = standardised(error, variance).square().clamp_max(OUTLYING**2)
    count, total = (~squares.isnan()).sum(dim=0), squares.nansum(dim=0)
    ratio = (total - squares) / (count - 1) / (total / count)
    return variance * ratio.nan_to_num(1, 1, 1).clamp_min(0.1)


def ledoit_wolf(z: Tensor) -> Tensor:
    """The second moments of (runs, terms), with correlations shrunk towards 0 by Ledoit and Wolf's (2004) intensity.

    That takes the runs to be independent, but each held-out error holds a little of the other runs' noise.
    So with many terms for each run, the intensity is at least a half.
    """
    moments = z.T @ z / len(z)
    scale = moments.diagonal().clamp_min(TINY).rsqrt()
    squares = (z * scale).square()
    found = (moments * scale).mul_(scale[:, None]).square_().sum() - squares.mean(dim=0).square().sum()
    by_chance = ((squares.sum(dim=1).square() - squares.square().sum(dim=1)).mean() - found) / len(z)
    intensity = (by_chance / found).nan_to_num(1).clamp(z.shape[1] / sum(z.shape) / 2, 1)
    return moments.lerp_(torch.diag(moments.diagonal()), intensity)


def _filled(z: Tensor, emulated: Tensor) -> tuple[Tensor, Tensor]:
    """Errors with each gap filled from the run's other errors; and the share of the emulator's sd that this leaves."""
    gaps = z.isnan()
    z = z.clamp(-1e6, 1e6)
    if not gaps.any():
        return z, torch.zeros_like(z)
    guess = fill_gaps(z.clamp(-OUTLYING, OUTLYING), z.new_ones(z.shape[1]))
    explained = standardised(guess, emulated.square()).square().mul(gaps).sum(dim=0) / gaps.sum(dim=0).clamp_min(1)
    return torch.where(gaps, guess, z), gaps * (1 - explained).clamp_min(0).sqrt()


@torch.no_grad()
def runs_at(emulator: Emulator, x: Tensor, columns: np.ndarray, seed: int, repeats: int = 1) -> Tensor:
    """(repeats * rows, columns): what the simulator might give. Each draw closes the budgets."""
    wanted = columns.tolist()
    budgets = [(projection, inputs, own) for projection, inputs, own in emulator.projections if set(own) & set(wanted)]
    drawn = wanted + sorted({i for *_, own in budgets for i in own} - set(wanted))
    columns = np.array(drawn)
    mean, variance = emulator.predictor.selected(drawn).in_chunks(x)
    random = torch.Generator().manual_seed(check_count("seed", seed, 0))
    errors, _ = emulator_errors([(emulator, columns)])
    z = errors.sample(*errors.choose(repeats * len(x), random), random).to(mean)
    z.unflatten(0, (repeats, len(x))).mul_(variance.sqrt_()).add_(mean)
    z = within_bounds(emulator, columns, z)
    for projection, inputs, own in budgets:
        places = [drawn.index(i) for i in own]
        z[:, places] = projection.closed(x[:, inputs].repeat(repeats, 1), z[:, places])
    return z[:, : len(wanted)]


def within_bounds(emulator: Emulator, columns: np.ndarray, values: Tensor) -> Tensor:
    ends = [spec.support for spec in emulator.specs]
    widths = [part.stop - part.start for part in emulator.layout.slices.values()]
    return values.clamp(*emulator.tensor(np.repeat(ends, widths, axis=0)[columns].T))


def emulator_errors(
    parts: Sequence[tuple[Emulator, np.ndarray]], runs: np.ndarray | None = None
) -> tuple[ErrorModel, np.ndarray | None]:
    """The error model of some columns, in the emulators' own sds; and which held-out runs it has.

    Args:
        parts: Emulators that held out the same runs, each with its columns.
        runs: By default, those with any of these columns, in an order that their inputs settle.
    """
    count, first = sum(len(columns) for _, columns in parts), parts[0][0]
    exact, order = torch.zeros(count, dtype=torch.float64), torch.arange(count)
    if (held_out := held_out_errors(first)) is None:
        return ErrorModel.of(None, 1 + exact[None], exact, order), None
    error, sd = np.concatenate([own.held_out.at(columns) for own, columns in parts if own.held_out], axis=-1)
    if runs is None:
        runs = order_by_inputs(held_out.x, first.space)
        runs = runs[usable] if (usable := ~np.isnan(error[runs]).all(axis=1)).any() else runs
        runs = runs[spread_sample(len(runs), max(FEWEST_RUNS, MOST_ERRORS // count))]
    errors, variance = torch.tensor(error[runs]), torch.tensor(sd[runs] ** 2)
    return ErrorModel.of(errors, jackknifed(errors, variance), exact, order), runs
