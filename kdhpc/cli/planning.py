"""`plan`: the cost of a job, before it is queued.

`doctor`: whether this node, or a site's nodes, can run kdhpc.

`selftest`: whether the fast paths are right on this machine, and how fast.
"""

import json
import os
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kdhpc.cli.cluster import SITE_HELP, open_site
from kdhpc.cli.common import JobFile, Overrides, print_table
from kdhpc.errors import KdhpcError, printable
from kdhpc.reporting.blocks import counted, duration, short

if TYPE_CHECKING:
    from kdhpc.planning.estimate import Estimate


def _say(label: str, text: str) -> None:
    wrapper = textwrap.TextWrapper(110, f"{label:9}", " " * 9, break_on_hyphens=False)
    for line in printable(text).splitlines():
        print(wrapper.fill(line), flush=True)
        wrapper.initial_indent = wrapper.subsequent_indent


def _print_data(estimate: "Estimate") -> None:
    for work in estimate.workloads.values():
        about, amount = ("", "{:,}".format) if work.prepared else ("about ", short)
        _say(
            "data",
            f"{about}{amount(work.rows)} conversations, {amount(work.held_out)} of them held out: "
            f"{amount(work.tokens)} tokens, {amount(work.targets)} supervised"
            f"{'' if work.prepared else f' (from a sample of {len(work.sample)})'}.",
        )
        seen = "" if work.prepared else " seen"
        _say("", f"The longest{seen} has {work.longest:,} tokens: {work.longest_source}")
        if work.distinct.rows < work.rows:
            _say("", f"Without repeats, as the teacher reads them: {about}{amount(work.distinct.rows)} conversations.")
        for note in work.notes:
            _say("note", note.removeprefix("Note: "))
    savings: dict[str, set[int]] = {}
    for one in estimate.stages:
        if one.demand and one.demand.shared is not None:
            savings.setdefault("training" if one.stage.arm else "teaching", set()).add(round(100 * one.demand.shared))
    words = [
        f"{' to '.join(map(str, sorted({min(shares), max(shares)})))}% of the tokens in {work}"
        for work, shares in savings.items()
    ]
    _say("", f"Shared prefixes save {' and '.join(words)}.")


def _print_disk(estimate: "Estimate") -> None:
    from rich.filesize import decimal

    if cache := estimate.cache:
        size = f"{decimal(cache.size)} in {cache.files:,} files"
        if cache.basis == "finished":
            _say("cache", f"{size}, finished.")
        elif cache.basis == "measured" or not cache.entries:
            entries = f", at the {cache.entries:.0f} entries a supervised token of this teacher's earlier parts"
            _say("cache", f"about {size}{entries if cache.entries else ''}.")
        else:
            spread = f"{decimal(cache.low)} with a very sure teacher, {decimal(cache.high)} with an unsure one"
            _say("cache", f"about {size}, assuming {cache.entries:.0f} entries a supervised token: {spread}.")
        if cache.copied:
            _say("", f"{decimal(round(cache.size * cache.copied))} of it will be copied, to leave out removed rows.")
    arms = f"The arms' checkpoints and students will take up to {decimal(estimate.arm_bytes)}. "
    _say("disk", f"{arms * bool(estimate.arm_bytes)}{decimal(estimate.free_bytes)} are free; quotas are not seen.")


def _print_stages(estimate: "Estimate") -> None:
    from kdhpc.planning.demand import GIB

    rows = []
    for one in estimate.stages:
        state = "to do" if one.left == 1 else f"{1 - one.left:.0%} done" if one.left else "done"
        rows.append([one.stage.name, state, *[""] * 5])
        if one.machine and one.demand and one.left:
            gpus = f"{one.jobs} x {one.machine.ranks}" if one.jobs > 1 else str(one.machine.ranks)
            memory = f"{one.demand.peak_bytes / GIB:,.1f} of {one.machine.memory / GIB:g}"
            steps = f"{counted(one.demand.steps, 'step')}, " if one.demand.steps else ""
            rows[-1][2:] = gpus, memory, f"{one.gpu_hours:,.2f}", duration(one.wall_seconds), steps + one.demand.layout
    hours = sum(one.gpu_hours for one in estimate.stages)
    rows.append(["all", "", "", "", f"{hours:,.2f}", duration(estimate.wall_seconds), ""])
    print_table(["stage", "state", "GPUs", "GiB a GPU", "GPU-hours", "wall time", "how"], rows, range(2, 6))


def _print_assumptions(estimate: "Estimate", tflops: float) -> None:
    from kdhpc.planning import demand
    from kdhpc.planning.demand import DECODE_SECONDS

    words = [
        f"{tflops:g} TFLOP/s a GPU (--tflops; an H100 by default), {demand.START_SECONDS} s to start a job, "
        "and no wait for the queue or the network."
    ]
    if any(one.machine and not one.machine.is_known for one in estimate.stages):
        where = "the site file has no gpu_memory_gb" if estimate.site else "one for each stage, without --site"
        words.append(f"GPUs of {demand.ASSUMED_MEMORY_GIB} GiB: {where}.")
    if offloaded := max((one.demand.host_bytes for one in estimate.stages if one.demand), default=0):
        words.append(
            f"{offloaded / demand.GIB:,.0f} GiB on the nodes to offload to, at {demand.HOST_LINK / 1e9:g} GB/s a GPU."
        )
    if any(arm.on_policy for arm in estimate.run.job.arms.values()):
        words.append(f"Every sampled turn reaches its limit, at {DECODE_SECONDS * 1e3:g} ms a token or more.")
    _say("assumed", " ".join(words))


