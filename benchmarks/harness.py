"""What every benchmark is given, and what it gives back."""

import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Bench:
    data: Path  # the public samples
    scratch: Path
    gpu: bool
    small: bool = False  # only check that the benchmark runs


@dataclass(frozen=True)
class Result:
    """Two figures from one run, for which more is better."""

    work: str
    ours: float
    baseline: float
    baseline_name: str
    unit: str
    target: float | None  # for ours / baseline
    note: str = ""

    @property
    def ratio(self) -> float:
        return self.ours / self.baseline


def in_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    """So that a baseline's memory, patches and compiled code touch nothing else, and its chatter misses the table."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.dup2, (2, 1)) as pool:
        return pool.submit(function, *arguments).result()


def kdhpc(*arguments: Any) -> float:
    """Runs the command line as a user would. Returns its seconds."""
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "kdhpc", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return time.perf_counter() - began
