import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.common import fit_runs
from helpers.manual import commands
from helpers.page import Page

import emulators as em
from emulators.cli import main
from emulators.data.selection import part_of
from emulators.report import importance
from emulators.report.importance import dispute_rows, importance_sentences
from emulators.report.importance_plots import views

CHROMIUM = shutil.which("chromium")
NASTY = ["</script><img src=x onerror=alert(1)>", r"_$\frac{$", "{{ 7*7 }}<!--"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def breeze(names=("a", "b", "c"), places=("land", "sea")):
    """Synthetic. The first input gives way to the second with time and height, and nothing varies at the start."""
    a, b, c = (xr.DataArray(column, dims="member") for column in np.random.default_rng(0).random((3, 40)))
    step, level = xr.DataArray(np.arange(4), dims="time"), xr.DataArray([1, 2], dims="level")
    wind = xr.concat([(4 - step) * a + step * level * b, 0 * step * level + b + 0.3 * a], "place") * (step > 0)
    coords = {"place": list(places), "level": level, "time": pd.date_range("2015-03-20", periods=4, freq="6h")}
    outputs = {"wind": wind.transpose("member", "place", "level", "time"), "total": 3 * a + b, "flat": 0 * a}
    return xr.Dataset(dict(zip(names, (a, b, c), strict=True)) | outputs, coords)


@pytest.fixture(scope="module")
def result():
    data = em.read(breeze(NASTY, (NASTY[0], "sea")), NASTY, ["wind", "total", "flat"])
    return em.importance(data, ["lasso", "gp"], permutation=True, samples=256)


def sentences(results):
    return list(importance_sentences({"importance": results}))


def test_sentences(result):
    words = " ".join(sentences([result]))
    assert f"What matters most for total is {NASTY[0]} (9" in words and f"At sea: {NASTY[1]} (9" in words
    assert f"under 5 % of each output on average: {NASTY[2]}." in words
    assert (
        "so not ranked: flat, 4 values of wind (at 2015-03-20 00:00)." in words
        and "methods that fit well agree" in words
    )


def test_a_file_of_an_earlier_release_gives_the_same_page(result):
    """Its estimators lie along `method`."""
    em.write_report("new.html", result)
    em.write_report("old.html", result.rename(estimator="method"))
    assert Path("old.html").read_text() == Path("new.html").read_text()


def test_only_methods_that_fit_can_dispute(result):
    result = result.copy(deep=True)
    result["total"][1] = [0.1, 0.9, 0]
    assert [row["camps"] for row in dispute_rows(views(result))] == [f"{NASTY[0]} (LASSO); {NASTY[1]} (GP)"]
    assert "disagree on the leading input for 1 of 13 values" in " ".join(sentences([result]))
    result["total.r2"][1] = 0.2
    assert not dispute_rows(views(result))


def test_the_shares_of_a_poor_fit_are_doubted_where_they_are_given(result):
    result = result.copy(deep=True)
    result["total.r2"][:] = 0.1
    assert sentences([result])[0].endswith("Distrust that, as its best held-out R² is only 0.10.")
    assert "from 0.10 for LASSO down to 0.10 for GP" in " ".join(sentences([result.drop_dims("place")]))


def test_many_scalars_are_stored_as_one_field(monkeypatch, capsys):
    monkeypatch.setattr("emulators.workflows.importance.MOST_APART", 2)
    names = ["total", "flat", "b (m/s)"]
    runs = breeze()[["a", "b", "c", *names[:2]]].to_dataframe().assign(**{names[2]: lambda frame: frame.b})
    runs.to_csv("runs.csv")
    words = ["data.path=runs.csv", "data.inputs=[a,b,c]", "data.outputs=[total,flat,'b (*']", "methods=[svm]"]
    main(["importance", *words, "out=out"])
    assert "The analysis used 40 runs" in capsys.readouterr().out
    stored, whole = xr.load_dataset("out/importance.nc"), em.importance(em.read(runs, list("abc"), names), "svm")
    assert len(stored) * 3 == len(whole)
    for name in names:
        for end in ("", ".r2", ".weight", ".constant"):
            np.testing.assert_allclose(stored[f"scalars{end}"].sel(scalar=name), whole[name + end], atol=1e-9)


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_the_explorer_in_a_browser(result):
    playwright = pytest.importorskip("playwright.sync_api")
    em.write_report("report.html", result)
    events = []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=CHROMIUM).new_context(offline=True).new_page()
        page.on("pageerror", events.append)
        page.on("request", lambda request: events.append(request.url))
        page.goto(address := Path("report.html").resolve().as_uri())

        def pick(**labels):
            for name, label in labels.items():
                page.get_by_label(name, exact=True).select_option(label=label)

        def rows(name):
            return [row.locator("td").all_text_contents() for row in page.locator(f".{name} tr").all()[1:]]

        def check(wanted):
            shown = {row[0]: float(row[1].rstrip("\xa0%")) / 100 for row in rows("ranking")}
            assert shown == pytest.approx(wanted.to_series().to_dict(), abs=0.01)

        check(result["total.consensus"])
        pick(variable="wind", place=NASTY[0], level="2", time="2015-03-20 18:00", estimator="LASSO")
        cell = result.isel(place=0, level=1, time=3)
        check(cell["wind"][0])
        assert [float(row[3]) for row in rows("estimators")] == pytest.approx(cell["wind.mae"].values, rel=0.05)
        assert len(rows("pairs")) == page.locator("svg .line").count() == 3
        pick(place="sea", estimator="GP")
        check(result["wind"].isel(place=1, level=1, time=3, estimator=1))
        page.locator(".explorer svg").click(position={"x": 50, "y": 100})
        assert page.get_by_label("time", exact=True).input_value() == "0"
        assert "the same in every run" in page.locator(".panel").text_content()
        assert page.locator("img[onerror]").count() == 0 and page.locator("script").count() == 2
    assert [event for event in events if not str(event).startswith("data:")] == [address]
    assert [alt.removeprefix("wind: ") for alt in Page(Path("report.html")).images[1:]] == [
        *("importance through time", "each method through time", "each method through time", "scores through time"),
        *("importance by level", "scores by level", "Interaction matrices"),
    ]


