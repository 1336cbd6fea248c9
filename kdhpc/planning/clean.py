"""What an output folder holds that no run needs any more. Only what kdhpc can show to be its own is offered.

The stages that may be at work in an output folder, under any settings.
"""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kdhpc.cache.format import PARTS, is_finished
from kdhpc.errors import KdhpcError
from kdhpc.files import KEY, MANIFEST, TEMPORARY_PREFIX, discard, read_json
from kdhpc.pipeline.links import REPORTS, STORED, stored_name, target_of
from kdhpc.pipeline.results import Record, read_records
from kdhpc.pipeline.run import Run
from kdhpc.training.arm import CARD, LOGS, ArmFolder, is_written_by_kdhpc

SUPERSEDED, CHECKPOINTS, TARGETS, ORPHANS, KEPT = "superseded", "checkpoints", "targets", "orphans", "kept"
REHEARSAL = "rehearsal"  # its folder, under the output
TEMPORARY = re.compile(rf"{re.escape(TEMPORARY_PREFIX)}[0-9a-f]{{12}}-.+")
PART = re.compile(rf"({KEY}(-[0-9a-f]{{8}})?|head)\.safetensors")
# What kdhpc writes into an arm's folder.
IN_AN_ARM = re.compile(
    rf"model|best|candidates|checkpoints|set-aside|transcripts|tensorboard|wandb|{MANIFEST}|{'|'.join(LOGS)}"
    rf"|left_out\.jsonl|dropped\.jsonl|([\w-]+-)?budget\.json|lease-\d+\.json|{TEMPORARY.pattern}"
)


@dataclass(frozen=True)
class Removable:
    group: str
    what: str
    paths: tuple[Path, ...]


def _results(store: Path, runs: Sequence[Record]) -> list[list[str]]:
    """What one job file keeps: all of its last run and, back to the last run that finished, the newest results.

    Version 0.1.0 recorded no arms and no time, and a copy changes files' times. So any of its runs may be the last.
    """
    dated = [record for record in runs if record.arms]
    kept, trained = [record.uses for record in dated[-1:]], set[str]()
    for record in reversed(dated):
        made = [name for name in record.uses if name.startswith(("arm-", "scores-", "report-"))]
        finished = {name for name, folder in record.arms.items() if (store / folder / MANIFEST).exists()}
        is_scored = all((store / name).exists() for name in made if name.startswith("scores-"))
        if is_scored and len(finished) == len(record.arms):
            return [*kept, made]
        if finished - trained:
            kept.append(made)
        trained |= finished
    return kept + [record.uses for record in runs if not record.arms]


def _in_use(run: Run, records: Sequence[Record], busy: Collection[str]) -> list[list[str]]:
    """What each uses: this job, and the runs that are queued or running."""
    at_work = [record for record in records if not set(busy).isdisjoint(record.keys)]
    explained = {key for record in at_work for key in record.keys} | {stage.key() for stage in run.stages()}
    if not explained.issuperset(busy):
        raise KdhpcError(f"A job with unknown settings is at work in {run.output}. Clean when it has ended.")
    return [run.uses(), *(record.uses for record in at_work)]


def _with_targets(store: Path, names: Iterable[str]) -> set[str]:
    """With the folders that an upgrade has given these names to."""
    found = set()
    for name in names:
        while name not in found:
            found.add(name)
            if (store / name).is_symlink():
                name = os.readlink(store / name)
    return found


def _with_earlier_arms(store: Path, names: set[str]) -> set[str]:
    """An unfinished arm with `more_steps` goes on from the checkpoints of the same arm with fewer."""
    stems = [name.partition("+")[0] for name in names if "+" in name and not (store / name / MANIFEST).exists()]
    return _with_targets(store, (folder.name for stem in stems for folder in store.glob(f"{stem}*")))


def removables(run: Run, busy: Collection[str]) -> list[Removable]:
    """`busy` holds the keys of the stages that are queued or running."""
    store, records = run.store, read_records(run.output)
    by_job_file: dict[Path, list[Record]] = {}
    for record in records:
        if record.is_run:
            by_job_file.setdefault(record.job_file, []).append(record)
    runs = _in_use(run, records, busy)
    orphaned: list[list[str]] = []
    for job_file, own in by_job_file.items():
        (runs if job_file.exists() else orphaned).extend(_results(store, own))
    kept = _with_targets(store, (name for names in runs for name in names))
    orphans = _with_targets(store, (name for names in orphaned for name in names)) - kept
    sources = _with_earlier_arms(store, kept)
    recorded = _with_targets(store, (name for record in records for name in record.uses))
    of_a_run = _with_targets(store, (name for record in records if record.is_run for name in record.uses))
    ours = [folder for folder in sorted(store.glob("*")) if _is_ours(folder, recorded)]

    found = []
    for folder in ours:
        kind, name = folder.name.partition("-")[0], folder.name
        if kind == "targets" or name in kept | sources:
            continue
        if kind == "arm" and (foreign := _foreign_files(ArmFolder(folder))):
            found.append(Removable(KEPT, _describe(kind, folder), tuple(foreign)))
            continue
        # No record says whose an arm is that was trained under srun before such runs left one.
        group = ORPHANS if name in orphans or (kind == "arm" and name not in of_a_run) else SUPERSEDED
        found.append(Removable(group, _describe(kind, folder), (*_links_to(run, folder), folder)))
    if not busy and (leftovers := tuple(_leftovers(store, kept))):
        found.append(Removable(SUPERSEDED, "left by killed jobs", leftovers))
    for folder in ours:
        if folder.name in kept - sources and not folder.is_symlink() and _is_sound_arm(run, folder):
            arm = ArmFolder(folder)
            set_aside = () if _foreign_files_set_aside(arm) else folder.glob(arm.set_aside.name)
            if paths := (*arm.checkpoints().values(), *set_aside):
                found.append(Removable(CHECKPOINTS, _describe("arm", folder), paths))
    for pool in ours:
        if pool.name.startswith("targets-") and pool.name not in kept | orphans:
            found.append(Removable(TARGETS, "of another teacher", (pool,)))
        elif pool.name.startswith("targets-") and not pool.is_symlink():
            readers = [names for names in runs + orphaned if pool.name in _with_targets(store, names)]
            if parts := _unused_parts(pool, readers, kept | orphans):
                found.append(Removable(TARGETS, "of other rows or cache settings", parts))
    return found


