"""What the tests on the sandbox share."""

import os
import subprocess
import time
from pathlib import Path

import yaml

from kdhpc.spec.settings import merged

CHECKOUT = Path(__file__).parents[2]
AWKWARD = """it's a "$HOME" `id`, a:b"""


def image():
    return os.environ["KDHPC_TEST_IMAGE"]


def folder():
    return Path(os.environ["KDHPC_TEST_SANDBOX"])


def administer(request):
    """One of the requests that slurm/with-sandbox carries out as root."""
    (folder() / "requests").write_text(f"{request}\n")
    with (folder() / "answers").open() as answers:
        assert answers.readline() == "done\n"


def write_site(folder, shipped="sandbox.yaml", **changes):
    """A shipped site file, with the image under test."""
    site = yaml.safe_load((CHECKOUT / "slurm" / shipped).read_text())
    path = folder / "site.yaml"
    path.write_text(yaml.safe_dump(merged(site | {"image": image()}, changes)))
    return path


def slurm(*command, **options):
    """Runs a command on the host, and returns its output."""
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def queue(field="%T", *options):
    """A field of each live job and array task, by id."""
    lines = slurm("squeue", "--noheader", "--array", "--sort=i", f"--format=%i {field}", *options).splitlines()
    return dict(line.split(" ", 1) for line in lines)


def empty_the_queue(*options):
    if jobs := queue("%T", *options):
        slurm("scancel", "--quiet", *options, *reversed(jobs))
    wait_until(lambda: not queue("%T", *options))


def job_field(job, field):
    return slurm("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={field}:200")


def wait_until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def wait_for(condition, seconds=900, pause=0.5):
    """Waits for something that a job is to bring about."""
    deadline = time.monotonic() + seconds
    while not condition():
        jobs = queue("%j %T %r")
        assert (jobs and time.monotonic() < deadline) or condition(), f"waited in vain, with this queue: {jobs}"
        time.sleep(pause)


def states(status):
    """Each row's state in the output of `kdhpc status`."""
    rows = [line.strip().split("  ", 1) for line in status.splitlines() if "  " in line.strip()]
    return {name: rest.strip().split("  ")[0] for name, rest in rows}
