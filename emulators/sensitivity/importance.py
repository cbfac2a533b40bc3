"""Feature importance: by several methods with their consensus, its convergence, and permutation importance."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import xarray as xr

from emulators.core.devices import Device, resolve_device
from emulators.data.ensemble import Ensemble
from emulators.data.fields import Layout
from emulators.data.folds import order_by_inputs, spread_sample
from emulators.emulator import Emulator
from emulators.errors import (
    DataError,
    EmulatorError,
    check_choice,
    check_count,
    check_number,
    check_type,
    counted,
    listing,
    optional,
    warn,
)
from emulators.models import MODELS
from emulators.models.gp import GP, MAX_RUNS
from emulators.models.scaling import standardise
from emulators.sensitivity import estimators
from emulators.sensitivity.estimators import FEWEST_RUNS, PAPER, Measures, Method, TrainTestSplit, as_shares
from emulators.sensitivity.sobol import FEWEST, MOST
from emulators.training.tuning import MOST_TRIALS, TRIALS
from emulators.validation.cross_validation import refits, unseen_runs

LEAST_MISFIT = 0.05
"""Added to each method's unexplained share, so that small differences between good fits decide nothing."""
MOST_VALUES = 5e8
TUNED_COLUMNS = 8
TUNING_FOLDS = 3
SCORES = ("r2", "p_value", "mse", "mae")

SIZES = (0.125, 0.25, 0.75)
"""Shares of the ensemble."""
GOOD_FIT = 0.7
MOST_OF = 0.9
"""The share of the outputs that must have enough runs."""

FOLDS = 5
"""In which `permutation_importance` refits an emulator."""

# Not "method", which xarray's `sel` takes for an option of its own.
_BY_ESTIMATOR, _BY_INPUT, _BY_BOTH = ("estimator",), ("input",), ("estimator", "input")
KINDS = {
    "importance": (_BY_BOTH, "share of the importance"),
    "permutation": (_BY_BOTH, "share of the rise in held-out error when an input is shuffled"),
    "rise": (_BY_BOTH, "rise in held-out mean squared error, as a share of the variance"),
    "r2": (_BY_ESTIMATOR, "held-out coefficient of determination"),
    "p_value": (_BY_ESTIMATOR, "chance of so high a correlation with unrelated held-out values"),
    "mse": (_BY_ESTIMATOR, "held-out mean squared error"),
    "mae": (_BY_ESTIMATOR, "held-out mean absolute error"),
    "weight": (_BY_ESTIMATOR, "weight in the consensus"),
    "change": (_BY_ESTIMATOR, "greatest change in a share of the variance, from half the runs to all"),
    "consensus": (_BY_INPUT, "weighted mean share of the variance"),
    "disagreement": (_BY_INPUT, "weighted standard deviation of the methods' shares"),
    "rank": (_BY_INPUT, "rank by consensus"),
    "first": (_BY_INPUT, "first-order Sobol index"),
    "total": (_BY_INPUT, "total Sobol index"),
    "second": (("input", "other_input"), "second-order Sobol index"),
    "constant": ((), "whether the output is the same in all runs"),
    "enough": ((), "whether there are enough runs"),
}
_DIMS = ("estimator", "input", "other_input", "runs")


