"""The GP's numbers, against NumPy, GPyTorch and scikit-learn."""

import sys
from types import SimpleNamespace

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from helpers.common import fit_runs, inside, make_runs
from helpers.reference import CORRELATIONS, dense_prediction
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

import emulators as em
from emulators.models.gp import kernels
from emulators.models.gp.training import BatchedGP

KERNELS, TRENDS = ["matern52", "matern32", "rbf"], ["constant", "linear"]


def assert_matches_dense(emulator, rows):
    mean, variance = dense_prediction(emulator, rows)
    prediction = emulator.predict(rows)
    np.testing.assert_allclose(prediction.mean.to_dataarray().T, mean, rtol=0, atol=1e-7)
    np.testing.assert_allclose(prediction.sd.to_dataarray().T ** 2, variance, rtol=1e-5)


@pytest.mark.parametrize("name", KERNELS)
def test_the_fast_forms_of_a_kernel_match_its_equation(name):
    kernel, r = kernels.KERNELS[name], torch.logspace(-3, 1, 50, dtype=torch.float64)
    s = (kernel.stretch * r**2).requires_grad_()
    k = kernel.equation(s / kernel.stretch)
    (derivative,), k, s = torch.autograd.grad(k.sum(), s), k.detach(), s.detach()
    np.testing.assert_allclose(k, CORRELATIONS[name](r.numpy()), rtol=1e-13)
    np.testing.assert_allclose(kernel.correlation(s.clone(), s.new_zeros(())), k, rtol=1e-13)
    np.testing.assert_allclose(kernel.slope(s, k), -2 * derivative, rtol=1e-9)


@pytest.mark.parametrize("fault", [None, lambda *_: lambda s, offset: s + offset], ids=["no Triton", "wrong values"])
def test_a_fused_kernel_that_fails_its_probes_is_not_used(fault, monkeypatch):
    monkeypatch.setitem(sys.modules, "emulators.models.gp.fused", fault and SimpleNamespace(compile_correlation=fault))
    assert kernels._fused.__wrapped__(kernels.KERNELS["rbf"], torch.float32, torch.device("cpu")) is None


