"""`emulators importance`: rank the inputs by several methods, and write the results and the report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr
from omegaconf import DictConfig

from emulators.core.files import publishing
from emulators.data.ensemble import Ensemble
from emulators.data.io.ampsit import read_ampsit
from emulators.data.names import for_netcdf
from emulators.data.selection import part_of
from emulators.errors import EmulatorError, counted, listing, warn
from emulators.report.importance_plots import SCORES, View, views
from emulators.sensitivity.importance import KINDS, check_options, choose, convergence, importance
from emulators.workflows.config import RunsKeys, as_text, overridden, require_published, typed
from emulators.workflows.printing import noting, show_summary
from emulators.workflows.saving import write_results
from emulators.workflows.sources import read_ensemble


@dataclass
class ConvergenceKeys:
    check: bool
    sizes: Any
    tolerance: float
    outputs: Any
    select: Any


@dataclass
class ImportanceKeys:
    data: RunsKeys
    ampsit: str | None
    select: Any
    methods: Any
    settings: dict[str, Any] | None
    folds: int | None
    tune: int
    permutation: bool
    samples: int | None
    second_order: bool
    convergence: ConvergenceKeys
    workers: int | None
    out: str
    title: str | None
    device: str
    seed: int


FILES = (
    *("report.html", "checks.csv"),
    *(f"{name}{end}" for name in ("importance", "convergence") for end in (".nc", ".csv", "_scores.csv")),
)
MOST_CSV_ROWS = 1_000_000
MOST_APART = 100
"""Scalar outputs with variables of their own in a file. NetCDF's time goes as the square of the variables."""
STACKED = "scalars"
_BY_INPUT = ("consensus", "rank", "disagreement", "first", "total")
_WITH_AMPSIT = ("path", "outputs", "keep_extremes")


def run(config: DictConfig) -> None:
    job = typed(config, ImportanceKeys)
    out = Path(job.out).expanduser()
    with noting() as notes:
        require_published(config, job.data.path)
        whole = _read(job)
        data = part_of(whole, None, job.select)
        print(f"Read {data.summary().splitlines()[0]} Each run has {counted(data.layout.size, 'value')} to rank for.")
        with publishing(out, FILES) as scratch:
            results = _analyse(job, whole, data)
            title = job.title or f"What matters for {listing(data.outputs, 4)}"
            stored = {name: _storable(result, data.outputs) for name, result in results.items()}
            tables = {"checks.csv": data.checks().to_dataframe()}
            for name, result in results.items():
                tables |= _tables(name, result)
            drawn = [data.checks(), *results.values()]
            summary = write_results(scratch, title, stored=stored, tables=tables, drawn=drawn, notes=notes)
    show_summary(summary, out)


def _read(job: ImportanceKeys) -> Ensemble:
    path = as_text(job.data.path)
    if not job.ampsit:
        if not path:
            raise EmulatorError("Give the runs as data.path=FILE, or an ML-AMPSIT study as ampsit=configAMPSIT.json.")
        return read_ensemble(job.data)
    if given := [key for key, value in vars(job.data).items() if value is not None and key not in _WITH_AMPSIT]:
        raise EmulatorError(f"data.{given[0]} does not go with ampsit=, whose config describes the runs.")
    data = read_ampsit(path or job.ampsit, job.ampsit if path else None, keep_extremes=job.data.keep_extremes)
    return part_of(data, as_text(job.data.outputs))


