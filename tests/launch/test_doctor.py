import shutil

from kdhpc.planning.doctor import check_compilers, check_folder, examine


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


def test_doctor_stays_on_the_cpu_when_told_to_though_torch_has_seen_a_gpu(monkeypatch):
    monkeypatch.setenv("KDHPC_DEVICE", "cpu")
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    assert examine("compilers", check_compilers).verdict == "warning"  # on a GPU it fails
