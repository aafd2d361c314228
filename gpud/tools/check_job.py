"""The job of `gpud check --suspend`: check_cuda.py under a `gpuctl run`."""

import ctypes
import os
import pwd
import select
import signal
import stat
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuctl.protocol.wire import Refusal
from gpud.host.spawn import as_user
from gpud.tools import check_cuda, daemon_client

NAME = "gpud-check-suspend"
TIME_LIMIT = "10m"
EXIT_SECONDS = 10.0
_NOT_GRANTED = 75  # gpuctl's exit status at the end of --max-wait
_PR_SET_PDEATHSIG = 1


class CheckJob:
    """It starts at once. `close` must follow."""

    def __init__(self, path: Path, uuid: str) -> None:
        self.id: int | None = None
        self._path, self._unread = path, b""
        gpuctl = as_user.python("from gpuctl.main import main; main()")
        options = ["--gpu-ids", uuid, "--max-wait", "0", "--time", TIME_LIMIT, "--grace", "5s", "--name", NAME]
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._gpuctl = subprocess.Popen(
                [*gpuctl, "run", *options, "--", sys.executable, "-ISB", check_cuda.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                bufsize=0,
                cwd="/",
                env=os.environ | {"GPUD_SOCKET": str(path.absolute())},
                start_new_session=True,
                preexec_fn=_die_with_parent,
                **_owner(path),
            )
        except OSError as error:
            self._errors.close()
            hint = "under sudo the job runs as you; `sudo env -u SUDO_UID gpud check --suspend` runs it as root"
            raise Refusal(f"cannot run {sys.executable}: {error.strerror}", hint) from None

    def read_line(self, seconds: float) -> str | None:
        """The next line that the CUDA process prints, or None if the job ends first. It may raise TimeoutError."""
        assert self._gpuctl.stdout
        deadline = time.monotonic() + seconds
        while b"\n" not in self._unread:
            if not select.select([self._gpuctl.stdout], [], [], max(0, deadline - time.monotonic()))[0]:
                raise TimeoutError
            if not (data := self._gpuctl.stdout.read(1 << 12)):
                self._await_exit()
                return None
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return line.decode(errors="replace")

    def go_on(self) -> None:
        assert self._gpuctl.stdin
        with suppress(BrokenPipeError):
            self._gpuctl.stdin.write(b"\n")

    @property
    def was_not_granted(self) -> bool:
        return self._gpuctl.returncode == _NOT_GRANTED

    def complaint(self) -> tuple[str, str]:
        """The last thing that gpuctl or the CUDA process said on stderr, and any hint that came with it."""
        self._errors.seek(0)
        said, _, hint = self._errors.read().decode(errors="replace").strip().partition("\nhint: ")
        last_line = said.rpartition("\n")[2].removeprefix("gpuctl: ")
        return last_line or f"gpuctl exited with status {self._gpuctl.returncode}", hint

    def finish(self) -> None:
        """Let a job that has done its work end by itself."""
        self._await_exit()

    def close(self) -> None:
        if self._gpuctl.poll() is None and self.id is not None:
            with suppress(Refusal):
                daemon_client.ask(self._path, "cancel", job=self.id, force=True)
                self._await_exit()
        self._gpuctl.kill()  # if it is still there, its keeper then ends the job
        self._await_exit()
        for file in (self._gpuctl.stdin, self._gpuctl.stdout, self._errors):
            assert file
            file.close()

    def _await_exit(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._gpuctl.wait(EXIT_SECONDS)


def _die_with_parent() -> None:
    """A suspended job's time limit stands still, so one that a killed check left behind would stay for ever."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def _owner(path: Path) -> dict[str, Any]:
    """Popen's options for whoever ran sudo. The driver is called as a job's owner, and root would prove less."""
    uid, gid = os.environ.get("SUDO_UID", ""), os.environ.get("SUDO_GID", "")
    if os.geteuid() != 0 or not uid.isdecimal() or not gid.isdecimal():
        return {}
    groups = []
    with suppress(KeyError):  # a site may give its GPUs' device nodes to a group
        groups = os.getgrouplist(pwd.getpwuid(int(uid)).pw_name, int(gid))
    socket = path.stat()
    if not socket.st_mode & stat.S_IWOTH:
        if socket.st_gid == 0 or not socket.st_mode & stat.S_IWGRP:
            return {}  # only root can have jobs here
        groups.append(socket.st_gid)
    return {"user": int(uid), "group": int(gid), "extra_groups": groups}
