"""Torch operators that the stock translations to ONNX do not keep to float64."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from onnx.numpy_helper import from_array
from onnxscript import opset18 as op

OPSET = 18


def _exact(number: float | list[int], dtype: type = np.float64) -> Any:
    """A plain Python number would be rounded to float32."""
    return op.Constant(value=from_array(np.array(number, dtype)))


def _times(x: Any, number: float) -> Any:
    return x if number == 1 else op.Mul(x, _exact(number))


def _add(x: Any, other: Any, alpha: float = 1.0) -> Any:
    return op.Add(x, _times(other, alpha))


def _addcmul(x: Any, first: Any, second: Any, value: float = 1.0) -> Any:
    return op.Add(x, _times(op.Mul(first, second), value))


def _addcdiv(x: Any, first: Any, second: Any, value: float = 1.0) -> Any:
    return op.Add(x, _times(op.Div(first, second), value))


def _new_full(x: Any, size: Any, fill_value: float, **options: Any) -> Any:
    return op.Expand(_exact(fill_value), _exact(size, np.int64))


def _exp2(x: Any) -> Any:
    """Several times quicker than a power."""
    return op.Exp(_times(x, math.log(2)))


def _expm1(x: Any) -> Any:
    """`exp(x) - 1` would lose the small variance of an output with a log transform."""
    return op.Mul(op.Tanh(_times(x, 0.5)), op.Add(op.Exp(x), _exact(1)))


def _silu(x: Any) -> Any:
    """ONNX Runtime fuses `x * sigmoid(x)` into an operator that it has only in float32."""
    return op.Div(x, op.Add(op.Exp(op.Neg(x)), _exact(1)))


_aten = torch.ops.aten
TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    _aten.add.Tensor: _add,
    _aten.addcmul.default: _addcmul,
    _aten.addcdiv.default: _addcdiv,
    _aten.new_full.default: _new_full,
    _aten.exp2.default: _exp2,
    _aten.expm1.default: _expm1,
    _aten.silu.default: _silu,
}
