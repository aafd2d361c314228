"""Tells why a job failed, from how it ended and from the end of its log. Only its owner's client can read that."""

import re
from dataclasses import dataclass, field

from gpuctl.client.backend import Backend
from gpuctl.client.following import log_paths
from gpuctl.protocol.replies import Job
from gpuctl.protocol.units import shorten
from gpuctl.protocol.wire import Refusal

TAIL_BYTES = 1 << 15
TAIL_LINES = 300  # a launcher's own report may come after the error
MAX_TITLE = 160


@dataclass(frozen=True)
class Cause:
    key: str  # for --cause. Failures with the same key are one group
    title: str = field(compare=False)


CUDA_OOM = Cause("cuda-oom", "CUDA out of memory")
RAM = Cause("ram", "out of RAM")
TIME = Cause("time", "time limit")
DISK = Cause("disk", "disk or quota full")
CANCELLED = Cause("cancelled", "cancelled")
KNOWN = (CUDA_OOM, RAM, TIME, DISK, CANCELLED)

_SIGNS = {
    CUDA_OOM: re.compile(
        r"CUDA (?:error: )?out of memory|OutOfMemoryError|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
        r"|CU(?:BLAS|DNN|FFT|SOLVER)_(?:STATUS_)?ALLOC_FAILED|RESOURCE_EXHAUSTED: (?:Out of memory|.*allocat)"
        r"|OOM when allocating tensor.*GPU|Cuda failure.*out of memory"
    ),
    RAM: re.compile(r"(?<!OutOf)MemoryError|Cannot allocate memory|can't allocate memory|std::bad_alloc"),
    DISK: re.compile(r"No space left on device|Disk quota exceeded"),
}
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_RANK = re.compile(r"^\[(?:rank|default)\d+\]: ?")
_EXCEPTION = re.compile(r"(?:\w+\.)*(\w*(?:Error|Exception|Interrupt))(?:: .*|:)?")
_OTHER_ERROR = re.compile(
    r"(?:^|: )(?i:error|fatal): |: command not found$|: No such file or directory$|^gpuctl: cannot run "
)
# A launcher raises these because a process of its own has failed.
_ECHOES = ("ChildFailedError", "CalledProcessError", "ProcessRaisedException", "ProcessExitedException")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_NUMBER = re.compile(r"\b0x[0-9a-f]+\b|(?<![A-Za-z])\d+(?:\.\d+)?(?:e[-+]?\d+)?")


def of(backend: Backend, job: Job, read_logs: bool = True) -> Cause:
    """For a job that has ended without success."""
    reason = job["reason"] or job["state"]
    if job["state"] == "timeout":
        return TIME
    if job["state"] == "cancelled":
        return CANCELLED
    if "ran out of RAM" in reason:
        return RAM
    if read_logs and job["started"] and job.get("cause") in ("exit", None):
        for tail in _tails(backend, job):
            if found := in_log(tail):
                return found
    return Cause(reason, reason)


def _tails(backend: Backend, job: Job) -> list[str]:
    """Its stderr comes first. A log that is another user's, or cannot be read, tells nothing."""
    tails = []
    try:
        for path in reversed(log_paths(job)):
            end = backend.read_log(path, None, 0, tail=0)
            block = end and backend.read_log(path, end["inode"], max(0, end["size"] - TAIL_BYTES), None)
            tails.append(block["data"].decode(errors="replace") if block else "")
    except Refusal:
        pass
    return tails


def in_log(tail: str) -> Cause | None:
    """The last error counts, since a program may have recovered from an earlier one. So does one that led to it."""
    found, led_to_it = None, False
    for raw in reversed(_COLOURS.sub("", tail).splitlines()[-TAIL_LINES:]):
        line = _RANK.sub("", raw).rstrip()
        exception = _EXCEPTION.fullmatch(line)
        if line.startswith(_CHAINED):
            led_to_it = True
        if line.startswith(" ") and not line.startswith("  what():"):
            continue  # it may be source code, in a traceback
        if exception and exception[1] in _ECHOES:
            continue
        if found and not (exception and led_to_it):
            if exception:
                break
            continue
        if known := next((cause for cause, sign in _SIGNS.items() if sign.search(line)), None):
            return known
        if not found and (exception or _OTHER_ERROR.search(line)):
            title = shorten(line[exception.start(1) :] if exception else line, MAX_TITLE)
            found = Cause(_NUMBER.sub("N", title), title)
        if exception:
            led_to_it = False
    return found


def grouped(backend: Backend, runs: list[Job], read_logs: bool) -> dict[Cause, list[Job]]:
    """The largest group first."""
    groups: dict[Cause, list[Job]] = {}
    for run in runs:
        groups.setdefault(of(backend, run, read_logs), []).append(run)
    return dict(sorted(groups.items(), key=lambda group: (group[0] == CANCELLED, -len(group[1]))))


def matching(causes: list[Cause], text: str) -> list[Cause]:
    """A key stands for its own cause alone. Any other text stands for all that contain it."""
    wanted = text.strip().casefold()
    wanted = {"oom": CUDA_OOM.key, "timeout": TIME.key}.get(wanted, wanted)
    exact = [cause for cause in causes if cause.key.casefold() == wanted]
    if exact or not wanted or wanted in [cause.key for cause in KNOWN]:
        return exact
    return [cause for cause in causes if wanted in cause.key.casefold() or wanted in cause.title.casefold()]


def shortest_text(causes: list[Cause], cause: Cause) -> str:
    """For --cause: an exception's name, unless that would pick another cause too."""
    name = cause.key.partition(":")[0]
    return name if matching(causes, name) == [cause] else cause.key
