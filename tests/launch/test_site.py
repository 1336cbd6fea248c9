from pathlib import Path

import pytest

from kdhpc.errors import KdhpcError
from kdhpc.launch.scripts import sbatch_options
from kdhpc.spec.site import load_site, minutes_of

CPU_STAGES, GPU_STAGES = ("prepare", "finalize", "report"), ("teach", "train", "evaluate")
SHIPPED = sorted((Path(__file__).parents[2] / "slurm").glob("*.yaml"))


@pytest.fixture
def site(tmp_path):
    def load(text):
        (tmp_path / "site.yaml").write_text(text)
        return load_site(tmp_path / "site.yaml")

    return load


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_a_shipped_site_asks_for_gpus_only_where_they_are_used(path):
    loaded = load_site(path)
    asking = {"no-gres": (), "gpu-only": CPU_STAGES + GPU_STAGES}.get(path.stem, GPU_STAGES)
    for kind in CPU_STAGES + GPU_STAGES:
        assert ("gres" in sbatch_options(loaded.resources(kind), 600)) == (kind in asking)


def test_stages_and_profiles_are_laid_over_the_top(site):
    loaded = site("""
        partition: gpu
        account: 1234
        constraint: h100
        nodes: 2
        gpus: 8
        time: 12:00:00
        sbatch: {exclusive: true, --mail_type: FAIL}
        stages:
          cpu: {partition: cpu, constraint: null, sbatch: {exclusive: false}}
          prepare: {cpus: 32}
          train: {qos: long, time: 2-00:00:00}
        profiles:
          big: {nodes: 4, gpu_type: h200, gpu_request: gpus-per-node, memory: 0}
    """)
    always = {"account": "1234", "requeue": True, "kill-on-invalid-dep": "yes", "open-mode": "append"}
    always |= {"mail-type": "FAIL", "signal": "B:USR2@600"}
    assert sbatch_options(loaded.resources("prepare"), 600) == always | {
        "partition": "cpu", "nodes": "1", "ntasks-per-node": "1", "cpus-per-task": "32", "time": "12:00:00"
    }  # fmt: skip
    assert sbatch_options(loaded.resources("train", "big"), 600) == always | {
        "partition": "gpu", "qos": "long", "constraint": "h100", "nodes": "4", "ntasks-per-node": "8", "mem": "0",
        "gpus-per-node": "h200:8", "cpus-per-task": "4", "time": "2-00:00:00", "exclusive": True,
    }  # fmt: skip
    assert loaded.resources("teach").ranks == 16
    with pytest.raises(KdhpcError, match="Did you mean 'big'"):
        loaded.resources("train", "bigg")


def test_the_warning_leaves_a_short_job_time_to_work_and_other_gres_stay(site):
    options = sbatch_options(site("{time: '00:08:00', sbatch: {gres: 'scratch:50'}}").resources("train"), 600)
    assert (options["signal"], options["gres"]) == ("B:USR2@120", "gpu:1,scratch:50")


@pytest.mark.parametrize(
    ("time", "minutes"),
    [("90", 90), ("5:01", 6), ("1:30:00", 90), ("1-2", 1560), ("1-0:30", 1470), ("2-00:00:30", 2881)],
)
def test_times_mean_what_they_mean_to_sbatch(time, minutes):
    assert minutes_of(time) == minutes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("partiton: gpu", "Did you mean 'partition'"),
        ("stages: {teacher: {}}", "Did you mean 'teach'"),
        ("stages: {prepare: {gpus: 1}}", "one process without a GPU"),
        ("time: 4h", "no time limit"),
        ("time: 4", "no time limit"),
        ("memory: 64", "such as 64G"),
        ("sbatch: {array: 0-3}", "sets --array itself"),
        ('qos: "a\\n#SBATCH --nodes=99"', "write one line"),
        ("environment: {'A B': c}", "cannot name"),
        ("sbatch: {clusters: x}", "name the cluster with `cluster`"),
        ("cluster: a,b", "Name one"),
        ("sbatch: {gpus-per-task: 1}", "NCCL"),
        ("stages: {train: {sbatch: {ntasks_per_gpu: 1}}}", "NCCL"),
        ("sbatch: {tres-per-task: 'cpu=4,gres/gpu:1'}", "NCCL"),
        ("srun_options: [--gpu-bind=closest]", "NCCL"),
        ("srun_options: ['--tres-bind=gres/gpu:single:1']", "NCCL"),
        ("srun_options: [--export=NONE]", "sets --export itself"),
        ("srun_options: [-n, '4']", "--NAME=VALUE"),
        ("apptainer_options: [--cleanenv]", "hide SLURM's variables"),
        ("apptainer_options: [--compat]", "hide SLURM's variables"),
        ("apptainer_options: [-fC]", "hide SLURM's variables"),
        ("python: --mpi=pmix python", "srun_options"),
        ("python: shifter 'python", "quotation"),
    ],
)
def test_a_mistake_is_named(site, text, message):
    with pytest.raises(KdhpcError, match=message):
        site(text)


@pytest.mark.parametrize("name", ["HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY"])
def test_a_secret_is_refused_and_not_repeated(site, name):
    with pytest.raises(KdhpcError, match=name) as refusal:
        site(f"environment: {{{name}: hunter2}}")
    assert "hunter2" not in str(refusal.value)


def test_numbers_and_switches_are_environment_values(site):
    loaded = site("environment: {TOKENIZERS_PARALLELISM: false, NCCL_IB_DISABLE: 1}")
    assert loaded.environment == {"TOKENIZERS_PARALLELISM": "false", "NCCL_IB_DISABLE": "1"}


def test_options_that_bind_no_gpu_and_hide_nothing_pass(site):
    text = "{srun_options: [--gpu-bind=none, '--tres-bind=gres/gpu:none'], apptainer_options: [--contain, -B/etc]}"
    assert len(site(text).resources("train").srun_options) == 2


def test_the_shell_names_the_cluster_unless_the_site_does(site, monkeypatch):
    monkeypatch.setenv("SLURM_CLUSTERS", "wice")
    assert [site(text).cluster for text in ("gpus: 1", "cluster: genius", "cluster: null")] == ["wice", "genius", None]
