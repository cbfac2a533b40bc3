"""Importance estimators: each method's own measure and its permutation importance, with scores on held-out runs."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from emulators.core import distributed
from emulators.core.progress import progress
from emulators.data.ensemble import Ensemble
from emulators.data.folds import assign_folds, check_folds, order_by_inputs
from emulators.data.space import Parameter, Space
from emulators.design.space_filling import latin_hypercube
from emulators.design.unit_cube import UniformSampler
from emulators.emulator import Emulator
from emulators.errors import DataError, EmulatorError, EmulatorWarning, check_count, counted, listing, warn
from emulators.models import make_model
from emulators.models.mars import Mars
from emulators.models.per_output import Learned, Regressor
from emulators.models.scaling import InputEncoder, InputScaler, Output, standardise
from emulators.models.training_table import STEPS
from emulators.models.trees import RandomForest
from emulators.sensitivity.shapley_effects import ROWS, shapley_effects
from emulators.sensitivity.sobol import not_converged, sobol
from emulators.training.pipeline import NothingFitted, Pipeline
from emulators.validation.scores import r_squared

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


Measures: TypeAlias = dict[str, np.ndarray]
"""Arrays by kind, with the columns last. A column that could not be fitted has NaN."""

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


class _Tests(NamedTuple):
    """The test rows, with outputs that are standardised as the training rows' are; and how often to shuffle them."""

    x: np.ndarray
    y: np.ndarray
    repeats: int


@dataclass(frozen=True)
class Method:
    """A model with its settings, as an estimator of importance."""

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

    @torch.no_grad()
    def __call__(self, data: Ensemble, train: np.ndarray, test: np.ndarray, repeats: int = 0) -> Measures:
        """Fit the columns of `data`, all scalars, on the rows `train`. Predict `test`, also in `repeats` shuffles.

        The kinds are `predicted`, `rises`, and `importance` in any units. Where that is an emulator's total Sobol
        index, there are also `first`, `total`, `second` and `base_rows`.
        """
        y, centre, scale = (part.numpy() for part in standardise(torch.tensor(data.y[train])))
        enough, inputs = (~np.isnan(y)).sum(axis=0) >= FEWEST_TRAINING, len(data.inputs)
        blank = np.tile(np.where(enough & (scale == 0), 0.0, np.nan), (inputs, 1))
        found = {"importance": blank.copy(), "rises": blank.copy(), "predicted": np.tile(blank[0], (len(test), 1))}
        if not self.on_arrays and self.samples != 0 and not data.space.dependent:
            found |= {"first": blank.copy(), "total": found["importance"], "base_rows": np.zeros(len(enough))}
            if self.second_order:
                found["second"] = np.where(np.eye(inputs, dtype=bool)[..., None], np.nan, blank)
        if len(live := np.flatnonzero(enough & (scale > 0))):
            tests = _Tests(data.x[test], (data.y[test][:, live] - centre[live]) / scale[live], repeats)
            measure = self._of_arrays if self.on_arrays else self._of_emulator
            fitted, measures = measure(data, train, y[:, live], tests)
            for kind, values in measures.items():
                found[kind][..., live[fitted]] = values
        return found | {"predicted": found["predicted"] * scale + centre, "rises": found["rises"] * scale**2}

    def _of_arrays(self, data: Ensemble, train: np.ndarray, y: np.ndarray, tests: _Tests) -> tuple[slice, Measures]:
        # Rounded values are the same in any units, so that a tree breaks its ties in the same way.
        y = np.round(y * STEPS) / STEPS
        # In the order of their names, so that the order of the user's columns changes nothing.
        order = np.argsort(data.inputs)
        space = data.space.select(sorted(data.inputs))
        encoder, coding = InputEncoder(space), space.one_hot
        x, at = (np.ascontiguousarray(encoder(torch.tensor(x[:, order])).float()) for x in (data.x[train], tests.x))
        (importance, rises), predicted = np.empty((2, len(order), y.shape[1])), np.empty(tests.y.shape)
        shuffling = tests.repeats, self.seed, coding.owners
        if isinstance(self.model, Mars):
            splines = self.model.splines(x, y)
            importance[order] = coding.summed(splines.importance)
            predicted, rises[order] = rise_in_error(splines.predict, at, tests.y, *shuffling)
        else:
            for i, column in enumerate(y.T):
                known = ~np.isnan(column)
                learned = self.model.learn(x[known], column[known], self.seed)
                means, rise = rise_in_error(learned.predict, at, tests.y[:, [i]], *shuffling)
                predicted[:, i], rises[order, i] = means[:, 0], rise[:, 0]
                importance[order, i] = self._measure(learned, space, x[known])
        return slice(None), {"importance": importance, "predicted": predicted, "rises": rises}

    def _measure(self, learned: Learned, space: Space, x: np.ndarray) -> np.ndarray:
        """Each input's importance, from that of its columns in `x`."""
        if self.name == "bayesian_ridge":  # The Sobol indices of a plane need no samples.
            return _plane_variances(learned.state[0], space)
        coding = space.one_hot
        importance = coding.summed(learned.importance.astype(float))
        for name in space.categories if self.name in BY_COEFFICIENTS else ():
            # A standardised coefficient is the standard deviation of its term.
            own = coding.owners == (i := space.names.index(name))
            importance[i] = (x[:, own] @ learned.state[0][own]).std()
        return importance

    def _of_emulator(self, data: Ensemble, train: np.ndarray, y: np.ndarray, tests: _Tests) -> tuple[list, Measures]:
        table = replace(data.take(train), outputs=[str(i) for i in range(y.shape[1])], y=y)
        specs = [Output(name) for name in table.outputs]
        try:
            emulator, _ = Pipeline(specs, self.name, self.settings, self.seed, self.device, refit=False).fit(table)
        except EmulatorError as error:
            reasons = dict.fromkeys(error.failures.values()) if isinstance(error, NothingFitted) else [error]
            warn(f"{self.name} fitted nothing: {listing(reasons, 2)}")
            return [], {}
        fitted, predict = [int(name) for name in emulator.outputs], partial(predicted_means, emulator, slice(None))
        predicted, rises = rise_in_error(predict, tests.x, tests.y[:, fitted], tests.repeats, self.seed)
        # Only ranges beyond all the runs deserve a warning, not those beyond this share of them.
        indices = {} if self.samples == 0 else self._variance_shares(replace(emulator, data=data))
        return fitted, {"predicted": predicted, "rises": rises, **indices}

    def _variance_shares(self, emulator: Emulator) -> Measures:
        """Sobol indices; or Shapley effects, where constraints tie inputs together."""
        if emulator.space.dependent:
            rows = latin_hypercube(emulator.space, max(self.samples or 0, ROWS), self.seed)
            effects = shapley_effects(emulator, rows, len(rows), seed=self.seed)["effect"]
            return {"importance": effects.transpose(..., "output").to_numpy().clip(0)}
        with warnings.catch_warnings():  # Its own warning would name the outputs by their numbers.
            warnings.filterwarnings("ignore", "The Sobol indices of .* have not converged")
            found = sobol(emulator, self.samples, initial=FIRST_SAMPLES, second_order=self.second_order, seed=self.seed)
        if self.samples is None and (loose := int((~found["converged"]).sum())):
            warn(not_converged(f"{counted(loose, 'output')} by {self.name}", found, "samples"))
        kinds = [kind for kind in ("first", "total", "second", "base_rows") if kind in found]
        return {kind: found[kind].transpose(..., "output").to_numpy() for kind in kinds}


