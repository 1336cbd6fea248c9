"""Runs one stage in this process, as one of its ranks."""

import os
import sys
import traceback
from contextlib import nullcontext

from kdhpc import progress
from kdhpc.errors import KdhpcError
from kdhpc.files import MANIFEST
from kdhpc.pipeline import checks
from kdhpc.pipeline.graph import Stage
from kdhpc.pipeline.run import Run
from kdhpc.pipeline.state import begin_attempt, state_file
from kdhpc.plugins import load_plugin
from kdhpc.stopping import EXIT_INTERRUPTED, Interrupted, watch_for_stop
from kdhpc.tasks.setup import OWN_TARGETS
from kdhpc.training.lease import Busy, lease

EXIT_BUSY = 69  # EX_UNAVAILABLE


def execute(run: Run, stage: Stage, task: int = 0, tasks: int = 1) -> int:
    """The exit code. A rank that fails returns at once, without waiting for the others."""
    watch_for_stop()
    rank = int(os.environ.get("RANK", 0))
    try:
        with lease(run.outputs.arm_folder(stage.arm)) if stage.arm and rank == 0 else nullcontext():
            return _attempt(run, stage, task, tasks, rank)
    except Busy as refusal:  # the state files are the other process's
        print(f"{stage.name} failed: {refusal}", file=sys.stderr, flush=True)
        return EXIT_BUSY


def _attempt(run: Run, stage: Stage, task: int, tasks: int, rank: int) -> int:
    folder = run.state_folder(stage)
    if rank == 0:
        begin_attempt(folder, task)
    progress.report_to(
        state_file(folder, task, rank) if rank == 0 else None, ranks=int(os.environ.get("WORLD_SIZE", 1))
    )
    try:
        if stage.gpu:
            _on_ranks(run, stage, task, tasks)
        elif rank == 0:
            _on_host(run, stage)
    except Interrupted as reason:
        code, state, message = EXIT_INTERRUPTED, "interrupted", str(reason)
    except KdhpcError as error:
        code, state, message = 1, "failed", str(error)
    except Exception as error:
        traceback.print_exc()
        code, state, message = 1, "failed", f"{type(error).__name__}: {error}".strip()
    else:
        progress.report_end("done")
        return 0
    print(f"{stage.name} {state}: {message}", file=sys.stderr, flush=True)
    progress.report_end(state, message, state_file(folder, task, rank))
    return code


def _prepare(run: Run) -> None:
    for folder, (data, teacher) in run.outputs.corpora.items():
        if not (folder / MANIFEST).exists():
            from kdhpc.stages.prepare import prepare

            checks.require_unchanged(run, Stage("prepare"))
            tokenizer = run.inputs.model_folder(run.outputs.untrained(teacher))
            trusted = teacher.trust_remote_code
            prepare(run.inputs.data(data), tokenizer, folder, task=run.job.task, trust_remote_code=trusted)


def _on_host(run: Run, stage: Stage) -> None:
    if stage.kind == "prepare":
        _prepare(run)
        checks.require_rows_fit(run)
    elif stage.kind == "finalize":
        from kdhpc.stages.finalize import finalize

        checks.require_done(run, ["prepare"])
        finalize(run.outputs.cache_setup())
    else:
        from kdhpc.pipeline.reporting import write_report

        write_report(run)


def _on_ranks(run: Run, stage: Stage, task: int, tasks: int) -> None:
    from kdhpc.model.ranks import join_ranks

    with join_ranks() as ranks:
        progress.report_gpus(ranks.size if ranks.device.type == "cuda" else 0)
        if ranks.is_first:
            _prepare(run)  # so that a bare array of `kdhpc teach` works
            checks.require_done(run, stage.needs)
            checks.require_rows_fit(run)
            checks.require_unchanged(run, stage)
        ranks.barrier()
        if stage.kind == "teach":
            from kdhpc.stages.teach import teach

            setup, own = run.outputs.cache_setup(), OWN_TARGETS.get(run.job.task)
            teach(setup, ranks, task, tasks, load_plugin(own)(setup) if own else None)
        elif stage.arm is not None:
            from kdhpc.stages.train import train

            train(run.outputs.arm_setup(stage.arm), ranks)
        else:
            from kdhpc.stages.evaluate import evaluate

            evaluate(run.scorings(), ranks)
