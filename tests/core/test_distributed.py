"""Two CPU processes, which meet on the loopback interface."""

import os
import pickle
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.common import ROOT, fit_runs, inside, make_runs

import emulators as em
from emulators.cli import main
from emulators.core import distributed

LAUNCHER_KEYS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
OBSERVED = pd.DataFrame({"name": ["y", "z"], "value": [1.0, 1.3], "sd": [0.1, 0.08]})
TRAIN = ["train", "data.path=runs.csv", "data.inputs=a:c", "data.outputs=[y,z]", "validation.folds=2"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def shared_work():
    """What one rank and two must agree on. The output that cannot be fitted, and the last rows, fall to rank 1."""
    runs = make_runs(noise=0.02).assign(w=lambda runs: runs.y.where(runs.index > 9), few=[1, 2] + [np.nan] * 58)
    rows = inside(5001)
    rows.loc[5000, "a"], rows.loc[4999, "b"] = 7, np.nan
    with warnings.catch_warnings(record=True, action="always", category=em.EmulatorWarning) as caught:
        gp = fit_runs(runs, outputs=["y", "z", "w", "few"], device="cpu")
        found = {
            "predicted": gp.predict(inside(20)).to_frame(),
            "failures": gp.failures,
            "one_output": fit_runs(runs, outputs=["y"], device="cpu").predict(inside(20)).to_frame(),
            "match": em.history_match(gp, OBSERVED, 100_001, seed=3),
            "one_candidate": em.implausibility(gp, OBSERVED, inside(1)),
            "values": em.implausibility(gp, OBSERVED, rows, tolerance=0),
        }
    return found | {"warnings": [str(one.message) for one in caught if one.category is em.EmulatorWarning]}


def net(**options):
    return fit_runs(make_runs(256, noise=0.02), "mlp", steps=200, batch_size=128, penalty=1.0, device="cpu", **options)


def one_of_two():
    """What each task of the `srun` runs."""
    from emulators.models.nets import training as module

    def fault_of(work):
        try:
            with distributed.together():
                work()
        except em.EmulatorError as error:
            return str(error)

    descend, seen = module.NetModule._descend, []

    def watched(self, step, scale, x, *rest):
        descend(self, step, scale, x, *rest)
        seen.append((type(self.trainer.strategy).__name__, x[0].tolist(), self.members.weights[0].sum().item()))
        if len(seen) == limit:
            raise em.EmulatorError("The disk is full.")

    module.NetModule._descend, module.SAVE_SECONDS, limit = watched, 0, 0
    with distributed.together() as rank:
        found = shared_work()
        whole = net(log_dir="net-logs")
        found |= {"net": whole.predict(inside(20)).to_frame(), "rmse": em.leave_one_out(whole)["rmse"].max().item()}
        found["steps"] = seen.copy()
    limit = len(seen) + 70
    found["interrupted"] = fault_of(lambda: net(resume_dir="progress"))
    with distributed.together():
        found["resumed"], found["steps_again"] = (
            net(resume_dir="progress").predict(inside(20)).to_frame(),
            len(seen) - limit,
        )
    found["other_seeds"] = fault_of(lambda: em.history_match(whole, OBSERVED, 100, seed=rank))
    found["other_runs"] = fault_of(lambda: fit_runs(make_runs(seed=rank)))
    main([*TRAIN, "checkpoint=y.safetensors"])
    main(["inspect", "y.safetensors"])
    found["while_judging"] = fault_of(lambda: em.history_match(whole, OBSERVED, 100, nth=9 if rank else 1))
    Path(f"found-{rank}.pickle").write_bytes(pickle.dumps(found))
    limit = len(seen) + 5 if rank else 0
    sys.exit(fault_of(net))


@pytest.fixture(scope="module")
def srun(tmp_path_factory):
    """Slurm's variables, and no launcher that would end one task for another's fault."""
    folder = tmp_path_factory.mktemp("ranks")
    make_runs(noise=0.02).to_csv(folder / "runs.csv", index=False)
    step = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    step["PYTHONPATH"] = os.pathsep.join(sys.path)
    options = {"cwd": folder, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    tasks = [
        subprocess.Popen(
            [sys.executable, __file__],
            env=os.environ | LOOPBACK | step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "OMP_NUM_THREADS": "1"},
            **options,
        )
        for rank in "01"
    ]
    try:
        said = [task.communicate(timeout=400) for task in tasks]
    finally:
        for task in tasks:
            task.kill()
    assert all((folder / f"found-{rank}.pickle").exists() for rank in (0, 1)), said
    found = [pickle.loads((folder / f"found-{rank}.pickle").read_bytes()) for rank in (0, 1)]
    return folder, [
        own | {"out": out, "err": err, "status": task.returncode}
        for own, (out, err), task in zip(found, said, tasks, strict=True)
    ]


def test_two_ranks_give_the_same_gps_and_nroy_set_as_one(srun):
    alone = shared_work()
    assert 0 < alone["match"]["nroy_count"] < 100_001 and list(alone["failures"]) == ["few"]
    assert any("extrapolates in 1 row" in one for one in alone["warnings"])
    for found in srun[1]:
        xr.testing.assert_identical(found["match"], alone["match"])
        assert (found["failures"], found["warnings"]) == (alone["failures"], alone["warnings"])
        for key in ("predicted", "one_output", "values", "one_candidate"):
            np.testing.assert_allclose(found[key], alone[key], rtol=1e-6, atol=1e-7)


def test_nets_learn_from_different_rows_and_keep_the_same_weights(srun):
    first, second = srun[1]
    strategies, rows, weights = zip(*first["steps"], strict=True)
    _, other_rows, other_weights = zip(*second["steps"], strict=True)
    assert set(strategies) == {"DDPStrategy"} and weights == other_weights and len(set(weights)) > 250
    assert np.mean([one != other for one, other in zip(rows, other_rows, strict=True)]) > 0.9
    pd.testing.assert_frame_equal(first["net"], second["net"], check_exact=True)
    assert first["rmse"] < 1.25 * em.leave_one_out(net())["rmse"].max()


def test_ranks_resume_to_the_same_weights(srun):
    for found in srun[1]:
        assert found["interrupted"] == "The disk is full." and found["steps_again"] == len(found["steps"]) - 50
        np.testing.assert_allclose(found["resumed"], found["net"], rtol=1e-4)


def test_only_rank_0_writes_and_speaks(srun):
    folder, (first, second) = srun
    assert first["out"].count("Saved y.safetensors") == first["out"].count("Model: auto") == 1 and second["out"] == ""
    names = {path.name for path in folder.iterdir() if not path.name.startswith("found")}
    assert names == {"runs.csv", "y.safetensors", "logs", "net-logs", "progress"}
    # A net has two logs, and auto adds the GP's.
    assert [len(list((folder / name).iterdir())) for name in ("logs/y", "net-logs", "progress")] == [3, 2, 0]


def test_ranks_with_different_jobs_are_refused(srun):
    for found in srun[1]:
        assert "different candidates" in found["other_seeds"] and "different runs" in found["other_runs"]


def test_a_fault_on_one_rank_stops_the_other(srun):
    first, second = srun[1]
    assert "another did" in first["while_judging"] and "nth must be" in second["while_judging"]
    assert "another did" in first["err"] and "The disk is full." in second["err"]
    assert first["status"] and second["status"]


@pytest.mark.long
def test_evaluate_under_torchrun(emulator, tmp_path):
    emulator.save(tmp_path / "y.safetensors")
    OBSERVED.to_csv(tmp_path / "obs.csv", index=False)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    keys = ["checkpoint=y.safetensors", "observations=obs.csv", "analysis.candidates=20001", "learn.projected=0"]
    command = [sys.executable, *torchrun, f"--master-port={free_port()}", ROOT / "evaluate.py", *keys]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=400)
    assert (done.returncode, done.stdout.count("Report:")) == (0, 1), done.stderr
    match, alone = xr.load_dataset(tmp_path / "results/history_match.nc"), em.history_match(emulator, OBSERVED, 20_001)
    for name in ("nroy", "points", "ruled_out"):
        np.testing.assert_array_equal(match[name], alone[name])
    assert not [path for path in (tmp_path / "results").iterdir() if path.is_dir()]


