"""Editing namelists. gfortran reads generated ones before and after, and says what changed."""

import random
import re
import shutil
import subprocess
import warnings
from collections import Counter

import pytest
from helpers.namelists import GROUPS, READER, STORAGE, Namelist

import emulators as em


@pytest.fixture(scope="module")
def gfortran_reads(tmp_path_factory):
    """From texts to each one's values, by group and cell. The cell `s` has the strings, and `status` the iostat."""
    if not shutil.which("gfortran"):
        pytest.skip("needs gfortran")
    folder = tmp_path_factory.mktemp("reader")
    (folder / "reader.f90").write_text(READER)
    subprocess.run(["gfortran", "reader.f90", "-o", "reader"], cwd=folder, check=True)

    def read(texts):
        for i, text in enumerate(texts):
            (folder / str(i)).write_bytes(text.encode())
        paths = "".join(f"{i}\n" for i in range(len(texts)))
        printed = subprocess.run(["./reader"], cwd=folder, input=paths, text=True, capture_output=True, check=True)
        lines = iter(printed.stdout.splitlines())

        def group():
            return dict(zip(["status", *STORAGE], map(float, next(lines).split()), strict=True)) | {"s": next(lines)}

        return [{name: group() for name in GROUPS} for _ in texts]

    return read


def edited(folder, text, values, multipliers=None):
    (folder / "in.nml").write_bytes(text.encode())
    shutil.rmtree(folder / "runs", ignore_errors=True)
    (run,) = em.write_runs(values, folder / "runs", namelist=folder / "in.nml", multipliers=multipliers)
    return (run / "in.nml").read_bytes().decode()


def checked_edits(folder, gfortran_reads, seeds, doubtful):
    """Counts the outcomes. Only a doubtful namelist may be refused, and no edit may be wrong."""
    namelists = [Namelist(random.Random(seed), doubtful) for seed in seeds]
    originals = gfortran_reads([namelist.for_gfortran(namelist.text) for namelist in namelists])
    outcomes, edits = Counter(), []
    for namelist, before in zip(namelists, originals, strict=True):
        if any(values["status"] for values in before.values()) or not (parameters := namelist.parameters(before)):
            outcomes["unusable"] += 1
            continue
        values = {name: [value] for name, _, _, value, _ in parameters}
        try:
            with warnings.catch_warnings():
                if doubtful:
                    warnings.filterwarnings("ignore", ".*taken to run on")
                text = edited(folder, namelist.text, values, [name for name, *_, scales in parameters if scales])
        except em.DataError as error:
            reasons = "only the declaration|compilers count|no place for .*[oq]|several values"
            assert doubtful and re.search(reasons, str(error), re.IGNORECASE), (namelist.text, values, error)
            outcomes["refused"] += 1
            continue
        for _, group, cells, value, multiplies in parameters:
            before[group] |= {cell: before[group][cell] * value if multiplies else value for cell in cells}
        free = {(group, cells[0][0]) for _, group, cells, *_ in parameters}
        assert re.fullmatch(namelist.unchanged_but_for(free), text), (namelist.text, text)
        edits.append((namelist, values, text, before))
    found = gfortran_reads([namelist.for_gfortran(text) for namelist, _, text, _ in edits])
    for (namelist, values, text, expected), after in zip(edits, found, strict=True):
        assert after == expected, (namelist.text, values, text)
    return outcomes + Counter(confirmed=len(edits))


@pytest.mark.parametrize("count", [250, pytest.param(10_000, marks=pytest.mark.long)])
@pytest.mark.parametrize(("doubtful", "share"), [(False, 0.9), (True, 0.6)])
def test_gfortran_reads_the_named_values_changed_and_no_others(tmp_path, gfortran_reads, count, doubtful, share):
    outcomes = checked_edits(tmp_path, gfortran_reads, range(count), doubtful)
    assert outcomes["confirmed"] > share * count, outcomes


