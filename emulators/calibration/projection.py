"""Constrained projections: any output before and after the observations, with the emulator's errors given them."""

import inspect
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from emulators.calibration import laplace
from emulators.calibration.calibrate import AMBIGUITIES, calibrate, is_checked, rejected_misfit
from emulators.calibration.cost import Cost, Errors, MisfitCovariance
from emulators.calibration.marginals import LEVELS
from emulators.calibration.parameter_sets import STAGES, some_sets, space_of
from emulators.calibration.posterior import fit_with_errors, importance_resampling
from emulators.calibration.priors import Prior
from emulators.calibration.targets import Calibrated, EmulatedTarget, SimulatedTarget, target_of
from emulators.core.devices import numpy_on_one_thread
from emulators.core.types import Floats
from emulators.data.names import Names, observed_coordinate, select
from emulators.data.space import Space
from emulators.emulator import Emulator
from emulators.errors import DataError, EmulatorError, check_choice, check_count, listing, warn
from emulators.history_matching.induced_constraints import FEWEST_POINTS
from emulators.validation.error_model import emulator_errors, runs_at, within_bounds

DRAWS, FEWEST_DRAWS, MOST_VALUES = 4000, 500, 2**23
"""There are fewer draws where they would hold more than so many values of the observed or simulated streams."""
WEIGHED = 20_000
"""How many of a match's points are weighed by their likelihood."""
WITH_RESULT = ("observation_covariance", "streams", "sd", "errors", "seed")
"""The options that go with a result, which has settled the rest."""

Band: TypeAlias = tuple[str, xr.DataArray, xr.DataArray, xr.DataArray]
"""A name, the quantiles, and the observed values and their sds, which are NaN where there are none."""


def project(
    model: Calibrated,
    observations: Any = None,
    outputs: Names | None = None,
    *,
    result: xr.Dataset | None = None,
    **options: Any,
) -> xr.Dataset:
    """Constrained projection: the quantiles of outputs, observed or not, before and after the observations.

    The observations narrow the parameters. They also tell of the emulator's own error, so the part of it that an
    observed and a projected output share cancels.

    Args:
        model: An emulator or a simulator, as for `calibrate`.
        observations: As for `calibrate`.
        outputs: Names or patterns of scalars, series, maps or derived outputs. By default, all.
        result: Of `calibrate`, `history_match` or `sample_nroy` on these observations. By default, it calibrates.
        **options: Keywords of `calibrate`. A result has settled all but `observation_covariance`, `streams`, `sd`,
            `errors` and `seed`.

    Returns:
        A Dataset with a variable for each output, over `stage` (`prior`, `constrained`), `level` and its own
        dimensions. For a simulator, that is `row`: every row of the observations' table, with or without a value.

    Raises:
        DataError: If an output is unknown, or `result` was made with other observations or another emulator.
        EmulatorError: If an option does not go with `result`, and wherever `calibrate` raises it.

    Example:
        >>> model = em.from_function(lambda x: x * x.new_tensor([1, 10]), {"a": (0, 1)}, ["past", "future"])
        >>> bands = em.project(model, {"name": ["past"], "value": [0.5], "sd": [0.03]}, ["future"])
        >>> bands["future"].sel(stage="constrained", level=[0.05, 0.95]).round(1).values.tolist()
        [4.5, 5.5]
    """
    for key in options:
        check_choice("option", key, inspect.signature(calibrate).parameters)
        if result is not None and key not in WITH_RESULT:
            raise EmulatorError(f"{key} does not go with a result, which has its own parameters and prior.")
    space = options.get("space") if result is None else _space_for(model, result)
    target = target_of(model, observations, space, options.get("streams"), options.get("sd"))
    names = target.outputs if outputs is None else select(outputs, target.outputs, "output")
    if result is None:
        options.setdefault("each_site", False)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", AMBIGUITIES)
            result = calibrate(target, **options)
        space = space_of(result).select(target.space.names)
    else:  # Switches vary among a match's points, like any other parameter.
        space = Space(
            (replace(p, scale="linear", categories=()) if p.scale == "switch" else p for p in target.space),
            target.space.constraints,
        )
    cost = Cost(target, Prior(space, target.device, sd={"*": np.inf}), options.get("observation_covariance"))
    checked = is_checked(cost, options.get("errors", "checked"))
    return _bands(cost, result, names, checked, check_count("seed", options.get("seed", 0), 0))


