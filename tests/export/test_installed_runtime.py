"""The native runtime as hosts are built: installed, twice in one host, and under Java and R."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.common import QUICK, ROOT, fit_runs, inside, make_runs
from helpers.manual import blocks
from helpers.maps import fit_maps, make_maps
from helpers.pools import STATE, as_grid, pool_runs
from helpers.programs import cmake, java, need, run
from helpers.schemes import scheme_runs

import emulators as em
from emulators.export import native
from emulators.export.checking import expected
from emulators.export.manifest import fingerprint

HERE = ROOT / "tests/native"
PROJECT = "cmake_minimum_required(VERSION 3.16)\nproject(host C Fortran)\n"
FILES = {"c": "main.c", "fortran": "main.f90"}


def export(emulator, folder):
    folder.mkdir(parents=True)
    native.write(emulator, folder)
    return folder


def host(folder, lines):
    """A CMake project that has the manual's C and Fortran programs."""
    folder.mkdir(exist_ok=True)
    for language, file in FILES.items():
        (folder / file).write_text(blocks("docs/coupling.md", language)[0])
    (folder / "CMakeLists.txt").write_text(PROJECT + lines)
    return folder


def assert_predicts(emulator, printed):
    found = np.array(re.findall(r"-?\d+\.\d+(?:[eE][-+]\d+)?", printed)[:4], dtype=float)
    np.testing.assert_allclose(found, expected(emulator, np.full((1, 3), 0.5)).ravel(), rtol=1e-5)


@pytest.fixture(scope="module")
def prefix(emulator, tmp_path_factory):
    """An installation that has been moved, and whose export and build are gone."""
    need("cmake", "cc", "gfortran")
    out = tmp_path_factory.mktemp("installed")
    cmake(export(emulator, out / "work/export"), out / "work/build", "-DCMAKE_INSTALL_LIBDIR=lib")
    run("cmake", "--install", out / "work/build", "--prefix", out / "first")
    shutil.rmtree(out / "work")
    return (out / "first").rename(out / "moved prefix")


