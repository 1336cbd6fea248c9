"""Gathers the corpus and the parts that the teacher wrote into one self-contained cache.

Parts are linked from the teacher's pool. One that also holds conversations that this cache does not use is copied
without them, since a cache may be passed on. The manifest is written last, so an interrupted run can start again.
"""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from kdhpc.cache import format as cache
from kdhpc.cache.part import Damaged, Part
from kdhpc.cache.plan import CacheSetup, Plan, PlannedPart, find_parts, plan_parts
from kdhpc.data.corpus import Corpus
from kdhpc.errors import KdhpcError
from kdhpc.files import point, read_json, temporary_beside
from kdhpc.progress import Progress, log
from kdhpc.stopping import Interrupted, stop_requested

COPIERS = 4  # a parallel file system gives one writer a fraction of its speed


def finalize(setup: CacheSetup) -> None:
    if cache.is_finished(setup.folder):
        return
    plan, corpus, suspects = plan_parts(setup), Corpus(setup.corpus), cache.marked(setup.folder)
    _require_sound_corpus(setup, suspects)
    digests, linked = corpus.rows["digest"], setup.folder / cache.PARTS
    index = np.full(len(corpus), -1, cache.INDEX)
    parts = _without_other_rows(setup, plan, digests, _written_parts(setup, plan))
    for number, (planned, part) in enumerate(zip(plan.parts, parts, strict=True)):
        rows = plan.rows_of(planned)
        index["part"][rows], index["position"][rows] = number, _positions(digests[rows], part)
        _link(part.path, linked / part.path.name)
    for path in set(linked.glob("[!.]*")) - {linked / part.path.name for part in parts}:
        path.unlink(missing_ok=True)  # it was redone or copied under another name

    # Equal conversations were taught once.
    repeats = np.flatnonzero((index["part"] < 0) & (corpus.rows["targets"] > 0))
    if len(repeats):
        places = _places(digests[repeats], digests[plan.rows])
        if (places < 0).any():
            raise KdhpcError(f"The plan in {setup.folder} is not for this corpus. Delete that folder and run again.")
        index[repeats] = index[plan.rows[places]]

    for path in corpus.folder.rglob("*"):
        if path.is_file():
            _link(path, setup.folder / cache.CORPUS / path.relative_to(corpus.folder))
    origin = setup.origin | {"dtype": setup.teacher.dtype, "precision": setup.teacher.precision}
    origin |= {"config": setup.teacher.config, "targets": setup.pool.name}
    if (setup.pool / cache.FP8_NOTE).exists():
        origin["fp8_kl"] = read_json(setup.pool / cache.FP8_NOTE)
    cache.write_cache_manifest(setup.folder, index, parts, setup.contents, origin, hidden_size=setup.sizes.hidden)
    cache.clear_marks(setup.folder, suspects)


def _written_parts(setup: CacheSetup, plan: Plan) -> list[Part]:
    found = list(find_parts(setup, plan.parts))
    if missing := [f"{number} ({plan.parts[number].name})" for number, part in enumerate(found) if part is None]:
        named = ", ".join(missing[:5]) + (f" and {len(missing) - 5} more" if len(missing) > 5 else "")
        raise KdhpcError(
            f"{len(missing)} of {len(plan.parts)} parts are missing or damaged in {setup.pool}: part {named}. "
            f"Run `kdhpc teach {setup.job_file}`, or run or submit the job again; only those are taught."
        )
    return [part for part in found if part is not None]


def _without_other_rows(setup: CacheSetup, plan: Plan, digests: np.ndarray, parts: list[Part]) -> list[Part]:
    """`parts`, with a copy in place of each that holds more than its planned rows.

    A copy goes into the pool under the planned name, so a later attempt or cache finds it, and the original can go.
    """

    def copy(planned: PlannedPart, part: Part) -> Part:
        if stop_requested():
            raise Interrupted("Asked to stop. The copied parts are kept.")
        name = f"{planned.name.partition('-')[0]}-{part.path.name.partition('-')[2]}"  # its contents stay the same
        try:
            copied = part.copy(_positions(digests[plan.rows_of(planned)], part), setup.pool / name)
        except Damaged as error:
            raise KdhpcError(f"{error} {cache.mark_damaged(setup.folder, {}, part.path.name, str(error))}") from None
        _link(copied.path, setup.folder / cache.PARTS / name)
        return copied

    larger = {
        planned: part
        for planned, part in zip(plan.parts, parts, strict=True)
        if planned.name != cache.HEAD and len(part) > planned.stop - planned.start
    }
    if not larger:
        return parts
    log(f"Copying {len(larger):,} of {len(parts):,} parts without the conversations that this cache does not use.")
    progress, copies = Progress(len(larger), "parts"), {}
    with ThreadPoolExecutor(COPIERS) as copiers:
        for planned, copied in zip(larger, copiers.map(copy, larger, larger.values()), strict=True):
            copies[planned] = copied
            progress.advance()
    return [copies.get(planned, part) for planned, part in zip(plan.parts, parts, strict=True)]


def _positions(digests: np.ndarray, part: Part) -> np.ndarray:
    positions = _places(digests, part.digests)
    if (positions < 0).any():
        raise KdhpcError(f"{part.path} holds other conversations than its name says. Delete it and run again.")
    return positions


def _require_sound_corpus(setup: CacheSetup, suspects: set[str]) -> None:
    """A repair must not give a damaged corpus a new manifest. The cache's corpus is the run's, under a second name."""
    try:
        manifest = cache.read_cache_manifest(setup.folder)
    except KdhpcError:
        return
    for name in cache.corpus_faults(setup.folder, manifest, tokens="tokens.bin" in suspects):
        ours, source = setup.folder / name, setup.corpus / name.partition("/")[2]
        if ours.exists() and source.exists() and ours.samefile(source):
            raise KdhpcError(f"{source} is damaged. Delete {setup.corpus} and run again; the teacher's work is kept.")


def _places(wanted: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Where each of `wanted` is in `held`, or -1."""
    order = np.argsort(held)
    places = order.take(np.searchsorted(held, wanted, sorter=order), mode="clip")
    return np.where(held[places] == wanted, places, -1)


def _link(source: Path, destination: Path) -> None:
    """Gives a file a second name, in place of whatever has that name."""
    if destination.exists() and destination.samefile(source):
        return
    temporary = temporary_beside(destination)
    try:
        os.link(source.resolve(), temporary)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM, errno.EOPNOTSUPP):
            raise
        point(temporary, source)  # some file systems have no hard links between folders, and a copy may be terabytes
    temporary.replace(destination)
    temporary.unlink(missing_ok=True)  # a rename does nothing where a racing process has made the same link
