"""`combine` and `free`: predictions, blocks, refusals, held-out errors, checkpoints and exports."""

import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers.common import DATA, fit_runs, make_runs
from helpers.pfts import PFT, fit_pfts, leaf_area, make_pfts

import emulators as em
from emulators.cli import main
from emulators.export import native
from emulators.models.gp.predictor import GPPredictor

BY_NAME = {"pft": {"oak": 7, "grass": 13}}


def points(emulator, n=50):
    return emulator.tensor(np.random.default_rng(3).uniform(0.1, 0.9, (n, len(emulator.inputs))))


def line(space, name="y"):
    return em.from_function(lambda x: x.sum(dim=1), space, [name])


@pytest.fixture(scope="module")
def tied():
    return fit_pfts(make_pfts(90), ["oak", "lai", "grass"], transforms={"grass": "log"})


@pytest.fixture(scope="module")
def freed(tied):
    return em.free(tied, ["sla", "root"], BY_NAME)


@pytest.fixture(scope="module")
def forest():
    """Of other runs, and with its shared inputs in another order."""
    runs = make_runs(30, seed=5).rename(columns={"a": "rain", "c": "q10"})
    return fit_runs(
        runs, "random_forest", inputs=["rain", "b", "q10"], space={"rain": (0, 1), "b": (0, 1), "q10": (0, 1)}
    )


@pytest.fixture(scope="module")
def nested(freed, forest):
    return em.combine([forest, freed])


def test_a_freed_emulator_predicts_the_model_with_separate_parameters(freed):
    assert freed.inputs == ["q10", *(f"{name}[pft={pft}]" for name in ("sla", "root") for pft in (7, 1, 13))]
    x = pd.DataFrame(points(freed).numpy(), columns=freed.inputs)
    sla, root = (x[[f"{name}[pft={pft}]" for pft in PFT]].to_numpy() for name in ("sla", "root"))
    true, mean = leaf_area(x[["q10"]].to_numpy(), sla, root), freed.predict(x).mean
    np.testing.assert_allclose(mean["lai"], true, atol=0.05)
    np.testing.assert_allclose(np.c_[mean["oak"], mean["grass"]], true[:, [0, 2]], atol=0.05)


def test_one_evaluation_of_the_tied_emulator_gives_a_block(freed, tied):
    x = points(freed)
    assert freed.tied is tied and [block.label for block in freed.blocks] == ["pft=7", "pft=1", "pft=13"]
    for block in freed.blocks:
        for whole, own in zip(freed.moments(x), tied.moments(x[:, block.inputs]), strict=True):
            torch.testing.assert_close(whole[:, block.columns], own[:, freed.tied_columns[block.columns]])


def test_blocks_share_out_the_columns_and_each_can_be_predicted_alone(nested, tied):
    derived = em.derive(nested, {"both": {"oak": 1, "grass": 1}, "twice": {"oak": 2}})
    assert [block.label for block in derived.blocks] == ["y", "pft=7", "pft=1", "pft=13", "both"]
    for emulator in (tied, nested, derived):
        x = points(emulator)
        assert sorted(i for block in emulator.blocks for i in block.columns) == list(range(emulator.layout.size))
        for block in emulator.blocks:
            for whole, own in zip(emulator.moments(x), emulator.block_moments(block, x[:, block.inputs]), strict=True):
                torch.testing.assert_close(whole[:, block.columns], own)


def test_a_block_costs_only_its_own_outputs(freed, tied):
    def processes(predictor):
        return sum(len(module.y) for module in predictor.modules() if isinstance(module, GPPredictor))

    scores = 2 * tied.components["lai"]
    assert [processes(freed.predictor.selected(b.columns)) for b in freed.blocks] == [scores + 1, scores, scores + 1]


def test_a_combination_gives_what_its_parts_give(nested, freed, forest):
    x = pd.DataFrame(points(nested).numpy(), columns=nested.inputs)
    for i, found in enumerate(nested.predict(x)):
        xr.testing.assert_allclose(found, xr.merge([forest.predict(x)[i], freed.predict(x)[i]]))
    x = points(nested).requires_grad_()
    (gradient,) = torch.autograd.grad(nested.means(x)[:, nested.positions(["oak"])].sum(), x)
    assert np.array(nested.inputs)[gradient.any(dim=0)].tolist() == ["q10", "sla[pft=7]", "root[pft=7]"]


