"""Runs one rank's parts through the teacher, pack by pack."""

import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch

from kdhpc.cache.cost import cache_bytes
from kdhpc.cache.plan import CacheSetup, PlannedPart, plan_parts
from kdhpc.cache.targets import Targets
from kdhpc.cache.writer import PartWriter
from kdhpc.data.corpus import Corpus
from kdhpc.data.packs import Pack, split_into_packs
from kdhpc.data.tree import Tree
from kdhpc.errors import KdhpcError
from kdhpc.files import key_of, read_json, write_json
from kdhpc.model.memory import is_out_of_memory, release_memory
from kdhpc.model.ranks import Ranks
from kdhpc.model.teacher import Teacher
from kdhpc.progress import Progress, say
from kdhpc.stopping import Interrupted, stop_requested


class Work(NamedTuple):
    part: PlannedPart
    trees: dict[int, Tree]  # by position in the part
    pack: Pack
    ends_part: bool


class Teaching:
    """Packs stay inside parts, so what a part holds does not depend on which rank or task wrote it."""

    def __init__(self, setup: CacheSetup, teacher: Teacher, targets: Targets, ranks: Ranks) -> None:
        self.setup, self.teacher, self.targets, self.ranks = setup, teacher, targets, ranks
        self.corpus, self.plan = Corpus(setup.corpus), plan_parts(setup)
        self._stop_file = setup.folder / f".stop-{ranks.from_first(uuid.uuid4().hex)}"
        device = torch.cuda.get_device_name() if ranks.device.type == "cuda" else "cpu"
        self._budget_file = setup.folder / "plan" / f"pack-tokens-{key_of(teacher.sharding, ranks.size, device)}.json"
        self.budget = teacher.pack_tokens
        if setup.teacher.pack_tokens is None:  # leave room for this pack's states and the last one's
            states = 2 * float(cache_bytes(1, 1, setup.contents, setup.sizes, setup.teacher.dtype, entries=0))
            self.budget = int(self.budget / (1 + setup.contents.has_states * states / setup.sizes.inference_bytes))
        if self._budget_file.exists():
            self.budget = min(self.budget, read_json(self._budget_file))

    def run(self, parts: list[PlannedPart], task_tokens: int) -> bool:
        """Whether every rank finished its parts. One that is asked to stop gives up the part that it has begun."""
        progress = Progress(task_tokens, "tokens")
        scale = task_tokens / max(1, sum(part.tokens for part in parts))  # the shares are even, so one stands for all
        works = self._works(parts)
        with ThreadPoolExecutor(1, "pack") as builder, PartWriter(self.ranks.device) as writer:
            ahead = builder.submit(next, works, None)
            while self._goes_on((work := ahead.result()) is not None):
                if work is None:
                    self.teacher.run(partial(self.targets.compute, pack=self.teacher.packed.idle_pack()))
                    continue
                ahead = builder.submit(next, works, None)
                self._teach(work, writer)
                if work.ends_part and self.teacher.writes:
                    digests = self.corpus.rows["digest"][self.plan.rows_of(work.part)]
                    facts = {"contents": self.setup.contents.model_dump(mode="json")}
                    writer.finish(self.setup.pool / work.part.name, digests, facts)
                if self.ranks.is_first:
                    progress.advance(scale * sum(map(len, work.trees.values())))
        finished = not self.ranks.any(work is not None)
        self._stop_file.unlink(missing_ok=True)
        return finished

    def _works(self, parts: list[PlannedPart]) -> Iterator[Work]:
        for part in parts:
            yield from self._packed(part, dict(enumerate(map(self.corpus.tree, self.plan.rows_of(part)))), True)

    def _packed(self, part: PlannedPart, trees: dict[int, Tree], ends_part: bool) -> Iterator[Work]:
        positions = list(trees)
        packs = split_into_packs(list(trees.values()), self.budget)
        for members in packs:
            chosen = {positions[member]: trees[positions[member]] for member in members}
            pack = self.teacher.packed.pack(list(chosen.values()))
            yield Work(part, chosen, pack, ends_part and members is packs[-1])

    def _goes_on(self, has_work: bool) -> bool:
        if self.teacher.lockstep:
            working, stopping = zip(*self.ranks.gather((has_work, stop_requested())), strict=True)
            return any(working) and not any(stopping)
        # Replicas never wait for each other, so a request to stop travels by file.
        if stop_requested():
            self._stop_file.touch()
        return has_work and not self._stop_file.exists()

    def _teach(self, work: Work, writer: PartWriter) -> None:
        try:
            computed = self.teacher.run(partial(self.targets.compute, pack=work.pack))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        else:
            if self.teacher.writes:
                writer.add(list(work.trees), computed, partial(self.targets.split, pack=work.pack))
            return
        release_memory()
        self._shrink(work)
        for smaller in self._packed(work.part, work.trees, False):
            self._teach(smaller, writer)

    def _shrink(self, work: Work) -> None:
        if len(work.trees) == 1:
            ((position, tree),) = work.trees.items()
            record = self.corpus.record(self.plan.rows_of(work.part)[position])
            raise KdhpcError(
                f"The teacher is out of memory on one conversation alone: {record.get('id')}, of {len(tree):,} tokens. "
                "Give each task more ranks with teacher.sharding=zero3 or offload, or lower data.max_tokens. "
                "The finished parts are kept."
            )
        self.budget = min(self.budget, int(work.pack.real.sum()) // 2)
        message = f"Out of memory on a pack of {len(work.pack):,} tokens: going on with packs of {self.budget:,}."
        if self.teacher.sharding != "replicate":  # the other ranks wait in a collective that this one has left
            write_json(self._budget_file, self.budget)
            raise Interrupted(message)
        say(message)
