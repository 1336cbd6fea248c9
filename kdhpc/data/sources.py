"""Turns the sources that a job file names into local files, and those into rows.

A source is a file, a glob, a folder or a hub data set. `datasets` tells which files a hub split has, and they are
downloaded at one commit before any job is queued. Where a source holds the input and output files of OpenAI's or
Anthropic's batch API, each request is joined to its result by `custom_id`.
"""

import glob
import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

from kdhpc.data.logs import with_logs_joined
from kdhpc.data.readers import KINDS, RawRow, read_rows
from kdhpc.data.rows import (
    BadRow,
    as_name,
)
from kdhpc.errors import KdhpcError, did_you_mean
from kdhpc.files import key_of, read_json, write_json
from kdhpc.plugins import plugin_source
from kdhpc.spec.sections import MESSAGE_FIELDS, DataSettings, Source

BUILT_IN_TEMPLATES = {"chatml-tools": Path(__file__).with_name("chatml-tools.jinja")}
DATA_FILE = re.compile(r"\.((jsonl?|ndjson|traj|csv|tsv)(\.(gz|zst|zstd))?|parquet|arrow)$", re.IGNORECASE)
NO_ROWS = ("dataset_dict.json", "dataset_info.json", "dataset_infos.json")
MOST_NAMED = 10
HELD_OUT_SPLITS = {"test", "validation", "valid", "val", "dev", "eval"}

REQUEST_KEYS, RESULT_KEYS = {"body", "params"}, {"response", "result", "error"}


def rows_of(source: Source) -> Iterator[RawRow]:
    """The rows of all the source's files, with a log's lines joined, and a batch's results joined to its requests.

    Their positions count the bytes of the earlier files too.
    """
    may_be_log = not any(name for field, name in source.fields.items() if field not in MESSAGE_FIELDS)
    files = files_of(source)
    request_files, result_files = _batch_files(files)
    passed = 0
    with closing(_BatchResults(result_files)) if result_files else nullcontext() as results:
        for file in (file for file in files if file not in result_files):
            rows = read_rows(file)
            if results and file in request_files:
                rows = map(results.joined, rows)
            elif may_be_log:
                rows = with_logs_joined(rows)
            for place, value, size, position in rows:
                yield RawRow(place, value, size, passed + position)
            passed += file.stat().st_size
        if results:
            yield from (raw._replace(position=passed) for raw in results.unmatched())


def with_defaults(source: Source, settings: DataSettings) -> Source:
    """`source` with the settings of `data` that it does not override."""
    where = settings.where if source.where is None else source.where
    fields, convert = settings.fields | source.fields, source.convert or settings.convert
    return source.model_copy(update={"where": where, "fields": fields, "convert": convert})


def all_sources(settings: DataSettings) -> list[Source]:
    return [with_defaults(source, settings) for source in [*settings.path, *(settings.eval_path or [])]]


def source_files(settings: DataSettings) -> list[Path]:
    """Every file that `prepare` reads, in order."""
    files = [file for source in all_sources(settings) for file in files_of(source)]
    files += map(plugin_source, converters(settings))
    return [*files, template_file(settings.chat_template)] if settings.chat_template else files


def converters(settings: DataSettings) -> list[str]:
    """The user's functions that rows pass through."""
    return list(dict.fromkeys(source.convert for source in all_sources(settings) if source.convert))


def keyed_settings(settings: DataSettings) -> dict[str, Any]:
    """What names a corpus, with the contents of `source_files` and the tokenizer. It holds no file names."""
    keyed = settings.keyed("path", "eval_path", "chat_template")
    for name, sources in (("path", settings.path), ("eval_path", settings.eval_path or [])):
        keyed[name] = [[len(files_of(source)), source.weight, source.where, source.fields] for source in sources]
        if any(source.convert for source in sources):
            keyed[f"{name} convert"] = [source.convert for source in sources]
    return keyed


def template_file(name: str) -> Path:
    path = BUILT_IN_TEMPLATES.get(name) or Path(name).expanduser()
    if len(name) > 1000 or not path.is_file():
        known = ", ".join(BUILT_IN_TEMPLATES)
        raise KdhpcError(f"data.chat_template: '{name[:200]}' is neither a file nor a built-in template ({known}).")
    return path


# Local files


