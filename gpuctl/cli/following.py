"""`logs`, `attach`, `wait` and `events`: the verbs that follow what happens."""

from __future__ import annotations

import os
import time

from gpuctl import terminal
from gpuctl.cli import ids
from gpuctl.client import connection, logfile
from gpuctl.client.following import exit_status, log_path, log_paths, look_again
from gpuctl.client.job_request import JobRef
from gpuctl.protocol import templates
from gpuctl.protocol.units import commas, count, printable
from gpuctl.protocol.wire import Refusal
from gpuctl.views import events as events_view
from gpuctl.views import text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.client.backend import Backend
    from gpuctl.protocol.replies import Job, Tasks

LOG_SECONDS, PROGRESS_SECONDS = 0.2, 1.0


def logs_of(
    id: str, *, follow: bool = False, tail: int | None = None, failed: bool = False, on: str | None = None
) -> None:
    if failed and follow:
        raise Refusal("cannot follow what has failed already", "leave out --follow or --failed", "usage")
    for ref in ids.refs([id], on):
        if failed:
            _logs_of_failures(ids.backend_of(ref), ref, tail)
        else:
            logs(ids.backend_of(ref), ref, follow, tail)


def logs(backend: Backend, ref: JobRef, follow: bool, tail: int | None) -> None:
    job = backend.job(ref)
    path = log_path(job)
    if job["tasks"] and templates.names_in(path):  # then each task has a log of its own
        _print_logs_of_tasks(backend, job["id"], job["tasks"], follow, tail)
    elif not _print_log(backend, ref, job, follow, tail):
        job = backend.job(ref)
        yet = "" if job["ended"] else " yet"
        terminal.say(f"job {text.ref(job)} has no log{yet}: {job['reason'] or job['state']}")


def _logs_of_failures(backend: Backend, ref: JobRef, tail: int | None) -> None:
    """Of each task that has failed and has not been mended: the log of its last run."""
    from gpuctl.client.triage import failures  # only now, to keep the start short

    job = backend.job(ref)
    path = log_path(job)
    runs = [run for run in failures.of(backend, job).runs if run["state"] != "cancelled"]
    if not runs:
        terminal.say(f"job {text.ref(job)} has no failure that is still to be mended")
    elif job["tasks"] and not templates.names_in(path):
        terminal.say("all of its tasks write to this one log")
        _print_log(backend, ref, job, False, tail)
    else:
        for run in runs:
            terminal.emit(printable(f"==> {text.ref_with_params(run)}: {run['reason']} <==") + "\n")
            _print_log(backend, JobRef.of(run), run, False, tail)


def _print_logs_of_tasks(backend: Backend, sweep: int, tasks: Tasks, follow: bool, tail: int | None) -> None:
    for number in (number for first, last, step in tasks["spans"] for number in range(first, last + 1, step)):
        ref = JobRef(sweep, number, backend.target)
        task = backend.job(ref)
        has_own_id = task["id"] != sweep or text.is_on_slurm(task)
        will_follow = follow and not task["ended"]
        if not has_own_id and not will_follow:
            return  # tasks get their ids in order, so no later one has started
        if task["started"] or task["attempt"] > 1 or will_follow:
            terminal.emit(printable(f"==> {text.ref_with_params(task)} <==") + "\n")
            _print_log(backend, ref, task, follow, tail)
        elif task["state"] == "failed":
            terminal.say(f"task {text.ref(task)} has no log: {task['reason']}")


def _print_log(backend: Backend, ref: JobRef, job: Job, follow: bool, tail: int | None) -> bool:
    """False if there was no such file."""
    followers = [logfile.Follower(backend, path, tail) for path in log_paths(job)]

    def print_news() -> None:
        for follower in followers:
            for data in follower.new_data():
                terminal.emit(data)

    print_news()
    is_behind = False
    while follow and (job["ended"] is None or is_behind):
        job = look_again(backend, ref, job, LOG_SECONDS)
        try:
            print_news()
            is_behind = False
        except connection.Away:
            is_behind = True
    return any(follower.found for follower in followers)


def has_terminal(job: Job) -> bool:
    """Whether `attach` has a terminal to show. It follows the log of any other job."""
    log_path(job, "attach to")
    if job["ended"] or not (job["access"] and job["access"]["terminal"]):
        return False
    if job["tasks"]:
        name = text.ref(job)
        raise Refusal(f"cannot attach to job {name}: it is a sweep", f"name one task, as in {name}.0")
    return True


