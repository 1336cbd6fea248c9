import contextlib
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kdhpc.data.rows import BadRow, Dropped
from tests.data.helpers import row_tokeniser, supervised_text
from tests.shared_data import SHARED, needs_shared

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
OSLO, ROME = ({"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Rome"))


def log(role, content, **more):
    return {"role": role, "content": content, **more}


def openai(calls=None, **system):
    calls = calls or [{"id": id, "type": "function", "function": f} for id, f in (("a", OSLO), ("b", ROME))]
    return [
        log("system", "Be brief.", **system),
        log("user", "Weather?"),
        log("assistant", "Wait.", reasoning_content="Two cities.", tool_calls=calls),
        log("tool", "cold", tool_call_id="a"),
        log("tool", '{"warm": true}', tool_call_id="b"),
        log("assistant", "Mixed."),
    ]


def as_text(function):
    return function | {"arguments": json.dumps(function["arguments"], separators=(",", ":"))}


PADDED_PROPERTIES = {"city": {"type": "string", "enum": None}, "n": None}
PADDED = {"strict": None, "parameters": SCHEMA | {"required": None, "properties": PADDED_PROPERTIES}}
TOOL_LAYOUTS = {
    "strings": {"trajectory": json.dumps(openai(json.dumps([as_text(OSLO), ROME]))), "tools": json.dumps([FUNCTION])},
    "lists of strings": {"traj": [json.dumps(m) for m in openai()], "tools": [json.dumps(TOOLS[0])]},
    "tools on the system message": {"messages": openai(tools=json.dumps(TOOLS)), "tools": None},
    "padded": {
        "messages": [
            dict.fromkeys(["name", "tool_calls", "function_call", "weight", "audio"]) | message
            for message in openai([f | {"arguments": f["arguments"] | {"n": None}} for f in (OSLO, ROME)])
        ],
        "tools": [{"function": PADDED | FUNCTION | PADDED, "type": "function"}],
    },
    "other case": {"messages": [m | {"role": m["role"].title() + " "} for m in openai()], "functions": [FUNCTION]},
    "parts": {
        "messages": [
            m | {"content": [{"type": "text", "text": m["content"][:2]}, {"type": "text", "text": m["content"][2:]}]}
            for m in openai()
        ],
        "tools": TOOLS,
    },
    "sharegpt": {
        "system": "Be brief.",
        "tools": json.dumps([FUNCTION]),
        "conversations": [
            {"from": "human", "value": "Weather?"},
            {"from": "gpt", "value": "Wait.", "reasoning": "Two cities."},
            {"from": "function_call", "value": json.dumps([OSLO, ROME])},
            {"from": "observation", "value": "cold"},
            {"from": "observation", "value": {"warm": True}},
            {"from": "gpt", "value": "Mixed."},
        ],
    },
    "anthropic": {
        "system": [{"type": "text", "text": "Be brief."}],
        "tools": [{"name": "weather", "description": "Tells it.", "input_schema": SCHEMA}],
        "messages": [
            log("user", "Weather?"),
            log(
                "assistant",
                [
                    {"type": "thinking", "thinking": "Two cities.", "signature": "x"},
                    {"type": "text", "text": "Wait."},
                    {"type": "tool_use", "id": "t1", "name": "weather", "input": OSLO["arguments"]},
                    {"type": "tool_use", "id": "t2", "name": "weather", "input": ROME["arguments"]},
                ],
            ),
            log(
                "user",
                [
                    {"type": "tool_result", "tool_use_id": "t1", "content": [{"type": "text", "text": "cold"}]},
                    {"type": "tool_result", "tool_use_id": "t2", "content": '{"warm": true}'},
                ],
            ),
            log("assistant", [{"type": "text", "text": "Mixed."}]),
        ],
    },
    "prompt and completion": {"prompt": openai()[:2], "completion": openai()[2:], "tools": TOOLS},
}


@pytest.fixture(scope="module")
def convert(qwen):
    return row_tokeniser(qwen)


def same(first, second):
    return (first.tree.digest(), first.identity, first.prompt) == (second.tree.digest(), second.identity, second.prompt)


@pytest.mark.parametrize("layout", TOOL_LAYOUTS)
def test_one_conversation_gives_the_same_tokens_in_every_layout(convert, layout):
    assert same(convert(TOOL_LAYOUTS[layout]), convert({"messages": openai(), "tools": TOOLS}))


