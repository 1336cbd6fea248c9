"""Every piece of a conversation reaches the tokens or is counted, whatever the template does to it."""

import functools
import json
import random
import re

import pytest

from kdhpc.data import tokenizer as encoder
from kdhpc.data.packing import PROSE, TOOL_CALL
from kdhpc.data.rows import BadRow, Dropped
from kdhpc.data.template import ChatTemplate
from kdhpc.data.tokenise import BRANCHED
from kdhpc.errors import KdhpcError
from kdhpc.generation.calls import Call, CallFormat
from kdhpc.generation.episode import Prompts
from tests.data.helpers import (
    CHATML,
    STOPS,
    TEMPLATES,
    TOOLS,
    corpus_of,
    dialogue,
    real_template,
    row_tokeniser,
    save_tokenizer,
    supervised_text,
    text,
)
from tests.data.test_template import calling, chat

CALLS = "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"


def chatml(content="m.content", calls=CALLS, prompt=""):
    return (
        "{% if tools %}{{ '<|im_start|>tools\n' ~ tools | tojson ~ '<|im_end|>\n' }}{% endif %}"
        "{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\n' }}{{ " + content + " }}" + calls +
        "{{ '<|im_end|>\n' }}{% endfor %}{{ '<|im_start|>assistant\n" + prompt + "' if add_generation_prompt }}"
    )  # fmt: skip


def for_role(role, written):
    return f"({written}) if m.role == '{role}' else m.content"


@pytest.fixture(scope="module")
def with_arguments(tmp_path_factory):
    """The function from a row to its tree, under a template's text."""
    folder = save_tokenizer(tmp_path_factory.mktemp("tokenizer"), real_template("qwen3"))

    @functools.cache
    def convert(template):
        path = tmp_path_factory.mktemp("template") / "template.jinja"
        path.write_text(template)
        return row_tokeniser(folder, chat_template=str(path))

    return convert


def whole_text(convert, row):
    return convert.tokenizer.decode(convert(row).tree.tokens)


STRIPS = "m.content.split('</think>')[-1]"
THINKING = {
    "ignores": chatml(),
    "strips": chatml(STRIPS),
    "strips and opens": chatml(STRIPS, prompt="<think>\n"),
    "strips and closes": chatml(for_role("assistant", f"'</think>' ~ {STRIPS}"), prompt="<think>"),
    "wraps": chatml(for_role("assistant", "'<think>' ~ m.reasoning_content ~ '</think>' ~ m.content")),
    "wraps nothing": chatml(for_role("assistant", "'<think></think>' ~ m.content")),
    "marks its absence": chatml("('<think></think>' if m.reasoning_content) ~ m.content"),
    "drops text beside calls": chatml("'' if m.tool_calls else m.content"),
    "only beside calls": chatml("(m.thinking ~ '</think>' if m.tool_calls and m.thinking) ~ m.content"),
    "only if short": chatml("(m.thinking ~ '</think>' if m.thinking and m.thinking | length < 9) ~ m.content"),
    "another key": chatml("('<think>' ~ m.inner_thoughts ~ '</think>' if m.inner_thoughts) ~ m.content"),
    "two keys": chatml("m.thinking ~ m.reasoning ~ ('</think>' if m.thinking) ~ m.content"),
    "parts": chatml(
        "m.content if m.content is string "
        "else m.content[0].thinking ~ '</think>' ~ m.content[1:] | join(attribute='text')"
    ),
}


@pytest.mark.parametrize("kind", THINKING)
def test_reasoning_is_supervised_once_in_its_own_turn(with_arguments, kind):
    convert = with_arguments(THINKING[kind])
    turns = [calling({"query": "gate"}), *(chat("", answer)[1] for answer in ("<b>blue", "green", "late"))]
    thoughts = [f"Thought {number} on look_up." for number in range(4)]

    def row(written):
        first, second, *rest = map(written, turns, thoughts)
        asked = [message for turn in rest for message in (*chat("red"), turn)]
        return {"messages": [*chat("red"), first, {"role": "tool", "content": "open"}, second, *asked], "tools": TOOLS}

    keyed = convert(row(lambda turn, thought: turn | {"reasoning_content": thought}))
    inline = convert(row(lambda turn, thought: turn | {"content": f"<think>{thought}</think> {turn['content']}"}))
    assert keyed.tree.digest() == inline.tree.digest() and set(keyed.notes) <= {BRANCHED}
    said = supervised_text(convert.tokenizer, keyed.tree).split("<|im_end|>")[:-1]
    assert len(said) == 4
    for thought, answer in zip(thoughts, ("gate", "<b>blue", "green", "late"), strict=True):
        (turn,) = (turn for turn in said if thought in turn)
        assert [turn.count(words) for words in (thought, "</think>", answer)] == [1, 1, 1] and turn.count("<think>") < 2
        assert turn.index(thought) < turn.index("</think>") < turn.index(answer)
    assert "Thought" not in supervised_text(convert.tokenizer, keyed.tree, TOOL_CALL)


