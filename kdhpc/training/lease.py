"""Keeps a second process off an arm that is being trained, without file locks."""

import contextlib
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from kdhpc.errors import KdhpcError
from kdhpc.files import read_json, temporary_beside, write_json

BEAT_SECONDS = 5
BEATS_TO_WAIT = 4
BUSY = "Another process is training this arm. Let it finish, or stop it first."


class Busy(KdhpcError):
    def __init__(self) -> None:
        super().__init__(BUSY)


def _whereabouts() -> list[str]:
    """Equal for two processes that can see each other's ids."""
    return [socket.gethostname(), os.readlink("/proc/self/ns/pid")]


def _is_alive(lease: Path) -> bool:
    try:
        holder = read_json(lease)
        if holder["where"] == _whereabouts():
            process = psutil.Process(holder["pid"])
            return process.create_time() == holder["since"] and process.status() != psutil.STATUS_ZOMBIE
        # Clocks differ between nodes, so the only sign of life is a beat seen from here.
        for _ in range(BEATS_TO_WAIT):
            time.sleep(BEAT_SECONDS)
            if read_json(lease)["beat"] != holder["beat"]:
                return True
    except (FileNotFoundError, ValueError, psutil.NoSuchProcess):
        pass
    return False


def _newest(names: list[str]) -> int:
    return max((int(name[len("lease-") : -len(".json")]) for name in names if name.startswith("lease-")), default=0)


def _was_taken_over(mine: Path) -> bool:
    return _newest(os.listdir(mine.parent)) != _newest([mine.name])


@contextlib.contextmanager
def lease(folder: Path) -> Iterator[None]:
    """Leases are numbered, and a hard link claims the next number for one claimant only."""
    folder.mkdir(parents=True, exist_ok=True)
    taken = _newest(os.listdir(folder))
    if taken and _is_alive(folder / f"lease-{taken}.json"):
        raise Busy
    mine, draft = folder / f"lease-{taken + 1}.json", temporary_beside(folder / "lease")
    holder = {"where": _whereabouts(), "pid": os.getpid(), "since": psutil.Process().create_time(), "beat": 0}
    write_json(draft, holder)
    try:
        os.link(draft, mine)
    except FileExistsError:
        raise Busy from None
    finally:
        draft.unlink()
    for number in range(1, taken + 1):
        (folder / f"lease-{number}.json").unlink(missing_ok=True)
    released = threading.Event()

    def beat() -> None:
        while not released.wait(BEAT_SECONDS):
            with contextlib.suppress(OSError):
                if _was_taken_over(mine):
                    print("This process stalled, and another has taken over its arm.", file=sys.stderr, flush=True)
                    os._exit(1)
                write_json(mine, holder | {"beat": time.time()}, durable=False)

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        released.set()
        heart.join()
        mine.unlink(missing_ok=True)
