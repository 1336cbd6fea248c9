"""Writes a corpus folder's rows, for any task.

A sample of the corpus that some settings would give, in seconds, for estimates.
"""

import math
import random
from array import array
from pathlib import Path
from typing import Any

import numpy as np

from kdhpc.data.corpus import EVAL, ROW, TRAIN, Entry, note_lines, write_entries
from kdhpc.data.filtering import (
    LISTING,
    Convert,
    Converted,
    CorpusEntries,
    HeldOut,
    NoteCounts,
    RowCounts,
    Unmatched,
    fraction,
    process_row,
    split_of,
    where_of,
)
from kdhpc.data.readers import RawRow
from kdhpc.data.rows import BadRow
from kdhpc.data.sources import files_of, passed_over, rows_of
from kdhpc.errors import KdhpcError
from kdhpc.progress import log
from kdhpc.spec.sections import DataSettings, Source


def build_corpus(
    folder: Path, settings: DataSettings, convert: Convert, workers: int | None, held_out: HeldOut | None = None
) -> dict[str, Any]:
    """Writes all but the tokenizer and the manifest, and returns the statistics for the latter."""
    draws = array("d")

    def noted(entry: Entry) -> Entry:
        draws.append(fraction(entry.record["group"]))
        return entry

    with (folder / LISTING).open("w", encoding="utf-8") as listing:
        counts = RowCounts(listing, settings.skip_bad_rows)
        entries = CorpusEntries(settings, convert, counts, workers, held_out)
        write_entries(folder, map(noted, entries))
    rows = np.fromfile(folder / "rows.bin", ROW)
    if settings.eval_path:
        rows = rows[np.argsort(rows["split"], kind="stable")]
    elif settings.eval_fraction:
        barred = np.isin(draws, [fraction(group) for group in entries.barred_groups])
        _fill_both_splits(rows, np.array(draws), barred, settings.eval_fraction)
    if not (rows["split"] == TRAIN).any():
        cause = " The others are in the job's eval split." if entries.barred_groups else ""
        raise KdhpcError(f"No row is left to train on. Dropped: {counts.reasons() or 'none'}.{cause}")
    rows.tofile(folder / "rows.bin")

    statistics: dict[str, Any] = counts.statistics() | {
        "train": int((rows["split"] == TRAIN).sum()),
        "eval": int((rows["split"] == EVAL).sum()),
        "prompt_only": int((rows["targets"] == 0).sum()),
        "tokens": int(rows["nodes"].sum(dtype=np.int64)),
        "supervised_tokens": int(rows["targets"].sum(dtype=np.int64)),
    }
    log(
        "{train:,} train and {eval:,} eval conversations: {tokens:,} tokens, {supervised_tokens:,} supervised.".format(
            **statistics
        )
    )
    if statistics["dropped"] or statistics["cut"]:
        log(f"Cut: {statistics['cut']:,}. Dropped: {counts.reasons() or 'none'}. corpus/{LISTING} lists the rows.")
    for line in note_lines(statistics):
        log(line)
    return statistics


def _fill_both_splits(rows: np.ndarray, draws: np.ndarray, barred: np.ndarray, eval_fraction: float) -> None:
    """Chance can leave a split of a few groups empty. The group that came nearest to it then moves there.

    Rows that are `barred` never move to the train split.
    """
    counted = rows["targets"] > 0 if rows["targets"].any() else np.ones(len(rows), bool)
    if not (movable := counted & ~barred).any():
        return
    lowest, highest = draws[counted].min(), draws[movable].max()
    if lowest == draws[counted].max():
        rows["split"][draws == lowest] = TRAIN
        log("All conversations are in one group, so none is held out. Set `data.group_by` or `data.eval_path`.")
    elif highest < eval_fraction:
        rows["split"][draws == highest] = TRAIN
        log("No group fell into the train split, so one was moved there. More data may move it back.")
    elif lowest >= eval_fraction:
        rows["split"][draws == lowest] = EVAL
        log("No group fell into the eval split, so one was moved there. More data may move it back.")


SAMPLED_CHARACTERS = 100_000_000  # of each source


def sample_corpus(
    settings: DataSettings, convert: Convert, count: int, notes: list[str] | None = None
) -> tuple[list[Entry], int, Entry]:
    """About `count` entries, an estimate of how many the corpus will have, and the longest that was seen.

    Sentences on what is unread or left out in the sample are appended to `notes`.
    """
    noted, sampled = NoteCounts(), 0
    unread_files: list[str] = []
    chance = random.Random(0)
    drawn: list[tuple[float, list[Entry]]] = []  # for each source: its rows in the corpus, and a sample of them
    longest: list[Entry] = []
    left = settings.limit or math.inf
    for source in settings.path:
        where = where_of(source, settings)
        sample, largest, total = _scan(source, settings, count, chance, math.inf if where else left)
        outcomes = [process_row(raw, source, settings, convert) for raw in [*sample, *largest]]
        entries: list[Entry | None] = []
        for place, result, *_ in outcomes:
            if isinstance(result, KdhpcError) and not (isinstance(result, BadRow) and settings.skip_bad_rows):
                raise KdhpcError(f"{place}: {result}")
            entries.append(None)
            if isinstance(result, Converted):
                entries[-1] = Entry(result.tree, split_of(result.record["group"], settings), result.record)
        kept = [entry for entry in entries[: len(sample)] if entry]
        wanted = sum(not isinstance(outcome.result, Unmatched) for outcome in outcomes[: len(sample)])
        for place, result, _, on_row in outcomes[: len(sample)]:
            noted.add(place, on_row, result.notes if isinstance(result, Converted) else ())
        sampled, unread_files = sampled + wanted, unread_files + passed_over(source)
        taken = min(left, total * wanted / max(len(sample), 1))
        drawn.append((taken * len(kept) / max(wanted, 1) * source.weight, kept))
        longest += filter(None, entries)
        left -= taken
        if left < 1:
            break
    estimate = sum(rows for rows, _ in drawn)
    lines = note_lines(noted.statistics() | {"passed_over": unread_files}, sampled)
    if not estimate:
        raise KdhpcError(
            "\n  ".join(["No row of a sample of the data can be used. `kdhpc prepare` tells why.", *lines])
        )
    if notes is not None:
        notes += lines
    mixed = [entry for rows, kept in drawn for entry in kept[: math.ceil(count * rows / estimate)]]
    return mixed, math.ceil(estimate), max(longest, key=lambda entry: len(entry.tree))


def _scan(
    source: Source, settings: DataSettings, count: int, chance: random.Random, most: float
) -> tuple[list[RawRow], list[RawRow], float]:
    """A sample of the first rows, the largest few of those, and the number of rows that the files' size suggests."""
    sample: list[RawRow] = []
    largest: list[RawRow] = []
    rows, characters = 0, 0
    for raw in rows_of(source, settings):
        rows, characters = rows + 1, characters + max(raw.size, 2000)
        if len(sample) < count:
            sample.append(raw)
        elif (slot := chance.randrange(rows)) < count:
            sample[slot] = raw
        if len(largest) < 4 or raw.size > largest[-1].size:
            largest = sorted([*largest, raw], key=lambda row: -row.size)[:4]
        if rows >= most:
            break
        if characters > SAMPLED_CHARACTERS:
            return sample, largest, rows * sum(file.stat().st_size for file in files_of(source)) / raw.position
    return sample, largest, rows
