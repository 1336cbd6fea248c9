"""job.sh under real signals, limits and preemption. Its ranks are a few lines of Python, in the image."""

import os
import shlex
import shutil
import signal
import socket
import sys
from pathlib import Path

import pytest

from kdhpc.launch.rank import PORTS
from kdhpc.launch.scripts import Workplace, batch_script
from kdhpc.launch.slurm import CANCELLED, DISK_FULL, cause_of_job
from kdhpc.spec.site import load_site
from tests.cluster import sandbox
from tests.cluster.sandbox import CHECKOUT, administer, image, job_field, queue, slurm, wait_for, wait_until, write_site

# Finishes at its second attempt. In the first it works until it is asked to stop, and needs its Python's files to save.
RANK = """
import os, pathlib, signal, sys, time
from kdhpc.stopping import stop_requested, watch_for_stop
if os.environ.get("SLURM_RESTART_COUNT"):
    sys.exit()
if sys.argv[1:] == ["deaf"]:
    del os.environ["KDHPC_STOP_FILE"]
watch_for_stop()
print("working", flush=True)
while not stop_requested():
    time.sleep(0.1)
time.sleep(1)
os.statvfs(sys.prefix)
import decimal
print("saved", flush=True)
pathlib.Path(os.environ["KDHPC_STOP_NOTE"]).touch()
sys.exit(75)
"""
# The sandbox sends SIGTERM to every process of a job, also to the one that serves an image.
NO_IMAGE = {"image": None}


class Job:
    def __init__(self, folder, code=RANK, arguments="", tasks=1, paths=(), **site):
        folder.mkdir(exist_ok=True)
        site = load_site(write_site(folder, **{"gpus": 0, "memory": "1G"} | site))
        self.logs = {task: folder / f"{task}.log" for task in range(tasks)}
        batch = batch_script(
            Workplace(site, folder, folder, [folder, *paths]), "test", site.resources("train"), self.logs
        )
        self.id = slurm("sbatch", "--parsable", input=batch.script(f"-c {shlex.quote(code)} {arguments}", "#"))
        self.folder = folder

    def working(self):
        wait_for(lambda: all(log.exists() and "working" in log.read_text() for log in self.logs.values()))
        return self

    def ended(self):
        wait_for(lambda: not any(job.partition("_")[0] == self.id for job in queue()))
        return job_field(self.id, "State"), int(job_field(self.id, "RestartCnt").split()[0])

    @property
    def output(self):
        return self.folder / f"{self.id}.out"

    def cause(self):
        return cause_of_job(self.output, None, "")

    def printed(self):
        assert self.ended() == ("COMPLETED", 0), self.output.read_text()
        return self.logs[0].read_text().strip()

    def dependent(self):
        options = [f"--dependency=afterok:{self.id}", "--kill-on-invalid-dep=yes", "--output=/dev/null"]
        return slurm("sbatch", "--parsable", *options, "--wrap=true")


def test_a_job_is_requeued_at_the_warning_or_else_at_the_time_limit_and_its_dependents_wait(tmp_path):
    warned = Job(tmp_path / "warned", time="00:02:00", setup=["set -euo pipefail -o posix"]).working()
    deaf = Job(tmp_path / "deaf", arguments="deaf", time="00:01:00", **NO_IMAGE).working()
    dependents = [warned.dependent(), deaf.dependent()]
    wait_for(lambda: not queue())
    for job, why in ((warned, "a request to stop"), (deaf, "the time limit")):
        assert job.ended() == ("COMPLETED", 1)
        assert "saved" in job.logs[0].read_text()
        assert f"requeued after {why}" in job.output.read_text()
    assert [job_field(job, "State") for job in dependents] == ["COMPLETED"] * 2


