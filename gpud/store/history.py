"""Ended jobs and past events, in SQLite. They arrive here just before a snapshot drops them."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgpack

from gpuctl.wire import Refusal
from gpud.core import plain
from gpud.core.model import Event, EventFilter, Job, JobFilter

_SCHEMA = """
CREATE TABLE IF NOT EXISTS jobs (
    id INTEGER PRIMARY KEY, user TEXT, ended REAL, key TEXT, parent INTEGER, sweep INTEGER, data BLOB
);
CREATE INDEX IF NOT EXISTS jobs_by_key ON jobs (key);
CREATE INDEX IF NOT EXISTS jobs_by_end ON jobs (ended);
CREATE TABLE IF NOT EXISTS events (seq INTEGER PRIMARY KEY, time REAL, job INTEGER, user TEXT, data BLOB);
CREATE INDEX IF NOT EXISTS events_by_job ON events (job);
CREATE INDEX IF NOT EXISTS events_by_user ON events (user);
CREATE INDEX IF NOT EXISTS events_by_time ON events (time);
"""


def _row(job: Job) -> tuple[object, ...]:
    key, data = f"{job.spec.uid} {job.spec.key}", msgpack.packb(plain.dump(job))
    return job.id, job.spec.user, job.ended, key, job.parent, bool(job.sweep), data


class History:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._db: sqlite3.Connection | None = None

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            if self._db is None:
                os.close(os.open(self._file, os.O_CREAT | os.O_WRONLY | os.O_NOFOLLOW, 0o600))
                self._db = sqlite3.connect(self._file)
                self._db.executescript(_SCHEMA)
            with self._db:
                yield self._db
        except (sqlite3.Error, OSError) as error:
            self.close()
            raise Refusal(
                f"cannot use the history in {self._file}: {error}",
                "an admin should check the disk; a damaged history can be moved away, and live jobs go on",
            ) from None

    def _select(self, query: str, *values: object) -> list[Any]:
        if not self._file.exists():
            return []
        with self._transaction() as db:
            return [row[0] for row in db.execute(query, values)]

    def add(self, jobs: list[Job], events: list[Event]) -> None:
        """Adding the same again changes nothing."""
        with self._transaction() as db:
            db.executemany(
                "INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?)",
                map(_row, jobs),
            )
            db.executemany(
                "INSERT OR REPLACE INTO events VALUES (?, ?, ?, ?, ?)",
                ((e.seq, e.time, e.job, e.user, msgpack.packb(plain.dump(e))) for e in events),
            )

    def _jobs(self, tests: dict[str, object], limit: int = 1) -> list[Job]:
        given = {test: value for test, value in tests.items() if value is not None}
        query = f"SELECT data FROM jobs WHERE {' AND '.join(given)} ORDER BY id DESC LIMIT ?"
        return [plain.load(Job, msgpack.unpackb(row)) for row in self._select(query, *given.values(), limit)]

    def job(self, id: int) -> Job | None:
        return next(iter(self._jobs({"id = ?": id})), None)

    def by_key(self, uid: int, key: str) -> Job | None:
        return next(iter(self._jobs({"key = ?": f"{uid} {key}"})), None)

    def jobs(self, wanted: JobFilter, before: int, limit: int) -> list[Job]:
        """Up to `limit` jobs with ids below `before`, the newest first."""
        level = "sweep = ?" if wanted.tasks else "coalesce(parent, 0) = ?"
        return self._jobs({"id < ?": before, level: 0, "user = ?": wanted.user, "ended >= ?": wanted.since}, limit)

    def prune(self, before: float, most: int) -> int:
        """Forget up to `most` old jobs, and as many events. Returns how many rows went."""
        if not self._file.exists():
            return 0
        with self._transaction() as db:
            delete = "DELETE FROM {0} WHERE rowid IN (SELECT rowid FROM {0} WHERE {1} < ? LIMIT ?)"
            tables = (("jobs", "ended"), ("events", "time"))
            return sum(db.execute(delete.format(*table), (before, most)).rowcount for table in tables)

    def events(self, wanted: EventFilter, after: int, before: int, limit: int, newest: bool) -> list[Event]:
        """Up to `limit` events between two numbers, in order: the first of them, or the `newest`."""
        tests = {
            "seq > ?": after,
            "seq < ?": before,
            "job = ?": wanted.job,
            "user = ?": wanted.user,
            "time >= ?": wanted.since,
        }
        given = {test: value for test, value in tests.items() if value is not None}
        order = "DESC" if newest else "ASC"
        query = f"SELECT data FROM events WHERE {' AND '.join(given)} ORDER BY seq {order} LIMIT ?"
        events = [plain.load(Event, msgpack.unpackb(row)) for row in self._select(query, *given.values(), limit)]
        return events[::-1] if newest else events

    def last_ids(self) -> tuple[int, int]:
        """The highest job id and event number that the history has heard of."""
        job, event = (self._select(f"SELECT max({column}) FROM events") or [0] for column in ("job", "seq"))
        return job[0] or 0, event[0] or 0

    def close(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None
