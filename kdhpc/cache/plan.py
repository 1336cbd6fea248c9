"""Which parts a cache is made of: those that the pool already has, and those that the teacher must write."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from kdhpc.cache.cutting import cut_into_parts
from kdhpc.cache.format import HEAD
from kdhpc.cache.part import SUFFIX
from kdhpc.cache.pool import search_pool
from kdhpc.cache.setup import CacheSetup
from kdhpc.data.corpus import Corpus
from kdhpc.data.dividing import share_by_cost
from kdhpc.errors import KdhpcError
from kdhpc.files import MANIFEST, key_of, new_folder, read_manifest, write_json

FORMAT, FORMAT_VERSION = "kdhpc plan", 1


class PlannedPart(NamedTuple):
    name: str  # of the file that teaching it writes: a key of teacher and conversations, then one of contents
    reused: str | None  # an earlier file that holds its conversations, and perhaps others
    start: int  # its place in the plan's rows
    stop: int
    tokens: int
    targets: int
    cost: float  # in tokens' linear work, after prefix sharing


@dataclass(frozen=True)
class Plan:
    parts: list[PlannedPart]  # the head, where one is stored, is the last
    rows: np.ndarray  # of the corpus: one for each distinct conversation
    lacking: list[str]  # why conversations that the pool has are taught again

    def rows_of(self, part: PlannedPart) -> np.ndarray:
        return self.rows[part.start : part.stop]

    def share(self, task: int, tasks: int) -> list[PlannedPart]:
        """A task's parts. They do not depend on what is written, so a task may start at any time."""
        if not 0 <= task < tasks:
            raise KdhpcError(f"There is no task {task} of {tasks}: they are numbered from 0.")
        new = [part for part in self.parts if part.reused is None and part.name != HEAD]
        others = [part for part in reversed(self.parts) if part.reused is not None or part.name == HEAD]
        return [new[i] for i in sorted(share_by_cost([part.cost for part in new], tasks)[task])] + others[task::tasks]


def plan_parts(setup: CacheSetup) -> Plan:
    """Made once. Where tasks race, all of them read the plan of the first to finish."""
    folder = setup.folder / "plan"
    if not folder.exists():
        plan = _make_plan(setup)
        with new_folder(folder) as temporary:
            np.save(temporary / "rows.npy", plan.rows)
            header = {"format": FORMAT, "format_version": FORMAT_VERSION}
            write_json(temporary / MANIFEST, header | {"lacking": plan.lacking, "parts": plan.parts})
    stored = read_manifest(folder, FORMAT, FORMAT_VERSION)
    parts = [PlannedPart(*part) for part in stored["parts"]]
    return Plan(parts, np.load(folder / "rows.npy", mmap_mode="r"), stored["lacking"])


def _make_plan(setup: CacheSetup) -> Plan:
    if beyond := [layer for layer in setup.contents.layers if layer >= setup.sizes.layers]:
        raise KdhpcError(f"The teacher has no layer {beyond[0]}: its layers are -1 to {setup.sizes.layers - 1}.")
    corpus = Corpus(setup.corpus)
    supervised = corpus.supervised_rows()
    if not len(supervised):
        raise KdhpcError(f"The corpus in {setup.corpus} holds only prompts, so a teacher has nothing to read.")
    digests, first = np.unique(corpus.rows["digest"][supervised], return_index=True)
    distinct = supervised[first]
    holder, names, lacking = search_pool(setup, digests)

    groups: list[tuple[np.ndarray, float, str | None]] = []
    groups += [(rows, cost, None) for rows, cost in cut_into_parts(setup, corpus, np.sort(distinct[holder < 0]))]
    by_holder = np.argsort(holder, kind="stable")
    bounds = np.searchsorted(holder[by_holder], np.arange(len(names) + 1))
    for name, start, stop in zip(names, bounds, bounds[1:], strict=False):
        rows = distinct[by_holder[start:stop]]
        groups.append((rows, float(corpus.rows["nodes"][rows].sum()), name))

    parts, start = [], 0
    for rows, cost, reused in groups:
        table = corpus.rows[rows]
        held = xxhash.xxh3_128_hexdigest(table["digest"].tobytes())
        name = f"{key_of(setup.pool.name, held)}-{key_of(setup.contents.keyed())[:8]}{SUFFIX}"
        sizes = int(table["nodes"].sum()), int(table["targets"].sum())
        parts.append(PlannedPart(name, reused, start, start := start + len(rows), *sizes, cost))
    if setup.contents.last_hidden:
        parts.append(PlannedPart(HEAD, None, start, start, 0, 0, 0))
    return Plan(parts, np.concatenate([distinct[:0], *(rows for rows, _, _ in groups)]), lacking)
