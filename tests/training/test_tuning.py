from dataclasses import fields

import numpy as np
import pytest
import yaml
from helpers.common import ROOT, make_runs
from helpers.grid_data import many_cells
from helpers.manual import blocks
from helpers.maps import make_maps, read_maps

import emulators as em
from emulators.cli import main
from emulators.models import MODELS, make_model
from emulators.optimisation.strategy import extremes, minimise
from emulators.training import tuning


@pytest.fixture(scope="module")
def data():
    return em.read(make_runs(40, noise=0.05), ["a", "b", "c"], ["y", "z"])


def test_settings_of_every_kind_are_searched():
    def loss(settings):
        if settings["kind"] == "broken":
            raise em.EmulatorError("It cannot be fitted.")
        return (np.log10(settings["rate"]) + 2) ** 2 + (settings["depth"] - 3) ** 2 + (settings["kind"] != "good")

    trials = minimise(loss, {"rate": (1e-4, 1.0, "log"), "depth": (1, 6), "kind": ["broken", "fair", "good"]}, 30)
    assert trials.best == {"rate": pytest.approx(0.01, rel=0.3), "depth": 3, "kind": "good"}
    assert isinstance(trials.best["depth"], int) and len(trials.settings) <= 30
    np.testing.assert_array_equal(np.isnan(trials.losses), [one["kind"] == "broken" for one in trials.settings])


def test_the_start_is_kept_unless_it_is_beaten():
    assert minimise(lambda settings: 1.0, {"depth": (1, 3)}, start={}).best == {}


@pytest.mark.parametrize("name", MODELS)
def test_every_model_declares_ranges_that_it_accepts(name):
    ranges = MODELS[name].ranges
    assert ranges and set(ranges) <= {field.name for field in fields(MODELS[name])}
    # A value in the packaged config would count as given, and so never be tuned.
    config = yaml.safe_load((ROOT / "conf" / "model" / f"{name}.yaml").read_text())
    assert all(config.get(key) is None for key in ranges)
    for key, one in ranges.items():
        for value in extremes(key, one):
            make_model(name, {key: value})


def test_the_error_is_the_cross_validated_one_and_given_settings_are_held(data):
    found = em.tune(data, "svm", trials=6, epsilon=0.05)
    assert found.settings["epsilon"] == 0.05 and list(found.trials) == ["c", "error"]
    scores = em.leave_one_out(em.fit(data, "svm", **found.settings))
    assert found.trials["error"].min() == pytest.approx(np.sqrt(1 - scores["r2"]).mean().item())


def test_no_scored_run_has_a_part_in_choosing_its_settings(data, monkeypatch, tmp_path):
    seen, tune = [], tuning.Tuner.tune
    monkeypatch.setattr(tuning.Tuner, "tune", lambda self, rows: seen.append(rows) or tune(self, rows))
    ranges = {"max_depth": [1, 3, 8]}
    em.fit(data, "cart", tune=ranges).save(tmp_path / "tuned.safetensors")
    emulator = em.load(tmp_path / "tuned.safetensors")
    with pytest.warns(em.EmulatorWarning, match="flatter"):
        assert "flattered" in em.k_fold(emulator, 2).attrs["label"]
    assert list(emulator.validation) == ["held_back"]
    scores = em.leave_one_out(emulator)
    assert "tuned again" in scores.attrs["label"] and scores.attrs["tuned"].startswith("Tuning chose")
    assert len(seen) == 6 and seen[0].members == data.members
    for i, rows in enumerate(seen[1:]):
        assert set(rows.members) == set(scores["member"][scores["fold"] != i].values)
    held, rest = scores["fold"].values == 0, seen[1]
    refit = em.fit(rest, "cart", **em.tune(rest, "cart", ranges=ranges).settings)
    expected = refit.moments(refit.tensor(data.x[held]))[0]
    np.testing.assert_allclose(scores["predicted"][held], expected)


def test_validation_rows_are_scored_and_choose_nothing(data):
    other = em.read(make_runs(20, seed=5, noise=0.05), ["a", "b", "c"], ["y", "z"])
    emulator = em.fit(data, "cart", tune=5, validation=other)
    assert em.tune(data, "cart", trials=5).settings.items() <= emulator.settings.items()
    scores = emulator.validation["held_back"]
    assert scores.attrs["tuned"].startswith("Tuning chose")
    np.testing.assert_array_equal(scores["true"], other.y)


@pytest.mark.filterwarnings("ignore:The emulator extrapolates")
def test_a_field_is_scored_in_every_cell_by_fits_without_each_fold():
    data = read_maps(make_maps(25, noise=0.02), ["heat", "total"])
    options = {"components": 3, "max_terms": 9}
    scores = em.leave_one_out(em.fit(data, "mars", tune={"degree": [1]}, **options))
    errors = []
    for i in range(5):
        held = scores["fold"].to_numpy() == i
        rest = data.take(~held)
        settings = em.tune(rest, "mars", ranges={"degree": [1]}, **options).settings
        refit = em.fit(rest, "mars", **options | settings)
        errors.append(em.holdout(refit, data.take(held))["heat.rmse"] ** 2)
    np.testing.assert_allclose(scores["heat.rmse"], np.sqrt(sum(errors) / 5), atol=1e-9)


