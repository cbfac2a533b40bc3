"""Files as people save them give the clean file's numbers, or a message that names the cause."""

import gzip

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, strategies as st

import emulators as em
from emulators.data.io.formats import read_table
from emulators.data.io.text import decode

CLEAN = "member,a,é b,y\nNA,0.5,1,0.001\n007,1.25,2,-3.5\nr3,2.5,4,12.75\n"
X, Y = [[0.5, 1], [1.25, 2], [2.5, 4]], [[0.001], [-3.5], [12.75]]
SPACED = CLEAN.replace("é b", '"é b"').replace(",", "   ")

VARIANTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs with decimal commas": CLEAN.replace(",", "\t").replace(".", ","),
    "pipes": CLEAN.replace(",", "|"),
    "spaces": "  " + SPACED.replace("\n", " \n  "),
    "spaces under a long title": "My ensemble of the first wave\nrun on the cluster\n" + SPACED,
    "header as a comment": "# made by a script\n# " + SPACED,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "end-of-file mark": CLEAN + "\x1a",
    "no final newline": CLEAN.strip(),
    "blank rows": "\n" + CLEAN.replace("\n007", "\n\n,,,\n007") + "\n\n",
    "title": "Wave 1 of my ensemble\n\n" + CLEAN,
    "title padded by a spreadsheet": "Wave 1,,,\n,,,\n" + CLEAN,
    "title with a number": "Results,JULES,,\nVersion,7,,\n" + CLEAN,
    "title with commas": "JULES, first wave, Exeter, 2024\n\n" + CLEAN,
    "units in a second comment": "# " + SPACED.replace("\n", "\n# - m m kg\n", 1),
    "comments": "# a, b, c, d\n" + CLEAN.replace("\nr3", "\n# rerun\nr3"),
    "stray spaces": CLEAN.replace(",", " , "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": CLEAN.replace("\n", ",\n").replace("y,\n", "y\n"),
    "quoted": "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in CLEAN.splitlines()),
    "fortran": CLEAN.replace("0.001", "1.0D-3"),
    "unicode minus": CLEAN.replace("-", "−"),
    "decomposed accent": CLEAN.replace("é", "e\u0301"),
    "r row names": SPACED.replace("member", ""),
    "pandas index": CLEAN.replace("member", ""),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows": CLEAN.encode("cp1252"),
}


def write(tmp_path, content, name="données.csv"):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_gives_the_clean_result(tmp_path, variant):
    data = em.read(write(tmp_path, VARIANTS[variant]), ["a", "é b"], ["y"])
    assert (data.members, data.x.tolist(), data.y.tolist()) == (["NA", "007", "r3"], X, Y)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("a,y\n", "no usable run"),
        ("1,2\n3,4\n", "no row of column names"),
        ("a,y,a\n1,2,3\n", "repeat: 'a'"),
        ("a,y\n1,2\n2,oops\n", "'oops' in data row 2"),
        ("a\ty\n1\t1,234\n2\t2,500\n", "decimals or thousands"),
        ("a;y\n1;1.234,5\n2;3,5\n", "decimals or thousands"),
        ("a,y\n1,2\n2,3\n3,4,5,6\n4,5\n", "line 4"),
        ("a;y\n1,5;1.458\n2,5;920\n", "decimals or thousands"),
        ("run,a,y\n1,0.5,2,3\n2,0.7,4,5\n", "3 names, but its rows have 4"),
        ("a,y,\n1,0.5,2\n2,0.7,4\n", "may be row names"),
        ("a,y,\n1,0.5,2,\n2,0.7,4,\n", "may be row names"),
        ("a;y\n0.25;1,500\n2.5;60\n", "decimals or thousands"),
        ("a z y\nm m kg\n1 2 3\n", "'m' in data row 1"),
        ("a,y\n0.1,2,3\n0.2,4,5\n", "2 names, but its rows have 3"),
        ("a,y,z\n1,2,3\n2,3\n3,4,5\n", "Line 3 .* too few cells"),
        ("a b y\n1 2 3\n2 3\n3 4 5\n", "fewer than 3 values"),
        (b"\x89HDF\r\n\x1a\n\0\0\0\x81\x8d", "not a text table"),
    ],
)
def test_unclear_file_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(em.DataError, match=cause):
        em.read(write(tmp_path, content), ["a"], ["y"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("word", ["°", "°C", "µmol", "é", "±5%", "€", "½", "m²", "coding: koi8-r é"])
@pytest.mark.parametrize("form", ["{}", "a,{}\n1,2\n", "a,b\n" + "1,2\n" * 5000 + "{},3\n"], ids=len)
def test_one_odd_letter_is_decoded_rightly(encoding, word, form):
    assert decode(form.format(word).encode(encoding)) == form.format(word)


def test_any_bytes_are_some_text():
    assert (decode(b""), decode(b"\x81\xb0")) == ("", "\x81°")


def test_a_damaged_archive_is_named(tmp_path):
    whole = gzip.compress(CLEAN.encode())
    with pytest.raises(em.DataError, match=r"Cannot read .*runs\.csv\.gz"):
        em.read(write(tmp_path, whole[:10] + b"\xff" + whole[11:], "runs.csv.gz"), "a", "y")


def test_short_line_of_a_failed_run_and_a_total_row(tmp_path):
    with pytest.warns(em.EmulatorWarning, match=r"summary row, by its name: Total.\n.*no output: r4"):
        assert em.read(write(tmp_path, CLEAN + "r4,3,5\nTotal,7.25,12,9.251\n"), ["a", "é b"], ["y"]).y.tolist() == Y


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("code != '01'", ["r2"]),
        ("code == 1 and y != 'crashed'", ["r1", "r4"]),
        ("not flag & y != 'crashed'", ["r2", "r4"]),
        ("flag == true", ["r1"]),
        ("(1 < 2 * a - 1 <= 3) | (run in ['r4'])", ["r2", "r4"]),
    ],
)
def test_conditions_on_codes_flags_and_words(tmp_path, where, kept):
    path = write(
        tmp_path, "run,code,flag,a,y\nr1,01,true,1,5\nr2,02,false,2,6\nr3,01,false,3,crashed\nr4,01,false,4,8\n"
    )
    assert em.read(path, "a", "y", where=where).members == kept
    with pytest.raises(em.DataError, match="'crashed'"):
        em.read(path, "a", "y", where="y != 0")


