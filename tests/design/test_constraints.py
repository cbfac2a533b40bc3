"""Constraints between parameters: nothing breaks one, and what is drawn is uniform within them."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers.manual import blocks, commands
from scipy import stats

import emulators as em
from emulators.cli import main
from emulators.design.unit_cube import Placer, UniformSampler

CPU = torch.device("cpu")
SPACE = em.Space(
    {
        "low": {"lower": 0, "upper": 2, "default": 0.5},
        "upp": {"lower": 1, "upper": 3, "default": 2, "distribution": "normal(1.5, 1)"},
        "f1": {"lower": 0, "upper": 1, "default": 0.3},
        "f2": {"lower": 0, "upper": 0.6, "default": 0.3},
        "f3": {"lower": 0.1, "upper": 1, "default": 0.4},
    },
    ["low < upp", "f1 + f2 + f3 == 1"],
)
OBSERVED = {"name": ["gap", "mix"], "value": [0.05, 0.8], "sd": [0.05, 0.03]}


def check(x):
    x = np.asarray(x).reshape(-1, 5)
    assert len(x) and (x[:, 0] < x[:, 1]).all() and np.abs(x[:, 2:].sum(axis=1) - 1).max() < 1e-12
    assert ((x >= SPACE.lower - 1e-12) & (x <= SPACE.upper + 1e-12)).all()


def simulator(x):
    """It may never be run where a constraint is broken."""
    check(x.detach())
    return torch.stack([x[:, 1] - x[:, 0], x[:, 2] + 2 * x[:, 3] ** 2], dim=1)


def drawn(space, count=20_000):
    return UniformSampler(space, 0, CPU)(torch.arange(count)).numpy()


@pytest.fixture
def model():
    return em.from_function(simulator, SPACE, ["gap", "mix"])


@pytest.mark.parametrize("method", ["maximin", "sobol", "lattice", "latin_hypercube"])
def test_designs_meet_the_constraints(method):
    check(em.make_design(SPACE, 40, method, default_run=True))


def test_a_maximin_design_is_more_even_than_random_draws():
    """At this size, random draws are typically 0.06 from the true distribution."""
    design = em.make_design(em.Space(dict.fromkeys("abcd", (0, 1)), "a < b < c"), 200)
    assert design.eval("a < b < c").all()
    distances = [stats.kstest(design[name], stats.beta(k, 4 - k).cdf).statistic for k, name in enumerate("abc", 1)]
    assert max(distances) < 0.04


@pytest.mark.parametrize(
    ("bounds", "constraints", "meets"),
    [
        ([(0, 1)] * 3, "a < b < c", lambda a, b, c: (a < b) & (b < c)),
        ([(0, 1), (0.2, 2), (0, 1)], "a + 2 * b <= 1.5 and c > a", lambda a, b, c: (a + 2 * b <= 1.5) & (c > a)),
        ([(0, 1)] * 3, "a * b > 0.5 or c ** 2 < 0.01", lambda a, b, c: (a * b > 0.5) | (c < 0.1)),
        ([(0, 1), (0, 0.6), (0.1, 0.15)], "a + b + c == 1", None),
        ([(0, 0.4)] * 3, "a + b + c == 1", None),
    ],
)
def test_draws_match_plain_rejection(bounds, constraints, meets):
    space = em.Space(dict(zip("abc", bounds, strict=True)), constraints)
    x = np.random.default_rng(0).uniform(space.lower, space.upper, (300_000, 3))
    if meets is None:
        x[:, 0] = 1 - x[:, 1] - x[:, 2]
    x = x[meets(*x.T) if meets else (x[:, 0] >= 0) & (x[:, 0] <= bounds[0][1])]
    ours = drawn(space)
    assert space.allows(ours).all() and len(np.unique(ours[:, 1:], axis=0)) > 0.999 * len(ours)
    for direction in [*np.eye(3), [1, -2, 0.5]]:
        assert stats.ks_2samp(ours @ direction, x @ direction).pvalue > 0.001


@pytest.mark.parametrize(("sign", "others"), [("==", 13), ("<=", 14)])
def test_many_fractions_are_dirichlet(sign, others):
    names = [f"cover[pft={i}]" for i in range(14)]
    x = drawn(em.Space(dict.fromkeys(names, (0, 1)), f"{' + '.join(names)} {sign} 1"))
    assert min(stats.kstest(column, stats.beta(1, others).cdf).pvalue for column in x.T) > 0.001


def test_a_candidate_depends_on_its_number_alone():
    sampler = UniformSampler(em.Space(dict.fromkeys("abcd", (0, 1)), "a < b < c < d"), 0, CPU)
    assert torch.equal(sampler(torch.arange(20_000))[777:1200], sampler(torch.arange(777, 1200)))


def test_placing_never_waits_for_the_host():
    """A tensor on the meta device has no values, so anything that asked for one would fail."""
    space = em.Space(list(SPACE), [*SPACE.constraints, "low * upp < 2 or f1 > 0.5"])
    unit = torch.empty(100, 5, dtype=torch.float64, device="meta")
    assert Placer(space, unit.device)(unit).shape == (100, 5)


@pytest.mark.parametrize(
    ("constraints", "cause"),
    [
        ("a > b + 1", "cannot hold"),
        ("a + b == 3", "cannot hold"),
        (["a < b", "b < a"], "None of"),
        ("a * b == 0.25", "must be linear"),
        ("a < c", "parameter"),
        ("a + b", "true or false"),
        ("a + b =< 1", "understand"),
        ("abs(a) < b", "understand"),
        ([3], "list of text"),
    ],
)
def test_a_faulty_constraint_is_refused(constraints, cause):
    with pytest.raises(em.DataError, match=cause):
        em.make_design(em.Space({"a": (0, 1), "b": (0, 1)}, constraints), 5)


def test_an_equation_may_have_one_equals_sign():
    design = em.latin_hypercube(em.Space({"a": (0, 1), "b": (0, 1)}, "a + b = 1"), 5)
    np.testing.assert_allclose(design["a"] + design["b"], 1)


def test_constraints_survive_changes_to_the_space(tmp_path):
    SPACE.to_frame().to_csv(tmp_path / "space.csv", index=False)
    assert em.Space.read(tmp_path / "space.csv") == SPACE == SPACE.select(SPACE.names)
    assert SPACE.updated(em.Space({"low": (0, 1)})).constraints == SPACE.constraints
    assert SPACE.select(["f1", "f2"]).constraints == ("f1 + f2 <= 0.9",)
    assert not SPACE.select(["low"]).constraints and not SPACE.holding({"upp": 2, "f1": 0.2, "f2": 0.2}).dependent
    check(em.make_design(SPACE.holding({"upp": 1.2, "f1": 0.5}), 20))
    chain = em.Space({"a": (0, 1), "b": (0, 1), "c": (0, 1), "constraints": ["a < b", "b < c"]})
    assert chain.select(["a", "c"]).allows([[0.2, 0.3], [0.3, 0.2]]).tolist() == [True, False]
    with pytest.raises(em.DataError, match="cannot hold"):
        SPACE.holding({"low": 2, "upp": 1})
    with pytest.raises(em.DataError, match="needs 'b'"):
        em.Space({"a": (0, 1), "b": (0, 1)}, "a * b < 0.5").select(["a"])
    assert em.reduced_space(SPACE, ["f1"]).free == ["f1", "f2", "f3"]


def test_a_checkpoint_keeps_them_and_freed_inputs_inherit_them(tmp_path, capsys):
    design = em.make_design(SPACE, 30)
    runs = design.assign(gap=design["upp"] - design["low"], mix=design["f1"])
    em.fit(em.read(runs, SPACE.names, ["gap", "mix"], SPACE), "bayesian_ridge").save(tmp_path / "e.safetensors")
    tied = em.load(tmp_path / "e.safetensors")
    assert tied.space == SPACE
    main(["inspect", f"checkpoint={tmp_path / 'e.safetensors'}"])
    assert "normal(1.5, 1)" in (shown := capsys.readouterr().out) and "f1 + f2 + f3 == 1" in shown
    freed = em.free(tied, ["low", "upp"], {"pft": {"gap": 1, "mix": 2}}).space
    assert {*freed.constraints} == {"low[pft=1] < upp[pft=1]", "low[pft=2] < upp[pft=2]", "f1 + f2 + f3 == 1"}
    assert freed["upp[pft=2]"].distribution == "normal(1.5, 1)"
    other = em.from_function(lambda x: x[:, :1], em.Space({"low": (0, 2), "c": (0, 1)}, "c < low"))
    assert {*em.combine([tied, other]).space.constraints} == {*SPACE.constraints, "c < low"}


def test_history_matching_meets_them(model, tmp_path):
    match = em.history_match(model, OBSERVED, candidates=50_000, cutoff=3)
    check(match["points"])
    check(em.next_wave(model, OBSERVED, 10, cutoff=3))
    match.to_netcdf(tmp_path / "match.nc")
    check(em.parameter_sets(xr.load_dataset(tmp_path / "match.nc"), 50, stage="prior"))
    assert em.project(model, OBSERVED, ["gap"], result=match)["gap"].min() > 0
    assert em.conflicts(model, {"name": ["gap"], "value": [-0.5], "sd": [0.01]}, cutoff=3).sizes["conflict"] == 1


@pytest.mark.parametrize(("sd", "method"), [(0.05, "rejection"), (0.002, "ladder")])
def test_the_volume_is_a_share_of_the_allowed_region(sd, method):
    model = em.from_function(lambda x: x[:, 2:] - x[:, :1], em.Space(dict.fromkeys("abc", (0, 1)), "a < b < c"))
    sample = em.sample_nroy(model, {"name": ["y"], "value": [0], "sd": [sd]}, 3000, cutoff=3)
    assert sample.attrs["method"] == method and model.space.allows(sample["points"]).all()
    assert abs(sample["nroy_fraction"] - stats.beta(2, 2).cdf(3 * sd)) < 3 * sample["nroy_fraction_error"]


def test_a_study_folder_keeps_them(tmp_path):
    study = em.Study.start(tmp_path / "study", SPACE, OBSERVED)
    check(study.propose(20)[SPACE.names])
    assert em.Study(tmp_path / "study").space == SPACE


@pytest.mark.filterwarnings("ignore::emulators.errors.EmulatorWarning")
@pytest.mark.parametrize("method", ["hessian", "sampled"])
def test_the_posterior_agrees_with_importance_sampling(model, method):
    result = em.calibrate(model, OBSERVED, prior_sd={"f*": np.inf, "low": np.inf}, errors="stated", method=method)
    for key in ("samples", "prior_samples", "best", "start_best"):
        check(result[key])
    check(em.parameter_sets(result, 20))
    x = drawn(SPACE, 500_000)
    misses = (simulator(torch.tensor(x)).numpy() - OBSERVED["value"]) / OBSERVED["sd"]
    weights = np.exp(-(misses**2).sum(axis=1) / 2)
    np.testing.assert_allclose(result["mean"], np.average(x, axis=0, weights=weights), atol=0.025)
    np.testing.assert_allclose(result["sd"], np.cov(x.T, aweights=weights).diagonal() ** 0.5, rtol=0.08)
    np.testing.assert_allclose(result["prior_samples"].mean("prior_draw"), x.mean(axis=0), atol=0.04)


@pytest.mark.filterwarnings("ignore::emulators.errors.EmulatorWarning")
@pytest.mark.parametrize(
    ("constraint", "best"), [("a < b", [0.7, 0.7]), ("a ** 2 + b ** 2 <= 0.25", [0.4, 0.3]), ("a + b == 1", [0.6, 0.4])]
)
def test_the_optimum_slides_along_a_constraint(constraint, best):
    model = em.from_function(lambda x: x, em.Space({"a": (0, 1), "b": (0, 1)}, constraint), ["y", "z"])
    observed = {"name": ["y", "z"], "value": [0.8, 0.6], "sd": [0.01, 0.01]}
    result = em.calibrate(model, observed, prior_sd={"*": np.inf}, errors="stated")
    np.testing.assert_allclose(result["best"], best, atol=1e-4)
    assert model.space.allows(result["best"]) and model.space.allows(result["samples"]).all()
    if "==" in constraint:
        np.testing.assert_allclose(result["hessian_sd"], 0.01 / 2**0.5, rtol=1e-6)


@pytest.mark.filterwarnings("ignore::emulators.errors.EmulatorWarning")
def test_fixed_parameters_narrow_the_others(model):
    result = em.calibrate(model, OBSERVED, fixed={"upp": 1.2, "f1": 0.5, "f2": 0.3})
    assert result["input"].values.tolist() == ["low"]
    check(em.parameter_sets(result, 200)[SPACE.names])


@pytest.mark.parametrize("method", ["gp", "asmo"])
def test_a_search_meets_them_and_resumes(method, tmp_path):
    def loss(x):
        return float(((x - [1.8, 1.2, 0.5, 0.4, 0.4]) ** 2).sum())

    result = em.optimise(loss, SPACE, budget=40, method=method, initial=25, folder=tmp_path)
    check(result["x"])
    assert result["best_value"].item() < 0.21 + (0.02 if method == "gp" else 0.15)
    assert json.loads((tmp_path / "settings.json").read_text())["format"] == 2
    xr.testing.assert_equal(
        em.optimise(loss, SPACE, budget=40, method=method, initial=25, folder=tmp_path)["x"], result["x"]
    )
    with pytest.raises(em.EmulatorError, match="other settings"):
        em.optimise(loss, em.Space(list(SPACE)), budget=40, method=method, initial=25, folder=tmp_path)


def test_a_search_of_switches_stops_when_the_allowed_ones_are_run():
    space = em.Space([em.Parameter(name, 0, 2, scale="switch") for name in "ab"], "a < b")
    runs = pd.DataFrame(em.optimise(lambda x: float(x.sum()), space, budget=9)["x"].values)
    assert sorted(map(tuple, runs.values)) == [(0, 1), (0, 2), (1, 2)]


def test_the_users_own_rows_are_named_if_they_break_one(tmp_path):
    space, rows = em.Space({"a": (0, 1), "b": (0, 1)}, ["a < b", "a < 0.95"]), np.random.default_rng(0).random((9, 2))
    table = pd.DataFrame(np.sort(rows) * 0.9, columns=["a", "b"]).eval("y = a + b")
    table.loc[0, "a"] = 0.92
    (template := tmp_path / "input.txt").write_text("{{ a }} {{ b }}")
    for use in (
        lambda: em.read(table, outputs=["y"], space=space),
        lambda: em.history_match(
            em.from_function(lambda x: x[:, :1], space), {"name": ["y"], "value": [0], "sd": [9]}, table
        ),
        lambda: em.write_runs(table, tmp_path / "runs", template=template, space=space),
    ):
        with pytest.warns(em.EmulatorWarning, match="constraints a < b do not hold in 1 r"):
            use()


@pytest.mark.filterwarnings("ignore::emulators.errors.EmulatorWarning")
def test_a_simulator_is_never_tried_beyond_them():
    def simulate(x):
        check(torch.cat([x[name] for name in SPACE.names], dim=1).detach())
        return {"gap": (x["upp"] - x["low"]).expand(-1, 3)}

    result = em.calibrate(simulate, pd.DataFrame({"gap": [0.5] * 3, "gap_sd": 0.05}), space=SPACE, errors="stated")
    assert float(result["best"][1] - result["best"][0]) == pytest.approx(0.5, abs=0.01)


def test_the_manuals_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parameters.csv").write_text(blocks("docs/spaces.md", "csv")[0])
    for words in commands("docs/spaces.md"):
        main(words)
    first, second = (pd.read_csv(f"{folder}/design.csv") for folder in ("wave0", "wave0b"))
    for design in (first, second):
        assert (design.t_low < design.t_upp).all() and np.allclose(design.leaf + design.stem + design.root, 1)
    assert (first.leaf > first.root).any() and (second.leaf < second.root).all()
    assert [first.q10.mean(), second.q10.mean()] == pytest.approx([2, 1 + 4 / 7], abs=0.01)
    exec(blocks("docs/spaces.md", "python")[0], names := {})
    assert names["design"].eval("t_low < t_upp").all()


def test_a_gap_in_one_parameter_is_refused_by_methods_that_sweep_its_range():
    gapped = em.from_function(lambda x: x.sum(dim=1), em.Space({"a": (-1, 1), "b": (0, 1)}, ["a * a > 0.25"]))
    with pytest.raises(em.DataError, match="shapley_effects"):
        em.fast(gapped)
