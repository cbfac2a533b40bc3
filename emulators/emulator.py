"""The one class between users' named, physical values and a predictor's tensors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from emulators.data.ensemble import Ensemble
from emulators.data.names import refuse_repeats
from emulators.data.rows import Rows, as_matrix
from emulators.data.space import Space, SpaceLike, as_space
from emulators.data.table import tidy
from emulators.devices import Device, resolve_device, tile_size
from emulators.errors import DataError, EmulatorError, counted, listing, unknown, warn
from emulators.files import PathLike
from emulators.models.base import Moments, Predictor
from emulators.models.function import FunctionPredictor
from emulators.models.transforms import Output
from emulators.progress import progress


class Prediction(NamedTuple):
    """One variable for each output, over rows. `sd` is for a new run, so it includes the nugget."""

    mean: xr.Dataset
    sd: xr.Dataset

    def to_frame(self) -> pd.DataFrame:
        """Columns `<output>_mean` and `<output>_sd`."""
        parts = self._asdict().items()
        return pd.DataFrame({f"{name}_{kind}": part[name].to_series() for name in self.mean for kind, part in parts})


@dataclass(eq=False, repr=False)
class Emulator:
    """Make one with `fit`, `load` or `from_function`."""

    predictor: Predictor
    """The frozen module: physical inputs in, physical mean and variance out."""
    space: Space
    specs: list[Output]
    device: torch.device
    model: str = "function"
    settings: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    data: Ensemble | None = None
    """The runs it was trained on."""
    failures: dict[str, str] = field(default_factory=dict)
    """The outputs that could not be fitted, and why."""
    validation: dict[str, xr.Dataset] = field(default_factory=dict)
    """Held-out predictions and scores, by method. They are saved with the emulator."""
    config: dict[str, Any] = field(default_factory=dict)
    """The resolved configuration of the command that trained it."""

    @property
    def inputs(self) -> list[str]:
        return self.space.names

    @property
    def outputs(self) -> list[str]:
        return [spec.name for spec in self.specs]

    def to(self, device: Device) -> "Emulator":
        """Move to another device, in place."""
        self.device = resolve_device(device)
        self.predictor.to(self.device)
        return self

    def predict(self, rows: Rows) -> Prediction:
        """Predict at a table, file or Dataset that names the inputs, or an array in the order of `inputs`."""
        x, labels = as_matrix(rows, self.inputs)
        mean, sd = np.empty((2, len(self.specs), len(x)))
        watch = RangeWatch(self)
        with torch.no_grad():
            for part in chunks(len(x), 16 * self.chunk_rows, "Predicting"):
                chunk = self.tensor(x[part])
                watch.see(chunk)
                moments = self.moments(chunk)
                mean[:, part], sd[:, part] = moments[0].T.cpu().numpy(), moments[1].sqrt().T.cpu().numpy()
        watch.warn()
        if missing := int(np.isnan(mean).any(axis=0).sum()):
            warn(f"The prediction is NaN in {counted(missing, 'row')}. Look for missing inputs.")
        return Prediction(self._dataset(mean, labels), self._dataset(sd, labels))

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically."""
        from emulators.storage import save

        save(self, path)

    @property
    def chunk_rows(self) -> int:
        return max(512, tile_size(self.device, self.predictor.row_bytes))

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(np.ascontiguousarray(values), dtype=torch.float64, device=self.device)

    def moments(self, x: Tensor) -> Moments:
        """Mean and variance at a tensor of any number of rows. Gradients flow."""
        means, variances = zip(*map(self.predictor, self._split(x)), strict=True)
        return torch.cat(means), torch.cat(variances)

    def means(self, x: Tensor, *, exact: bool = True) -> Tensor:
        """The mean alone, which can cost far less. Unless `exact`, a model may work in float32, with no gradient."""
        return torch.cat([self.predictor.mean(part, exact=exact) for part in self._split(x)])

    def _split(self, x: Tensor) -> tuple[Tensor, ...]:
        if not isinstance(x, Tensor) or x.shape[1:] != (len(self.space),):
            raise DataError(f"Expected a tensor of shape (rows, {len(self.space)}). predict takes other forms.")
        return x.to(self.device, torch.float64).split(self.chunk_rows)

    def positions(self, names: Sequence[str], units: Sequence[str] = ()) -> list[int]:
        """Where these outputs are among the predictor's columns. Units, where both sides state them, must agree."""
        position = {name: i for i, name in enumerate(self.outputs)}
        for name, given in zip_longest(names, units):
            if name in self.failures:
                raise DataError(f"Output {name!r} could not be fitted: {self.failures[name]}.")
            if name not in position:
                raise DataError(unknown("emulated output", name, position))
            own = self.specs[position[name]].units
            if given and own and given.replace(" ", "") != own.replace(" ", ""):
                raise DataError(
                    f"{name!r} is given in {given!r} but emulated in {own!r}. Convert it, or spell both the same way."
                )
        return [position[name] for name in names]

    def training_data(self) -> Ensemble:
        if self.data is None:
            raise EmulatorError("This emulator wraps a function: it has no training runs, and cannot be saved.")
        return self.data

    def _dataset(self, values: np.ndarray, labels: pd.Index) -> xr.Dataset:
        dim = "row"
        while dim in self.outputs:
            dim += "_"
        variables = {
            spec.name: xr.Variable(dim, column, {"units": spec.units} if spec.units else None, fastpath=True)
            for spec, column in zip(self.specs, values, strict=True)
        }
        return xr.Dataset(variables, {dim: row_labels(labels)})

    def __repr__(self) -> str:
        runs = "" if self.data is None else f", {counted(len(self.data), 'run')}"
        return f"Emulator({self.model}{runs}, {self.device}: {listing(self.inputs, 4)} -> {listing(self.outputs, 4)})"


