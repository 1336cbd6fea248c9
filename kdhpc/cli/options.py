"""Arguments that many commands take."""

from pathlib import Path
from typing import Annotated

import typer

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="The job file.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY.PATH=VALUE]...", help="Settings that override the job file's.", show_default=False),
]
Rehearse = Annotated[bool, typer.Option("--rehearse", help="Use a few rows and tiny models, in a folder of its own.")]


def for_job(overrides: Overrides) -> list[str]:
    """Those that are not for the site file."""
    return [override for override in overrides or () if not override.startswith("site.")]