@pytest.fixture
def environment(monkeypatch):
    for key in LAUNCHER_KEYS:
        monkeypatch.delenv(key, raising=False)
    return lambda text: [monkeypatch.setenv(*pair.split("=")) for pair in text.split()]


@pytest.mark.parametrize(
    "variables",
    [
        "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_LOCALID=0 MASTER_ADDR=127.0.0.1",  # a batch script
        "SLURM_ARRAY_TASK_ID=3 SLURM_NTASKS=1 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 MASTER_ADDR=127.0.0.1",
        "SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=2 SLURM_LOCALID=2",  # an srun of separate jobs
        "SLURM_NTASKS=4 SLURM_PROCID=0 WORLD_SIZE=4 MASTER_ADDR=127.0.0.1",  # a batch script, before its srun
        "RANK=0 WORLD_SIZE=1 LOCAL_RANK=0 MASTER_ADDR=127.0.0.1",
    ],
)
def test_a_lone_process_is_not_taken_for_a_group(variables, environment, emulator, runs):
    environment(variables)
    before = dict(os.environ)
    with distributed.together() as rank:
        assert (rank, distributed.size()) == (0, 1)
        np.testing.assert_allclose(*(one.predict(inside(3)).to_frame() for one in (fit_runs(runs), emulator)))
    assert before.items() <= os.environ.items()


def test_torchrun_comes_before_the_srun_that_started_it(environment):
    environment("SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 MASTER_ADDR=127.0.0.1")
    assert distributed.launched() == (5, 8, 1)
    with pytest.raises(SystemExit, match="Start a sweep once"):
        main(["train", "-m", "seed=0,1"])
    environment("RANK=8")
    with pytest.raises(em.EmulatorError, match="RANK=8 is not a rank"):
        distributed.launched()


if __name__ == "__main__":
    one_of_two()