def test_labels_mask_the_other_cells_and_unlabelled_outputs_are_left_out(tied):
    with pytest.warns(em.EmulatorWarning, match="Left out oak.*grass, with no pft"):
        some = em.free(tied, "sla", "pft", labels=[13.0, 1])
    assert some.inputs == ["q10", "sla[pft=13]", "sla[pft=1]", "root"] and some.outputs == ["lai"]
    found = some.predict([[0.5, 0.2, 0.2, 0.7]]).mean["lai"]
    xr.testing.assert_allclose(found, tied.predict([[0.5, 0.2, 0.7]]).mean["lai"].where(found["pft"] != 7))
    again = em.free(some, ["sla[pft=1]"], "biome")
    assert again.inputs[2:4] == ["sla[pft=1,biome=1]", "sla[pft=1,biome=2]"]


def test_emulators_freed_alike_share_their_blocks():
    parts = [
        em.free(
            em.from_function(lambda x: x, {"a": (0, 1), "b": (0, 1)}, names), "b", {"pft": {names[0]: 1, names[1]: 2}}
        )
        for names in (["u", "v"], ["w", "z"])
    ]
    assert em.combine(parts).blocks == [("pft=1", [0, 1], [0, 2]), ("pft=2", [0, 2], [1, 3])]


def test_constraints_follow_their_inputs():
    space = em.Space({"low": (0, 1), "high": (0, 1)}, ["low < high"])
    freed = em.free(em.from_function(lambda x: x, space, ["oak", "grass"]), "low", BY_NAME)
    both = em.combine([freed, line({"high": (0, 1)})])
    assert both.space.allows([[0.1, 0.2, 0.5], [0.6, 0.2, 0.5], [0.1, 0.6, 0.5]]).tolist() == [True, False, False]


def test_the_range_of_a_shared_input_is_the_overlap():
    first = line({"a": {"lower": 0, "upper": 2, "default": 0.5, "units": "m s-1"}})
    second = line({"a": {"lower": 1, "upper": 3, "default": 1.5, "units": "m/s"}}, "z")
    assert em.combine([first, second]).space["a"] == em.Parameter("a", 1, 2, 1.5, units="m s-1")


@pytest.mark.parametrize(
    ("other", "name", "message"),
    [
        ({}, "y", "More than one of the emulators predicts y"),
        ({}, "a", "an output of one emulator and an input of another"),
        ({"units": "cm"}, "z", "the units 'm' in one emulator, and 'cm'"),
        ({"scale": "log"}, "z", "the scale 'linear' in one emulator, and 'log'"),
        ({"distribution": "normal(1.5, 1)"}, "z", "distribution"),
        ({"lower": 3, "upper": 4}, "z", "must overlap"),
    ],
)
def test_emulators_that_disagree_are_refused(other, name, message):
    own = {"lower": 1, "upper": 2, "units": "m"}
    with pytest.raises(em.DataError, match=message):
        em.combine([line({"a": own}), line({"a": own | other}, name)])


@pytest.mark.parametrize(
    ("inputs", "by", "labels", "message"),
    [
        ("slaa", BY_NAME, None, "sla"),
        ([], BY_NAME, None, "input"),
        ("sla", "PTF", None, "coordinate 'PTF'"),
        ("sla", {"oak": 7}, None, "labels by output"),
        ("sla", {"pft": {"elm": 7}}, None, "elm"),
        ("sla", BY_NAME, [2], "pft '2'"),
    ],
)
def test_what_cannot_be_freed_is_refused(tied, inputs, by, labels, message):
    with pytest.raises(em.DataError, match=message):
        em.free(tied, inputs, by, labels=labels)


def test_extrapolation_is_judged_by_each_parts_own_runs(nested):
    x = pd.DataFrame(0.5, [0], nested.inputs).assign(**{"sla[pft=1]": 1.5, "rain": -1})
    with pytest.warns(em.EmulatorWarning, match=r"training range of rain.*sla\[pft=1\]\.$"):
        nested.predict(x)


def noisy_part(name, seed, order=slice(None)):
    """Its error is the noise, which runs of one seed share."""
    random = np.random.default_rng(seed)
    runs = pd.DataFrame(random.random((150, 3)), columns=["a", "y_in", "z_in"])
    runs[name] = runs.a + runs[f"{name}_in"] + 0.1 * random.normal(size=150)
    return fit_runs(runs[order].reset_index(drop=True), "bayesian_ridge", [name], inputs=["a", f"{name}_in"])


