"""Orders a whole corpus so that common prefixes are neighbours, without a Python step for each conversation."""

import numpy as np

NARROWEST, WIDEST = 16, 256  # tokens compared at once
TOKENS_AT_ONCE = 1 << 20
_WEIGHTS = np.random.default_rng(0).integers(0, 1 << 32, WIDEST, np.uint32) | np.uint32(1)


def order_by_prefix(tokens: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An order of the sequences, and how many tokens each then shares with the one before, rounded down to a block.

    Groups with a common prefix are split by a hash of their next block, so only what is shared is ever read.
    """
    order, shared = np.arange(len(starts)), np.zeros(len(starts), np.int64)
    places = np.arange(len(starts))  # of the sequences that still have a neighbour with the same prefix
    depth = 0
    while len(places) > 1:
        width = min(max(depth // 8, NARROWEST), WIDEST)
        members = order[places]
        fits = lengths[members] >= depth + width
        hashes = np.full(len(places), -1, np.int64)
        hashes[fits] = _block_hashes(tokens, starts[members[fits]] + depth, width)
        joined = (shared[places] == depth) & (places > places[0])  # to the sequence before
        if (joined[1:] & (hashes[1:] != hashes[:-1])).any():
            moved = np.argsort((np.cumsum(~joined) << 33) + hashes, kind="stable")
            order[places], hashes = members[moved], hashes[moved]
        joined[1:] &= (hashes[1:] == hashes[:-1]) & (hashes[1:] >= 0)
        depth += width
        shared[places[joined]] = depth
        places = places[joined | np.append(joined[1:], False)]
    return order, shared


def _block_hashes(tokens: np.ndarray, starts: np.ndarray, width: int) -> np.ndarray:
    hashes = np.empty(len(starts), np.uint32)
    for first in range(0, len(starts), step := TOKENS_AT_ONCE // width):
        blocks = np.lib.stride_tricks.sliding_window_view(tokens.view(np.uint32), width)[starts[first : first + step]]
        hashes[first : first + step] = np.einsum("ij,j->i", blocks, _WEIGHTS[:width])
    return hashes
