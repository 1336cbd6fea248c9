"""Every column and message key is read, known to be metadata, or named; and what is read has one meaning."""

import contextlib
import json
import random
import re
from pathlib import Path

import pytest
import yaml

from kdhpc.data.layouts import read_layout
from kdhpc.data.rows import BadRow, Dropped, Fields
from kdhpc.data.sources import rows_of, with_defaults
from kdhpc.spec.sections import DataSettings, Source
from tests.data import writers
from tests.data.helpers import TOOLS, dialogue
from tests.shared_data import SHARED, needs_shared


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def read(row, **settings):
    """The conversation in short, with targets in brackets and reasoning in braces, and the notes on it."""
    settings = DataSettings(path="unused", **settings)
    fields = Fields.of(row, with_defaults(settings.path[0], settings), settings)
    words = []
    for m in read_layout(fields).messages:
        text = (f"{{{m['reasoning_content']}}}" if "reasoning_content" in m else "") + m["content"]
        text += "".join(f"{call['function']['name']}()" for call in m.get("tool_calls", ()))
        words.append(f"[{text}]" if m["role"] == "assistant" and "weight" not in m else text)
    return " ".join(words), fields.notes()


CHAT = [user("a"), assistant("b"), user("c"), assistant("d")]
REJECTED = [*CHAT[:3], assistant("x")]
TWO_CALLS = assistant("", tool_calls=[{"id": name, "name": name} for name in "fg"])
RUN = [user("a"), assistant("", tool_calls=[{"name": "f"}])]
CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'


def masked(**mask):
    return {"messages": [CHAT[0], CHAT[1] | mask, *CHAT[2:]]}


def answer(content, **more):
    return {"messages": [user("a"), assistant(content, **more)]}


