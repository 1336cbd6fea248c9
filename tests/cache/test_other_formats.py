import json
import os
import struct

import numpy as np
import pytest
import torch

from kdhpc import collate, open_cache
from kdhpc.cache import other_formats
from kdhpc.cache.format import require_contents, verify
from kdhpc.cache.other_formats import NamedTeacher, export_cache, import_cache
from kdhpc.errors import KdhpcError
from kdhpc.model import teacher as teachers
from kdhpc.spec.sections import Contents
from tests.cache.building import build, make_setup, plain_pass, random_trees
from tests.cache.foreign_files import sequences, write_deepspec, write_npz


def teacher_rows(teacher, sample):
    return plain_pass(teacher, sample.input_ids)[0][np.flatnonzero(sample.loss_mask) - 1]


def test_logprobs_are_aligned_and_keep_their_remaining_mass(teacher, tmp_path, monkeypatch):
    monkeypatch.setattr(other_formats, "PART_BYTES", 2000)
    import_cache(write_npz(tmp_path / "npz", teacher, "logprobs"), tmp_path / "cache")
    dataset = open_cache(tmp_path / "cache")
    assert len(dataset.cache.manifest["parts"]) > 1 and "sound" in verify(tmp_path / "cache")
    assert len(open_cache(tmp_path / "cache", "eval")) == 1
    for sample, (tokens, mask) in zip(dataset, sequences(6), strict=True):
        assert sample.input_ids.tolist() == tokens.tolist() and sample.loss_mask.tolist() == mask.tolist()
        exact, used = teacher_rows(teacher, sample).log_softmax(1), sample.top_logprobs.isfinite()
        assert used.sum(1).tolist() == [20 if t % 3 == 0 else 24 for t in np.flatnonzero(mask)]
        torch.testing.assert_close(sample.top_logprobs[used], exact.gather(1, sample.top_ids)[used], rtol=0, atol=4e-3)
        kept = (exact.gather(1, sample.top_ids).exp() * used).sum(1)
        torch.testing.assert_close(sample.tail_logprob.exp(), 1 - kept, rtol=0, atol=1e-3)
        assert sample.prompt_length == 8 and collate([sample])["prompt_ids"].tolist() == [tokens[:6].tolist()]
    with pytest.raises(KdhpcError, match=r"needs temperature 2.*imported"):
        require_contents(tmp_path / "cache", Contents(temperatures=(2,)), "The arm")


@pytest.mark.parametrize("temperature", [1, 2.5])
def test_logits_are_aligned_and_normalised_over_their_top_k(temperature, teacher, tmp_path):
    import_cache(write_npz(tmp_path / "npz", teacher, "logits"), tmp_path / "cache")
    dataset = open_cache(tmp_path / "cache", temperature=temperature)
    assert not dataset.cache.normalised
    for row, sample in enumerate(dataset):
        assert sample.loss_mask[1:].all() and sample.tail_logprob.isneginf().all()
        logits = teacher_rows(teacher, sample).gather(1, sample.top_ids) / temperature
        torch.testing.assert_close(sample.top_logprobs, logits.log_softmax(1), rtol=0, atol=5e-3)
        fewer = dataset.cache.sparse(row, temperature, top_k=3)
        torch.testing.assert_close(fewer.logprobs, logits[:, :3].log_softmax(1), rtol=0, atol=5e-3)


def one_file(folder, **changes):
    arrays = dict(
        values=np.log([[1, 1, 1], [0.2, 0.7, 0.2], [1, 1, 1], [0.6, 0.401, 1], [1, 1, 1]]).astype(np.float16),
        indices=np.array([[0, 0, 0], [5, 0, 5], [0, 0, 0], [70_000, 8, 0], [0, 0, 0]], np.int32),
        input_ids=np.array([[9, 5, 0, 8, 4]], np.int32),
    )
    folder.mkdir(exist_ok=True)
    np.savez_compressed(folder / f"trajectory_{len(os.listdir(folder))}.npz", **arrays | changes)
    return folder


