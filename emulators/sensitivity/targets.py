"""What a sensitivity analysis explains: one number for each output, which for a field is its weighted mean."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from emulators.emulator import Emulator
from emulators.models.expansion import Expanded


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

    def __call__(self, x: Tensor, *, exact: bool = True) -> Tensor:
        return self._chosen(partial(self.source.predictor.mean, exact=exact), x)

    def views(self, x: Tensor) -> Tensor:
        """See `Predictor.views`."""
        return self.source.predictor.views(x)

    def of_views(self, views: Tensor) -> Tensor:
        return self._chosen(self.source.predictor.mean_of_views, views)

    def _chosen(self, predict: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        means = map(predict, x.split(self.source.chunk_rows))
        if not self.emulator.fields and self.names == self.emulator.outputs:
            return torch.cat(list(means))
        return torch.cat([torch.stack([self._one(name, y) for name in self.names], dim=1) for y in means])

    def _one(self, name: str, y: Tensor) -> Tensor:
        y = y[:, self.slices[name]]
        if name in self.forms:
            return y @ self.forms[name][0] + self.forms[name][1]
        return y @ self.weights[name] if name in self.weights else y[:, 0]