def _space_for(model: Calibrated, result: xr.Dataset) -> Space:
    """The result's ranges of the parameters that the model takes."""
    space, first = space_of(result), next(iter(model.values()), None) if isinstance(model, Mapping) else model
    if not isinstance(first, Emulator):
        return space
    if missing := [name for name in first.inputs if name not in space]:
        raise DataError(f"That result has no values of {listing(missing)}, which the emulator needs.")
    return space.select(first.inputs)


@torch.no_grad()
@numpy_on_one_thread()
def _bands(cost: Cost, result: xr.Dataset, names: list[str], checked: bool, seed: int) -> xr.Dataset:
    """The projection, from the result of a calibration or a match on the observations of `cost`."""
    target = cost.target
    size = len(names) * target.table.sizes["row"] if isinstance(target, SimulatedTarget) else len(target.values)
    draws = int(np.clip(MOST_VALUES // size, FEWEST_DRAWS, DRAWS))

    def sets(stage: str, most: int) -> Floats:
        return target.space.matrix(some_sets(result, stage, most, seed))

    if "points" in result:
        _check_match(cost, result)
        after, errors = _weighed(cost, sets("constrained", WEIGHED), draws, checked)
    else:
        after, errors = sets("constrained", draws), None
    x = cost.prior.tensor(sets("prior", draws)), cost.prior.tensor(after)
    if isinstance(target, EmulatedTarget):
        found = _emulated(cost, target, errors or _calibrated_errors(cost, result), x, names, seed)
    else:
        assert isinstance(target, SimulatedTarget)
        found = _simulated(cost, target, x, names)
    variables = {}
    for name, array, *observed in found:
        label = f"{name}_" if name in ("stage", "level", *array.dims, *array.coords) else name
        variables[label] = _with_observed(array, label, *observed)
    attrs = {"section": "projection", "predicted_by": target.kind}
    attrs["source"] = "history match" if "points" in result else "calibration"
    return xr.Dataset(variables, {"stage": list(STAGES), "level": list(LEVELS)}, attrs)


def _weighed(cost: Cost, x: Floats, draws: int, checked: bool) -> tuple[Floats, Errors]:
    """NROY points, drawn by their likelihood; and the errors that they bear out."""
    if len(x) < FEWEST_POINTS:
        raise DataError(f"This needs at least {FEWEST_POINTS} NROY points, not {len(x)}. sample_nroy finds more.")
    prior = cost.prior
    unit = prior.unit(x[:, [prior.whole.names.index(name) for name in prior.space.names]])
    fit = fit_with_errors(cost, partial(importance_resampling, unit, draws), unit[:1, None], checked)
    assert fit.optimum.particles is not None
    if rejected_misfit(fit) or (fit.cost.errors.added > 9 * cost.stated)[cost.stated > 0].any():
        warn(
            "No NROY point fits these observations within their errors. Was the match made with the same ones? If so, "
            "its points are too sparse for so many inputs, and `project` without a result gives narrower bands."
        )
    return prior.complete(prior.tensor(fit.optimum.particles[:, 0])).cpu().numpy(), fit.cost.errors


def _check_match(cost: Cost, match: xr.Dataset) -> None:
    """A history match records its scalar observations."""
    if "observed_value" not in match:
        return
    own = cost.target.values.drop_duplicates("label").set_index("label").reindex(match["observation"].to_numpy())
    recorded = np.column_stack([match["observed_value"], match["observed_sd"]])
    same = np.isclose(own[["observed", "sd"]], recorded, atol=0).all(axis=1)
    if len(other := own.index[~same & own["observed"].notna()]):
        raise DataError(f"That match was made with another value or sd of {listing(other)}. Match again.")


def _calibrated_errors(cost: Cost, result: xr.Dataset) -> Errors:
    """Those that a calibration ended with, in the order of the cost's values."""
    values = cost.target.values
    own = pd.MultiIndex.from_arrays([np.array(cost.target.sites)[values["site"]], values["label"]])
    at = pd.MultiIndex.from_arrays([result[key].to_numpy() for key in ("value_site", "value_label")]).get_indexer(own)
    if (at < 0).any() or len(at) < result.sizes["value"]:
        raise DataError("That calibration was made with other observations. Give the same ones, or leave it out.")
    best = cost.prior.unit(result["best"].sel(input=cost.prior.space.names).to_numpy())
    for key, now, what in (
        ("observed", cost.observed, "other observations"),
        ("observed_sd", np.sqrt(cost.stated), "other errors of the observations"),
        ("after", laplace.moments(cost, best[None])[0], "another emulator"),
    ):
        if (abs(result[key].to_numpy()[at] - now) > 1e-3 * result["error_sd"].to_numpy()[at] + 1e-6 * abs(now)).any():
            raise DataError(f"That calibration was made with {what}. Give the same, or leave it out.")
    added, redundancy = (result[key].to_numpy()[at] for key in ("added_variance", "redundancy"))
    return Errors(0 * added, 1 + 0 * added, added, redundancy)


def _emulated(
    cost: Cost, target: EmulatedTarget, errors: Errors, x: tuple[Tensor, Tensor], names: list[str], seed: int
) -> Iterator[Band]:
    conditioned = _ConditionalErrors(cost, target, errors, x[1], seed)
    target.check_range(x[1])
    for site, part in enumerate(target.parts):
        emulator, (before, after) = part.emulator, (stage[:, part.inputs] for stage in x)
        layout = emulator.layout.select([name for name in names if name in emulator.outputs])
        columns = np.array(emulator.positions(list(layout.slices)))
        parts = np.array_split(columns, 1 + len(columns) * len(before) // MOST_VALUES)
        runs = ((runs_at(emulator, before, some, seed), conditioned.runs_at(site, after, some)) for some in parts)
        quantiles = np.concatenate([_quantiles(*stages) for stages in runs], axis=-1)
        observed = np.full((2, emulator.layout.size), np.nan)
        observed[:, part.columns] = cost.observed[target.rows(site)], np.sqrt(cost.stated[target.rows(site)])
        for name, own in layout.slices.items():
            label = name if len(target.sites) == 1 else f"{name} at {target.sites[site]}"
            fold: Callable[..., xr.DataArray] = _scalar
            if name in layout.fields:
                field = layout.fields[name]
                taken = {key: f"{name}.{key}" for key in ("stage", "level") if key in (*field.dims, *field.grid.coords)}
                fold = replace(field, grid=field.grid.rename(taken)).fold
            array = fold(quantiles[..., own], ("stage", "level")).assign_attrs(units=emulator.units[name])
            yield label, array, fold(observed[0, columns[own]]), fold(observed[1, columns[own]])


class _ConditionalErrors:
    """An emulator's errors given the observations: one draw at each sample `x` of the posterior, in own units.

    A draw starts as one held-out run's errors. Its misfit to the observations is then regressed out, which is to say
    that other runs' errors are mixed in. Each run is scaled as if the regression had not seen it.
    """

    def __init__(self, cost: Cost, target: EmulatedTarget, errors: Errors, x: Tensor, seed: int):
        random, tensor = torch.Generator().manual_seed(seed + 1), cost.prior.tensor
        usual = target.predict(x[:: 1 + len(x) // 50, None]).variance.nanmean(dim=0).cpu().numpy()
        errors = errors._replace(reference=usual, inflation=np.ones(len(target.values)))
        # The independent variance acts as the regression's ridge, of which few values beside many runs need little.
        lighter, share = copy(target), min(1, len(target.values) / max(1, len(target.shared)))
        lighter.independent = target.unseen + share * (target.independent - target.unseen)
        covariance = MisfitCovariance(lighter, cost.fits, cost.stated, errors, cost.matrices)

        mix = x.new_zeros(len(x), len(target.shared))
        for start, stop in sorted({(block.start, block.stop) for block, _ in target.held_out_runs.values()}):
            turn = torch.randperm(len(x), generator=random).to(x.device)[:, None]
            mix.scatter_(1, start + turn // 2 % (stop - start), (2 * (turn % 2) - 1).to(x) * (stop - start) ** 0.5)
        observed, shared, unseen = tensor(cost.observed), tensor(target.shared), tensor(np.sqrt(target.unseen))
        owns = []
        for rows in torch.arange(len(x), device=x.device).split(max(16, 2**20 // len(observed))):
            mean, variance = target.predict(x[rows, None])
            amplitude, sd = covariance.amplitude(variance[None]), variance.sqrt()
            stretch = covariance.stretch(variance[None], amplitude).sqrt()
            first = mix[rows] / (1 - covariance.leverage(amplitude)[0])
            normal = torch.randn(len(rows), 2, len(observed), generator=random).to(mean).transpose(0, 1)
            own = sd * unseen * normal[0]
            drawn = mean + first @ shared * sd + own + covariance.observation_errors(normal[1:])
            pull = covariance.solve((observed - drawn) / stretch, amplitude)
            mix[rows] = first + (amplitude.sqrt() * pull @ covariance.errors.mT)[0]
            owns.append((own + stretch * covariance.own * pull)[0])
        self.target, self.random, self.mix = target, random, mix
        """`mix` is (draws, rows of the target's `shared`): how much of each held-out run's errors a draw has."""
        self.own = torch.cat(owns)
        """(draws, values): the rest of each observed value's error, in its own units."""

    def runs_at(self, site: int, x: Tensor, columns: np.ndarray) -> Tensor:
        """(draws, columns): what the simulator might give at the draws' parameters, given the observations."""
        part = self.target.parts[site]
        mean, variance = part.emulator.predictor.selected(columns.tolist()).in_chunks(x)
        block, runs = self.target.held_out_runs.get(site, (slice(0), None))
        errors, _ = emulator_errors([(part.emulator, columns)], runs)
        own = torch.randn(mean.shape, generator=self.random).to(mean) * errors.unseen.sqrt().to(mean) * variance.sqrt()
        _, here, there = np.intersect1d(columns, part.columns, return_indices=True)
        own[:, here.tolist()] = self.own[:, self.target.rows(site)[there].tolist()]
        if runs is not None:
            own += self.mix[:, block] @ errors.patterns.to(mean) * variance.sqrt()
        return within_bounds(part.emulator, columns, mean + own)


def _simulated(cost: Cost, target: SimulatedTarget, x: tuple[Tensor, Tensor], names: list[str]) -> Iterator[Band]:
    runs = [[target.simulate_all(some) for some in stage.split(256)] for stage in x]
    streams = np.array(list(target.streams))[target.values["stream"]]
    for name in names:
        quantiles = _quantiles(*(torch.cat([part[name] for part in stage]) for stage in runs))
        array = xr.DataArray(quantiles, target.table.coords, ("stage", "level", "row"))
        observed, own = np.full((2, array.sizes["row"]), np.nan), streams == name
        observed[:, target.values["row"][own]] = cost.observed[own], np.sqrt(cost.stated[own])
        array.attrs["units"] = target.streams.get(name, "")
        yield name, array, xr.DataArray(observed[0], dims="row"), xr.DataArray(observed[1], dims="row")


def _quantiles(*stages: Tensor) -> Floats:
    """From (draws, columns) at each stage to (stages, levels, columns). A draw with no value is left out."""
    found = []
    for draws in stages:
        ordered = np.sort(draws.T.nan_to_num(torch.nan, torch.nan, torch.nan).contiguous().cpu().numpy())
        places = np.outer(np.count_nonzero(~np.isnan(ordered), axis=1) - 1, LEVELS).clip(min=0)
        found.append(np.take_along_axis(ordered, places.round().astype(int), axis=1).T)
    return np.stack(found)


def _scalar(values: np.ndarray, dims: Sequence[Hashable] = ()) -> xr.DataArray:
    return xr.DataArray(values[..., 0], dims=dims)


def _with_observed(array: xr.DataArray, name: str, value: xr.DataArray, sd: xr.DataArray) -> xr.DataArray:
    """A scalar's observation is among its attributes, and a series' or a map's among its coordinates."""
    if value.isnull().all():
        return array
    if not value.ndim:
        return array.assign_attrs(observed=value.item(), observed_sd=sd.item())
    key = observed_coordinate(name)
    return array.assign_coords({key: value.variable, f"{key}_sd": sd.variable})
