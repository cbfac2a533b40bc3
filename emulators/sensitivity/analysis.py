"""What the global sensitivity methods share: the outputs explained, the inputs varied, and the effect of swapping one.

Sobol's, Morris's and the Fourier method all come down to this, so it is the one place that needs to be fast.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from emulators.core.devices import tile_size
from emulators.data.names import Names, select
from emulators.data.space import Space, SpaceLike
from emulators.design.unit_cube import Placer
from emulators.emulator import Emulator, RangeWatch, chunks
from emulators.errors import DataError, EmulatorError, check_count, check_type, listing
from emulators.models.principal_components import Expanded


def chosen_outputs(emulator: Emulator, outputs: Names | None) -> list[str]:
    names = emulator.outputs if outputs is None else select(outputs, [*emulator.outputs, *emulator.failures], "output")
    if not names:
        raise DataError("No output is left to explain.")
    return names


class Response:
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
        self.predictor, self.width = self.source.predictor, self.source.layout.size

    def __call__(self, x: Tensor, *, exact: bool = True) -> Tensor:
        return self._chosen(partial(self.predictor.mean, exact=exact), x)

    def views(self, x: Tensor) -> Tensor:
        """See `Predictor.views`."""
        return self.predictor.views(x)

    def of_views(self, views: Tensor) -> Tensor:
        return self._chosen(self.predictor.mean_of_views, views)

    @property
    def columns(self) -> list[int]:
        """Those of the source's predictor that the targets need."""
        return [i for name in self.names for i in range(self.slices[name].start, self.slices[name].stop)]

    @property
    def effort(self) -> float:
        """How many values one row takes to predict. A field's cell, made from its scores, counts for a sixteenth."""
        predicted = len(self.columns) if self.predictor.separable else len(self.emulator.reduced.layout.names)
        cells = sum(map(len, self.source.fields.values()))
        return predicted + cells / 16

    def quick(self, x: Tensor) -> Tensor:
        """As `exact=False`, for many rows. A separable predictor leaves out the outputs that are not wanted."""
        if not self.predictor.separable:
            return self(x, exact=False)
        views, means = self.views(x), x.new_zeros(self.width, len(x))
        for column in self.columns:
            means[column] = self.predictor.quick_mean(column)(views)
        return self.of_quick_means(means.T)

    def of_quick_means(self, means: Tensor) -> Tensor:
        return self.of_columns(self.predictor.from_quick_means(means))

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


MOST_POINTS = 10**9
MOST_VALUES = 10**8
REPLICATES = 8
CONFIDENCE = 0.95
PROBES = 64
ROUNDING = 1e-3
"""The RMS error allowed to a quick prediction, as a share of the output's standard deviation."""
CHUNK = 8192


def refuse_dependent(space: Space, method: str) -> None:
    """For methods that move one input without the others."""
    if space.dependent:
        raise DataError(
            f"{method} takes the inputs to be independent, but these must meet {listing(space.constraints)}. Use "
            "em.shapley_effects on a sample of the space (in a command, sensitivity.methods=shapley_effects)."
        )


