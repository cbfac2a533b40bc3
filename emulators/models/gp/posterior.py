"""Universal kriging: conditioning a GP on its runs by dense Cholesky factors, and its predictive variance.

Fitting and prediction share this linear algebra. The first dimension counts outputs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from emulators.core.devices import Linear
from emulators.models.gp.kernels import Kernel

JITTER = 1e-10
"""Added to every nugget, as a share of the amplitude, so that Cholesky succeeds."""
ABSENT = 1e40
"""The nugget of a missing value. It gives the run no weight, to the last bit, at no extra cost."""
BAND = 512

BLOCK_ROWS = 128
MOST_BLOCKS = 8


def input_ranges(x: Tensor, present: Tensor) -> Tensor:
    """The range of each input over each output's own runs, (outputs, inputs). 0 if it is constant there."""
    patterns, pattern = present.unique(dim=0, return_inverse=True)
    low, high = torch.stack([torch.stack(x[rows].aminmax(dim=0)) for rows in patterns], dim=1)
    return torch.where(high - low > 1e-13 * high.abs(), high - low, 0)[pattern]


def with_ones(x: Tensor) -> Tensor:
    return torch.nn.functional.pad(x, (0, 1), value=1.0)


def trend_basis(x: Tensor, present: Tensor, trend: str) -> Tensor:
    """Maps (outputs, inputs + 1, terms) from `with_ones(x)` to trend terms.

    Terms are orthonormal over each output's own runs. Those that constant or collinear inputs
    would make redundant are zero.
    """
    if trend == "constant":
        last = with_ones(torch.zeros_like(x[:1])).T
        return last / present.sum(dim=1).to(x.dtype).sqrt()[:, None, None]
    patterns, pattern = present.unique(dim=0, return_inverse=True)
    _, singular, directions = torch.linalg.svd(with_ones(x) * patterns[..., None], full_matrices=False)
    gain = torch.where(singular > 1e-7 * singular[:, :1], 1 / singular, 0)
    return (directions.mT * gain[:, None])[pattern]


def trend_size(basis: Tensor) -> Tensor:
    return basis.ne(0).any(dim=1).sum(dim=1)


def squared_distances(z: Tensor, limits: tuple[float, float]) -> Tensor:
    """Between all pairs of rows, (outputs, runs, runs)."""
    norm = z.square().sum(dim=-1, keepdim=True)
    left, right = with_ones(torch.cat([z, norm], dim=-1)), torch.cat([with_ones(-2 * z), norm], dim=-1)
    s = (left @ right.mT).clamp_(*limits)
    s.diagonal(dim1=1, dim2=2).fill_(limits[0])
    return s


