"""The names under `output`, `results` and `run --arm`: finished work stays in reach."""

import json
import os
import shutil

import pytest

from kdhpc.errors import KdhpcError
from kdhpc.pipeline.run import Run
from tests.finished import finished_job
from tests.results import arm_folder, report


@pytest.fixture
def job(tmp_path, tmp_path_factory, kdhpc, tiny_job):
    return finished_job(tmp_path, tmp_path_factory, kdhpc, tiny_job)


def links(job):
    output = job.parent / "out"
    return {link: os.readlink(link) for link in [*output.iterdir(), *output.glob("arms/*")] if link.is_symlink()}


def test_a_command_that_starts_no_work_moves_no_link_and_names_what_is_finished(job, kdhpc):
    before = links(job)
    for command in ("report", "evaluate"):
        printed = kdhpc(command, job, "train.steps=9", code=1)
        assert f"sft: {arm_folder(job, 'sft') / 'model'}" in printed and "kdhpc results" in printed
    kdhpc("teach", job, "train.steps=9")
    assert str(job.parent / "out/store/report-") in kdhpc("report", job, "arms.sft.train.steps=9")
    assert links(job) == before


def test_one_arm_runs_alone_and_results_lists_old_and_new(job, kdhpc):
    before, scores = links(job), report(job)
    assert "Did you mean 'sft'?" in kdhpc("run", job, "--arm", "stf", code=1)
    printed = kdhpc("run", job, "--arm", "sft", "train.steps=1")
    assert "train-sft: done" in printed and "train-kd" not in printed
    assert {link.name for link, target in links(job).items() if before[link] != target} == {
        "sft", "report.json", "report.html",
    }  # fmt: skip

    job.with_name("data.jsonl").unlink()
    found = [json.loads(line) for line in kdhpc("results", job, "--json").splitlines()]
    sft = {one["settings"]["train"]["steps"]: one for one in found if one["arm"] == "sft"}
    assert len(found) == 4 and sft[1]["links"] == [str(job.parent / "out/arms/sft")] and sft[4]["links"] == []
    assert (sft[4]["scores"], sft[1]["scores"]) == (scores["sft"], report(job)["sft"])
    assert all(word in kdhpc("results", job) for word in ("train.steps=1", "train.steps=4", sft[4]["model"]))


def test_an_arm_brings_along_what_it_starts_from(job):
    run = Run.open(job, ["arms.next={loss: {ce: 1}, student: {arm: kd<b>}, seeds: [1]}"])
    trained = [stage.arm for stage in run.stages_for(["next"]) if stage.arm]
    assert trained == ["kd<b>-seed1", "next-seed1"]


def test_an_arm_can_start_from_its_own_last_result(job, kdhpc):
    first, own = arm_folder(job, "sft"), f"arms.sft.student.model={job.parent}/out/arms/sft/model"
    Run.open(job, [own]).link_results()  # as a run that stops before it has trained
    assert "train-sft: done" in kdhpc("run", job, own)
    assert Run.open(job, [own]).outputs.arm_setup("sft").student_folder == first / "model"
    assert "train-sft: already done" in kdhpc("run", job, own)
    kdhpc("clean", job, own, "--yes")
    assert (first / "model").is_dir() and arm_folder(job, "sft") != first

    other = shutil.copy(job, job.with_name("other.yaml"))
    assert Run.open(other, [own]).outputs.arm_setup("sft").student_folder == arm_folder(job, "sft") / "model"


def test_a_path_through_a_link_that_is_about_to_move_is_refused(job, kdhpc):
    before, model = links(job), job.parent / "out/arms/sft/model"
    follower = f"arms.next={{loss: {{ce: 1}}, student: {{model: {model}}}}}"
    assert "Write `arm: sft`" in kdhpc("run", job, follower, "train.steps=9", code=1)
    assert "which this job moves" in kdhpc("run", job, f"data.chat_template={model}/chat_template.jinja", code=1)
    assert links(job) == before


@pytest.mark.parametrize("name", ["cache", "corpus", "report.html", "arms/kd"])
def test_a_link_of_the_users_is_never_replaced(tmp_path, tiny_job, kdhpc, name):
    job, link = tiny_job(tmp_path), tmp_path / "out" / name
    link.parent.mkdir(parents=True)
    link.symlink_to("../scratch")
    assert f"{link} is in the way" in kdhpc("run", job, code=1)
    assert links(job) == {link: "../scratch"}


def test_the_links_to_a_given_cache_follow_the_job(job, tmp_path_factory, tiny_job):
    folder = tmp_path_factory.mktemp("given")
    caches = [shutil.copytree(job.parent / "out/cache", folder / name) for name in "ab"]
    for cache in caches:
        Run.open(tiny_job(folder, data=None, teacher=None, cache={"path": str(cache)})).link_results()
        assert (folder / "out/corpus").resolve() == cache / "corpus"

    mine = folder / "mine/cache"  # the user's own link, which the job names
    mine.parent.mkdir()
    mine.symlink_to("../a")
    Run.open(folder / "job.yaml", [f"output={mine.parent}", f"cache.path={mine}"]).link_results()
    with pytest.raises(KdhpcError, match="is in the way"):
        Run.open(folder / "job.yaml", [f"output={mine.parent}"]).link_results()
    assert os.readlink(mine) == "../a"


@pytest.mark.parametrize("data", ["data", "data/**/*.jsonl", "dat*"])
def test_an_output_inside_the_data_is_refused_before_anything_is_written(tmp_path, tiny_job, kdhpc, data):
    (tmp_path / "data").mkdir()
    job = tiny_job(tmp_path / "data", data={"path": str(tmp_path / data)})
    for command in ("run", "plan", "inspect"):
        assert "lies inside the data" in kdhpc(command, job, code=1)
    assert not (tmp_path / "data/out").exists()


def test_a_full_disk_is_named_though_no_log_can_be_written(tmp_path, tiny_job, kdhpc):
    (tmp_path / "out/logs").mkdir(parents=True)
    (tmp_path / "out/logs/prepare.log").symlink_to("/dev/full")
    printed = kdhpc("prepare", tiny_job(tmp_path), code=1)
    assert "No space left" in printed and "Free some space" in printed
