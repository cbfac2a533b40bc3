"""The figures of importance, after ML-AMPSIT: through time, by level and on maps, from a `View` of each output."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from emulators.data.coordinates import is_time
from emulators.report.plots import BLUE, GREY, WIDTH, label_of, panel_grid

SCORES = {"r2": "R²", "mse": "MSE", "mae": "MAE", "p_value": "p-value"}
MEASURES = (
    *SCORES, "weight", "consensus", "disagreement", "rank", "constant",
    "first", "total", "second", "permutation", "change", "enough",
)  # fmt: skip
TITLES = {
    "lasso": "LASSO", "svm": "SVM", "cart": "CART", "random_forest": "random forest", "xgboost": "XGBoost",
    "gp": "GP", "bayesian_ridge": "Bayesian ridge", "mars": "MARS",
}  # fmt: skip
LEADING_DIMS = ("runs", "estimator", "input", "other_input")
_TIMES = ("time", "step", "year", "month", "day", "hour")
_LEVELS = ("lev", "plev", "depth", "height", "layer", "soil", "bottom_top", "altitude")
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#5c4033")
"""For the leading inputs. The rest are grey."""
MOST_PLACES, MOST_PANELS, MOST_BARS, MOMENTS = 4, 12, 10, 4
At = dict[Hashable, int]


@dataclass(frozen=True)
class View:
    name: str
    data: xr.Dataset
    """`importance` and its companions, by their short names."""
    scalars: bool = False
    """Whether the one dimension, `output`, runs over separate outputs."""

    @property
    def dims(self) -> list[Hashable]:
        return [dim for dim in self.data["importance"].dims if dim not in LEADING_DIMS]

    @property
    def inputs(self) -> list[str]:
        return list(map(str, self.data["input"].to_numpy()))

    @property
    def estimators(self) -> list[str]:
        return [TITLES.get(name, name) for name in map(str, self.data["estimator"].to_numpy())]

    @property
    def time(self) -> Hashable | None:
        return next((d for d in self._long if str(d).casefold() in _TIMES or is_time(self.data[d])), None)

    @property
    def level(self) -> Hashable | None:
        named = (d for d in self._long if str(d).casefold().startswith(_LEVELS) or str(d).casefold() == "z")
        return next(named, next((d for d in self._long if self.data[d].attrs.get("axis") == "Z"), None))

    @property
    def places(self) -> list[Hashable]:
        return [dim for dim in self.dims if dim not in (self.time, self.level)]

    @property
    def _long(self) -> list[Hashable]:
        return [dim for dim in self.dims if self.data.sizes[dim] > 1]

    def labels(self, dim: Hashable) -> list[str]:
        coord = self.data[dim]
        if is_time(coord):
            texts = coord.dt.strftime("%Y-%m-%d %H:%M:%S").to_numpy().tolist()
            end = next((end for end in (" 00:00:00", ":00") if all(text.endswith(end) for text in texts)), "")
            return [text.removesuffix(end) for text in texts]
        exact = [str(value) for value in coord.to_numpy()]
        short = [f"{value:.6g}" for value in coord.to_numpy()] if coord.dtype.kind == "f" else exact
        return short if len(set(short)) == len(short) else exact

    def where(self, at: dict[Hashable, int]) -> str:
        """Such as `land, level 1`."""
        words = {dim for dim in at if self.data[dim].dtype.kind in "OUST" or is_time(self.data[dim])}
        return ", ".join(("" if dim in words else f"{dim} ") + self.labels(dim)[i] for dim, i in at.items())

    def flat(self, measure: str) -> np.ndarray:
        """With all the output's own dimensions as one last axis."""
        array = self.data[measure].transpose(
            *(dim for dim in LEADING_DIMS if dim in self.data[measure].dims), *self.dims
        )
        return array.to_numpy().astype(float).reshape(*array.shape[: array.ndim - len(self.dims)], -1)

    @cached_property
    def varying(self) -> np.ndarray:
        """The cells that were analysed, being neither masked nor constant."""
        r2 = self.flat("r2")
        return np.isfinite(r2).reshape(-1, r2.shape[-1]).any(axis=0)

    @property
    def varies(self) -> bool:
        return bool(self.varying.any())

    @cached_property
    def mean(self) -> xr.Dataset:
        """Over the cells that vary. Scores are medians, as one bad fit has no lower limit."""
        shape = [self.data.sizes[dim] for dim in self.dims]
        own = self.data.where(xr.DataArray(self.varying.reshape(shape), dims=self.dims))
        if not self.dims:
            return own
        scores = [name for name in own if name in SCORES]
        # A median of nothing warns, and a mean does not.
        medians = own[scores].where(own[scores].notnull().any(self.dims), 0).median(self.dims)
        return own.mean(self.dims).assign(medians.where(own[scores].notnull().any(self.dims)))

    @cached_property
    def order(self) -> list[int]:
        """The inputs, the most important first."""
        mean = self.mean.isel(runs=-1, missing_dims="ignore")
        shares = mean["consensus"].fillna(mean["importance"].mean("estimator")).fillna(0).to_numpy()
        return np.argsort(-shares, kind="stable").tolist()


