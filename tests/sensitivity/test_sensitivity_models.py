"""Sensitivity of fitted emulators: the quick paths, fields, the keys, the report, and JULES against the paper."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
import yaml
from helpers.common import ROOT, fit_runs, make_runs

import emulators as em
from emulators.cli import main
from emulators.history_matching.rule import RuleOptions
from emulators.models.gp.kernels import KERNELS
from emulators.sensitivity.analysis import SensitivityProblem, Swaps
from emulators.sensitivity.fast import fast
from emulators.sensitivity.morris import morris, one_at_a_time
from emulators.sensitivity.ranking import rank_inputs
from emulators.sensitivity.regional import monte_carlo_filter
from emulators.sensitivity.sobol import sobol
from emulators.workflows import analyses
from emulators.workflows.study import SensitivityKeys

pytestmark = pytest.mark.filterwarnings("ignore:The emulator extrapolates")
NO_TARGETS = analyses.Constraints(None, None)


def keys(**given):
    return SensitivityKeys(**yaml.safe_load((ROOT / "conf/sensitivity/default.yaml").read_text()) | given)


def wide(**options):
    """A GP of synthetic runs with twelve inputs, among them a switch, a log scale and a fixed one."""
    space = {f"x{i}": (0, 1) for i in range(9)} | {"fixed": (2, 2)}
    space |= {"log": {"lower": 1, "upper": 9, "scale": "log"}, "switch": {"lower": 0, "upper": 1, "scale": "switch"}}
    runs = em.latin_hypercube(space, 120)
    runs["y"] = np.sin(4 * runs.x0) * runs.x1 + runs.to_numpy() @ np.linspace(0.2, 0.02, 12)
    runs["z"], runs["flat"] = np.log(runs["log"]) + runs.x2 * runs.switch - 1, 5.0
    return em.fit(em.read(runs, list(space), ["y", "z", "flat"], space), bounds={"z": (-1.001, None)}, **options)


@pytest.mark.parametrize("name", KERNELS)
def test_kernel_derivatives_match_autograd(name):
    kernel, s = KERNELS[name], torch.logspace(-1, 1.5, 20, dtype=torch.float64).requires_grad_()
    value = kernel.correlation(s, s.new_zeros(()))
    for order, derivative in enumerate(kernel.derivatives(s.detach().clone()), 1):
        (value,) = torch.autograd.grad(value.sum(), s, create_graph=True)
        torch.testing.assert_close(derivative * kernel.factors[0] * kernel.factors[1] ** order, value)


@pytest.mark.parametrize("options", [{}, {"kernel": "rbf"}, {"kernel": "matern32", "trend": "linear"}])
def test_a_gps_series_and_float32_match_exact_predictions(options, monkeypatch):
    monkeypatch.setattr("emulators.sensitivity.analysis.CHECK_COST", 0)  # So few rows would not repay a series.
    emulator = wide(**options)
    analysis = SensitivityProblem(emulator, None)
    a, b = map(analysis.place, analysis.sequence(1024, 2))
    y = emulator.means(a)
    exact = Swaps(analysis, a, b, exact=True)(a, b, y)
    quick = Swaps(analysis, a, b)
    assert all(len(served) for served, _ in quick.plans.values())
    assert ((quick(a, b, y) - exact).square().mean(dim=1).sqrt() <= 0.005 * y.std(dim=0)).all()
    assert ((copy.deepcopy(emulator).means(a, exact=False) - y).abs() <= 0.005 * y.std(dim=0)).all()
    for given in ({"outputs": "z"}, {"groups": {"pair": ["x0", "x1"]}, "second_order": True}):
        ours, true = (sobol(emulator, 256, exact=exact, **given) for exact in (False, True))
        xr.testing.assert_allclose(ours[["first", "total"]], true[["first", "total"]], atol=0.002)


@pytest.mark.parametrize(
    "options", [{"model": "kriging"}, {"model": "mlp"}, {"model": "random_forest"}, {"transforms": {"z": "log"}}]
)
def test_every_kind_of_predictor_gives_the_indices_of_its_own_means(options):
    emulator = fit_runs(make_runs(), **options)
    plain = em.from_function(emulator.means, emulator.space, emulator.outputs)
    xr.testing.assert_allclose(sobol(emulator, 256)["total"], sobol(plain, 256)["total"], atol=0.002)


@pytest.mark.parametrize("bounds", [None, {"v": (-9, None)}])
def test_a_field_is_analysed_as_its_mean(bounds):
    runs = make_runs(40)
    v = np.outer(runs.a, [0, 1, 2]) + np.outer(runs.b, [4, 1, 1])
    source = runs[list("abcy")].to_xarray().rename(index="member").assign(v=(("member", "level"), v))
    emulator = em.fit(em.read(source, list("abc"), ["v", "y"], dict.fromkeys("abc", (0, 1))), bounds=bounds)
    for result, name in (
        (sobol(emulator), "first"),
        (fast(emulator, 512), "total"),
        (one_at_a_time(emulator), "share"),
    ):
        np.testing.assert_allclose(result[name].sel(output="v"), [0.2, 0.8, 0], atol=0.01)
    np.testing.assert_allclose(morris(emulator, outputs="v")["mu"][0], [1, 2, 0], atol=0.02)
    with pytest.raises(em.EmulatorError, match="v is a field"):
        monte_carlo_filter(emulator, pd.DataFrame({"name": ["v"], "lower": 0, "upper": 1}))


def test_keys_give_results_tables_and_a_page_that_keeps_names_as_text(observed, tmp_path):
    odd = "<b>$a_{$"
    emulator = fit_runs(make_runs(noise=0.02).rename(columns={"a": odd}), inputs=(odd, "b", "c"))
    observations = em.Observations.read(observed)
    asked = keys(
        methods=["all", "shapley_effects"], second_order=True, groups={"both": ["b", "c"]}, samples=64, fast_samples=512
    )
    analyses.check_sensitivity(asked, emulator.data, analyses.Constraints(observations, None))
    match = em.history_match(emulator, observations, 5000)
    results = analyses.sensitivity(asked, emulator, analyses.Constraints(observations, None), match, 0, RuleOptions())
    assert set(results) == set(analyses.SENSITIVITY_RESULTS) and "total" in results["sensitivity_nroy"]
    assert set(analyses.sensitivity_tables(results)) == set(analyses.SENSITIVITY_TABLES)
    for stem, result in results.items():
        result.to_netcdf(tmp_path / f"{stem}.nc")
    summary = em.write_report(tmp_path / "page.html", *(xr.load_dataset(tmp_path / f"{stem}.nc") for stem in results))
    page = (tmp_path / "page.html").read_text()
    assert odd not in page and "&lt;b&gt;$a_{$" in page and page.count("<img") == 12
    assert "Inactive inputs: none" in summary[0] and any("have not converged" in line for line in summary)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"methods": ["sobel"]}, "Did you mean 'sobol'"),
        ({"methods": "fast", "fast_samples": 100}, "at least 432"),
        ({"methods": "sobol", "groups": {"g": ["q"]}}, "no input 'q'"),
        ({"methods": "morris", "outputs": "w"}, "no output 'w'"),
    ],
)
def test_keys_are_refused_before_the_fit(emulator, given, message):
    with pytest.raises(em.EmulatorError, match=message):
        analyses.check_sensitivity(keys(**given), emulator.data, NO_TARGETS)


def test_under_constraints_shapley_effects_take_the_place_of_sobol(tmp_path):
    model = em.from_function(lambda x: x[:, 0], em.Space({"a": (0, 1), "b": (0, 1)}, constraints=["a < b"]))
    found = analyses.sensitivity(keys(methods="all"), model, NO_TARGETS, None, 0, RuleOptions())
    assert set(found) == {"sensitivity_shapley_effects", "sensitivity_ranks"}
    table = analyses.sensitivity_tables(found)["sensitivity_shapley_effects.csv"]
    np.testing.assert_allclose(table["effect"], [7 / 8, 1 / 8], atol=0.01)
    with pytest.raises(em.EmulatorError, match="methods=shapley_effects"):
        analyses.sensitivity(keys(methods="fast"), model, NO_TARGETS, None, 0, RuleOptions())


def test_evaluate_reports_shapley_effects_when_asked_for_sobol_under_constraints(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    space = em.Space({"a": (0, 1), "b": (0, 1)}, constraints=["a < b"])
    runs = em.latin_hypercube(space, 30).eval("y = 2 * a")
    em.fit(em.read(runs, ["a", "b"], ["y"], space), "bayesian_ridge").save("y.safetensors")
    main(["evaluate", "checkpoint=y.safetensors", "sensitivity.methods=sobol", "out=out"])
    assert "Shapley effects take their place" in " ".join("".join(capsys.readouterr()).split())
    np.testing.assert_allclose(pd.read_csv("out/sensitivity_shapley_effects.csv")["effect"], [7 / 8, 1 / 8], atol=0.02)
    assert "Shapley effects" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_a_method_that_lacks_observations_is_left_out_of_all_and_refused_by_name(emulator):
    assert not analyses.sensitivity(keys(), emulator, NO_TARGETS, None, 0, RuleOptions())
    found = analyses.sensitivity(keys(methods="all", fast_samples=512), emulator, NO_TARGETS, None, 0, RuleOptions())
    assert found["sensitivity_ranks"]["analysis"].to_numpy().tolist() == ["one_at_a_time", "fast", "sobol", "morris"]
    with pytest.raises(em.EmulatorError, match="needs limits"):
        analyses.check_sensitivity(keys(methods=["filtering"]), emulator.data, NO_TARGETS)
    with pytest.warns(em.EmulatorWarning, match="do nothing without sobol"):
        analyses.check_sensitivity(keys(second_order=True), emulator.data, NO_TARGETS)


def test_jules_ranks_match_the_papers(real_data):
    folder = real_data / "jules"
    data = em.read(
        folder / "ensemble.csv", outputs="npp:c4PftFrac", space=folder / "parameters.csv", where="level1a == 1"
    )
    emulator = em.fit(data, "gp")
    ranks = rank_inputs([one_at_a_time(emulator), monte_carlo_filter(emulator, folder / "limits.csv")])["rank"]
    published = {
        "one_at_a_time": "alpha_io b_wl_io g_area_io lai_max_io fd_io lma_io tleaf_of_io n_inorg_turnover",
        "filtering": "alpha_io g_area_io fd_io tleaf_of_io r_grow_io b_wl_io lai_max_io kaps_roth",
    }
    for method, names in published.items():
        ours = ranks.sel(analysis=method, input=names.split())
        assert ours[0] == 1 and (ours <= 10).sum() >= 6
    quick, exact = (sobol(emulator, 256, exact=exact)[["first", "total"]] for exact in (False, True))
    xr.testing.assert_allclose(quick, exact, atol=0.002)
