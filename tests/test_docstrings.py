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


@pytest.mark.parametrize("name", PUBLIC)
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for example in doctest.DocTestFinder().find(PUBLIC[name], globs=USUAL_IMPORTS):
        runner.run(example)
    assert runner.tries and not runner.failures
