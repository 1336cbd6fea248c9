"""`kdhpc decide`: probabilities for new questions."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated, get_args

import typer

from kdhpc.errors import KdhpcError, did_you_mean


def decide(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A decision arm's folder: OUTPUT/arms/NAME/model.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Questions, in any form that training reads.")],
    passes: Annotated[int | None, typer.Option(help="K. By default, the largest that it was trained with.")] = None,
    field: Annotated[
        list[str] | None, typer.Option(metavar="NAME=COLUMN", help="As in `data.fields`; no COLUMN ignores one.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="bfloat16, float16 or float32. By default, as saved.")] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
) -> None:
    """Print the probability of each option, as a line of JSON for each question."""
    from kdhpc.data.readers import read_rows
    from kdhpc.spec.data import FieldName

    fields = {}
    for name, equals, column in (pair.partition("=") for pair in field or ()):
        if not equals or name not in get_args(FieldName):
            raise KdhpcError(
                f"--field takes NAME=COLUMN, such as question=text. {did_you_mean(name, get_args(FieldName))}"
            )
        fields[name] = column or None
    if not file.exists():
        raise KdhpcError(f"There is no file {file}.")

    with contextlib.redirect_stdout(sys.stderr):  # libraries print as they load, and the output is JSON alone
        from kdhpc.tasks.decision.saved import open_decider

        decider = open_decider(model, dtype=dtype, trust_remote_code=trust_remote_code)
    for answer in decider.stream(read_rows(file), passes, fields):
        print(json.dumps(answer))