def from_function(
    function: Callable[[Tensor], Tensor | Moments],
    space: SpaceLike,
    outputs: Sequence[str] = ("y",),
    *,
    device: Device = "cpu",
) -> Emulator:
    """Wrap a function of a float64 tensor (rows, inputs) that returns (rows, outputs), or a pair of mean and sd."""
    names = [tidy(name) for name in ([outputs] if isinstance(outputs, str) else outputs)]
    refuse_repeats(names, "Outputs")
    predictor = FunctionPredictor(function, len(names))
    return Emulator(predictor, as_space(space), [Output(name) for name in names], torch.device("cpu")).to(device)


def row_labels(labels: pd.Index) -> pd.Index:
    return labels.to_flat_index().rename(None)


def chunks(total: int, size: int, description: str) -> Iterator[slice]:
    """Slices that cover `total` rows, with a progress bar."""
    with progress(description, total) as update:
        for start in range(0, total, size):
            update(start)
            yield slice(start, min(start + size, total))


class RangeWatch:
    """Counts rows outside the training range over many chunks, for one warning at the end."""

    def __init__(self, emulator: Emulator):
        self.names = np.array(emulator.inputs, dtype=object)
        low, high = np.full(len(self.names), -np.inf), np.full(len(self.names), np.inf)
        if emulator.data is not None:
            low, high = _supported_range(emulator.space, emulator.data.x)
        self.low, self.high = emulator.tensor(low), emulator.tensor(high)
        self.rows = torch.zeros((), dtype=torch.int64, device=emulator.device)
        self.inputs = torch.zeros_like(self.low, dtype=torch.bool)

    def see(self, x: Tensor) -> None:
        # As numbers: torch's CPU reductions over booleans are several times slower.
        excess = (x.clamp(self.low, self.high) - x).abs_().nan_to_num_()
        self.rows += excess.sum(dim=1).count_nonzero()
        self.inputs |= excess.sum(dim=0) > 0

    def warn(self) -> None:
        if rows := int(self.rows):
            names = listing(self.names[self.inputs.cpu().numpy()], 12)
            warn(f"The emulator extrapolates in {counted(rows, 'row')}: outside the training range of {names}.")


def _supported_range(space: Space, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The runs' range. No design touches its bounds, so a gap of a few runs' spacing up to them is included."""
    low, high = x.min(axis=0), x.max(axis=0)
    share = min(0.1, 5 / len(x))
    below, above = low - share * (high - low), high + share * (high - low)
    for i, parameter in enumerate(space):
        if parameter.scale == "log":
            below[i], above[i] = low[i] * (low[i] / high[i]) ** share, high[i] * (high[i] / low[i]) ** share
        if parameter.scale == "switch":
            below[i], above[i] = low[i].round(), high[i].round()
    return np.minimum(low, np.maximum(below, space.lower)), np.maximum(high, np.minimum(above, space.upper))