def first_varying(found: list[View], most: int) -> list[View]:
    """The first outputs that vary, with the scalars one by one."""
    each = []
    for view in found:
        if view.scalars:
            names = view.labels("output")
            each += [View(names[i], view.data.isel(output=i, drop=True)) for i in np.flatnonzero(view.varying)[:most]]
        elif view.varies:
            each.append(view)
    return each[:most]


def views(result: xr.Dataset) -> list[View]:
    if "estimator" not in result.dims:  # A file that release 0.3.0 wrote.
        result = result.rename(method="estimator")
    # Each of `data_vars` takes a pass over all the variables, and there may be tens of thousands.
    names = [str(name) for name, array in result.variables.items() if array.attrs.get("measure") == "importance"]

    def keys(name: str) -> dict[str, str]:
        found = {short: f"{name}.{short}" for short in MEASURES}
        return {"importance": name} | {short: key for short, key in found.items() if key in result.variables}

    found, scalars = [], []
    for name in names:
        if set(result.variables[name].dims) <= set(LEADING_DIMS):
            scalars.append(name)
        else:
            found.append(View(name, _whole(xr.Dataset({short: result[key] for short, key in keys(name).items()}))))
    if not scalars:
        return found
    each = list(map(keys, scalars))
    stacked = {short: xr.Variable.concat([result.variables[own[short]] for own in each], "output") for short in each[0]}
    coords = {dim: result[dim].variable for dim in LEADING_DIMS if dim in result.coords}
    data = xr.Dataset(stacked, {"output": scalars, **coords}).transpose(..., "output")
    return [View(scalars[0] if len(scalars) == 1 else "scalar outputs", _whole(data), scalars=True), *found]


def _whole(data: xr.Dataset) -> xr.Dataset:
    """Permutation importance has one method, which is its own consensus where it beats the mean."""
    if "consensus" in data:
        return data
    return data.assign(consensus=data["importance"].where(data["r2"] > 0).mean("estimator"))


def _panels(count: int, columns: int, height: float, x_label: str, y_label: str) -> tuple[Figure, list[Axes]]:
    """The page's grid of panels, under a strip for the legend."""
    figure, panels = panel_grid(count, columns, height, x_label, y_label)
    axes, (width, tall) = list(panels), figure.get_size_inches()
    figure.set_size_inches(max(width, 7), tall + 0.5)
    for panel in axes:
        left, bottom, wide, high = panel.get_position().bounds
        panel.set_position((left, bottom * tall / (tall + 0.5), wide, high * tall / (tall + 0.5)))
    return figure, axes


def _legend(figure: Figure, axes: Axes, names: Sequence[str]) -> None:
    """Names are passed apart from the lines, as Matplotlib hides a label that starts with an underscore."""
    short = [label_of(name, most=18) for name in names]
    columns = math.ceil(len(short) / math.ceil(sum(0.5 + 0.08 * len(name) for name in short) / figure.get_figwidth()))
    figure.legend(
        axes.lines[: len(short)],
        short,
        loc="upper center",
        ncols=columns,
        frameon=False,
        handlelength=1.4,
        columnspacing=1,
    )


def colours(view: View) -> list[str]:
    """By input. While there are enough colours, each keeps its own from figure to figure."""
    first = view.order if len(view.inputs) > len(COLOURS) else range(len(view.inputs))
    own = dict(zip(first, COLOURS, strict=False))
    return [own.get(i, GREY) for i in range(len(view.inputs))]


def _estimator_colour(index: int) -> tuple[float, ...]:
    return colormaps["Dark2"](index % 8)


def _along(view: View, dim: Hashable, axes: Axes, upright: bool = False) -> np.ndarray:
    """Positions on an axis for a dimension. Dates and names go by their order."""
    axis, coord = axes.yaxis if upright else axes.xaxis, view.data[dim]
    if coord.dtype.kind in "iuf":
        axis.set_major_locator(MaxNLocator(5, integer=coord.dtype.kind != "f"))
        down = coord.attrs.get("positive") == "down" or str(dim).casefold().startswith(("depth", "soil", "plev"))
        axis.set_inverted(upright and down)
        return coord.to_numpy()
    labels = [label.replace(" ", "\n") for label in view.labels(dim)]
    axis.set_major_locator(MaxNLocator(2 if axes.get_position().width < 0.3 else 4, integer=True))
    axis.set_major_formatter(FuncFormatter(lambda at, _: labels[int(at)] if 0 <= at < len(labels) else ""))
    axis.set_tick_params(labelsize=7)
    return np.arange(len(labels))


