"""A sharer that uses more GPU memory than its --gpu-mem is warned, or ended at once if that leaves a neighbour short.

It is never suspended instead: only a job that has its GPU to itself can be, and a save takes longer than an ending.
"""

from gpuctl.protocol.units import MIB, format_size
from gpud.core.gpus import sizes
from gpud.core.gpus.status import computing, memory_by_job, unexplained_memory
from gpud.core.jobs import endings
from gpud.core.jobs.endings import Verdict
from gpud.core.state import lifecycle
from gpud.core.state.model import Job, Now
from gpud.core.state.records import Record, note_to_owner
from gpud.core.state.table import Table

SLACK = 256 * MIB
LONGEST_GRACE = 10.0  # its neighbour may ask for that memory at any moment


def review(table: Table, now: Now) -> list[Record]:
    """After each reading."""
    records: list[Record] = []
    over: dict[int, str] = {}  # by id, what each such job uses, in words
    ended: set[int] = set()
    for uuid in table.state.sharers:
        used = memory_by_job(table, uuid)
        for job in _over_their_shares(table, uuid, used):
            over[job.id] = _use_in_words(job, uuid, used[job.id])
            neighbour = None if job.id in ended else _neighbour_left_short(table, uuid, used, ended)
            if neighbour:
                ended.add(job.id)
                records.append(_end(job, over[job.id], neighbour, now))
    for id, words in over.items():
        if id not in ended and id not in table.warned_of_overrun:
            job = table.state.jobs[id]
            text = f"job {job.marked_ref} {words}; it is ended if a neighbour runs short"
            records.append(note_to_owner(job, "overrun", text, now))
    table.warned_of_overrun = set(over)
    return records


def _share_of(job: Job) -> int:
    return job.spec.demand.gpu_mem or 0


def _over_their_shares(table: Table, uuid: str, used: dict[int, int]) -> list[Job]:
    """The one that is furthest over comes first, since its end may spare the others."""
    found = []
    for job in table.state.holders(uuid):
        is_over = _share_of(job) and used.get(job.id, 0) > _share_of(job) + SLACK
        if is_over and lifecycle.is_running(job) and job.id not in table.exiting:
            found.append(job)
    return sorted(found, key=lambda job: _share_of(job) - used[job.id])


def _use_in_words(job: Job, uuid: str, used: int) -> str:
    index = next(gpu.index for gpu in job.gpus if gpu.uuid == uuid)
    return f"uses {format_size(used)} of GPU {index}, and its share is {format_size(_share_of(job))}"


def _end(job: Job, words: str, neighbour: Job, now: Now) -> Record:
    assert job.lease
    reason = f"it {words}, which leaves {neighbour.label} short; give it a larger --gpu-mem"
    kill_at = now.uptime + min(job.lease.grace, LONGEST_GRACE)
    return endings.ending_record(job, Verdict("cancelled", "overrun", reason), kill_at, now)


def _neighbour_left_short(table: Table, uuid: str, used: dict[int, int], ended: set[int]) -> Job | None:
    """A sharer that has yet to take all that it was promised, if too little will be free for all such sharers."""
    free, owed, short = _free_memory(table, uuid), 0, []
    for job in table.state.holders(uuid):
        taken = used.get(job.id, 0)
        # gpud never signals a script, so the memory of one whose lease is ending may stay.
        is_leaving = table.is_leaving(job) or (job.id in ended and job.spec.is_contained)
        if is_leaving:
            free += taken
        elif taken < _share_of(job):
            owed += _share_of(job) - taken
            short.append(job)
    return short[0] if short and owed > free else None


def _free_memory(table: Table, uuid: str) -> int:
    """One reading is enough to end a job, so memory that may be a neighbour's own counts as free."""
    sample = table.samples[uuid]
    free = sizes.room(table.state.gpus[uuid]) - (sample.memory_used or 0)
    # What is no job's may be a neighbour's container, which then has its share already.
    free += sum(process.memory or 0 for process in computing(table, uuid) if not table.job_of(process, uuid))
    # The total is read after the processes, so it may include what a neighbour has taken in between.
    holds = [gpu for job in table.state.holders(uuid) for gpu in job.gpus if gpu.uuid == uuid]
    at_the_grants = max(gpu.baseline or 0 for gpu in holds)
    return free + max(0, (unexplained_memory(sample) or 0) - at_the_grants)
