"""Imported by the fork server, so that ranks start with the slow imports done."""

import contextlib
import io
from importlib import import_module

LIBRARIES = ("torch", "transformers.modeling_utils", "transformers.models.auto.tokenization_auto", "deepspeed")

with contextlib.redirect_stdout(io.StringIO()):  # their greetings would land on the user's terminal
    for name in LIBRARIES:
        import_module(name)
