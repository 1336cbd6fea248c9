"""The stages of a run as SLURM jobs."""

from dataclasses import dataclass, replace
from pathlib import Path

from kdhpc.launch.batch import Batch, Workplace, describe
from kdhpc.launch.records import job_name, record_text, slurm_folder
from kdhpc.pipeline.graph import Stage
from kdhpc.pipeline.run import Run
from kdhpc.spec.site import Resources, Site


@dataclass(frozen=True)
class StageJob:
    """One sbatch call: a stage, or some tasks of the teacher's array."""

    stage: Stage
    indices: list[int]
    tasks: int
    batch: Batch
    arguments: list[str]  # for kdhpc.launch.rank, which also takes --task
    record: str


def resources_of(run: Run, site: Site, stage: Stage) -> Resources:
    return site.resources(stage.kind, run.job.arms[stage.arm].resources if stage.arm else None)


def unfinished_stages(run: Run) -> list[Stage]:
    """Of arms that differ only in name, and so have one output, the first stands for all."""
    stages: list[Stage] = []
    first: dict[str, str] = {}  # by key
    stands_for: dict[str, str] = {}
    for stage in run.stages():
        stands_for[stage.name] = first.setdefault(run.stage_key(stage), stage.name)
        needs, after = (tuple(dict.fromkeys(stands_for[n] for n in names)) for names in (stage.needs, stage.after))
        # A report is out of date as soon as anything is scored.
        outdated = stage.kind == "report" and any(earlier.name in needs for earlier in stages)
        if stands_for[stage.name] == stage.name and (outdated or not run.is_done(stage)):
            stages.append(replace(stage, needs=needs, after=after))
    return stages


def array_size(site: Site, other_jobs: int) -> int:
    """Under a limit on queued jobs, fewer and longer tasks make room for the other stages, down to a quarter of it."""
    if site.max_queued is None:
        return site.array.tasks
    return min(site.array.tasks, max(site.max_queued - other_jobs, site.max_queued // 4, 1))


def prerequisites(stage: Stage) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The stages whose jobs must succeed first, and those whose jobs must only end.

    finalize looks at the parts themselves. An array's exit code would also count attempts that were requeued, and
    tasks that have been submitted again since.
    """
    return ((), stage.needs) if stage.kind == "finalize" else (stage.needs, stage.after)


def dependency(needs: list[str], after: list[str]) -> str:
    """For sbatch: the jobs that must succeed, and those that must only end."""
    return ",".join(":".join([kind, *jobs]) for kind, jobs in (("afterok", needs), ("afterany", after)) if jobs)


class JobMaker:
    def __init__(self, run: Run, site: Site, frozen: Path) -> None:
        self.run, self.site, self.frozen = run, site, frozen
        plugins = sorted({plugin for arm in run.job.arms.values() for plugin in arm.plugins})
        self.place = Workplace(site, slurm_folder(run.output), run.cwd, run.paths_used(), plugins)
        for stage in run.stages():
            resources_of(run, site, stage)  # a misspelt profile is refused before anything is queued

    def jobs(self, stage: Stage, indices: list[int], tasks: int) -> list[StageJob]:
        """Several, where the tasks do not fit one array. With a throttle each is to wait for the one before."""
        run, size, key = self.run, self.site.array.max_size, self.run.stage_key(stage)
        arguments = [str(self.frozen), stage.name, f"--key={key}", f"--max-requeues={self.site.max_requeues}"]
        name, resources = job_name(run.output, stage.name), resources_of(run, self.site, stage)
        jobs = []
        for start in range(0, len(indices), size):
            some = indices[start : start + size]
            logs = {task: run.log_file(stage, task) for task in some}
            batch = describe(self.place, name, resources, logs, self.site.array.throttle)
            record = record_text(stage.name, key, self.frozen, some, tasks)
            jobs.append(StageJob(stage, some, tasks, batch, [*arguments, f"--tasks={tasks}"], record))
        return jobs
