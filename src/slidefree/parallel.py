"""Threads for decoding and compressing, which release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from queue import SimpleQueue
from threading import Semaphore


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_ahead[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], *, workers: int | None = None
) -> Iterator[Result]:
    """Like `map`, in order, with threads that run a bounded number of items ahead of the consumer."""
    workers = workers or min(core_count(), 16)
    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def consume_behind[Item](consumer: Callable[[Iterator[Item]], object], items: Iterable[Item], lag: int = 4) -> None:
    """`consumer(items)`, in a thread at most `lag` items behind this one. A failure of either stops both."""
    queue: SimpleQueue[list[Item] | None] = SimpleQueue()  # An empty list ends the items, and None breaks them off.
    room = Semaphore(lag)

    def received() -> Iterator[Item]:
        while message := queue.get():
            room.release()
            yield message[0]
        if message is None:
            raise CancelledError

    with ThreadPoolExecutor(1) as pool:
        consuming = pool.submit(consumer, received())
        consuming.add_done_callback(lambda _: room.release())
        try:
            for item in items:
                room.acquire()
                if consuming.done():
                    break
                queue.put([item])
            queue.put([])
        finally:
            queue.put(None)
        consuming.result()
