"""finalize: checks that every part is there, and gathers corpus and parts into one self-contained cache."""

import numpy as np

from kdhpc.cache import format as cache
from kdhpc.cache.missing import find_parts
from kdhpc.cache.plan import plan_parts
from kdhpc.cache.setup import CacheSetup
from kdhpc.cache.verify import corpus_faults
from kdhpc.data.corpus import Corpus
from kdhpc.errors import KdhpcError
from kdhpc.files import read_json


def finalize(setup: CacheSetup) -> None:
    if cache.is_finished(setup.folder):
        return
    plan, corpus, suspects = plan_parts(setup), Corpus(setup.corpus), cache.marked(setup.folder)
    _require_sound_corpus(setup, suspects)
    digests, linked = corpus.rows["digest"], setup.folder / cache.PARTS
    index, parts, missing = np.full(len(corpus), -1, cache.INDEX), [], []
    for number, (planned, part) in enumerate(zip(plan.parts, find_parts(setup, plan.parts), strict=True)):
        rows = plan.rows_of(planned)
        if part is None:
            missing.append(f"{number} ({planned.name})")
            continue
        positions = _places(digests[rows], part.digests)
        if (positions < 0).any():
            raise KdhpcError(f"{part.path} holds other conversations than its name says. Delete it and run again.")
        index["part"][rows], index["position"][rows] = number, positions
        cache.link(part.path, linked / part.path.name)
        parts.append(part)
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
    origin |= {"config": setup.teacher.config, "targets": setup.pool.name}
    if (setup.pool / cache.FP8_NOTE).exists():
        origin["fp8_kl"] = read_json(setup.pool / cache.FP8_NOTE)
    cache.write_cache_manifest(setup.folder, index, parts, setup.contents, origin, hidden_size=setup.sizes.hidden)
    for path in set(linked.glob("[!.]*")) - {linked / part.path.name for part in parts}:
        path.unlink(missing_ok=True)  # it was damaged, and redone under another name
    cache.clear_marks(setup.folder, suspects)


def _require_sound_corpus(setup: CacheSetup, suspects: set[str]) -> None:
    """A repair must not give a damaged corpus a new manifest. The cache's corpus is the run's, under a second name."""
    try:
        manifest = cache.read_cache_manifest(setup.folder)
    except KdhpcError:
        return
    for name in corpus_faults(setup.folder, manifest, tokens="tokens.bin" in suspects):
        ours, source = setup.folder / name, setup.corpus / name.partition("/")[2]
        if ours.exists() and source.exists() and ours.samefile(source):
            raise KdhpcError(f"{source} is damaged. Delete {setup.corpus} and run again; the teacher's work is kept.")


def _places(wanted: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Where each of `wanted` is in `held`, or -1."""
    order = np.argsort(held)
    places = order.take(np.searchsorted(held, wanted, sorter=order), mode="clip")
    return np.where(held[places] == wanted, places, -1)
