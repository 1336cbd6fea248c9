"""Recovery from running out of memory, with the allocator's real error."""

import weakref

import pytest
import torch

from kdhpc.errors import KdhpcError
from kdhpc.model.memory import (
    DeferredOutOfMemory,
    RestartNeeded,
    attempt,
    free_bytes,
    halve,
    is_out_of_memory,
    total_bytes,
    unrecoverable,
)


def too_much():
    return torch.empty(2**60, dtype=torch.uint8)


def test_running_out_of_memory_is_told_from_other_errors():
    with pytest.raises(RuntimeError) as lack:
        too_much()
    assert is_out_of_memory(lack.value) and not is_out_of_memory(RuntimeError("shapes differ"))
    assert 0 < free_bytes(torch.device("cpu")) <= total_bytes(torch.device("cpu"))


def test_a_failed_attempt_leaves_no_tensor_behind():
    held = []

    def work():
        cycle = [torch.ones(4)]
        cycle.append(cycle)
        held.append(weakref.ref(cycle[0]))
        return too_much()

    assert attempt(work) is None and held[0]() is None
    assert attempt(lambda: 3) == attempt(lambda: 3, recoverable=False) == 3
    with pytest.raises(RuntimeError, match="size"):
        attempt(lambda: torch.ones(2) @ torch.ones(3), recoverable=False)


def test_work_in_step_with_other_ranks_needs_a_restart_also_inside_an_attempt():
    with pytest.raises(RestartNeeded, match="allocate memory"):
        attempt(lambda: attempt(too_much, recoverable=False))
    with pytest.raises(RuntimeError, match="allocate memory"), unrecoverable(when=False):
        too_much()


def test_a_deferred_error_is_raised_later():
    failure = DeferredOutOfMemory()
    failure.raise_if_any()
    with pytest.raises(RuntimeError, match="allocate memory"), failure.catching(when=False):
        too_much()
    assert not failure
    with failure.catching():
        too_much()
    with pytest.raises(torch.OutOfMemoryError, match="allocate memory"):
        failure.raise_if_any()


def test_halving_ends_at_a_single_item():
    assert halve(range(5), "-") == [[0, 1], [2, 3, 4]]
    with pytest.raises(KdhpcError, match="Use more GPUs"):
        halve([0], "Use more GPUs.")
