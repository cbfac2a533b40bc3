import numpy as np
import pytest
import torch

import emulators as em
from emulators.simulators.demo import global_means, synthetic_forcing
from emulators.simulators.land import SPACE, simulate
from emulators.simulators.scenarios import FEATURES, FLUXES, STOCKS, forest_runs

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


@pytest.fixture(scope="module")
def forests():
    return forest_runs(24)


def test_forest_runs_regrow_conserve_carbon_and_warm_in_order(forests):
    past = forests["historical"]
    assert (past.VegC.sel(year=1850) < 0.1 * past.vegc_init).all()
    assert (past.VegC.sel(year=2014) > 0.7 * past.vegc_init).all()
    futures = list(forests.values())[1:]
    for future in futures:
        # Each goes on from the same last historical year.
        carbon = np.hstack([sum(run[name] for name in STOCKS) for run in (past, future)])
        gain = np.hstack([run.NPP - run.Rh for run in (past, future)])
        np.testing.assert_allclose(np.diff(carbon), gain[:, 1:], atol=1e-4)
    for name in ("temp", "co2"):
        assert (np.diff([run[name].sel(year=slice(2080, None)).mean() for run in futures]) > 0).all()
    assert (past.temp_min < past.temp).all() and (past.temp < past.mtemp_max).all()


def test_forest_runs_are_seeded_labelled_as_synthetic_and_read_as_a_grid(forests):
    assert all(run.identical(forests[name]) for name, run in forest_runs(24).items())
    assert all("Synthetic" in run.title for run in forests.values())
    data = em.read_grid(forests, list(FEATURES), [*STOCKS, *FLUXES])
    assert len(data) == 24 * (165 + 4 * 86) and len(set(data.labels["biome"])) == 8
    assert data.units["VegC"] == "kgC/m2" and len(set(data.labels["cell"])) == 24
    with pytest.raises(em.EmulatorError, match="number of cells"):
        forest_runs(3)
    with pytest.raises(em.EmulatorError, match="seed"):
        forest_runs(8, seed=-1)


def test_forests_that_are_cleared_again_know_their_age_and_earlier_stocks():
    cell = forest_runs(8, rotation=20)["historical"].isel(cell=0)
    cut = int(cell.year[cell.VegC == 0][-1])
    after = cell.sel(year=slice(cut, None))
    assert cut > 1900 and (after.time_since_disturbance == after.year - cut).all()
    assert (after.soilc_init == cell.SoilC.sel(year=cut - 1)).all()