def test_a_preempted_job_is_requeued_though_the_cluster_would_end_it(tmp_path):
    large = {"memory": "30G", "sbatch": {"nodelist": "127.0.0.1"}}
    jobs = [Job(tmp_path / "plain", **large, **NO_IMAGE).working(), Job(tmp_path / "image", **large).working()]
    dependents = [job.dependent() for job in jobs]
    slurm("sbatch", "--partition=urgent", "--mem=40G", "--nodelist=127.0.0.1", "--output=/dev/null", "--wrap=true")
    wait_for(lambda: not queue())
    assert [job.ended() for job in jobs] == [("COMPLETED", 1)] * 2
    assert "saved" in jobs[0].logs[0].read_text()
    assert [job_field(job, "State") for job in dependents] == ["COMPLETED"] * 2


def test_a_signal_that_takes_the_image_from_the_ranks_still_requeues_the_job(tmp_path):
    jobs = {name: Job(tmp_path / name) for name in ("USR2", "TERM")}
    for name, job in jobs.items():
        slurm("scancel", f"--signal={name}", job.working().id)
    assert [job.ended() for job in jobs.values()] == [("COMPLETED", 1)] * 2


def test_a_bus_error_that_comes_again_is_a_failure(tmp_path):
    job = Job(tmp_path, "import os, signal; os.kill(os.getpid(), signal.SIGBUS)")
    assert job.ended() == ("FAILED", 1)
    assert job.cause().endswith("died: Bus error")


def test_a_job_that_stops_while_the_controller_is_down_is_requeued_when_it_is_back(tmp_path):
    job = Job(tmp_path, setup=[f"echo $$ >{tmp_path}/shell"]).working()
    administer("stop-controller")
    try:
        os.kill(int((tmp_path / "shell").read_text()), signal.SIGUSR2)
        wait_until(lambda: "saved" in job.logs[0].read_text() and "Unable to contact" in job.output.read_text())
    finally:
        administer("start-controller")
    assert job.ended() == ("COMPLETED", 1)


def test_a_cancelled_job_saves_and_stays_cancelled(tmp_path):
    job = Job(tmp_path, **NO_IMAGE).working()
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
        ({"apptainer": "no-such-program"}, "srun cannot start no-such-program"),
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
    assert job.printed() == str([value, "2", "1", None])
    assert not (tmp_path / "ran").exists()


def test_one_failed_rank_is_no_request_to_stop_though_srun_signals_the_others(tmp_path):
    code = "import os, time; os.environ['SLURM_PROCID'] == '1' and time.sleep(3600); exit(1)"
    assert Job(tmp_path, code, nodes=2).ended() == ("FAILED", 0)


def test_a_full_disk_is_named_though_nothing_can_be_written_to_it(tmp_path):
    small = sandbox.folder() / "small/job"
    code = "import os; f = os.open('filler', os.O_CREAT | os.O_WRONLY); [os.write(f, bytes(4096)) for _ in range(9**9)]"
    try:
        job = Job(small, code)
        assert job.ended() == ("FAILED", 0)
        (small / "filler").unlink()  # the cause outlasts the remedy
        assert job.cause() == DISK_FULL
    finally:
        shutil.rmtree(small)


def test_what_modules_set_on_the_host_hides_neither_the_images_packages_nor_its_programs(tmp_path, monkeypatch):
    for name in ("host", "own"):
        (tmp_path / name).mkdir()
    (tmp_path / "host/yaml.py").write_text("raise SystemExit('the package of the host')")
    (tmp_path / "own/mine.py").touch()
    (tmp_path / "own/tool").touch(0o755)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "host"))
    monkeypatch.setenv("APPTAINER_CLEANENV", "1")
    code = "import os, shutil, yaml; print(os.environ['SLURM_PROCID'], *map(shutil.which, ['python', 'g++', 'tool']))"
    own = str(tmp_path / "own")
    module = Job(tmp_path / "a", code, paths=[tmp_path], setup=[f"export PYTHONPATH={tmp_path}/host"])
    named = Job(tmp_path / "b", f"import mine; {code}", environment={"APPTAINERENV_PATH": own, "PYTHONPATH": own})
    assert module.printed() == "0 /kdhpc-env/bin/python /usr/bin/g++ None"
    assert named.printed() == f"0 /kdhpc-env/bin/python /usr/bin/g++ {own}/tool"
    slurm("apptainer", "exec", image(), "python", "-c", "import yaml", env=os.environ | {"APPTAINER_CLEANENV": "0"})


