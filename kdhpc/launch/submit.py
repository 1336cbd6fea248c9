"""Queues a run through submitit, and follows it to its end.

Submitting is also how a run is resumed. It compares the unfinished stages with the queue, keeps the jobs that still
serve, replaces those that wait for the wrong jobs, and queues the rest, as far as the site's `max_queued` allows.
Before anything is queued, SLURM is asked whether it would ever run each kind of request.
"""

import contextlib
import io
import math
import sys
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from kdhpc.errors import KdhpcError
from kdhpc.launch import rank, slurm
from kdhpc.launch.jobs import JobMaker, Order, StageJob, jobs_beside, queue_in_order, unfinished_stages, write_record
from kdhpc.launch.scripts import BatchScript
from kdhpc.launch.status import AT_WORK, Snapshot, Status, each_task, render
from kdhpc.spec.site import minutes_of

SECONDS_TO_SETTLE = 120  # for a job that is ending to leave the queue
SECONDS_CLAIMED = 300  # after which a submission that has gone quiet counts as dead
SECONDS_BETWEEN_TABLES = 600  # in a log, while no stage changes its state
SECONDS_OF_SILENCE = 1800  # that a restart of the scheduler may take
LOOKS_AT_A_STUCK_RUN = 5  # SLURM gives some reasons only for a moment


def submit_unfinished(maker: JobMaker, only: Collection[str] | None = None) -> list[str]:
    """Returns the stages that `max_queued` left no room for. A later call with `only` those retries no failure."""
    run, site, folder = maker.run, maker.site, maker.place.folder
    with _claim(folder):
        snapshot = _settled_snapshot(maker)
        _refuse_second_copy(snapshot)
        orders, replaced = _decide(maker, snapshot, only)
        room = (site.max_queued or math.inf) - len(slurm.own_live_jobs(snapshot.queue or {}) - set(replaced))
        orders, later = _within_limit(orders, room)
        first_jobs = [order.new[0] for order in orders if order.new]
        by_request = {str(job.batch.arguments("job-name", "output")): job for job in reversed(first_jobs)}
        for job in by_request.values():
            if caveat := require_acceptable(job.batch, job.stage.name):
                print(f"{job.stage.name}: {caveat}", flush=True)
        slurm.cancel_jobs(replaced, site.cluster)
        for order in orders:
            if order.kept and only is None:
                print(f"{order.stage.name}: in the queue already, as job {', '.join(order.kept_ids)}", flush=True)

        def queue(job: StageJob, needs: list[str], after: list[str]) -> str:
            calls = [[*job.arguments, f"--task={task}"] for task in job.indices]
            waits = [":".join([kind, *ids]) for kind, ids in (("afterok", needs), ("afterany", after)) if ids]
            job_id = queue_batch(job.batch, folder, rank.main, calls, ",".join(waits))
            write_record(run.output, job_id, job.record)
            share = f", {len(calls)} of {job.tasks} array tasks" if job.tasks > 1 else ""
            print(f"{job.stage.name}: job {job_id}{share}", flush=True)
            return job_id

        queue_in_order(orders, site, queue)
        return later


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


def _settled_snapshot(maker: JobMaker) -> Snapshot:
    """A job that is ending may be about to fail or to be requeued, and SLURM does not say which."""
    deadline = time.monotonic() + SECONDS_TO_SETTLE
    while True:
        snapshot = Snapshot(maker.run, maker.site)
        ending = [entry.job for entry in snapshot.own_entries() if entry.state == "COMPLETING"]
        if not ending:
            return snapshot
        if time.monotonic() > deadline:
            raise KdhpcError(f"Job {ending[0]} of this run is still ending. Try again when it has left the queue.")
        time.sleep(slurm.SECONDS_BETWEEN_QUESTIONS / 2)


def _refuse_second_copy(snapshot: Snapshot) -> None:
    if snapshot.submissions and (earlier := snapshot.submissions[-1].cluster) != snapshot.cluster:
        where = f"the cluster {earlier}" if earlier else "this login node's own cluster"
        if Snapshot(snapshot.run).live():
            raise KdhpcError(f"Jobs of this run are in the queue of {where}. Let them end, or cancel them.")
    for task in each_task(snapshot.statuses()):
        if task.state in AT_WORK and not task.submitted and task.progress:
            where = f"job {task.job}" if task.job else f"process {task.progress.pid} on {task.progress.host}"
            raise KdhpcError(f"{task.name} is running already, as {where}. Let it end, or stop it, and submit again.")


