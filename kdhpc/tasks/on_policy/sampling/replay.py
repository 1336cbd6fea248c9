"""A decoding step as a CUDA graph. A small model's step is a thousand tiny kernels, and launching them is the cost."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

Step = Callable[[Tensor], Tensor]


@cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # one for all captures: cuBLAS keeps a workspace for each stream that it has seen


def capture(step: Step, inputs: Tensor) -> Step | None:
    """What replays `step` on other inputs of this shape; None if it waits for the GPU, as some experts do.

    It runs the step once on the way, so that must be harmless.
    """
    fixed, stream = inputs.clone(), _stream()
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            step(fixed)
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return None
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):  # NCCL's watchdog is a thread
        output = step(fixed)

    def replay(inputs: Tensor) -> Tensor:
        fixed.copy_(inputs)
        graph.replay()
        return output

    return replay