def plan(
    job: JobFile,
    overrides: Overrides = None,
    site: Annotated[Path | None, typer.Option("--site", metavar="SITE", help=SITE_HELP)] = None,
    tflops: Annotated[float | None, typer.Option(min=0.001, help="What one GPU sustains.", show_default="400")] = None,
) -> None:
    """Estimate tokens, bytes, memory and GPU-hours, and name what cannot work. It reads no weights."""
    from kdhpc.cache.plan import GPU_FLOPS
    from kdhpc.pipeline import results
    from kdhpc.pipeline.checks import check
    from kdhpc.pipeline.run import Run
    from kdhpc.planning.estimate import Estimate

    cluster, job_overrides = open_site(site, overrides) if site else (None, overrides or [])
    run, tflops = Run.open(job, job_overrides), tflops or GPU_FLOPS / 1e12
    run.inputs.reads_weights = False
    check(run.outputs)
    estimate = Estimate(run, cluster, tflops * 1e12)
    _print_data(estimate)
    _print_disk(estimate)
    print()
    _print_stages(estimate)
    print()
    _print_assumptions(estimate, tflops)
    for note in results.notes(run):
        _say("note", note)
    for problem in estimate.problems:
        if not problem.is_sure:
            _say("warning", problem.message)
    if sure := [problem.message for problem in estimate.problems if problem.is_sure]:
        raise KdhpcError("\n".join(sure))


if TYPE_CHECKING:
    from kdhpc.planning.doctor import Finding


def _this_node(job: Path | None, overrides: list[str]) -> Iterator["Finding"]:
    from kdhpc.pipeline.run import Run
    from kdhpc.planning.doctor import try_node

    return try_node(Run.open(job, overrides) if job else None)


def _the_site(site_file: Path, nodes: int, job: Path | None, overrides: list[str]) -> Iterator["Finding"]:
    from kdhpc.pipeline.run import Run
    from kdhpc.planning.doctor import try_site

    site, overrides = open_site(site_file, overrides)
    run = Run.open(job, overrides) if job else None
    for heading, findings in try_site(site, nodes, run):
        print(f"{heading}:")
        yield from findings


def doctor(
    job: Annotated[
        Path | None, typer.Argument(metavar="[JOB]", help="Also fetch and check this job file's models.")
    ] = None,
    overrides: Overrides = None,
    site: Annotated[Path | None, typer.Option(metavar="SITE", help=SITE_HELP)] = None,
    nodes: Annotated[int, typer.Option(min=1, help="Nodes for the job that tries training's request.")] = 2,
) -> None:
    """Check that this node can run kdhpc. With a site, try each stage's request, and its nodes in short jobs."""
    overrides = overrides or []
    if job and str(job).startswith("site.") and "=" in str(job):
        job, overrides = None, [str(job), *overrides]
    failed: set[str] = set()
    for finding in _the_site(site, nodes, job, overrides) if site else _this_node(job, overrides):
        print(finding, flush=True)
        if finding.verdict == "FAILED":
            failed.add(finding.check)
    if failed:
        raise KdhpcError(f"These checks failed: {', '.join(sorted(failed))}.")


VERDICTS = {True: "ok", False: "FAILED", None: "skipped"}


def _line(result: dict[str, Any]) -> str:
    figures = {name: value for name, value in result.items() if name not in ("check", "ok", "reason", "log")}
    words = [f"{name.replace('_', ' ')} {f'{v:,}' if type(v) is int else v}" for name, v in figures.items()]
    return f"{VERDICTS[result['ok']]:8}{result['check']}: {'; '.join(filter(None, [result.get('reason'), *words]))}"


def selftest(
    seconds: Annotated[int, typer.Option(min=1, help="Checks that have not ended by then are skipped.")] = 540,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each check.")] = False,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Run the checks whose names begin so. May be repeated.")
    ] = None,
) -> None:
    """Check and time the fast paths on this machine's GPUs, offline."""
    from kdhpc.launch.rank import keep_caches_on_node
    from kdhpc.planning.selftest import runner

    if "SLURM_JOB_ID" in os.environ:
        keep_caches_on_node()
    results = []
    for result in runner.selftest(seconds, only or ()):
        results.append(result)
        print(json.dumps(result) if as_json else printable(_line(result)), flush=True)
        if "log" in result and not as_json:
            print(printable(result["log"]), file=sys.stderr, flush=True)
    counts = Counter(result["ok"] for result in results)
    print(f"{counts[True]} ok, {counts[False]} failed, {counts[None]} skipped.", file=sys.stderr)
    if failed := [result["check"] for result in results if result["ok"] is False]:
        raise KdhpcError(
            f"These checks failed: {'; '.join(failed)}. KDHPC_WITHOUT=compile,cudnn,flex,graphs turns fast paths off."
        )
