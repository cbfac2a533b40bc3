"""`emulators importance`: rank the inputs by several methods, and write the results and the report."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import xarray as xr

from emulators.data.ensemble import Ensemble
from emulators.data.io.ampsit import read_ampsit
from emulators.data.names import for_netcdf
from emulators.data.reading import read
from emulators.data.selection import part_of
from emulators.errors import EmulatorError, counted, listing, warn
from emulators.report.importance_plots import SCORES, View, views
from emulators.sensitivity.importance import KINDS, check_options, choose, convergence, importance
from emulators.workflows.config import overridden, require_published, with_keys
from emulators.workflows.keys import Names, RunsKeys, Settings
from emulators.workflows.printing import noting, show_summary
from emulators.workflows.saving import write_results
from emulators.workflows.sweeps import publishing_results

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


@dataclass
class ConvergenceKeys:
    check: bool
    sizes: int | list[int] | None
    tolerance: float
    outputs: Names | None
    select: Settings | None


@dataclass
class ImportanceKeys:
    data: RunsKeys
    ampsit: str | None
    select: Settings | None
    methods: Names | None
    settings: Settings | None
    folds: int | None
    tune: int
    permutation: bool
    samples: int | None
    second_order: bool
    convergence: ConvergenceKeys
    workers: int | None
    out: Path
    title: str | None
    device: str
    seed: int


def run(keys: ImportanceKeys) -> None:
    with noting() as notes:
        require_published(keys.data.path)
        whole = _read(keys)
        data = part_of(whole, None, keys.select)
        print(f"Read {data.summary().splitlines()[0]} Each run has {counted(data.layout.size, 'value')} to rank for.")
        with publishing_results(keys.out, FILES) as scratch:
            results = _analyse(keys, whole, data)
            title = keys.title or f"What matters for {listing(data.outputs, 4)}"
            stored = {name: _storable(result, data.outputs) for name, result in results.items()}
            tables = {"checks.csv": data.checks().to_dataframe()}
            for name, result in results.items():
                tables |= _tables(name, result)
            drawn = [data.checks(), *results.values()]
            summary = write_results(scratch, title, stored=stored, tables=tables, drawn=drawn, notes=notes)
    show_summary(summary, keys.out)


def _read(keys: ImportanceKeys) -> Ensemble:
    path = keys.data.path
    if not keys.ampsit:
        if not path:
            raise EmulatorError("Give the runs as data.path=FILE, or an ML-AMPSIT study as ampsit=configAMPSIT.json.")
        return with_keys(read, keys.data)(path)
    if idle := [key for key, value in vars(keys.data).items() if value is not None and key not in _WITH_AMPSIT]:
        raise EmulatorError(f"data.{idle[0]} does not go with ampsit=, whose config describes the runs.")
    if not isinstance(path, str | None):
        raise EmulatorError("With ampsit=, data.path is the one folder or zip that holds its text files.")
    data = read_ampsit(path or keys.ampsit, keys.ampsit if path else None, keep_extremes=keys.data.keep_extremes)
    return part_of(data, keys.data.outputs)


def _analyse(keys: ImportanceKeys, whole: Ensemble, data: Ensemble) -> dict[str, xr.Dataset]:
    subsets = keys.convergence
    results = {}
    implied = not overridden("convergence.check") and (
        subsets.sizes or subsets.outputs or subsets.select or overridden("convergence.tolerance")
    )
    # Convergence comes first, so that a mistake in its keys does not cost the rest, whose keys are checked before it.
    if subsets.check or implied:
        choose(data, keys.methods, keys.settings, keys.samples, keys.second_order, keys.device, keys.seed)
        check_options(keys.folds, keys.tune, keys.permutation, keys.workers)
        part = part_of(whole, subsets.outputs, subsets.select or keys.select)
        found = with_keys(convergence, keys, subsets)(part)
        if part.layout.size != data.layout.size or subsets.select:
            scope = f"{part.layout.size:,} of the {whole.layout.size:,} values, from {listing(part.outputs, 4)}"
            found.attrs["verdict"] += f" This was checked on {scope}."
        results["convergence"] = found
    return {"importance": with_keys(importance, keys)(data), **results}


def _storable(result: xr.Dataset, outputs: list[str]) -> xr.Dataset:
    """Many scalar outputs are stored as one field. An output that needs renaming keeps its name in an attribute."""
    first = views(result)[0]
    if first.scalars and first.data.sizes["output"] > MOST_APART and not {STACKED, "scalar"} & {*result.variables}:
        apart = [key for name in first.labels("output") for key in _variables(result, name)]
        names = {kind: f"{STACKED}.{kind}" for kind in first.data} | {"importance": STACKED, "output": "scalar"}
        result = result.drop_vars(apart).assign(first.data.rename(names))
        result[STACKED].attrs.pop("output_units", None)
    for name, stored in for_netcdf(outputs).items():
        if name in result:
            result = result.assign({name: result[name].assign_attrs(output=name)})
            result = result.rename({key: stored + key.removeprefix(name) for key in _variables(result, name)})
    return result


def _variables(result: xr.Dataset, output: str) -> list[str]:
    return [key for key in (output, *(f"{output}.{kind}" for kind in KINDS)) if key in result]


def _tables(name: str, result: xr.Dataset) -> dict[str, pd.DataFrame]:
    """A row for each value and input, with the estimators side by side; and one for each value and estimator."""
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
                    f"{estimator}{end}": data[measure].sel(estimator=estimator, drop=True)
                    for estimator in data["estimator"].to_numpy()
                }
        shares.append(_frame(view, columns, "input"))
        scores.append(_frame(view, {key: data[key] for key in SCORES}, "estimator"))
    return {f"{name}.csv": _stacked(shares), f"{name}_scores.csv": _stacked(scores)}


def _frame(view: View, columns: dict[str, xr.DataArray], last: str) -> pd.DataFrame:
    order = [*view.dims, *(["runs"] if "runs" in view.data.dims else []), last]
    labels = {dim: view.labels(dim) for dim in view.dims}
    frame = xr.Dataset({f" {key}": column.assign_coords(labels) for key, column in columns.items()}).to_dataframe(order)
    frame = frame.dropna(how="all").rename(columns=str.strip)
    # A dimension may be called rank, or output.
    names = [f"{dim}_" if dim in columns or (dim == "output" and not view.scalars) else dim for dim in order]
    frame = frame.rename_axis(names)
    return frame if view.scalars else pd.concat({view.name: frame}, names=["output"])


def _stacked(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Outputs with different dimensions share a table, with empty cells for those that they lack."""
    last = [name for name in ("runs", "input", "estimator") if name in frames[0].index.names]
    keys = [*dict.fromkeys(name for frame in frames for name in frame.index.names if name not in last), *last]
    table = pd.concat([frame.reset_index() for frame in frames], ignore_index=True)
    return table.fillna(dict.fromkeys(keys, ""))[[*keys, *frames[0].columns]]
