"""Finds the backend that a target's name stands for.

Every verb passes through here, so the code for targets is imported only when one is named.
"""

from __future__ import annotations

import os

from gpuctl.client import options
from gpuctl.client.daemons import LocalBackend
from gpuctl.client.job_request import LAST, JobRef
from gpuctl.protocol.wire import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from gpuctl.client.backend import Backend
    from gpuctl.client.job_request import JobRequest
    from gpuctl.client.notes import OnNote
    from gpuctl.remote.targets import Target

_made: dict[Target, Backend] = {}  # each keeps its connection for as long as the process lives
os.register_at_fork(after_in_child=_made.clear)  # two processes cannot share one connection


def find(on: str | None) -> Backend:
    """The backend for the text of an --on, or this machine's for None. It connects when it is first used."""
    if on is None:
        return LocalBackend()
    from gpuctl.remote import targets

    return _backend_for(targets.find(options.target(on)))


def resolved(refs: Sequence[JobRef], on: str | None = None) -> list[JobRef]:
    """With a job's id for each `last`. That is looked up on its own target, or else on `on`."""
    return [_newest(ref, on) if ref.job == LAST else ref for ref in refs]


def _newest(ref: JobRef, on: str | None) -> JobRef:
    backend = find(ref.target or on)
    id = backend.newest()
    if id is None:
        raise Refusal("cannot find your last job: you have had none", "see other jobs with `gpuctl ls`", "unknown")
    return JobRef(id, ref.task, backend.target)


def with_script(request: JobRequest, on_note: OnNote) -> JobRequest:
    """The request with the options that its --script gives. They may name the target."""
    if not request.script or request.script_content:
        return request
    from gpuctl.client.scripts import translation

    _refuse_script_on_slurm(request.on)
    request = translation.translate(request, on_note)
    _refuse_script_on_slurm(request.on)
    return request


def _refuse_script_on_slurm(on: str | None) -> None:
    if on is None:
        return
    from gpuctl.remote import targets

    target = targets.find(options.target(on))
    if target.slurm:
        hint = f"use `ssh {target.host} sbatch < FILE`" if target.host else "use `sbatch FILE`"
        raise Refusal("cannot use --script on Slurm: sbatch obeys all of a script's lines itself", hint, "usage")


def submit(request: JobRequest, on_note: OnNote) -> list[JobRef]:
    """Queue a job wherever it is to go."""
    request = with_script(request, on_note)
    request.after, request.after_any = resolved(request.after, request.on), resolved(request.after_any, request.on)
    return find(request.on).submit(request, on_note)


def import_everything() -> None:
    """Load the code for scripts and targets now. A process that lives long must: an upgrade may replace the files."""
    import gpuctl.client.scripts.translation
    import gpuctl.remote.pool
    import gpuctl.remote.slurm.backend  # noqa: F401


def _backend_for(target: Target) -> Backend:
    from gpuctl.remote import targets
    from gpuctl.remote.pool import PoolBackend
    from gpuctl.remote.slurm.backend import SlurmBackend
    from gpuctl.remote.ssh.backend import SshBackend

    if target in _made:
        return _made[target]
    backend: Backend
    if target.slurm:
        backend = SlurmBackend(target)
    elif target.hosts:
        members = map(_backend_for, targets.members(target))
        backend = PoolBackend(target.name, [member for member in members if isinstance(member, SshBackend)])
    else:
        backend = SshBackend(target)
    return _made.setdefault(target, backend)  # of two threads that get here together, both use the first one's
