"""How a running stage tells of itself: plain lines in its log, and a state file that terminals and `status` show."""

import contextlib
import os
import socket
import threading
import time
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from pathlib import Path

from kdhpc.errors import printable
from kdhpc.files import write_json

SECONDS_BETWEEN_WRITES = 1.0
SECONDS_BETWEEN_LINES = 30.0


def _slurm_job() -> str:
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID", "")


@dataclass
class StageState:
    """What one rank of one stage last reported."""

    state: str = "running"  # running, done, interrupted or failed
    started: float = field(default_factory=time.time)
    updated: float = field(default_factory=time.time)
    done: float = 0
    total: float = 0
    unit: str = ""
    rate: float = 0  # units a second, in this attempt
    detail: str = ""
    notes: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)  # the notes that tell of a fast path given up, and why
    error: str = ""
    ranks: int = 1
    gpus: int = 0
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    slurm_job: str = field(default_factory=_slurm_job)

    @property
    def seconds_left(self) -> float | None:
        return (self.total - self.done) / self.rate if self.rate and self.total else None

    def summary(self) -> str:
        left = self.seconds_left
        words = [f"{self.done:,.0f}{f'/{self.total:,.0f}' if self.total else ''} {self.unit}"]
        words += [f"{self.rate:,.3g}/s" if self.rate < 100 else f"{self.rate:,.0f}/s"] if self.rate else []
        words += [f"{timedelta(seconds=round(left))} left"] if left else []
        return ", ".join([*words, self.detail] if self.detail else words)


_state = StageState()
_path: Path | None = None
_lock = threading.Lock()


def report_to(path: Path | None, ranks: int) -> None:
    """Begins a stage. Without a `path`, this rank's progress is written nowhere."""
    global _path, _state
    _path, _state = path, StageState(ranks=ranks)
    _write()


def report_gpus(gpus: int) -> None:
    _state.gpus = gpus


def report_end(state: str, error: str = "", path: Path | None = None) -> None:
    """`path` is for a rank that has reported nothing so far."""
    global _path
    _path, _state.state, _state.error = path or _path, state, error
    _write()


def _write() -> None:
    _state.updated = time.time()
    if _path is not None:
        with _lock, contextlib.suppress(OSError):  # a full disk must be reported by the work, not by its progress
            write_json(_path, asdict(_state), durable=False)


def log(line: str) -> None:
    """One line that the user should see. Call it on one rank."""
    line = printable(line)
    print(line, flush=True)
    _state.notes.append(line)
    _write()


def fall_back(line: str, quietly: bool = False) -> None:
    """Says, once, that a fast path is given up and why. `quietly` is for ranks that know that the first one says it."""
    if (line := printable(line)) not in _state.fallbacks:
        _state.fallbacks.append(line)
        if not quietly:
            log(line)


def fallbacks() -> list[str]:
    return list(_state.fallbacks)


class Progress:
    """Counts the stage's work. A `total` of 0 means unknown."""

    def __init__(self, total: float, unit: str, done: float = 0) -> None:
        _state.done, _state.total, _state.unit, _state.rate, _state.detail = done, total, unit, 0, ""
        self._began_with = done
        self._began = self._printed = time.time()
        _write()

    def advance(self, amount: float = 1, detail: str = "") -> None:
        now = time.time()
        _state.done += amount
        _state.detail = detail or _state.detail
        _state.rate = (_state.done - self._began_with) / max(now - self._began, 1e-9)
        finished = _state.done == _state.total
        if finished or now - _state.updated >= SECONDS_BETWEEN_WRITES:
            _write()
        if finished or now - self._printed >= SECONDS_BETWEEN_LINES:
            self._printed = now
            print(_state.summary(), flush=True)