def _decide(maker: JobMaker, snapshot: Snapshot, only: Collection[str] | None) -> tuple[list[Order], list[str]]:
    """The orders, and the waiting jobs that they replace."""
    stages, live, queue = unfinished_stages(maker.run), snapshot.live(), snapshot.queue or {}
    # A job without a record comes from a submission that was cut short, and has nothing to run.
    replaced = {entry.job for entry in snapshot.own_entries()} - {s.job for s in live}
    orders, renewed = list[Order](), set[str]()
    for stage in stages:
        key, kept, covered = stage.key(), [], set()
        stale = not renewed.isdisjoint(stage.needs + stage.after)
        for submission in (s for s in live if s.key == key or (s.stage == stage.name and stage.summarizes)):
            entry, outdated = queue[submission.job], stale or submission.key != key
            if entry.state in slurm.WAITING and (outdated or "(failed)" in entry.dependency):
                replaced.add(submission.job)  # it waits for the wrong jobs
            else:
                kept.append(submission)
                if not (outdated and stage.summarizes):
                    covered.add(submission.task)
        if order := maker.order(stage, jobs_beside(orders, stages), kept, covered):
            orders.append(order if only is None or stage.name in only else replace(order, new=[]))
            if orders[-1].new:
                renewed.add(stage.name)
    return orders, sorted(replaced)


def _within_limit(orders: list[Order], room: float) -> tuple[list[Order], list[str]]:
    """The orders to carry out now, and the stages that must wait for room in the queue."""
    now, later, dead = [], list[str](), set[str]()
    for order in orders:
        stage, size = order.stage, order.new_jobs
        if not order.kept and not (order.new and dead.isdisjoint(stage.needs)):
            dead.add(stage.name)  # it has failed while others waited for room, or needs one that has
        elif order.new and (size > room or not set(later).isdisjoint(stage.needs + stage.after)):
            later.append(stage.name)
        else:
            now.append(order)
            room -= size
    return now, later


def queue_batch(
    batch: BatchScript, folder: Path, function: Callable, calls: list[list[str]], waits_for: str = ""
) -> str:
    """Queues `function(arguments)` on every rank, as an array if there are several calls. Returns the job id."""
    import submitit

    # Its own reading of sbatch's output fails on a bare id. A subclass would not do: arrays go through a new executor.
    submitit.SlurmExecutor._get_job_id_from_submission_command = staticmethod(slurm.job_id_in)  # type: ignore[assignment]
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
        # The error repeats what it prints.
        with slurm.clean_environment(batch.secrets), contextlib.redirect_stderr(io.StringIO()):
            return executor.map_array(function, calls)[0].job_id.partition("_")[0]
    except submitit.core.utils.FailedJobError as error:
        raise KdhpcError(f"sbatch refused {batch.options['job-name']}: {error}") from None


@dataclass(frozen=True)
class Request:
    partitions: str  # joined by commas; empty for the default one
    time: str
    nodes: int
    has_qos: bool  # which may lift a partition's limits


def require_acceptable(batch: BatchScript, what: str) -> str:
    """Raises if the job could never run. Returns a caveat if it cannot run at present."""
    options, caveat, problem = batch.options, "", ""
    request = Request(str(options.get("partition", "")), str(options["time"]), int(options["nodes"]), "qos" in options)
    try:
        try:
            slurm.call("sbatch", "--test-only", *batch.arguments("output"), "--wrap=true")
        except KdhpcError as error:
            if "not available" not in str(error):
                raise
            caveat = "SLURM has no nodes for it at present, as when they are drained, so it will wait"
        # --test-only counts drained nodes as absent, and a plug-in may choose the partition. Only a real job tells.
        if caveat or _beyond_partitions(request, batch.cluster):
            problem = _beyond_partitions(_as_queued(batch), batch.cluster)
    except KdhpcError as error:
        hint = " Set `array.max_size` to the cluster's MaxArraySize." if "job array" in str(error) else ""
        raise KdhpcError(f"SLURM would not run {what} as the site file asks: {error}.{hint}") from None
    if problem:
        raise KdhpcError(f"SLURM would not run {what}: it asks for {problem}.")
    return caveat


