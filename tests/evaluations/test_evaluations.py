"""Evaluations of a user's own, evaluations that fail, and jobs without a teacher, through the command line."""

import json
import sys
from pathlib import Path

import pytest
import torch
import transformers
import yaml

from kdhpc.data.corpus import EVAL, Corpus
from kdhpc.errors import KdhpcError
from kdhpc.pipeline.run import Run
from tests import results, tiny

OWN = """\
import os

from kdhpc.evaluations.evaluation import Evaluation, Scores
from kdhpc.reporting.blocks import Section, Text
from kdhpc.spec.job import Metric


class Size(Evaluation):
    metrics = {"size": Metric(False, "Bytes of weights.")}
    unit: int = 1

    def run(self, model, mesh):
        if os.path.exists("broken") and (model.row, mesh.rank) == ("sft", 1):
            raise RuntimeError("no <luck>")
        assert mesh.gather(model.row) == [model.row] * mesh.size
        scores = Scores()
        scores.add("all", {"size": ((model.folder / "model.safetensors").stat().st_size, self.unit)})
        return scores

    def sections(self, scores, best):
        return [Section("Sizes", [Text(f"Measured: {', '.join(scores)}.")])]


class Careless(Evaluation):
    metrics = {"one": Metric(True, "Always one.")}

    def run(self, model, mesh):
        scores = Scores()
        scores.add("all", {"two" if os.path.exists("broken") and model.row == "kd" else "one": (1, 1)})
        return scores

    def sections(self, scores, best):
        raise KeyError("typo")


class Clashing(Size):
    metrics = {"ce": Metric(False, "")}
"""
NO_LANGUAGE_MODEL = """\
from safetensors.torch import save_file

from kdhpc.tasks.cached.task import CachedTask


class Bare(CachedTask):
    def save(self, folder, weights):
        save_file({name: weight.clone() for name, weight in weights.items()}, folder / "weights.safetensors")
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("own_evaluations.py").write_text(OWN)
    yield
    sys.modules.pop("own_evaluations", None)


def times_of_scores():
    return {path: path.stat().st_mtime_ns for path in Path("out/store").glob("scores-*/*")}


def test_a_failing_evaluation_costs_only_its_own_scores(tmp_path, tiny_job, kdhpc):
    own = ["own_evaluations:Size", "own_evaluations:Careless"]
    job = tiny_job(tmp_path, evaluate={"own": own, "unit": 4}, train={"steps": 1})
    Path("broken").touch()
    printed = kdhpc("run", job, "--ranks", 2, code=1)
    assert "Size failed on 'sft': RuntimeError: no <luck>" in printed
    assert "Careless failed on 'kd': it gave the metric 'two', which its `metrics` lack." in printed
    found, page = results.report(job), Path("out/report.html").read_text()
    assert {row: sorted({"kl", "size", "one"} & set(scores)) for row, scores in found.items()} == {
        "untrained": ["kl", "one", "size"],
        "sft": ["kl", "one"],
        "kd": ["kl", "size"],
        "teacher": ["kl"],
    }
    assert found["kd"]["size"] == Path("out/arms/kd/model/model.safetensors").stat().st_size / 4
    assert "Measured: untrained, kd." in page and "Its sections failed: KeyError" in page
    assert "Some scores are missing." in page and "no &lt;luck&gt;" in page
    assert "evaluate   failed" in kdhpc("status", job)

    Path("broken").unlink()
    before = times_of_scores()
    kdhpc("run", job, "--ranks", 2)
    assert len(times_of_scores()) == len(before) + 2 and times_of_scores().items() > before.items()
    assert "Some scores are missing." not in Path("out/report.html").read_text()


def test_an_evaluations_code_and_settings_are_in_the_key_of_its_scores_alone(tmp_path, tiny_job):
    job = tiny_job(tmp_path, evaluate={"own": ["own_evaluations:Size"]})

    def folders(*overrides):
        return Run.open(job, overrides).stage("evaluate").folders()

    first, other_unit = folders(), folders("evaluate.unit=2")
    Path("own_evaluations.py").write_text(OWN + "# edited\n")
    for changed in (other_unit, folders()):
        assert changed[:3] + changed[6:] == first[:3] + first[6:] and set(changed[3:6]).isdisjoint(first)
    assert Run.open(job, ["report.metric=size"]).job.metrics["size"].higher_is_better is False


@pytest.mark.parametrize(
    ("evaluate", "message"),
    [
        ({"own": ["own_evaluations:Size"], "unit": "x"}, "evaluate.unit: Input should be a valid integer"),
        ({"own": ["own_evaluations:Size"], "units": 2}, "unknown key 'units'. Did you mean 'unit'?"),
        ({"own": ["own_evaluations:Scores"]}, "is no subclass of"),
        ({"own": ["own_evaluations:Sise"]}, "Cannot load 'own_evaluations:Sise'"),
        ({"own": ["own_evaluations:Clashing"]}, "both measure 'ce'"),
    ],
)
def test_a_wrong_evaluation_is_refused_before_any_work(evaluate, message, tmp_path, tiny_job):
    with pytest.raises(KdhpcError, match=message):
        Run.open(tiny_job(tmp_path, evaluate=evaluate))


def test_a_task_that_saves_no_language_model_leaves_the_others_their_report(tmp_path, tiny_job, kdhpc):
    Path("bare_task.py").write_text(NO_LANGUAGE_MODEL)
    job = tiny_job(tmp_path, arms={"sft": {"loss": {"ce": 1}}, "bare": {"task": "bare_task:Bare"}}, train={"steps": 1})
    assert "Left out, with no kl so far: bare." in kdhpc("run", job)
    assert list(results.report(job)) == ["untrained", "sft", "teacher"]
    assert Path("out/arms/bare/model/weights.safetensors").exists()


def without_teacher(job):
    job.write_text(yaml.safe_dump({k: v for k, v in yaml.safe_load(job.read_text()).items() if k != "teacher"}))
    return job


def test_without_a_teacher_each_student_takes_its_own_template(tmp_path, tiny_job, kdhpc):
    other = tiny.save_model(tmp_path / "other", seed=3)
    (other / "chat_template.jinja").write_text(
        tiny.TEMPLATE.replace("{{ m.role }}\n", "{{ m.role }}\n\n").replace("assistant\n", "assistant\n\n")
    )
    arms = {"sft": {"loss": {"ce": 1}}, "other": {"loss": {"ce": 1}, "student": {"model": str(other)}}}
    job = without_teacher(tiny_job(tmp_path, arms=arms))
    assert "teach:" not in kdhpc("run", job) and not list(Path("out/store").glob("targets-*"))
    found, outputs = results.report(job), Run.open(job).outputs
    assert json.loads(Path("out/report.json").read_text())["verdict"]["metric"] == "ce"
    assert found["sft"]["ce"] < found["untrained (sft)"]["ce"]
    for name, opening in (("sft", "system\nYou"), ("other", "system\n\nYou")):
        folder, corpus = Path("out/arms", name, "model"), Corpus(outputs.corpus_for(name))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert opening in tokenizer.decode(corpus.tree(0).tokens)
        assert opening in tokenizer.apply_chat_template(tiny.dialogues(1)[0]["messages"], tokenize=False)
        model, losses = transformers.AutoModelForCausalLM.from_pretrained(folder), []
        for tree in map(corpus.tree, corpus.supervised_rows(EVAL)):
            tokens = torch.tensor(tree.tokens).long()
            each = torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
            losses.append(each[tree.targets - 1])
        assert found[name]["ce"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)
        assert "kl" not in found[name]


def test_an_arm_that_reads_the_teacher_needs_one(tmp_path, tiny_job):
    with pytest.raises(KdhpcError, match="teacher: is required, as arm 'kd' reads it"):
        Run.open(without_teacher(tiny_job(tmp_path)))
