"""Computing upcoming items on background threads."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing


def count_cores() -> int:
    """Return `os.process_cpu_count()`, which the Python 3.12 of many GPU images lacks."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result]:
    """Yield `function(item)` in order, at most `2 * threads` ahead. `items` may be endless."""
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def read_ahead[Item](items: Iterator[Item]) -> Generator[Item]:
    """Yield `items`, advancing the iterator on one background thread. No item may be None."""
    with closing(prefetch(lambda _: next(items, None), itertools.count(), threads=1)) as results:
        while (item := next(results)) is not None:
            yield item
