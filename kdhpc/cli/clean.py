"""`clean`: what an output folder no longer needs."""

from typing import Annotated

import typer

from kdhpc.cli.options import JobFile, Overrides
from kdhpc.cli.table import print_table

CHECKPOINTS_HELP = "Include the checkpoints of finished arms, which train.more_steps goes on from."
TARGETS_HELP = "Include the teacher's targets that no cache uses now, which a later job could reuse."


def clean(
    job: JobFile,
    overrides: Overrides = None,
    yes: Annotated[bool, typer.Option("--yes", help="Remove the superseded outputs, and what is included.")] = False,
    checkpoints: Annotated[bool, typer.Option("--checkpoints", help=CHECKPOINTS_HELP)] = False,
    targets: Annotated[bool, typer.Option("--targets", help=TARGETS_HELP)] = False,
) -> None:
    """List superseded outputs and checkpoints with their sizes. Only --yes removes any."""
    from rich.filesize import decimal

    from kdhpc.launch.busy import busy_keys
    from kdhpc.pipeline import cleaning
    from kdhpc.pipeline.run import Run

    run = Run.open(job, overrides or ())
    if not run.output.exists():
        print(f"Nothing to remove: there is no {run.output}.")
        return
    busy = busy_keys(run)
    items = cleaning.removables(run, busy)
    rehearsed = run.output / cleaning.REHEARSAL
    if (rehearsed / "job.yaml").exists() and not busy_keys(Run(run.settings | {"output": str(rehearsed)}, str(job))):
        items.insert(0, cleaning.Removable(cleaning.SUPERSEDED, "rehearsal", (rehearsed,)))
    if busy:
        print("Jobs are queued or running, or cannot be asked from here. All that they use is kept.")
    if not items:
        print("Nothing to remove.")
        return

    groups = {cleaning.SUPERSEDED: True, cleaning.CHECKPOINTS: checkpoints, cleaning.TARGETS: targets}
    rows, chosen = [], [item for item in items if groups[item.group]]
    for item, size in zip(items, cleaning.bytes_freed(items), strict=True):
        more = f" and {len(item.paths) - 1:,} more" if len(item.paths) > 1 else ""
        rows.append([item.group, item.what, decimal(size), f"{item.paths[-1].relative_to(run.output)}{more}"])
    print_table(["kind", "what", "frees", f"under {run.job.output}"], rows, numbers=[2])
    freed = decimal(sum(cleaning.bytes_freed(chosen)))
    for item in chosen if yes else ():
        cleaning.remove(item)
    print(f"\nFreed {freed}." if yes else f"\nNothing was removed. With --yes, this frees {freed}.")
    for group in dict.fromkeys(item.group for item in items if not groups[item.group]):
        print(f"The {group} stay unless you add --{group}.")