def test_the_oddities_of_vllm_files(tmp_path, capsys):
    source = one_file(tmp_path / "npz", format=np.array([b"logprobs"]))
    one_file(source, loss_mask=np.array([1, 1]), indices=np.array([[0] * 3, [5, 0, 5], *[[0] * 3] * 3]))
    one_file(source, loss_mask=np.array([0, 0, 0, 1, 0, 1, 1]))
    one_file(source, loss_mask=np.zeros(5))
    import_cache(source, tmp_path / "cache")
    every, short_mask, long_mask = open_cache(tmp_path / "cache")
    assert [s.loss_mask.int().tolist() for s in (every, short_mask, long_mask)] == [
        [0, 1, 1, 1, 0], [0, 1, 0, 0, 0], [0, 0, 0, 1, 0]
    ]  # fmt: skip
    assert every.top_ids.tolist() == [[0, 5], [0, 0], [70_000, 8]] and short_mask.top_ids.tolist() == [[0, 5]]
    expected = torch.tensor([[0.7, 0.2, 0.1], [1, 0, 0], [0.6, 0.4, 0]])
    outcomes = torch.cat([every.top_logprobs, every.tail_logprob[:, None]], 1)
    torch.testing.assert_close(outcomes.exp(), expected, rtol=0, atol=1e-3)
    assert every.tail_logprob.isfinite().all()  # also where rounding left no room for it
    told = capsys.readouterr().out
    assert "trajectory_3.npz has no supervised token" in told and "In 1 of 4 samples, tokens whose row is empty" in told


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(format=np.array(["logprobs"], object)), "pickled"),
        (dict(format=np.array(["probs"])), "format 'probs'"),
        (dict(format=np.array(["logits"])), "each dialect by itself"),
        (dict(input_ids=np.arange(4)), "shapes"),
        (dict(input_ids=np.full(5, -100)), "token ids outside"),
        (dict(values=np.full((5, 3), np.nan)), "not finite"),
        (dict(values=np.full((5, 3), 7.0)), "no log-probabilities"),
    ],
)
def test_a_wrong_npz_file_is_named_and_nothing_is_left(changes, message, tmp_path):
    source = one_file(one_file(tmp_path / "npz"), **changes)
    with pytest.raises(KdhpcError, match=rf"trajectory_1\.npz.*{message}"):
        import_cache(source, tmp_path / "cache")
    assert os.listdir(tmp_path) == ["npz"]


def test_cut_files_unknown_folders_and_existing_destinations_are_refused(teacher, tmp_path):
    source, shards = one_file(tmp_path / "npz"), write_deepspec(tmp_path / "deepspec", teacher, "org/model")
    with pytest.raises(KdhpcError, match="nothing is overwritten"):
        import_cache(source, shards)
    for path in (
        source / "trajectory_0.npz",
        shards / "shard-00001.bin",
        shards / "samples.idx",
        shards / "manifest.json",
    ):
        os.truncate(path, path.stat().st_size - 30)
        with pytest.raises(KdhpcError, match=path.name):
            import_cache(path.parent, tmp_path / "cache")
    with pytest.raises(KdhpcError, match=r"not a folder of \.npz files"):
        import_cache(tmp_path, tmp_path / "cache")


@pytest.mark.parametrize("dialect", ["logprobs", "logits"])
def test_exported_npz_rows_are_where_their_dialect_has_them(dialect, full_cache, teacher, tmp_path):
    samples = list(open_cache(full_cache.folder))
    assert export_cache(full_cache.folder, tmp_path / "npz", "npz", dialect=dialect) == len(samples)
    for path, sample in zip(sorted((tmp_path / "npz").iterdir()), samples, strict=True):
        file = np.load(path)
        assert file["format"].tolist() == [dialect] and file["prompt_boundary"].tolist() == [22]
        assert (file["values"].dtype, file["indices"].dtype, file["input_ids"].dtype) == ("f2", "i4", "i4")
        exact = plain_pass(teacher, file["input_ids"][0])[0].log_softmax(1).numpy()
        for token in np.flatnonzero(file["loss_mask"]):
            values, ids = (file[key][token - 1 if dialect == "logits" else token] for key in ("values", "indices"))
            used = (values != 0) | (ids != 0)
            np.testing.assert_allclose(values[used], exact[token - 1, ids[used]], atol=5e-3)
            assert ids[0] == exact[token - 1, :259].argmax()
        assert file["loss_mask"].tolist() == sample.loss_mask.tolist()

    import_cache(tmp_path / "npz", tmp_path / "back")
    assert all(torch.equal(a.top_ids, b.top_ids) for a, b in zip(open_cache(tmp_path / "back"), samples, strict=True))
    if dialect == "logits":
        with pytest.raises(KdhpcError, match="no normaliser"):
            export_cache(tmp_path / "back", tmp_path / "again", "npz", dialect="logprobs")


