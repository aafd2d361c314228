"""Jobs, GPUs and events in the shape that clients get. docs/json.md lists the fields."""

import os
from collections import Counter
from collections.abc import Iterator

from gpuctl.protocol import grids, mentions, replies
from gpuctl.protocol.units import readable
from gpud.core.bookings import phases
from gpud.core.forecast.waits import Wait, Waits
from gpud.core.gpus.status import Status, status_of
from gpud.core.jobs.time_limits import time_run
from gpud.core.scheduler.offers import PORT_BLOCK
from gpud.core.state import lifecycle
from gpud.core.state.model import AuditEvent, Gpu, GpuProcess, Job, Lease, LeasedGpu, Stint
from gpud.core.state.table import Table
from gpud.host.process import procfs
from gpud.server import log_paths, share_views, suspension_views

MAX_UNSUCCESSFUL = 100


def host() -> str:
    return os.uname().nodename


def jobs(table: Table, chosen: list[Job], viewer: int, waits: Waits | None = None) -> Iterator[replies.Job]:
    """A sweep waits for whatever its next task does. The state may change while the views are being taken."""
    waiters = {job.id: _next_task(table, job).id for job in chosen if lifecycle.is_waiting(job) and not job.is_made_up}
    waits = waits or Waits(table, None, procfs.now())
    found = {wait.job.id: wait for wait in waits.of(set(waiters.values()))}
    changes = table.changes
    for job in chosen:
        view = _job(table, job, viewer)
        suspension_views.add_to_job(view, table, job)
        share_views.add_to_job(view, table, job)
        if lifecycle.is_waiting(job) and (wait := found.get(waiters.get(job.id, 0))):
            _add_wait(view, wait if table.changes == changes else wait.as_guess())
        elif job.live and job.is_made_up:
            view["reason"], view["reason_code"] = "earlier tasks of its sweep come first", "sweep"
        elif job.id in table.undying:
            view["reason"] = f"{job.reason}; {table.undying[job.id]}"
        yield mentions.to_wire(view, "reason", "waited_for")


def _add_wait(view: replies.Job | replies.Waiting, wait: Wait) -> None:
    if wait.why.text:
        view["reason"], view["reason_code"] = wait.why.sentence, wait.why.code
    view["blocked_by"] = list(wait.why.blocked_by)
    view["place"], view["place_is_guess"] = wait.place, wait.place_is_guess
    view["estimate"], view["guess"], view["passable_until"] = wait.estimate, wait.guess, wait.passable_until


def waiting(wait: Wait) -> replies.Waiting:
    notice = replies.Waiting(job=wait.job.id, place=None, estimate=None, reason="")
    _add_wait(notice, wait)
    return mentions.to_wire(notice, "reason")


def _next_task(table: Table, job: Job) -> Job:
    """The job itself, unless it is a sweep that is not held and has a task that waits."""
    if job.held:
        return job
    waiting = filter(lifecycle.is_waiting, table.state.tasks.get(job.id, {}).values())
    return min(waiting, key=lambda task: task.held, default=job)


def standing(table: Table, job: Job) -> replies.Standing:
    view: replies.Standing = {
        "job": job.id,
        "state": job.state,
        "outcome": job.outcome,
        "reason": job.reason,
        "kept": table.unwritable is None,
    }
    if job.lingering:
        view["lingering"] = True
    return mentions.to_wire(view, "reason")


def terminal_name(job: Job) -> str | None:
    """Of the job's tmux socket, if it has one. The keeper adds its own pid, since several may try to start the job."""
    if not (job.spec.batch and job.spec.batch.tty):
        return None
    keeper = job.lease.holders[0].pid if job.lease else ""
    return f"gpud-{job.id}-{keeper}"


def _tasks_left(table: Table, job: Job) -> tuple[int, int]:
    """How many of a sweep's tasks run, and how many neither run nor have ended."""
    assert job.sweep
    assert job.progress
    running = sum(map(lifecycle.has_lease, table.state.members(job)))
    return running, job.sweep.size - running - sum(job.progress.ended.values())


