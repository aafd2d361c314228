"""`show`. What only some jobs need is imported when one does, to keep the start short."""

from __future__ import annotations

import os

from gpuctl import terminal
from gpuctl.cli import ids
from gpuctl.client import connection
from gpuctl.client.following import has_failed
from gpuctl.protocol import smallpack, templates
from gpuctl.protocol.units import readable
from gpuctl.protocol.wire import Refusal
from gpuctl.views import job as job_view
from gpuctl.views.text import as_json, command_line, is_on_slurm, public

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.client.backend import Backend
    from gpuctl.client.job_request import JobRef
    from gpuctl.client.triage.diagnosis import Diagnosis
    from gpuctl.protocol.replies import Job


def show(id: str, *, json: bool = False, env: bool = False, command: bool = False, on: str | None = None) -> None:
    if env and command:
        raise Refusal("cannot print both its variables and its command", "give --env or --command", "usage")
    if env or command:
        ref = ids.one_ref(id, on)
        terminal.emit(_environment(ref, json) if env else _command(ref, json))
        return
    jobs, bookings = ids.jobs_and_bookings([id], on)
    texts = [_job(ref, json) for ref in jobs]
    if bookings:
        from gpuctl.cli import booking

        texts += [booking.show(each, json) for each in bookings]
    terminal.emit(("" if json else "\n").join(texts))


def _job(ref: JobRef, json: bool) -> str:
    backend = ids.backend_of(ref)
    reply = backend.show(ref)
    job, found = reply["job"], _diagnosis(backend, reply["job"])
    if found is None:
        return as_json(public(job)) if json else job_view.render(job, reply["now"])
    from gpuctl.views import failures as failures_view

    if json:
        return as_json(public(job) | {"failures": failures_view.as_json(found)})
    return job_view.render(job, reply["now"], failures_view.render(job, found, terminal.width(1) or 80))


def _diagnosis(backend: Backend, job: Job) -> Diagnosis | None:
    if not has_failed(job) or job["kind"] != "submit" or is_on_slurm(job):
        return None
    from gpuctl.client.triage.diagnosis import diagnose

    try:
        return diagnose(backend, job)
    except Refusal as refusal:  # the job itself can still be shown
        if refusal.code != "protocol" or isinstance(refusal, connection.Away):
            terminal.say(refusal.message)
        return None


def _environment(ref: JobRef, json: bool) -> bytes | str:
    """As lines that a shell can read. The job's own variables are added only as it starts."""
    stored = ids.backend_of(ref).payload(ref)
    variables = smallpack.unpackb(stored["payload"])["environment"]
    variables |= {templates.variable(name): value for name, value in stored["params"].items()}
    if json:
        return as_json({"env": {readable(name): readable(value) for name, value in sorted(variables.items())}})
    return b"".join(name + b"=" + _quoted([value]) + b"\n" for name, value in sorted(variables.items()))


def _command(ref: JobRef, json: bool) -> bytes | str:
    argv = _whole_command(ids.backend_of(ref), ref)
    return as_json({"command": list(map(readable, argv))}) if json else _quoted(argv) + b"\n"


def _whole_command(backend: Backend, ref: JobRef) -> list[bytes]:
    """The daemon's copy may be cut short, and lacks the lines of a --file. Only its owner gets the rest."""
    from gpuctl.client.batch import filling, tasklines

    job = backend.job(ref)
    if job["kind"] != "submit" or not job["access"] or is_on_slurm(job):
        return list(map(os.fsencode, job["command"]))
    try:
        stored = backend.payload(ref)
    except Refusal as refusal:
        terminal.say(f"this may be cut short, since gpuctl {refusal.message}")
        return list(map(os.fsencode, job["command"]))
    payload, values = smallpack.unpackb(stored["payload"]), templates.of_task(job["task"], stored["params"])
    if "lines" in payload and job["task"] is not None:
        return [payload["shell"], b"-c", templates.fill(tasklines.unpack(payload["lines"], job["task"])[0], values)]
    return filling.fill_command(payload.get("command") or stored["command"], values)


def _quoted(words: list[bytes]) -> bytes:
    return os.fsencode(command_line(list(map(os.fsdecode, words))))
