"""The task and the evaluation in examples/, as a user's own code inside the image."""

import re
import shutil

from kdhpc.pipeline.run import Run
from tests.cluster.sandbox import CHECKOUT, job_field, queue, slurm, wait_for, write_site
from tests.results import column, report

STEPS = 1500  # so that it is still training when the request to stop arrives
ENCODER = {
    "task": "examples.encoder.task:EncoderTask",
    "options": {"layer": 0, "width": 32},
    "train": {"steps": STEPS, "lr": 0.01},
    "resources": "two-nodes",
}


def test_a_users_task_is_requeued_reaches_the_report_and_is_trained_again_when_its_needs_change(
    kdhpc, tiny_job, tmp_path, monkeypatch
):
    shutil.copytree(CHECKOUT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    job = tiny_job(tmp_path, arms={"sft": {"loss": {"ce": 1}}, "encoder": ENCODER})
    settings = [job, "--site", write_site(tmp_path), "site.array.tasks=1", "site.stages.teach.gpus=1"]
    kdhpc("submit", *settings)
    encoder = Run.open(job).stage("train-encoder")
    wait_for(lambda: any(state.done for state in encoder.states().values()), pause=0.05)
    arm = encoder.states()[0].slurm_job
    slurm("scancel", "--batch", "--signal=USR2", arm)
    kdhpc("submit", *settings, "--wait")

    assert job_field(arm, "RestartCnt") == "1"
    assert re.search(r"(?m)^[\d-]+ [\d:]+ \[rank 0\] Going on from step", encoder.log_file().read_text())
    assert column(job, "encoder", "step").tolist() == list(range(1, STEPS + 1))
    scores = report(job)
    assert scores["encoder"].keys() == {"cosine", "retrieval"} and scores["encoder"]["cosine"] > 0.3
    assert "kl" in scores["sft"] and "cosine" not in scores["sft"]
    assert "Text encoders" in (tmp_path / "out/report.html").read_text()

    kdhpc("submit", *settings, "site.sbatch.hold=true", "arms.encoder.options.layer=1")
    queued = {name.rpartition(".")[0] for name in queue("%j").values()}
    assert queued == {"teach", "finalize", "train-encoder", "evaluate", "report"}