@pytest.mark.parametrize(
    ("body", "name", "multiplies", "old", "new"),
    [
        ("d = 1., 2*, 4.", "d(4)", False, "4.", "2.0"),
        ("d = 1., 2* 4.", "d", True, "1., 2* 4.", "2.0, 2* 8.0"),
        ("k = 1.\nk = 3.", "k", False, "1.\nk = 3.", "2.0\nk = 2.0"),
        ("d(0:2) = 3*5.", "d(0)", True, "3*5.", "10.0, 2*5."),
        ("d = 1., 3.\nd(0) = 5.", "d(0)", True, "5.", "10.0"),
        ("d(2) = 1., 3.", "d(2:)", True, "1., 3.", "2.0, 6.0"),
        ("d = 1., ! trees\n 3.", "d", True, "1., ! trees\n 3.", "2.0, ! trees\n 6.0"),
        ("d = 1. ! trees\n 3.", "d(2)", True, "3.", "6.0"),
        ("d = {{ member }}, 3.", "d(2)", True, "{{ member }}, 3.", "run0001, 6.0"),
        ("d = {{ d(3) * 1, 1 }}, 3.", "d(3)", True, "{{ d(3) * 1, 1 }}, 3.", "2, 2, 6.0"),
        ("ref(1:3,2) = 1., 3., 5.", "ref(3,2)", True, "5.", "10.0"),
        ("ref(1:3,2) = 5., 7.", "ref(1:3,2)", True, "5., 7.", "10.0, 14.0"),
        ("ref(:,2) = 5., 7.", "ref(:,2)", True, "5., 7.", "10.0, 14.0"),
        ("p(1)%a = 1.\np(2)%a = 3.", "p%a", True, "1.\np(2)%a = 3.", "2.0\np(2)%a = 6.0"),
        ("p(1)%a = 7.\np(2) = 1., 3.", "p(2)", True, "1., 3.", "2.0, 6.0"),
        ("p(1) = 1., 3.\np(1)%a = 7.", "p(1)%a", True, "7.", "14.0"),
    ],
)
def test_a_parameter_finds_its_values(tmp_path, body, name, multiplies, old, new):
    text = f"&g\n{body}\n/\n"
    assert edited(tmp_path, text, {name: [2.0]}, [name] * multiplies) == text.replace(old, new)


@pytest.mark.parametrize(
    ("body", "name", "message"),
    [
        ("p(1) = 1., 2., 3.\np(2) = 4., 5., 6.", "p(2)", "could mean either"),
        ("p(1) = 1., 2., 3.\np(2) = 4., 5., 6.", "p(3)", "could mean either"),
        ("p(1) = 1., 2., 3.", "p(1)", "could mean either"),
        ("p(1) = 'oak', 2., 3.", "p(2)", "not among them"),
        ("p(1) = 1., T", "p(1)", "both numbers and logicals"),
        ("p(1:2) = 1., 2., 3., 4.", "p(2)", "its components"),
        ("p(1)%a = 7.\np(1) = 1., 2.", "p(1)%a", "its components"),
        ("p(1)%a = 7.\np(2) = 1., 2.", "p%a", "its components"),
        ("d = 1., 2., 3.", "d(0)", "where the array starts"),
        ("d(0) = 5.\nd = 1., 2., 3.", "d(1)", "where the array starts"),
        ("m = 1., 2., 3., 4.", "m(1,2)", "the array's shape"),
        ("m(1,2) = 5.\nm = 1., 2., 3., 4.", "m(1,2)", "the array's shape"),
        ("m(1,2) = 5.", "m(3)", "with 1 and with 2 subscripts"),
        ("d = 1., ! trees\n 3., 5.", "d(2)", "compilers count differently"),
        ("d = 1.\n , 3., 5.", "d(2)", "compilers count differently"),
        ("p(1:2)%w(1) = 1., 2.", "p(2)%w(1)", "compilers count differently"),
        ("d = 1., &\n 3.", "d", "line 2 has '&'"),
        ("d(1:2:0) = 1.", "d", "line 2"),
    ],
)
def test_what_the_text_does_not_settle_is_refused(tmp_path, body, name, message):
    with pytest.raises(em.DataError, match=message):
        edited(tmp_path, f"&g\n{body}\n/\n", {name: [2.0]}, [name])


def test_a_list_is_said_to_run_on_where_only_that_gives_the_element(tmp_path):
    with pytest.warns(em.EmulatorWarning, match="taken to run on"):
        assert edited(tmp_path, "&g d(2) = 1., 3., 5. /", {"d(3)": [7.5]}) == "&g d(2) = 1., 7.5, 5. /"


@pytest.mark.parametrize(
    "text",
    [
        "# &a k = 1 /\n &A\n#k = 3,\n k = 5.,\n &\n\nk = 4 is unused\n &B\n j = 1, &\n",
        "$Id: land.nml $\n$b j = 1 $end $a k = 5. $\n",
        "&b j = 1 / ! was a/ &a k = 1 /\n&a k = 5. /",
        "&b s = 'one\n&a k = 1 /' /\r&a k = 5.\r &\r",
    ],
)
def test_groups_are_found_and_ended(tmp_path, text):
    assert edited(tmp_path, text, {"k": [2.5]}) == text.replace("5.", "2.5")
