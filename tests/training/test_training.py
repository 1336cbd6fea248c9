"""Whole arms through the command line, against a plain PyTorch loop with no packs, no cache and no DeepSpeed."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers

from kdhpc.data.corpus import TRAIN, Corpus
from kdhpc.spec.sections import TrainSettings
from kdhpc.training.schedule import Schedule
from tests import tiny
from tests.results import arm_folder, assert_identical, column, lines, report, weights

# Of 18 conversations, so the second step has one: with two ranks, one is idle. Small packs make the others uneven.
TRAIN_SETTINGS = {"steps": 4, "batch": 17, "lr": 3e-3, "dtype": "float32", "warmup": 1, "weight_decay": 0.1}
MIXED = {"ce": 0.5, "forward_kl": {"weight": 1, "exact": True, "temperature": 2}}
load = transformers.AutoModelForCausalLM.from_pretrained


def conversations():
    """Qwen3's habit: the template drops earlier turns' reasoning, so the trees branch."""
    rows = tiny.dialogues(18)
    for message in (m for row in rows for m in row["messages"] if m["role"] == "assistant"):
        message["reasoning_content"] = message["content"][:4]
    return rows


@pytest.fixture(scope="module")
def job(tmp_path_factory, tiny_job, kdhpc):
    folder = tmp_path_factory.mktemp("training")
    thinking = "{% if loop.last and m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
    (folder / "branching.jinja").write_text(tiny.TEMPLATE.replace("{{ m.content", thinking + "{{ m.content"))
    tiny.write_jsonl(folder / "data.jsonl", conversations())
    data = {"eval_path": str(tiny.write_jsonl(folder / "eval.jsonl", tiny.dialogues(5, seed=1))), "eval_fraction": 0.05}
    cache = {"last_hidden": True, "layers": [1, 2]}
    data["chat_template"] = str(folder / "branching.jinja")
    path = tiny_job(folder, data=data, cache=cache, train=TRAIN_SETTINGS, arms={"mixed": {"loss": MIXED}})
    kdhpc("teach", path)
    kdhpc("finalize", path)
    return path


@pytest.fixture
def train(job, kdhpc):
    """Trains the arm anew with these overrides, even where they leave its key as it was."""

    def trained(*overrides, ranks=1):
        kdhpc("prepare", job, *overrides)
        if arm_folder(job, "mixed").exists():
            arm_folder(job, "mixed").rename(
                arm_folder(job, "mixed").with_name(f"old-{len(list(job.parent.glob('out/store/*')))}")
            )
        return kdhpc("train", job, "--arm", "mixed", "--ranks", ranks, *overrides)

    return trained


@pytest.fixture(scope="module")
def plain(job, tiny_models):
    teacher, student = map(load, tiny_models)
    corpus = Corpus(job.parent / "out" / "corpus")
    rows = corpus.supervised_rows(TRAIN)
    assert len(rows) == 18 and corpus.rows["paths"].max() > 1
    schedule = Schedule(TrainSettings(**TRAIN_SETTINGS), len(rows))
    groups = [
        {"params": [p for p in student.parameters() if p.ndim == n], "weight_decay": d} for n, d in ((2, 0.1), (1, 0))
    ]
    adam, losses, norms = torch.optim.AdamW(groups, betas=(0.9, 0.95)), [], []
    for step in range(1, 5):
        total, count = 0, 0
        for tree in map(corpus.tree, rows[schedule.batch(step)]):
            for nodes, mask in tree.paths():
                ids, at = torch.tensor(tree.tokens[nodes]).long(), np.flatnonzero(mask)
                logits = student(ids[None]).logits[0, at - 1]
                p = (teacher(ids[None]).logits[0, at - 1, :264].detach() / 2).softmax(1)
                total += 0.5 * torch.nn.functional.cross_entropy(logits, ids[at], reduction="sum")
                total += 4 * (p * (p.log() - (logits / 2).log_softmax(1))).sum()
                count += len(at)
        adam.zero_grad()
        (total / count).backward()
        losses.append(total.item() / count)
        norms.append(torch.nn.utils.clip_grad_norm_(student.parameters(), 1).item())
        for group in adam.param_groups:
            group["lr"] = 3e-3 * schedule.rate(step)
        adam.step()
    return losses, norms, student


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        *((ranks, [f"train.zero={zero}", "train.pack_tokens=500"]) for ranks in (1, 2) for zero in (1, 2, 3)),
        (1, []),
        (2, ["train.zero=3", "train.checkpointing=true", "train.offload=true", "train.pack_tokens=900"]),
        (2, ["train.zero=2", "train.checkpointing=true", "train.offload=true", "train.pack_tokens=900"]),
    ],
)
def test_ranks_stages_and_packs_change_nothing(job, train, plain, ranks, overrides):
    train(*overrides, ranks=ranks)
    losses, norms, student = plain
    assert column(job, "mixed") == pytest.approx(losses, rel=2e-5)
    assert column(job, "mixed", "grad_norm") == pytest.approx(norms, rel=1e-4)
    torch.testing.assert_close(
        load(arm_folder(job, "mixed") / "model").state_dict(), student.state_dict(), atol=2e-4, rtol=0
    )


@pytest.mark.parametrize(("dtype", "zero"), [("bfloat16", 1), ("bfloat16", 2), ("bfloat16", 3), ("float16", 2)])
def test_sixteen_bit_training_follows_float32(job, train, plain, dtype, zero):
    train(f"train.dtype={dtype}", f"train.zero={zero}", "train.pack_tokens=500", ranks=2)
    assert column(job, "mixed") == pytest.approx(plain[0], rel=0.01)
    assert column(job, "mixed", "grad_norm") == pytest.approx(plain[1], rel=0.1)
    assert {tensor.dtype for tensor in weights(job, "mixed").values()} == {getattr(torch, dtype)}


@pytest.mark.parametrize("zero", [2, 3])
def test_lora_saves_an_adapter_and_the_model_merged_with_it(job, train, tiny_models, zero):
    import peft

    train("student.lora={rank: 4}", f"train.zero={zero}", "train.lr=0.02", ranks=2)
    folder, ids = arm_folder(job, "mixed") / "model", torch.arange(3, 40)[None]
    base = load(tiny_models[1])
    assert torch.equal(weights(job, "mixed")["model.embed_tokens.weight"], base.model.embed_tokens.weight)
    before, merged = base(ids).logits, load(folder)(ids).logits
    assert (merged - before).abs().max() > 0.1
    torch.testing.assert_close(
        peft.PeftModel.from_pretrained(base, folder / "adapter")(ids).logits, merged, atol=1e-4, rtol=0
    )
    evaluations = column(job, "mixed", log="eval.jsonl")
    assert evaluations[-1] < evaluations[0]


def test_hidden_losses_learn_a_projection_that_stays_out_of_the_student(job, train, tiny_models):
    runs = []
    for zero, ranks in ((2, 1), (3, 2)):
        train("arms.mixed.loss={hidden: 1}", "train.lr=0", "train.new_lr=0.02", f"train.zero={zero}", ranks=ranks)
        runs.append(column(job, "mixed", "hidden", "eval.jsonl"))
        assert_identical(weights(job, "mixed"), {name: p for name, p in load(tiny_models[1]).named_parameters()})
    assert runs[0][-1] < 0.95 * runs[0][0]
    assert runs[1] == pytest.approx(runs[0], rel=1e-4)


def test_a_mixture_of_experts_keeps_its_router_loss(job, train, tmp_path):
    experts = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, router_aux_loss_coef=0.1)
    student = tiny.save_model(tmp_path / "experts", "qwen3_moe", head_dim=8, **experts)
    train(f"student.model={student}", "train.zero=3", ranks=2)
    for line in lines(job, "mixed"):
        assert 0.1 < line["router"] < 0.4  # a perfectly even router scores its experts for each token, 2, times 0.1
        assert line["loss"] == pytest.approx(0.5 * line["ce"] + line["forward_kl"] + line["router"], rel=1e-5)
    trained, found = load(arm_folder(job, "mixed") / "model", output_loading_info=True)
    assert not any(found.values())
    before = load(student).state_dict()
    assert all(0 < (tensor - before[name]).abs().max() < 0.02 for name, tensor in trained.state_dict().items())


def test_a_base_model_leaves_with_the_template_its_stop_token_and_its_config(job, train, tmp_path):
    base = tiny.save_model(tmp_path / "base", eos_token_id=0)
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.chat_template, tokenizer.eos_token = None, "<|endoftext|>"
    (base / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(base)
    yarn = "student.config={rope_parameters: {rope_type: yarn, factor: 2.0, original_max_position_embeddings: 2048}}"
    train(f"student.model={base}", yarn, "train.steps=1")
    folder = arm_folder(job, "mixed") / "model"
    model, tokenizer = load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert tokenizer.chat_template == (job.parent / "branching.jinja").read_text()
    assert (tokenizer.eos_token, model.generation_config.eos_token_id) == ("<|im_end|>", [2, 0])
    assert model.config.rope_parameters["factor"] == 2 and model.config._attn_implementation == "sdpa"
    assert str(base) in (folder / "README.md").read_text()


def test_a_shorter_max_tokens_trains_on_the_targets_before_it(job, train):
    printed = train("train.max_tokens=90", "train.batch=18", "train.steps=1")
    corpus = Corpus(job.parent / "out" / "corpus")
    trees = [corpus.tree(row) for row in corpus.supervised_rows(TRAIN)]
    assert column(job, "mixed", "count") == [sum((tree.depth[tree.targets] < 90).sum() for tree in trees)]
    assert f"cuts {sum(tree.depth.max() >= 90 for tree in trees)} conversations" in printed


def test_the_best_student_is_kept_beside_the_last(job, train, kdhpc):
    overrides = ["train.lr=0.2", "train.lr_floor=1", "train.warmup=6", "train.steps=6", "train.eval_every=1"]
    train(*overrides, "arms.mixed.loss={ce: 1}", "train.checkpoint_every=1")
    held_out, folder = column(job, "mixed", log="eval.jsonl"), arm_folder(job, "mixed")
    best = 1 + held_out[1:].argmin()
    assert best < 6 and json.loads((folder / "manifest.json").read_text())["best_step"] == best
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["step-5", "step-6"]
    for which, step in (("best", best), ("model", 6)):
        kdhpc("run", job, f"student.model={folder / which}", "train.steps=1")
        assert report(job)["untrained"]["ce"] == pytest.approx(held_out[step], rel=1e-4)


def test_a_held_out_set_of_many_slices_gives_the_same_loss(job, train):
    found = []
    for tokens in (20, 4000):
        train("train.steps=1", f"train.pack_tokens={tokens}", ranks=2)
        found.append(lines(job, "mixed", "eval.jsonl")[0])
    assert found[0] == pytest.approx(found[1], rel=1e-5)


def test_metrics_reach_tensorboard_and_offline_wandb(job, train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train("train.log_to=[tensorboard, wandb]")
    assert {"lr", "grad_norm", "tokens_per_second", "peak_memory", "ce", "forward_kl"} < set(lines(job, "mixed")[0])
    events = EventAccumulator(str(arm_folder(job, "mixed") / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.value for event in events] == pytest.approx(column(job, "mixed"))
    [record] = arm_folder(job, "mixed").glob("wandb/offline-run-*/*.wandb")
    assert b"train/grad_norm" in record.read_bytes()