def files_of(source: Source) -> list[Path]:
    if source.files is not None:
        return [Path(file) for file in source.files]
    if _is_on_hub(source):
        return files_of(_download(source))
    if source.revision or source.subset:
        raise KdhpcError(f"{source.path} is a local path: `revision` and `subset` are for hub data sets.")
    files = list(dict.fromkeys(file for match in _matches(source) for file in _files_at(match, source.split)))
    if not files:
        raise KdhpcError(" ".join([f"{source.path} holds no data: kdhpc reads {KINDS} files.", *passed_over(source)]))
    return files


def bytes_of(source: Source) -> int:
    return sum(file.stat().st_size for file in files_of(source))


def _matches(source: Source) -> list[Path]:
    path = Path(source.path).expanduser()
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    if not matches:
        nearby = [entry.name for entry in path.parent.glob("*") if DATA_FILE.search(entry.name)][:50]
        hint = f" {did_you_mean(path.name, nearby)}" if nearby else ""
        raise KdhpcError(f"There is no data at {path.absolute()}.{hint}")
    return matches


def _files_at(path: Path, split: str | None) -> list[Path]:
    if not (path / "dataset_dict.json").is_file():
        return _of_split(path, _files_under(path), split)
    splits, split = read_json(path / "dataset_dict.json")["splits"], split or "train"
    if split not in splits:
        raise KdhpcError(f"{path} has no split '{split}'. {did_you_mean(split, splits)}")
    return _files_under(path / split)


def _files_under(path: Path) -> list[Path]:
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        return [path / file["filename"] for file in read_json(path / "state.json")["_data_files"]]
    if not path.is_dir():
        return [path]
    inside = sorted(entry for entry in path.iterdir() if not entry.name.startswith(".") and entry.name not in NO_ROWS)
    return [file for one in inside if one.is_dir() or DATA_FILE.search(one.name) for file in _files_under(one)]


def _of_split(path: Path, files: list[Path], split: str | None) -> list[Path]:
    """A folder's files by the split in their names, so that no test file is trained on unasked.

    The patterns of `datasets` would not do: they put `Test.jsonl` into `train`, and lose `train.jsonl` beside `test/`.
    """
    words = {file: set(re.split(r"[^a-z]+", str(file.relative_to(path)).lower())) for file in files}
    if split:
        chosen = [file for file in files if set(re.findall("[a-z]+", split.lower())) <= words[file]]
        if not chosen:
            raise KdhpcError(f"{path} has no files of a split '{split}'. Name them by a path or a glob.")
        return chosen
    held_out = [file for file in files if words[file] & HELD_OUT_SPLITS and "train" not in words[file]]
    if held_out and any("train" in found for found in words.values()):
        raise KdhpcError(
            f"{path} holds training files and also {held_out[0].relative_to(path)}. "
            f"Choose by `{{path: {path}, split: train}}`, or by a glob."
        )
    return files


def passed_over(source: Source) -> list[str]:
    """Sentences that name the files in the source's folders that are not read."""
    if source.files is not None or _is_on_hub(source):
        return []
    sentences = []
    for folder in filter(Path.is_dir, _matches(source)):
        if names := [str(file.relative_to(folder)) for file in _passed_over(folder)]:
            more = f" and {len(names) - MOST_NAMED:,} more" if len(names) > MOST_NAMED else ""
            sentences.append(
                f"In {folder}, these files are hidden or of no known kind, and are not read: "
                f"{', '.join(names[:MOST_NAMED])}{more}. Name one by its path to read it as JSON."
            )
    if len(sentences) > MOST_NAMED:
        sentences[MOST_NAMED:] = [f"{len(sentences) - MOST_NAMED:,} more folders of {source.path} have such files."]
    return sentences


def _passed_over(folder: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith("."):
            if DATA_FILE.search(entry.name):
                yield entry
        elif entry.is_dir():
            yield from _passed_over(entry)
        elif not DATA_FILE.search(entry.name):
            yield entry


# Hub data sets


def pin_sources(settings: DataSettings) -> DataSettings:
    """Downloads the hub data sets. The result names their commits and files, and so needs no network."""

    def pinned(sources: list[Source] | None) -> list[Source] | None:
        return sources and [_download(source) if _is_on_hub(source) else source for source in sources]

    return settings.model_copy(update={"path": pinned(settings.path), "eval_path": pinned(settings.eval_path)})


def _is_on_hub(source: Source) -> bool:
    named = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source.path) and not DATA_FILE.search(source.path)
    is_local = Path(source.path).exists() or (Path(source.path).parent.is_dir() and not source.revision)
    return source.files is None and bool(named) and not is_local


