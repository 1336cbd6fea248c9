"""The text of job scripts. tests/cluster runs them."""

import csv
import os
import re
import subprocess
from pathlib import Path

import pytest

from kdhpc.launch.scripts import binds_for, plugin_binds, python_command
from kdhpc.spec.site import Site

CHECKOUT = Path(__file__).parents[2]
RECORDED = Path(__file__).with_name("recorded")


@pytest.fixture
def export(kdhpc, tiny_job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "APPTAINER_CONTAINER"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "kdhpc.sif").touch()

    def call(*overrides, code=0):
        site = ["--site", CHECKOUT / "slurm/8-gpus.yaml", "site.image=kdhpc.sif", "site.array.tasks=4"]
        return kdhpc("sbatch", tiny_job(tmp_path), *site, *overrides, "--to", "scripts", code=code)

    return call


def test_the_scripts_read_as_recorded(export, tmp_path, tiny_models):
    """After a deliberate change, run this with RECORD=1 and read the difference."""
    export()
    assert sorted(os.listdir("scripts")) == [
        "01-prepare.sbatch", "02-teach.sbatch", "03-finalize.sbatch", "04-train-sft.sbatch", "05-train-kd.sbatch",
        "06-evaluate.sbatch", "07-report.sbatch", "submit.sh",
    ]  # fmt: skip
    for name in ("02-teach.sbatch", "submit.sh"):
        text = Path("scripts", name).read_text().replace(str(tmp_path), "/work")
        text = re.sub(r"\b[0-9a-f]{8,16}\b", "KEY", text.replace(str(tiny_models[0].parent), "/models"))
        text = re.sub(r"(?m)(^    --bind /.*\n)+", lambda binds: "".join(sorted(binds[0].splitlines(True))), text)
        if os.environ.get("RECORD"):
            (RECORDED / name).write_text(text)
        assert text == (RECORDED / name).read_text()
    assert "gpu_option" not in Path("scripts/01-prepare.sbatch").read_text()


def test_a_new_export_replaces_the_last_and_no_file_of_the_users(export):
    export("site.array.max_size=2")
    Path("scripts/mine.sbatch").write_text("mine")
    export()
    assert len(os.listdir("scripts")) == 9
    Path("scripts/submit.sh").write_text("mine")
    assert "not written by kdhpc" in export(code=1)
    assert Path("scripts/submit.sh").read_text() == Path("scripts/mine.sbatch").read_text() == "mine"
    assert len(os.listdir("scripts")) == 9


def test_a_new_export_deletes_no_copy_of_its_scripts_and_replaces_none_that_was_edited(export):
    export()
    edited = Path("scripts/02-teach.sbatch").read_text().replace("--time=04", "--time=08")
    kept = {"long.sbatch": edited, "spare.sbatch": Path("scripts/07-report.sbatch").read_text()}
    for name, text in kept.items():
        Path("scripts", name).write_text(text)
    export()
    Path("scripts/02-teach.sbatch").write_text(edited)
    assert "02-teach.sbatch was edited" in export(code=1)
    assert Path("scripts/02-teach.sbatch").read_text() == edited
    assert {name: Path("scripts", name).read_text() for name in kept} == kept


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("site.image=none.sif", "none.sif does not exist"),
        ("site.stages.report.image=none.sif", "none.sif does not exist"),
        ("arms.kd.resources=huge", "resources 'huge'"),
        ("output=100%a", "without %"),
    ],
)
def test_what_cannot_work_writes_no_script(export, override, message):
    assert message in export(override, code=1)
    assert not Path("scripts").exists()


def test_binds_are_few_and_follow_links(tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/data").symlink_to(tmp_path / "scratch")
    paths = [Path("/"), tmp_path / "home", tmp_path / "home/data", tmp_path / "home/out", tmp_path / "home2"]
    assert list(binds_for(paths)) == [tmp_path / "home", tmp_path / "home2", tmp_path / "scratch"]


def test_a_plugins_package_is_bound_without_its_neighbours(tmp_path, monkeypatch):
    for file in ("lib/pkg/__init__.py", "lib/pkg/losses.py", "lib/lone.py", "cwd/here.py"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    monkeypatch.syspath_prepend(tmp_path / "lib")
    monkeypatch.chdir(tmp_path / "cwd")
    references = ["pkg.losses:f", "pkg:f", "lone:f", "here:f", "kdhpc.errors:f"]
    assert plugin_binds(references, tmp_path / "cwd") == {
        tmp_path / "lib/pkg": "/kdhpc-plugins/pkg",
        tmp_path / "lib/lone.py": "/kdhpc-plugins/lone.py",
    }


def test_awkward_paths_reach_apptainer_as_text(tmp_path):
    (folder := tmp_path / """it's "$HOME" $(id), a:b""").mkdir()
    (image := folder / "image.sif").touch()
    site = Site(image=str(image), apptainer="words", gpus=0)
    lines = python_command(site, site.resources("train"), folder, [folder], {})
    script = f"""words() {{ printf '%s\\n' "$@"; }}; {" ".join(lines)}"""
    words = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout.splitlines()
    mounts = [next(csv.reader([words[at + 1]])) for at, word in enumerate(words) if word == "--mount"]
    assert mounts == [["type=bind", f"source={folder}", f"destination={folder}"]]
    assert words[-6:] == ["--pwd", str(folder), str(image), "python", "-P", "-s"]
