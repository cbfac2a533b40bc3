"""Failure analysis: which runs failed, blew up or collapsed, the thresholds that explain it, and a forecast."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

from emulators.core.types import Floats, Mask
from emulators.data.categories import category_coords, points_table, recorded_categories, word
from emulators.data.checks import check_with_fields
from emulators.data.ensemble import STATUSES, Ensemble, first_with_same_inputs
from emulators.data.io.table import Source
from emulators.data.names import Names
from emulators.data.periods import Periods
from emulators.data.reading import Rows, Unchecked, as_matrix, read_unchecked
from emulators.data.space import Parameter, Space, SpaceLike, as_space
from emulators.design.failure_model import FailureModel, FailureRule, cross_validated, find_rules, fit_failures, meets
from emulators.errors import DataError, EmulatorError, check_count, counted, listing, warn

MOST_RUNS = 20_000
_STATE = {"weights": ("input", "edge"), "bias": ("edge",), "causes": ("edge", "cause"), "logs": ("input",)}


def failure_analysis(
    source: Source | Sequence[Source],
    inputs: Names | Space | None = None,
    outputs: Names | None = None,
    space: SpaceLike | None = None,
    *,
    collapsed: str | None = None,
    where: str | None = None,
    key: str | None = None,
    keep_extremes: bool = False,
    periods: Periods | None = None,
    first_run: int | None = None,
    folds: int = 5,
    seed: int = 0,
) -> xr.Dataset:
    """Each run's `status`, the rules that explain the bad ones, and a cross-validated model of their probability.

    Args:
        source, outputs, space, where, key, keep_extremes, periods, first_run: As in `read`, which gives each status.
        inputs: As in `read`; or a `Space`, in the place of `space`.
        collapsed: A condition met by runs that finished but are of no use, such as `"npp < 1"`.
        folds: For the cross-validation of the model.
        seed: For those folds.

    Returns:
        Over member: `status`, the model's `probability` and `held_out_probability` of a bad run, and `in_rule`.
        Over rule, which is each one's condition in words: how many runs it `covers`, how many bad ones it `explains`,
        and how many it `adds` to earlier rules; with its limits `above` and `below` over (rule, input), and `outcomes`
        over (rule, outcome). Also `count` over outcome; `points` over (member, input); `separation` over input, the
        Kolmogorov–Smirnov distance between bad runs and sound ones; the held-out `auc`, `brier`, `skill` and
        `accuracy`; and the `model_` variables that `failure_probability` reads. Each category is an input of 0 or 1,
        such as `scheme=medlyn`.

    Raises:
        DataError: If `read` would refuse the source; it is an `Ensemble`, which has lost its failed runs; or it has
            more than 20,000 runs, or none with all its inputs.
        EmulatorError: If `folds` is below 2.

    Example:
        >>> runs = pd.DataFrame({"a": np.arange(100.0), "y": np.r_[np.arange(80.0), [np.nan] * 20]})
        >>> found = em.failure_analysis(runs, ["a"], ["y"])
        >>> found["rule"].item(), found["explains"].item()
        ('a > 79.5', 20)
    """
    if isinstance(source, Ensemble):
        raise DataError("An Ensemble has already lost its failed runs. Give failure_analysis what you gave to read.")
    inputs, space = (None, inputs) if isinstance(inputs, Space) else (inputs, space)
    space = None if space is None else as_space(space)
    folds, seed = check_count("folds", folds, 2), check_count("seed", seed, 0)
    runs = read_unchecked(
        source, inputs, outputs, space, key, where, periods=periods, collapsed=collapsed, first_run=first_run
    )
    if len(runs.x) > MOST_RUNS:
        raise DataError(f"Failure analysis takes up to {MOST_RUNS:,} runs, not {len(runs.x):,}. Choose some by where=.")
    status, usable = _statuses(runs, keep_extremes)
    members, x, status = runs.members[usable].tolist(), runs.x[usable], status[usable]
    space, x, coded = _with_indicators(runs.space_of(x, space), x)
    bad = status != "sound"
    rules = find_rules(x, bad)
    model = fit_failures(space, x, bad, rules)
    held_out = cross_validated(space, x, bad, folds, seed)
    variables = {
        "status": ("member", np.array(status, dtype=str)),
        "points": (("member", "input"), x),
        "probability": ("member", model.probability(torch.tensor(x)).numpy()),
        "held_out_probability": ("member", held_out),
        "count": ("outcome", [int((status == outcome).sum()) for outcome in STATUSES]),
        "separation": ("input", _separation(x, bad)),
        **_rule_variables(rules, space, x, status, coded),
        **_scores(held_out, bad),
        **{f"model_{name}": (dims, np.array(getattr(model, name), float, order="C")) for name, dims in _STATE.items()},
    }
    about = {"lower": space.lower, "upper": space.upper, "default": space.defaults, "scale": [p.scale for p in space]}
    coords = {name: ("input", values) for name, values in about.items()}
    labels = {"member": np.array(members, dtype=str), "input": space.names, "outcome": list(STATUSES)}
    return xr.Dataset(
        variables, labels | coords | coded, {"section": "failures", "folds": folds, "collapsed": collapsed or ""}
    )


def failure_probability(analysis: xr.Dataset, rows: Rows) -> xr.DataArray:
    """The probability that a run fails, blows up or collapses.

    Args:
        analysis: The result of `failure_analysis`, even if it was saved and read back.
        rows: As `Emulator.predict` takes them.

    Returns:
        The probability over `row`.

    Raises:
        DataError: If the rows lack an input.
        EmulatorError: If `analysis` is not such a result.

    Example:
        >>> runs = pd.DataFrame({"a": np.arange(100.0), "y": np.r_[np.arange(80.0), [np.nan] * 20]})
        >>> em.failure_probability(em.failure_analysis(runs, ["a"], ["y"]), {"a": [10, 95]}).round(1).values.tolist()
        [0.0, 1.0]
    """
    if not isinstance(analysis, xr.Dataset) or "model_weights" not in analysis:
        raise EmulatorError("failure_probability takes the result of failure_analysis first, and then the rows.")
    points = _points(analysis)
    space = Space.spanning(
        points[points.dims[1]].to_numpy().tolist(), points.to_numpy(), {}, recorded_categories(points)
    )
    x, index = as_matrix(rows, space)
    model = FailureModel.of(analysis, space)
    return xr.DataArray(model.probability(torch.tensor(x)).numpy(), {"row": index.to_numpy()}, "row", "probability")


def analysed_runs(analysis: xr.Dataset, space: Space) -> pd.DataFrame:
    """The parameters of its runs, but for those of a category that `space` lacks."""
    table = points_table(_points(analysis))
    for name, own in space.categories.items():
        table = table[table[name].map(word).isin(own)]
    return table


def _points(analysis: xr.Dataset) -> xr.DataArray:
    return analysis.get("parameter_values", analysis["points"])


def _with_indicators(space: Space, x: Floats) -> tuple[Space, Floats, dict[str, Any]]:
    """With a switch such as `scheme=medlyn` for each category; and the coordinates that lead back from those."""
    if not space.categories:
        return space, x, {}
    owners = [space[space.names[i]] for i in space.one_hot.owners]
    marks = [own.categories[code] if code >= 0 else "" for own, code in zip(owners, space.one_hot.codes, strict=True)]
    pairs = zip(owners, marks, strict=True)
    wide = Space(Parameter(f"{own.name}={text}", 0, 1, scale="switch") if text else own for own, text in pairs)
    coords = {
        "parameter": space.names,
        "parameter_values": (("member", "parameter"), x),
        "owner": ("input", [own.name for own in owners]),
        "marks": ("input", marks),
    }
    return wide, space.one_hot(x), coords | category_coords(space.categories, space.names, "parameter")


def _statuses(runs: Unchecked, keep_extremes: bool) -> tuple[np.ndarray, Mask]:
    """Each row's status, by the checks of `read`; and which rows are distinct runs with all their inputs."""
    status, y, *_ = check_with_fields(
        runs.members.tolist(), runs.inputs, runs.outputs, runs.x, runs.y, keep_extremes, runs.fields, runs.collapsed
    )
    first = first_with_same_inputs(runs.x)
    copy = (first != np.arange(len(y))) & ((y == y[first]) | np.isnan(y) & np.isnan(y[first])).all(axis=1)
    usable = (status != "") & ~copy
    if not usable.any():
        raise DataError(f"There is no run with all its inputs in {runs.source}.")
    if not usable.all():
        warn(
            f"The failure analysis left out {counted(int((~usable).sum()), 'row')} with a missing input, or that "
            f"only repeat or sum up others: {listing(runs.members[~usable])}."
        )
    return status, usable


