"""The one way in which the daemon's state changes: journal, sync, then act."""

import logging
from collections.abc import Callable

from gpuctl.units import printable
from gpuctl.wire import Refusal
from gpud.core.model import Event, EventFilter, Job
from gpud.core.records import Cleared, Noted, Record
from gpud.core.table import Table
from gpud.host import procfs
from gpud.store.store import Store

log = logging.getLogger(__name__)


class Ledger:
    def __init__(self, store: Store, table: Table) -> None:
        self._store = store
        self.table = table
        self.listeners: list[Callable[[Record], None]] = []
        self._unwritten: list[Record] = []  # applied, and not yet on disk

    def promise(self, *records: Record) -> None:
        """Take on a new duty. It happens only if it reaches the disk."""
        self.table.state.check(records[0])
        if not self._write(list(records)):
            raise Refusal(
                f"cannot accept anything new: {self.table.unwritable}",
                "running jobs go on; try again when an admin has freed space or mended the disk",
                "disk",
            )
        self._apply(list(records))
        self._announce(list(records))

    def record(self, records: list[Record]) -> None:
        """Put down what has happened or must end. A full disk cannot stop that, so it is written later."""
        if not records:
            return
        self._apply(records)
        self._unwritten += records
        # A lost Cleared costs one more look at the GPU, which is not worth a sync between two jobs.
        if not all(isinstance(record, Cleared) for record in records):
            self._write([])
        self._announce(records)

    def catch_up(self) -> None:
        """Write what is owed, and take a snapshot if one is due. Called from time to time."""
        if self._unwritten and not self._write([]):
            return
        if self._store.snapshot_due:
            self._store.take_snapshot()

    def _write(self, new: list[Record]) -> bool:
        table = self.table
        try:
            self._store.append(self._unwritten + new)
        except OSError as error:
            first = not table.unwritable
            table.unwritable = f"the journal cannot be written ({error.strerror})"
            if first:
                # This also leaves something for `catch_up` to test the disk with.
                note = Noted(procfs.now().wall, "paused", f"grants are paused: {table.unwritable}")
                self._apply([note])
                self._unwritten.append(note)
                self._announce([note])
            return False
        if table.unwritable:
            log.warning("the journal can be written again")
        self._unwritten, table.unwritable = [], None
        return True

    def _apply(self, records: list[Record]) -> None:
        state = self.table.state
        known = len(state.events)
        for record in records:
            state.apply(record)
        for event in state.events[known:]:
            subject = f"job {event.job} ({event.user}): " if event.job else ""
            log.info("%s", printable(subject + event.text))

    def _announce(self, records: list[Record]) -> None:
        for record in records:
            for listener in self.listeners:
                listener(record)

    def job(self, id: int) -> Job:
        """A job, live or ended."""
        job = self.table.state.jobs.get(id) or self._store.history.job(id)
        if job is None:
            raise Refusal(f"cannot find job {id}", "see live jobs with `gpuctl ls`", "unknown")
        return job

    def events(self, wanted: EventFilter, after: int, limit: int, *, newest: bool = False) -> list[Event]:
        """Up to `limit` events that follow number `after`, in order: the first of them, or the `newest`."""
        state = self.table.state
        oldest = state.events[0].seq if state.events else state.next_event
        events = self._store.history.events(wanted, after, oldest, limit, newest) if after + 1 < oldest else []
        events += filter(wanted.passes, state.events[max(0, after + 1 - oldest) :])
        return events[max(0, len(events) - limit) :] if newest else events[:limit]
