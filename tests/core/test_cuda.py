"""Every model and analysis on CUDA, with TF32 on, against the CPU. `-m long` checks the tests themselves on the CPU."""

import copy
import inspect
import json
import os
import subprocess
import sys
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers.common import QUICK, ROOT, Killed, fit_runs, inside, make_runs, precision
from helpers.grid_data import yearly
from helpers.maps import fit_maps, make_maps, observed_map
from helpers.pools import STATE, as_grid, pool_runs

import emulators as em
from emulators.models import MODELS
from emulators.models.gp import kernels
from emulators.models.nets.training import NetModule

pytestmark = pytest.mark.filterwarnings("ignore::emulators.errors.EmulatorWarning")

RUNS = make_runs(300, noise=0.02)
OBSERVED = pd.DataFrame({"name": ["y", "z"], "value": [1.0, 1.3], "sd": [0.1, 0.08]})
LIMITS = pd.DataFrame({"name": ["y", "z"], "lower": [0.6, 0.8], "upper": [1.4, 1.8]})
ROWS = inside(200)


def unseen():
    return em.read(make_runs(100, seed=7), "a:c", ["y", "z"])


ANALYSES = {
    "history_match": lambda one: em.history_match(one, OBSERVED, 200_000),
    "conflicts": lambda one: em.conflicts(one, OBSERVED)[["conflicting", "compatible", "in_tension"]],
    "implausibility": lambda one: em.implausibility(one, OBSERVED, inside(20_000), tolerance=1e-4),
    "within_limits": lambda one: em.within_limits(one, LIMITS, 20_000),
    "sample_nroy": lambda one: em.sample_nroy(one, OBSERVED, 100, candidates=1),
    "next_wave": lambda one: em.next_wave(one, OBSERVED, 10).to_xarray(),
    "projections": lambda one: em.projections(one, OBSERVED, ["a", "b"], candidates=5000),
    "induced_constraints": lambda one: em.induced_constraints(one, LIMITS, ROWS),
    "rank_observations": lambda one: em.rank_observations(one, "z", ROWS),
    "confusion": lambda one: em.confusion(one, LIMITS),
    "leave_one_out": em.leave_one_out,
    "holdout": lambda one: em.holdout(one, unseen()),
    "sobol": lambda one: em.sobol(one, 1024, second_order=True),
    "fast": em.fast,
    "morris": lambda one: em.morris(one, 128),
    "one_at_a_time": em.one_at_a_time,
    "monte_carlo_filter": lambda one: em.monte_carlo_filter(one, LIMITS, 4096),
    "nroy_sensitivity": lambda one: em.nroy_sensitivity(one, inside(2000), 1024),
    "shapley": lambda one: em.shapley(one, ROWS[:20], 20, {"ab": ["a", "b"]}),
    "shapley_effects": lambda one: em.shapley_effects(one, inside(500), 1024),
    "free": lambda one: em.free(one, ["a"], {"pft": {"y": 1, "z": 2}}).predict(ROWS.iloc[:, [0, 0, 1, 2]].values).mean,
    "permutation_importance": lambda one: em.permutation_importance(one, unseen(), repeats=2),
}
"""Each is given the same emulator on both devices, and draws the same points on both."""
ELSEWHERE = {
    *("fit", "load", "from_function", "k_fold", "tune", "importance", "convergence", "calibrate", "mcmc"),
    *("project", "draw", "derive", "export_emulator", "grid_scores", "predict_grid"),
    *("rollout", "rollout_scores", "rolled_out"),
}
"""These have tests of their own below."""


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.cuda), pytest.param("cpu", marks=pytest.mark.long)])
def device(request):
    with precision(torch.backends.cuda.matmul, "tf32"):
        yield request.param


@cache
def on_cpu(model):
    return fit_runs(RUNS, model, device="cpu")


def moved(emulator, device):
    return copy.deepcopy(emulator).to(device)