def _rule_variables(
    rules: list[FailureRule], space: Space, x: Floats, status: np.ndarray, coded: dict[str, Any]
) -> dict[str, tuple]:
    """A rule holds where each input is above its `above` and at most its `below`. NaN sets no limit."""
    inside = np.array([meets(rule, x) for rule in rules], dtype=bool).reshape(len(rules), len(x))
    limits = np.full((2, len(rules), len(space)), np.nan)
    for i, rule in enumerate(rules):
        for column, above, threshold in rule:
            limits[int(above), i, column] = (np.fmax if above else np.fmin)(limits[int(above), i, column], threshold)
    names, marks = (coded["owner"][1], coded["marks"][1]) if coded else (space.names, [""] * len(space))
    bad, first = status != "sound", inside & (inside.cumsum(axis=0) == 1)
    return {
        "rule": ("rule", np.array([_in_words(rule, names, marks) for rule in rules], dtype=str)),
        "below": (("rule", "input"), limits[0]),
        "above": (("rule", "input"), limits[1]),
        "covers": ("rule", inside.sum(axis=1)),
        "explains": ("rule", (inside & bad).sum(axis=1)),
        "adds": ("rule", (first & bad).sum(axis=1)),
        "outcomes": (("rule", "outcome"), inside.astype(int) @ (status[:, None] == np.array(STATUSES))),
        "in_rule": ("member", inside.any(axis=0)),
    }