@pytest.mark.parametrize(
    "row",
    [
        *(
            masked(**{key: off})
            for key in ("weight", "loss", "loss_mask", "loss_weight", "train")
            for off in (0, False)
        ),
        masked(masked=True),
        masked(loss_scale=0.0),
        masked(ignore=True),
        {"messages": CHAT, "train_mask": [False, False, False, True]},
        {"messages": CHAT, "rejected_response": "x"},
        masked(training="false"),
        {"messages": [m | {"mask": m["content"] == "d"} for m in CHAT]},
        {"messages": [m | {"mask": m["content"] != "d"} for m in CHAT]},
        {"messages": CHAT, "loss_mask": [0, 0, 0, 1]},
        {"messages": CHAT, "loss_weights": "[0.0, 1.0]"},
        {"messages": CHAT[:3], "response": "d"},
        {"messages": CHAT[:3], "chosen": assistant("d"), "rejected": assistant("x")},
        {"prompt": CHAT[:3], "chosen": [assistant("d")], "rejected": [assistant("x")]},
        {"prompt": "a", "chosen": CHAT, "rejected": REJECTED, "messages": CHAT, "score_chosen": 1},
        {"chosen": CHAT, "rejected": REJECTED},
        {"chosen_messages": CHAT, "rejected_messages": REJECTED},
        {"input": {"messages": CHAT[:3]}, "preferred_output": CHAT[3:], "non_preferred_output": REJECTED[3:]},
        {"instruction": "c", "history": [["a", "b"]], "chosen": "d", "rejected": "x"},
        {
            key: f"\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant: {last}"
            for key, last in (("chosen", "d"), ("rejected", "x"))
        },
    ],
)
def test_masks_and_preference_rows_leave_the_last_answer(row):
    assert read(row) == ("a b c [d]", [])


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "c", "response": "d", "history": [["a", "b"]]}, "a [b] c [d]"),
        ({"query": "c", "response": "d", "chat_history": CHAT[:2]}, "a [b] c [d]"),
        ({"question": "a", "context": ["b", "c"], "answer": "d"}, "a\n\nb\n\nc [d]"),
        ({"prompt": "a", "input": "b", "context": "c", "output": "d"}, "a\n\nb\n\nc [d]"),
        ({"question": "a", "reasoning": "b", "answer": "c"}, "a [{b}c]"),
        ({"text": "a", "response": "b"}, "a [b]"),
        ({"input": "a", "output": "b"}, "a [b]"),
        ({"question": "a", "solution": "b"}, "a [b]"),
        ({"System Prompt": "s", "Question": "a", "ANSWER": "b"}, "s a [b]"),
        ({"prompt": "a", "completion": "b", "response": "b", "output": "", "label": True}, "a [b]"),
        ({"input": CHAT, "response": "d<|im_end|>\n"}, "a [b] c [d]"),
        ({"messages": CHAT, "prompt": "a", "reward": 1, "resolved": False, "runId": "r"}, "a [b] c [d]"),
        ({"prompt": "c", "response": "d", "history": CHAT[:3]}, "a [b] c [d]"),
        ({"instruction": "a", "input": {"b": 1}, "output": "c"}, 'a\n\n{"b": 1} [c]'),
        ({"dialogue": CHAT}, "a [b] c [d]"),
        ({"trajectory": {"messages": CHAT}, "reward": 1}, "a [b] c [d]"),
        ({"input": json.dumps(CHAT), "response": "d"}, "a [b] c [d]"),
        ({"prompt": json.dumps(CHAT[:1]), "completion": json.dumps(CHAT[1:2])}, "a [b]"),
        ({"prompt": "a", "chosen": json.dumps(CHAT[1]), "rejected": json.dumps(CHAT[3])}, "a [b]"),
        ({"prompt": "a", "completion": json.dumps(CHAT)}, f"a [{json.dumps(CHAT)}]"),
        ({"messages": CHAT[:2], "response": "<think>c</think>b"}, "a [{c}b]"),
        ({"prompt": "a", "completion": "<think>b</think>c", "reasoning": "b"}, "a [{b}c]"),
        ({"prompt": "a", "completion": assistant("c", loss=False), "reasoning": "b"}, "a {b}c"),
        (answer("c", tool_calls=[{"name": "f"}], tool_responses=[{"name": "f", "response": "b"}]), "a [f()] b [c]"),
        ({"prompt": "Translate: a", "input": "a", "output": "b"}, "Translate: a [b]"),
        ({"prompt": "Add 1 to this", "input": "1", "output": "2"}, "Add 1 to this\n\n1 [2]"),
        ({"messages": CHAT[:1], "answer": 42}, "a [42]"),
        ({"messages": CHAT, "weights": [0.2, 0.3, 0.5]}, "a [b] c [d]"),
        ({"messages": CHAT[:1], "response": json.dumps({"choices": [{"message": CHAT[1]}]})}, "a [b]"),
        ({"request": json.dumps({"messages": CHAT[:1]}), "response": '{"b": 1}'}, 'a [{"b": 1}]'),
        (
            {
                "messages": [user("a"), assistant("b")],
                "response": assistant([{"type": "text", "text": "c"}], type="message"),
            },
            "a [bc]",
        ),
        (answer("", response="c", thought="b"), "a [{b}c]"),
        (answer("b, so c", thought="b"), "a [b, so c]"),
        (answer("re.sub(r'.*?</think>', '', s)"), "a [re.sub(r'.*?</think>', '', s)]"),
        (answer("```\n</think>\n```"), "a [```\n</think>\n```]"),
        (answer("b</think>c"), "a [{b}c]"),
        (answer("b\n<tool_call><function=f></tool_call>", tool_calls=[{"name": "f"}]) | {"tools": TOOLS}, "a [bf()]"),
        ({"messages": [user("a"), {"from": "function_call", "value": f"<think>b</think>\n{CALL}"}]}, "a [{b}f()]"),
        ({"context": CHAT[:2], "question": "c", "answer": "d"}, "a [b] c [d]"),
        (
            {"messages": [user("a"), assistant("", tool_calls=[{"name": "f"}]), {"role": "tool", "content": []}]},
            "a [f()] []",
        ),
        ({"instructions": "s", "input": "a"}, "s a"),
        (answer("<think>\nb\n</think>\n\nc"), "a [{b}c]"),
        (answer(" <think> b </think> c"), "a [{b}c]"),
        (answer("b\n</think>\n\nc"), "a [{b}c]"),
        (answer("<think>\n\n</think>\n\nc"), "a [c]"),
        (answer("<think>b</think>c", reasoning_content="b"), "a [{b}c]"),
        (answer("End it with `</think>`."), "a [End it with `</think>`.]"),
        (answer("Use <think>b</think>."), "a [Use <think>b</think>.]"),
        (answer("c", reasoning="b", reasoning_details=[{"type": "reasoning.text", "text": "b"}]), "a [{b}c]"),
        (answer(CALL), f"a [{CALL}]"),
        (answer(f"b\n{CALL}") | {"tools": TOOLS}, "a [bf()]"),
        (answer(CALL, tool_calls=[{"name": "f"}]) | {"tools": TOOLS}, "a [f()]"),
        (answer("<tool_call>f()</tool_call>") | {"tools": TOOLS}, "a [<tool_call>f()</tool_call>]"),
        ({"messages": [user("a"), assistant(CALL), user("<tool_response>\nb\n</tool_response>")]}, "a [f()] b"),
        ({"messages": [user("a"), assistant("b"), assistant(""), assistant("c")]}, "a [b\n\nc]"),
        ({"messages": [user("a"), assistant("b", loss=False), assistant("c")]}, "a b [c]"),
        (
            {"messages": [user("a"), assistant("b", channel="analysis"), assistant("{}", recipient="functions.f")]},
            "a [{b}f()]",
        ),
    ],
)
def test_what_is_plain_is_read(row, expected):
    assert read(row) == (expected, [])


