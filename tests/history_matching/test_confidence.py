"""The match at a stated confidence, by twin experiments with a known truth. All but the last tests are synthetic."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers.common import cube, fit_runs, inside, make_runs
from helpers.maps import fit_maps, make_maps, observed_map
from scipy import stats
from sklearn.covariance import ledoit_wolf as reference_ledoit_wolf

import emulators as em
from emulators.data.fields import field_results
from emulators.history_matching.rule import Rule, RuleOptions, risk_share
from emulators.models import MODELS
from emulators.validation.error_model import ledoit_wolf, standardised

pytestmark = pytest.mark.filterwarnings("ignore:The emulator extrapolates", "ignore:No candidate is plausible")


def copies(count):
    return em.from_function(lambda x: x.expand(-1, count), {"a": (0, 1)}, [f"y{i}" for i in range(count)])


def table(emulator, value, sd):
    return pd.DataFrame({"name": emulator.outputs, "value": value, "sd": sd})


def curve(x, outputs):
    a, b, c, d = np.asarray(x).T[..., None]
    t = (np.arange(outputs) + 0.3) / outputs
    return 2 * a + np.sin(6.28 * t + 2 * b) * (0.5 + c) + np.exp(-3 * t * d) * np.sin(5 * a * d)


def fit_curve(x, y):
    return em.fit(em.read(x.join(pd.DataFrame(y).add_prefix("y")), outputs="y*", space=cube(4)), "gp")


def twins(emulator, truths, true, sd, candidates=None, repeats=1):
    """The share of truths that the default rule loses, and the share of the candidates that it leaves."""
    rule, random = Rule.of(emulator, table(emulator, true[0], sd), RuleOptions()), np.random.default_rng(0)
    cutoffs = rule.twins.conformal_cutoffs(0.05)

    def passes(values, mean, variance):
        observed = torch.tensor(values + sd * random.normal(size=len(sd)))
        score = cutoffs.score(rule.twins.scaled(observed))
        return (score(standardised(observed - mean, variance + torch.tensor(sd**2))) <= score.cutoff).double().mean()

    at = rule.terms.at(torch.tensor(truths))
    lost = 1 - np.mean([passes(*twin) for _ in range(repeats) for twin in zip(true, *at, strict=True)])
    elsewhere = candidates is not None and rule.terms.at(torch.tensor(candidates))
    return lost, elsewhere and np.mean([passes(values, *elsewhere) for values in true])


@pytest.mark.parametrize(("count", "confidence"), [(4, 0.95), (148, 0.95), (30, 0.8)])
def test_honest_observations_keep_the_truth_however_many(count, confidence):
    exact, random = copies(count), np.random.default_rng(0)
    matches = [
        em.history_match(exact, table(exact, random.normal(0.5, 0.1, count), 0.1), [[0.5]], confidence=confidence)
        for _ in range(100)
    ]
    estimate = matches[0]["truth_kept"].item()
    assert confidence <= estimate <= max(0.99, confidence + 0.05)
    assert stats.binomtest(sum(one["nroy"].item() for one in matches), 100, estimate).pvalue > 0.01


def test_one_observation_gives_the_classical_rule(emulator, observed):
    rows = inside(6000)
    vague = em.from_function(lambda x: (x[:, 0], 0.1 * x[:, 1]), emulator.space, ["y"])
    for honest, seen in ((emulator, observed[:1]), (vague, observed[:1].assign(value=0.5, sd=0.02))):
        match = em.history_match(honest, seen, rows)
        np.testing.assert_array_equal(match["nroy"], em.implausibility(honest, seen, rows) <= 3)
        assert match.attrs["cutoff"] == 3 and match["truth_kept"] > 0.98


@pytest.mark.parametrize(("cutoff", "nth"), [(3, 1), (2, 3), (3.5, None)])
def test_a_fixed_cutoff_says_what_it_risks(cutoff, nth):
    exact = copies(148)
    match = em.history_match(exact, table(exact, 0.5, 0.1), 1000, cutoff=cutoff, nth=nth)
    expected = stats.binom(148, 2 * stats.norm.sf(cutoff)).cdf((nth or 1) - 1)
    assert match["truth_kept"].item() == pytest.approx(expected, abs=0.02)
    assert match["nroy_fraction"].item() == pytest.approx(min(1, 0.2 * cutoff), abs=0.05)


def test_many_observations_narrow_a_parameter_as_their_mean_would():
    exact = copies(100)
    seen = table(exact, np.random.default_rng(1).normal(0.5, 0.1, 100), 0.1)
    fractions = [em.history_match(exact, seen, 20_000, confidence=c)["nroy_fraction"] for c in (0.8, 0.95, 0.999)]
    assert 0.02 < fractions[0] < fractions[1] < fractions[2] < 0.12


def test_a_covariance_is_used_by_name_and_keeps_the_truth():
    exact, random = copies(30), np.random.default_rng(0)
    matrix = 0.01 * 0.9 ** abs(np.arange(30)[:, None] - np.arange(30))
    seen = [table(exact, value, 0.1) for value in random.multivariate_normal(np.full(30, 0.5), matrix, 60)]

    def kept(**options):
        return np.mean([em.history_match(exact, one, [[0.5]], **options)["nroy"].item() for one in seen])

    assert kept(observation_covariance=matrix) > 0.9 > 0.7 > kept()
    labelled = pd.DataFrame(matrix, exact.outputs, exact.outputs)
    first, second = (
        em.history_match(exact, *one[:2], observation_covariance=one[2])
        for one in ((seen[0], 5000, matrix), (seen[0].sample(frac=1, random_state=0).assign(sd=9), 5000, labelled))
    )
    np.testing.assert_array_equal(first["nroy"], second["nroy"])
    sample = em.sample_nroy(exact, seen[0], 100, observation_covariance=matrix)
    assert sample["nroy_fraction"].item() == pytest.approx(first["nroy_fraction"].item(), abs=0.02)


@pytest.mark.parametrize("outputs", [1, 100])
@pytest.mark.parametrize("kind", ["smooth", "stepped", "heavy-tailed"])
def test_an_emulator_of_thirty_runs_keeps_the_truth(kind, outputs):
    def simulate(x, random):
        tail = random.standard_t(2.5, (len(x), 1)) * (1 + random.normal(size=(len(x), outputs)))
        extra = {"smooth": 0, "stepped": 2 * (x[:, :1] > 0.6), "heavy-tailed": 0.05 * tail}[kind]
        return curve(x, outputs) + extra

    lost = []
    for seed in range(4):
        random, x = np.random.default_rng(seed), em.latin_hypercube(cube(4), 30, seed)
        emulator, truths = fit_curve(x, simulate(x.to_numpy(), random)), random.random((200, 4))
        true = simulate(truths, random)
        lost.append(twins(emulator, truths, true, 0.1 * true.std(axis=0))[0])
    assert np.mean(lost) <= 0.07


def test_one_wild_output_does_not_loosen_the_others():
    runs = em.latin_hypercube(cube(3), 48, 3).eval("y = 5 * x0 + 2 * sin(3 * x1)\nstep = 50 * (x0 > 0.9) + 0.1 * x1")
    emulator = em.fit(em.read(runs, outputs=["y", "step"], space=cube(3)))
    seen = table(emulator, [4, 0.03], [0.2, 1])
    both, alone = (em.history_match(emulator, one, 20_000) for one in (seen, seen[:1]))
    assert both.attrs["cutoff"] > 6 and both["nroy_fraction"] < 1.1 * alone["nroy_fraction"]


def test_gaps_among_the_runs_cost_neither_the_truth_nor_much_space():
    random, x = np.random.default_rng(0), em.latin_hypercube(cube(4), 80)
    y, truths = curve(x, 20), random.random((300, 4))
    with pytest.warns(em.EmulatorWarning, match="missing some"):
        gappy = fit_curve(x, np.where(random.random(y.shape) < 0.15, np.nan, y))
    (lost, left), (_, whole) = (
        twins(one, truths, curve(truths, 20), 0.1 * y.std(axis=0), random.random((500, 4)))
        for one in (gappy, fit_curve(x, y))
    )
    assert lost <= 0.07 and left < 3 * whole


@pytest.mark.parametrize("model", MODELS)
def test_every_model_keeps_the_truth_and_its_shortcuts_change_no_verdict(model, observed):
    emulator, test = fit_runs(make_runs(120, noise=0.05), model), make_runs(400, 1, 0.05)
    assert twins(emulator, test[list("abc")].to_numpy(), test[["y", "z"]].to_numpy(), np.array([0.05, 0.05]))[0] <= 0.07
    rows = inside(8000)
    exact = np.concatenate([em.history_match(emulator, observed, part)["nroy"] for part in (rows[:4000], rows[4000:])])
    np.testing.assert_array_equal(em.history_match(emulator, observed, rows)["nroy"], exact)
    assert 0 < exact.mean() < 1


def test_what_each_observation_rules_out_alone_is_what_the_others_would_keep():
    plane = em.from_function(lambda x: x, cube(3), list("uvw"))
    seen = table(plane, 0.5, [0.1, 0.05, 0.02])
    match = em.history_match(plane, seen, 100_000)
    np.testing.assert_allclose(match["ruled_out"], 1 - 2 * match.attrs["cutoff"] * seen["sd"], atol=0.01)
    without = [em.history_match(plane, seen.drop(i), 100_000)["nroy_fraction"].item() for i in range(3)]
    np.testing.assert_allclose(match["ruled_out_alone"] + match["nroy_fraction"], without, rtol=0.15)


@pytest.mark.parametrize(("gain", "shift"), [(1e-9, 0), (1, 1e6)])
def test_units_and_order_change_no_verdict(runs, observed, gain, shift):
    rows, plain = inside(3000), fit_runs(runs)
    other = fit_runs((runs * gain + shift)[::-1], outputs=["z", "y"], inputs="cab")
    converted = observed.assign(value=observed.value * gain + shift, sd=observed.sd * gain)[::-1]
    ours, theirs = em.history_match(plain, observed, rows), em.history_match(other, converted, rows * gain + shift)
    np.testing.assert_array_equal(ours["nroy"], theirs["nroy"])
    assert ours["truth_kept"].item() == pytest.approx(theirs["truth_kept"].item(), abs=1e-3)


def test_a_field_gives_the_region_that_its_cells_give_as_scalars():
    maps, seen, rows = make_maps(45, noise=0.02), observed_map(), np.random.default_rng(0).random((20_000, 3))
    field = fit_maps(maps)
    cells = field.data.to_frame().rename(columns=lambda name: name.replace("[", "(").replace("]", ")"))
    scalars = em.fit(em.read(cells, list("abc"), "heat*"), "gp")
    as_field = em.history_match(field, em.Observations.read(seen, sd=0.4), rows)
    as_scalars = em.history_match(scalars, table(scalars, seen.to_numpy()[seen.notnull()], 0.4), rows)
    assert 50 < (as_field["nroy"] & as_scalars["nroy"]).sum() > 0.85 * (as_field["nroy"] | as_scalars["nroy"]).sum()
    assert (
        as_field["nroy_fraction"]
        < em.history_match(field, em.Observations.read(seen, sd=0.4), rows, cutoff=3)["nroy_fraction"] / 5
    )


def test_a_match_shows_the_cell_that_misses(tmp_path):
    seen = observed_map().copy()
    seen[3, 2] += 0.8
    match = em.history_match(fit_maps(make_maps(noise=0.02)), em.Observations.read(seen, sd=0.3), 20_000)
    misfit = field_results(match, "misfit")["heat"]["misfit"]
    assert misfit[3, 2] == pytest.approx(0.8 / 0.3, abs=0.4) and (abs(misfit) > 1).sum() == 1
    xr.testing.assert_equal(misfit.isnull().drop_attrs(), seen.isnull().drop_attrs())
    match.to_netcdf(tmp_path / "match.nc")
    em.write_report(tmp_path / "report.html", xr.load_dataset(tmp_path / "match.nc"))
    assert 'alt="Misfit of heat"' in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("options", [{}, {"bounds": {"heat": (-50, None)}}])
def test_a_field_of_more_cells_than_runs_or_terms_keeps_the_truth(options):
    random, x = np.random.default_rng(0), em.latin_hypercube(cube(4), 40)
    runs = x.to_xarray().assign(heat=(("index", "step"), curve(x, 3000)))
    emulator = em.fit(em.read(runs, outputs="heat", space=cube(4)), "gp", components=6, **options)
    truths, kept, left = random.random((30, 4)), [], []
    for truth, true in zip(truths, curve(truths, 3000), strict=True):
        seen = em.Observations.read(xr.DataArray(random.normal(true, 0.5), dims="step", name="heat"), sd=0.5)
        verdicts = em.history_match(emulator, seen, np.vstack([truth, random.random((300, 4))]))["nroy"]
        kept.append(verdicts[0]), left.append(verdicts[1:].mean())
    assert np.sum(kept) >= 27 and np.mean(left) < 0.05
    rows = truth + random.normal(0, 0.05, (5000, 4))
    exact = np.concatenate([em.history_match(emulator, seen, part)["nroy"] for part in np.split(rows, 2)])
    np.testing.assert_array_equal(em.history_match(emulator, seen, rows)["nroy"], exact)


def test_a_covariance_over_cells_and_a_scalar():
    emulator, seen = fit_maps(make_maps(noise=0.02), ["heat", "total"]), observed_map() + 0.5
    labels = ["total", *emulator.fields["heat"].names("heat")]
    matrix = pd.DataFrame(0.3**2 + 0.02**2 * np.eye(len(labels)), labels, labels)
    total = emulator.predict([0.4, 0.6, 0.5]).mean["total"].item() + 0.5
    seen = em.Observations.read([seen, {"name": ["total"], "value": [total], "sd": [0.3]}], sd=0.3)
    turned = em.Observations.read(observed_map()[::-1], sd=0.3)
    with pytest.raises(em.DataError, match="in another order than the emulator"):
        em.history_match(emulator, turned, observation_covariance=matrix.to_numpy()[1:, 1:])
    assert not em.history_match(emulator, seen, [[0.4, 0.6, 0.5]])["nroy"]
    assert em.history_match(emulator, seen, [[0.4, 0.6, 0.5]], observation_covariance=matrix)["nroy"]


def test_every_call_uses_the_one_rule(emulator, observed):
    match = em.history_match(emulator, observed, 200_000)
    sample, design = em.sample_nroy(emulator, observed, 500), em.next_wave(emulator, observed, 40)
    assert sample["nroy_fraction"].item() == pytest.approx(match["nroy_fraction"].item(), abs=0.004)
    assert sample["truth_kept"] == match["truth_kept"]
    for rows in (sample["points"].to_pandas(), design):
        assert em.history_match(emulator, observed, rows)["nroy"].all()
    depth = em.projections(emulator, observed, ["a", "b"])["optical_depth"]
    assert depth[0, 1].mean() == pytest.approx(match["nroy_fraction"].item(), abs=0.004)


def test_waves_share_the_risk():
    assert 0.999 < sum(map(risk_share, range(200))) < 1
    exact = copies(20)
    one, three = (em.sample_nroy([exact] * count, table(exact, 0.5, 0.1), 100, confidence=0.8) for count in (1, 3))
    assert 0.8 <= three["truth_kept"] < 0.9 and three["nroy_fraction"] > one["nroy_fraction"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"confidence": 95}, "from 0.5 to 0.999"),
        ({"confidence": 0.9, "cutoff": 3}, "not both"),
        ({"observation_covariance": np.eye(3)}, "a row and a column"),
        ({"observation_covariance": np.ones((2, 2))}, "positive definite"),
    ],
)
def test_a_bad_rule_is_explained(emulator, observed, options, message):
    for call in (em.history_match, em.sample_nroy, em.next_wave, em.conflicts):
        with pytest.raises(em.EmulatorError, match=message):
            call(emulator, observed, **options)


def test_too_many_scalars_are_refused_at_once():
    with pytest.raises(em.EmulatorError, match="up to 5,000 observed values"):
        em.history_match(copies(5001), table(copies(5001), 0.5, 0.1))


def test_the_shrinkage_is_scikit_learns():
    z = np.random.default_rng(0).normal(size=(400, 6)) @ (np.eye(6) + 0.1)
    z /= np.sqrt((z**2).mean(axis=0))
    ours, (theirs, intensity) = ledoit_wolf(torch.tensor(z)), reference_ledoit_wolf(z, assume_centered=True)
    # Theirs also counts the sampling error of the variances, which are not shrunk here.
    assert 0.02 < 1 - ours[0, 1] / (z.T @ z / 400)[0, 1] < intensity
    np.testing.assert_allclose(ours, theirs, atol=0.01)


def test_a_large_table_and_validation_rows_give_their_errors(observed, tmp_path):
    others = em.read(make_runs(2500, 1, 0.05), "a:c", ["y", "z"])
    emulator = fit_runs(make_runs(5100, noise=0.05), "mlp", validation=others)
    emulator.save(tmp_path / "large.safetensors")
    before, after = (
        em.history_match(one, observed, 3000) for one in (emulator, em.load(tmp_path / "large.safetensors"))
    )
    xr.testing.assert_identical(before, after)
    assert len(emulator.held_out.members) == 2000 and "validation rows" in before.attrs["held_out"]


@pytest.mark.parametrize(("name", "most_left"), [("jules", (0.085, 0.085)), ("cam6", (0.25, 0.26))])
def test_real_held_out_runs_are_kept_and_most_of_the_space_goes(real_data, name, most_left):
    """The limits are a quarter, and 0.6, of what AutoEmulate's GP leaves at the cutoff that loses 5 %."""
    if name == "jules":
        options = {"space": real_data / "jules/parameters.csv", "where": "level1a == 1"}
        data = em.read(real_data / "jules/ensemble.csv", outputs=["npp:c4PftFrac", "*_anom"], **options)
    else:
        x, y = (pd.read_csv(real_data / f"cam6/{side}.csv") for side in ("inputs", "outputs"))
        data = em.read(x.join(y), list(x), list(y))
    held = np.arange(len(data)) % 5 == 0
    emulator, test = em.fit(data.take(~held)), data.take(held)
    assert emulator.choice.model == "deep_ensemble" and 0.91 <= em.holdout(emulator, test)["coverage"].mean() <= 0.985
    candidates = np.random.default_rng(0).uniform(*emulator.data.extent, (2000, len(data.inputs)))
    for noise, most in zip((0.1, 0.3), most_left, strict=True):
        lost, left = twins(emulator, test.x, test.y, noise * data.y.std(axis=0), candidates, repeats=10)
        assert lost <= 0.07 and left <= most
