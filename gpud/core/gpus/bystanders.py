"""Tells which processes on a GPU do not count as use of it: a desktop's, and those named in `ignore_processes`.

A process that only draws is a desktop's. So are some that also compute, which nvidia-smi calls C+G: a browser that
decodes video, or a remote desktop that encodes it. But a training run that renders is C+G too, so those are judged
by their program and their size. Whatever came from a job is never a bystander, so that free still means free.
"""

from gpuctl.protocol.units import GIB, MIB
from gpud.core.state.model import PROCESS_NAME_LENGTH, TICKS_PER_SECOND, GpuProcess, Job
from gpud.core.state.table import Table

DESKTOP_PROGRAMS = (
    "anydesk",
    "brave",
    "chrome",
    "chromium",
    "chromium-browser",
    "code",
    "dcvagent",
    "firefox",
    "firefox-bin",
    "firefox-esr",
    "gnome-remote-desktop-daemon",
    "gnome-shell",
    "msedge",
    "nxcodec.bin",
    "nxnode.bin",
    "rustdesk",
    "sunshine",
)
MAX_DESKTOP_MEMORY = 2 * GIB
MAX_OTHER_MEMORY = 512 * MIB  # of a C+G program that is not in that list
_INTERPRETERS = ("python", "pypy", "julia", "matlab")


def take_in(table: Table, listed_before: set[str]) -> None:
    """Sort the processes of a new reading. `listed_before` are the GPUs of the reading before it."""
    from_job: dict[tuple[str, int], bool] = {}
    table.bystanders = {}
    for uuid in table.samples:
        for process in table.processes_on(uuid):
            key = uuid, process.pid
            in_job = bool(table.enclosing(process.lineage, process.cgroup))
            # This is settled when a process is first seen: once its job has ended, nothing links the two.
            if key in table.from_job:
                from_job[key] = table.from_job[key]
            else:
                from_job[key] = in_job or _may_be_from_job(table, uuid, process, uuid in listed_before)
            if in_job or from_job[key]:
                continue
            if _is_ignored(table, process):
                table.bystanders[key] = "ignored"
            elif not process.compute or _is_known_desktop(process) or _looks_like_desktop(process):
                table.bystanders[key] = "graphics"
    table.from_job = from_job


def is_one_of(process: GpuProcess, programs: tuple[str, ...]) -> bool:
    """Each of `programs` is a process's name, or the name or whole path of its executable."""
    if process.executable:
        return any(name in programs for name in (process.name, process.executable, _file_name(process)))
    return any(process.name in (program, program[:PROCESS_NAME_LENGTH]) for program in programs)


def _is_ignored(table: Table, process: GpuProcess) -> bool:
    return is_one_of(process, table.policy.ignore_processes)


def _file_name(process: GpuProcess) -> str:
    return (process.executable or "").rpartition("/")[2]


def _draws_within(process: GpuProcess, most: int) -> bool:
    return process.graphics and process.memory is not None and process.memory <= most


def _is_known_desktop(process: GpuProcess) -> bool:
    return _draws_within(process, MAX_DESKTOP_MEMORY) and is_one_of(process, DESKTOP_PROGRAMS)


def _looks_like_desktop(process: GpuProcess) -> bool:
    if process.name is None or process.container or not _draws_within(process, MAX_OTHER_MEMORY):
        return False
    return not any(name.lower().startswith(_INTERPRETERS) for name in (process.name, _file_name(process)))


def _may_be_from_job(table: Table, uuid: str, process: GpuProcess, just_came: bool) -> bool:
    """Whether a process that is in no job may have been started by one, as through nohup, tmux or systemd-run."""
    if not process.compute or _is_ignored(table, process) or _is_known_desktop(process):
        return False
    jobs = list(table.state.holders(uuid))
    if vacancy := table.state.vacancies.get(uuid):
        last = table.state.jobs.get(vacancy.job)
        if last is None:
            return True  # it has gone to the history, so whose it was is not known
        jobs.append(last)
    return any(job.spec.uid == process.uid and (just_came or _started_during(process, job)) for job in jobs)


def _started_during(process: GpuProcess, job: Job) -> bool:
    if not (job.lease and process.lineage):
        return True
    return (process.lineage[0].start + 1) / TICKS_PER_SECOND >= job.lease.begun
