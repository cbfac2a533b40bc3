"""Tables of observations and of parameters: fill values, and rows that contradict themselves."""

import pytest

import emulators as em


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "table.csv").write_text(text.replace(" ", "\n") + "\n")
        return tmp_path / "table.csv"

    return save


@pytest.mark.parametrize("fill", ["-9999", "-999.9", "-99", "-32768", "1e20", "9.97e36"])
def test_a_fill_value_is_no_observation_error_or_limit(saved, fill):
    for text, cause in {
        "name,lower,upper y,{0},5": "a fill value for a limit",
        "name,lower,upper y,1,{0}": "a fill value for a limit",
        "name,value,sd y,1,{0}": "a fill value for its sd",
        "name,value,sd,discrepancy y,1,2,{0}": "a fill value for its discrepancy",
    }.items():
        with pytest.raises(em.DataError, match=f"of y has {cause}"):
            em.Observations.read(saved(text.format(fill)))
    for text in ("name,lower,upper y,1,2 z,{0},{0}", "name,value,sd y,1,2 z,{0},{0}", "name,value,sd y,1,2 z,{0},"):
        with pytest.warns(em.EmulatorWarning, match="Skipped 1 observation with no value: z"):
            assert em.Observations.read(saved(text.format(fill))).names == ["y"]
    text = "name,value,sd,lower,upper y,3,1,{0},{0} z,{0},{0},2,10"
    observed = em.Observations.read(saved(text.format(fill)))
    assert observed.to_frame()[["value", "sd", "lower", "upper"]].values.tolist() == [[3, 1, 1, 5], [6, 2, 2, 10]]


@pytest.mark.parametrize("fill", ["-9999", "-99.9", "1e20"])
def test_a_fill_value_is_no_bound_or_default(saved, fill):
    for text in ("name,lower,upper a,{},5", "name,lower,upper a,0,{}", "name,default,percent a,2,{}"):
        with pytest.raises(em.DataError, match="'a' has the fill value"):
            em.Space.read(saved(text.format(fill)))
    assert em.Space.read(saved(f"name,lower,upper,default a,0,1,{fill}"))["a"].default is None


@pytest.mark.parametrize("ends", [(-99, -80), (-99, 99), (-1200, -999), (1e18, 1e20), (0, 9999)])
def test_a_code_among_numbers_of_its_size_is_a_number(saved, ends):
    path = saved("name,lower,upper a,{},{}".format(*ends))
    assert em.Space.read(path) == em.Space({"a": ends})
    assert em.Observations.read(path).lower.tolist() == [ends[0]]


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (em.Observations.read, "name,value,lower,upper y,2.5,1,2", "value outside its own limits"),
        (em.Observations.read, "name,value,sd,lower,upper y,-1,1,0,inf", "value outside its own limits"),
        (em.Observations.read, "name,value,sd,lower,upper y,1.5,4,1,2", "sd that is larger than the whole range"),
        (em.Space.read, "name,lower,upper,default a,0,1,2", "default of 'a', 2, is outside its bounds, 0 to 1"),
        (em.Space.read, "name,lower,upper,default,scale a,1,9,0,log", "outside its bounds"),
        (em.Space.read, "name,lower,upper,scale a,0,9,log", "log scale needs bounds above zero"),
    ],
)
def test_a_row_that_contradicts_itself_is_refused(saved, read, text, cause):
    with pytest.raises(em.DataError, match=cause):
        read(saved(text))


def test_rows_that_only_look_odd(saved):
    observed = em.Observations.read(saved("name,value,sd,lower,upper y,2,0.5,1,2 z,5,0.01,0,100 lw,-99.001,2,,"))
    assert observed.value.tolist() == [2, 5, -99.001]
    space = em.Space.read(saved("name,lower,upper,default,kind held,2,2,1,value more,1.5,2,,multiplier"))
    assert em.Space.read(space.to_frame()) == space
