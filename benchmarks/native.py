"""The native runtime, called from Fortran, beside ONNX Runtime. Both have one thread, and the times are CPU times.

python benchmarks/native.py             the 2 × 128 net on the synthetic forest set
python benchmarks/native.py --models    every other model too
python benchmarks/native.py --bits 256  as on a CPU without AVX-512; ONNX Runtime still uses all that this one has
python benchmarks/native.py --steps     instead, steps and derivatives, as multiples of a prediction of the mean

ONNX Runtime runs our ONNX export, which does the same work. For the net it also runs the bare layers, with no scaling,
range check or standard deviation. Its arrays are bound beforehand, so that little of its time is Python's.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import emulators as em
from emulators.export import native
from emulators.simulators import scenarios

BATCHES = (1, 10_000)
DTYPES = ("float64", "float32")
PREDICTIONS = ("predict", "mean")
OTHERS = ("deep_ensemble", "gp", "random_forest", "xgboost", "mars", "lasso")
PROJECT = """cmake_minimum_required(VERSION 3.16)
project(benchmark C Fortran)
add_subdirectory(export)
add_executable(native "{source}")
target_link_libraries(native PRIVATE emulators::fortran)
"""


def build(folder):
    """With the CMake file's default flags."""
    (folder / "CMakeLists.txt").write_text(PROJECT.format(source=Path(__file__).resolve().with_suffix(".f90")))
    for arguments in (["-S", folder, "-B", folder / "build"], ["--build", folder / "build"]):
        subprocess.run(["cmake", *arguments], check=True, stdout=subprocess.DEVNULL)


def native_seconds(emulator, folder, x, bits):
    """By call and precision; and the width of the vectors."""
    (folder / "export").mkdir(exist_ok=True)
    native.write(emulator, folder / "export")
    if not (folder / "build").exists():
        build(folder)
    x.T.tofile(folder / "rows")
    command = [folder / "build/native", folder / "export/emulator.weights", folder / "rows", str(len(x)), str(bits)]
    used, *lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    return {name: dict(zip(DTYPES, map(float, own), strict=True)) for name, *own in map(str.split, lines)}, int(used)


def onnx_seconds(model, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    name, binding = session.get_inputs()[0].name, session.io_binding()
    results = [onnxruntime.OrtValue.ortvalue_from_numpy(one) for one in session.run(None, {name: x})]
    binding.bind_cpu_input(name, x)
    for output, result in zip(session.get_outputs(), results, strict=True):
        binding.bind_ortvalue_output(output.name, result)
    timer, calls = timeit.Timer(lambda: session.run_with_iobinding(binding), timer=time.process_time), 1
    while timer.timeit(calls) < 0.02:
        calls *= 2
    return statistics.median(timer.repeat(7, calls)) / calls


def bare_layers(net, dtype):
    nodes, constants, last = [], [], "x"
    for i in range(net.depth):
        for name, part in ((f"weight{i}", 0), (f"bias{i}", (0, 0))):
            constants.append(numpy_helper.from_array(net.get_buffer(name)[part].numpy().astype(dtype), name))
        nodes.append(helper.make_node("Gemm", [last, f"weight{i}", f"bias{i}"], [last := f"sum{i}"]))
        if i + 1 < net.depth and net.activation == "silu":
            nodes.append(helper.make_node("Sigmoid", [last], [f"gate{i}"]))
            nodes.append(helper.make_node("Mul", [last, f"gate{i}"], [last := f"hidden{i}"]))
        elif i + 1 < net.depth:
            nodes.append(helper.make_node(net.activation.title(), [last], [last := f"hidden{i}"]))
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    x, y = (helper.make_tensor_value_info(name, kind, ["rows", None]) for name in ("x", last))
    graph = helper.make_graph(nodes, "bare", [x], [y], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9).SerializeToString()


def compare(label, emulator, rows, folder, bits):
    ours = {count: native_seconds(emulator, folder, rows[:count], bits) for count in BATCHES}
    for dtype in DTYPES:
        exported = em.export_emulator(emulator, folder / label / dtype, "onnx", dtype=dtype).files[0]
        for count, (calls, used) in ours.items():
            seconds = calls["predict"]
            x = np.ascontiguousarray(rows[:count], dtype)
            peers = {"ONNX Runtime": onnx_seconds(exported, x)}
            if emulator.model == "mlp":
                standard = (x - rows.mean(axis=0)) / rows.std(axis=0)
                peers["bare layers"] = onnx_seconds(
                    bare_layers(emulator.predictor.inner, dtype), standard.astype(dtype)
                )
            line = f"{label:14} {dtype} {count:6,} rows  native, {used} bits {1e6 * seconds[dtype]:10,.1f} µs"
            for name, theirs in peers.items():
                line += f"  {name} {1e6 * theirs:10,.1f} µs ({theirs / seconds[dtype]:4.1f}×)"
            print(line, flush=True)


def step_costs(label, emulator, rows, folder, bits):
    for count in BATCHES:
        calls, _ = native_seconds(emulator, folder, rows[:count], bits)
        for dtype in DTYPES:
            plain = calls["mean"][dtype]
            costs = (f"{name} {own[dtype] / plain:4.2f}×" for name, own in calls.items() if name not in PREDICTIONS)
            print(f"{label:14} {dtype} {count:6,} rows  mean {1e6 * plain:10,.1f} µs ", "  ".join(costs), flush=True)


def steps(folder, models, bits):
    """The forests' stocks are the state. Fifty years keep a GP small."""
    table = scenarios.forest_runs(8)["historical"].to_dataframe().reset_index().query("year < 1900")
    forcing = [name for name in scenarios.FEATURES if not name.endswith("_init")]
    grid = em.read_grid(table, forcing, [*scenarios.STOCKS, *scenarios.FLUXES])
    fits = {"2 × 128 silu": ("mlp", {"depth": 2, "width": 128, "steps": 20})} | {name: (name, {}) for name in models}
    for label, (model, settings) in fits.items():
        emulator = em.fit(grid, model, state=list(scenarios.STOCKS), device="cpu", **settings)
        rows = emulator.data.x[np.random.default_rng(0).integers(len(emulator.data), size=max(BATCHES))]
        step_costs(label, emulator, rows, folder, bits)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", action="store_true")
    parser.add_argument("--bits", type=int, default=512)
    parser.add_argument("--steps", action="store_true")
    options = parser.parse_args()
    if options.steps:
        with tempfile.TemporaryDirectory() as name:
            steps(Path(name), OTHERS if options.models else (), options.bits)
        return
    table = scenarios.forest_runs(64)["historical"].to_dataframe().sample(max(BATCHES), random_state=0)
    data = em.read(table[:500].reset_index(drop=True), list(scenarios.FEATURES), list(scenarios.FLUXES))
    rows = table[data.inputs].to_numpy(float)
    with tempfile.TemporaryDirectory() as name:
        for activation in ("relu", "silu", "tanh"):
            net = em.fit(data, "mlp", depth=2, width=128, activation=activation, steps=20, device="cpu")
            compare(f"2 × 128 {activation}", net, rows, Path(name), options.bits)
        for model in OTHERS if options.models else ():
            compare(model, em.fit(data, model, device="cpu"), rows, Path(name), options.bits)


if __name__ == "__main__":
    main()
