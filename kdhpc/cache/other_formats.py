"""Imports caches from other tools' formats, and exports to them.

There are two: folders of top-k `.npz` files, one for each trajectory, and version 2 of DeepSpec's target cache, which
holds chosen layers and the last hidden state at every token. Both directions stream, in the memory of one part, and
the destination appears whole or not at all.
"""

import math
import re
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from kdhpc.cache import format as cache
from kdhpc.cache.format import LAST, layer_name
from kdhpc.cache.part import BFLOAT16, DIGEST, SUFFIX, Arrays, Part, write_part
from kdhpc.cache.reader import CacheDataset, open_cache
from kdhpc.cache.top_k import as_array, as_tensor, ragged, top_k_of_gaps, top_k_of_states, write_head
from kdhpc.data.corpus import EVAL, ROW, TRAIN, Entry, write_entries, write_manifest
from kdhpc.data.packing import Tree
from kdhpc.errors import KdhpcError
from kdhpc.files import MANIFEST, key_of, new_folder, read_json, write_json
from kdhpc.model.head import Head
from kdhpc.model.sizes import model_sizes
from kdhpc.progress import Progress, log
from kdhpc.spec.sections import Contents, TeacherSettings

PART_BYTES = 1 << 28  # of an imported part, which is held in memory

DIALECTS = ("logprobs", "logits")
NPZ_REQUIRED, NPZ_SCALARS = ("values", "indices", "input_ids"), ("prompt_boundary", "format")

DEEPSPEC_INDEX = "samples.idx"
DEEPSPEC_RECORD = np.dtype([("id", "<u8"), ("shard", "<u4"), ("length", "<u4"), ("offsets", "<u8", 5)])
DEEPSPEC_MANIFEST = {
    "version": 2,
    "hidden_dtype": "bfloat16",
    "token_dtype": "int32",
    "mask_dtype": "uint8",
    "index_record_size": DEEPSPEC_RECORD.itemsize,
}
SHARD_BYTES = 1 << 34


@dataclass(frozen=True)
class NamedTeacher:
    """The model that wrote another tool's files. They do not carry its tokenizer or its head."""

    name: str
    folder: Path
    revision: str | None = None
    trust_remote_code: bool = False

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)


def import_cache(
    source: Path, destination: Path, teacher: NamedTeacher | None = None, eval_fraction: float = 0.05
) -> None:
    _require_new(destination)
    if (source / DEEPSPEC_INDEX).exists():
        write_imported(DeepSpecImporter(source, teacher), "deepspec", destination, eval_fraction)
    elif npz_files(source):
        write_imported(NpzImporter(source, teacher), "npz", destination, eval_fraction)
    else:
        raise KdhpcError(f"{source} is not a folder of .npz files, nor one with DeepSpec's {DEEPSPEC_INDEX}.")


def export_cache(
    source: Path,
    destination: Path,
    kind: str,
    split: str | None = None,
    dialect: str | None = None,
    model: str | None = None,
) -> int:
    """Returns the number of samples, which is one for each path."""
    dataset = open_cache(source, split, hidden=kind == "deepspec")
    _require_new(destination)
    with new_folder(destination) as folder:
        if kind == "deepspec":
            export_deepspec(dataset, folder, model)
        else:
            export_npz(dataset, folder, dialect)
    return len(dataset)


def _require_new(destination: Path) -> None:
    # The finished folder takes the destination's place by a rename.
    if destination.resolve() == Path.cwd():
        raise KdhpcError(
            f"'{destination}' is the working directory. Name a new folder, such as {destination / 'cache'}."
        )
    if destination.is_symlink() or destination.is_mount():
        raise KdhpcError(
            f"{destination} is a link or a mount point. Name a new folder, such as {destination / 'cache'}."
        )
    if blocking := next((path for path in destination.parents if path.exists() and not path.is_dir()), None):
        raise KdhpcError(f"{destination} cannot be made, because {blocking} is a file.")
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise KdhpcError(f"{destination} exists, and nothing is overwritten. Name a new folder.")


