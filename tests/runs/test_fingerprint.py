"""A folder refuses a simulator that has been edited, and resumes with one that would give the same results."""

import ctypes
import importlib
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
from helpers.batches import SPACE, batches, rows

import emulators as em
from emulators.cli import main
from emulators.runs.batches import Runner

FILES = {
    "study/model.py": '''
"""A synthetic model."""
import argparse, dataclasses, enum, functools, logging, threading
from pathlib import Path
from typing import NamedTuple

import numpy as np, pandas as pd, xarray as xr
from scipy.interpolate import interp1d

import soils
from land.canopy import shade

BUDGET = 10
SEED = 3
OFFSET = 0.25  # a constant
HERE = Path(__file__).parent
CONFIG = {"rate": 1.5, "budget": 11}
ARGUMENTS = argparse.Namespace(gain=2.5, budget=12)
STATE = {"a": None, "lag": 3.5}
DEPTHS = np.array([0.1, 0.4])
TABLE = pd.DataFrame({"site": ["oak"], "lai": [4.5]})
FIELD = xr.DataArray([5.5], {"lat": [50]})
CURVE = interp1d([0, 10], [0, 6.5])
RANDOM = np.random.default_rng(SEED)
LOG, LOCK = logging.getLogger(__name__), threading.Lock()
calls, cache, count = [], {}, 0

class Cover(enum.Enum):
    TREE = 7.5

class Roots(NamedTuple):
    reach: float = 8.5

@dataclasses.dataclass
class Stand:
    height: float
    budget: int = 13
    uses: int = 0

    @property
    def mass(self):
        self.uses += 1
        self.last = self.uses
        return self.height * 9.5

    def plot(self):
        return "green"

STAND = Stand(10.5)

@functools.cache
def spun_up(years=20):
    return years * 11.5

def run(x):
    """The loss."""
    global count
    from land import snow
    count += 1
    calls.append(x)
    STATE["a"] = x[0]
    cache.setdefault(tuple(x), len(calls) + count)
    with LOCK:
        LOG.debug("%s", HERE / "forcing.csv")
    parts = [OFFSET, CONFIG["rate"], ARGUMENTS.gain, sum(STATE.values()), DEPTHS.sum(), TABLE.lai[0], FIELD.item()]
    parts += [CURVE(x[0]), RANDOM.random(), Cover.TREE.value, Roots().reach, STAND.mass, spun_up()]
    return float(sum(parts) + soils.porosity() + shade(x) + snow.ALBEDO)

def report():
    return "unused"
''',
    "study/soils.py": "CLAY = 12.5\nFIGURE = 'a.png'\ndef porosity():\n    return CLAY\n",
    "study/land/__init__.py": "",
    "study/land/canopy.py": "from .light import K\ndef shade(x):\n    return sum(K * a for a in x)\n",
    "study/land/light.py": "K = 13.5\n",
    "study/land/snow.py": "from . import ice  # only when it runs\nALBEDO = ice.ALBEDO\n",
    "study/land/ice.py": "ALBEDO = 14.5\n",
}


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
        Path(name).chmod(0o755 if text.startswith("#!") else 0o644)


def edit(old, new):
    """In the one source that has it."""
    sources = [path for path in Path("study").rglob("*") if path.is_file() and "out" not in path.parts]
    (path,) = (path for path in sources if old.encode() in path.read_bytes())
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports the model afresh, as a new process would."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write(FILES)

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] in ("model", "soils", "land")]:
            del sys.modules[name]

    def load(folder="study"):
        forget()
        monkeypatch.syspath_prepend(tmp_path / folder)
        return importlib.import_module("model")

    yield load
    forget()


