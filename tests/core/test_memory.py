"""A device that runs out of memory is stood in for by a function that refuses large chunks."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
import xarray as xr
from helpers.common import fit_runs, inside

import emulators as em
from emulators.core import devices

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
