import errno
import os
import re
import shutil
from pathlib import Path

import pytest

from kdhpc.cache.finalize import finalize
from kdhpc.cache.format import is_finished, marked, verify
from kdhpc.cache.plan import missing_parts
from kdhpc.cache.reader import Cache
from kdhpc.errors import KdhpcError
from tests.cache.building import assert_equals_plain_pass, build, files_in, flip, make_setup, random_trees


@pytest.fixture
def setup(teacher, tmp_path):
    setup = make_setup(tmp_path, teacher, random_trees(8), last_hidden=True)
    build(setup)
    return setup


def first_part(setup):
    return sorted((setup.folder / "parts").iterdir())[0]


def read_all(folder):
    cache = Cache(folder)
    return [cache.head(), *map(cache.arrays, range(len(cache.corpus)))]


HARM = {
    "data": lambda path: flip(path, -100),
    "header": lambda path: flip(path, 100),
    "cut": lambda path: os.truncate(path, path.stat().st_size - 1),
    "swapped": lambda path: shutil.copyfile(sorted(path.parent.iterdir())[1], path),
}


@pytest.mark.parametrize("finder", [verify, read_all])
@pytest.mark.parametrize("harm", HARM)
def test_a_damaged_part_is_named_and_redone_alone(harm, finder, setup):
    path, before = first_part(setup), files_in(setup.pool)
    whole, key = path.read_bytes(), Cache(setup.folder).manifest["key"]
    HARM[harm](path)
    with pytest.raises(KdhpcError, match=path.name):
        finder(setup.folder)
    assert not is_finished(setup.folder) and [part.name for part in missing_parts(setup)] == [path.name]
    with pytest.raises(KdhpcError, match=rf"1 of \d+ parts.*{path.name}.*kdhpc teach job.yaml"):
        finalize(setup)

    assert build(setup).manifest["key"] == key and is_finished(setup.folder) and "sound" in verify(setup.folder)
    assert {name for name, mark in files_in(setup.pool).items() if mark != before[name]} == {path.name}
    assert path.read_bytes() == whole


def test_a_damaged_head_is_redone(setup, teacher):
    flip(setup.folder / "parts" / "head.safetensors", -1)
    with pytest.raises(KdhpcError, match=r"head\.safetensors"):
        Cache(setup.folder).head()
    assert_equals_plain_pass(build(setup), teacher)


def test_a_damaged_part_of_an_earlier_corpus_is_redone_for_this_one(setup, teacher, tmp_path):
    later = make_setup(tmp_path, teacher, random_trees(9)[1:])
    build(later)
    names = files_in(later.folder / "parts").keys() & files_in(setup.folder / "parts").keys()
    path = later.folder / "parts" / min(names)
    flip(path, -1)
    with pytest.raises(KdhpcError):
        verify(later.folder)
    assert len(missing_parts(later)) == 1
    assert_equals_plain_pass(build(later), teacher)
    assert not path.exists() and not (later.pool / path.name).exists() and "sound" in verify(later.folder)


def test_a_lost_link_or_index_or_manifest_needs_no_teacher(setup):
    for harm in (
        first_part(setup).unlink,
        *(lambda n=n: flip(setup.folder / n, 9) for n in ("index.bin", "manifest.json")),
    ):
        harm()
        with pytest.raises(KdhpcError):
            read_all(setup.folder)
        assert not is_finished(setup.folder) and not missing_parts(setup)
        finalize(setup)
        assert "sound" in verify(setup.folder)


def test_verify_finds_a_changed_byte_in_any_file(setup):
    for path in sorted(setup.folder.rglob("*")):
        if path.is_file() and path.stat().st_size and path.parent.name != "plan":
            for at in (0, path.stat().st_size // 2, -1):
                flip(path, at)
                with pytest.raises(KdhpcError, match=re.escape(path.name)):
                    verify(setup.folder)
                flip(path, at)
    assert "sound" in verify(setup.folder) and not marked(setup.folder)


@pytest.mark.parametrize("name", ["records.jsonl", "tokens.bin"])
def test_a_repair_does_not_bless_a_damaged_corpus(name, setup, teacher, tmp_path):
    flip(setup.corpus / name, 9)
    with pytest.raises(KdhpcError, match=name):
        verify(setup.folder)
    with pytest.raises(KdhpcError, match=f"Delete {setup.corpus}"):
        finalize(setup)
    shutil.rmtree(setup.corpus)
    finalize(make_setup(tmp_path, teacher, random_trees(8), last_hidden=True))
    assert "sound" in verify(setup.folder)


def test_a_cache_for_other_tokens_is_refused(setup, teacher, tmp_path):
    other = make_setup(tmp_path, teacher, random_trees(8, seed=1))
    shutil.rmtree(setup.folder / "corpus")
    shutil.copytree(other.corpus, setup.folder / "corpus")
    with pytest.raises(KdhpcError, match=r"rows\.bin"):
        Cache(setup.folder)


def test_a_read_only_cache_opens_and_still_refuses_damage(setup, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    before = sorted(setup.folder.rglob("*"))
    monkeypatch.setattr(Path, "mkdir", refuse)  # permissions do not bind root, which containers run tests as
    assert len(read_all(setup.folder)) == 9 and "sound" in verify(setup.folder)
    flip(first_part(setup), -1)
    with pytest.raises(KdhpcError, match=r"is damaged.*Its owner"):
        read_all(setup.folder)
    assert sorted(setup.folder.rglob("*")) == before


def test_a_file_system_without_hard_links_gets_symbolic_ones(teacher, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    cache = build(make_setup(tmp_path, teacher, random_trees(3)))
    assert all(path.is_symlink() for path in (cache.folder / "parts").iterdir())
    assert_equals_plain_pass(cache, teacher)
