"""Top-k log-probabilities and the remaining mass: from a teacher's states to stored arrays, and back.

A token is stored as its id and its gap, which is its logit less the largest. Each temperature adds a normaliser and the
remaining mass. Rounding to float16 then errs in proportion to gap / temperature, so the tokens that matter are equally
exact at every temperature. Hidden states and the head are converted to stored arrays here too.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kdhpc.cache.part import BFLOAT16, DIGEST, write_part
from kdhpc.cache.plan import SCALE_GROUP
from kdhpc.model.compiling import CompiledRows
from kdhpc.model.head import Head, log_mass, slices_of, top_k
from kdhpc.patches.torch import with_fixed_width
from kdhpc.spec.sections import Contents

NAMES = ("ids", "gaps", "counts", "normalisers", "tails")  # the stored arrays; `tails` is the remaining mass


class Sparse(NamedTuple):
    """For each target, the top-k log-probabilities and the log of the remaining mass. Together they sum to 1."""

    ids: Tensor  # int32 [targets, K]; 0 where unused
    logprobs: Tensor  # float32 [targets, K], descending; -inf where unused
    remaining: Tensor  # float32 [targets]


def top_k_of_states(hidden: Tensor, head: Head, contents: Contents, vocabulary: int) -> dict[str, Tensor]:
    """Runs the head in chunks. Its rows from `vocabulary` on are padding, which belongs to the remaining mass."""
    vocabulary = min(vocabulary, len(head.weight))
    temperatures = [hidden.new_full((), value, dtype=torch.float32) for value in contents.temperatures]
    chunks = []
    for rows in head.chunks(len(hidden)) or [slice(0)]:
        logits = head.logits(hidden[rows])
        values, ids = top_k(logits[:, :vocabulary], min(contents.top_k, vocabulary))
        # The remaining mass is summed by itself: one less the top-k would lose a small one to rounding.
        logits.scatter_(1, ids, -math.inf)
        peaks = values[:, :1].float()
        rests = peaks.new_empty(len(peaks), len(temperatures))
        for some in slices_of(logits):
            rests[some] = _remaining_mass(logits[some], peaks[some], temperatures)
        chunks.append((ids.int(), values.float() - peaks, rests))
    ids, gaps, rests = map(torch.cat, zip(*chunks, strict=True))
    return top_k_of_gaps(ids, gaps, rests, contents)


def top_k_of_gaps(ids: Tensor, gaps: Tensor, rests: Tensor, contents: Contents) -> dict[str, Tensor]:
    """`gaps` descend from 0. `rests` is, for each temperature, the log-sum-exp of all other gaps / temperature."""
    rounded, columns = gaps.half(), []
    for temperature, rest in zip(contents.temperatures, rests.unbind(1), strict=True):
        scaled = gaps / temperature
        total = torch.logaddexp(scaled.logsumexp(1), rest)
        dropped = (scaled - total[:, None] < _log(contents.min_p)) | rounded.isinf()
        dropped[:, 0] = False
        remaining = torch.logaddexp(scaled.masked_fill(~dropped, -math.inf).logsumexp(1), rest) - total
        # The normaliser takes up the gaps' rounding, so that what is read sums to 1.
        exact = scaled.masked_fill(dropped, -math.inf).logsumexp(1)
        stored = (rounded.float() / temperature).masked_fill(dropped, -math.inf).logsumexp(1)
        columns.append(((~dropped).sum(1), total + stored - exact, remaining))
    counts, normalisers, remaining = (torch.stack(column, 1) for column in zip(*columns, strict=True))
    counts = counts.to(torch.uint8 if contents.top_k < 256 else torch.int16)
    return dict(zip(NAMES, (ids, rounded, counts, normalisers, remaining), strict=True))


def ragged(dense: Mapping[str, np.ndarray], targets: slice, vocabulary: int) -> dict[str, np.ndarray]:
    """Some targets' arrays, with only the tokens that some temperature reads."""
    arrays = {name: dense[name][targets].copy() for name in NAMES[2:]}
    used = np.arange(dense["ids"].shape[1], dtype=np.int16) < arrays["counts"].max(1)[:, None]
    ids = dense["ids"][targets][used].astype("<u2" if vocabulary <= 1 << 16 else "<u4")
    return arrays | {"ids": ids, "gaps": dense["gaps"][targets][used]}


