import contextlib
import io
import json
import random

import numpy as np
import pytest

from kdhpc.cli.inspect import inspect
from kdhpc.data import corpus
from kdhpc.data.packing import merge_paths
from tests import tiny

# Only the last turn shows its first word, so each earlier turn is a branch.
REWRITING = tiny.TEMPLATE.replace("{{ m.content", "{{ 'NEW ' if loop.last and m.role == 'assistant' }}{{ m.content")


@pytest.fixture(scope="module")
def job(tmp_path_factory, tiny_job, kdhpc):
    folder = tmp_path_factory.mktemp("inspect")
    texts = ["[red]one\x1b[2J", "two", "thr\xe9e", "four"]
    first = {
        "id": "first",
        "hint\x1b[2J": "a text that nothing reads",
        "messages": [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)],
    }
    tiny.write_jsonl(folder / "data.jsonl", [first, first, *tiny.dialogues(6)])
    (folder / "template.jinja").write_text(REWRITING)
    path = tiny_job(folder, data={"chat_template": str(folder / "template.jinja")})
    assert "7 kept" in kdhpc("inspect", path)  # prepares the corpus
    return path


def test_a_conversation_and_the_corpus_s_figures(kdhpc, job):
    printed = kdhpc("inspect", job)
    for words in ("[red]one\\x1b[2J", "[[NEW two<|im_end|>]]", "[[NEW four<|im_end|>]]", "A branch after token"):
        assert words in printed
    for words in ("8 read, 7 kept, 0 of them cut", "1 duplicate", "median", "supervised ", "common prefixes"):
        assert words in printed
    assert "id d2" in kdhpc("inspect", job, "--row", 3)
    assert "rows 0 to 6" in kdhpc("inspect", job, "--row", 7, code=1)


def test_the_summary_alone_names_what_is_unread_and_where(kdhpc, job):
    printed = kdhpc("inspect", job, "--summary")
    assert printed.startswith("rows ") and "[[" not in printed and kdhpc("inspect", job).endswith(printed)
    assert "`hint\\x1b[2J` is not read" in printed and "(2 rows, first at " in printed and "\x1b" not in printed
    assert "neither --row nor --json" in kdhpc("inspect", job, "--summary", "--json", code=1)


def test_letters_that_the_locale_lacks_are_escaped(job):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)) as printed:
        inspect(job)
    assert b"thr\\xe9e" in printed.buffer.getvalue()


def test_a_terminal_gets_colours(kdhpc, job, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[32mNEW two<|im_end|>\x1b[0m" in kdhpc("inspect", job)


def test_json_has_a_line_a_conversation(kdhpc, job):
    lines = [json.loads(line) for line in kdhpc("inspect", job, "--json").splitlines()]
    assert [line["id"] for line in lines] == ["first", *(f"d{n}" for n in range(6))]
    supervised = [np.compress(path["loss_mask"], path["input_ids"]) for path in lines[0]["paths"]]
    assert sorted(tiny.tokenizer().batch_decode(supervised)) == ["NEW four<|im_end|>", "NEW two<|im_end|>"]
    assert json.loads(kdhpc("inspect", job, "--json", "--row", 2)) == lines[2]


def test_the_saving_is_that_of_merging_all_paths(monkeypatch):
    monkeypatch.setattr(corpus, "BLOCK", 3)
    for seed in range(50):
        chance = random.Random(seed)
        paths = [
            np.array(chance.choices([1, 256, 257], [8, 1, 1], k=chance.randint(1, 12)), np.int32) for _ in range(12)
        ]
        assert corpus.shared_tokens(paths) == sum(map(len, paths)) - len(merge_paths(paths)[0])