def _variances(space: Space) -> np.ndarray:
    """Of the scaled inputs, as the space draws them."""
    if space.constraints or not all(p.is_uniform for p in space):
        return InputScaler(space)(UniformSampler(space, 0, torch.device("cpu"))(torch.arange(ROWS))).var(dim=0).numpy()
    return np.array([(p.lower < p.upper) / (4 if p.scale == "switch" else 12) for p in space])


def _plane_variances(slopes: np.ndarray, space: Space) -> np.ndarray:
    """What each input gives a plane, from the slopes of its one-hot columns or else its own variance."""
    owners, variances, terms = space.one_hot.owners, _variances(space), []
    for i, own in enumerate(space):
        effects = np.append(slopes[owners == i], 0.0)  # Of two categories, one has no column.
        terms.append(effects[: len(own.allowed_categories)].var() if own.categories else effects[0] ** 2 * variances[i])
    return np.array(terms)


def splits(data: Ensemble, folds: int | None, seed: int) -> list[TrainTestSplit]:
    """70 % to train and 30 % to test, or else each fold in turn. The order of the runs changes nothing."""
    order = order_by_inputs(data.x, data.space)
    order = order[np.random.default_rng(seed).permutation(len(order))]
    if (distinct := len(np.unique(data.groups))) < FEWEST_RUNS:
        raise DataError(f"Importance needs at least {FEWEST_RUNS} distinct runs, and there are {distinct}.")
    if folds is not None:
        return k_fold_splits(data, order, check_folds(folds, data.groups))
    held = assign_folds(data.groups, 10, order=order)[order] < TEST_TENTHS
    return [TrainTestSplit(order[~held], order[held])]


def k_fold_splits(data: Ensemble, rows: np.ndarray, folds: int) -> list[TrainTestSplit]:
    """Each fold of these rows in turn, dealt in their order."""
    fold = assign_folds(data.groups[rows], folds, order=np.arange(len(rows)))
    return [TrainTestSplit(rows[fold != i], rows[fold == i]) for i in range(folds)]


