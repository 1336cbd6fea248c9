"""finalize: checks that every part is there, and gathers corpus and parts into one self-contained cache."""

import numpy as np

from kdhpc.cache import format as cache
from kdhpc.cache.plan import CacheSetup, find_part, plan_parts
from kdhpc.data.corpus import Corpus
from kdhpc.errors import KdhpcError


def finalize(setup: CacheSetup) -> None:
    if cache.is_finished(setup.folder):
        return
    plan, corpus, suspects = plan_parts(setup), Corpus(setup.corpus), cache.marked(setup.folder)
    digests = corpus.rows["digest"]
    index, sizes, missing = np.full(len(corpus), -1, cache.INDEX), {}, []
    for number, planned in enumerate(plan.parts):
        part, rows = find_part(setup, planned, suspects), plan.rows_of(planned)
        if part is None:
            missing.append(f"{number} ({planned.name})")
            continue
        positions = _places(digests[rows], part.digests)
        if (positions < 0).any():
            raise KdhpcError(f"{part.path} holds other conversations than its name says. Delete it and run again.")
        index["part"][rows], index["position"][rows] = number, positions
        cache.link(part.path, setup.folder / cache.PARTS / part.path.name)
        sizes[part.path.name] = part.size
    if missing:
        named = ", ".join(missing[:5]) + (f" and {len(missing) - 5} more" if len(missing) > 5 else "")
        raise KdhpcError(
            f"{len(missing)} of {len(plan.parts)} parts are missing or damaged in {setup.pool}: part {named}. "
            f"Run `kdhpc teach {setup.job_file}`, or run or submit the job again; only those are taught."
        )

    # Equal conversations were taught once.
    repeats = np.flatnonzero((index["part"] < 0) & (corpus.rows["targets"] > 0))
    if len(repeats):
        places = _places(digests[repeats], digests[plan.rows])
        if (places < 0).any():
            raise KdhpcError(f"The plan in {setup.folder} is not for this corpus. Delete that folder and run again.")
        index[repeats] = index[plan.rows[places]]

    for path in corpus.folder.rglob("*"):
        if path.is_file():
            cache.link(path, setup.folder / cache.CORPUS / path.relative_to(corpus.folder))
    origin = setup.origin | {"dtype": setup.teacher.dtype, "precision": setup.teacher.precision}
    origin |= {"config": setup.teacher.config, "key": f"{setup.origin['key']}/{setup.pool.name}"}
    cache.write_cache_manifest(setup.folder, index, sizes, setup.contents, origin)
    for path in (setup.folder / cache.PARTS).glob("[!.]*"):
        if path.name not in sizes:  # a damaged part that was redone under another name
            path.unlink(missing_ok=True)
    cache.clear_marks(setup.folder, suspects)


def _places(wanted: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Where each of `wanted` is in `held`, or -1."""
    order = np.argsort(held)
    places = order.take(np.searchsorted(held, wanted, sorter=order), mode="clip")
    return np.where(held[places] == wanted, places, -1)
