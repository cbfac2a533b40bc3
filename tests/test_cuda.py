import numpy as np
import pytest
import torch
from conftest import fit_runs, inside, make_runs, precision

import emulators as em
from emulators.models import MODELS

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:The emulator extrapolates")]


@pytest.fixture(autouse=True)
def tf32():
    with precision(torch.backends.cuda.matmul, "tf32"):
        yield


@pytest.mark.parametrize("model", MODELS)
def test_cuda_matches_the_cpu_with_tf32_on(model, observed, tmp_path):
    runs, rows = make_runs(300, noise=0.02), inside(20_000)
    gpu = fit_runs(runs, model)
    assert gpu.device.type == "cuda"
    np.testing.assert_allclose(
        gpu.predict(rows).to_frame(), fit_runs(runs, model, device="cpu").predict(rows).to_frame(), atol=1e-4
    )

    gpu.save(tmp_path / "gpu.safetensors")
    cpu = em.load(tmp_path / "gpu.safetensors", device="cpu")
    np.testing.assert_allclose(
        em.implausibility(gpu, observed, rows), em.implausibility(cpu, observed, rows, tolerance=0), atol=1e-3
    )
    np.testing.assert_array_equal(*(em.history_match(one, observed, 200_000)["nroy"] for one in (gpu, cpu)))
