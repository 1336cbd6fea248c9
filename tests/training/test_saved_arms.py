"""What an arm saves, through the command line: its rate, its end token, its card and its scores."""

import json
import shutil

import peft
import pytest
import torch
import transformers

from kdhpc.files import key_of
from kdhpc.spec.arm import Arm
from kdhpc.training.student import initial_rows
from tests import tiny
from tests.model import families
from tests.model.test_loading import rewrite
from tests.results import arm_folder, assert_identical, column, report, weights
from tests.training.test_export import mistral3

load = transformers.AutoModelForCausalLM.from_pretrained
END_OF_TEXT, START, END = 0, 1, 2


@pytest.mark.parametrize(
    ("student", "train", "rate"),
    [
        ({}, {}, 1e-5),
        ({"lora": None}, {}, 1e-5),
        ({"lora": {}}, {"steps": 2}, 2e-4),
        ({"lora": {}}, {"lr": 1e-5}, 1e-5),
    ],
)
def test_lora_has_a_default_rate_of_its_own(student, train, rate):
    arm = Arm.model_validate({"loss": {"ce": 1}, "student": {"model": "-", **student}, "train": train})
    assert arm.train.lr == rate
    assert ("lr" in arm.keyed()["train"]) == (rate != 1e-5)


def pretrained_base(folder):
    """It has read texts that end with a full stop and the end-of-text token, and has never seen the template's."""
    model, tokenizer = tiny.model(eos_token_id=END_OF_TEXT, initializer_range=0.02), tiny.tokenizer()
    model.lm_head.weight.data[[START, END]] = model.lm_head.weight.data[263].clone()
    model.model.norm.weight.data *= 3  # for logits as large as a real model's
    texts = [f"user\n{one}\nassistant\n{other}.<|endoftext|>" for one in tiny.WORDS[:4] for other in tiny.WORDS[:4]]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    labels, adam = (
        batch.input_ids.masked_fill(batch.attention_mask == 0, -100),
        torch.optim.Adam(model.parameters(), 0.01),
    )
    for _ in range(60):
        model(input_ids=batch.input_ids, labels=labels).loss.backward()
        adam.step()
        adam.zero_grad()
    tokenizer.chat_template, tokenizer.eos_token = None, "<|endoftext|>"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def chat(number):
    word = tiny.WORDS[number % 4]
    return [{"role": "user", "content": f"{number} {word}"}, {"role": "assistant", "content": f"{word}."}]


@torch.no_grad()
def end_probability(model, folder):
    text = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(chat(1001), tokenize=False)
    ids = tiny.tokenizer().encode(text.removesuffix("<|im_end|>\n"))
    return model(torch.tensor([ids])).logits[0, -1].softmax(0)[END].item()


@pytest.fixture(scope="module")
def base_job(tmp_path_factory, tiny_job, kdhpc):
    folder = tmp_path_factory.mktemp("base")
    tiny.write_jsonl(folder / "data.jsonl", [{"messages": chat(number)} for number in range(40)])
    arms = {
        "lora": {"loss": {"ce": 1}, "student": {"lora": {}}, "train": {"zero": 3}},
        "whole": {"loss": {"ce": 1}},
        "left": {"loss": {"ce": 1}, "student": {"lora": {}, "init_end_token": False}},
    }
    student, train = (
        {"model": str(pretrained_base(folder / "base"))},
        {"lr": 0.005, "steps": 12, "batch": 4, "eval_every": 6},
    )
    job = tiny_job(folder, student=student, train=train | {"checkpoint_every": 6}, arms=arms)
    kdhpc("prepare", job)
    for arm in arms:
        kdhpc("train", job, "--arm", arm, "--ranks", 2 if arm == "lora" else 1)
    return job


def test_a_base_student_learns_to_stop(base_job):
    folders = {arm: arm_folder(base_job, arm) / "model" for arm in ("lora", "whole", "left")}
    found = {arm: end_probability(load(folder), folder) for arm, folder in folders.items()}
    assert found["lora"] > 0.9 and found["whole"] > 0.9 and found["left"] < 0.5
    unmerged = peft.PeftModel.from_pretrained(load(base_job.parent / "base"), folders["lora"] / "adapter")
    assert end_probability(unmerged, folders["lora"]) == pytest.approx(found["lora"], rel=1e-4)
    card = (folders["lora"] / "README.md").read_text()
    assert "--dtype float32" in card and "`adapter/`" in card


def test_only_untrained_rows_start_afresh_and_no_two_alike():
    head = torch.randn(50, 16, generator=torch.Generator().manual_seed(0)) + 3
    head[[7, 8, 9]] = head[6] + 1e-3 * head[[7, 8, 9]]
    rows = initial_rows(head, [7, 20, 8], END_OF_TEXT)
    assert rows.keys() == {7, 8} and (rows[7] - rows[8]).norm() > 0.5
    torch.testing.assert_close(rows[7] - head.mean(0), 1.2 * (head[END_OF_TEXT] - head.mean(0)))


