import re

import pytest

from kdhpc.spec.job import Job
from kdhpc.spec.load import load_settings
from tests import tiny
from tests.finished import rows
from tests.shared_data import SHARED, needs_shared


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_file_loads_and_so_does_every_commented_setting(kdhpc, tmp_path):
    kdhpc("init")
    path = tmp_path / "job.yaml"
    assert list(load_settings(Job, path).arms) == ["sft", "kd"]
    path.write_text(re.sub(r"^  # (?=\w+:)", "  ", path.read_text(), flags=re.MULTILINE))
    job = load_settings(Job, path)
    assert job.student.lora and job.data.where and "mixed-seed2" in job.arms


def test_it_overwrites_nothing_and_names_missing_data(kdhpc, tmp_path):
    assert "There is no data at" in kdhpc("init", "absent.jsonl", code=1)
    (tmp_path / "job.yaml").write_text("mine")
    assert "exists already" in kdhpc("init", code=1)
    assert (tmp_path / "job.yaml").read_text() == "mine"


@pytest.mark.parametrize("name", ["my: data #1.jsonl", "true", "1.5", "données 😀.jsonl"])
def test_a_name_stays_as_it_is(name, kdhpc, tmp_path):
    tiny.write_jsonl(tmp_path / name, tiny.dialogues(3))
    kdhpc("init", name)
    assert load_settings(Job, tmp_path / "job.yaml").data.path[0].path == name


def test_only_tools_and_the_default_teacher_get_another_template(kdhpc, tmp_path):
    tiny.write_jsonl(tmp_path / "tools.jsonl", rows(4))
    tiny.write_jsonl(tmp_path / "prose.jsonl", tiny.dialogues(4))
    kdhpc("init", "tools.jsonl", "--to", "a.yaml")
    kdhpc("init", "prose.jsonl", "--to", "b.yaml")
    kdhpc("init", "tools.jsonl", "--to", "c.yaml", "--teacher", "Qwen/Qwen3-8B")
    templates = [load_settings(Job, tmp_path / f"{name}.yaml").data.chat_template for name in "abc"]
    assert templates == ["chatml-tools", None, None]


def test_it_says_when_the_columns_are_unknown(kdhpc, tmp_path):
    tiny.write_jsonl(tmp_path / "odd.jsonl", [{"frage": "a", "antwort": "b"}])
    assert "data.fields" in kdhpc("init", "odd.jsonl")


@needs_shared
def test_every_real_layout_gives_a_job_that_can_be_planned(kdhpc, tiny_models):
    models = ["--teacher", tiny_models[0], "--student", tiny_models[1]]
    long = [f"{who}.config.max_position_embeddings=32768" for who in ("teacher", "student")]
    for data in sorted((SHARED / "layouts").iterdir()):
        assert "cannot be read" not in kdhpc("init", data, "--to", f"{data.stem}.yaml", *models)
        assert "train-kd" in kdhpc("plan", f"{data.stem}.yaml", "data.limit=3", *long)
