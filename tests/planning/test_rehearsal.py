import json

import pytest
import torch
import transformers

from kdhpc.errors import KdhpcError
from kdhpc.model.sizes import model_sizes
from kdhpc.pipeline.run import Run
from kdhpc.planning.rehearsal import rehearsal, shrunk
from tests import tiny


def without_weights(folder, family):
    """The library's default sizes, of billions of parameters."""
    config = transformers.AutoConfig.for_model(family, vocab_size=272, bos_token_id=0, eos_token_id=2)
    config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return {"model": str(folder)}


@pytest.fixture
def large_job(tmp_path, tiny_job):
    def write(**sections):
        models = {"teacher": "qwen3_moe", "student": "qwen3"}
        return tiny_job(tmp_path, **{r: without_weights(tmp_path / r, f) for r, f in models.items()}, **sections)

    return write


def test_the_whole_graph_runs_without_weights_in_a_folder_of_its_own(large_job, kdhpc, tmp_path):
    arms = {
        "kd": {"loss": {"forward_kl": 1, "hidden": {"layers": {20: 23}}}, "train": {"steps": 10_000}},
        "live": {"student": {"arm": "kd"}, "on_policy": {"tools": ["calculator"]}},
    }
    kdhpc("run", large_job(arms=arms, cache={"layers": [11]}, evaluate={"rollouts": ["live"]}), "--rehearse")
    folder = tmp_path / "out/rehearsal"
    report = json.loads((folder / "report.json").read_text())
    assert list(report["arms"]) == ["untrained", "kd", "live", "teacher"]
    assert "own_kl" in report["arms"]["live"]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["rehearsal", "store"]
    assert [path.name for path in (tmp_path / "out/store").iterdir()] == ["inputs"]
    teacher = Run.open(folder / "job.yaml").outputs.cache_setup()
    assert teacher.sizes.experts and teacher.sizes.parameters < 10**6
    assert json.loads((folder / "corpus/manifest.json").read_text())["template"] == tiny.TEMPLATE

    assert "rehearsal" in kdhpc("clean", tmp_path / "job.yaml", "--yes")
    assert not folder.exists()


def test_it_has_the_same_stages_and_is_made_once(large_job):
    arms = {"a": {"loss": {"ce": 1}, "seeds": [3, 4], "sweep": {"train.lr": [1e-5, 2e-5]}}}
    arms["b"] = {"loss": {"ce": 1}, "student": {"arm": "a-lr1e-05", "lora": {}}, "seeds": [4], "resources": "large"}
    real = Run.open(large_job(arms=arms))
    small = rehearsal(real)
    assert small.stages() == real.stages()
    assert small.job.arms["b-seed4"].resources == "large" and small.job.arms["b-seed4"].student.lora
    assert small.job.arms["a-lr2e-05-seed3"].train.lr == 2e-5
    assert rehearsal(real).freeze() == small.freeze()


OWN_TASK = """
from kdhpc.spec.arm import Needs, TaskSettings


class ProbeSettings(TaskSettings):
    takes = ("train",)
    layer: int
    width: int = 1024

    def needs(self, arm):
        return Needs(layers=(self.layer,))

    def for_rehearsal(self, teacher_layer):
        return {"layer": teacher_layer(self.layer)}


class Probe:
    settings: ProbeSettings
"""


def test_a_task_shrinks_its_own_settings_with_or_without_a_student(large_job, tmp_path, monkeypatch):
    (tmp_path / "rehearsed_task.py").write_text(OWN_TASK)
    monkeypatch.chdir(tmp_path)
    arms = {"probe": {"task": "rehearsed_task:Probe", "options": {"layer": 23, "width": 7}}, "live": {"on_policy": {}}}
    small = rehearsal(Run.open(large_job(arms=arms)))
    probe, live = small.job.arms["probe"], small.job.arms["live"]
    assert (probe.student, probe.settings.layer, probe.settings.width, probe.train.steps) == (None, 1, 7, 3)
    assert list(small.outputs.contents.layers) == [1]
    assert live.settings.max_new_tokens == 16


def test_a_job_without_a_teacher_is_rehearsed(tmp_path, tiny_job, kdhpc):
    student = without_weights(tmp_path / "student", "qwen3")
    kdhpc("run", tiny_job(tmp_path, teacher=None, student=student, arms={"sft": {"loss": {"ce": 1}}}), "--rehearse")
    assert list(json.loads((tmp_path / "out/rehearsal/report.json").read_text())["arms"]) == ["untrained", "sft"]


def test_a_folder_of_the_user_s_own_is_left_alone(large_job, tmp_path):
    (tmp_path / "out/rehearsal").mkdir(parents=True)
    (tmp_path / "out/rehearsal/job.yaml").write_text("mine")
    with pytest.raises(KdhpcError, match=r"holds your job\.yaml"):
        rehearsal(Run.open(large_job()))
    assert [path.read_text() for path in (tmp_path / "out/rehearsal").iterdir()] == ["mine"]


def test_a_tiny_model_keeps_the_named_templates(large_job, tmp_path):
    job, tokenizer = large_job(), tiny.tokenizer()
    tokenizer.chat_template = {"default": tiny.TEMPLATE, "tool_use": f"{tiny.TEMPLATE} "}
    tokenizer.save_pretrained(tmp_path / "teacher")
    small = transformers.AutoTokenizer.from_pretrained(rehearsal(Run.open(job)).job.teacher.model)
    assert small.chat_template == tokenizer.chat_template


def test_a_layer_that_the_real_teacher_lacks_is_refused(large_job):
    with pytest.raises(KdhpcError, match="The teacher has no layer 24"):
        rehearsal(Run.open(large_job(cache={"layers": [24]})))


def test_a_decision_job_is_rehearsed_with_a_masked_student(tmp_path, tiny_job, kdhpc):
    questions = [
        {"question": f"Is {n} even?", "answer": n % 2 == 0, "rationale": f"{n % 2} is left."} for n in range(40)
    ]
    tiny.write_jsonl(tmp_path / "data.jsonl", questions)
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"mask_token": "<mask>"})
    tokenizer.save_pretrained(tmp_path / "bert")
    transformers.BertConfig(vocab_size=272, architectures=["BertForMaskedLM"]).save_pretrained(tmp_path / "bert")
    arms = {"E3": {"loss": {"ce": 1, "forward_kl": 0.5, "hidden": 1}, "think": {"passes": [1, 2]}}}
    job = tiny_job(tmp_path, task="decision", student={"model": str(tmp_path / "bert")}, arms=arms)
    assert "train-E3" in kdhpc("plan", job)
    kdhpc("run", job, "--rehearse")
    assert "Reliability" in (tmp_path / "out/rehearsal/report.html").read_text()
    assert model_sizes(tmp_path / "out/rehearsal/arms/E3/model").layers == 2


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "gemma3_text", "deepseek_v3", "qwen3_next", "jamba", "gpt2"])
def test_a_tiny_model_runs_and_keeps_each_kind_of_layer(family):
    real = transformers.AutoConfig.for_model(family, vocab_size=272, pad_token_id=0, bos_token_id=0, eos_token_id=2)
    model = transformers.AutoModelForCausalLM.from_config(type(real).from_dict(shrunk(real.to_dict())))
    assert model.num_parameters() < 3e6
    assert set(getattr(model.config, "layer_types", None) or ()) == set(getattr(real, "layer_types", None) or ())
    assert model(torch.tensor([[5, 6, 7]])).logits.isfinite().all()
