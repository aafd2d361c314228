"""One GPU's part of `gpud check --suspend`: a job is suspended and resumed there, and its memory compared."""

import time
from collections.abc import Callable
from pathlib import Path

from gpuctl.protocol import replies
from gpuctl.protocol.units import format_time
from gpuctl.protocol.wire import Refusal
from gpud.tools import check_cuda, daemon_client
from gpud.tools.check_job import CheckJob

START_SECONDS = 120.0
STEP_SECONDS = 120.0  # on an H100, a gigabyte moves in about a second
READING_SECONDS = 10.0  # when the driver is slow, `ls` answers with an older reading
_POLL_SECONDS = 0.05
_FENCE_HINT = "`gpud check` says why the fence is off"
_CUDA_HINT = "see whether a CUDA program works under `gpuctl run`"


class Failed(Exception):
    """The cycle was tried, and did not work."""


class Disturbed(Exception):
    """Someone else had the GPU or ended the job, so nothing was learnt."""


def run(path: Path, uuid: str) -> tuple[float, float]:
    """The seconds that suspending and resuming took. A Refusal means that the cycle could not be tried."""
    job = CheckJob(path, uuid)
    try:
        cycle = _Cycle(path, uuid, job)
        cycle.start()
        seconds = cycle.suspend(), cycle.resume()
        cycle.compare()
        job.finish()
        return seconds
    finally:
        job.close()


class _Cycle:
    def __init__(self, path: Path, uuid: str, job: CheckJob) -> None:
        self._path, self._uuid, self._job = path, uuid, job
        self._pid = 0

    def start(self) -> None:
        self._job.id, self._pid = map(int, self._line_at_start().split())
        if not self._shown()["fenced"]:
            raise Refusal("the job has no fence, and without one gpud suspends nothing by itself", _FENCE_HINT)
        if (seen := self._line_at_start()) != self._uuid:
            raise Refusal(f"the job was granted {self._uuid}, but CUDA gave it {seen}", _CUDA_HINT)

    def _line_at_start(self) -> str:
        try:
            line = self._job.read_line(START_SECONDS)
        except TimeoutError:
            raise Refusal(f"the CUDA process did not start in {format_time(START_SECONDS)}", _CUDA_HINT) from None
        if line is not None:
            return line
        complaint, hint = self._job.complaint()
        if self._job.was_not_granted:
            raise Disturbed(complaint)
        raise Refusal(complaint, hint or _CUDA_HINT)

    def suspend(self) -> float:
        began = time.monotonic()
        daemon_client.ask(self._path, "suspend", job=self._job.id)
        job = self._await("suspending", lambda job: _step(job) != "suspending")
        seconds = time.monotonic() - began
        if _step(job) is None:
            failures = [event["text"] for event in job.get("events", []) if event["kind"] == "suspend-failed"]
            if failures:
                raise Failed(failures[-1])
        if _step(job) != "suspended":
            raise Disturbed("someone else resumed the job")
        self._await_unlisted()
        return seconds

    def _await_unlisted(self) -> None:
        deadline = time.monotonic() + READING_SECONDS
        # The process is rightly listed again if someone has resumed the job.
        while self._has_process(self._gpu(fresh=True)) and _step(self._shown()) == "suspended":
            if time.monotonic() > deadline:
                raise Failed("the driver still lists the process on the GPU while it is suspended")
            time.sleep(_POLL_SECONDS)

    def resume(self) -> float:
        began = time.monotonic()
        daemon_client.ask(self._path, "resume", job=self._job.id)
        self._await("resuming", self._has_resumed)
        return time.monotonic() - began

    def _has_resumed(self, job: replies.Job) -> bool:
        if _step(job) == "suspended":
            gpu = self._gpu()
            if borrowers := [other for other in gpu["jobs"] if other != self._job.id]:
                raise Disturbed(f"job {borrowers[0]} took the GPU meanwhile")
            if gpu["state"] in ("busy", "drained") and not self._has_process(gpu):
                raise Disturbed(f"it became {gpu['state']} meanwhile ({gpu['reason']})")
        return _step(job) is None

    def compare(self) -> None:
        self._job.go_on()
        try:
            line = self._job.read_line(STEP_SECONDS)
        except TimeoutError:
            raise Failed(f"after the resume, CUDA gave no answer in {format_time(STEP_SECONDS)}") from None
        if line != check_cuda.INTACT:
            _raise_if_cancelled(self._shown())
            raise Failed(f"after the resume, {self._job.complaint()[0]}")

    def _await(self, doing: str, is_done: Callable[[replies.Job], bool]) -> replies.Job:
        deadline = time.monotonic() + STEP_SECONDS
        while True:
            job = self._shown()
            if job["ended"] is not None:
                _raise_if_cancelled(job)
                raise Failed(f"the job ended while {doing}: {job['reason']}")
            if job["state"] == "running" and is_done(job):
                return job
            if time.monotonic() > deadline:
                raise Failed(f"{doing} did not finish in {format_time(STEP_SECONDS)}: {job['reason']}")
            time.sleep(_POLL_SECONDS)

    def _shown(self) -> replies.Job:
        shown: replies.Shown = daemon_client.ask(self._path, "show", job=self._job.id)
        return shown["job"]

    def _gpu(self, fresh: bool = False) -> replies.Gpu:
        listing: replies.Listing = daemon_client.ask(self._path, "ls", limit=0, fresh=fresh)
        for gpu in listing["gpus"]:
            if gpu["uuid"] == self._uuid:
                return gpu
        raise Failed("the driver no longer lists the GPU")

    def _has_process(self, gpu: replies.Gpu) -> bool:
        return any(process["pid"] == self._pid for process in gpu["processes"])


def _step(job: replies.Job) -> str | None:
    suspension = job.get("suspension")
    return suspension["step"] if suspension else None


def _raise_if_cancelled(job: replies.Job) -> None:
    if job["state"] == "cancelled":
        raise Disturbed(f"the job was ended: {job['reason']}")
