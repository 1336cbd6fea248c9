"""The generating metrics by `transformers.generate`, one prompt at a time, and with nothing of kdhpc's."""

import json
import re
from statistics import mean

import torch


def generated(model, tokenizer, messages, tools, max_new_tokens):
    """The turn's text, its length, and whether it stopped."""
    text = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)
    prompt = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
    stop = tokenizer.eos_token_id
    options = {"do_sample": False, "max_new_tokens": max_new_tokens, "eos_token_id": stop, "pad_token_id": stop}
    new = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0, prompt.shape[1] :].tolist()
    return tokenizer.decode([token for token in new if token != stop]), len(new), new[-1] == stop


def calls_in(text):
    """Each as (name, arguments), or None if it is malformed."""
    calls = []
    for piece in text.split("<tool_call>")[1:]:
        try:
            call = json.loads(re.match(r"(.+)</tool_call>", piece, re.DOTALL)[1])
            calls.append((call["name"], dict(call.get("arguments", {}))))
        except (TypeError, ValueError, KeyError):
            calls.append(None)
    return calls


def means(examples):
    names = {name for one in examples for name in one}
    return {name: mean(float(one[name]) for one in examples if name in one) for name in names}


def call_match(model, tokenizer, rows, max_new_tokens):
    examples = []
    for row in rows:
        for at, message in enumerate(row["messages"]):
            if message["role"] != "assistant":
                continue
            text, length, stopped = generated(model, tokenizer, row["messages"][:at], row["tools"], max_new_tokens)
            made = calls_in(text)
            logged = [(one["function"]["name"], one["function"]["arguments"]) for one in message.get("tool_calls", [])]
            one = {"turns/truncated": not stopped, "turns/sampled_tokens": length, "turns/without_calls": not logged}
            one["call_match"] = stopped and made == logged
            one["call_match/decision"] = bool(made) if logged else stopped and not made
            if logged:
                one["call_match/called"] = bool(made)
                one["call_match/tool"] = [call and call[0] for call in made] == [name for name, _ in logged]
                one["call_match/arguments"] = made == logged
            else:
                one["call_match/no_call"] = one["call_match"]
            if made:
                one["call_match/parseable"] = None not in made
            examples.append(one)
    return means(examples)


def success(model, tokenizer, rows, column, max_new_tokens):
    """Of rows that end with their answer, and expect a whole number."""
    examples = []
    for row in rows:
        text, length, stopped = generated(model, tokenizer, row["messages"][:-1], row.get("tools"), max_new_tokens)
        answered = stopped and not (row.get("tools") and calls_in(text))
        right = answered and re.findall(r"\d+", text)[-1:] == [str(row[column])]
        examples.append({"success": right, "episodes/truncated": not stopped, "episodes/sampled_tokens": length})
    return means(examples)
