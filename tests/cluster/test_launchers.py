"""How a command finds its place under each way of starting it."""

import shlex
import sys

from tests.cluster.sandbox import slurm

PLACE = """
import os
from kdhpc.launch.rank import adopt_launcher, array_place
names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")
print("place:", *([os.environ[name] for name in names] if adopt_launcher() else ["alone"]), *array_place())
"""


def places(output):
    return sorted(line.split("place: ")[1].strip() for line in output.splitlines() if "place: " in line)


def command(folder):
    (folder / "place.py").write_text(PLACE)
    return shlex.join([sys.executable, str(folder / "place.py")])


def test_the_tasks_of_a_step_are_ranks_and_the_script_around_it_is_none(tmp_path):
    # Submitted from within another step, whose variables it inherits.
    script = f"{command(tmp_path)}; srun {command(tmp_path)}"
    sbatch = ["sbatch", "--wait", "--nodes=2", "--ntasks=4", "--ntasks-per-node=2", "--output=out", f"--wrap={script}"]
    slurm("srun", "--ntasks=4", "bash", "-c", f'[ "$SLURM_PROCID" != 0 ] || {shlex.join(sbatch)}', cwd=tmp_path)
    ranks = [f"{rank} {rank % 2} 4 127.0.0.1 0 1" for rank in range(4)]
    assert places((tmp_path / "out").read_text()) == [*ranks, "alone 0 1"]


def test_a_prompt_in_a_step_is_no_rank_but_an_srun_typed_there_starts_ranks(tmp_path):
    typed = f"{command(tmp_path)}; srun --overlap --ntasks=2 {command(tmp_path)}; true"
    prompt = shlex.join(["srun", "--ntasks=2", "--pty", "bash", "--norc", "-i", "-c", f"[ -t 0 ] || exit 0; {typed}"])
    output = slurm("script", "--quiet", "--command", prompt, "/dev/null", input="")
    assert places(output) == ["0 0 2 127.0.0.1 0 1", "1 1 2 127.0.0.1 0 1", "alone 0 1"]


def test_arrays_with_steps_and_gaps_cover_all_shares(tmp_path):
    for name, array in enumerate(["1-7:3", "0,1,7"]):
        slurm("sbatch", "--wait", f"--array={array}", f"--output={tmp_path}/{name}-%a", f"--wrap={command(tmp_path)}")
        output = "".join(path.read_text() for path in tmp_path.glob(f"{name}-*"))
        assert places(output) == ["alone 0 3", "alone 1 3", "alone 2 3"]
