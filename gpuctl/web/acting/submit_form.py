"""The page's form for new jobs. Each line becomes a job, unless the lines are to be one sweep."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gpuctl.client import linux, options, programs
from gpuctl.client.batch import submitting, taskfile
from gpuctl.client.job_request import JobRef, JobRequest
from gpuctl.client.notes import Note, warning
from gpuctl.protocol.replies import Message
from gpuctl.protocol.units import shorten
from gpuctl.protocol.wire import Refusal
from gpuctl.remote import backends
from gpuctl.web import inputs, shapes
from gpuctl.web.acting import checking, folders
from gpuctl.web.hosts import Hosts

MAX_JOBS = 100
_NOT_OFFERED = ("file", "params", "script", "chdir", "tty", "on", "nodes", "slurm_arg", "dry_run", "wait", "json")
_OFFERED = [option for option in options.OPTIONS["submit"] if option.name not in _NOT_OFFERED]
# Words with nothing in them for a shell to expand. {name} is a placeholder.
_PLAIN = re.compile(r"""(?:[\w@%+=:,./ -]|\{\w+(?:\.\w+)*\}|'[^']*'|"[^"$`\\]*")+""", re.ASCII)
# By a refusal's kind, for those whose usual hint suits only a terminal.
_HINTS = {"quoted-command": "leave out the quotes", "output-not-a-file": "name a file"}
_REMOTE_SHELL = b"/bin/bash"  # this machine's $SHELL may be missing there


@dataclass(frozen=True)
class Form:
    commands: str
    folder: str
    python: str
    host: str  # of a pool. Empty for any
    as_sweep: bool
    options: Message
    is_sure: bool  # the user has seen the doubts, and submits it anyway

    @staticmethod
    def read(body: Message) -> "Form":
        commands, folder, python, host = (
            inputs.field(body, name, str) for name in ("commands", "folder", "python", "host")
        )
        as_sweep, given = inputs.field(body, "as_sweep", bool), inputs.field(body, "options", dict)
        return Form(
            commands, folder.strip(), python.strip(), host, as_sweep, given, inputs.field(body, "is_sure", bool)
        )


def _is_builtin(word: str, environment: dict[bytes, bytes]) -> bool:
    """For a word that names no program. Each shell has its own builtins and keywords, so the shell is asked."""
    if not re.fullmatch(r"\w+|[.:]", word):
        return False
    argv = [programs.user_shell(environment), b"-c", b"type " + word.encode()]
    result = subprocess.run(argv, stdin=subprocess.DEVNULL, env=environment, capture_output=True, check=False)
    return result.returncode == 0


def _needs_shell(line: str, request: JobRequest) -> bool:
    if not _PLAIN.fullmatch(line):
        return True
    program = shlex.split(line)[0]
    try:
        programs.locate(os.fsencode(program), request.environment, os.fsencode(request.chdir or "."))
    except Refusal:
        return "=" in program or _is_builtin(program, request.environment)
    return False


def _job(line: bytes, shared: JobRequest, shell: bytes) -> JobRequest:
    """A plain command is run as it is, so that `ls` shows it well and a misspelt one is refused at once."""
    request, text = shared.copy(), os.fsdecode(line)
    if _needs_shell(text, shared):
        request.command = [shell, b"-c", line]
    else:
        request.command = list(map(os.fsencode, shlex.split(text)))
    return request


def _shared_request(form: Form, is_remote: bool) -> JobRequest:
    """What all the lines have in common."""
    request = JobRequest([], linux.original_environment(), inputs.option_values(_OFFERED, form.options))
    request.from_shell = False
    if is_remote:
        if form.python:
            hint = "begin the command with its python, or give the target a preamble"
            raise Refusal("cannot choose a Python environment on another host", hint, "usage")
        request.chdir = form.folder or None
        return request
    request.chdir = folders.absolute(form.folder)
    request.output = request.output and os.path.expanduser(request.output)  # no shell has seen it
    if form.python:
        request.environment = folders.activated(request.environment, form.python, request.chdir)
    return request