def test_the_explorer_stays_within_its_limit(result):
    large = result.isel(time=np.arange(20_000) % 4).assign_coords(time=np.arange(20_000))
    found = importance.explorer(views(large))
    assert found["cuts"] == ["the interactions of wind", "part of wind along time"]
    assert len(json.dumps(found["data"])) < 1.4 * importance.MOST_BYTES
    assert found["data"]["views"][1]["dims"][2]["labels"][:2] == ["0", "2"]


def test_pages_of_permutations_noise_and_constants(runs):
    runs = runs.assign(noise=np.random.default_rng(0).normal(size=60), flat=1.0)
    summary = em.write_report("a.html", em.permutation_importance(fit_runs(runs, "bayesian_ridge", ["z"])))
    assert summary[0].startswith("What matters most for z is b")
    data = em.read(runs, ["a", "b", "c"], ["noise", "flat"])
    assert "cannot be ranked" in em.write_report("b.html", em.importance(part_of(data, "noise"), "lasso"))[0]
    flat = part_of(data, "flat")
    summary = em.write_report("c.html", em.importance(flat, "lasso"), em.convergence(flat, "lasso"))
    assert summary[0] == "The same in every run, and so not ranked: flat."


def test_selecting_keeps_values_and_masks():
    runs = breeze()
    runs["wind"][:, 1, 0, 2] = np.nan
    data = em.read(runs, ["a", "b"], ["total", "wind"])
    part = part_of(data, ["wind", "total"], {"place": "sea", "level": {"last": 1}, "time": {"first": "2015-03-20T06"}})
    np.testing.assert_array_equal(part.y, np.c_[runs["wind"][:, 1, 0, [1, 3]], runs["total"]])
    for labels, message in [({"levl": 1}, "Did you mean 'level'"), ({"level": 0}, "no level 0. Choose from: 1, 2")]:
        with pytest.raises(em.EmulatorError, match=message):
            part_of(data, None, labels)


