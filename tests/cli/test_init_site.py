"""`init --site` on clusters that the sandbox is not. tests/cluster has it on real ones."""

import pytest

from kdhpc.cli.init import write_site_file
from kdhpc.errors import KdhpcError
from kdhpc.spec.site import load_site

SINFO = """\
cpu*|up|200|(null)|128|256000|2-00:00:00
gpu-dev|up|90|gpu:a100:8(S:0-1)|64|512000|30:00
gpu|up|40|gpu:h100:4(S:0-1),shard:gpu:64|96|768000|3:00:00
gpu|up|6|tmpdisk:100,gpu:1g.5gb:2|32|192000|3:00:00
old|down|500|gpu:8|40|384000|infinite"""


@pytest.fixture
def written(tmp_path, monkeypatch):
    def write(sinfo):
        monkeypatch.setenv("PATH", str(tmp_path))
        if sinfo:
            (tmp_path / "sinfo").write_text(f"#!/bin/sh\necho '{sinfo}'")
            (tmp_path / "sinfo").chmod(0o755)
        write_site_file(tmp_path / "site.yaml")
        return load_site(tmp_path / "site.yaml")

    return write


def test_gpu_work_goes_to_the_main_gpu_partition_and_the_rest_to_cpus(written):
    site = written(SINFO)
    train, prepare = site.resources("train"), site.resources("prepare")
    assert (train.partition, train.gpus, train.gpu_type, train.time) == ("gpu", 4, "h100", "03:00:00")
    assert (train.cpus, train.memory) == (16, "675G")
    assert (prepare.partition, prepare.memory, prepare.time) == ("cpu", "64G", "04:00:00")


def test_a_cluster_that_counts_no_memory_is_asked_for_none(written):
    assert written("all*|up|4|gpu:8|64|1|infinite").resources("prepare").memory is None


def test_without_slurm_it_holds_examples_and_it_replaces_no_file(written):
    assert written(None).resources("teach").gpus == 8
    with pytest.raises(KdhpcError, match="exists already"):
        written(None)


def test_an_sinfo_that_fails_is_quoted_and_a_file_is_written_all_the_same(written, capsys):
    assert written("no controller' >&2; false '").resources("teach").gpus == 8
    assert "with example values, as sinfo failed: no controller." in capsys.readouterr().out
