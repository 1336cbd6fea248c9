"""Queues what is unfinished and not queued yet, through submitit."""

import contextlib
import io
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from kdhpc.errors import KdhpcError
from kdhpc.launch import rank
from kdhpc.launch.batch import Batch
from kdhpc.launch.jobs import JobMaker, StageJob, array_size, dependency, prerequisites, unfinished_stages
from kdhpc.launch.records import Submission, belongs_to, slurm_folder, write_record
from kdhpc.launch.scheduler import call, cancel_jobs, clean_environment, own_live_jobs, time_limit
from kdhpc.launch.status import Survey, each_task
from kdhpc.pipeline.graph import Stage
from kdhpc.pipeline.run import Run
from kdhpc.spec.site import minutes_of

SECONDS_TO_SETTLE = 120
SECONDS_CLAIMED = 300
SUMMARIES = ("evaluate", "report")  # stages that go out of date with every arm


@dataclass(frozen=True)
class Order:
    """What one unfinished stage needs: the live jobs that stay, and new ones."""

    stage: Stage
    kept: list[Submission]
    new: list[StageJob]


@contextlib.contextmanager
def _claim(folder: Path) -> Iterator[None]:
    """Two submissions at once would both find the queue empty. mkdir is atomic on any file system."""
    claim = folder / "submitting"
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        if time.time() - max(claim.stat().st_mtime, folder.stat().st_mtime) > SECONDS_CLAIMED:
            claim.rmdir()
    try:
        claim.mkdir()
    except FileExistsError:
        raise KdhpcError(f"Another `kdhpc submit` is queueing this run. If none is, remove {claim}.") from None
    try:
        yield
    finally:
        claim.rmdir()


def settled_survey(run: Run) -> Survey:
    """A job that is ending may be about to fail or to be requeued, and SLURM does not say which."""
    deadline = time.monotonic() + SECONDS_TO_SETTLE
    while True:
        survey = Survey(run)
        ending = [e.job for e in (survey.queue or {}).values() if belongs_to(run.output, e) and e.state == "COMPLETING"]
        if not ending:
            return survey
        if time.monotonic() > deadline:
            raise KdhpcError(f"Job {ending[0]} of this run is still ending. Try again when it has left the queue.")
        time.sleep(1)


def _decide(maker: JobMaker, survey: Survey, only: Collection[str] | None) -> tuple[list[Order], list[str]]:
    """The orders, and the waiting jobs that they replace."""
    run, live, queue = maker.run, survey.live(), survey.queue or {}
    stages = unfinished_stages(run)
    # A job without a record comes from a submission that was cut short, and has nothing to run.
    replaced = {job for job, e in queue.items() if belongs_to(run.output, e) and e.is_live} - {s.job for s in live}
    orders, renewed = [], set[str]()
    for stage in stages:
        key, kept, covered = run.stage_key(stage), [], set()
        stale = not renewed.isdisjoint(stage.needs + stage.after)
        for submission in (s for s in live if s.key == key or (s.stage == stage.name and stage.kind in SUMMARIES)):
            entry, outdated = queue[submission.job], stale or submission.key != key
            if entry.state == "PENDING" and (outdated or "(failed)" in entry.dependency):
                replaced.add(submission.job)  # it waits for the wrong jobs
            else:
                kept.append(submission)
                if not (outdated and stage.kind in SUMMARIES):
                    covered.add(submission.task)
        tasks, wanted = 1, [0]
        if stage.kind == "teach":
            # An array that is under way keeps its size, since the size decides each task's share.
            tasks = kept[-1].tasks if kept else array_size(maker.site, len(stages) - 1)
            if not (wanted := run.unfinished_tasks(tasks)):
                continue  # its last part has just been written
        wanted = [task for task in wanted if task not in covered and (only is None or stage.name in only)]
        new = maker.jobs(stage, wanted, tasks)
        orders.append(Order(stage, kept, new))
        renewed |= {stage.name} if new else set()
    return orders, sorted(replaced)


def _refuse_second_copy(survey: Survey) -> None:
    for task in each_task(survey.standings()):
        if task.state == "running" and not task.submitted and task.progress:
            where = f"job {task.job}" if task.job else f"process {task.progress.pid} on {task.progress.host}"
            raise KdhpcError(f"{task.name} is running already, as {where}. Let it end, or stop it, and submit again.")


