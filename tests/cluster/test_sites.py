"""Clusters that differ from the plain one: a second cluster, a site's own sbatch, a limit on queued jobs."""

import re
import subprocess

import pytest

from kdhpc.files import read_json
from kdhpc.launch.jobs import read_submissions
from kdhpc.spec.site import load_site
from tests import tiny
from tests.cluster.sandbox import queue, slurm, states, wait_for, write_site

BANNER = """
echo "-------------------------------------------"
echo "   Welcome, job 1 of this site is to help"
echo "2027"
echo "--> Verifying valid submit host...OK"
real "$@"
"""
BARE_ID = """set -o pipefail; real --parsable "$@" | cut -d ';' -f 1"""
NO_WORK = {"image": None, "python": "true"}


def export(kdhpc, job, site):
    kdhpc("sbatch", job, "--site", site, "--to", job.parent / "scripts")
    return subprocess.run(["bash", job.parent / "scripts/submit.sh"], capture_output=True, text=True)


@pytest.mark.parametrize("named_by", ["site", "shell"])
def test_every_command_goes_to_the_named_cluster(kdhpc, tiny_job, tmp_path, other_cluster, monkeypatch, named_by):
    job = tiny_job(tmp_path)
    site = write_site(tmp_path, gpu_request="none", sbatch={"hold": True})
    settings = [job, "--site", site, *(["site.cluster=other"] if named_by == "site" else [])]
    with monkeypatch.context() as shell:
        if named_by == "shell":
            shell.setenv("SLURM_CLUSTERS", other_cluster)
        assert "Follow it with" in kdhpc("submit", *settings)
        assert kdhpc("submit", *settings).count("in the queue already") == 7
        kdhpc("sbatch", *settings, "--to", tmp_path / "scripts")
    with pytest.raises(AssertionError, match="still in the queue"):
        slurm("bash", tmp_path / "scripts/submit.sh")
    assert "in the queue of the cluster other" in kdhpc("submit", job, "--site", site, code=1)
    assert (len(queue("%T", "--clusters=other")), len(queue())) == (11, 0)
    assert set(states(kdhpc("status", job)).values()) == {"queued"}
    assert kdhpc("cancel", job) == "Cancelled 11 jobs.\n"
    assert not queue("%T", "--clusters=other")


def test_a_run_finishes_without_gres_on_another_cluster_whose_plugin_picks_the_partition(
    kdhpc, tiny_job, tmp_path, other_cluster, monkeypatch
):
    """Its data and its output lie behind two links each, and the image shares nothing with the host unasked."""
    for name in ("work", "lustre06/project/data", "lustre06/project/runs", "node"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "project").symlink_to(tmp_path / "lustre06/project")
    for name in ("data", "runs"):
        (tmp_path / "work" / name).symlink_to(tmp_path / "project" / name)
    monkeypatch.chdir(tmp_path / "work")
    tiny.write_jsonl(tmp_path / "work/data/rows.jsonl", tiny.dialogues(24))
    job = tiny_job(
        tmp_path / "work", output="runs/out", data={"path": "data/rows.jsonl"}, arms={"a": {"loss": {"ce": 1}}}
    )
    site = write_site(
        tmp_path, "no-gres.yaml", cluster=other_cluster, partition=None, gpus=1, stages={"cpu": {"partition": None}},
        array={"tasks": 1}, apptainer_options=["--no-mount=tmp"], node_disk=str(tmp_path / "node"),
    )  # fmt: skip
    kdhpc("submit", job, "--site", site, "--wait")
    assert read_json(tmp_path / "lustre06/project/runs/out/report.json")["arms"]["a"]["ce"] > 0
    assert kdhpc("submit", job, "--site", site) == "Every stage is done.\n"
    assert "allows 5:00" in kdhpc("submit", job, "output=again", "--site", site, "site.partition=brief", code=1)


def test_jobs_that_end_without_their_outputs_are_not_called_done(kdhpc, tiny_job, tmp_path, wrap):
    wrap("sbatch", 'real --wait "$@"')
    job = tiny_job(tmp_path, arms={"a": {"loss": {"ce": 1}}})
    assert "done" not in kdhpc("submit", job, "--site", write_site(tmp_path, **NO_WORK)).replace(str(job), "")


