"""The report's section on a study's waves."""

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from emulators.errors import counted, listing
from emulators.report.densities import Densities
from emulators.report.plots import BLUE
from emulators.report.summary import percent, truth_sentence

SMALLEST_SHARE = 1e-3
"""A smaller region is written as a power of ten, and drawn as a density."""


def volume(fraction: float, error: float | None = None) -> str:
    if np.isnan(fraction):
        return "–"
    if 0 < fraction < SMALLEST_SHARE:
        return f"{fraction:.2g}" + (f" (± {error:.1g})" if error else "")
    return percent(fraction) + (f" (± {100 * error:.2g})" if error else "")


def table(status: xr.Dataset) -> pd.DataFrame:
    """One row of text for each wave."""
    waves = [status.isel(wave=i) for i in range(status.sizes["wave"])]
    columns = {name.capitalize(): status[name].to_numpy() for name in ("wave", "runs", "recorded", "failed")}
    return pd.DataFrame(columns).assign(
        Meeting=[f"{int(one['meeting']):,}" if one["matched"] else "–" for one in waves],
        NROY=[volume(float(one["nroy_fraction"]), float(one["nroy_fraction_error"])) for one in waves],
    )


def checks(status: xr.Dataset) -> list[dict]:
    """Each observed output's check in each wave."""
    columns = status[[name for name, one in status.data_vars.items() if one.dims == ("matched_wave", "observation")]]
    return columns.to_dataframe(["matched_wave", "observation"]).reset_index().to_dict("records")


def sentences(results: list[xr.Dataset]) -> list[str]:
    return [sentence for status in results for sentence in _sentences(status)]


def _sentences(status: xr.Dataset) -> list[str]:
    if not (matched := int(status["matched"].sum())):
        return [f"No wave is matched yet. Recorded: {int(status['recorded'].sum()):,} of the study's runs."]
    last = status.isel(wave=matched - 1)
    left = volume(float(last["nroy_fraction"]), float(last["nroy_fraction_error"]))
    lines = [f"After {counted(matched, 'wave')}, {left} of the space is not ruled out yet (NROY)."]
    if not np.isnan(kept := float(last.get("truth_kept", np.nan))):
        lines.append(truth_sentence(kept, status.attrs))
    if held := [row for row in checks(status) if row["matched_wave"] == matched - 1 and row["held_back"]]:
        reasons = listing(f"{row['observation']} ({row['held_back']})" for row in held)
        lines.append(f"Held back from ruling anything out in wave {matched - 1}: {reasons}.")
    if status.sizes["lost_run"]:
        lines.append(
            f"Of {counted(int(status['meeting'].sum()), 'run')} that meet the observations, some are ruled out, so an "
            f"emulator was wrong there: {listing(status['wrongly_ruled_out'].to_numpy(), 5)}."
        )
    return [*lines, status.attrs["advice"]]


def densities(status: xr.Dataset) -> Densities | None:
    """Of the points that pass every matched wave."""
    if not status.sizes.get("point"):
        return None
    fraction = float(status["nroy_fraction"].dropna("wave")[-1])
    match = status[["points"]].assign(nroy_fraction=fraction)
    return Densities(match.assign_attrs(candidates="uniform" if fraction >= SMALLEST_SHARE else "ladder"))


def shrinkage(status: xr.Dataset) -> Figure:
    shown = status[["nroy_fraction", "nroy_fraction_error"]].where(status["nroy_fraction"] > 0, drop=True)
    figure = Figure(figsize=(5.5, 2.8), layout="constrained")
    axes = figure.add_subplot(yscale="log", ylabel="share of the space left")
    fraction, error = [1, *shown["nroy_fraction"].to_numpy()], [0, *(2 * shown["nroy_fraction_error"].to_numpy())]
    axes.errorbar(range(len(fraction)), fraction, error, fmt="o-", color=BLUE)
    axes.set_xticks(range(len(fraction)), ["start", *(f"wave {wave}" for wave in shown["wave"].to_numpy())])
    axes.set_ylim(top=1.2, bottom=min(0.09, min(fraction) / 2))
    axes.yaxis.set_major_formatter(lambda value, _: volume(value))
    axes.tick_params(axis="y", which="minor", labelleft=False)
    return figure
