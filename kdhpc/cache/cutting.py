"""Cuts the conversations that are to be taught into parts."""

import math
from collections.abc import Iterator

import numpy as np

from kdhpc.cache.cost import cache_bytes, gpu_seconds
from kdhpc.cache.prefixes import order_by_prefix
from kdhpc.cache.setup import CacheSetup
from kdhpc.data.corpus import Corpus
from kdhpc.model.placement import MOST_PACK
from kdhpc.model.sizes import ModelSizes

PARTS_WANTED = 1024  # enough to balance any array, and few files
PART_SECONDS = 300  # at the assumed speed, so that a GPU half as fast takes ten minutes
PART_BYTES = 1 << 30  # a rank holds up to three parts in host memory
SHARDED_PARAMETERS = 35e9  # a larger teacher fits no 80 GB GPU, and needs larger packs to hide its gathers


def cut_into_parts(setup: CacheSetup, corpus: Corpus, rows: np.ndarray) -> Iterator[tuple[np.ndarray, float]]:
    """Parts of about equal cost that keep common prefixes together, as their rows and their cost."""
    if not len(rows):
        return
    tokens = np.asarray(np.memmap(corpus.folder / "tokens.bin", "<i4", "r"))
    order, shared = order_by_prefix(tokens, corpus.rows["node_start"][rows], corpus.rows["nodes"][rows])
    rows = rows[order]
    nodes, targets, pairs = (corpus.rows[field][rows] for field in ("nodes", "targets", "depth_sum"))
    cost = setup.sizes.cost
    prefix = cost.of(shared, np.minimum(shared * (shared - 1) / 2, pairs))  # paid again by a part that starts here
    costs = cost.of(nodes, pairs, targets) - prefix
    if setup.part_tokens:
        fill = (nodes - shared) / setup.part_tokens
    else:
        fill = costs / part_cost(costs.sum(), float(np.average(prefix, weights=costs + 1)), setup.sizes)
    fill = np.maximum(fill, cache_bytes(nodes, targets, setup.contents, setup.sizes, setup.teacher.dtype) / PART_BYTES)

    # A conversation goes where its middle falls. One that overfills a part counts as a full one.
    fill = np.minimum(fill, 1)
    filled = np.cumsum(fill)
    count = max(1, math.ceil(filled[-1] - 1e-6))
    count += -count % 64 if count > 256 else 0  # so that the ranks divide it
    numbers = np.minimum((filled - fill / 2) * count // max(filled[-1], 1e-9), count - 1)
    starts = np.flatnonzero(np.diff(numbers, prepend=-1))
    totals = np.add.reduceat(costs, starts) + prefix[starts]
    yield from zip(np.split(rows, starts[1:]), totals.tolist(), strict=True)


def part_cost(total: float, prefix: float, sizes: ModelSizes) -> float:
    """Every part computes its prefix again: 3% is a fair price for that, and 4% for sharing out a small corpus."""
    efficient = max(MOST_PACK["zero3" if sizes.parameters > SHARDED_PARAMETERS else "replicate"], 32 * prefix)
    several = max(total / 8, 25 * prefix)
    count = min(max(total / min(efficient, several), 1), PARTS_WANTED)
    # Equal parts balance only when the ranks divide their number, and ranks come in powers of two.
    return min(total / 2 ** round(math.log2(count)), PART_SECONDS / gpu_seconds(1, sizes))
