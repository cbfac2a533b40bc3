import os

import pandas as pd
import pytest
import torch
from helpers.common import DATA, fit_runs, make_runs
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Only `-m cuda` sees a GPU. So the other tests, and the commands that they start, do the same on every machine."""
    if "cuda" not in config.option.markexpr.replace("not cuda", ""):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device, and `pytest -m cuda`"))


@pytest.fixture(scope="session")
def real_data():
    if not (DATA / "jules").is_dir():
        pytest.skip("the published ensembles are absent; point EMULATORS_DATA at them")
    return DATA


@pytest.fixture
def runs():
    return make_runs(noise=0.02)


@pytest.fixture(scope="session")
def emulator():
    return fit_runs(make_runs(noise=0.02))


@pytest.fixture
def observed():
    return pd.DataFrame({"name": ["y", "z"], "value": [1.0, 1.3], "sd": [0.1, 0.08]})
