"""Jobs, GPUs and events in the shape that clients get. docs/json.md lists the fields."""

import os
from collections import Counter

from gpuctl.units import readable
from gpud.core import plain
from gpud.core.conditions import condition
from gpud.core.explain import waits
from gpud.core.model import Event, Gpu, Job
from gpud.core.schedule import PORT_BLOCK
from gpud.core.table import Table
from gpud.server.connection import Message


def _host() -> str:
    return os.uname().nodename


def jobs(table: Table, chosen: list[Job], viewer: int) -> list[Message]:
    queued = {wait.job.id: wait for wait in waits(table, {job.id for job in chosen if job.state == "queued"})}
    views = [_job(table, job, viewer) for job in chosen]
    for view in views:
        if wait := queued.get(view["id"]):
            view.update(reason=wait.reason, place=wait.place)
    return views


def _job(table: Table, job: Job, viewer: int) -> Message:
    spec, demand = job.spec, job.spec.demand
    pinned = [table.state.gpus[u].index if u in table.state.gpus else u for u in demand.gpu_ids]
    return {
        "host": _host(),
        "id": job.id,
        "user": spec.user,
        "uid": spec.uid,
        "kind": spec.kind,
        "name": spec.name,
        "command": [readable(word) for word in spec.command],
        "demand": {
            "gpus": demand.gpus,
            "gpu_ids": pinned or None,
            "type": ",".join(demand.types) or None,
            "gpu_mem": demand.gpu_mem,
            "time": demand.time,
            "grace": demand.grace,
        },
        "state": job.state,
        "reason": job.reason,
        "place": None,
        "gpus": job.indices,
        "pid": _main_pid(job),
        "cgroup": job.lease and job.lease.cgroup,
        "fenced": bool(job.lease and job.lease.fenced),
        "submitted": job.submitted,
        "started": job.started,
        "ended": job.ended,
        "exit_code": job.exit_code,
        "signal": job.signal,
        # Others see what ps would show them, and ps shows no folder.
        "cwd": readable(spec.cwd) if spec.cwd and viewer in (0, spec.uid) else None,
        "log": None,
        "peak_gpu_memory": table.peaks.get(job.id, job.peak_gpu_memory),
        "peak_ram": None,
    }


def grant(job: Job) -> Message:
    """What a client needs to set the job's variables."""
    assert job.lease
    indices, port = job.indices, job.lease.port
    # Behind a device filter CUDA sees only these GPUs, and numbers them from 0 in the host's order.
    visible = [sorted(indices).index(index) for index in indices] if job.lease.fenced else indices
    return {
        "gpus": indices,
        "uuids": [hold.uuid for hold in job.holds],
        "visible": list(map(str, visible)),
        "ports": list(range(port, port + PORT_BLOCK)) if port else [],
    }


def _main_pid(job: Job) -> int | None:
    if job.lease is None:
        return None
    return (job.lease.command or job.lease.holders[-1]).pid


def _shown(table: Table) -> list[Gpu]:
    """A GPU taken out of the settings stays in view until its lease ends."""
    managed = table.managed()
    return [gpu for gpu in table.known() if gpu in managed or gpu.uuid in table.state.owners]


def gpus(table: Table) -> list[Message]:
    return [_gpu(table, gpu) for gpu in _shown(table)]


def _gpu(table: Table, gpu: Gpu) -> Message:
    current, sample = condition(table, gpu), table.samples.get(gpu.uuid)
    holder = table.state.owners.get(gpu.uuid) or table.offered(gpu.uuid)
    return {
        "host": _host(),
        "index": gpu.index,
        "uuid": gpu.uuid,
        "name": gpu.name,
        "simulated": gpu.simulated,
        "state": current.state,
        "reason": current.reason,
        "memory_total": gpu.memory_total,
        "memory_used": sample.memory_used if sample else None,
        "utilization": sample.utilization if sample else None,
        "jobs": [holder.id] if holder else [],
        "users": [holder.spec.user] if holder else [],
        "processes": [
            {
                "pid": tenant.pid,
                "user": tenant.user,
                "name": tenant.name,
                "kind": "compute" if tenant.compute else "graphics",
                "container": tenant.container,
                "memory": tenant.memory,
                "job": job.id if (job := table.job_of(tenant, gpu.uuid)) else None,
            }
            for tenant in table.tenants(gpu.uuid)
        ],
    }


def event(item: Event) -> Message:
    return {"host": _host(), **plain.dump(item)}


def warnings(table: Table) -> list[str]:
    """What stands in everyone's way."""
    if not table.state.gpus:
        return [f"no GPUs: {table.problem or 'the driver lists none'}"]
    if table.paused:
        return [f"grants are paused: {table.paused}"]
    return [] if table.managed() else ["no GPUs: the `gpus` setting names none of this machine's"]


def status_line(table: Table) -> str:
    """For `systemctl status`: "3/8 GPUs leased, 2 waiting". It holds no text of any user's."""
    shown = _shown(table)
    states = Counter(condition(table, gpu).state for gpu in shown if not table.paused)
    parts = [f"{len(table.state.owners)}/{len(shown)} GPUs leased", f"{len(table.state.queue)} waiting"]
    parts += [f"{number} {state}" for state, number in states.items() if state not in ("free", "leased")]
    simulated = " (simulated)" if any(gpu.simulated for gpu in shown) else ""
    return "; ".join([", ".join(parts) + simulated, *warnings(table)])