@pytest.mark.parametrize("trend", TRENDS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_prediction_matches_dense_kriging(runs, kernel, trend):
    assert_matches_dense(fit_runs(runs, kernel=kernel, trend=trend), inside(50))


@pytest.mark.parametrize("n", [800, 801])
def test_solves_stay_exact_past_800_runs(n):
    assert_matches_dense(fit_runs(make_runs(n, noise=0.02), outputs="y"), inside(50))


def test_a_start_from_a_third_of_many_runs_ends_at_the_same_fit(monkeypatch):
    runs, rows = make_runs(1100, noise=0.02), inside(50)
    runs["y"] = runs["y"].round(2).mask(runs.index < 50)  # With ties, and gaps.
    with pytest.warns(em.EmulatorWarning, match="50"):
        found = fit_runs(runs)
    assert_matches_dense(without := fit_runs(runs[50:][::-1], outputs="y"), rows)
    np.testing.assert_allclose(found.predict(rows).to_frame().iloc[:, :2], without.predict(rows).to_frame(), rtol=1e-6)
    monkeypatch.setattr("emulators.models.gp.training.MANY_RUNS", 5000)
    direct = fit_runs(runs[50:], outputs="y").predict(rows)
    assert (abs(found.predict(rows).mean - direct.mean) < 0.05 * direct.sd)["y"].all()
    np.testing.assert_allclose(found.predict(rows).sd["y"], direct.sd["y"], rtol=0.01)


def test_prediction_matches_scikit_learn(emulator):
    gp, scale, rows = emulator.predictor.inner, float(emulator.predictor.scale[0]), inside(30)
    amplitude = float(gp.amplitude[0]) * scale**2
    lengths = (emulator.space.upper - emulator.space.lower) / gp.relevance[0].numpy()
    # A constant of huge variance stands for the flat prior on the trend.
    kernel = ConstantKernel(1e6) + amplitude * Matern(lengths, nu=2.5) + WhiteKernel(amplitude * float(gp.nugget[0]))
    oracle = GaussianProcessRegressor(kernel, optimizer=None).fit(emulator.data.x, emulator.data.y[:, 0])
    mean, sd = oracle.predict(rows.to_numpy(), return_std=True)
    prediction = emulator.predict(rows)
    np.testing.assert_allclose(prediction.mean["y"], mean, atol=1e-5)
    np.testing.assert_allclose(prediction.sd["y"], sd, rtol=1e-3)


@pytest.mark.parametrize("trend", TRENDS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_closed_form_gradient_matches_autograd_through_gpytorch(kernel, trend):
    frame = make_runs(30, noise=0.1)
    x, y = torch.tensor(frame[["a", "b", "c"]].to_numpy()) - 0.5, torch.tensor(frame[["y", "z"]].to_numpy()).T
    model = BatchedGP(x, y, kernel, trend, fit_nugget=True)
    terms = torch.cat([x[:, :1] * 0 + 1, x], dim=1)[:, : 4 if trend == "linear" else 1]
    contrasts = torch.linalg.svd(terms).U[:, terms.shape[1] :]
    differences = []
    for shorter in (2, 5):
        with torch.no_grad():
            ours = model.evaluate(model.start(shorter, 0.05), torch.arange(2))
        # The restricted likelihood is the likelihood of the contrasts that the trend cannot touch.
        with gpytorch.settings.fast_computations(False, False, False):
            covariance = contrasts.T @ model.likelihood(model(x)).covariance_matrix @ contrasts
        residual = y @ contrasts
        square = (residual * torch.linalg.solve(covariance, residual)).sum(dim=1)
        loss = (contrasts.shape[1] * square.log() + covariance.logdet()) / 2
        parameters = [model.covar_module.raw_lengthscale, model.likelihood.second_noise_covar.raw_noise]
        gradient = torch.cat([g.flatten(1) for g in torch.autograd.grad(loss.sum(), parameters)], dim=1)
        torch.testing.assert_close(ours.gradient, gradient, rtol=1e-6, atol=1e-6)
        torch.testing.assert_close(ours.amplitude, square.detach() / contrasts.shape[1])
        differences.append(ours.loss - loss.detach())
    torch.testing.assert_close(*differences)


def test_kriging_passes_through_its_runs():
    runs = make_runs(40)
    emulator = fit_runs(runs, "kriging")
    prediction = emulator.predict(runs)
    assert (emulator.settings["trend"], emulator.predictor.inner.nugget.max()) == ("linear", 2e-9)
    np.testing.assert_allclose(prediction.mean["y"], runs.y, atol=1e-4)
    assert prediction.sd["y"].max() < 1e-3


@pytest.mark.parametrize("model", ["gp", "kriging"])
def test_rounding_hardly_moves_a_noiseless_fit(model):
    runs = make_runs(200)
    emulator, x = fit_runs(runs, model), torch.tensor(runs[["a", "b", "c"]].to_numpy()).roll(1, dims=1) * 0.9 + 0.05
    (mean, variance), (other, moved) = emulator.moments(x), emulator.moments(x * (1 + 2e-16))
    assert max((mean - other).abs().max(), (variance.sqrt() - moved.sqrt()).abs().max()) < 5e-10 * runs.z.std()


def test_nugget_recovers_the_noise_and_length_scales_find_the_idle_input():
    emulator = fit_runs(make_runs(400, noise=0.1), outputs="y")
    gp = emulator.predictor.inner
    assert float((gp.nugget * gp.amplitude).sqrt() * emulator.predictor.scale) == pytest.approx(0.1, rel=0.1)
    assert gp.relevance[0, 2] < gp.relevance[0, :2].min() / 3


@pytest.mark.parametrize("size", [12, 40])
def test_intervals_hold_with_few_runs_for_each_input(size):
    def runs(count, seed):
        x = np.random.default_rng(seed).random((count, 20))
        y = np.tanh(3 * (x - 0.5) @ np.random.default_rng(0).laplace(size=(20, 30)) ** 3 / 10)
        return em.read(
            pd.DataFrame(x).add_prefix("x").join(pd.DataFrame(y).add_prefix("y")), "x*", "y*", keep_extremes=True
        )

    with pytest.warns(em.EmulatorWarning, match="extrapolates"):
        assert 0.91 <= em.holdout(em.fit(runs(size, 1), "gp"), runs(500, 2))["coverage"].mean() <= 0.99


@pytest.mark.filterwarnings("ignore:The emulator extrapolates")
@pytest.mark.parametrize("size", [12, 100, 200])
def test_intervals_hold_on_real_runs(real_data, size):
    x, y = (pd.read_csv(real_data / f"cam6/{side}.csv") for side in ("inputs", "outputs"))
    data, order = em.read(x.join(y), list(x), list(y)[::3]), np.random.default_rng(0).permutation(len(x))
    assert 0.91 <= em.holdout(em.fit(data.take(order[:size]), "gp"), data.take(order[size:]))["coverage"].mean() <= 0.98


def test_fine_structure_is_not_mistaken_for_noise():
    runs = make_runs(70).assign(y=lambda f: np.sin(25 * f.a) + f.b)
    rows = inside(200)
    error = fit_runs(runs, outputs="y").predict(rows).mean["y"] - (np.sin(25 * rows.a) + rows.b).to_numpy()
    assert abs(error).mean() < 0.02


def test_exactly_linear_output_with_collinear_inputs():
    runs = make_runs(30).assign(c=lambda f: 2 - f.a - f.b, y=lambda f: 3 * f.a - f.b)
    rows = inside(20).assign(c=lambda f: 2 - f.a - f.b).query("0.7 < c < 1.3")
    np.testing.assert_allclose(fit_runs(runs, "kriging").predict(rows).mean["y"], 3 * rows.a - rows.b, atol=1e-7)


def test_gradients_are_right_and_finite_at_a_run(emulator):
    x = torch.tensor(np.vstack([inside(3), emulator.data.x[:1], np.full(3, 1e4)]), requires_grad=True)
    assert torch.autograd.gradcheck(emulator.moments, x, atol=1e-4)


def test_too_many_runs_are_refused_at_once():
    with pytest.raises(em.EmulatorError, match=r"at most 5,000 runs.*mlp"):
        fit_runs(make_runs(5001))


def test_unfinished_fit_says_so(runs):
    with pytest.warns(em.EmulatorWarning, match="had not converged"):
        fit_runs(runs, max_steps=2)


def test_an_interrupt_stays_an_interrupt(runs, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(BatchedGP, "evaluate", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit_runs(runs)


def test_log_is_written_only_on_request(runs, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    fit_runs(runs)
    assert (list(tmp_path.iterdir()), tuple(capfd.readouterr())) == ([], ("", ""))
    fit_runs(runs, log_dir="logs")
    assert pd.read_csv("logs/version_0/metrics.csv")["loss"].is_monotonic_decreasing


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "gpp"}, "Did you mean 'gp'"),
        ({"kernal": "rbf"}, "Did you mean 'kernel'"),
        ({"kernel": "matern"}, "no kernel"),
        ({"device": "tpu"}, "must be auto"),
        ({"device": "cuda:99"}, "sees no device"),
        ({"transforms": {"y": "log"}}, "needs 'y' above"),
        ({"transforms": {"z": "logit"}}, "needs both bounds"),
        ({"bounds": {"z": 0}}, "must be a pair"),
    ],
)
def test_bad_setting_is_explained(runs, options, message):
    with pytest.raises(em.EmulatorError, match=message):
        fit_runs(runs, **options)
