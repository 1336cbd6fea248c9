"""teach: one array task's ranks write the parts of its share that are missing."""

import contextlib
import os
import shutil
import time

import torch
from rich.filesize import decimal

from kdhpc.cache.format import FP8_NOTE, HEAD, is_finished
from kdhpc.cache.plan import CacheSetup, PlannedPart, cache_bytes, describe_work, missing_parts, plan_parts
from kdhpc.cache.top_k import write_head
from kdhpc.cache.writer import Targets, Teaching, TokenTargets, writing
from kdhpc.data.corpus import Corpus
from kdhpc.data.packing import share_by_cost
from kdhpc.errors import KdhpcError
from kdhpc.files import TEMPORARY_PREFIX, write_json
from kdhpc.model.mesh import Mesh, with_native_dtype
from kdhpc.model.teacher import load_teacher
from kdhpc.progress import log
from kdhpc.stopping import Interrupted

ABANDONED_SECONDS = 3600  # no part takes this long to write


def teach(setup: CacheSetup, mesh: Mesh, task: int = 0, tasks: int = 1, targets: Targets | None = None) -> None:
    missing = mesh.from_first(_begin(setup, task, tasks) if mesh.is_first else [])
    if not missing:
        return
    corpus = Corpus(setup.corpus)
    settings = with_native_dtype(setup.teacher, mesh)
    teacher = load_teacher(setup.teacher_folder, settings, mesh, int(corpus.rows["nodes"].max()), setup.pool)
    stored: torch.dtype = getattr(torch, setup.teacher.dtype)  # whatever this task's devices compute in
    parts = [part for part in missing if part.name != HEAD]
    if len(parts) < len(missing) and mesh.is_first:
        with writing(setup.pool / HEAD):
            write_head(setup.pool / HEAD, teacher.head().map(lambda tensor: tensor.to(stored)))
    mine = [parts[index] for index in share_by_cost([part.cost for part in parts], teacher.shares)[teacher.share]]
    targets = targets or TokenTargets(setup.contents, corpus.manifest["vocabulary_size"], teacher.head(), stored)
    teaching = Teaching(setup, teacher, targets, mesh)
    if setup.teacher.precision == "fp8" and parts:
        kl = teacher.fp8_kl(teaching.sample(mine))
        if kl is not None and mesh.is_first:
            log(f"On a sample, the fp8 teacher's KL to {setup.teacher.dtype} is {kl:.3g} a supervised token.")
            write_json(setup.pool / FP8_NOTE, kl)
    if not teaching.run(mine, sum(part.tokens for part in parts)):
        raise Interrupted("Asked to stop. The finished parts are kept.")


def _begin(setup: CacheSetup, task: int, tasks: int) -> list[PlannedPart]:
    """The parts to write, once the user knows their cost and the disk has room."""
    missing = [] if is_finished(setup.folder) else missing_parts(setup, task, tasks)
    if missing:
        log(describe_work(setup, missing))
        setup.pool.mkdir(parents=True, exist_ok=True)
        _clear_away(setup, missing)
        _require_room(setup)
    return missing


def _clear_away(setup: CacheSetup, missing: list[PlannedPart]) -> None:
    """Damaged parts, which no later plan may reuse, and the halves of parts that killed tasks left."""
    for part in missing:
        if part.reused:
            (setup.pool / part.reused).unlink(missing_ok=True)
    for path in setup.pool.glob(f"{TEMPORARY_PREFIX}*"):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                path.unlink()


def _require_room(setup: CacheSetup) -> None:
    """Refuses only what surely cannot fit: all tasks' states, and the fewest entries that there can be."""
    free, written = shutil.disk_usage(setup.pool).free, set(os.listdir(setup.pool))
    parts = [part for part in plan_parts(setup).parts if not {part.name, part.reused} & written]
    tokens, targets = sum(part.tokens for part in parts), sum(part.targets for part in parts)
    entries = 1 if setup.contents.min_p else min(setup.contents.top_k, setup.sizes.vocabulary)
    needed = int(cache_bytes(tokens, targets, setup.contents, setup.sizes, setup.teacher.dtype, entries))
    if needed > free:
        raise KdhpcError(
            f"The cache needs at least {decimal(needed)} more, and {setup.pool} has {decimal(free)} free. Free some "
            "space, choose another `output`, or store less under `cache`: fewer layers, positions=supervised or "
            "layer_dtype=int8. The finished parts are kept."
        )
