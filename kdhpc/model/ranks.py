"""The processes that run one stage together, and how they agree on things."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
PATIENCE = timedelta(hours=3)  # a rank may wait while another reads or writes a whole model


@dataclass(frozen=True)
class Ranks:
    """Agreement runs on the host, so that it never waits for the GPU. The default is one process alone."""

    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    host_group: Any = None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def from_first(self, value: T) -> T:
        return self.gather(value)[0]

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def barrier(self) -> None:
        self.gather(None)


def import_deepspeed() -> Any:
    """DeepSpeed, without the shared-memory operator that it would compile at every start on a CPU."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


@contextmanager
def join_ranks() -> Iterator[Ranks]:
    """Joins the group that RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT describe."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        # Where SLURM binds one GPU to each task, that GPU is number 0 in every task.
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        os.environ["LOCAL_RANK"] = str(device.index)
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
    host_group: Any = dist.new_group(backend="gloo", timeout=PATIENCE)
    ranks = Ranks(dist.get_rank(), dist.get_world_size(), device, host_group)
    yield ranks
    ranks.barrier()  # not after a failure: the other ranks may be anywhere
