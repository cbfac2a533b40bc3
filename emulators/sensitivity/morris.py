"""One-at-a-time methods: Morris's elementary effects, and each input's curve across its range."""

import math
from collections.abc import Mapping

import numpy as np
import torch
import xarray as xr

from emulators.core.devices import shrinking
from emulators.data.categories import category_coords
from emulators.data.names import Names, by_name
from emulators.data.space import SpaceLike
from emulators.emulator import Emulator, chunks
from emulators.errors import EmulatorError, check_count, check_number
from emulators.sensitivity.analysis import REPLICATES, SensitivityProblem, Swaps, refuse_dependent, shares, varies


@shrinking
def morris(
    emulator: Emulator,
    n: int = 1024,
    *,
    levels: int = 4,
    outputs: Names | None = None,
    space: SpaceLike | None = None,
    exact: bool = False,
    seed: int = 0,
) -> xr.Dataset:
    """Morris's elementary effects: step each input alone from the points of a grid, by half of its levels.

    An effect is the change in the output for the input's whole range, in the output's units. An input with a
    distribution steps between its quantiles, and its effect is the change for each unit of probability. Among
    categories a step has no direction, so `mu` is NaN.

    Args:
        emulator: Any emulator, or a wrapped function.
        n: How many points to step from, rounded up to a multiple of 8.
        levels: Of the grid, an even number.
        outputs, space, exact, seed: As for `sobol`.

    Returns:
        A Dataset over (output, input) with the effects' mean `mu`, their standard deviation `sigma`, and their mean
        size `mu_star`, whose 95 % interval is from `mu_star_low` to `mu_star_high`.

    Raises:
        DataError: If constraints tie inputs together, an output is unknown, or a sampled prediction is not finite.
        EmulatorError: If `levels` is odd, another option is out of range, or the sample would be too large.

    Example:
        >>> model = em.from_function(lambda x: x[:, 0] + 2 * x[:, 1], {"a": (0, 1), "b": (0, 1)})
        >>> em.morris(model)["mu_star"].round(3).values.tolist()
        [[1.0, 2.0]]
    """
    analysis = SensitivityProblem(emulator, outputs, space, seed)
    refuse_dependent(analysis.space, "morris")
    n = math.ceil(check_count("n", n, 16) / REPLICATES) * REPLICATES
    if (levels := check_count("levels", levels, 2, 1000)) % 2:
        raise EmulatorError(f"levels must be even, so that every level is visited as often, not {levels}.")
    inputs = len(analysis.space)
    analysis.check_size(n * (inputs + 1), n * inputs * (2 + len(analysis.outputs)))

    with torch.no_grad():
        unit = analysis.sequence(n)[0]
        start = (unit * levels).floor().clamp_max(levels - 1)
        ends = analysis.grid(torch.stack([start, (start + levels // 2) % levels]), levels)
        a, b = map(analysis.place, ends)
        # A switch steps by whole settings, and so by a different share of its range.
        switch = torch.tensor([p.scale == "switch" for p in analysis.space], device=a.device)
        step = torch.where(switch, (b - a) / analysis.emulator.tensor(analysis.space.upper - analysis.space.lower), 0)
        step = torch.where(switch & (a != b), step, ends[1] - ends[0])
        unordered = [i for i, p in enumerate(analysis.space) if len(p.allowed_categories) > 1]
        for i in unordered:
            # Each pair of categories is as likely, and a whole range apart.
            count = len(analysis.space[analysis.space.names[i]].categories)
            pair = (unit[:, i] * count * (count - 1)).floor().clamp_max(count * (count - 1) - 1)
            a[:, i], step[:, i] = pair // (count - 1), 1
            b[:, i] = (a[:, i] + 1 + pair % (count - 1)) % count
        swaps = Swaps(analysis, a, b, exact=exact)
        y = analysis.predict(a)
        changes = torch.cat([swaps(a[part], b[part], y[part]) for part in chunks(n, swaps.rows, "Morris")], dim=1)
        analysis.watch(a)
    analysis.refuse_undefined(y, changes)
    varying = varies(changes.square().mean(dim=1).amax(dim=0), y[0])
    effects = changes / step.T[..., None] * varying
    sizes = effects.abs().unflatten(1, (REPLICATES, -1)).mean(dim=2).transpose(0, 1)
    variables = {"mu": effects.mean(dim=1), "sigma": effects.std(dim=1)}
    variables["mu"][unordered] = torch.nan
    variables |= shares("mu_star", sizes, torch.ones_like(sizes), varying)
    return analysis.result("morris", variables, samples=n, predictions=n * (inputs + 1), levels=levels)


@shrinking
def one_at_a_time(
    emulator: Emulator,
    points: int = 33,
    *,
    at: Mapping[str, float | str] | None = None,
    outputs: Names | None = None,
    space: SpaceLike | None = None,
) -> xr.Dataset:
    """One-at-a-time sensitivity: vary each input across its range alone, as in section 3.1 of McNeall et al.

    Args:
        emulator: Any emulator, or a wrapped function.
        points: On each curve, in even steps on the input's own scale, or between the quantiles of its distribution.
        at: Values at which to hold the other inputs. Otherwise each is at its default, or the middle of its range.
        outputs, space: As for `sobol`.

    Returns:
        A Dataset with `mean` and `sd` over (output, input, step), at the inputs' `value`; and over (output, input),
        the `variance` of the mean along each curve, and its `share` of the sum of those. `held` is where the inputs
        were held.

    Raises:
        DataError: If constraints tie inputs together, a name is unknown, or a sampled prediction is not finite.
        EmulatorError: If `points` is not from 3 to 10,000, or the sample would be too large.

    Example:
        >>> model = em.from_function(lambda x: x[:, 0] + 2 * x[:, 1], {"a": (0, 1), "b": (0, 1)})
        >>> em.one_at_a_time(model, points=3)["mean"].sel(output="y", input="b").values.tolist()
        [0.5, 1.5, 2.5]
    """
    analysis = SensitivityProblem(emulator, outputs, space)
    refuse_dependent(analysis.space, "one_at_a_time")
    ranges, points = analysis.space, check_count("points", points, 3, 10_000)
    points, inputs = max([points, *map(len, ranges.categories.values())]), len(ranges)
    analysis.check_size(points * inputs, points * inputs * (inputs + 2 * len(analysis.outputs)))
    held = analysis.place(torch.full((1, inputs), 0.5))[0].cpu().numpy()
    held = np.where(np.isnan(ranges.defaults), held, ranges.defaults.clip(ranges.lower, ranges.upper))
    for name, value in by_name(at, ranges.names, "input").items():
        value = ranges[name].number(value)
        check_number(f"The value of {name!r} in at", value, -math.inf, math.inf)
        held[ranges.names.index(name)] = value

    values = analysis.place(analysis.grid(torch.arange(points, dtype=torch.float64)[:, None], points)).T
    weights = np.ones((inputs, points))
    weights[np.ix_([parameter.is_uniform for parameter in ranges], [0, -1])] = 0.5
    for i, parameter in enumerate(ranges):
        if parameter.scale == "switch":  # Each setting counts once.
            _, setting, counts = np.unique(values[i].cpu().numpy(), return_inverse=True, return_counts=True)
            weights[i], held[i] = 1 / counts[setting], held[i].round()
    weight = emulator.tensor(weights / weights.sum(axis=1, keepdims=True))[..., None]
    x = emulator.tensor(held).repeat(inputs, points, 1)
    x.diagonal(dim1=0, dim2=2).copy_(values.T)
    with torch.no_grad():
        mean, sd = (y.unflatten(0, (inputs, points)) for y in analysis.targets.with_sd(x.flatten(0, 1)))
    analysis.refuse_undefined(mean)
    analysis.watch(x.flatten(0, 1))

    moves = mean - mean[:, :1]
    variance = (weight * (moves - (weight * moves).sum(dim=1, keepdim=True)).square()).sum(dim=1)
    variance = variance * varies(variance, mean[:, 0]) * (values[:, :1] != values[:, -1:])
    dims = ("output", "input", "step")
    curves = {name: (dims, y.permute(2, 0, 1).cpu().numpy()) for name, y in (("mean", mean), ("sd", sd))}
    summaries = {"variance": variance, "share": (variance / variance.sum(dim=0)).nan_to_num()}
    return analysis.result("one_at_a_time", {**curves, **summaries}, samples=points).assign_coords(
        value=(("input", "step"), values.cpu().numpy()),
        held=("input", held),
        scale=("input", [parameter.scale for parameter in ranges]),
        **category_coords(ranges.categories, ranges.names),
    )
