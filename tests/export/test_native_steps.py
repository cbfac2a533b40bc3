"""A host's rollout, tangent and adjoint beside Python's; and every kind of call under the sanitizers."""

import shutil
import subprocess

import numpy as np
import pytest
import torch
from helpers.common import ROOT, fit_runs, make_runs
from helpers.manual import blocks
from helpers.maps import fit_maps, make_maps
from helpers.pools import FORCING, STATE, as_grid, pool_runs, step
from helpers.runtime import call

import emulators as em
from emulators.data.sums import WeightedSum
from emulators.export import native

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
CELLS, STEPS, NO_STATE = 53, 100, -11
LAGGED = {"lags": {"rain": [1, 3]}, "running_means": {"rain": 5}}
CONSERVING = {"budgets": "change(Veg) + change(Soil) = -NEE", "bounds": {"Veg": (0, 9), "Soil": (0, None)}}


def capped(veg, soil, rain, fertility):
    """What would take the vegetation past its bound is never taken up."""
    new, soil, flux = step(veg, soil, rain, fertility)
    return new.clip(max=9), soil, flux + (new - 9).clip(0)


def with_fire(table):
    return table.assign(fire=np.where(table["cell"] % 2, "on", "off"))


def fitted(model, fire=False, **options):
    table = with_fire(pool_runs(cells=10, years=12, noise=0.01, step=capped))
    return em.fit(as_grid(table, [*FORCING, *["fire"] * fire]), model, state=STATE, device="cpu", **options)


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    if not shutil.which("gfortran"):
        pytest.skip("needs gfortran")
    folder = tmp_path_factory.mktemp("rollout")
    run("cc", *native.FLAGS, "-O0", "-c", *native.RUNTIME.glob("*.c"), cwd=folder)
    sources = [native.RUNTIME / "emulators.f90", ROOT / "tests/native/rollout.f90", *folder.glob("*.o")]
    run("gfortran", "-std=f2008", "-fcheck=all", "-ffpe-trap=invalid,zero,overflow", *sources, "-o", "host", cwd=folder)
    return folder / "host"


def unrolled(emulator, state, forcing):
    """Outputs (steps, cells, columns), from forcing (steps, cells, forcings). Gradients flow."""
    means = []
    for t, now in enumerate(forcing):
        lagged = [
            forcing[(t - torch.arange(lag.nearest, lag.furthest + 1)).clamp_min(0), :, lag.source].mean(dim=0)
            for lag in emulator.dynamics.lagged
        ]
        means.append(emulator.moments(torch.column_stack([now, *lagged, state]))[0])
        state = means[-1][:, emulator.positions(emulator.state)]
    return torch.stack(means)