def test_a_net_is_tuned_on_a_streams_sample_and_then_learns_from_the_stream():
    stream = em.stream(many_cells(20, 10), ["a", "b"], ["y"], sample_rows=100, chunk_rows=100, validation=0.1)
    fixed = {"depth": 1, "width": 8, "steps": 30}
    emulator = em.fit(stream, "mlp", tune={"learning_rate": [1e-8, 0.3]}, **fixed)
    found = em.tune(stream.take(np.arange(len(stream))), "mlp", ranges={"learning_rate": [1e-8, 0.3]}, **fixed)
    assert found.trials.set_index("learning_rate")["error"][1e-8] > 2 * found.trials["error"].min()
    scores, plain = (em.leave_one_out(one) for one in (emulator, em.fit(stream, "mlp", **found.settings)))
    np.testing.assert_array_equal(scores["predicted"], plain["predicted"])
    assert "tuned" in scores.attrs and scores["runs"] == len(stream.stream.validation)


def test_a_model_that_cannot_stream_is_refused_before_it_is_tuned(monkeypatch):
    stream = em.stream(many_cells(20, 10), ["a", "b"], ["y"], sample_rows=100)
    assert len(em.tune(stream, "cart", trials=2).trials) == 2
    monkeypatch.setattr(tuning.Pipeline, "fit", lambda *_, **__: pytest.fail("A trial was made."))
    with pytest.raises(em.EmulatorError, match="needs all its rows in memory"):
        em.fit(stream, "cart", tune=True)


@pytest.mark.filterwarnings("ignore:The emulator extrapolates")
def test_auto_keeps_the_candidates_that_were_chosen(data, tmp_path):
    other = em.read(make_runs(20, seed=5), ["a", "b", "c"], ["y", "z"])
    tune = {"candidates": [["lasso"], {"gp": {"kernel": "rbf", "max_steps": 100}}]}
    emulator = em.fit(data, "auto", max_steps=1, tune=tune, validation=other)  # One step spoils the default GP.
    emulator.save(tmp_path / "tuned.safetensors")
    loaded = em.load(tmp_path / "tuned.safetensors")
    assert list(loaded.blend) == ["gp"] and loaded.settings["candidates"]["gp"]["kernel"] == "rbf"
    np.testing.assert_allclose(em.holdout(loaded, other)["rmse"], emulator.validation["held_back"]["rmse"])


@pytest.mark.parametrize("cells", [1, 2])
def test_a_gp_of_very_few_cells_can_be_tuned(cells):
    data = em.read_grid(many_cells(cells, 20), ["a", "b"], ["y"])
    scores = em.fit(data, tune={"kernel": ["rbf"]}).validation["k_fold"]
    assert scores["r2"] > 0.99 and len(np.unique(scores["fold"])) == (5 if cells == 1 else 2)


def test_an_output_with_too_few_held_out_values_does_not_stop_the_tuning():
    runs = make_runs(5200)
    with pytest.warns(em.EmulatorWarning, match="missing some outputs"):
        data = em.read(runs.assign(z=runs.z[:5]), ["a", "b", "c"], ["y", "z"])
    r2 = em.leave_one_out(em.fit(data, "cart"))["r2"].to_numpy()
    assert np.isnan(r2[1])
    found = em.tune(data, "cart", ranges={"max_depth": [1]})
    assert found.trials["error"][0] == pytest.approx((np.sqrt(1 - r2[0]) + 1) / 2)


def test_whole_ends_do_not_make_a_real_setting_whole(data):
    trials = em.tune(data, "svm", trials=4, ranges={"epsilon": {"lower": 0, "upper": 1}}).trials
    assert ((trials["epsilon"] > 0) & (trials["epsilon"] < 1)).all() and len(trials) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tune": "yes"}, "number of trials"),
        ({"tune": np.array([2, 3])}, "number of trials"),
        ({"tune": 10**6}, "number of trials"),
        ({"tune": {"kernal": None}}, "Did you mean 'kernel'"),
        ({"tune": {"kernel": ["rfb"]}}, "Did you mean 'rbf'"),
        ({"tune": {"max_steps": None}}, "The range of 'max_steps'"),
        ({"tune": {"max_steps": (9, 2)}}, "above its upper bound"),
        ({"tune": {"kernel": None}, "kernel": "rbf"}, "both given and tuned"),
        ({"tune": True, "kernel": "rbf", "trend": "linear"}, "Nothing is left to tune"),
    ],
)
def test_faults_are_named_before_any_fit(data, options, message):
    with pytest.raises(em.EmulatorError, match=message):
        em.fit(data, **options)


def test_the_manuals_examples_run(data):
    names = {"em": em, "data": data}
    for block in blocks("docs/tuning.md", "python"):
        exec(block, names)
    assert "tuned" in names["scores"].attrs and len(names["found"].trials) > 2


def test_the_command_tunes_and_shows_the_nested_scores(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    make_runs(30, noise=0.05).to_csv("runs.csv", index=False)
    ranges = "tune={c:{lower:1,upper:100,scale:log},trials:3}"
    main(["train", "data.path=runs.csv", "data.inputs=[a,b,c]", "data.outputs=[y]", "model=svm", ranges])
    printed = capfd.readouterr().out
    assert "tuned again without each fold" in printed and "in 3 trials" in printed
