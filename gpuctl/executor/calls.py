"""The private folder through which an Executor and its jobs pass calls and outcomes.

A call's file has three pickles: facts about the caller, the source of any notebook cells, and the function with its
arguments. An outcome's has two: a traceback's text or None, and then the exception or the value. Only the last of each
can fail to load.
"""

import itertools
import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpuctl.client.batch import logpath
from gpuctl.errors import Refused, UsageError
from gpuctl.executor import worker
from gpuctl.protocol.wire import RELEASE

SHIPPED_WHEEL = f"/usr/share/gpud/gpud-{RELEASE}-py3-none-any.whl"


@dataclass(frozen=True)
class Outcome:
    traceback: str | None  # None if the function returned
    value: Any = None  # what it returned or raised
    unreadable: Exception | None = None  # why the value could not be unpickled here


def require_cloudpickle(what: str, extra: str) -> None:
    try:
        import cloudpickle  # noqa: F401
    except ImportError:
        source = SHIPPED_WHEEL if os.path.exists(SHIPPED_WHEEL) else "/path/to/gpud"
        hint = f"install gpud with its extra, by path, since it is not on PyPI: pip install '{source}[{extra}]'"
        raise Refused(f"cannot use {what}: cloudpickle is not installed", hint) from None


def pickled(name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    from gpuctl.executor import pickling  # only now, because it needs cloudpickle

    try:
        return pickling.with_sources((function, args, kwargs))
    except Exception as error:
        hint = "the function, its arguments and the globals that it uses are pickled; make such things inside it"
        raise UsageError(f"cannot send {name} to a job: {error}", hint) from error


class Folder:
    """Its name says whose it is, so that one which a reboot has left behind can be removed later."""

    def __init__(self) -> None:
        parent = Path(os.fsdecode(logpath.prefix(dict(os.environb)))).parents[1] / "calls"
        self._pid, self._birth = os.getpid(), worker.birth(os.getpid())
        self._numbers = itertools.count(1)
        try:
            parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _remove_abandoned(parent)
            self.path = tempfile.mkdtemp(prefix=f"{os.uname().nodename}+{self._pid}+{self._birth}+", dir=parent)
        except OSError as error:
            raise _cannot_write(str(parent), error) from None

    def add(self, call: bytes) -> str:
        """Returns the call's path."""
        path = f"{self.path}/{next(self._numbers)}"
        search_path = [os.path.abspath(entry) for entry in sys.path]
        caller = {"pid": self._pid, "birth": self._birth, "path": search_path, "argv": sys.argv}
        try:
            with open(path, "wb") as file:
                pickle.dump(caller, file)
                file.write(call)
        except OSError as error:
            discard(path)
            raise _cannot_write(self.path, error) from None
        return path

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def _cannot_write(folder: str, error: OSError) -> Refused:
    hint = "make room there, or set XDG_STATE_HOME to another folder of your own"
    return Refused(f"cannot keep calls in {folder}: {error.strerror}", hint)


def _remove_abandoned(parent: Path) -> None:
    """Other hosts may share this home, so only this one's folders are judged."""
    for folder in parent.iterdir():
        match folder.name.split("+"):
            case [host, pid, birth, _] if host == os.uname().nodename and pid.isdigit():
                if worker.birth(int(pid)) != birth:
                    shutil.rmtree(folder, ignore_errors=True)


def command(call: str) -> list[bytes]:
    return [os.fsencode(word) for word in (sys.executable, worker.__file__, call)]


def outcome(call: str) -> Outcome | None:
    """None if the job left none."""
    text = None
    try:
        with open(call + worker.OUTCOME, "rb") as file:
            text = pickle.load(file)
            return Outcome(text, pickle.load(file))
    except Exception as error:
        return Outcome(text, unreadable=error) if os.path.exists(call + worker.OUTCOME) else None


def discard(call: str) -> None:
    for path in (call, call + worker.OUTCOME):
        with suppress(OSError):
            os.unlink(path)
