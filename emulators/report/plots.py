"""What the report's sections share: colours, labels and grids of panels. Draw every figure under `STYLE`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, RED, GREY = "#2a6f97", "#d1342f", "#8a949c"
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    # Names come from users' files: a dollar sign is not the start of a formula.
    "text.parse_math": False,
    "text.usetex": False,
}
WIDTH = 10.5
MOST_PANELS = 48
MOST_DOTS = 2000
LETTER = 0.072
"""The width of one, in inches."""


def percent(share: float) -> str:
    """Three figures, and never a rounded 100 for what is not all."""
    value = 100 * float(share)
    return f"{value:.3g} %" if value < 99.95 or value == 100 else f"{value:.10g} %"


def label_of(name: object, units: object = "", most: int = 26) -> str:
    """In at most this many letters: a long name loses its middle, and the units are given if they fit."""
    text = str(name) if len(str(name)) <= most else f"{str(name)[: most // 2]}…{str(name)[1 - most // 2 :]}"
    return f"{text} ({units})" if str(units) not in ("", "1") and len(text) + len(str(units)) < most else text


def panel_grid(count: int, columns: int, height: float, x_label: str, y_label: str) -> tuple[Figure, Iterator[Axes]]:
    """Panels of a fixed size. Margins are set by hand, as automatic layout draws everything twice."""
    width = WIDTH * (min(count, columns) + 0.4) / (columns + 0.4)
    columns, rows = min(count, columns), math.ceil(count / columns)
    total = rows * height + 0.35
    figure = Figure(figsize=(width, total))
    grid = figure.add_gridspec(
        rows,
        columns,
        left=0.8 / width,
        right=1 - 0.2 / width,
        top=1 - 0.3 / total,
        bottom=0.6 / total,
        wspace=0.32,
        hspace=0.62 / (height - 0.62),
    )
    figure.supxlabel(x_label, fontsize=9.5, y=0.04 / total)
    figure.supylabel(y_label, fontsize=9.5, x=0.04 / width)
    return figure, (figure.add_subplot(grid[divmod(i, columns)]) for i in range(count))


def label_categories(axes: Axes, places: Any, categories: Sequence[str], side: str = "x") -> None:
    """Name each category: below the panel if the words fit side by side, and otherwise across its own strip."""
    width, height = (pixels / axes.figure.dpi for pixels in axes.bbox.size)
    if side == "x" and LETTER * len(categories) * max(map(len, categories)) <= width:
        axes.set_xticks(places, categories, fontsize=8)
        return
    along, across = (width, height) if side == "x" else (height, width)
    size = min(7, 50 * along / len(categories))
    style: dict[str, Any] = {"fontsize": size, "bbox": {"color": "white", "alpha": 0.8, "pad": 0.5, "linewidth": 0}}
    (axes.set_xticks if side == "x" else axes.set_yticks)([])
    for place, category in zip(places, categories, strict=True):
        text = label_of(category, most=int(115 * across / size))
        if side == "x":
            axes.text(place, 0.04, text, transform=axes.get_xaxis_transform(), rotation=90, ha="center", **style)
        else:
            axes.text(0.04, place, text, transform=axes.get_yaxis_transform(), va="center", **style)


def mark_default(axes: Axes, x: float, y: float) -> None:
    """The default values of a pair of inputs, which do not move the limits of their plot."""
    axes.plot(x, y, "o", color=RED, markeredgecolor="white", scalex=False, scaley=False)
