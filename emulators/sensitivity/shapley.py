"""Grouped Shapley values (SHAP) of the predicted mean: exact, sampled, and as the `shap` library's `Explanation`.

A coalition is worth the mean, over the background, of the prediction at a point that takes the coalition's
inputs from the row and the other inputs from a background row. Points are mixed as `row * mask + other * (1 - mask)`,
which is exact for finite values and several times faster than `torch.where`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from emulators.core.devices import shrinking, tile_size
from emulators.core.types import Floats
from emulators.data.names import Names
from emulators.data.reading import Rows, as_matrix
from emulators.design.space_filling import latin_hypercube
from emulators.emulator import Emulator, RangeWatch, chunks, row_labels
from emulators.errors import DataError, EmulatorError, check_choice, check_count, check_number, counted, listing, warn
from emulators.sensitivity.analysis import Response, SensitivityProblem
from emulators.sensitivity.groups import correlated_groups, joined, partition

if TYPE_CHECKING:
    import shap


ORDERS_EACH = 4
"""A draw is two independent orders and their reverses: the fewest that tell their own variance."""


Groups: TypeAlias = Mapping[str, Names] | Literal["correlated"] | None

MOST_BACKGROUND = 10_000
MOST_VALUES = 50_000_000
MOST_POINTS = 10**10
MOST_CORRELATED = 20_000
"""How many training rows the correlations come from."""


@shrinking
def shapley(
    emulator: Emulator,
    rows: Rows,
    background: Rows | int = 100,
    groups: Groups = None,
    *,
    method: str = "players",
    outputs: Names | None = None,
    correlation: float = 0.7,
    exact_up_to: int = 12,
    permutations: int = 1000,
    tolerance: float = 1e-5,
    seed: int = 0,
) -> xr.DataArray:
    """Shapley values (SHAP): each row's prediction, less the background's mean, shared among groups of inputs.

    Args:
        emulator: Any emulator, or a wrapped function.
        rows: What to explain, as `predict` takes it.
        background: Rows to compare with, used whole; or how many to draw from the training rows, or from the
            space if that has distributions.
        groups: Inputs or patterns by group name, or `correlated`. By default, the space's groups.
            An input in no group is a group of its own. Groups that a constraint ties together become one.
        method: `players`, where a group's inputs move together; or `sums` of the values of single inputs.
        outputs: Names or patterns. By default, all. Of a field, the weighted mean over its cells is explained.
        correlation: For `correlated`, the least mean absolute rank correlation at which groups merge.
        exact_up_to: With more players than this, the values are sampled.
        permutations: The least number of orders to sample for a row. Errors fall with its square root.
        tolerance: Float32 is used only if it predicts the rows and the background to within this,
            both in each output's units and as a share of its range. 0 asks for float64.
        seed: For the drawn background and the sampled orders.

    Returns:
        A DataArray over (row, group, output) in the outputs' units, which adds up to `prediction - base_value`.
        Those two, `standard_error` and `feature_value` are coordinates. docs/shapley.md lists them all.

    Raises:
        DataError: If a name is unknown, an input is in two groups, or there are no rows or too many.
        EmulatorError: If an option is out of range, or the work would be over 10¹⁰ predictions.

    Example:
        >>> model = em.from_function(lambda x: 6 * x.prod(dim=1), {"b": (0, 1), "c": (0, 1), "d": (0, 1)})
        >>> values = em.shapley(model, np.ones((1, 3)), background=np.zeros((1, 3)), groups={"bc": ["b", "c"]})
        >>> values.sel(output="y").round(6).to_pandas().iloc[0].to_dict()
        {'bc': 3.0, 'd': 3.0}
    """
    means = SensitivityProblem(emulator, outputs).targets
    exact_up_to, permutations = check_settings(method, exact_up_to, permutations)
    seed = check_count("seed", seed, 0)
    check_number("tolerance", tolerance, 0, math.inf)
    if method == "sums" and emulator.space.dependent:
        raise DataError(
            f"method='sums' moves each input alone, which would break {listing(emulator.space.constraints)}. "
            "Use method='players', where the inputs of a constraint move together."
        )
    names = means.names
    x, labels = as_matrix(rows, emulator.space)
    others = _background(emulator, background, seed)
    members = _groups(emulator, groups, others, correlation)
    player, group = _players(members, emulator.inputs, method)
    exact = len(group) <= exact_up_to
    _check_size(len(x), len(members), len(names))

    with torch.no_grad():
        others, counts, others_y = _usable(means, others)
        draws = math.ceil(permutations / (ORDERS_EACH * len(others)))
        sound = np.asarray(np.isfinite(x).all(axis=1))
        distinct, back, known = _distinct(x[sound], others)
        each = 2 ** len(group) - 2 if exact else ORDERS_EACH * draws * (len(group) - 1)
        _check_work(len(distinct), len(others), each)
        if exact:
            player, group = _without_null_players(player, group, np.vstack([distinct, others]))
        points, background_points = emulator.tensor(distinct), emulator.tensor(others)
        y = means(points)
        strict = not _float32_serves(means, torch.cat([points, background_points]), torch.cat([y, others_y]), tolerance)
        # About a prediction of its own, an output loses no digits to an offset, and a constant one gets zeros.
        origin = others_y[0]
        game = Game(
            views=(lambda rows: rows) if strict else means.views,
            predict=lambda mixed: (means if strict else means.of_views)(mixed) - origin,
            tile=tile_size(emulator.device, 8 * (len(emulator.inputs) + len(names))),
            player=torch.tensor(player, device=emulator.device),
            group=torch.tensor(group, device=emulator.device),
            groups=len(members),
            background=background_points,
            weights=emulator.tensor(counts / counts.sum()),
            background_y=others_y - origin,
        )
        found = _exact(game, points, y - origin, known) if exact else _sampled(game, points, y - origin, draws, seed)
        base = (origin + game.weights @ game.background_y).cpu().numpy()
        _warn_of_range(emulator, x[sound], np.delete(others, known[known >= 0], axis=0))

    values, errors, prediction = (_at_rows(part, back, sound) for part in (*found, y))
    _blank_undefined(values, errors, names)
    leads = [inputs[0] for inputs in members.values()]
    coordinates = {
        "row": _labels(labels),
        "group": list(members),
        "output": names,
        "units": ("output", emulator.units_of(names)),
        "base_value": ("output", base),
        "prediction": (("row", "output"), prediction),
        "standard_error": (("row", "group", "output"), errors),
        "inputs": ("group", [", ".join(inputs) for inputs in members.values()]),
        "feature": ("group", leads),
        "feature_value": (("row", "group"), x[:, [emulator.inputs.index(name) for name in leads]]),
    }
    orders = 0 if exact else ORDERS_EACH * draws * len(others)
    attrs = {"method": method, "background_rows": int(counts.sum()), "permutations": orders}
    attrs |= {"fields": listing(means.weights)} if means.weights else {}
    return xr.DataArray(values, coordinates, ("row", "group", "output"), "shapley", attrs)


def to_explanation(values: xr.DataArray, output: str | None = None) -> "shap.Explanation":
    """Shapley values as the `shap` library's `Explanation`, with the groups as features.

    Args:
        values: A result of `shapley`, or a selection from one that keeps its dimension `group`.
        output: The one output to keep. By default, all.

    Returns:
        An `Explanation` of shape (rows, groups) for one output, which is what shap's plots take, and otherwise
        (rows, groups, outputs).

    Raises:
        EmulatorError: If `values` is not such a result, or has no such output.

    Example:
        >>> model = em.from_function(lambda x: x[:, 0] + 2 * x[:, 1], {"a": (0, 1), "b": (0, 1)})
        >>> explanation = em.to_explanation(em.shapley(model, np.ones((1, 2)), background=np.zeros((1, 2))))
        >>> explanation.feature_names, explanation.values.round(6).tolist()
        (['a', 'b'], [[1.0, 2.0]])
    """
    if not isinstance(values, xr.DataArray) or "group" not in values.dims or "base_value" not in values.coords:
        raise EmulatorError("to_explanation takes a result of shapley, with its dimension of groups.")
    import shap

    names = [str(name) for name in np.atleast_1d(values["output"])]
    if output is not None:
        check_choice("output", output, names)
    if "output" in values.dims and (output is not None or len(names) == 1):
        values = values.sel(output=output or names[0])
    values = values.transpose("row", "group", "output", missing_dims="ignore")
    base = values["base_value"].broadcast_like(values["prediction"]).to_numpy()
    return shap.Explanation(
        values.to_numpy().copy(),
        base_values=base.copy() if base.ndim else base.item(),
        data=values["feature_value"].to_numpy().copy(),
        feature_names=[str(name) for name in values["group"].to_numpy()],
        output_names=names if "output" in values.dims else None,
        error_std=values["standard_error"].to_numpy().copy(),
    )


def check_settings(method: str, exact_up_to: int, permutations: int) -> tuple[int, int]:
    """Check the options of `shapley` that need no emulator, and return the two counts as integers."""
    check_choice("method", method, ("players", "sums"))
    return check_count("exact_up_to", exact_up_to, 1, 24), check_count("permutations", permutations, 100, 100_000)


class Game(NamedTuple):
    """The cooperative game whose players are inputs, or groups of them."""

    views: Callable[[Tensor], Tensor]
    """From rows to what is mixed, which may hold each input several times: see `Predictor.views`."""
    predict: Callable[[Tensor], Tensor]
    """From mixed views to (points, outputs)."""
    tile: int
    """How many points to hold at once."""
    player: Tensor
    """(inputs,): the player that each input belongs to."""
    group: Tensor
    """(players,): the group that each player's value is added to."""
    groups: int
    background: Tensor
    """(background, inputs): distinct rows."""
    weights: Tensor
    """(background,): their shares, which add up to 1."""
    background_y: Tensor
    """(background, outputs)."""

    def viewed(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
        """The views of the rows and of the background, each of their columns' player, and the tile for them."""
        x, background = self.views(x), self.views(self.background)
        copies = x.shape[1] // len(self.player)
        return x, background, self.player.repeat(copies), max(1, self.tile * 8 // (copies * x.element_size()))

    def at(self, points: Tensor) -> Tensor:
        return self.predict(points.flatten(end_dim=-2)).unflatten(0, points.shape[:-1])

    def by_group(self, values: Tensor, dim: int) -> Tensor:
        sums = values.new_zeros(*values.shape[:dim], self.groups, *values.shape[dim + 1 :])
        return sums.index_add_(dim, self.group, values)


def _enumerated(game: Game, x: Tensor, y: Tensor, *, mirrored: bool = False) -> Tensor:
    """Shapley's formula: exact values (rows, groups, outputs), given the predictions `y` at the rows `x`.

    If `mirrored`, the rows are the background. The point of rows (i, j) in a coalition is then that of (j, i)
    in its complement, whose Shapley weights are the opposite, so half of the coalitions give all the values.
    """
    players, weights = len(game.group), game.weights
    x, background, player, tile = game.viewed(x)
    # The empty and the full coalition need no new predictions.
    values = ((y - weights @ game.background_y) / players).expand(players, -1, -1).clone()
    bits = torch.arange(players, device=x.device)
    by_size = y.new_tensor([1 / (players * math.comb(players - 1, size)) for size in range(players)])
    across = _even(len(background), tile)
    down = _even(len(x), tile // across)
    total = 2 ** (players - 1) - 1 if mirrored else 2**players - 2
    for part in chunks(total, max(1, tile // (across * down)), "Shapley values"):
        inside = (torch.arange(part.start + 1, part.stop + 1, device=x.device)[:, None] >> bits) & 1
        size = inside.sum(dim=1, keepdim=True)
        shares = torch.where(inside == 1, by_size[size - 1], -by_size[size]).T
        mask = inside[:, None, None, player].to(x.dtype)
        for others in _slices(len(background), across):
            rest = background[others] * (1 - mask)
            for rows in _slices(len(x), down):
                f = game.at(torch.addcmul(rest, x[rows, None], mask))
                values[:, rows] += torch.tensordot(shares, weights[others] @ f, 1)
                if mirrored:
                    values[:, others] -= torch.tensordot(shares, torch.einsum("r,crbo->cbo", weights[rows], f), 1)
    return game.by_group(values.transpose(0, 1), 1)


def _sampled(game: Game, x: Tensor, y: Tensor, draws: int, seed: int) -> tuple[Tensor, Tensor]:
    """Antithetic permutation sampling: values and standard errors (rows, groups, outputs).

    The players join one by one, and each is credited with the change that it makes, so every order adds up.
    An order with its reverse is exact for interactions in pairs. Each background row has `draws` of its own,
    which costs no more than sharing them and averages away far more of the error. All rows use the same ones.
    """
    players = len(game.group)
    x, background, player, tile = game.viewed(x)
    total = len(game.background) * draws
    keys = np.random.default_rng(seed).random((total, 2, players))
    ranks = torch.tensor(keys.argsort(axis=-1), device=x.device)
    steps = torch.arange(1, players, device=x.device)[:, None]
    values, variance = y.new_zeros(2, len(x), game.groups, y.shape[1])
    each = ORDERS_EACH * max(1, players - 1)
    across = _even(total, tile // each)
    down = _even(len(x), tile // (each * across))
    for part in chunks(total, across, "Shapley values"):
        others = torch.arange(part.start, part.stop, device=x.device) // draws
        share = game.weights[others] / draws
        joined = ranks[part, :, None, player] < steps
        mask = torch.stack([joined, ~joined]).to(x.dtype)  # (direction, draw, order, step, input)
        rest = background[others, None, None] * (1 - mask)
        # Who joins at each step, and so leaves at that step of the reverse: (draw, order, group, step).
        credit = game.by_group(torch.nn.functional.one_hot(ranks[part], players).to(y.dtype), 2) / 2
        for rows in _slices(len(x), down):
            f = game.at(torch.addcmul(rest, mask, x[rows, None, None, None, None]))
            whole = (y[rows, None] - game.background_y[others])[:, :, None, None].expand(-1, -1, 2, -1, -1)
            first, second = (credit @ (f[:, 0] - f[:, 1]).diff(dim=-2, prepend=-whole, append=whole)).unbind(2)
            values[rows] += torch.einsum("d,rdgo->rgo", share / 2, first + second)
            variance[rows] += torch.einsum("d,rdgo->rgo", (share / 2) ** 2, (first - second).square_())
    return values, variance.sqrt()


def _even(total: int, most: int) -> int:
    """The size, up to `most` and at least 1, that cuts `total` into the most equal parts."""
    return max(1, math.ceil(total / max(1, math.ceil(total / max(1, most)))))


def _slices(total: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, total, size)]


def _background(emulator: Emulator, background: Rows | int | None, seed: int) -> Floats:
    if background is None or isinstance(background, Real):
        count = check_count("background", 100 if background is None else background, 1, MOST_BACKGROUND)
        if emulator.data is not None and all(parameter.is_uniform for parameter in emulator.space):
            x = emulator.typical_runs.x
            if len(x := x[emulator.space.allows(x)] if emulator.space.constraints else x):
                return _sample(x, count, seed)
        background = latin_hypercube(emulator.space.select(sorted(emulator.inputs)), count, seed=seed)
    others = as_matrix(background, emulator.space)[0]
    if len(others) > MOST_BACKGROUND:
        raise DataError(
            f"The background has {len(others):,} rows, and the limit is {MOST_BACKGROUND:,}. "
            "Pass a sample of them: a few hundred usually serve."
        )
    return others


def _sample(x: Floats, count: int, seed: int) -> Floats:
    return x[np.random.default_rng(seed).choice(len(x), min(count, len(x)), replace=False)]


def _groups(emulator: Emulator, groups: Groups, background: Floats, correlation: float) -> dict[str, list[str]]:
    if isinstance(groups, str) and groups == "correlated":
        x = background if emulator.data is None else _sample(emulator.typical_runs.x, MOST_CORRELATED, 0)
        groups = correlated_groups(x[np.isfinite(x).all(axis=1)], emulator.inputs, correlation)
    named = partition(emulator.space.groups if groups is None else groups, emulator.inputs)
    return joined(named, [part.free for part in emulator.space.constrained_parts()])


def _players(members: dict[str, list[str]], inputs: Sequence[str], method: str) -> tuple[np.ndarray, np.ndarray]:
    """Each input's player and each player's group. Players are numbered by name, so columns may come in any order."""
    group = {name: i for i, names in enumerate(members.values()) for name in names}
    first = {name: min(names) if method == "players" else name for names in members.values() for name in names}
    leaders, player = np.unique([first[name] for name in inputs], return_inverse=True)
    return player, np.array([group[name] for name in leaders])


def _without_null_players(player: np.ndarray, group: np.ndarray, x: Floats) -> tuple[np.ndarray, np.ndarray]:
    """A player whose inputs never vary is worth nothing. They can ride with any other, which halves the work."""
    active = np.unique(player[np.ptp(x, axis=0) > 0])
    if not len(active):
        return np.zeros_like(player), group[:1]
    return np.searchsorted(active, player) % len(active), group[active]


def _usable(means: Response, background: Floats) -> tuple[Floats, np.ndarray, Tensor]:
    """The distinct background rows that can be predicted, how often each comes, and the predictions."""
    emulator = means.emulator
    by_name = np.argsort(emulator.inputs)
    rows, counts = np.unique(background[np.isfinite(background).all(axis=1)][:, by_name], axis=0, return_counts=True)
    rows = rows[:, by_name.argsort()]
    y = means(emulator.tensor(rows))
    kept = y.isfinite().any(dim=1).cpu().numpy()
    if not kept.any():
        raise DataError("The background has no row that can be predicted. Look for missing inputs.")
    if lost := len(background) - counts[kept].sum():
        warn(f"Left out {counted(lost, 'background row')} with a missing input or no prediction.")
    return rows[kept], counts[kept], y[kept]


def _distinct(x: Floats, background: Floats) -> tuple[Floats, np.ndarray, np.ndarray]:
    """The distinct rows, each row's place among them, and the place of each in the background or -1."""
    distinct, back = np.unique(x + 0.0, axis=0, return_inverse=True)
    place = {row.tobytes(): i for i, row in enumerate(background + 0.0)}
    return distinct, back.ravel(), np.array([place.get(row.tobytes(), -1) for row in distinct], dtype=np.intp)


def _exact(game: Game, x: Tensor, y: Tensor, known: np.ndarray) -> tuple[Tensor, Tensor]:
    """Values, and errors of zero. If the rows include the whole background, that part takes half the work."""
    shared = torch.tensor(known >= 0, device=x.device)
    if shared.sum() < len(game.background):
        values = _enumerated(game, x, y)
    else:
        values = x.new_empty(len(x), game.groups, y.shape[1])
        values[shared] = _enumerated(game, game.background, game.background_y, mirrored=True)[known[known >= 0]]
        values[~shared] = _enumerated(game, x[~shared], y[~shared])
    return values, values.new_zeros(()).expand_as(values)


def _float32_serves(means: Response, x: Tensor, y: Tensor, tolerance: float) -> bool:
    """Whether the quick predictions at `x` are close enough to `y`. A value averages many, so it is closer still."""
    if not tolerance:
        return False
    error = (means(x, exact=False) - y).abs().amax(dim=0)
    return bool((error <= tolerance * (y.amax(dim=0) - y.amin(dim=0)).clamp_max(1)).all())


def _check_size(rows: int, groups: int, outputs: int) -> None:
    if not rows:
        raise DataError("There are no rows to explain.")
    if rows * groups * outputs > MOST_VALUES:
        raise DataError(
            f"{counted(rows, 'row')} × {counted(groups, 'group')} × {counted(outputs, 'output')} is more than the "
            f"limit of {MOST_VALUES:,} values. Explain fewer rows, or choose outputs."
        )


def _check_work(rows: int, background: int, each: int) -> None:
    if (points := rows * background * each) > MOST_POINTS:
        raise EmulatorError(
            f"{counted(rows, 'row')} against {counted(background, 'background row')} would take {points:,} "
            f"predictions, and the limit is {MOST_POINTS:,}. Use fewer of either, fewer groups or a lower exact_up_to."
        )


def _warn_of_range(emulator: Emulator, *parts: Floats) -> None:
    """A mixed point is within the training range if the row and the background row are."""
    watch = RangeWatch(emulator)
    watch.see(emulator.tensor(np.vstack(parts)))
    watch.warn()


def _at_rows(values: Tensor, back: np.ndarray, sound: np.ndarray) -> Floats:
    whole = np.full((len(sound), *values.shape[1:]), np.nan)
    whole[sound] = values.cpu().numpy()[back]
    return whole


def _blank_undefined(values: Floats, errors: Floats, names: Sequence[str]) -> None:
    """One undefined prediction spoils all of a row's shares of that output."""
    undefined = ~np.isfinite(values.sum(axis=1))
    if rows := int(undefined.any(axis=1).sum()):
        values.swapaxes(1, 2)[undefined] = errors.swapaxes(1, 2)[undefined] = np.nan
        spoiled = listing(np.array(names)[undefined.any(axis=0)])
        warn(
            f"The Shapley values of {spoiled} are NaN in {counted(rows, 'row')}: "
            "an input is missing, or a prediction is NaN there or where the row is mixed with the background."
        )


def _labels(labels: pd.Index) -> pd.Index:
    """NetCDF cannot hold the tuples of a MultiIndex."""
    return pd.Index([", ".join(map(str, label)) for label in labels]) if labels.nlevels > 1 else row_labels(labels)
