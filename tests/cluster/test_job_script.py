"""job.sh under real signals, limits and preemption. Its ranks are a few lines of Python, in the image."""

import shlex

import pytest

from kdhpc.launch.batch import Workplace, describe
from kdhpc.launch.causes import CANCELLED, cause_of_end
from kdhpc.spec.site import load_site
from tests.cluster.sandbox import job_field, queue, slurm, wait_for, write_site

# Finishes at its second attempt. In the first it works until one of the named signals comes, and saves.
RANK = """
import os, pathlib, signal, sys, time
if os.environ.get("SLURM_RESTART_COUNT"):
    sys.exit()
stops = {signal.Signals[name] for name in sys.argv[1:]}
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR2, signal.SIGTERM})
print("working", flush=True)
signal.sigwait(stops)
time.sleep(1)
print("saved", flush=True)
pathlib.Path(os.environ["KDHPC_STOP_NOTE"]).touch()
sys.exit(75)
"""


class Job:
    def __init__(self, folder, code=RANK, stops="SIGUSR2 SIGTERM", tasks=1, **site):
        folder.mkdir(exist_ok=True)
        site = load_site(write_site(folder, **{"gpus": 0, "memory": "1G"} | site))
        self.logs = {task: folder / f"{task}.log" for task in range(tasks)}
        batch = describe(Workplace(site, folder, folder, [folder]), "test", site.resources("train"), self.logs)
        self.id = slurm("sbatch", "--parsable", input=batch.script(f"-c {shlex.quote(code)} {stops}", "#"))
        self.folder = folder

    def working(self):
        wait_for(lambda: all(log.exists() and "working" in log.read_text() for log in self.logs.values()))
        return self

    def ended(self):
        wait_for(lambda: not any(job.partition("_")[0] == self.id for job in queue()))
        return job_field(self.id, "State"), int(job_field(self.id, "RestartCnt").split()[0])

    def cause(self):
        return cause_of_end((self.folder / f"{self.id}.out").read_text(), None, "")

    def dependent(self):
        options = [f"--dependency=afterok:{self.id}", "--kill-on-invalid-dep=yes", "--output=/dev/null"]
        return slurm("sbatch", "--parsable", *options, "--wrap=true")


def test_a_job_is_requeued_at_the_warning_or_else_at_the_time_limit_and_its_dependents_wait(tmp_path):
    warned = Job(tmp_path / "warned", time="00:01:00").working()
    deaf = Job(tmp_path / "deaf", stops="SIGTERM", time="00:01:00").working()
    dependents = [warned.dependent(), deaf.dependent()]
    wait_for(lambda: not queue())
    for job, why in ((warned, "a request to stop"), (deaf, "the time limit")):
        assert job.ended() == ("COMPLETED", 1)
        assert "saved" in job.logs[0].read_text()
        assert f"requeued after {why}" in (job.folder / f"{job.id}.out").read_text()
    assert [job_field(job, "State") for job in dependents] == ["COMPLETED"] * 2


def test_a_preempted_job_is_requeued_though_the_cluster_would_end_it(tmp_path):
    job = Job(tmp_path, memory="40G", sbatch={"nodelist": "127.0.0.1"}).working()
    dependent = job.dependent()
    slurm("sbatch", "--partition=urgent", "--mem=40G", "--nodelist=127.0.0.1", "--output=/dev/null", "--wrap=true")
    wait_for(lambda: not queue())
    assert job.ended() == ("COMPLETED", 1)
    assert "saved" in job.logs[0].read_text()
    assert job_field(dependent, "State") == "COMPLETED"


def test_a_cancelled_job_saves_and_stays_cancelled(tmp_path):
    job = Job(tmp_path).working()
    slurm("scancel", job.id)
    assert job.ended() == ("CANCELLED", 0)
    assert "saved" in job.logs[0].read_text()
    assert job.cause() == CANCELLED


def test_a_signal_to_the_script_of_an_arrays_last_task_requeues_that_task_alone(tmp_path):
    job = Job(tmp_path, tasks=2).working()
    slurm("scancel", "--batch", "--signal=TERM", f"{job.id}_1")
    wait_for(lambda: f"{job.id}_1" not in queue())
    assert "saved" in job.logs[1].read_text()
    assert job_field(f"{job.id}_1", "State") == "COMPLETED"
    assert queue() == {f"{job.id}_0": "RUNNING"}
    assert job_field(f"{job.id}_0", "RestartCnt") == "0"


def test_one_killed_rank_ends_the_job_and_is_named(tmp_path):
    code = "import os, time; os.environ['SLURM_PROCID'] == '1' and os.kill(os.getpid(), 9); time.sleep(3600)"
    job = Job(tmp_path, code, nodes=2)
    assert job.ended() == ("FAILED", 0)
    assert job.cause() == "rank 1 on 127.0.0.2 died: Killed"


@pytest.mark.parametrize(
    ("site", "cause"),
    [
        ({"setup": ["true", "module load nothing"]}, "entry 2 of setup in the site file"),
        ({"binds": ["/no/such/folder"]}, "/no/such/folder"),
    ],
)
def test_a_job_that_cannot_start_its_ranks_says_why(tmp_path, site, cause):
    job = Job(tmp_path, **site)
    assert job.ended() == ("FAILED", 0)
    assert cause in job.cause()


def test_ranks_get_the_sites_environment_as_text_and_neither_a_token_nor_the_users_packages(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setenv("PYTHONUSERBASE", str(tmp_path / "local"))
    for minor in range(11, 15):
        (packages := tmp_path / f"local/lib/python3.{minor}/site-packages").mkdir(parents=True)
        (packages / "yaml.py").write_text("raise SystemExit('the package of the user')")
    value = """$(touch ran) `touch ran` $HOME 'a' "b" c,d"""
    code = "import os, yaml; print([os.environ.get(n) for n in ('ODD', 'FROM_SETUP', 'HF_HUB_OFFLINE', 'HF_TOKEN')])"
    job = Job(tmp_path, code, environment={"ODD": value}, setup=["export FROM_SETUP=$((1 + 1))"])
    assert job.ended() == ("COMPLETED", 0)
    assert job.logs[0].read_text().strip() == str([value, "2", "1", None])
    assert not (tmp_path / "ran").exists()