def test_exported_deepspec_holds_the_plain_pass_of_each_path(full_cache, teacher, tmp_path, monkeypatch):
    monkeypatch.setattr(other_formats, "SHARD_BYTES", 50_000)
    count = export_cache(full_cache.folder, tmp_path / "out", "deepspec")
    manifest = json.loads((tmp_path / "out" / "manifest.json").read_text())
    assert manifest["num_samples"] == count and manifest["num_shards"] == len(manifest["shards"]) > 1
    assert (manifest["target_layer_ids"], manifest["target_model_name_or_path"]) == ([-1, 2], str(teacher))
    records = list(struct.iter_unpack("<QIIQQQQQ", (tmp_path / "out" / "samples.idx").read_bytes()))
    for number, (sample, record) in enumerate(zip(open_cache(full_cache.folder), records, strict=True)):
        (sample_id, shard, length, *offsets), width = record, manifest["hidden_size"]
        data = (tmp_path / "out" / manifest["shards"][shard]["file_name"]).read_bytes()
        kinds = [("<i4", 1), ("u1", 1), ("u1", 1), ("<i2", 2 * width), ("<i2", width)]
        tokens, attended, mask, *floats = (
            np.frombuffer(data, dtype, length * n, at).copy() for (dtype, n), at in zip(kinds, offsets, strict=True)
        )
        assert sample_id == number and attended.all() and mask.tolist() == sample.loss_mask.tolist()
        states = plain_pass(teacher, tokens)[1]
        for bits, expected in zip(floats, [torch.cat([states[-1], states[2]], 1), states["last"]], strict=True):
            stored = torch.from_numpy(bits).view(torch.bfloat16).float()
            torch.testing.assert_close(stored, expected.flatten(), rtol=2**-8, atol=1e-4)


def test_deepspec_comes_back_byte_for_byte_and_without_a_head_gives_only_states(teacher, tmp_path):
    source = write_deepspec(tmp_path / "source", teacher, "org/model")
    import_cache(source, tmp_path / "cache")
    export_cache(tmp_path / "cache", tmp_path / "back", "deepspec")
    shards = b"".join(path.read_bytes() for path in sorted(source.glob("*.bin")))
    assert (tmp_path / "back" / "shard-00000.bin").read_bytes() == shards
    dataset = open_cache(tmp_path / "cache")
    sample = dataset[0]
    assert torch.equal(dataset.cache.layer(0, 2), sample.hidden[2][np.flatnonzero(sample.loss_mask) - 1])
    require_contents(tmp_path / "cache", Contents(layers=(2,)), "The arm", top_k=False)
    with pytest.raises(KdhpcError, match="distributions, the teacher's head"):
        require_contents(tmp_path / "cache", Contents(last_hidden=True), "The arm")


def test_deepspec_with_its_teacher_gives_distributions(teacher, tiny_models, tmp_path):
    source = write_deepspec(tmp_path / "source", teacher, "org/model")
    with pytest.raises(KdhpcError, match="hidden size is 32, not 48"):
        import_cache(source, tmp_path / "cache", NamedTeacher("student", tiny_models[1]))
    import_cache(source, tmp_path / "cache", NamedTeacher("teacher", teacher))
    dataset = open_cache(tmp_path / "cache")
    for row, sample in enumerate(dataset):
        logits = teacher_rows(teacher, sample)
        torch.testing.assert_close(
            dataset.cache.head().logits(dataset.cache.last_hidden(row)).float(), logits, rtol=0, atol=0.05
        )
        expected = logits.log_softmax(1).gather(1, sample.top_ids[:, :20])
        torch.testing.assert_close(sample.top_logprobs[:, :20], expected, rtol=0, atol=0.05)


def test_an_import_leaves_the_gpu_alone_when_the_cpu_is_asked_for(teacher, tmp_path, monkeypatch):
    source = write_deepspec(tmp_path / "source", teacher, "org/model")
    monkeypatch.setenv("KDHPC_DEVICE", "cpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    devices, load = [], teachers.load_teacher

    def load_without_the_pretended_gpu(folder, settings, mesh):
        devices.append(mesh.device.type)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        return load(folder, settings, mesh)

    monkeypatch.setattr(teachers, "load_teacher", load_without_the_pretended_gpu)
    import_cache(source, tmp_path / "cache", NamedTeacher("teacher", teacher))
    assert devices == ["cpu"] and open_cache(tmp_path / "cache")[0].top_ids.numel()


def test_a_cache_without_states_says_what_deepspec_needs(teacher, tmp_path):
    cache = build(make_setup(tmp_path, teacher, random_trees(2), layers=(0,), last_hidden=True))
    with pytest.raises(KdhpcError, match="positions: all"):
        export_cache(cache.folder, tmp_path / "out", "deepspec")
    assert not (tmp_path / "out").exists()