def test_a_released_lora_arm_goes_on_as_it_was_trained_and_is_merged_again(base_job, kdhpc):
    """Version 0.1.0 left the end token's row alone, said nothing of it in a checkpoint, and merged badly."""
    left, folder = arm_folder(base_job, "left"), arm_folder(base_job, "lora")
    shutil.rmtree(folder)
    shutil.copytree(left, folder, ignore=shutil.ignore_patterns("model", "best"))
    (folder / "manifest.json").unlink()
    for path in folder.glob("checkpoints/*/manifest.json"):
        facts = {k: v for k, v in json.loads(path.read_text()).items() if k not in ("init_end_token", "checksum")}
        path.write_text(json.dumps(facts | {"checksum": key_of(facts)}))
    for candidate in folder.glob("candidates/*"):
        shutil.copyfile(base_job.parent / "base" / "model.safetensors", candidate / "model.safetensors")
    assert "Going on from step 12" in kdhpc("train", base_job, "--arm", "lora")
    for which in ("model", "best"):
        assert_identical(weights(base_job, "lora", which), weights(base_job, "left", which))


def test_the_report_scores_the_saved_model_and_counts_mass_beyond_the_teachers_head(tmp_path, tiny_job, kdhpc):
    def widened(weights):  # eight ids beyond the teacher's, each as likely as the space
        for name in ("lm_head.weight", "model.embed_tokens.weight"):
            weights[name] = torch.cat([weights[name], weights[name][223:224].expand(8, -1)])

    clean = tiny.save_model(tmp_path / "clean", seed=3, vocab_size=272)
    wide = rewrite(shutil.copytree(clean, tmp_path / "wide"), widened, vocab_size=280)
    arms = {
        "lora": {"loss": {"ce": 1}, "student": {"model": str(clean), "lora": {"modules": ["embed_tokens", "v_proj"]}}},
        "wide": {"loss": {"ce": 1}, "student": {"model": str(wide)}, "train": {"steps": 1}},
    }
    job = tiny_job(tmp_path, cache={"last_hidden": True}, arms=arms)
    kdhpc("run", job)
    rows = report(job)
    assert rows["lora"]["ce"] == pytest.approx(column(job, "lora", log="eval.jsonl")[-1], rel=1e-4)
    # Both rise by the same: the logarithm of the mass that is left for the shared ids.
    lost = rows["untrained (wide)"]["ce"] - rows["untrained"]["ce"]
    assert lost > 0.01 and rows["untrained (wide)"]["kl"] - rows["untrained"]["kl"] == pytest.approx(lost, rel=1e-3)


def test_mistral3_teaches_experts_whose_adapter_alone_then_is_the_same_model(tmp_path, tiny_job, kdhpc):
    mistral3().save_pretrained(tmp_path / "teacher")
    tiny.tokenizer().save_pretrained(tmp_path / "teacher")
    student = {"model": str(families.save(tmp_path / "student", "gpt_oss")), "lora": {"rank": 2}}
    teacher, arms = {"model": str(tmp_path / "teacher")}, {"kd": {"loss": {"forward_kl": 1}}}
    job = tiny_job(tmp_path, teacher=teacher, student=student, arms=arms, train={"steps": 2})
    kdhpc("run", job)
    trained, adapter = report(job)["kd"]["kl"], arm_folder(job, "kd") / "model" / "adapter"
    assert trained < report(job)["untrained"]["kl"]
    key = "model.layers.0.mlp.experts.down_proj"
    assert not torch.equal(weights(job, "kd")[key], load(student["model"]).state_dict()[key])
    kdhpc("run", job, f"student.model={adapter}", "train.steps=1")
    assert report(job)["untrained"]["kl"] == pytest.approx(trained, rel=1e-4)


def test_top_k_of_every_token_of_a_padded_teacher_give_the_exact_kl(tmp_path, tiny_job, kdhpc):
    student = tiny.save_model(tmp_path / "unpadded", vocab_size=len(tiny.tokenizer()))
    loss = {"sparse": {"kind": "forward_kl"}, "exact": {"kind": "forward_kl", "exact": True}}
    sections = {"cache": {"top_k": 300, "min_p": 0}, "train": {"steps": 1}, "student": {"model": str(student)}}
    job = tiny_job(tmp_path, arms={"both": {"loss": loss}}, **sections)
    kdhpc("run", job)
    assert column(job, "both", "sparse") == pytest.approx(column(job, "both", "exact"), rel=1e-3)
