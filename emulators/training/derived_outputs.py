"""Derived outputs: weighted sums of an emulator's outputs or cells, with variances from its held-out errors."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import compress

import numpy as np
import torch
import xarray as xr

from emulators.core.types import Floats
from emulators.data.fields import Layout
from emulators.data.held_out import HeldOutErrors
from emulators.data.io.table import tidy
from emulators.data.sums import Definitions, WeightedSum, read_sums
from emulators.emulator import Emulator, Validations
from emulators.errors import DataError, check_type, listing, warn
from emulators.models.principal_components import fill_gaps
from emulators.validation.bands import derived_sd
from emulators.validation.cross_validation import held_out_errors
from emulators.validation.error_model import OUTLYING
from emulators.validation.scores import CHANGE_SCORES, score

FEWEST_RUNS = 3
LEAST_R2 = 0.2
ENOUGH_WHOLE_RUNS = 30
"""With this many held-out runs that have every part of a sum, those with gaps are left out of its variance."""
MOST_FILLED = 0.25
"""The share of a run's parts, by their sds, whose errors may be guessed from the others."""


def derive(emulator: Emulator, definitions: Definitions | None) -> Emulator:
    """Add weighted sums of outputs or cells, such as a regional mean or an anomaly, as further scalar outputs.

    A sum's variance is set by its own held-out errors, so errors that its parts share add up or cancel in it.

    Args:
        emulator: It is left as it is, but shares its model with the result. So move it with `to` first.
        definitions: By name, each sum's terms by output, and optionally its `units`. A scalar's term is a number.
            A field's is a DataArray of weights; a mapping with `mean` or `sum`, and optionally `weights`, `mask`,
            `equals` and `factor`; or a list of these. So `{"tropics": {"gpp": {"mean": {"lat": [-23, 23]}}}}` is
            a regional mean. docs/derived.md has the forms.

    Returns:
        A new emulator, whose outputs, training runs, held-out errors and scores end with the sums.

    Raises:
        DataError: If a name is taken; or a term names an output that is unknown or was not fitted, or is not of a
            form that suits it.

    Example:
        >>> emulator = em.from_function(lambda x: torch.hstack([x, 3 * x]), {"a": (0, 1)}, ["past", "future"])
        >>> emulator = em.derive(emulator, {"change": {"future": 1, "past": -1}})
        >>> emulator.predict({"a": [0.5]}).mean["change"].item()
        1.0
    """
    check_type("emulator", emulator, Emulator)
    for definition in definitions.values() if isinstance(definitions, Mapping) else ():
        if isinstance(definition, Mapping):  # Refuses an output that could not be fitted, with the reason.
            emulator.positions([name for name in map(tidy, definition) if name in emulator.failures])
    sums = read_sums(definitions, emulator.layout, emulator.units, emulator.derived)
    if taken := [name for name in sums if name in emulator.inputs or name in emulator.failures]:
        raise DataError(f"Derived output {taken[0]!r}: That name is taken. Choose another.")
    if not sums or (errors := held_out_errors(emulator)) is None:
        return emulator.with_sums(sums)
    columns = []
    for name, total in sums.items():
        factor, found = _held_out(name, total, errors, emulator.layout)
        sums[name] = replace(total, factor=factor)
        columns.append(found)
    true, error, sd = np.stack(columns, axis=-1)
    shown = errors.real if errors.real.any() else ~errors.real
    members, units = list(compress(errors.members, shown)), [total.units for total in sums.values()]
    own = score(true[shown], (true - error)[shown], sd[shown], members, list(sums), units)
    own.attrs["label"] = errors.label
    if poor := own["output"].to_numpy()[(own["r2"] < LEAST_R2) & ~own["constant"]].tolist():
        warn(
            f"The emulator explains little of {listing(poor)} in held-out runs (R² below {LEAST_R2}). A small "
            "difference of large parts is better emulated as an output of its own, or with more components."
        )
    results = {
        # Scores by lead time keep no runs to add up.
        method: _with_scores(result, sums, emulator, own) if "member" in result.dims else result
        for method, result in emulator.validation.items()
    }
    return replace(emulator.with_sums(sums), held_out=errors.beside(true, error, sd), validation=Validations(results))


