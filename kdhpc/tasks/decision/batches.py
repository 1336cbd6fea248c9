"""Which decisions share a forward pass."""

from collections.abc import Sequence
from typing import NamedTuple

CALL_TOKENS = {"cuda": 4096, "cpu": 128}  # one more padded batch costs about as much as this many tokens


class Size(NamedTuple):
    """Of one decision in one pass."""

    length: int
    rows: int = 1  # of that length
    extra: int = 0  # other memory, in tokens


def split_by_length(
    sizes: Sequence[Size], budget: int, padded: bool, device_type: str, border: int | None = None
) -> list[tuple[list[int], int]]:
    """Each batch's members and tokens, longest first. Only a decision that is alone may exceed `budget`.

    No `padded` batch has lengths on both sides of `border`, or padding that costs more than another batch.
    """
    members: list[list[int]] = []
    tokens: list[int] = []
    longest = 0
    for done, number in enumerate(sorted(range(len(sizes)), key=lambda number: -sizes[number].length)):
        length, rows, extra = sizes[number]
        wasteful = 8 * length < 7 * longest and (longest - length) * (len(sizes) - done) > CALL_TOKENS[device_type]
        apart = padded and (wasteful or length <= (border or 0) < longest)
        if not members or apart or tokens[-1] + rows * (longest if padded else length) + extra > budget:
            members.append([])
            tokens.append(0)
            longest = length
        members[-1].append(number)
        tokens[-1] += rows * (longest if padded else length) + extra
    return list(zip(members, tokens, strict=True))
