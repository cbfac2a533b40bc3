"""Screening, reduced spaces and the command."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.friedman import ensemble, friedman
from helpers.manual import blocks, commands

import emulators as em
from emulators.cli import main
from emulators.workflows.saving import write_csv

X = np.random.default_rng(0).random((150, 6))
SPACE = em.Space({f"p{i}": {"lower": 0, "upper": 1, "default": 0.1 * i + 1 / 7} for i in range(6)})


def chosen(result):
    return result["input"].to_numpy()[result["selected"]].tolist()


def with_field(values, x=X, **options):
    variables = {f"p{i}": ("member", column) for i, column in enumerate(x.T)} | {"et": (("member", "site"), values)}
    return em.read(xr.Dataset(variables, {"member": [f"r{i}" for i in range(len(x))]}), "p*", "et", **options)


def test_finds_seven_of_38_in_380_runs():
    found = [chosen(em.screen(ensemble(x, y=y))) for x, y in map(friedman, range(20))]
    assert found.count([f"p{i}" for i in range(7)]) >= 19


def test_scores_are_shares_of_variance_and_outputs_are_united():
    result = em.screen(ensemble(X, y=2 * X[:, 0] + X[:, 1] + 0.1 * X[:, 2], z=X[:, 4] ** 2, flat=1.0))
    np.testing.assert_allclose(result["score"][0], [1, 0.25, 0.0025, 0, 0, 0], rtol=0.25)
    np.testing.assert_array_equal(result["score"][1:], [[0, 0, 0, 0, 1, 0], [0] * 6])
    assert chosen(result) == ["p0", "p1", "p4"]
    np.testing.assert_allclose(result["r2"], [1, 1, np.nan], atol=1e-3)


def test_threshold_most_and_outputs():
    data = ensemble(X, y=2 * X[:, 3] + X[:, 1] + 0.1 * X[:, 2], z=X[:, 4])
    assert chosen(em.screen(data, "y", threshold=0)) == ["p1", "p2", "p3"]
    assert chosen(em.screen(data, most=2)) == ["p3", "p4"]


def test_an_input_that_acts_only_with_another_is_found():
    x = X - 0.5
    assert chosen(em.screen(ensemble(X, y=x[:, 0] + 3 * x[:, 0] * x[:, 5]))) == ["p0", "p5"]


def test_noise_selects_nothing_and_says_that_the_fit_is_poor():
    for seed in range(5):
        random = np.random.default_rng(seed)
        with pytest.warns(em.EmulatorWarning, match="held-out R² is low for y"):
            result = em.screen(ensemble(random.random((200, 20)), y=random.normal(size=200)))
        assert not chosen(result)
    with pytest.raises(em.EmulatorError, match="No parameter is sensitive"):
        em.reduced_space({f"p{i}": (0, 1) for i in range(20)}, result)


def test_units_and_order_do_not_matter():
    x, y = friedman(0, 150, 9)
    plain = em.screen(ensemble(x, y=y))
    frame = pd.DataFrame(x + 1e6).add_prefix("p").assign(y=y * 1e-9).iloc[::-1, ::-1]
    xr.testing.assert_allclose(em.screen(em.read(frame, "p*", "y")).sortby("input"), plain, atol=1e-4)


def test_missing_values_equal_a_screening_without_those_runs():
    x, y = friedman(0, 150, 9)
    with pytest.warns(em.EmulatorWarning) as caught:
        gappy = em.screen(ensemble(x, y=np.where(np.arange(150) < 120, y, np.nan), z=x[:, 0], none=np.nan))
    assert "fewer for none" in str(caught[-1].message)
    assert gappy["runs"].to_series().to_dict() == {"y": 120, "z": 150}
    np.testing.assert_allclose(gappy["score"][0], em.screen(ensemble(x[:120], y=y[:120]))["score"][0], atol=1e-4)


def test_a_transform_is_a_screening_of_the_transformed_output():
    y = X[:, 0] + X[:, 1] * X[:, 2]
    logged = em.screen(ensemble(X, y=np.exp(3 * y)), transforms={"y": "log"})
    np.testing.assert_allclose(logged["score"], em.screen(ensemble(X, y=y))["score"], atol=1e-4)


def test_a_field_is_screened_whole_with_its_weights():
    """Its mean does not move with p0."""
    values = np.column_stack([X[:, 0], -X[:, 0], X[:, 1], np.ones(150), np.full(150, np.nan)])
    np.testing.assert_allclose(em.screen(with_field(values))["score"][0], [1, 0.5, 0, 0, 0, 0], rtol=0.2, atol=1e-6)
    weighted = with_field(values, weights=xr.DataArray([1.0, 1, 8, 1, 1], dims="site"))
    np.testing.assert_allclose(em.screen(weighted)["score"][0], [0.25, 1, 0, 0, 0, 0], rtol=0.2, atol=1e-6)


def test_a_reference_run_gives_the_papers_rmse():
    values = np.column_stack([X[:, 0] + X[:, 1], X[:, 0] * X[:, 2], X[:, 0]])
    data, rmse = with_field(values), np.sqrt(np.square(values[1:] - values[0]).mean(axis=1))
    expected = em.screen(ensemble(X[1:], et=rmse))
    xr.testing.assert_allclose(em.screen(data, reference="r0"), expected, atol=1e-4)
    apart = em.screen(data.take(np.arange(1, 150)), reference=data.take(np.arange(1)))
    xr.testing.assert_allclose(apart, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": "Y"}, "Did you mean 'y'"),
        ({"reference": "default"}, "no member 'default'"),
        ({"threshold": 5}, "threshold must be"),
        ({"most": 0}, "most must be"),
        ({"settings": {"degre": 3}}, "Did you mean 'degree'"),
        ({"transforms": {"y": "log"}}, "log transform needs 'y' above"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(em.EmulatorError, match=message):
        em.screen(ensemble(X, y=X[:, 0] - 0.5), **options)


def test_too_few_runs():
    with pytest.raises(em.DataError, match="needs 10 distinct runs"):
        em.screen(ensemble(X[:8], y=X[:8, 0]))


@pytest.mark.parametrize("method", ["maximin", "sobol", "lattice", "latin_hypercube"])
def test_designs_of_a_reduced_space_hold_the_rest_at_their_defaults(method):
    space = em.reduced_space(SPACE, ["p1", "p4"])
    assert (space.names, space.free) == (SPACE.names, ["p1", "p4"])
    table = em.make_design(space, 20, method)
    assert (table[space.free].nunique() == 20).all()
    assert (table.drop(columns=space.free) == SPACE.defaults[[0, 2, 3, 5]]).all(axis=None)


def test_a_reduced_space_survives_a_checkpoint_and_is_analysed(tmp_path):
    space = em.reduced_space(SPACE, "p[12]")
    runs = em.make_design(space, 30).assign(y=lambda f: f.p1 + 2 * f.p2 + f.p3)
    em.fit(em.read(runs, outputs="y", space=space), "mars").save(tmp_path / "y.safetensors")
    emulator = em.load(tmp_path / "y.safetensors")
    assert emulator.space == space
    np.testing.assert_allclose(em.sobol(emulator, 1024)["total"][0], [0, 0.2, 0.8, 0, 0, 0], atol=0.02)


def test_parameters_without_a_default_are_held_mid_range_with_a_warning():
    space = {
        "free": (0, 1),
        "plain": (2, 4),
        "log": {"lower": 1, "upper": 100, "scale": "log"},
        "switch": {"lower": 0, "upper": 1, "scale": "switch"},
        "factor": {"lower": 0.5, "upper": 2, "kind": "multiplier"},
        "held": (7, 7),
    }
    with pytest.warns(em.EmulatorWarning, match="for lack of a default: plain, log, switch\\."):
        assert em.reduced_space(space, "free").held == {"plain": 3, "log": 10, "switch": 0, "factor": 1, "held": 7}
    with pytest.raises(em.DataError, match="Did you mean 'free'"):
        em.reduced_space(space, ["fre"])


def test_parameters_that_were_not_screened_are_named():
    with pytest.warns(em.EmulatorWarning, match="did not cover them: p4, p5"):
        assert em.reduced_space(SPACE, em.screen(ensemble(X[:, :4], y=X[:, 0]))).free == ["p0"]


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SPACE.to_frame().to_csv("parameters.csv", index=False)
    runs = em.make_design(SPACE, 80, "sobol", default_run=True).assign(member=["default", *range(80)])
    runs.assign(et=runs.p0 + runs.p3**2, gpp=3 * runs.p1).to_csv("runs.csv", index=False)
    return ["screen", "data.path=runs.csv", "data.space=parameters.csv", "data.outputs=[et,gpp]"]


def test_the_manuals_examples(study):
    Path("jules").mkdir()
    Path("jules/land.nml").write_text(f"&land {', '.join(f'{name} = 0.5' for name in SPACE.names)} /\n")
    for words in commands("docs/screening.md"):
        if words[0] == "rank":
            runs = pd.read_csv("oat/design.csv").eval("npp = p2\ncVeg = p2 + p4 / 9")
            runs[["member", "npp", "cVeg"]].to_csv("results.csv", index=False)
        main(words)
    assert pd.read_csv("ranking.csv").query("rank == 1")["input"].tolist() == ["p2", "p2"]
    reduced = em.Space.read("screened/parameters.csv")
    assert reduced == em.reduced_space(SPACE, ["p0", "p1", "p3"])
    assert chosen(xr.load_dataset("screened/screening.nc")) == reduced.free
    assert pd.read_csv("screened/screening.csv").query("sensitive")["input"].tolist() == ["p0", "p3", "p1"]
    assert "selects 3 of 6 parameters" in Path("screened/report.html").read_text(encoding="utf-8")
    assert pd.read_csv("wave1/design.csv").nunique()[SPACE.names].tolist() == [70, 70, 1, 70, 1, 1]
    names = {"em": em}
    for code in blocks("docs/screening.md", "python"):
        exec(code, names)
    assert names["reduced"] == reduced


def test_the_users_own_space_is_never_replaced(study):
    with pytest.raises(SystemExit, match=r"would take the place of parameters\.csv"):
        main([*study, "out=."])
    with pytest.raises(SystemExit, match=r"Did you mean 'data\.path'"):
        main([*study, "data.pth=x"])
    assert em.Space.read("parameters.csv") == SPACE


def test_names_stay_text(study):
    names = {"p0": "<script>$a$", "p2": "=1+1", "et": "ET (mm/day)"}
    pd.read_csv("runs.csv").rename(columns=names).to_csv("runs.csv", index=False)
    SPACE.to_frame().replace({"name": names}).to_csv("parameters.csv", index=False)
    main([*study[:3], "data.outputs=ET*", "reference=default", "out=out"])
    assert "<script>$" not in Path("out/report.html").read_text(encoding="utf-8")
    assert '"=1+1' not in Path("out/screening.csv").read_text(encoding="utf-8")
    assert em.Space.read("out/parameters.csv").names[:3] == ["<script>$a$", "p1", "=1+1"]


def test_a_table_that_we_write_reads_back_the_same(tmp_path):
    words = ["=a", "-", "+b c", "@d", "'=e", "'f", "-1"]
    space = em.Space({word: {"lower": -2, "upper": -1, "default": -1.5, "units": word} for word in words})
    write_csv(space.to_frame(), tmp_path / "parameters.csv")
    assert em.Space.read(tmp_path / "parameters.csv") == space
    write_csv(pd.DataFrame({"member": words} | {word: np.arange(7.0) for word in words}), tmp_path / "runs.csv")
    data = em.read(tmp_path / "runs.csv", words[:2], words[2:])
    assert data.members == words == [*data.inputs, *data.outputs]


def test_a_constant_output_gives_a_report_and_no_space(study, capsys):
    pd.read_csv("runs.csv").assign(et=1.0, gpp=0.0).to_csv("runs.csv", index=False)
    main([*study, "out=out"])
    assert "The same in every run" in capsys.readouterr().out
    assert "The same in every run" in Path("out/report.html").read_text(encoding="utf-8")
    assert not Path("out/parameters.csv").exists()


@pytest.mark.filterwarnings("ignore:Screening may have missed")
def test_jules_agrees_with_the_published_ranking(real_data):
    folder, outputs = real_data / "jules", ["npp", "nbp", "cSoil", "cVeg"]
    data = em.read(folder / "ensemble.csv", outputs=outputs, space=folder / "parameters.csv", where="level1a == 1")
    filtering = ["alpha", "g_area", "fd", "tleaf_of", "r_grow", "b_wl", "lai_max"]
    assert {"kaps_roth", *(f"{name}_io" for name in filtering)} <= set(chosen(em.screen(data, most=10)))