def _tasks(table: Table, job: Job) -> replies.Tasks | None:
    if not (job.sweep and job.progress):
        return None
    ended = Counter(job.progress.ended)
    running, left = _tasks_left(table, job)
    waiting = 0 if job.outcome else left
    return {
        "total": job.sweep.size,
        "waiting": waiting,
        "running": running,
        "suspended": sum(task.parent == job.id for task in table.state.suspended.values()),
        "done": ended["done"],
        "failed": job.progress.failures,
        "cancelled": ended["cancelled"] + left - waiting,
        "unsuccessful": job.progress.unfinished[:MAX_UNSUCCESSFUL],
        "limit": job.sweep.limit,
        "max_failures": job.sweep.max_failures,
        "params": grids.names(job.sweep.axes),
        "spans": [[span.first, span.last, span.step] for span in job.sweep.spans],
    }


def _stints(job: Job) -> tuple[Stint, ...]:
    """With the one that is under way, up to now."""
    if not lifecycle.has_lease(job) or lifecycle.is_suspended(job):
        return job.stints
    return (*job.stints, Stint(job.open_since, procfs.now().wall, tuple(job.indices)))


def _idle(table: Table, job: Job) -> float | None:
    """For how long, once that is long enough to speak of."""
    idleness = table.idleness.get(job.id)
    return procfs.now().uptime - idleness.since if idleness and idleness.warned and not job.suspension else None


def _time_left(job: Job) -> float | None:
    if not (lifecycle.has_lease(job) and job.lease and job.lease.deadline is not None):
        return None
    return max(0, job.lease.deadline - job.lease.begun - time_run(job, procfs.now()))


def name_of(table: Table, uuid: str) -> int | str:
    gpu = table.state.gpus.get(uuid)
    if gpu is None:
        return uuid
    return gpu.label if gpu.parent else gpu.index


def demand_of(table: Table, job: Job) -> replies.Demand:
    demand = job.spec.demand
    return {
        "gpus": demand.gpus,
        "gpu_ids": [name_of(table, uuid) for uuid in demand.gpu_ids] or None,
        "type": ",".join(demand.types) or None,
        "gpu_mem": demand.gpu_mem,
        "time": demand.time,
        "grace": demand.grace,
        "signal": demand.signal,
        "signal_before": demand.signal_before if demand.signal else None,
        "res": {need.name: need.count for need in demand.res},
        "gpus_max": demand.gpus_max,
        "share": demand.share,
        "max_util": demand.max_util,
        "window": demand.window,
        "cpus": demand.cpus,
        "ram": demand.ram,
        "priority": demand.priority,
        "preemptible": demand.preemptible,
        "suspendable": demand.suspendable,
        "idle": demand.idle,
    }