def run_trials(
    data: Ensemble, methods: Sequence[Method], plans: list[list[TrainTestSplit]], permute: bool, workers: int | None
) -> list[list[Measures]]:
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


def trial(method: Method, data: Ensemble, parts: Sequence[TrainTestSplit], permute: bool) -> tuple[Measures, list[str]]:
    """One method on the columns of `data`: its mean measures over the splits, its pooled scores, and any warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", EmulatorWarning)
        found = [method(data, *part, REPEATS if permute else 0) for part in parts]
    each = {kind: [measures[kind] for measures in found] for kind in found[0]}
    result = scores(data.y[np.concatenate([part.test for part in parts])], np.vstack(each["predicted"]))
    result["importance"] = as_shares(np.mean(list(map(as_shares, each["importance"])), axis=0))
    result |= {kind: np.mean(each[kind], axis=0) for kind in ("first", "total", "second") if kind in each}
    if "total" in result:
        result["base_rows"] = np.max(each["base_rows"], axis=0)
    if permute:
        result["permutation"] = as_shares(np.where(np.isnan(result["importance"]), np.nan, sum(each["rises"])))
    return result, [str(warning.message) for warning in caught if warning.category is EmulatorWarning]


def rise_in_error(
    predict: Callable[[np.ndarray], np.ndarray],
    x: np.ndarray,
    y: np.ndarray,
    repeats: int,
    seed: int,
    owners: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Permutation importance: the predictions of `y` (rows, columns) at `x`, and the rise in their squared errors.

    Each input is shuffled `repeats` times, so that no row keeps its own value. The rise (inputs, columns) is summed
    over the rows, and is 0 with no repeats. Columns with the same one of `owners` are one input.
    """
    base = predict(x).reshape(y.shape)
    owners = np.arange(x.shape[1]) if owners is None else owners
    rises = np.zeros((owners[-1] + 1, y.shape[1]))
    if not repeats:
        return base, rises
    random = np.random.default_rng(seed)
    donors = np.empty((repeats, len(x)), np.intp)
    for donor in donors:
        cycle = random.permutation(len(x))
        donor[cycle] = np.roll(cycle, 1)
    copies, errors = np.tile(x, (repeats, 1)), np.square(base - y)
    for i in range(len(rises)):
        own = x[:, owners == i]
        copies[:, owners == i] = own[donors.ravel()]
        shuffled = np.square(predict(copies).reshape(repeats, *y.shape) - y)
        rises[i] = np.nansum(shuffled - errors, axis=(0, 1)) / repeats
        copies[:, owners == i] = np.tile(own, (repeats, 1))
    return base, rises


@torch.no_grad()
def predicted_means(emulator: Emulator, columns: list[int] | slice, x: np.ndarray) -> np.ndarray:
    return emulator.means(emulator.tensor(x))[:, columns].cpu().numpy()


def as_shares(values: np.ndarray) -> np.ndarray:
    """Over the first dimension. They sum to 1, or are all 0 where nothing matters."""
    values = values.clip(0)
    total = values.sum(axis=0)
    return values / np.where(total > 0, total, 1)


def scores(truth: np.ndarray, predicted: np.ndarray) -> Measures:
    """Each column's R², MSE and MAE, and the one-sided p-value of Pearson's correlation."""
    from scipy.special import stdtr

    known = ~np.isnan(truth)
    count = np.where(known.sum(axis=0) > 0, known.sum(axis=0), np.nan)

    def mean(values: np.ndarray) -> np.ndarray:
        return np.where(known, values, 0).sum(axis=0) / count

    # From the first value, so that a constant has deviations of exactly 0.
    a, b = (y - y[known.argmax(axis=0), np.arange(y.shape[1])] for y in (truth, predicted))
    a, b = a - mean(a), b - mean(b)
    mse = mean((predicted - truth) ** 2)
    spread = np.where(mean(a**2) > 0, mean(a**2), np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        r = np.where(mean(b**2) == 0, 0 * spread, mean(a * b) / np.sqrt(spread) / np.sqrt(mean(b**2))).clip(-1, 1)
        p_value = stdtr(count - 2, -r * np.sqrt((count - 2) / (1 - r**2)))
    return {"r2": r_squared(mse, spread), "p_value": p_value, "mse": mse, "mae": mean(np.abs(predicted - truth))}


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
    near, far = (InputScaler(data.space)(torch.tensor(x)).numpy() for x in (edges, bounds))
    moved = np.abs(near - far) > WIDEST_GAP * (near[1] - near[0]) / len(data)
    edges = np.where([p.scale == "switch" for p in data.space], edges.round(), edges)
    ends = np.sort(np.where(moved, edges, bounds), axis=0).T
    parameters = (
        p if p.categories else Parameter(p.name, low, high, scale=p.scale, distribution=p.distribution)
        for p, (low, high) in zip(data.space, ends, strict=True)
    )
    return Space(parameters, data.space.constraints)
