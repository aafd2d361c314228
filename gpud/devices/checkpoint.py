"""The caller: a process that makes the driver's checkpoint calls on one process of a job, as that job's owner.

The other end of each call is a thread of the user's process, which may never answer. So the daemon makes none itself.
It sends one line of JSON for each call, and gets one back. caller.py is its side.
"""

import ctypes
import json
import os
import struct
import sys
from contextlib import suppress
from typing import Any

from gpud.core.state.model import Process
from gpud.host.become import become
from gpud.host.process import procfs

_ARGUMENTS_SIZE = 64  # of each call's structure, in every driver so far. Zeros mean this machine's RAM and the same GPU
_PR_SET_DUMPABLE = 4


def _call(cuda: ctypes.CDLL, target: Process, name: str, milliseconds: int = 0) -> dict[str, Any]:
    """`milliseconds` is Lock's time-out."""
    if procfs.stat_of(target) is None:
        return {"problem": "its CUDA process has ended"}  # the driver takes only a pid, which may be another's by now
    if (procfs.status_words(target.pid, b"State") or [b""])[0] in (b"T", b"t"):
        return {"problem": f"its CUDA process (pid {target.pid}) is stopped, as by Ctrl-Z or a debugger"}
    arguments = ctypes.create_string_buffer(struct.pack("I", milliseconds), _ARGUMENTS_SIZE)
    code = getattr(cuda, f"cuCheckpointProcess{name}")(target.pid, arguments)
    return {"code": code, "state": struct.unpack_from("i", arguments.raw)[0]}


def _answer(answer: dict[str, Any]) -> None:
    with suppress(ConnectionError):
        os.write(1, json.dumps(answer).encode() + b"\n")


def _serve(cuda: ctypes.CDLL, target: Process) -> None:
    is_locked = False
    with suppress(ConnectionResetError):  # the daemon has gone, and left an answer unread
        for line in sys.stdin:
            request = json.loads(line)
            answer = _call(cuda, target, **request)
            if answer.get("code") == 0 and request["name"] != "GetState":
                is_locked = request["name"] in ("Lock", "Restore")
            _answer(answer)
    if is_locked:
        _call(cuda, target, "Unlock")  # the daemon has gone, and may be away for long


def main(order_text: str) -> None:
    order = json.loads(order_text)
    become(order)
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # its environment is root's
    try:
        _serve(ctypes.CDLL("libcuda.so.1"), Process(**order["target"]))
    except (OSError, AttributeError) as error:
        _answer({"problem": f"the driver's library cannot be used: {error}"})
    os._exit(0)