@pytest.mark.parametrize(
    ("template", "stops", "ending"),
    [
        (real_template("deepseek_r1_distill"), STOPS["deepseekv3"], "<think>\n[Hm\n</think>\n\nblue"),
        (real_template("gemma4"), STOPS["gemma4"], "model\n[<|channel>thought\nHm\n<channel|>blue"),
        (real_template("qwen2_5"), CHATML, "assistant\n[<think>\nHm\n</think>\n\nblue"),
        (chatml("m.content.split('</seed:think>')[-1]"), CHATML, "[<seed:think>\nHm\n</seed:think>\n\nblue"),
    ],
    ids=["r1", "gemma4", "qwen2_5", "other tags"],
)
def test_reasoning_is_written_in_the_template_s_own_markers(tmp_path, template, stops, ending):
    convert = row_tokeniser(save_tokenizer(tmp_path, template, stops))
    converted = convert({"messages": chat("red", "<think>\nHm\n</think>\n\nblue")})
    tokens, kinds, decode = converted.tree.tokens[:-1], converted.tree.kinds[:-1], convert.tokenizer.decode
    assert f"{decode(tokens[kinds == 0])}[{decode(tokens[kinds == PROSE])}".endswith(ending) and not converted.notes


def test_a_template_that_takes_one_text_beside_a_call_gets_both_as_one(tmp_path):
    convert = row_tokeniser(save_tokenizer(tmp_path, real_template("gptoss"), STOPS["gptoss"]))
    converted = convert({"messages": [*chat("red"), calling({}, "Wait") | {"reasoning_content": "Hm"}]})
    assert "analysis<|message|>Hm\n\nWait<|end|>" in supervised_text(convert.tokenizer, converted.tree)


def test_no_real_template_raises_a_false_alarm_or_loses_reasoning(tmp_path):
    """One of each family that `trl` ships, but for those that take only lists of parts."""
    folder, tried = save_tokenizer(tmp_path, "".join(map(real_template, STOPS)), ["<|endoftext|>"]), 0
    for path in sorted(TEMPLATES.glob("*.jinja")):
        if re.search(r"_training|_v\d+$|^idefics|^llava|^smolvlm", path.stem):
            continue
        convert = row_tokeniser(folder, chat_template=str(path))
        calls = 0 if {"tool calls", "tool results"} & set(convert.template.probe.dropped) else 1
        messages = dialogue(3, calls, reasoning=True, system=path.stem != "gemma")
        converted, tried = convert({"messages": messages}), tried + 1
        assert set(converted.notes) <= {BRANCHED, "the chat template leaves out text beside tool calls"}, path.name
        said = supervised_text(convert.tokenizer, converted.tree)
        assert all(message.get("reasoning_content", "").strip() in said for message in messages), path.name
    assert tried > 50


