"""A cache that is passed on holds the targets of its own conversations alone."""

import json
import shutil

import numpy as np
import pytest

from kdhpc.cache import finalize as finalizing
from kdhpc.cache.finalize import finalize
from kdhpc.cache.format import is_finished, verify
from kdhpc.cache.part import Part
from kdhpc.cache.plan import missing_parts
from kdhpc.cache.reader import Cache
from kdhpc.errors import KdhpcError
from kdhpc.files import key_of, write_json
from kdhpc.stopping import Interrupted
from tests.cache.building import assert_equals_plain_pass, build, files_in, flip, make_setup, random_trees

TREES = random_trees(14)
CONTENTS = {"part_tokens": 250, "last_hidden": True, "layers": (1,)}


@pytest.fixture
def whole(teacher, tmp_path):
    return build(make_setup(tmp_path, teacher, TREES, **CONTENTS))


@pytest.fixture
def fewer(whole, teacher, tmp_path):
    """Every part loses a conversation or more."""
    rows = np.flatnonzero(whole.index["position"] % 2)
    return make_setup(tmp_path, teacher, [TREES[row] for row in rows], **CONTENTS)


def held(folder):
    parts = [Part(path) for path in (folder / "parts").iterdir() if path.name != "head.safetensors"]
    return sorted(digest for part in parts for digest in part.digests)


def holds_only_its_own(folder):
    return held(folder) == sorted(set(Cache(folder).corpus.rows["digest"]))


def test_any_series_of_edits_needs_no_teacher_and_leaves_no_other_targets(whole, teacher, tmp_path):
    chance = np.random.default_rng(0)
    for _ in range(8):
        rows = chance.choice(len(TREES), chance.integers(1, 20)).tolist()
        setup = make_setup(tmp_path, teacher, [TREES[row] for row in rows], last_hidden=bool(chance.integers(2)))
        assert not missing_parts(setup)
        finalize(setup)
        passed_on = shutil.copytree(setup.folder, tmp_path / "sent" / setup.folder.name)
        assert holds_only_its_own(passed_on) and "sound" in verify(passed_on)
        cache, stored = Cache(passed_on), b"".join(path.read_bytes() for path in (passed_on / "parts").iterdir())
        for row in range(len(TREES)):
            assert (whole.arrays(row)["last"][-1].numpy().tobytes() in stored) == (row in rows)
        for own, row in enumerate(rows):
            assert all(cache.arrays(own)[name].equal(array) for name, array in whole.arrays(row).items())
    assert "sound" in verify(whole.folder)


def test_rows_that_come_back_use_the_first_parts_again(whole, fewer, teacher, tmp_path):
    assert_equals_plain_pass(build(fewer), teacher)
    before = files_in(fewer.pool)
    again = build(make_setup(tmp_path, teacher, TREES[::-1], **CONTENTS))
    assert files_in(fewer.pool) == before and files_in(again.folder / "parts") == files_in(whole.folder / "parts")


def test_damage_is_not_copied(whole, fewer, teacher):
    source = Part(whole.folder / "parts" / next(iter(whole.manifest["parts"])))
    flip(source.path, source.path.read_bytes().index(source.read(1, "last").tobytes()))
    with pytest.raises(KdhpcError, match=f"{source.path.name} is damaged.*again"):
        finalize(fewer)
    assert len(missing_parts(fewer)) == 1
    assert_equals_plain_pass(build(fewer), teacher)
    assert holds_only_its_own(fewer.folder)


def test_a_damaged_copy_is_copied_again(fewer):
    finalize(fewer)
    flip(min((fewer.folder / "parts").iterdir()), -1)
    with pytest.raises(KdhpcError):
        verify(fewer.folder)
    assert not missing_parts(fewer)
    finalize(fewer)
    assert "sound" in verify(fewer.folder)


def test_a_stop_keeps_the_copies(fewer, monkeypatch):
    asked = iter([False])
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(finalizing, "stop_requested", lambda: next(asked, True))
        finalize(fewer)
    copied = files_in(fewer.folder / "parts")
    finalize(fewer)
    assert len(copied) == 1 and copied.items() < files_in(fewer.folder / "parts").items()


def test_a_cache_that_reused_parts_whole_opens_and_is_mended_without_the_pool(fewer, teacher, kdhpc, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(finalizing, "_without_other_rows", lambda setup, plan, digests, parts: parts)
        finalize(fewer)
    manifest = json.loads((fewer.folder / "manifest.json").read_text())
    manifest = {key: value for key, value in manifest.items() if key not in ("checksum", "surplus")}
    write_json(fewer.folder / "manifest.json", manifest | {"checksum": key_of(manifest)})
    shutil.rmtree(fewer.pool)
    cache = Cache(fewer.folder)
    assert_equals_plain_pass(cache, teacher)
    assert f"targets of {len(held(fewer.folder)) - len(cache.corpus)} conv" in kdhpc("cache", "info", fewer.folder)

    assert not is_finished(fewer.folder) and not missing_parts(fewer)
    finalize(fewer)
    assert is_finished(fewer.folder) and holds_only_its_own(fewer.folder)
    assert Cache(fewer.folder).manifest["key"] == manifest["key"]
