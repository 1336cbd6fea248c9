"""Finds the training rows that give away a held-out row.

A row leaks if it has a held-out row's tokens, its prompt or its `group_by` value, or if it begins with one. Each test
is a look-up of hashes, so memory holds some hundred bytes for each held-out row, and none of its tokens.

The account of every row that was read: none disappears unseen.

A map over all cores that keeps its order and holds little.

From sources to corpus entries: filters, bad rows, duplicates, ids, splits and weights.

What a row means is up to the function `convert`, so that each task can bring its own.
"""

import itertools
import json
import math
import multiprocessing
import os
import signal
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash

from kdhpc.data.corpus import EVAL, TRAIN, Corpus, Entry, note_lines
from kdhpc.data.layouts import Conversation
from kdhpc.data.packing import Tree
from kdhpc.data.readers import RawRow
from kdhpc.data.rows import BadRow, Dropped, Fields, as_name, column, matches, shown
from kdhpc.data.sources import files_of, passed_over, rows_of
from kdhpc.errors import KdhpcError
from kdhpc.files import key_of
from kdhpc.progress import Progress
from kdhpc.spec.sections import MESSAGE_FIELDS, DataSettings, Source
from kdhpc.stopping import Interrupted, stop_requested


class Beginnings:
    """A set of sequences, which tells whether one of them begins another sequence.

    The hash is the sum of a random weight for each position times the value there, so one cumulative sum gives the
    hashes of all of a sequence's beginnings.
    """

    def __init__(self) -> None:
        self._hashes: set[int] = set()
        self._ends: set[int] = set()
        self._sorted_ends: np.ndarray | None = None
        self._weights = np.empty(0, np.uint64)
        self._random = np.random.PCG64(0)

    def add(self, values: np.ndarray) -> None:
        if (missing := len(values) - len(self._weights)) > 0:
            self._weights = np.concatenate([self._weights, self._random.random_raw(missing)])
        if len(values):
            self._hashes.add(int(self._sums(values)[-1]))
            self._ends.add(len(values) - 1)
            self._sorted_ends = None

    def begin(self, values: np.ndarray) -> bool:
        if self._sorted_ends is None:
            self._sorted_ends = np.array(sorted(self._ends), np.int64)
        ends = self._sorted_ends[: np.searchsorted(self._sorted_ends, len(values))]
        return bool(len(ends)) and not self._hashes.isdisjoint(self._sums(values[: ends[-1] + 1])[ends].tolist())

    def _sums(self, values: np.ndarray) -> np.ndarray:
        return np.cumsum((values.astype(np.uint64) + np.uint64(1)) * self._weights[: len(values)])


class ComparedRow(NamedTuple):
    """What two rows are compared by."""

    tree: Tree
    prompts: list[str]  # the keys of its prompt: as messages, as tokens, or both
    group: str  # its `group_by` value
    text: str = ""  # of a plain text, whose last tokens change when more text follows


class HeldOut:
    def __init__(self, name: str, by_group: bool) -> None:
        """`name` says whose rows these are, in the reasons for dropping a row."""
        self._name, self._by_group = name, by_group
        self._trees: set[str] = set()
        self._prompts: set[str] = set()
        self._groups: set[str] = set()
        self._paths, self._texts = Beginnings(), Beginnings()

    @classmethod
    def of_corpus(cls, corpus: Corpus, group_by: str | None) -> "HeldOut":
        """The eval rows of the job's corpus, for an arm that has data of its own."""
        same_groups = bool(group_by) and group_by == corpus.manifest.get("settings", {}).get("group_by")
        held_out = cls("the job's eval split", same_groups)
        for row in np.flatnonzero(corpus.rows["split"] == EVAL).tolist():
            tree, messages = corpus.tree(row), corpus.messages(row)
            prompts = prompt_keys(tree, Conversation(messages) if messages else None)
            held_out.add(ComparedRow(tree, prompts, str(corpus.record(row).get("group"))))
        return held_out

    def add(self, row: ComparedRow) -> None:
        self._trees.add(tokens_key(row.tree.tokens))
        self._prompts.update(row.prompts)
        self._groups.add(row.group)
        self._paths.add(_longest_path(row.tree))
        self._texts.add(_utf8(row.text.strip()))

    def leak(self, row: ComparedRow) -> str | None:
        """Why `row` must not be trained on, if it must not."""
        if tokens_key(row.tree.tokens) in self._trees:
            return f"also in {self._name}"
        if not self._prompts.isdisjoint(row.prompts):
            return f"with a prompt that is in {self._name}"
        if self._by_group and row.group in self._groups:
            return f"with a group_by value that is in {self._name}"
        if self._paths.begin(_longest_path(row.tree)) or self._texts.begin(_utf8(row.text.lstrip())):
            return f"beginning with a row of {self._name}"
        return None


