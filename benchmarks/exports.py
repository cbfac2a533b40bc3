"""How long each portable export takes to make and to run, beside Python, on one thread and synthetic runs.

python benchmarks/exports.py [MODEL ...]
"""

import sys
import tempfile
import time
import timeit
import warnings
from functools import partial

import numpy as np
import onnxruntime
import pandas as pd
import torch

import emulators as em
from emulators.export.checking import expected, spreads
from emulators.export.pytorch import load

RUNS, INPUTS, OUTPUTS, ROWS = 751, 32, 4, 2000
MODELS = {"gp": {}, "mlp": {"width": 128, "depth": 2}, "random_forest": {}, "xgboost": {}, "mars": {}, "lasso": {}}


def ensemble(rng):
    x = rng.random((RUNS, INPUTS))
    y = np.sin(2 * x[:, :5] @ rng.normal(size=(5, OUTPUTS))) + 0.03 * rng.normal(size=(RUNS, OUTPUTS))
    names = [f"x{i}" for i in range(INPUTS)] + [f"y{i}" for i in range(OUTPUTS)]
    return em.read(pd.DataFrame(np.hstack([x, y]), columns=names), ["x*"], ["y*"])


def opened(path):
    if path.suffix != ".onnx":
        return load(path.parent, path.name)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda x: session.run(None, {"x": x})


def speeds(run, x):
    def each(rows, number):
        return 1e6 * min(timeit.repeat(partial(run, rows), number=number, repeat=3)) / number / len(rows)

    return {"µs, one row": each(x[:1], 50), f"µs a row, {ROWS:,} rows": each(x, 1)}


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    rng, table = np.random.default_rng(0), {}
    data, x = ensemble(rng), rng.random((ROWS, INPUTS))
    for model in sys.argv[1:] or MODELS:
        emulator = em.fit(data, model, device="cpu", **MODELS.get(model, {}))
        table[model, "python"] = speeds(partial(expected, emulator), x)
        for format in ("onnx", "torchscript", "pt2"):
            with tempfile.TemporaryDirectory() as folder:
                start = time.perf_counter()
                path = em.export_emulator(emulator, folder, format).files[0]
                made = {"s to export": time.perf_counter() - start, "MB": path.stat().st_size / 1e6}
                run = opened(path)
            error = np.abs(np.stack(run(x)) - expected(emulator, x)) / spreads(emulator)
            table[model, format] = speeds(run, x) | made | {"error": error.max()}
    print(pd.DataFrame(table).T.to_string(float_format="{:.3g}".format, na_rep=""))


if __name__ == "__main__":
    main()
