"""A sheet gives what the same table gives as text."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

import emulators as em
from emulators.cli import main
from emulators.runs.outputs import read_output

HEADER = ["member", "a", "é b", "y"]
ROWS = [["NA", 0.5, 1, 1 / 3], ["007", 1.25, 2, -3.5e-12], ["r3", 2.5, 4, "1.275D1"]]


def workbook(path, **sheets):
    book = openpyxl.Workbook()  # Its first sheet stays empty, as people leave it.
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    "rows",
    [
        [HEADER, *ROWS],
        [["Runs, first wave; 2024"], [], HEADER, ROWS[0], [], *ROWS[1:]],
        [[], *([None, None, *row] for row in [HEADER, *ROWS])],
        [["member", " a ", "é\nb", "y", "note"], *([*row, 'a, "long"\nnote'] for row in ROWS)],
    ],
    ids=["clean", "title and blank rows", "margins", "wrapped text"],
)
def test_a_sheet_as_people_lay_it_out(tmp_path, rows):
    data = em.read(workbook(tmp_path / "é runs.xlsx", runs=rows), ["a", "é b"], ["y"])
    assert data.members == ["NA", "007", "r3"]
    np.testing.assert_array_equal(data.x, [[0.5, 1], [1.25, 2], [2.5, 4]])
    np.testing.assert_allclose(data.y[:, 0], [1 / 3, -3.5e-12, 12.75], rtol=1e-15)


def test_an_error_in_a_cell_is_no_blank(tmp_path):
    rows = [["name", "value", "sd", "discrepancy"], ["y", 1, 2, "#REF!"]]
    with pytest.raises(em.DataError, match="'#REF!' in data row 1"):
        em.Observations.read(workbook(tmp_path / "observed.xlsx", observed=rows))


def test_one_of_several_sheets_must_be_named(tmp_path):
    limits = [["name", "lower", "upper"], ["a", 0, 3]]
    path = workbook(tmp_path / "study.xlsx", **{"wave 1": [HEADER, *ROWS], "v1.2": limits})
    with pytest.raises(em.DataError, match=r"sheets wave 1, v1.2. Name one"):
        em.read(path, "a", "y")
    with pytest.raises(em.DataError, match="Did you mean 'wave 1'"):
        em.read(path / "wave1", "a", "y")
    assert em.read(path / "wave 1", outputs="y", space=path / "v1.2").space.upper == [3]


def test_a_cell_formatted_as_a_percentage_is_not_misread(tmp_path):
    with pytest.raises(em.DataError, match=r"stores a cell that shows 30% as 0\.3"):
        em.Space.read(workbook(tmp_path / "a.xlsx", s=[["name", "percent"], ["a", 0.3]]))
    assert em.Space.read(workbook(tmp_path / "b.xlsx", s=[["name", "percent"], ["a", 30]])).upper == [1.3]


def test_the_commands_take_sheets(tmp_path, runs, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pd.ExcelWriter("study.xlsx") as writer:
        runs.to_excel(writer, sheet_name="wave 1")
        runs[:3].to_excel(writer, sheet_name="new", index=False)
    main(
        [
            "train",
            "data.path=study.xlsx/wave 1",
            "data.inputs=[a,b,c]",
            "data.outputs=[y]",
            "model=lasso",
            "checkpoint=y.safetensors",
        ]
    )
    main(["predict", "checkpoint=y.safetensors", "data.path=study.xlsx/new", "out=y.csv"])
    np.testing.assert_allclose(pd.read_csv("y.csv")["y_mean"], em.load("y.safetensors").predict(runs[:3]).mean["y"])


def test_a_series_to_optimise_against_comes_from_a_named_sheet(tmp_path):
    book = workbook(tmp_path / "observed.xlsx", notes=[["tower"]], et=[["year", "et"], [2001, 1.5], [2002, 2.5]])
    assert read_output([book / "et"])["et"].to_series().to_dict() == {2001: 1.5, 2002: 2.5}
