"""Runs a function on real ranks, forked from one preloaded server so that a launch costs little."""

import os
import pickle
import tempfile
from pathlib import Path

from kdhpc.launch.local import LocalRanks


def _rank(function, folder, arguments):
    from kdhpc.model.mesh import join_mesh

    with join_mesh() as mesh:
        result = function(mesh, *arguments)
    Path(folder, os.environ["RANK"]).write_bytes(pickle.dumps(result))
    return 0


def run_ranks(function, size, *arguments):
    """Each rank's result of `function(ranks, *arguments)`, which must be defined at the top of a module."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with LocalRanks(_rank, (function, folder, arguments), size, log) as started:
            code = started.wait(600)
        assert code == 0, f"exit code {code}\n{log.read_text()}"
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(size)]
