"""Twin experiments: how often does a history match lose the truth, and how much of the space does it leave?

    python benchmarks/truth.py [real] [synthetic] [waves] [speed] [--peers PYTHON]

In `real`, each held-out run of a published ensemble plays the truth, with every output observed. The peer is
AutoEmulate's GP at the cutoff that loses 5 %, which only hindsight could tell its user.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import ensembles
import numpy as np
import pandas as pd
import torch

import emulators as em
from emulators.history_matching import nroy_sampling
from emulators.history_matching.rule import Rule, RuleOptions
from emulators.history_matching.waves import wave
from emulators.validation.error_model import standardised

REAL = {"JULES": ensembles.jules, "CAM6": ensembles.cam6, "CLM5": ensembles.clm5_leaf_area}
NOISE, DRAWS, CANDIDATES = (0.1, 0.3), 20, 10_000
SPACE = dict.fromkeys("abcd", (0, 1))


def twin_scores(emulator, sd, truths, true, candidates, random, draws=DRAWS):
    """The share of truths lost, the mean share of the candidates left, and the match's own estimate of the first.

    The calibration depends on the observations' errors and not on their values, so one serves every twin.
    The last twin also goes through `history_match`, which must agree.
    """
    table = {"name": emulator.outputs, "value": true[-1] + sd * random.normal(size=len(sd)), "sd": sd}
    rule = Rule.of(emulator, table, RuleOptions())

    cutoffs = rule.twins.conformal_cutoffs(rule.risk)

    def passes(observed, mean, variance):
        score = cutoffs.score(rule.twins.scaled(observed := torch.tensor(observed)))
        return (score(standardised(observed - mean, variance + rule.terms.variance)) <= score.cutoff).numpy()

    with torch.no_grad():
        at_truths, elsewhere = (rule.terms.at(torch.tensor(rows)) for rows in (truths, candidates))
    observed = true + sd * random.normal(size=(draws, *true.shape))
    kept = [passes(*twin) for each in observed for twin in zip(each, *at_truths, strict=True)]
    left = np.mean([passes(one, *elsewhere).mean() for one in observed[0, :200]])
    verdicts = em.history_match(emulator, table, candidates[:300])["nroy"]
    assert rule.extremes or (verdicts == passes(table["value"], *elsewhere)[:300]).all()
    return 1 - np.mean(kept), left, 1 - rule.truth_kept


def peer_moments(python, train, rows):
    with tempfile.TemporaryDirectory() as folder:
        job, result = Path(folder, "job.npz"), Path(folder, "result.npz")
        np.savez(job, x=train.x, y=train.y, rows=rows)
        subprocess.run([python, Path(__file__).with_name("peer_moments.py"), job, result], check=True)
        return tuple(np.load(result)[name] for name in ("mean", "sd"))


def peer_left(mean, sd, noise, true, random):
    total, count = np.hypot(sd, noise), len(true)
    observed = true + noise * random.normal(size=(DRAWS, *true.shape))
    cutoff = np.quantile((abs(observed - mean[:count]) / total[:count]).max(axis=-1), 0.95)
    return np.mean([((abs(one - mean[count:]) / total[count:]).max(axis=1) <= cutoff).mean() for one in observed[0]])


def real(options):
    print("ensemble noise  lost %  estimated  left %  peer's left %  ratio")
    for name, read in REAL.items():
        data, random = read(), np.random.default_rng(0)
        train, test = ensembles.split(data)
        emulator = em.fit(train, options.model)
        candidates = random.uniform(*train.extent, (CANDIDATES, len(train.inputs)))
        peer = options.peers and peer_moments(options.peers, train, np.vstack([test.x, candidates]))
        for noise in NOISE:
            sd = noise * data.y.std(axis=0)
            lost, left, estimate = twin_scores(emulator, sd, test.x, test.y, candidates, random)
            theirs = peer_left(*peer, sd, test.y, random) if peer else np.nan
            figures = f"{100 * lost:7.1f} {100 * estimate:10.1f} {100 * left:7.3f} {100 * theirs:14.2f}"
            print(f"{name:8} {noise:5} {figures} {left / theirs:6.3f}", flush=True)


def simulate(kind, x, outputs, random):
    """A synthetic simulator of four inputs, whose outputs are points along one curve."""
    a, b, c, d = x.T[..., None]
    t = (np.arange(outputs) + 0.3) / outputs
    y = 2 * a + np.sin(6.28 * t + 2 * b) * (0.5 + c) + np.exp(-3 * t * d) * np.sin(5 * a * d)
    shared, own = random.normal(size=(len(x), 1)), random.normal(size=y.shape)
    return {
        "smooth": y,
        "stepped": y + 2 * (a + 0.3 * b > 0.7) * np.cos(2 * t),
        "collapsing": (y + 3) * (a + 0.3 * c < 0.95),
        "heavy-tailed": y + 0.05 * (shared + own) / np.sqrt(random.chisquare(2.5, (len(x), 1)) / 2.5),
        "unevenly noisy": y + 0.4 * b**3 * (shared + own),
    }[kind]


KINDS = ("smooth", "stepped", "collapsing", "heavy-tailed", "unevenly noisy")


def synthetic(options):
    rows = []
    for kind in options.kinds:
        for runs in options.runs:
            for outputs in (1, 4, 50, 150):
                scores = []
                for seed in range(*options.seeds):
                    random, x = np.random.default_rng(seed), em.latin_hypercube(SPACE, runs, seed)
                    y = pd.DataFrame(simulate(kind, x.to_numpy(), outputs, random)).add_prefix("y")
                    emulator = em.fit(em.read(x.join(y), outputs="y*", space=SPACE), options.model)
                    truths, candidates = random.random((2, 300, 4))
                    true = simulate(kind, truths, outputs, random)
                    sd = 0.1 * true.std(axis=0)
                    scores.append(twin_scores(emulator, sd, truths, true, candidates, random, draws=2))
                rows.append((kind, runs, outputs, *100 * np.mean(scores, axis=0)))
                print(rows[-1], file=sys.stderr, flush=True)
    table = pd.DataFrame(rows, columns=["simulator", "runs", "observations", "lost %", "left %", "estimated"])
    print(table.pivot(index=["simulator", "runs"], columns="observations").round(1).to_string())


def waves(options):
    """Three waves in a study folder. Each seed has its own truth, and takes the next size of study in turn."""
    # Smaller samples of NROY make its volume less precise, and change no cutoff.
    wave.POINTS, nroy_sampling.LEAST_POPULATION = 600, 1000
    sizes = [(runs, outputs) for runs in options.runs for outputs in (1, 4, 50, 150)]
    for kind in options.kinds:
        rows = []
        for seed in range(*options.seeds):
            (runs, outputs), random = sizes[seed % len(sizes)], np.random.default_rng([seed, KINDS.index(kind)])
            names, truth = [f"y{i}" for i in range(outputs)], random.random((1, 4))
            sd = 0.1 * simulate(kind, random.random((300, 4)), outputs, random).std(axis=0)
            value = simulate(kind, truth, outputs, random)[0] + sd * random.normal(size=outputs)
            with tempfile.TemporaryDirectory() as folder:
                study = em.Study.start(folder, SPACE, {"name": names, "value": value, "sd": sd}, model=options.model)
                for _ in range(3):
                    design = study.propose(runs)
                    y = simulate(kind, design[list(SPACE)].to_numpy(), outputs, random)
                    study.record(pd.DataFrame(y, columns=names).assign(member=design["member"]))
                    if not (status := study.match()).sizes["point"]:
                        break
                lost = not study.region().contains(torch.tensor(truth))
            rows.append((lost, float(status["nroy_fraction"][-1]), 1 - float(status["truth_kept"][-1])))
            print(kind, runs, outputs, rows[-1], file=sys.stderr, flush=True)
        lost, left, estimate = np.transpose(rows)
        print(
            f"{kind}: lost {lost.sum():.0f} of {len(lost)}, against an estimate of {estimate.mean():.1%}; "
            f"median left {np.median(left):.2%}",
            flush=True,
        )


def speed(options):
    """A million candidates under the default rule, and at a cutoff of 3."""
    jules, leaf_area, four = ensembles.jules(), ensembles.clm5_leaf_area(), ensembles.DATA / "jules/observations.csv"
    maps = em.read(ensembles.DATA / "clm5_fields/train.nc", "medlynslope:baseflow_scalar", "latent_heat")
    cases = {
        "JULES, the study's 4 observations": (jules, None, four),
        "JULES, 26 observations": (jules, None, None),
        "CLM5, 55 observations": (leaf_area, None, None),
        "CLM5, a map of 722 cells": (maps, None, None),
        "JULES, 4 observations, gp": (ensembles.jules(["npp", "nbp", "cSoil", "cVeg"]), "gp", four),
        "JULES, 26 observations, gp": (jules, "gp", None),
    }
    for name, (data, model, observed) in cases.items():
        train, test = ensembles.split(data)
        emulator, sd = em.fit(train, model), 0.3 * data.y.std(axis=0)
        if data.fields:
            value, sd = (data.layout.fold(one) for one in (test.y[-1], sd))
            observed = em.Observations.read(value, sd=sd["latent_heat"])
        observed = observed or {"name": data.outputs, "value": test.y[-1], "sd": sd}
        seconds = []
        for rule in ({"cutoff": 3}, {}):
            start = time.perf_counter()
            match = em.history_match(emulator, observed, options.candidates, keep=10_000, **rule)
            seconds.append((time.perf_counter() - start, match["nroy_fraction"].item()))
        (fixed, papers), (default, left) = seconds
        print(
            f"{name:34} {default:5.1f} s leaves {left:6.2%}; cutoff 3: {fixed:5.1f} s leaves {papers:6.2%}; "
            f"{default / fixed:.2f}× the time",
            flush=True,
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (real, synthetic, waves, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--peers", help="the Python of the peers' environment; without it, no ratios")
    parser.add_argument("--model", help="by default, the default")
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 8), metavar=("FIRST", "STOP"))
    parser.add_argument("--runs", type=int, nargs="+", default=(30, 60))
    parser.add_argument("--kinds", nargs="+", default=KINDS, choices=KINDS)
    parser.add_argument("--candidates", type=int, default=1_000_000, help="for speed")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", em.EmulatorWarning)
    for part in arguments.parts:
        parts[part](arguments)