def _analyse(job: ImportanceKeys, whole: Ensemble, data: Ensemble) -> dict[str, xr.Dataset]:
    shared: dict[str, Any] = {key: getattr(job, key) for key in ("settings", "samples", "device", "workers", "seed")}
    own: dict[str, Any] = {key: getattr(job, key) for key in ("folds", "tune", "permutation", "second_order")}
    keys = job.convergence
    results = {}
    implied = not overridden("convergence.check") and (
        keys.sizes or keys.outputs or keys.select or overridden("convergence.tolerance")
    )
    # Convergence comes first, so that a mistake in its keys does not cost the rest, whose keys are checked before it.
    if keys.check or implied:
        choose(data, as_text(job.methods), job.settings, job.samples, job.second_order, job.device, job.seed)
        check_options(job.folds, job.tune, job.permutation, job.workers)
        part = part_of(whole, as_text(keys.outputs), keys.select or job.select)
        found = convergence(part, as_text(job.methods), keys.sizes, tolerance=keys.tolerance, **shared)
        if part.layout.size != data.layout.size or keys.select:
            scope = f"{part.layout.size:,} of the {whole.layout.size:,} values, from {listing(part.outputs, 4)}"
            found.attrs["verdict"] += f" This was checked on {scope}."
        results["convergence"] = found
    return {"importance": importance(data, as_text(job.methods), **own, **shared), **results}


def _storable(result: xr.Dataset, outputs: list[str]) -> xr.Dataset:
    """Many scalar outputs are stored as one field. An output that needs renaming keeps its name in an attribute."""
    first = views(result)[0]
    if first.scalars and first.data.sizes["output"] > MOST_APART and not {STACKED, "scalar"} & {*result.variables}:
        apart = [key for name in first.labels("output") for key in _keys(result, name)]
        names = {kind: f"{STACKED}.{kind}" for kind in first.data} | {"importance": STACKED, "output": "scalar"}
        result = result.drop_vars(apart).assign(first.data.rename(names))
        result[STACKED].attrs.pop("output_units", None)
    for name, stored in for_netcdf(outputs).items():
        if name in result:
            result = result.assign({name: result[name].assign_attrs(output=name)})
            result = result.rename({key: stored + key.removeprefix(name) for key in _keys(result, name)})
    return result


def _keys(result: xr.Dataset, output: str) -> list[str]:
    return [key for key in (output, *(f"{output}.{kind}" for kind in KINDS)) if key in result]


def _tables(name: str, result: xr.Dataset) -> dict[str, pd.DataFrame]:
    """A row for each value and input, with the methods side by side; and one for each value and method."""
    found = views(result)
    if sum(view.data["consensus"].size + view.data["r2"].size for view in found) > MOST_CSV_ROWS:
        warn(f"The {name} tables would have over {MOST_CSV_ROWS:,} rows, so there is only {name}.nc.")
        return {}
    shares, scores = [], []
    for view in found:
        data = view.data.reset_coords(drop=True)
        columns = {key: data[key] for key in _BY_INPUT if key in data}
        for measure, end in (("importance", ""), ("permutation", "_permutation")):
            if measure in data:
                columns |= {
                    f"{one}{end}": data[measure].sel({"method": one}, drop=True) for one in data["method"].to_numpy()
                }
        shares.append(_frame(view, columns, "input"))
        scores.append(_frame(view, {key: data[key] for key in SCORES}, "method"))
    return {f"{name}.csv": _stacked(shares), f"{name}_scores.csv": _stacked(scores)}


def _frame(view: View, columns: dict[str, xr.DataArray], last: str) -> pd.DataFrame:
    order = [*view.dims, *(["runs"] if "runs" in view.data.dims else []), last]
    labels = {dim: view.labels(dim) for dim in view.dims}
    frame = xr.Dataset({f" {key}": one.assign_coords(labels) for key, one in columns.items()}).to_dataframe(order)
    frame = frame.dropna(how="all").rename(columns=str.strip)
    # A dimension may be called rank, or output.
    names = [f"{dim}_" if dim in columns or (dim == "output" and not view.scalars) else dim for dim in order]
    frame = frame.rename_axis(names)
    return frame if view.scalars else pd.concat({view.name: frame}, names=["output"])


def _stacked(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Outputs with different dimensions share a table, with empty cells for those that they lack."""
    last = [name for name in ("runs", "input", "method") if name in frames[0].index.names]
    keys = [*dict.fromkeys(name for frame in frames for name in frame.index.names if name not in last), *last]
    table = pd.concat([frame.reset_index() for frame in frames], ignore_index=True)
    return table.fillna(dict.fromkeys(keys, ""))[[*keys, *frames[0].columns]]
