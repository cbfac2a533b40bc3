"""Input scaling, output transforms and bounds: physical units outside, well-scaled numbers inside."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from emulators.data.space import Space
from emulators.errors import DataError, check_choice
from emulators.models.base import OUTPUT_BYTES, Bracket, Moments, Predictor, QuickMean, Shortcut

NODES = 48


def _lognormal(mean: Tensor, variance: Tensor) -> Moments:
    physical = torch.exp(mean + variance / 2)
    return physical, physical**2 * torch.expm1(variance)


def _squared_normal(mean: Tensor, variance: Tensor) -> Moments:
    square = mean.clamp_min(0) ** 2
    return square + variance, (4 * square + 2 * variance) * variance


@cache
def hermite_rule() -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for a mean over a standard normal."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(NODES)
    return nodes, weights / weights.sum()


def _logit_normal(mean: Tensor, variance: Tensor) -> Moments:
    nodes, weights = (mean.new_tensor(part) for part in hermite_rule())
    values = torch.sigmoid(mean[..., None] + variance.clamp_min(1e-300).sqrt()[..., None] * nodes)
    physical = values @ weights
    return physical, (values - physical[..., None]) ** 2 @ weights


class Transform(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    undo: Callable[[Tensor, Tensor], Moments]
    domain: str
    monotone: bool
    """Whether both physical moments rise with both latent ones, so that bounds carry over."""
    cell_bytes: int = 32
    """The working memory of undoing it, for each value."""


TRANSFORMS = {
    "log": Transform(torch.log, _lognormal, "above its lower bound (0 unless given)", True),
    "sqrt": Transform(torch.sqrt, _squared_normal, "at or above its lower bound (0 unless given)", True),
    "logit": Transform(torch.logit, _logit_normal, "strictly between its bounds", False, 26 * NODES),
}


@dataclass(frozen=True)
class Output:
    """One output. Its predicted mean never leaves its bounds, and a transform is measured from them."""

    name: str
    units: str = ""
    transform: str | None = None
    lower: float | None = None
    upper: float | None = None

    def __post_init__(self) -> None:
        if self.transform is not None:
            check_choice("transform", self.transform, TRANSFORMS)
        low, high = self.bounds
        if not low < high:
            raise DataError(f"The lower bound of {self.name!r} must be below its upper bound.")
        if self.transform == "logit" and not math.isfinite(high - low):
            raise DataError(f"The logit transform of {self.name!r} needs both bounds.")

    @property
    def bounds(self) -> tuple[float, float]:
        return -math.inf if self.lower is None else self.lower, math.inf if self.upper is None else self.upper

    @property
    def frame(self) -> tuple[float, float]:
        """The origin and unit in which the transform sees the output."""
        low, high = self.bounds
        origin = low if self.transform and math.isfinite(low) else 0.0
        return origin, high - low if self.transform == "logit" else 1.0

    @property
    def support(self) -> tuple[float, float]:
        """Its bounds, but an output with a transform cannot fall below that transform's origin either."""
        return self.frame[0] if self.transform else self.bounds[0], self.bounds[1]

    def to_latent(self, values: Tensor) -> Tensor:
        if self.transform is None:
            return values
        origin, unit = self.frame
        transform = TRANSFORMS[self.transform]
        latent = transform.apply((values - origin) / unit)
        if len(bad := values[values.isfinite() & ~latent.isfinite()]):
            raise DataError(
                f"The {self.transform} transform needs {self.name!r} {transform.domain}, but a run gives {bad[0]:g}."
            )
        return latent


