"""The jobs that could be granted now, in their order."""

from bisect import bisect_left, insort
from collections.abc import Iterator

from gpud.core.model import Job


def _rank(job: Job) -> tuple[int, int]:
    """By arrival. A task stands where its sweep does, and a job that is queued again where it first stood."""
    return job.parent or job.id, job.id


class Queue:
    def __init__(self) -> None:
        self._ranks: list[tuple[int, int]] = []
        self._jobs: dict[int, Job] = {}

    def add(self, job: Job) -> None:
        self._jobs[job.id] = job
        insort(self._ranks, _rank(job))

    def discard(self, job: Job) -> None:
        if self._jobs.pop(job.id, None):
            del self._ranks[bisect_left(self._ranks, _rank(job))]

    def __iter__(self) -> Iterator[Job]:
        return (self._jobs[id] for _, id in self._ranks)

    def __contains__(self, id: int) -> bool:
        return id in self._jobs

    def __len__(self) -> int:
        return len(self._jobs)
