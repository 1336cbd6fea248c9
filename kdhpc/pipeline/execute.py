"""Keeps a stage from storing, under the keys that it started with, the result of files that have changed since.

Runs one stage in this process, as one of its ranks.
"""

import contextlib
import errno
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from kdhpc import progress
from kdhpc.errors import KdhpcError
from kdhpc.files import MANIFEST, before_publishing, discard, point
from kdhpc.pipeline import checks, integrity, upgrade
from kdhpc.pipeline.inputs import Inputs
from kdhpc.pipeline.outputs import VERSIONS
from kdhpc.pipeline.run import Run
from kdhpc.pipeline.stage import Stage
from kdhpc.pipeline.state import begin_attempt, state_file
from kdhpc.plugins import load_plugin
from kdhpc.spec.sections import ModelSettings
from kdhpc.stopping import EXIT_INTERRUPTED, Interrupted, watch_for_stop
from kdhpc.training.arm import OWN_TARGETS, Busy, Scoring, lease


@contextmanager
def unchanged_inputs(run: Run, stage: Stage, beat: Callable[[], None] | None = None) -> Iterator[None]:
    """Checks the stage's inputs now, and again before each part, checkpoint, model or corpus gets its name.

    A check costs a `stat` a file. A file that was touched is read again, which can take many minutes, so `beat` gives
    the watchdog signs of life. Code that this process has already imported may be edited while the stage runs.
    """
    models, plugins = _inputs_of(run, stage)
    if stage.arm is not None:
        arm = run.job.arms[stage.arm]
        for reference in set(arm.plugins) - set(arm.on_policy.plugins if arm.on_policy else ()):
            load_plugin(reference)
    _require_unchanged(run, run.inputs.afresh(beat), stage, models, plugins)
    # Tools and checks run in processes of their own, which may start again at any time.
    in_tools = {reference for arm in run.job.arms.values() if arm.on_policy for reference in arm.on_policy.plugins}
    unread = [one for one in plugins if one in in_tools or not sys.modules.keys() >= run.inputs.modules(one).keys()]
    with before_publishing(lambda: _require_unchanged(run, run.inputs.afresh(beat), stage, models, unread)):
        yield


def _inputs_of(run: Run, stage: Stage) -> tuple[list[ModelSettings], list[str]]:
    """The models that the stage loads from outside the store, and the plug-ins that it runs."""
    models: list[ModelSettings | None] = []
    plugins: list[str] = []
    if stage.kind == "teach":
        models = [run.job.teacher]
    elif stage.arm is not None:
        arm = run.job.arms[stage.arm]
        models, plugins = [arm.student, arm.teacher], arm.plugins
    elif stage.kind == "evaluate":
        for scoring in run.scorings():
            if not scoring.destination.exists():
                models.append(scoring.model)
                if scoring.setup.teacher_folder:
                    models.append(scoring.setup.arm.teacher)
                    plugins += scoring.setup.arm.plugins
    return [model for model in models if model and not model.arm], list(dict.fromkeys(plugins))


def _require_unchanged(
    run: Run, now: Inputs, stage: Stage, models: Sequence[ModelSettings], plugins: Sequence[str]
) -> None:
    if stage.kind == "prepare":
        for data, teacher in run.outputs.corpora.values():
            now.data_digest(data)
            now.tokenizer(run.outputs.untrained(teacher))
    for model in models:
        now.weights(model)
    if stage.arm is not None and not (student := run.job.arms[stage.arm].student).arm:
        now.side_files(student)
    for reference in plugins:
        now.imports(reference)
    for label, pin in now.pins.items():
        if run.inputs.pins.get(label, pin) != pin:
            raise KdhpcError(
                f"Changed since this run was started or queued: {label}. Nothing made from the changed files was "
                "stored. Run or submit it again."
            )


EXIT_BUSY = 69  # EX_UNAVAILABLE
EXIT_NO_SPACE = 74  # EX_IOERR: on a full disk, the code is all that a stage can leave
NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
REDO = "Run or submit the job again, which redoes only that."


def execute(run: Run, stage: Stage, task: int = 0, tasks: int = 1) -> int:
    """The exit code. A rank that fails returns at once, without waiting for the others."""
    watch_for_stop()
    progress.log_as_rank()
    rank = int(os.environ.get("RANK", 0))
    try:
        if stage.arm is None or rank != 0:
            return _attempt(run, stage, task, tasks, rank)
        # The lease makes the arm's folder, so whether an earlier one is kept in its place must be known by then.
        if upgrade.is_pending(run.outputs) and (code := _attempt(run, run.stage("prepare"), 0, 1, rank)):
            return code
        upgrade.carry_over(run.outputs)
        with lease(run.outputs.arm_folder(stage.arm)):
            return _attempt(run, stage, task, tasks, rank)
    except (Busy, OSError) as error:  # the state files may be another process's
        progress.log_error(f"{stage.name} failed: {error}")
        return EXIT_BUSY if isinstance(error, Busy) else _code_of(error)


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
        code, state, message = _code_of(error), "failed", str(error)
        with contextlib.suppress(OSError):  # it may have met damage that no file's size or time shows
            for corpus in [*run.outputs.corpora, run.outputs.cache / "corpus"]:
                run.integrity.forget(corpus)
    except Exception as error:
        progress.log_error(traceback.format_exc())
        code, state, message = _code_of(error), "failed", f"{type(error).__name__}: {error}".strip()
    else:
        progress.report_end("done")
        return 0
    progress.log_error(f"{stage.name} {state}: {message}")
    progress.report_end(state, message, state_file(folder, task, rank))
    return code