def attach(backend: Backend, ref: JobRef, job: Job) -> None:
    """Become a tmux that shows the terminal of a job on this machine."""
    import shutil  # only now, to keep the start short

    tmux = shutil.which("tmux")
    if not (os.isatty(0) and tmux):
        raise Refusal("cannot attach without a terminal and tmux", f"use `gpuctl logs -f {text.ref(job)}`")
    line = terminal.StatusLine()
    while not (job["started"] or job["ended"]):
        line.show(_status(job))
        job = look_again(backend, ref, job, LOG_SECONDS)
    line.clear()
    if job["ended"]:
        logs(backend, ref, follow=False, tail=None)
        return
    assert job["access"]
    terminal.say("Ctrl-B then D detaches, and leaves the job running")
    environment = {name: value for name, value in os.environ.items() if name not in ("TMUX", "TMUX_TMPDIR")}
    os.execve(tmux, ["tmux", "-L", str(job["access"]["terminal"]), "attach-session"], environment)


def _status(job: Job) -> str:
    detail = job["reason"]
    if job["tasks"] and job["started"]:
        detail = text.progress(job["tasks"]) + (f"; {detail}" if job["state"] == "held" else "")
    return f"job {text.ref(job)} is {text.state(job, with_progress=False)}" + (f": {detail}" if detail else "")


def of_new(refs: list[JobRef], *, wait: bool, json: bool) -> int:
    """The --wait and the --json of a verb that has queued these jobs. Returns the exit status."""
    try:
        if wait:
            return wait_for(refs, json=json)
        if json:
            print_as_json(refs)
    except Refusal as refusal:
        message = f"job {commas(refs)} is queued, but gpuctl {refusal.message}"
        raise Refusal(message, f"do not submit it again; {refusal.hint}", refusal.code) from None
    return 0


def print_as_json(refs: list[JobRef]) -> None:
    terminal.emit("".join([text.as_json(text.public(ids.job(ref))) for ref in refs]))


def wait(words: list[str], *, timeout: float | None = None, json: bool = False, on: str | None = None) -> int:
    return wait_for(ids.refs(words, on), timeout=timeout, json=json)


def wait_for(refs: list[JobRef], *, timeout: float | None = None, json: bool = False) -> int:
    """Returns the exit status of the first job that did not succeed."""
    deadline = float("inf") if timeout is None else time.monotonic() + timeout
    ended = []
    jobs = list(map(ids.job, refs))  # a mistyped id should not show only after hours
    line, first_failure = terminal.StatusLine(), 0
    for number, (ref, job) in enumerate(zip(refs, jobs, strict=True)):
        backend = ids.backend_of(ref)
        others = f" ({number} of {count(len(refs), 'job')} ended)" if len(refs) > 1 else ""
        if number and job["ended"] is None:
            job = look_again(backend, ref, job, 0)  # it may have ended during the wait for the others
        while job["ended"] is None:
            left = deadline - time.monotonic()
            if left <= 0:
                line.clear()
                hint = "it goes on; wait again, or end it with `gpuctl cancel`"
                raise Refusal(f"cannot wait any longer: {_status(job)}", hint, "max-wait")
            line.show(_status(job) + others)
            job = look_again(backend, ref, job, min(left, PROGRESS_SECONDS))
        line.clear()
        ended.append(job)
        if status := exit_status(job):
            terminal.say(f"job {text.ref(job)} did not succeed: {job['reason']}")
            if job["tasks"] and job["tasks"]["failed"]:
                terminal.write(f"hint: `gpuctl show {text.ref(job)}` groups its failures by cause\n")
        first_failure = first_failure or status
    if json:
        terminal.emit("".join(text.as_json(text.public(job)) for job in ended))
    return first_failure


def events(
    backend: Backend, *, user: str | None, since: float | None, tail: int | None, follow: bool, json: bool
) -> None:
    """With `follow`, it goes on after a restart from the last event that it printed."""
    page = backend.events(user=user, since=since, tail=tail)
    while True:
        terminal.emit("".join(map(text.as_json if json else events_view.line, page["events"])))
        if not (page["more"] or follow):
            return
        try:
            page = backend.events(user=user, since=since, after=page["after"], wait=follow)
        except connection.Away:
            if not follow or backend.is_gone_for_good():
                raise
            page["events"] = []
            time.sleep(0.5)
