"""SLURM's commands."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kdhpc.errors import KdhpcError
from kdhpc.launch.environment import RANK_VARIABLES
from kdhpc.spec.site import minutes_of

# Variables that override a script's options, filter squeue and scancel, or describe a job that we are inside of.
INHERITED = (
    rf"^(SLURMD?|SRUN|SBATCH|SQUEUE|SINFO|SCANCEL|SUBMITIT)_|^({'|'.join(RANK_VARIABLES)}|CUDA_VISIBLE_DEVICES)$"
)
KEPT = r"^SLURM_(CONF|CONF_SERVER|JWT)$"  # these say how to reach the cluster
ENDED = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
)


@dataclass(frozen=True)
class QueueEntry:
    job: str  # 17, or 17_3 for a task of an array
    state: str
    reason: str
    dependency: str
    name: str
    user: int

    @property
    def is_live(self) -> bool:
        return self.state not in ENDED

    @property
    def can_never_start(self) -> bool:
        """It asks for more than any one job may have."""
        pattern = r"Partition(Time|Node)Limit|(QOS|Assoc)M\w+PerJob|BadConstraints|Invalid(Account|QOS)"
        return self.state == "PENDING" and re.match(pattern, self.reason) is not None


@contextmanager
def clean_environment() -> Iterator[None]:
    inherited = [name for name in os.environ if re.search(INHERITED, name) and not re.search(KEPT, name)]
    hidden = {name: os.environ.pop(name) for name in inherited}
    try:
        yield
    finally:
        os.environ.update(hidden)


def require_slurm(command: str) -> None:
    if shutil.which(command) is None:
        raise KdhpcError(
            f"There is no `{command}` here. Use a login node, outside any image. From inside an image, `kdhpc sbatch` "
            "writes scripts that the host can submit."
        )


def call(*command: str) -> str:
    require_slurm(command[0])
    with clean_environment():
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise KdhpcError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout


def read_queue(users: Iterable[int] = ()) -> dict[str, QueueEntry]:
    """This user's jobs and those of `users`, with the ones that ended in the last minutes. It needs no accounting."""
    owners = ",".join(map(str, {os.getuid(), *users}))
    lines = call(
        "squeue", "--noheader", "--array", "--all", "--states=all", f"--user={owners}", "--format=%i|%T|%U|%E|%r|%j"
    )
    rows = (line.split("|", 5) for line in lines.split("\n") if line.count("|") >= 5)
    return {job: QueueEntry(job, state, why, waits, name, int(user)) for job, state, user, waits, why, name in rows}


def time_limit(partitions: str) -> str | None:
    """The longest that one of these partitions allows; the default one's if none is named. None for no limit."""
    rows = (line.split() for line in call("sinfo", "--noheader", "--all", "--format=%P %l").splitlines())
    names = partitions.split(",")
    limits = [limit for name, limit in rows if (name.rstrip("*") in names if partitions else name.endswith("*"))]
    return max(limits, key=minutes_of, default=None) if all(limit[0].isdigit() for limit in limits) else None


def own_live_jobs(queue: dict[str, QueueEntry]) -> set[str]:
    return {job for job, entry in queue.items() if entry.is_live and entry.user == os.getuid()}


def cancel_jobs(jobs: Iterable[str]) -> None:
    """Newest first, or the end of one job could start another that was waiting for it."""
    if ordered := sorted(jobs, key=lambda job: [int(number) for number in job.split("_")], reverse=True):
        call("scancel", "--quiet", *ordered)