def test_the_documented_command(runs, capsys):
    runs.to_csv("runs.csv", index=False)
    main([*commands("docs/sea-breeze.md")[0], "samples=128"])
    assert "enough" in capsys.readouterr().out
    out = Path("results/importance")
    stored, table = xr.load_dataset(out / "importance.nc"), pd.read_csv(out / "importance.csv", index_col=[0, 1])
    np.testing.assert_allclose(table.loc["z", "gp"], stored["z"].sel(estimator="gp"))
    assert table.loc["y", "rank"].to_dict() == {"a": 1, "b": 2, "c": 3}
    assert list(pd.read_csv(out / "importance_scores.csv"))[:3] == ["output", "estimator", "r2"]
    assert (
        len(pd.read_csv(out / "convergence_scores.csv"))
        == 2 * 2 * xr.load_dataset(out / "convergence.nc").sizes["runs"]
    )
    assert "y: importance by ensemble size" in Page(out / "report.html").images


def test_awkward_names_and_mixed_outputs_reach_the_files(monkeypatch):
    runs = breeze(("=1+1", "rank", "c"))
    runs.drop_vars(["total", "flat", "=1+1"]).assign_coords(member=np.arange(40)).to_netcdf("fields.nc")
    pd.DataFrame({"member": range(40), "=1+1": runs["=1+1"], "GPP (g/m2)": runs["total"]}).to_csv(
        "more.csv", index=False
    )
    words = ["data.path=[fields.nc,more.csv]", "data.inputs=['=1+1',rank]", "data.outputs=[wind,'GPP*']"]
    main(["importance", *words, "methods=lasso", "select={place:land,time:'2015-03-20 06'}", "out=out"])
    assert xr.load_dataset("out/importance.nc")["GPP (g_m2)"].attrs["output"] == "GPP (g/m2)"
    table = pd.read_csv("out/importance.csv", keep_default_na=False, dtype=str)
    assert table.iloc[[0, -1], :5].values.tolist() == [
        ["GPP (g/m2)", "", "", "", "'=1+1"],
        ["wind", "land", "2", "2015-03-20 06:00", "rank"],
    ]
    monkeypatch.setenv("EMULATORS_DATA", "nowhere")
    for words, message in [
        ([], "Give the runs"),
        (["study=sea_breeze"], "Point EMULATORS_DATA"),
        (["ampsit=x.json", "data.inputs=[a]"], "does not go with"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main(["importance", *words])


def test_an_ampsit_config_with_the_published_zip(real_data):
    names = ["DLEAF", "HVT", "Z0MVT", "RHOL_NIR", "CWPVT", "LAI_MAR"]
    config = {"parameter_names": names, "variables": ["V_MEAN"], "regions": ["water"], "verticalmax": 1}
    Path("config.json").write_text(json.dumps(config | {"totaltimesteps": 12}))
    zipped = real_data / "sea_breeze/raw/data.zip"
    main(["importance", "ampsit=config.json", f"data.path={zipped}", "methods=[svm]", "select={step:12}", "out=out"])
    assert pd.read_csv("out/importance.csv").sort_values("rank")["input"][:2].tolist() == ["RHOL_NIR", "LAI_MAR"]


@pytest.mark.long
def test_the_sea_breeze_study_gives_the_published_findings(real_data, monkeypatch):
    monkeypatch.setenv("EMULATORS_DATA", str(real_data))
    main(["train", "study=sea_breeze"])
    result = xr.load_dataset("results/sea_breeze/importance.nc")
    for name in ("v", "theta"):
        assert (result[f"{name}.constant"] == (result["step"] == 1)).all() and not result[name].sel(step=1).any()
    assert "20 values of v (at step 1)" in Page(Path("results/sea_breeze/report.html")).text
    lowest = result.sel(level=1, step=slice(2, None))
    for shares in (lowest["v.consensus"], *lowest["v"]):
        land, water = shares.sel(region="land"), shares.sel(region="water").mean("step").to_series()
        leads = land.idxmax("input").to_series()
        assert leads.value_counts().index[:2].tolist() == ["RHOL_NIR", "Z0MVT"]
        turns = leads[leads.isin(["RHOL_NIR", "Z0MVT"])]
        assert (turns != turns.shift()).sum() >= 5
        assert water.nlargest(2).index.tolist() == ["RHOL_NIR", "LAI_MAR"] and water["Z0MVT"] < 0.1
        assert (shares.idxmax("input") != "DLEAF").all() and shares.sel(input="DLEAF").mean() < 0.1
    assert lowest["v.consensus"].mean(["region", "step"]).idxmin("input") == "DLEAF"
