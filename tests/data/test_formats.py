"""Other tools' formats and files give the tokens of the same conversation in OpenAI's layout."""

import csv
import gzip
import json
import random
import re

import pandas
import pyarrow
import pyarrow.parquet
import pytest

from kdhpc.data.layouts import read_layout
from kdhpc.data.rows import BadRow, Dropped, Fields
from kdhpc.data.sources import keyed_settings, passed_over, rows_of, source_files
from kdhpc.errors import KdhpcError
from kdhpc.spec.sections import DataSettings, Source
from tests import tiny
from tests.data import writers
from tests.data.helpers import TOOLS, dialogue, ids_of, row_tokeniser

WRITERS = [*writers.ROWS, *writers.LOGS]
FREE_FORM = {"arguments", "args", "parameters", "tools", "toolConfig", "tool_definitions"}  # any key in these is read
NOT_FOR_THE_MODEL = {"info", "trajectory", "response_metadata", "final_metrics", "snapshot", "additional_kwargs"}


def conversation(seed, writer):
    messages = dialogue(seed, reasoning=True, system=writer is not writers.claude_code)
    for message in messages:  # tags cannot hold the line breaks at a text's edges
        for key in {"content", "reasoning_content"} & message.keys():
            message[key] = message[key] and f"({message[key]})"
    return messages, TOOLS if seed % 3 and writer in writers.ROWS else []


def read(path, **source):
    """The conversation and the notes of each row."""
    rows = [Fields(raw.parse(), {}) for raw in rows_of(Source(path=str(path), **source))]
    return [(read_layout(fields), fields.notes()) for fields in rows]


def texts(conversation):
    return [message["content"] for message in conversation.messages]


@pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer.__name__)
def test_random_conversations_give_equal_tokens_in_every_format(qwen, tmp_path, writer):
    convert = row_tokeniser(qwen, chat_template="chatml-tools")
    for seed in range(25):
        messages, tools = conversation(seed, writer)
        path = tiny.write_jsonl(tmp_path / "a.jsonl", writer(messages, tools))
        assert read(path) == [((messages, json.dumps(tools) if tools else "", {}), [])]
        [raw] = rows_of(Source(path=str(path)))
        assert convert(raw.parse()).tree.digest() == convert({"messages": messages, "tools": tools}).tree.digest()


def objects(value):
    """Each row, message, part and call."""
    if isinstance(value, list):
        for item in value:
            yield from objects(item)
    elif isinstance(value, dict) and value.get("type") not in ("event_msg", "session", "session_meta"):
        if "snapshot" not in value:
            yield value
        for key, item in value.items():
            is_arguments = key in ("input", "response") and isinstance(item, dict) and {"query", "output"} & set(item)
            if key not in FREE_FORM | NOT_FOR_THE_MODEL and not is_arguments:
                yield from objects(item)


@pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer.__name__)
def test_a_key_that_is_planted_anywhere_is_read_or_named(tmp_path, writer):
    missed = set()
    for seed in range(60):
        chance = random.Random(seed)
        rows = json.loads(json.dumps(writer(*conversation(seed, writer))))
        host, key = chance.choice(list(objects(rows))), chance.choice(["aside", "reviewerSays", "skip_me"])
        host[key] = chance.choice(["some words", True, False, 0, ["some words"], {"inner": "some words"}])
        [(found, notes)] = read(tiny.write_jsonl(tmp_path / "a.jsonl", rows))
        if key not in str(found) and (len(notes) != 1 or f"`{key}` is not read" not in notes[0]):
            missed.add((*host, *notes))
    assert not missed


@pytest.mark.parametrize("writer", [writers.gemini, writers.bedrock, writers.atif, writers.langchain_dicts])
def test_a_table_s_padding_changes_nothing(tmp_path, writer):
    rows = [writer(*conversation(seed, writer))[0] for seed in (1, 2, 4, 5)]
    rows = json.loads(re.sub(r'"(\w+)": \{\}', r'"\1": null', json.dumps(rows)))  # Parquet has no empty objects
    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(rows)), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == read(tiny.write_jsonl(tmp_path / "a.jsonl", rows))


def test_xlam_s_answers_are_calls_and_its_parameters_a_schema():
    parameters = {"day": {"type": "str"}, "at": {"type": "List[int], optional", "default": ""}}
    row = {
        "query": "Open?",
        "tools": json.dumps([{"name": "hours", "parameters": parameters}]),
        "answers": json.dumps([{"name": "hours", "arguments": {"day": "Sunday"}}]),
    }
    for names in ({}, {"question": "query", "answer": "answers"}):
        messages, tools, _ = read_layout(Fields(row, names))
        assert messages[1]["tool_calls"][0]["function"] == {"name": "hours", "arguments": {"day": "Sunday"}}
        assert json.loads(tools)[0]["function"]["parameters"] == {
            "type": "object",
            "properties": {"day": {"type": "string"}, "at": {"type": "array", "default": ""}},
            "required": ["day"],
        }


