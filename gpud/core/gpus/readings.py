"""Takes in a reading of the GPUs, and says what follows from it."""

from dataclasses import replace

from gpud.core.gpus import bystanders, health, memory_advice, metering, unidentified, unleased_metering
from gpud.core.gpus.status import awaits_reading, leftover, status_of
from gpud.core.state.model import Gpu, Now, Reading, Sample
from gpud.core.state.records import Cleared, Inventory, Noted, Record
from gpud.core.state.table import Table

# A driver takes a moment to free a dead process's memory. That is not worth a line in the audit trail.
STUCK_AFTER = 3.0
LET_GO = "gpud has let go of the driver, as `drain --all` asked"


def take_in(table: Table, reading: Reading, before_event: int, now: Now) -> list[Record]:
    """Make `reading` the table's view. `before_event` is what `next_event` was when it began."""
    records = _news_of_driver(table, reading, now)
    table.problem, table.read_after, table.slow = reading.problem, before_event, False
    listed_before, table.samples, table.gpu_processes = set(table.samples), {}, {}
    if reading.problem:
        table.recent_use.clear()
        return records

    table.samples = {sample.gpu.uuid: sample for sample in _identified(table, reading.samples) if sample.gpu}
    table.driver = reading.driver
    table.seen.update(table.samples)
    bystanders.take_in(table, listed_before)
    for uuid in table.samples:
        for process in table.processes_on(uuid):
            if job := table.job_of(process, uuid):
                table.gpu_processes.setdefault(job.id, []).append(process)
    gpus = _inventory(table)
    if gpus != table.state.gpus:
        records.append(Inventory(now.wall, tuple(gpus.values())))
        records += unidentified.pass_on(table, gpus, now)
    records += [Cleared(now.wall, uuid) for uuid in table.state.vacancies if not leftover(table, uuid)]
    metering.take_in(table, now)
    memory_advice.take_in(table, now)
    unleased_metering.take_in(table, now)
    return records + health.xids(table, now)


def _news_of_driver(table: Table, reading: Reading, now: Now) -> list[Record]:
    """A drain has its own line in the audit trail, and a first reading that works needs none."""
    if reading.problem in (table.problem, LET_GO):
        return []
    if reading.problem:
        return [Noted(now.wall, "paused", f"grants are paused: {reading.problem}")]
    if table.read_after and table.problem != LET_GO:
        return [Noted(now.wall, "resumed", "the GPUs can be read again")]
    return []


def _identified(table: Table, samples: tuple[Sample, ...]) -> list[Sample]:
    """A lost GPU may not even give its UUID. It is then the one remembered at that index."""
    answering = {sample.gpu.uuid for sample in samples if sample.gpu}
    silent = {gpu.index: gpu for gpu in table.known() if gpu.uuid not in answering and not gpu.parent}
    identified = []
    for sample in samples:
        if sample.gpu:
            identified.append(sample)
        else:
            unknown = unidentified.made_up_gpu(sample.index)
            identified.append(replace(sample, gpu=silent.get(sample.index, unknown)))
    return identified


def _inventory(table: Table) -> dict[str, Gpu]:
    """The GPUs listed now, and those that have vanished but that people will still look for."""
    gpus = {uuid: sample.gpu for uuid, sample in table.samples.items() if sample.gpu}
    taken = {gpu.index for gpu in gpus.values()}
    for uuid, gpu in table.state.gpus.items():
        missed = table.claimants(uuid) or (uuid in table.seen and gpu.index not in taken)
        if uuid not in gpus and missed:
            gpus[uuid] = gpu
    return gpus


def news(table: Table, now: Now) -> list[Record]:
    """Audit lines for GPUs that have got into trouble or out of it.

    `table.troubles` holds each troubled GPU's state, and when to report it; None once it is reported.
    """
    if table.problem:
        return []
    records: list[Record] = []
    for gpu in table.managed():
        if awaits_reading(table, gpu.uuid):
            continue
        current = status_of(table, gpu)
        state, due = table.troubles.get(gpu.uuid, (None, now.uptime))
        if current.state not in ("busy", "stuck", "faulty"):
            table.troubles.pop(gpu.uuid, None)
            if due is None:
                text = f"GPU {gpu.label} is no longer {state}"
                records.append(Noted(now.wall, "recovered", text, gpus=(gpu.index,)))
            continue
        if current.state != state:
            due = now.uptime + (STUCK_AFTER if current.state == "stuck" else 0)
        if due is not None and due <= now.uptime:
            text = f"GPU {gpu.label} is {current.state}: {current.reason}"
            tell = tuple(job.id for job in table.state.holders(gpu.uuid))
            records.append(Noted(now.wall, current.state, text, gpus=(gpu.index,), tell=tell))
            due = None
        table.troubles[gpu.uuid] = (current.state, due)
    return records
