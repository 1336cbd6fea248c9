"""`kdhpc doctor --site`: a short job that examines its nodes and measures an all-reduce between them."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from kdhpc.files import read_json, write_json
from kdhpc.launch.checkup import Doubt, Finding, check_driver, examine, examine_software
from kdhpc.launch.environment import adopt_step, keep_caches_on_node
from kdhpc.launch.local import leave

if TYPE_CHECKING:
    from kdhpc.model.ranks import Ranks
    from kdhpc.pipeline.run import Run
    from kdhpc.spec.site import Site

MINUTES = 15
SECONDS_TO_CONNECT = 240
SLOW_BYTES_A_SECOND = 5e9  # between GPU nodes: less than any InfiniBand gives
NETWORK_ADVICE = (
    "Under `environment` in the site file, set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to an interface that joins "
    "the nodes, and NCCL_DEBUG: INFO to see in the log what NCCL chose."
)


def measure_all_reduce(ranks: "Ranks", nodes: int) -> str:
    import torch
    import torch.distributed as dist

    if ranks.size == 1:
        return "one rank alone, so nothing to measure"
    on_gpu, rounds = ranks.device.type == "cuda", 10
    values = torch.ones((256 if on_gpu else 8) << 18, device=ranks.device)
    for _ in range(2):  # the first round also connects
        values.fill_(1)
        began = time.perf_counter()
        for _ in range(rounds):
            dist.all_reduce(values)
        result = values[-1].item()  # waits for the GPU
        seconds = time.perf_counter() - began
    torch.testing.assert_close(result, float(ranks.size) ** rounds, rtol=1e-4, atol=0)
    # What each rank's link carries, as nccl-tests reckons it.
    rate = rounds * values.nbytes * 2 * (ranks.size - 1) / ranks.size / seconds
    text = f"{rate / 1e9:.3g} GB/s bus bandwidth, {ranks.size} ranks on {nodes} nodes, over {dist.get_backend()}"
    if on_gpu and nodes > 1 and rate < SLOW_BYTES_A_SECOND:
        raise Doubt(f"{text}: too slow for ZeRO across nodes. NCCL has probably fallen back to TCP. {NETWORK_ADVICE}")
    return text


def on_each_rank(arguments: list[str]) -> None:
    """The first rank of each node writes its findings as they come, so that a hang loses none."""
    import torch

    from kdhpc.model.ranks import join_ranks
    from kdhpc.pipeline.run import Run

    folder, output, frozen = arguments
    adopt_step()
    keep_caches_on_node()
    node, examines = os.environ["SLURMD_NODENAME"], os.environ["LOCAL_RANK"] == "0"
    findings: list[dict[str, str]] = []

    def note(finding: Finding) -> None:
        findings.append(asdict(finding))
        if examines:
            write_json(Path(folder) / f"{os.environ['SLURM_JOB_ID']}.found" / f"{node}.json", findings)

    def give_up() -> None:
        note(Finding("network", "FAILED", f"No all-reduce within {SECONDS_TO_CONNECT} s. {NETWORK_ADVICE}"))
        time.sleep(10)  # for the other nodes to say so too
        leave(1)

    def all_reduce() -> str:
        with join_ranks() as ranks:
            return measure_all_reduce(ranks, int(os.environ["SLURM_JOB_NUM_NODES"]))

    note(examine("driver", check_driver))
    watchdog = threading.Timer(SECONDS_TO_CONNECT, give_up)
    watchdog.start()
    note(examine("network", all_reduce, NETWORK_ADVICE))
    watchdog.cancel()
    if examines:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        for finding in examine_software(device, Path(output), Run.open(Path(frozen)) if frozen else None):
            note(finding)
    leave(0)


def try_site(
    site: "Site", nodes: int, run: "Run | None", say: Callable[[str], None]
) -> Iterator[tuple[str, list[Finding]]]:
    """Queues the job with the resources of an arm, waits for it, and gives each node's findings."""
    from kdhpc.launch.batch import Workplace, describe
    from kdhpc.launch.causes import cause_of_end, tail
    from kdhpc.launch.scheduler import cancel_jobs, read_queue
    from kdhpc.launch.submit import queue_batch, require_acceptable

    frozen = str(run.freeze(only_looks=True)) if run else ""
    output = run.output if run else Path.cwd()
    folder = output / ("doctor" if run else "kdhpc-doctor")
    place = Workplace(site, folder, Path.cwd(), run.paths_used() if run else [output])
    resources = site.resources("train")
    resources = resources.model_copy(update={"nodes": nodes, "time": str(min(MINUTES, resources.minutes))})
    log = folder / "doctor.log"
    batch = describe(place, "kdhpc-doctor", resources, {0: log})
    options = {name: value for name, value in batch.options.items() if name != "requeue"}
    batch = replace(batch, options=options | {"no-requeue": True, "signal": "CONT@1"})  # no warning: nothing to save
    require_acceptable(batch, f"a job on {nodes} nodes (see --nodes)")
    job = queue_batch(batch, folder, on_each_rank, [[str(folder), str(output), frozen]])
    say(f"Waiting for job {job}, on {nodes} nodes. Ctrl-C cancels it.")
    began = time.monotonic()
    try:
        while (entry := read_queue().get(job)) and entry.is_live:
            time.sleep(min(30, 2 + (time.monotonic() - began) / 60))
    except KeyboardInterrupt:
        cancel_jobs([job])
        raise
    for path in sorted((folder / f"{job}.found").glob("*.json")):
        yield path.stem, [Finding(**finding) for finding in read_json(path)]
    said = tail(folder / f"{job}.out")
    if "kdhpc: ended with exit code 0" not in said:
        cause = cause_of_end(said, entry.state if entry else None, "")
        advice = f"Look at the site's `setup`, `image` and `binds`, and at {folder / f'{job}.out'}."
        yield f"job {job}", [Finding("job", "FAILED", f"{cause}. {advice}")]
