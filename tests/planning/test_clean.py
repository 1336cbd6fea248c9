import json
import os
import shutil
from dataclasses import asdict

import pytest

from kdhpc.files import temporary_beside, write_json
from kdhpc.launch.jobs import record_text, write_record
from kdhpc.pipeline.run import Run
from kdhpc.planning import clean
from kdhpc.progress import StageState, state_file
from kdhpc.training.arm import ArmFolder
from tests import tiny
from tests.finished import ARMS, change, finished_job, rows

ALL = ("--yes", "--checkpoints", "--targets")


@pytest.fixture
def job(tmp_path, tmp_path_factory, kdhpc, tiny_job):
    return finished_job(tmp_path, tmp_path_factory, kdhpc, tiny_job)


def files(job):
    return {path: path.lstat() for path in (job.parent / "out").rglob("*") if path.is_file() or path.is_symlink()}


def size(job):
    return sum({status.st_ino: status.st_size for status in files(job).values()}.values())


def start(job, *overrides):
    """What `run` and `submit` do before any stage."""
    run = Run.open(job, overrides)
    run.freeze()
    run.link_results()
    return run


def without_sft(job):
    """Returns the run as it was."""
    old = start(job)
    change(job, arms={name: arm for name, arm in ARMS.items() if name != "sft"})
    start(job)
    return old


def test_nothing_goes_until_it_is_told(job, kdhpc):
    old, before = without_sft(job), files(job).keys()
    listing = kdhpc("clean", job, "--checkpoints", "--targets")
    assert files(job).keys() >= before
    assert old.outputs.arm_folder("sft").name in listing
    assert "checkpoints/step-4" in listing


def test_a_dropped_arm_goes_and_the_job_stays_done(job, kdhpc):
    old, run = without_sft(job), Run.open(job)
    items = [item for item in clean.removables(run, ()) if item.group == clean.SUPERSEDED]
    promised, before = sum(clean.bytes_freed(items)), size(job)
    kdhpc("clean", job, "--yes")
    assert before - size(job) == promised > 0
    assert not old.outputs.arm_folder("sft").exists()
    assert not os.path.lexists(run.output / "arms/sft")
    assert (run.output / "arms/kd<b>-seed0/checkpoints/step-4").exists()

    kdhpc("clean", job, *ALL)
    assert not list(run.output.glob("arms/*/checkpoints/*"))
    assert all(stage.is_done() for stage in run.stages() if stage.kind != "report")
    assert (run.output / "arms/kd<b>-seed0/model/model.safetensors").exists()
    assert "Nothing to remove" in kdhpc("clean", job, *ALL)


def test_an_edit_supersedes_nothing_until_it_is_run(job, kdhpc):
    old = Run.open(job)
    change(job, train={"steps": 9})
    kdhpc("clean", job, "--yes")
    assert all(stage.is_done() for stage in old.stages())


def test_another_job_file_keeps_its_results_even_when_it_is_renamed(job, kdhpc):
    other = shutil.copy(job, job.with_name("other.yaml"))
    start(other)
    arm = without_sft(job).outputs.arm_folder("sft")
    kdhpc("clean", job, "--yes")
    assert arm.exists()
    other.rename(other.with_name("renamed.yaml"))
    assert "The orphans stay unless you add --orphans" in kdhpc("clean", job, *ALL)
    assert arm.exists()
    kdhpc("clean", job, "--yes", "--orphans")
    assert not arm.exists()


def test_the_teachers_work_outlives_its_cache(job, kdhpc):
    old = Run.open(job)
    cache, parts = old.outputs.cache, sorted(old.outputs.pool.iterdir())
    tiny.write_jsonl(job.with_name("data.jsonl"), rows(44))
    start(job)
    kdhpc("clean", job, *ALL)
    assert not cache.exists()
    assert sorted(old.outputs.pool.iterdir()) == parts

    start(job, "teacher.dtype=bfloat16")
    kdhpc("clean", job, "teacher.dtype=bfloat16", "--yes")
    assert old.outputs.pool.exists()
    kdhpc("clean", job, "teacher.dtype=bfloat16", "--yes", "--targets")
    assert not old.outputs.pool.exists()


def test_only_the_parts_that_no_cache_uses_are_targets_to_remove(job, kdhpc):
    pool = Run.open(job).outputs.pool
    used = sorted(pool.iterdir())
    shutil.copy(used[0], pool / "0123456789abcdef-01234567.safetensors")
    kdhpc("clean", job, *ALL)
    assert sorted(pool.iterdir()) == used


def test_what_the_job_starts_from_stays(job, kdhpc):
    arm = Run.open(job).outputs.arm_folder("sft")
    start(job, "arms.sft.train.more_steps=2")
    kdhpc("clean", job, "arms.sft.train.more_steps=2", *ALL)
    assert (arm / "checkpoints/step-4").exists()

    change(job, arms={"next": {"loss": {"ce": 1}, "student": {"model": str(arm / "model")}}})
    start(job)
    kdhpc("clean", job, *ALL)
    assert (arm / "model/model.safetensors").exists()


