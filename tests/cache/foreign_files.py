"""Other tools' files, written from a plain forward pass as those tools write them."""

import json
import struct

import numpy as np
import torch

from tests.cache.building import VOCABULARY, plain_pass


def sequences(count):
    """(tokens, mask) pairs, with two answers each."""
    chance = np.random.default_rng(5)
    lengths = chance.integers(20, 50, count)
    return [(chance.integers(1, VOCABULARY, n).astype(np.int32), np.arange(n) % 14 >= 8) for n in lengths]


def write_npz(folder, teacher, dialect, count=6, width=24):
    folder.mkdir()
    for number, (tokens, mask) in enumerate(sequences(count)):
        logits = plain_pass(teacher, tokens)[0]
        if dialect == "logits":
            values, indices = logits[:, :VOCABULARY].topk(width)
            arrays = {"input_ids": tokens[None], "format": np.array(["logits"])}
        else:
            values, indices = (x.roll(1, 0) for x in logits.log_softmax(1)[:, :VOCABULARY].topk(width))
            values[0] = indices[0] = values[::3, -4:] = indices[::3, -4:] = 0
            arrays = {"input_ids": tokens, "loss_mask": mask, "prompt_boundary": np.array([6])}
        path = folder / f"trajectory_{number * 7:06d}.npz"
        np.savez_compressed(path, values=values.half().numpy(), indices=indices.int().numpy(), **arrays)
    return folder


def write_deepspec(folder, teacher, name, count=6, layers=(-1, 2)):
    folder.mkdir()
    shards, index = [bytearray(), bytearray()], b""
    for number, (tokens, mask) in enumerate(sequences(count)):
        states, shard, offsets = plain_pass(teacher, tokens)[1], number // 4, []
        wide = torch.cat([states[layer] for layer in layers], 1)
        floats = [x.bfloat16().view(torch.int16).numpy() for x in (wide, states["last"])]
        for array in (tokens, np.ones(len(tokens), np.uint8), mask.astype(np.uint8), *floats):
            offsets.append(len(shards[shard]))
            shards[shard] += array.tobytes()
        index += struct.pack("<QIIQQQQQ", number, shard, len(tokens), *offsets)
    (folder / "samples.idx").write_bytes(index)
    for number, shard in enumerate(shards):
        (folder / f"shard-{number:05d}.bin").write_bytes(shard)
    manifest = dict(
        version=2, num_samples=count, num_shards=2, target_layer_ids=list(layers), hidden_size=states["last"].shape[1],
        hidden_dtype="bfloat16", token_dtype="int32", mask_dtype="uint8", index_record_size=56,
        shards=[{"shard_id": n, "file_name": f"shard-{n:05d}.bin"} for n in range(2)], target_model_name_or_path=name,
    )  # fmt: skip
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder
