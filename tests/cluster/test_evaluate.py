"""The array that scores the models. Its jobs use this Python, and no image."""

import re
import subprocess
from pathlib import Path

from kdhpc.files import read_json
from kdhpc.launch.jobs import read_submissions
from tests.cluster.sandbox import queue, states, wait_for, write_site

OWN = """\
import os

from kdhpc.evaluations.evaluation import Evaluation, Scores
from kdhpc.spec.job import Metric


class ArrayTask(Evaluation):
    metrics = {"place": Metric(True, "The array task that scored it.")}
    is_slow = True

    def run(self, model, mesh):
        assert not (model.row == "sft" and os.path.exists("broken")), "no luck"
        scores = Scores()
        scores.add("all", {"place": (int(os.environ.get("SLURM_ARRAY_TASK_ID", -1)), 1)})
        return scores
"""


def test_models_are_scored_by_an_array_and_only_a_failed_task_is_queued_again(kdhpc, tiny_job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own_array.py").write_text(OWN)
    Path("broken").touch()
    evaluate = {"own": ["own_array:ArrayTask"], "teacher": False, "max_new_tokens": 2}
    job = tiny_job(tmp_path, arms={"sft": {"loss": {"ce": 1}}}, evaluate=evaluate, train={"steps": 1})
    for stage in (["teach"], ["finalize"], ["train", "--arm=sft"]):
        kdhpc(*stage, job)
    site = write_site(tmp_path, image=None)

    kdhpc("sbatch", job, "--site", site, "--to", "scripts")
    subprocess.run(["scripts/submit.sh"], check=True)
    wait_for(lambda: not queue())
    status, arms = kdhpc("status", job), read_json(Path("out/report.json"))["arms"]
    assert re.search(r"evaluate +failed +1/2 models, array tasks: 1 failed, 1 done", status), status
    assert "no luck" in status and "evaluate-1.log" in status
    assert arms["untrained"]["place"] == 0 and "place" not in arms["sft"] and arms["sft"]["kl"] > 0

    Path("broken").unlink()
    written = {path: path.stat().st_mtime_ns for path in Path("out/store").glob("scores-*/*")}
    assert "1 of 2 array tasks" in kdhpc("submit", job, "--site", site, "--wait")
    assert [s.task for s in read_submissions(tmp_path / "out") if s.stage == "evaluate"] == [0, 1, 1]
    assert {path: path.stat().st_mtime_ns for path in written} == written
    assert set(states(kdhpc("status", job)).values()) == {"done"}
    assert "place" in read_json(Path("out/report.json"))["arms"]["sft"]
