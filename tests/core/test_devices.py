"""The fast product gives way to the plain one wherever it cannot be trusted, and settings are put back."""

from unittest.mock import Mock

import pytest
import torch
from helpers.common import fit_runs, precision

from emulators.core import devices

BREAKAGES = {
    "gone": ("torch.ops.mkldnn", object()),
    "other arguments": ("torch.ops.mkldnn._linear_pointwise", Mock(side_effect=RuntimeError)),
    "other meaning": ("torch.ops.mkldnn._linear_pointwise", lambda x, *_: x),
    "no MKL, as on ARM": ("torch.backends.mkl.is_available", lambda: False),
}


@pytest.fixture
def unprobed():
    devices._onednn_works.cache_clear()
    yield
    devices._onednn_works.cache_clear()


@pytest.mark.parametrize("breakage", [None, *BREAKAGES])
def test_the_product_is_right_with_or_without_onednn(breakage, monkeypatch, unprobed):
    if breakage:
        monkeypatch.setattr(*BREAKAGES[breakage])
    x, weight, bias = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) for shape in ((9, 5), (7, 5), 7))
    plain = x @ weight.T + bias
    torch.testing.assert_close(devices.Linear(weight, bias, clamp=(0, 1))(x), plain.clamp(0, 1))
    torch.testing.assert_close(devices.Linear(weight, bias, activation="silu")(x), plain * plain.sigmoid())
    assert devices.Linear(weight).weight.is_mkldnn == (not breakage and torch.backends.mkl.is_available())


def test_lightning_can_ask_for_the_precision_while_tf32_is_set(runs, monkeypatch):
    """As it does on any recent GPU."""
    asked = Mock(side_effect=lambda *_: torch.get_float32_matmul_precision())
    monkeypatch.setattr("lightning.pytorch.accelerators.CPUAccelerator.setup_device", asked)
    with precision(torch.backends.cuda.matmul, "tf32"):
        fit_runs(runs)
        assert asked.called and torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_a_gpu_keeps_its_index(monkeypatch):
    for name, value in {"is_available": True, "device_count": 4, "current_device": 2}.items():
        monkeypatch.setattr(torch.cuda, name, Mock(return_value=value))
    assert [devices.resolve_device(name).index for name in ("auto", "cuda", "cuda:1", "cpu")] == [2, 2, 1, None]