def require_acceptable(batch: Batch, what: str) -> None:
    """Asks before anything is queued. More time than a partition allows would be accepted, and wait for ever."""
    try:
        call("sbatch", "--test-only", *batch.arguments("output"), "--wrap=true")
    except KdhpcError as error:
        hint = " Set `array.max_size` to the cluster's MaxArraySize." if "job array" in str(error) else ""
        raise KdhpcError(f"SLURM would not run {what} as the site file asks: {error}.{hint}") from None
    time_asked, limit = str(batch.options["time"]), time_limit(str(batch.options.get("partition", "")))
    if limit and minutes_of(time_asked) > minutes_of(limit) and "qos" not in batch.options:
        raise KdhpcError(
            f"{what} asks for {time_asked}, and its partition allows {limit}. Lower `time` in the site file, since "
            "longer work is requeued, or name a `qos` that lifts the limit."
        )


def queue_batch(batch: Batch, folder: Path, function: Callable, calls: list[list[str]], waits_for: str = "") -> str:
    """Queues `function(arguments)` on every rank, as an array if there are several calls. Returns the job id."""
    import submitit

    executor = submitit.SlurmExecutor(folder / "submitit", python=batch.python)
    # Ours replace submitit's own only under its spelling of their names.
    options = {name if name == "open-mode" else name.replace("-", "_"): value for name, value in batch.options.items()}
    executor.update_parameters(
        additional_parameters=options,
        dependency=waits_for or None,
        setup=batch.preamble,
        use_srun=False,  # job.sh calls srun, to outlive it
        stderr_to_stdout=True,
        wckey=None,
    )
    try:
        with clean_environment(), contextlib.redirect_stderr(io.StringIO()):  # the error repeats what it prints
            return executor.map_array(function, calls)[0].job_id.partition("_")[0]
    except (submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError) as error:
        raise KdhpcError(f"sbatch refused {batch.options['job-name']}: {error}") from None


def _within_limit(orders: list[Order], room: float) -> tuple[list[Order], list[str]]:
    """The orders to carry out now, and the stages that must wait for room in the queue."""
    now, later, dead = [], list[str](), set[str]()
    for order in orders:
        stage, size = order.stage, sum(len(job.indices) for job in order.new)
        if not order.kept and not (order.new and dead.isdisjoint(stage.needs)):
            dead.add(stage.name)  # it has failed while others waited for room, or needs one that has
        elif order.new and (size > room or not set(later).isdisjoint(stage.needs + stage.after)):
            later.append(stage.name)
        else:
            now.append(order)
            room -= size
    return now, later


def submit_unfinished(maker: JobMaker, say: Callable[[str], None], only: Collection[str] | None = None) -> list[str]:
    """Returns the stages that `max_queued` left no room for. A later call with `only` those retries no failure."""
    run, site, folder = maker.run, maker.site, slurm_folder(maker.run.output)
    with _claim(folder):
        survey = settled_survey(run)
        _refuse_second_copy(survey)
        orders, replaced = _decide(maker, survey, only)
        room = (site.max_queued or float("inf")) - len(own_live_jobs(survey.queue or {}) - set(replaced))
        orders, later = _within_limit(orders, room)
        first_jobs = [order.new[0] for order in orders if order.new]
        for job in {str(j.batch.arguments("job-name", "output")): j for j in reversed(first_jobs)}.values():
            require_acceptable(job.batch, job.stage.name)
        cancel_jobs(replaced)

        ids: dict[str, list[str]] = {}
        for order in orders:
            stage, count = order.stage, len(order.kept)
            own = ids[stage.name] = sorted({s.job.partition("_")[0] for s in order.kept})
            if own and only is None:
                say(f"{stage.name}: in the queue already, as job {', '.join(own)}")
            needs, after = ([job for name in names for job in ids.get(name, [])] for names in prerequisites(stage))
            for job in order.new:
                count += len(job.indices)
                in_turn = stage.kind in SUMMARIES or count > (site.array.throttle or count)
                calls = [[*job.arguments, f"--task={task}"] for task in job.indices]
                waits_for = dependency(needs, after + (own if in_turn else []))
                own.append(queue_batch(job.batch, folder, rank.main, calls, waits_for))
                write_record(run.output, own[-1], job.record)
                say(f"{stage.name}: job {own[-1]}" + (f", {len(calls)} of {job.tasks} tasks" if job.tasks > 1 else ""))
        return later
