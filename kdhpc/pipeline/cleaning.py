"""What an output folder holds that no run needs any more."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kdhpc.cache.format import PARTS, is_finished
from kdhpc.errors import KdhpcError
from kdhpc.files import MANIFEST, TEMPORARY_PREFIX, discard, read_json
from kdhpc.pipeline.run import FROZEN, Run
from kdhpc.spec.load import read_settings
from kdhpc.training.layout import ArmFolder

SUPERSEDED, CHECKPOINTS, TARGETS = "superseded", "checkpoints", "targets"
REHEARSAL = "rehearsal"  # its folder, under the output


@dataclass(frozen=True)
class Removable:
    group: str
    what: str
    paths: tuple[Path, ...]


def uses(run: Run) -> list[str]:
    """The folders of the store that a run reads or writes. Its frozen job file records them."""
    outputs = run.outputs
    folders = [*outputs.corpora, outputs.cache, *([outputs.pool] if run.job.teacher else [])]
    folders += [*map(outputs.arm_folder, run.job.arms), *(scoring.destination for scoring in run.scorings())]
    folders += [run.report_file]
    folders += run.paths_used()  # a job may name an earlier result as its model or its cache
    inside = (folder.relative_to(run.store).parts for folder in folders if folder.is_relative_to(run.store))
    return sorted({parts[0] for parts in inside if parts})


def _runs_to_keep(run: Run, busy: Collection[str]) -> list[list[str]]:
    """What each uses: this job, the last run of every job file that still exists, and those queued or running."""
    last: dict[Path, dict[str, Any]] = {}
    kept, unexplained = [uses(run)], set(busy)
    frozen_files = [*run.store.glob("jobs/[!.]*.yaml"), *run.store.glob("looks/[!.]*.yaml")]
    for path in sorted(frozen_files, key=lambda path: path.stat().st_mtime_ns):
        frozen = read_settings(path)[FROZEN]
        if path.parent.name == "jobs":
            last[Path(frozen["cwd"], frozen["job_file"]).resolve()] = frozen
        if not set(busy).isdisjoint(frozen["keys"]):
            kept.append(frozen["uses"])
            unexplained -= set(frozen["keys"])
    if unexplained and not unexplained <= {run.stage_key(stage) for stage in run.stages()}:
        raise KdhpcError(f"A job with unknown settings is at work in {run.output}. Clean when it has ended.")
    return kept + [frozen["uses"] for job_file, frozen in last.items() if job_file.exists()]


def _with_earlier_arms(store: Path, names: set[str]) -> set[str]:
    """An unfinished arm with `more_steps` goes on from the checkpoints of the same arm with fewer."""
    stems = [name.partition("+")[0] for name in names if "+" in name and not (store / name / MANIFEST).exists()]
    return {folder.name for stem in stems for folder in store.glob(f"{stem}*")}


def removables(run: Run, busy: Collection[str]) -> list[Removable]:
    """`busy` holds the keys of the stages that are queued or running."""
    store, runs = run.store, _runs_to_keep(run, busy)
    kept = {name for names in runs for name in names}
    sources = _with_earlier_arms(store, kept)
    found = []
    for kind in ("corpus", "cache", "arm", "scores", "report"):
        for folder in sorted(store.glob(f"{kind}-*")):
            if folder.name not in kept | sources:
                found.append(Removable(SUPERSEDED, _describe(kind, folder), (*_links_to(run, folder), folder)))
    if not busy and (leftovers := tuple(_leftovers(store, kept))):
        found.append(Removable(SUPERSEDED, "left by killed jobs", leftovers))
    for folder in (store / name for name in sorted(kept - sources) if name.startswith("arm-")):
        if (folder / MANIFEST).exists() and (checkpoints := ArmFolder(folder).checkpoints()):
            found.append(Removable(CHECKPOINTS, _describe("arm", folder), tuple(checkpoints.values())))
    for pool in sorted(store.glob("targets-*")):
        if pool.name not in kept:
            found.append(Removable(TARGETS, "of another teacher", (pool,)))
        elif parts := _unused_parts(pool, [names for names in runs if pool.name in names], kept):
            found.append(Removable(TARGETS, "of other rows or cache settings", parts))
    return found


def _describe(kind: str, folder: Path) -> str:
    if kind != "report" and not (folder / MANIFEST).exists():
        return f"unfinished {kind}"
    return f"arm {read_json(folder / MANIFEST)['arm']}" if kind == "arm" else kind


def _links_to(run: Run, folder: Path) -> list[Path]:
    return [link for link in run.output.glob("arms/*") if link.is_symlink() and link.resolve() == folder]


def _leftovers(store: Path, kept: Collection[str]) -> Iterator[Path]:
    yield from store.glob(f"{TEMPORARY_PREFIX}*")
    for name in kept:
        yield from (store / name).glob(f"{TEMPORARY_PREFIX}*")
        yield from (store / name).glob(f"*/{TEMPORARY_PREFIX}*")


def _unused_parts(pool: Path, readers: Sequence[Sequence[str]], kept: Collection[str]) -> tuple[Path, ...]:
    """None while a cache of this teacher is unfinished, since it may come to use any of them."""
    store = pool.parent
    if not all(is_finished(store / name) for names in readers for name in names if name.startswith("cache-")):
        return ()
    used = {part.name for name in kept for part in (store / name / PARTS).glob("*")}
    return tuple(part for part in sorted(pool.glob("[!.]*")) if part.name not in used)


def bytes_freed(items: Sequence[Removable]) -> list[int]:
    """Caches share files by hard links. Such a file counts where its last name goes, if that goes at all."""
    names_gone: Counter[int] = Counter()
    freed = []
    for item in items:
        freed.append(0)
        for path in item.paths:
            files = [path] if path.is_symlink() or not path.is_dir() else _files_in(path)
            for status in map(os.lstat, files):
                names_gone[status.st_ino] += 1
                freed[-1] += status.st_size * (names_gone[status.st_ino] == status.st_nlink)
    return freed


def _files_in(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def remove(item: Removable) -> None:
    for path in item.paths:
        if path.is_symlink() or not path.is_dir():
            path.unlink(missing_ok=True)
        else:
            discard(path)
