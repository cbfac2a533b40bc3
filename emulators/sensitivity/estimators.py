"""Importance estimators: each method's own measure, tried on held-out runs for every column of an ensemble."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr

from emulators.core import distributed
from emulators.core.progress import progress
from emulators.data.ensemble import Ensemble
from emulators.data.fields import Layout
from emulators.data.folds import assign_folds, check_folds, order_by_inputs
from emulators.data.space import Parameter, Space
from emulators.errors import DataError, EmulatorError, EmulatorWarning, check_count, counted, listing, warn
from emulators.models import make_model
from emulators.models.mars import Mars
from emulators.models.per_output import Learned, Regressor
from emulators.models.scaling import InputScaler, Output, standardise
from emulators.models.table import STEPS
from emulators.models.trees import RandomForest
from emulators.sensitivity.sobol import not_converged, sobol_indices
from emulators.training.pipeline import NothingFitted, Pipeline


def rise_in_error(
    predict: Callable[[np.ndarray], np.ndarray], x: np.ndarray, y: np.ndarray, repeats: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """The predictions of `y` (rows, columns) at `x`, and the rise (inputs, columns) in their summed squared errors.

    Each input is shuffled `repeats` times, so that no row keeps its own value. With no repeats, the rise is 0.
    """
    base = predict(x).reshape(y.shape)
    rises = np.zeros((x.shape[1], y.shape[1]))
    if not repeats:
        return base, rises
    random = np.random.default_rng(seed)
    donors = np.empty((repeats, len(x)), np.intp)
    for donor in donors:
        cycle = random.permutation(len(x))
        donor[cycle] = np.roll(cycle, 1)
    copies, errors = np.tile(x, (repeats, 1)), np.square(base - y)
    for i, column in enumerate(x.T):
        copies[:, i] = column[donors.ravel()]
        shuffled = np.square(predict(copies).reshape(repeats, *y.shape) - y)
        rises[i] = np.nansum(shuffled - errors, axis=(0, 1)) / repeats
        copies[:, i] = np.tile(column, repeats)
    return base, rises


PAPER = ("random_forest", "lasso", "svm", "bayesian_ridge", "gp", "xgboost", "cart")
"""The seven methods of Di Santo et al."""
BY_COEFFICIENTS = ("lasso", "svm")
"""Their measures go as a standard deviation, and all the others' as a variance."""
SETTINGS: dict[str, dict[str, Any]] = {
    "random_forest": {"trees": 100, "max_features": 1.0, "min_samples_split": 2, "extra_trees": 0, "trend": "constant"}
}
"""Breiman's forest. A trend would take away the very variance that impurity measures."""
FEWEST_TRAINING = 5
FIRST_SAMPLES = 2048
"""Base rows. Second-order indices, which are the default here, sharpen the others."""


class Measured(NamedTuple):
    """Columns come last. Each is NaN where it could not be fitted."""

    importance: np.ndarray
    """(inputs, columns), in any units."""
    predicted: np.ndarray
    """(test rows, columns)."""
    rises: np.ndarray
    """(inputs, columns): in the test rows' summed squared errors, as each input is shuffled."""
    indices: Mapping[str, np.ndarray]
    """Sobol indices by kind, where the measure is the total index of an emulator."""
    warnings: list[str]
    base_rows: int
    """The most that any Sobol index took."""


class _Tests(NamedTuple):
    """The test rows, with outputs that are standardised as the training rows' are; and how often to shuffle them."""

    x: np.ndarray
    y: np.ndarray
    repeats: int


