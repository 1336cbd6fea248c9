"""Failures that are reported as a message, without a traceback."""

import difflib
from collections.abc import Iterable


class KdhpcError(Exception):
    """Something that the user can fix. The message names the cause and the remedy."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or all of them when none is near."""
    names = sorted(choices)
    nearest = difflib.get_close_matches(word, names, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Valid: {', '.join(names)}."