@pytest.mark.parametrize(
    ("row", "expected", "note"),
    [
        (answer(None), "a", "empty answer"),
        (answer(" \n"), "a", "empty answer"),
        ({"instruction": "a", "output": ""}, "a", "empty answer"),
        ({"question": "a", "answer": None}, "a", "empty answer"),
        (masked(content=""), "a  c [d]", "empty answer"),
        (answer("<think>\nb"), "a", "leads to no answer"),
        ({"messages": CHAT[:3], "choices": [{"message": CHAT[3], "finish_reason": "length"}]}, "a [b] c d", "cut off"),
        ({"messages": CHAT[:1], "choices": [{"message": CHAT[1]}, {"message": CHAT[3]}]}, "a [b]", "several choices"),
        ({"input": CHAT, "prompt": "<user>a<assistant>b<user>c", "response": "d"}, "a [b] c [d]", "`prompt` is not"),
        ({"chat": CHAT, "text": "<user>a<assistant>b<user>c"}, "a [b] c [d]", "`text` is not"),
        ({"prompt": "[INST] a", "response": "b"}, "[INST] a [b]", "already rendered"),
        ({"prompt": "a", "response": "b", "source": "It is a text of more than a few words."}, "a [b]", "`source`"),
        ({"question": "a", "label": False}, "a", "`label` is not read"),
        (
            {"messages": [user("a"), TWO_CALLS, {"role": "tool", "tool_call_id": "g", "content": "b"}]},
            "a [f()g()]  b",
            "empty one",
        ),
        ({"messages": CHAT[:1], "choices": [{"text": "b"}, {"text": "c"}]}, "a", "`choices` is not read"),
        ({"messages": CHAT[:2], "params": {"messages": CHAT}}, "a [b]", "`params` is not read"),
        ({"question": "a", "answer": "b", "steps": [{"source": "a book"}]}, "a [b]", "`steps` is not read"),
        (
            {"messages": CHAT[:1], "choices": [{"message": CHAT[1], "finish_reason": "content_filter"}]},
            "a b",
            "cut off",
        ),
        ({"messages": [*RUN, {"role": "tool", "content": "b"}], "answer": "42"}, "a [f()] b", "`answer` is not read"),
        ({"messages": [*RUN, {"role": "tool", "content": "b"}], "output": "c"}, "a f() b [c]", "are context"),
        (answer("b", thinking=False), "a [b]", "flag for reasoning"),
        ({"messages": CHAT, "answer": "42"}, "a [b] c [d]", "`answer` is not read"),
        ({"messages": CHAT, "reasoning": "on"}, "a [b] c [d]", "`reasoning` is not read"),
        ({"input": [user("a"), {"type": "web_search_call"}, assistant("b")]}, "a [b]", "`web_search_call` is not read"),
    ],
)
def test_what_is_left_out_is_counted(row, expected, note):
    words, [found] = read(row)
    assert words == expected and note in found


