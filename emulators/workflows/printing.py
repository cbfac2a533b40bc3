"""What the commands show on the terminal, and the warnings that they collect for the report."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from emulators.errors import EmulatorWarning

if TYPE_CHECKING:
    import xarray as xr


@contextmanager
def noting() -> Iterator[list[str]]:
    """Show warnings as usual, once each, and collect ours for the report."""
    notes: list[str] = []
    show = warnings.showwarning

    def note(message: Warning | str, category: type[Warning], *rest: object) -> None:
        if str(message) not in notes:
            show(message, category, *rest)  # type: ignore[arg-type]
            if category is EmulatorWarning:
                notes.append(str(message))

    with warnings.catch_warnings():
        warnings.showwarning = note  # type: ignore[assignment]
        yield notes


MOST_ROWS = 60


def table(title: str, columns: Mapping[str, Sequence[Any]]) -> str:
    """Empty columns are left out."""
    cells = [
        [heading, *map(_cell, values[:MOST_ROWS])]
        for heading, values in columns.items()
        if any(value not in (None, "") for value in values)
    ]
    widths = [max(map(len, column)) for column in cells]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*cells, strict=True)]
    if (more := len(next(iter(columns.values()))) - MOST_ROWS) > 0:
        lines.append(f"  and {more:,} more")
    return "\n".join([f"\n{title}", *lines])


def _cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def score_table(result: Mapping[str, Any]) -> str:
    """From the dict form of a validation result."""
    headings = {"pmae": "PMAE %", "r2": "R²", "rmse": "RMSE", "crps": "CRPS", "coverage": "95 % coverage"}
    columns = {heading: result["data_vars"][name]["data"] for name, heading in headings.items()}
    if change := result["data_vars"].get("change_r2"):
        columns["R² of change"] = [None if r2 is None or math.isnan(r2) else r2 for r2 in change["data"]]
    return table(f"Scores ({result['attrs']['label']})", {"output": result["coords"]["output"]["data"], **columns})


def rollout_table(scores: "xr.Dataset") -> str:
    """From scores by lead time."""
    from emulators.report.rollouts import lead_table

    headings = {"runs": "rollouts", "rmse": "RMSE", "persistence_rmse": "persistence", "nrmse": "NRMSE"}
    headings |= {"bias": "bias", "coverage": "90 % coverage"}
    columns = lead_table(scores)[["output", "units", "years", *headings]].rename(columns=headings)
    return table(f"Scores by lead time ({scores.attrs['label']})", columns.to_dict("list"))


def show_summary(summary: Sequence[str], out: Path) -> None:
    print("", *summary, f"\nReport: {out / 'report.html'}", sep="\n")
