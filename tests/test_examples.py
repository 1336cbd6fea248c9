"""examples/ as a user runs it, with tiny models: a task that is no language model, its evaluation, and tools."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file

from examples import shop
from examples.encoder.model import WEIGHTS, Encoder
from kdhpc.data.corpus import EVAL, TRAIN, Corpus
from kdhpc.launch.local import LocalRanks, one_rank
from kdhpc.pipeline.run import Run
from kdhpc.spec.settings import merged
from tests.results import arm_folder, assert_identical, column, lines, report

ROOT = Path(__file__).parents[1]
STEPS = 120


@pytest.fixture(scope="module", autouse=True)
def in_the_repository():
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        yield


def write_job(folder, tiny_models):
    shop.write_errands(folder / "errands.jsonl", 60)
    changes = {
        "output": str(folder / "out"),
        "data": {"path": str(folder / "errands.jsonl"), "eval_fraction": 0.25},
        "teacher": {"model": str(tiny_models[0]), "dtype": "float32"},
        "student": {"model": str(tiny_models[1])},
        "train": {"dtype": "float32"},
        "arms": {
            "sft": {"train": {"steps": 2, "batch": 2}},
            "encoder": {"options": {"layer": 0, "width": 32}, "train": {"steps": STEPS, "checkpoint_every": 10}},
            "shopping": {"train": {"steps": 1, "batch": 2}, "on_policy": {"max_new_tokens": 4, "eval_prompts": 2}},
        },
    }
    job = merged(yaml.safe_load((ROOT / "examples" / "job.yaml").read_text()), changes)
    (folder / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    return folder / "job.yaml"


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_models, kdhpc, in_the_repository):
    job = write_job(tmp_path_factory.mktemp("example"), tiny_models)
    kdhpc("run", job, "--ranks", 2)
    return job


def test_the_encoder_learns_and_reaches_the_report_beside_the_other_arms(finished):
    held_out, scores = column(finished, "encoder", log="eval.jsonl"), report(finished)
    assert held_out[0] > 0.8 and held_out[-1] < 0.3
    assert scores["encoder"].keys() == {"cosine", "retrieval"}
    assert scores["encoder"]["cosine"] == pytest.approx(1 - held_out[-1], abs=1e-5)
    assert scores["encoder"]["retrieval"] > 0.4
    for arm in "sft", "shopping":
        assert {"ce", "kl", "success"} <= scores[arm].keys() and "cosine" not in scores[arm]
    assert "Text encoders" in (finished.parent / "out" / "report.html").read_text()


@torch.no_grad()
def test_the_saved_encoder_is_as_near_to_a_plain_teacher_as_the_report_says(finished, tiny_models):
    teacher = transformers.AutoModelForCausalLM.from_pretrained(tiny_models[0])
    corpus, folder = Corpus(Run.open(finished).outputs.corpus), arm_folder(finished, "encoder") / "model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")

    def embedding(tree):
        states = teacher(torch.tensor(tree.tokens).long()[None], output_hidden_states=True).hidden_states[1]
        return states[0, tree.targets - 1].mean(0)

    train, held_out = ([corpus.tree(row) for row in corpus.supervised_rows(split)] for split in (TRAIN, EVAL))
    expected = torch.stack([embedding(tree) for tree in held_out]) - sum(map(embedding, train)) / len(train)
    texts = [tokenizer.decode(tree.tokens[tree.targets]) for tree in held_out]
    found = Encoder.load(folder)(tokenizer(texts).input_ids)
    cosine = torch.cosine_similarity(found, expected).mean().item()
    assert report(finished)["encoder"]["cosine"] == pytest.approx(cosine, abs=0.01)


def test_a_killed_encoder_resumes_to_the_same_bits(finished, kdhpc):
    folder = arm_folder(finished, "encoder")
    losses, weights = column(finished, "encoder").tolist(), load_file(folder / "model" / WEIGHTS)
    shutil.rmtree(folder)
    arguments = Run.open(finished).freeze(), "train-encoder", 0, 1
    with LocalRanks(one_rank, arguments, 2, finished.parent / "log") as ranks:  # which kills them on leaving
        while not list(folder.glob("checkpoints/step-*")):
            assert ranks.wait(0.005) is None, (finished.parent / "log").read_text()
    assert not (folder / "model").exists()
    assert "Going on from step" in kdhpc("train", finished, "--arm", "encoder", "--ranks", 2)
    assert column(finished, "encoder").tolist() == losses
    assert_identical(load_file(folder / "model" / WEIGHTS), weights)


def test_another_layer_trains_the_encoder_again_and_no_other_arm(finished, kdhpc):
    def manifests():
        files = {arm: arm_folder(finished, arm) / "manifest.json" for arm in ("sft", "encoder", "shopping")}
        return {arm: (file, os.stat(file).st_mtime_ns) for arm, file in files.items()}

    before, losses = manifests(), column(finished, "encoder").tolist()
    kdhpc("run", finished, "arms.encoder.options.layer=1")
    after = manifests()
    assert [arm for arm in before if after[arm] != before[arm]] == ["encoder"]
    assert len(lines(finished, "encoder")) == STEPS and column(finished, "encoder").tolist() != losses
    assert json.loads(after["encoder"][0].read_text())["settings"]["options"]["layer"] == 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("options.widht=8", "Did you mean 'width'?"),
        ("options.width=0", "arms.encoder.options.width"),
        ("options.layer=3", "The teacher has no layer 3"),
        ("loss.ce=1", "Remove 'loss'"),
        ("student.model=gpt2", "takes no 'student'"),
    ],
)
def test_bad_options_are_refused_before_any_work(override, message, tiny_models, kdhpc, tmp_path):
    assert message in kdhpc("run", write_job(tmp_path, tiny_models), f"arms.encoder.{override}", code=1)
    assert not list(tmp_path.glob("out/store/corpus-*"))


def test_each_recorded_errand_succeeds_and_an_empty_basket_does_not():
    for item in shop.STOCK:
        row, basket = shop.errand(item, 5), shop.Basket()
        basket.reset(row)
        assert basket.success("") == (shop.stock(item) == 0)
        for call in (call["function"] for message in row["messages"] for call in message.get("tool_calls", ())):
            {"stock": shop.stock, "add": basket.add}[call["name"]](**call["arguments"])
        assert basket.success("")
        with pytest.raises(ValueError, match="are left"):
            basket.add(item, 99)