def _job(table: Table, job: Job, viewer: int) -> replies.Job:
    spec, batch, lease = job.spec, job.spec.batch, job.lease
    is_own = viewer == spec.uid
    log, error_log = (log_paths.of_output(job), log_paths.of_errors(job)) if is_own else (None, None)
    gpus = sorted(index for task in table.state.members(job) for index in task.indices) if job.sweep else job.indices
    stints, usage = _stints(job), table.usage_of(job)
    gpu_seconds = job.progress.gpu_seconds if job.progress else sum(stint.gpu_seconds for stint in stints)
    return {
        "host": host(),
        "id": job.id,
        "sweep": job.parent,
        "task": job.task,
        "tasks": _tasks(table, job),
        "attempt": job.attempt,
        "after": list(batch.after) if batch else [],
        "after_any": list(batch.after_any) if batch else [],
        "user": spec.user,
        "uid": spec.uid,
        "kind": spec.kind,
        "name": spec.name,
        "command": [readable(word) for word in spec.command],
        "demand": demand_of(table, job),
        "state": lifecycle.shown_state(job),
        "reason": job.reason,
        "place": None,
        "estimate": None,
        "reason_code": None,
        "blocked_by": [],
        "place_is_guess": False,
        "guess": None,
        "passable_until": None,
        "begin": job.begin,
        "waited_for": job.waited_for,
        "time_left": _time_left(job),
        "idle": _idle(table, job),
        "enforced": [name.lstrip("-") for name in lease.enforced] if lease else [],
        "gpus": gpus,
        "uuids": [gpu.uuid for gpu in job.gpus],
        "pid": (lease.command or lease.holders[-1]).pid if lease else None,
        "cgroup": lease.cgroup if lease else None,
        "containers_cgroup": lease.containers if lease else None,
        "lingering": job.lingering and job.live,
        "fenced": lease is not None and lease.fenced,
        "submitted": job.submitted,
        "started": job.started,
        "ended": job.ended,
        "exit_code": job.exit_code,
        "signal": job.signal,
        # Others see what ps would show them, and ps shows no folder.
        "cwd": readable(spec.cwd) if spec.cwd and (is_own or viewer == 0) else None,
        "log": readable(log) if log else None,
        "error_log": readable(error_log) if error_log else None,
        "access": {"log": log, "error_log": error_log, "terminal": terminal_name(job)} if is_own else None,
        "params": {name: readable(value) for name, value in job.params.items()} or None,
        "snapshot": readable(batch.snapshot) if batch and batch.snapshot and is_own else None,
        "commit": batch.commit if batch else None,
        "dirty": batch.dirty if batch else None,
        "code_changed": job.code_changed,
        "retry_of": job.retry_of,
        "retried_as": [],
        "cause": job.cause,
        "stints": [{"begun": stint.begun, "ended": stint.ended, "gpus": list(stint.gpus)} for stint in stints],
        "gpu_seconds": gpu_seconds,
        "gpu_seconds_used": gpu_seconds * usage.busy / usage.observed if usage.observed else None,
        "energy": usage.energy,
        "peak_gpu_memory": usage.peak_gpu_memory,
        "peak_ram": usage.peak_ram,
        "partial": usage.partial,
        # A job's end may be dated back, to before the last reading that it was charged for.
        "gpu_seconds_idle": None if usage.idle is None else min(usage.idle, gpu_seconds),
    }


def grant(job: Job) -> replies.Grant:
    assert job.lease
    port = job.lease.port
    return {
        "gpus": job.indices,
        "attempt": job.attempt,
        "sweep": job.parent,
        "task": job.task,
        "uuids": [gpu.uuid for gpu in job.gpus],
        "visible": [_name_for_cuda(gpu, job.lease) for gpu in job.gpus],
        "ports": list(range(port, port + PORT_BLOCK)) if port else [],
        "share_variables": share_views.variables(job),
    }


def _name_for_cuda(gpu: LeasedGpu, lease: Lease) -> str:
    if gpu.uuid.startswith("MIG-"):
        return gpu.uuid
    if lease.fenced:
        # Behind a device filter CUDA sees only the lease's GPUs, and numbers them from 0 in the host's order.
        return str(sum(other.index < gpu.index for other in lease.holds))
    return gpu.uuid if lease.by_uuid else str(gpu.index)


def _shown(table: Table) -> list[Gpu]:
    """A GPU taken out of the settings stays in view until its lease ends."""
    managed = table.managed()
    return [gpu for gpu in table.known() if gpu in managed or table.state.holders(gpu.uuid)]


def _is_sliced(table: Table, gpu: Gpu) -> bool:
    return any(other.parent == gpu.uuid for other in table.state.gpus.values())


def _statuses(table: Table) -> dict[Gpu, Status]:
    """A GPU that is booked now is not free."""
    statuses, now = {gpu: status_of(table, gpu) for gpu in _shown(table)}, procfs.now()
    for booking in phases.not_over(table, now):
        if phases.phase_of(table, booking, now) != "active":
            continue
        covered, reason = phases.covered(table, booking), f"{booking.label}, until {phases.end_of(booking)}"
        for gpu, status in statuses.items():
            if gpu.uuid in covered and status.state == "free":
                statuses[gpu] = Status("drained" if booking.is_maintenance else "reserved", reason)
    return statuses


def gpus(table: Table) -> list[replies.Gpu]:
    return [mentions.to_wire(_gpu(table, gpu, status), "reason") for gpu, status in _statuses(table).items()]