def _beyond_partitions(request: Request, cluster: str | None) -> str:
    """Why none of its partitions could hold the request. sbatch accepts such a job, and it waits for ever."""
    names, problems = request.partitions.split(","), []
    for name, limit, nodes, sizes in slurm.table("sinfo", "%P|%l|%D|%s", "--all", cluster=cluster):
        if not (name.rstrip("*") in names if request.partitions else name.endswith("*")):
            continue
        most, largest_job = int(nodes), sizes.rpartition("-")[2]
        if largest_job.isdigit() and not request.has_qos:
            most = min(most, int(largest_job))
        if request.nodes > most:
            problems.append(f"{request.nodes} nodes, and its partition allows {most}. Lower `nodes` in the site file")
        elif _minutes(request.time) > _minutes(limit) and not request.has_qos:
            problems.append(
                f"{request.time}, and its partition allows {limit}. Lower `time` in the site file, since longer work "
                "is requeued, or name a `qos` that lifts the limit"
            )
        else:
            return ""
    return problems[0] if problems else ""


def _as_queued(batch: BatchScript) -> Request:
    """The request after the site's plug-ins. It is queued for a distant day, and cancelled."""
    options = batch.arguments("output", "job-name", "hold", "begin", "deadline", "mail-type")  # a hold skips the checks
    own = ["--parsable", "--job-name=kdhpc-probe", "--begin=now+30days", "--output=/dev/null", "--wrap=true"]
    job = slurm.job_id_in(slurm.call("sbatch", *options, *own))
    try:
        rows = slurm.table("squeue", "%P|%l|%D|%q", "--all", f"--jobs={job}", cluster=batch.cluster)
    finally:
        slurm.cancel_jobs([job], batch.cluster)
    partitions, time, nodes, qos = rows[0]
    return Request(partitions, time, int(nodes), "qos" in batch.options or qos not in ("", "(null)", "normal"))


def _minutes(time: str) -> float:
    return minutes_of(time) if time[0].isdigit() else math.inf


def follow(maker: JobMaker, later: list[str]) -> list[Status]:
    """Shows the run until no job of it is left, and queues the stages in `later` as room is made. It cancels none."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    answered = printed = unhindered = time.monotonic()
    stuck = 0
    shown: list[str] = []
    with Live(console=Console(force_terminal=sys.stdout.isatty()), auto_refresh=False, transient=True) as live:
        while True:
            try:
                snapshot = Snapshot(maker.run, maker.site)
            except KdhpcError:
                if time.monotonic() - answered > SECONDS_OF_SILENCE:
                    raise
                pause([])
                continue
            answered, statuses = time.monotonic(), snapshot.statuses()
            if not later and len(snapshot.live()) == len(snapshot.superseded()):
                return statuses
            obstacles = _obstacles(snapshot)
            stuck = stuck + 1 if obstacles else 0
            if stuck == LOOKS_AT_A_STUCK_RUN:
                raise KdhpcError(
                    f"SLURM will not start {', '.join(obstacles)}. The jobs are still queued: cancel them with "
                    "`kdhpc cancel`, correct the site file, and submit again."
                )
            states = [task.state for task in each_task(statuses)]
            if sys.stdout.isatty():
                live.update(Text(render(statuses)), refresh=True)
            elif states != shown or answered - printed > SECONDS_BETWEEN_TABLES:
                print(f"{time.strftime('%F %T')}\n{render(statuses)}", flush=True)
                shown, printed = states, answered
            if later and len(slurm.own_live_jobs(snapshot.queue or {})) < (maker.site.max_queued or math.inf):
                try:
                    later = submit_unfinished(maker, only=later)
                except KdhpcError as error:  # as from an outage, or a job that is slow to end
                    if time.monotonic() - unhindered > SECONDS_OF_SILENCE:
                        raise
                    print(f"{error}\nTrying again.", flush=True)
                else:
                    unhindered = time.monotonic()
                pause([])
            else:
                unhindered = time.monotonic()
                pause([] if later else [s.slurm_output for s in snapshot.live() if snapshot.is_current(s)])


def pause(slurm_outputs: list[Path]) -> None:
    """Until the controller may be asked again: in half the time, if all of these jobs have written their last line."""
    time.sleep(slurm.SECONDS_BETWEEN_QUESTIONS / 2)
    if not (slurm_outputs and all(slurm.has_ended(slurm.tail(path)) for path in slurm_outputs)):
        time.sleep(slurm.SECONDS_BETWEEN_QUESTIONS / 2)


def _obstacles(snapshot: Snapshot) -> list[str]:
    """What SLURM has against the run's jobs, if each of them either cannot start or waits for another."""
    entries = [(s.stage, entry) for s in snapshot.live() if snapshot.is_current(s) and (entry := snapshot.entry(s))]
    if not all(entry.can_never_start or entry.reason == "Dependency" for _, entry in entries):
        return []
    return sorted({f"{stage} ({entry.reason})" for stage, entry in entries if entry.can_never_start})
