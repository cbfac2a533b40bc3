"""Time the main job on the JULES ensemble beside the peers, with the same threads.

    make bench

Each of our timings is taken in a new process and includes first-call costs; only imports are left out,
for us as for the peers.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch

import emulators as em

DATA = Path(os.environ.get("EMULATORS_DATA", "../shared/data")) / "jules"
OUTPUTS = ["npp", "nbp", "cSoil", "cVeg"]


def read_jules():
    return em.read(DATA / "ensemble.csv", outputs=OUTPUTS, space=DATA / "parameters.csv", where="level1a == 1")


def measure(job, checkpoint, candidates, device):
    """Run one job, in this process."""
    observations, figures = em.Observations.read(DATA / "observations.csv"), {}
    if job == "fit":
        data = read_jules()
        start = time.perf_counter()
        import emulators.models.gp.training  # noqa: F401 - Lightning and GPyTorch, which the first fit loads

        figures["import"] = time.perf_counter() - start
        work, arguments = em.fit, (data.take(np.arange(len(data)) % 5 != 0), "gp")
    else:
        emulator = em.load(checkpoint, device)
        space = emulator.space
        if job == "implausibility":
            candidates = np.random.default_rng(0).uniform(space.lower, space.upper, (candidates, len(space)))
        work, arguments = getattr(em, job), (emulator, observations, candidates)
    start = time.perf_counter()
    result = work(*arguments, **{"fit": {"device": device}, "history_match": {"cutoff": 3}}.get(job, {}))
    figures["seconds"] = time.perf_counter() - start
    figures["peak_gb"] = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    if job == "history_match":
        figures["points_gb"] = (result["points"].nbytes + result["point_row"].nbytes) / 1e9
    return figures


def run(*command):
    return json.loads(
        subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1]
    )


def write_peer_job(path, emulator, candidates):
    """The same runs, scaled, and our hyperparameters for the plain GPyTorch model."""
    observations, gp = em.Observations.read(DATA / "observations.csv"), emulator.predictor.inner
    centre, scale = emulator.predictor.centre.numpy(), emulator.predictor.scale.numpy()
    np.savez(
        path,
        x=gp.x,
        y=gp.y.T,
        lengthscale=1 / gp.relevance,
        amplitude=gp.amplitude,
        noise=gp.amplitude * gp.nugget,
        value=(observations.value - centre) / scale,
        variance=observations.variance / scale**2,
        candidates=candidates,
    )


def worst_disagreement(emulator, candidates):
    """Against exact float64 predictions of every row: the largest error in I, and how many verdicts differ."""
    observations, space = em.Observations.read(DATA / "observations.csv"), emulator.space
    rows = np.random.default_rng(0).uniform(space.lower, space.upper, (candidates, len(space)))
    mean, sd = (part[observations.names].to_dataarray().to_numpy().T for part in emulator.predict(rows))
    exact = (np.abs(mean - observations.value) / np.sqrt(sd**2 + observations.variance)).max(axis=1)
    values = em.implausibility(emulator, observations, rows).to_numpy()
    verdicts = em.history_match(emulator, observations, rows, cutoff=3)["nroy"].to_numpy()
    return np.abs(values - exact).max(), (verdicts != (exact <= 3)).sum()


def command_seconds(*words, folder):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "emulators", *words], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="the Python of the peers' environment; without it, no ratios")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--candidates", type=int, default=1_000_000)
    parser.add_argument("--device", default="cpu", help="ours; the peers run on the CPU")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    warnings.simplefilter("ignore", em.EmulatorWarning)
    if options.measure:
        print(json.dumps(measure(*options.measure, options.candidates, options.device)))
        return

    print(
        f"{platform.machine()}, {options.threads} threads, {options.device}, torch {torch.__version__}",
        flush=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        checkpoint, peer_job = Path(folder, "jules.safetensors"), Path(folder, "job.npz")
        emulator = em.fit(read_jules(), "gp", device="cpu")
        emulator.save(checkpoint)
        write_peer_job(peer_job, emulator, options.candidates)

        def ours(job, candidates=options.candidates):
            flags = "--threads", options.threads, "--device", options.device, "--candidates", candidates
            return run(sys.executable, __file__, *flags, "--measure", job, checkpoint)

        # Ours run before and after the peers, so that a drift in the machine's speed does not pass for a ratio.
        jobs = {job: [ours(job)] for job in ("fit", "implausibility", "history_match")}
        peers = options.peers and run(options.peers, Path(__file__).with_name("peers.py"), peer_job, options.threads)
        for job, results in jobs.items():
            results += [ours(job), ours(job)]
            seconds = statistics.median(result["seconds"] for result in results)
            line = f"{job:15} {seconds:6.2f} s, peak {results[0]['peak_gb']:.2f} GB"
            if peers:
                name, theirs = ("AutoEmulate", peers["fit"]) if job == "fit" else (peers["fastest"], peers["match"])
                line += f"; {name} {theirs:.2f} s; {theirs / seconds:.1f}× as fast"
            print(line, flush=True)
        print(f"The first fit also imports Lightning and GPyTorch: {jobs['fit'][-1]['import']:.1f} s")
        if peers:
            print(
                "Peers' best chunks, and candidates a second:",
                {name: peers[name] for name in ("AutoEmulate", "GPyTorch")},
            )
        large = ours("history_match", 10 * options.candidates)
        print(
            f"Ten times the candidates: {large['seconds']:.1f} s, peak {large['peak_gb']:.2f} GB, "
            f"of which points {large['points_gb']:.2f} GB"
        )
        error, flipped = worst_disagreement(emulator.to(options.device), options.candidates)
        print(f"Against float64: largest error in I {error:.1e}; {flipped} verdicts differ")
        print(f"emulators --help: {command_seconds('--help', folder=folder):.2f} s")
        print(f"emulators demo: {command_seconds('demo', folder=folder):.1f} s")


if __name__ == "__main__":
    main()
