"""A plain function as a predictor, so that analyses can be checked against exact answers."""

from collections.abc import Callable

import torch
from torch import Tensor

from emulators.errors import EmulatorError
from emulators.models.base import Moments, Predictor


class FunctionPredictor(Predictor):
    """The function returns its values, which are then exact, or a pair of mean and standard deviation."""

    def __init__(self, function: Callable[[Tensor], Tensor | Moments], outputs: int):
        super().__init__()
        self.function = function
        self.outputs = outputs

    def forward(self, x: Tensor) -> Moments:
        # The copy protects the caller's rows from a function that works in place.
        result = self.function(x.clone())
        if isinstance(result, tuple):
            mean, sd = result
            return self._checked(mean, x), self._checked(sd, x) ** 2
        mean = self._checked(result, x)
        return mean, torch.zeros_like(mean)

    def _checked(self, values: Tensor, x: Tensor) -> Tensor:
        values = torch.as_tensor(values, dtype=x.dtype, device=x.device)
        values = values[:, None] if values.ndim == 1 else values
        if values.shape != (len(x), self.outputs):
            raise EmulatorError(
                f"The function must return shape (rows, outputs), here {(len(x), self.outputs)}, "
                f"but returned {tuple(values.shape)}."
            )
        return values
