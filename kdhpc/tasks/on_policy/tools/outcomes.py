"""What can come of a call. The names are also those of the metrics."""

from typing import Any, NamedTuple

DONE = "done"
MALFORMED, UNKNOWN_TOOL, BAD_ARGUMENTS = INVALID = ("malformed_calls", "unknown_tools", "bad_arguments")
ERROR, TIME_OUT = "tool_errors", "tool_timeouts"
FAILURES = (*INVALID, ERROR, TIME_OUT)


class Reply(NamedTuple):
    outcome: str
    value: Any  # a call's text, or the reason for a failure
