"""Asks the daemon for a lease. waiting.py follows the request from there.

`gpuctl run` loads only this much before it asks, and the rest while the daemon reads the GPUs.
"""

from __future__ import annotations

import os
import time

from gpuctl.client import connection, linux, programs
from gpuctl.client.connection import FIRST_CONTACT_SECONDS
from gpuctl.protocol import smallpack
from gpuctl.protocol.wire import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.client.connection import Link
    from gpuctl.client.job_request import JobRequest
    from gpuctl.client.notes import OnNote


class Ask:
    """A request for a lease. Making one sends it.

    `script` has the pids that are to hold the lease of a `request`. `link` is from `connection.connect_early`.
    """

    def __init__(self, kind: str, request: JobRequest, script: list[int], link: Link | None = None) -> None:
        self.kind, self.request = kind, request
        self.fields, contact = request.fields(request.command)
        folder = linux.current_folder()
        self.fields.update(kind=kind, cwd=folder and folder[:4096], script=script)
        if contact:
            self.fields["payload"] = smallpack.packb(contact)
        self.begun = time.monotonic()
        if link and link.is_overdue():
            link.close()
            link = None
        self.link = link or _connect(request.max_wait)
        self.link.send("ask", self.fields)


def _connect(max_wait: float | None) -> Link:
    patience = FIRST_CONTACT_SECONDS if max_wait is None else min(FIRST_CONTACT_SECONDS, max_wait)
    return connection.connect(connection.find_socket(), patience)


def require_command(kind: str, request: JobRequest) -> None:
    if kind == "run" and not request.command:
        raise Refusal("cannot run nothing", "name a command, as in `gpuctl run -n 1 -- python train.py`", "usage")


def prepare(kind: str, request: JobRequest, on_note: OnNote) -> bytes:
    """Check a `run` or a `shell` for this machine, and enter its folder. Returns the file to execute."""
    request.refuse_remote_options()
    require_command(kind, request)
    if request.chdir:
        programs.require_folder(os.fsencode(request.chdir))
        os.chdir(request.chdir)
        request.environment[b"PWD"] = os.getcwdb()
    if kind == "shell":
        request.command = [programs.user_shell(request.environment_with_env())]
    try:
        return programs.locate(request.command[0], request.environment_with_env())
    except Refusal:
        from gpuctl.client.commands import cautions

        for note in cautions.of_commands(request, [request.command]):
            on_note(note)
        raise
