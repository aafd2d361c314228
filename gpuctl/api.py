"""The Python API. docs/python.md describes it.

Everything that it needs is imported with it, since an upgrade may replace the files under a program that runs for days.
"""

import ctypes
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from gpuctl import keywords, terminal
from gpuctl.client import connection, following, linux, options
from gpuctl.client.asking import Ask
from gpuctl.client.batch import submitting
from gpuctl.client.daemons import LocalBackend
from gpuctl.client.job_request import JobRef, JobRequest
from gpuctl.client.notes import warning
from gpuctl.client.variables import job_variables, share_defaults, thread_counts, without_job
from gpuctl.client.waiting import Ticket
from gpuctl.errors import CudaInitialised, Refused, UsageError, WaitTimeout, translated
from gpuctl.protocol import replies
from gpuctl.protocol.units import commas
from gpuctl.protocol.wire import Refusal
from gpuctl.remote import backends, parallel
from gpuctl.results import GpuInfo, JobInfo, Status, build

submitting.import_everything()
backends.import_everything()

Time = str | float | timedelta  # a number is seconds
Size = str | int  # a number is bytes
PathName = str | os.PathLike[str]

_CUDA_ERROR_NOT_INITIALIZED = 3
_leasing: dict[int, object] = {}  # by pid, so that a forked child starts with no entry of its own


@dataclass(frozen=True)
class Lease:
    job: int
    gpus: tuple[int, ...]
    uuids: tuple[str, ...]


@dataclass(frozen=True)
class Job:
    """Any job can be named by its id, and a task of a sweep by the sweep's id and its number.

    `on` is the host or the Slurm cluster that has it. A sweep that a pool has spread over several hosts has an id on
    each: this has the first, `parts` has all, and the methods act on all.
    """

    id: int
    task: int | None = None
    on: str | None = None
    _other_parts: tuple["Job", ...] = field(default=(), kw_only=True, repr=False)

    @property
    def parts(self) -> tuple["Job", ...]:
        return (Job(self.id, self.task, self.on), *self._other_parts)

    def __str__(self) -> str:
        return commas(JobRef(part.id, part.task, part.on) for part in self.parts)

    def info(self) -> JobInfo:
        with translated():
            return _summary([backends.find(ref.target).job(ref) for ref in _refs(self)])

    def wait(self, timeout: Time | None = None) -> JobInfo:
        """Return the job once it has ended, however it did. Restarts of the daemon are waited out."""
        with translated():
            limit = float("inf") if timeout in (None, float("inf")) else keywords.seconds(timeout)
            deadline = time.monotonic() + limit
            return _summary([_await_end(ref, deadline) for ref in _refs(self)])

    def cancel(self, *, force: bool = False) -> None:
        with translated():
            outcome = parallel.at_once(_refs(self), lambda ref: backends.find(ref.target).cancel(ref, force=force))
            outcome.require_all()

    def suspend(self) -> None:
        """Begin to move its GPU state to RAM. `info().suspended` is set once that is done."""
        self._move(lambda ref: backends.find(ref.target).suspend(ref))

    def resume(self) -> None:
        """Put it in line for its GPU. `info().suspended` is None once it runs again."""
        self._move(lambda ref: backends.find(ref.target).resume(ref))

    def _move(self, ask: Callable[[JobRef], replies.Moved]) -> None:
        with translated():
            for ref in _refs(self):
                for text in ask(ref)["warnings"]:
                    terminal.show_note(warning(text))


def _refs(job: Job) -> list[JobRef]:
    refs = []
    for part in job.parts:
        if isinstance(part.id, str):  # as `gpuctl submit` prints it
            refs += options.job_refs(str(part))
        else:
            task = None if part.task is None else keywords.count(part.task)
            refs.append(JobRef(keywords.whole(part.id), task, part.on))
    return backends.resolved(refs)


