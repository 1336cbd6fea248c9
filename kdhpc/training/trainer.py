"""What an arm leaves open until its ranks and their devices are known: its types and its ZeRO stage.

One pass over a step's micro-batches, in lockstep over the ranks, with smaller ones where memory runs out.

The one training loop. It owns the schedule, checkpoints, signals and metrics, and knows no task.
"""

import math
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from kdhpc.data.corpus import Corpus
from kdhpc.errors import KdhpcError
from kdhpc.files import TEMPORARY_PREFIX, discard, write_json
from kdhpc.model.memory import is_out_of_memory, peak_bytes, release_memory, total_bytes
from kdhpc.model.mesh import Mesh, patient, watched, with_native_dtype
from kdhpc.model.sizes import model_sizes, value_bytes
from kdhpc.model.structure import trained_values
from kdhpc.progress import Progress, log
from kdhpc.stopping import Interrupted, stop_requested
from kdhpc.training import checkpoints, export
from kdhpc.training.arm import ArmFolder, ArmSetup
from kdhpc.training.budget import Budget, choose_budget, with_zero_stage
from kdhpc.training.engine import Engine
from kdhpc.training.metrics import Metrics
from kdhpc.training.schedule import Schedule
from kdhpc.training.task import MicroBatch


def with_types(setup: ArmSetup, mesh: Mesh) -> ArmSetup:
    """All ranks call it together."""
    arm = setup.arm
    teacher = with_native_dtype(arm.teacher, mesh) if arm.teacher else None
    arm = arm.model_copy(update={"train": with_native_dtype(arm.train, mesh), "teacher": teacher})
    return replace(setup, arm=arm)


def settled(setup: ArmSetup, mesh: Mesh) -> ArmSetup:
    """For training. The stage follows from sizes, not from free memory, so a resumed run takes the same one."""
    setup = with_types(setup, mesh)
    arm, teacher_bytes = setup.arm, 0
    longest = int(Corpus(setup.corpus).rows["nodes"].max(initial=0))
    if arm.on_policy and arm.teacher and arm.data and setup.teacher_folder:
        longest = min(arm.data.max_tokens, longest + arm.on_policy.max_turns * arm.on_policy.max_new_tokens)
        parameters = model_sizes(setup.teacher_folder, arm.teacher.config).parameters
        teacher_bytes = parameters * value_bytes(arm.teacher.dtype)
    learnt = mesh.read_note(ArmFolder(setup.folder).budget)
    arm = with_zero_stage(
        model_sizes(setup.student_folder, arm.student.config),
        arm,
        mesh.size,
        memory=min(mesh.gather(total_bytes(mesh.device))),
        longest=min(longest, arm.train.max_tokens or longest),
        teacher_bytes=teacher_bytes,
        lowest=learnt.get("lowest_zero", 1) if learnt and learnt["layout"][0] >= mesh.size else 1,
    )
    return replace(setup, arm=arm)


PACKS_IN_A_SLICE = 8


