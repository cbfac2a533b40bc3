"""The module that ONNX, TorchScript and pt2 exports record: the frozen predictor, as a host calls it."""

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
from emulators.export.checking import Runner, checked_rows

MOST_PASS_ROWS = 256
EXAMPLE_ROWS = 7


class Host(nn.Module):
    """(rows, inputs) in, and the mean and sd (rows, columns) out, in the precision given. It computes in float64.

    Nothing here asks what that precision is, so one record serves both.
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


def _by_row(values: Tensor) -> Tensor:
    return values.clone(memory_format=torch.contiguous_format)


def pass_rows(emulator: Emulator) -> int:
    """An artefact that can loop takes this many rows at a time, which keeps them in the cache and bounds memory."""
    return min(MOST_PASS_ROWS, emulator.chunk_rows)


def example(emulator: Emulator, dtype: str) -> Tensor:
    return torch.tensor(checked_rows(emulator)[:EXAMPLE_ROWS].astype(dtype))


def exported(emulator: Emulator, dtype: str) -> torch.export.ExportedProgram:
    """With any number of rows. It holds no paths of this machine."""
    rows = {"x": {0: torch.export.Dim("rows")}}
    program = torch.export.export(Host(emulator).train(False), (example(emulator, dtype),), dynamic_shapes=rows)
    for node in list(program.graph.nodes):
        node.meta.pop("stack_trace", None)
        # These would refuse the other precision.
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            program.graph.erase_node(node)
    program.graph_module.recompile()
    return program


def on_arrays(module: nn.Module) -> Runner:
    return lambda x: [part.numpy() for part in module(torch.tensor(x))]


@contextmanager
def buffered(path: Path) -> Iterator[io.BytesIO]:
    """On a full disk, torch's own writer would abort Python."""
    buffer = io.BytesIO()
    yield buffer
    path.write_bytes(buffer.getbuffer())


@contextmanager
def quietly() -> Iterator[None]:
    """Without the exporters' remarks on their own insides. The check finds whatever they could warn of.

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
