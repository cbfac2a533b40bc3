"""Totals under a table, and rows with no name."""

import numpy as np
import pytest
from helpers.common import make_runs

import emulators as em
from emulators.data.observed_series import read_series
from emulators.data.reading import as_matrix
from emulators.design.run_folders import read_runs

BOUNDS = "name,lower,upper\na,0.5,1\nb,2,4.25\n"


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "table.csv").write_text(text)
        return tmp_path / "table.csv"

    return save


@pytest.mark.parametrize("foot", ["Total,2.5,5.25", "Grand total:,,5.25", "\nSum,2.5,5.25\nMean,1.25,2.63", "TOTAL,,"])
@pytest.mark.parametrize("marks", [",.", ";,"])
def test_the_foot_of_parameters_and_observations_is_left_out(saved, foot, marks):
    path = saved((BOUNDS + foot).translate(str.maketrans(",.", marks)))
    with pytest.warns(em.EmulatorWarning, match="Left out the foot"):
        assert em.Space.read(path) == em.Space({"a": (0.5, 1), "b": (2, 4.25)})
    with pytest.warns(em.EmulatorWarning, match="Left out the foot"):
        assert em.Observations.read(path).names == ["a", "b"]


def test_a_parameter_may_be_called_mean_and_a_total_stays_above_the_foot(saved):
    assert em.Space.read(saved(BOUNDS + "sd,0.1,0.2\nmean,0,9")).names == ["a", "b", "sd", "mean"]
    assert len(em.Space.read(saved("name,lower,upper\na,0,1\nb,0,1\nmean,0,1"))) == 3
    assert len(em.Observations.read(saved("name,value,sd\nveg,1,3\ntotal,3,5\nsoil,2,4"))) == 3
    assert em.Observations.read(saved("name,value,sd\ntotal,3,5")).names == ["total"]
    with pytest.warns(em.EmulatorWarning, match=r"foot of .* \(total\).* move it higher"):
        assert len(em.Observations.read(saved("name,value,sd\nveg,1,3\nsoil,2,4\ntotal,7,5"))) == 2


@pytest.mark.parametrize(("column", "name"), [("case", "Total"), ("a", "Total"), ("member", ""), ("case", "")])
def test_totals_under_runs_are_left_out(saved, column, name):
    runs = make_runs(12).round(4)
    if column in ("case", "member"):
        runs.insert(0, column, [f"r{i}" for i in range(12)])
    foot = ",".join(name if heading == column else f"{runs[heading].sum():.4f}" for heading in runs)
    path = saved(runs.to_csv(index=False) + foot)
    with pytest.warns(em.EmulatorWarning, match="Left out the foot" if name else "Left out data row 13") as caught:
        np.testing.assert_array_equal(em.read(path, list("abc"), "y").x, runs[list("abc")])
        assert len(as_matrix(path, list("abc"))[0]) == 12
        assert len(read_runs(path, dict.fromkeys("abc", (0, 1)))) == 12
    assert len(caught) == 3


@pytest.mark.parametrize("foot", ["describe", "spelt out", "above a footnote"])
def test_a_whole_foot_of_summaries_is_left_out(saved, foot):
    runs = make_runs(12).rename(index="r{}".format).rename_axis("member")
    feet = {
        "describe": runs.describe().to_csv(header=False),
        "spelt out": runs.agg(["mean", "std"]).set_axis(["Avg.", "Std dev"]).to_csv(header=False),
        "above a footnote": runs.agg(["sum"]).set_axis(["Gesamt"]).to_csv(header=False) + "\nSource: synthetic,,,,,",
    }
    with pytest.warns(em.EmulatorWarning, match="Left out the foot"):
        assert em.read(saved(runs.to_csv() + feet[foot]), list("abc"), "y").members == list(runs.index)


def test_a_run_that_is_the_sum_or_mean_of_the_others_by_design_stays(saved):
    switches = np.vstack([np.zeros(4), np.eye(4), np.ones(4)])
    path = saved("a,b,c,d\n" + "\n".join(",".join(map(str, row)) for row in switches))
    np.testing.assert_array_equal(as_matrix(path, list("abcd"))[0], switches)
    balanced = "\n".join(f"{a},{b},{c}" for a in (-1, 1) for b in (-1, 1) for c in (-1, 1))
    assert len(as_matrix(saved(f"a,b,c\n{balanced}\n0,0,0"), list("abc"))[0]) == 9


@pytest.mark.parametrize("text", ["how,a,b\nmean,1,2\nmax,3,6\nmean,2,4\nmax,5,5", "id,a,b\nx,1,2\n,3,6\n,2,4\n,5,5"])
def test_a_column_of_options_or_of_a_few_labels_marks_no_totals(saved, text):
    assert len(as_matrix(saved(text), list("ab"))[0]) == 4


@pytest.mark.parametrize("read", [em.Space.read, em.Observations.read])
def test_a_row_with_no_name_is_left_out_among_named_ones_and_else_refused(saved, read):
    with pytest.warns(em.EmulatorWarning, match=r"Left out data row 2 of .*table\.csv, with no name"):
        assert read(saved(BOUNDS.replace("\nb", "\n,1,2\nb"))).names == ["a", "b"]
    with pytest.raises(em.DataError, match=r"Data row 3 of .*table\.csv, below 'b', has no name"):
        read(saved(BOUNDS + ",1,2\n ,3,4\n"))


def test_other_tables_that_lack_a_name_a_cell_or_any_row(saved):
    path = saved("member,a\n,-\nr1,0.5\n")
    for read in (read_runs, lambda design: em.collect("*.nc", design, "T2")):
        with pytest.raises(em.DataError, match=r"Data row 1 of .* has no member"):
            read(path)
    with pytest.raises(em.DataError, match="no parameter below"):
        em.Space.read(saved("name,lower,upper\n"))
    with pytest.raises(em.DataError, match=r"Line 3 .* too few cells"):
        as_matrix(saved("a,b,y,z\n1,2,3,4\n1,3,4\n5,6,7,8\n"), ["a", "b"])


def test_rows_keep_their_numbers_below_one_with_no_name(saved):
    text = "member,a,y\n,-,-\nr1,1,2\nr2,2,5\n"
    with pytest.warns(em.EmulatorWarning, match="Left out data row 1 of .*, with no member"):
        assert em.read(saved(text), "a", "y").members == ["r1", "r2"]
        with pytest.raises(em.DataError, match="'oops' in data row 4"):
            em.read(saved(text + "r3,3,oops"), "a", "y")


def test_a_total_under_an_observed_series_is_no_observation(saved):
    path = saved("date,gpp\n2004-07-10,1.5\n2004-07-11,2.5\n2004-07-13,3\nTotal,7\n")
    with pytest.warns(em.EmulatorWarning, match="Left out the foot"):
        series = read_series(path, ["gpp"], None, 0.1)
    assert (series.values["observed"].tolist(), series.steps.tolist()) == ([1.5, 2.5, 3], [0, 1, 3])