def assert_close(found, expected, tolerance=2e-3):
    """Numbers to a share of each variable's size. Verdicts, counts and names exactly."""
    found, expected = (one.to_dataset(name="x") if isinstance(one, xr.DataArray) else one for one in (found, expected))
    assert expected.data_vars and found.variables.keys() == expected.variables.keys()
    for name, variable in expected.variables.items():
        if variable.dtype.kind == "f":
            size = np.abs(np.nan_to_num(variable.values, posinf=0, neginf=0)).max(initial=0.01)
            np.testing.assert_allclose(found[name], variable, rtol=0, atol=tolerance * size, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], variable, err_msg=name)


def test_every_function_of_an_emulator_or_a_device_is_compared():
    functions = {name: one for name in em.__all__ if inspect.isfunction(one := getattr(em, name))}
    takes = {name: inspect.signature(one).parameters.keys() for name, one in functions.items()}
    assert {name for name, keys in takes.items() if keys & {"emulator", "device"}} <= ANALYSES.keys() | ELSEWHERE


@pytest.mark.parametrize("model", MODELS)
def test_fits_and_their_checkpoints(model, device, tmp_path):
    fitted, twin, rows = fit_runs(RUNS, model, device=device), on_cpu(model), inside(30_000)
    assert {buffer.device.type for buffer in fitted.predictor.buffers()} == {device}
    if MODELS[model].closed_form:
        np.testing.assert_allclose(fitted.predict(rows).to_frame(), twin.predict(rows).to_frame(), atol=1e-4)
    else:  # The devices draw different random numbers.
        assert em.leave_one_out(fitted)["rmse"].mean() < 1.5 * em.leave_one_out(twin)["rmse"].mean()
    fitted.save(tmp_path / "y.safetensors")
    for there in ("cpu", device):
        loaded = em.load(tmp_path / "y.safetensors", there)
        for some, tolerance in ((ROWS, 1e-7), (rows, 1e-4)):  # A large table may be predicted in float32.
            np.testing.assert_allclose(*(one.predict(some).to_frame() for one in (loaded, fitted)), atol=tolerance)


@pytest.mark.parametrize("analysis", ANALYSES)
@pytest.mark.parametrize("model", MODELS)
def test_analyses(model, analysis, device):
    assert_close(ANALYSES[analysis](moved(on_cpu(model), device)), ANALYSES[analysis](on_cpu(model)))


@pytest.mark.parametrize("model", ["gp", "mlp"])
def test_fields(model, device):
    fitted = fit_maps(make_maps(noise=0.01), ["heat", "total"], model=model, device=device, **QUICK.get(model, {}))
    observed = em.Observations.read(observed_map().to_dataset(), sd=0.3)
    for analysis in (
        lambda one: one.predict(ROWS).sd,
        lambda one: em.history_match(one, observed, 20_000),
        lambda one: em.sobol(one, 256),
    ):
        assert_close(analysis(fitted), analysis(moved(fitted, "cpu")))


def test_a_region_too_small_for_rejection(device):
    def ball(x):
        return (x - 0.5).norm(dim=1, keepdim=True)

    emulator = em.from_function(ball, dict.fromkeys("abc", (0, 1)), device=device)
    found = em.sample_nroy(emulator, pd.DataFrame({"name": ["y"], "value": [0.0], "sd": [0.002]}), 500)
    assert found.attrs["method"] == "ladder"
    assert found["nroy_fraction"].item() == pytest.approx(4 / 3 * np.pi * 0.006**3, rel=0.3)


def test_refits_and_tuning(device):
    assert_close(*(em.k_fold(moved(on_cpu("gp"), there), 2)[["predicted", "sd", "rmse"]] for there in (device, "cpu")))
    found, expected = (em.tune(unseen(), trials=3, device=there).trials["error"] for there in (device, "cpu"))
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_importance_and_its_convergence(device):
    data, options = em.read(RUNS[:60], "a:c", ["y"]), {"methods": ["gp", "lasso"], "samples": 256, "workers": 1}
    for analysis, own in ((em.importance, {}), (em.convergence, {"sizes": [30, 60]})):
        assert_close(*(analysis(data, **options, **own, device=there)["y"] for there in (device, "cpu")))