class Imported(NamedTuple):
    tree: Tree  # one path
    record: dict[str, Any]
    arrays: Arrays
    contents: Contents


class Importer(ABC):
    """Reads another tool's files. A subclass gives their samples, and fills in what it learns of them."""

    def __init__(self, folder: Path, teacher: NamedTeacher | None) -> None:
        self.folder, self.teacher, self.count = folder, teacher, 0
        self.model = teacher.name if teacher else None
        self.head: Head | None = None
        self.facts: dict[str, Any] = {}  # for the manifest
        self.dropped: Counter[str] = Counter()  # samples, by reason
        self.notes: Counter[str] = Counter()  # samples that were kept, by what was odd

    @abstractmethod
    def samples(self) -> Iterator[Imported]: ...

    def tree_of(self, tokens: np.ndarray, mask: np.ndarray, where: str) -> Tree | None:
        """A sample without targets gives None, and is counted and logged."""
        limit = self.vocabulary or 1 << 31
        if len(tokens) and not 0 <= int(tokens.min()) <= int(tokens.max()) < limit:
            raise KdhpcError(f"{where} has token ids outside 0 to {limit - 1}. Is it damaged, or another teacher's?")
        if not mask[1:].any():
            self.dropped["with no supervised token"] += 1
            log(f"{where} has no supervised token, and is left out.")
            return None
        return Tree.from_paths([(tokens.astype(np.int32), mask.astype(np.uint8))])

    @cached_property
    def vocabulary(self) -> int | None:
        return len(self.teacher.tokenizer) if self.teacher else None


def write_imported(source: Importer, kind: str, destination: Path, eval_fraction: float) -> None:
    with new_folder(destination) as folder, torch.no_grad():
        corpus, parts = folder / cache.CORPUS, _ImportedParts(folder / cache.PARTS)
        corpus.mkdir()
        write_entries(corpus, parts.take(source.samples(), Progress(source.count, "samples")))
        if not parts.index:
            raise KdhpcError(f"{source.folder} has no sample with a supervised token.")
        kept, held_out = len(parts.index), _hold_out(corpus, np.array(parts.prompts, np.uint64), eval_fraction)
        counts = {"read": source.count, "kept": kept, "train": kept - held_out, "eval": held_out}
        counts |= {"cut": 0, "repeated": 0, "prompt_only": 0}
        if source.teacher:
            source.teacher.tokenizer.save_pretrained(corpus / "tokenizer")
        write_manifest(
            corpus,
            vocabulary_size=source.vocabulary or parts.largest_id + 1,
            stop_tokens=[],
            template=None,
            template_args={},
            settings={"eval_fraction": eval_fraction},
            statistics=counts | {"dropped": source.dropped, "notes": source.notes},
        )
        written = parts.written
        contents = max((Contents.model_validate(part.facts["contents"]) for part in written), key=attrgetter("top_k"))
        if source.head is not None:
            write_head(folder / cache.PARTS / cache.HEAD, source.head)
            written.append(Part(folder / cache.PARTS / cache.HEAD))
        origin = {
            "model": source.model,
            "revision": source.teacher.revision if source.teacher else None,
            "imported": kind,
            "targets": key_of([part.checksum for part in written]),
        }
        cache.write_cache_manifest(
            folder, np.array(parts.index, cache.INDEX), written, contents, origin, **source.facts
        )
    for reason, count in source.dropped.items():
        log(f"Dropped: {count:,} {reason}.")
    for note, count in source.notes.items():
        log(f"In {count:,} of {source.count:,} samples, {note}.")


