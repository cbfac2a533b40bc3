"""What every model and every predictor must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from emulators.core.devices import gathered, room, tile_size
from emulators.errors import EmulatorError

Moments = tuple[Tensor, Tensor]
LEAVE_ONE_OUT = "leave-one-out, with hyperparameters from all runs"
CHUNK_BYTES = 2**27
OUTPUT_BYTES = 48
"""A row's working memory for each output: both moments, as a model gives them, rescaled, and one step between."""


class Bracket(NamedTuple):
    """Bounds, each of shape (rows,), that hold one output's exact mean and variance."""

    mean_low: Tensor
    mean_high: Tensor
    variance_low: Tensor
    variance_high: Tensor


class Shortcut(NamedTuple):
    """A way to bracket one output, and its cost for a row: about as many multiply-adds of a float32 product."""

    bracket: Callable[[Tensor], Bracket]
    cost: float


class QuickMean(Protocol):
    """One output's inexact mean, as a function of `Predictor.views`. It is a sum over so many `runs`."""

    runs: int

    def __call__(self, x: Tensor) -> Tensor: ...

    def changes(self, a: Tensor, b: Tensor) -> Tensor:
        """(rows, inputs): about how the mean at `a` changes when each input alone is taken from `b`."""


class Predictor(nn.Module):
    """A frozen map from float64 inputs (rows, inputs) to a mean and a variance (rows, outputs)."""

    row_bytes: int = 1024
    """Working memory for each row, its outputs included, which sets the chunk size."""
    separable: bool = False
    """Whether the outputs share no work, so that each has a `quick_mean` of its own."""

    def __init__(self, **state: Tensor):
        """`state` becomes the buffers, under the names that a checkpoint stores."""
        super().__init__()
        for name, value in state.items():
            self.register_buffer(name, value)

    def forward(self, x: Tensor) -> Moments:
        raise NotImplementedError

    def mean(self, x: Tensor, *, exact: bool = True) -> Tensor:
        """The mean alone, which can cost far less. Unless `exact`, it may be computed in float32, with no gradient."""
        return self(x)[0]

    def rough(self, x: Tensor) -> Moments:
        """The mean and variance, which may be computed in float32, with no gradient."""
        return self(x)

    def views(self, x: Tensor) -> Tensor:
        """The first steps of the inexact mean, which take each input alone: (rows, some multiple of inputs).

        An analysis that mixes the inputs of a few rows in many ways can mix these instead.
        """
        return x

    def mean_of_views(self, views: Tensor) -> Tensor:
        return self.mean(views, exact=False)

    def quick_mean(self, output: int) -> QuickMean:
        """Only if it is `separable`. `from_quick_means` gives the values their units."""
        raise NotImplementedError

    def from_quick_means(self, means: Tensor) -> Tensor:
        return means

    def chunk_rows(self, device: torch.device, memory: int = CHUNK_BYTES) -> int:
        """Enough rows for fast products, unless even those would take too much `memory`, as with many outputs."""
        return max(min(512, room(device, memory) // self.row_bytes), tile_size(device, self.row_bytes))

    def in_chunks(self, x: Tensor, evaluate: Callable[[Tensor], Moments] | None = None) -> Moments:
        """The moments at any number of rows, from `forward` or from `evaluate`."""
        mean, variance = gathered(map(evaluate or self, x.split(self.chunk_rows(x.device))), len(x))
        return mean, variance

    def selected(self, outputs: list[int]) -> "Predictor":
        """A predictor of these outputs alone, which can cost far less."""
        return Selected(self, outputs)

    def prepare(self, x: Tensor) -> Tensor:
        """The rows as the shortcuts take them. All outputs' shortcuts share this work."""
        return x

    def shortcuts(self, output: int) -> list[Shortcut]:
        """Brackets for analyses that seldom need exact values, ending with an exact one. Optional."""
        return []

    def joint_shortcuts(self, outputs: list[int]) -> list[Shortcut]:
        """As `shortcuts`, for several outputs at once. Their brackets have shape (rows, outputs)."""
        each = [self.shortcuts(output) for output in outputs]

        def stacked(level: tuple[Shortcut, ...], x: Tensor) -> Bracket:
            return Bracket(*(torch.stack(end).T for end in zip(*(step.bracket(x) for step in level), strict=True)))

        # Outputs have the same shortcuts, but for the roughest, which some may lack.
        levels = list(zip(*map(reversed, each), strict=False))[::-1]
        return [Shortcut(partial(stacked, level), sum(step.cost for step in level)) for level in levels]

    def leave_one_out(self) -> Moments:
        """The prediction of each training run from the others, where there is a closed form."""
        raise EmulatorError("This model has no closed-form leave-one-out. Use k_fold.")


def is_traced() -> bool:
    """Whether an export is recording `forward`, which may then neither branch on its rows nor use `out=`."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


class Selected(Predictor):
    """Some columns of a predictor that has no cheaper way to give them."""

    def __init__(self, whole: Predictor, outputs: list[int]):
        super().__init__()
        self.whole, self.row_bytes, self.columns = whole, whole.row_bytes, outputs

    def forward(self, x: Tensor) -> Moments:
        mean, variance = self.whole(x)
        return mean[:, self.columns], variance[:, self.columns]


@dataclass(frozen=True)
class Problem:
    """Inputs scaled to about [-0.5, 0.5], and standardised outputs that are NaN where missing."""

    x: Tensor
    y: Tensor
    groups: Tensor
    """A number from 0 for each row. Rows that share one must be held out together."""
    seed: int = 0
    log_dir: Path | None = None
    resume_dir: Path | None = None
    """Where a long fit keeps its progress."""
    validation: tuple[Tensor, Tensor] | None = None
    """Other rows (x, y), by which to stop and to set the variance. Without them, a model holds back its own."""
    stream: Callable[[int], Iterator[tuple[Tensor, Tensor, Tensor]]] | None = None
    """Given a seed, one pass over all the training rows, of which `x` and `y` are then a sample.

    A chunk is x, y and groups. A row's group is -1 unless the sample has its cell.
    """
    streamed_rows: int = 0
    refit: bool = True
    """Whether a model with a closed-form leave-one-out refits in folds all the same, to calibrate its variance."""
    gridded: bool = False
    """Whether the groups are the cells of a grid."""

    @property
    def noun(self) -> str:
        """What messages call a row."""
        return "row" if self.gridded else "run"


class HeldOut(NamedTuple):
    """Predictions of some training rows by parts of the model that did not learn from them."""

    rows: Tensor
    mean: Tensor
    variance: Tensor
    label: str


class Choice(NamedTuple):
    """What `auto` chose: a model's name, or `blend`; and why, in a sentence."""

    model: str
    reason: str


class Fit(NamedTuple):
    """A predictor of the outputs that could be fitted, and why each other one, by position, could not.

    There are `held_out` predictions unless the problem's `validation` rows took their place.
    """

    predictor: Predictor
    failures: dict[int, str]
    held_out: HeldOut | None = None
    choice: Choice | None = None


@dataclass(frozen=True)
class Model(ABC):
    """A model's settings. Its fields are the keys of its Hydra config."""

    streams: ClassVar[bool] = False
    """Whether it can learn from rows that stay on disk."""
    closed_form: ClassVar[bool] = False
    """Whether its predictor has `leave_one_out`."""
    ranges: ClassVar[Mapping[str, tuple | list]] = {}
    """What tuning tries for each setting: (low, high), (low, high, "log"), or a list of choices.

    Where both ends are of type int, so is the setting.
    """

    @abstractmethod
    def fit(self, problem: Problem) -> Fit:
        """Fit every output that can be fitted, and freeze the result."""

    @abstractmethod
    def restore(self, state: Mapping[str, Tensor]) -> Predictor:
        """Rebuild a predictor from its `state_dict`."""
