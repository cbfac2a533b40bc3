"""Where tensors live, how much work to hand over at once, and the fastest exact product there."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import ParamSpec, TypeVar

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from emulators.errors import EmulatorError

Device = str | torch.device
Limits = tuple[float, float]
P = ParamSpec("P")
T = TypeVar("T")

GPU_TILE_BYTES = 2**28
TEMPORARIES = 16
"""About how many tensors of a tile's size are alive at once."""
MOST_HALVINGS = 12
OUT_OF_MEMORY = ("out of memory", "_STATUS_ALLOC_FAILED")
"""What torch's allocator and the CUDA runtime say, and what cuBLAS and cuSOLVER say."""
_halvings = ContextVar("halvings", default=0)


def resolve_device(device: Device = "auto") -> torch.device:
    """`auto` is CUDA where there is one, and otherwise the CPU. A GPU gets its index, so that it stays the same one."""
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
    if resolved.type == "cuda" and resolved.index is None:
        resolved = torch.device("cuda", torch.cuda.current_device())
    # Freeing one large block makes glibc keep blocks up to that size for reuse. Otherwise it hands each
    # temporary back to the system, and page faults can take longer than the arithmetic.
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
    _free_bytes.cache_clear()
    return resolved


@cache
def _free_bytes(device: torch.device) -> int:
    """Asking takes too long for an inner loop, so it is asked again only for each emulator, and on running out."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def room(device: torch.device, wanted: int) -> int:
    """The bytes that one chunk may take: those `wanted`, unless the device is short of memory or has run out."""
    if device.type == "cuda":
        wanted = min(wanted, _free_bytes(device) // TEMPORARIES)
    return wanted >> _halvings.get()


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in OUT_OF_MEMORY)


def shrinking(work: Callable[P, T]) -> Callable[P, T]:
    """If the device runs out of memory, start `work` again with every chunk and tile inside it half as large."""

    @wraps(work)
    def retried(*args: P.args, **kwargs: P.kwargs) -> T:
        for halvings in range(_halvings.get(), MOST_HALVINGS + 1):
            token = _halvings.set(halvings)
            try:
                return work(*args, **kwargs)
            except RuntimeError as error:
                # The traceback holds the tensors, so they are free only once this block is left.
                if not is_out_of_memory(error):
                    raise
            finally:
                _halvings.reset(token)
            torch.cuda.empty_cache()
            _free_bytes.cache_clear()
        raise EmulatorError("The device is out of memory, even for the smallest chunks. Free some, or use device=cpu.")

    return retried


def tile_size(device: torch.device, bytes_each: int) -> int:
    """How many items to work on at once: what stays in a CPU's caches, or what keeps a GPU busy."""
    budget = 3 * 2**19 * max(2, torch.get_num_threads()) if device.type == "cpu" else GPU_TILE_BYTES
    return max(1, room(device, budget) // bytes_each)


def gathered(pieces: Iterable[Sequence[Tensor]], length: int) -> list[Tensor]:
    """As `torch.cat` of each piece's first tensor, of its second and so on. `length` is that of the results.

    Each piece goes to its place as it comes. Kept for joining, pieces would take twice the memory, and would
    strand the freed temporaries that lie between them on the heap.
    """
    rest, start = iter(pieces), 0
    piece = next(rest)
    if len(piece[0]) == length or any(part.requires_grad for part in piece):
        return [torch.cat(parts) for parts in zip(piece, *rest, strict=True)]
    wholes = [part.new_empty(length, *part.shape[1:]) for part in piece]
    while piece:
        for whole, part in zip(wholes, piece, strict=True):
            whole[start : start + len(part)] = part
        start, piece = start + len(piece[0]), next(rest, ())
    return wholes


class Linear:
    """`x @ weight.T + bias` over the last two dimensions, then clamped or activated. Only float64 carries gradients.

    On CPUs torch sends float32 products to MKL, which runs at half speed on AMD processors. oneDNN,
    which torch also ships, does not. It also lays the weights out once, and finishes in the same pass.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        clamp: Limits | None = None,
        activation: str | None = None,
    ):
        self.activation = activation
        self.shape, self.dtype, self.bias, self.clamp = weight.shape, weight.dtype, bias, clamp
        packed = weight.is_cpu and weight.dtype != torch.float64 and _onednn_works()
        self.weight = _packed(weight) if packed else weight

    def __call__(self, x: Tensor) -> Tensor:
        if self.weight.is_mkldnn:
            return _onednn(x, self.weight, self.bias, self.clamp, self.activation)
        return _finished(self.product(x), self.clamp, self.activation)

    def product(self, x: Tensor) -> Tensor:
        """Neither clamped nor activated. Only for weights that oneDNN has not taken."""
        product = x @ self.weight.mT
        return product if self.bias is None else product.add_(self.bias)


def _finished(product: Tensor, clamp: Limits | None, activation: str | None) -> Tensor:
    if activation:
        return getattr(torch.nn.functional, activation)(product)
    return product.clamp_(*clamp) if clamp else product


def _packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 1024)


def _onednn(x: Tensor, packed: Tensor, bias: Tensor | None, clamp: Limits | None, activation: str | None) -> Tensor:
    step = "hardtanh" if clamp else (activation or "none").replace("silu", "swish")
    return torch.ops.mkldnn._linear_pointwise(x, packed, bias, step, clamp or (), "")


@cache
def _onednn_works() -> bool:
    """Torch does not document its two operators, so they are tried once. Without MKL, as on ARM, they are not used."""
    x = torch.linspace(-1, 1, 16, dtype=torch.float32, device="cpu").view(4, 4)
    endings = [(None, None), ((0.0, 1.0), None), (None, "silu"), (None, "tanh"), (None, "relu")]
    try:
        with strict_float32(x.device):
            return torch.backends.mkl.is_available() and all(
                _onednn(x, _packed(x.T), x[0], *ending).allclose(_finished(x @ x + x[0], *ending), atol=1e-5)
                for ending in endings
            )
    except (AttributeError, RuntimeError, TypeError):
        return False


@contextmanager
def strict_float32(device: torch.device) -> Iterator[None]:
    """Keep float32 products at full precision, whatever TF32 or autocast setting the caller has."""
    cuda, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = cuda.fp32_precision, cpu.fp32_precision
    cuda.fp32_precision = cpu.fp32_precision = "ieee"
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        cuda.fp32_precision, cpu.fp32_precision = before


@contextmanager
def numpy_on_one_thread() -> Iterator[None]:
    """For small steps that alternate with torch, whose cores the idle threads of NumPy would spin on."""
    with _openblas().limit(limits=1):
        yield


@cache
def _openblas() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  SciPy has a copy of its own, which must be loaded to be found.

    return ThreadpoolController().select(internal_api="openblas")