def prompt_keys(tree: Tree, conversation: Conversation | None) -> list[str]:
    """A conversation's prompt as messages, and then any row's as the tokens before its first target."""
    keys = []
    if conversation is not None:
        prompt = conversation.prompt
        keys.append(key_of([[message["role"], message["content"]] for message in prompt]))
        if any(message["role"] == "assistant" for message in prompt[1:]):
            return keys  # the first target is a greeting, and only the system text comes before that
    supervised = tree.kinds > 0
    length = int(supervised.argmax()) if supervised.any() else len(tree)
    return [*keys, tokens_key(tree.tokens[:length])] if length > 1 else keys


def tokens_key(tokens: np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(tokens.tobytes())


def _longest_path(tree: Tree) -> np.ndarray:
    if tree.depth[-1] == len(tree) - 1:
        return tree.tokens
    return tree.tokens[max((nodes for nodes, _ in tree.paths()), key=len)]


def _utf8(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)


LISTING = "dropped.jsonl"
BAD, FILTERED, CUT = "bad row", "filtered by where", "cut at max_tokens"
MOST_SHOWN = 12
# Rows can have any number of distinct keys, and each unread one makes a note.
MOST_NOTES, MOST_COUNTED, RARER = 30, 2000, "other, rarer columns or keys are not read"


class Unmatched(NamedTuple):
    """What a row has in place of what `where` asks for."""

    columns: list[str]
    values: dict[str, str]


class NoteCounts:
    """How many rows each note is about, and the first of those."""

    def __init__(self) -> None:
        self._on_text: Counter[str] = Counter()
        self._on_rows: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, place: str, on_rows: Sequence[str], on_text: Sequence[str] = ()) -> None:
        """`on_rows` come from reading a row, and `on_text` from rendering it. Neither crowds the other out."""
        if len(self._on_rows) >= MOST_COUNTED:
            on_rows = [note if note in self._on_rows else RARER for note in on_rows]
        for counts, notes in ((self._on_rows, on_rows), (self._on_text, on_text)):
            for note in dict.fromkeys(notes):
                counts[note] += 1
                self._first.setdefault(note, place)

    def statistics(self) -> dict[str, Any]:
        ranked = [(note, count) for note, count in self._on_rows.most_common() if note != RARER]
        notes = dict(self._on_text.most_common(MOST_NOTES) + ranked[:MOST_NOTES])
        if rarer := [count for _, count in ranked[MOST_NOTES:]]:
            notes[RARER] = max(*rarer, self._on_rows[RARER])  # a lower bound: rows are counted for each key apart
        return {"notes": notes, "first_noted": {note: self._first[note] for note in notes if note != RARER}}