@pytest.mark.parametrize(
    ("row", "fields"),
    [
        ({"instruction": "Add", "input": "1 2", "output": "3"}, {}),
        ({"instruction": "Add\n\n1 2", "input": "", "output": "3", "text": "ignored"}, {}),
        ({"prompt": "Add\n\n1 2", "completion": "3", "messages": None}, {}),
        ({"prompt": "Add\n\n1 2", "response": "3", "messages": float("nan")}, {}),
        ({"question": "Add\n\n1 2", "answer": 3, "image": "registry/python:3"}, {}),
        ({"q": "Add\n\n1 2", "a": {"text": "3"}, "text": "ignored"}, {"prompt": "q", "completion": "a.text"}),
        ({"problem": "Add\n\n1 2", "solution": "3", "answer": "x"}, {"question": "problem", "answer": "solution"}),
        ({"question": "Add\n\n1 2", "solution": "3", "answer": "x"}, {"completion": "solution"}),
        (
            {"chat": [{"who": "user", "says": "Add\n\n1 2"}, {"who": "ai", "says": "3"}], "tools": TOOLS},
            {"messages": "chat", "role": "who", "content": "says", "tools": None},
        ),
    ],
)
def test_a_prompt_and_its_answer(qwen, convert, row, fields):
    expected = convert({"messages": [log("user", "Add\n\n1 2"), log("assistant", "3")]})
    assert same(row_tokeniser(qwen, fields=fields)(row), expected)


def test_null_absent_and_empty_content_are_alike(convert):
    first, *others = (
        convert({"messages": [log("user", "Weather?"), {"role": "assistant", **call, **content}]})
        for content in ({}, {"content": None}, {"content": ""}, {"content": []})
        for call in ({"tool_calls": [OSLO]}, {"function_call": as_text(OSLO)})
    )
    assert all(same(first, other) for other in others)


def test_true_nulls_stay(convert):
    schema = {"type": "object", "properties": {"city": {"default": None}}}
    messages = openai([{"name": "weather", "arguments": {"city": None}}])
    text = convert.tokenizer.decode(
        convert({"messages": messages, "tools": [FUNCTION | {"parameters": schema}]}).tree.tokens
    )
    assert '{"default": null}' in text and '{"city": null}' in text


def test_results_find_their_calls_when_ids_are_reused_or_out_of_order(prepared):
    calls = [{"id": "x", "name": "first"}, {"id": "y", "name": "second"}]
    exchange = [log("assistant", "", tool_calls=calls), *(log("tool", id, tool_call_id=id) for id in "yx")]
    messages = prepared([{"messages": [log("user", "Go"), *exchange, *exchange]}]).messages(0)
    assert [(m["content"], m["name"], m["tool_call_id"][-1]) for m in messages if m["role"] == "tool"] == [
        ("x", "first", "1"), ("y", "second", "2"), ("x", "first", "3"), ("y", "second", "4"),
    ]  # fmt: skip


def test_turns_that_are_only_context(convert):
    turns = [log("user", "a"), log("assistant", "FIRST"), log("user", "b"), log("assistant", "LAST")]
    for row in (
        {"messages": [turns[0], turns[1] | {"weight": 0}, *turns[2:]]},
        {"messages": turns[1:]},
        {"prompt": turns[:3], "completion": "LAST"},
    ):
        tree = convert(row).tree
        assert "FIRST" in convert.tokenizer.decode(tree.tokens)
        assert supervised_text(convert.tokenizer, tree) == "<think>\n\n</think>\n\nLAST<|im_end|>"
    with pytest.raises(Dropped, match="no supervised"):
        convert({"messages": [turns[0], turns[1] | {"weight": 0}]})
    alpaca = {"history": [["a", "FIRST"]], "instruction": "b", "output": "LAST"}
    assert same(convert(alpaca), convert({"messages": turns}))


@pytest.mark.parametrize("text", ["red bag", "<s>red bag<|im_end|>"])
def test_plain_text_is_all_supervised_through_one_end_token(convert, text):
    tree = convert({"text": text}).tree
    assert convert.tokenizer.decode(tree.tokens) == "<s>red bag<|im_end|>"
    assert tree.targets.tolist() == list(range(1, len(tree)))


