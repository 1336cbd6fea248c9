"""No training row gives away a held-out one."""

import json
import random

import numpy as np
import pytest

from kdhpc.data.corpus import EVAL, TRAIN, Corpus
from kdhpc.data.filtering import PrefixSet
from kdhpc.errors import KdhpcError
from kdhpc.spec.sections import DataSettings
from kdhpc.stages.prepare import prepare
from tests import tiny
from tests.data.helpers import ids_of
from tests.data.test_template import chat

GREETING = [{"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "Hello"}]
TOKENS = {"input_ids": [5, 6, 7, 8], "loss_mask": [0, 0, 1, 1]}
HELD_OUT = [
    {"messages": chat("red", "blue"), "task": "a"},
    {"messages": GREETING + chat("late", "bag"), "task": "a"},
    {"text": "the gate is gre", "task": "a"},
    TOKENS | {"task": "a"},
    {"input_ids": [9, 10, 11], "task": "a"},
]
ALSO, PROMPT, BEGINS = "also in eval_path", "with a prompt that is in eval_path", "beginning with a row of eval_path"
ROWS = [
    ({"messages": chat("red", "\nblue<|im_end|>")}, ALSO),
    ({"messages": chat("red", "green")}, PROMPT),
    ({"messages": chat("red")}, PROMPT),
    ({"messages": chat("red", "blue", "and", "more")}, PROMPT),
    ({"messages": GREETING + chat("late", "seat")}, PROMPT),
    ({"messages": chat("seat", "order"), "task": "a"}, "with a group_by value that is in eval_path"),
    ({"text": "the gate is green and open"}, BEGINS),
    (TOKENS | {"loss_mask": [0, 1, 1, 1]}, ALSO),
    (TOKENS | {"input_ids": [5, 6, 9, 9]}, PROMPT),
    ({"input_ids": [9, 10, 11, 12]}, BEGINS),
    ({"messages": chat("red bag", "blue")}, None),
    ({"messages": GREETING + chat("gate", "bag")}, None),
    ({"text": "the gate is grand"}, None),
    ({"input_ids": [9, 10, 12]}, None),
]


def reasons(corpus):
    lines = map(json.loads, (corpus.folder / "dropped.jsonl").read_text().splitlines())
    return {int(line["source"].rpartition(":")[2]) - 1: line["reason"] for line in lines}


def test_rows_that_give_away_eval_path_are_dropped_and_counted(prepared, tmp_path):
    held_out = str(tiny.write_jsonl(tmp_path / "eval.jsonl", HELD_OUT))
    corpus = prepared([{"task": "b"} | row for row, _ in ROWS], eval_path=held_out, group_by="task")
    assert reasons(corpus) == {number: reason for number, (_, reason) in enumerate(ROWS) if reason}
    assert [corpus.manifest["statistics"][split] for split in ("train", "eval")] == [4, len(HELD_OUT)]


def test_a_conversation_and_its_tokens_have_the_same_prompt(prepared, tmp_path):
    tree = prepared([{"messages": chat("red", "green")}]).tree(0)
    as_tokens = {"input_ids": tree.tokens.tolist(), "loss_mask": tree.kinds.tolist()}
    for first, second in ((HELD_OUT[0], as_tokens), (as_tokens, HELD_OUT[0])):
        held_out = str(tiny.write_jsonl(tmp_path / "eval.jsonl", [first]))
        assert reasons(prepared([second, {"text": "red bag"}], eval_path=held_out)) == {0: PROMPT}


@pytest.mark.parametrize("group_by", [None, "task"])
def test_an_arm_s_own_data_does_not_train_on_the_job_s_eval_rows(prepared, qwen, tmp_path, group_by):
    rows = [row | {"task": row["id"]} for row in tiny.dialogues(40)]
    job = prepared(rows, eval_fraction=0.4, group_by=group_by)
    prompts = [row | {"messages": row["messages"][:2]} for row in rows]
    reworded = [row | {"id": f"{row['id']}b", "messages": chat(f"Again {row['id']}")} for row in rows]
    path = str(tiny.write_jsonl(tmp_path / "own.jsonl", prompts + reworded))
    settings = DataSettings(path=path, eval_fraction=0, group_by=group_by, chat_template="chatml-tools")
    prepare(settings, qwen, tmp_path / "own", held_out=job.folder, workers=1)
    own, allowed = Corpus(tmp_path / "own"), ids_of(job, TRAIN)
    assert ids_of(own) == allowed + [f"{id}b" for id in (allowed if group_by else ids_of(job))]
    dropped = own.manifest["statistics"]["dropped"]
    assert dropped["with a prompt that is in the job's eval split"] == len(ids_of(job, EVAL)) > 5


def test_an_empty_train_split_is_not_filled_with_the_job_s_eval_rows(prepared, qwen, tmp_path):
    rows = tiny.dialogues(20)
    job = prepared(rows, eval_fraction=0.4)
    path = tiny.write_jsonl(tmp_path / "own.jsonl", [row for row in rows if row["id"] in ids_of(job, EVAL)])
    with pytest.raises(KdhpcError, match=r"No row is left to train on.*the job's eval split"):
        prepare(DataSettings(path=str(path), eval_fraction=0.4), qwen, tmp_path / "own", held_out=job.folder)


def test_beginnings_agree_with_comparing_every_pair():
    for seed in range(30):
        chance, beginnings, held = random.Random(seed), PrefixSet(), []
        for _ in range(40):
            values = chance.choices([0, 1, 2**31 - 1], k=chance.randint(0, 7))
            expected = any(values[: len(other)] == other for other in held)
            assert beginnings.has_prefix_of(np.array(values, np.int32)) == expected
            if len(values) > 2 and chance.random() < 0.3:
                beginnings.add(np.array(values, np.int32))
                held.append(values)
