"""`adopt`: a lease for a process that is on a GPU already. It does not queue."""

from dataclasses import replace

from gpuctl.protocol import mentions
from gpuctl.protocol.wire import Refusal
from gpud.core.gpus.status import computing, describe, status_apart_from_leases, unexplained_memory
from gpud.core.state.model import Demand, Lease, LeasedGpu, Now, Spec
from gpud.core.state.records import Queued, Record, Started
from gpud.core.state.table import Table


def adopt(table: Table, spec: Spec, now: Now) -> list[Record]:
    (adopted,) = spec.script
    what = f"cannot adopt pid {adopted.pid}"
    if table.paused:
        raise Refusal(f"{what}: {table.paused}", f"try again when `{mentions.LS}` shows no warning")
    gpus = []
    for gpu in table.managed():
        # The process may be one that would otherwise pass for a bystander.
        own = [process for process in table.processes_on(gpu.uuid) if process.compute and adopted in process.lineage]
        if not own or table.is_split(gpu.uuid):
            continue
        if claimants := table.claimants(gpu.uuid):
            raise Refusal(f"{what}: GPU {gpu.index} is leased to {claimants[0].label}", f"see `{mentions.LS}`")
        processes = own + [process for process in computing(table, gpu.uuid) if process not in own]
        if strangers := [process for process in processes if process.uid != spec.uid]:
            why = f"GPU {gpu.index} is also used by {describe(strangers)}"
            raise Refusal(f"{what}: {why}", "a lease is exclusive; agree who keeps the GPU")
        status = status_apart_from_leases(table, gpu)
        if status.state not in ("free", "busy", "stuck"):
            raise Refusal(f"{what}: GPU {gpu.index} is {status.state} ({status.reason})", "ask an admin")
        gpus.append(LeasedGpu(gpu.uuid, gpu.index, unexplained_memory(table.samples[gpu.uuid])))
    if not gpus:
        raise Refusal(
            f"{what}: neither it nor a child of it is computing on a GPU",
            f"for a process that will use one later, run `gpuctl request --pid {adopted.pid}`",
        )
    id = table.state.next_job
    spec = replace(spec, demand=Demand(len(gpus), tuple(gpu.uuid for gpu in gpus)))
    lease = Lease(tuple(gpus), spec.script, table.policy.grace, begun=now.uptime)
    return [Queued(now.wall, id, spec), Started(now.wall, id, lease, spec.uid, spec.key)]