@pytest.mark.parametrize(
    ("more", "tokens", "targets"),
    [
        ({}, [5, 6, 7, 8], [1, 2, 3]),
        ({"loss_mask": [True, False, True, False]}, [5, 6, 7], [2]),
        ({"labels": [-100, -100, 7, 8]}, [5, 6, 7, 8], [2, 3]),
        ({"attention_mask": [0, 1, 1, 1], "assistant_masks": "[0, 0, 0, 1]"}, [6, 7, 8], [2]),
    ],
)
def test_tokens_with_a_mask_or_labels(convert, more, tokens, targets):
    tree = convert({"input_ids": [5, 6, 7, 8], "text": "ignored", **more}).tree
    assert (tree.tokens.tolist(), tree.targets.tolist()) == (tokens, targets)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"dialogue": []}, "columns are dialogue.*data.fields"),
        ({"messages": []}, "empty"),
        ({"messages": [log("user", "a")] * 5001}, "more than 5,000 messages"),
        ({"messages": "[{"}, "not valid JSON"),
        ({"messages": [3]}, "must hold objects"),
        ({"messages": [log("user", "a"), log("robot", "b")]}, 'message 2: the role "robot"'),
        ({"messages": [{"role": "user", "message": "a"}]}, "data.fields.content: message"),
        ({"messages": [log("user", [{"type": "image_url", "image_url": {}}])]}, "image_url"),
        ({"messages": [log("user", [{"type": "input_audio"}])]}, "input_audio"),
        ({"messages": [log("tool", [{"type": "image", "source": {}}])]}, "image"),
        ({"messages": [log("user", "a", images=["x"])]}, "images"),
        ({"messages": [log("user", "<image>")], "images": ["a.png"]}, "images"),
        ({"messages": openai([{"name": "weather", "arguments": "{city"}])}, "call to weather is not valid JSON"),
        ({"messages": openai([{"name": "weather", "arguments": [1]}])}, "must be an object"),
        ({"messages": openai([{"arguments": {}}])}, "no name"),
        ({"messages": [log("user", "a"), log("assistant", "b", weight=0.5)]}, "weight"),
        ({"prompt": "a", "completion": ["b", "c"]}, "several"),
        ({"input_ids": [1, 10**6]}, "outside the tokenizer"),
        ({"input_ids": [[1, 2]]}, "flat list"),
        ({"input_ids": [1, 2, 10**30]}, "below 2"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "not shifted"),
        ({"input_ids": [1, 2, 3], "loss_mask": [1, 1]}, "has 2 values"),
    ],
)
def test_bad_rows_name_their_cause(convert, row, cause):
    with pytest.raises(BadRow, match=cause):
        convert(row)


@given(st.data())
@settings(max_examples=300)
def test_any_value_anywhere_gives_a_tree_or_a_cause(convert, data):
    row = json.loads(json.dumps(data.draw(st.sampled_from([*TOOL_LAYOUTS.values(), {"input_ids": [1, 2, 3]}]))))
    parent, key = row, data.draw(st.sampled_from(list(row)))
    while isinstance(parent[key], dict | list) and parent[key] and data.draw(st.integers(0, 3)):
        parent = parent[key]
        key = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
    parent[key] = data.draw(st.sampled_from([None, 0, 1.5, True, "", "x", "[1]", [], [None], [[]], {}, {"a": []}]))
    with contextlib.suppress(BadRow, Dropped):
        assert len(convert(row).tree) > 1


def said(row):
    """What the assistant says and calls in a sample row, read without kdhpc."""
    if answer := row.get("output") or row.get("completion"):
        return [answer]
    found = []
    for message in row.get("messages") or row.get("traj") or row["conversations"]:
        role, content = message.get("role") or message["from"], message.get("content") or message.get("value") or ""
        calls = [call["function"] for call in message.get("tool_calls") or []]
        if role == "function_call":
            found.append(json.dumps(json.loads(content), ensure_ascii=False))
        elif role in ("assistant", "gpt") and isinstance(content, list):
            found += [part["text"] for part in content if part["type"] == "text"]
            found += [json.dumps({"name": p["name"], "arguments": p["input"]}) for p in content if "input" in p]
        elif role in ("assistant", "gpt"):
            found += [content] * bool(content)
            calls = [{"name": call["name"], "arguments": json.loads(call["arguments"])} for call in calls]
            found += [json.dumps(call, ensure_ascii=False) for call in calls]
    return found


@needs_shared
@pytest.mark.parametrize("file", sorted(SHARED.glob("layouts/*")), ids=lambda file: file.name)
def test_the_samples_supervise_what_the_assistant_said_and_no_more(prepared, qwen, file):
    text = file.read_text(encoding="utf-8")
    rows = json.loads(text) if file.suffix == ".json" else [json.loads(line) for line in text.split("\n") if line]
    rows = [json.loads(row) for row in dict.fromkeys(map(json.dumps, rows))]
    corpus = prepared(file, chat_template="chatml-tools", max_tokens=10**6)
    tokenizer = row_tokeniser(qwen).tokenizer
    assert len(corpus) == len(rows)
    for number, row in enumerate(rows):
        tree = corpus.tree(number)
        supervised = supervised_text(tokenizer, tree)
        for words in said(row):
            assert words in supervised
            supervised = supervised.replace(words, "", 1)
        assert not re.sub(r"</?tool_call>|<\|im_end\|>|\n", "", supervised)
        tools = row.get("tools") or []
        assert len(corpus.tools(number)) == len(json.loads(tools) if isinstance(tools, str) else tools)
        assert "null" not in json.dumps(corpus.tools(number))
