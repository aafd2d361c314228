"""`gpuctl.Executor`. docs/python.md describes it."""

import atexit
import concurrent.futures
import functools
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

from gpuctl import keywords, terminal
from gpuctl.api import PathName, Size, Time
from gpuctl.client.job_request import JobRequest
from gpuctl.errors import Refused, translated
from gpuctl.executor import calls
from gpuctl.executor.dispatcher import Dispatcher
from gpuctl.executor.future import JobFuture
from gpuctl.protocol.units import count, printable
from gpuctl.protocol.wire import Refusal

P = ParamSpec("P")
T = TypeVar("T")

MAX_NAME = 60  # of a function, as its job's name

_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()  # its thread keeps one that has calls alive
os.register_at_fork(after_in_child=_dispatchers.clear)


class Executor(concurrent.futures.Executor):
    """Runs each call as a job on this machine, with the keywords of `gpuctl.submit`. No job outlives this process.

    `max_workers` limits how many are queued or running at a time. For calls that need no GPU, the default is the number
    of processors.
    """

    def __init__(
        self,
        gpus: int | tuple[int, int] | None = None,
        *,
        max_workers: int | None = None,
        gpu_ids: Sequence[int | str] | str | None = None,
        type: Sequence[str] | str | None = None,
        gpu_mem: Size | None = None,
        share: bool = False,
        max_util: int | None = None,
        window: Time | None = None,
        cpus: int | None = None,
        ram: Size | None = None,
        res: Mapping[str, int] | str | None = None,
        priority: int = 0,
        time: Time | None = None,
        preemptible: bool = False,
        suspendable: bool = False,
        idle: Time | None = None,
        signal: str | None = None,
        grace: Time | None = None,
        max_wait: Time | None = None,
        name: str | None = None,
        notify: Sequence[str] | str | None = None,
        mail: Sequence[str] | str | None = None,
        webhook: str | None = None,
        output: PathName | None = None,
        error: PathName | None = None,
        chdir: PathName | None = None,
        env: Mapping[str, str] | None = None,
        begin: str | datetime | None = None,
        retries: int = 0,
    ) -> None:
        given = dict(locals())
        calls.require_cloudpickle("gpuctl.Executor", "executor")
        with translated():
            self._options = keywords.read("submit", given | {"no_restart": True})  # a reboot ends this process too
            self._dispatcher = Dispatcher(_limit(max_workers, JobRequest([], {}, self._options)))
        _dispatchers.add(self._dispatcher)
        weakref.finalize(self, _close_if_ours, self._dispatcher).atexit = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> JobFuture[T]:
        """The job gets this process's folder, environment and `sys.path`, as they are now."""
        if self._dispatcher not in _dispatchers:
            raise Refused("cannot use an Executor in a process that was forked from its own", "make a new one there")
        name = _name_of(fn)
        request = JobRequest([], dict(os.environb), {"name": name} | self._options)
        request.from_shell = False
        request.chdir = os.path.abspath(request.chdir or ".")
        with translated():
            return self._dispatcher.submit(calls.pickled(name, fn, args, kwargs), request)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Ctrl-C during the wait cancels every job."""
        if self._dispatcher in _dispatchers:
            _shut_down(self._dispatcher, wait, cancel_futures)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt | SystemExit) and self._dispatcher in _dispatchers:
            self._dispatcher.abort()
        else:
            self.shutdown()


def _limit(max_workers: int | None, request: JobRequest) -> int | None:
    if max_workers is None:
        gpus, _ = request.gpu_range
        return None if gpus else len(os.sched_getaffinity(0))
    try:
        return keywords.whole(max_workers, least=1)
    except Refusal as refusal:
        raise Refusal(f"max_workers: {refusal.message}", refusal.hint, "usage") from None


def _name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return printable(str(getattr(function, "__name__", type(function).__name__)))[:MAX_NAME]


def _close_if_ours(dispatcher: Dispatcher) -> None:
    if dispatcher in _dispatchers:
        dispatcher.close()


def _shut_down(dispatcher: Dispatcher, wait: bool, cancel_futures: bool) -> None:
    try:
        dispatcher.close()
        if cancel_futures:
            dispatcher.withdraw()
        if wait:
            dispatcher.wait()
    except KeyboardInterrupt:
        dispatcher.abort()
        raise


@atexit.register
def _at_exit() -> None:
    """As with Python's own executors, a program waits for its calls before it ends, unless Ctrl-C is what ends it."""
    for dispatcher in list(_dispatchers):
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            dispatcher.abort()
            continue
        if dispatcher.unfinished:
            terminal.say(f"waiting for {count(dispatcher.unfinished, 'call')} to finish; Ctrl-C cancels the jobs")
        _shut_down(dispatcher, wait=True, cancel_futures=False)