class SensitivityProblem:
    """Some outputs of an emulator, with its inputs drawn as its space says."""

    def __init__(self, emulator: Emulator, outputs: Names | None, space: SpaceLike | None = None, seed: int = 0):
        self.emulator = check_type("emulator", emulator, Emulator)
        self.targets = Response(emulator, chosen_outputs(emulator, outputs))
        self.outputs, self.device = self.targets.names, emulator.device
        self.space = (emulator.space if space is None else emulator.space.updated(space)).narrowed()
        self.rng = np.random.default_rng(check_count("seed", seed, 0))
        self.by_name = np.argsort(np.argsort(self.space.names))
        """Random numbers go to the inputs in the order of their names, so that the order of columns changes nothing."""
        self._place = Placer(self.space, self.device)
        self._watch = RangeWatch(emulator)
        self.exact = True

    def of_outputs(self, which: Tensor) -> "SensitivityProblem":
        """For those that a mask marks. It adds to the same count of rows outside the training range."""
        part = copy(self)
        part.outputs = list(compress(self.outputs, which.tolist()))
        part.targets = Response(self.emulator, part.outputs)
        return part

    def place(self, unit: Tensor) -> Tensor:
        """From the unit cube to the inputs' own units."""
        return self._place(unit.to(self.device, torch.float64, copy=True))

    def grid(self, steps: Tensor, count: int) -> Tensor:
        """Levels (..., inputs) of the unit cube: from end to end, or the middles of equally likely parts.

        An input with a distribution has the latter, as its bounds may be too unlikely to count as much as the rest.
        """
        shaped = torch.tensor([not parameter.is_uniform for parameter in self.space], device=steps.device)
        return torch.where(shaped, (steps + 0.5) / count, steps / (count - 1))

    def sequence(self, n: int, copies: int = 1) -> list[Tensor]:
        """Independent samples (n, inputs) of the unit cube, from one scrambled Sobol sequence."""
        return self.sampler(copies)(n)

    def sampler(self, copies: int) -> Callable[[int], list[Tensor]]:
        """As `sequence`, for a sample that grows: each call gives the next rows."""
        size, most = len(self.space), torch.quasirandom.SobolEngine.MAXDIM // copies
        if size > most:
            raise EmulatorError(f"This method takes at most {most:,} inputs, and the emulator has {size:,}.")
        engine = torch.quasirandom.SobolEngine(size * copies, scramble=True, seed=int(self.rng.integers(2**62)))

        def draw(n: int) -> list[Tensor]:
            unit = engine.draw(n, dtype=torch.float64).to(self.device)
            return [unit[:, self.by_name * copies + copy] for copy in range(copies)]

        return draw

    def check_size(self, points: int, values: int) -> None:
        """`values` are the numbers held at once."""
        if points > MOST_POINTS or values > MOST_VALUES:
            raise EmulatorError(
                f"This would take {points:,} predictions and hold {values:,} values, and the limits are "
                f"{MOST_POINTS:,} and {MOST_VALUES:,}. Use fewer samples, or choose outputs."
            )

    def allow_float32(self, x: Tensor) -> None:
        """From here on, predict in float32 if that is close enough on a sample of these rows."""
        y = self.targets(x := probes(x))
        self.exact = not (rms(self.targets.quick(x) - y) <= ROUNDING * (y - y[0]).std(dim=0)).all()

    def predict(self, x: Tensor) -> Tensor:
        means = self.targets if self.exact else self.targets.quick
        size = CHUNK if x.is_cpu else 32 * CHUNK
        return torch.cat([means(x[part]) for part in chunks(len(x), size, "Predicting")])

    def watch(self, x: Tensor) -> None:
        self._watch.see(x)

    def refuse_undefined(self, *results: Tensor) -> None:
        """Each has the outputs last, and is not finite if a prediction behind it was not."""
        sound = torch.stack([y.isfinite().reshape(-1, len(self.outputs)).all(dim=0) for y in results]).all(dim=0)
        if spoiled := [name for name, fine in zip(self.outputs, sound.tolist(), strict=True) if not fine]:
            raise DataError(
                f"The prediction of {listing(spoiled)} is NaN or infinite at some of the sampled inputs, so its "
                "sensitivity is undefined. Narrow the ranges with space, or choose other outputs."
            )

    def result(
        self, method: str, variables: Mapping[str, Any], inputs: Sequence[str] | None = None, **attrs: Any
    ) -> xr.Dataset:
        """A tensor is over (inputs, outputs), or (outputs,). Anything else is as xarray takes it."""
        self._watch.warn()
        labelled = {
            name: (("output", "input")[: value.ndim], value.cpu().numpy().T) if isinstance(value, Tensor) else value
            for name, value in variables.items()
        }
        coordinates = {
            "output": self.outputs,
            "input": list(inputs or self.space.names),
            "units": ("output", self.emulator.units_of(self.outputs)),
        }
        attrs |= {"fields": listing(self.targets.weights)} if self.targets.weights else {}
        return xr.Dataset(labelled, coordinates, {"section": "sensitivity", "method": method, **attrs})


def probes(x: Tensor) -> Tensor:
    """A few rows from all over a sample, at steps that fall in with no period of it."""
    return x[torch.arange(PROBES, device=x.device) * 2654435761 % len(x)]


def rms(values: Tensor) -> Tensor:
    return values.square().mean(dim=0).sqrt()


def varies(variance: Tensor, level: Tensor) -> Tensor:
    """Whether an output of about this size moves by more than rounding."""
    return variance.sqrt() > 4 * torch.finfo(variance.dtype).eps * level.abs()


def shares(name: str, parts: Tensor, variances: Tensor, varying: Tensor) -> dict[str, Tensor]:
    """A share of the variance and its interval, from replicates along the first dimension of both.

    An output that is not `varying` has shares of 0.
    """
    from scipy.special import stdtrit

    scale = torch.where(varying, 1 / variances.mean(dim=0), 0)
    share = parts.mean(dim=0) * scale
    error = ((parts - share * variances) * scale).std(dim=0) / math.sqrt(len(parts))
    reach = float(stdtrit(len(parts) - 1, (1 + CONFIDENCE) / 2)) * error
    return {name: share, f"{name}_low": share - reach, f"{name}_high": share + reach}


def verdict(indices: Mapping[str, Tensor], tolerance: float) -> dict[str, Tensor]:
    """For each output, the farthest that an interval reaches from its index, and whether that is near enough."""
    reaches = [indices[f"{name}_high"] - indices[name] for name in ("first", "total") if name in indices]
    error = torch.cat(reaches).amax(dim=0)
    return {"error": error, "converged": error <= tolerance}


