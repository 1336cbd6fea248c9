"""Ranks that are forked from the server on this machine."""

import multiprocessing
import os
import signal

from kdhpc.launch.local import LocalRanks
from kdhpc.stopping import stop_requested


def signal_the_server():
    assert os.getppid() != multiprocessing.parent_process().pid
    os.kill(os.getppid(), signal.SIGTERM)
    return 0


def is_asked_to_stop():
    return int(stop_requested())


def test_a_signal_to_the_fork_server_does_not_stop_later_ranks(tmp_path):
    for function in (signal_the_server, is_asked_to_stop):
        with LocalRanks(function, (), 1, tmp_path / "log") as ranks:
            assert ranks.wait(120) == 0
