"""A request to stop early, as SLURM makes before a time limit or a preemption."""

import signal
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
EXIT_INTERRUPTED = 75  # EX_TEMPFAIL: the same command goes on from here

_requested = False


class Interrupted(Exception):
    """The stage stopped early with its work saved, and should be run again."""


def watch_for_stop() -> None:
    """From now on the stop signals only set a flag, which ranks agree on between units of work."""

    def note(number: int, frame: FrameType | None) -> None:
        global _requested
        _requested = True

    for number in STOP_SIGNALS:
        signal.signal(number, note)


def stop_requested() -> bool:
    return _requested
