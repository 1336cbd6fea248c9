"""metrics.jsonl and eval.jsonl, and their copies for TensorBoard and W&B."""

import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kdhpc.files import new_file
from kdhpc.training.arm import LOGS

Line = dict[str, Any]


def read_lines(path: Path) -> list[Line]:
    """The whole lines so far. The last may be half written."""
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def _tensorboard(folder: Path) -> tuple[Callable[[int, Line], None], Callable[[], None]]:
    from torch.utils.tensorboard import SummaryWriter

    shutil.rmtree(folder / "tensorboard", ignore_errors=True)
    writer = SummaryWriter(str(folder / "tensorboard"))

    def log(step: int, values: Line) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)

    return log, writer.close


def _wandb(folder: Path) -> tuple[Callable[[int, Line], None], Callable[[], None]]:
    import wandb

    shutil.rmtree(folder / "wandb", ignore_errors=True)
    # Its default records the command line, the console and the machine, which may hold secrets.
    quiet = wandb.Settings(console="off", x_disable_meta=True, x_disable_stats=True, silent=True)
    run = wandb.init(mode="offline", dir=folder, project="kdhpc", id=folder.name.replace("+", "-"), settings=quiet)
    return lambda step, values: run.log(values, step=step), run.finish


class Metrics:
    """Both logs start again from a checkpoint's copies, so each step stands once in them and in the viewers."""

    def __init__(self, folder: Path, checkpoint: Path | None, viewers: Sequence[str]) -> None:
        for name in LOGS:
            with new_file(folder / name) as temporary:
                temporary.write_bytes((checkpoint / name).read_bytes() if checkpoint else b"")
        self._files = dict(zip(("train", "eval"), ((folder / name).open("a") for name in LOGS), strict=True))
        self._viewers = [{"tensorboard": _tensorboard, "wandb": _wandb}[viewer](folder) for viewer in viewers]
        self.past_evaluations = read_lines(folder / LOGS[1])
        if self._viewers:
            past = [("train", line) for line in read_lines(folder / LOGS[0])]
            past += [("eval", line) for line in self.past_evaluations]
            for log, line in sorted(past, key=lambda pair: pair[1]["step"]):
                self._show(log, line)

    def write(self, log: str, line: Line) -> None:
        print(json.dumps(line), file=self._files[log], flush=True)
        self._show(log, line)

    def _show(self, log: str, line: Line) -> None:
        for show, _ in self._viewers:
            show(line["step"], {f"{log}/{name}": value for name, value in line.items() if name != "step"})

    def close(self) -> None:
        for _, close in self._viewers:
            close()
        for file in self._files.values():
            file.close()
