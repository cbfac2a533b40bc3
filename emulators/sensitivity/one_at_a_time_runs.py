"""Ranking parameters straight from one-at-a-time runs, with no emulator."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr

from emulators.core.types import Floats, Ints
from emulators.data.ensemble import Ensemble
from emulators.data.names import Names, select
from emulators.data.space import Space
from emulators.design.allowed_region import standard_point
from emulators.errors import DataError, check_type, listing, warn


def rank_one_at_a_time(data: Ensemble, outputs: Names | None = None) -> xr.Dataset:
    """Rank the parameters by a one-at-a-time ensemble, in which each run moves one of them from its default.

    A parameter's effect is the range of an output over its runs and the default run. For a field it is the root mean
    square of the cells' ranges, by the field's weights. It shows no interaction, and holds only near the defaults.

    Args:
        data: The runs, in any order, as of `make_design(space, method="one_at_a_time")`. A run that `read` left out
            as a blow-up counts here, since one parameter may well dwarf the rest.
        outputs: Names or patterns. By default, all.

    Returns:
        A Dataset over (output, input), with the leading input first. It has `effect`, in the output's units; `rank`,
        from 1; and `low` and `high`, the changes from the default run at the parameter's least and greatest values,
        which for a field are those of its weighted mean. Over `input` are `runs`, how many it has; and `score`, the
        mean over the outputs of its effect as a share of the largest. A parameter with no sound run has NaN.

    Raises:
        DataError: If a run moves more than one parameter.

    Example:
        >>> design = em.make_design({"a": (0, 1), "b": (0, 1)}, method="one_at_a_time")
        >>> ranking = em.rank_one_at_a_time(em.read(design.eval("y = a - 3 * b"), ["a", "b"], ["y"]))
        >>> ranking["effect"].sel(output="y").to_series().to_dict()
        {'b': 3.0, 'a': 1.0}
    """
    names = select(outputs or "*", check_type("data", data, Ensemble).outputs, "output")
    x, y, members = data.x, data.y, data.members
    if others := data.others:
        x, y, members = np.vstack([x, others.x]), np.vstack([y, others.y]), [*members, *others.members]
    y = np.where(np.isfinite(y), y, np.nan)
    default = np.array([_usual(column) for column in x.T])
    equations = [row for row in data.space.linear_constraints if row.sign == "=="]
    weights = np.array([[row.weights.get(name, 0) for name in data.inputs] for row in equations])
    if equations:
        summed = weights.any(axis=0)
        default[summed] = _default_run(x, members, data.space)[summed]
    moved = ~np.isclose(x, default, rtol=1e-9, atol=0)
    several = moved.sum(axis=1) > 1
    for terms in weights:
        # The others make up for the term that moves most. Of just two, neither can be told from the other.
        changes, within = abs((x - default) * terms), ~moved[:, terms == 0].any(axis=1)
        moved[within] &= (changes >= (1 - 1e-6) * changes.max(axis=1, keepdims=True))[within]
        several &= ~within
    if several.any():
        raise DataError(
            f"These are not one-at-a-time runs: {members[several.argmax()]} moves "
            f"{listing(np.array(data.inputs)[moved[several.argmax()]], 4)}. For any other design, use importance. "
            "If those are fractions of a whole, give the space with that constraint."
        )
    standard = np.flatnonzero(~moved.any(axis=1) & ~np.isnan(y).all(axis=1))[:1]
    runs = [np.flatnonzero(column & ~np.isnan(y).all(axis=1)) for column in moved.T]
    found = np.full((3, len(names), len(data.inputs)), np.nan)
    for i, name in enumerate(names):
        values = y[:, data.layout.slices[name]]
        areas = data.fields[name].weights if name in data.fields else np.ones(1)
        for j, own in enumerate(runs):
            found[:, i, j] = _measures(values, areas, own, standard, x[:, j] - default[j])
    found[1:, :, [bool(parameter.categories) for parameter in data.space]] = np.nan  # They have no low or high.
    if lacking := [
        name for name, own, column in zip(data.inputs, runs, moved.T, strict=True) if len(own) < column.sum()
    ]:
        warn(f"A run of {listing(lacking)} failed, so its effect may be larger than it seems.")
    effect = pd.DataFrame(found[0], names, data.inputs)
    score = effect.div(effect.max(axis=1), axis=0).mean()
    dims = ("output", "input")
    result = xr.Dataset(
        {
            **{key: (dims, values) for key, values in zip(("effect", "low", "high"), found, strict=True)},
            "rank": (dims, effect.rank(axis=1, ascending=False, method="min").to_numpy()),
            "runs": ("input", list(map(len, runs))),
            "score": ("input", score.to_numpy()),
        },
        {"output": names, "input": data.inputs, "units": ("output", [data.units.get(name, "") for name in names])},
    )
    return result.isel(input=np.argsort(-score.fillna(-1).to_numpy(), kind="stable"))


def _default_run(x: Floats, members: Sequence[str], space: Space) -> Floats:
    """For fractions of a whole, which move together, so that no value need be the usual one."""
    return x[list(members).index("default")] if "default" in members else standard_point(space, space.defaults)


def _usual(column: Floats) -> float:
    """The value that most runs give a parameter. A lone parameter has no such value, and its middle one serves."""
    values, counts = np.unique(column, return_counts=True)
    most = values[counts == counts.max()]
    return float(most[(len(most) - 1) // 2])


def _measures(values: Floats, weights: Floats, own: Ints, standard: Ints, moves: Floats) -> list[float]:
    """One parameter's effect on one output (runs, cells), and the changes at its lowest and its highest."""

    def mean(cells: Floats) -> float:
        known = ~np.isnan(cells)
        return float(np.average(cells[known], weights=weights[known])) if weights[known].any() else np.nan

    if not len(own):
        return [np.nan] * 3
    compared = values[np.r_[own, standard]]
    spread = np.fmax.reduce(compared) - np.fmin.reduce(compared)
    effect = np.sqrt(mean(np.where((~np.isnan(compared)).sum(axis=0) > 1, spread, np.nan) ** 2))
    ends = ((own[moves[own].argmin()], -1), (own[moves[own].argmax()], 1))
    changes = [
        mean(values[run] - values[standard[0]]) if len(standard) and moves[run] * sign > 0 else np.nan
        for run, sign in ends
    ]
    return [effect, *changes]