@pytest.mark.parametrize(
    ("old", "new", "label"),
    [
        ("0.25", "0.26", "OFFSET"),
        ("sum(parts) +", "sum(parts) -", "the code of the simulator"),
        ('"rate": 1.5', '"rate": 1', "'rate' in CONFIG"),
        ("gain=2.5", "gain=2", "gain in ARGUMENTS"),
        ('"lag": 3.5', '"lag": 3', "'lag' in STATE"),
        ("0.4]", "0.5]", "DEPTHS"),
        ("[4.5]", "[4.0]", "TABLE"),
        ("[50]", "[51]", "FIELD"),
        ("6.5", "6.0", "CURVE"),
        ("SEED = 3", "SEED = 4", "SEED"),
        ("rng(SEED)", "rng(SEED + 1)", "the definition of RANDOM"),
        ("7.5", "7.0", "_value_ in"),
        ("8.5", "8.0", "the default of reach"),
        ("9.5", "9.0", "mass in Stand"),
        ("10.5", "10.0", "height in STAND"),
        ("11.5", "11.0", "spun_up"),
        ("years=20", "years=30", "the default of years in spun_up"),
        ("12.5", "12.0", "soils.CLAY"),
        ("13.5", "13.0", "land.canopy.K"),
        ("14.5", "14.0", "the module land.ice"),
    ],
)
def test_an_edit_of_anything_that_the_function_draws_on_is_refused(load, old, new, label):
    batches(load().run, rows(1), folder="study/out")
    edit(old, new)
    with pytest.raises(em.EmulatorError, match=f"What differs: [^.]*{label}"):
        batches(load().run, None, folder="study/out")


def test_edits_that_cannot_change_a_result_and_a_move_do_not_block_a_resume(load):
    batches(load().run, rows(1), folder="study/out")
    for old, new in {
        "BUDGET = 10": "BUDGET = 100\n\n\n",
        '"budget": 11': '"budget": 110',
        "budget=12": "budget=120",
        "int = 13": "int = 130",
        "# a constant": "# in metres",
        '    """The loss."""\n': "    # It has no docstring now.\n",
        "parts": "terms",
        "green": "red",
        "unused": "idle",
        "a.png": "b.png",
        "# only when it runs": "",
    }.items():
        edit(old, new)
    Path("elsewhere").mkdir()
    Path("study").rename("elsewhere/moved")
    model = load("elsewhere/moved")
    assert len(batches(model.run, None, rows(2), folder="elsewhere/moved/out")) == 2 and model.count == 1
    shutil.move("elsewhere/moved/out", "alone")
    assert len(batches(load("elsewhere/moved").run, None, None, folder="alone")) == 2


def test_the_state_that_runs_leave_behind_is_no_edit_but_a_changed_value_beside_it_is(load):
    model = load()
    batches(model.run, rows(1), folder="first")
    model.run(np.zeros(2))
    batches(model.run, rows(1), folder="second")
    assert len(batches(model.run, None, rows(2), folder="first")) == 2
    model.STATE["lag"] = 0
    with pytest.raises(em.EmulatorError, match="'lag' in STATE"):
        batches(model.run, None, folder="first")
    assert len(batches(load().run, None, folder="second")) == 1


def test_a_file_that_was_edited_after_its_import_is_noticed(load):
    model = load()
    batches(model.run, rows(1), folder="out")
    edit("12.5", "12.0")
    with pytest.raises(em.EmulatorError, match=r"the file of soils \(reload it\)"):
        batches(model.run, None, folder="out")


def test_a_notebook_has_no_file(tmp_path, monkeypatch):
    notebook = ModuleType("notebook")
    monkeypatch.setitem(sys.modules, "notebook", notebook)
    cell = "class Model:\n def __call__(self, x): return self.step(x)\n def step(self, x): return K * x[0]\n"
    for _ in range(2):
        exec(f"K = 2\n{cell}", vars(notebook))
        batches(notebook.Model(), rows(1), folder=tmp_path)
    notebook.K = 3
    with pytest.raises(em.EmulatorError, match="differs: K"):
        batches(notebook.Model(), None, folder=tmp_path)


def scaled(x, by):
    return float(np.sum(by) * x[0])


