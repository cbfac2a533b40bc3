"""Sobol indices: the shares of an output's variance that come from each input, alone and with others."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import torch
import xarray as xr
from torch import Tensor

from emulators.data.names import Names
from emulators.data.space import Space, SpaceLike
from emulators.devices import shrinking
from emulators.emulator import Emulator, chunks
from emulators.errors import DataError, check_count, check_number, check_type
from emulators.sensitivity.analysis import REPLICATES, Analysis, shares, varies, verdict
from emulators.sensitivity.groups import partition
from emulators.sensitivity.swaps import Swaps

Groups: TypeAlias = Mapping[str, Names] | Literal["space"] | None

FEWEST, MOST = 64, 2**24


@shrinking
def sobol(
    emulator: Emulator,
    n: int = 4096,
    *,
    second_order: bool = False,
    groups: Groups = None,
    outputs: Names | None = None,
    space: SpaceLike | None = None,
    tolerance: float = 0.05,
    exact: bool = False,
    seed: int = 0,
) -> xr.Dataset:
    """Sobol indices of the predicted mean, with the inputs independent and uniform on their own scales.

    Args:
        emulator: Any emulator, or a wrapped function.
        n: Base rows, rounded up to a power of two. Each takes inputs + 2 predictions.
        second_order: Also the indices of pairs. This doubles the cost, and sharpens the other indices.
        groups: Inputs or patterns by group name, or `space` for the space's groups. Groups then take the place
            of inputs, and an input in no group is a group of its own.
        outputs: Names or patterns. By default, all. Of a field, the weighted mean over its cells is analysed.
        space: Other ranges for some or all inputs.
        tolerance: An output has converged if no interval reaches farther than this from its index.
        exact: Predict every row in float64, with no quicker path.
        seed: For the scrambling of the sample.

    Returns:
        `first` and `total` over (output, input), and `second` over (output, input, other), each with the ends of
        a 95 % interval as `first_low`, `first_high` and so on. For each output: `variance`, `error` and `converged`.
    """
    analysis = Analysis(emulator, outputs, space, seed)
    n = 1 << (check_count("n", n, FEWEST, MOST) - 1).bit_length()
    check_number("tolerance", tolerance, 0, 1)
    members = players(groups, emulator.space)
    count, width = len(members), len(analysis.outputs)
    points = n * (2 + count * (2 if check_type("second_order", second_order, bool) else 1))
    analysis.check_size(points, 2 * n * (len(emulator.inputs) + width) + second_order * REPLICATES * width * count**2)

    with torch.no_grad():
        a, b = map(analysis.place, analysis.sequence(n, 2))
        swaps = Swaps(analysis, a, b, list(members.values()), exact)
        y = torch.stack([analysis.predict(a), analysis.predict(b)])
        analysis.refuse_undefined(y)
        analysis.watch(torch.cat([a, b]))
        level = y[0, 0] + (y - y[0, 0]).mean(dim=(0, 1))
        # Each run of n / 8 points of the sequence is evenly spread by itself, and serves as a replicate.
        each = n // REPLICATES
        variances = (y - level).square().view(2, REPLICATES, 1, each, width).mean(dim=(0, 3))
        sums = [y.new_zeros(REPLICATES, size, width) for size in (count, count, second_order * count**2)]
        size = 1 << (min(n, swaps.rows).bit_length() - 1)
        for part in chunks(n, size, "Sobol indices"):
            forth = swaps(a[part], b[part], y[0, part])
            other = swaps(b[part], a[part], y[1, part]) if second_order else y[1, part] - level
            pieces = (one.unflatten(-2, (-1, min(size, each))) for one in (forth, other))
            for total, term in zip(sums, (_both_ways if second_order else _one_way)(*pieces), strict=False):
                total[part.start // each :][: len(term)] += term / each
        analysis.refuse_undefined(variances, *sums[:2])

    varying = varies(variances.mean(dim=(0, 1)), level)
    indices = shares("first", sums[0], variances, varying) | shares("total", sums[1], variances, varying)
    variables: dict[str, Any] = {**indices, "variance": variances.mean(dim=(0, 1)) * varying}
    variables |= verdict(indices, tolerance)
    if second_order:
        for name, values in shares("second", sums[2], variances, varying).items():
            square = values.T.reshape(width, count, count).clone()
            square.diagonal(dim1=1, dim2=2).fill_(torch.nan)
            variables[name] = ("output", "input", "other"), square.cpu().numpy()
    method = "sobol" if groups is None else "sobol_groups"
    result = analysis.result(method, variables, list(members), samples=n, predictions=points, tolerance=tolerance)
    if groups is not None:
        result = result.assign_coords(members=("input", [", ".join(inputs) for inputs in members.values()]))
    return result.assign_coords(other=list(members)) if second_order else result


def players(groups: Groups, space: Space) -> Mapping[str, Sequence[str]]:
    """The inputs of each group."""
    if isinstance(groups, Mapping | None):
        return partition(groups or {}, space.names)
    if not isinstance(groups, str) or groups != "space":
        raise DataError(f"groups must be 'space' or a mapping such as {{soil: [clay, sand]}}, not {groups!r}.")
    if not space.groups:
        raise DataError("No parameter has a group. Add a column called group to their table, or name the groups.")
    return partition(space.groups, space.names)


def _one_way(forth: Tensor, at_b: Tensor) -> tuple[Tensor, ...]:
    """Sums (replicates, groups, outputs) for Saltelli's first-order estimator, and Jansen's total."""
    return (forth * at_b).sum(dim=2).transpose(0, 1), forth.square().sum(dim=2).transpose(0, 1) / 2


def _both_ways(forth: Tensor, back: Tensor) -> tuple[Tensor, ...]:
    """The mean product of one input's change from A and another's from B is the variance of their interaction.

    For an input with itself it is minus twice its first-order variance, which is Azzini and Rosati's estimator.
    """
    products = torch.einsum("irno,jrno->rijo", forth, back)
    first = -products.diagonal(dim1=1, dim2=2).mT / 2
    total = (forth.square() + back.square()).sum(dim=2).transpose(0, 1) / 4
    return first, total, (products + products.transpose(1, 2)).flatten(1, 2) / 2
