"""Every export closes the budgets within the bounds, far outside the training range too."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers.budgets import BOUNDS, BUDGETS, OUTPUTS, assert_closed, far_rows, fit_pools
from helpers.pfts import fit_pfts, make_pfts

import emulators as em
from emulators.export import native
from emulators.export.checking import expected
from emulators.export.exporting import FORMATS

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture(scope="module")
def pools():
    return fit_pools("mlp", bounds=BOUNDS | {"LitterC": (0, 0.7), "NEE": (None, 50)}, transforms={"SoilC": "sqrt"})


@pytest.mark.parametrize(
    "format",
    [pytest.param("native", marks=needs_cc), "torchscript", "onnx", pytest.param("pt2", marks=pytest.mark.long)],
)
def test_an_export_closes_the_budgets(pools, format, tmp_path):
    rows = far_rows().assign(**{"previous(Total)": lambda rows: rows["previous(Total)"].abs()})
    assert em.export_emulator(pools, tmp_path, format).errors["float64"] < 1e-9
    found = np.stack(FORMATS[format].load(tmp_path)(np.ascontiguousarray(rows)))
    assert_closed(rows, pd.DataFrame(found[0], columns=OUTPUTS))
    np.testing.assert_allclose(found, expected(pools, rows.to_numpy()), rtol=1e-9, atol=1e-9)
    assert json.loads((tmp_path / "manifest.json").read_text())["budgets"] == BUDGETS


@needs_cc
@pytest.mark.filterwarnings("ignore:The budget")
def test_the_native_runtime_closes_the_budgets_of_parts(pools, tmp_path):
    runs = make_pfts(noise=0.01)
    runs["both"] = runs["oak"] + runs["grass"] + runs["sla"]
    tied = fit_pfts(runs, ["lai", "oak", "grass", "both"], "bayesian_ridge", budgets="both = oak + grass + sla")
    whole = em.combine([em.free(tied, "sla", {"pft": {"oak": 7, "grass": 13, "both": 7}}), pools])
    assert em.export_emulator(whole, tmp_path).errors["float64"] < 1e-9
    rows = far_rows().assign(**{"previous(Total)": 2.0}).reindex(columns=whole.inputs, fill_value=0.5)
    assert_closed(rows, pd.DataFrame(native.run(tmp_path, rows.to_numpy())[0], columns=whole.layout.names))
