"""Each folder here holds a cache, its corpus and a checkpoint as a release wrote them. They are never written again."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from kdhpc import open_cache
from kdhpc.pipeline.run import Run
from kdhpc.training.arm import ArmFolder
from tests.results import column

RELEASES = pytest.mark.parametrize(
    "release", sorted(Path(__file__).parent.glob("version-*")), ids=lambda path: path.name
)


@RELEASES
def test_the_cache_opens_whole(release):
    teacher, samples = (
        transformers.AutoModelForCausalLM.from_pretrained(release / "model"),
        open_cache(release / "cache"),
    )
    assert sorted(sample.id for sample in samples) == ["d0", "d1", "d2", "d3"]
    for sample in samples:
        logprobs = teacher(sample.input_ids.long()[None]).logits[0, :-1][sample.loss_mask[1:].bool()].log_softmax(1)
        used = sample.top_logprobs.isfinite()
        expected = logprobs.gather(1, sample.top_ids.long())
        torch.testing.assert_close(sample.top_logprobs[used], expected[used], atol=5e-3, rtol=0)


@RELEASES
def test_training_goes_on_from_the_checkpoint(release, tmp_path, tiny_job, kdhpc):
    job = tiny_job(
        tmp_path, data=None, teacher=None, cache={"path": str(release / "cache")},
        student={"model": str(release / "model")}, train={"steps": 3, "batch": 2, "lr": 0.05},
        arms={"both": {"loss": {"ce": 1, "forward_kl": 1}}},
    )  # fmt: skip
    shutil.copytree(release / "checkpoint", ArmFolder(Run.open(job).outputs.arm_folder("both")).checkpoint(1))
    assert "from step 1" in kdhpc("train", job, "--arm", "both")
    recorded = [json.loads(line)["loss"] for line in (release / "metrics.jsonl").read_text().splitlines()]
    assert column(job, "both") == pytest.approx(recorded, rel=1e-4)
