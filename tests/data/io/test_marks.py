"""Quotation marks, ditto marks and `#` in a text table lose no row, and make none up."""

import csv
import io

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import emulators as em
from emulators.data.io.text import parse_text
from emulators.data.observed_series import read_series
from emulators.data.reading import as_matrix


def table_of(notes, separator=",", place=3):
    rows = [["member", "a", "y"], *([f"r{i}", str(i), f"{i}.5"] for i in range(len(notes)))]
    for row, note in zip(rows, ["note", *notes], strict=True):
        row.insert(place, note)
    return "".join(separator.join(row) + "\n" for row in rows)


def parsed(text):
    return parse_text(text, "the file", ["member"])


@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize("separator", ",;\t| ")
@pytest.mark.parametrize(
    ("notes", "meant"),
    [
        (["wet", '"', '"'], ["wet"] * 3),
        (["wet", '"', '"', '"', "dry", '"'], ["wet"] * 4 + ["dry"] * 2),
        (["wet", '"', "dry", "hot", '"'], ["wet", "wet", "dry", "hot", "hot"]),
        (["wet", '"', '5"', "dry"], ["wet", "wet", '5"', "dry"]),
        (["wet", '"', '"dry"', '""""'], ["wet", "wet", "dry", "dry"]),
        (['2"', '4"', '6"core'], ['2"', '4"', '6"core']),
        (["wet", '"odd', "dry"], ["wet", '"odd', "dry"]),
        (['"odd', '"again', "dry"], ['"odd', '"again', "dry"]),
    ],
)
def test_marks_that_enclose_nothing(notes, meant, separator, place):
    table = parsed(table_of(notes, separator, place))
    assert (table.numbers("y").tolist(), table.text("note")) == ([i + 0.5 for i in range(len(notes))], meant)


def test_two_ditto_marks_in_one_row():
    table = parsed('member,site,a,y,note\nr1,north,1,2,wet\nr2,",3,4,"\nr3,",5,6,"wet, cold"\n')
    assert (table.numbers("y").tolist(), table.text("site")) == ([2, 4, 6], ["north"] * 3)


@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize("separator", ",;\t ")
@pytest.mark.parametrize("between", [[], ["dry"]])
def test_a_quotation_that_may_hold_rows_is_refused(separator, place, between):
    with pytest.raises(em.DataError, match=rf"line 3 of the file is closed on line {4 + len(between)}"):
        parsed(table_of(["wet", '"about', *between, '5"', "dry"], separator, place))


def test_a_ditto_mark_makes_up_no_number():
    with pytest.raises(em.DataError, match="holds '\"' in data row 2"):
        parsed('a,y\n1,2\n2,"\n3,"\n').numbers("y")


WORDS = ["wet", "5 cm", ", ", "; ", "\n", "\n\n", '"', "# ", "run 3", "'"]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.lists(
        st.lists(st.sampled_from(WORDS), max_size=4).map(lambda words: f"x{''.join(words)}x"), min_size=2, max_size=5
    ),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    st.integers(0, 3),
)
def test_cells_that_a_csv_writer_quoted_read_as_they_were(notes, separator, quoting, place):
    rows = [["member", "a", "y"], *([f"r{i}", i, i + 0.5] for i in range(len(notes)))]
    for row, note in zip(rows, ["note", *notes], strict=True):
        row.insert(place, note)
    csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting, lineterminator="\n").writerows(rows)
    table = parsed(text.getvalue())
    assert (table.text("note"), table.numbers("a").tolist()) == (notes, list(range(len(notes))))


@pytest.mark.parametrize("note", ["notes:\n1, first\n2, second", "wet,\n\ncold\n", "\nspun up, 300 years", ",", "a, b"])
def test_notes_with_numbers_and_separators_stay_one_cell(note):
    assert parsed(f'a,y,note\n1,2,"{note}"\n3,4,x\n').text("note") == [note.strip(), "x"]


def test_lines_keep_their_numbers_below_a_cell_with_a_break():
    table = parsed('a,note,y\n1,"two\nlines",2\n3,x,4\n5,x\n6,x,7\n')
    assert list(table.cut_short) == ["Line 5 of the file"]


@pytest.mark.parametrize("asked", ["npp (GtC)", "npp\n(GtC)"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("title", ["", '"Wave 1\nof 3, in 2020",,\n'])
def test_a_heading_with_a_line_break(tmp_path, asked, end, title):
    (path := tmp_path / "runs.csv").write_text(f'{title}"the\nrate","npp\n(GtC)",z\n1,2,3\n4,5,6\n', newline=end)
    data = em.read(path, "the rate", [asked])
    assert (data.outputs, data.x.tolist(), data.y.tolist()) == ([asked], [[1], [4]], [[2], [5]])


@pytest.mark.parametrize("row", ["#layers,1,5", "# b,1,5", "  #b,1,5", "#b,1", "#b,NA,NA"])
@pytest.mark.parametrize("form", ["name,lower,upper\n{}\na,0,1\n", "# name,lower,upper\na,0,1\n{}\n"])
def test_a_row_that_starts_with_a_hash_is_neither_dropped_nor_guessed_at(form, row):
    with pytest.raises(em.DataError, match=r"Line [23] of the file starts with #.*delete it.*in quotes"):
        parsed(form.format(row))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ('name,lower,upper\na,0,1\n"#layers",1,5\n', ["a", "#layers"]),
        ("name,lower,upper\n#layers,1,5\n#tiles,1,9\n", ["#layers", "#tiles"]),
        ("name,lower,upper\n#1,1,5\nb,1,9\n", ["#1", "b"]),
        ("name,lower,upper\n# soil\na,0,1\n# changed on 3 May\nb,1,9\n", ["a", "b"]),
        ("# name lower upper\na 0 1\n# name lower upper\n# changed on 3 May\nb 1 9\n", ["a", "b"]),
        ("# name lower upper\n# old 0 2\na 0 1\nb 1 9\n", ["a", "b"]),
        ("```csv\nname,lower,upper\na,0,1\nb,1,9\n```\n", ["a", "b"]),
    ],
)
def test_names_and_remarks_that_start_with_a_hash(text, names):
    assert parsed(text).text("name") == names


def test_a_first_heading_may_start_with_a_hash(tmp_path):
    (path := tmp_path / "runs.csv").write_text("#layers,y\n1,2\n3,4\n")
    assert em.read(path, "#layers", "y").x.tolist() == [[1], [3]]


def test_a_row_of_dashes_for_units_is_no_row(tmp_path):
    (path := tmp_path / "rows.csv").write_text("date,gpp,et\n,-,-\n2004-07-10,1.5,2\n2004-07-11,2.5,3\n")
    np.testing.assert_array_equal(as_matrix(path, ["gpp"])[0], [[1.5], [2.5]])
    assert read_series(path, ["gpp", "et"], None, 0.1).values["row"].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(("site", "cause"), [("", "row 2 .* has no site"), ("Sorø.", "more than one way")])
def test_a_series_does_not_make_a_new_site_of_a_slip(tmp_path, site, cause):
    (path := tmp_path / "series.csv").write_text(f"site,year,gpp\nSorø,2001,1\n{site},2002,2\n", encoding="utf-8")
    with pytest.raises(em.DataError, match=cause):
        read_series(path, ["gpp"], None, 0.1)
