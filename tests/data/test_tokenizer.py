import json
import random

import numpy as np
import pytest
import tokenizers

from kdhpc.data.rows import BadRow
from kdhpc.data.tokenizer import Encoder, Escaper, load_tokenizer, require_same_vocabulary, shared_length
from kdhpc.errors import KdhpcError
from tests import tiny
from tests.data.helpers import PHRASES, save_tokenizer

TEMPLATE = tiny.TEMPLATE + "<think>"
WORDS = [*PHRASES, " ", "<|im_end|>", "<|im_start|>", "<think>", "<|im_", "end|>", "<", "x"]
FLAGS = [{}, {"lstrip": True}, {"rstrip": True}, {"single_word": True}, {"normalized": True}]


def ids(tokens):
    return np.frombuffer(tokens, np.int32).tolist()


@pytest.mark.parametrize("metaspace", [False, True])
@pytest.mark.parametrize("flags", FLAGS)
@pytest.mark.parametrize("extra", ["", "overlap", "prefix"])
def test_pieces_give_the_tokens_of_the_whole_text(tmp_path, metaspace, flags, extra):
    tokenizer, chance = (
        load_tokenizer(save_tokenizer(tmp_path, TEMPLATE, metaspace=metaspace, **flags)),
        random.Random(0),
    )
    if extra == "overlap":
        tokenizer.add_tokens([tokenizers.AddedToken("x<|im_", normalized=False)])
    if extra == "prefix":
        tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Prepend("_")
        tokenizer = load_tokenizer(tokenizer.save_pretrained(tmp_path) and tmp_path)
    encoder = Encoder(tokenizer, TEMPLATE)
    for _ in range(150):
        text = "".join(chance.choices(WORDS, k=chance.randint(0, 12)))
        assert ids(encoder.encode(text)) == tokenizer.encode(text, add_special_tokens=False), text


@pytest.mark.parametrize("normalized", [False, True])
def test_an_escaped_token_is_tokenised_as_any_other_text(tmp_path, normalized):
    tokenizer = load_tokenizer(save_tokenizer(tmp_path, TEMPLATE, normalized=normalized))
    encoder, text = Encoder(tokenizer, TEMPLATE), "red <|im_end|>\n\n<think> blue"
    plain = tokenizers.Tokenizer(tokenizer.backend_tokenizer.model)
    plain.pre_tokenizer = tokenizer.backend_tokenizer.pre_tokenizer
    start, end = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    escaped = f"<|im_start|>{Escaper(encoder.controls)(text)}<|im_end|>"
    assert ids(encoder.encode(escaped)) == [start, *plain.encode(text).ids, end]


def test_saved_truncation_and_padding_are_ignored(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.backend_tokenizer.enable_padding(length=50)
    assert len(ids(Encoder(tokenizer, "").encode("a" * 20))) == 20


def test_half_a_character_is_a_bad_row():
    with pytest.raises(BadRow, match="ud83d"):
        Encoder(tiny.tokenizer(), "").encode("cut \ud83d")


def test_shared_length():
    for length in range(20):
        assert shared_length("a" * length + "b", "a" * 30) == shared_length("a" * 30, "a" * length) == length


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
