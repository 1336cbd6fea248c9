"""The ranks of one stage as processes on this machine."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from kdhpc.devices import gpu_count
from kdhpc.progress import log_as_rank, log_error
from kdhpc.stopping import EXIT_INTERRUPTED, watch_for_stop

SECONDS_TO_REPORT = 2  # after one rank's failure, for the others to write their own
# torch asks for huge pages, and glibc keeps freed memory for the next tensor.
FEW_PAGE_FAULTS = {"THP_MEM_ALLOC_ENABLE": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def avoid_page_faults() -> None:
    """For new processes. On a CPU, faulting in fresh tensors page by page can take as long as computing them."""
    if not gpu_count():
        for name, value in FEW_PAGE_FAULTS.items():
            os.environ.setdefault(name, value)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


_start_method = "spawn"


def share_imports() -> None:
    """From now on ranks are forked from a server that imports torch and the other libraries once for all of them."""
    global _start_method
    if not gpu_count():  # the libraries touch CUDA on import, which a fork cannot keep
        multiprocessing.set_forkserver_preload(["kdhpc.launch.preload"])
        _start_method = "forkserver"


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGKILL)


def _rank_main(function: Callable[..., int], arguments: tuple, environment: dict[str, str], log: Path) -> None:
    watch_for_stop()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent turns Ctrl-C into a request to stop
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(int(environment["OMP_NUM_THREADS"]))
    from tqdm import tqdm

    # Its own lock is a named semaphore, which `leave` would not free, and of which Python then warns on the terminal.
    tqdm.set_lock(threading.RLock())
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    log_as_rank()
    try:
        code = function(*arguments)
    except BaseException:
        log_error(traceback.format_exc())
        code = 1
    leave(code)


def leave(code: int) -> None:
    """Ends a rank at once. Its outputs are flushed, and the teardown of process groups can abort or hang."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):  # on a full disk, the exit code is all that a rank can leave
            stream.flush()
    os._exit(code)


class LocalRanks:
    """Runs `function(*arguments)` in `size` processes, which write to `log` and never outlive this one."""

    def __init__(self, function: Callable[..., int], arguments: tuple, size: int, log: Path) -> None:
        log.parent.mkdir(parents=True, exist_ok=True)
        avoid_page_faults()
        threads = max(1, len(os.sched_getaffinity(0)) // size)
        group = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        context: Any = multiprocessing.get_context("spawn" if gpu_count() else _start_method)
        self._processes = []
        for rank in range(size):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(size)}
            environment = {"OMP_NUM_THREADS": str(threads), **os.environ, **group, **place}
            self._processes.append(context.Process(target=_rank_main, args=(function, arguments, environment, log)))
            self._processes[-1].start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.send(signal.SIGKILL)
        for process in self._processes:
            process.join()

    def send(self, number: int) -> None:
        for process in self._processes:
            if process.is_alive():
                os.kill(process.pid, number)

    def wait(self, seconds: float) -> int | None:
        """The exit code once all ranks have ended or one has ended badly; None if `seconds` pass first."""
        while running := [process.sentinel for process in self._processes if process.exitcode is None]:
            if any(process.exitcode for process in self._processes):
                for process in self._processes:
                    process.join(SECONDS_TO_REPORT / len(running))
                break
            if not multiprocessing.connection.wait(running, seconds):
                return None
        # A request to be run again, or a signal, explains the errors that it causes in the other ranks.
        codes = [process.exitcode for process in self._processes if process.exitcode]
        return EXIT_INTERRUPTED if EXIT_INTERRUPTED in codes else min(codes, default=0)
