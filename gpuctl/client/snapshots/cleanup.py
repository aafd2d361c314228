"""Removes the snapshots that no job can use any more. It never removes a file that a job wrote.

A home may be shared by several hosts and daemons, and a client can ask only its own. So each daemon has its own claim
on a snapshot, which only its clients give up. A snapshot goes when it has no claim left.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress

from gpuctl.client import connection
from gpuctl.client.notes import Note, OnNote
from gpuctl.client.snapshots import store
from gpuctl.client.snapshots.listing import shown
from gpuctl.protocol.wire import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.protocol.replies import Job, Message

DAY = 24 * 3600
KEPT_FOR = 8 * DAY  # the week in which `retry` is possible, and a day for clocks that differ
SECONDS = 0.2  # after which the rest is left to the next submit
_REMOVING, _LEFT_BY_JOBS = b"removing-", b"written-by-jobs-"


def clean(folder: bytes, on_note: OnNote) -> None:
    """`folder` is that of all snapshots."""
    cleaner = _Cleaner(on_note)
    for project in _entries(folder):
        # What fails is tried again at the next submit, which must not fail for it.
        with suppress(OSError, Refusal), store.locked(project, fcntl.LOCK_EX | fcntl.LOCK_NB) as has_lock:
            if has_lock:
                cleaner.clean(project)


def _entries(folder: bytes) -> list[bytes]:
    return [folder + b"/" + name for name in sorted(os.listdir(folder))]


def _age(path: bytes) -> float:
    return time.time() - os.lstat(path).st_mtime


def _remove_if_abandoned(unfinished: bytes) -> None:
    if _age(unfinished) < DAY:
        return  # a lock need not reach other hosts, where it may still be in the making
    if os.path.isdir(unfinished):
        shutil.rmtree(unfinished)
    else:
        os.remove(unfinished)


def _jobs(since: float) -> Iterator[Job]:
    """The caller's live jobs, and then all that ended since, so that none is missed as it ends.

    LocalBackend loads this package to submit, so it cannot be used here.
    """
    fields: Message = {"mine": True, "fresh": False}
    while True:
        page = connection.call("ls", fields, patience=0)
        yield from page["jobs"]
        if not page["more"]:
            break
        fields["after"] = page["after"]
    fields = {"since": since}
    while True:
        page = connection.call("history", fields, patience=0)
        yield from page["jobs"]
        if not page["more"]:
            break
        fields["before"] = page["jobs"][-1]["id"]


def _last_uses() -> dict[str, float]:
    """For the name of each snapshot of this daemon's jobs, the last moment at which a job had it."""
    now = time.time()
    uses: dict[str, float] = {}
    for job in _jobs(since=now - KEPT_FOR):
        if snapshot := job.get("snapshot"):  # only one's own jobs show it
            name = os.path.basename(snapshot)  # a home may be reached by more than one path
            uses[name] = max(uses.get(name, 0), job["ended"] or now)
    return uses


class _Cleaner:
    def __init__(self, on_note: OnNote) -> None:
        self._on_note = on_note
        self._claim = store.claim_of_this_daemon()[0]
        self._uses: dict[str, float] | None = None
        self._seconds_left = SECONDS

    def clean(self, project: bytes) -> None:
        for path in _entries(project):
            if self._seconds_left < 0:
                return
            name = os.path.basename(path)
            if name.startswith(store.UNFINISHED):
                _remove_if_abandoned(path)
            elif name.startswith(_REMOVING):
                self._remove(path)
            elif os.path.isdir(path + b"/claims") and not self._is_claimed(path):
                doomed = project + b"/" + _REMOVING + name
                os.rename(path, doomed)
                self._remove(doomed)

    def _is_claimed(self, snapshot: bytes) -> bool:
        claims = _entries(snapshot + b"/claims")
        if not claims:
            return _age(snapshot + b"/claims") < DAY  # its maker may be about to claim it
        for claim in claims:
            if _age(claim) > KEPT_FOR:
                self._review(snapshot, claim)
        return bool(os.listdir(snapshot + b"/claims"))

    def _review(self, snapshot: bytes, claim: bytes) -> None:
        if os.path.basename(claim) != self._claim:
            host, _, socket = os.fsdecode(store.read(claim)).partition("\n")
            if host == os.uname().nodename and connection.is_gone_for_good(socket):
                os.remove(claim)
            return
        if self._uses is None:
            self._uses = _last_uses()
        if used := self._uses.get(os.fsdecode(os.path.basename(snapshot))):
            os.utime(claim, (used, used))
        else:
            os.remove(claim)

    def _remove(self, snapshot: bytes) -> None:
        began = time.monotonic()
        for name in store.intact_files(snapshot)[0]:
            os.remove(snapshot + b"/" + name)
        for name in (b"bytecode", b"claims", b"python/__pycache__", b"python/_gpud_snapshot/__pycache__"):
            shutil.rmtree(snapshot + b"/" + name, ignore_errors=True)
        for name in (b"source", b"manifest"):
            with suppress(FileNotFoundError):
                os.remove(snapshot + b"/" + name)
        for folder, _, _ in os.walk(snapshot, topdown=False):
            with suppress(OSError):  # it is not empty
                os.rmdir(folder)
        if os.path.exists(snapshot):
            self._set_aside(snapshot)
        self._seconds_left -= time.monotonic() - began

    def _set_aside(self, snapshot: bytes) -> None:
        project, name = os.path.split(snapshot)
        kept = b"%s/%s%s-%d" % (project, _LEFT_BY_JOBS, name.removeprefix(_REMOVING), time.time())
        os.rename(snapshot, kept)
        self._on_note(Note(f"an old snapshot is removed; what its jobs wrote in it is kept in {shown(kept)}"))
