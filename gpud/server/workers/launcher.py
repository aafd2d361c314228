"""Starts the keeper of each submitted job whose turn has come.

Nothing is journalled for that. The keeper asks to begin as gpuctl does, and only one is ever granted, so a crash at any
step leaves the job either still queued or started once. core/jobs/launch_failures.py says what a failure leads to.
"""

import asyncio
from functools import partial
from pathlib import Path

import msgpack

from gpuctl.protocol.replies import Message
from gpuctl.protocol.units import format_time
from gpuctl.protocol.wire import LASTING, STEP, TURNED_AWAY
from gpud.core import events
from gpud.core.state import lifecycle
from gpud.core.state.model import Job
from gpud.host.process import procfs
from gpud.host.spawn import as_user
from gpud.server import log_paths, views
from gpud.server.ledger import Ledger
from gpud.server.workers.enforcer import Enforcer
from gpud.server.workers.tasks import Spawn
from gpud.store.folder import Folder
from gpud.store.launches import Launches
from gpud.store.receipts import Receipts

START_SECONDS = 120.0  # an automounter may take a good part of this
PROMPT_SECONDS = 5.0  # for so long, GPUs are set aside for a launch
_HANGS = {
    None: "its keeper is slow to start",
    "session": "its owner's session is slow to open, as while a boot waits for the home folders",
    "account": "the look-up of its account hangs",
    "folder": "its folder hangs, as on a mount that does not answer",
    "log": "its log hangs, as on a mount that does not answer",
    "terminal": "tmux hangs",
    "begin": "its keeper got no answer",
}


def stored_order(launches: Launches, job: Job) -> Message:
    """The owner's `identity`, and the `payload` that their gpuctl packed."""
    data = launches.get(job.spec.launch or "")
    if data is None:
        raise FileNotFoundError(0, "its stored environment is missing or damaged")
    return {**msgpack.unpackb(data), "user": job.spec.user}


def _step(said: as_user.Said) -> str | None:
    """The step that a keeper is at. Its first words come once it has become the job's owner."""
    steps = [line.removeprefix(STEP) for line in said.lines if line.startswith(STEP)]
    if steps:
        return steps[-1]
    return "account" if said.pid else None


class Launcher:
    def __init__(self, ledger: Ledger, enforcer: Enforcer, state: Folder, socket: Path, spawn: Spawn) -> None:
        self._ledger, self._table = ledger, ledger.table
        self._socket, self._spawn, self._enforcer = socket, spawn, enforcer
        self._fork_server = as_user.ForkServer(enforcer.shelter)
        self.launches, self.receipts = Launches(state), Receipts(state)
        self._starting: dict[tuple[int, int], as_user.Said] = {}  # by id and attempt
        self._awaiting_session: set[int] = set()
        self._retries: dict[int, asyncio.TimerHandle] = {}
        self._took: dict[int, float] = {}  # by uid: how long the last launch took that got through
        self._stale_receipts, self._disk_failed_until = True, 0.0

    def clean_up(self, job: Job) -> None:
        """An attempt of the job is over."""
        if job.spec.launch:
            self.launches.touch(job.spec.launch)
            self._stale_receipts = True

    def tick(self) -> None:
        self._fork_server.rest()
        if self._table.unwritable:  # keepers wait that out, and then need a moment to ask again
            self._disk_failed_until = procfs.now().uptime + 10
        if self._stale_receipts and not self._table.unwritable:
            self._stale_receipts = False
            self.receipts.collect(self._table.state.jobs)

    def launch(self, job: Job) -> None:
        """The job has an offer."""
        if (job.id, job.attempt) not in self._starting:
            self._starting[job.id, job.attempt] = as_user.Said()
            self._spawn(self._launch(job, job.attempt))
        # Where each launch is slow, as with a distant directory, it must not lose its GPUs each time.
        prompt = max(PROMPT_SECONDS, 2 * self._took.get(job.spec.uid, 0))
        asyncio.get_running_loop().call_later(prompt, self._on_delay, job, self._starting[job.id, job.attempt])

    async def _launch(self, job: Job, attempt: int) -> None:
        if retry := self._retries.pop(job.id, None):
            retry.cancel()
        self._awaiting_session.add(job.id)
        await self._enforcer.prepare_launch(job)
        self._awaiting_session.discard(job.id)
        began = procfs.now().uptime
        problem = await self._try(job, self._starting[job.id, attempt])
        del self._starting[job.id, attempt]
        if job.lease or problem == TURNED_AWAY:
            self._took[job.spec.uid] = procfs.now().uptime - began
        if not lifecycle.is_waiting(job) or job.attempt != attempt:
            return
        if problem != TURNED_AWAY:
            self._ledger.handle(
                events.LaunchFailed(job, problem.removeprefix(LASTING), problem.startswith(LASTING), began)
            )
        elif job.postponed:
            self._retry(job)
        elif job.id in self._table.offers:
            self.launch(job)  # the first offer went bad, and this one came while its keeper was leaving

    def _on_delay(self, job: Job, said: as_user.Said) -> None:
        is_under_way = self._starting.get((job.id, job.attempt)) is said and job.id in self._table.state.queue
        step = "session" if job.id in self._awaiting_session else _step(said)
        if is_under_way and step != "begin":
            self._ledger.handle(events.LaunchHangs(job, _HANGS.get(step, _HANGS[None])))

    def retry_after(self, job: Job, seconds: float) -> None:
        self._retries[job.id] = asyncio.get_running_loop().call_later(seconds, self._retry, job)

    def _retry(self, job: Job) -> None:
        self._retries.pop(job.id, None)
        self._ledger.handle(events.LaunchMayBeRetried(job))

    async def _try(self, job: Job, said: as_user.Said, again: bool = True) -> str:
        """Why the keeper did not start the job, if it did not."""
        attempt = job.attempt

        def spared() -> bool:
            return bool(job.lease) or job.attempt > attempt or procfs.now().uptime < self._disk_failed_until

        try:
            # The launch is on the journal's disk, which the loop waits for anyway.
            order = self._order(job) | stored_order(self.launches, job)
        except OSError as error:
            lasting = LASTING if isinstance(error, FileNotFoundError) else ""
            return f"{lasting}cannot start its keeper: {error.strerror}"
        try:
            await self._fork_server.start(order, partial(self.receipts.open, job), said, START_SECONDS, spared)
        except TimeoutError:
            return f"{_HANGS.get(_step(said), _HANGS[None])}, for {format_time(START_SECONDS)}"
        except OSError as error:
            if again and isinstance(error, ChildProcessError | ConnectionError):
                return await self._try(job, said, again=False)
            return f"cannot start its keeper: {error.strerror}"
        last = said.lines[-1] if said.lines else ""
        return last if last and not last.startswith(STEP) else "its keeper died"

    def _order(self, job: Job) -> Message:
        assert job.spec.batch
        return {
            "title": f"gpu-keeper job {job.id}",
            "socket": bytes(self._socket),
            "job": job.id,
            "key": job.spec.key,
            "attempt": job.attempt,
            "task": job.task,
            "command": job.spec.command,
            "cwd": job.spec.cwd,
            "log": log_paths.of_output(job),
            "own_log": job.spec.batch.own_log,
            "terminal": views.terminal_name(job),
            "steps": True,
            "error_log": log_paths.of_errors(job),
            "overwrite": job.spec.batch.overwrite and job.attempt == 1,
            "name": job.spec.name,
            "sweep": job.parent,
            "params": job.params,
            "demand": views.demand_of(self._table, job),
        }
