"""One HTML file that needs nothing else: it loads no scripts, fonts or styles."""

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
from emulators.report import fields, grids, plots, shapley
from emulators.report.densities import Densities
from emulators.report.results import SECTIONS, Results
from emulators.report.summary import percent, summarise

MOST_TABLE_ROWS = 500


def write_report(
    path: PathLike, *results: xr.Dataset | xr.DataArray, title: str = "Emulator report", notes: Sequence[str] = ()
) -> list[str]:
    """Write the page, and return its summary sentences.

    `results` are whole results of validation or of any analysis, and `Ensemble.checks`.
    `notes` are shown under the summary.
    """
    if not isinstance(path, str | os.PathLike):
        raise EmulatorError("write_report takes the path of the page first, and then the results.")
    found = Results.of(results)
    densities = Densities(found.match) if found.match is not None and found.match.sizes["point"] else None
    sections = {name: import_module(f"emulators.report.{name}") for name in SECTIONS if name in found.sections}
    summary = summarise(found, densities)
    summary += [line for name, module in sections.items() for line in module.sentences(found.sections[name])]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("emulators.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {
        "percent": percent,
        "rows": _rows,
        "number": lambda value: f"{value:.4g}" if value == value else "–",
    }
    with matplotlib.rc_context(plots.STYLE), warnings.catch_warnings():
        # Names in scripts that the font lacks still read correctly in the tables.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        page = environment.get_template("page.html.jinja").render(
            title=title,
            summary=summary,
            notes=notes,
            results=found,
            densities=densities,
            sections=sections,
            plots=plots,
            fields=fields,
            grids=grids,
            attribution=shapley,
            picture=_picture,
            most_rows=MOST_TABLE_ROWS,
        )
    with atomic(path) as scratch:
        scratch.write_text(page, encoding="utf-8")
    return summary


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
