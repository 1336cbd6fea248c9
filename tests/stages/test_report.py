import json
import shutil

import pytest

from kdhpc.pipeline.run import Run
from kdhpc.progress import state_file
from tests.finished import MARKUP, finished_job
from tests.reporting.pages import Page


@pytest.fixture
def job(tmp_path, tmp_path_factory, kdhpc, tiny_job):
    return finished_job(tmp_path, tmp_path_factory, kdhpc, tiny_job)


def reported(job):
    output = job.parent / "out"
    return json.loads((output / "report.json").read_text()), Page((output / "report.html").read_bytes())


def test_the_verdict_follows_from_the_table(job):
    report, page = reported(job)
    arms, verdict = report["arms"], report["verdict"]
    kl = {"sft": arms["sft"]["kl"], "kd<b>": (arms["kd<b>-seed0"]["kl"] + arms["kd<b>-seed1"]["kl"]) / 2}
    assert (verdict["best"], verdict["control"]) == (min(kl, key=kl.get), "sft")
    places = {place["arm"]: place for place in verdict["ranking"]}
    assert places["kd<b>"]["difference"] == pytest.approx(kl["kd<b>"] - kl["sft"])
    assert page.text.index(verdict["headline"]) < page.text.index("Held-out results")


def test_the_page_has_every_section_and_keeps_text_as_text(job):
    report, page = reported(job)
    shown = ["KL is a lower bound", "Training loss", "Held-out loss", "kl, tool calls", "GPU-hours", "median length"]
    shown += ["train.lr", "loss.forward_kl.weight", "transformers", f"{report['arms']['sft']['ce']:.4f}"]
    assert [words for words in shown if words not in page.text] == []
    assert "train.batch" not in page.text  # in which the arms do not differ
    assert MARKUP in page.marked  # with a character of three tokens
    assert not {"script", "b"} & set(page.tags)


def test_gpu_hours_count_every_attempt(job, kdhpc):
    run = Run.open(job)
    path = state_file(run.stage("teach").state_folder(), 0, 0)
    state = json.loads(path.read_text()) | {"started": 0, "gpus": 8}
    path.write_text(json.dumps(state | {"updated": 1800}))
    path.with_name("past-1.json").write_text(json.dumps(state | {"updated": 900, "state": "failed"}))
    printed = kdhpc("report", job, "report.metric=ce/tool_calls")
    report, _ = reported(job)
    assert report["gpu_hours"]["teach"] == 6
    assert report["verdict"]["metric"] == "ce/tool_calls"
    assert report["verdict"]["headline"] in printed


def test_an_unfinished_run_shows_what_there_is(job, kdhpc):
    run = Run.open(job)
    arm = run.outputs.arm_folder("sft")
    (arm / "manifest.json").unlink()
    (arm / "metrics.jsonl").write_text((arm / "metrics.jsonl").read_text() + '{"step": 5, "lo')
    shutil.rmtree(next(scoring.destination for scoring in run.outputs.scorings if scoring.row == "sft"))
    kdhpc("report", job)
    report, page = reported(job)
    assert (report["key"], report["verdict"]["best"], "sft" in report["arms"]) == (None, "kd<b>", False)
    assert "Left out, with no kl so far: sft." in page.text
    assert "unfinished, at 4 of 4 steps" in page.text


def test_a_run_that_has_not_begun_has_a_report_too(tmp_path, kdhpc, tiny_job):
    job = tiny_job(tmp_path)
    assert "No arm has been evaluated yet." in kdhpc("report", job)
    report, page = reported(job)
    assert (report["arms"], report["key"]) == ({}, None)
    assert page.text.count("not started") == 6
