"""Models of gridded rows learn from every cell, and state their error in cells that they have not seen."""

import numpy as np
import pandas as pd
import pytest

import emulators as em
from emulators.models.nets import training

pytestmark = pytest.mark.filterwarnings("ignore:The emulator extrapolates")

NAMES = ["soil", "rain"], ["y"]
LEVELS = np.array([1.0, -3, 4, 0, 6, -1])
QUICK = {"mlp": {"steps": 400}, "deep_ensemble": {"steps": 400, "members": 2}, "random_forest": {"trees": 20}}


def cells(levels, years):
    """Synthetic. Each cell has a level of its own, which no other cell tells of."""
    cell, year = np.divmod(np.arange(len(levels) * years), years)
    rain = np.random.default_rng(1).random(len(cell))
    return pd.DataFrame({"cell": cell, "year": year, "soil": cell / 10, "rain": rain, "y": levels[cell] + rain**2})


def learned_levels(emulator, count):
    return emulator.predict({"soil": np.arange(count) / 10, "rain": [0.5] * count}).mean["y"].to_numpy() - 0.25


@pytest.mark.parametrize("model", ["mlp", "deep_ensemble", "random_forest", "cart", "xgboost", "mars"])
def test_each_of_a_few_cells_is_learned_from_a_large_table(model):
    emulator = em.fit(em.read_grid(cells(LEVELS[:3], 1800), *NAMES), model, **QUICK.get(model, {}))
    np.testing.assert_allclose(learned_levels(emulator, 3), LEVELS[:3], atol=0.1)
    scores = emulator.validation["held_back"]
    assert scores["runs"] == 5400 and scores["rmse"] > 3 and scores["sd"].mean() > 3


@pytest.mark.parametrize(("reader", "years"), [(em.read_grid, 60), (em.stream, 900)])
def test_a_net_does_not_stop_for_its_errors_in_a_few_unseen_cells(reader, years):
    options = {"sample_rows": 1000, "chunk_rows": 2000} if reader is em.stream else {}
    emulator = em.fit(reader(cells(LEVELS, years), *NAMES, **options), "mlp", steps=600)
    np.testing.assert_allclose(learned_levels(emulator, 6), LEVELS, atol=0.1)
    assert emulator.validation["held_back"]["rmse"] > 2


def test_a_blend_of_a_large_table_learns_every_cell():
    candidates = {"cart": {}, "mars": {}}
    emulator = em.fit(em.read_grid(cells(LEVELS, 4000), *NAMES), candidates=candidates)
    np.testing.assert_allclose(learned_levels(emulator, 6), LEVELS, atol=0.1)


@pytest.mark.parametrize(("count", "years", "tested"), [(2, 3000, 2), (50, 120, 20), (300, 20, 30), (6000, 1, 600)])
def test_a_plane_is_that_of_all_the_rows_however_many_cells_there_are(count, years, tested):
    data = em.read_grid(cells(np.random.default_rng(0).normal(size=count), years), *NAMES)
    emulator = em.fit(data, "lasso", alpha=0)
    design = np.c_[data.x, np.ones(len(data))]
    expected = design @ np.linalg.lstsq(design, data.y[:, 0])[0]
    np.testing.assert_allclose(emulator.predict(data.x).mean["y"], expected, atol=1e-4)
    scores = emulator.validation["held_back"]
    assert len(np.unique(scores["cell"])) == tested and scores["runs"] == tested * years


def test_a_run_with_many_repeats_is_learned_as_a_cell_is():
    table = cells(LEVELS, 900).assign(rain=0.5)
    with pytest.warns(em.EmulatorWarning, match="conflicting"):
        emulator = em.fit(em.read(table, *NAMES), "cart")
    np.testing.assert_allclose(learned_levels(emulator, 6) + 0.25, table.groupby("cell").y.mean(), atol=1e-3)


def test_a_trial_net_sees_no_row_of_its_held_out_cells_in_a_stream(monkeypatch):
    seen, descend = set(), training.NetModule._descend

    def watched(self, step, scale, x, y, fold):
        soil = x[:, self.table.inputs == 0][:, 0]
        seen.update(zip(soil.tolist(), fold.tolist(), strict=True))
        descend(self, step, scale, x, y, fold)

    monkeypatch.setattr(training.NetModule, "_descend", watched)
    em.fit(em.stream(cells(np.arange(40.0), 50), *NAMES, sample_rows=400, chunk_rows=500), "mlp", steps=60)
    assert len(seen) == 40 and sum(fold >= 0 for _, fold in seen) == 24


@pytest.mark.parametrize("reader", [em.read_grid, em.stream])
def test_one_validation_cell_is_scored_but_neither_learned_nor_stopped_by(reader):
    table = cells(LEVELS[:5], 1400).assign(split=lambda f: f.cell.map({3: "val", 4: "test"}).fillna("train"))
    train, validation, _ = em.split_cells(reader(table, *NAMES))
    emulator = em.fit(train, "mlp", validation=validation, steps=400)
    np.testing.assert_allclose(learned_levels(emulator, 3), LEVELS[:3], atol=0.1)
    assert set(emulator.validation["held_back"]["cell"].values) == {3}
    if reader is em.read_grid:
        np.testing.assert_array_equal(*(learned_levels(e, 5) for e in (emulator, em.fit(train, "mlp", steps=400))))


def test_validation_cells_may_have_the_values_of_training_cells():
    table = cells(LEVELS, 20).assign(soil=0.0, rain=lambda f: f.year, y=lambda f: f.year**2)
    train, validation, _ = em.split_cells(em.read_grid(table, *NAMES))
    assert em.fit(train, "cart", validation=validation).validation["held_back"]["rmse"] < 1
    with pytest.raises(em.DataError, match="also training rows"):
        em.fit(train, "cart", validation=train)


def test_equal_cells_do_not_persuade_a_gp_that_there_is_no_noise():
    random = np.random.default_rng(0)
    rain = np.r_[np.zeros(60), random.random(40)]
    table = pd.DataFrame({"cell": range(100), "rain": rain, "y": rain + 0.1 * random.normal(size=100) * (rain > 0)})
    whole, once = (em.fit(em.read_grid(rows, ["rain"], ["y"]), "gp") for rows in (table, table[59:]))
    rows = {"rain": np.linspace(0, 0.9, 10)}
    np.testing.assert_allclose(whole.predict(rows).to_frame(), once.predict(rows).to_frame(), atol=0.01)


@pytest.mark.parametrize("model", ["mlp", "random_forest"])
def test_intervals_cover_real_cells_that_were_never_seen(real_data, model):
    files = [real_data / "lpj_guess" / name for name in ("cpool.out", "anpp.out")]
    data = em.read_grid(files, ["year", "VegC_init", "SoilC_init", "anpp.Total"], ["VegC"])
    train, _, test = em.split_cells(data, validation=0, test=0.6)
    emulator = em.fit(train, model, **QUICK[model])
    stated, found = emulator.validation["held_back"], em.holdout(emulator, test)
    assert len(train) > 5000 and 0.9 < found["coverage"] < 0.99
    assert stated["rmse"].item() == pytest.approx(found["rmse"].item(), rel=0.15)
