"""A `torch.export` program, for PyTorch 2 hosts and for compiling with AOTInductor."""

from pathlib import Path

import torch

from emulators.emulator import Emulator
from emulators.export.checking import Runner
from emulators.export.host import buffered, exported, on_arrays, quietly
from emulators.export.manifest import MANIFEST, embedded

FILE = "emulator.pt2"


def write(emulator: Emulator, folder: Path) -> None:
    with quietly(), buffered(folder / FILE) as file:
        torch.export.save(exported(emulator, "float32"), file, extra_files={MANIFEST: embedded(emulator)})


def load(folder: Path) -> Runner:
    with quietly():
        return on_arrays(torch.export.load(folder / FILE).module())
