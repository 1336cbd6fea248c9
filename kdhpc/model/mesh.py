"""The processes that run one stage together, and how they agree on things.

The type in which a device computes, where the job names none.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from kdhpc import devices, progress
from kdhpc.errors import KdhpcError
from kdhpc.files import read_json
from kdhpc.model.compiling import first_line
from kdhpc.model.watchdog import Watchdog, beat, stall_seconds, watched
from kdhpc.progress import fall_back
from kdhpc.spec.sections import TeacherSettings, TrainSettings

T = TypeVar("T")
PATIENCE = timedelta(hours=3)  # a rank may wait while another reads or writes a whole model; the watchdog ends stalls


@dataclass(frozen=True)
class Mesh:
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
        beat()
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def from_first(self, value: T) -> T:
        return self.gather(value)[0]

    def first_fault(self, fault: str | None) -> str | None:
        """That of the lowest rank that has one, on every rank."""
        return next(filter(None, self.gather(fault)), None)

    def read_note(self, file: Path | None) -> dict[str, Any]:
        """A JSON file as the first rank sees it, since other nodes may see it later. Empty if there is none."""
        return self.from_first(read_json(file) if file and file.exists() else {})

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def barrier(self) -> None:
        self.gather(None)

    def share_fallbacks(self) -> None:
        """Brings them to the first rank, whose state `status` and the report read."""
        for lines in self.gather(progress.fallbacks()):
            for line in lines:
                progress.fall_back(line, quietly=not self.is_first)


def import_deepspeed() -> Any:
    """DeepSpeed, without the shared-memory operator that it would compile at every start on a CPU."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def take_device() -> torch.device:
    """This rank's GPU, or the CPU if it has none. A job that was given GPUs never computes on the CPU instead."""
    devices.hide_unwanted_gpus()
    if devices.gpus_expected():
        devices.require_usable_gpus()
    elif devices.cpu_only() or not torch.cuda.is_available():
        return torch.device("cpu")
    if not torch.version.hip and os.environ.keys().isdisjoint(["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"]):
        # No two packs have the same size, so segments of fixed sizes would fragment the memory.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    # Where SLURM binds one GPU to each task, that GPU is number 0 in every task.
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    os.environ["LOCAL_RANK"] = str(device.index)
    torch.cuda.set_device(device)
    return device


def _meet(size: int) -> dist.Store:
    """The store through which the ranks find each other. One rank alone needs no port."""
    if size == 1:
        return dist.HashStore()
    try:
        store = next(dist.rendezvous("env://", timeout=timedelta(seconds=stall_seconds())))[0]
    except dist.DistError as error:
        address, port = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
        raise KdhpcError(
            f"The {size} ranks could not meet at MASTER_ADDR={address}, MASTER_PORT={port}: {first_line(error)}. Set "
            "MASTER_ADDR to a name of the first node that the others reach, and MASTER_PORT to a port that is free."
        ) from None
    store.set_timeout(PATIENCE)
    return store


def _require_own_gpus(mesh: Mesh) -> None:
    cards = mesh.gather((socket.gethostname(), str(torch.cuda.get_device_properties(mesh.device).uuid)))
    if len(set(cards)) < mesh.size:
        raise KdhpcError(f"{mesh.size} ranks share {len(set(cards))} GPUs, which NCCL refuses. Start one for each.")


@contextmanager
def join_mesh() -> Iterator[Mesh]:
    """Joins the group that RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT describe."""
    device, rank, size = take_device(), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    on_gpu, store = device.type == "cuda", _meet(size)
    allowed = devices.fast_paths(on_gpu)
    if on_gpu and (unused := [name for name in devices.FAST_PATHS if name not in allowed]):
        progress.fall_back(f"KDHPC_WITHOUT turns off {', '.join(unused)}.", quietly=rank > 0)
    second = store.clone()  # type: ignore[attr-defined]  # a connection of its own, which no waiting call holds up
    with closing(Watchdog(dist.PrefixStore("watchdog", second), rank, on_gpu)):
        with watched("connecting the ranks", advice=devices.NETWORK_ADVICE):
            own = dist.PrefixStore("ranks", store)
            dist.init_process_group(
                "nccl" if on_gpu else "gloo", store=own, rank=rank, world_size=size, timeout=PATIENCE
            )
            mesh = Mesh(rank, size, device, dist.new_group(backend="gloo", timeout=PATIENCE))
            if on_gpu and size > 1:
                _require_own_gpus(mesh)
                dist.all_reduce(torch.zeros(1, device=device))  # NCCL connects at its first use
                torch.cuda.synchronize(device)
        yield mesh
        mesh.share_fallbacks()  # also a barrier; not after a failure, when the other ranks may be anywhere


S = TypeVar("S", TeacherSettings, TrainSettings)
CPU_FEATURES = ("avx512_bf16", "amx_bf16", "bf16")


def native_dtype(device: torch.device) -> str:
    """bfloat16, unless the device would have to emulate it, which takes many times as long."""
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    return "bfloat16" if any(map(torch.cpu.get_capabilities().get, CPU_FEATURES)) else "float32"


def common_dtype(mesh: Mesh) -> str:
    """bfloat16 only if every rank's device has it."""
    return max(mesh.gather(native_dtype(mesh.device)))  # it comes first in the alphabet


def with_native_dtype(settings: S, mesh: Mesh) -> S:
    """All ranks call it together. A type that the job names is kept, and so is the bfloat16 that fp8 needs."""
    if settings.dtype != "bfloat16":
        return settings
    other = common_dtype(mesh)
    if other == "bfloat16":
        return settings
    name = "teacher.dtype" if isinstance(settings, TeacherSettings) else "train.dtype"
    lack = f"This {'GPU' if mesh.device.type == 'cuda' else 'CPU'} has no bfloat16"
    if "dtype" in settings.model_fields_set or getattr(settings, "precision", "") == "fp8":
        fall_back(f"{lack}, and emulates it slowly. `{name}: {other}` is faster.", quietly=not mesh.is_first)
        return settings
    fall_back(f"{lack}, so `{name}` is {other} here.", quietly=not mesh.is_first)
    return settings.model_copy(update={"dtype": other})