def cholesky(correlation: Tensor, nugget: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
    """Add the nuggets in place and factorise. Returns the factor, and whether each output succeeded."""
    correlation.diagonal(dim1=1, dim2=2).add_(torch.where(present, nugget[:, None] + JITTER, ABSENT))
    # The transpose is the same matrix in LAPACK's layout, which saves a slow copy.
    factor, status = torch.linalg.cholesky_ex(correlation.mT)
    return factor, status == 0


class TrendFit(NamedTuple):
    """With K the covariance and H the trend's terms at the runs:"""

    root: Tensor
    """R, such that R'R is the inverse of H'K⁻¹H."""
    projection: Tensor
    """Q = RH'K⁻¹. The precision with the trend integrated out is K⁻¹ - Q'Q."""


def fit_trend(terms: Tensor, solved: Tensor) -> TrendFit:
    """Generalised least squares, from H and K⁻¹H."""
    unused = terms.eq(0).all(dim=1).to(terms.dtype)
    factor, _ = torch.linalg.cholesky_ex(terms.mT @ solved + torch.diag_embed(unused))
    root = invert_lower(factor)
    return TrendFit(root, root @ solved.mT)


def invert_lower(factor: Tensor) -> Tensor:
    """Column by column, the inverse is zero above the diagonal. Solving in bands skips two thirds of the work."""
    size = factor.shape[-1]
    inverse = torch.zeros(factor.shape, dtype=factor.dtype, device=factor.device)
    inverse.diagonal(dim1=-2, dim2=-1).fill_(1)
    for start in range(0, size, BAND):
        band = inverse[..., start:, start : start + BAND]
        band.copy_(torch.linalg.solve_triangular(factor[..., start:, start:], band, upper=False))
    return inverse


class ConditionedGP(NamedTuple):
    """Each tensor may have a leading dimension of outputs. Variances are in units of the amplitude."""

    metric: Tensor
    """(inputs,): the weight of each squared difference."""
    anchors: Tensor
    """(runs, inputs + 2): `extend(x) @ anchors.T` is the squared distance to each run."""
    weights: Tensor
    """(runs,): the mean is `correlations @ weights + with_ones(x) @ trend`."""
    trend: Tensor
    whitener: Tensor
    """(runs, runs): the inverse of the covariance's Cholesky factor, which is lower triangular."""
    trend_root: Tensor
    projection: Tensor
    """The trend's uncertainty is the squared length of `trend_root @ with_ones(x) - projection @ correlations`."""


def extend(x: Tensor, metric: Tensor) -> Tensor:
    """Append each row's squared length, and a one."""
    norm = (x * x) @ metric[..., None]
    return torch.cat([x.expand(*norm.shape[:-1], -1), norm, torch.ones_like(norm)], dim=-1)


def condition(
    kernel: Kernel, trend: str, x: Tensor, y: Tensor, inverse_lengths: Tensor, nugget: Tensor
) -> ConditionedGP:
    """Condition on `y` of shape (outputs, runs), by dense Cholesky whatever the number of runs."""
    present = ~y.isnan()
    y = y.nan_to_num()[..., None]
    stretch, z, factor = _factorised(kernel, x, present, inverse_lengths, nugget)
    basis = trend_basis(x, present, trend)
    terms = with_ones(x) @ basis
    root, projection = fit_trend(terms, torch.cholesky_solve(terms, factor))
    coefficients = root.mT @ (projection @ y)
    weights = torch.cholesky_solve(y - terms @ coefficients, factor)
    return ConditionedGP(
        metric=stretch[:, 0] ** 2,
        anchors=torch.cat([with_ones(-2 * z * stretch), z.square().sum(dim=-1, keepdim=True)], dim=-1),
        weights=weights[..., 0] * present,
        trend=(basis @ coefficients)[..., 0],
        whitener=_inverted(factor, present),
        trend_root=root @ basis.mT,
        projection=projection * present[:, None],
    )


def whitener_of(kernel: Kernel, x: Tensor, y: Tensor, inverse_lengths: Tensor, nugget: Tensor) -> Tensor:
    """That of `condition`, alone."""
    present = ~y.isnan()
    return _inverted(_factorised(kernel, x, present, inverse_lengths, nugget)[2], present)


def _factorised(
    kernel: Kernel, x: Tensor, present: Tensor, inverse_lengths: Tensor, nugget: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each input's stretch, the stretched runs, and the Cholesky factor of their covariance."""
    stretch = (inverse_lengths * kernel.stretch**0.5)[:, None]
    z = x * stretch
    factor, _ = cholesky(kernel.correlation(squared_distances(z, kernel.limits), x.new_zeros(())), nugget, present)
    return stretch, z, factor


def _inverted(factor: Tensor, present: Tensor) -> Tensor:
    return invert_lower(factor).mul_(present[:, None]).mul_(present[..., None])


def triangular_blocks(whitener: Tensor) -> list[Tensor]:
    """Bands of rows without their zero tails, which nearly halves the work of a product."""
    runs = whitener.shape[-1]
    rows = max(BLOCK_ROWS, -(-runs // MOST_BLOCKS))
    return [whitener[..., start : start + rows, : start + rows] for start in range(0, runs, rows)]


def explained(correlations: Tensor, blocks: list[Linear]) -> Tensor:
    """The share of the prior variance that the runs remove. Fewer blocks give a lower bound on it."""
    lengths = [torch.linalg.vector_norm(block(correlations[..., : block.shape[-1]]), dim=-1) for block in blocks]
    return torch.stack(lengths).double().square().sum(dim=0)


def predictive_variance(removed: Tensor, nugget: Tensor) -> Tensor:
    """For a new run. `removed` is what the runs explain, less the trend's uncertainty."""
    return (1 - removed).clamp_min(0) + (nugget + JITTER)
