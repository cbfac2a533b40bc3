"""One ONNX file with a dynamic batch, for C++ and Java hosts."""

from dataclasses import replace
from pathlib import Path

import torch

from emulators.emulator import Emulator
from emulators.errors import EmulatorError, optional
from emulators.export.checking import Runner
from emulators.export.host import example, exported, pass_rows, quietly
from emulators.export.manifest import MANIFEST, CheckNotRun, embedded

FILE = "emulator.onnx"
MOST_BYTES = 2e9
"""Protocol buffers, and so single ONNX files, hold 2 GiB."""


def write(emulator: Emulator, folder: Path, dtype: str = "float64") -> None:
    onnx = optional("onnx", "onnx")
    optional("onnxscript", "onnx")
    from emulators.export import onnx_graph
    from emulators.export.onnx_graph import OPSET, TRANSLATIONS, in_passes

    # ONNX takes about three times our room for trees.
    modules = [emulator.predictor, *2 * onnx_graph.all_trees(emulator.predictor)]
    if (size := sum(buffer.nbytes for module in modules for buffer in module.buffers())) > MOST_BYTES:
        raise EmulatorError(
            f"This emulator takes {size / 1e9:.1f} GB, and one ONNX file holds 2 GB. "
            "Use another format, or fit fewer outputs at a time."
        )
    with quietly():
        program = torch.onnx.export(
            exported(replace(emulator, predictor=onnx_graph.marked(emulator.predictor)), dtype),
            opset_version=OPSET,
            custom_translation_table=TRANSLATIONS,
            # Its optimiser takes a constant that is close to 0 or 1 for exactly that.
            optimize=False,
            verbose=False,
        )
    assert program
    model = program.model_proto
    onnx_graph.fill_in(model, emulator.predictor)
    filler = example(emulator, dtype)[0].numpy()
    model.graph.CopyFrom(in_passes(model.graph, filler, emulator.layout.size, pass_rows(emulator)))
    # Java and C++ have no JSON reader of their own.
    names = {"input_names": "\n".join(emulator.inputs), "output_names": "\n".join(emulator.layout.names)}
    onnx.helper.set_model_props(model, {MANIFEST: embedded(emulator), **names})
    onnx.save(model, folder / FILE)


def load(folder: Path) -> Runner:
    try:
        runtime = optional("onnxruntime", "onnx")
    except EmulatorError as error:
        raise CheckNotRun("ONNX Runtime is not installed") from error
    session = runtime.InferenceSession(folder / FILE, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x})