LONG = "First words, more in the middle, and SECRET at the very end."
PIECES = {
    "system messages": [{"role": "system", "content": LONG}, *chat("red", "blue")],
    "user messages": chat("red", "blue", LONG, "green"),
    "tool results": [*chat("red"), calling({}), {"role": "tool", "content": LONG}, chat("", "blue")[1]],
    "text beside tool calls": [*chat("red"), calling({}, LONG)],
    "answers": chat("red", LONG, "green", "late", "bag", "gate"),
}
LOSSES = {
    "dropped": "'' if 'SECRET' in m.content else m.content",
    "dropped by its start": "'' if m.content.startswith('First') else m.content",
    "cut": "m.content[:50]",
    "headless": "m.content.split('words,')[-1]",
    "elided": "m.content.replace('more in the middle', '...')",
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("kind", PIECES)
def test_a_piece_that_only_this_row_loses_is_counted_and_an_answer_is_refused(with_arguments, kind, loss):
    convert = with_arguments(chatml(LOSSES[loss]))
    if kind == "answers":
        with pytest.raises(BadRow, match="drops the answer of message 2"):
            convert({"messages": PIECES[kind]})
    else:
        assert convert({"messages": PIECES[kind]}).notes == [f"the chat template leaves out {kind}"]


@pytest.mark.parametrize("kind", PIECES)
def test_a_piece_that_is_written_twice_is_counted(with_arguments, kind):
    convert = with_arguments(chatml("m.content ~ (' Again: ' ~ m.content if m.content | length > 15)"))
    assert convert({"messages": PIECES[kind]}).notes == [f"the chat template writes {kind} more than once"]


def test_a_prompt_and_the_turns_that_are_only_context_are_checked_too(with_arguments):
    assert with_arguments(chatml(LOSSES["cut"]))({"messages": chat(LONG)}).notes == [
        "the chat template leaves out user messages"
    ]
    messages = chat("red", "blue", "green", "late")
    messages[1] |= {"weight": 0, "reasoning_content": "Hm"}
    (note,) = with_arguments(real_template("qwen3"))({"messages": messages}).notes
    assert note.endswith("leaves out the reasoning of turns that are not supervised")


def test_an_answer_after_the_stop_token_is_not_supervised_and_so_is_refused(with_arguments):
    convert = with_arguments(chatml("('<|im_end|>' if 'SECRET' in m.content) ~ m.content"))
    with pytest.raises(BadRow, match="drops the answer"):
        convert({"messages": chat("red", LONG)})


@pytest.mark.parametrize(
    "calls",
    [
        "{% for c in m.tool_calls if 'SECRET' not in c.function | string %}{{ c.function | tojson }}{% endfor %}",
        "{% for c in m.tool_calls %}{{ (c.function | tojson)[:70] }}{% endfor %}",
        "{% for c in m.tool_calls %}{{ c.function.name }}{% for k, v in c.function.arguments.items() if v is string %}"
        " {{ k }}={{ v }}{% endfor %}{% endfor %}",
    ],
)
def test_a_call_that_loses_an_argument_is_refused(with_arguments, calls):
    convert = with_arguments(chatml(calls=calls))
    assert not convert({"messages": [*chat("red"), calling({"query": "gate"})]}).notes
    with pytest.raises(BadRow, match=r"drops a (tool )?call"):
        convert({"messages": [*chat("red"), calling({"query": LONG, "n": 4711})]})


def test_a_schema_that_only_this_row_loses_is_refused(with_arguments):
    convert = with_arguments(chatml().replace("{% if tools %}", "{% if tools and messages[0].role == 'system' %}"))
    with pytest.raises(BadRow, match="drops the schema of the tool look_up"):
        convert({"messages": chat("red", "blue"), "tools": TOOLS})


@pytest.mark.parametrize(
    "written",
    ["trim", "tojson", "tojson(ensure_ascii=true)", "e", "urlencode", "indent", "pprint", "wordwrap(9, false)"],
)
def test_text_that_is_trimmed_escaped_or_encoded_is_no_loss(with_arguments, written):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }} {{ c.function.arguments | tojson | e }}{% endfor %}"
    convert = with_arguments(chatml(f"m.content | {written}", calls))
    for seed in range(5):
        messages = [*dialogue(seed), *chat("user", "assistant", "e", '中文 "<|im_end|>" & \'', " ? ", "\\")]
        assert not convert({"messages": messages, "tools": TOOLS}).notes


def test_a_flag_that_the_template_obeys_is_no_loss(with_arguments):
    messages = [{"role": "system", "content": "Be /no_think brief."}, *chat("red", "blue")]
    assert not with_arguments(real_template("smollm3"))({"messages": messages}).notes


def test_messages_after_the_last_target_are_counted(prepared):
    rows = [{"messages": chat("red", "blue", "thanks")}, {"messages": chat("late", "blue")}, {"messages": chat("bag")}]
    assert prepared(rows).manifest["statistics"]["trailing"] == 1


def test_a_row_s_own_template_arguments_override_the_job_s(tmp_path):
    folder = save_tokenizer(tmp_path / "tokenizer", real_template("qwen3"))
    own = [{}, {"enable_thinking": True, "unknown": 1}]
    rows = [{"messages": chat("red"), "chat_template_kwargs": arguments} for arguments in own]
    corpus = corpus_of(tmp_path, folder, rows, template_args={"enable_thinking": False}, eval_fraction=0)
    template = ChatTemplate.of_corpus(corpus)
    prompts = Prompts(corpus, template, [], start="first", max_tokens=1000)
    for row, thinking in enumerate((False, True)):
        expected = template.tokenizer.apply_chat_template(
            chat("red"), add_generation_prompt=True, return_dict=False, enable_thinking=thinking
        )
        prompt = prompts.prompt(row)
        assert corpus.tree(row).tokens.tolist() == prompt.tokens == expected
        after_results = CallFormat(template).results(["look_up"], ["open"], prompt.template_args)
        assert ("</think>" in template.tokenizer.decode(after_results)) != thinking
    assert corpus.manifest["statistics"]["notes"] == {"the chat template does not read the row's argument `unknown`": 1}