class RowCounts:
    def __init__(self, listing: IO[str], bad_share: float) -> None:
        self._listing, self._bad_share = listing, bad_share
        self.read = self._kept = self._cut = self._repeated = self._trailing = 0
        self._dropped: Counter[str] = Counter()
        self.notes = NoteCounts()
        self.passed_over: list[str] = []
        self._first_bad: list[str] = []
        self._begin_source()

    def _begin_source(self) -> None:
        self._matched = 0
        self._columns: dict[str, None] | None = None
        self._values: dict[str, Counter[str]] = defaultdict(Counter)

    def count(self, unmatched: Unmatched | None) -> None:
        self.read += 1
        if unmatched is None:
            self._matched += 1
        elif not self._matched:
            self._columns = (self._columns or {}) | dict.fromkeys(unmatched.columns[:100])
            for name, value in unmatched.values.items():
                if value in self._values[name] or len(self._values[name]) < 1000:
                    self._values[name][value] += 1

    def keep(self, place: str, copies: int, cut: bool, trailing: bool) -> None:
        self._kept += 1
        self._repeated += copies - 1
        self._trailing += trailing
        if cut:
            self._cut += 1
            self._list(place, CUT)

    def drop(self, place: str, reason: str, cause: str = "") -> None:
        if reason == BAD and not self._bad_share:
            raise KdhpcError(f"{place}: {cause.rstrip('.')}. (`data.skip_bad_rows: 0.01` would skip up to 1% of rows.)")
        if reason == BAD and len(self._first_bad) < 5:
            self._first_bad.append(f"{place}: {cause}")
        self._dropped[reason] += 1
        self._list(place, reason, cause)

    def _list(self, place: str, reason: str, cause: str = "") -> None:
        self._listing.write(
            json.dumps({"source": place, "reason": reason} | ({"cause": cause} if cause else {})) + "\n"
        )

    def end_source(self, name: str, where: dict[str, Any]) -> None:
        if self._matched:
            return self._begin_source()
        if self._columns is None:
            raise KdhpcError(f"{name} holds no rows.")
        if absent := [column for column in where if column not in self._values]:
            raise KdhpcError(
                f"data.where: {name} has no column '{absent[0]}'. Its columns: {', '.join(self._columns)}."
            )
        lines = [f"data.where keeps no row of {name}. The values there, with their numbers of rows:"]
        for key, wanted in where.items():
            found = ", ".join(f"{value} ({count:,})" for value, count in self._values[key].most_common(MOST_SHOWN))
            lines.append(f"{key}: {found}; asked for: {shown(wanted)}")
        raise KdhpcError("\n  ".join(lines))

    def end(self) -> None:
        bad, wanted = self._dropped[BAD], self.read - self._dropped[FILTERED]
        if bad / wanted > self._bad_share:
            heading = f"{bad:,} of {wanted:,} rows are bad, and `data.skip_bad_rows` allows {self._bad_share:g}:"
            raise KdhpcError("\n  ".join([heading, *self._first_bad]))
        if not self._kept:
            heading = f"No row is left of {self.read:,}. Dropped: {self.reasons()}."
            raise KdhpcError("\n  ".join([heading, *note_lines(self.statistics())]))

    def reasons(self) -> str:
        return ", ".join(f"{count:,} {reason}" for reason, count in self._dropped.most_common())

    def statistics(self) -> dict[str, Any]:
        counts: dict[str, Any] = {"read": self.read, "kept": self._kept, "cut": self._cut, "repeated": self._repeated}
        counts |= {"trailing": self._trailing, "dropped": dict(self._dropped.most_common())}
        return counts | self.notes.statistics() | {"passed_over": list(dict.fromkeys(self.passed_over))}


TASKS_AHEAD = 4  # for each worker

_function: Callable[[Any], Any]


