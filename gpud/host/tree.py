"""Finds a job's processes by descent.

The job's keeper adopts every orphan, so all of them are below it, `setsid` or not. If the keeper is killed,
gpuctl adopts them. Only if both are gone does the mark in their environment have to serve.
"""

from collections import defaultdict

from gpud.core.model import Job, Process
from gpud.host import procfs


def members(job: Job, known: set[Process]) -> set[Process]:
    """The job's live processes. `known` are ones found before, which may since have lost their parents.

    It reads all of /proc, and an environment can block on a hung file system: call it off the loop.
    """
    assert job.lease
    assert job.lease.command
    keeper = job.lease.holders[0]
    entries = procfs.everything()
    living = {entry.process for entry in entries if not entry.dead}
    young = [entry for entry in entries if entry.process.start >= keeper.start and entry.process != keeper]
    children = defaultdict(list)
    for entry in young:
        children[entry.parent].append(entry.process)

    roots = [process for process in (job.lease.command, *known) if process in living]
    if keeper in living:
        roots += children[keeper.pid]
    elif job.spec.client in living:
        roots += [child for child in children[job.spec.client.pid] if _is_later(child, keeper)]
    else:
        roots += [entry.process for entry in young if _is_marked(entry.process, job)]

    found = set()
    while roots:
        process = roots.pop()
        if process not in found:
            found.add(process)
            roots += children[process.pid]
    return found & living


def _is_later(process: Process, keeper: Process) -> bool:
    """gpuctl may have older children that are not the job's, such as the `tee` of `2> >(tee log)`."""
    return (process.start, process.pid) > (keeper.start, keeper.pid)


def _is_marked(process: Process, job: Job) -> bool:
    if (procfs.status(process.pid, b"Uid") or [])[:1] != [job.spec.uid]:
        return False
    return f"GPUD_JOB_KEY={job.spec.key}".encode() in (procfs.read(process.pid, "environ") or b"").split(b"\0")