class Stepper:
    def __init__(self, engine: Engine, budget_file: Path, chooses_zero: bool = False) -> None:
        """With `chooses_zero`, the job left the ZeRO stage open, so a restart may take a higher one."""
        self.engine, self.task, self.mesh, self._budget_file = engine, engine.task, engine.mesh, budget_file
        settings = engine.settings
        self._may_shard_more = chooses_zero and self.mesh.size > 1 and settings.zero != 3
        self._compiled = not self.mesh.any(not self.task.runs_compiled)
        self.budget = self._budget()
        # What was learnt about memory holds only for the same layout on the same devices.
        self._layout = [self.mesh.size, settings.zero, settings.offload, *asdict(self.budget).values()]
        learnt = self.mesh.read_note(budget_file)
        self._lowest_zero = learnt.get("lowest_zero", 1)
        if learnt.get("layout") == self._layout:
            self.budget = Budget(**learnt["budget"])

    def _budget(self) -> Budget:
        return choose_budget(
            self.task.student.sizes,
            self.engine.settings,
            trained=trained_values(self.task),
            ranks=self.mesh.size,
            memory=min(self.mesh.gather(total_bytes(self.mesh.device) - self.task.reserved_bytes)),
            typical_tokens=self.task.typical_tokens,
            compiled=self._compiled,
        )

    def _follow_fallbacks(self) -> None:
        """Uncompiled layers keep more for the backward pass, so all ranks take smaller packs once one has them."""
        self.mesh.share_fallbacks()
        if self._compiled and self.mesh.any(not self.task.runs_compiled):
            self._compiled = False
            self.budget = self.budget.within(self._budget())
            if self.mesh.is_first:
                log(f"Without compiled layers, going on with {self.budget}.")

    def split(self, examples: list[Any]) -> list[MicroBatch]:
        """Dearest first, so that ranks meet in micro-batches of like cost."""
        works = self.task.split(examples, self.budget.tokens) if examples else []
        return sorted(works, key=lambda work: (-work.cost, -work.tokens))

    def run(self, works: list[MicroBatch], learn: bool) -> dict[str, float] | None:
        """Each term's mean over all ranks' targets, and their `count`. An evaluation gives way to a request to stop."""
        self._follow_fallbacks()
        if any(work.tokens > self.budget.tokens and len(work.examples) > 1 for work in works):  # built for a larger one
            works = self.split([example for work in works for example in work.examples])
        count = sum(self.mesh.gather(sum(work.count for work in works)))
        sums: dict[str, torch.Tensor] = {}
        self.task.train(learn)
        # A step with no targets still needs a backward pass before its update.
        sizes = self._agree(works) or [0]
        while sizes:
            work = works[0] if works else self.task.idle()
            weight = 1 if works else 0
            losses = self._forward(work, learn, checkpointed=self.budget.checkpoints(sizes[0]))
            reports = self.mesh.gather((None if losses else (work.tokens, len(work.examples)), stop_requested()))
            if failures := [failure for failure, _ in reports if failure]:
                del losses
                self._shrink(*min(failures), checkpointed=self.budget.checkpoints(sizes[0]))
                works = self.split([example for left in works for example in left.examples])
                sizes = self._agree(works)
                continue
            if not learn and any(stop for _, stop in reports):
                return None
            if learn:
                self._backward(losses["loss"] * (weight / max(count, 1)), work, self.budget.checkpoints(sizes[0]))
            sums = {name: sums.get(name, 0) + value.detach().double() * weight for name, value in losses.items()}
            works, sizes = works[1:], sizes[1:]
        totals: Counter[str] = Counter()
        for found in self.mesh.gather(dict(zip(sums, torch.stack(list(sums.values())).tolist(), strict=True))):
            totals.update(found)
        return {name: total / max(count, 1) for name, total in totals.items()} | {"count": count}

    def evaluate(self, examples: list[Any]) -> dict[str, float] | None:
        """As `run`, a slice at a time, so that the held-out set's targets are never all in memory."""
        most = max(self.mesh.gather(self.task.tokens_in(examples)))
        slices = most // (PACKS_IN_A_SLICE * self.budget.tokens) + 1
        totals: Counter[str] = Counter()
        for index in range(slices):
            some = examples[index * len(examples) // slices : (index + 1) * len(examples) // slices]
            if (means := self.run(self.split(some), learn=False)) is None:
                return None
            totals.update({name: mean * (1 if name == "count" else means["count"]) for name, mean in means.items()})
        return {name: total / max(totals["count"], 1) for name, total in totals.items()} | {"count": totals["count"]}

    def _agree(self, works: list[MicroBatch]) -> list[int]:
        """The largest micro-batch of any rank, round by round. Ranks with fewer take idle ones."""
        everyone = self.mesh.gather([work.tokens for work in works])
        return [max(sizes) for sizes in zip_longest(*everyone, fillvalue=0)]

    def _forward(self, work: MicroBatch, learn: bool, checkpointed: bool) -> dict[str, torch.Tensor]:
        """Empty if memory ran out. Below ZeRO-3 a forward pass has no collectives, and leaves nothing to undo."""
        self.task.student.packed.set_checkpointing(learn and checkpointed)
        try:
            with torch.set_grad_enabled(learn):
                return self.engine(lambda: self.task.losses(work))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if self.engine.settings.zero == 3 or self.task.losses_communicate:
                raise self._restart(work, checkpointed) from None
        release_memory()
        return {}

    def _backward(self, loss: torch.Tensor, work: MicroBatch, checkpointed: bool) -> None:
        try:
            self.engine.backward(loss)
        except Exception as error:
            if is_out_of_memory(error):
                raise self._restart(work, checkpointed) from None
            raise

    def _restart(self, work: MicroBatch, checkpointed: bool) -> Interrupted:
        self._shrink(work.tokens, len(work.examples), checkpointed, alone=True)
        return Interrupted(f"out of memory; starting again from the last checkpoint with {self.budget}")

    def _shrink(self, tokens: int, examples: int, checkpointed: bool, alone: bool = False) -> None:
        if examples <= 1 and (checkpointed or self.engine.settings.checkpointing is False or examples == 0):
            if self._may_shard_more:
                self._lowest_zero = int(self.engine.settings.zero) + 1
                self._remember()
                raise Interrupted(
                    f"out of memory on one conversation; starting again from the last checkpoint at ZeRO stage "
                    f"{self._lowest_zero}"
                )
            raise KdhpcError(
                f"Out of memory on a single conversation of {tokens:,} tokens. Use more GPUs with train.zero: 3, "
                "or train.offload, train.checkpointing, student.lora or a shorter train.max_tokens."
            )
        self.budget = self.budget.below(tokens, checkpointed)
        if alone or self.mesh.is_first:
            self._remember()
        if self.mesh.is_first and not alone:
            log(f"Out of memory at {tokens:,} tokens; going on with {self.budget}.")

    def _remember(self) -> None:
        learnt = {"layout": self._layout, "budget": asdict(self.budget), "lowest_zero": self._lowest_zero}
        write_json(self._budget_file, learnt)


class Loop:
    """Every rank runs it. The first alone writes logs and folders."""

    def __init__(
        self, engine: Engine, arm: ArmFolder, earlier: Sequence[ArmFolder], chooses_zero: bool = False
    ) -> None:
        self.engine, self.task, self.mesh, self.settings = engine, engine.task, engine.mesh, engine.settings
        self.arm = arm
        self.schedule = Schedule(self.settings, self.task.training_examples)
        self.stepper = Stepper(engine, arm.budget, chooses_zero)
        self._builder = ThreadPoolExecutor(1)
        self._ahead: Future[tuple[int, list[MicroBatch]]] | None = None
        self.step = self._resume(earlier)

    def run(self) -> None:
        with watched("training"):
            self._run()
        if self.mesh.from_first(self.step not in self.arm.candidates()):
            export.save_candidate(self.arm, self.step, self.engine)

    def _run(self) -> None:
        last = self.schedule.steps
        progress = Progress(last, "steps", self.step) if self.mesh.is_first else None
        if progress and self.schedule.warmup >= self.schedule.planned:
            log(f"The warm-up of {self.schedule.warmup} steps outlasts the run, which never reaches train.lr.")
        saved_step, saved_at = self.step, time.monotonic()
        while True:
            if self.schedule.evaluates(self.step) and self.step not in (line["step"] for line in self.evaluations):
                self._evaluate()
            due = self.settings.checkpoint_is_due(self.step, time.monotonic() - saved_at) or self.step == last
            stop, due = map(any, zip(*self.mesh.gather((stop_requested(), due)), strict=True))
            if (stop or due) and self.step > saved_step:
                with patient():
                    checkpoints.save(self.arm, self.step, self.engine, self.mesh)
                saved_step, saved_at = self.step, time.monotonic()
            if stop or self.step == last:
                break
            self.step += 1
            line = self._train()
            if self.metrics and progress:
                self.metrics.write("train", line)
                progress.advance(1, f"loss {line['loss']:.4f}, {line['tokens_per_second']:,.0f} tokens/s")
        if self.metrics:
            with patient():
                self.metrics.close()
        if stop:
            raise Interrupted(f"saved at step {self.step} of {last}")

    def _train(self) -> dict[str, Any]:
        began = time.perf_counter()
        built = self._ahead.result() if self._ahead else None
        # Set while no thread builds: were it to shrink under some ranks' `share`, they would divide the step apart.
        self.task.pack_tokens = self.stepper.budget.tokens
        tokens, works = built or self._build(self.step)
        ahead = self.task.looks_ahead and self.step < self.schedule.steps
        self._ahead = self._builder.submit(self._build, self.step + 1) if ahead else None
        rate, self.task.step = self.schedule.rate(self.step), self.step
        while True:
            # Dropout draws from a stream that a resumed run finds again.
            torch.manual_seed(hash((self.settings.seed, self.step, self.mesh.rank)))
            means = self.stepper.run(works, learn=True)
            assert means is not None
            self._require_finite("loss", means["loss"])
            could_scale_down = self.engine.can_scale_down
            norm = self.engine.step(rate)
            if math.isfinite(norm) or not could_scale_down:
                break
        self._require_finite("gradient", norm)
        everyone = self.mesh.gather((tokens, peak_bytes(self.mesh.device)))
        return {
            "step": self.step,
            **means,
            **self.task.step_metrics(),
            "lr": rate * self.settings.lr,
            "grad_norm": norm,
            "tokens": (tokens := sum(count for count, _ in everyone)),
            "tokens_per_second": tokens / (time.perf_counter() - began),
            "peak_memory": max(peak for _, peak in everyone),
        }

    def _build(self, step: int) -> tuple[int, list[MicroBatch]]:
        examples = self._with_weights(lambda: self.task.share(step, self.schedule.batch(step).tolist()))
        return self.task.tokens_in(examples), self.stepper.split(examples)

    def _with_weights(self, function: Any) -> Any:
        if self.task.looks_ahead:
            return function()
        self.task.eval()
        with torch.no_grad():
            return self.engine(function)

    def _require_finite(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            raise KdhpcError(
                f"The {what} of step {self.step} is {value}, so training stopped; no checkpoint holds that step. "
                "Try a lower train.lr, or train.dtype: float32."
            )

    def _evaluate(self) -> None:
        means = self.stepper.evaluate(self._with_weights(lambda: self.task.held_out(self.step)))
        if means is None or not means["count"]:
            return
        self._require_finite("held-out loss", means["loss"])
        self.evaluations.append({"step": self.step, **means, **self.task.step_metrics()})
        if export.best_step(self.evaluations, self.step) == self.step:
            with patient():
                export.save_candidate(self.arm, self.step, self.engine)
        if self.metrics:
            self.metrics.write("eval", self.evaluations[-1])
            export.prune_candidates(self.arm, self.step, self.evaluations)

    def _resume(self, earlier: Sequence[ArmFolder]) -> int:
        step, owner = checkpoints.newest_sound([self.arm, *earlier], self.mesh) or (0, self.arm)
        checkpoint = owner.checkpoint(step) if step else None
        if checkpoint:
            checkpoints.restore(checkpoint, self.engine)
        self.metrics = None
        if self.mesh.is_first:
            for leftover in self.arm.path.glob(f"*/{TEMPORARY_PREFIX}*"):
                discard(leftover)
            for number, folder in owner.candidates().items():
                if owner != self.arm and number <= step:
                    export.link_student(folder, self.arm.candidate(number))
                elif owner == self.arm and number > step:
                    discard(folder)
            self.metrics = Metrics(self.arm.path, checkpoint, self.settings.log_to)
            if step:
                log(f"Going on from step {step} of {self.schedule.steps}.")
        self.evaluations = self.mesh.from_first(self.metrics.past_evaluations if self.metrics else [])
        return step
