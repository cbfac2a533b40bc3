"""The synthetic ensembles that everything.py times, and whose memory memory.py measures."""

from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

import emulators as em


class Shape(NamedTuple):
    runs: int
    inputs: int
    outputs: int
    rows: int
    """To predict, or to match."""
    model: str = "gp"


SHAPES = {
    "small": Shape(20, 2, 1, 100),
    "usual": Shape(300, 12, 4, 100_000),
    "tenfold": Shape(3000, 12, 4, 1_000_000, "mlp"),
    "wide": Shape(400, 200, 2, 20_000),
    "long": Shape(5000, 8, 1, 20_000),
    "field": Shape(100, 6, 100_000, 200),
    "rows": Shape(1_000_000, 10, 3, 10_000_000, "mlp"),
}
MOST_SCALARS = 100
"""More outputs than this are one field, unless a case says otherwise."""


class Case:
    """A synthetic ensemble of one shape, as arrays and as files in the current folder."""

    def __init__(self, shape, is_field=None):
        self.shape, rng = shape, np.random.default_rng(0)
        self.names = [f"x{i}" for i in range(shape.inputs)]
        self.is_field = shape.outputs > MOST_SCALARS if is_field is None else is_field
        self.weights = rng.normal(size=(shape.inputs, shape.outputs)) / np.arange(1, shape.inputs + 1)[:, None]
        self.x, self.rows = rng.random((shape.runs, shape.inputs)), rng.uniform(0.05, 0.95, (shape.rows, shape.inputs))
        self.y = self.simulate(self.x) + 0.01 * rng.normal(size=(shape.runs, shape.outputs))
        self.space = pd.DataFrame({"name": self.names, "lower": 0.0, "upper": 1.0, "default": 0.5})
        self.space.to_csv("space.csv", index=False)
        frame, rows = (pd.DataFrame(one, columns=self.names) for one in (self.x, self.rows))
        truth, sd = self.simulate(self.rows[:1])[0], 0.25 * self.y.std(axis=0)
        if self.is_field:
            self.runs, self.observations = "runs.nc", "observed.nc"
            frame.to_xarray().assign(y=(("index", "cell"), self.y)).to_netcdf(self.runs)
            xr.Dataset({"y": ("cell", truth), "y_sd": ("cell", sd)}).to_netcdf(self.observations)
        else:
            self.runs, self.observations = "runs.csv", "observed.csv"
            outputs = pd.DataFrame(self.y).add_prefix("y")
            frame.join(outputs).to_csv(self.runs, index=False)
            pd.DataFrame({"name": outputs.columns, "value": truth, "sd": sd}).to_csv(self.observations, index=False)
        rows.to_parquet("rows.parquet")
        self.ending = "nc" if self.is_field else "parquet"

    def simulate(self, x):
        return np.tanh((x - 0.5) @ self.weights) + 0.3 * np.sin(4 * x[..., :1]) * x[..., 1:2]

    def read(self):
        return em.read(self.runs, outputs="y*", space="space.csv")

    data = cached_property(read)

    @cached_property
    def emulator(self):
        emulator = em.fit(self.data, self.shape.model)
        emulator.save("emulator.safetensors")
        return emulator

    def loss(self, x):
        return float(np.square(self.simulate(x) - self.simulate(self.rows[0])).mean())

    def error(self, fitted):
        """A fitted model's mean absolute error against the noiseless function, as % of its standard deviation."""
        rows = self.rows[:2000]
        found = fitted.predict_columns(rows)[0] if isinstance(fitted, em.Emulator) else fitted.predict(rows)
        truth = self.simulate(rows)
        return 100 * np.abs(found.reshape(truth.shape) - truth).mean() / truth.std()

    @cached_property
    def run_files(self):
        """A design, and one NetCDF file for each run, of 24 hours on 20 × 20 cells."""
        design = pd.DataFrame(self.x, columns=self.names).rename(index="run{}".format)
        design.to_csv("members.csv", index_label="member")
        Path("files").mkdir()
        values, hours = np.ones((24, 20, 20), np.float32), pd.date_range("2000-01-01", periods=24, freq="h")
        for member, y in zip(design.index, self.y[:, 0], strict=True):
            xr.Dataset({"v": (("time", "y", "x"), y * values)}, {"time": hours}).to_netcdf(f"files/{member}.nc")
        return "files/{member}.nc"

    @cached_property
    def grid(self):
        """The rows to predict as drivers over cells and years, 100 years to a cell."""
        cells = len(self.rows) // 100
        frame = pd.DataFrame(self.rows, columns=self.names).assign(y=self.simulate(self.rows)[:, 0])
        variables = {name: (("year", "cell"), column.to_numpy().reshape(100, cells)) for name, column in frame.items()}
        places = {"lon": ("cell", np.arange(cells) % 720 / 2), "lat": ("cell", np.arange(cells) // 720 / 2)}
        xr.Dataset(variables, {"year": np.arange(1900, 2000), **places}).to_netcdf("grid.nc")
        return "grid.nc"

    @cached_property
    def template(self):
        Path("model.in").write_text("".join(f"{name} = {{{{{name}}}}}\n" for name in self.names))
        return "model.in"
