"""`cancel`. What a plain id does not need is imported later, to keep the start short."""

from __future__ import annotations

from gpuctl import terminal
from gpuctl.cli import ids
from gpuctl.protocol.units import count, printable
from gpuctl.protocol.wire import MAX_CANCELLED, Refusal
from gpuctl.remote import backends
from gpuctl.views import text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.client.backend import Backend
    from gpuctl.client.job_request import JobRef
    from gpuctl.protocol.replies import Job

_UNKEPT = ", but gpud cannot write its journal, and forgets this if it restarts before it can"


def cancel(
    words: list[str],
    *,
    mine: bool = False,
    user: str | None = None,
    queued: bool = False,
    name: str | None = None,
    dry_run: bool = False,
    force: bool = False,
    on: str | None = None,
) -> int:
    """Returns the exit status."""
    has_filter = queued or dry_run or name is not None
    if [bool(words), mine, user is not None].count(True) != 1 or (words and has_filter):
        hint = "give ids, or else --mine or --user, with any of --queued, --name and --dry-run"
        raise Refusal("cannot tell which jobs to cancel", hint, "usage")
    if not words:
        ids.for_each(
            backends.find(on).members(),
            lambda backend: _all_of(backend, user, queued=queued, name=name, dry_run=dry_run, force=force),
        )
        return 0
    jobs, bookings = ids.jobs_and_bookings(words, on)
    if force and not jobs:
        hint = "leave it out; giving back a booking ends no job"
        raise Refusal("cannot use --force with a booking: it is for jobs", hint, "usage")
    has_succeeded = _by_id(jobs, force)
    if bookings and not _give_back(bookings):
        has_succeeded = False
    return 0 if has_succeeded else 1


def _by_id(refs: list[JobRef], force: bool) -> bool:
    """True if every job was cancelled, or had ended already."""
    failed = False
    for ref in refs:
        try:
            job = ids.backend_of(ref).cancel(ref, force=force)
        except Refusal as refusal:
            ids.complain_or_raise(refusal, ref.target)
            failed = True
            continue
        id = job["ref"]
        if not job["was_live"]:
            terminal.say(f"job {id} had already ended ({job['state']})")
        elif job["kind"] in ("request", "adopt") and job["state"] == "ending":
            terminal.say(f"job {id} is a script's lease, and lasts until the script ends or releases it")
            terminal.say(f"its owner can run `gpuctl release --job {id}`, an admin `gpuctl cancel --force {id}`")
        elif not job["kept"]:
            terminal.say(f"job {id} is being ended{_UNKEPT}")
        _warn_of_unsaved(job.get("cannot_save", []), ref.target)
    return not failed


def _warn_of_unsaved(refs: list[str], target: str | None) -> None:
    names = [f"{target}:{ref}" if target else ref for ref in refs]
    if len(names) == 1:
        terminal.say(f"job {names[0]} is suspended, so it has no chance to save its work")
    elif names:
        terminal.say(f"jobs {', '.join(names)} are suspended, so they have no chance to save their work")


def _give_back(refs: list[ids.BookingRef]) -> bool:
    """True if every booking was given back, or was over already."""
    from gpuctl.cli import booking
    from gpuctl.views import bookings as bookings_view

    failed = False
    for ref in refs:
        try:
            before, _ = booking.fetch(ref)
            backends.find(ref.target).cancel_reservation(ref.number)
        except Refusal as refusal:
            ids.complain_or_raise(refusal, ref.target)
            failed = True
            continue
        terminal.say(bookings_view.cancellation(before))
    return not failed


def _is_chosen(job: Job, queued: bool, name: str | None) -> bool:
    from gpuctl.client import history

    if job["sweep"]:
        return False  # its sweep stands for it
    waits = job["tasks"]["waiting"] if job["tasks"] else job["started"] is None
    if queued and not waits:
        return False
    return history.is_named(job, name)


def _all_of(backend: Backend, user: str | None, *, queued: bool, name: str | None, dry_run: bool, force: bool) -> None:
    """The caller's jobs, unless a `user` is named."""
    jobs = [job for job in backend.listing(mine=user is None, user=user)["jobs"] if _is_chosen(job, queued, name)]
    # The last in line go first, so that no job starts on the GPUs of one that has just been cancelled.
    jobs.sort(key=lambda job: (bool(job["started"]), -job["id"]))
    there = f" on {backend.target}" if backend.target else ""
    if dry_run:
        lines = (f"{text.ref(job)}  {text.state(job)}  {text.title(job)}" for job in reversed(jobs))
        terminal.emit("".join(printable(line) + "\n" for line in lines))
        terminal.say(f"would cancel {count(len(jobs), 'job')}{there}")
        return
    done, kept = 0, True
    unsaved: list[str] = []
    for at in range(0, len(jobs), MAX_CANCELLED):
        batch = [job["id"] for job in jobs[at : at + MAX_CANCELLED]]
        reply = backend.cancel_mine(batch, queued=queued, force=force, of_anyone=user is not None)
        done, kept = done + len(reply["jobs"]), reply["kept"]
        unsaved += reply.get("cannot_save", [])
    terminal.say(f"cancelled {count(done, 'job')}{there}" + ("" if kept else _UNKEPT))
    _warn_of_unsaved(unsaved, backend.target)
