"""Runs stages on this machine, and shows their progress while their output goes to the log."""

import signal
import time
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from kdhpc.errors import KdhpcError, printable
from kdhpc.launch.local import LocalRanks, share_imports
from kdhpc.launch.slurm import full_disk
from kdhpc.pipeline.execute import EXIT_BUSY, EXIT_NO_SPACE, execute
from kdhpc.pipeline.run import Run
from kdhpc.pipeline.stage import Stage
from kdhpc.pipeline.state import states_in
from kdhpc.progress import SECONDS_BETWEEN_LINES, StageState
from kdhpc.stopping import EXIT_INTERRUPTED, STOP_SIGNALS, Interrupted, stop_requested
from kdhpc.training.arm import BUSY

SECONDS_BETWEEN_LOOKS = 0.25


def one_rank(frozen: Path, stage: Stage, task: int, tasks: int) -> int:
    return execute(Run.open(frozen), stage, task, tasks)


def _cause(code: int, state: StageState, output: Path) -> str:
    if code == EXIT_NO_SPACE or (not state.error and full_disk(output)):
        advice = "Free some space, which `kdhpc clean` helps with, and run the same command again."
        return f"{state.error or f'The disk of {output} is full, or over its quota.'}\n{advice}"
    if code < 0:
        hint = ", as when the machine runs out of memory" if code == -signal.SIGKILL else ""
        return f"killed by {signal.Signals(-code).name}{hint}"
    return BUSY if code == EXIT_BUSY else state.error or f"exit code {code}"


class Foreground:
    """While it is open, Ctrl-C and the stop signals ask the running stage to save and stop. A second Ctrl-C kills."""

    def __init__(self, run: Run, ranks: int, only_looks: bool = False) -> None:
        self.run, self.ranks = run, ranks
        self._frozen = run.freeze(only_looks)
        self._console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        self._signals: list[int] = []

    def __enter__(self) -> "Foreground":
        numbers = (signal.SIGINT, *STOP_SIGNALS)
        self._handlers = {n: signal.signal(n, lambda number, _: self._signals.append(number)) for n in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def finish_all(self, stages: Sequence[Stage]) -> dict[str, str]:
        """Each unfinished one that can run. Returns the others, with the errors of those that failed."""
        failed: dict[str, str] = {}
        if not self.run.is_done(self.run.stage("evaluate")):
            share_imports()
        for stage in stages:
            if blocked := [name for name in stage.needs if name in failed]:
                failed[stage.name] = ""
                self._console.print(f"{stage.name}: not run, as it needs {blocked[0]}")
            elif stage.kind != "report" and self.run.is_done(stage):
                self._console.print(f"{stage.name}: already done")
            else:
                try:
                    self.finish(stage)
                except KdhpcError as error:
                    failed[stage.name] = str(error)
                    self._console.print(f"{stage.name}: failed")
        return failed

    def finish(self, stage: Stage, task: int = 0, tasks: int = 1) -> None:
        began, log = time.time(), self.run.log_file(stage, task)
        code, state = EXIT_INTERRUPTED, StageState()
        while code == EXIT_INTERRUPTED:  # unasked, a stage stops only to start again with smaller packs
            if self._signals or stop_requested():
                raise Interrupted(f"{stage.name} stopped{state.error and ': '}{state.error}. The same command goes on.")
            if state.error:
                self._console.print(f"{stage.name}: {printable(state.error)}")
            code, state = self._attempt(stage, task, tasks, log)
        if code != 0:
            raise KdhpcError(f"{stage.name}: {_cause(code, state, self.run.output)}\nIts log is {log}")
        self._console.print(f"{stage.name}: done in {time.time() - began:.0f} s")

    def _attempt(self, stage: Stage, task: int, tasks: int, log: Path) -> tuple[int, StageState]:
        folder, state = self.run.state_folder(stage), StageState()
        began = printed = time.time()
        shown_notes = passed_signals = 0
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(20), TimeElapsedColumn()
        summary = TextColumn("{task.fields[summary]}", markup=False)
        bars = Progress(*columns, summary, console=self._console, transient=True, disable=not self._console.is_terminal)
        bar = bars.add_task(stage.name, total=None, summary="starting")
        size = self.ranks if stage.gpu else 1
        if size > 1:
            share_imports()
        with LocalRanks(one_rank, (self._frozen, stage, task, tasks), size, log) as ranks, bars.live:
            while True:
                code = ranks.wait(SECONDS_BETWEEN_LOOKS)
                if (found := states_in(folder).get(task)) and found.started >= began:
                    state = found
                for note in state.notes[shown_notes:]:
                    self._console.print(f"{stage.name}: {printable(note)}")
                shown_notes = len(state.notes)
                if code is not None:
                    return code, state
                if state.unit:
                    line = printable(state.summary())
                    bars.update(bar, total=state.total or None, completed=state.done, summary=line)
                    if bars.disable and time.time() - printed >= SECONDS_BETWEEN_LINES:
                        printed = time.time()
                        self._console.print(f"{stage.name}: {line}")
                if len(self._signals) > passed_signals:
                    passed_signals = len(self._signals)
                    if self._signals.count(signal.SIGINT) > 1:
                        raise Interrupted(f"{stage.name} was killed. The same command goes on from its last save.")
                    self._console.print(f"{stage.name}: saving, then stopping. Press Ctrl-C again to kill it.")
                    ranks.send(signal.SIGTERM)
