"""Programs in C, C++ and Fortran, built once on the exported runtime."""

import io
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers.common import ROOT, fit_runs, inside, make_runs
from helpers.manual import blocks
from helpers.maps import fit_maps, make_maps

import emulators as em
from emulators.emulator import RangeWatch
from emulators.export import native
from emulators.export.checking import expected
from emulators.export.native import write_weights
from emulators.simulators.scenarios import FLUXES, STOCKS

HERE = ROOT / "tests"
STRICT = "-Wall -Wextra -pedantic -Werror"
LIBRARIES = ("-lemulators_fortran", "-lemulators", "-lm")


def run(*command, **environment):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def table(text):
    return pd.read_csv(io.StringIO(text))


def documented(language):
    return blocks("docs/coupling.md", language)[0]


def need(*tools):
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        pytest.skip(f"needs {', '.join(missing)}")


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
    run("cmake", "-S", HERE / "native", "-B", out / "build", f"-DEXPORT={out / 'export'}", *options, FC="gfortran")
    run("cmake", "--build", out / "build")
    return out


def example(built, name, *arguments, **environment):
    return run(built / "build/examples" / name, built / "export" / native.WEIGHTS, *arguments, **environment)


def predicted(built, rows):
    forest = em.load(built / "forest.safetensors", "cpu")
    return (pd.DataFrame(one, rows.index, forest.outputs) for one in expected(forest, rows[forest.inputs].to_numpy()))


def test_the_time_loop_agrees_with_python_on_any_number_of_threads(built):
    drivers = pd.read_csv(built / "drivers.csv")
    drivers = pd.concat([drivers.assign(cell=drivers.cell + 8 * i, temp=drivers.temp + i / 9) for i in range(4)])
    drivers.to_csv(built / "more.csv", index=False)
    one, several = (example(built, "time_loop", built / "more.csv", OMP_NUM_THREADS=count) for count in "13")
    assert one == several
    mean, sd = (part.groupby("year").mean() for part in predicted(built, drivers.set_index("year")))
    wanted = np.column_stack([mean.index, mean.NPP, sd.NPP, (mean.NPP - mean.Rh).cumsum()])
    np.testing.assert_allclose(table(one).iloc[:, :4], wanted, rtol=1e-9, atol=1e-12)


def test_the_land_use_loop_resets_the_time_since_disturbance(built):
    summary = table(example(built, "land_use", built / "drivers.csv", built / "outlooks.csv"))
    assert summary.year.tolist() == list(range(2020, 2101, 5)) and summary.stands_cut.sum() > 0
    outlooks = pd.read_csv(built / "outlooks.csv")
    best = outlooks.loc[outlooks.groupby(["cell", "year"]).value.idxmax()]
    remembered = best.cut.where(best.cut == best.year, best.last_cut).groupby(best.cell).shift()
    assert (remembered == best.last_cut)[best.year > 2020].all()

    # The first cell in 2020, if it is cut in 2050. After 2100 the last ten years repeat.
    years = np.arange(2021, 2121)
    rows = pd.read_csv(built / "drivers.csv").query("cell == 0").set_index("year")
    first = rows.iloc[0]
    rows = rows.loc[np.where(years > 2100, 2091 + (years - 2091) % 10, years)].set_axis(years)
    before = [f"{name.lower()}_init" for name in STOCKS]
    rows[before], rows["time_since_disturbance"] = first[before].to_numpy(), first.time_since_disturbance + years - 2015
    stocks = next(predicted(built, rows)).loc[2049, list(STOCKS)]
    rows.loc[2051:, before], rows.loc[2051:, "time_since_disturbance"] = stocks.to_numpy(), np.arange(1, 71)
    found, names = outlooks.query("year == 2020 and cell == 0 and cut == 2050").iloc[0], [*STOCKS, *FLUXES]
    np.testing.assert_allclose(found[names], next(predicted(built, rows)).mean()[names], rtol=1e-9)
    assert found.timber == pytest.approx(stocks.VegC, rel=1e-9)


@pytest.mark.parametrize("name", ["time_loop", "land_use"])
def test_drivers_in_another_order_are_refused(built, name, tmp_path):
    pd.read_csv(built / "drivers.csv").sort_values(["year", "cell"]).to_csv(tmp_path / "by year.csv", index=False)
    with pytest.raises(AssertionError, match="The drivers must come cell by cell"):
        example(built, name, tmp_path / "by year.csv", tmp_path / "outlooks.csv")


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
    run(compiler, file, f"-I{built / 'export'}", f"-I{made / 'modules'}", f"-L{made}", *LIBRARIES)
    found = np.array(run("./a.out").split()[:4], dtype=float)
    np.testing.assert_allclose(found, expected(emulator, np.full((1, 3), 0.5)).ravel(), rtol=1e-5)


def test_the_manuals_fortran_builds_where_integers_and_reals_have_64_bits(tmp_path):
    need("gfortran")
    (tmp_path / "a.f90").write_text(documented("fortran"))
    flags = ["-std=f2008", "-fdefault-integer-8", "-fdefault-real-8", "-fsyntax-only", f"-J{tmp_path}"]
    assert run("gfortran", *flags, native.RUNTIME / "emulators.f90", tmp_path / "a.f90") == ""


@pytest.mark.long
def test_the_manuals_commands_run_and_the_forests_stay_plausible(tmp_path, monkeypatch):
    need("cmake", "cc", "c++", "gfortran")
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    run("sh", "-ec", documented("sh"), PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    outlooks, drivers = (pd.read_csv(f"results/coupling/{name}.csv") for name in ("outlooks", "drivers"))
    assert outlooks.VegC.max() < 2 * drivers.vegc_init.max()
    century = outlooks.query("year == 2020").pivot(index="cell", columns="cut", values="VegC")
    assert (century[2050] < century[0]).all()
