import collections
import functools
import json
import os
import re
import signal
import tracemalloc

import pytest
import transformers

from kdhpc import stopping
from kdhpc.data import build, filtering
from kdhpc.data import tokenizer as encoder
from kdhpc.data.build import TASKS_AHEAD, ordered_map
from kdhpc.data.corpus import EVAL, TRAIN
from kdhpc.errors import KdhpcError
from kdhpc.spec.arm import CorpusFormat
from kdhpc.spec.sections import DataSettings
from tests import tiny
from tests.data.helpers import TOOLS, corpus_of, dialogue, ids_of, save_tokenizer


@pytest.fixture(scope="module")
def tokenizer_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def prepared(tmp_path, tokenizer_folder):
    return functools.partial(corpus_of, tmp_path, tokenizer_folder)


def listed(corpus):
    lines = map(json.loads, (corpus.folder / "dropped.jsonl").read_text().splitlines())
    return {int(line["source"].rpartition(":")[2]): line["reason"] for line in lines}


def test_the_corpus_carries_its_tokenizer_template_tools_and_columns(prepared):
    rows = [{"id": n, "messages": dialogue(n), "tools": TOOLS, "info": {"n": n}} for n in range(5)]
    corpus = prepared(rows, chat_template="chatml-tools", template_args={"x": 1}, keep=["info.n"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(corpus.folder / "tokenizer")
    assert tokenizer.chat_template == corpus.manifest["template"] != tiny.TEMPLATE
    facts = [corpus.manifest[name] for name in ("stop_tokens", "vocabulary_size", "template_args")]
    assert facts == [[2], 259, {"x": 1}]
    for n, row in enumerate(rows):
        tokens = tokenizer.apply_chat_template(row["messages"], TOOLS, return_dict=False)
        assert corpus.tree(n).tokens.tolist() == tokens[:-1]  # the line break after the last turn is dropped
        assert (corpus.tools(n), corpus.messages(n)) == (TOOLS, row["messages"])
        assert (corpus.record(n)["id"], corpus.record(n)["columns"]) == (str(n), {"info.n": n})
    assert (corpus.folder / "blobs.bin").read_bytes().count(b"Does send.") == 1


def test_any_number_of_workers_gives_the_same_files(prepared, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "TASK_CHARACTERS", 2000)
    data = tiny.write_jsonl(tmp_path / "data.jsonl", tiny.dialogues(80) + tiny.dialogues(9) + [{}])
    one, three = (prepared(data, workers=workers, skip_bad_rows=0.1, max_tokens=120) for workers in (1, 3))
    for file in [*one.folder.glob("*.bin"), *one.folder.glob("*.jsonl")]:
        assert file.read_bytes() == (three.folder / file.name).read_bytes()


def test_every_row_is_accounted_for(prepared):
    def row(question, answer, **more):
        return {"prompt": question, "completion": answer, "ok": 1} | more

    rows = [
        row("a", "long enough"),
        row("a", "long enough", id="other"),
        row("b", "no"),
        row("c", "cut " * 50),
        row("d" * 200, "unreached"),
        row("e", None),
        row("f", "filtered", ok=0),
        {"ok": 1},
    ]
    corpus = prepared(rows, max_tokens=60, min_supervised_tokens=4, where={"ok": True}, skip_bad_rows=0.2)
    assert listed(corpus) == {
        2: "duplicate",
        3: "below min_supervised_tokens",
        4: "cut at max_tokens",
        5: "no supervised tokens within max_tokens",
        7: "filtered by where",
        8: "bad row",
    }
    counts = corpus.manifest["statistics"]
    assert [counts[name] for name in ("read", "kept", "cut", "prompt_only")] == [8, 3, 1, 1]
    assert sum(counts["dropped"].values()) == 5
    assert corpus.rows["longest"][1] == 60 and corpus.supervised_rows().tolist() == [0, 1]


def test_bad_rows_stop_the_stage_beyond_the_stated_share(prepared):
    rows = [*tiny.dialogues(9), {"messages": 1}]
    with pytest.raises(KdhpcError, match=r"\.jsonl:10: .*skip_bad_rows"):
        prepared(rows)
    with pytest.raises(KdhpcError, match=r"1 of 10 rows are bad.*\n.*\.jsonl:10: "):
        prepared(rows, skip_bad_rows=0.09)
    assert len(prepared(rows, skip_bad_rows=0.1)) == 9


def test_skipping_does_not_cover_a_template_that_drops_calls(tmp_path):
    folder = save_tokenizer(tmp_path / "tokenizer", "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    with pytest.raises(KdhpcError, match=r"jsonl:10: the chat template drops the tool schemas.*chatml-tools"):
        corpus_of(tmp_path, folder, [*tiny.dialogues(9), {"prompt": "a", "tools": TOOLS}], skip_bad_rows=0.5)


def test_text_needs_no_template_and_messages_do(tmp_path):
    folder = save_tokenizer(tmp_path / "tokenizer", None)
    assert corpus_of(tmp_path, folder, [{"text": "red"}]).manifest["template"] is None
    with pytest.raises(KdhpcError, match="has no chat template"):
        corpus_of(tmp_path, folder, tiny.dialogues(1))


def test_where_and_limit(prepared):
    rows = [row | {"resolved": n % 2 == 0, "status": "abc"[n % 3]} for n, row in enumerate(tiny.dialogues(12))]
    assert ids_of(prepared(rows, where={"resolved": 1, "status": "a"})) == ["d0", "d6"]
    assert ids_of(prepared([*rows, {"status": "b"}], where={"status": ["b", "c"]}, limit=3)) == ["d1", "d2", "d4"]
    with pytest.raises(KdhpcError, match=r"no column 'resolve'.*id, messages, resolved, status"):
        prepared(rows, where={"resolve": 1})
    with pytest.raises(KdhpcError, match=r'status: "a" \(4\), "b" \(4\), "c" \(4\); asked for: "d"'):
        prepared(rows, where={"status": "d"})
    for setting in ({"keep": ["score"]}, {"group_by": "score"}, {"fields": {"tools": "score"}}):
        with pytest.raises(KdhpcError, match="'score'"):
            prepared(rows, **setting)


def test_new_rows_move_no_old_row_and_a_group_stays_together(prepared):
    rows = [row | {"task": float(n // 4) if n % 2 else n // 4} for n, row in enumerate(tiny.dialogues(200))]
    few, many = (prepared(some, eval_fraction=0.3, group_by="task") for some in (rows[:80], rows[::-1]))
    assert set(ids_of(few, EVAL)) == set(ids_of(many, EVAL)) & set(ids_of(few))
    assert set(collections.Counter(int(id[1:]) // 4 for id in ids_of(many, EVAL)).values()) == {4}
    assert 30 < len(ids_of(many, EVAL)) < 90


def test_answers_to_one_prompt_stay_together(prepared):
    corpus = prepared([{"prompt": f"q{n // 2}", "completion": f"a{n}"} for n in range(40)], eval_fraction=0.5)
    assert corpus.rows["split"][::2].tolist() == corpus.rows["split"][1::2].tolist()
    assert 4 < corpus.rows["split"].sum() < 36


@pytest.mark.parametrize(
    ("rows", "fraction", "sizes"), [(3, 0.001, (2, 1)), (3, 0.999, (1, 2)), (1, 0.999, (1, 0)), (3, 0, (3, 0))]
)
def test_a_tiny_data_set_fills_both_splits_if_it_can(prepared, rows, fraction, sizes):
    corpus = prepared(tiny.dialogues(rows), eval_fraction=fraction)
    assert (len(ids_of(corpus, TRAIN)), len(ids_of(corpus, EVAL))) == sizes


def test_eval_path_is_held_out_of_training(prepared, tmp_path):
    held_out = str(tiny.write_jsonl(tmp_path / "eval.jsonl", tiny.dialogues(5)[2:]))
    corpus = prepared(tiny.dialogues(3), eval_path=held_out, eval_fraction=0.9)
    assert (ids_of(corpus), ids_of(corpus, EVAL)) == (["d0", "d1", "d2", "d3", "d4"], ["d2", "d3", "d4"])
    assert listed(corpus) == {3: "also in eval_path"}
    assert corpus.tree(4).digest() == prepared(tiny.dialogues(5)).tree(4).digest()
    with pytest.raises(KdhpcError, match=r"No row is left to train on.*3 also in eval_path"):
        prepared(tiny.dialogues(5)[2:], eval_path=held_out)


def test_weights_repeat_or_thin_the_training_rows_of_a_source(prepared, tmp_path):
    rows = tiny.dialogues(220)
    first, second = (str(tiny.write_jsonl(tmp_path / f"{n}.jsonl", r)) for n, r in enumerate((rows[:20], rows[20:])))
    corpus = prepared(({"path": first, "weight": 3}, {"path": second, "weight": 0.25}), eval_fraction=0.2)
    copies = collections.Counter(int(id[1:].partition("#")[0]) for id in ids_of(corpus, TRAIN))
    assert {copies[n] for n in copies if n < 20} == {3} and 25 < sum(copies[n] for n in copies if n >= 20) < 55
    assert ids_of(corpus, EVAL) == ids_of(prepared(rows, eval_fraction=0.2), EVAL)
    assert len(set(ids_of(corpus))) == len(corpus)


def test_ids_are_unique_and_stable(prepared):
    rows = [{"prompt": str(n), "completion": "a", "id": id} for n, id in enumerate(["a", "a#2", "a", None, None])]
    ids = ids_of(prepared(rows))
    assert ids[:3] == ["a", "a#2", "a#3"] and len(set(ids)) == 5
    assert ids_of(prepared(rows[4:])) == ids[4:]


def test_a_request_to_stop_leaves_nothing(prepared, tmp_path, monkeypatch):
    monkeypatch.setattr(stopping, "_requested", True)
    with pytest.raises(stopping.Interrupted):
        prepared(tiny.dialogues(3))
    assert [path.suffix for path in tmp_path.iterdir()] == [".jsonl"]


def test_workers_take_few_tasks_ahead_and_a_killed_one_is_reported():
    taken = []
    results = ordered_map(lambda n: n * n, (taken.append(n) or n for n in range(100)), 2)
    assert next(results) == 0 and len(taken) <= 2 * TASKS_AHEAD
    assert list(results) == [n * n for n in range(1, 100)]
    with pytest.raises(KdhpcError, match="killed"):
        list(ordered_map(lambda _: os.kill(os.getpid(), signal.SIGKILL), range(4), 2))


def test_memory_is_flat_at_ten_times_the_rows(prepared, tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "CACHE_CHARACTERS", 50_000)
    peaks = []
    for count in (20, 200):
        rows = ({"prompt": f"{n}" + " red" * 2000, "completion": "a"} for n in range(count))
        data = tiny.write_jsonl(tmp_path / "data.jsonl", rows)
        tracemalloc.start()
        prepared(data)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]


def test_a_sample_estimates_the_corpus(tmp_path, tokenizer_folder, monkeypatch):
    rows = [row | {"ok": n % 2} for n, row in enumerate(tiny.dialogues(600))]
    rows[51]["messages"][1]["content"] = "long " * 100
    settings = DataSettings(path=str(tiny.write_jsonl(tmp_path / "data.jsonl", rows)), where={"ok": 1})
    converter = CorpusFormat.make_converter(settings, tokenizer_folder)
    for budget in (10**9, 900_000):
        monkeypatch.setattr(build, "SAMPLED_CHARACTERS", budget)
        entries, total, longest = build.sample_corpus(settings, converter, 200)
        assert 70 < len(entries) < 130 and 230 < total < 370 and longest.record["id"] == "d51"
    assert build.sample_corpus(settings.model_copy(update={"limit": 40}), converter, 200)[1] == 40


def test_unread_columns_and_files_are_told_by_prepare_and_by_a_sample(prepared, tokenizer_folder, tmp_path, capsys):
    rows = [row | {"hint": "two words", f"own{n}": "rare words"} for n, row in enumerate(tiny.dialogues(60))]
    (data := tmp_path / "data").mkdir()
    tiny.write_jsonl(data / "rows.jsonl", rows)
    (data / "more.xlsx").write_text("x")
    counts, printed = prepared(data).manifest["statistics"], capsys.readouterr().out
    assert len(counts["notes"]) == filtering.MOST_NOTES + 1 and "more.xlsx" in counts["passed_over"][0]
    assert re.search(r"`hint` is not read.*\(60 rows, first at .*rows.jsonl:1\)", printed) and "more.xlsx" in printed
    settings, notes = DataSettings(path=str(data)), []
    build.sample_corpus(settings, CorpusFormat.make_converter(settings, tokenizer_folder), 20, notes)
    assert "`hint`" in notes[0] and "20 of 20 sampled rows" in notes[0] and "more.xlsx" in notes[-1]