def result(content, **more):
    return {"role": "tool", "content": content, **more}


@pytest.mark.parametrize("key", ["tool_call_id", "call_id", "toolCallId", "tool_use_id", "id", "name", "tool_name"])
def test_results_follow_their_calls_by_any_id_or_name(key):
    second, first = result("G", **{key: "g"}), result("F", **{key: "f"})
    assert read({"messages": [user("a"), TWO_CALLS, second, first]}) == ("a [f()g()] F G", [])
    assert read({"messages": [user("a"), TWO_CALLS, second, user("b"), first]}) == ("a [f()g()] F G b", [])


def test_results_in_tags_follow_their_calls_by_name():
    outputs = [json.dumps({"name": name, "content": 1}) for name in "fg"]
    tagged = "\n".join(f"<tool_response>\n{output}\n</tool_response>" for output in reversed(outputs))
    assert read({"messages": [user("a"), TWO_CALLS, result(tagged)]}) == (f"a [f()g()] {' '.join(outputs)}", [])


def test_a_result_never_takes_a_call_that_its_id_rules_out():
    later = assistant("", tool_calls=[{"id": "h", "name": "h"}])
    late = [user("a"), TWO_CALLS, result("F", tool_call_id="f"), later, result("G", tool_call_id="g")]
    twice = [user("a"), TWO_CALLS, result("G", tool_call_id="g"), result("G", tool_call_id="g")]
    for messages, expected in ((late, "a [f()g()] F [h()]  G"), (twice, "a [f()g()]  G G")):
        words, notes = read({"messages": messages})
        assert words == expected and any("answers no call" in note for note in notes)
    words, [note] = read({"messages": [user("a"), TWO_CALLS, result("F")]})
    assert words == "a [f()g()] F" and "no id tells which is missing" in note


def read_lines(folder, lines):
    (folder / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return [read(raw.parse()) for raw in rows_of(Source(path=str(folder / "log.jsonl")))]


@pytest.mark.parametrize(
    "line",
    [
        lambda role, text: {"role": role, "text": text},
        lambda role, text: {"role": role, "message": text},
        lambda role, text: {"type": role, "content": text},
        lambda role, text: {"type": role, "text": text},
        lambda role, text: {"type": role, "message": text},
    ],
)
@pytest.mark.parametrize("key", ["dialogue_id", "chatId"])
def test_a_message_a_line_is_a_conversation_however_it_is_spelt(tmp_path, line, key):
    lines = [line(m["role"], m["content"]) | {key: n // 2} for n, m in enumerate(CHAT)]
    assert read_lines(tmp_path, lines) == [("a [b]", []), ("c [d]", [])]


def test_a_log_s_masks_count_and_its_system_message_starts_a_conversation(tmp_path):
    lines = [{"type": m["role"], "message": m, "loss": m["content"] != "b"} for m in CHAT]
    assert read_lines(tmp_path, lines) == [("a b c [d]", [])]
    system = {"role": "system", "content": "s"}
    assert read_lines(tmp_path, [system, *CHAT[:2], system, *CHAT[2:]]) == [("s a [b]", []), ("s c [d]", [])]


def test_what_swe_agent_writes_in_the_model_s_place_is_no_target():
    history = [*CHAT[:3], assistant("Exit due to cost limit", thought="Exit due to cost limit", action="")]
    words, [note] = read({"trajectory": [], "history": history})
    assert words == "a [b] c" and "in the model's place" in note


def suggestions(text):
    return [yaml.safe_load(setting) for setting in re.findall(r"`(?:data\.fields: )?(\{.*?\})`", text)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "a", "completion": "c", "hint": "b"}, "a\n\nb [c]"),
        ({"prompt": "a", "completion": "c", "rationale": "b"}, "a [{b}c]"),
        ({"prompt": "a", "gold": {"texts": ["b"]}}, "a [b]"),
        ({"question": "a", "answer": "b", "solution": "c"}, "a [c]"),
        ({"messages": CHAT[:2], "answer": "c"}, "a [c]"),
        ({"messages": CHAT[:2], "reasoning": "c"}, "a [{c}b]"),
        ({"messages": CHAT[:2], "persona": "s"}, "s a [b]"),
        ({"messages": CHAT[2:], "history": [["a", "b"]]}, "a [b] c [d]"),
        ({"messages": [{"role": "system", "content": "t"}, *CHAT[:2]], "system": "s"}, "s t a [b]"),
        ({"messages": CHAT, "use": [0, 1]}, "a b c [d]"),
        (masked(good=False), "a b c [d]"),
        ({"question": "x", "rollout": CHAT}, "a [b] c [d]"),
        (masked(metadata={"loss": False}), "a b c [d]"),
        (answer("c", plan={"steps": ["b"]}), "a [{b}c]"),
        (answer("b", calls=[{"name": "f"}]), "a [bf()]"),
        ({"messages": [user("a", edited="c"), assistant("b")]}, "c [b]"),
    ],
)
def test_the_setting_in_a_note_reads_what_the_note_names(row, expected):
    [note] = read(row)[1]
    [fields] = suggestions(note)
    assert read(row, fields=fields)[0] == expected
    assert note not in read(row, fields=fields)[1]