def importance(
    data: Ensemble,
    methods: str | Sequence[str] | None = None,
    *,
    folds: int | None = None,
    settings: Mapping[str, Mapping[str, Any]] | None = None,
    tune: bool | int = 0,
    permutation: bool = False,
    samples: int | None = None,
    second_order: bool = True,
    device: Device = "auto",
    workers: int | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """Feature importance: fit each method to each output, and to each cell of a field, and take its own measure.

    Args:
        data: What `read`, `collect` or `read_ampsit` returned.
        methods: Names of models. By default the seven of Di Santo et al.
        folds: Hold out each of this many folds in turn, and average. By default, 70 % train and 30 % test.
        settings: Each method's own, by its name.
        tune: How many settings of each method to try, by cross-validation within the training runs. True is 20.
        permutation: Also each method's permutation importance on the held-out runs.
        samples: Base rows for Sobol indices. By default they double from 2,048, as those of `sobol` do.
        second_order: Also the indices of pairs.
        device: For the GP and the nets.
        workers: Processes. By default a large job takes as many as torch has threads.
        seed: For the split, and for the methods that draw random numbers.

    Returns:
        A Dataset with, for each output NAME, shares that sum to 1 over (estimator, input), where `estimator` names the
        methods. Beside it are `NAME.r2`, `.p_value`, `.mse`, `.mae` and `.weight` over `estimator`; `NAME.consensus`,
        `.disagreement` and `.rank` over `input`; `NAME.constant`; the GP's `NAME.first`, `.total` and `.second`; and
        if asked for, `NAME.permutation`. A field's own dimensions come last in each.

    Raises:
        DataError: If `data` is not an `Ensemble`, or has fewer than 10 distinct runs.
        EmulatorError: If a method or a setting is unknown, `tune` is given with `folds`, or the result is too large.

    Example:
        >>> runs = em.latin_hypercube({"a": (0, 1), "b": (0, 1)}, 40)
        >>> data = em.read(runs.assign(y=runs["a"] + 2 * runs["b"]), ["a", "b"], ["y"], {"a": (0, 1), "b": (0, 1)})
        >>> em.importance(data, "bayesian_ridge")["y"].sel(estimator="bayesian_ridge").round(2).values.tolist()
        [0.2, 0.8]
    """
    chosen = choose(data, methods, settings, samples, second_order, device, seed)
    budget = check_options(folds, tune, permutation, workers)
    parts = estimators.splits(data, folds, seed)
    if budget:
        chosen = [_tuned(method, data, parts[0].train, budget) for method in chosen]
    (found,) = estimators.run_trials(data, chosen, [parts], permutation, workers)
    arrays = _gathered(chosen, found)
    flat = _constant(data.y)
    unscored = ~flat & np.isnan(arrays["r2"]).all(axis=0) & np.isfinite(arrays["importance"]).any(axis=(0, 1))
    if unscored.any():
        warn(
            f"There is no R² or consensus for {counted(int(unscored.sum()), 'output')}, such as "
            f"{data.layout.names[unscored.argmax()]}, as only the training runs differ. folds=5 tests every run."
        )
    about: dict[str, Any] = {"runs": len(data), "test_runs": sum(len(part.test) for part in parts), "folds": folds or 0}
    if indexed := {method.name: own for method, own in zip(chosen, found, strict=True) if "total" in own}:
        name = "gp" if "gp" in indexed else next(iter(indexed))
        arrays |= {kind: indexed[name][kind] for kind in ("first", "total", "second") if kind in indexed[name]}
        about |= {"sobol_method": name, "samples": int(indexed[name]["base_rows"].max())}
    about["settings"] = json.dumps({method.name: method.settings for method in chosen}, default=float)
    coords = {"estimator": [method.name for method in chosen], "input": data.inputs}
    return _labelled(data.layout, data.units, arrays | {"constant": flat}, coords, **about)


def convergence(
    data: Ensemble,
    methods: str | Sequence[str] | None = None,
    sizes: Sequence[int] | None = None,
    *,
    tolerance: float = 0.05,
    settings: Mapping[str, Mapping[str, Any]] | None = None,
    samples: int | None = None,
    device: Device = "auto",
    workers: int | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """Convergence of feature importance with the number of runs: `importance` as smaller ensembles would give it.

    Each trains on 70 % of its size, and all are scored on the same test runs. As half the runs are a part of the
    whole, their difference is about the whole's own error. The consensus is no guide here, as single trees go on
    moving long after the answer is known.

    Args:
        data: What `read`, `collect` or `read_ampsit` returned.
        methods: Names of models, as for `importance`.
        sizes: Numbers of runs, to which half and all are added. By default an eighth, a quarter and three quarters.
        tolerance: An output has enough runs if its best method reaches an R² of 0.7, and moves by at most this.
        settings, samples, device, workers, seed: As for `importance`.

    Returns:
        A Dataset with the shares, scores and consensus of `importance` over a first dimension `runs`. `NAME.change`,
        over `estimator`, is the most that any share of the variance moves from half the runs to all, and `NAME.enough`
        says whether the output has enough runs. `attrs["verdict"]` has it all in words.

    Raises:
        DataError: If `data` is not an `Ensemble`, or has fewer than 19 runs.
        EmulatorError: If a method or a setting is unknown, or a size is below 10 or above the number of runs.

    Example:
        >>> runs = em.latin_hypercube({"a": (0, 1), "b": (0, 1)}, 40)
        >>> data = em.read(runs.assign(y=runs["a"] + 2 * runs["b"]), ["a", "b"], ["y"])
        >>> result = em.convergence(data, "bayesian_ridge")
        >>> result["runs"].values.tolist(), result["y.enough"].item()
        ([10, 20, 30, 40], True)
    """
    chosen = choose(data, methods, settings, samples, False, device, seed)
    check_number("tolerance", tolerance, 1e-6, 1)
    runs, half = len(data), (len(data) + 1) // 2
    if half < FEWEST_RUNS:
        raise DataError(f"Convergence needs at least {2 * FEWEST_RUNS} runs, so that half of them can be fitted.")
    given = [max(FEWEST_RUNS, round(share * runs)) for share in SIZES] if sizes is None else np.ravel(sizes).tolist()
    sizes = sorted({half, runs, *(check_count("Each size", size, FEWEST_RUNS, runs) for size in given)})
    ((train, test),) = estimators.splits(data, None, seed)
    plans = [[TrainTestSplit(train[: round(len(train) * size / runs)], test)] for size in sizes]
    each = [_gathered(chosen, found) for found in estimators.run_trials(data, chosen, plans, False, workers)]
    arrays = {kind: np.stack([measures[kind] for measures in each]) for kind in each[0]}

    names = [method.name for method in chosen]
    flat = _constant(data.y)
    before, after = (_of_variance(names, arrays["importance"][i]) for i in (sizes.index(half), -1))
    change = np.abs(after - before).max(axis=1)
    r2 = np.nan_to_num(each[-1]["r2"], nan=-np.inf)
    moved = change[r2.argmax(axis=0), np.arange(len(flat))]
    fits = r2.max(axis=0) >= GOOD_FIT
    enough = flat | (fits & (moved <= tolerance))
    passed = bool(flat.all() or enough[~flat].mean() >= MOST_OF)
    verdict = _verdict(passed, runs, fits[~flat], moved[~flat], tolerance)
    moving = change[:, enough & ~flat] > tolerance
    if slow := [name for name, own in zip(names, moving, strict=True) if 2 * own.sum() > len(own)]:
        verdict += f" Even where there are enough, the shares by {listing(slow, len(slow))} were mostly still moving."
    arrays |= {"change": change, "constant": flat, "enough": enough}
    about = {"verdict": verdict, "enough": int(passed), "tolerance": tolerance, "test_runs": len(test)}
    coords: dict[str, Sequence[Any]] = {"runs": sizes, "estimator": names, "input": data.inputs}
    return _labelled(data.layout, data.units, arrays, coords, **about)


def permutation_importance(
    emulator: Emulator, data: Ensemble | None = None, *, repeats: int = 10, seed: int = 0
) -> xr.Dataset:
    """Permutation importance: the rise in squared error on held-out runs when one input at a time is shuffled.

    Args:
        emulator: Any emulator, or with `data` a wrapped function.
        data: Runs that it has not seen. Without them it is refitted in five folds, as its own runs would flatter it.
        repeats: How often each input is shuffled.
        seed: For the folds and the shuffles.

    Returns:
        A Dataset laid out as that of `importance`, with one estimator: for each output NAME, shares over
        (estimator, input), and its scores. `NAME.rise` is the rise as a share of the output's variance. For a perfect
        emulator of independent inputs, that is twice the total Sobol index.

    Raises:
        DataError: If fewer than two runs are held out.
        EmulatorError: If there is no `data`, and the emulator holds no runs to be refitted on.

    Example:
        >>> model = em.from_function(lambda x: x[:, 0], {"a": (0, 1), "b": (0, 1)})
        >>> runs = em.latin_hypercube(model.space, 20)
        >>> data = em.read(runs.assign(y=runs["a"]), ["a", "b"], ["y"])
        >>> em.permutation_importance(model, data)["y"].values.tolist()
        [[1.0, 0.0]]
    """
    check_type("emulator", emulator, Emulator)
    repeats, seed = check_count("repeats", repeats, 1, 1000), check_count("seed", seed, 0)
    if data is None:
        data = emulator.training_data()
        layout = emulator.layout
        tests = refits(emulator, FOLDS, shuffle=True, seed=seed)
    else:
        data = unseen_runs(emulator, data)
        emulator.positions(data.outputs, [data.units.get(name, "") for name in data.outputs])
        layout = emulator.layout.select(data.outputs)
        tests = iter([(emulator, np.ones(len(data), bool))])
    _check_names(layout)
    x, truth = data.inputs_in(emulator.space), data.on(layout)
    predicted = np.full(truth.shape, np.nan)
    rise = np.zeros((len(emulator.inputs), layout.size))
    for fitted, held in tests:
        if held.sum() < 2:
            raise DataError("Too few runs are held out to shuffle.")
        rows = np.flatnonzero(held)[order_by_inputs(x[held], emulator.space)]
        names = [name for name in layout.slices if name in fitted.layout.slices]
        columns = np.array(layout.positions(names), dtype=int)
        cells = np.ix_(rows, columns)
        predict = partial(estimators.predicted_means, fitted, fitted.positions(names))
        predicted[cells], rises = estimators.rise_in_error(predict, x[rows], truth[cells], repeats, seed)
        rise[:, columns] += rises
    found = estimators.scores(truth, predicted)
    centre = np.nansum(truth, axis=0) / (~np.isnan(truth)).sum(axis=0).clip(1)
    squares = np.nansum(np.square(truth - centre), axis=0)
    flat = _constant(truth)
    rise = np.where(flat, 0, rise / np.where(squares > 0, squares, np.nan))
    rise[:, ~np.isfinite(found["mse"])] = np.nan
    arrays = {kind: array[None] for kind, array in {"importance": as_shares(rise), "rise": rise, **found}.items()}
    coords = {"estimator": [emulator.model], "input": emulator.inputs}
    return _labelled(layout, emulator.units, arrays | {"constant": flat}, coords, runs=len(data), test_runs=len(data))


def check_options(folds: int | None, tune: bool | int, permutation: bool, workers: int | None) -> int:
    """Check the options of `importance` that need no data, and return how many settings of each method to try."""
    check_type("permutation", permutation, bool)
    if workers is not None:
        check_count("workers", workers, 1)
    if (budget := TRIALS if tune is True else check_count("tune", tune, 0, MOST_TRIALS)) and folds:
        raise EmulatorError("With folds every run is a test run, and tuning would see them. Leave out one of the two.")
    return budget


def choose(
    data: Ensemble,
    names: str | Sequence[str] | None,
    settings: Mapping[str, Mapping[str, Any]] | None,
    samples: int | None,
    second_order: bool,
    device: Device,
    seed: int,
) -> list[Method]:
    """The methods, checked against the data before any is fitted."""
    if not isinstance(data, Ensemble):
        raise DataError(f"Importance takes what emulators.read returns, not a {type(data).__name__}.")
    _check_names(data.layout)
    names = _method_names(names)
    if not isinstance(settings := settings or {}, Mapping):
        raise EmulatorError(f"settings must be a mapping by method, such as {{svm: {{c: 10}}}}, not {settings!r}.")
    for name, own in settings.items():
        check_choice("chosen method", name, names)
        check_type(f"The settings of {name}", own, Mapping)  # type: ignore[type-abstract]
    check_type("second_order", second_order, bool)
    seed = check_count("seed", seed, 0)
    device = resolve_device(device)
    samples = None if samples is None else check_count("samples", samples, FEWEST, MOST)
    methods = [Method(name, dict(settings.get(name, {})), seed, device, samples, second_order) for name in names]
    _check_size(data, methods)
    return methods


def _method_names(given: str | Sequence[str] | None) -> list[str]:
    if given is None and not find_spec("xgboost"):
        warn("xgboost is left out. Install it with: pip install 'land-emulators[xgboost]'")
        return [name for name in PAPER if name != "xgboost"]
    given = PAPER if given is None else given
    names = list(given) if np.iterable(given) and not isinstance(given, str) else [str(given)]
    if not names:
        raise EmulatorError("Name at least one method.")
    for name in names:
        check_choice("method", name, MODELS)
    if "xgboost" in names:
        optional("xgboost", "xgboost")
    return list(dict.fromkeys(names))


def _check_size(data: Ensemble, methods: Sequence[Method]) -> None:
    if len(data) > MAX_RUNS and any(isinstance(method.model, GP) for method in methods):
        raise EmulatorError(f"A GP takes at most {MAX_RUNS:,} runs, and there are {len(data):,}. Choose other methods.")
    inputs = len(data.inputs)
    pairs = any(method.second_order and not method.on_arrays for method in methods)
    cells = sum(data.fields[name].grid.size if name in data.fields else 1 for name in data.outputs)
    if (values := cells * inputs * (len(methods) + 5 + pairs * inputs)) > MOST_VALUES:
        raise EmulatorError(
            f"The result would hold {values:,} values, and the limit is {MOST_VALUES:,.0f}. "
            "Choose fewer outputs or methods, or set second_order=False."
        )


def _of_variance(names: Sequence[str], importance: np.ndarray) -> np.ndarray:
    """Shares (methods, inputs, columns) that can be compared: coefficients are squared."""
    pairs = zip(names, importance, strict=True)
    return np.array([as_shares(own**2) if name in estimators.BY_COEFFICIENTS else own for name, own in pairs])


def consensus(names: Sequence[str], importance: np.ndarray, r2: np.ndarray) -> Measures:
    """The weighted consensus, from shares (methods, inputs, columns) and held-out R² (methods, columns).

    A method's weight is what it explains over what it leaves. One that does no better than the mean has none,
    and where that is so of all, there is no consensus.
    """
    shares = np.nan_to_num(_of_variance(names, importance))
    explained = np.nan_to_num(r2).clip(0, 1)
    weight = explained / (1 - explained + LEAST_MISFIT) * (shares.sum(axis=1) > 0)
    weight /= np.where(weight.sum(axis=0) > 0, weight.sum(axis=0), np.nan)
    mean = np.einsum("mc,mic->ic", weight, shares)
    ahead = np.array([(mean > share).sum(axis=0) for share in mean])
    return {
        "weight": weight,
        "consensus": mean,
        "disagreement": np.sqrt(np.einsum("mc,mic->ic", weight, (shares - mean) ** 2)),
        "rank": np.where(np.isnan(mean), np.nan, 1 + ahead),
    }


def _gathered(methods: Sequence[Method], found: Sequence[Measures]) -> Measures:
    """The methods' shares and scores side by side, and their consensus."""
    kinds = [kind for kind in ("importance", "permutation", *SCORES) if kind in found[0]]
    arrays = {kind: np.stack([measures[kind] for measures in found]) for kind in kinds}
    return arrays | consensus([method.name for method in methods], arrays["importance"], arrays["r2"])


def _tuned(method: Method, data: Ensemble, train: np.ndarray, budget: int) -> Method:
    """One choice serves all the outputs. It is made on a few of them, and never sees the test runs."""
    from emulators.optimisation.strategy import minimise

    ranges = {key: span for key, span in method.model.ranges.items() if key not in (*method.settings, "trend")}
    varying = np.flatnonzero(~_constant(data.y))
    if not ranges or not len(varying):
        return method
    table = estimators.as_table(data, varying[spread_sample(len(varying), TUNED_COLUMNS)])
    parts = estimators.k_fold_splits(data, train, TUNING_FOLDS)

    def loss(settings: Mapping[str, Any]) -> float:
        candidate = replace(method, settings={**method.settings, **settings}, samples=0)
        found, _ = estimators.trial(candidate, table, parts, permute=False)
        return float(np.mean(1 - np.nan_to_num(found["r2"])))

    best = minimise(loss, ranges, budget, method.seed, start={}).best
    return replace(method, settings={**method.settings, **best})


def _verdict(passed: bool, runs: int, fits: np.ndarray, moved: np.ndarray, tolerance: float) -> str:
    if not len(fits):
        return "No output varies, so there is nothing to rank."
    moving = fits & ~(moved <= tolerance)
    settled = int((fits & ~moving).sum())
    shortfall = "enough only in part" if settled else "not enough"
    sentences = [f"{runs:,} runs are {'enough' if passed else shortfall}."]
    if settled:
        sentences.append(
            f"For {settled:,} of {counted(len(fits), 'varying output')}, the best method fits well, and its shares "
            f"moved by at most {tolerance:g} from half the runs to all."
        )
    if moving.any():
        sentences.append(f"For {counted(int(moving.sum()), 'output')}, the best method's shares were still moving.")
    if not passed and np.isfinite(moved[moving]).any():
        # Errors fall as the root of the number of runs.
        needed = runs * (np.nanmedian(moved[moving]) / tolerance) ** 2
        to_one_digit = float(f"{needed:.1g}")
        sentences.append(f"Roughly {max(to_one_digit, 2 * runs):,.0f} runs would settle most such shares.")
    if not fits.all():
        sentences.append(
            f"For {counted(int((~fits).sum()), 'output')}, no method reached a held-out R² of {GOOD_FIT}. "
            "More runs may mend that, unless the cause is noise."
        )
    return " ".join(sentences)


def _constant(y: np.ndarray) -> np.ndarray:
    """Which columns have values, and vary by no more than rounding."""
    _, _, scale = standardise(torch.tensor(y))
    return (scale == 0).numpy() & ~np.isnan(y).all(axis=0)


def _check_names(layout: Layout) -> None:
    """The result's own names must be free."""
    own = {*_DIMS, *(f"{name}.{kind}" for name in layout.slices for kind in KINDS)}
    theirs = [name for field in layout.fields.values() for name in (*field.dims, *field.grid.coords)]
    if taken := [name for name in (*layout.slices, *theirs) if name in own]:
        raise DataError(f"The result needs the name {taken[0]!r}, so rename that output or dimension.")


def _labelled(
    layout: Layout, units: Mapping[str, str], arrays: Measures, coords: Mapping[str, Sequence[Any]], **attrs: Any
) -> xr.Dataset:
    """Each output's importance is under its own name, and the rest under `NAME.r2` and so on.

    An array with one dimension more than its kind has is over `runs` first.
    """
    labels: dict[Any, Any] = {name: list(values) for name, values in coords.items()}
    variables = {}
    for kind, values in arrays.items():
        dims, meaning = KINDS[kind]
        over_runs = values.ndim > len(dims) + 1
        folded = layout.fold(values, ("runs", *dims) if over_runs else dims)
        labels |= folded.coords.variables
        for name in layout.slices:
            variable = folded.variables[name]
            variable.attrs = {"long_name": meaning}
            if kind == "importance":
                variable.attrs |= {"measure": kind, "output_units": units.get(name, "")}
                variables[name] = variable
            else:
                variables[f"{name}.{kind}"] = variable
    if "second" in arrays:
        labels["other_input"] = labels["input"]
    return xr.Dataset(variables, labels, {"section": "importance", **attrs})
