"""Runs calls that may block for ever away from the loop."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")

MAX_IDLE = 4

_idle: list[SimpleQueue[Callable[[], None]]] = []
os.register_at_fork(after_in_child=_idle.clear)  # a child has none of its parent's threads


def _serve(inbox: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        inbox.get()()
        if len(_idle) >= MAX_IDLE:
            return
        _idle.append(inbox)


def in_thread(call: Callable[[], T]) -> asyncio.Future[T]:
    """Unlike an executor's, these threads neither run out when some hang, nor keep the daemon from exiting."""
    result: Future[T] = Future()

    def work() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(call())
            except Exception as error:
                result.set_exception(error)

    if _idle:
        inbox = _idle.pop()
    else:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=[inbox], daemon=True).start()
    inbox.put(work)
    return asyncio.wrap_future(result)