def _shares(axes: Axes, view: View, shares: xr.DataArray, dim: Hashable, upright: bool = False) -> None:
    at, values = _along(view, dim, axes, upright), shares.transpose("input", dim).to_numpy()
    values = np.where(np.nansum(values, axis=0) > 0, values, np.nan)
    own = colours(view)
    for i in view.order[: 3 * len(COLOURS)]:
        colour, width = own[i], 0.5 if own[i] == GREY else 1.4
        axes.plot(*(at, values[i])[:: -1 if upright else 1], ".-" if len(at) < 15 else "-", color=colour, lw=width)
    (axes.set_xlim if upright else axes.set_ylim)(0, 1.02)


def _scores(axes: Axes, view: View, scores: xr.DataArray, dim: Hashable, upright: bool = False) -> None:
    at, values = _along(view, dim, axes, upright), scores.transpose("estimator", dim).to_numpy()
    for i, own in enumerate(values):
        axes.plot(
            *(at, own)[:: -1 if upright else 1], ".-" if len(at) < 15 else "-", color=_estimator_colour(i), lw=1.1
        )
    if scores.name == "r2":
        axes.set_ylim(max(-0.25, np.nanmin(values, initial=0.9) - 0.03), 1.02)


def _leading(view: View) -> list[str]:
    return [view.inputs[i] for i in view.order[: len(COLOURS)]]


def spots(view: View) -> list[At]:
    """A few places with values that vary, spread over all of those."""
    varying = xr.DataArray(view.varying.reshape([view.data.sizes[dim] for dim in view.dims]), dims=view.dims)
    found = np.argwhere(varying.any([dim for dim in view.dims if dim not in view.places]).to_numpy())
    chosen = np.linspace(0, len(found) - 1, min(len(found), MOST_PLACES)).round().astype(int)
    return [dict(zip(view.places, row.tolist(), strict=True)) for row in found[chosen]]


def series(view: View) -> list[At]:
    return [spot | ({view.level: 0} if view.level else {}) for spot in spots(view)]


def overview(found: list[View]) -> Figure:
    """The consensus as bars, and each method as a dot."""
    each = first_varying(found, MOST_PANELS)
    bars = min(MOST_BARS, len(each[0].inputs))
    figure, panels = _panels(len(each), 3 if len(each) > 2 else 2, 0.95 + 0.22 * bars, "share of importance", "")
    room = (0.075 * max(len(label_of(name, most=16)) for name in each[0].inputs) - 0.4) / figure.get_figwidth()
    for axes, view in zip(panels, each, strict=True):
        top, (left, bottom, wide, high) = view.order[:bars], axes.get_position().bounds
        axes.set_position((left + max(room, 0), bottom, wide - max(room, 0), high))
        axes.barh(range(bars), np.nan_to_num(view.mean["consensus"].to_numpy()[top]), color=BLUE, alpha=0.3)
        for i, own in enumerate(view.mean["importance"].transpose("estimator", "input").to_numpy()):
            offset = 0.55 * ((i + 0.5) / len(view.estimators) - 0.5)
            axes.plot(own[top], np.arange(bars) + offset, "o", color=_estimator_colour(i), markersize=3.5)
        axes.set_yticks(range(bars), [label_of(view.inputs[i], most=16) for i in top])
        axes.set(xlim=(0, None), ylim=(bars - 0.5, -0.5))
        axes.set_title(label_of(view.name), y=1)
    _legend(figure, panels[0], each[0].estimators)
    return figure


def through_time(view: View) -> Figure:
    figure, panels = _panels(len(series(view)), 2, 2.8, str(view.time), "consensus share")
    for axes, at in zip(panels, series(view), strict=True):
        _shares(axes, view, view.data["consensus"].isel(at), view.time)
        axes.set_title(label_of(view.where(at), most=60), y=1)
    _legend(figure, panels[0], _leading(view))
    return figure


def by_estimator(subject: tuple[View, At, Hashable]) -> Figure:
    view, at, dim = subject
    figure, panels = _panels(len(view.estimators), 4, 2.1, str(dim), "share")
    for i, axes in enumerate(panels):
        _shares(axes, view, view.data["importance"].isel(at).isel(estimator=i), dim)
        axes.set_title(view.estimators[i], y=1)
        if i:
            axes.sharex(panels[0])
    _legend(figure, panels[0], _leading(view))
    return figure


