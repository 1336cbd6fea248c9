import os

import numpy as np
import pytest
import safetensors.torch
import torch

from kdhpc.cache.part import DIGEST, LARGE_BYTES, Damaged, Part, write_part
from kdhpc.cache.top_k import as_array, as_tensor
from tests.cache.building import flip


def conversation(length):
    states = torch.arange(length * 3).reshape(length, 3).bfloat16()
    return {"flags": np.full(length * 2 + 1, length, np.uint8), "states": as_array(states), "p": np.ones(1, np.float32)}


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "a.safetensors"
    write_part(path, np.array(["x", "y", "z"], DIGEST), [conversation(n) for n in (2, 0, 5)], {"kind": "any"})
    return path


def test_any_named_arrays_come_back_for_each_conversation(path):
    part = Part(path)
    assert part.digests.tolist() == [b"x", b"y", b"z"] and part.facts == {"kind": "any"}
    for position, length in enumerate((2, 0, 5)):
        for name, array in conversation(length).items():
            assert torch.equal(as_tensor(part.read(position, name, own=True)), as_tensor(array))


def test_the_safetensors_library_reads_it(path):
    tensors = safetensors.torch.load_file(path)
    assert tensors["states"].dtype == torch.bfloat16 and tensors["states"][2:].flatten().tolist() == list(range(15))
    assert tensors["flags"].tolist() == [2] * 5 + [0] + [5] * 11


def test_every_changed_byte_is_found(path):
    for at in range(path.stat().st_size):
        flip(path, at)
        with pytest.raises(Damaged, match=path.name):
            Part(path).verify()
        flip(path, at)
    Part(path).verify()


def test_every_cut_and_any_added_byte_is_found_on_opening(path):
    whole = path.read_bytes()
    for length in [*range(0, len(whole), 7), len(whole) - 1, len(whole) + 1]:
        path.write_bytes((whole + b"\0")[:length])
        with pytest.raises(Damaged):
            Part(path)


def test_a_read_checks_only_what_it_reads(path):
    flip(path, -1)
    part = Part(path)
    assert len(part.read(2, "states")) == 5 and len(part.read(0, "flags")) == 5
    with pytest.raises(Damaged, match="'flags' of its conversation 2"):
        part.read(2, "flags")


def test_a_part_under_another_name_is_refused(path):
    with pytest.raises(Damaged, match="other tokens"):
        Part(path.rename(path.with_name("b.safetensors")))


def test_large_arrays_are_the_callers_own_and_hold_no_file_or_map_after_use(tmp_path):
    path, array = tmp_path / "large.safetensors", np.arange(LARGE_BYTES, dtype=np.int32)
    write_part(path, np.array(["x", "y"], DIGEST), [{"a": array[:3]}, {"a": array}], {})
    part, files = Part(path), len(os.listdir("/proc/self/fd"))
    held = [as_tensor(part.read(1, "a", own=True)) for _ in range(5)]
    held[0].zero_()
    assert len(os.listdir("/proc/self/fd")) <= files
    assert np.array_equal(held[1], array) and np.array_equal(part.read(1, "a", own=True), array)
    assert held[1].untyped_storage().nbytes() == array.nbytes  # a DataLoader sends the whole storage
    del held
    with open("/proc/self/maps") as maps:
        assert path.name not in maps.read()
