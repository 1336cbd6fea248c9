"""What an arm keeps of its roll-outs: numbers for the metrics, a few transcripts, and the rows left out.

Trains on the student's own episodes, against a live teacher's whole distribution.
"""

import json
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kdhpc.data.corpus import TRAIN, Corpus
from kdhpc.data.packing import Tree, share_trees
from kdhpc.data.template import ChatTemplate
from kdhpc.errors import KdhpcError
from kdhpc.files import new_file
from kdhpc.generation.environment import Environment
from kdhpc.generation.episode import Episode, LeftOut, evenly_spaced
from kdhpc.generation.sampler import roll_out
from kdhpc.generation.tools import FAILURES
from kdhpc.model.memory import total_bytes
from kdhpc.model.mesh import Mesh
from kdhpc.model.sizes import model_sizes
from kdhpc.model.structure import trained_values
from kdhpc.progress import log
from kdhpc.tasks.on_policy.teaching import pack_of, teach, teacher_within
from kdhpc.training.arm import ArmSetup, read_lines
from kdhpc.training.budget import share_with_teacher, state_bytes
from kdhpc.training.losses import Objective
from kdhpc.training.student import Student
from kdhpc.training.task import MicroBatch, Task

LEFT_OUT, TRANSCRIPTS = "left_out.jsonl", "transcripts"
KEPT_TRANSCRIPTS, PROMPT_TOKENS = 4, 2000
OPEN, CLOSE = "⟦", "⟧"  # around what was sampled


class Journal:
    def __init__(self, folder: Path, environment: Environment, mesh: Mesh) -> None:
        self._folder, self._environment, self._mesh = folder, environment, mesh
        self._left_out = {line["row"]: line for line in read_lines(folder / LEFT_OUT)} if mesh.is_first else {}

    def note(
        self, name: str, episodes: Sequence[Episode], left_out: Sequence[LeftOut], seconds: float
    ) -> dict[str, float]:
        """The metrics of all ranks' episodes. All call it together."""
        own: Counter[str] = Counter()
        for episode in episodes:
            own.update(episode.counts())
        everyone = self._mesh.gather((own, left_out, seconds))
        total = sum((counts for counts, _, _ in everyone), Counter[str]())
        unused = {one.row: one for _, found, _ in everyone for one in found}
        if self._mesh.is_first:
            self._write_transcripts(name, episodes)
            self._list(unused)
        count = max(1, total["episodes"])
        metrics: dict[str, float] = {"episodes": total["episodes"], "left_out": len(unused)}
        metrics |= {share: total[share] / count for share in ("turns", "truncated")}
        metrics |= {kind: total[kind] for kind in ("calls", *FAILURES)}
        if total["checked"]:
            metrics |= {"success": total["success"] / total["checked"], "failed_checks": total["failed_checks"]}
        return metrics | {"sampled_tokens_per_second": total["sampled_tokens"] / max(took for _, _, took in everyone)}

    def _write_transcripts(self, name: str, episodes: Sequence[Episode]) -> None:
        shown = episodes[:: max(1, len(episodes) // KEPT_TRANSCRIPTS)][:KEPT_TRANSCRIPTS]
        with new_file(self._folder / TRANSCRIPTS / f"{name}.txt", durable=False) as temporary:
            texts = [_as_text(episode.transcript(self._environment.tokenizer, PROMPT_TOKENS)) for episode in shown]
            temporary.write_text("\n".join(texts), encoding="utf-8", errors="replace")

    def _list(self, unused: dict[int, LeftOut]) -> None:
        if new := [one for row, one in unused.items() if row not in self._left_out]:
            if not self._left_out:
                log(f"Left out {new[0].source}: {new[0].reason}. The arm's {LEFT_OUT} lists all such rows.")
            self._left_out |= {one.row: one._asdict() for one in new}
            with new_file(self._folder / LEFT_OUT, durable=False) as temporary:
                temporary.write_text("".join(json.dumps(line) + "\n" for line in self._left_out.values()))


def _as_text(transcript: dict[str, Any]) -> str:
    body = "".join(f"{OPEN}{text}{CLOSE}" if sampled else text for text, sampled in transcript["spans"])
    return f"=== {transcript['title']}\n{body}\n"


def samples_at(step: int, fraction: float) -> bool:
    """Whether a step is on the student's own samples. Such steps are evenly spread, and the first is one."""
    share = Fraction(str(fraction))
    return math.ceil(step * share) > math.ceil((step - 1) * share)


class OnPolicyTask(Task):
    student: Student
    looks_ahead = False

    def __init__(self, setup: ArmSetup, mesh: Mesh) -> None:
        super().__init__(setup, mesh)
        arm, corpus = setup.arm, Corpus(setup.corpus)
        assert arm.on_policy and arm.teacher and arm.data and setup.teacher_folder
        self.settings, self._seed = arm.on_policy, arm.train.seed
        self._answered = corpus.supervised_rows(TRAIN)
        if self.settings.fraction < 1 and not len(self._answered):
            raise KdhpcError("on_policy.fraction below 1 needs recorded answers, and every row holds only a prompt.")
        sizes = model_sizes(setup.student_folder, arm.student.config)
        teacher_sizes = model_sizes(setup.teacher_folder, arm.teacher.config)
        limits = arm.data.max_tokens, arm.train.max_tokens, sizes.context, teacher_sizes.context
        template = ChatTemplate.of_corpus(corpus, arm.teacher.trust_remote_code)
        self.environment = Environment(self.settings, "on_policy", template, min(filter(None, limits)))
        self._prompts = self.environment.prompts(corpus, self.settings.start == "first")
        if mesh.is_first:
            self.environment.require_working(self._prompts)
        self.num_examples = len(self._prompts.train)
        typical = int(np.median(corpus.rows["longest"])) + self.settings.max_new_tokens
        self.typical_tokens = min(typical, self.environment.max_tokens)

        self.student = Student(setup.student_folder, arm, corpus, mesh)
        held = state_bytes(sizes, arm.train, trained_values(self.student), mesh.size)
        memory, on_gpu = min(mesh.gather(total_bytes(mesh.device))), mesh.device.type == "cuda"
        self._shares = share_with_teacher(arm.teacher, teacher_sizes, held, mesh.size, memory, on_gpu)
        self.reserved_bytes = self._shares.teacher.weight_bytes
        # A Teacher is no module, so the student's engine does not take it for its own.
        self._teacher = teacher_within(self._shares, setup.teacher_folder, arm.teacher, mesh, setup.folder)
        terms = {name: term.model_copy(update={"exact": True}) for name, term in arm.loss.items()}
        self.objective = Objective(terms, (sizes.hidden, teacher_sizes.hidden), mesh.device)
        self._journal = Journal(setup.folder, self.environment, mesh)
        self._metrics: dict[str, float] = {}

    def micro_batches(self, ids: Sequence[int], step: int, max_tokens: int) -> list[MicroBatch]:
        if samples_at(step, self.settings.fraction):
            rows = self._prompts.train[ids].tolist()
            trees = self._sampled("newest", rows, self.settings.samples, [self._seed, step])
            self._metrics = {"on_policy": 1} | self._metrics
        else:
            trees, self._metrics = self._recorded(ids), {"on_policy": 0}
        return self.split(teach(self._teacher, trees, self.ranks), max_tokens)

    def held_out(self, step: int, max_tokens: int) -> Iterator[MicroBatch]:
        """With the same random streams at every step, so that evaluations differ by the student alone."""
        rows = evenly_spaced(self._prompts.held_out, self.settings.eval_prompts)
        trees = self._sampled(f"held-out-step-{step}", rows, 1, [self._seed, "held out"]) if rows else []
        return self._packs(teach(self._teacher, trees, self.ranks), max_tokens)

    def _sampled(self, name: str, rows: list[int], samples: int, stream: list[Any]) -> list[Tree]:
        began = time.perf_counter()
        episodes, left_out = self._prompts.episodes(rows, samples, stream, self.ranks)
        roll_out(self.student.packed, self.environment, episodes, self.settings.temperature, self._shares.room)
        self._metrics = self._journal.note(name, episodes, left_out, time.perf_counter() - began)
        return [episode.tree() for episode in episodes]

    def _recorded(self, numbers: Sequence[int]) -> list[Tree]:
        """Rows that have answers stand in for any that hold only a prompt."""
        rows = self._answered[np.array(numbers) % len(self._answered)]
        cut = (self._prompts.corpus.tree(row).cut(self.environment.max_tokens)[0] for row in rows)
        trees = [tree for tree in cut if len(tree)]
        mine = share_trees(trees, self.ranks.size, self.student.sizes.cost)[self.ranks.rank]
        return [trees[index] for index in mine]

    def split(self, examples: list[Any], max_tokens: int) -> list[MicroBatch]:
        return list(self._packs(examples, max_tokens))

    def _packs(self, examples: list[Any], max_tokens: int) -> Iterator[MicroBatch]:
        for group in self.student.packed.split([one.tree for one in examples], max_tokens):
            yield self._work([examples[index] for index in group])

    def idle(self, step: int) -> MicroBatch:
        return self._work([])

    def _work(self, examples: list[Any]) -> MicroBatch:
        return MicroBatch.of_pack(examples, *pack_of(examples, self.student.packed), self.student.packed)

    def losses(self, work: MicroBatch) -> dict[str, torch.Tensor]:
        pack, targets = work.inputs
        return self.objective(self.student.packed, pack, targets.to(self.ranks.device), self._teacher.head())

    def step_metrics(self) -> dict[str, float]:
        return self._metrics
