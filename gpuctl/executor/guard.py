"""A small process that cancels an Executor's jobs, and removes its folder, if the program dies without doing so.

It waits for the end of a pipe that only that program holds, so it needs no signal handler there, and sees a `kill -9`.
It knows the jobs by the folder in their commands, and so finds even one whose id the program never learnt.
"""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

from gpuctl.client import connection
from gpuctl.client.daemons import LocalBackend
from gpuctl.executor.patience import PatientBackend, cancel_all
from gpuctl.protocol.wire import Refusal

_pipes: set[int] = set()  # this process's ends


def _close_pipes() -> None:
    """A forked child, such as a loader's worker, may outlive the program."""
    while _pipes:
        os.close(_pipes.pop())


os.register_at_fork(after_in_child=_close_pipes)


class Guard:
    def __init__(self, folder: str) -> None:
        variables = {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "GPUD_SOCKET": os.path.abspath(connection.find_socket()),
        }
        its_end, self._pipe = os.pipe()
        _pipes.add(self._pipe)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, folder],
                stdin=its_end,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=os.environ | variables,
                start_new_session=True,
            )
        finally:
            os.close(its_end)

    def dismiss(self) -> None:
        """There is nothing left for it to do."""
        self._process.kill()
        self._process.wait()
        self.set_off()

    def set_off(self) -> None:
        """Have it clean up now, however long the daemon is away."""
        if self._pipe in _pipes:
            _pipes.remove(self._pipe)
            os.close(self._pipe)


def cancel_jobs_in(backend: LocalBackend, folders: set[str]) -> set[int]:
    """Cancel the user's jobs whose command ends with a file in one of these folders."""
    jobs = [job for job in backend.listing(mine=True)["jobs"] if job["command"] and not job["sweep"]]
    # The daemon escapes what is not UTF-8 in a command, so only the last part of a folder's name is compared.
    names = set(map(os.path.basename, folders))
    ids = [job["id"] for job in jobs if os.path.basename(os.path.dirname(job["command"][-1])) in names]
    return cancel_all(backend, ids)


def main(folder: str) -> None:
    backend = PatientBackend()

    def hurry(*_: object) -> None:
        backend.is_patient = False

    # Whatever ends the program, such as a logout or a shutdown, may signal this process too. It then has time for one
    # try, but must not wait for a daemon that is away.
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, hurry)
    sys.stdin.buffer.read()
    with suppress(Refusal):
        cancel_jobs_in(backend, {folder})
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