def _code_of(error: Exception) -> int:
    """safetensors and kdhpc's own errors pass on the system's words, and not its number."""
    return EXIT_NO_SPACE if any(os.strerror(number) in str(error) for number in NO_SPACE) else 1


def _prepare(run: Run) -> None:
    """Makes the corpora that are missing or damaged, and then keeps what it can of an earlier kdhpc's work."""
    outputs, is_upgrade = run.outputs, upgrade.is_pending(run.outputs)
    for folder, (data, teacher) in outputs.corpora.items():
        if fault := run.integrity.corpus_fault(folder):
            from kdhpc.stages.prepare import prepare

            if outputs.versions["corpus"] != VERSIONS["corpus"]:
                raise KdhpcError("An earlier kdhpc queued this run, and made another corpus. Run or submit it again.")
            if folder.exists():
                progress.log(f"{fault} It is prepared again.")
                discard(folder)
            with unchanged_inputs(run, Stage("prepare")):
                prepare(
                    run.inputs.data(data),
                    run.inputs.model_folder(outputs.untrained(teacher)),
                    folder,
                    task=run.job.task,
                    trust_remote_code=teacher.trust_remote_code,
                    held_out=None if folder == outputs.corpus else outputs.corpus,
                )
    retrained = upgrade.carry_over(outputs)
    if is_upgrade:
        for sentence in [*retrained, *upgrade.kept_defaults(outputs)]:
            progress.log(sentence)
        # Where the teacher has nothing to add, a job that was past `finalize` is so again.
        was_finalized = any((old.cache / MANIFEST).exists() for old in outputs.earlier)
        if run.job.teaches and was_finalized and run.is_done(run.stage("teach")):
            _finalize(run)


def _finalize(run: Run) -> None:
    from kdhpc.cache.finalize import finalize
    from kdhpc.cache.format import CORPUS, is_finished, mark_damaged

    cache = run.outputs.cache
    if is_finished(cache) and (fault := run.integrity.corpus_fault(cache / CORPUS)):
        mark_damaged(cache, {}, CORPUS, fault)
    finalize(run.outputs.cache_setup())


def _on_host(run: Run, stage: Stage) -> None:
    if stage.kind == "prepare":
        _prepare(run)
        checks.require_rows_fit(run)
    elif stage.kind == "finalize":
        if upgrade.is_pending(run.outputs):
            _prepare(run)
        checks.require_done(run, ["prepare"])
        _finalize(run)
    else:
        from kdhpc.stages.report import write_report

        write_report(run)
    run.is_done(stage)  # checks the new files here, which spares a login node the reading


def _on_ranks(run: Run, stage: Stage, task: int, tasks: int) -> None:
    from kdhpc.model.mesh import beat, join_mesh

    with join_mesh() as mesh:
        progress.report_gpus(mesh.size if mesh.device.type == "cuda" else 0)
        if mesh.is_first:
            _get_ready(run, stage)
        mesh.barrier()
        if stage.kind == "teach":
            from kdhpc.cache.writer import teach

            setup, own = run.outputs.cache_setup(), OWN_TARGETS.get(run.job.task)
            with unchanged_inputs(run, stage, beat):
                teach(setup, mesh, task, tasks, load_plugin(own)(setup) if own else None)
        elif stage.arm is not None:
            from kdhpc.training.trainer import train

            with unchanged_inputs(run, stage, beat):
                train(run.outputs.arm_setup(stage.arm), mesh)
            if mesh.is_first:
                run.is_done(stage)  # as in `_on_host`
        else:
            from kdhpc.stages.evaluate import evaluate

            scorings, faults = mesh.from_first(_fit_to_score(run) if mesh.is_first else ([], []))
            with unchanged_inputs(run, stage, beat):
                evaluate(scorings, mesh)
            if faults and mesh.is_first:
                raise KdhpcError(f"{' '.join(faults)} {REDO}")


def _get_ready(run: Run, stage: Stage) -> None:
    """On the first rank: all that the stage reads is there and sound, and its own damaged output is out of the way."""
    _prepare(run)  # so that a bare array of `kdhpc teach` works
    if run.job.cache.path and (fault := run.integrity.corpus_fault(run.outputs.corpus)):
        raise KdhpcError(f"{fault} Run the job that made this cache again, or restore it from a copy.")
    for arm in (run.arm(other.arm) for other in run.stages() if other.arm and other.name in stage.needs):
        if (arm.path / MANIFEST).exists() and (fault := run.integrity.arm_fault(arm, afresh=True)):
            raise KdhpcError(f"{fault} {REDO}")
    checks.require_done(run, stage.needs)
    checks.require_rows_fit(run)
    if stage.arm is not None:
        arm = run.arm(stage.arm)
        if (arm.path / MANIFEST).exists() and (fault := run.integrity.arm_fault(arm)):
            progress.log(fault)
            integrity.repair_arm(arm, run.outputs.corpus_for(run.job.arms[stage.arm]))
        if run.is_linked_as_before(stage.arm):  # it was left there until `prepare` had run
            point(run.links.arm(stage.arm), arm.path)


def _fit_to_score(run: Run) -> tuple[list[Scoring], list[str]]:
    """The scorings but those of unfinished or damaged arms, and that damage. Damaged scores are cleared away."""
    scorings, faults = [], {}
    for scoring in run.scorings():
        outdated = run.integrity.scores_fault(scoring)
        if name := scoring.model.arm:
            if not (run.arm(name).path / MANIFEST).exists():
                continue
            if fault := run.integrity.arm_fault(run.arm(name), afresh=bool(outdated)):
                faults[name] = fault
                continue
        if outdated and os.path.lexists(scoring.destination):
            progress.log(f"{outdated} '{scoring.row}' is scored again.")
            discard(scoring.destination)
        scorings.append(scoring)
    return scorings, list(faults.values())
