"""The sections on history matching: what is ruled out, where NROY lies, each wave, and observations that conflict."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from emulators.data.categories import recorded_categories
from emulators.data.fields import field_results
from emulators.errors import counted, listing
from emulators.report import Results
from emulators.report.maps import MOST_FIELDS, draw_line, draw_map, split_dimensions
from emulators.report.plots import (
    BLUE,
    MOST_PANELS,
    RED,
    WIDTH,
    label_categories,
    label_of,
    mark_default,
    panel_grid,
    percent,
)

FEWEST_DRAWN = 30
MOST_POINTS = 200_000
MOST_PAIRED = 40
MOST_CONFLICTS = 50
SMALLEST_SHARE = 1e-3
"""A smaller region is written as a power of ten, and drawn as a density."""


@dataclass
class Densities:
    """Histograms of a match's points. For drawn candidates, values are the share of those in each cell that is NROY."""

    match: xr.Dataset

    def __post_init__(self) -> None:
        points = self.match["points"].to_numpy()
        points = points[:: max(1, len(points) // MOST_POINTS)]
        self.names = [str(name) for name in self.match["input"].to_numpy()]
        self.uniform = self.match.attrs["candidates"] == "uniform"
        self.scales = self.match["scale"].to_numpy()
        self.lower = np.minimum(self.match["lower"].to_numpy(), points.min(axis=0))
        self.upper = np.maximum(self.match["upper"].to_numpy(), points.max(axis=0))
        self.bins = int(np.clip((len(points) / 60) ** 0.5, 5, 20))
        fixed = self.upper <= self.lower
        self.levels = np.where(self.scales == "switch", np.minimum(self.upper - self.lower + 1, self.bins), self.bins)
        self.categories = recorded_categories(self.match)
        self.levels = np.where(np.isin(self.names, list(self.categories)), self.upper - self.lower + 1, self.levels)
        self.levels = np.where(fixed, 1, self.levels).astype(int)
        self.cells, self.drawn = self._cells(points), None
        """The cells of the NROY points; and of the candidates, unless those fill all cells evenly."""
        if self.uniform and "prior_points" in self.match:
            self.drawn = self._cells(self.match["prior_points"].to_numpy())
        self.gain = float(self.match["nroy_fraction"]) if self.uniform else 1.0

    def _cells(self, points: np.ndarray) -> list[np.ndarray]:
        return [
            np.clip(self.position(i, column) * self.levels[i], 0, self.levels[i] - 1).astype(np.intp)
            for i, column in enumerate(points.T)
        ]

    def position(self, i: int, values: np.ndarray) -> np.ndarray:
        """From an input's own units to [0, 1] along its axis."""
        low, high = self.lower[i], self.upper[i]
        if self.scales[i] == "log":
            values, low, high = np.log(values), np.log(low), np.log(high)
        if self.scales[i] == "switch":
            low, high = low - 0.5, high + 0.5
        return (values - low) / (high - low) if high > low else np.zeros_like(values) + 0.5

    def marginal(self, i: int) -> np.ndarray:
        return self._values(i)

    def pair(self, row: int, column: int) -> np.ndarray:
        return self._values(row, column)

    def _values(self, *inputs: int) -> np.ndarray:
        """NaN in a cell with too few candidates to tell."""
        kept, drawn = self._shares(*inputs)
        if self.drawn is None:
            return self.gain * kept / drawn
        return (self.gain * kept / np.where(drawn * len(self.drawn[0]) >= FEWEST_DRAWN, drawn, np.nan)).clip(max=1)

    def _shares(self, *inputs: int) -> tuple[np.ndarray, np.ndarray]:
        """The share of the NROY points that lies in each cell, and the share of the candidates."""
        shape = self.levels[list(inputs)]

        def histogram(cells: list[np.ndarray]) -> np.ndarray:
            flat = np.ravel_multi_index([cells[i] for i in inputs], shape)
            return np.bincount(flat, minlength=shape.prod()).reshape(shape) / len(flat)

        return histogram(self.cells), np.full(shape, 1 / shape.prod()) if self.drawn is None else histogram(self.drawn)

    @cached_property
    def constraint(self) -> np.ndarray:
        """How far each input is from its prior, beyond sampling noise: alone, or jointly with its strongest partner."""
        alone = np.array([self._divergence(i) for i in range(len(self.names))])
        joint = np.zeros_like(alone)
        leading = np.argsort(-alone, kind="stable")[:MOST_PAIRED]
        for position, i in enumerate(leading):
            for j in leading[:position]:
                shared = (self._divergence(i, j) - alone[i] - alone[j]) / 2
                joint[[i, j]] = np.maximum(joint[[i, j]], shared)
        return alone + joint

    @property
    def ranked(self) -> list[int]:
        return np.argsort(-self.constraint, kind="stable").tolist()

    def _divergence(self, *inputs: int) -> float:
        kept, drawn = self._shares(*inputs)
        seen, samples = (kept > 0) & (drawn > 0), [cells[0] for cells in (self.cells, self.drawn) if cells]
        noise = (kept.size - 1 + 3 * (2 * (kept.size - 1)) ** 0.5) / 2 * sum(1 / len(own) for own in samples)
        return max(0.0, float((kept[seen] * np.log(kept[seen] / drawn[seen])).sum() - noise))


def match_densities(found: Results) -> Densities | None:
    """They are kept beside the match, as they take a while, and both its sentences and its figures need them."""
    if "densities" not in found:
        found["densities"] = [Densities(match) if match.sizes["point"] else None for match in found["match"]]
    return found["densities"][0]


def match_sentences(found: Results) -> Iterator[str]:
    (match,), densities = found["match"], match_densities(found)
    total, names = match.sizes["row"], match["observation"].to_numpy()
    if "responsible" in match:
        shared = "conflicting" in match and bool((match["conflicting"].to_numpy().sum(axis=1) > 1).any())
        blame = "" if shared else f" The observation of {match['responsible'].item()} is most responsible."
        yield f"All {total:,} candidates are ruled out.{blame} {match.attrs.get('empty', '')}".strip()
    else:
        ruled_out = match["ruled_out"].to_numpy()
        whole = "the space is" if match.attrs["candidates"] == "sampled" else f"{total:,} candidates are"
        yield (
            f"{percent(match['nroy_fraction'].item())} (± {100 * match['nroy_fraction_error'].item():.2g}) "
            f"of {whole} not ruled out yet (NROY)."
            + (
                f" The observation of {names[ruled_out.argmax()]} rules out the most, {percent(ruled_out.max())}."
                if ruled_out.any()
                else ""
            )
        )
    if "truth_kept" in match and "responsible" not in match:
        yield _truth_sentence(match["truth_kept"].item(), match.attrs)
    if collapsed := float(match.get("collapsed_fraction", 0)):
        yield f"Runs collapse in {percent(collapsed)} of the space, and miss the observations there."
    if failing := float(match.get("likely_to_fail_fraction", 0)):
        yield (
            f"Runs are likely to fail at {percent(failing / match['nroy_fraction'].item())} of the NROY candidates. "
            "That does not rule them out, but a next wave keeps away from them."
        )
    if (
        densities
        and densities.uniform
        and (leading := [densities.names[i] for i in densities.ranked[:4] if densities.constraint[i] > 0])
    ):
        yield f"The most constrained inputs are {listing(leading)}."
    if "runs_meeting" in match:
        meeting, lost = int(match["runs_meeting"]), int(match["runs_wrongly_ruled_out"])
        yield (
            f"Of the {counted(meeting, 'training run')} whose true outputs meet the observations, "
            f"{lost:,} would be ruled out when held out."
            if meeting
            else "No training run meets the observations, so the match could not be checked against one."
        )
    if skipped := int(match["skipped_observations"]):
        yield f"Skipped for want of a value: {counted(skipped, 'observation')}."
    if undefined := int(match["undefined"]):
        yield f"Ruled out because their prediction is NaN: {counted(undefined, 'candidate')}."


def _truth_sentence(kept: float, attrs: Mapping[Any, Any]) -> str:
    chance = f"If the stated errors are right, the chance that the true parameters are kept is {100 * kept:.1f} %."
    if "confidence" in attrs or kept >= 0.95:
        return chance
    return f"{chance} A fixed cutoff does not control that chance: leave it out to match at a stated confidence."


def limits_sentences(found: Results) -> list[str]:
    return [
        f"The predicted mean is within all the limits for {percent(found['limits'][0]['within_fraction'].item())} of "
        "candidates. That simpler test ignores the emulator's error, so it rules out more than is safe."
    ]


def misfits(match: xr.Dataset) -> list[xr.DataArray]:
    """The misfit of each field that a match observed, over at most two dimensions."""
    found = []
    for name, result in list(field_results(match, "misfit").items())[:MOST_FIELDS]:
        pooled, drawn = split_dimensions(misfit := result["misfit"].squeeze(drop=True))
        found.append(misfit.mean(pooled).transpose(*drawn).assign_attrs(name=name, pooled=pooled))
    return found


def misfit_map(misfit: xr.DataArray) -> Figure:
    figure = Figure(figsize=(0.7 * WIDTH, 3.2), layout="constrained")
    axes, label = figure.add_subplot(title=label_of(misfit.attrs["name"], most=60)), "misfit, in standard deviations"
    if misfit.ndim == 2:
        axes.set_facecolor("0.85")
        figure.colorbar(draw_map(axes, misfit, cmap="RdBu_r", vmin=-4, vmax=4), label=label, extend="both")
    else:
        draw_line(axes, misfit, 0, ".")
        axes.set_ylabel(label)
    return figure


def marginals(densities: Densities) -> Figure:
    shown = densities.ranked[:MOST_PANELS]
    figure, panels = panel_grid(len(shown), 7, 1.45, "", _measure(densities))
    top = max(np.nanmax(densities.marginal(i)) for i in shown)
    for position, (axes, i) in enumerate(zip(panels, shown, strict=True)):
        values = densities.marginal(i)
        axes.stairs(np.nan_to_num(values), np.linspace(0, 1, len(values) + 1), fill=True, color=BLUE)
        axes.axvline(_default(densities, i), color=RED, linewidth=1.2)
        axes.set_title(label_of(densities.names[i], most=18), y=1)
        axes.set(xlim=(0, 1), ylim=(0, 1.03 * top))
        _set_ticks(axes, "x", densities, i)
        if position % 7:
            axes.set_yticks([])
        elif densities.uniform:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def pairs(densities: Densities, count: int = 6) -> Figure:
    """The most constrained inputs against each other."""
    shown = densities.ranked[:count]
    size = len(shown) - 1
    side = 1.6 * size + 2.4
    figure = Figure(figsize=(side + 1, side))
    edges: dict[str, Any] = {"left": 1 / (side + 1), "right": (side - 0.3) / (side + 1), "bottom": 0.7 / side}
    grid = figure.add_gridspec(size, size, top=0.98, wspace=0.1, hspace=0.1, **edges)
    cells = {
        (row, column): densities.pair(shown[row + 1], shown[column]) for row in range(size) for column in range(row + 1)
    }
    top = _top(densities, max(np.nanmax(values) for values in cells.values()))
    for (row, column), values in cells.items():
        i, j = shown[row + 1], shown[column]
        axes = figure.add_subplot(grid[row, column])
        image = axes.imshow(values, origin="lower", extent=(0, 1, 0, 1), vmin=0, vmax=top, aspect="auto")
        mark_default(axes, _default(densities, j), _default(densities, i))
        axes.set(xticks=[], yticks=[])
        if row == size - 1:
            _set_ticks(axes, "x", densities, j)
            axes.set_xlabel(label_of(densities.names[j], most=20))
        if column == 0:
            _set_ticks(axes, "y", densities, i)
            axes.set_ylabel(label_of(densities.names[i], most=20))
    _colour_bar(figure, image, densities, side / (side + 1))
    return figure


def all_pairs(densities: Densities) -> Figure:
    """Every pair as one picture, since hundreds of separate axes would be slow to draw."""
    shown = densities.ranked[:MOST_PAIRED]
    size, bins = len(shown) - 1, densities.bins
    pitch = bins + 1
    mosaic = np.full((size * pitch, size * pitch), np.nan)
    for row in range(size):
        for column in range(row + 1):
            values = densities.pair(shown[row + 1], shown[column])[::-1]
            stretched = np.ix_(*(np.arange(bins) * length // bins for length in values.shape))
            mosaic[row * pitch : row * pitch + bins, column * pitch : column * pitch + bins] = values[stretched]
    figure = Figure(figsize=(WIDTH, WIDTH))
    axes = figure.add_axes((0.14, 0.14, 0.85, 0.85), frameon=False)
    image = axes.imshow(mosaic, vmin=0, vmax=_top(densities, np.nanmax(mosaic)), interpolation="nearest")
    centres, names = np.arange(size) * pitch + bins / 2, [label_of(densities.names[i], most=20) for i in shown]
    axes.set_xticks(centres, names[:-1], rotation=90)
    axes.set_yticks(centres, names[1:])
    _colour_bar(figure, image, densities, 0.88)
    return figure


def _colour_bar(figure: Figure, image: Any, densities: Densities, left: float) -> None:
    axes = figure.add_axes((left, 0.55, 0.02, 0.4))
    figure.colorbar(image, axes, label=_measure(densities), format=PercentFormatter(1) if densities.uniform else None)


def _top(densities: Densities, largest: float) -> float:
    """Sampling noise can lift an estimated share above 1."""
    return min(largest, 1) if densities.uniform else largest


def _measure(densities: Densities) -> str:
    return "share not ruled out" if densities.uniform else "density of NROY points"


def _default(densities: Densities, i: int) -> float:
    return float(densities.position(i, densities.match["default"].to_numpy()[i : i + 1])[0])


def _set_ticks(axes: Axes, side: str, densities: Densities, i: int) -> None:
    """Two round values well inside the range, so that neighbouring panels' labels do not touch."""
    low, high = densities.lower[i], densities.upper[i]
    if categories := densities.categories.get(densities.names[i]):
        values = np.arange(low, high + 1)
        label_categories(axes, densities.position(i, values), categories[int(low) : int(high) + 1], side)
        return
    if densities.scales[i] == "switch" or low == high:
        values = np.array([low, high])
    elif densities.scales[i] == "log":
        digits = max(1, 2 - math.floor(math.log10(math.log(high / low))) - (high > 8 * low))
        values = np.array([float(f"{low * (high / low) ** share:.{digits}g}") for share in (0.2, 0.8)])
    else:
        values = np.round(low + (high - low) * np.array([0.2, 0.8]), -math.floor(math.log10((high - low) / 6)))
    axis = axes.xaxis if side == "x" else axes.yaxis
    axis.set_ticks(densities.position(i, values), [f"{value + 0:.7g}" for value in values])


def waves_sentences(found: Results) -> list[str]:
    return [line for status in found["waves"] for line in status_sentences(status)]


def status_sentences(status: xr.Dataset) -> list[str]:
    if not (matched := int(status["matched"].sum())):
        return [f"No wave is matched yet. Recorded: {int(status['recorded'].sum()):,} of the study's runs."]
    last = status.isel(wave=matched - 1)
    left = _volume(float(last["nroy_fraction"]), float(last["nroy_fraction_error"]))
    lines = [f"After {counted(matched, 'wave')}, {left} of the space is not ruled out yet (NROY)."]
    if not np.isnan(kept := float(last.get("truth_kept", np.nan))):
        lines.append(_truth_sentence(kept, status.attrs))
    if held := [row for row in wave_checks(status) if row["matched_wave"] == matched - 1 and row["held_back"]]:
        reasons = listing(f"{row['observation']} ({row['held_back']})" for row in held)
        lines.append(f"Held back from ruling anything out in wave {matched - 1}: {reasons}.")
    if status.sizes["lost_run"]:
        lines.append(
            f"Of {counted(int(status['meeting'].sum()), 'run')} that meet the observations, some are ruled out, so an "
            f"emulator was wrong there: {listing(status['wrongly_ruled_out'].to_numpy(), 5)}."
        )
    return [*lines, status.attrs["advice"]]


def _volume(fraction: float, error: float | None = None) -> str:
    if np.isnan(fraction):
        return "–"
    if 0 < fraction < SMALLEST_SHARE:
        return f"{fraction:.2g}" + (f" (± {error:.1g})" if error else "")
    return percent(fraction) + (f" (± {100 * error:.2g})" if error else "")


def wave_table(status: xr.Dataset) -> pd.DataFrame:
    """One row of text for each wave."""
    waves = [status.isel(wave=i) for i in range(status.sizes["wave"])]
    columns = {name.capitalize(): status[name].to_numpy() for name in ("wave", "runs", "recorded", "failed")}
    return pd.DataFrame(columns).assign(
        Meeting=[f"{int(wave['meeting']):,}" if wave["matched"] else "–" for wave in waves],
        NROY=[_volume(float(wave["nroy_fraction"]), float(wave["nroy_fraction_error"])) for wave in waves],
    )


def wave_checks(status: xr.Dataset) -> list[dict]:
    """Each observed output's check in each wave."""
    columns = status[
        [name for name, array in status.data_vars.items() if array.dims == ("matched_wave", "observation")]
    ]
    return columns.to_dataframe(["matched_wave", "observation"]).reset_index().to_dict("records")


def wave_densities(status: xr.Dataset) -> Densities | None:
    """Of the points that pass every matched wave."""
    if not status.sizes.get("point"):
        return None
    fraction = float(status["nroy_fraction"].dropna("wave")[-1])
    match = status[[name for name in ("points", "prior_points") if name in status]].assign(nroy_fraction=fraction)
    return Densities(match.assign_attrs(candidates="uniform" if fraction >= SMALLEST_SHARE else "ladder"))


def shrinkage(status: xr.Dataset) -> Figure:
    shown = status[["nroy_fraction", "nroy_fraction_error"]].where(status["nroy_fraction"] > 0, drop=True)
    figure = Figure(figsize=(5.5, 2.8), layout="constrained")
    axes = figure.add_subplot(yscale="log", ylabel="share of the space left")
    fraction, error = [1, *shown["nroy_fraction"].to_numpy()], [0, *(2 * shown["nroy_fraction_error"].to_numpy())]
    axes.errorbar(range(len(fraction)), fraction, error, fmt="o-", color=BLUE)
    axes.set_xticks(range(len(fraction)), ["start", *(f"wave {wave}" for wave in shown["wave"].to_numpy())])
    axes.set_ylim(top=1.2, bottom=min(0.09, min(fraction) / 2))
    axes.yaxis.set_major_formatter(lambda value, _: _volume(value))
    axes.tick_params(axis="y", which="minor", labelleft=False)
    return figure


def conflicts_sentences(found: Results) -> list[str]:
    """An empty match has its conflicts in its own sentence."""
    return [result.attrs["conflicts"] for result in found["conflicts"] if "nroy" not in result]


def conflict_sets(result: xr.Dataset) -> list[list[str]]:
    return [_observed(result)[row].tolist() for row in result["conflicting"].to_numpy()[:MOST_CONFLICTS]]


def troubled(result: xr.Dataset) -> list[dict[Any, Any]]:
    """A row for each observation that is in a conflict, left out of the largest set, or in tension."""
    columns = {key: result[key].to_numpy() for key in ("compatible", "needed_discrepancy", "tension", "in_tension")}
    columns |= {"name": _observed(result), "conflicts": result["conflicting"].sum("conflict").to_numpy()}
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return [row for row in rows if row["conflicts"] or row["in_tension"] or not row["compatible"]]


def _observed(result: xr.Dataset) -> Any:
    return result[result["compatible"].dims[0]].to_numpy()