class InputScaler(nn.Module):
    """Takes logarithms, rounds switches, and maps the space to [-0.5, 0.5]."""

    is_log: Tensor
    is_switch: Tensor
    centre: Tensor
    gain: Tensor

    def __init__(self, space: Space):
        super().__init__()
        self.scales = {parameter.scale for parameter in space}
        for scale in ("log", "switch"):
            self.register_buffer(f"is_{scale}", torch.tensor([p.scale == scale for p in space]), persistent=False)
        lower, upper = self._straighten(torch.tensor(np.stack([space.lower, space.upper])))
        self.register_buffer("centre", (lower + upper) / 2, persistent=False)
        self.register_buffer("gain", 1 / torch.where(upper > lower, upper - lower, 1), persistent=False)

    def _straighten(self, x: Tensor) -> Tensor:
        if "log" in self.scales:
            x = torch.where(self.is_log, torch.where(self.is_log, x, 1).log(), x)
        return torch.where(self.is_switch, x.round(), x) if "switch" in self.scales else x

    def forward(self, x: Tensor) -> Tensor:
        return (self._straighten(x) - self.centre).mul_(self.gain)


class InputEncoder(InputScaler):
    """Scales the inputs, and gives categories a one-hot coding, in which each is as far from every other.

    `owners` and `codes` are as in `OneHot`. A number that is no category's position gives NaN.
    """

    source: Tensor
    marked: Tensor
    last: Tensor

    def __init__(self, space: Space):
        super().__init__(space)
        self.encodes = bool(space.categories)
        self.owners, self.codes = space.one_hot
        if self.encodes:
            last = np.array([len(parameter.categories) - 1.0 for parameter in space])[self.owners]
            for name, values in (("source", self.owners), ("marked", self.codes.astype(float)), ("last", last)):
                self.register_buffer(name, torch.tensor(values), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not self.encodes:
            return super().forward(x)
        scaled, given = super().forward(x).index_select(-1, self.source), x.index_select(-1, self.source)
        whole = given.round()
        valid = ((given - whole).abs() < 2.0**-20) & (whole >= 0) & (whole <= self.last)
        marks = torch.where(valid, (whole == self.marked).to(scaled.dtype) - 0.5, self.marked * math.nan)
        return torch.where(self.marked < 0, scaled, marks)


def to_latent(y: Tensor, outputs: Sequence[Output]) -> Tensor:
    return torch.stack([output.to_latent(column) for output, column in zip(outputs, y.T, strict=True)], dim=1)


def standardise(latent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Standardise (runs, outputs). Returns those values, the centres and the scales.

    An output that varies by no more than rounding has scale 0, and so predicts its constant.
    """
    centre = latent.nanmedian(dim=0).values
    deviation = latent - centre
    reach = deviation.abs().nan_to_num().amax(dim=0)
    varies = reach > 4 * torch.finfo(latent.dtype).eps * centre.abs()
    scale = torch.where(varies, reach * (deviation / reach).square().nanmean(dim=0).sqrt(), 0)
    return deviation * torch.where(varies, 1 / scale, 0), centre, scale


class Scaled(Predictor):
    """A fitted predictor with the scaling, transforms and bounds around it."""

    centre: Tensor
    scale: Tensor
    constants: Tensor

    def __init__(self, inner: Predictor, space: Space, outputs: Sequence[Output], centre: Tensor, scale: Tensor):
        super().__init__()
        self.inner, self.space, self.specs = inner, space, outputs
        self.inputs = InputEncoder(space)
        self.transforms = [output.transform for output in outputs]
        undoing = sum(TRANSFORMS[name].cell_bytes for name in self.transforms if name)
        self.row_bytes = max(inner.row_bytes, OUTPUT_BYTES * len(outputs) + undoing)
        # Views take each input alone, and have the same number of columns for each.
        self.shares_views = not (any(self.transforms) or self.inputs.encodes)
        self.separable = inner.separable and self.shares_views
        self.bounded = any(output.lower is not None or output.upper is not None for output in outputs)
        self.register_buffer("centre", centre)
        self.register_buffer("scale", scale)
        constants = torch.tensor([(*output.frame, *output.bounds) for output in outputs], dtype=torch.float64)
        self.register_buffer("constants", constants.T, persistent=False)
        self.to(centre.device)

    def forward(self, x: Tensor) -> Moments:
        return self.physical(*self.inner(self.inputs(x)))

    def rough(self, x: Tensor) -> Moments:
        return self.physical(*self.inner.rough(self.inputs(x)))

    def mean(self, x: Tensor, *, exact: bool = True) -> Tensor:
        if any(self.transforms):  # Once a transform is undone, the mean depends on the variance.
            return (self(x) if exact else self.rough(x))[0]
        return self.from_quick_means(self.inner.mean(self.inputs(x), exact=exact))

    def views(self, x: Tensor) -> Tensor:
        return self.inner.views(self.inputs(x)) if self.shares_views else x

    def mean_of_views(self, views: Tensor) -> Tensor:
        if not self.shares_views:
            return self.mean(views, exact=False)
        return self.from_quick_means(self.inner.mean_of_views(views))

    def quick_mean(self, output: int) -> QuickMean:
        return self.inner.quick_mean(output)

    def from_quick_means(self, means: Tensor) -> Tensor:
        mean = torch.addcmul(self.centre, means, self.scale)
        return mean.clamp(*self.constants[2:]) if self.bounded else mean

    def leave_one_out(self) -> Moments:
        return self.physical(*self.inner.leave_one_out())

    def selected(self, outputs: list[int]) -> Predictor:
        if outputs == list(range(len(self.centre))):
            return self
        specs = [self.specs[i] for i in outputs]
        return Scaled(self.inner.selected(outputs), self.space, specs, self.centre[outputs], self.scale[outputs])

    def prepare(self, x: Tensor) -> Tensor:
        return self.inner.prepare(self.inputs(x))

    def shortcuts(self, output: int) -> list[Shortcut]:
        def bracket(shortcut: Shortcut, x: Tensor) -> Bracket:
            latent = Bracket(*(end[:, None] for end in shortcut.bracket(x)))
            return Bracket(*(end[:, 0] for end in self._physical_bracket(latent, slice(output, output + 1))))

        return self._carried(self.inner.shortcuts(output), [output], bracket)

    def joint_shortcuts(self, outputs: list[int]) -> list[Shortcut]:
        def bracket(shortcut: Shortcut, x: Tensor) -> Bracket:
            return self._physical_bracket(shortcut.bracket(x), outputs)

        return self._carried(self.inner.joint_shortcuts(outputs), outputs, bracket)

    def _carried(self, inner: list[Shortcut], outputs: list[int], bracket: Callable[..., Bracket]) -> list[Shortcut]:
        """Only an exact bracket survives a transform that is not monotone."""
        monotone = all(TRANSFORMS[name].monotone for i in outputs if (name := self.transforms[i]))
        return [Shortcut(partial(bracket, shortcut), shortcut.cost) for shortcut in (inner if monotone else inner[-1:])]

    def _physical_bracket(self, latent: Bracket, outputs: slice | list[int]) -> Bracket:
        low = self.physical(latent.mean_low, latent.variance_low, outputs)
        high = self.physical(latent.mean_high, latent.variance_high, outputs)
        return Bracket(low[0], high[0], low[1], high[1])

    def physical(self, mean: Tensor, variance: Tensor, outputs: slice | list[int] = slice(None)) -> Moments:
        origin, unit, lower, upper = self.constants[:, outputs]
        mean = torch.addcmul(self.centre[outputs], mean, self.scale[outputs])
        variance = variance * self.scale[outputs] ** 2
        names = self.transforms[outputs] if isinstance(outputs, slice) else [self.transforms[i] for i in outputs]
        for name in filter(None, dict.fromkeys(names)):
            chosen = [i for i, other in enumerate(names) if other == name]
            undone = TRANSFORMS[name].undo(mean[:, chosen], variance[:, chosen])
            mean[:, chosen] = origin[chosen] + unit[chosen] * undone[0]
            variance[:, chosen] = unit[chosen] ** 2 * undone[1]
        return mean.clamp(lower, upper) if self.bounded else mean, variance
