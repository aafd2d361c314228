"""Notices processes on a GPU that is not theirs. gpud reports them, and never kills them."""

from gpud.core.gpus.status import awaits_reading, computing, describe
from gpud.core.state import lifecycle
from gpud.core.state.model import Gpu, GpuProcess, Job, Now
from gpud.core.state.records import Noted, Record
from gpud.core.state.table import Table


def news(table: Table, now: Now) -> list[Record]:
    """A note for each new one that concerns a job. A stranger on an idle GPU only makes that GPU busy."""
    records: list[Record] = []
    present = set()
    for gpu in table.managed():
        if table.is_split(gpu.uuid):
            continue  # it lists its slices' processes too
        owner = table.state.owners.get(gpu.uuid)
        for process in computing(table, gpu.uuid):
            own_job = table.job_of(process, gpu.uuid)
            if own_job is owner or any(own_job is job for job in table.state.holders(gpu.uuid)):
                continue
            # A process that cannot be found has just exited, and may well have been the owner's.
            if not process.lineage or (owner and lifecycle.is_ending(owner)):
                continue
            if own_job and own_job.suspension and awaits_reading(table, gpu.uuid):
                continue  # the reading is from before its save
            key = gpu.uuid, process.lineage[0]
            present.add(key)
            if key not in table.reported_unleased:
                records.append(_note(gpu, process, own_job, owner, now))
    if table.samples:
        table.reported_unleased = present
    return records


def _note(gpu: Gpu, process: GpuProcess, own_job: Job | None, owner: Job | None, now: Now) -> Noted:
    where = f"of job {own_job.marked_id}" if own_job else "outside any job"
    whose = f"which is leased to {owner.label}" if owner else "without a lease on it"
    text = f"{describe([process])}, {where}, is using GPU {gpu.index}, {whose}"
    jobs = [job for job in (owner, own_job) if job]
    tell = tuple(job.id for job in jobs)
    return Noted(now.wall, "trespass", text, jobs[0].id, jobs[0].spec.user, (gpu.index,), tell)
