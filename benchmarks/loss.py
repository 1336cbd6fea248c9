"""The exact full-vocabulary loss, forward and backward, beside TRL's and Liger's fused losses on the same rows."""

import ctypes
import threading
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec

import psutil
import torch

from benchmarks.baselines import DEVICE, GPU, trl_divergence
from benchmarks.harness import Bench, Result, in_fresh_process
from kdhpc.model.head import Head
from kdhpc.spec.losses import LossTerm
from kdhpc.training.losses import HeadLoss
from kdhpc.training.targets import Targets

BETAS = {"forward_kl": 0.0, "jsd": 0.5}  # as TRL and Liger name these
# rows, the student's width, the teacher's, vocabulary: Qwen3-0.6B and 8B, or SmolLM2-135M and 360M
SIZES = (16384, 1024, 4096, 151936) if GPU else (768, 576, 960, 49152)


def _loss(who: str, kind: str, rows: int) -> Callable[..., torch.Tensor]:
    labels = torch.zeros(rows, dtype=torch.long, device=DEVICE)
    if who == "kdhpc":
        ours = HeadLoss({kind: LossTerm(kind=kind, exact=True)}, labels.device)
        return lambda h, w, th, tw: ours(h, Head(w), Targets(labels, last_hidden=th), Head(tw))[0] / rows
    if who == "TRL":
        return lambda *tensors: trl_divergence(*tensors, beta=BETAS[kind])
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    liger = LigerFusedLinearJSDLoss(weight_hard_loss=0, weight_soft_loss=1, beta=BETAS[kind])
    return lambda *tensors: liger(*tensors, labels)


def _peak_bytes(work: Callable[[], object]) -> int:
    """Above what was held before."""
    if GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)  # or the last pass's memory would be reused unseen
    process, thread = psutil.Process(), threading.Thread(target=work)
    seen = [process.memory_info().rss]
    thread.start()
    while thread.is_alive():
        seen.append(process.memory_info().rss)
        time.sleep(0.002)
    return max(seen) - seen[0]


def _measure(who: str, kind: str, rows: int) -> tuple[float, int, float]:
    """Rows a second, peak bytes, and the loss."""
    torch.manual_seed(0)
    _, ours, theirs, vocabulary = SIZES
    shapes = [
        ((rows, ours), 1),
        ((vocabulary, ours), ours**-0.5),
        ((rows, theirs), 1),
        ((vocabulary, theirs), theirs**-0.5),
    ]
    tensors = [(torch.randn(shape, device=DEVICE) * scale).bfloat16() for shape, scale in shapes]
    trained, loss = [tensor.requires_grad_() for tensor in tensors[:2]], _loss(who, kind, rows)

    def work() -> float:
        value = loss(*tensors)
        torch.autograd.grad(value, trained)
        return value.item()

    value, seconds = work(), []
    for _ in range(8):  # Liger varies much from pass to pass
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return rows / min(seconds), _peak_bytes(work), value


def _products(rows: int) -> float:
    """Rows a second of the four matrix products that any exact loss needs, with nothing else."""
    _, ours, theirs, vocabulary = SIZES
    chunk = min(rows, 4096 if GPU else 512)
    h, w, th, tw = (torch.randn(n, m, device=DEVICE).bfloat16() for m in (ours, theirs) for n in (chunk, vocabulary))
    seconds = []
    for _ in range(4):
        began = time.perf_counter()
        logits = h @ w.T
        [product[0, 0].item() for product in (th @ tw.T, logits @ w, logits.T @ h)]
        seconds.append(time.perf_counter() - began)
    return chunk / min(seconds)


def measure(bench: Bench) -> Iterator[Result]:
    rows = 64 if bench.small else SIZES[0]
    peers = ["TRL", *(["Liger"] if find_spec("liger_kernel") and find_spec("triton") else [])]
    for kind in BETAS:
        rate, peak, value = in_fresh_process(_measure, "kdhpc", kind, rows)
        for peer in peers:
            theirs, their_peak, their_value = in_fresh_process(_measure, peer, kind, rows)
            note = (
                f"{peak / max(their_peak, 1):.2f}x its memory; the losses differ by {abs(value / their_value - 1):.2%}"
            )
            yield Result(f"exact {kind}", rate, theirs, f"{peer}'s fused loss", "rows/s", 1.5, note)
        if kind == "forward_kl":
            yield Result(
                f"exact {kind}", rate, in_fresh_process(_products, rows), "its matrix products alone", "rows/s", None
            )