def test_paths_lead_where_they_do_on_the_host_through_any_chain_of_links(tmp_path):
    for name in ("work", "lustre06/project/me", "lustre06/project/shared", "lustre07/blobs", "node"):
        (tmp_path / name).mkdir(parents=True)
    links = {
        "project": tmp_path / "lustre06/project",
        "nearline": "lustre07",
        "work/data": tmp_path / "project/me",
        "lustre06/project/me/up": "../shared",
        "work/one.txt": tmp_path / "nearline/blobs/c.txt",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(target)
    files = [tmp_path / "work" / name for name in ("data/a.txt", "data/up/b.txt", "one.txt")]
    # Apptainer binds the home folder unasked, so this link stays a link in the image.
    (Path.home() / "projects").symlink_to(tmp_path / "project")
    (tmp_path / "project/theirs").mkdir()
    files.append(Path.home() / "projects/theirs/d.txt")
    for file in files:
        file.write_text(file.name)
    code = "import sys; print(*(open(name).read() for name in sys.argv[1:]))"
    private = {"apptainer_options": ["--no-mount=tmp"], "node_disk": str(tmp_path / "node")}
    job = Job(tmp_path / "work", code, shlex.join(map(str, files)), paths=files, **private)
    assert job.printed() == "a.txt b.txt one.txt d.txt"


def test_a_site_names_its_own_way_to_start_python_and_a_stage_its_own_image(tmp_path):
    code = "import os, sys; print(sys.prefix, os.environ.get('APPTAINER_NAME'), os.environ['KDHPC_GPUS'])"
    runtime = {"python": f"apptainer exec {image()} /kdhpc-env/bin/python -s", "srun_options": ["--label"], "gpus": 2}
    other = Job(tmp_path / "other", code, **runtime, **NO_IMAGE)
    (tmp_path / "own.sif").symlink_to(image())
    own = Job(tmp_path / "own", code, stages={"train": {"image": str(tmp_path / "own.sif")}}, **NO_IMAGE)
    none = Job(tmp_path / "none", code, stages={"train": NO_IMAGE})
    assert sorted(other.printed().splitlines()) == [f"{rank}: /kdhpc-env {Path(image()).name} 2" for rank in (0, 1)]
    assert own.printed().startswith("/kdhpc-env ")
    assert none.printed() == f"{sys.prefix} None 0"


def test_the_ranks_of_one_node_meet_on_loopback_whatever_ports_are_taken(tmp_path):
    code = """
import os
from kdhpc.launch.rank import adopt_step
adopt_step()
from kdhpc.model.mesh import join_mesh
with join_mesh() as mesh:
    print(os.environ["MASTER_ADDR"], mesh.gather(mesh.rank), flush=True)
os._exit(0)
"""
    job = Job(tmp_path, code, cpu_ranks=2, sbatch={"hold": True, "nodelist": "127.0.0.2"})
    with socket.create_server(("127.0.0.1", PORTS[int(job.id) * 61 % len(PORTS)])):
        slurm("scontrol", "release", job.id)
        assert job.printed().splitlines() == ["127.0.0.1 [0, 1]"] * 2


@pytest.mark.parametrize(("devices", "option"), [("kfd", "--rocm"), ("nvidiactl", "--nv"), ("kfd nvidiactl", "--nv")])
def test_the_gpus_of_the_node_decide_how_they_are_bound(tmp_path, devices, option):
    """In a /dev of its own, with empty files for the devices. An AMD display beside NVIDIA's GPUs does not count."""
    library = shutil.copy(CHECKOUT / "kdhpc/launch/job.sh", tmp_path)
    script = f"source {library} && mount -t tmpfs none /dev && cd /dev && touch {devices} && gpu_option"
    assert slurm("unshare", "--map-root-user", "--mount", "bash", "-c", script).splitlines()[-1] == option