@pytest.mark.filterwarnings("ignore::emulators.EmulatorWarning")
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("mlp", {"width": 16, "steps": 100, "fire": True} | LAGGED | CONSERVING),
        ("bayesian_ridge", CONSERVING),
        ("gp", {}),
    ],
)
def test_a_fortran_century_and_its_derivatives_equal_pythons(host, model, options, tmp_path):
    emulator, table = fitted(model, **options), with_fire(pool_runs(CELLS, STEPS + 1, seed=1, step=capped))
    if model == "bayesian_ridge":
        emulator = emulator.with_sums({"Total": WeightedSum(dict.fromkeys(STATE, np.ones(1)))})
    native.write_weights(emulator, tmp_path / "weights")
    names = emulator.inputs[: -len(STATE) - len(emulator.dynamics.lagged)]
    first, later = table.query("year == 2000"), table.query("year > 2000")
    coded = later.assign(fire=later["fire"].map(emulator.space.categories.get("fire", ["on", "off"]).index))
    given = (torch.tensor(first[STATE].to_numpy()), torch.tensor(coded[names].to_numpy(float)).view(STEPS, CELLS, -1))
    random = torch.Generator().manual_seed(0)
    *changes, weights = (
        torch.randn(shape, generator=random, dtype=torch.float64)
        for shape in (given[0].shape, given[1].shape, (STEPS, CELLS, emulator.layout.size))
    )
    arrays = given[0], changes[0], given[1], changes[1], weights
    torch.cat([own.mT.ravel() for own in arrays]).numpy().tofile(tmp_path / "given")
    assert run(host, "weights", CELLS, STEPS, "given", "result", cwd=tmp_path).strip() == native.fingerprint(emulator)
    like = weights, weights, *given
    parts = torch.tensor(np.fromfile(tmp_path / "result")).split([own.numel() for own in like])
    mean, dmean, *gradients = (part.view(own.mT.shape).mT for part, own in zip(parts, like, strict=True))

    rolled = em.rollout(emulator, later[["cell", "year", *names]], initial=first[["cell", *STATE]], exact=True).mean
    rolled = rolled.to_dataframe().sort_values(["year", "cell"])[emulator.outputs]
    np.testing.assert_allclose(mean.flatten(0, 1), rolled, rtol=0, atol=1e-8)
    wanted = torch.autograd.functional.vjp(lambda *own: unrolled(emulator, *own), given, weights)[1]
    for found, own in zip(gradients, wanted, strict=True):
        np.testing.assert_allclose(found, own, rtol=0, atol=1e-8 * float(own.abs().max()))
    backwards = sum((gradient * change).sum() for gradient, change in zip(gradients, changes, strict=True))
    assert float((dmean * weights).sum()) == pytest.approx(float(backwards), rel=1e-11)
    if "budgets" in options:
        assert (rolled["Veg"] == 9).any() and rolled["Veg"].max() == 9
        assert (mean[..., :2].sum(dim=2).diff(dim=0) + mean[1:, :, 2]).abs().max() < 1e-9


@pytest.mark.filterwarnings("ignore::emulators.EmulatorWarning")
def test_the_manuals_century_and_its_gradient(host, tmp_path):
    emulator = fitted("bayesian_ridge", **LAGGED)
    native.write_weights(emulator, tmp_path / native.WEIGHTS)
    (program,) = (block for block in blocks("docs/coupling.md", "fortran") if block.startswith("program century"))
    (tmp_path / "a.f90").write_text(program)
    run("gfortran", native.RUNTIME / "emulators.f90", "a.f90", *host.parent.glob("*.o"), cwd=tmp_path)
    state = torch.full((1, 2), 5.0, dtype=torch.float64, requires_grad=True)
    soil = unrolled(emulator, state, state.new_full((100, 1, 2), 0.5))[-1, 0, 1]
    wanted = [soil.item(), *torch.autograd.grad(soil, state)[0][0]]
    np.testing.assert_allclose(np.array(run("./a.out", cwd=tmp_path).split()[-3:], float), wanted, rtol=1e-8)


@pytest.mark.filterwarnings("ignore::emulators.EmulatorWarning")
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_step_in_c_is_a_prediction_in_place_for_trees_too(dtype, tmp_path):
    emulator = fitted("cart", bounds={"Veg": (0.7, 9.1)})
    assert em.export_emulator(emulator, tmp_path).checked
    x = np.array(emulator.data.x, dtype, order="C")
    x[0, 2], x[1, 0] = -50, np.nan
    forcing, state, (mean, sd) = x[:, :2].copy(), x[:, 2:].copy(), np.empty((2, len(x), 3), dtype)
    flags, faults = np.empty(len(x), np.intc), np.empty(x.shape, np.intc)
    assert call(tmp_path, "step", 2, state, 2, forcing, 3, mean, sd, flags, faults) == 3
    np.testing.assert_array_equal([mean, sd], native.run(tmp_path, x))
    np.testing.assert_array_equal(state, mean[:, :2])
    assert 0.7 <= float(state[0, 0]) < 0.7 + 1e-6 and np.isnan(state[1]).all() and np.isfinite(state[2:]).all()
    assert flags[:3].tolist() == [1, 2, 0] and faults[:2].tolist() == [[0, 0, 1, 0], [2, 0, 0, 0]]