@pytest.mark.parametrize(("seed", "correlation"), [(0, 1), (1, 0)])
def test_errors_are_correlated_only_between_parts_of_the_same_runs(seed, correlation):
    both = em.combine([noisy_part("y", 0), noisy_part("z", seed, slice(140, None, -1))])
    assert (both.data and len(both.data)) == (141 if correlation else None)
    row = [[0.5] * 3]
    draws = em.draw(both, row, 2000)
    assert np.corrcoef(draws["y"][:, 0], draws["z"][:, 0])[0, 1] == pytest.approx(correlation, abs=0.15)
    total = em.derive(both, {"total": {"y": 1, "z": 1}}).predict(row).sd["total"].item()
    assert total == pytest.approx(0.1 * (2 + 2 * correlation) ** 0.5, rel=0.15)
    np.testing.assert_allclose(both.validation["held_back"]["rmse"], 0.1, rtol=0.15)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_sum_over_freed_pfts_is_covered_whether_they_are_tied_or_not(sign):
    """A linear model misses the same ripple in both. While they are tied, it doubles in a sum and cancels in a gap."""
    random = np.random.default_rng(0)

    def leaves(a, b):
        return a + b + 0.1 * np.sin(40 * b)

    runs = pd.DataFrame(random.random((200, 2)), columns=["a", "b"])
    runs = runs.assign(oak=leaves(runs.a, runs.b), grass=1 + leaves(runs.a, runs.b))
    freed = em.free(fit_runs(runs, "bayesian_ridge", ["oak", "grass"], inputs=["a", "b"]), "b", BY_NAME)
    assert freed.validation["held_back"].sizes["member"] == 200
    with warnings.catch_warnings(action="ignore", category=em.EmulatorWarning):  # The tied gap is a constant.
        whole = em.derive(freed, {"sum": {"oak": 1, "grass": sign}})
    a, oak, grass = random.uniform(0.05, 0.95, (3, 1000))
    for other in (oak, grass):
        mean, sd = (part["sum"] for part in whole.predict(np.c_[a, oak, other]))
        assert (abs(leaves(a, oak) + sign * (1 + leaves(a, other)) - mean) < 1.96 * sd).mean() > 0.92
    draws = em.draw(freed, [[0.5, 0.2, 0.7]], 2000)
    assert (draws["oak"] - draws["grass"]).std() > 0.05


@pytest.mark.filterwarnings("ignore:No candidate is plausible")
@pytest.mark.parametrize("seed", [0, 1])
def test_the_truth_is_kept_as_often_as_stated(seed):
    exact = em.from_function(lambda x: (x[:, 0], 0.2 + 0 * x[:, 0]), {"a": (0, 1)}, ["w"])
    whole, random, kept = em.combine([noisy_part("y", 0), noisy_part("z", seed), exact]), np.random.default_rng(9), 0
    for _ in range(100):
        (a, y_in, z_in), noise = random.uniform(0.1, 0.9, 3), random.normal(size=3) * [0.1, 0.1, 0.2]
        value = [a + y_in, a + z_in, a] + noise[[0, seed, 2]] + 0.02 * random.normal(size=3)
        observed = pd.DataFrame({"name": ["y", "z", "w"], "value": value, "sd": 0.02})
        match = em.history_match(whole, observed, [[a, y_in, z_in]], confidence=0.8)
        kept += match["nroy"].item()
    assert match["truth_kept"] >= 0.8 and kept == pytest.approx(100 * match["truth_kept"].item(), abs=6)


def test_runs_that_went_wrong_come_along_or_are_said_to_be_lost(forest):
    runs = make_runs(60)
    runs.loc[runs.a > 0.8, ["y", "z"]] = np.nan
    with pytest.warns(em.EmulatorWarning, match="Left out"):
        parts = [fit_runs(runs, "bayesian_ridge", [name], inputs=["a", own]) for name, own in ("yb", "zc")]
    np.testing.assert_array_equal(em.combine(parts).data.others.x, runs.loc[runs.a > 0.8, ["a", "b", "c"]])
    with pytest.warns(em.EmulatorWarning, match="does not keep away"):
        em.combine([parts[0], line({"a": (0, 1)}, "w")])


@pytest.mark.filterwarnings("ignore:The emulator extrapolates")
def test_runs_that_any_part_has_seen_cannot_test_the_whole():
    runs = make_runs(60)
    parts = [fit_runs(runs[rows], "bayesian_ridge", [name]) for name, rows in (("y", slice(20)), ("z", slice(20, 40)))]
    with pytest.warns(em.EmulatorWarning, match="Left 40 runs out"):
        assert em.holdout(em.combine(parts), em.read(runs, ["a", "b", "c"], ["y", "z"])).sizes["member"] == 20


def test_a_match_gives_the_verdicts_of_exact_predictions(nested):
    x = points(nested, 5000)
    mean, variance = (part[:, nested.positions(["oak", "y", "grass"])] for part in nested.moments(x))
    observed = pd.DataFrame({"name": ["oak", "y", "grass"], "value": mean[0].numpy(), "sd": 0.1})
    wanted = ((mean - mean[0]).abs() / (variance + 0.01).sqrt()).amax(dim=1) <= 3
    found = em.history_match(nested, observed, x.numpy(), cutoff=3)
    assert wanted.sum() > 100 and np.array_equal(found["nroy"], wanted)


