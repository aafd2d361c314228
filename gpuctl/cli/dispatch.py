"""Carries out a verb of the options table, whichever parser read it. Each verb imports only what it needs."""

from __future__ import annotations

import os
import time

from gpuctl import terminal
from gpuctl.client import options
from gpuctl.protocol.units import commas

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from gpuctl.client.job_request import JobRequest


def dispatch(verb: str, given: options.Given, words: list[str]) -> NoReturn:
    status = 0
    if verb == "show":
        from gpuctl.cli import showing

        showing.show(words[0], **options.read_values(verb, given))
    elif verb == "logs":
        from gpuctl.cli import following

        following.logs_of(words[0], **options.read_values(verb, given))
    elif verb == "wait":
        from gpuctl.cli import following

        status = following.wait(words, **options.read_values(verb, given))
    elif verb == "cancel":
        from gpuctl.cli import cancelling

        status = cancelling.cancel(words, **options.read_values(verb, given))
    elif verb == "ls":
        from gpuctl.cli import ls

        ls.ls(**options.read_values(verb, given))
    elif verb == "release":
        from gpuctl.cli import leasing

        leasing.release(words, **options.read_values(verb, given))
    elif verb == "request":
        from gpuctl.cli import leasing

        leasing.request(options.read_job(verb, given, words))
    elif verb == "submit":
        _submit(options.read_job(verb, given, words))
    else:
        _run(verb, options.read_job(verb, given, words))
    os._exit(status)  # Python's orderly shutdown would take a tenth of the whole run


def _submit(request: JobRequest) -> None:
    from gpuctl.client.commands import cautions
    from gpuctl.remote import backends

    for note in cautions.of_input(request):
        terminal.show_note(note)
    request = backends.with_script(request, terminal.show_note)
    refs = []
    if request.dry_run and request.on:
        terminal.emit(os.fsencode(backends.find(request.on).dry_run(request, terminal.show_note)))
    else:
        refs = backends.submit(request, terminal.show_note)
        if not request.json:
            terminal.emit(commas(refs) + "\n")
    if request.begin is not None:
        from gpuctl.views.text import with_zone

        terminal.say(f"it will not start before {with_zone(request.begin, time.time())}")
    if request.wait or request.json:
        from gpuctl.cli import following

        os._exit(following.of_new(refs, wait=request.wait, json=request.json))


def _run(verb: str, request: JobRequest) -> None:
    from gpuctl.runner import front

    if request.on is None:
        front.run(verb, request)
    from gpuctl.cli.remote import slurm_run, ssh_run
    from gpuctl.client import asking
    from gpuctl.remote import backends
    from gpuctl.remote.slurm.backend import SlurmBackend

    asking.require_command(verb, request)
    backend = backends.find(request.on)
    if isinstance(backend, SlurmBackend):
        slurm_run.run(backend.cluster, verb, request)
    else:
        ssh_run.run(backend, verb, request)
