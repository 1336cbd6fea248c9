"""Losses that let a test act in the middle of training. Each is the cross-entropy otherwise."""

import os
import time
from pathlib import Path

import torch

from kdhpc.stopping import Interrupted, stop_requested

CALLS_BEFORE_GATE = 2
_calls = 0


def plain(chunk, term):
    return torch.nn.functional.cross_entropy(chunk.logits, chunk.labels, reduction="none")


def gated(chunk, term):
    """If the test has left a gate for this attempt, the first rank waits there, within a step, for a stop signal."""
    global _calls
    _calls += torch.is_grad_enabled()
    gate = Path(f"gate-{os.environ.get('SLURM_RESTART_COUNT', 0)}")
    if _calls == CALLS_BEFORE_GATE and os.environ["RANK"] == "0" and gate.exists():
        gate.unlink()
        while not stop_requested():
            time.sleep(0.1)
    return plain(chunk, term)


def broken_on_second_rank(chunk, term):
    if os.environ["RANK"] == "1":
        raise ValueError("the second rank is broken")
    time.sleep(3600)


def never_saves(chunk, term):
    """One rank asks for a restart and leaves the other hanging, as when it has run out of memory."""
    if os.environ["RANK"] == "1":
        raise Interrupted("out of memory")
    time.sleep(3600)
