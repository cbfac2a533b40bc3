"""Time every feature in Python and as a command, on synthetic ensembles of several shapes.

    python benchmarks/everything.py [--shapes small usual] [--features 'fit*' sobol] [--no-commands] [--no-peers]

Python times leave out imports. A command's time is its whole process, with start-up, reading, validation and any
report, and its peak memory is given beside it. Peers run on the two small shapes only, as others would take hours.
A fit's error is against the noiseless function, as % of its standard deviation.
"""

import argparse
import contextlib
import gc
import subprocess
import sys
import tempfile
import time
import warnings
from fnmatch import fnmatch
from pathlib import Path

import scripts
from cases import SHAPES, Case
from features import FEATURES

WITH_PEERS = ("small", "usual")
# A process inherits its parent's peak memory, so a small one stands between.
MEASURED = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def seconds(work, *arguments, **options):
    gc.collect()  # Or one among torch's objects, of half a second, would fall on some quick job by chance.
    gc.freeze()
    start = time.perf_counter()
    result = work(*arguments, **options)
    return time.perf_counter() - start, result


def as_command(arguments):
    """Its seconds, and its peak memory in GB."""
    command = [sys.executable, "-c", MEASURED, Path(sys.executable).with_name("emulators"), *arguments]
    took, done = seconds(subprocess.run, command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return took, int(done.stdout) / 1e6


def measure(shape, features, commands, peers):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        case = Case(SHAPES[shape])
        assert case.data
        for name, feature in features.items():
            if shape not in feature.shapes:
                continue
            assert getattr(case, feature.needs)
            took, result = seconds(feature.python, case)
            is_fit = name.startswith("fit") and not case.is_field
            line = f"{name:20}{took:9.3f}" + (f"{case.error(result):7.2f}" if is_fit else " " * 7)
            command = commands and feature.command
            line += "{:9.1f}{:7.2f}".format(*as_command(feature.arguments(case))) if command else " " * 16
            if peers and feature.peer and shape in WITH_PEERS:
                assert feature.needs != "emulator" or scripts.gps(case)
                theirs, result = seconds(feature.peer[1], case)
                line += f"{theirs:9.3f}{theirs / took:7.1f}x" + (f"{case.error(result):7.2f}" if is_fit else " " * 7)
                line += f"  {feature.peer[0]}"
            yield line


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--features", nargs="+", default=["*"])
    parser.add_argument("--commands", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    features = {name: one for name, one in FEATURES.items() if any(fnmatch(name, each) for each in options.features)}
    list(measure("small", features, commands=False, peers=False))  # This makes the imports.
    for shape in options.shapes:
        print(f"\n{shape}: {SHAPES[shape]}\n{'':20}   Python  error  command     GB     peer   ratio  error")
        for line in measure(shape, features, options.commands, options.peers):
            print(line, flush=True)


if __name__ == "__main__":
    main()
