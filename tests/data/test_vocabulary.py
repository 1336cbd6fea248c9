import json

import pytest

from kdhpc.data.tokenizer import require_same_vocabulary
from kdhpc.errors import KdhpcError
from tests import tiny


def folder(path, head=264, added=()):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(list(added))
    tokenizer.save_pretrained(path)
    (path / "config.json").write_text(json.dumps({"vocab_size": head}))
    return path


def test_padded_heads_and_a_student_without_a_tokenizer_are_fine(tmp_path):
    teacher, student = folder(tmp_path / "t", 272), folder(tmp_path / "s", 259)
    assert require_same_vocabulary(teacher, student) is None
    (student / "tokenizer.json").unlink()
    assert require_same_vocabulary(teacher, student) is None


def test_two_ids_that_are_swapped_are_refused(tmp_path):
    teacher, student = folder(tmp_path / "t"), folder(tmp_path / "s")
    saved = json.loads((student / "tokenizer.json").read_text())
    vocabulary = saved["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (student / "tokenizer.json").write_text(json.dumps(saved))
    with pytest.raises(KdhpcError, match=r"2 ids differ.* is 'a' to the teacher and 'b' to the student"):
        require_same_vocabulary(teacher, student)


@pytest.mark.parametrize(
    ("student", "message"),
    [
        ({"added": ["<b>"]}, "259, is '<a>' to the teacher and '<b>'"),
        ({}, "and nothing to the student"),
        ({"added": ["<a>"], "head": 259}, "259 ids, and the teacher's tokenizer uses 260"),
    ],
)
def test_added_tokens_count(tmp_path, student, message):
    with pytest.raises(KdhpcError, match=message):
        require_same_vocabulary(folder(tmp_path / "t", added=["<a>"]), folder(tmp_path / "s", **student))
