"""Each public function and class says what it takes, returns and raises, and its example runs as written."""

import doctest
import inspect
import re

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import emulators as em

PUBLIC = {name: getattr(em, name) for name in em.__all__}
USUAL_IMPORTS = {"em": em, "np": np, "pd": pd, "torch": torch, "xr": xr}
SELECTION_OPTIONS = {*inspect.signature(xr.Dataset.sel).parameters, *inspect.signature(xr.Dataset.isel).parameters}
"""With a dimension of such a name, `result.sel(method="gp")` would select nothing, and raise no error."""


def sections(thing):
    """The text under each heading of a Google-style docstring."""
    return dict(re.findall(r"^(\w+):\n((?:(?: .*)?(?:\n|$))+)", inspect.cleandoc(thing.__doc__ or ""), re.M))


@pytest.mark.parametrize("name", [name for name, thing in PUBLIC.items() if inspect.isfunction(thing)])
def test_a_function_documents_its_arguments_result_and_errors(name):
    found, signature = sections(PUBLIC[name]), inspect.signature(PUBLIC[name])
    assert {"Raises", "Example"} <= found.keys()
    assert signature.return_annotation is None or found.keys() & {"Returns", "Yields"}
    entries = " ".join(re.findall(r"^    ([\w*, ]+):", found.get("Args", ""), re.M))
    assert signature.parameters.keys() <= set(re.findall(r"\w+", entries))


@pytest.mark.parametrize("name", [name for name, thing in PUBLIC.items() if inspect.isclass(thing)])
def test_a_class_documents_its_contents(name):
    found = sections(PUBLIC[name])
    assert "Example" in found
    assert issubclass(PUBLIC[name], Exception) or found.keys() & {"Args", "Attributes"}


def dimensions_made(monkeypatch):
    """Gathers the dimensions of every xarray variable that is made from now on."""
    found, make = set(), xr.Variable.__init__

    def recording(variable, *arguments, **options):
        make(variable, *arguments, **options)
        found.update(variable.dims)

    monkeypatch.setattr(xr.Variable, "__init__", recording)
    return found


def test_a_dimension_that_cannot_be_selected_would_be_noticed(monkeypatch):
    dimensions = dimensions_made(monkeypatch)
    xr.Dataset({"y": (("method", "tolerance", "drop", "input"), np.ones((1, 1, 1, 1)))})
    assert dimensions & SELECTION_OPTIONS == {"method", "tolerance", "drop"}


@pytest.mark.parametrize("name", PUBLIC)
def test_examples_run_and_their_results_can_be_selected_by_any_dimension(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dimensions = dimensions_made(monkeypatch)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for example in doctest.DocTestFinder().find(PUBLIC[name], globs=USUAL_IMPORTS):
        runner.run(example)
    assert runner.tries and not runner.failures
    assert not dimensions & SELECTION_OPTIONS
