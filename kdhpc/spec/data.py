"""The `data` section of a job file."""

from typing import Any

from pydantic import Field

from kdhpc.spec.base import Settings


class DataSettings(Settings):
    """Which conversations to learn from, and how they become tokens."""

    path: str
    """A file, glob, folder or hub data set."""
    eval_path: str | None = None
    """Held-out data, in place of `eval_fraction`."""
    eval_fraction: float = Field(0.05, ge=0, lt=1)
    """The share of groups to hold out."""
    group_by: str | None = None
    """Split by a hash of this column. By default, of the prompt."""
    max_tokens: int = Field(32768, gt=1)
    """Conversations are cut at this length."""
    chat_template: str | None = None
    """A Jinja file, or the built-in `chatml-tools`. By default, the teacher's."""
    template_args: dict[str, Any] = {}
    """Passed to the chat template, such as `enable_thinking`."""
    keep: list[str] = []
    """Columns to keep beside each conversation."""
