"""What the later retries of a sweep have made of its single tasks."""

from gpuctl.client.job_request import JobRef
from gpuctl.protocol.replies import Job, Message
from gpuctl.protocol.wire import Refusal
from gpuctl.views.text import ref
from gpuctl.web.hosts import Host


def _has_task(job: Job, task: int) -> bool:
    spans = job["tasks"]["spans"] if job["tasks"] else []
    return job["task"] == task or any(task in range(first, last + 1, step) for first, last, step in spans)


class Retries:
    """It holds until a retry is queued or ends. The daemon lists a task's retries with those of the other tasks."""

    def __init__(self, host: Host, job: Job, family: list[int]) -> None:
        self._host = host
        self._later = [host.backend.job(JobRef(id)) for id in family if id > (job["sweep"] or job["id"])]
        self._outcomes: dict[int, Message | None] = {}

    def of_task(self, task: int) -> list[Job]:
        return [retry for retry in self._later if _has_task(retry, task)]

    def outcome(self, task: int) -> Message | None:
        """The retry that has mended the task or is running it. None if it is still to be mended."""
        if task not in self._outcomes:
            self._outcomes[task] = self._find_outcome(task)
        return self._outcomes[task]

    def _find_outcome(self, task: int) -> Message | None:
        for retry in self.of_task(task):
            if not retry["ended"]:
                return {"job": ref(retry), "is_mended": False}
            if self._has_mended(retry, task):
                return {"job": ref(retry), "is_mended": True}
        return None

    def _has_mended(self, retry: Job, task: int) -> bool:
        if retry["state"] == "done":
            return True
        if not (retry["tasks"] and retry["tasks"]["done"]):
            return False
        try:
            return self._host.backend.job(JobRef(retry["id"], task))["state"] == "done"
        except Refusal as refusal:
            if refusal.code != "unknown":
                raise
            return False  # the history has forgotten it
