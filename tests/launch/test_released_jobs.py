"""Jobs that a released kdhpc queued start in this one. The keys and the record are as that release wrote them."""

import json
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from kdhpc.launch import rank
from kdhpc.launch.local import LocalRanks

PROJECT = Path(__file__).parents[1] / "released/version-1/project.tar.xz"
KEYS = {"finalize": "04e28785a7ebc485", "train-kd": "747380e04dd424dc"}
SRUN = {"JOB_ID": "17", "STEP_ID": "0", "PROCID": "0", "LOCALID": "0", "STEP_NUM_TASKS": "1", "STEP_NUM_NODES": "1"}


@pytest.fixture
def frozen(tmp_path, monkeypatch):
    with tarfile.open(PROJECT) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    [path] = tmp_path.glob("half-trained/store/jobs/*.yaml")
    path.write_text(path.read_text().replace("/tmp/example", str(tmp_path)))
    return path


def as_queued(frozen, stage, key):
    """The environment and the arguments of one rank."""
    environment = {f"SLURM_{name}": value for name, value in SRUN.items()}
    environment |= {"KDHPC_STOP_NOTE": str(Path("17.stopped-0").absolute()), "KDHPC_NODE_DISK": os.getcwd()}
    return environment, [str(frozen), stage, f"--key={key}", "--max-requeues=3", "--tasks=1", "--task=0"]


def through_submitit(environment, arguments):
    os.environ.update(environment)
    rank.main(arguments)


def test_a_submitted_arm_goes_on_and_status_reads_its_record(frozen, kdhpc, monkeypatch):
    with LocalRanks(through_submitit, as_queued(frozen, "train-kd", KEYS["train-kd"]), 1, Path("log")) as ranks:
        assert ranks.wait(600) == 0, Path("log").read_text()
    assert re.search(r"(?m)^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d Going on from step 11 of 40", Path("log").read_text())
    assert Path("half-trained/arms/kd/model/model.safetensors").exists()

    record = {"format_version": 1, "stage": "evaluate", "key": "655172dcfb6a13b7", "frozen": str(frozen)}
    Path("half-trained/slurm").mkdir()
    Path("half-trained/slurm/18.json").write_text(json.dumps(record | {"indices": [0], "tasks": 1}))
    Path("half-trained/slurm/18.out").write_text("kdhpc: failed: this node cannot see the working directory\n")
    monkeypatch.setenv("PATH", "")  # no squeue
    status = kdhpc("status", frozen)
    assert re.search(r"train-kd +done", status) and re.search(r"evaluate +failed +18 +this node cannot see", status)

    kdhpc("report", frozen)  # which a failed evaluation does not hold up
    assert re.search(r"report +done +incomplete, as evaluate has not finished", kdhpc("status", frozen))


@pytest.mark.parametrize(("key", "code"), [(KEYS["finalize"], 0), ("0" * 16, 1)])
def test_an_exported_script_runs_its_stage_only_under_the_key_that_it_was_given(frozen, key, code):
    environment, arguments = as_queued(frozen, "finalize", key)
    command = [sys.executable, "-u", "-m", "kdhpc.launch.rank", *arguments]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == code, result.stdout + result.stderr
    assert result.stderr.startswith("kdhpc: failed: the kdhpc in this job names") if code else not result.stderr