@pytest.mark.parametrize(
    ("row", "meanings"),
    [
        ({"question": "a", "answer": "b", "response": "c"}, ["a [b]", "a [c]"]),
        ({"prompt": "a", "response": "b", "chosen": "c"}, ["a [c]", "a [b]"]),
        ({"prompt": "a", "question": "b", "answer": "c"}, ["b [c]", "a\n\nb [c]"]),
        ({"messages": CHAT[:2], "response": "c"}, ["a [b]", "a [c]"]),
        (answer("not b") | {"chosen": "b"}, ["a [not b]", "a [b]"]),
        ({"messages": CHAT[:2], "response": "<answer>c</answer>"}, ["a [b]", "a [<answer>c</answer>]"]),
        ({"prompt": "a", "completion": "b", "label": 0}, [None, "a [b]"]),
        (masked(mask=False), ["a b c [d]"]),
    ],
)
def test_a_row_with_two_meanings_stops_and_says_how_to_choose(row, meanings):
    with pytest.raises(BadRow, match="could") as error:
        read(row)
    for fields, expected in zip(suggestions(str(error.value)), meanings, strict=True):
        with contextlib.nullcontext() if expected else pytest.raises(Dropped):
            assert read(row, fields=fields)[0] == expected


@pytest.mark.parametrize("label", [{"label": False}, {"label": "FALSE"}, {"kto_tag": 0}])
def test_an_answer_to_avoid_is_dropped_unless_it_is_asked_for(label):
    row = {"prompt": "a", "completion": "b"} | label
    with pytest.raises(Dropped, match="is false"):
        read(row)
    assert read(row, where=label) == read(row, fields={"label": None}) == ("a [b]", [])


def test_the_columns_of_a_dropped_row_are_not_called_unread():
    fields = Fields({"prompt": "a", "completion": "b", "label": False, "enable_thinking": True}, {})
    with pytest.raises(Dropped):
        read_layout(fields)
    assert fields.notes() == []


def test_an_opening_assistant_message_is_counted(prepared):
    [note] = prepared([{"messages": CHAT[1:]}]).manifest["statistics"]["notes"]
    assert "opens the conversation" in note


def test_columns_that_settings_name_are_not_reported_and_a_kept_answer_is_for_checking():
    row = {"messages": CHAT[:1], "answer": "42", "team": "t", "passed": True}
    assert read(row, keep=["answer"], group_by="team", where={"passed": True}) == ("a", [])
    assert read({"question": "a", "answer": "b"}, keep=["answer"]) == ("a [b]", [])
    assert read({"question": "a", "answer": "b"}, fields={"answer": None}) == ("a", [])
    assert read({"question": "a", "answer": "b", "response": "c"}, keep=["answer"]) == ("a [c]", [])
    assert read({"question": "a", "answer": "b"}, where={"answer": "b"}, group_by="question") == ("a [b]", [])
    assert read({"question": "a", "label": False}, fields={"answer": "label"}) == ("a [false]", [])