@pytest.mark.parametrize("script", [BANNER, BARE_ID], ids=["banner", "bare"])
def test_both_launchers_find_the_id_in_what_a_sites_sbatch_prints(kdhpc, tiny_job, tmp_path, wrap, script):
    wrap("sbatch", script)
    job, site = tiny_job(tmp_path), write_site(tmp_path, sbatch={"hold": True})
    kdhpc("submit", job, "--site", site)
    submitted = set(queue())
    kdhpc("cancel", job)
    assert export(kdhpc, job, site).returncode == 0
    assert len(submitted) == len(queue()) == 11
    assert {submission.job for submission in read_submissions(tmp_path / "out")} == submitted | set(queue())


def test_under_a_limit_submit_sh_waits_for_no_job_that_slurm_has_forgotten_and_knows_which_failed(
    kdhpc, tiny_job, tmp_path, other_cluster, wrap
):
    log, job = wrap("sbatch"), tiny_job(tmp_path)
    failing = {"stages": {"finalize": {"python": "false"}}, "array": {"tasks": 1}}
    site = write_site(tmp_path, cluster=other_cluster, gpu_request="none", max_queued=1, **NO_WORK, **failing)
    result = export(kdhpc, job, site)
    assert result.returncode == 1
    assert re.findall(r"\d-(\S+)\.sbatch: job", result.stderr) == ["prepare", "teach", "finalize", "train-sft"]
    assert re.findall(r"\d-(\S+)\.sbatch: not queued", result.stderr) == ["train-kd", "evaluate", "report"]
    assert "--dependency" not in log.read_text()


def test_the_hubs_token_never_reaches_the_controller(kdhpc, tiny_job, tmp_path, monkeypatch):
    """A batch script starts with the environment that the controller has stored for it."""
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "APPTAINERENV_HF_TOKEN"):
        monkeypatch.setenv(name, "hf_not_to_be_stored")
    monkeypatch.setenv("WANDB_API_KEY", "needed_by_jobs")
    job = tiny_job(tmp_path)
    site = write_site(tmp_path, setup=[f"cat /proc/$$/environ >{tmp_path}/stored-$SLURM_JOB_ID; false"])
    for launch in (lambda: kdhpc("submit", job, "--site", site), lambda: export(kdhpc, job, site)):
        launch()
        wait_for(lambda: not queue())
    stored = [path.read_bytes() for path in tmp_path.glob("stored-*")]
    assert len(stored) >= 2
    assert all(b"needed_by_jobs" in text and b"hf_not_to_be_stored" not in text for text in stored)


def test_the_hubs_token_reaches_the_jobs_of_an_arm_that_names_it_for_its_tools(kdhpc, tiny_job, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_for_tools")
    job = tiny_job(tmp_path, arms={"a": {"on_policy": {"secrets": ["HF_TOKEN"]}}})
    site = write_site(tmp_path, image=None, python="sh -c 'echo $HF_TOKEN; false'")
    for launch in (lambda: kdhpc("submit", job, "--site", site), lambda: export(kdhpc, job, site)):
        launch()
        wait_for(lambda: not queue())
    assert (tmp_path / "out/logs/prepare.log").read_text().split() == ["hf_for_tools"] * 2


@pytest.mark.parametrize(("cluster", "gpus", "max_size"), [(None, 2, 8), ("other", 0, 1001)])
def test_init_writes_a_site_that_the_cluster_accepts(
    kdhpc, tiny_job, tmp_path, request, monkeypatch, cluster, gpus, max_size
):
    if cluster:
        monkeypatch.setenv("SLURM_CLUSTERS", request.getfixturevalue("other_cluster"))
    kdhpc("init", "--site", "--to", tmp_path / "site.yaml")
    site = load_site(tmp_path / "site.yaml")
    assert (site.cluster, site.partition, site.gpus, site.array.max_size) == (cluster, "debug", gpus, max_size)
    said = kdhpc("submit", tiny_job(tmp_path), "--site", tmp_path / "site.yaml", "site.sbatch={hold: true}")
    assert "report: job" in said and "will wait" not in said
