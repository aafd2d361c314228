"""`show` of a job."""

import os

from gpuctl import terminal
from gpuctl.cli import ids
from gpuctl.client import connection, history
from gpuctl.client.backend import Backend
from gpuctl.client.batch import filling, tasklines
from gpuctl.client.job_request import JobRef
from gpuctl.client.triage.diagnosis import Diagnosis, diagnose
from gpuctl.protocol import smallpack, templates
from gpuctl.protocol.replies import Job
from gpuctl.protocol.units import readable
from gpuctl.protocol.wire import Refusal
from gpuctl.views import failures as failures_view
from gpuctl.views import job as job_view
from gpuctl.views.text import as_json, command_line, is_on_slurm, public


def job(ref: JobRef, json: bool) -> str:
    backend = ids.backend_of(ref)
    reply = backend.show(ref)
    found = _diagnosis(backend, reply["job"])
    if json:
        return as_json(public(reply["job"]) | ({"failures": failures_view.as_json(found)} if found else {}))
    lines = failures_view.render(reply["job"], found, terminal.width(1) or 80) if found else None
    return job_view.render(reply["job"], reply["now"], lines)


def _diagnosis(backend: Backend, job: Job) -> Diagnosis | None:
    if not history.has_failed(job) or job["kind"] != "submit" or is_on_slurm(job):
        return None
    try:
        return diagnose(backend, job)
    except Refusal as refusal:  # the job itself can still be shown
        if refusal.code != "protocol" or isinstance(refusal, connection.Away):
            terminal.say(refusal.message)
        return None


def environment(ref: JobRef, json: bool) -> bytes | str:
    """As lines that a shell can read. The job's own variables are added only as it starts."""
    stored = ids.backend_of(ref).payload(ref)
    variables = smallpack.unpackb(stored["payload"])["environment"]
    variables |= {templates.variable(name): value for name, value in stored["params"].items()}
    if json:
        return as_json({"env": {readable(name): readable(value) for name, value in sorted(variables.items())}})
    return b"".join(name + b"=" + _quoted([value]) + b"\n" for name, value in sorted(variables.items()))


def command(ref: JobRef, json: bool) -> bytes | str:
    argv = _whole_command(ids.backend_of(ref), ref)
    return as_json({"command": list(map(readable, argv))}) if json else _quoted(argv) + b"\n"


def _whole_command(backend: Backend, ref: JobRef) -> list[bytes]:
    """The daemon's copy may be cut short, and lacks the lines of a --file. Only its owner gets the rest."""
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
