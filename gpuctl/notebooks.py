"""`gpuctl.resume()`, and the IPython extension that calls it before each cell.

An idle job may be suspended while its CPU side runs on. Its next CUDA call would then block with no word of why.
"""

import sys
import time
from contextlib import suppress
from typing import Any

from gpuctl.client import connection
from gpuctl.client.daemons import LocalBackend
from gpuctl.client.following import enclosing_job
from gpuctl.client.job_request import JobRef
from gpuctl.protocol.replies import Job
from gpuctl.protocol.units import printable
from gpuctl.protocol.wire import Refusal

POLL_SECONDS = 0.2
REPLY_SECONDS = 2.0  # the longest that a daemon which hangs delays a cell
AWAY_SECONDS = 10.0  # for a daemon that restarts during the wait
_BLOCKS = "while it is suspended, its CUDA calls block"

_troubles_told: set[str] = set()  # since the daemon last answered, so that not every cell repeats them


def resume() -> bool:
    """If the job that this process runs in is suspended, ask for its GPU, and wait until it runs again.

    It says on stderr why it waits. False if gpud could not tell whether the job runs. Outside a job it does nothing.
    """
    ref = enclosing_job()
    if ref is None:
        return True
    backend = LocalBackend(patience=0, timeout=REPLY_SECONDS)
    try:
        job = backend.resume(ref)["job"]
        _troubles_told.clear()
        if job["suspension"]:
            _await_running(backend, ref, job)
    except Refusal as refusal:
        if refusal.code == "protocol":
            return True  # a daemon that is too old for the verb suspends nothing
        if refusal.message not in _troubles_told:
            _troubles_told.add(refusal.message)
            _say(f"{refusal.message}; job {ref} may be suspended, and {_BLOCKS}")
        return False
    return True


def _await_running(backend: LocalBackend, ref: JobRef, job: Job) -> None:
    told, last_answer = None, time.monotonic()
    while suspension := job["suspension"]:
        status = f"job {ref} is {suspension['step']}" + (f": {job['reason']}" if job["reason"] else "")
        if status != told:
            _say(status)
            told = status
        time.sleep(POLL_SECONDS)
        # Between two looks, it may have been resumed and suspended as idle again. A person's `suspend` stands.
        must_ask_again = not suspension["wanted"] and suspension["cause"] != "request"
        try:
            job = backend.resume(ref)["job"] if must_ask_again else backend.job(ref)
            last_answer = time.monotonic()
        except Refusal as refusal:
            # A denial counts too: a socket that systemd has just made has yet to get its group.
            is_away = isinstance(refusal, connection.Away) or refusal.code == "denied"
            if not is_away or time.monotonic() > last_answer + AWAY_SECONDS:
                raise
    _say(f"job {ref} runs again" if job["state"] == "running" else f"job {ref} is {job['state']}: {job['reason']}")


def _say(text: str) -> None:
    """Through `sys.stderr`, which a notebook shows below the cell."""
    if sys.stderr is not None:
        with suppress(OSError, ValueError):
            print(f"gpuctl: {printable(text)}", file=sys.stderr, flush=True)


def _before_cell(_info: object = None) -> None:
    try:
        resume()
    except KeyboardInterrupt:
        # IPython runs the cell whatever a hook raises, and would only add a traceback.
        _say(f"the cell runs without waiting for the job's GPU; {_BLOCKS}")


def load_ipython_extension(shell: Any) -> None:
    shell.events.register("pre_run_cell", _before_cell)


def unload_ipython_extension(shell: Any) -> None:
    shell.events.unregister("pre_run_cell", _before_cell)