def _download(source: Source) -> Source:
    """`source` with its commit and its files. Without a network, those that its name last led to."""
    import huggingface_hub
    from huggingface_hub.constants import HF_HUB_CACHE

    name = key_of(source.path, source.subset, source.split, source.revision)
    record = Path(HF_HUB_CACHE) / "kdhpc-data-sets" / f"{name}.json"
    known = read_json(record) if record.is_file() else {}
    if not all(Path(file).is_file() for file in known.get("files", ())):
        known = {}
    try:
        commit = huggingface_hub.dataset_info(source.path, revision=source.revision, timeout=10).sha
        if commit != known.get("revision"):
            known = {"revision": commit, "files": _fetch(source, commit)}
            write_json(record, known)
    except KdhpcError:
        raise
    except Exception as error:  # two libraries and their HTTP client, with no common base class
        if not known:
            message = f"'{source.path}' is no local path, and cannot be fetched as a hub data set: {error}"
            raise KdhpcError(message) from None
    return source.model_copy(update=known)


def _fetch(source: Source, commit: str | None) -> list[str]:
    import datasets
    import huggingface_hub

    splits = datasets.load_dataset_builder(source.path, source.subset, revision=commit).config.data_files
    split = source.split or "train"
    if split not in splits:
        raise KdhpcError(f"{source.path} has no split '{split}'. {did_you_mean(split, map(str, splits))}")
    names = [url.partition(f"@{commit}/")[2] for url in splits[split]]
    if unread := [name for name in names if not DATA_FILE.search(name)]:
        raise KdhpcError(f"{source.path} holds '{unread[0]}', and kdhpc reads {KINDS} files.")
    return [huggingface_hub.hf_hub_download(source.path, name, repo_type="dataset", revision=commit) for name in names]


# Batch files


def _batch_files(files: list[Path]) -> tuple[list[Path], list[Path]]:
    """The files of requests and those of results, if there are both."""
    requests: list[Path] = []
    results: list[Path] = []
    for file in files:
        if len(files) == 1 or ".jsonl" not in file.name.lower():
            continue
        columns = _first_columns(file)
        if "custom_id" in columns and bool(columns & REQUEST_KEYS) != bool(columns & RESULT_KEYS):
            (requests if columns & REQUEST_KEYS else results).append(file)
    return (requests, results) if requests and results else ([], [])


def _first_columns(file: Path) -> set[str]:
    try:
        raw = next(read_rows(file), None)
    except KdhpcError:  # reported when the file's turn comes
        return set()
    return set(raw.parse_or_empty() if raw else ())


class _BatchResults:
    """Results come in any order, so they wait in a temporary file for their requests."""

    def __init__(self, files: list[Path]) -> None:
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._waiting: dict[str, tuple[int, str]] = {}  # by id: its offset in the spool, and its place
        self._asked: dict[str, str] = {}
        self._bad: list[RawRow] = []
        for raw in (raw for file in files for raw in read_rows(file)):
            try:
                row = raw.parse()
            except BadRow as error:
                self._bad.append(RawRow(raw.place, error, 0, 0))
                continue
            id = as_name(row.get("custom_id"))
            if id in self._waiting:
                raise _used_twice(id, self._waiting[id][1], raw.place)
            self._waiting[id] = self._spool.tell(), raw.place
            self._spool.write(json.dumps(row).encode() + b"\n")

    def joined(self, request: RawRow) -> RawRow:
        try:
            row = request.parse()
        except BadRow:
            return request
        id = as_name(row.get("custom_id"))
        if id in self._asked:
            raise _used_twice(id, self._asked[id], request.place)
        self._asked[id] = request.place
        if id not in self._waiting:
            return request._replace(value=row | {"error": "no result"})
        self._spool.seek(self._waiting.pop(id)[0])
        line = self._spool.readline()
        return request._replace(value=row | json.loads(line), size=request.size + len(line))

    def unmatched(self) -> Iterator[RawRow]:
        yield from self._bad
        for id, (_, place) in self._waiting.items():
            yield RawRow(place, BadRow(f"no request has the `custom_id` '{id[:80]}'"), 0, 0)

    def close(self) -> None:
        self._spool.close()


def _used_twice(id: str, first: str, second: str) -> KdhpcError:
    return KdhpcError(
        f"{first} and {second} have the same `custom_id`, '{id[:80]}'. Make each batch a source of its own."
    )