class _ImportedParts:
    """Writes the samples' arrays while their tokens go on to the corpus."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.largest_id = folder, 0
        self.written: list[Part] = []
        self.index: list[tuple[int, int]] = []
        self.prompts: list[int] = []

    def take(self, samples: Iterable[Imported], progress: Progress) -> Iterator[Entry]:
        held: list[Imported] = []
        size = 0
        for sample in samples:
            tree = sample.tree
            prompt = tree.tokens[: sample.record.get("prompt_boundary", tree.targets[0])]
            self.prompts.append(xxhash.xxh3_64_intdigest((prompt if len(prompt) > 1 else tree.tokens).tobytes()))
            self.largest_id = int(max(self.largest_id, tree.tokens.max(), sample.arrays.get("ids", tree.tokens).max()))
            self.index.append((len(self.written), len(held)))
            yield Entry(tree, TRAIN, sample.record | {"group": f"{self.prompts[-1]:016x}", "columns": {}})
            held.append(sample)
            size += sum(array.nbytes for array in sample.arrays.values())
            if size >= PART_BYTES:
                self._write(held)
                held, size = [], 0
            progress.advance()
        if held:
            self._write(held)

    def _write(self, samples: list[Imported]) -> None:
        # Samples differ in how wide their ids and counts need to be.
        types = {name: np.result_type(*{s.arrays[name].dtype for s in samples}) for name in samples[0].arrays}
        arrays = [{name: s.arrays[name].astype(dtype, copy=False) for name, dtype in types.items()} for s in samples]
        digests = np.array([sample.tree.digest().hex() for sample in samples], DIGEST)
        contents = max((sample.contents for sample in samples), key=attrgetter("top_k"))
        path = self.folder / f"{len(self.written):06d}{SUFFIX}"
        write_part(path, digests, arrays, {"contents": contents.model_dump(mode="json")})
        self.written.append(Part(path))


def _hold_out(corpus: Path, prompts: np.ndarray, fraction: float) -> int:
    """How many go to eval. Samples with one prompt stay together, unless all have the same one."""
    rows = np.memmap(corpus / "rows.bin", ROW, "r+")
    groups, numbers = np.unique(prompts if (prompts != prompts[0]).any() else rows["digest"], return_inverse=True)
    rows["split"][numbers < min(math.ceil(fraction * len(groups)), len(groups) - 1)] = EVAL
    rows.flush()
    return int((rows["split"] == EVAL).sum())


class NpzImporter(Importer):
    """In the dialect `logits`, row t holds logits for token t + 1. In `logprobs`, it describes token t."""

    def __init__(self, folder: Path, teacher: NamedTeacher | None) -> None:
        super().__init__(folder, teacher)
        self.files = npz_files(self.folder)
        self.count = len(self.files)

    def samples(self) -> Iterator[Imported]:
        for path in self.files:
            stored = _load_npz(path)
            dialect = str(stored["format"].astype(str).item()) if "format" in stored else "logprobs"
            if dialect not in DIALECTS:
                raise KdhpcError(f"{path} has the format '{dialect}'. Known: {', '.join(DIALECTS)}.")
            if self.facts.setdefault("normalised", dialect == "logprobs") != (dialect == "logprobs"):
                raise KdhpcError(f"{path} holds {dialect}, unlike {self.files[0].name}. Import each dialect by itself.")
            if sample := self._sample(path, stored, dialect):
                yield sample

    def _sample(self, path: Path, stored: dict[str, np.ndarray], dialect: str) -> Imported | None:
        tokens, values, ids = stored["input_ids"].reshape(-1), stored["values"], stored["indices"]
        mask = np.ones(len(tokens), bool)
        if "loss_mask" in stored:
            given = stored["loss_mask"].reshape(-1)[: len(tokens)]
            mask[: len(given)], mask[len(given) :] = given != 0, False
        mask[:1] = False
        targets = np.flatnonzero(mask)
        rows = targets - (dialect == "logits")
        values, ids = values[rows].astype(np.float32), ids[rows].astype(np.int64)
        if np.isnan(values).any() or np.isposinf(values).any():
            raise KdhpcError(f"{path} has values that are not finite.")
        # Unused slots are zeros, but a first slot of zeros may be a real token 0 with the value 0.
        used = ((values != 0) | (ids != 0)) & (ids >= 0) & np.isfinite(values)
        used[:, 0] |= (values[:, 0] == 0) & (ids[:, 0] == 0) & (used.any(1) | (tokens[targets] == 0))
        used &= ids < (self.vocabulary or 1 << 31)  # the head's padding belongs to the remaining mass
        known = used.any(1)
        if not known.all():
            self.notes["tokens whose row is empty are not supervised"] += 1
            mask[targets[~known]] = False
        if (tree := self.tree_of(tokens, mask, str(path))) is None:
            return None

        contents = Contents(top_k=values.shape[1], min_p=0)
        arrays = _top_k_of_values(np.where(used, values, -np.inf)[known], ids[known], contents, dialect, path)
        record: dict[str, object] = {"id": path.stem, "source": str(path)}
        if "prompt_boundary" in stored:
            record["prompt_boundary"] = int(np.clip(stored["prompt_boundary"].item(), 0, len(tokens)))
        return Imported(tree, record, arrays, contents)


def npz_files(folder: Path) -> list[Path]:
    def number_order(path: Path) -> list[int | str]:
        return [int(word) if word.isdecimal() else word for word in re.split(r"(\d+)", path.name)]

    return sorted(folder.glob("[!.]*.npz"), key=number_order)


def _load_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as file:
            stored = {key: file[key] for key in (*NPZ_REQUIRED, "loss_mask", *NPZ_SCALARS) if key in file}
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise KdhpcError(f"{path} is damaged, or holds pickled objects, which are never loaded: {error}") from None
    if absent := [key for key in NPZ_REQUIRED if key not in stored]:
        raise KdhpcError(f"{path} is not a top-k file: it has no '{absent[0]}'.")
    shapes = {key: array.shape for key, array in stored.items()}
    length, single = stored["input_ids"].size, all(stored[key].size == 1 for key in NPZ_SCALARS if key in stored)
    width = stored["values"].shape[-1] if stored["values"].ndim else 0
    ints = all(stored[key].dtype.kind in "iu" for key in ("indices", "input_ids"))
    if not (single and ints and shapes["values"] == shapes["indices"] == (length, width) and 0 < width < 1 << 15):
        raise KdhpcError(f"{path} should have `values` and integer `indices` of [tokens, K]. Its shapes are {shapes}.")
    return stored


def _top_k_of_values(values: np.ndarray, ids: np.ndarray, contents: Contents, dialect: str, path: Path) -> Arrays:
    # vLLM puts the token that was there first, and lists it again where it is among the likeliest.
    values[:, 1:][(ids[:, 1:] == ids[:, :1]) & np.isfinite(values[:, :1])] = -np.inf
    ordered, order = torch.from_numpy(values).sort(descending=True, stable=True)
    peaks = ordered[:, :1]
    rests = torch.full_like(peaks, -torch.inf)
    if dialect == "logprobs":
        mass = ordered.double().exp().sum(1, keepdim=True)
        if mass.max() > 1.05:
            raise KdhpcError(
                f"{path} holds no log-probabilities: a row sums to {mass.max():.3g}. Is its format 'logits'?"
            )
        # Rounded probabilities may sum to more than 1. The least then gives the order of the remaining mass.
        least = ordered.nan_to_num(neginf=0).amin(1, keepdim=True).clamp(max=-10)
        rests = torch.where(mass < 1, (1 - mass).log().float(), least) - peaks
    dense = top_k_of_gaps(torch.from_numpy(ids).gather(1, order), ordered - peaks, rests, contents)
    return ragged({name: tensor.numpy() for name, tensor in dense.items()}, slice(None), int(ids.max()) + 1)


def export_npz(dataset: CacheDataset, folder: Path, dialect: str | None) -> None:
    cache = dataset.cache
    cache.require_temperature(1.0)
    dialect = dialect or ("logprobs" if cache.normalised else "logits")
    if dialect == "logprobs" and not cache.normalised:
        raise KdhpcError(f"The cache in {cache.folder} has no normaliser. Export it with --dialect logits.")
    progress = Progress(len(dataset), "samples")
    for number, sample in enumerate(dataset):
        shape, width = (len(sample.input_ids), cache.contents.top_k), sample.top_ids.shape[1]
        values, indices = np.zeros(shape, np.float16), np.zeros(shape, np.int32)
        rows = np.flatnonzero(sample.loss_mask) - (dialect == "logits")
        values[rows, :width] = sample.top_logprobs.nan_to_num(neginf=0)  # log-probabilities are logits too
        indices[rows, :width] = sample.top_ids
        np.savez_compressed(
            folder / f"trajectory_{number:06d}.npz",
            values=values,
            indices=indices,
            input_ids=sample.input_ids.int().numpy()[None],
            loss_mask=sample.loss_mask.numpy().astype(np.uint8),
            prompt_boundary=np.array([sample.prompt_end], np.int32),
            format=np.array([dialect]),
        )
        progress.advance()


class DeepSpecImporter(Importer):
    """With a teacher's head, the last states also give sparse targets."""

    def __init__(self, folder: Path, teacher: NamedTeacher | None) -> None:
        super().__init__(folder, teacher)
        path = self.folder / MANIFEST
        try:
            manifest = read_json(path)
            for key, value in DEEPSPEC_MANIFEST.items():
                if manifest[key] != value:
                    raise KdhpcError(f"{path}: {key} is {manifest[key]!r}, and only {value!r} is read.")
            self.model, self.count = str(manifest["target_model_name_or_path"]), int(manifest["num_samples"])
            self.shards = {shard["shard_id"]: self.folder / shard["file_name"] for shard in manifest["shards"]}
            self.layers, self.width = list(manifest["target_layer_ids"]), int(manifest["hidden_size"])
            self.contents = Contents(layers=tuple(self.layers), last_hidden=True, positions="all")
        except (ValueError, KeyError, TypeError) as error:
            raise KdhpcError(f"{path} is not a DeepSpec manifest: {type(error).__name__} {error}") from None
        self.index = self.folder / DEEPSPEC_INDEX
        if (size := self.index.stat().st_size) != self.count * DEEPSPEC_RECORD.itemsize:
            raise KdhpcError(f"{self.index} has {size:,} bytes, which is not {self.count:,} records.")
        if self.teacher is None and (Path(self.model) / "config.json").is_file():
            self.teacher = NamedTeacher(self.model, Path(self.model))
        self.facts = {"hidden_size": self.width}

    def samples(self) -> Iterator[Imported]:
        if self.teacher:
            self.head = _head_of(self.teacher, self.width)
        else:
            log(f"Without a head, only `ce` and `hidden` can train from it. For the rest, add --teacher {self.model}.")
        for record in np.fromfile(self.index, DEEPSPEC_RECORD):
            tokens, attended, mask, layers, last = self._read(record)
            kept, where = attended[:, 0] != 0, f"Sample {record['id']} of {self.folder}"
            if (tree := self.tree_of(tokens[kept, 0], mask[kept, 0] != 0, where)) is None:
                continue
            by_layer = layers.reshape(len(layers), len(self.layers), self.width)
            arrays = {layer_name(layer): by_layer[kept, place] for place, layer in enumerate(self.layers)}
            arrays[LAST] = last[kept]
            arrays |= self._top_k(tree, arrays[LAST], where)
            source = f"{self.shards[record['shard']]}:{record['id']}"
            yield Imported(tree, {"id": str(record["id"]), "source": source}, arrays, self.contents)

    def _read(self, record: np.void) -> list[np.ndarray]:
        length, path = int(record["length"]), self.shards.get(int(record["shard"]))
        if path is None:
            raise KdhpcError(f"Sample {record['id']} of {self.folder} is in a shard that the manifest does not list.")
        kinds: list[tuple[Any, int]] = [("<i4", 1), ("u1", 1), ("u1", 1)]
        kinds += [(BFLOAT16, len(self.layers) * self.width), (BFLOAT16, self.width)]
        arrays, size = [], path.stat().st_size
        for offset, (dtype, width) in zip(record["offsets"].tolist(), kinds, strict=True):
            if offset + length * width * np.dtype(dtype).itemsize > size:
                raise KdhpcError(f"{path} is cut short: sample {record['id']} lies past its end.")
            arrays.append(np.fromfile(path, dtype, length * width, offset=offset).reshape(length, width))
        return arrays

    def _top_k(self, tree: Tree, last: np.ndarray, where: str) -> Arrays:
        if self.head is None or self.vocabulary is None:
            return {}
        hidden = as_tensor(last[tree.targets - 1]).to(self.head.weight.device)
        dense = top_k_of_states(hidden, self.head, self.contents, self.vocabulary)
        if not dense["normalisers"].isfinite().all():
            raise KdhpcError(f"{where} has states that are not finite.")
        return ragged({n: tensor.cpu().numpy() for n, tensor in dense.items()}, slice(None), self.vocabulary)


