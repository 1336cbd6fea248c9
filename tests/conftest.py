import contextlib
import io
import os
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, settings

from kdhpc import progress
from kdhpc.cli.main import main
from kdhpc.devices import hide_unwanted_gpus
from kdhpc.launch.local import share_imports
from kdhpc.spec.settings import merged
from tests import tiny

GPU_TESTS = Path(__file__).resolve().parent / "gpu"

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from threads


def pytest_configure(config):
    """Only `pytest tests/gpu` sees the GPUs. Other tests start several ranks, which would share a card."""
    if not all((config.invocation_params.dir / given).resolve().is_relative_to(GPU_TESTS) for given in config.args):
        os.environ["KDHPC_DEVICE"] = "cpu"
        hide_unwanted_gpus()
    share_imports()


@pytest.fixture(autouse=True)
def own_stage_state():
    """A stage says each fall-back once, so one test's must not silence the next one's."""
    progress.report_to(None, ranks=1)
    progress.log_to_terminal()


@pytest.fixture(scope="session")
def kdhpc():
    """Calls the command line in this process, and returns all that it printed. Its ranks are real processes."""

    def call(*arguments, code=0):
        printed, cwd = io.StringIO(), os.getcwd()
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed), pytest.raises(SystemExit) as end:
            main([str(argument) for argument in arguments])
        os.chdir(cwd)
        assert (end.value.code or 0) == code, printed.getvalue()
        return printed.getvalue()

    return call


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """Folders of a teacher and of a narrower student, whose heads are padded to different sizes."""
    folder = tmp_path_factory.mktemp("models")
    teacher = tiny.save_model(folder / "teacher", seed=1, hidden_size=48, num_hidden_layers=3, vocab_size=272)
    return teacher, tiny.save_model(folder / "student", seed=2, tie_word_embeddings=True)


@pytest.fixture(scope="session")
def tiny_job(tiny_models):
    """Writes a job file, and its data if absent, into a folder. `arms` replaces; other sections are laid over."""

    def write(folder, **sections):
        data = folder / "data.jsonl"
        if not data.exists():
            tiny.write_jsonl(data, tiny.dialogues(24))
        job = {
            "output": str(folder / "out"),
            "data": {"path": str(data), "eval_fraction": 0.25},
            "teacher": {"model": str(tiny_models[0]), "dtype": "float32"},
            "student": {"model": str(tiny_models[1])},
            "train": {"steps": 4, "batch": 5, "lr": 3e-3, "dtype": "float32"},
            "arms": sections.pop("arms", {"sft": {"loss": {"ce": 1}}, "kd": {"loss": {"forward_kl": 1}}}),
        }
        path = folder / "job.yaml"
        path.write_text(yaml.safe_dump(merged(job, sections), sort_keys=False))
        return path

    return write
