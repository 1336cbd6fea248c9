"""`init --site`: a first site file, filled in with what SLURM tells of the cluster."""

import json
import re
import shlex
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from getpass import getuser
from importlib.resources import files
from pathlib import Path

from kdhpc.errors import KdhpcError, printable
from kdhpc.launch.slurm import call, table
from kdhpc.spec.site import cluster_of_shell, minutes_of

USUAL_MINUTES = 240
MOST_CPUS_A_RANK = 16


@dataclass(frozen=True)
class Nodes:
    """Those of one kind in one partition."""

    partition: str
    is_default: bool
    count: int
    gpus: int
    gpu_type: str
    cpus: int
    megabytes: int
    limit: str

    @property
    def minutes(self) -> int:
        """For one attempt."""
        return min(USUAL_MINUTES, minutes_of(self.limit)) if self.limit[0].isdigit() else USUAL_MINUTES

    @property
    def time(self) -> str:
        return f"{self.minutes // 60:02}:{self.minutes % 60:02}:00"

    def cpus_for(self, ranks: int) -> int:
        return max(1, min(MOST_CPUS_A_RANK, self.cpus // ranks))

    def memory(self, most_gib: int | None = None) -> str:
        """A tenth is left, since sites keep some for the system. Empty where SLURM does not count memory."""
        gib = self.megabytes * 9 // 10 // 1024
        return f"{min(gib, most_gib or gib)}G" if gib else ""

    def __str__(self) -> str:
        gpus = f"{self.gpus} x {self.gpu_type or 'GPU'}" if self.gpus else "no GPU"
        amounts = f"{self.cpus} CPUs and {self.megabytes // 1024} GiB"
        return f"{self.partition}: {self.count} nodes with {gpus}, {amounts}; time limit {self.limit}"


def nodes_in(rows: Iterable[list[str]]) -> list[Nodes]:
    """From sinfo's rows. GRES reads like `gpu:a100:4(S:0-1),shard:8`."""
    found = []
    for partition, available, count, gres, cpus, megabytes, limit in rows:
        kinds = re.findall(r"(?:^|,)gpu:(?:([^:,()]+):)?(\d+)(?=$|[(,])", gres)
        gpu_type, gpus = max(kinds, key=lambda kind: int(kind[1]), default=("", "0"))
        if available == "up" and int(count):
            amounts = int(count), int(gpus), gpu_type, int(cpus.rstrip("+")), int(megabytes.rstrip("+"))
            found.append(Nodes(partition.rstrip("*"), partition.endswith("*"), *amounts, limit))
    return found


def _best(kinds: list[Nodes]) -> Nodes | None:
    """Not a partition for short tests, if there is another; then the default one; then the largest."""
    return max(kinds, key=lambda n: (n.minutes, n.is_default, n.count * max(n.gpus, 1)), default=None)


def _ask_slurm(cluster: str | None) -> dict[str, object]:
    # Without --all, which would add the partitions that this user may not use.
    kinds = nodes_in(table("sinfo", "%P|%a|%D|%G|%c|%m|%l", "--exact", cluster=cluster))
    gpu, cpu = _best([n for n in kinds if n.gpus]), _best([n for n in kinds if not n.gpus])
    facts: dict[str, object] = {"kinds": kinds, "gpu": gpu, "cpu": cpu}
    facts["is_mixed"] = len({n.gpu_type for n in kinds if gpu and n.gpus and n.partition == gpu.partition}) > 1
    with suppress(KdhpcError):  # a site may keep these private, or have no accounting
        if size := re.search(r"(?m)^MaxArraySize *= *([1-9]\d*)", call("scontrol", "show", "config", cluster=cluster)):
            facts["max_size"] = int(size[1])
        account = call("sacctmgr", "--noheader", "--parsable2", "show", "user", getuser(), "format=DefaultAccount")
        facts["account"] = account.strip()
    return facts


def write_site_file(to: Path) -> None:
    """Where SLURM cannot be asked, as on a laptop, the file holds example values."""
    import jinja2

    if to.exists():
        raise KdhpcError(f"{to} exists already. Name another file with --to.")
    name, cluster = " ".join(printable(shlex.quote(str(to))).splitlines()), cluster_of_shell()
    facts, source = {}, "with example values, as there is no sinfo here"
    if shutil.which("sinfo"):
        try:
            facts, source = _ask_slurm(cluster), "from what sinfo tells"
        except KdhpcError as error:
            source = f"with example values, as {' '.join(str(error).split())}"
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["text"] = json.dumps
    template = environment.from_string(files("kdhpc.launch").joinpath("site.yaml.jinja").read_text("utf-8"))
    only_singularity = shutil.which("singularity") and not shutil.which("apptainer")
    to.parent.mkdir(parents=True, exist_ok=True)
    to.write_text(template.render(facts, name=name, cluster=cluster, only_singularity=only_singularity), "utf-8")
    print(f"Wrote {name}, {source}. Read it, name your image in it, and try it: `kdhpc doctor --site {name}`.")
