"""Exact Gaussian processes, one for each output, fitted together."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from emulators.core import distributed
from emulators.core.devices import shrinking
from emulators.errors import EmulatorError, check_choice, check_count
from emulators.models.base import Fit, HeldOut, Model, Predictor, Problem
from emulators.models.gp.kernels import KERNELS
from emulators.models.gp.predictor import GPPredictor

MAX_RUNS = 5_000
MAX_FACTOR_BYTES = 16e9


@dataclass(frozen=True)
class GP(Model):
    """An ARD kernel, a trend whose coefficients are integrated out, and a nugget."""

    closed_form: ClassVar[bool] = True
    ranges: ClassVar[Mapping[str, tuple | list]] = {"kernel": list(KERNELS), "trend": ["constant", "linear"]}

    kernel: str = "matern52"
    trend: str = "constant"
    nugget: str = "fitted"
    max_steps: int = 200

    def __post_init__(self) -> None:
        check_choice("kernel", self.kernel, KERNELS)
        check_choice("trend", self.trend, ("constant", "linear"))
        check_choice("nugget", self.nugget, ("fitted", "zero"))
        check_count("max_steps", self.max_steps, 1)

    def fit(self, problem: Problem) -> Fit:
        runs, outputs = problem.y.shape
        if runs > MAX_RUNS:
            raise EmulatorError(
                f"An exact GP takes at most {MAX_RUNS:,} {problem.noun}s, and this ensemble has {runs:,}. "
                "Use model=mlp for a table this large."
            )
        if 8 * outputs * runs**2 > MAX_FACTOR_BYTES:
            raise EmulatorError(
                f"Exact GPs of {outputs:,} outputs on {runs:,} {problem.noun}s would need "
                f"{8e-9 * outputs * runs**2:.0f} GB. "
                f"Fit at most {int(MAX_FACTOR_BYTES / 8 / runs**2):,} outputs at a time."
            )
        return self._fit_across_ranks(problem) if distributed.size() > 1 else self._fit_outputs(problem, range(outputs))

    @shrinking
    def _fit_outputs(self, problem: Problem, outputs: range) -> Fit:
        from emulators.models.gp.training import train

        own = replace(problem, y=problem.y[:, outputs.start : outputs.stop])
        return train(own, self.kernel, self.trend, self.nugget == "fitted", int(self.max_steps))

    def _fit_across_ranks(self, problem: Problem) -> Fit:
        """Outputs are independent, so each rank fits some. Only hyperparameters and held-out moments are pooled."""

        def fit_share(outputs: range) -> tuple[dict[str, Tensor], dict[int, str], str]:
            predictor, failures, held_out, _ = self._fit_outputs(problem, outputs)
            state = {name: value for name, value in predictor.state_dict().items() if name != "x"}
            state |= {"mean": held_out.mean.T, "variance": held_out.variance.T} if held_out else {}
            named = {outputs[i]: reason for i, reason in failures.items()}
            return {name: value.cpu() for name, value in state.items()}, named, held_out.label if held_out else ""

        shares, x = distributed.spread(fit_share, problem.y.shape[1]), problem.x
        failures = {i: reason for _, failed, _ in shares for i, reason in failed.items()}
        if not (states := [state for state, *_ in shares if state]):
            return Fit(Predictor(), failures)
        joined = {name: torch.cat([state[name] for state in states]).to(x.device) for name in states[0]}
        rows, label = torch.arange(len(x), device=x.device), max(label for *_, label in shares)
        held_out = HeldOut(rows, joined.pop("mean").T, joined.pop("variance").T, label)
        return Fit(self.restore({"x": x, **joined}), failures, held_out)

    def restore(self, state: Mapping[str, Tensor]) -> GPPredictor:
        return GPPredictor(self.kernel, self.trend, **state)


@dataclass(frozen=True)
class Kriging(GP):
    """The set-up of McNeall et al.: a linear trend, and a mean that passes through every run."""

    ranges: ClassVar[Mapping[str, tuple | list]] = {"kernel": list(KERNELS)}

    trend: str = "linear"
    nugget: str = "zero"
