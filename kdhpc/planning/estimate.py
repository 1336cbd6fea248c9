"""What a job will cost and what cannot work, from model configs and a sample of the data."""

import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from rich.filesize import decimal

from kdhpc.cache.plan import GPU_FLOPS
from kdhpc.errors import KdhpcError, printable
from kdhpc.model.config import read_config
from kdhpc.model.sizes import ModelSizes
from kdhpc.pipeline.checks import require_length_fits
from kdhpc.pipeline.run import Run
from kdhpc.pipeline.stage import Stage
from kdhpc.planning import demand as stages
from kdhpc.planning.demand import GIB, START_SECONDS, Demand, Machine, acting, for_arm, for_teacher, rolling_out
from kdhpc.planning.workload import CacheEstimate, Workload, arm_bytes, cache_estimate, free_bytes, workload_of
from kdhpc.spec.arm import Arm
from kdhpc.spec.sections import ModelSettings
from kdhpc.spec.site import Site

DOUBT = 1.25  # an estimate must exceed a limit by this much before a job is refused for it


@dataclass(frozen=True)
class Problem:
    message: str
    is_sure: bool  # or else only likely


@dataclass(frozen=True)
class StageEstimate:
    stage: Stage
    left: float  # the share of its work that is still to do
    machine: Machine | None = None  # None for a stage without a GPU
    demand: Demand | None = None
    jobs: int = 1
    at_once: int = 1

    @property
    def seconds(self) -> float:
        """Summed over its jobs."""
        return self.demand.seconds * self.left + self.jobs * START_SECONDS if self.demand and self.left else 0

    @property
    def gpu_hours(self) -> float:
        return self.seconds * self.machine.ranks / 3600 if self.machine else 0

    @property
    def wall_seconds(self) -> float:
        return self.seconds / self.jobs * math.ceil(self.jobs / self.at_once)