def _gpu(table: Table, gpu: Gpu, status: Status) -> replies.Gpu:
    sample = table.samples.get(gpu.uuid)
    claimants = table.claimants(gpu.uuid)
    return {
        "host": host(),
        "index": gpu.index,
        "slice": gpu.slice,
        "sliced": _is_sliced(table, gpu),
        "uuid": gpu.uuid,
        "name": gpu.name,
        "simulated": gpu.simulated,
        "state": status.state,
        "reason": status.reason,
        "memory_total": gpu.memory_total,
        "memory_used": sample.memory_used if sample else None,
        "utilization": sample.utilization if sample else None,
        "jobs": [job.id for job in claimants],
        "users": [job.spec.user for job in claimants],
        "suspended": suspension_views.suspended_on(table, gpu.uuid),
        "processes": [_gpu_process(table, gpu, process) for process in table.processes_on(gpu.uuid)],
    }


def _gpu_process(table: Table, gpu: Gpu, process: GpuProcess) -> replies.GpuProcess:
    job = table.job_of(process, gpu.uuid)
    return {
        "pid": process.pid,
        "user": process.user,
        "name": process.name,
        "kind": table.bystanders.get((gpu.uuid, process.pid), "compute" if process.compute else "graphics"),
        "container": process.container,
        "memory": process.memory,
        "job": job.id if job else None,
    }


def event(item: AuditEvent) -> replies.Event:
    view: replies.Event = {
        "host": host(),
        "seq": item.seq,
        "time": item.time,
        "kind": item.kind,
        "text": item.text,
        "job": item.job,
        "user": item.user,
        "gpus": list(item.gpus),
    }
    return mentions.to_wire(view, "text")


def warnings(table: Table) -> list[str]:
    """What stands in everyone's way."""
    if not table.state.gpus:
        return [f"no GPUs: {table.problem or 'the driver lists none'}"]
    if table.paused:
        return [f"grants are paused: {table.paused}"]
    return [] if table.managed() else ["no GPUs: the `gpus` setting names none of this machine's"]


def causes(table: Table) -> replies.Causes:
    statuses = {gpu.uuid: status_of(table, gpu) for gpu in _shown(table)}
    of_gpus = {uuid: str(status.cause) for uuid, status in statuses.items() if status.cause}
    return {"warning": _cause_of_warning(table), "gpus": of_gpus}


def _cause_of_warning(table: Table) -> str | None:
    if not table.state.gpus:
        return "drain" if table.state.out_of_service.let_go else "driver"
    if table.paused:
        return "journal" if table.unwritable else "driver"
    return None if table.managed() else "gpus-setting"


def waiting_by_user(table: Table) -> Counter[str]:
    """Each task counts, whether or not it is a job yet."""
    state = table.state
    waiting = Counter(job.spec.user for job in state.parked.values() if not (job.sweep or job.parent))
    for lane in state.queue.lanes():
        waiting[lane[0].spec.user] += len(lane)
    for id, live_tasks in state.tasks.items():
        sweep = state.jobs[id]
        if not sweep.outcome:
            _, left = _tasks_left(table, sweep)
            counted_already = sum(task in state.queue for task in live_tasks)
            waiting[sweep.spec.user] += left - counted_already
    return Counter({user: number for user, number in waiting.items() if number > 0})


def status_line(table: Table) -> str:
    """For `systemctl status`: "3/8 GPUs leased, 2 waiting". It holds no text of any user's."""
    shown = [gpu for gpu in _shown(table) if not _is_sliced(table, gpu)]
    parts = [
        f"{len(table.state.owners) + len(table.state.sharers)}/{len(shown)} GPUs leased",
        f"{waiting_by_user(table).total()} waiting",
    ]
    if table.state.suspended:
        parts.append(f"{len(table.state.suspended)} suspended")
    if not table.paused:
        states = Counter(status.state for gpu, status in _statuses(table).items() if gpu in shown)
        parts += [f"{number} {state}" for state, number in states.items() if state not in ("free", "leased")]
    simulated = " (simulated)" if any(gpu.simulated for gpu in shown) else ""
    return "; ".join([", ".join(parts) + simulated, *warnings(table)])
