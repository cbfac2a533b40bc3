"""A table that a program wrote is refused if it stops within its last number. A whole one never is."""

import numpy as np
import pandas as pd
import pytest

import emulators as em
from emulators.data.io.table import is_number
from emulators.data.io.text import parse_text
from emulators.runs.outputs import read_output

FORMATS = ["{:10.3f}", "{:.2f}", "{:.6f}", "{:.4E}", "{:.18e}", "{:14.5e}", "{:8.0f}", "{:8.1f}", "{:12.6g}"]


def written(form, separator=",", rows=12, seed=0):
    values = np.random.default_rng(seed).uniform(20, 900, (rows, 3))
    return "\n".join([separator.join("aby"), *(separator.join(form.format(v) for v in row) for row in values.tolist())])


def last_value(text):
    return parse_text(text, "the file", []).numbers("y")[-1]


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("separator", ",;\t ")
def test_every_cut_within_the_last_number_is_noticed(form, separator):
    text = written(form, separator)
    cell = text.replace(separator, " ").split()[-1]
    assert last_value(text) == float(cell)
    for lost in range(1, len(cell)):
        with pytest.raises(em.DataError, match="cut short" if is_number(cell[:-lost]) else "not a number"):
            last_value(text[:-lost])


@pytest.mark.parametrize("lost", [6, 9, 12, 14, 15])
def test_a_cut_among_numbers_with_all_their_digits(lost):
    with pytest.raises(em.DataError, match="cut short"):
        last_value(written("{!r}")[:-lost])


@pytest.mark.parametrize("decimals", [1, 2, 3, 5, 17])
def test_rounded_tables_without_their_last_line_end_are_whole(decimals):
    rng = np.random.default_rng(decimals)
    for rows in [*range(2, 16)] * 8:
        values = rng.uniform(0, 100, (rows, 2)).round(decimals)
        text = "a,y\n" + "\n".join(",".join(repr(v).removesuffix(".0") for v in row) for row in values.tolist())
        assert last_value(text) == pytest.approx(values[-1, 1], rel=1e-14)


@pytest.mark.parametrize(
    "column",
    [
        "0.25 0.75 0.5",
        "0.10 0.20 0.30 0.40 1",
        "1.0 2.0 3.0 4",
        "0.125 0.375 0.625 0.875 1",
        "0.5 1.5 2.5 3.5 4.5 5.5 6.5 7.5 8",
        "1e-3 2e-3 5e-3 1",
        "1.5e-03 2.5e-03 3.5e-03 0",
        "10 20 30 40 50 60 70 80 90 5",
        "0.12345678901234567 0.2345678901234567 0.3456789012345678 0.0",
    ],
)
@pytest.mark.parametrize("separator", [",", "   "])
def test_a_typed_table_needs_no_last_line_end(column, separator):
    text = f"a{separator}y\n" + "\n".join(f"{i % 10}{separator}{cell}" for i, cell in enumerate(column.split()))
    assert last_value(text) == float(column.split()[-1])


def test_a_last_row_that_is_short_throughout_was_typed():
    assert last_value("a,y\n0.001,0.010\n0.002,0.050\n0.005,0.100\n0,1") == 1


def test_ending_the_line_says_that_it_is_whole():
    assert last_value("a,y\n1,2.5000\n2,3.2500\n3,4.1250\n4,5\n") == 5


def test_every_reader_notices(tmp_path):
    path = tmp_path / "cpool.out"
    table = pd.DataFrame({"Lon": 1.25, "Lat": 2.25, "Year": range(2000, 2008), "y": np.linspace(30, 44, 8)})
    path.write_text(table.to_string(index=False, float_format="{:.3f}".format)[:-5])
    for read in (lambda: em.read_grid(path, ["year"], ["y"]), lambda: em.read(path, "Year", "y")):
        with pytest.raises(em.DataError, match=r"cut short .* stops at '4', below numbers such as '42\.000'"):
            read()
    np.savetxt(path, [[12.5, 250.0], [13.5, 260.0]])
    path.write_text(path.read_text()[:-8])
    with pytest.raises(em.DataError, match="cut short"):
        read_output([path])