@pytest.mark.parametrize("model", ["gp", "mlp"])
def test_calibration(model, device):
    emulators = moved(on_cpu(model), device), on_cpu(model)
    results = [em.calibrate(one, OBSERVED, starts=2) for one in emulators]
    assert_close(*(one[["best", "hessian_sd", "cost"]] for one in results))
    assert_close(*(em.project(one, OBSERVED, result=results[1]) for one in emulators))
    assert_close(*(em.draw(em.derive(one, {"gap": {"y": 1, "z": -1}}), ROWS[:5]) for one in emulators))
    # One step that is rounded the other way sends a chain elsewhere, so they agree only within their sampling error.
    chains = (em.mcmc(one, OBSERVED, steps=600, starts=2)[["sampled_mean", "sampled_sd"]] for one in emulators)
    assert_close(*chains, tolerance=0.2)


def test_grids(device, tmp_path):
    data = em.read_grid(yearly(), ["a", "b"], ["y"])
    fitted = em.fit(data, "mlp", device=device, **QUICK["mlp"])
    emulators, test = {"here": fitted, "cpu": moved(fitted, "cpu")}, em.read_grid(yearly(1), ["a", "b"], ["y"])
    assert_close(*(em.grid_scores(one, test) for one in emulators.values()))
    for name, emulator in emulators.items():
        em.predict_grid(emulator, yearly(1), tmp_path / f"{name}.nc")
    assert_close(*(xr.load_dataset(tmp_path / f"{name}.nc") for name in emulators))


@pytest.mark.parametrize("model", ["bayesian_ridge", "mlp"])
def test_rollouts(model, device):
    train, test = (as_grid(pool_runs(years=12, noise=0.05, seed=seed)) for seed in (0, 1))
    budget = "change(Veg) + change(Soil) = -NEE"
    fitted = em.fit(train, model, state=STATE, budgets=budget, device=device, **QUICK.get(model, {}))
    for analysis in (
        lambda one: em.rollout(one, test).mean[STATE],
        lambda one: em.rollout(one, test, exact=False).sd[STATE],
        lambda one: em.rollout_scores(one, test)[["rmse", "sd"]],
        lambda one: em.sobol(em.rolled_out(one, test, ["fertility", "initial(Veg)"], cell=0), 256),
    ):
        assert_close(analysis(fitted), analysis(moved(fitted, "cpu")))


def test_an_export_leaves_the_emulator_on_its_device(device, tmp_path):
    emulator = moved(on_cpu("gp"), device)
    assert em.export_emulator(emulator, tmp_path / "export", "torchscript").checked
    assert {buffer.device.type for buffer in emulator.predictor.buffers()} == {device}


def test_a_large_table_trains_in_mixed_precision(device):
    emulator = fit_runs(make_runs(20_000, noise=0.02), "mlp", steps=500, mixed_precision=True, device=device)
    assert emulator.validation["held_back"]["rmse"].max() < 0.03


