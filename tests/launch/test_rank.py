import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from submitit.slurm.slurm import _parse_node_list

from kdhpc.errors import KdhpcError
from kdhpc.launch.rank import CACHE_VARIABLES, RANK_VARIABLES, adopt_launcher, array_place, first_host

STEP = {"JOB_ID": 41, "STEP_ID": 0, "PROCID": 9, "LOCALID": 1, "STEP_NUM_TASKS": 16, "STEP_NODELIST": "gpu[07,11]"}


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"KDHPC_NODE_DISK": str(tmp_path)})


def set_slurm(**variables):
    os.environ.update({f"SLURM_{name}": str(value) for name, value in variables.items()})


def test_the_tasks_of_a_step_become_ranks():
    set_slurm(**STEP)
    assert adopt_launcher()
    assert [os.environ[name] for name in RANK_VARIABLES[:4]] == ["9", "1", "16", "gpu07"]


def test_neighbouring_jobs_and_steps_get_ports_of_their_own():
    ports = set()
    for job in range(9_000_000, 9_000_064):
        for step in range(8):
            for name in RANK_VARIABLES:
                os.environ.pop(name, None)
            set_slurm(**STEP | {"JOB_ID": job, "STEP_ID": step})
            adopt_launcher()
            ports.add(int(os.environ["MASTER_PORT"]))
    assert len(ports) == 64 * 8 and max(ports) < 32768


def test_torchrun_inside_a_step_keeps_its_own_ranks():
    set_slurm(**STEP)
    os.environ.update(theirs := dict(zip(RANK_VARIABLES, ["3", "3", "4", "host", "29500"], strict=True)))
    assert adopt_launcher()
    assert {name: os.environ[name] for name in RANK_VARIABLES} == theirs


@pytest.mark.parametrize("slurm", [{}, {"JOB_ID": 41, "NTASKS": 8, "PROCID": 0}, STEP | {"STEP_NUM_TASKS": 1}])
def test_a_shell_a_batch_script_and_a_step_of_one_task_start_their_own_ranks(slurm):
    set_slurm(**slurm)
    assert not adopt_launcher()
    assert "RANK" not in os.environ


def test_compile_caches_go_to_a_private_folder_on_the_node(tmp_path):
    set_slurm(JOB_ID=41)
    adopt_launcher()
    (folder,) = tmp_path.iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700
    assert all(os.environ[name].startswith(f"{folder}/") for name in CACHE_VARIABLES)


def test_a_cache_folder_of_another_user_is_refused(monkeypatch):
    set_slurm(JOB_ID=41)
    monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)
    with pytest.raises(KdhpcError, match="belongs to another user"):
        adopt_launcher()


@pytest.mark.parametrize(
    "hosts", ["a", "a1,b2", "gpu[003-010,020],x", "r[1-2]n[08,10]-ib", "x,n[1-2]", "127.0.0.[1-2]"]
)
def test_the_first_host_is_that_of_the_expanded_list(hosts):
    assert first_host(hosts) == _parse_node_list(hosts)[0]


def places(indices, step=1):
    set_slurm(ARRAY_TASK_MIN=min(indices), ARRAY_TASK_MAX=max(indices))
    set_slurm(ARRAY_TASK_COUNT=len(indices), ARRAY_TASK_STEP=step)
    return [set_slurm(ARRAY_TASK_ID=index) or array_place() for index in sorted(indices)]


@given(st.integers(0, 50), st.integers(1, 20), st.integers(1, 4))
def test_a_regular_array_covers_all_shares(low, count, step):
    assert places(range(low, low + count * step, step), step) == [(task, count) for task in range(count)]


@given(st.sets(st.integers(0, 8), min_size=1))
def test_any_array_covers_all_shares_or_is_refused(indices):
    try:
        assert places(indices) == [(task, len(indices)) for task in range(len(indices))]
    except KdhpcError as error:
        assert len(indices) > 3 and re.search(r"--array=0-\d", str(error))


def test_outside_an_array_one_task_does_everything():
    assert array_place() == (0, 1)
