"""Peak memory of `predict` and `evaluate` with thousands of outputs, on synthetic ensembles. It needs Linux.

    python benchmarks/memory.py [--jobs predict] [--models gp] [--kinds scalars] [--runs 100] [--keep FOLDER]

Each figure is the peak resident memory of a new process, in MB, under a 6 GB cap on its address space. The rise is
that of `Emulator.predict` over the loaded emulator. With observations, every output has one, and the candidates
lie near the truth, so that some pass and every later analysis runs. `--full` takes the command's own million.
"""

import argparse
import contextlib
import itertools
import resource
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import pandas as pd
from cases import Case, Shape

import emulators as em

CAP = 6_000_000_000
MEASURED = """
import atexit, re, sys
from pathlib import Path

def show(key):
    print("\\nMB", int(re.search(key + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024e-6)

atexit.register(show, "VmHWM")
"""
COMMAND = "from emulators.cli import main; main(sys.argv[1:])"
PYTHON = "import emulators as em; emulator = em.load(sys.argv[1]); show('VmRSS'); emulator.predict('rows.csv')"


def megabytes(script, *arguments):
    """Each figure that the script shows, and last its peak."""
    done = subprocess.run(
        [sys.executable, "-c", MEASURED + script, *arguments],
        capture_output=True,
        text=True,
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP)),
    )
    if done.returncode:
        raise RuntimeError(done.stderr)
    return [float(line[3:]) for line in done.stdout.splitlines() if line.startswith("MB ")]


def predict(case, checkpoint, _):
    pd.DataFrame(case.rows, columns=case.names).to_csv("rows.csv", index=False)
    loaded, peak = megabytes(PYTHON, checkpoint)
    found = {"result": 16e-6 * case.shape.rows * case.shape.outputs, "Python": peak, "rise": peak - loaded}
    for ending in ("csv", "nc"):
        found[ending] = megabytes(COMMAND, "predict", checkpoint, "data.path=rows.csv", f"out=p.{ending}")[0]
        Path(f"p.{ending}").unlink()
    return found


def evaluate(case, checkpoint, options):
    truth = case.rows[0]
    pd.DataFrame({"name": case.names, "lower": truth - 0.02, "upper": truth + 0.02}).to_csv("near.csv", index=False)
    few = [] if options.full else ["analysis.space=near.csv", "analysis.candidates=4200", "learn.projected=1000"]
    jobs = {"alone": [], "observed": [f"observations={case.observations}", *few]}
    return {name: megabytes(COMMAND, "evaluate", checkpoint, *keys)[0] for name, keys in jobs.items()}


JOBS = {"predict": (predict, 1500), "evaluate": (evaluate, 3000)}
"""Each one's measurement, and its usual number of outputs."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--kinds", nargs="+", choices=("scalars", "field"), default=("scalars", "field"))
    parser.add_argument("--models", nargs="+", default=("gp", "deep_ensemble", "random_forest", "bayesian_ridge"))
    for name, usual in {"runs": 100, "inputs": 6, "outputs": None, "rows": 4000}.items():
        parser.add_argument(f"--{name}", type=int, default=usual)
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--keep", help="A folder in which to keep the fits for the next time.")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        for job, kind, model in itertools.product(options.jobs, options.kinds, options.models):
            measure, outputs = JOBS[job]
            shape = Shape(options.runs, options.inputs, options.outputs or outputs, options.rows, model)
            folder = Path(options.keep or scratch, "-".join(map(str, (kind, *shape[:3], model))))
            folder.mkdir(parents=True, exist_ok=True)
            with contextlib.chdir(folder):
                case, checkpoint = Case(shape, kind == "field"), "emulator.safetensors"
                if not Path(checkpoint).exists():
                    em.fit(case.read(), model).save(checkpoint)
                found = "".join(f"{name:>10}{value:6.0f}" for name, value in measure(case, checkpoint, options).items())
            print(f"{job:10}{kind:9}{shape.outputs:7}  {model:16}{found}", flush=True)


if __name__ == "__main__":
    main()
