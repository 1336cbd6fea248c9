"""`status` and `logs` for runs on this machine. tests/cluster has those under SLURM."""

import subprocess
import sys
from dataclasses import asdict

import pytest

from kdhpc.files import write_json
from kdhpc.pipeline.run import Run
from kdhpc.progress import StageState, state_file


@pytest.fixture
def job(tiny_job, tmp_path):
    return tiny_job(tmp_path)


def report(job, arm, **fields):
    run = Run.open(job)
    stage = run.stage("train", arm)
    state = StageState(**{"done": 30, "total": 120, "unit": "steps", "rate": 0.5, "slurm_job": ""} | fields)
    write_json(state_file(stage.state_folder(), 0, 0), asdict(state))
    stage.log_file().parent.mkdir(exist_ok=True)
    stage.log_file().write_bytes(f"first\n\xff\nlast of {arm}\n".encode("latin-1"))


def row(status, name):
    return " ".join(next(line for line in status.splitlines() if line.startswith(name)).split()[1:])


def test_before_any_work_nothing_is_written(kdhpc, job, tmp_path):
    assert "Nothing has been run" in kdhpc("status", job)
    assert not (tmp_path / "out").exists()


def test_a_running_stage_shows_its_progress_until_its_process_is_killed(kdhpc, job):
    with subprocess.Popen(["sleep", "600"]) as process:
        report(job, "kd", pid=process.pid)
        running = kdhpc("status", job)
        process.kill()
    assert row(running, "train-kd") == "running 30/120 steps, 0.5/s, 0:03:00 left"
    assert row(running, "train-sft") == "not started"
    assert row(kdhpc("status", job), "train-kd").startswith("failed its process was killed")


def test_work_on_another_machine_is_not_called_dead(kdhpc, job):
    report(job, "kd", host="elsewhere")
    assert row(kdhpc("status", job), "train-kd").startswith("unknown 30/120 steps")


def test_a_failure_shows_its_cause_as_text_and_its_log(kdhpc, job, tmp_path):
    report(job, "sft")
    report(job, "kd", state="failed", error="ValueError: [red]bad\x1b[2J\nnews")
    status = kdhpc("status", job)
    assert row(status, "train-kd") == "failed ValueError: [red]bad [2J news"
    assert f"log: {tmp_path}/out/logs/train-kd.log" in status
    assert "last of kd" in kdhpc("logs", job) and "last of sft" not in kdhpc("logs", job)
    assert kdhpc("logs", job, "--stage", "sft", "-n", 1).endswith("train-sft.log <==\nlast of sft\n")
    assert "Did you mean 'teach'" in kdhpc("logs", job, "--stage", "teech", code=1)


def test_fallbacks_show_under_their_stage(kdhpc, job):
    report(job, "kd", state="interrupted", fallbacks=["FlexAttention is off:\nno compiler"])
    lines = [" ".join(line.split()) for line in kdhpc("status", job).splitlines()]
    assert lines[lines.index("fall-back: FlexAttention is off: no compiler") - 1].startswith("train-kd stopped")


def test_a_log_cannot_steer_the_terminal(kdhpc, job):
    report(job, "kd", state="failed")
    run = Run.open(job)
    run.stage("train", "kd").log_file().write_text("a tool said \x1b[2J\n")
    assert kdhpc("logs", job).endswith("a tool said \\x1b[2J\n")


def test_a_run_is_shown_as_it_was_started_once_its_data_has_moved(kdhpc, job):
    Run.open(job).freeze()
    report(job, "kd", state="interrupted")
    job.with_name("data.jsonl").unlink()
    status = kdhpc("status", job)
    assert "as it was last started" in status and row(status, "train-kd").startswith("stopped 30/120")


def test_status_loads_no_heavy_library(job):
    report(job, "kd", state="interrupted")
    result = subprocess.run([sys.executable, "-X", "importtime", "-m", "kdhpc", "status", job], capture_output=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.decode().splitlines()}
    assert b"stopped" in result.stdout and "kdhpc.launch.status" in imported
    assert imported.isdisjoint({"torch", "transformers", "datasets", "submitit", "huggingface_hub", "matplotlib"})
