"""What is particular to `mlp` and `deep_ensemble`. All data are synthetic, except where a test says otherwise."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.common import fit_runs, inside, make_runs

import emulators as em
from emulators.models.nets import NetSettings, members as stack, training
from emulators.models.nets.soap import Soap
from emulators.models.training_table import variance_factors

pytestmark = pytest.mark.filterwarnings("ignore:The emulator extrapolates")

ROWS = inside(200)


def same(one, other):
    return one.predict(ROWS).to_frame().equals(other.predict(ROWS).to_frame())


def test_the_seed_decides_and_the_global_generator_is_left_alone(runs):
    before = torch.get_rng_state()
    first = fit_runs(runs, "mlp", seed=1, dropout=0.1)
    assert torch.equal(before, torch.get_rng_state())
    assert same(first, fit_runs(runs, "mlp", seed=1, dropout=0.1))
    assert not same(first, fit_runs(runs, "mlp", seed=2, dropout=0.1))
    assert not same(first, fit_runs(runs, "mlp", seed=1))


@pytest.mark.parametrize("activation", ["silu", "tanh", "relu"])
def test_the_frozen_net_is_the_configured_one(runs, activation):
    net = fit_runs(runs, "mlp", depth=3, width=7, activation=activation, warp=False).predictor.inner
    x = torch.rand(50, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) - 0.5
    h = (x - net.middle) * net.gain * net.slope + net.curve[-1, 0]
    for i in range(3):
        h = getattr(torch.nn.functional, activation)(
            h @ net.get_buffer(f"weight{i}")[0] + net.get_buffer(f"bias{i}")[0]
        )
        assert h.shape == (50, 7)
    expected = (h @ net.weight3[0] + net.bias3[0])[:, :2]
    torch.testing.assert_close(net(x)[0], expected)
    torch.testing.assert_close(copy.deepcopy(net).mean(x, exact=False), expected, atol=5e-6, rtol=0)


@pytest.mark.parametrize("model", ["mlp", "deep_ensemble"])
def test_float32_brackets_hold_the_exact_values_even_far_outside(model):
    predictor = fit_runs(make_runs(), model, steps=200, width=64, depth=3).predictor
    x = torch.tensor(pd.concat([inside(5000), inside(5000) * 40 - 20]).to_numpy())
    mean, variance = predictor(x)
    for output in range(2):
        bracket = predictor.shortcuts(output)[0].bracket(predictor.prepare(x))
        assert ((bracket.mean_low <= mean[:, output]) & (mean[:, output] <= bracket.mean_high)).all()
        assert ((bracket.variance_low <= variance[:, output]) & (variance[:, output] <= bracket.variance_high)).all()
        assert (bracket.mean_high - bracket.mean_low)[:5000].max() < 1e-3


def test_the_variance_follows_the_noise():
    rng = np.random.default_rng(0)

    def draw(n):
        frame = make_runs(n, seed=n)
        return frame.assign(y=frame.y + (0.02 + 0.3 * frame.c**2) * rng.normal(size=n))

    emulator = fit_runs(draw(700), "deep_ensemble", "y", steps=300)
    sd = emulator.predict([[0.5, 0.5, 0.15], [0.5, 0.5, 0.9]]).sd["y"]
    assert 0.02 < sd[0] < 0.09 and 0.18 < sd[1] < 0.35
    assert 0.92 < em.holdout(emulator, em.read(draw(3000), "a:c", "y"))["coverage"] < 0.98


def test_members_disagree_far_from_the_runs(runs):
    sd = fit_runs(runs, "deep_ensemble", steps=200).predict([[0.5, 0.5, 0.5], [4, -3, 4]]).sd["y"]
    assert sd[1] > 3 * sd[0]


def test_an_output_is_learned_from_the_runs_that_have_it():
    runs = make_runs(200)
    with pytest.warns(em.EmulatorWarning, match="missing some outputs"):
        emulator = fit_runs(runs.assign(y=runs.y.where(runs.index % 2 == 0)), "mlp", steps=200)
    assert em.leave_one_out(emulator)["runs"].to_numpy().tolist() == [100, 200]
    assert em.holdout(emulator, em.read(make_runs(300, seed=3), "a:c", ["y", "z"]))["r2"].min() > 0.99


def test_a_large_skewed_table_is_fitted_without_bias():
    runs = make_runs(30_000)
    burnt = np.random.default_rng(1).random(len(runs)) < 0.1
    emulator = fit_runs(runs.assign(y=burnt * (1 + runs.a)), "mlp", "y", steps=400)
    assert emulator.predict(ROWS).mean["y"].mean() == pytest.approx(0.1 * (1 + ROWS.a.mean()), rel=0.1)


def test_training_stops_early_and_restores_the_best_weights(tmp_path):
    """The validation rows ask for the opposite of the training rows, so the first round is the best."""
    train, other = make_runs(6000), make_runs(300, seed=1)
    validation = em.read(other.assign(y=-other.y), "a:c", "y")
    emulator = fit_runs(train, "mlp", "y", steps=2000, patience=3, validation=validation, log_dir=tmp_path)
    log = pd.read_csv(tmp_path / "version_0" / "metrics.csv")["held_out_error"]
    assert len(log) == log.argmin() + 4 < 40
    assert emulator.validation["held_back"]["mae"].item() == pytest.approx(log.min() * train.y.std(ddof=0), rel=1e-3)


@pytest.mark.parametrize(("rows", "stop"), [(60, 2), (60, 6), (6000, 2)])
def test_an_interrupted_fit_resumes_to_the_same_weights(tmp_path, monkeypatch, rows, stop):
    runs, options = make_runs(rows, noise=0.02), {"steps": 200, "dropout": 0.1}
    judge, rounds = training.NetModule._judge, []

    def counted(self, number):
        rounds.append(number)
        if len(rounds) == stop + 1:
            raise KeyboardInterrupt
        judge(self, number)

    whole = fit_runs(runs, "deep_ensemble", **options)
    monkeypatch.setattr(training, "SAVE_SECONDS", 0)
    monkeypatch.setattr(training.NetModule, "_judge", counted)
    with pytest.raises(KeyboardInterrupt):
        fit_runs(runs, "deep_ensemble", resume_dir=tmp_path, **options)
    assert same(fit_runs(runs, "deep_ensemble", resume_dir=tmp_path, **options), whole)
    assert rounds[stop + 1] == stop % 4
    assert not list(tmp_path.iterdir())


def test_a_stream_gives_a_net_as_good_as_memory_does(tmp_path):
    runs = make_runs(40_000, noise=0.02).sort_values("a")
    runs.to_parquet(tmp_path / "runs.parquet", row_group_size=5000)
    data = em.stream(tmp_path / "runs.parquet", ["a", "b", "c"], ["y", "z"], chunk_rows=4000, sample_rows=1000)
    emulator = em.fit(data, "mlp", steps=300, width=32)
    scores = em.holdout(emulator, em.read(make_runs(2000, seed=1, noise=0.02), "a:c", ["y", "z"]))
    assert scores["rmse"].max() < 0.023 and scores["coverage"].min() > 0.92
    with pytest.raises(em.EmulatorError, match="in memory"):
        em.fit(data, "random_forest")


def test_mixed_precision_trains_and_predicts_in_full_precision():
    runs = make_runs(6000, noise=0.02)
    mixed = fit_runs(runs, "mlp", steps=300, mixed_precision=True)
    assert mixed.validation["held_back"]["rmse"].max() < 0.03
    assert not same(mixed, fit_runs(runs, "mlp", steps=300))


@pytest.mark.parametrize(
    "settings",
    [
        {"depth": 0},
        {"width": None},
        {"activation": "gelu"},
        {"dropout": 1},
        {"dropout": "0.2"},
        {"learning_rate": float("nan")},
        {"warp": "no"},
        {"members": 64, "width": 4096},
    ],
)
def test_bad_settings_are_refused(runs, settings):
    with pytest.raises(em.EmulatorError, match=next(iter(settings))):
        fit_runs(runs, "mlp", **settings)


def test_the_closed_form_gradient_of_the_penalty_matches_autograd():
    random = torch.Generator().manual_seed(0)
    members = stack.NetStack(NetSettings(width=5), 2, torch.randn(9, 3, generator=random), 1, random)
    members.own_warp.data.normal_(generator=random)
    (first, *later), warp, strength = members.weights, members.own_warp, torch.tensor([0.5, 3.0])
    penalty = (
        stack.FIRST_L1 * first.abs().sum(dim=(1, 2))
        + stack.FIRST_GROUP * first.norm(dim=2).sum(dim=1)
        + stack.LATER_L2 * sum(weight.square().sum(dim=(1, 2)) for weight in later)
        + stack.WARP_L2 * warp.square().sum(dim=(0, 2, 3))
        + stack.WARP_GROUP * warp.norm(dim=0).sum(dim=(1, 2))
    )
    (-strength @ penalty).backward()
    members.penalise(strength[:, None, None])
    assert max(weight.grad.abs().max() for weight in (first, *later, warp)) < 1e-5


def test_soap_solves_an_ill_conditioned_problem_that_adam_does_not():
    random = torch.Generator().manual_seed(0)
    x = torch.randn(2, 200, 8, generator=random) * torch.logspace(0, -2, 8) @ torch.randn(8, 8, generator=random)
    y = x @ torch.randn(2, 8, 3, generator=random)
    losses = []
    for make in (lambda p: Soap(p, refresh=10), torch.optim.Adam):
        weight = torch.zeros(2, 8, 3, requires_grad=True)
        optimiser = make([weight])
        for step in range(200):
            optimiser.zero_grad()
            (loss := (x @ weight - y).square().mean()).backward()
            optimiser.param_groups[0]["lr"] = 0.1 * (1 - step / 200)
            optimiser.step()
        losses.append(loss.item())
    assert losses[0] < losses[1] / 20


def test_calibration_recovers_known_factors():
    random = torch.Generator().manual_seed(0)
    terms = torch.rand(2, 20_000, 2, generator=random, dtype=torch.float64) ** 3
    terms[0] = 1
    factors = torch.tensor([[0.1, 10.0], [2.0, 200.0]], dtype=torch.float64)
    error = (factors[:, None] * terms).sum(dim=0).sqrt() * torch.randn(20_000, 2, generator=random)
    error[::2, 0] = torch.nan
    torch.testing.assert_close(variance_factors(error, terms), factors, rtol=0.1, atol=0)


@pytest.mark.long
def test_real_jules_runs_are_emulated_better_than_by_any_gp(real_data):
    folder = real_data / "jules"
    data = em.read(
        folder / "ensemble.csv",
        outputs=["npp:c4PftFrac", "*_anom"],
        space=folder / "parameters.csv",
        where="level1a == 1",
    )
    scores = em.k_fold(em.fit(data, "deep_ensemble"), 5, shuffle=False).sel(output=["npp", "nbp", "cSoil", "cVeg"])
    assert len(data.outputs) == 26 and scores["pmae"].mean() <= 3.0
    assert ((scores["coverage"] >= 0.91) & (scores["coverage"] <= 0.98)).all()
