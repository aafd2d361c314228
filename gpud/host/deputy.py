"""Starts one of gpuctl's programs as a user. Every function here may block: call it off the loop."""

import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gpuctl import wire
from gpuctl.units import printable

MAX_COMPLAINT = 300
# All is imported before root is given up, and there is no exec after: the user may have no right to read this Python.
_AS_USER = """
from gpud.host.become import become, receive
from gpuctl.runner.linux import PR_SET_DUMPABLE, prctl, rename
from gpuctl.runner.{} import main
order = receive()
rename(order["title"].encode())
if become(order):
    prctl(PR_SET_DUMPABLE, 0)  # what it has of root's, such as the environment, is not the user's to look at
main(order)
"""


def python(code: str, *arguments: str) -> list[str]:
    """A command that imports what the daemon does, and nothing from the working folder, however that was started."""
    flags = "-ISB" if sys.dont_write_bytecode else "-IS"
    path = ":".join(entry for entry in sys.path if entry)
    return [
        sys.executable,
        flags,
        "-c",
        f"import sys; sys.path[:] = sys.argv.pop(1).split(':')\n{code}",
        path,
        *arguments,
    ]


def start(
    program: str, order: dict[str, Any], shelter: Callable[[int], None] | None = None, fds: tuple[int, ...] = ()
) -> subprocess.Popen[bytes]:
    deputy = subprocess.Popen(
        python(_AS_USER.format(program)),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        cwd="/",
        start_new_session=True,
        pass_fds=fds,
    )
    assert deputy.stdin
    with suppress(BrokenPipeError), deputy.stdin:
        if shelter:
            shelter(deputy.pid)
        deputy.stdin.write(wire.encode(order))
    return deputy


def complaint(deputy: subprocess.Popen[bytes]) -> str:
    """The last line of its stderr, once it has closed that."""
    assert deputy.stderr
    with deputy.stderr:
        said = deputy.stderr.read(1 << 16).decode(errors="replace").strip()
    return printable(said.rpartition("\n")[2])[:MAX_COMPLAINT]
