"""What srun starts in a queued job: one rank of one stage."""

import argparse
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from kdhpc.errors import KdhpcError
from kdhpc.files import read_json, write_json
from kdhpc.launch.environment import adopt_step, keep_caches_on_node
from kdhpc.launch.local import SECONDS_TO_REPORT, leave
from kdhpc.stopping import EXIT_INTERRUPTED, watch_for_stop

if TYPE_CHECKING:
    from kdhpc.pipeline.run import Run
    from kdhpc.pipeline.stage import Stage


def idle_requeues(note: Path, attempt: int, mark: int) -> int:
    """How many of this job's latest attempts saved nothing. `mark` grows with the work that is saved.

    They are counted when an attempt begins, so that SLURM's own requeues, and attempts that were killed, count too.
    """
    before = read_json(note) if attempt and note.exists() else None
    idle = before["idle"] + 1 if before and mark <= before["mark"] else 0
    write_json(note, {"mark": mark, "idle": idle})
    return idle


def _admit(run: "Run", stage: "Stage", options: argparse.Namespace) -> None:
    if run.stage_key(stage) != options.key:
        raise KdhpcError(
            "the kdhpc in this job names its outputs differently from the one that submitted it. Rebuild the image "
            "from the same version, and submit again."
        )
    note = Path(os.environ["KDHPC_STOP_NOTE"]).with_suffix(".requeues")
    mark = run.progress_mark(stage, options.task, options.tasks)
    idle = idle_requeues(note, int(os.environ.get("SLURM_RESTART_COUNT", 0)), mark)
    if idle > options.max_requeues and not run.is_done(stage):
        raise KdhpcError(
            f"gave up after requeue {idle} in a row with nothing saved. Raise `time`, `warning_seconds` or "
            "`max_requeues` in the site file."
        )


def _run(options: argparse.Namespace) -> int:
    from kdhpc.pipeline.execute import execute
    from kdhpc.pipeline.run import Run

    try:
        adopt_step()
        keep_caches_on_node()
        run = Run.open(options.job)
        stage = next(stage for stage in run.stages() if stage.name == options.stage)
        if os.environ["RANK"] == "0":
            _admit(run, stage, options)
    except KdhpcError as error:
        print(f"kdhpc: failed: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    os.dup2(1, 2)  # from here on all goes to the stage's log, and the job's own file is left to SLURM
    return execute(run, stage, options.task, options.tasks)


def main(arguments: list[str]) -> None:
    watch_for_stop()  # at once, and in place of submitit's handlers, which would requeue without the other ranks
    parser = argparse.ArgumentParser(prog="python -m kdhpc.launch.rank")
    parser.add_argument("job", type=Path, help="a frozen job file")
    parser.add_argument("stage")
    parser.add_argument("--key", required=True, help="what the stage's output was called at submission")
    for name in ("--task", "--tasks", "--max-requeues"):
        parser.add_argument(name, type=int, required=True)
    code = _run(parser.parse_args(arguments))
    if code == EXIT_INTERRUPTED:
        Path(os.environ["KDHPC_STOP_NOTE"]).touch()
    if code and os.environ.get("WORLD_SIZE", "1") != "1":
        time.sleep(SECONDS_TO_REPORT)  # srun ends the other ranks as soon as this one has left
    leave(code)


if __name__ == "__main__":
    main(sys.argv[1:])