def test_the_linear_steps_in_c_are_the_two_products(tmp_path):
    native.write(emulator := fitted("bayesian_ridge"), tmp_path)
    x = emulator.data.x[:9]
    jacobian = torch.autograd.functional.jacobian(emulator.means, torch.tensor(x[:1]))[0, :, 0].numpy()
    dx, seeds = np.random.default_rng(0).normal(size=(2, 9, 4))
    forcing, state, dforcing, dstate = (own.copy() for own in (*np.hsplit(x, 2), *np.hsplit(dx, 2)))
    dmean = np.empty((9, 3))
    assert call(tmp_path, "step_tangent", 2, state.copy(), dstate, 2, forcing, dforcing, 3, dmean, None, None) == 0
    np.testing.assert_allclose(np.c_[dstate, dmean], dx @ jacobian[[0, 1, 0, 1, 2]].T, atol=1e-12)
    dstate = seeds[:, :2].copy()
    assert call(tmp_path, "step_adjoint", 2, state, dstate, 2, forcing, dforcing, 3, None, None, None) == 0
    np.testing.assert_allclose(np.c_[dforcing, dstate], seeds[:, :2] @ jacobian[:2], atol=1e-12)
    np.testing.assert_array_equal(state, x[:, 2:])


def test_an_emulator_without_state_takes_no_step(tmp_path):
    native.write(fit_runs(make_runs(20), "lasso"), tmp_path)
    state, forcing = np.ones((2, 1)), np.ones((2, 2))
    assert call(tmp_path, "step", 1, state, 2, forcing, 2, None, None, None, None) == NO_STATE
    assert call(tmp_path, "fill_lags", 2, forcing, 1, state, 1) == NO_STATE


@pytest.mark.filterwarnings("ignore::emulators.EmulatorWarning")
@pytest.mark.parametrize(
    ("changes", "options"),
    [
        pytest.param(300, ["-Og"], id="vectors"),
        pytest.param(300, [], id="optimised", marks=pytest.mark.long),
        pytest.param(20_000, ["-O1", "-DEMULATOR_PLAIN_C"], id="plain C", marks=pytest.mark.long),
    ],
)
def test_the_runtime_is_clean_under_the_sanitizers_on_whole_and_damaged_files(changes, options, tmp_path):
    """Between them, these have every kind of predictor and wrapper."""
    maps = make_maps(12, noise=0.01)
    field = fit_maps(maps.assign(heat=np.exp(maps.heat / 9)), ("heat",), components=1, transforms={"heat": "log"})
    splines = fit_runs(make_runs(20, noise=0.05), "mars", ["z"], transforms={"z": "sqrt"})
    emulators = [
        fitted("deep_ensemble", True, members=2, width=4, depth=1, steps=2, **LAGGED, **CONSERVING),
        em.derive(em.combine([field, splines]), {"all": {"heat": {"mean": "all"}, "z": 1, "units": "1"}}),
    ]
    files = [ROOT / "tests/native/format-1.weights", tmp_path / "stepped", tmp_path / "combined"]
    for emulator, path in zip(emulators, files[1:], strict=True):
        native.write_weights(emulator, path)
    sanitizers = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    counted = [f"-D{name}=counted_{name}" for name in ("malloc", "calloc")]
    sources = [*native.RUNTIME.glob("*.c"), ROOT / "tests/native/stress.c", f"-I{native.RUNTIME}", "-pthread", "-lm"]
    run("cc", *native.FLAGS, *sanitizers, *options, *counted, *sources, "-o", "stress", cwd=tmp_path)
    refused, accepted = map(int, run("./stress", changes, *files, cwd=tmp_path).split())
    assert refused > 1500 and accepted > 300
