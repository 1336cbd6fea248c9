"""These tests use real SLURM and Apptainer, as a user who is not root. `slurm/with-sandbox` provides all three."""

import fcntl
import os
import shlex
import shutil

import pytest

from kdhpc.launch import slurm
from tests.cluster.sandbox import empty_the_queue, folder


@pytest.fixture(scope="module", autouse=True)
def sandbox():
    """The sandbox, for one test file at a time: they count and preempt the jobs in its queue."""
    if not {"KDHPC_TEST_SANDBOX", "KDHPC_TEST_IMAGE"} <= set(os.environ):
        pytest.skip("needs SLURM, Apptainer and the CPU image: see slurm/with-sandbox")
    assert os.getuid() != 0, "root needs no FUSE for an image, and may do anything in SLURM"
    with (folder() / "tmp/tests.lock").open("w") as lock, pytest.MonkeyPatch.context() as patch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        patch.setenv("SLURM_CONF", str(folder() / "slurm/slurm.conf"))
        patch.setenv("KDHPC_DEVICE", "cpu")
        patch.setattr(slurm, "SECONDS_BETWEEN_QUESTIONS", 1)
        yield


@pytest.fixture(autouse=True)
def empty_queue_afterwards(sandbox):
    yield
    empty_the_queue()


@pytest.fixture
def other_cluster(monkeypatch):
    """From here on, `--clusters=other` reaches the second cluster."""
    monkeypatch.setenv("SLURM_CONF", str(folder() / "slurm/both.conf"))
    yield "other"
    empty_the_queue("--clusters=other")


@pytest.fixture
def wrap(tmp_path_factory, monkeypatch):
    """Puts a script in front of a SLURM command, as sites do. In it, `real` is the command. Returns its log."""
    programs = tmp_path_factory.mktemp("programs")
    monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")

    def write(name, script='real "$@"'):
        log = programs / f"{name}.log"
        head = f'#!/bin/bash\nreal() {{ {shutil.which(name)} "$@"; }}\necho "$*" >>{shlex.quote(str(log))}\n'
        (programs / name).write_text(head + script)
        (programs / name).chmod(0o755)
        return log

    return write
