"""`init`: a first job file or site file."""

import json
import math
import re
import shlex
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
import yaml

from kdhpc.errors import KdhpcError, printable

if TYPE_CHECKING:
    from kdhpc.data.suggestions import Survey

# Small enough for a laptop.
TEACHER, STUDENT, THEIR_CONTEXT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M", 8192


def _scalar(value: str | float) -> str:
    """As YAML on one line: text is quoted, unless it is surely read as this text."""
    if isinstance(value, str) and re.fullmatch(r"[A-Za-z/~][\w./-]*[./_][\w./-]*", value):
        return value
    style = '"' if isinstance(value, str) else None
    return yaml.safe_dump(value, default_style=style, allow_unicode=True, width=math.inf).partition("\n")[0]


def _remarks(found: "Survey") -> Iterator[str]:
    rows = f"{found.rows:,} rows" if found.is_whole else f"first {found.rows:,} rows"
    if found.faults:
        yield f"{len(found.faults):,} of the {rows} cannot be read as they are. {found.faults[0]}"
    if grouping := found.grouping():
        yield (
            f"'{grouping.column}' has {grouping.groups:,} values in the {rows}, and is set as data.group_by: rows "
            "with one value stay in one split, so the arms are compared on values that they have not seen."
        )
    for outcome in found.outcomes():
        best, worst = (json.dumps(value) for value in (outcome.best, outcome.worst))
        seen = f"it is {best} in {outcome.counts[outcome.best]:,} of the {rows}"
        seen += f", and as low as {worst} in the others" if len(outcome.counts) > 1 else ""
        yield (
            f"'{outcome.column}' looks like a score: {seen}. Every row is learnt, whatever its score, "
            "unless data.where names the values to keep."
        )


def init(
    data: Annotated[str | None, typer.Argument(help="A data file, glob, folder or hub data set.")] = None,
    to: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The file to write.", show_default="job.yaml, or site.yaml")
    ] = None,
    teacher: Annotated[str, typer.Option(metavar="MODEL", help="A hub name or a folder.")] = TEACHER,
    student: Annotated[str, typer.Option(metavar="MODEL", help="A hub name or a folder.")] = STUDENT,
    site: Annotated[bool, typer.Option("--site", help="Write a site file for this cluster instead.")] = False,
) -> None:
    """Write a commented job file for your data, or a site file for your cluster."""
    if not site:
        return _write_job_file(data, to or Path("job.yaml"), teacher, student)
    if data or (teacher, student) != (TEACHER, STUDENT):
        raise KdhpcError("A site file names no data or model. Write `kdhpc init --site`, and name the file with --to.")
    from kdhpc.launch.site_file import write_site_file

    write_site_file(to or Path("site.yaml"))


def _write_job_file(data: str | None, to: Path, teacher: str, student: str) -> None:
    import jinja2

    from kdhpc.data.suggestions import Survey, survey
    from kdhpc.spec.sections import Source

    if to.exists():
        raise KdhpcError(f"{to} exists already. Name another file with --to.")
    found = survey(Source(path=data)) if data else Survey()
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["scalar"] = _scalar
    name = printable(shlex.quote(str(to)))
    text = environment.from_string(files("kdhpc.cli").joinpath("job.yaml.jinja").read_text("utf-8")).render(
        name=" ".join(name.splitlines()),
        output=f"runs/{to.stem}",
        data=data or "data.jsonl",
        teacher=teacher,
        student=student,
        context=THEIR_CONTEXT if teacher == TEACHER or student == STUDENT else None,
        needs_tool_template=found.uses_tools and teacher == TEACHER,
        small_student=student == STUDENT,
        few_rows=data and found.is_whole,
        grouping=found.grouping(),
        outcome=next((outcome for outcome in found.outcomes() if len(outcome.counts) > 1), None),
    )
    to.parent.mkdir(parents=True, exist_ok=True)
    to.write_text(text, encoding="utf-8")
    first = "Next" if data else "Name your data in it under data.path. Then"
    for remark in _remarks(found):
        print(printable(remark))
    print(f"Wrote {name}. {first}: `kdhpc plan {name}` for the cost, and `kdhpc run {name}`.")