def _held_out(name: str, definition: WeightedSum, errors: HeldOutErrors, layout: Layout) -> tuple[float, Floats]:
    """A sum's variance factor; and its true values, errors and predicted sds in the held-out runs, as (3, runs)."""
    columns, weights = definition.on(layout)
    error, sd = (part * weights for part in errors.at(columns))
    # Some models predict nothing for a run that lacks the output.
    sd = np.abs(np.where(np.isnan(sd), np.fmax.reduce(np.abs(sd), axis=0), sd))
    independent = (sd**2).sum(axis=1)
    total, unexplained = _total_error(error, sd)
    known = np.isfinite(total + independent) & (independent > 0)
    if len(columns) == 1 or not independent.any():
        factor = 1.0
    elif (count := int(known.sum())) < FEWEST_RUNS:
        warn(f"Too few held-out runs have the parts of {name}, so its sd allows for errors that all go together.")
        factor = float(len(columns))  # The Cauchy-Schwarz bound.
    else:
        # Student's t, as a mean square of few errors can be small by chance.
        from scipy import stats  # It takes 60 MB, which a prediction can do without.

        allowance = (stats.t.ppf(0.975, count) / stats.norm.ppf(0.975)) ** 2
        # A freed emulator's PFTs err together in its real runs and apart in its synthetic ones. The larger counts.
        kinds = [runs for runs in (known & errors.real, known & ~errors.real) if runs.any()]
        factor = float(allowance * max(np.mean((total**2 + unexplained)[runs] / independent[runs]) for runs in kinds))
    return factor, np.stack([errors.true[:, columns] @ weights, total, np.sqrt(factor * independent)])


def _total_error(error: Floats, sd: Floats) -> tuple[Floats, Floats]:
    """Each run's summed error, from its parts' (runs, parts); and the variance that filling its gaps leaves unknown."""
    gaps, total, unexplained = np.isnan(error), error.sum(axis=1), np.zeros(len(error))
    usable = (sd * gaps).sum(axis=1) <= MOST_FILLED * sd.sum(axis=1)
    if (~gaps.any(axis=1)).sum() >= ENOUGH_WHOLE_RUNS or not gaps[usable].any():
        return total, unexplained
    error, sd, gaps = error[usable], sd[usable], gaps[usable]
    z = torch.from_numpy(error / np.where(sd > 0, sd, 1)).clamp(-OUTLYING, OUTLYING)
    guess = fill_gaps(z, z.new_ones(z.shape[1])).numpy() * sd
    total[usable] = np.where(gaps, guess, error).sum(axis=1)
    unexplained[usable] = ((sd**2 - guess**2) * gaps).sum(axis=1).clip(min=0)
    return total, unexplained


def _with_scores(
    result: xr.Dataset, sums: Mapping[str, WeightedSum], emulator: Emulator, own: xr.Dataset
) -> xr.Dataset:
    """A validation result with a row for each sum that it can score. `own` has the scores of the held-out errors.

    A result keeps every run's scalars, but not its cells. So sums of cells are only in that of the held-out errors.
    """
    scalars = [name for name in result["output"].to_numpy().tolist() if name not in emulator.fields]
    if result.attrs["label"] != own.attrs["label"] or not result.get_index("member").equals(own.get_index("member")):
        if not (sums := {name: total for name, total in sums.items() if total.weights.keys() <= set(scalars)}):
            return result
        true, mean, sd = (result[key].sel(output=scalars).to_numpy() for key in ("true", "predicted", "sd"))
        columns = []
        for total in sums.values():
            at, weights = total.on(Layout(scalars, {}))
            variance = total.factor * sd[:, at] ** 2 @ weights**2
            columns.append([true[:, at] @ weights, mean[:, at] @ weights, variance**0.5])
        true, mean, sd = np.stack(columns, axis=-1)
        if emulator.state:  # These are scores of rollouts, whose bands have a rule of their own.
            parts = result["sd"].reindex(output=emulator.underived.outputs).fillna(0).to_numpy()
            sd = derived_sd(emulator.with_sums(sums), torch.tensor(parts)).numpy()[:, -len(sums) :]
        own = score(true, mean, sd, list(result["member"].values), list(sums), [total.units for total in sums.values()])
    rows = [key for key, variable in result.variables.items() if "output" in variable.dims]
    rest = result.drop_dims("output")
    own = own.assign({key: xr.full_like(own["r2"], np.nan) for key in CHANGE_SCORES})  # A sum is no series.
    joined = {key: xr.Variable.concat([result[key].variable, own[key].variable], "output") for key in rows}
    return rest.assign_coords({key: joined.pop(key) for key in rows if key in result.coords}).assign(joined)
