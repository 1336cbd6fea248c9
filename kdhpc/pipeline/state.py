"""The state files of a stage: one for each array task, one more for each rank that failed, and past attempts'."""

import contextlib
import uuid
from pathlib import Path
from typing import Any

from kdhpc.files import read_json
from kdhpc.progress import StageState


def state_file(folder: Path, task: int, rank: int) -> Path:
    return folder / f"task-{task}-rank-{rank}.json"


def begin_attempt(folder: Path, task: int) -> None:
    """Sets the last attempt aside, where it still counts towards the GPU-hours."""
    with contextlib.suppress(FileNotFoundError):
        state_file(folder, task, 0).rename(folder / f"past-{uuid.uuid4().hex}.json")
    for failure in folder.glob(f"task-{task}-rank-*.json"):
        failure.unlink(missing_ok=True)


def _read(folder: Path, pattern: str) -> dict[Path, StageState]:
    states = {}
    for path in folder.glob(pattern):
        with contextlib.suppress(OSError, ValueError):  # set aside meanwhile, or cut short by a crash
            states[path] = StageState(**read_json(path))
    return states


def states_in(folder: Path) -> dict[int, StageState]:
    """By array task: its first rank's progress, with the end of the first rank that stopped badly."""
    by_task: dict[int, list[tuple[int, StageState]]] = {}
    for path, state in _read(folder, "task-*.json").items():
        task, rank = map(int, path.stem.split("-")[1::2])
        by_task.setdefault(task, []).append((rank, state))
    states = {}
    for task, ranks in sorted(by_task.items()):
        states[task] = min(ranks, key=lambda pair: pair[0])[1]
        if ended := [state for _, state in ranks if state.state in ("failed", "interrupted")]:
            first = min(ended, key=lambda state: state.updated)
            states[task].state, states[task].error = first.state, first.error
    return states


def read_states(run: Any, stage: Any) -> dict[int, StageState]:
    return stage.states()


def attempts_in(folder: Path) -> list[StageState]:
    """Every attempt at a stage, by every array task."""
    return [*_read(folder, "past-*.json").values(), *_read(folder, "task-*-rank-0.json").values()]