@dataclass(frozen=True)
class Method:
    name: str
    settings: Mapping[str, Any]
    seed: int
    device: torch.device
    samples: int | None = 0
    """For Sobol indices. With 0, an emulator only predicts, and with None they grow until they converge."""
    second_order: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.model, RandomForest) and self.model.trend != "constant":
            raise EmulatorError("A forest's importance needs trend=constant: impurity sees only what a trend leaves.")

    @cached_property
    def model(self) -> Any:
        return make_model(self.name, SETTINGS.get(self.name, {}) | dict(self.settings))

    @property
    def on_arrays(self) -> bool:
        return isinstance(self.model, Regressor | RandomForest | Mars)

    def __call__(self, data: Ensemble, train: np.ndarray, test: np.ndarray, repeats: int = 0) -> Measured:
        """Fit the columns of `data`, all scalars, on the rows `train`. Predict `test`, also in `repeats` shuffles."""
        y, centre, scale = (one.numpy() for one in standardise(torch.tensor(data.y[train])))
        enough = (~np.isnan(y)).sum(axis=0) >= FEWEST_TRAINING
        base = np.where(enough, 0.0, np.nan)
        inputs = len(data.inputs)
        importance, predicted = np.tile(base, (inputs, 1)), np.tile(base, (len(test), 1))
        rises = np.zeros(importance.shape)
        # The total index is the importance, so one array serves as both.
        indices = {} if self.on_arrays or self.samples == 0 else {"first": importance.copy(), "total": importance}
        if indices and self.second_order:
            indices["second"] = np.where(np.eye(inputs, dtype=bool)[..., None], np.nan, importance)
        if self.on_arrays:  # Rounded values are the same in any units, so that a tree breaks its ties in the same way.
            y = np.round(y * STEPS) / STEPS
        base_rows = 0
        live = np.flatnonzero(enough & (scale > 0))
        tests = _Tests(data.x[test], (data.y[test][:, live] - centre[live]) / scale[live], repeats)
        with warnings.catch_warnings(record=True) as caught, torch.no_grad():
            warnings.simplefilter("always", EmulatorWarning)
            if len(live) and self.on_arrays:
                importance[:, live], predicted[:, live], rises[:, live] = self._of_arrays(
                    data, train, y[:, live], tests
                )
            elif len(live):
                for values in (importance, predicted, *indices.values()):
                    values[..., live] = np.nan
                fitted, tested, found, base_rows = self._of_emulator(data, train, y[:, live], tests)
                predicted[:, live[fitted]], rises[:, live[fitted]] = tested
                for kind, values in found.items():
                    indices[kind][..., live[fitted]] = values
        said = [str(one.message) for one in caught if one.category is EmulatorWarning]
        return Measured(importance, predicted * scale + centre, rises * scale**2, indices, said, base_rows)

    def _of_arrays(
        self, data: Ensemble, train: np.ndarray, y: np.ndarray, tests: _Tests
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        scaler = InputScaler(data.space)
        # In the order of their names, so that the order of the user's columns changes nothing.
        order = np.argsort(data.inputs)
        x, at = (np.ascontiguousarray(scaler(torch.tensor(one)).float()[:, order]) for one in (data.x[train], tests.x))
        if isinstance(self.model, Mars):
            splines = self.model.splines(x, y)
            predicted, rises = rise_in_error(splines.predict, at, tests.y, tests.repeats, self.seed)
            return splines.importance[np.argsort(order)], predicted, rises[np.argsort(order)]
        learn: Callable[..., Learned] = self.model.learn
        (importance, rises), predicted = np.empty((2, len(order), y.shape[1])), np.empty(tests.y.shape)
        for i, column in enumerate(y.T):
            known = ~np.isnan(column)
            learned = learn(x[known], column[known], self.seed)
            means, rise = rise_in_error(learned.predict, at, tests.y[:, [i]], tests.repeats, self.seed)
            importance[order, i], predicted[:, i], rises[order, i] = learned.importance, means[:, 0], rise[:, 0]
            if self.name == "bayesian_ridge":  # The Sobol indices of a plane need no samples.
                slopes, _ = learned.state
                importance[order, i] = slopes**2 * _uniform_variances(data)[order]
        return importance, predicted, rises

    def _of_emulator(
        self, data: Ensemble, train: np.ndarray, y: np.ndarray, tests: _Tests
    ) -> tuple[list[int], tuple[np.ndarray, np.ndarray], dict[str, np.ndarray], int]:
        table = replace(data.take(train), outputs=[str(i) for i in range(y.shape[1])], y=y)
        specs = [Output(name) for name in table.outputs]
        try:
            emulator, _ = Pipeline(specs, self.name, self.settings, self.seed, self.device, refit=False).fit(table)
        except EmulatorError as error:
            reasons = dict.fromkeys(error.failures.values()) if isinstance(error, NothingFitted) else [error]
            warn(f"{self.name} fitted nothing: {listing(reasons, 2)}")
            return [], (np.empty((len(tests.x), 0)), np.empty((len(data.inputs), 0))), {}, 0

        def predict(rows: np.ndarray) -> np.ndarray:
            return emulator.means(emulator.tensor(rows)).cpu().numpy()

        fitted = [int(name) for name in emulator.outputs]
        tested = rise_in_error(predict, tests.x, tests.y[:, fitted], tests.repeats, self.seed)
        indices, base_rows = {}, 0
        if self.samples != 0:
            # Only ranges beyond all the runs deserve a warning, not those beyond this share of them.
            with_all_runs = replace(emulator, data=data)
            found = sobol_indices(with_all_runs, self.samples, FIRST_SAMPLES, self.second_order, seed=self.seed)
            base_rows = found.attrs["samples"]
            if self.samples is None and (loose := int((~found["converged"]).sum())):
                warn(not_converged(f"{counted(loose, 'output')} by {self.name}", found, "samples"))
            found = found.transpose(..., "output")
            indices = {kind: found[kind].to_numpy() for kind in ("first", "total", "second") if kind in found}
        return fitted, tested, indices, base_rows


def _uniform_variances(data: Ensemble) -> np.ndarray:
    """Of the scaled inputs, each uniform over its range."""
    return np.array([(p.lower < p.upper) / (4 if p.scale == "switch" else 12) for p in data.space])


_BY_METHOD, _BY_INPUT = ("method",), ("input",)
KINDS = {
    "importance": (("method", "input"), "share of the importance"),
    "permutation": (("method", "input"), "share of the rise in held-out error when an input is shuffled"),
    "rise": (("method", "input"), "rise in held-out mean squared error, as a share of the variance"),
    "r2": (_BY_METHOD, "held-out coefficient of determination"),
    "p_value": (_BY_METHOD, "chance of so high a correlation with unrelated held-out values"),
    "mse": (_BY_METHOD, "held-out mean squared error"),
    "mae": (_BY_METHOD, "held-out mean absolute error"),
    "weight": (_BY_METHOD, "weight in the consensus"),
    "change": (_BY_METHOD, "greatest change in a share of the variance, from half the runs to all"),
    "consensus": (_BY_INPUT, "weighted mean share of the variance"),
    "disagreement": (_BY_INPUT, "weighted standard deviation of the methods' shares"),
    "rank": (_BY_INPUT, "rank by consensus"),
    "first": (_BY_INPUT, "first-order Sobol index"),
    "total": (_BY_INPUT, "total Sobol index"),
    "second": (("input", "other_input"), "second-order Sobol index"),
    "constant": ((), "whether the output is the same in all runs"),
    "enough": ((), "whether there are enough runs"),
}
_DIMS = ("method", "input", "other_input", "runs")


def check_names(layout: Layout) -> None:
    """The result's own names must be free."""
    own = {*_DIMS, *(f"{name}.{kind}" for name in layout.slices for kind in KINDS)}
    theirs = [*layout.slices, *(name for one in layout.fields.values() for name in (*one.dims, *one.grid.coords))]
    if taken := [name for name in theirs if name in own]:
        raise DataError(f"The result needs the name {taken[0]!r}, so rename that output or dimension.")


def labelled(
    layout: Layout,
    units: Mapping[str, str],
    arrays: Mapping[str, np.ndarray],
    coords: Mapping[str, Sequence[Any]],
    **attrs: Any,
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


FEWEST_RUNS = 10
TEST_TENTHS = 3
REPEATS = 5
"""How often each input is shuffled."""
WIDEST_GAP = 5
"""From a bound to the nearest run, in mean spacings of the runs. A random design passes it once in 150 times."""
COLUMNS_AT_ONCE = 256
FACTOR_VALUES = 2**26
"""A GP holds runs² numbers for each column, so a job takes about as many columns as hold this many."""
WORTH_PROCESSES = 150_000
"""In runs × columns × methods: some twenty seconds of work, where starting the processes takes five."""


class TrainTestSplit(NamedTuple):
    """Positions of runs. Any first part of `train` is a random sample of it."""

    train: np.ndarray
    test: np.ndarray


def splits(data: Ensemble, folds: int | None, seed: int) -> list[TrainTestSplit]:
    """70 % to train and 30 % to test, or else each fold in turn. The order of the runs changes nothing."""
    order = order_by_inputs(data.x, data.inputs)
    order = order[np.random.default_rng(seed).permutation(len(order))]
    group, distinct = pd.factorize(data.groups[order])
    if len(distinct) < FEWEST_RUNS:
        raise DataError(f"Importance needs at least {FEWEST_RUNS} distinct runs, and there are {len(distinct)}.")
    fold = assign_folds(group, check_folds(10 if folds is None else folds, group))
    held = [fold < TEST_TENTHS] if folds is None else [fold == i for i in range(fold.max() + 1)]
    return [TrainTestSplit(order[~one], order[one]) for one in held]


def trial(
    method: Method, data: Ensemble, parts: Sequence[TrainTestSplit], permute: bool
) -> tuple[dict[str, np.ndarray], list[str]]:
    """One method on the columns of `data`: its mean measures over the splits, its pooled scores, and any warnings."""
    found = [method(data, *part, REPEATS if permute else 0) for part in parts]
    truth = data.y[np.concatenate([part.test for part in parts])]
    result = scores(truth, np.vstack([one.predicted for one in found]))
    result["importance"] = as_shares(np.mean([as_shares(one.importance) for one in found], axis=0))
    result |= {kind: np.mean([one.indices[kind] for one in found], axis=0) for kind in found[0].indices}
    if "total" in result:
        result["base_rows"] = np.full(len(data.outputs), max(one.base_rows for one in found))
    if permute:
        rises = np.sum([one.rises for one in found], axis=0)
        result["permutation"] = as_shares(np.where(np.isnan(result["importance"]), np.nan, rises))
    return result, [message for one in found for message in one.warnings]


def as_shares(values: np.ndarray) -> np.ndarray:
    """Over the first dimension. They sum to 1, or are all 0 where nothing matters."""
    values = values.clip(0)
    total = values.sum(axis=0)
    return values / np.where(total > 0, total, 1)


def constant(y: np.ndarray) -> np.ndarray:
    """Which columns have values, and vary by no more than rounding."""
    _, _, scale = standardise(torch.tensor(y))
    return (scale == 0).numpy() & ~np.isnan(y).all(axis=0)


def scores(truth: np.ndarray, predicted: np.ndarray) -> dict[str, np.ndarray]:
    """For each column. The p-value is the chance of so high a correlation between unrelated values."""
    from scipy.special import stdtr

    known = ~np.isnan(truth)
    count = np.where(known.sum(axis=0) > 0, known.sum(axis=0), np.nan)

    def mean(values: np.ndarray) -> np.ndarray:
        return np.where(known, values, 0).sum(axis=0) / count

    # From the first value, so that a constant has deviations of exactly 0.
    a, b = (one - one[known.argmax(axis=0), np.arange(one.shape[1])] for one in (truth, predicted))
    a, b = a - mean(a), b - mean(b)
    mse = mean((predicted - truth) ** 2)
    spread = np.where(mean(a**2) > 0, mean(a**2), np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        r = np.where(mean(b**2) == 0, 0 * spread, mean(a * b) / np.sqrt(spread) / np.sqrt(mean(b**2))).clip(-1, 1)
        p_value = stdtr(count - 2, -r * np.sqrt((count - 2) / (1 - r**2)))
    return {"r2": 1 - mse / spread, "p_value": p_value, "mse": mse, "mae": mean(np.abs(predicted - truth))}


def run_trials(
    data: Ensemble,
    methods: Sequence[Method],
    plans: Sequence[Sequence[TrainTestSplit]],
    permute: bool,
    workers: int | None,
) -> list[list[dict[str, np.ndarray]]]:
    """`trial` for each plan and method, over all columns. Large jobs are shared among processes."""
    from joblib import Parallel, delayed

    columns = data.y.shape[1]
    work = columns * len(methods) * sum(len(part.train) for plan in plans for part in plan)
    if workers is None:
        workers = torch.get_num_threads() if work > WORTH_PROCESSES else 1
    workers = check_count("workers", workers, 1)
    if any(not method.on_arrays and (method.device.type != "cpu" or distributed.size() > 1) for method in methods):
        workers = 1  # The device, or the other ranks, share this work already.
    size = min(COLUMNS_AT_ONCE, FACTOR_VALUES // len(data) ** 2 + 1)
    pieces = [as_table(data, slice(start, start + size)) for start in range(0, columns, size)]
    jobs = [(method, piece, plan, permute) for plan in plans for method in methods for piece in pieces]
    parallel = Parallel(min(workers, len(jobs)), return_as="generator")
    done, messages = [], []
    with progress("Measuring importance", len(jobs)) as update:
        for result, said in parallel(delayed(trial)(*job) for job in jobs):
            done.append(result)
            messages += said
            update(len(done))
    for message in dict.fromkeys(messages):
        warn(message)
    joined = [
        {key: np.concatenate([part[key] for part in done[i : i + len(pieces)]], axis=-1) for key in done[i]}
        for i in range(0, len(done), len(pieces))
    ]
    for method, result in zip(methods, joined[-len(methods) :], strict=True):
        if lost := np.flatnonzero(np.isnan(result["importance"][0])).tolist():
            warn(
                f"{method.name} could not fit {counted(len(lost), 'output')}, such as {data.layout.names[lost[0]]}, "
                "so their importance is NaN. Too few runs may have a value."
            )
    return [joined[i : i + len(methods)] for i in range(0, len(joined), len(methods))]


def as_table(data: Ensemble, columns: slice | np.ndarray) -> Ensemble:
    """Some columns, each as a scalar output."""
    y = np.ascontiguousarray(data.y[:, columns])
    names = [str(i) for i in range(y.shape[1])]
    return replace(data, space=_covered(data), outputs=names, y=y, fields={}, units={}, findings=[], stream=None)


def _covered(data: Ensemble) -> Space:
    """The space, with any bound that is far from the runs moved to their edge, as after a wave of history matching.

    Trees and coefficients know only the runs, so Sobol indices over a wider range would answer another question.
    """
    edges, bounds = np.stack(data.extent), np.stack([data.space.lower, data.space.upper])
    near, far = (InputScaler(data.space)(torch.tensor(one)).numpy() for one in (edges, bounds))
    moved = np.abs(near - far) > WIDEST_GAP * (near[1] - near[0]) / len(data)
    edges = np.where([one.scale == "switch" for one in data.space], edges.round(), edges)
    ends = np.sort(np.where(moved, edges, bounds), axis=0).T
    return Space(
        Parameter(one.name, low, high, scale=one.scale) for one, (low, high) in zip(data.space, ends, strict=True)
    )
