"""`init`: a first job file."""

import json
import re
import shlex
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from kdhpc.errors import KdhpcError

# Small enough for a laptop.
TEACHER, STUDENT, THEIR_CONTEXT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M", 8192
FEW_ROWS = 1000


def _scalar(text: str) -> str:
    """Quoted, unless YAML surely reads it as this text."""
    plain = re.fullmatch(r"[A-Za-z/~][\w./-]*[./][\w./-]*", text)
    return text if plain else json.dumps(text, ensure_ascii=False)


def _look_at(data: str) -> tuple[bool, bool]:
    """Whether the data has few rows, and whether its first ones use tools."""
    from kdhpc.data.layouts import Conversation, Fields, read_layout
    from kdhpc.data.readers import read_rows
    from kdhpc.data.rows import BadRow
    from kdhpc.data.sources import files_of
    from kdhpc.spec.data import Source

    rows, tools, faults = 0, False, []
    for raw in islice((raw for file in files_of(Source(path=data)) for raw in read_rows(file)), FEW_ROWS):
        rows += 1
        try:
            content = read_layout(Fields(raw.parse(), {}))
        except BadRow as fault:
            faults.append(f"{raw.place}: {fault}")
            continue
        if isinstance(content, Conversation):
            tools |= bool(content.tools) or any(message.get("tool_calls") for message in content.messages)
    if faults:
        print(f"{len(faults):,} of the first {rows:,} rows cannot be read as they are. {faults[0]}")
    return rows < FEW_ROWS, tools


def init(
    data: Annotated[str | None, typer.Argument(help="A data file, glob, folder or hub data set.")] = None,
    to: Annotated[Path, typer.Option(metavar="FILE", help="The job file to write.")] = Path("job.yaml"),
    teacher: Annotated[str, typer.Option(metavar="MODEL", help="A hub name or a folder.")] = TEACHER,
    student: Annotated[str, typer.Option(metavar="MODEL", help="A hub name or a folder.")] = STUDENT,
) -> None:
    """Write a commented job file for your data."""
    import jinja2

    if to.exists():
        raise KdhpcError(f"{to} exists already. Name another file with --to.")
    few_rows, tools = _look_at(data) if data else (False, False)
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["scalar"] = _scalar
    name = shlex.quote(str(to))
    text = environment.from_string(files("kdhpc.cli").joinpath("job.yaml.jinja").read_text("utf-8")).render(
        name=name,
        output=f"runs/{to.stem}",
        data=data or "data.jsonl",
        teacher=teacher,
        student=student,
        context=THEIR_CONTEXT if teacher == TEACHER or student == STUDENT else None,
        needs_tool_template=tools and teacher == TEACHER,
        small_student=student == STUDENT,
        few_rows=few_rows,
    )
    to.parent.mkdir(parents=True, exist_ok=True)
    to.write_text(text, encoding="utf-8")
    first = "Next" if data else "Name your data in it under data.path. Then"
    print(f"Wrote {to}. {first}: `kdhpc plan {name}` for the cost, and `kdhpc run {name}`.")
