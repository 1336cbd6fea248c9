"""`plan`'s memory figures against what the stages take on this GPU."""

import json
import random

import pytest
import torch

from kdhpc.cache.writer import teach
from kdhpc.model.memory import peak_bytes
from kdhpc.pipeline.run import Run
from kdhpc.planning.plan import JobPlan
from kdhpc.spec.site import Site
from tests import tiny
from tests.ranks import run_ranks

QWEN3_600M = dict(
    vocab_size=151936, hidden_size=1024, intermediate_size=3072, num_hidden_layers=28, num_attention_heads=16,
    num_key_value_heads=8, head_dim=128, max_position_embeddings=40960, initializer_range=0.02,
    tie_word_embeddings=True,
)  # fmt: skip


def peak_of_teaching(mesh, job):
    teach(Run.open(job).outputs.cache_setup(), mesh)
    return peak_bytes(mesh.device)


def test_the_memory_of_teaching_and_training_is_within_a_fifth(tmp_path, tiny_job, kdhpc):
    model = {"model": str(tiny.save_model(tmp_path / "model", "qwen3", **QWEN3_600M))}
    chance = random.Random(0)
    rows = [{"text": " ".join(chance.choices(tiny.WORDS, k=chance.randint(500, 2000)))} for _ in range(64)]
    tiny.write_jsonl(tmp_path / "data.jsonl", rows)
    arms = {
        "plain": {"loss": {"forward_kl": 1}},
        "checkpointed": {"loss": {"ce": 1}, "train": {"checkpointing": True}},
        "lora": {"loss": {"ce": 1}, "student": {"lora": {}}},
    }
    train = {"dtype": "bfloat16", "batch": 16, "lr": 1e-5}
    job = tiny_job(tmp_path, teacher=model | {"dtype": "bfloat16"}, student=model, train=train, arms=arms)
    site = Site(gpus=1, gpu_memory_gb=torch.cuda.get_device_properties(0).total_memory / 2**30)
    planned = {one.stage.name: one.estimate.peak_bytes for one in JobPlan(Run.open(job), site).stages if one.estimate}

    kdhpc("prepare", job)
    measured = {"teach": run_ranks(peak_of_teaching, 1, job)[0]}
    kdhpc("run", job, "--ranks", 1)
    for arm in arms:
        lines = (tmp_path / "out/arms" / arm / "metrics.jsonl").read_text().splitlines()
        measured[f"train-{arm}"] = max(json.loads(line)["peak_memory"] for line in lines)
    assert {name: planned[name] for name in measured} == pytest.approx(measured, rel=0.2)
