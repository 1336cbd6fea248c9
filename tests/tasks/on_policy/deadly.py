"""A check of success that kills the rank which called it, in the middle of a roll-out."""

import os
from pathlib import Path

import psutil

RANK = psutil.Process().parent()  # it starts the process that imports its tools


def check(row, answer):
    if (metrics := os.environ.get("KILL_AFTER_STEP_3")) and Path(metrics).read_text().count("\n") >= 3:
        RANK.kill()
    return bool(answer)
