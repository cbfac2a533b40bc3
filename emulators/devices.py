"""Where tensors live, how much work to hand over at once, and the fastest exact product there."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from emulators.errors import EmulatorError

Device = str | torch.device


def resolve_device(device: Device = "auto") -> torch.device:
    """`auto` is CUDA where there is one, and otherwise the CPU."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError):
        resolved = None
    if resolved is None or resolved.type not in ("cpu", "cuda"):
        raise EmulatorError(f"The device must be auto, cpu, cuda or cuda:N, not {device!r}.")
    if resolved.type == "cuda" and (resolved.index or 0) >= torch.cuda.device_count():
        raise EmulatorError(f"PyTorch sees no device {device!r} on this machine. Use device=auto or cpu.")
    return resolved


def tile_size(device: torch.device, bytes_each: int) -> int:
    """How many items to work on at once: what stays in a CPU's caches, or what keeps a GPU busy."""
    budget = 2**19 * max(2, torch.get_num_threads()) if device.type == "cpu" else 2**28
    return max(1, budget // bytes_each)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, relu: bool = False) -> Tensor:
    """`x @ weight.T + bias` over the last two dimensions. Float32 matrices carry no gradient.

    On x86 CPUs torch sends float32 products to MKL, which runs at half speed on AMD processors.
    oneDNN, which torch also ships, does not, and it applies the ReLU in the same pass.
    """
    if x.device.type == "cpu" and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "relu" if relu else "none", [], "")
    product = x @ weight.mT if bias is None else torch.addmm(bias, x, weight.T)
    return product.relu_() if relu else product


@contextmanager
def strict_float32(device: torch.device) -> Iterator[None]:
    """Keep float32 products at full precision, whatever TF32 or autocast setting the caller has."""
    backend = torch.backends.cuda.matmul if device.type == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = backend.fp32_precision
    backend.fp32_precision = "ieee"
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        backend.fp32_precision = before