def test_a_text_is_a_prompt_only_beside_an_answer_that_it_does_not_end_with():
    assert read_layout(Fields({"text": "Q: a\nA: b</s>\n", "output": "b"}, {})) == "Q: a\nA: b</s>\n"
    assert read_layout(Fields({"text": "a"}, {"answer": "solution"})) == "a"
    assert read({"text": "a", "verdict": "b"}, fields={"completion": "verdict"}) == ("a [b]", [])


def test_dots_index_lists_and_reach_into_messages():
    turns = [
        {"author": {"role": m["role"]}, "body": {"parts": [m["content"]], "use": n > 1}} for n, m in enumerate(CHAT)
    ]
    fields = {"messages": "runs.-1.turns", "role": "author.role", "content": "body.parts.0", "weight": "body.use"}
    assert read({"runs": json.dumps([{}, {"turns": turns}])}, fields=fields) == ("a b c [d]", [])
    [row] = writers.chat_batch(CHAT[:2], [])
    fields = {"messages": "body.messages", "completion": "response.body.choices.0.message"}
    assert read(row, fields=fields)[0] == "a [b]"


def test_a_row_s_template_arguments():
    row = {"messages": CHAT, "enable_thinking": "FALSE", "chat_template_kwargs": '{"style": "brief", "gap": null}'}
    assert read_layout(Fields(row, {})).template_args == {"enable_thinking": False, "style": "brief"}
    assert read_layout(Fields(row, {"template_args": None})).template_args == {}


def test_schemas_that_the_system_message_lists_are_not_given_again():
    def tools_beside(system):
        return read_layout(Fields({"system": system, "messages": CHAT, "tools": TOOLS}, {})).tools

    assert tools_beside(f"See <tools></tools>:\n<tools>\n{json.dumps(TOOLS)}\n</tools>") == ""
    assert tools_beside("Use look_up or send, in <tools></tools>.") == json.dumps(TOOLS)


@pytest.mark.parametrize("mask", [[1, 1, 1], [0, 0.5]])
def test_a_list_of_masks_must_fit_the_messages(mask):
    with pytest.raises(BadRow, match="for each of the 4 messages"):
        read({"messages": CHAT, "loss_mask": mask})


ODD = [None, 0, 1.5, True, "", "x", "[1]", [], [None], [[]], ["x"], {}, [{}], {"a": []}, user("x"), [assistant("")]]
COLUMNS = [
    "chosen",
    "rejected",
    "response",
    "history",
    "input",
    "system",
    "loss_mask",
    "prompt",
    "type",
    "role",
    "message",
]


def test_any_value_anywhere_in_any_format_is_read_or_refused_with_a_cause(tmp_path):
    chance = random.Random(0)
    for seed in range(1000):
        writer = chance.choice([*writers.ROWS, *writers.LOGS])
        rows = json.loads(json.dumps(writer(dialogue(seed, reasoning=True, questions=1), TOOLS[:1])))
        for _ in range(chance.randint(1, 3)):
            parent, key = rows, chance.randrange(len(rows))
            while isinstance(parent[key], dict | list) and parent[key] and (parent is rows or chance.random() < 0.8):
                parent = parent[key]
                key = chance.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            key = chance.choice(COLUMNS) if isinstance(parent, dict) and chance.random() < 0.3 else key
            parent[key] = json.loads(json.dumps(chance.choice(ODD)))
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        for raw in rows_of(Source(path=str(tmp_path / "a.jsonl"))):
            with contextlib.suppress(BadRow, Dropped):
                fields = Fields(raw.parse(), {})
                assert all(type(message["content"]) is str for message in read_layout(fields).messages)
                assert all(type(note) is str for note in fields.notes())


@needs_shared
@pytest.mark.parametrize(
    "file", sorted([*SHARED.glob("layouts/*"), *SHARED.glob("*.jsonl")]), ids=lambda f: Path(f).name
)
def test_the_samples_have_nothing_unread(file):
    assert not {note for raw in rows_of(Source(path=str(file))) for note in read(raw.parse())[1]}
