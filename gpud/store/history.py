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
from gpud.core.model import Event, EventFilter, Job

_SCHEMA = """
CREATE TABLE IF NOT EXISTS jobs (id INTEGER PRIMARY KEY, user TEXT, ended REAL, data BLOB);
CREATE TABLE IF NOT EXISTS events (seq INTEGER PRIMARY KEY, time REAL, job INTEGER, user TEXT, data BLOB);
CREATE INDEX IF NOT EXISTS events_by_job ON events (job);
CREATE INDEX IF NOT EXISTS events_by_user ON events (user);
CREATE INDEX IF NOT EXISTS events_by_time ON events (time);
"""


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
                "INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?)",
                ((job.id, job.spec.user, job.ended, msgpack.packb(plain.dump(job))) for job in jobs),
            )
            db.executemany(
                "INSERT OR REPLACE INTO events VALUES (?, ?, ?, ?, ?)",
                ((e.seq, e.time, e.job, e.user, msgpack.packb(plain.dump(e))) for e in events),
            )

    def job(self, id: int) -> Job | None:
        rows = self._select("SELECT data FROM jobs WHERE id = ?", id)
        return plain.load(Job, msgpack.unpackb(rows[0])) if rows else None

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