class Estimate:
    """Without a site, each stage has one GPU of an assumed size, and a lack of memory is never sure."""

    def __init__(self, run: Run, site: Site | None, flops: float = GPU_FLOPS) -> None:
        self.run, self.site, self._flops, self._outputs = run, site, flops, run.outputs
        corpora = dict.fromkeys([run.outputs.corpus, *run.outputs.corpora])
        self.workloads = {folder: workload_of(run, folder) for folder in corpora}
        self.work = self.workloads[run.outputs.corpus]
        self.problems = [*self._beyond_context(), *self._without_answers()]
        self.cache: CacheEstimate | None = None
        self.stages = [self._estimate(stage) for stage in run.stages()]
        unfinished = [one.stage.arm for one in self.stages if one.stage.arm and one.left]
        self.arm_bytes = sum(arm_bytes(self._student(name), run.job.arms[name]) for name in unfinished)
        self.free_bytes = free_bytes(run.output)
        self.problems += self._lack_of_space()

    @property
    def wall_seconds(self) -> float:
        """Of the longest chain of stages, if the queue never makes one wait."""
        ends: dict[str, float] = {}
        for one in self.stages:
            began = max((ends[name] for name in (*one.stage.needs, *one.stage.after)), default=0)
            ends[one.stage.name] = began + one.wall_seconds
        return max(ends.values())

    def _student(self, name: str) -> ModelSizes:
        return self._outputs.sizes_of(self._outputs.student_of(name))

    def _estimate(self, stage: Stage) -> StageEstimate:
        # Whether the teacher is done is asked of its pool, since asking the stage would plan its parts.
        left = float(not self.run.is_done(self.run.stage("finalize") if stage.kind == "teach" else stage))
        if not stage.gpu:
            return StageEstimate(stage, left)
        machine = Machine(flops=self._flops)
        if self.site:
            profile = self.run.job.arms[stage.arm].resources if stage.arm else None
            machine = Machine.of(self.site.resources(stage.kind, profile), self._flops)
        if stage.kind == "teach":
            return self._teach(stage, machine)
        return self._train(stage, stage.arm, left, machine) if stage.arm else self._evaluate(stage, left, machine)

    def _teach(self, stage: Stage, machine: Machine) -> StageEstimate:
        setup, work = self._outputs.cache_setup(), self.work.distinct
        if setup.teacher.arm:  # which has no folder until it is trained
            first = self._outputs.untrained(setup.teacher)
            teacher = setup.teacher.model_copy(update={"config": first.config | setup.teacher.config})
            setup = replace(setup, teacher_folder=self.run.inputs.model_folder(first), teacher=teacher)
        placement, packs = stages.teacher_packs(setup.sizes, setup.teacher, work, machine)
        self.cache = cache_estimate(setup, self.work, packs, sparse=self.run.job.task == "chat")

        own, array = stages.teaching(setup.sizes, setup.teacher, work, machine), self.site.array if self.site else None
        if self.cache.untaught:
            self._require_room(stage, own, machine, work, for_teacher(setup.sizes, setup.teacher, work, machine))
            if placement.sharding in ("zero3", "offload"):
                self._require_shardable(stage, setup.teacher, "teacher", placement.sharding, machine)
        jobs = min(array.tasks, self.cache.parts) if array else 1
        return StageEstimate(stage, self.cache.untaught, machine, own, jobs, (array and array.throttle) or jobs)

    def _train(self, stage: Stage, name: str, left: float, machine: Machine) -> StageEstimate:
        outputs, student, arm = self._outputs, self._student(name), self._outputs.arms[name]
        work = self.workloads[outputs.arm_setup(name).corpus]
        head = 0
        if arm.reads_last_hidden and not arm.on_policy:
            teacher = outputs.sizes_of(outputs.job.teacher) if outputs.job.teacher else student
            head = 2 * teacher.vocabulary * teacher.hidden

        def demand(arm: Arm, ranks: int) -> Demand:
            if arm.teacher:
                return acting(student, outputs.sizes_of(arm.teacher), arm, work, machine.with_ranks(ranks))
            return stages.training(student, arm, work, machine.with_ranks(ranks), head)

        own = demand(arm, machine.ranks)
        if left:
            self._require_room(stage, own, machine, work, for_arm(arm, demand, work, machine))
            if own.zero == 3:
                self._require_shardable(stage, outputs.student_of(name), "student", "ZeRO-3", machine)
            left -= self.run.progress_mark(stage) / (own.steps + 1)
        return StageEstimate(stage, left, machine, own)

    def _evaluate(self, stage: Stage, left: float, machine: Machine) -> StageEstimate:
        demands, seconds = [], 0.0
        for scoring in self.run.scorings():
            arm, sizes = scoring.model.setup.arm, self._outputs.sizes_of(scoring.model.settings)
            work = self.workloads[scoring.model.setup.corpus]
            if arm.on_policy and arm.teacher and scoring.model.setup.teacher_folder:
                demands.append(rolling_out(sizes, self._outputs.sizes_of(arm.teacher), arm, work, machine))
            else:
                demands.append(stages.evaluation(sizes, arm.train, work, machine))
            seconds += 0 if scoring.destination.exists() else demands[-1].seconds
        own = replace(max(demands, key=lambda demand: demand.peak_bytes), seconds=seconds)
        if left:
            self._require_room(stage, own, machine, self.work, ())
        return StageEstimate(stage, left, machine, own)

    def _require_room(
        self, stage: Stage, demand: Demand, machine: Machine, work: Workload, remedies: Iterable[str]
    ) -> None:
        if demand.fits and demand.host_bytes <= machine.host_limit:
            return
        remedies = list(remedies)
        if not demand.fits:
            message = (
                f"{stage.name} needs at least {demand.least_bytes / GIB:,.0f} GiB, and room to work, on each of "
                f"{machine.ranks} x {machine.memory / GIB:g} GiB GPUs, for a conversation of {work.largest:,} tokens. "
                f"What would fit: {'; or '.join(remedies) or 'GPUs with more memory, or a smaller model'}."
            )
            self.problems.append(Problem(message, machine.is_known and demand.least_bytes > DOUBT * machine.memory))
        if demand.host_bytes > machine.host_limit:
            has = "have" if machine.host_memory else "are unlikely to have more than"
            message = (
                f"{stage.name} offloads {demand.host_bytes / GIB:,.0f} GiB to its nodes, which {has} "
                f"{machine.host_limit / GIB:,.0f} GiB. What would fit: "
                f"{'; or '.join([*remedies, 'more `memory` or `nodes` in the site file'])}."
            )
            self.problems.append(Problem(message, demand.host_bytes > DOUBT * (machine.host_memory or math.inf)))

    def _require_shardable(self, stage: Stage, model: ModelSettings, role: str, way: str, machine: Machine) -> None:
        """For a sharding that `auto` has chosen. An arm's result is never quantised."""
        if not model.arm and (read_config(self._outputs.folder_of(model)) | model.config).get("quantization_config"):
            message = f"{stage.name}: the {role} is quantised, and so cannot be sharded by {way}."
            self.problems.append(Problem(f"{message} Use its 16-bit weights.", machine.is_known))

    def _beyond_context(self) -> Iterator[Problem]:
        for folder, work in self.workloads.items():
            try:
                require_length_fits(self.run.outputs, folder, work.longest, work.longest_source)
            except KdhpcError as error:
                yield Problem(str(error), True)
                continue
            try:
                require_length_fits(self.run.outputs, folder, work.unread_limit, "")
            except KdhpcError:
                message = (
                    "Only the start of the data was searched for its longest row, and data.max_tokens allows more "
                    "than a model's context. Lower it, or run `kdhpc prepare` first, which checks every row."
                )
                yield Problem(message, False)

    def _without_answers(self) -> Iterator[Problem]:
        job, work = self.run.job, self.work
        learners = [name for name, arm in job.arms.items() if not (arm.on_policy or arm.task)]
        if job.task == "chat" and learners and not work.targets:
            message = (
                f"Arm '{learners[0]}' learns from recorded answers, and the rows hold only prompts. "
                "If the data has answers, name their column in data.fields."
            )
            yield Problem(message, work.prepared or len(work.sample) == work.rows)

    def _lack_of_space(self) -> Iterator[Problem]:
        cache, free = self.cache, self.free_bytes
        share = cache.untaught + cache.copied if cache else 0
        new, least = (cache.size * share, cache.least * share) if cache else (0, 0)
        if new + self.arm_bytes > free:
            smaller = "Lower train.keep_checkpoints"
            if new > min(free, self.arm_bytes):
                states = "Store fewer states (cache.layers, layer_dtype, last_hidden, positions, and `exact` losses)"
                smaller = states if self._outputs.contents.has_states else "Lower cache.top_k"
            message = (
                f"The cache needs about {decimal(round(new))} and the arms {decimal(self.arm_bytes)}, and "
                f"{self.run.output} has {decimal(free)} free. {smaller}, or choose another `output`."
            )
            yield Problem(message, least > DOUBT * free)


def require_feasible(run: Run, site: Site | None) -> None:
    """Refuses what surely cannot work, and warns of what may not."""
    problems = Estimate(run, site).problems
    for problem in problems:
        if not problem.is_sure:
            print(f"warning: {printable(problem.message)}", file=sys.stderr)
    if sure := [problem.message for problem in problems if problem.is_sure]:
        raise KdhpcError("\n".join(sure))
