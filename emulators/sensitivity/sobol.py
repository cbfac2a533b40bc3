"""Sobol indices: the shares of an output's variance that come from each input, alone and with others."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import torch
import xarray as xr
from torch import Tensor

from emulators.core.devices import shrinking
from emulators.data.names import Names
from emulators.data.space import Space, SpaceLike
from emulators.emulator import Emulator, chunks
from emulators.errors import DataError, check_count, check_number, check_type, listing, warn
from emulators.sensitivity.analysis import (
    MOST_VALUES,
    REPLICATES,
    SensitivityProblem,
    Swaps,
    refuse_dependent,
    shares,
    varies,
    verdict,
)
from emulators.sensitivity.groups import partition

Groups: TypeAlias = Mapping[str, Names] | Literal["space"] | None

FEWEST, MOST = 64, 2**24
MOST_GROWN = 2**20
"""The base rows at which a sample of no given size stops."""
MOST_PREDICTED = 10**8
"""It also stops before it has predicted this many values."""
TOLERANCE, TOLERANCE_GROWN = 0.05, 0.03
"""For a sample of a given size, and for one that may grow."""
MARGIN = 3
"""Once a sample must grow, it aims this far within the tolerance. Strong interactions can put one error in all the
replicates, which no interval shows, so the first that looks narrow enough is often so by chance."""


@shrinking
def sobol(
    emulator: Emulator,
    n: int | None = None,
    *,
    initial: int = 4096,
    second_order: bool = False,
    groups: Groups = None,
    outputs: Names | None = None,
    space: SpaceLike | None = None,
    tolerance: float | None = None,
    exact: bool = False,
    seed: int = 0,
) -> xr.Dataset:
    """Sobol indices of the predicted mean, with the inputs independent and uniform on their own scales.

    Args:
        emulator: Any emulator, or a wrapped function.
        n: Base rows, rounded up to a power of two. Each takes inputs + 2 predictions. By default they
            double for each output that has not converged, up to 2²⁰ rows or 10⁸ predicted values.
            A warning names any output that has still not converged.
        initial: Without `n`, the base rows to start with.
        second_order: Also the indices of pairs. This doubles the cost, and sharpens the other indices.
        groups: Inputs or patterns by group name, or `space` for the space's groups. Groups then take the place
            of inputs, and an input in no group is a group of its own.
        outputs: Names or patterns. By default, all. Of a field, the weighted mean over its cells is analysed.
        space: Other ranges for some or all inputs.
        tolerance: An output has converged if no interval reaches farther than this from its index.
            By default 0.03, or 0.05 if `n` is given.
        exact: Predict every row in float64, with no quicker path.
        seed: For the scrambling of the sample.

    Returns:
        A Dataset with `first` and `total` over (output, input), and `second` over (output, input, other), each with
        the ends of a 95 % interval as `first_low`, `first_high` and so on. Over `output` are `variance`, `error`,
        `converged` and `base_rows`, the largest of which is `attrs["samples"]`.

    Raises:
        DataError: If constraints tie inputs together, for which see `shapley_effects`; if an output or a group's
            input is unknown; or if a sampled prediction is not finite.
        EmulatorError: If an option is out of range, or the sample would be too large.

    Example:
        >>> model = em.from_function(lambda x: x[:, 0] + 2 * x[:, 1], {"a": (0, 1), "b": (0, 1)})
        >>> em.sobol(model)["total"].round(2).values
        array([[0.2, 0.8]])
    """
    analysis = SensitivityProblem(emulator, outputs, space, seed)
    refuse_dependent(analysis.space, "sobol")
    if tolerance is None:
        tolerance = TOLERANCE_GROWN if n is None else TOLERANCE
    check_number("tolerance", tolerance, 0, 1)
    rows = check_count("initial", initial, FEWEST, MOST) if n is None else check_count("n", n, FEWEST, MOST)
    rows = 1 << (rows - 1).bit_length()
    members = players(groups, emulator.space)
    count, width = len(members), len(analysis.outputs)
    cost = 2 + count * (2 if check_type("second_order", second_order, bool) else 1)
    analysis.check_size(rows * cost, _held(analysis, rows) + second_order * REPLICATES * width * count**2)

    with torch.no_grad():
        sample = _Replicates(analysis, list(members.values()), rows, second_order, exact)
        variables: dict[str, Any] = sample.indices(tolerance)
        loose, predicted = ~variables["converged"], rows * cost * analysis.targets.effort
        while n is None and loose.any():
            part = analysis.of_outputs(loose)
            predicted += rows * cost * part.targets.effort
            if 2 * rows > MOST_GROWN or predicted > MOST_PREDICTED or _held(part, rows) > MOST_VALUES:
                break
            sample.double(part, loose)
            rows, variables = 2 * rows, sample.indices(tolerance)
            loose = loose & (variables["error"] > tolerance / MARGIN)

    if second_order:
        for name, values in sample.shares("second").items():
            square = values.T.reshape(width, count, count).clone()
            square.diagonal(dim1=1, dim2=2).fill_(torch.nan)
            variables[name] = ("output", "input", "other"), square.cpu().numpy()
    method = "sobol" if groups is None else "sobol_groups"
    about = {"samples": rows, "predictions": rows * cost, "tolerance": tolerance}
    result = analysis.result(method, variables, list(members), **about)
    if groups is not None:
        result = result.assign_coords(members=("input", [", ".join(inputs) for inputs in members.values()]))
    if n is None and len(unsettled := result["output"][~result["converged"]].to_numpy()):
        warn(not_converged(listing(unsettled), result, "n (in a command, sensitivity.samples)"))
    return result.assign_coords(other=list(members)) if second_order else result


def not_converged(outputs: str, result: xr.Dataset, key: str) -> str:
    """The warning for a sample that grew to its limit. `key` is how the caller sets its size."""
    return (
        f"The Sobol indices of {outputs} have not converged at the limit of {result.attrs['samples']:,} base rows: an "
        f"interval reaches ±{float(result['error'].max()):.2g}, against {result.attrs['tolerance']:g}. "
        f"Give {key} to set the size yourself, or analyse fewer outputs."
    )


def _held(analysis: SensitivityProblem, rows: int) -> int:
    return 2 * rows * (len(analysis.space) + len(analysis.outputs))


class _Replicates:
    """The estimators' means over each eighth of a Sobol sequence, which is evenly spread by itself: a replicate."""

    def __init__(
        self, analysis: SensitivityProblem, groups: Sequence[Sequence[str]], rows: int, second_order: bool, exact: bool
    ):
        self._groups, self._second_order, self._exact = groups, second_order, exact
        self._draw = analysis.sampler(2)
        self._rows = torch.full((len(analysis.outputs),), rows, device=analysis.device)
        self._level, self._means = self._next(analysis, rows, REPLICATES, None)

    def double(self, part: SensitivityProblem, which: Tensor) -> None:
        """For the outputs that `which` marks and `part` predicts, which must have grown together so far.

        Their replicates merge in pairs, and the next rows of the sequence make up the other half.
        """
        _, new = self._next(part, int(self._rows.max()), REPLICATES // 2, self._level[which])
        for name, means in self._means.items():
            means[..., which] = torch.cat([(means[::2] + means[1::2])[..., which] / 2, new[name]])
        self._rows[which] *= 2

    def shares(self, name: str) -> dict[str, Tensor]:
        return shares(name, self._means[name], self._means["variance"], self._variance() > 0)

    def indices(self, tolerance: float) -> dict[str, Tensor]:
        found = self.shares("first") | self.shares("total")
        return found | {"variance": self._variance(), "base_rows": self._rows} | verdict(found, tolerance)

    def _variance(self) -> Tensor:
        variance = self._means["variance"].mean(dim=(0, 1))
        return variance * varies(variance, self._level)

    def _next(
        self, analysis: SensitivityProblem, n: int, replicates: int, level: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """From n more rows: the outputs' level, and the means (replicates, groups or pairs, outputs) about it."""
        a, b = map(analysis.place, self._draw(n))
        swaps, width = Swaps(analysis, a, b, self._groups, self._exact), len(analysis.outputs)
        y = torch.stack([analysis.predict(a), analysis.predict(b)])
        analysis.refuse_undefined(y)
        analysis.watch(torch.cat([a, b]))
        level = y[0, 0] + (y - y[0, 0]).mean(dim=(0, 1)) if level is None else level
        each, count = n // replicates, len(swaps.masks)
        variances = (y - level).square().view(2, replicates, 1, each, width).mean(dim=(0, 3))
        sums = [y.new_zeros(replicates, size, width) for size in (count, count, self._second_order * count**2)]
        size = 1 << (min(n, swaps.rows).bit_length() - 1)
        estimator = _azzini_rosati if self._second_order else _saltelli_jansen
        for part in chunks(n, size, "Sobol indices"):
            forth = swaps(a[part], b[part], y[0, part])
            other = swaps(b[part], a[part], y[1, part]) if self._second_order else y[1, part] - level
            pieces = (values.unflatten(-2, (-1, min(size, each))) for values in (forth, other))
            for total, term in zip(sums, estimator(*pieces), strict=False):
                total[part.start // each :][: len(term)] += term / each
        analysis.refuse_undefined(variances, *sums[:2])
        return level, dict(zip(("variance", "first", "total", "second"), (variances, *sums), strict=True))


def players(groups: Groups, space: Space) -> Mapping[str, Sequence[str]]:
    """The inputs of each group."""
    if isinstance(groups, Mapping | None):
        return partition(groups or {}, space.names)
    if not isinstance(groups, str) or groups != "space":
        raise DataError(f"groups must be 'space' or a mapping such as {{soil: [clay, sand]}}, not {groups!r}.")
    if not space.groups:
        raise DataError("No parameter has a group. Add a column called group to their table, or name the groups.")
    return partition(space.groups, space.names)


def _saltelli_jansen(forth: Tensor, at_b: Tensor) -> tuple[Tensor, ...]:
    """Sums (replicates, groups, outputs) for Saltelli's first-order estimator, and Jansen's total."""
    return (forth * at_b).sum(dim=2).transpose(0, 1), forth.square().sum(dim=2).transpose(0, 1) / 2


def _azzini_rosati(forth: Tensor, back: Tensor) -> tuple[Tensor, ...]:
    """The mean product of one input's change from A and another's from B is the variance of their interaction.

    For an input with itself it is minus twice its first-order variance, which is Azzini and Rosati's estimator.
    """
    products = torch.einsum("irno,jrno->rijo", forth, back)
    first = -products.diagonal(dim1=1, dim2=2).mT / 2
    total = (forth.square() + back.square()).sum(dim=2).transpose(0, 1) / 4
    return first, total, (products + products.transpose(1, 2)).flatten(1, 2) / 2
