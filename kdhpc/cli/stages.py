"""`run`, and each stage as a command of its own."""

from typing import TYPE_CHECKING, Annotated

import typer

from kdhpc.cli.options import JobFile, Overrides, Rehearse
from kdhpc.errors import KdhpcError

if TYPE_CHECKING:
    from kdhpc.pipeline.run import Run

RankCount = Annotated[
    int | None, typer.Option("--ranks", min=1, help="Processes to start.", show_default="one for each GPU")
]


def _open(job: JobFile, overrides: Overrides) -> "Run":
    from kdhpc.pipeline.run import Run

    return Run.open(job, overrides or ())


def _ready(run: "Run", ranks: int | None, links: bool = True) -> int:
    """Checks the job and points the result names at it. Returns the number of ranks to start."""
    from kdhpc.launch.local import gpu_count
    from kdhpc.pipeline.checks import check

    gpus = gpu_count()
    if ranks and 0 < gpus < ranks:
        raise KdhpcError(f"--ranks {ranks} needs a GPU for each, and this machine offers {gpus}.")
    if not run.is_frozen:  # else that was done when it was queued, and a later job file may own the names by now
        check(run)
        if links:
            run.link_results()
    return ranks or gpus or 1


def _one_stage(
    run: "Run", kind: str, ranks: int | None = None, arm: str | None = None, place: tuple[int, int] = (0, 1)
) -> None:
    from kdhpc.launch.environment import adopt_launcher
    from kdhpc.launch.foreground import Foreground
    from kdhpc.launch.local import leave
    from kdhpc.pipeline.execute import execute

    stage, count = run.stage(kind, arm), _ready(run, ranks)
    if adopt_launcher():
        run.fetch()
        leave(execute(run, stage, *place))
    with Foreground(run, count, only_looks=kind in ("prepare", "evaluate", "report")) as foreground:
        foreground.finish(stage, *place)


def ensure_prepared(run: "Run") -> None:
    """For a look at the corpus, which leaves the names under `output` where they are."""
    from kdhpc.launch.foreground import Foreground

    if run.job.data and not run.is_done(run.stage("prepare")):
        with Foreground(run, _ready(run, None, links=False), only_looks=True) as foreground:
            foreground.finish(run.stage("prepare"))


def run(
    job: JobFile,
    overrides: Overrides = None,
    ranks: RankCount = None,
    rehearse: Rehearse = False,
) -> None:
    """Run every unfinished stage on this machine."""
    from kdhpc.cli.table import print_report
    from kdhpc.launch.environment import adopt_launcher
    from kdhpc.launch.foreground import Foreground
    from kdhpc.pipeline.rehearsal import rehearsal

    if adopt_launcher():
        raise KdhpcError("`kdhpc run` starts its own ranks. Put srun or torchrun around one stage, or use `submit`.")
    opened = rehearsal(_open(job, overrides)) if rehearse else _open(job, overrides)
    with Foreground(opened, _ready(opened, ranks)) as foreground:
        failures = foreground.finish_all()
        if "report" not in failures:
            print_report(opened.report_link)
    if failures:
        raise KdhpcError("\n".join(filter(None, failures.values())))


def prepare(job: JobFile, overrides: Overrides = None) -> None:
    """Turn the data into a corpus of token trees."""
    _one_stage(_open(job, overrides), "prepare")


def teach(
    job: JobFile,
    overrides: Overrides = None,
    task: Annotated[int | None, typer.Option(min=0, help="This task, from 0.", show_default="SLURM's, or 0")] = None,
    tasks: Annotated[int | None, typer.Option(min=1, help="Tasks in all.", show_default="SLURM's, or 1")] = None,
    ranks: RankCount = None,
) -> None:
    """Have the teacher read one task's share of the corpus."""
    from kdhpc.launch.environment import array_place

    if task is None and tasks is None:
        task, tasks = array_place()
    if task is None or tasks is None or task >= tasks:
        raise KdhpcError("Give --task I and --tasks N together, with I from 0 to N - 1.")
    _one_stage(_open(job, overrides), "teach", ranks, place=(task, tasks))


def finalize(job: JobFile, overrides: Overrides = None) -> None:
    """Check that every part is there, and write the cache's index and manifest."""
    _one_stage(_open(job, overrides), "finalize")


def train(
    job: JobFile,
    arm: Annotated[str, typer.Option(help="The arm's name.", show_default=False)],
    overrides: Overrides = None,
    ranks: RankCount = None,
) -> None:
    """Train one arm, from its newest checkpoint."""
    _one_stage(_open(job, overrides), "train", ranks, arm)


def evaluate(job: JobFile, overrides: Overrides = None, ranks: RankCount = None) -> None:
    """Measure the finished arms and the untrained student on held-out data."""
    _one_stage(_open(job, overrides), "evaluate", ranks)


def report(job: JobFile, overrides: Overrides = None) -> None:
    """Compare the arms, as far as they have got."""
    from kdhpc.cli.table import print_report

    opened = _open(job, overrides)
    _one_stage(opened, "report")
    print_report(opened.report_link)
