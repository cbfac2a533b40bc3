"""Joint draws of an emulator's outputs, whose errors go together as its held-out errors do."""

from collections.abc import Sequence

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from emulators.data.names import Names, select
from emulators.data.rows import Rows, as_matrix
from emulators.data.splits import order_by_inputs, spread_sample
from emulators.emulator import MOST_FIELD_BYTES, Emulator, RangeWatch, row_labels
from emulators.errors import EmulatorError, check_count, check_type
from emulators.validation.error_model import ErrorModel, jackknifed
from emulators.validation.methods import held_out_errors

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

    Example:
        >>> noisy = em.from_function(lambda x: (x, 0.1 + 0 * x), {"a": (0, 1)})
        >>> round(em.draw(noisy, {"a": [0.5]}, 4000)["y"].std().item(), 2)
        0.1
    """
    names = check_type("emulator", emulator, Emulator).outputs
    names = names if outputs is None else select(outputs, names, "emulated output")
    (x, labels), columns = as_matrix(rows, emulator.inputs), np.array(emulator.positions(names))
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


@torch.no_grad()
def runs_at(emulator: Emulator, x: Tensor, columns: np.ndarray, seed: int, repeats: int = 1) -> Tensor:
    """(repeats * rows, columns): what the simulator might give."""
    mean, variance = (one.repeat(repeats, 1) for one in moments_at(emulator, x, columns))
    random = torch.Generator().manual_seed(check_count("seed", seed, 0))
    errors, _ = emulator_errors([(emulator, columns)])
    z = errors.sample(*errors.choose(len(mean), random), random).to(mean)
    return within_bounds(emulator, columns, mean + variance.sqrt() * z)


def moments_at(emulator: Emulator, x: Tensor, columns: np.ndarray) -> tuple[Tensor, Tensor]:
    """The mean and variance of some columns, from only the outputs and the cells that they need."""
    reduced, layout, parts = emulator.reduced, emulator.layout, getattr(emulator.predictor, "parts", {})
    starts = np.array([part.start for part in layout.slices.values()])
    owner = starts.searchsorted(columns, "right") - 1
    needs = {
        i: list(range(parts[name][1].start, parts[name][1].stop))
        if name in layout.fields
        else reduced.positions([name])
        for i in np.unique(owner).tolist()
        if (name := emulator.outputs[i])
    }
    found = reduced.predictor.selected([column for own in needs.values() for column in own]).in_chunks(x)
    mean, variance = x.new_empty(2, len(x), len(columns))
    pieces = zip(*(one.split([len(own) for own in needs.values()], dim=1) for one in found), strict=True)
    for i, moments in zip(needs, pieces, strict=True):
        own = torch.tensor(np.flatnonzero(owner == i), device=x.device)
        if (name := emulator.outputs[i]) in layout.fields:
            basis = parts[name][0].at(torch.tensor(columns[owner == i] - starts[i], device=x.device))
            means, variances = zip(
                *map(basis, *(one.split(max(1, 2**27 // basis.row_bytes)) for one in moments)), strict=True
            )
            moments = torch.cat(means), torch.cat(variances)
        mean[:, own], variance[:, own] = moments
    return mean, variance


def within_bounds(emulator: Emulator, columns: np.ndarray, values: Tensor) -> Tensor:
    """An output with a transform cannot fall below that transform's origin either."""
    ends = [(spec.frame[0] if spec.transform else spec.bounds[0], spec.bounds[1]) for spec in emulator.specs]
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
    error, sd = np.concatenate([one.held_out.at(columns) for one, columns in parts if one.held_out], axis=-1)
    if runs is None:
        runs = order_by_inputs(held_out.x, first.inputs)
        runs = runs[usable] if (usable := ~np.isnan(error[runs]).all(axis=1)).any() else runs
        runs = runs[spread_sample(len(runs), max(FEWEST_RUNS, MOST_ERRORS // count))]
    errors, variance = torch.tensor(error[runs]), torch.tensor(sd[runs] ** 2)
    return ErrorModel.of(errors, jackknifed(errors, variance), exact, order), runs
