"""The command of an Executor's job: makes one call, and writes down how it went. calls.py describes the files.

It is run by its path and imports nothing of gpuctl, which only the caller's `sys.path` may lead to.
"""

import linecache
import os
import pickle
import sys
import traceback
from contextlib import suppress
from typing import Any

OUTCOME = ".outcome"
_CALLER_IS_GONE = "gpuctl: the call is not made, because the program that asked for it has ended, or no longer waits"


def birth(pid: int) -> str | None:
    """When a process began, which tells it from a later one with its pid. None if it has ended."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b") ")[2].split()
    except OSError:
        return None
    return None if fields[0] == b"Z" else fields[19].decode()


def main(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path + OUTCOME)  # of an earlier attempt
    try:
        with open(path, "rb") as file:
            caller = pickle.load(file)
            linecache.cache.update(pickle.load(file))
            pickled_call = file.read()
    except FileNotFoundError:
        sys.exit(_CALLER_IS_GONE)
    if birth(caller["pid"]) != caller["birth"]:
        sys.exit(_CALLER_IS_GONE)
    sys.path[:], sys.argv[:] = caller["path"], caller["argv"]
    pid = os.getpid()
    try:
        function, args, kwargs = pickle.loads(pickled_call)
        del pickled_call
        value = function(*args, **kwargs)
        if os.getpid() == pid:  # a child that the function forked may return from it too
            _write(path, None, value)
    except Exception as error:
        text = traceback.format_exc()
        if os.getpid() == pid:
            try:
                _write(path, text, error)
            except Exception:
                _write(path, text, None)
        sys.exit(text.rstrip())


def _write(path: str, traceback_text: str | None, value: Any) -> None:
    import cloudpickle

    with open(f"{path}.part", "wb") as file:
        pickle.dump(traceback_text, file)
        cloudpickle.dump(value, file)
    os.replace(f"{path}.part", path + OUTCOME)


if __name__ == "__main__":
    main(sys.argv[1])