TRUNCATION = 2e-3
"""The RMS error allowed to a GP's series, as a share of the output's standard deviation."""
FEWEST_EXPANDED = 6
"""A series for all inputs costs about as much as this many swaps."""
CHECK_COST = 3e6
"""Setting up one output's series and checking it costs about as much as this many correlations."""


class Swaps:
    """Unless `exact`, quick paths are used where they pass a check on rows from `a` and `b`."""

    def __init__(
        self,
        analysis: SensitivityProblem,
        a: Tensor,
        b: Tensor,
        groups: Sequence[Sequence[str]] = (),
        exact: bool = False,
    ):
        self.analysis, self.targets, space = analysis, analysis.targets, analysis.space
        groups = groups or [[name] for name in space.names]
        moved = [[p.name in group and p.lower < p.upper for p in space] for group in map(set, groups)]
        self.masks = torch.tensor(moved, device=a.device)
        self.moving = self.masks.any(dim=1).nonzero()[:, 0]
        width = max(len(analysis.outputs), self.targets.width if self.targets.predictor.separable else 0)
        self.rows = 256 * max(1, tile_size(a.device, 256 * len(groups) * (4 + width)))
        """How many to pass at once."""
        if not exact:
            analysis.allow_float32(a)
        separately = self.targets.predictor.separable and not analysis.exact
        self.plans = self._plans(probes(a), probes(b), len(a)) if separately else {}
        """For each column of a separable predictor, the groups that its series serves, and the others that move."""

    def __call__(self, a: Tensor, b: Tensor, at_a: Tensor) -> Tensor:
        """The changes (groups, rows, outputs) from the predictions `at_a`."""
        if self.plans:
            return self._by_column(a, b)
        changes = a.new_zeros(len(self.masks), *at_a.shape)
        predict: Callable[[Tensor], Tensor] = self.targets
        if not self.analysis.exact:
            a, b, predict = self.targets.views(a), self.targets.views(b), self.targets.of_views
        masks = self.masks.repeat(1, a.shape[1] // self.masks.shape[1])
        for groups in filter(len, self.moving.split(tile_size(a.device, a.numel() * a.element_size()))):
            changes[groups] = predict(_mixed(a, b, masks[groups])).unflatten(0, (-1, len(a))) - at_a
        return changes

    def _plans(self, a: Tensor, b: Tensor, total: int) -> dict[int, tuple[Tensor, Tensor]]:
        single = (self.masks.sum(dim=1) == 1).nonzero()[:, 0]
        plans = dict.fromkeys(self.targets.columns, (single[:0], self.moving))
        means = {column: self.targets.predictor.quick_mean(column) for column in plans}
        correlations_saved = (len(single) - FEWEST_EXPANDED) * total * max(mean.runs for mean in means.values())
        if correlations_saved <= CHECK_COST:
            return plans
        a, b = self.targets.views(a), self.targets.views(b)
        rows = torch.cat([a, b, _mixed(a, b, self.masks[single])])
        for column, mean in means.items():
            y = mean(rows).view(-1, len(a))
            error = rms(mean.changes(a, b)[:, self._inputs(single)] - (y[2:] - y[0]).T)
            if len(served := single[error <= TRUNCATION * y[:2].std()]) >= FEWEST_EXPANDED:
                plans[column] = served, self.moving[~torch.isin(self.moving, served)]
        return plans

    def _by_column(self, a: Tensor, b: Tensor) -> Tensor:
        a, b = self.targets.views(a), self.targets.views(b)
        latent = a.new_zeros(self.targets.width, 1 + len(self.masks), len(a))
        for column, (served, others) in self.plans.items():
            mean = self.targets.predictor.quick_mean(column)
            latent[column] = mean(a)
            for groups in filter(len, others.split(tile_size(a.device, a.numel() * a.element_size()))):
                latent[column, 1 + groups] = mean(_mixed(a, b, self.masks[groups])).view(-1, len(a))
            if len(served):
                latent[column, 1 + served] += mean.changes(a, b)[:, self._inputs(served)].T
        y = self.targets.of_quick_means(latent.flatten(1).T).unflatten(0, (-1, len(a)))
        return y[1:] - y[0]

    def _inputs(self, single: Tensor) -> Tensor:
        return self.masks[single].byte().argmax(dim=1)


def _mixed(a: Tensor, b: Tensor, masks: Tensor) -> Tensor:
    """For each mask in turn, all the rows. For finite values this is exact, and quicker than `torch.where`."""
    masks = masks[:, None].to(a.dtype)
    return (a * (1 - masks)).addcmul_(b, masks).flatten(0, 1)
