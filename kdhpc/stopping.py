"""How a rank stops early, as SLURM asks it to before a time limit or a preemption, and how it exits.

A signal, or a file that the batch script makes, only sets a flag. The ranks agree on the flag between units of work,
save, and exit with EXIT_INTERRUPTED, after which the same command goes on from there.
"""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path
from types import FrameType
from typing import NoReturn

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
EXIT_INTERRUPTED = 75  # EX_TEMPFAIL: the same command goes on from here
SECONDS_BETWEEN_LOOKS = 1.0  # for the stop file, which may lie on a network file system
SECONDS_TO_REPORT = 2  # after one rank's failure, for the others to write their own

_requested = False
_next_look = 0.0


class Interrupted(Exception):
    """The stage stopped early with its work saved, and should be run again."""


def watch_for_stop() -> None:
    """From now on the stop signals only set a flag, which ranks agree on between units of work."""

    def note(number: int, frame: FrameType | None) -> None:
        global _requested
        _requested = True
        # The signal may have ended the process that serves the image too, and then this rank dies before it has saved.
        if number != signal.SIGTERM and "KDHPC_STOP_NOTE" in os.environ:
            with contextlib.suppress(OSError):
                Path(os.environ["KDHPC_STOP_NOTE"]).touch()

    for number in STOP_SIGNALS:
        signal.signal(number, note)


def forget_stop() -> None:
    global _requested
    _requested = False


def stop_requested() -> bool:
    """By a signal, or by the file that KDHPC_STOP_FILE names."""
    global _requested, _next_look
    if not _requested and "KDHPC_STOP_FILE" in os.environ and time.monotonic() >= _next_look:
        _next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS
        if os.path.exists(os.environ["KDHPC_STOP_FILE"]):
            _requested = True
    return _requested


def leave(code: int) -> NoReturn:
    """Ends a rank at once. Its outputs are flushed, and the teardown of process groups can abort or hang."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):  # on a full disk, the exit code is all that a rank can leave
            stream.flush()
    os._exit(code)