def _await_end(ref: JobRef, deadline: float) -> replies.Job:
    backend = backends.find(ref.target)
    job = backend.job(ref)
    while job["ended"] is None:
        left = deadline - time.monotonic()
        if left <= 0:
            raise WaitTimeout(f"job {ref} is still {job['state']}", "it goes on; wait again, or cancel it")
        job = following.look_again(backend, ref, job, min(left, connection.REPLY_SECONDS / 2))
    return job


def _summary(parts: list[replies.Job]) -> JobInfo:
    """The part that stands for the whole: the first that is live, or else the first that did not succeed."""
    live = [part for part in parts if part["ended"] is None]
    unsuccessful = [part for part in parts if part["state"] != "done"]
    return build(JobInfo, (live or unsuccessful or parts)[0])


def _with_refs(earlier: Any) -> list[object]:
    """`after` or `after_any`, with each Job replaced by its ids."""
    found: list[object] = []
    for item in keywords.as_list(earlier):
        if isinstance(item, Job):
            found += _refs(item)
        elif item not in (None, ""):
            found.append(item)
    return found


def _cuda_is_initialised() -> bool:
    """Only a driver library that is loaded already is asked, and asking does not initialise it."""
    for line in linux.read("/proc/self/maps").splitlines():
        path = line.split(maxsplit=5)[-1]
        if os.path.basename(path).startswith(b"libcuda.so"):
            try:
                cuda = ctypes.CDLL(os.fsdecode(path))
            except OSError:
                return True  # it has been replaced since it was loaded, and there is no telling
            return bool(cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)
    return False


@contextmanager
def _only_lease() -> Iterator[None]:
    """A process has one environment, and so one set of GPUs, whichever thread asks."""
    pid, claim = os.getpid(), object()
    if _leasing.setdefault(pid, claim) is not claim:
        raise Refused(
            "cannot lease GPUs: this process already has or awaits a lease, and all its threads see the same GPUs",
            "take one lease for all the GPUs, or give each trial a process of its own, as gpuctl.submit() does",
        )
    try:
        yield
    finally:
        del _leasing[pid]


@contextmanager
def lease(
    gpus: int | tuple[int, int] | None = None,
    *,
    gpu_ids: Sequence[int | str] | str | None = None,
    type: Sequence[str] | str | None = None,
    gpu_mem: Size | None = None,
    share: bool = False,
    max_util: int | None = None,
    window: Time | None = None,
    cpus: int | None = None,
    ram: Size | None = None,
    res: Mapping[str, int] | str | None = None,
    priority: int = 0,
    time: Time | None = None,
    max_wait: Time | None = None,
    name: str | None = None,
) -> Iterator[Lease]:
    """Wait for GPUs, and set this process's variables for them until the block ends.

    CUDA keeps its GPUs for as long as the process lives. If the block has initialised it, so does the lease.
    """
    given = dict(locals())
    if _cuda_is_initialised():
        raise CudaInitialised(
            "cannot lease GPUs: CUDA is already initialised in this process, and would not change to them",
            "take the lease before the first use of CUDA, even torch.cuda.is_available(), or use `gpuctl run`",
        )
    with _only_lease(), _leased(given) as held:
        yield held


@contextmanager
def _leased(given: dict[str, Any]) -> Iterator[Lease]:
    pid = os.getpid()
    with translated():
        request = JobRequest(list(map(os.fsencode, sys.orig_argv)), {}, keywords.read("request", given))
        ticket = Ticket(Ask("request", request, [pid]), terminal.StatusLine())
        try:
            grant = ticket.wait(lambda: ticket.take({}))
        except BaseException:
            ticket.abandon()  # this process may well live on
            raise
        finally:
            ticket.link.close()
    assert ticket.job
    outer = dict(os.environb)
    variables = job_variables(ticket.job, ticket.key, grant, outer) | thread_counts(request.cpus, without_job(outer))
    variables |= share_defaults(grant, outer)
    before = {key: os.environb.get(key) for key in variables}
    os.environb.update(variables)
    try:
        yield Lease(ticket.job, tuple(grant["gpus"]), tuple(grant["uuids"]))
    finally:
        if os.getpid() == pid and not _cuda_is_initialised():
            for key, value in before.items():
                if value is None:
                    os.environb.pop(key, None)
                else:
                    os.environb[key] = value
            try:
                LocalBackend().release(ticket.job)
            except Refusal as refusal:
                terminal.say(f"job {ticket.job} keeps its GPUs until this process ends: {refusal.message}")


