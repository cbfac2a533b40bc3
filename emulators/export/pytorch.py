"""TorchScript and pt2 (`torch.export`) exports, and the traced module that they share with ONNX."""

import io
import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from emulators.emulator import Emulator
from emulators.export.checking import Artefact, checked_rows
from emulators.export.manifest import MANIFEST, embedded

TORCHSCRIPT_FILE, PT2_FILE = "emulator.pt", "emulator.pt2"
MOST_PASS_ROWS = 256
EXAMPLE_ROWS = 7


def write_torchscript(emulator: Emulator, folder: Path) -> None:
    """One TorchScript file, which is what FTorch and libtorch load."""
    with quietly(), _buffered(folder / TORCHSCRIPT_FILE) as file:
        host = torch.jit.trace(_Host(emulator), example(emulator, "float32"), check_trace=False)
        module = torch.jit.script(_InPasses(host, len(emulator.inputs), pass_rows(emulator))).eval()
        torch.jit.save(torch.jit.freeze(module, optimize_numerics=False), file, {MANIFEST: embedded(emulator)})


def write_pt2(emulator: Emulator, folder: Path) -> None:
    """A `torch.export` program, for PyTorch 2 hosts and for compiling with AOTInductor."""
    with quietly(), _buffered(folder / PT2_FILE) as file:
        torch.export.save(exported(emulator, "float32"), file, extra_files={MANIFEST: embedded(emulator)})


def load(folder: Path, file: str) -> Artefact:
    """Open the folder's TorchScript or pt2 `file`."""
    with quietly():
        module = torch.export.load(folder / file).module() if file == PT2_FILE else torch.jit.load(folder / file)
    return lambda x: [part.numpy() for part in module(torch.tensor(x))]


class _Host(nn.Module):
    """The predictor as a host calls it: (rows, inputs) in, and the mean and sd (rows, columns) out.

    It computes in float64, and answers in the precision given. Nothing here asks which that is, so one trace serves
    both.
    """

    bounds: Tensor
    narrow_bounds: Tensor

    def __init__(self, emulator: Emulator):
        super().__init__()
        self.predictor = emulator.predictor
        widths = [part.stop - part.start for part in emulator.layout.slices.values()]
        bounds = np.repeat([spec.bounds for spec in emulator.specs], widths, axis=0).T.astype(float, order="C")
        with np.errstate(over="ignore"):
            narrow = bounds.astype(np.float32)
        # Rounding to float32 would take a mean that is at a bound such as 0.7 across it.
        crossed = np.stack([narrow[0] < bounds[0], narrow[1] > bounds[1]])
        narrow = np.where(crossed, np.nextafter(narrow, np.array([[math.inf], [-math.inf]], np.float32)), narrow)
        self.guarded = [bool(side.any()) for side in crossed]
        self.register_buffer("bounds", torch.tensor(bounds))
        self.register_buffer("narrow_bounds", torch.tensor(narrow))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = self.predictor(x.double())
        mean = mean.type_as(x)
        for side, beyond in enumerate((torch.lt, torch.gt)):
            if self.guarded[side]:
                mean = torch.where(beyond(mean.double(), self.bounds[side]), self.narrow_bounds[side].type_as(x), mean)
        # A Fortran or C host reads the memory as it lies.
        return _by_row(mean), _by_row(variance.sqrt().type_as(x))


class _InPasses(nn.Module):
    """The scripted loop that gives a traced host a few rows at a time."""

    def __init__(self, host: nn.Module, inputs: int, rows: int):
        super().__init__()
        self.host, self.inputs, self.rows = host, inputs, rows

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        # Broadcasting would accept a single column, and whole numbers would truncate the results.
        if x.dim() != 2 or x.shape[1] != self.inputs or x.dtype not in [torch.float32, torch.float64]:
            raise ValueError(f"Expected float32 or float64 of shape (rows, {self.inputs}), but the shape is {x.shape}.")
        if x.shape[0] <= self.rows:
            return self.host(x)
        parts = [self.host(part) for part in x.split(self.rows)]
        return torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts])


def _by_row(values: Tensor) -> Tensor:
    return values.clone(memory_format=torch.contiguous_format)


def pass_rows(emulator: Emulator) -> int:
    """An artefact that can loop takes this many rows at a time, which keeps them in the cache and bounds memory."""
    return min(MOST_PASS_ROWS, emulator.chunk_rows)


def example(emulator: Emulator, dtype: str) -> Tensor:
    return torch.tensor(checked_rows(emulator)[:EXAMPLE_ROWS].astype(dtype))


def exported(emulator: Emulator, dtype: str) -> torch.export.ExportedProgram:
    """The `torch.export` program, for any number of rows. It holds no paths of source files."""
    rows = {"x": {0: torch.export.Dim("rows")}}
    program = torch.export.export(_Host(emulator).train(False), (example(emulator, dtype),), dynamic_shapes=rows)
    for node in list(program.graph.nodes):
        node.meta.pop("stack_trace", None)
        # These would refuse the other precision.
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            program.graph.erase_node(node)
    program.graph_module.recompile()
    return program


@contextmanager
def _buffered(path: Path) -> Iterator[io.BytesIO]:
    """On a full disk, torch's own writer would abort Python."""
    buffer = io.BytesIO()
    yield buffer
    path.write_bytes(buffer.getbuffer())


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the exporters' remarks on their own insides. The check finds whatever they could warn of.

    Noting the source line of each step would take a fifth of their time.
    """
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    no_traces = mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True, create=True)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), no_traces:
            yield
    finally:
        logging.disable(before)
