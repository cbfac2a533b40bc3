"""Spellings of the same units agree, and nothing else does."""

import subprocess
import sys
from itertools import combinations, product

import pytest

from emulators.data.units import same_units

SAME = [
    ["W/m2", "W m-2", "W m^-2", "W m**-2", "W/m²", "W m⁻²", "W.m-2", "W/m^2", "W m^{-2}", "[W/m2]", "watts per m2"],
    ["gC/m^2/s", "gC m-2 s-1", "g C m-2 s-1", "g(C)/(m2 s)", "gC s-1 m-2", "gC/m2s", "gC/m2 s-1", "gC/m2/sec"],
    ["kgC/m2", "kg C m-2", "kg_C m-2"],
    ["kgN/m2", "kg N m-2"],
    ["kg m-2", "kg/m2"],
    ["gC/m2", "g C/m^2"],
    ["PgC/yr", "GtC/yr", "Gt C year-1", "Pg C a-1", "PgC y-1"],
    ["umolCO2/m2/s", "µmol CO2 m-2 s-1", "μmol CO₂ m⁻² s⁻¹"],
    ["gC/gN", "kgC kgN-1"],
    ["gN/gC"],
    ["mm/day", "mm d-1"],
    ["mm/s", "mm s-1"],
    ["hPa", "mbar", "mb", "100 Pa", "10^2 Pa", "10² Pa"],
    ["Pa", "N m-2"],
    ["degC", "°C", "deg C", "degrees_Celsius", "C", "celsius", "℃"],
    ["K", "kelvin", "degK"],
    ["degF"],
    ["K/yr", "degC/yr"],
    ["%", "percent"],
    ["ppm", "ppmv", "umol/mol", "1e-6"],
    ["kg/kg", "g g-1"],
    ["m3/m3", "mm3 mm-3"],
    ["1/s", "s-1", "/s"],
    ["mg"],
    ["Mg", "t"],
    ["m2"],
    ["mm"],
    ["indiv/m2", "indiv m-2"],
    ["stems/m2"],
    ["days since 2000-01-01"],
    ["days since 2001-01-01"],
    ["kg/m2 s"],
    ["kg s m-2"],
    ["0/0"],
    [""],
]


@pytest.mark.parametrize("spellings", SAME, ids=lambda spellings: spellings[0])
def test_spellings_of_one_unit_agree_with_each_other_and_with_no_other(spellings):
    assert [pair for pair in combinations(spellings, 2) if not same_units(*pair)] == []
    others = [other for group in SAME if group is not spellings for other in group]
    assert [pair for pair in product(spellings, others) if same_units(*pair)] == []


@pytest.mark.parametrize(
    "pair",
    [("Wm-2", "W/m2"), ("ms-1", "m/s"), ("gCm-2d-1", "gC/m2/d"), ("1", "m2/m2"), ("-", "1"), ("fraction", "unitless")],
)
def test_words_run_together_and_pure_numbers(pair):
    assert same_units(*pair)


def test_the_library_is_not_imported_for_a_change_of_notation():
    code = "import sys, emulators.data.units as u; print(u.same_units('W/m2', 'W m-2'), 'pint' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "True False"
