"""DeepSpec's target cache, version 2: chosen layers and the last state at every token, for draft models."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kdhpc.cache import entries
from kdhpc.cache.dataset import CacheDataset
from kdhpc.cache.format import LAST, layer_name
from kdhpc.cache.importing import Imported, NamedTeacher, Source
from kdhpc.cache.part import BFLOAT16, Arrays
from kdhpc.cache.tensors import as_array, as_tensor
from kdhpc.data.tree import Tree
from kdhpc.errors import KdhpcError
from kdhpc.files import MANIFEST, read_json, write_json
from kdhpc.model.head import Head
from kdhpc.progress import Progress, say
from kdhpc.spec.cache import Contents

INDEX_FILE = "samples.idx"
RECORD = np.dtype([("id", "<u8"), ("shard", "<u4"), ("length", "<u4"), ("offsets", "<u8", 5)])
FIXED = {
    "version": 2,
    "hidden_dtype": "bfloat16",
    "token_dtype": "int32",
    "mask_dtype": "uint8",
    "index_record_size": RECORD.itemsize,
}
SHARD_BYTES = 1 << 34


class DeepSpecSource(Source):
    """With a teacher's head, the last states also give sparse targets."""

    def __init__(self, folder: Path, teacher: NamedTeacher | None) -> None:
        super().__init__(folder, teacher)
        path = self.folder / MANIFEST
        try:
            manifest = read_json(path)
            if wrong := [key for key, value in FIXED.items() if manifest[key] != value]:
                raise KdhpcError(f"{path}: {wrong[0]} is {manifest[wrong[0]]!r}, and only {FIXED[wrong[0]]!r} is read.")
            self.model, self.count = str(manifest["target_model_name_or_path"]), int(manifest["num_samples"])
            self.shards = {shard["shard_id"]: self.folder / shard["file_name"] for shard in manifest["shards"]}
            self.layers, self.width = list(manifest["target_layer_ids"]), int(manifest["hidden_size"])
            self.contents = Contents(layers=tuple(self.layers), last_hidden=True, positions="all")
        except (ValueError, KeyError, TypeError) as error:
            raise KdhpcError(f"{path} is not a DeepSpec manifest: {type(error).__name__} {error}") from None
        if (size := (self.folder / INDEX_FILE).stat().st_size) != self.count * RECORD.itemsize:
            raise KdhpcError(f"{self.folder / INDEX_FILE} has {size:,} bytes, which is not {self.count:,} records.")
        if self.teacher is None and (Path(self.model) / "config.json").is_file():
            self.teacher = NamedTeacher(self.model, Path(self.model))
        self.facts = {"hidden_size": self.width}

    def samples(self) -> Iterator[Imported]:
        if self.teacher:
            self.head = _head_of(self.teacher, self.width)
        else:
            say(f"Without a head, only `ce` and `hidden` can train from it. For the rest, add --teacher {self.model}.")
        for record in np.fromfile(self.folder / INDEX_FILE, RECORD):
            tokens, attended, mask, layers, last = self._read(record)
            kept, where = attended[:, 0] != 0, f"Sample {record['id']} of {self.folder}"
            if (tree := self.path_of(tokens[kept, 0], mask[kept, 0] != 0, where)) is None:
                continue
            by_layer = layers.reshape(len(layers), len(self.layers), self.width)
            arrays = {layer_name(layer): by_layer[kept, place] for place, layer in enumerate(self.layers)}
            arrays[LAST] = last[kept]
            arrays |= self._entries(tree, arrays[LAST], where)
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

    def _entries(self, tree: Tree, last: np.ndarray, where: str) -> Arrays:
        if self.head is None or self.vocabulary is None:
            return {}
        hidden = as_tensor(last[tree.targets - 1]).to(self.head.weight.device)
        dense = entries.entries_of_states(hidden, self.head, self.contents, self.vocabulary)
        if not dense["normalisers"].isfinite().all():
            raise KdhpcError(f"{where} has states that are not finite.")
        return entries.ragged({n: tensor.cpu().numpy() for n, tensor in dense.items()}, slice(None), self.vocabulary)


def _head_of(named: NamedTeacher, width: int) -> Head:
    """The whole model is loaded, because what it does to its logits is measured and not read from a list."""
    from kdhpc.model.ranks import Ranks
    from kdhpc.model.sizes import model_sizes
    from kdhpc.model.teacher import load_teacher
    from kdhpc.spec.models import TeacherSettings

    if (hidden := model_sizes(named.folder).hidden) != width:
        raise KdhpcError(f"{named.name} is not the teacher of these states: its hidden size is {hidden}, not {width}.")
    settings = TeacherSettings(model=named.name, sharding="replicate", trust_remote_code=named.trust_remote_code)
    ranks = Ranks(device=torch.device("cuda", 0)) if torch.cuda.is_available() else Ranks()
    return load_teacher(named.folder, settings, ranks).head()


def export_deepspec(dataset: CacheDataset, folder: Path, model: str | None) -> None:
    cache, contents = dataset.cache, dataset.cache.contents
    if not (contents.layers and contents.last_hidden and contents.positions == "all"):
        raise KdhpcError(
            f"DeepSpec needs layers and the last hidden state at every token, and {cache.folder} does not hold them. "
            "Make it with `cache: {layers: [...], last_hidden: true, positions: all}`."
        )
    names: list[str] = []
    progress = Progress(len(dataset), "samples")
    with (folder / INDEX_FILE).open("wb") as index, ExitStack() as shards:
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
            index.write(np.array((number, len(names) - 1, len(mask), offsets), RECORD).tobytes())
            progress.advance()
    described = {
        "num_samples": len(dataset),
        "num_shards": len(names),
        "target_layer_ids": contents.layers,
        "hidden_size": cache.manifest["hidden_size"],
        "shards": [{"shard_id": number, "file_name": name} for number, name in enumerate(names)],
        "target_model_name_or_path": model or cache.manifest["origin"]["model"],
    }
    write_json(folder / MANIFEST, FIXED | described)
