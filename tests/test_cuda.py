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
    twin = fit_runs(runs, model, device="cpu")
    if MODELS[model].closed_form:
        np.testing.assert_allclose(gpu.predict(rows).to_frame(), twin.predict(rows).to_frame(), atol=1e-4)
    else:  # The devices draw different random numbers.
        assert em.leave_one_out(gpu)["rmse"].mean() < 1.5 * em.leave_one_out(twin)["rmse"].mean()

    gpu.save(tmp_path / "gpu.safetensors")
    cpu = em.load(tmp_path / "gpu.safetensors", device="cpu")
    np.testing.assert_allclose(
        em.implausibility(gpu, observed, rows), em.implausibility(cpu, observed, rows, tolerance=0), atol=1e-3
    )
    np.testing.assert_array_equal(*(em.history_match(one, observed, 200_000)["nroy"] for one in (gpu, cpu)))


def test_a_large_table_trains_in_mixed_precision():
    emulator = fit_runs(make_runs(20_000, noise=0.02), "mlp", steps=500)
    assert emulator.validation["held_back"]["rmse"].max() < 0.03
