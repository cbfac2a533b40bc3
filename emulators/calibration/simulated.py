"""A table of observed series, predicted by a differentiable simulator."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from emulators.calibration.targets import Predicted, Series, Target
from emulators.data.checks import is_fill
from emulators.data.names import Names, by_name, refuse_repeats, select
from emulators.data.sources import read_table
from emulators.data.space import SpaceLike, as_space
from emulators.data.table import Floats, Source, Table
from emulators.errors import DataError, EmulatorError, check_number, listing, unknown, warn
from emulators.simulators.sites import FLUX_SPACE, STREAMS, Sites

Simulator: TypeAlias = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]
"""From a tensor (runs, 1) for each parameter, to a tensor (runs, rows of the table) for each stream."""

SPLITS = {"train": False, "validation": True, "test": True}
"""Whether the rows of each are held out."""
TIMES = ("year", "month", "day", "hour", "date", "time")


class SimulatedTarget(Target):
    kind = "simulator"

    def __init__(
        self,
        simulator: Simulator | Sites,
        observations: Source | None,
        space: SpaceLike | None,
        streams: Names | None,
        sd: float | Mapping[str, float] | None,
    ):
        self._simulator = simulator
        if isinstance(simulator, Sites):
            if observations is not None:
                raise EmulatorError("Sites holds its own observations. Leave them out.")
            observations = simulator.months
            space = FLUX_SPACE if space is None else FLUX_SPACE.updated(as_space(space))
        if observations is None or space is None:
            raise EmulatorError("A simulator needs a table of observations, and its parameters' ranges as space.")
        self.space = as_space(space)
        table = read_table(observations, ("site", "split"))
        self._rows = len(table.frame)
        self.streams = {}  # One run tells which there are.
        middle = torch.tensor((self.space.lower + self.space.upper) / 2)
        outputs = list(self._simulate(middle[None, None]))
        table = _in_usual_case(table, [f"{name}{end}" for name in outputs for end in ("", "_sd", "_discrepancy")])
        names = _fitted_streams(table, outputs, streams)
        units = STREAMS if isinstance(simulator, Sites) else table.units
        self.streams = {name: units.get(name, "") for name in names}

        sites = np.array(table.text("site") if "site" in table.names else [""] * self._rows, dtype=object)
        refuse_repeats(
            (one.casefold() for one in sorted(set(sites))), f"Whatever their case, the sites of {table.label}"
        )
        sds = by_name(sd if isinstance(sd, Mapping | None) else {"*": sd}, names, "stream")
        frames = [_stream(table, name, sds.get(name)).assign(stream=i, site=sites) for i, name in enumerate(names)]
        self.values = pd.concat(frames, ignore_index=True).dropna(subset="observed")
        self._columns = torch.tensor(self.values.index.to_numpy())
        rows = self.values.index.to_numpy() % self._rows
        self.values = self.values.reset_index(drop=True).assign(held_out=_held_out(table, rows))
        self.values["site"], found = pd.factorize(self.values["site"], sort=True)
        self.sites = list(found)
        fitted = self.values[~self.values["held_out"]]
        if idle := [repr(name) for i, name in enumerate(names) if i not in fitted["stream"].array]:
            raise DataError(f"{table.label} has no value to fit for the stream {listing(idle)}.")
        self._site = torch.tensor(self.values["site"].to_numpy())

        steps = _steps(table, sites, rows)
        self.series = [
            Series(own, steps[own], (int(steps[own].max()) + 1,), (0,))
            for own in map(np.asarray, fitted.groupby(["site", "stream"]).groups.values())
        ]

    def predict(self, x: Tensor) -> Predicted:
        streams = self._simulate(x)
        mean = torch.cat([streams[name] for name in self.streams], dim=-1).double()
        if len(mean) == len(x):
            mean = mean[:, self._columns]
        else:  # Each site's parameters were run everywhere.
            mean = mean.unflatten(0, x.shape[:2])[:, self._site, self._columns]
        return Predicted(mean, mean.new_zeros(1, mean.shape[1]))

    def _simulate(self, x: Tensor) -> Mapping[str, Tensor]:
        if isinstance(self._simulator, Sites):
            return self._simulator.simulate(dict(zip(self.space.names, x.unbind(-1), strict=True)))
        x = x.flatten(0, 1)
        try:
            streams = self._simulator({name: x[:, [i]] for i, name in enumerate(self.space.names)})
        except Exception as error:
            raise EmulatorError(
                f"The simulator raised {type(error).__name__}: {error}. It is given a tensor (runs, 1) for each of "
                f"{listing(self.space.names)}."
            ) from error
        if not isinstance(streams, Mapping):
            raise EmulatorError(
                "A simulator returns a tensor for each stream, by name. Wrap a function of one tensor in from_function."
            )
        for name in self.streams:
            if not isinstance(values := streams[name], Tensor) or values.shape != (len(x), self._rows):
                found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
                raise EmulatorError(
                    f"The simulator must give {name!r} as a tensor (runs, rows of the table), here "
                    f"{(len(x), self._rows)}, not {found}."
                )
        return streams


def _fitted_streams(table: Table, outputs: list[str], chosen: Names | None) -> list[str]:
    names = [name for name in outputs if name in table.names] if chosen is None else select(chosen, outputs, "stream")
    if not names:
        raise DataError(f"{table.label} has no column for any of the simulator's streams: {listing(outputs)}.")
    if chosen is None and (absent := [name for name in outputs if name not in names]):
        warn(f"{table.label} has no column for {listing(absent)}, which is not fitted. If so meant, give streams.")
    return names


def _in_usual_case(table: Table, wanted: list[str]) -> Table:
    """`GPP` and `Site` serve for `gpp` and `site`."""
    usual = {name.casefold(): name for name in ("site", "split", *TIMES, *wanted)}
    renamed = {name: name if name in wanted else usual.get(name.casefold(), name) for name in table.names}
    refuse_repeats(renamed.values(), f"The columns of {table.label}")
    units = {renamed.get(name, name): unit for name, unit in table.units.items()}
    return replace(table, frame=table.frame.rename(columns=renamed), units=units)


def _stream(table: Table, name: str, sd: float | None) -> pd.DataFrame:
    observed = table.numbers(name)
    observed = np.where(is_fill(observed[:, None])[:, 0], np.nan, observed)
    if np.isinf(observed).any():
        raise DataError(f"Column {name!r} of {table.label} is not finite.")

    def error(key: str) -> Floats:
        values = table.numbers(key) if key in table.names else np.zeros(len(observed))
        if (bad := ~np.isnan(observed) & ~(np.isfinite(values) & (values >= 0))).any():
            raise DataError(
                f"{key!r} of {table.label} is missing, negative or infinite in data row {bad.argmax() + 1}."
            )
        return values

    if sd is not None:
        check_number(f"The sd of {name!r}", sd, 0, np.finfo(float).max)
    errors = {"sd": error(f"{name}_sd") if sd is None else float(sd), "discrepancy": error(f"{name}_discrepancy")}
    labels = [f"{name}[{row}]" for row in range(len(observed))]
    return pd.DataFrame({"label": labels, "observed": observed, **errors, "weight": 1.0})


def _held_out(table: Table, rows: np.ndarray) -> np.ndarray:
    if "split" not in table.names:
        return np.zeros(len(rows), dtype=bool)
    splits = pd.Series(table.text("split")).str.lower().iloc[rows]
    if len(others := splits[~splits.isin(list(SPLITS))]):
        raise DataError(f"{table.label}: {unknown('split', others.iloc[0], SPLITS)}")
    return splits.map(SPLITS).to_numpy(dtype=bool)


def _steps(table: Table, sites: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """These rows' places in time at their sites: by any columns of time that are numbers or dates, or as they stand."""
    times = table.frame.filter(TIMES).reset_index(drop=True).dropna(axis=1, how="all")
    for name in times:
        if (lacking := times[name].replace("", None).isna().to_numpy()[rows]).any():
            raise DataError(
                f"Data row {rows[lacking].min() + 1} of {table.label} has a value but no {name}. If it is a total or a "
                "mean, remove it."
            )
        if not pd.api.types.is_numeric_dtype(times[name]):
            times[name] = pd.to_datetime(times[name], format="ISO8601", errors="coerce", utc=True)
    order = [name for name in times if times[name].iloc[rows].notna().all()]
    frame = times.assign(site=sites).sort_values(["site", *order], kind="stable")
    return frame.groupby("site").cumcount().sort_index().to_numpy()[rows]