def submit(
    argv: Sequence[PathName | bytes] = (),
    gpus: int | tuple[int, int] | None = None,
    *,
    gpu_ids: Sequence[int | str] | str | None = None,
    type: Sequence[str] | str | None = None,
    gpu_mem: Size | None = None,
    share: bool = False,
    max_util: int | None = None,
    window: Time | None = None,
    cpus: int | None = None,
    ram: Size | None = None,
    res: Mapping[str, int] | str | None = None,
    priority: int = 0,
    time: Time | None = None,
    preemptible: bool = False,
    suspendable: bool = False,
    idle: Time | None = None,
    signal: str | None = None,
    grace: Time | None = None,
    max_wait: Time | None = None,
    name: str | None = None,
    notify: Sequence[str] | str | None = None,
    mail: Sequence[str] | str | None = None,
    webhook: str | None = None,
    output: PathName | None = None,
    chdir: PathName | None = None,
    env: Mapping[str, str] | None = None,
    after: Sequence[Job | int] | Job | int | None = None,
    after_any: Sequence[Job | int] | Job | int | None = None,
    begin: str | datetime | None = None,
    array: range | str | None = None,
    script: PathName | None = None,
    param: Mapping[str, Iterable[object]] | Sequence[str] | str | None = None,
    params: PathName | None = None,
    max_failures: int | None = None,
    snapshot: bool = False,
    hold: bool = False,
    error: PathName | None = None,
    overwrite: bool = False,
    retries: int = 0,
    no_restart: bool = False,
    tty: bool = False,
    on: str | None = None,
    nodes: int | None = None,
    slurm_arg: Sequence[str] | str | None = None,
) -> Job:
    """Queue a command. It gets this process's folder and environment, with `env` added.

    With `script`, that batch script is copied and its directives are obeyed, and `argv` has its arguments.

    With `on`, it goes to that host, pool or Slurm cluster, and only what docs/remote.md lists goes with it.
    """
    given = dict(locals())
    if isinstance(argv, str | bytes) or not all(isinstance(word, str | bytes | os.PathLike) for word in argv):
        raise UsageError("cannot submit it: argv must be a list of strings", 'write it as ["python", "train.py"]')
    words = list(map(os.fsencode, argv))
    if script is not None:
        words = [os.fsencode(script), b"--", *words]
        given["script"] = True
    if any(b"\0" in word for word in words):
        raise UsageError("cannot submit it: an argument holds a NUL", "no program can be given one")
    with translated():
        given.update(after=_with_refs(after), after_any=_with_refs(after_any))
        values = keywords.param_values(given.pop("param")) if isinstance(param, Mapping) else {}
        request = JobRequest(words, dict(os.environb), keywords.read("submit", given))
        request.param_values = values
        request.from_shell = False
        first, *others = backends.submit(request, terminal.show_note)
    return Job(first.job, on=first.target, _other_parts=tuple(Job(ref.job, on=ref.target) for ref in others))


def status(on: str | None = None) -> Status:
    """The GPUs and every live job: of this machine, or of a host, a pool or a Slurm cluster."""
    with translated():
        outcome = parallel.at_once(backends.find(on).members(), lambda member: member.listing())
        outcome.require_any()
    listings = outcome.answers.values()
    return Status(
        gpus=tuple(build(GpuInfo, gpu) for listing in listings for gpu in listing["gpus"]),
        jobs=tuple(build(JobInfo, job) for listing in listings for job in listing["jobs"]),
        unknown={str(member.target): refusal.message for member, refusal in outcome.refusals.items()},
    )