def read_sparse(
    arrays: Mapping[str, np.ndarray], stored: Contents, wanted: Contents, temperature: float, targets: slice
) -> Sparse:
    """Tokens beyond those `wanted` join the remaining mass. At a temperature not stored, the top-k alone sum to 1."""
    column = stored.temperatures.index(temperature if temperature in stored.temperatures else 1.0)
    lengths = arrays["counts"].max(1).astype(np.int64)
    first = int(lengths[: targets.start or 0].sum())
    lengths, counts = lengths[targets], arrays["counts"][targets, column]
    span = slice(first, first + int(lengths.sum()))
    slots = np.arange(lengths.max(initial=1), dtype=np.int16)
    used = slots < lengths.astype(np.int16)[:, None]
    ids, gaps = np.zeros(used.shape, np.int32), np.full(used.shape, -np.inf, np.float16)
    ids[used], gaps[used] = arrays["ids"][span], arrays["gaps"][span]
    logprobs = torch.from_numpy(gaps).float().numpy()  # numpy's own conversion is several times slower
    remaining = arrays["tails"][targets, column].copy()

    if temperature != 1:
        logprobs /= temperature
    if temperature in stored.temperatures:
        logprobs -= arrays["normalisers"][targets, column, None]
    else:
        logprobs -= _logsumexp(logprobs)[:, None]
    if wanted.top_k < stored.top_k or wanted.min_p > stored.min_p:
        kept = np.minimum(counts, (logprobs >= _log(wanted.min_p)).sum(1).clip(1, wanted.top_k))
        moved = (slots >= kept[:, None]) & (slots < counts[:, None])
        remaining, counts = np.logaddexp(remaining, _logsumexp(np.where(moved, logprobs, -np.inf))), kept
    if (counts < lengths).any():
        width = counts.max()
        used = slots[:width] < counts[:, None]
        ids, logprobs = np.where(used, ids[:, :width], 0), np.where(used, logprobs[:, :width], -np.inf)
    return Sparse(*map(torch.from_numpy, (ids, logprobs, remaining)))


def _remaining_mass(logits: Tensor, peaks: Tensor, temperatures: list[Tensor]) -> Tensor:
    """[rows, temperatures]: the log-sum-exp of (logits - peaks) / temperature."""

    def use(function: Callable[..., Tensor], some: Tensor, rows: slice) -> dict[str, Tensor]:
        # Detached, they are no views, whose bases' sizes a graph would depend on.
        return {"a sum": torch.cat([function(some.detach(), peaks[rows].detach(), each) for each in temperatures], 1)}

    return _compiled_log_mass(logits.device)(logits, use)["a sum"]


@cache
def _compiled_log_mass(device: torch.device) -> CompiledRows:
    return CompiledRows("The sums of the remaining mass", _log_mass, device)


def _log_mass(logits: Tensor, peaks: Tensor, temperature: Tensor) -> Tensor:
    return log_mass(with_fixed_width(logits), peaks, temperature)


def _log(probability: float) -> float:
    return math.log(probability) if probability else -math.inf


def _logsumexp(values: np.ndarray) -> np.ndarray:
    return torch.from_numpy(values).logsumexp(1).numpy()


def as_array(tensor: Tensor) -> np.ndarray:
    return tensor.view(torch.uint16).numpy().view(BFLOAT16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def as_tensor(array: np.ndarray) -> Tensor:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_int8(states: Tensor) -> tuple[Tensor, Tensor]:
    """Values and scales. Groups are small, because a few channels of a layer's output dwarf the others."""
    groups = states.unflatten(1, (-1, math.gcd(states.shape[1], SCALE_GROUP)))
    scales = (groups.abs().amax(2).float() / 127).bfloat16()
    values = groups / scales.float().clamp(min=torch.finfo(torch.float32).tiny)[..., None]
    return values.round_().clamp_(-127, 127).to(torch.int8).flatten(1), scales


def from_int8(values: Tensor, scales: Tensor) -> Tensor:
    return (values.unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)


def write_head(path: Path, head: Head) -> None:
    tensors = {"weight": head.weight} | ({} if head.bias is None else {"bias": head.bias})
    arrays = {name: as_array(tensor.detach().cpu()) for name, tensor in tensors.items()}
    write_part(path, np.array(["head"], DIGEST), [arrays], {"scale": head.scale, "softcap": head.softcap})
