"""One rank of one stage in a SLURM job, and how a process learns its place among the ranks.

Queued jobs start here, as `python -m kdhpc.launch.rank` or as `main` through submitit. They outlive upgrades, so both
names and the arguments stay as they are. A rank reads its number from torchrun's or srun's variables, and turns them
into those that torch.distributed reads. Within one node the first rank reserves a free port and tells the others;
across nodes, the port follows from the job's number. The pipeline is imported only after the stop signals are caught.
"""

import argparse
import os
import re
import socket
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from kdhpc.devices import rank_and_world_size
from kdhpc.errors import KdhpcError
from kdhpc.files import read_json, write_json
from kdhpc.stopping import EXIT_INTERRUPTED, SECONDS_TO_REPORT, leave, watch_for_stop

if TYPE_CHECKING:
    from kdhpc.pipeline.stage import Stage

RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
PORTS = range(20000, 32000)  # below those that Linux hands out by itself
LOOPBACK = "127.0.0.1"
SECONDS_TO_MEET = 1800  # a rank may first read whole models, to name its output
CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH")

_reserved: list[socket.socket] = []


def main(arguments: list[str]) -> None:
    watch_for_stop()  # at once, and in place of submitit's handlers, which would requeue without the other ranks
    parser = argparse.ArgumentParser(prog="python -m kdhpc.launch.rank")
    parser.add_argument("job", type=Path, help="a frozen job file")
    parser.add_argument("stage")
    parser.add_argument("--key", required=True, help="what the stage's output was called at submission")
    for name in ("--task", "--tasks", "--max-requeues"):
        parser.add_argument(name, type=int, required=True)
    code = _run(parser.parse_args(arguments))
    if code == EXIT_INTERRUPTED:
        Path(os.environ["KDHPC_STOP_NOTE"]).touch()
    if code and rank_and_world_size()[1] > 1:
        time.sleep(SECONDS_TO_REPORT)  # srun ends the other ranks as soon as this one has left
    leave(code)


def _run(options: argparse.Namespace) -> int:
    from kdhpc.pipeline.execute import execute
    from kdhpc.pipeline.run import Run

    try:
        adopt_step()
        keep_caches_on_node()
        run = Run.open(options.job)
        stage = run.stage(options.stage)
        if rank_and_world_size()[0] == 0:
            _check_may_run(stage, options)
    except KdhpcError as error:
        # `status` reads this line in the job's own file.
        print(f"kdhpc: failed: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    os.dup2(1, 2)  # from here on all goes to the stage's log, and the job's own file is left to SLURM
    return execute(run, stage, options.task, options.tasks)


def _check_may_run(stage: "Stage", options: argparse.Namespace) -> None:
    if stage.key() != options.key:
        raise KdhpcError(
            "the kdhpc in this job names its outputs differently from the one that submitted it. Rebuild the image "
            "from the same version, and submit again."
        )
    note = Path(os.environ["KDHPC_STOP_NOTE"]).with_suffix(".requeues")
    mark = stage.progress(options.task, options.tasks)
    idle = idle_requeues(note, int(os.environ.get("SLURM_RESTART_COUNT", 0)), mark)
    if idle > options.max_requeues and not stage.is_done():
        raise KdhpcError(
            f"gave up after requeue {idle} in a row with nothing saved. Raise `time`, `warning_seconds` or "
            "`max_requeues` in the site file."
        )


def idle_requeues(note: Path, attempt: int, mark: int) -> int:
    """How many of this job's latest attempts saved nothing. `mark` grows with the work that is saved.

    They are counted when an attempt begins, so that SLURM's own requeues, and attempts that were killed, count too.
    """
    before = read_json(note) if attempt and note.exists() else None
    idle = before["idle"] + 1 if before and mark <= before["mark"] else 0
    write_json(note, {"mark": mark, "idle": idle})
    return idle


def adopt_launcher() -> bool:
    """Whether this process is one rank of a group that torchrun or srun started. If so, RANK_VARIABLES are set.

    A shell, a batch script and an srun of one task are no group: there the command starts a rank for each GPU.
    """
    if "SLURM_JOB_ID" in os.environ:
        keep_caches_on_node()
    if all(name in os.environ for name in RANK_VARIABLES):
        return True
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) == 1 or _typed_at_a_prompt() or _in_a_batch_script():
        return False
    adopt_step()
    return True