def ordered_map(
    function: Callable[[Any], Any], tasks: Iterable[Any], workers: int | None
) -> Generator[Any, None, None]:
    """Workers are forked, so `function` and what it holds are neither pickled nor loaded again."""
    tasks = iter(tasks)
    first = list(itertools.islice(tasks, workers or len(os.sched_getaffinity(0))))
    if len(first) < 2:
        yield from map(function, itertools.chain(first, tasks))
        return
    pool = ProcessPoolExecutor(len(first), multiprocessing.get_context("fork"), _start, (function, os.getpid()))
    pending: deque[Future] = deque()
    try:
        for task in itertools.chain(first, tasks):
            pending.append(pool.submit(_run, task))
            if len(pending) >= TASKS_AHEAD * len(first):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise KdhpcError("A worker process was killed, most likely for lack of memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(function: Callable[[Any], Any], parent: int) -> None:
    global _function
    _function = function

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the pool ends its workers by it, and stages catch it
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()


def _run(task: Any) -> Any:
    return _function(task)


TASK_CHARACTERS = 1 << 17


@dataclass(frozen=True)
class Converted:
    tree: Tree
    identity: str  # equal for exact duplicates; the id of a row that has none
    prompt: str  # the group, unless `group_by` names a column
    record: dict[str, Any] = field(default_factory=dict)  # added to the entry's record, over what it has
    notes: Sequence[str] = ()  # remarks, counted over the corpus
    cut: bool = False
    trailing: bool = False  # its last messages are followed by no target, and so are not in the tree
    other_prompts: Sequence[str] = ()  # more keys of its prompt, by which it is compared with held-out rows
    text: str = ""  # a plain text, where it is to be compared with held-out rows


Convert = Callable[[Fields], Converted]  # raises BadRow or Dropped; any other KdhpcError stops the stage


class RowResult(NamedTuple):
    place: str
    result: Converted | Unmatched | BadRow | Dropped | KdhpcError
    found: Sequence[str] = ()  # which of the named columns it has
    notes: Sequence[str] = ()  # on what reading it left out


def fraction(name: str) -> float:
    """A number in [0, 1) that depends on `name` alone."""
    return xxhash.xxh3_64_intdigest(name.encode(errors="surrogatepass")) / 2**64


def split_of(group: str, settings: DataSettings) -> int:
    return EVAL if settings.eval_path is None and fraction(group) < settings.eval_fraction else TRAIN


def where_of(source: Source, settings: DataSettings) -> dict[str, Any]:
    return settings.where if source.where is None else source.where


def named_columns(source: Source, settings: DataSettings) -> list[str]:
    """A row may lack these. If all rows do, the name is wrong, and a mask or the tools would go unread."""
    fields = settings.fields | source.fields
    return [*settings.keep, *(name for key, name in fields.items() if name and key not in MESSAGE_FIELDS)]


def process_row(raw: RawRow, source: Source, settings: DataSettings, convert: Convert) -> RowResult:
    """All that can be decided from one row alone."""
    where = where_of(source, settings)
    fields = None
    try:
        row = raw.parse()
        if not matches(row, where):
            values = {name: shown(value) for name in where if (value := column(row, name)) is not None}
            return RowResult(raw.place, Unmatched(list(row), values))
        fields = Fields.of(row, source, settings)
        group = fields.column(settings.group_by) if settings.group_by else ""
        if group is None:
            raise BadRow(f"`data.group_by` names '{settings.group_by}', and the row's columns are {', '.join(row)}")
        converted = convert(fields)
    except Dropped as reason:  # what is unread may be why
        return RowResult(raw.place, reason.with_traceback(None), notes=fields.notes() if fields else ())
    except KdhpcError as error:
        return RowResult(raw.place, error.with_traceback(None))
    id = fields["id"]
    record = {
        "id": converted.identity if id is None else as_name(id),
        "group": as_name(group) if settings.group_by else converted.prompt,
        "source": raw.place,
        "columns": {name: fields.column(name) for name in settings.keep},
    }
    found = [name for name in named_columns(source, settings) if fields.column(name) is not None]
    return RowResult(raw.place, replace(converted, record=record | converted.record), found, fields.notes())


class CorpusEntries:
    """Iterates over the entries of a corpus, the same ones for any number of workers. `eval_path` comes first."""

    def __init__(
        self, settings: DataSettings, convert: Convert, counts: RowCounts, workers: int | None, others: HeldOut | None
    ) -> None:
        """`others` are held-out rows of another corpus, which no training row may give away."""
        self._settings, self._convert, self._counts, self._workers = settings, convert, counts, workers
        self._own, self._others = HeldOut("eval_path", bool(settings.group_by)), others
        self.barred_groups: set[str] = set()  # of the eval split, which give away `others` and so must stay there
        self._splits: dict[str, int] = {}  # by identity
        self._ids: dict[str, int] = {}  # how often each was asked for
        self._named: set[str] = set()
        self._found: set[str] = set()

    def __iter__(self) -> Iterator[Entry]:
        held_out, sources = self._settings.eval_path or [], self._settings.path
        size = sum(file.stat().st_size for source in [*held_out, *sources] for file in files_of(source))
        progress = Progress(size // 1000, "kB")
        yield from self._entries(held_out, True, progress)
        yield from self._entries(sources, False, progress)
        self._counts.end()
        if absent := self._named - self._found:
            raise KdhpcError(f"No row has a value under '{min(absent)}', which `data.keep` or `data.fields` names.")

    def _entries(self, sources: list[Source], held_out: bool, progress: Progress) -> Iterator[Entry]:
        left = self._settings.limit or math.inf
        for source in sources:
            self._named.update(named_columns(source, self._settings))
            self._counts.passed_over += passed_over(source)
            with closing(self._outcomes(source, progress)) as outcomes:
                for outcome in outcomes:
                    yield from self._admit(outcome, source, held_out)
                    left -= not isinstance(outcome.result, Unmatched)
                    if not left:
                        break
            self._counts.end_source(source.path, where_of(source, self._settings))
            if not left:
                return

    def _outcomes(self, source: Source, progress: Progress) -> Generator[RowResult, None, None]:
        def work(task: tuple[list[RawRow], float]) -> tuple[list[RowResult], float]:
            return [process_row(raw, source, self._settings, self._convert) for raw in task[0]], task[1]

        with closing(ordered_map(work, _tasks(source, self._settings), self._workers)) as results:
            try:
                for outcomes, size in results:
                    if stop_requested():
                        raise Interrupted
                    yield from outcomes
                    if size:
                        progress.advance(size / 1000, f"{self._counts.read:,} rows")
            except KdhpcError:
                if stop_requested():  # the signal has reached the workers too
                    raise Interrupted from None
                raise

    def _admit(self, outcome: RowResult, source: Source, held_out: bool) -> Iterator[Entry]:
        place, result, found, notes = outcome
        self._counts.notes.add(place, notes, result.notes if isinstance(result, Converted) else ())
        self._found.update(found)
        self._counts.count(result if isinstance(result, Unmatched) else None)
        if isinstance(result, Unmatched):
            return self._counts.drop(place, FILTERED)
        if isinstance(result, Dropped):
            return self._counts.drop(place, str(result))
        if isinstance(result, BadRow):
            return self._counts.drop(place, BAD, str(result))
        if isinstance(result, KdhpcError):
            raise KdhpcError(f"{place}: {result}" if place else str(result))

        record = result.record
        split = EVAL if held_out else split_of(record["group"], self._settings)
        # The kept columns of a bare prompt may hold its answer.
        identity = result.identity if result.tree.kinds.any() else key_of(result.identity, repr(record["columns"]))
        if identity in self._splits:
            leaked = self._settings.eval_path and self._splits[identity] != split
            return self._counts.drop(place, "also in eval_path" if leaked else "duplicate")
        traits = ComparedRow(result.tree, [result.prompt, *result.other_prompts], record["group"], result.text)
        if held_out:
            self._own.add(traits)
        elif leak := self._leak(traits):
            if split == TRAIN:
                return self._counts.drop(place, leak)
            self.barred_groups.add(record["group"])
        self._splits[identity] = split
        weight = source.weight if split == TRAIN else 1
        copies = int(weight) + (fraction(f"weight {identity}") < weight % 1)
        if not copies:
            return self._counts.drop(place, "left out by its source's weight")
        self._counts.keep(place, copies, result.cut, result.trailing)
        for _ in range(copies):
            yield Entry(result.tree, split, record | {"id": self._unique(record["id"])})

    def _leak(self, traits: ComparedRow) -> str | None:
        leak = self._own.leak(traits) if self._settings.eval_path else None
        return leak or (self._others.leak(traits) if self._others else None)

    def _unique(self, id: str) -> str:
        unique = id
        while unique in self._ids:
            self._ids[id] += 1
            unique = f"{id}#{self._ids[id]}"
        self._ids[unique] = 1
        return unique


def _tasks(source: Source, settings: DataSettings) -> Iterator[tuple[list[RawRow], float]]:
    """Rows for one worker, and their bytes on disk. A file's error waits its turn, since `limit` may come first."""
    rows: list[RawRow] = []
    characters, size, position = 0, 0.0, 0.0
    try:
        for raw in rows_of(source, settings):
            rows.append(raw)
            characters, size, position = characters + raw.size + 256, size + raw.position - position, raw.position
            if characters >= TASK_CHARACTERS or isinstance(raw.value, BadRow):
                yield rows, size
                rows, characters, size = [], 0, 0
    except KdhpcError as error:
        rows.append(RawRow("", error, 0, 0))
    if rows:
        yield rows, size