@dataclass(frozen=True)
class _Batch:
    shared: JobRequest
    by_line: dict[int, JobRequest]  # the first lines as jobs, by their numbers
    requests: list[JobRequest]  # what is to be submitted: those jobs, or one sweep
    notes: list[Note]  # about what one line does to the others


def _batch(form: Form, is_remote: bool) -> _Batch:
    if not re.search(r"^\s*[^#\s]", form.commands, re.MULTILINE):
        raise Refusal("cannot submit nothing", "type a command, or several with one on each line", "usage")
    shared, text = _shared_request(form, is_remote), form.commands.encode()
    shell = programs.user_shell(shared.environment)
    notes: list[Note] = []
    taskfile.pack(None, text, shell, None, notes.append)  # for its checks
    lines = taskfile.numbered_commands(None, text)
    if len(lines) > MAX_JOBS and not form.as_sweep:
        raise Refusal(f"cannot submit over {MAX_JOBS} jobs at once", "choose “As one sweep”", "usage")
    by_line = {number: _job(line, shared, _REMOTE_SHELL if is_remote else shell) for number, line in lines[:MAX_JOBS]}
    if not form.as_sweep:
        return _Batch(shared, by_line, list(by_line.values()), notes if len(lines) > 1 else [])
    sweep = shared.copy()
    sweep.file, sweep.form_lines = "-", text
    sweep.name = shared.name or shorten(os.fsdecode(lines[0][1]), 60) + (" and more" if lines[1:] else "")
    return _Batch(shared, by_line, [sweep], [])


@contextmanager
def _worded_for_the_form() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refusal(f"cannot submit it: {error}", "check SHELL", "usage") from None
    except Refusal as refusal:
        refusal.hint = _HINTS.get(refusal.kind or "", refusal.hint)
        raise


def preview(form: Form, hosts: Hosts) -> Message:
    """How many jobs the form would queue, and how many tasks each would have."""
    with _worded_for_the_form():
        requests = _batch(form, hosts.backend.target is not None).requests
        _, spans = submitting.tasks(requests[0], lambda note: None)
    tasks = spans and sum(len(range(first, last + 1, step or 1)) for first, last, step in spans)
    return {"jobs": len(requests), "tasks": tasks}


def _doubts(batch: _Batch, is_remote: bool) -> list[Note]:
    """It refuses what is sure to fail, so that a mistake in a later line is found before the first is queued."""
    if batch.requests[0].file:
        notes = checking.doubts_of_request(batch.requests[0], is_remote)
        return notes + checking.doubts_of_lines(batch.by_line, is_remote, is_one_sweep=True)
    # The other fields are first tried with a harmless command, so that a mistake in them is blamed on no line.
    harmless = batch.shared.copy()
    harmless.command = [b"/bin/sh", b"-c", b"true"]
    checking.doubts_of_request(harmless, is_remote)
    notes = batch.notes + checking.doubts_of_grid(batch.shared.param)
    return notes + checking.doubts_of_lines(batch.by_line, is_remote, is_one_sweep=False)


def submit(form: Form, hosts: Hosts) -> Message:
    """Returns the new jobs. If there are doubts that the user has not seen, it returns those and queues nothing."""
    backend = hosts.named(form.host).backend if form.host else hosts.backend
    is_remote = backend.target is not None
    refs: list[JobRef] = []
    notes: list[Note] = []
    with _worded_for_the_form():
        batch = _batch(form, is_remote)
        doubts, requests = _doubts(batch, is_remote), batch.requests
        if doubts and not form.is_sure:
            return shapes.doubted(doubts)
        after = backends.resolved(requests[0].after, backend.target)  # once, or `last` would be the line before
        for done, request in enumerate(requests):
            request.after = after
            try:
                refs += backend.submit(request, notes.append)
            except Refusal as refusal:
                if not done:
                    raise
                what = f"only the first {done} of {len(requests)} commands are queued: {refusal.message}"
                notes.append(warning(what, refusal.hint))
                break
    return shapes.queued(refs, checking.without_doubts(notes, doubts))