def _head_of(named: NamedTeacher, width: int) -> Head:
    """The whole model is loaded, because what it does to its logits is measured and not read from a list."""
    from kdhpc.model.mesh import Mesh, default_device
    from kdhpc.model.teacher import load_teacher

    if (hidden := model_sizes(named.folder).hidden) != width:
        raise KdhpcError(f"{named.name} is not the teacher of these states: its hidden size is {hidden}, not {width}.")
    settings = TeacherSettings(model=named.name, sharding="replicate", trust_remote_code=named.trust_remote_code)
    return load_teacher(named.folder, settings, Mesh(device=default_device())).head()


def export_deepspec(dataset: CacheDataset, folder: Path, model: str | None) -> None:
    cache, contents = dataset.cache, dataset.cache.contents
    if not (contents.layers and contents.last_hidden and contents.positions == "all"):
        raise KdhpcError(
            f"DeepSpec needs layers and the last hidden state at every token, and {cache.folder} does not hold them. "
            "Make it with `cache: {layers: [...], last_hidden: true, positions: all}`."
        )
    names: list[str] = []
    progress = Progress(len(dataset), "samples")
    with (folder / DEEPSPEC_INDEX).open("wb") as index, ExitStack() as shards:
        shard = None
        for number, sample in enumerate(dataset):
            if shard is None or shard.tell() >= SHARD_BYTES:
                shards.close()
                names.append(f"shard-{len(names):05d}.bin")
                shard = shards.enter_context((folder / names[-1]).open("wb"))
            mask, offsets = sample.loss_mask.to(torch.uint8), []
            layers = torch.cat([sample.hidden[layer] for layer in contents.layers], 1)
            for tensor in (sample.input_ids.int(), torch.ones_like(mask), mask, layers, sample.hidden[LAST].bfloat16()):
                offsets.append(shard.tell())
                shard.write(as_array(tensor).reshape(-1).view(np.uint8).data)
            index.write(np.array((number, len(names) - 1, len(mask), offsets), DEEPSPEC_RECORD).tobytes())
            progress.advance()
    described = {
        "num_samples": len(dataset),
        "num_shards": len(names),
        "target_layer_ids": contents.layers,
        "hidden_size": cache.manifest["hidden_size"],
        "shards": [{"shard_id": number, "file_name": name} for number, name in enumerate(names)],
        "target_model_name_or_path": model or cache.manifest["origin"]["model"],
    }
    write_json(folder / MANIFEST, DEEPSPEC_MANIFEST | described)