class Scaling:
    __slots__ = ("by",)

    def __init__(self, by):
        self.by = by

    def run(self, x):
        return getattr(self, "".join("by")) * x[0]


def network(weight):
    import torch

    layer = torch.nn.Linear(2, 1).double().requires_grad_(False)
    layer.weight[:], layer.bias[:] = weight, 0
    net = torch.nn.Sequential(layer)
    return lambda x: net(torch.tensor(x)).item()


@pytest.mark.parametrize(
    "make",
    [
        lambda c: partial(scaled, by=[c]),
        lambda c: partial(scaled, by=np.full(3, c)),
        lambda c: (lambda table: lambda x: table["c"][0] * x[0])({"c": (c,)}),
        lambda c: np.vectorize(lambda x: c * x[0], signature="(n)->()"),
        lambda c: Scaling(c).run,
        lambda c: em.from_function(lambda x: c * x[:, 0], SPACE),
        network,
    ],
)
def test_bound_values_tell_simulators_apart(tmp_path, make):
    for _ in range(2):
        assert not batches(make(2), rows(5), folder=tmp_path)[0].failure
    with pytest.raises(em.EmulatorError, match="simulator has changed"):
        batches(make(3), None, folder=tmp_path)


@pytest.mark.parametrize("model", ["gp", "random_forest"])
def test_an_emulator_is_the_same_after_use_and_after_loading(tmp_path, model):
    table = em.make_design(SPACE, 20).eval("y = a ** 2 + n")
    emulator = em.fit(em.read(table, space=SPACE, outputs=["y"]), model)
    emulator.save(tmp_path / "emulator.safetensors")
    emulator.predict(table[["a", "n"]])
    batches(emulator, rows(1), folder=tmp_path)
    assert len(batches(em.load(tmp_path / "emulator.safetensors"), None, rows(2), folder=tmp_path)) == 2
    with pytest.raises(em.EmulatorError, match="simulator has changed"):
        batches(em.fit(em.read(table[1:], space=SPACE, outputs=["y"]), model), None, folder=tmp_path)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs cc")
def test_a_rebuilt_shared_library_is_noticed(tmp_path):
    def built(answer):
        path = tmp_path / f"{answer}.so"
        source = f"int answer(void) {{ return {answer}; }}"
        subprocess.run(["cc", "-shared", "-xc", "-", "-o", path], input=source, text=True, check=True)
        library = ctypes.CDLL(str(path))
        return lambda x: library.answer()

    batches(built(1), rows(1), folder=tmp_path)
    with pytest.raises(em.EmulatorError, match="differs: library"):
        batches(built(2), None, folder=tmp_path)


PROGRAM = {
    "study/bin/land-model": '#!/bin/sh\n# It starts Python.\nexec "$@"\n',
    "study/driver.py": '"""A driver."""\nimport physics  # its own\nprint("y =", physics.G)\n',
    "study/physics.py": "G = 9.8\n",
    "study/case/soil.nml": "! Soil\n&soil a = 1., n = 2, depth = 3.5 /\n",
    "study/case/forcing.txt": "rain 4.5\n",
    "study/linked.txt": "wind 5.5\n",
    "study/shared.yaml": "step: 6.5\n",
}


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(PROGRAM)
    Path("study/case/wind.txt").symlink_to("../linked.txt")

    def program(folder="study"):
        home = tmp_path / folder
        monkeypatch.setenv("PATH", str(home / "bin"), os.pathsep)
        command = ["land-model", sys.executable, "-B", home / "driver.py", f"--config={home}/shared.yaml"]
        return em.Program(command, template=home / "case", namelist=home / "case/soil.nml")

    return program


