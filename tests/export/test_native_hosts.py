"""Programs in C, C++, Fortran and Java, built once on the exported runtime."""

import io
import os
import runpy
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers.common import ROOT, fit_runs, inside, make_runs
from helpers.manual import blocks
from helpers.maps import fit_maps, make_maps
from helpers.programs import JNA, cmake, java, need, run

import emulators as em
from emulators.emulator import RangeWatch
from emulators.export import native
from emulators.export.checking import expected
from emulators.export.native import write_weights
from emulators.simulators.scenarios import STOCKS

HERE = ROOT / "tests"
STRICT = "-Wall -Wextra -pedantic -Werror"
LIBRARIES = ("-lemulators_fortran", "-lemulators", "-lm")


def table(text):
    return pd.read_csv(io.StringIO(text))


def documented(language):
    return blocks("docs/coupling.md", language)[0]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The steps of docs/coupling.md, with a brief training. The host asks for fast maths, and traps."""
    need("cmake", "cc", "c++", "gfortran")
    out = tmp_path_factory.mktemp("coupled examples")
    runpy.run_path(ROOT / "examples/coupling/prepare.py")["prepare"](out, cells=8, steps=100, width=16, depth=2)
    assert em.export_emulator(em.load(out / "forest.safetensors"), out / "export", "native").checked
    flags = {
        "C": f"{STRICT} -ffast-math",
        "CXX": STRICT,
        "Fortran": f"{STRICT} -Wno-compare-reals -std=f2008 -fcheck=all -ffpe-trap=invalid,zero,overflow",
    }
    options = [f"-DCMAKE_{language}_FLAGS={text}" for language, text in flags.items()]
    cmake(HERE / "native", out / "build", f"-DEXPORT={out / 'export'}", *options)
    return out


def example(built, name, *arguments, **environment):
    return run(built / "build/examples" / name, built / "export" / native.WEIGHTS, *arguments, **environment)


def rolled(built, rows, initial=None):
    """Python's rollout of these rows of drivers, by cell and year."""
    forest, before = em.load(built / "forest.safetensors", "cpu"), {f"previous({name})": name for name in STOCKS}
    if initial is None:
        initial = rows.groupby("cell")[list(before)].first().rename(columns=before).reset_index()
    with warnings.catch_warnings(action="ignore", category=em.EmulatorWarning):
        mean = em.rollout(forest, rows.drop(columns=list(before)), initial=initial, exact=True).mean
    return mean.to_dataframe()


def test_the_time_loop_equals_pythons_rollout_on_any_number_of_threads_and_conserves_carbon(built):
    drivers = pd.read_csv(built / "drivers.csv")
    drivers = pd.concat([drivers.assign(cell=drivers.cell + 8 * i, temp=drivers.temp + i / 9) for i in range(4)])
    drivers.to_csv(built / "more.csv", index=False)
    one, several = (example(built, "time_loop", built / "more.csv", OMP_NUM_THREADS=count) for count in "13")
    assert one == several
    wanted = rolled(built, drivers).groupby("year")[["VegC", "SoilC", "NPP"]].mean().reset_index()
    np.testing.assert_allclose(table(one)[wanted.columns], wanted, rtol=1e-9)
    assert table(one).imbalance.max() < 1e-9


def test_4d_var_recovers_the_initial_soil_carbon(built):
    found = table(example(built, "four_d_var", built / "drivers.csv"))
    np.testing.assert_allclose(found.truth, pd.read_csv(built / "drivers.csv").query("year == 2015")["previous(SoilC)"])
    miss, first_miss = found.analysis - found.truth, found.background - found.truth
    assert (miss / first_miss).abs().median() < 0.02
    # The observations have no noise, so all that remains is the pull of the background, whose sd is 5.
    np.testing.assert_allclose(miss, first_miss * (found.analysis_sd / 5) ** 2, rtol=0.1)


def land_use(built, drivers, out):
    sources = [built / "export/Emulator.java", ROOT / "examples/java/LandUse.java"]
    paths = built / "export" / native.WEIGHTS, drivers, out / "outlooks.csv"
    return table(java(sources, built / "build/examples/emulators", out, *paths))


def test_the_land_use_model_in_java_fells_stands_and_steps_them_as_python_does(built, tmp_path):
    summary = land_use(built, built / "drivers.csv", tmp_path).set_index("year")
    outlooks = pd.read_csv(tmp_path / "outlooks.csv")
    best = outlooks.loc[outlooks.groupby(["cell", "year"]).value.idxmax()]
    assert summary.stands_cut.to_dict() == (best.cut == best.year).groupby(best.year).sum().to_dict()
    assert summary.index.tolist() == list(range(2020, 2101, 5)) and summary.stands_cut.sum() > 0

    # The first cell in 2020, if it is cut in 2050. After 2100 the last ten years repeat.
    years, rows = np.arange(2015, 2121), pd.read_csv(built / "drivers.csv").query("cell == 0").set_index("year")
    rows = rows.loc[np.where(years > 2100, 2091 + (years - 2091) % 10, years)].reset_index().assign(year=years)
    standing = rolled(built, rows.query("year <= 2050"))
    last = standing.iloc[-1]
    cleared = {"VegC": 0, "LitterC": last.LitterC + 0.4 * last.VegC, "SoilC": last.SoilC}
    century = pd.concat([standing, rolled(built, rows.query("year > 2050"), cleared)]).query("year > 2020")
    found = outlooks.query("year == 2020 and cell == 0 and cut == 2050").iloc[0]
    np.testing.assert_allclose([found.timber, found.VegC], [0.6 * last.VegC, century.VegC.mean()], rtol=1e-9)