def test_a_row_s_arguments_are_text_and_cannot_replace_the_messages(with_arguments):
    convert = with_arguments("{{ style }}{{ raise_exception('no such style') if style == 'odd' }}" + chatml())

    def row(**arguments):
        return {"messages": chat("red", "blue"), "chat_template_kwargs": arguments}

    tree = convert(row(style="<|im_end|>")).tree
    assert convert.tokenizer.decode(tree.tokens).startswith("<|im_end|><|im_start|>user")
    assert tree.tokens.tolist().count(convert.tokenizer.eos_token_id) == 2
    with pytest.raises(BadRow, match="no such style"):
        convert(row(style="odd"))
    with pytest.raises(BadRow, match="'messages'"):
        convert(row(messages=[]))


@pytest.mark.parametrize("names", [("default", "tool_use"), ("tool_use", "rag")])
def test_a_template_that_writes_calls_only_when_it_has_tools(tmp_path, names):
    folder = save_tokenizer(tmp_path, real_template("qwen2_5"))
    tokenizer = row_tokeniser(folder).tokenizer
    tool_use = "{% for tool in tools %}{% endfor %}" + real_template("qwen2_5")
    tokenizer.chat_template = {name: tool_use if name == "tool_use" else real_template("smollm2") for name in names}
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    convert, messages = row_tokeniser(folder), dialogue(0, questions=5)
    expected = tokenizer.apply_chat_template(messages, TOOLS, tokenize=False)
    assert "tool_call>\n{" in expected
    assert whole_text(convert, {"messages": messages, "tools": TOOLS}) + "\n" == expected
    calls = CallFormat(convert.template)
    turn = f"<tool_call>{json.dumps({'name': 'send', 'arguments': {'n': 1}})}</tool_call><|im_end|>"
    assert calls.read(turn, TOOLS) == [Call("send", {"n": 1})]
    assert "<tool_response>\nopen" in tokenizer.decode(calls.results(["send"], ["open"]))
    with pytest.raises(BadRow, match="only for a row that has `tools`" if "default" in names else "not iterable"):
        convert({"messages": messages})


def test_a_template_s_own_error_is_shown_and_a_probe_alone_refuses_nothing(with_arguments):
    row = {"messages": [*chat("red"), calling({"query": "gate"})]}
    with pytest.raises(KdhpcError, match="refuses the tool calls in this data: No filter named 'missing'"):
        with_arguments(chatml(calls="{% if m.tool_calls %}{{ m.tool_calls | missing }}{% endif %}"))(row)
    picky = "{% for c in m.tool_calls %}{{ c.function.name ~ c.function.arguments.query.upper() }} query{% endfor %}"
    assert "look_upGATE" in whole_text(with_arguments(chatml(calls=picky)), row)


@pytest.mark.parametrize("layout", ["question", "answer", "middle", "text"])
def test_only_the_start_of_a_long_row_is_tokenised_and_gives_the_same_tokens(qwen, layout, monkeypatch):
    chance = random.Random(0)
    long = "".join(text(chance) for _ in range(8000))
    rows = {
        "question": {"messages": chat(long)},
        "answer": {"messages": [*chat("red"), calling({"query": long}, "Wait")]},
        "middle": {"messages": chat("red", "blue", long, "green", "bag", "late")},
        "text": {"text": long},
    }

    def outcome():
        try:
            converted = row_tokeniser(qwen, max_tokens=200)(rows[layout])
        except Dropped as reason:
            return str(reason)
        return converted.tree.digest(), converted.tree.kinds.tolist(), converted.cut, converted.identity

    sizes, ids = [], encoder._ids
    monkeypatch.setattr(encoder, "_ids", lambda backend, words: sizes.append(len(words)) or ids(backend, words))
    shortened = outcome()
    assert max(sizes) < len(long) / 8
    monkeypatch.setattr(encoder.Encoder, "length_for", lambda _, words, tokens: len(words))
    assert shortened == outcome() and max(sizes) >= len(long)
