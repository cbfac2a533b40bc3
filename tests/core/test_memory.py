"""A device that runs out of memory is stood in for by a function that refuses large chunks."""

import numpy as np
import pytest
import torch
import xarray as xr
from helpers.common import inside

import emulators as em
from emulators.core import devices

SPACE = dict.fromkeys("abc", (0, 1))


def cramped(most_rows, refused):
    def function(x):
        if len(x) > most_rows:
            refused.append(len(x))
            raise torch.OutOfMemoryError("out of memory")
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


def test_no_room_at_all_is_said_plainly(observed):
    with pytest.raises(em.EmulatorError, match="out of memory, even for the smallest chunks"):
        em.history_match(cramped(0, []), observed, 1000)


def test_tiles_fit_the_free_memory(monkeypatch):
    monkeypatch.setattr(devices, "_free_bytes", lambda _: 2**36)
    roomy = devices.tile_size(torch.device("cuda"), 1024)
    monkeypatch.setattr(devices, "_free_bytes", lambda _: 2**26)
    assert (roomy, devices.tile_size(torch.device("cuda"), 1024)) == (2**18, 2**12)
