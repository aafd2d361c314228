"""What `ask` and `submit` share: from a request to a job in the queue."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

import msgpack

from gpuctl.protocol import replies
from gpuctl.protocol.wire import Refusal
from gpud.core import events
from gpud.core.jobs import admission
from gpud.core.jobs.validation import MAX_COMMAND
from gpud.core.state import codec
from gpud.core.state.model import Batch, Demand, Job, Kind, Spec
from gpud.host.process import identity, procfs
from gpud.host.threads import in_thread
from gpud.server import suspension_views, views
from gpud.server.verbs import requests
from gpud.server.verbs.caller_limits import with_limits
from gpud.server.verbs.context import Call

MAX_KEY = 64
SPAN_BYTES, DEPENDENCY_BYTES = 48, 10
FIRST_LOOK, SECOND_LOOK = 120.0, 1.0  # seconds to wait for a reading before a refusal


def check_key(key: str) -> None:
    if not 0 < len(key) <= MAX_KEY:
        raise Refusal("cannot accept the job: its key is empty or too long", f"the limit is {MAX_KEY}", "usage")


def check_command(words: tuple[bytes, ...]) -> int:
    if (size := sum(len(word) + 1 for word in words)) > MAX_COMMAND:
        raise Refusal("cannot accept the job: its command is too long", f"the limit is {MAX_COMMAND} bytes", "usage")
    return size


def demand(asked: requests.Demand) -> Demand:
    return Demand(**vars(asked))


def changes(request: requests.Update | requests.Retry) -> dict[str, Any]:
    """The fields of its demand that a request changes."""
    asked = vars(request.demand)
    if not asked.keys() >= set(request.changes):
        raise Refusal("cannot read the request: `changes` names no field of a demand", "see the protocol", "usage")
    return {name: asked[name] for name in request.changes}


def batch(asked: requests.Batch, after: tuple[int, ...], after_any: tuple[int, ...]) -> Batch:
    return replace(Batch(**vars(asked)), after=after, after_any=after_any, task=None)


def spec(call: Call, request: requests.Ask | requests.Submit, kind: Kind, user: str) -> Spec:
    check_key(request.key)
    return Spec(
        request.key,
        kind,
        call.uid,
        user,
        demand(request.demand),
        client=None if kind == "submit" else call.process,
        command=request.command,
        cwd=request.cwd,
        name=request.name,
        notify=tuple(dict.fromkeys(request.notify)),
        channels=tuple(dict.fromkeys(request.channels)),
    )


def job_at(call: Call, ref: requests.Ref, verb: str) -> Job:
    """A job that exists by itself, as a task does not until it is nearly its turn."""
    job = call.parts.ledger.job(ref.job, ref.task)
    if job.is_made_up:
        raise Refusal(
            f"cannot {verb} task {job.marked_ref}: it is not in the queue yet", f"name its whole sweep, {job.id}"
        )
    return job


async def queue(call: Call, spec: Spec, payload: bytes, follows: tuple[Job, ...] = ()) -> Job:
    """Unless a request with the same key got there first."""
    parts, state = call.parts, call.parts.table.state
    size = check_command((*spec.command, spec.cwd or b"", spec.batch.log if spec.batch else b""))
    spec = replace(await with_limits(call, spec), stored=size + _size_of_lists(spec.batch))
    await _check_before_storing(call, spec, follows)
    async with parts.storage.turns[call.uid]:
        await parts.storage.make_room(spec)
        if spec.batch or spec.notify:
            spec = replace(spec, launch=await _store(call, payload))
        if (call.uid, spec.key) not in state.by_key:
            parts.ledger.handle(events.Admit(spec, _enclosing(call, spec), follows))
    return state.by_key[call.uid, spec.key]


def _size_of_lists(batch: Batch | None) -> int:
    """What a job's dependencies, its other paths, and a sweep's ranges and grid add to the state, at most."""
    if batch is None:
        return 0
    spans = len(batch.sweep.spans) if batch.sweep else 0
    axes = batch.sweep.axes if batch.sweep else ()
    texts = [batch.error_log or b"", batch.snapshot or b"", *(param.value for param in batch.params)]
    texts += [axis.cells + "".join(axis.names).encode() for axis in axes]
    return SPAN_BYTES * spans + DEPENDENCY_BYTES * (len(batch.after) + len(batch.after_any)) + sum(map(len, texts))


async def _check_before_storing(call: Call, spec: Spec, follows: tuple[Job, ...]) -> None:
    table = call.parts.table
    try:
        admission.admit(table, spec, _enclosing(call, spec), follows, procfs.now())
    except Refusal as refusal:
        if refusal.code != "refused":
            raise
        # A refusal is final, so it must not rest on an old reading, or on none.
        await call.parts.poller.fresh(SECOND_LOOK if table.read_after else FIRST_LOOK)
        admission.admit(table, spec, _enclosing(call, spec), follows, procfs.now())


def _enclosing(call: Call, spec: Spec) -> tuple[Job, ...]:
    """The jobs that the caller is in. They do not matter to a submitted job, for which the caller does not wait."""
    table, pid = call.parts.table, call.process.pid
    if spec.batch or not table.state.leased:
        return ()
    return tuple(table.enclosing(procfs.lineage(pid), procfs.cgroup(pid)))


def standing_with_warnings(call: Call, job: Job) -> replies.Standing:
    standing = views.standing(call.parts.table, job)
    standing["warnings"] = _warnings(call, job)
    return standing


def _warnings(call: Call, job: Job) -> list[str]:
    """What will not work as the caller expects, and only the daemon can know."""
    settings, found = call.parts.settings, []
    if "mail" in job.spec.channels and not settings.smtp and not os.path.exists(settings.sendmail):
        why = f"this machine has no {settings.sendmail}"
        found.append(
            f"no mail can be sent: {why}; use --webhook, or ask an admin to install a mail program or set `smtp`"
        )
    if job.spec.demand.suspendable:
        problem = suspension_views.problem(call.parts.table, call.parts.enforcer.no_fence)
        if problem:
            found.append(f"gpud suspends nothing by itself here: {problem}")
    return found


async def _store(call: Call, payload: bytes) -> str:
    peer = call.connection.peer
    owner = identity.of(call.process, peer.uid, peer.gid, peer.groups)
    try:
        data = msgpack.packb({"identity": codec.dump(owner), "payload": payload})
        return await in_thread(partial(call.parts.launches.put, call.uid, data))
    except OSError as error:
        raise Refusal(
            f"cannot accept anything new: the environment cannot be written ({error.strerror})",
            "running jobs go on; try again when an admin has freed space or mended the disk",
            "disk",
        ) from None
