"""`suspend` and `resume`. Each returns its exit status."""

import time
from collections.abc import Callable

from gpuctl import terminal
from gpuctl.cli import ids
from gpuctl.client.following import enclosing_job, look_again
from gpuctl.client.job_request import JobRef
from gpuctl.client.notes import warning
from gpuctl.protocol.replies import Job, Moved
from gpuctl.protocol.wire import Refusal
from gpuctl.views import text

POLL_SECONDS = 0.2


def this_job(on: str | None) -> JobRef:
    ref = enclosing_job()
    if ref is None or on is not None:
        hint = "give its id, from `gpuctl ls`; only inside a job, and without --on, may it be left out"
        raise Refusal("cannot tell which job to resume", hint, "usage")
    return ref


def suspend(refs: list[JobRef], wait: bool) -> int:
    return _move(refs, lambda ref: ids.backend_of(ref).suspend(ref), _await_suspended if wait else _tell_suspending)


def resume(refs: list[JobRef], wait: bool) -> int:
    return _move(refs, lambda ref: ids.backend_of(ref).resume(ref), _await_running if wait else _tell_resuming)


def _move(refs: list[JobRef], ask: Callable[[JobRef], Moved], follow: Callable[[JobRef, Moved], None]) -> int:
    """Every job is asked before any is waited for. One refusal does not stop the rest."""
    status, accepted = 0, []
    for ref in refs:
        try:
            reply = ask(ref)
        except Refusal as refusal:
            ids.complain_or_raise(refusal, ref.target)
            status = max(status, 2 if refusal.code == "usage" else 1)
            continue
        for sentence in reply["warnings"]:
            terminal.show_note(warning(f"on {ref.target}: {sentence}" if ref.target else sentence))
        accepted.append((ref, reply))
    for ref, reply in accepted:
        try:
            follow(ref, reply)
        except Refusal as refusal:
            terminal.complain(refusal)
            status = max(status, 1)
    return status


def _tell_suspending(ref: JobRef, reply: Moved) -> None:
    if text.step(reply["job"]) == "suspended":
        terminal.say(f"job {ref} is suspended already; `gpuctl resume {ref}` lets it go on")
    else:
        terminal.say(f"job {ref} is being suspended; `gpuctl resume {ref}` lets it go on")


def _tell_resuming(ref: JobRef, reply: Moved) -> None:
    job = reply["job"]
    suspension = job.get("suspension")
    if suspension is None:
        terminal.say(f"job {ref} is not suspended")
    elif suspension["step"] == "resuming":
        terminal.say(f"job {ref} is resuming on GPU {suspension['gpu']}")
    else:
        terminal.say(f"job {ref} is in line to go on with GPU {suspension['gpu']}; `gpuctl show {ref}` follows it")


def _follow(ref: JobRef, job: Job, is_over: Callable[[Job], bool]) -> Job:
    """Show the job's state until the wait `is_over`, or the job has ended."""
    backend, line = ids.backend_of(ref), terminal.StatusLine()
    try:
        while job["ended"] is None and not is_over(job):
            # Only a line that is redrawn has the percentage: a log would get a line for each.
            state = text.state(job, with_progress=line.live)
            line.show(f"job {ref} is {state}" + (f": {job['reason']}" if job["reason"] else ""))
            time.sleep(POLL_SECONDS)
            job = look_again(backend, ref, job, 0)
    finally:
        line.clear()
    return job


def _ended(verb: str, ref: JobRef, job: Job) -> Refusal:
    what = "it has ended" if job["ended"] else "it is being ended"
    why = f"{what}: {job['reason']}" if job["reason"] else what
    return Refusal(f"cannot {verb} job {ref}: {why}", f"see its events with `gpuctl show {ref}`")


def _await_suspended(ref: JobRef, reply: Moved) -> None:
    times_before = len(reply["job"]["suspensions"])

    def was_suspended(job: Job) -> bool:
        """It may have been resumed again between two looks."""
        return text.step(job) == "suspended" or len(job["suspensions"]) > times_before

    job = _follow(ref, reply["job"], lambda job: was_suspended(job) or text.step(job) is None)
    if job["state"] != "running":
        raise _ended("suspend", ref, job)
    if not was_suspended(job):
        why = _why_it_failed(ref, reply["now"])
        raise Refusal(f"cannot suspend job {ref}: {why}", f"it runs on; see its events with `gpuctl show {ref}`")
    if text.step(job) == "suspended":
        terminal.say(f"job {ref} is suspended; `gpuctl resume {ref}` lets it go on")
    else:
        terminal.say(f"job {ref} was suspended, and has been resumed since")


def _why_it_failed(ref: JobRef, since: float) -> str:
    events = ids.backend_of(ref).show(ref)["job"]["events"]
    failures = [event["text"] for event in events if event["kind"] == "suspend-failed" and event["time"] >= since]
    return failures[-1].removeprefix("it could not be suspended: ") if failures else "it was called off"


def _await_running(ref: JobRef, reply: Moved) -> None:
    if text.step(reply["job"]) is None:
        _tell_resuming(ref, reply)
        return
    job = _follow(ref, reply["job"], lambda job: text.step(job) is None)
    if job["attempt"] != reply["job"]["attempt"] or job["state"] == "queued":
        what = f"cannot resume job {ref}: its saved state is lost, and it starts again from the beginning"
        raise Refusal(what, f"see why with `gpuctl show {ref}`")
    if job["state"] != "running":
        raise _ended("resume", ref, job)
    terminal.say(f"job {ref} runs again")
