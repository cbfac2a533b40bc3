"""Sentences, the table and the figure of a screening. Draw it under `plots.STYLE`."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from emulators.errors import counted, listing
from emulators.report.plots import BLUE, GREY, LETTER, RED, WIDTH, label_of

MOST_INPUTS, MOST_PANELS = 60, 8


def sentences(results: list[xr.Dataset]) -> list[str]:
    found = []
    for result in results:
        ranked, total = result.sortby("rank"), counted(result.sizes["input"], "parameter")
        outputs, inputs, selected = (ranked[name].to_numpy() for name in ("output", "input", "selected"))
        if selected.any():
            found.append(
                f"Screening for {listing(outputs, 4)} selects {selected.sum():,} of {total}: "
                f"{listing(inputs[selected], 12)}."
            )
        else:
            found.append(f"Screening for {listing(outputs, 4)} finds no effect of any of {total}.")
        if len(cut := inputs[ranked["sensitive"].any("output").to_numpy() & ~selected]):
            found.append(f"Also sensitive, but past the number asked for: {listing(cut)}.")
        if len(poor := outputs[result["r2"].to_numpy() < result.attrs["least_r2"]]):
            found.append(f"The splines fit {listing(poor)} poorly, so the screening may have missed parameters.")
        if len(flat := outputs[result["r2"].isnull().to_numpy()]):
            found.append(f"The same in every run, and so left out of the screening: {listing(flat)}.")
    return found


def input_rows(result: xr.Dataset, most: int) -> list[dict[str, Any]]:
    ranked, outputs = result.sortby("rank").isel(input=slice(most)), result["output"].to_numpy()
    columns = (ranked[name].to_numpy().T for name in ("input", "selected", "score", "sensitive"))
    return [
        {"input": name, "selected": selected, "score": scores.max(), "outputs": listing(outputs[sensitive], 6)}
        for name, selected, scores, sensitive in zip(*columns, strict=True)
    ]


def bars(result: xr.Dataset) -> Figure:
    """The paper's figure 3, with the parameters in order of rank."""
    shown = result.sortby("rank").isel(input=slice(MOST_INPUTS), output=slice(MOST_PANELS))
    names, panels = [label_of(name) for name in shown["input"].to_numpy()], shown.sizes["output"]
    below = 0.3 + LETTER * max(map(len, names))
    width, height = min(WIDTH, max(5, 1 + 0.35 * len(names))), below + 1.5 * panels
    figure = Figure(figsize=(width, height))
    margins = {"left": 0.7 / width, "right": 1 - 0.1 / width, "top": 1 - 0.3 / height, "bottom": below / height}
    grid = figure.add_gridspec(panels, 1, hspace=0.32, **margins)
    for i in range(panels):
        axes, one = figure.add_subplot(grid[i]), shown.isel(output=i)
        axes.bar(range(len(names)), one["score"], color=np.where(one["sensitive"], BLUE, GREY).tolist())
        axes.axhline(result.attrs["threshold"], color=RED, linewidth=0.7)
        axes.set_yscale("function", functions=(lambda score: np.sqrt(np.maximum(score, 0)), np.square))
        axes.set(ylim=(0, 1), xlim=(-0.7, len(names) - 0.3), ylabel="score")
        axes.set_yticks([0, 0.1, 0.5, 1], ["0", "0.1", "0.5", "1"])
        axes.set_xticks(range(len(names)), names, rotation=90)
        axes.tick_params(axis="x", length=0, labelbottom=i == panels - 1)
        fit = "constant" if one["r2"].isnull() else f"held-out R² {one['r2'].item():.2f}"
        axes.set_title(f"{label_of(one['output'].item())}, {fit}", y=1)
    return figure
