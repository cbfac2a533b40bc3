"""The forward pass of a stack of nets, which training shares, and the frozen predictor. It needs no Lightning."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial, reduce

import torch
from torch import Tensor

from emulators.core.devices import Linear, strict_float32
from emulators.models.base import OUTPUT_BYTES, Bracket, Moments, Predictor, Shortcut

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": torch.nn.functional.silu,
    "tanh": torch.tanh,
    "relu": torch.relu,
}
"""Those that every export target has in double precision."""
MOST_LOG_VARIANCE = 8.0

Layer = Callable[[Tensor], Tensor]

SAFETY, LEAST_MARGIN, PROBES = 8, 4e-6, 1024
"""A float32 result is taken to be off by at most this many times the worst error at the probes."""
MOST_SIFTED_OUTPUTS = 128
NEAR_COST, EXACT_COST = 1000, 12
"""Of reading off the prepared pass; and of a float64 pass, for each weight."""


def warped(t: Tensor, slope: Tensor, curve: Tensor) -> Tensor:
    """Each member's view (members, rows, inputs) of inputs whose training range is [-1, 1].

    `curve` (powers, members, 1, inputs) is a polynomial, highest power first. Outside the range only the slope acts.
    """
    inside, result = t.clamp(-1, 1), curve[0]
    for coefficient in curve[1:]:
        result = torch.addcmul(coefficient, result, inside)
    return torch.addcmul(result, t, slope)


def stacked_layers(weights: Sequence[Tensor], biases: Sequence[Tensor], activation: str) -> list[Layer]:
    """One function for each layer, from (members, rows, width) to the same. The last has no activation."""

    def layer(weight: Tensor, bias: Tensor, finish: Layer) -> Layer:
        return lambda h: finish(torch.baddbmm(bias, h, weight))

    finishes = [ACTIVATIONS[activation]] * (len(weights) - 1) + [lambda h: h]
    return [layer(*parts) for parts in zip(weights, biases, finishes, strict=True)]


def variance_terms(mean: Tensor, log_variance: Tensor) -> list[Tensor]:
    """From (members, rows, outputs): a constant, the variance that the members expect, and their disagreement."""
    if len(mean) == 1:
        log_variance, spread = log_variance[0], []
    else:
        log_variance = log_variance.mean(dim=0)
        spread = [(mean - mean.mean(dim=0)).square().sum(dim=0) / (len(mean) - 1)]
    expected = log_variance.clamp(-MOST_LOG_VARIANCE, MOST_LOG_VARIANCE).exp()
    return [expected.new_ones(()).expand_as(expected), expected, *spread]


class NetPredictor(Predictor):
    """The mean of its members, and a variance that is a weighted sum of `variance_terms`."""

    middle: Tensor
    gain: Tensor
    slope: Tensor
    curve: Tensor
    factors: Tensor

    def __init__(self, activation: str, state: Mapping[str, Tensor]):
        super().__init__(**{name: value.detach().contiguous() for name, value in state.items()})
        self.activation = activation
        self.depth = sum(name.startswith("weight") for name in state)
        self.outputs = self.factors.shape[1]
        widest = max(weight[:, 0].numel() for weight in self._named("weight"))
        self.row_bytes = max(4 * widest, OUTPUT_BYTES * len(self._named("weight")[0]) * self.outputs)
        self._quick_layers: dict[torch.device, list[list[Layer]]] = {}

    def forward(self, x: Tensor) -> Moments:
        return self._moments(self._exact(x))

    def mean(self, x: Tensor, *, exact: bool = True) -> Tensor:
        return self._mean(self._exact(x) if exact else self._quick(self._quick_views(x)))

    def of_members(self, members: Tensor) -> "NetPredictor":
        """Some of the nets, by position."""
        state = {name: values[members] if name[-1].isdigit() else values for name, values in self.state_dict().items()}
        return NetPredictor(self.activation, state | {"curve": self.curve[:, members]})

    def views(self, x: Tensor) -> Tensor:
        return self._quick_views(x).transpose(0, 1).flatten(1).contiguous()

    def mean_of_views(self, views: Tensor) -> Tensor:
        return self._mean(self._quick(views.unflatten(1, (-1, len(self.gain))).transpose(0, 1)))

    def rough(self, x: Tensor) -> Moments:
        mean, variance = self._moments(self._quick(self._quick_views(x)))
        return mean.double(), variance.double()

    def prepare(self, x: Tensor) -> Tensor:
        """All outputs share the hidden layers, so the float32 pass is made here, once: mean, sd, margin and inputs."""
        mean, variance = self.in_chunks(x, self.rough)
        # Rounding grows with the values in the layers, and those with the distance from the training range.
        margin = self._margin * self._ranged(x).abs().amax(dim=1, keepdim=True).clamp_min(1)
        return torch.cat([mean, variance.sqrt(), margin, x], dim=1)

    def shortcuts(self, output: int) -> list[Shortcut]:
        return [] if self.outputs > MOST_SIFTED_OUTPUTS else self._shortcuts(output)

    def joint_shortcuts(self, outputs: list[int]) -> list[Shortcut]:
        return self._shortcuts(torch.tensor(outputs, device=self.factors.device))

    def _shortcuts(self, output: int | Tensor) -> list[Shortcut]:
        """For one output, or for a vector of them."""
        exact = EXACT_COST * sum(weight.numel() for weight in self._named("weight"))
        return [Shortcut(partial(self._near, output), NEAR_COST), Shortcut(partial(self._at, output), exact)]

    @cached_property
    def _margin(self) -> float:
        """Relative to one plus the mean, and to the sd. Many probes lie on the edges, where rounding is worst."""
        t = torch.rand(PROBES, len(self.gain), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        x = self.middle + (2.6 * t - 1.3).clamp(-1, 1).to(self.gain) * torch.where(self.gain > 0, 1 / self.gain, 0)
        (mean, variance), (rough_mean, rough_variance) = self(x), self.rough(x)
        errors = torch.cat([(rough_mean - mean) / (1 + mean.abs()), ((rough_variance / variance).sqrt() - 1)])
        return max(LEAST_MARGIN, SAFETY * float(errors.nan_to_num().abs().max()))

    def _near(self, output: int | Tensor, prepared: Tensor) -> Bracket:
        mean, sd, margin = (prepared[:, i] for i in (output, self.outputs + output, 2 * self.outputs))
        margin = margin if mean.ndim == 1 else margin[:, None]
        reach = margin * (1 + mean.abs())
        slack = reach * self.factors[2:, output].sum(dim=0).sqrt() + margin * sd
        return Bracket(mean - reach, mean + reach, (sd - slack).clamp_min(0) ** 2, (sd + slack) ** 2)

    def _at(self, output: int | Tensor, prepared: Tensor) -> Bracket:
        x = prepared[:, 2 * self.outputs + 1 :]
        mean, variance = (moment[:, output] for moment in self.in_chunks(x))
        return Bracket(mean, mean, variance, variance)

    def _named(self, kind: str) -> list[Tensor]:
        return [getattr(self, f"{kind}{i}") for i in range(self.depth)]

    def _ranged(self, x: Tensor) -> Tensor:
        return (x - self.middle).mul_(self.gain)

    def _exact(self, x: Tensor) -> Tensor:
        layers = stacked_layers(self._named("weight"), self._named("bias"), self.activation)
        return _through(layers, warped(self._ranged(x), self.slope, self.curve))

    @torch.no_grad()
    def _quick_views(self, x: Tensor) -> Tensor:
        # Element-wise work on a few columns is several times quicker when each column lies together.
        t = self._ranged(x).float().T.contiguous().T
        return warped(t, self.slope.float(), self.curve[self._idle_powers :].float())

    @cached_property
    def _idle_powers(self) -> int:
        """A net that was trained without a warp has only the constant."""
        return 0 if self.curve[:-1].any() else len(self.curve) - 1

    @torch.no_grad()
    def _quick(self, views: Tensor) -> Tensor:
        """In float32."""
        if views.device not in self._quick_layers:
            self._quick_layers[views.device] = self._quick_stacks()
        stacks = self._quick_layers[views.device]
        with strict_float32(views.device):
            return torch.cat([_through(*pair).mT for pair in zip(stacks, views.chunk(len(stacks)), strict=True)]).mT

    def _quick_stacks(self) -> list[list[Layer]]:
        """A GPU takes all members at once. A CPU takes one at a time, through its fastest product."""
        weights, biases = ([layer.float() for layer in self._named(kind)] for kind in ("weight", "bias"))
        if not weights[0].is_cpu:
            return [stacked_layers(weights, biases, self.activation)]
        finishes = [self.activation] * (self.depth - 1) + [None]
        return [
            [Linear(w[i].T, b[i, 0], activation=f) for w, b, f in zip(weights, biases, finishes, strict=True)]
            for i in range(len(weights[0]))
        ]

    def _mean(self, raw: Tensor) -> Tensor:
        return (raw[0, :, : self.outputs] if len(raw) == 1 else raw[..., : self.outputs].mean(dim=0)).double()

    def _moments(self, raw: Tensor) -> Moments:
        mean, log_variance = raw.chunk(2, dim=2)
        terms = variance_terms(mean, log_variance)
        return mean.mean(dim=0), reduce(torch.add, map(torch.mul, self.factors.to(raw.dtype), terms))

    def __getstate__(self) -> dict[str, object]:
        """Packed weights cannot be copied or sent to another process."""
        return super().__getstate__() | {"_quick_layers": {}}


def _through(layers: list[Layer], h: Tensor) -> Tensor:
    for layer in layers:
        h = layer(h)
    return h
