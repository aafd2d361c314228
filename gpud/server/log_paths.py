"""Where a submitted job's logs are. Only its keeper opens them, as its owner."""

import os

from gpuctl.protocol import templates
from gpud.core.state.model import Job


def of_output(job: Job) -> bytes | None:
    """A sweep's keeps the placeholders in which its tasks differ."""
    batch = job.spec.batch
    if batch is None:
        return None
    if not batch.own_log:
        return _filled_path(job, batch.log)
    ending = b".{task}" if job.sweep else b""
    if batch.params or (job.sweep and job.sweep.axes):
        ending += templates.fill_path(b".{params}", _values_for_paths(job))
    return batch.log + job.ref.encode() + ending + b".log"


def of_errors(job: Job) -> bytes | None:
    batch = job.spec.batch
    return _filled_path(job, batch.error_log) if batch and batch.error_log else None


def _filled_path(job: Job, path: bytes) -> bytes:
    assert job.spec.batch
    if not job.spec.batch.fills_logs:
        return templates.fill(path, templates.of_task(job.task, {}))
    return templates.fill_path(path, _values_for_paths(job) | templates.of_task(job.task, job.params))


def _values_for_paths(job: Job) -> dict[bytes, bytes]:
    values = {b"sweep": b"%d" % (job.parent or job.id), b"host": os.fsencode(os.uname().nodename)}
    if job.sweep:
        return values
    program = os.path.basename(job.spec.command[0]) if job.spec.command else b""
    return values | {
        b"id": job.ref.encode(),
        b"job": b"%d" % job.id,
        b"name": job.spec.name.encode() if job.spec.name else program,
        b"params": b",".join(name.encode() + b"=" + value for name, value in job.params.items()),
    }
