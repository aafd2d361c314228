"""`gpud stop-jobs`: ends the running jobs when the machine shuts down, each as a cancel would.

systemd alone would signal all of a job's processes at once, and allow 90 seconds whatever the job's grace period.
gpud-shutdown.service runs this before systemd stops anything that a job needs in order to save its work.

Nothing is journalled. A keeper that has had SIGTERM leaves a receipt that says so, and the first daemon after
the boot queues that job again.
"""

import asyncio
import logging
import signal
from pathlib import Path

from gpuctl.protocol.units import format_time
from gpuctl.protocol.wire import Refusal
from gpud.core.state import lifecycle
from gpud.core.state.model import Job
from gpud.host.process import pidfd, procfs
from gpud.host.process.tree import Tree
from gpud.host.systemctl import SystemctlError, systemctl, unit_property
from gpud.store.store import Store

log = logging.getLogger(__name__)

DAEMON_SECONDS = 10.0
KILL_SECONDS = 10.0  # a process that outlasts SIGKILL by this long is left to systemd
CLIENT_SECONDS = 3.0
# A keeper takes a command that ended up to a second before the keeper's own SIGTERM for one that the shutdown ended.
KEEPER_DOUBT_SECONDS = 1.1


def stop_jobs(state_dir: Path) -> None:
    """It does nothing unless the machine is shutting down, so stopping its unit by hand harms no job."""
    try:
        if systemctl("is-system-running", check=False).strip() != "stopping":
            log.info("the machine is not shutting down, so the jobs go on")
            return
        daemon = int(unit_property("gpud.service", "MainPID"))
    except SystemctlError as error:
        raise Refusal(f"cannot ask systemd about the shutdown: {error}", "end jobs with `gpuctl cancel`") from None
    asyncio.run(_stop_all(daemon, state_dir))


async def _stop_all(daemon: int, state_dir: Path) -> None:
    await _stop_daemon(daemon)
    await asyncio.gather(*map(_stop, _running_jobs(state_dir)))


async def _stop_daemon(pid: int) -> None:
    """It would take the ending jobs for failed ones, and start others. systemd restarts nothing during a shutdown."""
    if entry := procfs.stat(pid):
        for number in (signal.SIGTERM, signal.SIGKILL):
            pidfd.send(entry.process, number)
            await pidfd.any_death([entry.process], DAEMON_SECONDS)


def _running_jobs(state_dir: Path) -> list[Job]:
    store = Store(state_dir)
    store.close()
    if store.state.boot_id != procfs.boot_id():
        return []  # no daemon has run since the boot, and the pids mean nothing
    return [job for job in store.state.leased.values() if job.lease and job.lease.command]


async def _stop(job: Job) -> None:
    assert job.lease
    assert job.lease.command
    keeper = job.lease.holders[0]
    has_finished = not pidfd.alive(job.lease.command)
    if job.spec.batch and not has_finished:
        pidfd.send(keeper, signal.SIGTERM)

    now = procfs.now().uptime
    kill_at = now + job.lease.grace if job.kill_at is None else max(now, job.kill_at)  # it may be ending already
    if lifecycle.is_suspended(job):
        log.info("ending job %s, which is suspended and has %s, but no GPU", job.ref, format_time(kill_at - now))
    else:
        log.info("ending job %s, which has %s to save its work", job.ref, format_time(kill_at - now))
    processes = Tree(job)
    await processes.terminate()
    if not await processes.await_end(lambda: kill_at, KILL_SECONDS):
        log.warning("job %s has a process that will not die", job.ref)

    if job.spec.client:
        # The keeper of a `run` blocks SIGTERM and waits for a daemon. That would hold up the shutdown.
        await pidfd.any_death([job.spec.client], CLIENT_SECONDS)
        pidfd.send(keeper, signal.SIGKILL)
    elif has_finished:
        await asyncio.sleep(KEEPER_DOUBT_SECONDS)