def test_what_no_model_wrote_in_a_trajectory_is_context():
    steps = [
        {"source": "user", "message": "a"},
        {"source": "agent", "message": "b", "is_copied_context": True, "observation": {"results": [{"content": "c"}]}},
        {"source": "agent", "message": "d"},
    ]
    history = [
        {"role": "user", "content": "a", "is_demo": True},
        {"role": "assistant", "content": "b", "is_demo": True},
        {"role": "user", "content": "c"},
        {"role": "assistant", "content": "d"},
        {"role": "exit", "content": "Submitted"},
    ]
    for row in ({"steps": steps}, {"trajectory": [{"action": "d"}], "history": history}):
        assert [tuple(m.values()) for m in read_layout(Fields(row, {})).messages] == [
            ("user", "a"), ("assistant", "b", 0), ("user", "c"), ("assistant", "d"),
        ]  # fmt: skip


def line(uuid, parent, role, content, id=None, **more):
    message = {"role": role, "content": content, "id": id}
    return {"type": role, "sessionId": "s", "uuid": uuid, "parentUuid": parent, "message": message, **more}


def test_a_log_gives_what_the_model_saw(tmp_path):
    def call(id):
        return [{"type": "tool_use", "id": id, "name": "ls", "input": {}}]

    def result(id):
        return [{"type": "tool_result", "tool_use_id": id, "content": id}]

    lines = [
        line("1", None, "user", "Go"),
        line("2", "1", "assistant", call("A"), "m1"),
        line("3", "2", "user", result("A")),
        line("4", "2", "assistant", call("B"), "m1"),
        line("s1", None, "user", "Subtask", isSidechain=True),
        line("5", "4", "user", result("B")),
        line("5", "4", "user", result("B")),
        line("6", "5", "assistant", "Done"),
        line("7", "6", "user", "Rewound"),
        line("8", "7", "assistant", "Also rewound"),
        line("9", "6", "user", "More"),
        line("10", "9", "assistant", "API Error: 529", isApiErrorMessage=True),
        line("11", "10", "assistant", "Here"),
        {"type": "system", "subtype": "compact_boundary", "uuid": "12", "parentUuid": None, "sessionId": "s"},
        line("13", "12", "user", "Summary", isCompactSummary=True),
        line("14", "13", "assistant", "Later"),
        line("15", None, "user", "Other") | {"sessionId": "t"},
        line("16", "15", "assistant", "Session") | {"sessionId": "t"},
    ]
    (first, notes), *others = read(tiny.write_jsonl(tmp_path / "a.jsonl", lines))
    assert texts(first) == ["Go", "", "A", "B", "Done", "More", "Here"] and len(first.messages[1]["tool_calls"]) == 2
    assert all(any(word in note for note in notes) for word in ("subagents", "abandoned branch", "model's place"))
    assert [texts(other) for other, _ in others] == [["Summary", "Later"], ["Other", "Session"]]


def test_a_damaged_or_empty_log_is_one_bad_or_dropped_row(tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [line("1", None, "user", "Go")])
    path.write_text(path.read_text() + '{"type": "assist')
    with pytest.raises(BadRow, match="in line 2, the row is not valid JSON"):
        read(path)
    with pytest.raises(Dropped, match="no message"):
        read(tiny.write_jsonl(path, [{"type": "summary", "summary": "Hours", "leafUuid": "1"}]))


def test_files_of_bare_messages(tmp_path):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    (tmp_path / "a.json").write_text(json.dumps(writers.langchain_dicts(turns, [])[0]["messages"], indent=1))
    tiny.write_jsonl(tmp_path / "b.jsonl", [turns, turns])
    table = "conversation_id,role,content\n1,user,a\n1,assistant,b\n2,user,a\n2,assistant,b\n"
    (tmp_path / "c.csv").write_text(table)
    assert read(tmp_path) == [((turns, "", {}), [])] * 5
    assert len(list(rows_of(Source(path=str(tmp_path / "c.csv"), fields={"text": "content"})))) == 4
    (tmp_path / "c.csv").write_text(table + "1,user,c\n")
    with pytest.raises(BadRow, match="session 1 do not stand together"):
        read(tmp_path)