def _is_ours(folder: Path, recorded: Collection[str]) -> bool:
    """It is named by a key, and either a run's record lists it or its manifest says that kdhpc wrote it."""
    if not STORED.fullmatch(folder.name):
        return False
    if folder.is_symlink():
        return bool(STORED.fullmatch(os.readlink(folder)))
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if read_json(folder / MANIFEST)["format"] == f"kdhpc {folder.name.partition('-')[0]}":
            return True
    return folder.name in recorded


def _is_sound_arm(run: Run, folder: Path) -> bool:
    """A damaged arm is saved again from its checkpoints."""
    return folder.name.startswith("arm-") and not run.integrity.arm_fault(ArmFolder(folder))


def _foreign_files(arm: ArmFolder) -> list[Path]:
    """What a user has put into an arm's folder, such as a converted model."""
    try:
        listed = arm.read_manifest().get("files")
    except KdhpcError:
        listed = None
    found = [entry for entry in sorted(arm.path.glob("*")) if not IN_AN_ARM.fullmatch(entry.name)]
    for file in sorted([*_files_in(arm.model), *_files_in(arm.best)]):
        is_listed = str(file.relative_to(arm.path)) in listed if listed else is_written_by_kdhpc(file)
        if not is_listed and file.name != CARD:
            found.append(file)
    return found + _foreign_files_set_aside(arm)


def _foreign_files_set_aside(arm: ArmFolder) -> list[Path]:
    """A repair moves them there with the model that they lie in."""
    return [file for file in sorted(_files_in(arm.set_aside)) if not is_written_by_kdhpc(file)]


def _describe(kind: str, folder: Path) -> str:
    if folder.is_symlink():
        return f"second name of {os.readlink(folder)}"
    if kind != "report" and not (folder / MANIFEST).exists():
        return f"unfinished {kind}"
    try:
        return f"arm {read_json(folder / MANIFEST)['arm']}" if kind == "arm" else kind
    except (ValueError, KeyError):
        return "arm with a damaged manifest"


def _links_to(run: Run, folder: Path) -> list[Path]:
    targets = {link: target_of(link) for link in run.output.glob("arms/*")}
    return [link for link, target in targets.items() if target and stored_name(run.store, target) == folder.name]


def _leftovers(store: Path, kept: Collection[str]) -> Iterator[Path]:
    folders = [store / name for name in sorted(kept) if STORED.fullmatch(name) and not (store / name).is_symlink()]
    found = [*store.glob(".*"), *(path for folder in folders for path in [*folder.glob(".*"), *folder.glob("*/.*")])]
    return (path for path in found if TEMPORARY.fullmatch(path.name))


def rehearsal_paths(folder: Path) -> tuple[Path, ...]:
    """What `--rehearse` wrote into its folder, which is known by the tiny models and by the records of its runs."""
    models = [model for model in folder.glob("models/*") if re.fullmatch(f"model-{KEY}", model.name)]
    if not models:
        return ()
    written = ("models", "job.yaml", "store", "logs", "slurm", "arms", "corpus", "cache", *REPORTS)
    entries = sorted(folder.iterdir())
    if all(entry.name in written for entry in entries) and len(models) == len(os.listdir(folder / "models")):
        return (folder,)
    return (*models, *(folder.glob("store") if read_records(folder) else ()))


def _unused_parts(pool: Path, readers: Sequence[Sequence[str]], kept: Collection[str]) -> tuple[Path, ...]:
    """None while a cache of this teacher is unfinished, since it may come to use any of them."""
    store = pool.parent
    if not all(is_finished(store / name) for names in readers for name in names if name.startswith("cache-")):
        return ()
    used = {part.name for name in kept for part in (store / name / PARTS).glob("*")}
    return tuple(part for part in sorted(pool.iterdir()) if PART.fullmatch(part.name) and part.name not in used)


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
