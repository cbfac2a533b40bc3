import pytest
import torch

import emulators as em
from emulators.simulators.demo import global_means, synthetic_forcing
from emulators.simulators.land import SPACE, simulate

FORCING, _ = synthetic_forcing(torch.zeros((), dtype=torch.float64))


def steady(years):
    """The first year, over and over."""
    return type(FORCING)(
        *(
            d[..., :1, :].expand(-1, years, -1) if d.ndim == 3 else d[..., :1].expand(*d.shape[:-1], years)
            for d in FORCING
        )
    )


@pytest.fixture(scope="module")
def sample():
    x = torch.tensor(em.latin_hypercube(SPACE, 64).to_numpy())
    return x, simulate(dict(zip(SPACE.names, x.T[..., None], strict=True)), FORCING)


def test_carbon_is_conserved_and_stocks_stay_positive(sample):
    run = sample[1]
    total = run["cVeg"] + run["cLitter"] + run["cSoil"]
    torch.testing.assert_close(total.diff(dim=-1), run["nbp"][..., 1:], rtol=0, atol=1e-11)
    assert all((run[name] >= 0).all() for name in ("cVeg", "cLitter", "cSoil", "et"))


def test_no_more_water_leaves_than_fell(sample):
    rain = FORCING.precipitation.sum(dim=(-1, -2)) * 365 / 12
    assert (sample[1]["et"].sum(dim=-1) <= rain + SPACE["bucket_depth"].upper).all()


def test_a_batch_equals_its_members(sample):
    x, run = sample
    alone = simulate(dict(zip(SPACE.names, x[5], strict=True)), FORCING)
    torch.testing.assert_close(alone["cSoil"], run["cSoil"][5])


def test_spin_up_is_steady_and_vegetation_regrows_after_clearing():
    forcing = steady(120)
    clearing = torch.zeros(120, dtype=torch.float64)
    clearing[10] = 1
    run = simulate({}, forcing._replace(clearing=clearing))
    assert run["nbp"][:, :10].abs().max() < 2e-3
    assert (run["cVeg"][:, 10] == 0).all() and (run["cVeg"][:, 10:].diff() > 0).all()
    torch.testing.assert_close(run["cVeg"][:, -1], run["cVeg"][:, 9], rtol=0.02, atol=0)


def test_photosynthesis_peaks_at_t_opt_and_rises_with_co2():
    forcing = steady(1)
    temperatures = torch.arange(10.0, 40, dtype=torch.float64)[:, None, None].expand(-1, 1, 12)
    wet = forcing._replace(
        temperature=temperatures,
        radiation=forcing.radiation[0],
        precipitation=temperatures * 0 + 30,
        clearing=forcing.clearing[0],
    )
    run = simulate({"t_opt": 27, "leaf_respiration": 0.0}, wet, monthly=True)
    assert 10 + run["gpp"].argmax() == 27
    torch.testing.assert_close(run["monthly_et"].mean(dim=-1) * 365, run["et"])
    assert (simulate({}, forcing._replace(co2=forcing.co2 * 2))["gpp"] > simulate({}, forcing)["gpp"]).all()


def test_vegetation_dies_in_one_corner():
    run = simulate({"light_use": 0.5, "leaf_respiration": 0.4, "t_opt": 36, "t_width": 9}, FORCING)
    assert run["cVeg"].max() < 0.01


def test_gradients_are_right_and_some_parameters_nearly_inert():
    x = torch.tensor(SPACE.defaults, requires_grad=True)
    (gradient,) = torch.autograd.grad(global_means(x[None])[0, 3], x)
    step = torch.diag(torch.tensor(SPACE.upper - SPACE.lower)) * 1e-6
    differences = (global_means(x.detach() + step) - global_means(x.detach() - step))[:, 3] / 2e-6
    effect = gradient * torch.tensor(SPACE.upper - SPACE.lower)
    torch.testing.assert_close(effect, differences, rtol=1e-3, atol=1e-3)
    assert (effect.abs() < 0.02 * effect.abs().max()).sum() >= 3
