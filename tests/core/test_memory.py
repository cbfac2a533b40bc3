"""Work is cut into chunks that fit. A function that refuses large ones stands in for a device that runs out."""

import weakref
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers.common import fit_runs, inside
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import emulators as em
from emulators.core import devices
from emulators.emulator import LEAST_CHUNK_BYTES

SPACE = dict.fromkeys("abc", (0, 1))


FORMS = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
    torch.AcceleratorError("CUDA error: out of memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
]


def cramped(most_rows, refused, error=FORMS[0]):
    def function(x):
        if len(x) > most_rows:
            refused.append(len(x))
            raise error
        return torch.stack([x[:, 0] + x[:, 1], 1 + x[:, 2] ** 2], dim=1)

    return em.from_function(function, SPACE, ["y", "z"])


@pytest.mark.parametrize(
    "analysis",
    [
        lambda one, observed: em.history_match(one, observed, 20_001, seed=2),
        lambda one, observed: em.implausibility(one, observed, inside(5000)),
        lambda one, observed: em.projections(one, observed, candidates=5000),
        lambda one, observed: em.sample_nroy(one, observed, 50, candidates=1),
        lambda one, _: one.predict(inside(5000)).mean,
    ],
)
def test_chunks_shrink_and_the_result_stays(analysis, observed):
    refused, before = [], cramped(np.inf, []).chunk_rows
    xr.testing.assert_identical(analysis(cramped(300, refused), observed), analysis(cramped(np.inf, []), observed))
    assert refused and cramped(np.inf, []).chunk_rows == before


@pytest.mark.parametrize("error", FORMS)
def test_no_room_at_all_is_said_plainly(error, observed, runs, monkeypatch):
    with pytest.raises(em.EmulatorError, match="out of memory, even for the smallest chunks"):
        em.history_match(cramped(0, [], error), observed, 1000)
    monkeypatch.setattr("emulators.models.nets.training.NetModule._descend", Mock(side_effect=error))
    with pytest.raises(em.EmulatorError, match="out of memory while training nets"):
        fit_runs(runs, "mlp")


def test_other_faults_are_not_retried(observed):
    with pytest.raises(RuntimeError, match="illegal memory access"):
        em.history_match(
            cramped(0, refused := [], RuntimeError("CUDA error: an illegal memory access")), observed, 1000
        )
    assert len(refused) == 1


def test_tiles_fit_the_free_memory(monkeypatch):
    monkeypatch.setattr(devices, "_free_bytes", lambda _: 2**36)
    roomy = devices.tile_size(torch.device("cuda"), 1024)
    monkeypatch.setattr(devices, "_free_bytes", lambda _: 2**26)
    assert (roomy, devices.tile_size(torch.device("cuda"), 1024)) == (2**18, 2**12)


class Allocations(TorchDispatchMode):
    """Follows the bytes of the tensors that are made inside it and are still alive."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        given = {one.untyped_storage().data_ptr() for one in tree_leaves((args, kwargs)) if torch.is_tensor(one)}
        result = operation(*args, **kwargs or {})
        for storage in (one.untyped_storage() for one in tree_leaves(result) if torch.is_tensor(one)):
            if (place := storage.data_ptr()) not in given:
                self.alive[place] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, place, None)
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


def wide(model, outputs, runs=20, **settings):
    """An emulator of so many synthetic outputs, each between 0 and 1."""
    random = np.random.default_rng(0)
    x = random.random((runs, 3))
    y = 0.5 + 0.4 * np.tanh(x @ random.normal(size=(3, outputs))) + 0.01 * random.normal(size=(runs, outputs))
    table = pd.DataFrame(x, columns=list(SPACE)).join(pd.DataFrame(y).add_prefix("y"))
    return em.fit(em.read(table, outputs="y*", space=SPACE), model, **settings)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("gp", {}),
        ("deep_ensemble", {"steps": 5, "width": 8}),
        ("random_forest", {"trees": 4}),
        ("bayesian_ridge", {"transforms": {"y*": "logit"}, "bounds": {"y*": (0, 1)}}),
    ],
)
@pytest.mark.filterwarnings("ignore::emulators.EmulatorWarning")
def test_the_working_memory_of_a_prediction_is_that_of_a_chunk_however_many_outputs(model, settings):
    emulator, rows = wide(model, 100, **settings), inside(10_000 if model == "gp" else 2000)
    with Allocations() as made:
        found = emulator.predict(rows)
    assert 2**20 < made.peak < LEAST_CHUNK_BYTES
    xr.testing.assert_allclose(found.sd.isel(row=[-1]), emulator.predict(rows[-1:]).sd, rtol=1e-7)


def test_pieces_are_gathered_without_a_second_copy_and_pass_on_gradients():
    x = torch.arange(10_000.0)
    with Allocations() as made:
        doubled, squared = devices.gathered(((2 * part, part**2) for part in x.split(300)), len(x))
    assert torch.equal(doubled, 2 * x) and torch.equal(squared, x**2) and made.peak < 2.2 * x.nbytes
    devices.gathered(([part**2] for part in x.requires_grad_().split(300)), len(x))[0].sum().backward()
    assert torch.equal(x.grad, doubled)


def test_a_gp_of_many_outputs_keeps_its_whiteners_only_once_it_is_busy(monkeypatch, tmp_path):
    usual, rows = wide("gp", 5, runs=30), inside(200)
    usual.save(tmp_path / "y.safetensors")
    monkeypatch.setattr("emulators.models.gp.predictor.MANY_OUTPUTS", 4)
    monkeypatch.setattr("emulators.models.gp.predictor.MOST_SIFTED_OUTPUTS", 4)
    lean = em.load(tmp_path / "y.safetensors")
    pd.testing.assert_frame_equal(lean.predict(rows).to_frame(), usual.predict(rows).to_frame(), rtol=1e-10)
    torch.testing.assert_close(lean.predictor.leave_one_out(), usual.predictor.leave_one_out())
    assert not lean.predictor.inner.whitener.numel()
    for _ in range(3):
        lean.predict(rows[:1])
    torch.testing.assert_close(lean.predictor.inner.whitener, usual.predictor.inner.whitener)
    observed = {"name": usual.outputs, "value": usual.data.y[0], "sd": [0.05] * 5}
    found = em.history_match(em.load(tmp_path / "y.safetensors"), observed, 5000)["nroy"]
    assert em.export_emulator(em.load(tmp_path / "y.safetensors"), tmp_path, "torchscript").checked
    monkeypatch.undo()
    assert found.any() and found.equals(em.history_match(usual, observed, 5000)["nroy"])


def test_a_match_and_its_conflicts_are_the_same_in_small_pieces(monkeypatch):
    t = torch.linspace(0, 1, 12, dtype=torch.float64)
    curve = em.from_function(lambda x: x[:, :1] + x[:, 1:2] * t, SPACE, [f"y{i}" for i in range(12)])
    observed = {"name": curve.outputs, "value": (0.3 + 0.5 * t).numpy(), "sd": [0.05] * 12}
    usual = em.history_match(curve, observed, 5000), em.conflicts(curve, observed)
    monkeypatch.setattr("emulators.history_matching.sieve.MANY_TERMS", 4)
    for module in ("sieve", "conflicts", "implausibility"):
        monkeypatch.setattr(f"emulators.history_matching.{module}.CHUNK_BYTES", 2**16)
    xr.testing.assert_identical(em.history_match(curve, observed, 5000), usual[0])
    xr.testing.assert_allclose(em.conflicts(curve, observed), usual[1])