def test_a_program_is_known_by_its_files_and_not_by_their_comments_or_place(program):
    assert batches(program(), rows(1), folder="study/out")[0].output["y"] == 9.8
    for old, new, label in [
        ('exec "$@"', '"$@"', "land-model"),
        ('"y ="', '"z ="', "driver.py"),
        ("9.8", "9.81", "the module physics"),
        ("3.5", "3.6", "the file soil.nml"),
        ("4.5", "4.6", "the file forcing.txt"),
        ("5.5", "5.6", "the file wind.txt"),
        ("6.5", "6.6", "shared.yaml"),
    ]:
        shutil.copytree("study", "original", symlinks=True)
        path = next(Path(name) for name, text in PROGRAM.items() if old in text)
        path.write_text(path.read_text().replace(old, new))
        with pytest.raises(em.EmulatorError, match=f"differs: {label}"):
            batches(program(), None, folder="study/out")
        shutil.rmtree("study")
        Path("original").rename("study")
    for old, new in {"It starts": "Starts", "A driver": "Drives", "its own": "", "! Soil": "", " /": "\n/ ! x"}.items():
        path = next(Path(name) for name, text in PROGRAM.items() if old in text and ("/" not in old or "&" in text))
        path.write_text(path.read_text().replace(old, new))
    Path("study/case/.soil.nml.swp").touch()
    Path("study").rename("moved")
    assert len(batches(program("moved"), None, folder="moved/out")) == 1


def test_a_program_that_is_rebuilt_during_its_study_stops_it(program):
    def rebuilding():
        edit("9.8", "9.81")
        return rows(2)

    with Runner(program(), SPACE, folder="out") as runner:
        runner.run(lambda: rows(1))
        Path("study/driver.py").touch()
        runner.run(lambda: rows(3))
        with pytest.raises(em.EmulatorError, match="the module physics"):
            runner.run(rebuilding)


def test_a_folder_without_a_fingerprint_is_checked_by_its_settings_and_then_gets_one(program):
    echo = em.Program(["echo", "{{a}}"], namelist="study/case/soil.nml")
    batches(echo, rows(1), folder="out")
    Path("out/simulator.json").unlink()
    settings = json.loads(Path("out/settings.json").read_text()) | dict.fromkeys(["output", "variables", "stdin"])
    # As release 0.3.0 wrote them.
    settings |= {
        "simulator": ["echo", "{{a}}"],
        "env": None,
        "multipliers": None,
        "code of the simulator": "2f802f68b564f892",
    }
    Path("out/settings.json").write_text(json.dumps(settings))
    edit("3.5", "3.6")
    with pytest.raises(em.EmulatorError, match="differs: code of the simulator"):
        batches(echo, None, folder="out")
    edit("3.6", "3.5")
    assert len(batches(echo, None, folder="out")) == 1
    edit("! Soil", "! The soil")
    assert len(batches(echo, None, folder="out")) == 1


def test_the_command_refuses_an_edit_in_the_screening_too_until_it_is_accepted(load):
    Path("space.csv").write_text("name,lower,upper,default\na,0,1,0.5\nb,0,1,0.5\n")
    words = ["optimise", "space=space.csv", "simulator=study/model.py:run", "screen=12", "keep=2", "budget=6"]
    load()
    main(words)
    edit("0.25", "0.26")
    load()
    with pytest.raises(SystemExit, match=r"screening\. What differs: OFFSET"):
        main(words)
    main([*words, "accept_changes=true"])
    assert "although the simulator has changed" in Path("optimisation/report.html").read_text("utf-8")
    model = load()
    main([*words, "budget=7"])
    assert model.count == 1


def test_runs_by_hand_are_refused_once_their_namelist_is_edited(program):
    words = ["optimise", "step=propose", "space={a:[0,1]}", "budget=9", "program.namelist=study/case/soil.nml"]
    main(words)
    (proposed,) = Path("optimisation/proposed").iterdir()
    em.record_runs("optimisation/search", pd.read_csv(proposed).eval("loss = a ** 2"))
    edit("3.5", "3.6")
    with pytest.raises(SystemExit, match=r"the file soil\.nml"):
        main(words)
    main([*words, "accept_changes=true"])
    assert len(list(Path("optimisation/proposed").iterdir())) == 2
