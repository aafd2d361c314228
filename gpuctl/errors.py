"""What the Python API raises."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpuctl.client import connection
from gpuctl.protocol.wire import Refusal


class Error(Exception):
    """`hint` says what to do next."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message, self.hint = message, hint

    def __str__(self) -> str:
        return self.message + (f"\nhint: {self.hint}" if self.hint else "")


class UsageError(Error, ValueError):
    """An argument is wrong."""


class Refused(Error):
    """gpud will not, or cannot ever, do it."""


class Unavailable(Error):
    """The daemon, or the target, cannot be reached."""


class WaitTimeout(Error):
    """`max_wait` or `timeout` ran out."""


class JobFailed(Error):
    """An Executor's job gave no result: it died, timed out or was cancelled."""


class CudaInitialised(Error):
    """This process has chosen its GPUs already."""


_BY_CODE = {"usage": UsageError, "max-wait": WaitTimeout}


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        kind = Unavailable if isinstance(refusal, connection.Away) else _BY_CODE.get(refusal.code, Refused)
        raise kind(refusal.message, refusal.hint) from None
