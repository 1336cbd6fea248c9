"""Folders of top-k `.npz` files, one for each trajectory, in two dialects.

In `logits`, row t holds raw logits for token t + 1. In `logprobs`, row t holds log-probabilities for token t.
"""

import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from kdhpc.cache import entries
from kdhpc.cache.dataset import CacheDataset
from kdhpc.cache.importing import Imported, NamedTeacher, Source
from kdhpc.cache.part import Arrays
from kdhpc.errors import KdhpcError
from kdhpc.progress import Progress
from kdhpc.spec.cache import Contents

DIALECTS = ("logprobs", "logits")
KEYS = ("values", "indices", "input_ids", "loss_mask", "prompt_boundary", "format")


def npz_files(folder: Path) -> list[Path]:
    def number_order(path: Path) -> list[int | str]:
        return [int(word) if word.isdecimal() else word for word in re.split(r"(\d+)", path.name)]

    return sorted(folder.glob("[!.]*.npz"), key=number_order)


class NpzSource(Source):
    def __init__(self, folder: Path, teacher: NamedTeacher | None) -> None:
        super().__init__(folder, teacher)
        self.files = npz_files(self.folder)
        self.count = len(self.files)

    def samples(self) -> Iterator[Imported]:
        for path in self.files:
            stored = _load(path)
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
        used = ((values != 0) | (ids != 0)) & (ids >= 0) & np.isfinite(values)
        used[:, 0] |= (values[:, 0] == 0) & (ids[:, 0] == 0) & (used.any(1) | (tokens[targets] == 0))
        used &= ids < (self.vocabulary or 1 << 31)  # the head's padding belongs to the tail
        known = used.any(1)
        if not known.all():
            self.notes["tokens whose row is empty are not supervised"] += 1
            mask[targets[~known]] = False
        if (tree := self.path_of(tokens, mask, str(path))) is None:
            return None

        contents = Contents(top_k=values.shape[1], min_p=0)
        arrays = _entries(np.where(used, values, -np.inf)[known], ids[known], contents, dialect, path)
        record: dict[str, object] = {"id": path.stem, "source": str(path)}
        if "prompt_boundary" in stored:
            record["prompt_boundary"] = int(np.clip(stored["prompt_boundary"].item(), 0, len(tokens)))
        return Imported(tree, record, arrays, contents)


def _load(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as file:
            stored = {key: file[key] for key in KEYS if key in file}
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise KdhpcError(f"{path} is damaged, or holds pickled objects, which are never loaded: {error}") from None
    if absent := [key for key in KEYS[:3] if key not in stored]:
        raise KdhpcError(f"{path} is not a top-k file: it has no '{absent[0]}'.")
    shapes = {key: array.shape for key, array in stored.items()}
    length, single = stored["input_ids"].size, all(stored[key].size == 1 for key in KEYS[4:] if key in stored)
    width = stored["values"].shape[-1] if stored["values"].ndim else 0
    whole = all(stored[key].dtype.kind in "iu" for key in ("indices", "input_ids"))
    if not (single and whole and shapes["values"] == shapes["indices"] == (length, width) and 0 < width < 1 << 15):
        raise KdhpcError(f"{path} should have `values` and integer `indices` of [tokens, K]. Its shapes are {shapes}.")
    return stored


def _entries(values: np.ndarray, ids: np.ndarray, contents: Contents, dialect: str, path: Path) -> Arrays:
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
        # Rounded entries may sum to more than 1. The least of them then gives the tail's order of magnitude.
        least = ordered.nan_to_num(neginf=0).amin(1, keepdim=True).clamp(max=-10)
        rests = torch.where(mass < 1, (1 - mass).log().float(), least) - peaks
    dense = entries.entries_of_gaps(torch.from_numpy(ids).gather(1, order), ordered - peaks, rests, contents)
    return entries.ragged({name: tensor.numpy() for name, tensor in dense.items()}, slice(None), int(ids.max()) + 1)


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
