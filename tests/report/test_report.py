import re
from importlib import import_module

import numpy as np
import pytest
import torch
from helpers.common import ROOT
from helpers.page import Page

import emulators as em
from emulators.report import importance_plots, plots
from emulators.report.history_matching import Densities
from emulators.report.page import SECTIONS

pytestmark = pytest.mark.filterwarnings("ignore:The emulator extrapolates")


def test_page_is_self_contained_and_names_stay_text(runs, tmp_path):
    nasty = ["<script>alert(1)</script>", r"$\frac{$", "{{ 7*7 }}"]
    runs = runs.rename(columns={"y": nasty[0], "a": nasty[1]}).assign(
        member=[f"{nasty[2]}{i}" for i in range(60)], k=2.0
    )
    runs.loc[0, "z"] = np.inf
    with pytest.warns(em.EmulatorWarning, match="blown up"):
        data = em.read(runs, [nasty[1], "b", "c"], [nasty[0], "z", "k"])
    emulator = em.fit(data)
    match = em.history_match(emulator, {"name": [nasty[0]], "value": [1], "sd": [0.1]}, 20_000)
    results = emulator.validation["leave_one_out"], em.k_fold(emulator), match, data.checks()
    summary = em.write_report(tmp_path / "report.html", *results, title=nasty[0])

    page = Page(tmp_path / "report.html")
    assert all(name in page.text for name in nasty)
    assert not {"script", "link", "a"} & {tag for tag, _ in page.tags}
    assert all(attributes["src"].startswith("data:image/png") for tag, attributes in page.tags if tag == "img")
    assert page.images == [
        "Predicted against true values",
        "Rank histograms",
        "NROY share along each input",
        "NROY pair plot",
    ]
    words = " ".join(summary)
    assert f"{results[1]['pmae'][:2].mean().item():.2f} %" in words and "5-fold" in words
    assert f"{100 * match['nroy_fraction'].item():.3g} %" in words and "not counted above: k" in words


def test_constrained_inputs_are_found_among_32(tmp_path):
    """x3 matters alone. x7 and x20 matter only together, and neither's own histogram shows it."""
    space = em.Space({f"x{i}": (0, 1) for i in range(31)} | {"flag": {"lower": 0, "upper": 1, "scale": "switch"}})
    emulator = em.from_function(lambda x: torch.stack([x[:, 3], (x[:, 7] + x[:, 20]) % 1], dim=1), space, ["u", "v"])
    match = em.history_match(emulator, {"name": ["u", "v"], "value": [0.2, 0.5], "sd": [0.1, 0.1]}, 100_000, cutoff=3)
    densities = Densities(match)
    assert {densities.names[i] for i in densities.ranked[:3]} == {"x3", "x7", "x20"}
    np.testing.assert_allclose(densities.marginal(3), [0.6] * 10 + [0] * 10, atol=0.04)
    em.write_report(tmp_path / "report.html", match)
    assert "NROY plot of every pair" in Page(tmp_path / "report.html").images


@pytest.mark.filterwarnings("ignore:No candidate is plausible")
@pytest.mark.parametrize(
    ("value", "words"), [(9, "The observation of y is most responsible"), (0.5, "not ruled out yet")]
)
@pytest.mark.parametrize("candidates", [1000, [[0.5]]])
def test_empty_and_tiny_results(tmp_path, value, words, candidates):
    emulator = em.from_function(lambda x: x, {"a": {"lower": 0.1, "upper": 1, "default": 0.5, "scale": "log"}})
    em.write_report(
        tmp_path / "report.html",
        em.history_match(emulator, {"name": ["y"], "value": [value], "sd": [0.1]}, candidates),
    )
    assert words in Page(tmp_path / "report.html").text


@pytest.mark.parametrize("name", ["failure", "pareto", "batch"])
def test_a_parameter_named_as_a_column_of_the_runs_stays_in_the_pareto_table(name, tmp_path):
    result = em.optimise(lambda x: [x[0], 1 - x[0]], {name: (0, 1)}, budget=3, initial=3)
    em.write_report(tmp_path / "report.html", result)
    assert f"member{name}output_0output_1\n" in Page(tmp_path / "report.html").text


@pytest.mark.parametrize("name", SECTIONS)
def test_each_section_has_its_sentences_and_all_that_its_template_names(name):
    """Some branches of a template are seldom drawn."""
    section = import_module(f"emulators.report.{SECTIONS[name]}")
    template = (ROOT / "emulators" / "report" / f"{name}.html.jinja").read_text("utf-8")
    modules = {"section": section, "plots": plots, "draw": importance_plots}
    used = re.findall(r"(?<![\w.])(section|plots|draw)\.(\w+)", template)
    assert [key for module, key in used if not hasattr(modules[module], key)] == []
    assert callable(getattr(section, f"{name}_sentences"))