def test_drivers_in_another_order_are_refused(built, tmp_path):
    pd.read_csv(built / "drivers.csv").sort_values(["year", "cell"]).to_csv(tmp_path / "by year.csv", index=False)
    with pytest.raises(AssertionError, match="The drivers must come cell by cell"):
        example(built, "time_loop", tmp_path / "by year.csv")
    with pytest.raises(AssertionError, match="The drivers must come cell by cell"):
        land_use(built, tmp_path / "by year.csv", tmp_path)


def test_the_same_host_runs_a_retrained_emulator_and_flags_what_python_counts(built, tmp_path):
    assert "input prec [mm/yr], from " in example(built, "host")
    runs = make_runs(30, noise=0.02).rename(columns={"b": 'CO₂ "%s"'})
    space = {"a": (-1, 2), 'CO₂ "%s"': (0, 1), "c": {"lower": 1e-6, "upper": 1, "scale": "log"}}
    emulator = fit_runs(runs, "gp", inputs=space, space=space)
    write_weights(emulator, path := tmp_path / "retrained é.weights")
    watch, x = RangeWatch(emulator), np.tile(inside(1).to_numpy(), (14, 1))
    for i, (low, high) in enumerate(zip(watch.low.numpy(), watch.high.numpy(), strict=True)):
        x[4 * i : 4 * i + 4, i] = low, high, low - 1e-9, high + 1e-9
    x[-2:, 2] = np.nan, 0
    np.savetxt(tmp_path / "rows.csv", x[:, ::-1], delimiter=",", header=",".join(emulator.inputs[::-1]), comments="")
    found = table(run(built / "build/examples/host", path, tmp_path / "rows.csv"))
    assert found.pop("flags").tolist() == [0, 0, 1, 1] * 3 + [2, 3]
    with pytest.warns(em.EmulatorWarning, match="extrapolates in 6 rows"):
        wanted = emulator.predict(x[:-2]).to_frame()
    np.testing.assert_allclose(found[wanted.columns][:-2], wanted, atol=1e-9)
    assert found[-2:].isna().all(axis=None)


def test_the_fortran_module_takes_any_layout_and_rebuilds_a_map(built, tmp_path):
    emulator = fit_maps(make_maps(20, noise=0.01), ("total", "heat"), components=3)
    write_weights(emulator, tmp_path / "maps.weights")
    run(built / "build/interface", tmp_path / "maps.weights", tmp_path / "map")
    mean = emulator.predict(np.array([[0.4, 0.6, 0.5]])).mean
    np.testing.assert_allclose(np.fromfile(tmp_path / "map"), np.append(mean.heat.fillna(-999), mean.total), atol=1e-9)


@pytest.mark.parametrize(("language", "compiler", "file"), [("fortran", "gfortran", "a.f90"), ("c", "cc", "a.c")])
def test_the_manuals_programs_run(language, compiler, file, built, emulator, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(file).write_text(documented(language))
    write_weights(emulator, Path(native.WEIGHTS))
    made = built / "build/examples/emulators"
    run(compiler, file, f"-I{built / 'export'}", f"-I{made / 'modules'}", f"-L{made}", "-static", *LIBRARIES)
    found = np.array(run("./a.out").split()[:4], dtype=float)
    np.testing.assert_allclose(found, expected(emulator, np.full((1, 3), 0.5)).ravel(), rtol=1e-5)


def test_the_manuals_fortran_builds_where_integers_and_reals_have_64_bits(tmp_path):
    need("gfortran")
    (tmp_path / "a.f90").write_text(documented("fortran"))
    flags = ["-std=f2008", "-fdefault-integer-8", "-fdefault-real-8", "-fsyntax-only", f"-J{tmp_path}"]
    assert run("gfortran", *flags, native.RUNTIME / "emulators.f90", tmp_path / "a.f90") == ""


@pytest.mark.long
def test_the_manuals_commands_run_and_the_forests_stay_plausible(tmp_path, monkeypatch):
    need("cmake", "cc", "c++", "gfortran", "javac", JNA)
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    commands = documented("sh") + blocks("examples/java/README.md", "sh")[0]
    run("sh", "-ec", commands, PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    outlooks, drivers = (pd.read_csv(f"results/coupling/{name}.csv") for name in ("outlooks", "drivers"))
    assert outlooks.VegC.max() < 2 * drivers["previous(VegC)"].max()
    century = outlooks.query("year == 2020").pivot(index="cell", columns="cut", values="VegC")
    assert (century[2050] < century[0]).all()
