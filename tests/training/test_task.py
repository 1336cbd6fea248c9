"""What a task of a user's own can leave out, and what it can ask for."""

import json
import os
from types import SimpleNamespace

import pytest
import torch
import transformers

from kdhpc.errors import KdhpcError
from kdhpc.files import discard
from kdhpc.model.mesh import Mesh
from kdhpc.pipeline.run import Run
from kdhpc.spec.arm import Needs, TaskSettings
from kdhpc.spec.sections import TrainSettings
from kdhpc.tasks.cached.task import CachedTask
from kdhpc.training.arm import ArmFolder
from kdhpc.training.task import MicroBatch, Task
from kdhpc.training.trainer import Trainer
from tests.ranks import run_ranks
from tests.results import arm_folder, column, weights

POINTS = torch.randn(9, 3, generator=torch.Generator().manual_seed(0))
VALUES = POINTS @ torch.tensor([1.0, -2.0, 0.5])


class LineSettings(TaskSettings):
    takes = ("train",)

    def needs(self, arm):
        return Needs()


class Line(Task):
    """Least squares, with nothing but what a task must have. A point is 10 tokens, and padding one more."""

    settings: LineSettings
    num_examples = len(POINTS)

    def __init__(self, setup, mesh):
        super().__init__(setup, mesh)
        self.line = torch.nn.Linear(3, 1)
        self.register_buffer("steps_seen", torch.zeros(6))

    def micro_batches(self, ids, step, max_tokens):
        own, size = ids[self.ranks.rank :: self.ranks.size], max(1, max_tokens // 10)
        if os.environ.get("KDHPC_TEST_FAULT") == "ignores-the-budget":
            size = len(ids)
        groups = (own[start : start + size] for start in range(0, len(own), size))
        return [MicroBatch(some, 10 * len(some) + 1, len(some), (POINTS[some], VALUES[some])) for some in groups]

    def losses(self, batch):
        if os.environ.get("KDHPC_TEST_FAULT") and self.step == 3 and len(batch.examples) > 3:
            torch.empty(2**60, dtype=torch.uint8)
        points, values = batch.inputs
        self.steps_seen[self.step] = 1
        return {"loss": (self.line(points)[:, 0] - values).square().sum()}


class PackedOnce(Line):
    def split(self, examples, max_tokens):
        raise AssertionError("While nothing runs out of memory, a task's micro-batches are final.")


class Unsummed(Line):
    def losses(self, batch):
        return {"loss": self.line(batch.inputs[0])}


def line_job(tiny_job, folder, task="Line", **train):
    train |= {"steps": 5, "batch": 9, "lr": 0.1, "warmup": 0, "lr_floor": 1, "clip": 0, "weight_decay": 0}
    return tiny_job(folder, arms={"line": {"task": f"{__name__}:{task}"}}, train=train | {"checkpoint_every": 1})


def plain_training():
    torch.manual_seed(0)
    line, losses = torch.nn.Linear(3, 1), []
    adam = torch.optim.Adam(line.parameters(), 0.1, (0.9, 0.95))
    for _ in range(5):
        loss = (line(POINTS)[:, 0] - VALUES).square().mean()
        adam.zero_grad()
        loss.backward()
        adam.step()
        losses.append(loss.item())
    return losses, {f"line.{name}": weight for name, weight in line.state_dict().items()}


@pytest.mark.parametrize(
    ("train", "fault"),
    [({"zero": 3, "pack_tokens": 20, "task": "PackedOnce"}, ""), ({}, "memory")],
    ids=["idle passes", "out of memory"],
)
def test_the_smallest_task_trains_as_plain_torch_does(train, fault, tiny_job, kdhpc, tmp_path, monkeypatch):
    monkeypatch.setenv("KDHPC_TEST_FAULT", fault)
    job = line_job(tiny_job, tmp_path, **train)
    printed = kdhpc("train", job, "--arm", "line", "--ranks", 2)
    losses, trained = plain_training()
    assert column(job, "line") == pytest.approx(losses, rel=1e-4)
    torch.testing.assert_close(weights(job, "line"), trained | {"steps_seen": torch.tensor([0.0, 1, 1, 1, 1, 1])})
    assert "serve" not in (arm_folder(job, "line") / "model" / "README.md").read_text()
    if fault:
        assert "Going on from step 2" in printed
        assert json.loads((arm_folder(job, "line") / "budget.json").read_text())["budget"]["tokens"] < 40


@pytest.mark.parametrize(
    ("task", "message"), [("Line", "must keep to `max_tokens`"), ("Unsummed", "Unsummed.losses must return a dict of")]
)
def test_a_task_that_breaks_the_rules_is_told_which(task, message, tiny_job, kdhpc, tmp_path, monkeypatch):
    monkeypatch.setenv("KDHPC_TEST_FAULT", "ignores-the-budget")
    job = line_job(tiny_job, tmp_path, task, pack_tokens=50)
    assert message in kdhpc("train", job, "--arm", "line", code=1)


@pytest.mark.parametrize(("base", "method"), [(Task, "share"), (CachedTask, "share"), (CachedTask, "split")])
def test_an_override_that_steps_no_longer_go_through_is_refused(base, method):
    with pytest.raises(KdhpcError, match=f"Released overrides `{method}`.*`micro_batches"):
        type("Released", (base,), {method: lambda *_: []})
    assert issubclass(type("Upgraded", (base,), dict.fromkeys([method, "micro_batches"], lambda *_: [])), base)


class WithoutIdle(Line):
    looks_ahead = False


class Sampling(WithoutIdle):
    def micro_batches(self, ids, step, max_tokens):
        return super().micro_batches(torch.randint(len(POINTS), (len(ids),)).tolist(), step, max_tokens)

    def idle(self, step):
        return super().micro_batches([0], step, 1)[0]


def trainer_of(task_class, mesh, folder):
    torch.manual_seed(0)
    task = task_class(SimpleNamespace(arm=SimpleNamespace(settings=None)), mesh)
    settings = TrainSettings(zero=1, dtype="float32", steps=3, batch=4, lr=0.1, checkpoint_every=2, keep_checkpoints=2)
    return Trainer(task, settings, mesh, ArmFolder(folder))


def test_a_task_that_builds_on_all_ranks_together_must_have_its_own_idle(tmp_path):
    with pytest.raises(KdhpcError, match="needs an `idle` of its own"):
        trainer_of(WithoutIdle, Mesh(), tmp_path)


def trained_through_and_resumed(mesh, folder):
    results = []
    for _ in range(2):
        trainer = trainer_of(Sampling, mesh, folder)
        trainer.resume([])
        began = trainer.step
        trainer.train()
        results.append((began, trainer.task.line.weight.tolist()))
        discard(trainer.folder.checkpoint(3))
    return results


def test_a_task_that_samples_with_torch_resumes_exactly(tmp_path):
    [[(first_step, through), (resumed_step, resumed)]] = run_ranks(trained_through_and_resumed, 1, tmp_path)
    assert (first_step, resumed_step) == (0, 2) and resumed == through


class Apart(CachedTask):
    merge = "within_trees"


def test_packs_that_merge_no_prefixes_give_the_loss_and_gradient_of_separate_passes(tiny_job, kdhpc, tmp_path):
    job = tiny_job(tmp_path, arms={"sft": {"loss": {"ce": 1}}}, train={"zero": 1})
    kdhpc("prepare", job)
    setup = Run.open(job).outputs.arm_setup("sft")
    task, merging = Apart(setup, Mesh()), CachedTask(setup, Mesh())
    task.verify()
    merging.verify()
    batches = task.micro_batches(list(range(8)), 1, 500)
    assert len(batches) < 8 and all(batch.tokens == batch.input_tokens <= 500 for batch in batches)
    assert all(len(batch.inputs[0].passes) == 1 for batch in batches)
    assert all(batch.tokens < batch.input_tokens for batch in merging.micro_batches(list(range(8)), 1, 500))
    loss = sum(task.losses(batch)["loss"] for batch in batches)
    loss.backward()

    plain, expected = transformers.AutoModelForCausalLM.from_pretrained(setup.student_folder), 0
    for tree in (one.tree for batch in batches for one in batch.examples):
        tokens = torch.tensor(tree.tokens).long()
        logits = plain(tokens[None]).logits[0, tree.targets - 1]
        expected += torch.nn.functional.cross_entropy(logits, tokens[tree.targets], reduction="sum")
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for ours, theirs in zip(task.student.network.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-3, rtol=1e-3)