def adopt_step() -> None:
    """Makes the tasks of this srun step the ranks of one group."""
    if "SLURM_STEP_ID" not in os.environ:
        raise KdhpcError("SLURM's variables do not reach the ranks. The site's `python` must pass the environment on.")
    job, step = int(os.environ["SLURM_JOB_ID"]), int(os.environ["SLURM_STEP_ID"])
    os.environ["RANK"] = os.environ["SLURM_PROCID"]
    os.environ["LOCAL_RANK"] = os.environ["SLURM_LOCALID"]
    os.environ["WORLD_SIZE"] = os.environ["SLURM_STEP_NUM_TASKS"]
    if os.environ.get("SLURM_STEP_NUM_NODES") == "1":
        os.environ.setdefault("MASTER_ADDR", LOOPBACK)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        if "MASTER_PORT" not in os.environ:
            # srun's own port tells this step from one of the same number on another cluster.
            name = f"\0kdhpc-{os.getuid()}-{job}.{step}-{os.environ.get('SLURM_SRUN_COMM_PORT')}"
            rank, size = rank_and_world_size()
            os.environ["MASTER_PORT"] = _announce_port(name, size - 1) if rank == 0 else _ask_for_port(name)
    else:
        os.environ.setdefault("MASTER_ADDR", first_host(os.environ["SLURM_STEP_NODELIST"]))
        # Jobs and steps that share a node need ports of their own.
        os.environ.setdefault("MASTER_PORT", str(PORTS[(job * 61 + step) % len(PORTS)]))


def _announce_port(name: str, others: int) -> str:
    """Finds a free port, and tells the node's other ranks through a Unix socket, whose `name` leaves no file behind."""
    # While it is bound and not listening, Linux gives the port to nobody else, and torch can still listen on it.
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))
    _reserved.append(holder)
    port = str(holder.getsockname()[1])
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(name)
        server.listen(others)
        server.settimeout(SECONDS_TO_MEET)
        for _ in range(others):
            try:
                with server.accept()[0] as connection:
                    connection.sendall(port.encode())
            except TimeoutError:
                raise KdhpcError("Some tasks of this srun step did not start kdhpc. Each must be a rank.") from None
    return port


def _ask_for_port(name: str) -> str:
    deadline = time.monotonic() + SECONDS_TO_MEET
    while time.monotonic() < deadline:
        with socket.socket(socket.AF_UNIX) as client:
            if client.connect_ex(name) == 0:
                return client.recv(16).decode()
        time.sleep(0.05)
    raise KdhpcError("The first task of this srun step did not start kdhpc. Each must be a rank.")


def keep_caches_on_node() -> None:
    """Compile caches default to the home folder, where the ranks of many nodes hang on each other's locks."""
    folder = Path(os.environ.get("KDHPC_NODE_DISK", "/tmp")) / f"kdhpc-{os.getuid()}"
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise KdhpcError(f"Cannot make {folder}: {error.strerror}. Set `node_disk` in the site file.") from None
    if folder.lstat().st_uid != os.getuid():  # code is loaded from it
        raise KdhpcError(f"{folder} belongs to another user. Set `node_disk` in the site file to another folder.")
    image = os.environ.get("KDHPC_IMAGE_DIGEST", "no-image")[-12:]
    for name in CACHE_VARIABLES:
        os.environ.setdefault(name, str(folder / image / name.lower()))


def first_host(hosts: str) -> str:
    """`gpu03` of `gpu[03-05,09],fat1`. An image has no scontrol to ask."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]


def _typed_at_a_prompt() -> bool:
    """Under `srun --ntasks=4 --pty bash` the other three tasks run no kdhpc, and would be waited for in vain.

    The variables cannot tell, since an srun typed at that prompt inherits them. The terminal is not inherited, and
    only an interactive shell gives its commands process groups of their own.
    """
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return "SLURM_PTY_PORT" in os.environ and os.getpgrp() != os.getsid(0)


def _in_a_batch_script() -> bool:
    """A script that was submitted from within a step has inherited that step's variables."""
    import psutil

    try:
        return any(re.match(r"slurmstepd: \[\S+\.batch\]", " ".join(p.cmdline())) for p in psutil.Process().parents())
    except psutil.Error:  # other users' processes may be hidden
        return False


def array_place() -> tuple[int, int]:
    """This array task's position in its array, and the array's size. Outside an array, (0, 1).

    Any array covers all the work, so `--array=1-16` serves as well as `--array=0-15`, and a second, smaller array
    such as `--array=3,7` finishes whatever the first one left.
    """
    if "SLURM_ARRAY_TASK_ID" not in os.environ:
        return 0, 1
    index, low, high, count, step = (
        int(os.environ[f"SLURM_ARRAY_TASK_{name}"]) for name in ("ID", "MIN", "MAX", "COUNT", "STEP")
    )
    if high - low == step * (count - 1):
        return (index - low) // step, count
    if count <= 3:
        return (0 if index == low else count - 1 if index == high else 1), count
    raise KdhpcError(
        f"SLURM does not tell an array task its position in an array with gaps. Use --array=0-{count - 1}, which does "
        "only what is missing, or pass --task $SLURM_ARRAY_TASK_ID --tasks N with the size of the first array."
    )


if __name__ == "__main__":
    main(sys.argv[1:])
