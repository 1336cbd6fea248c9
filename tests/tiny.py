"""Tiny random models, a tokenizer and dialogues, made on the spot."""

import json
import random

import tokenizers
import torch
import transformers

TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}<tool_call>"
    "{{ {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
WORDS = ["red", "blue", "green", "ticket", "order", "late", "refund", "seat", "bag", "gate", "please", "thanks"]


def tokenizer():
    """One token a byte, after the three special ones."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(SPECIAL + alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=TEMPLATE
    )


def model(family="llama", seed=0, **overrides):
    settings = dict(
        vocab_size=264, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, max_position_embeddings=2048, initializer_range=0.2, bos_token_id=0, eos_token_id=2,
        pad_token_id=None,
    )  # fmt: skip
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **settings | overrides)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save_model(folder, family="llama", seed=0, **overrides):
    model(family, seed, **overrides).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def dialogues(count, seed=0):
    """Rows of uneven length that share a system prompt. A longer list begins with the shorter one."""
    rows = []
    for number in range(count):
        chance = random.Random(f"{seed}/{number}")
        messages = [{"role": "system", "content": "You answer briefly."}]
        for turn in range(chance.randint(1, 3)):
            asked = chance.choices(WORDS, k=chance.randint(1, 5))
            messages.append({"role": "user", "content": f"{number}.{turn} " + " ".join(asked)})
            messages.append({"role": "assistant", "content": " ".join(reversed(asked))})
        rows.append({"id": f"d{number}", "messages": messages})
    return rows


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path