def test_a_batch_s_results_find_their_requests(prepared, tmp_path):
    rows = [writers.chat_batch(dialogue(n), TOOLS)[0] | {"custom_id": f"q{n}"} for n in range(5)]
    results = [
        {"custom_id": row["custom_id"], "response": row.pop("response"), "error": row.pop("error")} for row in rows
    ]
    results[2] |= {"response": None, "error": {"code": "batch_expired"}}
    results[3]["response"] = {"status_code": 429, "body": {"error": {}}}
    (folder := tmp_path / "batch").mkdir()
    tiny.write_jsonl(folder / "requests.jsonl", rows)
    output = tiny.write_jsonl(folder / "output.jsonl", results[3::-1])
    corpus, expected = prepared(folder), prepared([{"messages": dialogue(n), "tools": TOOLS} for n in range(2)])
    assert ids_of(corpus) == ["q0", "q1"] and corpus.rows["digest"].tolist() == expected.rows["digest"].tolist()
    assert corpus.manifest["statistics"]["dropped"] == {"its request failed or has no result": 3}
    with pytest.raises(KdhpcError, match="lacks its request"):
        prepared(output)
    tiny.write_jsonl(folder / "more.jsonl", [results[0] | {"custom_id": "stray"}])
    with pytest.raises(KdhpcError, match=r"more.jsonl:1: no request has the `custom_id` 'stray'"):
        prepared(folder)
    tiny.write_jsonl(folder / "more.jsonl", results[:1])
    with pytest.raises(KdhpcError, match="the same `custom_id`, 'q0'"):
        prepared(folder)


PAIRS = [{"prompt": ' Say "a", b;\tc\nd', "response": "007"}, {"prompt": "Café?", "response": "NA"}]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_spreadsheets_give_the_rows_that_json_does(tmp_path, separator, encoding):
    path = tmp_path / ("a.tsv" if separator == "\t" else "a.CSV")
    with path.open("w", encoding=encoding, newline="") as file:
        rows = [["Prompt", "Response ", ""], *([*pair.values(), ""] for pair in PAIRS), ["", "", ""]]
        csv.writer(file, delimiter=separator).writerows(rows)
    (tmp_path / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert read(tmp_path) == 2 * read(tiny.write_jsonl(tmp_path / "a.jsonl", PAIRS))


@pytest.mark.parametrize("title", ["Tickets of May,\n,\n", "sep=;\n", "\n# Exported, 1 May\n"])
def test_a_title_above_the_header_changes_nothing(tmp_path, title):
    (tmp_path / "a.csv").write_text(f"{title}prompt;response\na;b\n")
    [raw] = rows_of(Source(path=str(tmp_path)))
    assert raw.parse() == {"prompt": "a", "response": "b"} and raw.place.endswith(f":{len(title.splitlines()) + 2}")


def test_a_spreadsheet_s_cells_may_be_messages_flags_and_numbers(prepared, tmp_path):
    rows = [
        {"id": n, "prompt": dialogue(n, calls=0)[:-1], "completion": "Yes", "label": n != 1, "trial": n // 3}
        for n in range(4)
    ]
    pandas.DataFrame(rows).to_csv(tmp_path / "a.csv")
    corpus, expected = (prepared(data, where={"trial": 0}) for data in (tmp_path / "a.csv", rows))
    assert ids_of(corpus) == ["0", "2"] and corpus.rows["digest"].tolist() == expected.rows["digest"].tolist()


def test_the_files_that_a_folder_passes_over_are_named(tmp_path):
    (tmp_path / "deep").mkdir()
    for name in ("a.jsonl", "b.csv", "c.traj", "deep/d.xlsx", "e.jsonl.bak", ".f.jsonl", ".DS_Store"):
        (tmp_path / name).touch()
    assert [file.name for file in source_files(DataSettings(path=str(tmp_path)))] == ["a.jsonl", "b.csv", "c.traj"]
    [sentence] = passed_over(Source(path=str(tmp_path)))
    assert "not read: .f.jsonl, deep/d.xlsx, e.jsonl.bak." in sentence
    assert passed_over(Source(path=str(tmp_path / "*.jsonl"))) == []


CONVERTER = """
def to_pair(row):
    if row["ticket"] != "spam":
        return {"prompt": row["ticket"], "completion": row["replies"][-1]}
"""


def test_a_function_of_the_user_s_converts_rows(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_tickets.py").write_text(CONVERTER)
    rows = [{"ticket": ticket, "replies": ["x", "y"], "team": "t"} for ticket in ("late", "spam")]
    corpus = prepared(rows, workers=2, convert="own_tickets:to_pair", keep=["team"], where={"team": "t"})
    assert [m["content"] for m in corpus.messages(0)] == ["late", "y"] and corpus.record(0)["columns"] == {"team": "t"}
    assert corpus.manifest["statistics"]["dropped"] == {"left out by data.convert": 1}
    with pytest.raises(KdhpcError, match=r"jsonl:1: own_tickets:to_pair raised KeyError: 'replies'"):
        prepared([{"ticket": "late"}], convert="own_tickets:to_pair")
    path = str(tiny.write_jsonl(tmp_path / "a.jsonl", rows))
    settings = DataSettings(path={"path": path, "convert": "own_tickets:to_pair"})
    assert source_files(settings)[-1] == tmp_path / "own_tickets.py"
    assert keyed_settings(settings) != keyed_settings(DataSettings(path=path))