def test_a_running_stage_of_earlier_settings_keeps_what_it_uses(job, kdhpc):
    old = without_sft(job)
    state = state_file(old.stage("train", "sft").state_folder(), 0, 0)
    write_json(state, asdict(StageState()))  # this very process
    (leftover := temporary_beside(old.outputs.corpus)).mkdir()
    assert "queued or running" in kdhpc("clean", job, "--yes")
    assert old.outputs.arm_folder("sft").exists() and leftover.exists()

    write_json(state, json.loads(state.read_text()) | {"started": 1})  # one that had its id, and was killed
    kdhpc("clean", job, "--yes")
    assert not old.outputs.arm_folder("sft").exists() and not leftover.exists()


def test_a_submitted_job_counts_as_queued_where_slurm_cannot_be_asked(job, kdhpc, monkeypatch):
    old = without_sft(job)
    key = old.stage("train", "sft").key()
    write_record(old.output, "17", record_text("train-sft", key, old.store / "jobs/earlier.yaml", [0], 1))
    monkeypatch.setenv("PATH", "")
    kdhpc("clean", job, "--yes")
    assert old.outputs.arm_folder("sft").exists()


def test_another_job_files_results_outlive_a_move_of_the_project(job, kdhpc, tmp_path_factory):
    start(shutil.copy(job, job.with_name("other.yaml")))
    arm = without_sft(job).outputs.arm_folder("sft").name
    moved = job.parent.rename(tmp_path_factory.mktemp("moved") / "project")
    for path in moved.glob("*.yaml"):
        path.write_text(path.read_text().replace(str(job.parent), str(moved)))
    kdhpc("clean", moved / "job.yaml", *ALL, "--orphans")
    assert (moved / "out/store" / arm / "model/model.safetensors").exists()


def test_the_last_finished_result_outlives_runs_that_fail(job, kdhpc):
    old = start(job)
    with job.with_name("data.jsonl").open("a") as data:
        data.write("{not json\n")
    assert "prepare: failed" in kdhpc("run", job, code=1)
    start(job, "train.steps=7")
    for record in old.store.glob("jobs/*"):  # as a copy leaves them
        os.utime(record, (0, 0))
    kdhpc("clean", job, *ALL, "--orphans")
    assert all(stage.is_done() for stage in old.stages() if stage.kind in ("train", "evaluate", "report"))


def test_a_model_that_no_record_explains_is_an_orphan(job, kdhpc):
    old = without_sft(job)
    shutil.rmtree(old.store / "jobs")
    kdhpc("clean", job, *ALL)
    assert old.stage("train", "sft").is_done()


def test_what_kdhpc_did_not_write_stays(job, kdhpc):
    old = without_sft(job)
    mine = ["store/arm-wrestling/a", "store/report-2024/a", "store/corpus-0123456789abcdef/a", "store/targets-q3/a"]
    mine += ["store/.tmp-notes/a", "store/jobs/mine.yaml", "rehearsal/job.yaml", "rehearsal/models/a"]
    mine += [f"store/{old.outputs.pool.name}/notes.txt", "arms/sft/model/model.gguf"]
    for name in mine:
        (old.output / name).parent.mkdir(parents=True, exist_ok=True)
        (old.output / name).write_text("a: mine")
    assert "files that kdhpc did not write" in kdhpc("clean", job, *ALL, "--orphans")
    assert [name for name in mine if not (old.output / name).exists()] == []


def test_a_model_that_the_job_starts_from_stays_in_a_store_on_another_disk(job, kdhpc, tmp_path_factory):
    store = job.parent / "out/store"
    store.symlink_to(store.rename(tmp_path_factory.mktemp("scratch") / "store"))
    model = (job.parent / "out/arms/sft/model").resolve()
    without_sft(job)
    kdhpc("clean", job, *ALL, f"arms.next={{loss: {{ce: 1}}, student: {{model: {model}}}}}")
    assert (model / "model.safetensors").exists()


def test_the_files_that_a_task_records_go_with_its_arm_and_others_of_the_same_names_stay(job, kdhpc):
    arm = ArmFolder(without_sft(job).outputs.arm_folder("sft"))
    arm.task_output("samples").mkdir()
    arm.task_output("samples/step-1.bin").write_text("the task's")
    for name in ("notes.jsonl", "dropped.jsonl"):
        (arm.path / name).write_text("mine")
        assert "files that kdhpc did not write" in kdhpc("clean", job, "--yes")
        (arm.path / name).unlink()
    kdhpc("clean", job, "--yes")
    assert not arm.path.exists()


def test_the_task_files_of_version_0_1_0_go_without_a_record(job, kdhpc):
    arm = without_sft(job).outputs.arm_folder("sft")
    manifest = json.loads((arm / "manifest.json").read_text())
    write_json(arm / "manifest.json", {key: manifest[key] for key in manifest.keys() - {"files", "checksum"}})
    (arm / "left_out.jsonl").write_text("{}")
    kdhpc("clean", job, "--yes")
    assert not arm.exists()
