"""Tokenizers for the real chat templates that `trl` ships, random dialogues, and a slow reference."""

import functools
import importlib.util
import itertools
import json
import random
import re
from datetime import datetime
from pathlib import Path

import tokenizers
import transformers

from kdhpc.data.corpus import Corpus
from kdhpc.data.rows import Fields
from kdhpc.data.tokenise import RowTokeniser
from kdhpc.spec.sections import DataSettings
from kdhpc.stages.prepare import prepare
from tests import tiny

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
BAR, LOW = "\uff5c", "\u2581"
CHATML = ["<|im_end|>", "<|endoftext|>"]
DEEPSEEK = [f"<{BAR}end{LOW}of{LOW}sentence{BAR}>"]
STOPS = {  # as in each model's generation_config.json
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_coder", "qwen3_5_think"], CHATML),
    **dict.fromkeys(["qwen3_5_nothink", "smollm2", "smollm3"], CHATML),
    "llama3_1": ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"],
    "gemma3": ["<eos>", "<end_of_turn>"],
    "gemma4": ["<eos>", "<turn|>", "<|tool_response>"],
    "mistral_nemo": ["</s>"],
    "mistral_7b_v0_3": ["</s>"],
    "deepseekv3": DEEPSEEK,
    "deepseek_r1_distill": DEEPSEEK,
    "glm4moe": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|endoftext|>", "<|call|>"],
}
SPECIAL = re.compile(
    rf"<\|[\w\"]+\|?>|<\w+\|>|<{BAR}[^>]+>|<(?:start|end)_of_\w+>|\[/?(?:INST|TOOL_\w+|AVAILABLE_\w+)]|\[gMASK]|<sop>"
)
TAGS = re.compile(r"</?(?:think|tool_call|tool_response)>")  # added tokens that are not marked special
PHRASES = [*tiny.WORDS, "\n", "\n\n", "  ", ".", "é€", '"', "{}", "<b>", "12"]
PARAMETERS = {
    "type": "object",
    "properties": {"query": {"type": "string", "description": "What."}, "n": {"type": "integer", "description": "N."}},
    "required": ["query"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": PARAMETERS}}
    for name in ("look_up", "send")
]


@functools.cache
def _trained(metaspace):
    """Merges that span line breaks, so that it matters where a text is split."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    if metaspace:
        core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        core.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(32, 127)), "\n", "é", "€"]
    else:
        words = tokenizers.Regex(r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
        as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        split = tokenizers.pre_tokenizers.Split(words, "isolated")
        core.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split, as_bytes])
        core.decoder = tokenizers.decoders.ByteLevel()
    chance = random.Random(0)
    texts = [f"{role}\n{text(chance)}" for role in ("user", "assistant", "system") for _ in range(200)]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(texts, trainer)
    return core.to_str()


def real_template(name):
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def save_tokenizer(folder, template, stops=CHATML, metaspace=False, **flags):
    core = tokenizers.Tokenizer.from_str(_trained(metaspace))
    flags = {"normalized": False} | flags
    special = sorted({"<s>", *stops, *SPECIAL.findall(template or "")})
    core.add_special_tokens([tokenizers.AddedToken(token, **flags) for token in special])
    core.add_tokens([tokenizers.AddedToken(tag, **flags) for tag in sorted(set(TAGS.findall(template or "")))])
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", core.token_to_id("<s>"))])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token=stops[0], pad_token=stops[0], chat_template=template
    )
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(map(core.token_to_id, stops))}))
    return folder


def row_tokeniser(folder, **settings):
    """The function from a row to its tree, with the tokenizer as an attribute."""
    tokeniser = RowTokeniser(DataSettings(path="unused", **settings), folder)

    def convert(row):
        return tokeniser(Fields(row, tokeniser.settings.fields))

    convert.tokenizer, convert.template = tokeniser.tokenizer, tokeniser.template
    return convert


_numbers = itertools.count()


def corpus_of(folder, tokenizer_folder, data, workers=1, **settings):
    """Prepares rows, or whatever `data.path` takes if `data` is a path or a tuple."""
    number = next(_numbers)
    if isinstance(data, list):
        data = tiny.write_jsonl(folder / f"rows{number}.jsonl", data)
    path = list(data) if isinstance(data, tuple) else str(data)
    prepare(DataSettings(path=path, **settings), tokenizer_folder, folder / f"corpus{number}", workers=workers)
    return Corpus(folder / f"corpus{number}")


def ids_of(corpus, split=None):
    return [corpus.record(row)["id"] for row in range(len(corpus)) if split in (None, corpus.rows[row]["split"])]


def text(chance):
    return "".join(chance.choice(["", " "]) + word for word in chance.choices(PHRASES, k=chance.randint(1, 8)))


def dialogue(seed, calls=2, reasoning=False, system=True, questions=3):
    """Canonical messages, with up to `calls` calls in a turn."""
    chance, number = random.Random(seed), 0
    messages = [{"role": "system", "content": f"Be {text(chance)}"}] * (system and chance.random() < 0.7)

    def turn(content):
        thought = {"reasoning_content": f"Hm {text(chance)}"} if reasoning and chance.random() < 0.7 else {}
        return {"role": "assistant", "content": content, **thought}

    for _ in range(chance.randint(1, questions)):
        messages.append({"role": "user", "content": f"Ask {text(chance)}"})
        for _ in range(chance.randint(0, 2) if calls else 0):
            made = []
            for _ in range(chance.randint(1, calls)):
                number += 1
                arguments = {"query": text(chance), "n": number}
                function = {"name": chance.choice(["look_up", "send"]), "arguments": arguments}
                made.append({"id": f"call{number:05d}", "type": "function", "function": function})
            calling = turn("")
            if "reasoning_content" not in calling and chance.random() < 0.5:
                calling["content"] = text(chance)
            messages.append(calling | {"tool_calls": made})
            for call in made:
                result = {"role": "tool", "content": f"Got {text(chance)}", "tool_call_id": call["id"]}
                messages.append(result | {"name": call["function"]["name"]})
        answer = text(chance)
        messages.append(turn(answer if answer.strip() else f"{answer}."))  # an empty answer is no target
    return messages


def reference_turns(tokenizer, stops, messages, tools=None, block=("", ""), empty="", **arguments):
    """(context ids, supervised ids) of each assistant turn, straight from the definition.

    Reasoning that the template leaves out opens its turn within `block`, in place of the prompt's `empty` one.
    """

    def render(some, prompt=False):
        some = [m | {"thinking": m["reasoning_content"]} if "reasoning_content" in m else m for m in some]
        today = {"strftime_now": datetime(2025, 1, 1).strftime, **tokenizer.special_tokens_map, **arguments}
        template = transformers.utils.chat_template_utils._compile_jinja_template(tokenizer.chat_template)
        return template.render(messages=some, tools=tools, add_generation_prompt=prompt, **today)

    def encode(words):
        return tokenizer.encode(words, add_special_tokens=False)

    stub, stop_ids = [{"role": "user", "content": "x"}], tokenizer.convert_tokens_to_ids(stops)
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or message.get("weight") == 0:
            continue
        context, whole = render(messages[:index], True), render(messages[: index + 1])
        stub_context, stub_whole = render(stub, True), render([*stub, message])
        if (thought := message.get("reasoning_content")) and thought.strip() not in stub_whole:
            own = len(stub_context if empty else stub_context.removesuffix(block[0]))
            opening = context.removesuffix(stub_context[own:] or empty)
            shared = sum(itertools.takewhile(bool, map(str.__eq__, whole, opening)))
            rest = whole[shared:] if own < len(stub_context) else stub_whole[own:]
            whole, stub_whole = opening + thought.join(block) + rest, ""
        before = encode(context)
        if whole.startswith(context):
            turn = encode(whole[len(context) :])
        elif stub_whole.startswith(stub_context):
            turn = encode(stub_whole[len(stub_context) :])
        else:
            common = next(n for n, (a, b) in enumerate(zip(before, encode(whole), strict=False)) if a != b)
            before, turn = before[:common], encode(whole)[common:]
        ends = [place for place, id in enumerate(turn) if id in stop_ids]
        if ends:
            turn = turn[: ends[0] + 1]
        else:
            following = messages[index + 1] if index + 1 < len(messages) else stub[0]
            if "tool_calls" in message and following is stub[0]:
                following = {"role": "tool", "content": "x"}
            two = [*stub, message | {"reasoning_content": ""}]
            turn += encode(render([*two, following])[len(render(two)) :])[:1]
        yield before, turn


def _extend(prefixes, tokens):
    """A number for each prefix of `tokens`: equal prefixes get equal numbers."""
    numbers = [0]
    for token in tokens:
        numbers.append(prefixes.setdefault((numbers[-1], token), len(prefixes) + 1))
    return numbers[1:]


def assert_supervises(tree, turns, max_tokens=None):
    """The tree's targets are exactly the turns' tokens, each in its context, and it holds nothing else."""
    prefixes, wanted, needed = {}, set(), set()
    for context, turn in turns:
        numbers = _extend(prefixes, (context + turn)[:max_tokens])
        wanted |= set(numbers[len(context) :])
        needed |= set(numbers) if len(numbers) > len(context) else set()
    found = []
    for nodes, mask in tree.paths():
        found += itertools.compress(_extend(prefixes, tree.tokens[nodes].tolist()), mask)
    assert sorted(found) == sorted(wanted)
    assert len(tree) == len(needed)


def supervised_text(tokenizer, tree, kind=None):
    return tokenizer.decode(tree.tokens[tree.kinds == kind if kind else tree.kinds > 0])
