import shutil

import pytest

from kdhpc.launch.checkup import check_folder, examine, judge_driver


@pytest.mark.parametrize(
    ("built", "driver", "gpus", "verdict", "words"),
    [
        ("13.0", (13, 1), True, "ok", "supports CUDA 13.1"),
        ("12.8", (12, 2), True, "ok", "supports CUDA 12.2"),
        ("13.0", (12, 8), True, "FAILED", "take CUDA 12"),
        ("13.0", None, True, "FAILED", "--nv"),
        ("13.0", None, False, "warning", "--site"),
        (None, (13, 0), True, "FAILED", "built for the CPU"),
        (None, None, False, "ok", "no GPU"),
    ],
)
def test_the_driver_is_held_against_torchs_cuda(built, driver, gpus, verdict, words):
    finding = examine("driver", lambda: judge_driver(built, driver, gpus))
    assert finding.verdict == verdict and words in finding.text


def test_an_output_that_cannot_be_made_fails(tmp_path):
    (tmp_path / "file").touch()
    finding = examine("output", lambda: check_folder(tmp_path / "file/out"))
    assert finding.verdict == "FAILED" and "Choose an `output`" in finding.text


def test_doctor_names_a_cut_model_and_a_missing_compiler_and_goes_on(
    kdhpc, tiny_job, tiny_models, tmp_path, monkeypatch
):
    student = shutil.copytree(tiny_models[1], tmp_path / "student")
    weights = student / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    monkeypatch.setenv("CXX", "no-such-compiler")
    said = kdhpc("doctor", tiny_job(tmp_path, student={"model": str(student)}), code=1)
    rows = {line.split()[1]: line for line in said.splitlines() if line.startswith(("ok", "warning", "FAILED"))}
    assert rows["models"].startswith("FAILED") and str(weights) in rows["models"]
    assert not rows["compilers"].startswith("ok") and "correct CXX" in rows["compilers"]
    assert rows["output"].startswith("ok") and "reproduced" in rows["attention"]
