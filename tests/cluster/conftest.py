"""These tests use real SLURM and Apptainer. `slurm/with-sandbox make test` provides both."""

import fcntl
import os
from pathlib import Path

import pytest

from tests.cluster.sandbox import queue, slurm, wait_for


@pytest.fixture(scope="module", autouse=True)
def sandbox():
    """The sandbox, for one test file at a time: they count and preempt the jobs in its queue."""
    if not {"KDHPC_TEST_SANDBOX", "KDHPC_TEST_IMAGE"} <= set(os.environ):
        pytest.skip("needs SLURM, Apptainer and the CPU image: run `slurm/with-sandbox make test` as root")
    folder = Path(os.environ["KDHPC_TEST_SANDBOX"])
    with (folder / "tests.lock").open("w") as lock, pytest.MonkeyPatch.context() as patch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        yield


@pytest.fixture(autouse=True)
def empty_queue_afterwards(sandbox):
    yield
    if jobs := queue():
        slurm("scancel", "--quiet", *reversed(jobs))
    wait_for(lambda: not queue())
