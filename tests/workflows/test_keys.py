"""The keys of the commands: the forms that each type takes, and their way to the functions."""

from dataclasses import dataclass, fields, is_dataclass
from inspect import signature
from pathlib import Path
from typing import Any, get_type_hints

import pytest
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf

import emulators as em
from emulators.cli import COMMANDS
from emulators.workflows import calibrate, config, importance, keys, optimise, screen, study, wave
from emulators.workflows.config import as_keys, schema_of, with_keys
from emulators.workflows.keys import CountOrRows, Matrix, Names, PerCell, Sources


def converted(value, kind):
    return as_keys({"key": value}, dataclass(type("Keys", (), {"__annotations__": {"key": kind}}))).key


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        (Names, 2020, "2020"),
        (Names, [2020, 1.5, False, "a"], ["2020", "1.5", "False", "a"]),
        (bool | Names, 2020, "2020"),
        (bool | Names, False, False),
        (bool | int, 1, 1),
        (bool | int, "yes", True),
        (int, 1e6, 1_000_000),
        (int, "7", 7),
        (float, 3, 3.0),
        (CountOrRows, 1e6, 1_000_000),
        (CountOrRows, "100", "100"),
        (PerCell, 0, 0),
        (PerCell, 2.0, 2.0),
        (PerCell, {2020: 0.5}, {"2020": 0.5}),
        (Sources, [{2050: [1, "b.nc"]}, "c.nc"], [{"2050": ["1", "b.nc"]}, "c.nc"]),
        (Matrix | dict[str, Matrix], {"north": [[1, 0], [0, 1]]}, {"north": [[1.0, 0.0], [0.0, 1.0]]}),
        (dict[str, float], {"a": "inf"}, {"a": float("inf")}),
        (Path | None, "~/out", Path.home() / "out"),
        (Path | None, None, None),
        (Path | None, "", None),
    ],
)
def test_a_value_keeps_a_form_that_is_allowed_and_else_takes_the_nearest(kind, value, expected):
    assert repr(converted(value, kind)) == repr(expected)


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        (int, True, "key: it must be a whole number; not True"),
        (int, None, "a whole number; not None"),
        (CountOrRows, 1.5, "a whole number, or text"),
        (bool, "perhaps", "true or false"),
        (Names | None, {"a": 1}, r"text, or a list such as \[A,B\], or null"),
        (dict[str, Names], {"soil": ["clay", ["sand"]]}, r"key\.soil\[1\]: it must be text"),
        (keys.ObservedKeys, 3, "a mapping"),
        (keys.ObservedKeys, {"sd": 1}, r"Give a value for key\.discrepancy"),
        (keys.ObservedKeys, {"sds": 1}, r"Did you mean 'key\.sd'"),
    ],
)
def test_any_other_value_is_refused_with_the_forms_that_would_do(kind, value, message):
    with pytest.raises(em.EmulatorError, match=message):
        converted(value, kind)


def annotations(schema):
    for kind in get_type_hints(schema).values():
        yield from annotations(kind) if is_dataclass(kind) else [kind]


@pytest.mark.parametrize("command", sorted(set(COMMANDS) - {"demo"}))
def test_a_commands_config_and_its_typed_keys_agree(command):
    with initialize_config_module("emulators.conf", version_base="1.3"):
        defaults = compose(command)
    for key in OmegaConf.missing_keys(defaults):
        OmegaConf.update(defaults, key, "given")
    assert isinstance(config.typed(defaults, schema_of(command)), schema_of(command))
    assert Any not in annotations(schema_of(command))


def test_an_argument_comes_from_the_call_or_else_the_last_key_that_is_not_null():
    def function(sd, discrepancy="default"):
        return sd, discrepancy

    first, last = keys.ObservedKeys(1, None, None, None), keys.ObservedKeys(2, None, None, None)
    assert with_keys(function, first, last)() == (2, "default")
    assert with_keys(function, keys.ObservedKeys(1, 3, None, None), last)(0) == (0, 3)
    assert with_keys(function, keys.ObservedKeys(1, 3, None, None))(discrepancy=None) == (1, None)


def names(schema, but=""):
    return {field.name for field in fields(schema)} - set(but.split())


NOT_OF_GRIDS = "path key periods first_run weights grid stream scratch synthetic_runs synthetic_cells"
NOT_OPTIONS = """checkpoint observations observed data model derived rollout simulator flux_table sites mcmc out title
device"""


@pytest.mark.parametrize(
    ("function", "keys"),
    [
        (em.read, names(keys.WeightedRunsKeys, "path")),
        (em.read_grid, names(study.DataKeys, NOT_OF_GRIDS)),
        (em.stream, {"inputs", "outputs", "space", "scratch", "keep_extremes"}),
        (em.split_cells, names(study.SplitKeys)),
        (em.Observations.read, names(keys.ObservedKeys)),
        (em.fit, {"seed", "transforms", "bounds", "components", "tune", "device", "budgets", *study.STATE_KEYS}),
        (em.rolled_out, names(keys.RolloutKeys, "path where units rename disturbed initial_year")),
        (em.history_match, names(study.AnalysisKeys, "conflicts next_wave periods weights resolution")),
        (em.history_match, {"observation_covariance", "seed"}),
        (em.within_limits, {"candidates", "space", "keep", "seed"}),
        (em.grid_scores, {"periods", "weights", "resolution"}),
        (em.failure_analysis, {"key", "where", "collapsed", "keep_extremes", "periods"}),
        (em.sobol, {"outputs", "space", "second_order", "groups"}),
        (em.shapley, names(study.ShapleyKeys)),
        (em.screen, names(screen.ScreenKeys, "data out title")),
        (em.importance, names(importance.ImportanceKeys, "data ampsit select convergence out title")),
        (em.convergence, {"methods", "sizes", "tolerance", "settings", "samples", "device", "workers", "seed"}),
        (em.calibrate, names(calibrate.CalibrateKeys, NOT_OPTIONS)),
        (em.optimise, {"budget", "seed", "method", "batch", "initial", "patience"}),
        (em.Program, names(optimise.ProgramKeys)),
        (em.record_runs, {"key", "variables", "replace"}),
        (em.write_runs, names(keys.RunFolderKeys)),
        (em.Study.start, {"folder", "device", *wave.STEPS["start"]}),
        (em.Study.propose, {"n", "method", "risk", "replace"}),
        (em.Study.write_runs, names(keys.RunFolderKeys)),
        (em.Study.record, set(wave.STEPS["record"])),
        (em.Study.import_runs, set(wave.STEPS["import"]) - {"results"}),
    ],
    ids=lambda value: getattr(value, "__qualname__", ""),
)
def test_the_keys_that_are_handed_on_by_name_are_arguments(function, keys):
    """If an argument were renamed, its key would be ignored."""
    assert keys <= signature(function).parameters.keys()


def test_calibrate_hands_on_all_the_options():
    assert names(calibrate.CalibrateKeys, NOT_OPTIONS) | {"sd"} <= calibrate.OPTIONS