def test_sobol_indices_of_a_freed_function():
    tied = em.from_function(
        lambda x: x[:, :1] + x[:, 1:] * torch.tensor([1, 2]), {"a": (0, 1), "b": (0, 1)}, ["oak", "grass"]
    )
    found = em.sobol(em.free(tied, "b", BY_NAME), n=1024)["total"].transpose("output", "input")
    np.testing.assert_allclose(found, [[0.5, 0.5, 0], [0.2, 0, 0.8]], atol=0.02)


@pytest.mark.parametrize("name", ["freed", "nested"])
def test_a_checkpoint_holds_the_whole(name, request, tmp_path, capsys):
    emulator = em.derive(request.getfixturevalue(name), {"both": {"oak": 1, "grass": 1}})
    emulator.save(path := tmp_path / "whole.safetensors")
    loaded, x = em.load(path, "cpu"), points(emulator)
    torch.testing.assert_close(loaded.moments(x), emulator.moments(x))
    assert (loaded.blocks, loaded.space, loaded.model) == (emulator.blocks, emulator.space, emulator.model)
    xr.testing.assert_allclose(em.draw(loaded, x.numpy(), 3), em.draw(emulator, x.numpy(), 3))
    xr.testing.assert_allclose(loaded.validation["held_back"], emulator.validation["held_back"])
    main(["inspect", f"checkpoint={path}"])
    assert ("pft=13" if name == "freed" else "different runs") in capsys.readouterr().out


def test_a_part_that_wraps_a_function_is_neither_saved_nor_exported(freed, tmp_path):
    whole = em.combine([freed, line({"q10": (0, 1)})])
    with pytest.raises(em.EmulatorError, match="wraps a function"):
        whole.save(tmp_path / "whole.safetensors")
    with pytest.raises(em.EmulatorError, match="wraps a Python function"):
        em.export_emulator(whole, tmp_path)
    with pytest.raises(em.EmulatorError, match="Cross-validate its parts"):
        em.k_fold(freed)


@pytest.mark.parametrize(
    "format", ["native", "torchscript", *(pytest.param(f, marks=pytest.mark.long) for f in ("onnx", "pt2"))]
)
def test_every_export_agrees_with_python(nested, format, tmp_path):
    if format == "native" and not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    export = em.export_emulator(nested, tmp_path, format)
    assert export.errors["float64"] < 1e-9 and export.errors.get("float32", 0) < 1e-3


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_native_runtime_has_the_derived_outputs_of_a_part(freed, forest, tmp_path):
    whole = em.combine([freed, em.derive(forest, {"total": {"y": 1, "z": 1}})])
    assert em.export_emulator(whole, tmp_path).errors["float64"] < 1e-9


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(("key", "value"), [("inputs", -1), ("inputs", 99), ("columns", 0)])
def test_native_parts_that_do_not_fit_together_are_refused(freed, key, value, tmp_path, monkeypatch):
    *others, last = (combined := freed.reduced.predictor).pieces
    monkeypatch.setattr(combined, "pieces", [*others, last._replace(**{key: [*getattr(last, key)[:-1], value]})])
    native.write(freed, tmp_path)
    with pytest.raises(em.EmulatorError, match="damaged"):
        native.run(tmp_path, points(freed).numpy())


@pytest.mark.skipif(not (DATA / "clm5_ppe").exists(), reason="needs the CLM5 ensemble")
def test_clm5_with_twelve_inputs_freed_for_fourteen_pfts():
    folder = DATA / "clm5_ppe"
    design = pd.read_csv(folder / "lhc220926.txt", index_col=0)
    runs = xr.load_dataset(folder / "lai_amax_pxb_2003-2007.nc").isel(ens=slice(1, None)).rename(ens="member")
    runs = runs.assign({name: ("member", design[name].to_numpy()) for name in design})
    tied = em.fit(em.read(runs, list(design), ["TLAI"]), "bayesian_ridge")
    names = pd.read_csv(folder / "PFTparameters-min.csv", index_col=0).index.tolist()
    freed = em.free(tied, names, "pft", labels=range(1, 15))
    assert len(freed.inputs) == 20 + 12 * 14 and [len(block.inputs) for block in freed.blocks] == [32] * 14
    rows = pd.DataFrame({name: design[name.split("[")[0]][:5] for name in freed.inputs})
    xr.testing.assert_allclose(freed.predict(rows).mean, tied.predict(design[:5]).mean.where(runs["pft"] <= 14))