@pytest.fixture
def here(emulator, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    native.write_weights(emulator, Path(native.WEIGHTS))
    return tmp_path


def test_find_package_gives_static_and_shared_libraries(prefix, emulator, here):
    targets = {f"{language}{kind}": file for language, file in FILES.items() for kind in ("", "_shared")}
    lines = f"find_package(emulators {native.FORMAT} EXACT REQUIRED COMPONENTS {' '.join(targets)})\n" * 2
    for target, file in targets.items():
        lines += f"add_executable(use_{target} {file})\ntarget_link_libraries(use_{target} emulators::{target})\n"
    cmake(host(here, lines), "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    for target in targets:
        assert_predicts(emulator, run(f"build/use_{target}"))
        assert (b"libemulators" in Path(f"build/use_{target}").read_bytes()) == target.endswith("shared")

    host(here, "find_package(emulators REQUIRED COMPONENTS cobol)")
    with pytest.raises(AssertionError, match=r"There is no emulators::cobol"):
        cmake(here, "build")


@pytest.mark.parametrize("static", [[], ["-static"]], ids=["shared", "static"])
@pytest.mark.parametrize(("compiler", "language"), [("cc", "c"), ("gfortran", "fortran")])
def test_pkg_config(compiler, language, static, prefix, emulator, here):
    need("pkg-config")
    package = {"c": "emulators", "fortran": "emulators-fortran"}[language]
    flags = run("pkg-config", "--cflags", "--libs", package, PKG_CONFIG_PATH=prefix / "lib/pkgconfig")
    run(compiler, host(here, "") / FILES[language], *static, *shlex.split(flags))
    assert_predicts(emulator, run("./a.out", LD_LIBRARY_PATH="" if static else prefix / "lib"))


TWO = """#include <stdio.h>
#include "emulators.h"
void both(void) {
    emulator *models[2];
    double x[3] = {0.5, 0.5, 0.5}, mean[2], sd[2];
    if (emulator_load("forest/emulator.weights", models) || emulator_load("crops/emulator.weights", models + 1)) return;
    for (int i = 0; i < 2; i++)
        if (!emulator_predict(models[i], 1, 3, x, 2, mean, sd, NULL))
            printf("%.9f %.9f %.9f %.9f\\n", mean[0], mean[1], sd[0], sd[1]);
}
"""


def test_a_host_with_two_emulators_exports_its_own_targets(emulator, here):
    need("cmake", "cc", "gfortran")
    crops = fit_runs(make_runs(30, seed=3), "bayesian_ridge")
    export(emulator, here / "forest"), export(crops, here / "crops")
    Path("land.c").write_text(TWO)
    Path("land-config.cmake").write_text(blocks("docs/building.md", "cmake")[-1])
    lines = blocks("docs/building.md", "cmake")[-2] + "export(EXPORT land-targets FILE in-tree.cmake)\n"
    cmake(host(here, lines), "build")
    run("cmake", "--install", "build", "--prefix", "prefix")
    shutil.rmtree("build")
    assert not list(Path("prefix").rglob("*.so"))

    lines = "find_package(land REQUIRED)\nadd_executable(two two.c)\ntarget_link_libraries(two land::land)\n"
    user = host(here / "user", lines + "add_executable(one main.f90)\ntarget_link_libraries(one emulators::fortran)")
    (user / "two.c").write_text("void both(void);\nint main(void) { both(); }\n")
    cmake(user, "user/build", f"-DCMAKE_PREFIX_PATH={here / 'prefix'}")
    for own, line in zip((emulator, crops), run("user/build/two").splitlines(), strict=True):
        assert_predicts(own, line)
    assert_predicts(emulator, run("user/build/one"))


def test_an_export_uses_an_installed_runtime_unless_that_is_too_old(prefix, emulator, here):
    lines = "find_package(emulators REQUIRED)\nadd_subdirectory(export emulators)\nadd_executable(one main.f90)\n"
    export(emulator, here / "export")
    cmake(host(here, lines + "target_link_libraries(one emulators::fortran)"), "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    assert_predicts(emulator, run("build/one"))
    later = Path("export/CMakeLists.txt")
    later.write_text(later.read_text().replace(f"VERSION {native.FORMAT} ", f"VERSION {native.FORMAT + 1} "))
    with pytest.raises(AssertionError, match="already has an older emulators runtime"):
        cmake(here, "build")


def test_the_manuals_java_runs(prefix, emulator, here):
    Path("Example.java").write_text(blocks("docs/bindings.md", "java")[0])
    assert_predicts(
        emulator, java([prefix / "share/emulators/Emulator.java", here / "Example.java"], prefix / "lib", here)
    )


def test_the_manuals_r_runs(prefix, emulator, here):
    need("Rscript")
    Path("runtime").symlink_to(prefix)
    Path("example.R").write_text(blocks("docs/bindings.md", "r")[0])
    assert_predicts(emulator, run("Rscript", "--vanilla", "example.R"))


def products(emulator, x, dx, dmean):
    """J dx and J' dmean, by autograd."""
    functional, x = torch.autograd.functional, torch.tensor(x)
    pairs = (functional.jvp, dx), (functional.vjp, dmean)
    return [
        product(lambda rows: emulator.moments(rows)[0], x, torch.tensor(seed))[1].numpy() for product, seed in pairs
    ]


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """A folder of weights and tables for the bindings' programs, and what Python makes of them."""
    folder, rng = tmp_path_factory.mktemp("bindings"), np.random.default_rng(0)

    def saved(name, values, columns=None):
        pd.DataFrame(values, columns=columns).to_csv(folder / f"{name}.csv", index=False, na_rep="NaN")
        return np.array(values, float)

    maps = fit_maps(make_maps(20, noise=0.01), ("total", "heat"), components=3)
    x = saved("x", inside(53) * 0.6 + 0.2)
    mean, sd = expected(maps, x)
    dx, dmean = saved("dx", rng.normal(size=x.shape), maps.inputs), saved("dmean", rng.normal(size=mean.shape))
    saved("bad", [[0.5, 0.5, 0.5], [0.5, 9, 0.5], [0.5, 0.5, np.nan]], maps.inputs)
    wanted = {"mean": mean, "sd": sd, "map": maps.predict(x[:1]).mean["heat"].fillna(0), "no_rows": 0}
    wanted |= dict(zip(("jvp", "vjp"), products(maps, x, dx, dmean), strict=True))
    wanted |= {"flags": [0, 1, 2], "input_flags": [[0, 0, 0], [0, 1, 0], [0, 0, 2]]}

    runs = scheme_runs().rename(columns={"a": 'CO₂ "%s"'})
    schemes = em.fit(em.read(runs, list(runs)[:3], ["y"]), "cart")
    wanted["category"] = schemes.predict(dict(zip(runs, [[0.5], ["jarvis"], [0.2]], strict=False))).mean["y"]

    table = pool_runs(noise=0.02)
    pools = em.fit(as_grid(table), "mlp", state=STATE[::-1], lags={"rain": 2}, **QUICK["mlp"])
    own = [pools.inputs.index(f"previous({name})") for name in pools.state]
    others = [i for i in range(len(pools.inputs)) if i not in own]
    names, states = [pools.inputs[i] for i in others], pools.positions(pools.state)
    low, high = pools.typical_runs.extent
    x, dx = low + (high - low) * rng.uniform(0.3, 0.7, (5, len(low))), rng.normal(size=(5, len(low)))
    state, forcing = saved("state", x[:, own], pools.state), saved("forcing", x[:, others], names)
    saved("dstate", dx[:, own], pools.state), saved("dforcing", dx[:, others], names)
    seeds = saved("dfluxes", rng.normal(size=(5, 3)), pools.outputs)
    seeds[:, states] += dx[:, own]
    (dmean, gradient), (mean, sd) = products(pools, x, dx, seeds), expected(pools, x)
    wanted |= {"tangent_dmean": dmean, "tangent_dstate": dmean[:, states], "tangent_state": mean[:, states]}
    wanted |= {"adjoint_dstate": gradient[:, own], "adjoint_dforcing": gradient[:, others], "step_sd": sd}
    rain = saved("rain", rng.uniform(0.2, 0.8, (8, 5)))
    years = pd.DataFrame({"cell": np.tile(range(5), 8), "year": np.repeat(range(8), 5), "rain": rain.ravel()})
    years["fertility"] = np.tile(forcing[:, names.index("fertility")], 8)
    rolled = em.rollout(pools, years, initial=pd.DataFrame(state, columns=pools.state).assign(cell=range(5))).mean
    wanted["rollout"] = np.column_stack([rolled[name][rolled["year"] == 7] for name in pools.state])

    for name, emulator in {"maps": maps, "pools": pools, "schemes": schemes}.items():
        native.write_weights(emulator, folder / f"{name}.weights")
    (folder / "damaged.weights").write_bytes((folder / "maps.weights").read_bytes()[:-1])
    texts = {"fingerprint": fingerprint(maps), "inputs": 'CO₂ "%s", scheme, b', "units": "W m-2", "lagged": names[-1]}
    texts |= {"damaged": "damaged or incomplete", "missing": "missing.weights", "no_state": "has no state to step"}
    return folder, wanted, texts | {"trees": "no derivatives", "word": "eller", "closed": "This emulator is closed"}


def assert_agrees(printed, numbers, texts):
    found = dict(line.split("=", 1) for line in printed.splitlines())
    assert found.keys() == numbers.keys() | texts.keys()
    for name, wanted in numbers.items():
        np.testing.assert_allclose(np.array(found[name].split(","), float), np.ravel(wanted), 0, 1e-9, err_msg=name)
    assert {name: found[name] for name, text in texts.items() if text not in found[name]} == {}


def test_java_agrees_with_python_and_names_its_faults(prefix, case, tmp_path):
    folder, numbers, texts = case
    printed = java([prefix / "share/emulators/Emulator.java", HERE / "Binding.java"], prefix / "lib", tmp_path, folder)
    own = {"shape": "Row 1 of x has 2 values, and needs 3", "rows": "dx has 3 rows, and needs 53"}
    assert_agrees(printed, numbers, texts | own | {"name": "no input d. It has a, b, c", "threads": "true"})


def test_r_agrees_with_python_and_names_its_faults(prefix, case):
    need("Rscript")
    folder, numbers, texts = case
    paths = prefix / "share/emulators/emulators.R", prefix / "lib/libemulators.so", folder
    printed = run("Rscript", "--vanilla", HERE / "binding.R", *paths, LC_ALL="C.UTF-8")
    own = {"shape": "needs the columns a, b, c", "rows": "53, 3", "name": "lacks c", "text": "must have numbers for a"}
    own |= {"warning": "Rows: 2 of 3. Inputs: b, c.", "copy": "is a saved copy", "printed": "An emulator: gp"}
    assert_agrees(printed, numbers | {"one_row": numbers["mean"][0]}, texts | own)
