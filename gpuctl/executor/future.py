"""The future of one call, and what it gets when its job has ended."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from gpuctl.api import Job
from gpuctl.errors import JobFailed
from gpuctl.executor.calls import Outcome
from gpuctl.protocol import replies

T = TypeVar("T")

_ENDINGS = {"failed": "failed", "timeout": "timed out", "cancelled": "was cancelled", "lost": "was lost"}


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that was raised in a job, so that Python prints where."""


class JobFuture(Future[T]):
    """`job` is the call's job. It is None while `max_workers` holds the call back."""

    def __init__(self, withdraw: Callable[[list["JobFuture[Any]"]], None]) -> None:
        super().__init__()
        self.job: Job | None = None
        self.is_withdrawn = False  # its job will never start
        self._withdraw = withdraw

    def cancel(self) -> bool:
        """As with any future, it is too late once the call runs. `job.cancel()` ends one that does."""
        if not (self.is_withdrawn or self.running() or self.done()):
            self._withdraw([self])
        return self.is_withdrawn and super().cancel()


def settle(future: JobFuture[Any], job: replies.Job, outcome: Outcome | None) -> None:
    """A value counts however the job went on to end. An exception may only be the answer to gpud's SIGTERM."""
    if outcome and outcome.traceback is None and outcome.unreadable is None:
        future.set_result(outcome.value)
    else:
        future.set_exception(_error(job, outcome))


def _error(job: replies.Job, outcome: Outcome | None) -> BaseException:
    subject = f"job {job['id']} ({job['name']})"
    hint = f"its log is {job['log']}" if job["started"] else f"see `gpuctl show {job['id']}`"
    error: BaseException
    if outcome is None or (outcome.traceback and job["state"] != "failed"):
        ending = _ENDINGS.get(job["state"], "ended before its function returned")
        error = JobFailed(f"{subject} {ending}: {job['reason']}", hint)
    elif outcome.traceback is None:
        error = JobFailed(f"cannot unpickle what {subject} returned: {outcome.unreadable!r}", hint)
        error.__cause__ = outcome.unreadable
    elif isinstance(outcome.value, BaseException):
        error = outcome.value
    else:
        error = JobFailed(f"{subject} raised an exception that cannot be pickled; its traceback is above", hint)
    if outcome and outcome.traceback:
        error.__cause__ = RemoteTraceback(f"in {subject}, whose log is {job['log']}\n{outcome.traceback.rstrip()}")
    return error