def test_the_benchmark_needs_only_the_library(device, tmp_path):
    script = (
        "import runpy, sys; sys.modules.update(dict.fromkeys(['hydra', 'omegaconf', 'shap', 'netCDF4', 'cftime'])); "
        "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    )
    words = [ROOT / "benchmarks/gpu.py", "--small", "--device", device, "--json", "figures.json"]
    subprocess.run([sys.executable, "-c", script, *words], cwd=tmp_path, check=True)
    jobs = json.loads((tmp_path / "figures.json").read_text())["jobs"]
    assert len(jobs) == 19 and all(job["rmse"] < 1 and job["plain_rmse"] < 1 for job in jobs if "rmse" in job)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", kernels.KERNELS)
def test_every_kernel_compiles(name, dtype):
    pytest.importorskip("triton")
    assert kernels._fused(kernels.KERNELS[name], dtype, torch.device("cuda", 0))


@pytest.mark.cuda
@pytest.mark.parametrize("model", ["gp", "kriging"])
def test_fusing_midway_keeps_the_brackets_and_the_verdicts(model, monkeypatch):
    """The rounding margins are measured before, and relied on after."""
    monkeypatch.setattr(kernels, "COMPILING_BYTES", np.inf)
    emulator = moved(on_cpu(model), "cuda")
    x = emulator.tensor(inside(200_000).to_numpy())
    (mean, variance), prepared = (moment[:, 0] for moment in emulator.moments(x)), emulator.predictor.prepare(x)
    shortcuts = emulator.predictor.shortcuts(0)
    for shortcut in shortcuts:
        shortcut.bracket(prepared[:10])
    monkeypatch.setattr(kernels, "COMPILING_BYTES", 0)
    for bracket in (shortcut.bracket(prepared) for shortcut in shortcuts):
        assert ((bracket.mean_low - 1e-9 <= mean) & (mean <= bracket.mean_high + 1e-9)).all()
        assert ((bracket.variance_low - 1e-12 <= variance) & (variance <= bracket.variance_high + 1e-12)).all()
    for analysis in ("history_match", "implausibility", "sobol"):
        assert_close(ANALYSES[analysis](emulator), ANALYSES[analysis](on_cpu(model)))


@pytest.mark.cuda
def test_a_net_resumes_on_a_gpu(tmp_path, monkeypatch):
    def predicted(**options):
        return fit_runs(RUNS, "mlp", steps=300, device="cuda", **options).predict(ROWS).mean

    def interrupted(self, number):
        if number == 2:
            raise Killed
        judge(self, number)

    judge = NetModule._judge
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(f"{NetModule.__module__}.SAVE_SECONDS", 0)
        patch.setattr(NetModule, "_judge", interrupted)
        predicted(resume_dir=tmp_path)
    assert list(tmp_path.iterdir())
    assert_close(predicted(resume_dir=tmp_path), predicted(), tolerance=1e-6)


@pytest.mark.cuda
@pytest.mark.parametrize("way", ["set_float32_matmul_precision('high')", "backends.fp32_precision = 'tf32'"])
def test_the_other_ways_to_switch_tf32_on(way):
    """In a process of their own, since torch cannot undo them."""
    run_this_file("-c", f"import runpy, sys, torch; torch.{way}; runpy.run_path(sys.argv[1], run_name='__main__')")


@pytest.mark.cuda
def test_two_ranks_can_share_one_gpu():
    loopback = ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    run_this_file("-m", "torch.distributed.run", "--nproc-per-node=2", *loopback)


def run_this_file(*words):
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    variables = {"CUDA_VISIBLE_DEVICES": gpu, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, *words, __file__], env=os.environ | variables, check=True, timeout=300)


def fit_and_match():
    with em.together():
        for model in ("gp", "mlp"):
            emulator = fit_runs(RUNS, model, device="cuda")
            assert emulator.device == torch.device("cuda", 0)
            assert_close(*(ANALYSES["history_match"](one) for one in (emulator, moved(emulator, "cpu"))))


@pytest.mark.cuda
def test_a_match_fits_in_the_memory_that_is_left():
    emulator = moved(on_cpu("gp"), "auto")
    assert emulator.device.type == "cuda"
    expected = em.history_match(emulator, OBSERVED, 5_000_000, keep=0)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(emulator.device).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**27) / total)
    try:
        xr.testing.assert_equal(em.history_match(emulator, OBSERVED, 5_000_000, keep=0), expected)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


if __name__ == "__main__":
    fit_and_match()
