"""What a sensitivity analysis explains: one number for each output, which for a field is its weighted mean."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from emulators.data.names import Names, select
from emulators.emulator import Emulator
from emulators.errors import DataError
from emulators.models.expansion import Expanded
from emulators.models.gp.predictor import GPPredictor
from emulators.models.scaling import Scaled


def chosen_outputs(emulator: Emulator, outputs: Names | None) -> list[str]:
    names = emulator.outputs if outputs is None else select(outputs, [*emulator.outputs, *emulator.failures], "output")
    if not names:
        raise DataError("No output is left to explain.")
    return names


class Targets:
    """The predicted means (rows, names) of the named outputs."""

    def __init__(self, emulator: Emulator, names: Sequence[str]):
        emulator.positions(names)  # Refuses an output that could not be fitted, with the reason.
        self.emulator, self.names, self.source = emulator, list(names), emulator
        self.weights = {
            name: emulator.tensor(field.weights / field.weights.sum())
            for name, field in emulator.fields.items()
            if name in names
        }
        self.forms: dict[str, tuple[Tensor, Tensor]] = {}
        """Where every field is linear in its scores, so is its mean, and no cell need be predicted."""
        self.slices = emulator.layout.slices
        if isinstance(emulator.predictor, Expanded):
            parts = {name: emulator.predictor.parts[name] for name in self.weights}
            if all(basis.linear for basis, _ in parts.values()):
                self.source = emulator.reduced
                self.slices = self.source.layout.slices | {name: at for name, (_, at) in parts.items()}
                self.forms = {
                    name: (basis.loadings @ self.weights[name], basis.centre @ self.weights[name])
                    for name, (basis, _) in parts.items()
                }
        self.gp = _plain_gp(self.source)
        """A GP's outputs share no work, so it can leave out those that are not wanted."""

    def __call__(self, x: Tensor, *, exact: bool = True) -> Tensor:
        return self._chosen(partial(self.source.predictor.mean, exact=exact), x)

    def views(self, x: Tensor) -> Tensor:
        """See `Predictor.views`."""
        return self.source.predictor.views(x)

    def of_views(self, views: Tensor) -> Tensor:
        return self._chosen(self.source.predictor.mean_of_views, views)

    @property
    def columns(self) -> list[int]:
        """Those of the source's predictor that the targets need."""
        return [i for name in self.names for i in range(self.slices[name].start, self.slices[name].stop)]

    @property
    def effort(self) -> float:
        """How many values one row takes to predict. A field's cell, made from its scores, counts for a sixteenth."""
        predicted = len(self.columns) if self.gp else len(self.emulator.reduced.layout.names)
        cells = sum(map(len, self.source.fields.values()))
        return predicted + cells / 16

    def quick(self, x: Tensor) -> Tensor:
        """As `exact=False`, for many rows."""
        if self.gp is None:
            return self(x, exact=False)
        scaled, gp = self.gp
        x, latent = scaled.inputs(x), x.new_zeros(len(scaled.centre), len(x))
        for column in self.columns:
            latent[column] = gp.quick(column)(x)
        return self.of_latent(scaled, latent.T)

    def of_latent(self, scaled: Scaled, means: Tensor) -> Tensor:
        """From the means of the model inside `scaled`, which has no transforms."""
        return self.of_columns(scaled.physical(means, means[:1])[0])

    def of_columns(self, y: Tensor) -> Tensor:
        """From the means of the source's predictor."""
        if not self.emulator.fields and self.names == self.emulator.outputs:
            return y
        return torch.stack([self._one(name, y) for name in self.names], dim=1)

    def with_sd(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """A field's sd is the mean of its cells', which is right if their errors go together, or else too large."""
        slices, parts = self.emulator.layout.slices, []
        for rows in x.split(self.emulator.chunk_rows):
            mean, variance = self.emulator.predictor(rows)
            both = torch.stack([mean, variance.sqrt()])
            weights = (self.weights.get(name, x.new_ones(1)) for name in self.names)
            parts.append(torch.stack([both[..., slices[n]] @ w for n, w in zip(self.names, weights, strict=True)], 2))
        mean, sd = torch.cat(parts, dim=1)
        return mean, sd

    def _chosen(self, predict: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return torch.cat([self.of_columns(predict(rows)) for rows in x.split(self.source.chunk_rows)])

    def _one(self, name: str, y: Tensor) -> Tensor:
        y = y[:, self.slices[name]]
        if name in self.forms:
            return y @ self.forms[name][0] + self.forms[name][1]
        return y @ self.weights[name] if name in self.weights else y[:, 0]


def _plain_gp(emulator: Emulator) -> tuple[Scaled, GPPredictor] | None:
    """Under a transform, a mean depends on the variance too."""
    scaled = emulator.predictor
    if isinstance(scaled, Scaled) and isinstance(scaled.inner, GPPredictor) and not any(scaled.transforms):
        return scaled, scaled.inner
    return None