def _in_words(rule: FailureRule, names: list[str], marks: list[str]) -> str:
    """In the form that `where` takes."""
    quoted = [name if name.isidentifier() else f"`{name}`" for name in names]
    return " and ".join(
        f"{quoted[column]} {'==' if above else '!='} {marks[column]!r}"
        if marks[column]
        else f"{quoted[column]} {'>' if above else '<='} {value!r}"
        for column, above, value in rule
    )


def _separation(x: Floats, bad: Mask) -> Floats:
    """For each input, the Kolmogorov–Smirnov distance between its values in bad runs and in sound ones."""
    from scipy.stats import ks_2samp

    if bad.all() or not bad.any():
        return np.zeros(x.shape[1])
    with np.errstate(all="ignore"):
        return ks_2samp(x[bad], x[~bad], method="asymp").statistic


def _scores(probability: Floats, bad: Mask) -> dict[str, float]:
    """`skill` is the share by which the Brier score beats that of one probability for all runs."""
    from scipy.stats import mannwhitneyu

    if np.isnan(probability).any():
        return dict.fromkeys(("auc", "brier", "skill", "accuracy"), np.nan)
    brier, pairs = np.mean((probability - bad) ** 2), bad.sum() * (~bad).sum()
    return {
        "auc": mannwhitneyu(probability[bad], probability[~bad], method="asymptotic").statistic / pairs,
        "brier": brier,
        "skill": 1 - brier / bad.var(),
        "accuracy": np.mean((probability > 0.5) == bad),
    }