@pytest.mark.parametrize("name", ["absent.csv", "junk.nc", "junk.parquet", "junk.csv.gz", "junk.xlsx"])
def test_unreadable_file_is_named(tmp_path, name):
    path = tmp_path / name if name == "absent.csv" else write(tmp_path, "junk", name)
    with pytest.raises(em.DataError, match=name):
        em.read(path, ["a"], ["y"])


def test_every_container_gives_the_same_ensemble(tmp_path, runs):
    dataset = runs.rename_axis("realisation").to_xarray()
    runs.to_parquet(tmp_path / "runs.parquet")
    dataset.to_netcdf(tmp_path / "runs.nc")
    packed = write(tmp_path, gzip.compress(runs.to_csv(index=False).encode()), "runs.csv.gz")
    sources = [runs, dataset, runs.to_dict("list"), packed, tmp_path / "runs.parquet", tmp_path / "runs.nc"]
    assert len({em.read(source, "a:c", ["y", "z"]).hash for source in sources}) == 1


def test_netcdf_units_packing_and_fields(tmp_path):
    dataset = xr.Dataset(
        {
            "a": ("member", [1.0, 2, 3], {"units": "m"}),
            "y": (("time", "member"), [[1.5, np.nan, 2.5]], {"units": "days"}),
            "map": (("member", "lat"), np.ones((3, 2))),
        },
        {"member": ["p", "q", "r"]},
    )
    dataset.to_netcdf(tmp_path / "x.nc", encoding={"y": {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -1}})
    with pytest.warns(em.EmulatorWarning, match="failed.*q"):
        data = em.read(tmp_path / "x.nc", "a", "y")
    assert (data.y.tolist(), data.units, data.space["a"].units) == ([[1.5], [2.5]], {"y": "days"}, "m")
    assert em.read(tmp_path / "x.nc", "a", "map").fields["map"].dims == ("lat",)
    with pytest.raises(em.DataError, match=r"'map'.*\(member, lat\)"):
        em.read(tmp_path / "x.nc", "map", "a")


@given(
    st.lists(st.tuples(*[st.floats(allow_nan=False, allow_infinity=False)] * 3), min_size=1, max_size=8),
    st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", "."), (" ", ".")]),
)
def test_numbers_survive_any_dialect_exactly(tmp_path_factory, rows, dialect):
    path = tmp_path_factory.mktemp("dialect") / "table.txt"
    pd.DataFrame(rows, columns=list("abc")).to_csv(path, sep=dialect[0], decimal=dialect[1], index=False)
    np.testing.assert_array_equal(read_table(path).matrix(list("abc")), rows)
