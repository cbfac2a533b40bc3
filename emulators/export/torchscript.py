"""One TorchScript file, which is what FTorch and libtorch load."""

from pathlib import Path

import torch
from torch import Tensor, nn

from emulators.emulator import Emulator
from emulators.export.checking import Runner
from emulators.export.host import Host, buffered, example, on_arrays, pass_rows, quietly
from emulators.export.manifest import MANIFEST, embedded

FILE = "emulator.pt"


class InPasses(nn.Module):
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


def write(emulator: Emulator, folder: Path) -> None:
    with quietly(), buffered(folder / FILE) as file:
        host = torch.jit.trace(Host(emulator), example(emulator, "float32"), check_trace=False)
        module = torch.jit.script(InPasses(host, len(emulator.inputs), pass_rows(emulator))).eval()
        torch.jit.save(torch.jit.freeze(module, optimize_numerics=False), file, {MANIFEST: embedded(emulator)})


def load(folder: Path) -> Runner:
    with quietly():
        return on_arrays(torch.jit.load(folder / FILE))
