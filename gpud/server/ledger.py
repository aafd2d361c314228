"""Drives the engine for the daemon: each event's records are journalled and synced, and only then acted on."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from gpuctl.protocol import mentions
from gpuctl.protocol.units import printable
from gpuctl.protocol.wire import Refusal
from gpud.core import events
from gpud.core.effects import Effect
from gpud.core.engine import Engine, Step
from gpud.core.state import sweeps
from gpud.core.state.model import Job
from gpud.core.state.records import Cleared, Record
from gpud.host.process import procfs
from gpud.store.store import Store

log = logging.getLogger(__name__)


class Ledger:
    def __init__(self, store: Store, engine: Engine) -> None:
        self._store, self._engine = store, engine
        self.table = engine.table
        self.before_sync: Callable[[list[Record]], None] = lambda records: None
        self.after_step: Callable[[list[Record], list[Effect]], None] = lambda records, effects: None
        self._unwritten: list[Record] = []  # applied, and not yet on disk

    def handle(self, event: events.Event) -> list[Record]:
        """Returns the records that came of it. A request for a new duty is refused if they cannot be written."""
        step = self._engine.handle(event, procfs.now())
        self._complete(step)
        if not step.proposal:
            return step.records
        if not self._write(step.proposal):
            raise Refusal(
                f"cannot accept anything new: {self.table.unwritable}",
                "running jobs go on; try again when an admin has freed space or mended the disk",
                "disk",
            )
        self._complete(self._engine.handle(events.ProposalWritten(step.proposal), procfs.now()), step.proposal)
        return step.proposal

    def catch_up(self) -> bool:
        """Write what is owed, and say whether the journal now has all of the state."""
        self.handle(events.Continue())
        return not self._unwritten or self._write([])

    def _complete(self, step: Step, written: list[Record] | None = None) -> None:
        """If the disk is full, the step's records are written later, and its effects carried out now all the same."""
        self._log(step)
        self._unwritten += step.records
        # A lost Cleared costs one more look at the GPU, which is not worth a sync between two jobs.
        if not all(isinstance(record, Cleared) for record in step.records):
            self._write([])
        self.after_step((written or []) + step.records, step.effects)

    def _write(self, proposal: list[Record]) -> bool:
        records = self._unwritten + proposal
        self.before_sync(records)
        try:
            self._store.append(records)
        except OSError as error:
            # The first failure gives a note for the audit trail, with which `catch_up` then tests the disk.
            self._handle_unwritten(events.DiskFailed(f"the journal cannot be written ({error.strerror})"))
            return False
        self._unwritten = []
        if self.table.unwritable:
            log.warning("the journal can be written again")
            self._handle_unwritten(events.DiskRecovered())
        return True

    def _handle_unwritten(self, event: events.DiskFailed | events.DiskRecovered) -> None:
        step = self._engine.handle(event, procfs.now())
        self._log(step)
        self._unwritten += step.records
        self.after_step(step.records, step.effects)

    def _log(self, step: Step) -> None:
        for event in step.audit:
            subject = f"job {event.job} ({event.user}): " if event.job else ""
            log.info("%s", printable(subject + mentions.plain(event.text)))

    def job(self, id: int, task: int | None = None) -> Job:
        """A job, live or ended. A task that has not become a job is made up, and has its sweep's id."""
        job = self.find(id)
        if job is None:
            hint = f"see jobs with `{mentions.LS}` and `{mentions.HISTORY}`"
            raise Refusal(f"cannot find job {mentions.job(id)}", hint, "unknown")
        if task is None:
            return job
        if job.sweep and sweeps.is_to_come(job, task):
            made_up = sweeps.task_of(job, task, job.id)
            return made_up if job.live else replace(made_up, state="cancelled", ended=job.ended, reason=job.reason)
        if found := self.find_task(job, task):
            return found
        why = "that sweep has no such task" if job.sweep else f"job {job.marked_id} is no sweep"
        ref = mentions.job(f"{id}.{task}")
        raise Refusal(f"cannot find task {ref}: {why}", f"see `gpuctl show {job.marked_id}`", "unknown")

    def find(self, id: int) -> Job | None:
        return self.table.state.jobs.get(id) or self._store.history.job(id)

    def find_task(self, sweep: Job, task: int) -> Job | None:
        """None unless it has become a job, and is still remembered."""
        found = self.by_key(sweep.spec.uid, sweeps.task_key(sweep, task))
        return found if found and found.parent == sweep.id else None

    def retries_of(self, ids: list[int]) -> dict[int, list[int]]:
        """For each of these jobs that has been retried, the new jobs' ids in order."""
        found: dict[int, list[int]] = {}
        with suppress(Refusal):  # a damaged history must not stop a listing
            found = self._store.history.retries_of(ids) if ids else {}
        for id in self.table.state.retries.keys() & ids:
            found[id] = sorted({*found.get(id, ()), *self.table.state.retries[id]})
        return found

    def by_key(self, uid: int, key: str) -> Job | None:
        with suppress(Refusal):  # a damaged history must not stop new jobs
            return self.table.state.by_key.get((uid, key)) or self._store.history.by_key(uid, key)
        return None