def scores_through_time(view: View) -> Figure:
    wanted = [(at, score) for at in series(view) for score in ("r2", "mse", "mae")]
    figure, panels = _panels(len(wanted), 3, 2.2, str(view.time), "held-out score")
    for axes, (at, score) in zip(panels, wanted, strict=True):
        _scores(axes, view, view.data[score].isel(at), view.time)
        axes.set_title(label_of(": ".join(filter(None, (SCORES[score], view.where(at)))), most=42), y=1)
    _legend(figure, panels[0], view.estimators)
    return figure


def _profiles(view: View) -> tuple[list[At], int]:
    """Each place at the time in each quarter when the shares differ most between levels; and how many times."""
    if not view.time:
        return spots(view), 1
    shares = view.data["consensus"]
    spread = abs(shares - shares.mean([view.level])).fillna(0)
    change = spread.sum([dim for dim in spread.dims if dim != view.time]).to_numpy()
    parts = np.array_split(np.arange(len(change)), min(MOMENTS, len(change)))
    steps = [int(part[change[part].argmax()]) for part in parts]
    return [spot | {view.time: step} for spot in spots(view) for step in steps], len(steps)


def by_level(subject: tuple[View, str]) -> Figure:
    view, measure = subject
    wanted, times = _profiles(view)
    label = "consensus share" if measure == "consensus" else f"held-out {SCORES[measure]}"
    figure, panels = _panels(len(wanted), times if times > 1 else 4, 2.5, label, str(view.level))
    for axes, at in zip(panels, wanted, strict=True):
        (_shares if measure == "consensus" else _scores)(axes, view, view.data[measure].isel(at), view.level, True)
        axes.set_title(label_of(view.where(at), most=30), y=1, fontsize=8.5)
        axes.locator_params("x", nbins=3)
    _legend(figure, panels[0], _leading(view) if measure == "consensus" else view.estimators)
    return figure


def is_map(view: View) -> bool:
    return len(view.places) == 2 and all(
        view.data[d].dtype.kind in "iuf" and view.data[d].size > 1 for d in view.places
    )


def leader_map(view: View) -> Figure:
    shares = view.data["consensus"].mean([dim for dim in view.dims if dim not in view.places])
    shares = shares.isel(input=view.order).transpose("input", *view.places).sortby(view.places)
    ranks = shares.fillna(0).argmax("input").where(shares.notnull().any("input")).to_numpy()
    figure, (axes,) = _panels(1, 1, 0.42 * WIDTH, *map(str, view.places[::-1]))
    own = [colours(view)[i] for i in view.order]
    edges = (shares[dim] for dim in view.places[::-1])
    axes.pcolormesh(*edges, ranks, cmap=ListedColormap(own), vmin=-0.5, vmax=len(own) - 0.5)
    for colour in own:
        axes.plot([], [], "s", color=colour)
    _legend(figure, axes, _leading(view))
    return figure


def paired(found: list[View]) -> list[View]:
    return first_varying([view for view in found if "second" in view.data and len(view.inputs) > 1], MOST_PANELS // 2)


def interactions(each: list[View]) -> Figure:
    columns = min(len(each), 3)
    rows, side = math.ceil(len(each) / columns), min(WIDTH / columns, 4.6)
    figure = Figure(figsize=(side * columns, 0.85 * side * rows), layout="compressed")
    for number, view in enumerate(each, 1):
        top, axes = view.order[:MOST_BARS], figure.add_subplot(rows, columns, number)
        values = view.mean["second"].to_numpy()[np.ix_(top, top)].clip(0)
        image = axes.imshow(values, "Blues", vmin=0, vmax=np.nanmax(values, initial=0.01))
        names = [label_of(view.inputs[i], most=14) for i in top]
        axes.set_xticks(range(len(top)), names, rotation=90)
        axes.set_yticks(range(len(top)), names)
        axes.set(facecolor="#d5dbe0", title=label_of(view.name))
        figure.colorbar(image, shrink=0.7)
    return figure


def averaged(view: View) -> View:
    return View(view.name, view.mean)


def scores_by_size(view: View) -> Figure:
    figure, panels = _panels(3, 3, 2.5, "runs", "held-out score")
    for axes, score in zip(panels, ("r2", "mse", "mae"), strict=True):
        _scores(axes, view, view.mean[score], "runs")
        axes.set_title(SCORES[score], y=1)
    _legend(figure, panels[0], view.estimators)
    return figure
