"""A map over all cores that keeps its order and holds little."""

import itertools
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from kdhpc.errors import KdhpcError

TASKS_AHEAD = 4  # for each worker

_function: Callable[[Any], Any]


def ordered_map(
    function: Callable[[Any], Any], tasks: Iterable[Any], workers: int | None
) -> Generator[Any, None, None]:
    """Workers are forked, so `function` and what it holds are neither pickled nor loaded again."""
    tasks = iter(tasks)
    first = list(itertools.islice(tasks, workers or len(os.sched_getaffinity(0))))
    if len(first) < 2:
        yield from map(function, itertools.chain(first, tasks))
        return
    pool = ProcessPoolExecutor(len(first), multiprocessing.get_context("fork"), _start, (function, os.getpid()))
    pending: deque[Future] = deque()
    try:
        for task in itertools.chain(first, tasks):
            pending.append(pool.submit(_run, task))
            if len(pending) >= TASKS_AHEAD * len(first):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise KdhpcError("A worker process was killed, most likely for lack of memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(function: Callable[[Any], Any], parent: int) -> None:
    global _function
    _function = function

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the pool ends its workers by it, and stages catch it
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()


def _run(task: Any) -> Any:
    return _function(task)
