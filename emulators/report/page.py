"""The report's page: one HTML file that loads no scripts, fonts or styles, with a section for each kind of result."""

import base64
import io
import os
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import jinja2
import matplotlib
import xarray as xr
from matplotlib.figure import Figure

from emulators.core.files import PathLike, atomic
from emulators.errors import EmulatorError
from emulators.report import Results, plots

SECTIONS = {
    "rollouts": "rollouts",
    "budgets": "rollouts",
    "validation": "validation",
    "grids": "validation",
    "match": "history_matching",
    "limits": "history_matching",
    "failures": "failures",
    "waves": "history_matching",
    "conflicts": "history_matching",
    "learned": "learned",
    "sensitivity": "sensitivity",
    "importance": "importance",
    "screening": "sensitivity",
    "optimisation": "optimisation",
    "posterior": "calibration",
    "projection": "calibration",
    "constraint": "calibration",
    "shapley": "shapley",
    "checks": "validation",
}
"""Each section's module, in the order of the page. A result names its section as `attrs["section"]`.

For the section NAME, the module has `NAME_sentences(found)` for the summary. Its template, `NAME.html.jinja`, gets the
module as `section`, its results as `own`, all the results as `found`, and the macros `figure` and `cut`.
"""
_SUMMARY_FIRST = ("checks", "rollouts", "budgets", "validation", "grids", "match", "limits", "shapley")
_MARKS = {"nroy": "match", "within": "limits", "reason": "checks", "map_bias": "grids"}
"""For results that name no section, a variable that only they have. A page takes one of each."""
MOST_TABLE_ROWS = 500


def write_report(
    path: PathLike, *results: xr.Dataset | xr.DataArray, title: str = "Emulator report", notes: Sequence[str] = ()
) -> list[str]:
    """Write an HTML report of results: one file that needs no other, and replaces any at `path`.

    Args:
        path: The file to write.
        *results: Whole results of validation or of any analysis, and of `Ensemble.checks`, in any order. There may
            be only one each of `history_match`, `within_limits`, `grid_scores`, `shapley` and the checks.
        title: The page's heading.
        notes: Remarks to show under the summary, such as warnings.

    Returns:
        The sentences of the summary at the top of the page.

    Raises:
        EmulatorError: If a result cannot be drawn, as a part of one or bare points cannot; or if `path` cannot be
            written.

    Example:
        >>> line = em.from_function(lambda x: x, {"a": (0, 1)})
        >>> match = em.history_match(line, {"name": ["y"], "value": [0.5], "sd": [0.1]}, [[0.1], [0.5]], cutoff=3)
        >>> em.write_report("report.html", match)[0]
        '50 % (± ...) of 2 candidates are not ruled out yet (NROY). The observation of y rules out the most, 50 %.'
    """
    if not isinstance(path, str | os.PathLike):
        raise EmulatorError("write_report takes the path of the page first, and then the results.")
    found = _by_section(results)
    sections = {name: import_module(f"emulators.report.{module}") for name, module in SECTIONS.items() if name in found}
    told = [name for name in dict.fromkeys([*_SUMMARY_FIRST, *sections]) if name in sections]
    summary = [line for name in told for line in getattr(sections[name], f"{name}_sentences")(found)]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("emulators.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {
        "percent": plots.percent,
        "rows": _rows,
        "number": lambda value: value if isinstance(value, str) else f"{value:.4g}" if value == value else "–",
    }
    environment.globals |= {"plots": plots, "picture": _picture, "most_rows": MOST_TABLE_ROWS}
    template = environment.get_template("page.html.jinja")
    with matplotlib.rc_context(plots.STYLE), warnings.catch_warnings():
        # Names in scripts that the font lacks still read correctly in the tables.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        page = template.render(title=title, summary=summary, notes=notes, found=found, sections=sections)
    with atomic(path) as scratch:
        scratch.write_text(page, encoding="utf-8")
    return summary


def _by_section(results: Sequence[xr.Dataset | xr.DataArray]) -> Results:
    found: Results = {}
    for number, result in enumerate(results, 1):
        name = _section_of(result)
        if name is None or (name in found and name in (*_MARKS.values(), "shapley")):
            raise EmulatorError(
                f"A report takes whole results of analyses, and result {number} cannot be drawn. Only validation, "
                "sensitivity and what was learned may come more than once. Bare points have no section."
            )
        found.setdefault(name, []).append(result)
    if "match" in found and "conflicting" in found["match"][0]:  # An empty match has looked for its own.
        found.setdefault("conflicts", found["match"])
    return found


def _section_of(result: object) -> str | None:
    if isinstance(result, xr.DataArray) and set(result.dims) == {"row", "group", "output"}:
        return "shapley" if "base_value" in result.coords else None
    if not isinstance(result, xr.Dataset):
        return None
    if result.attrs.get("section") in SECTIONS:
        return result.attrs["section"]
    if "persistence_rmse" in result and {"output", "lead"} <= set(result.dims):
        return "rollouts"
    if "pmae" in result and "output" in result.dims:
        return "validation"
    return next((name for mark, name in _MARKS.items() if mark in result), None)


def _rows(dataset: xr.Dataset, dim: str) -> list[dict[Any, Any]]:
    """The variables that lie along one dimension, a dict for each position."""
    columns = {
        name: variable.to_numpy()[:MOST_TABLE_ROWS]
        for name, variable in dataset.variables.items()
        if variable.dims == (dim,)
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _picture(draw: Callable[[Any], Figure], subject: object) -> dict[str, Any]:
    figure, buffer = draw(subject), io.BytesIO()
    figure.savefig(buffer, format="png", dpi=140, facecolor="white")
    return {"data": base64.b64encode(buffer.getvalue()).decode(), "width": round(figure.get_figwidth() * 96)}
