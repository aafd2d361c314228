"""Fetches what is still to be mended of a job or a sweep, once its retries are taken into account."""

from dataclasses import dataclass

from gpuctl.client import history
from gpuctl.client.backend import Backend
from gpuctl.client.job_request import JobRef
from gpuctl.protocol.replies import Job


@dataclass(frozen=True)
class Failures:
    runs: list[Job]  # the last run of each task that is left, unless it was cancelled before it became a job
    is_cut: bool  # there are more such runs
    left: int
    mended: int
    retrying: int
    under_way: list[int]
    family: list[int]


def of(backend: Backend, job: Job, most: int | None = None) -> Failures:
    """With `most`, it stops after about so many runs."""
    ref = JobRef.of(job)
    page = backend.failures(ref, limit=most)
    runs = page["jobs"]
    while page["more"] and (most is None or len(runs) < most):
        page = backend.failures(ref, after=page["after"])
        runs += page["jobs"]
    counts = page["left"], page["mended"], page["retrying"]
    return Failures(runs, page["more"], *counts, page["under_way"], page["family"])


def cancelled_dependants(backend: Backend, user: str, first: int, most: int | None = None) -> list[Job]:
    """The caller's jobs after job `first` that were cancelled for want of another, and have not been retried.

    They are in the order of their ids. With `most`, only so many of the user's newest jobs are looked at.
    """
    since = backend.job(JobRef(first))["submitted"]
    cancelled = [job for job in history.ended(backend, user, since, False, most) if job.get("cause") == "dependency"]
    return [job for job in reversed(cancelled) if job["access"] and not job.get("retried_as")]
