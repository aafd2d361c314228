"""Ended jobs and past events. They arrive here just before a snapshot drops them.

`job`, `by_key` and `retries_of` read a few pages, and may be called on the loop. Every other method may take long.
"""

import sqlite3
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import msgpack

from gpuctl.protocol.units import commas
from gpud.core.state import codec
from gpud.core.state.model import AuditEvent, AuditFilter, Job, JobFilter
from gpud.store import database, delta
from gpud.store.database import Database

T = TypeVar("T", Job, AuditEvent)

LARGE_ROW = 2048  # bytes; a larger job is stored as its difference from an earlier one
_DIFFERENCE = b"\xc1"  # msgpack never uses this byte
FEW = 20_000  # jobs that are worth sorting, rather than walking all ids


def _given(tests: dict[str, object]) -> tuple[str, list[object]]:
    """A WHERE clause of the tests that have a value, and those values."""
    given = {test: value for test, value in tests.items() if value is not None}
    return " AND ".join(given), list(given.values())


def _stored_form(db: sqlite3.Connection, job: Job) -> bytes:
    data = bytes(msgpack.packb(codec.brief(job)))
    if len(data) <= LARGE_ROW:
        return data
    user = job.spec.user
    id, base = db.execute("SELECT id, data FROM bases WHERE user = ? ORDER BY id DESC", [user]).fetchone() or (0, b"")
    if len(changes := delta.difference(base, data)) >= len(data) // 2:
        id = db.execute("INSERT INTO bases (user, last_job, data) VALUES (?, 0, ?)", [user, data]).lastrowid
        changes = delta.difference(data, data)
    db.execute("UPDATE bases SET last_job = max(last_job, ?) WHERE id = ?", [job.id, id])
    return _DIFFERENCE + bytes(msgpack.packb([id, changes]))


def _whole(db: sqlite3.Connection, stored: bytes) -> bytes:
    try:
        if not stored.startswith(_DIFFERENCE):
            return stored
        id, changes = msgpack.unpackb(stored[1:])
        (base,) = db.execute("SELECT data FROM bases WHERE id = ?", [id]).fetchone()
        return delta.restore(base, changes)
    except (AttributeError, TypeError, ValueError):
        raise database.Damaged("a job in it cannot be read") from None


def _job_index(db: sqlite3.Connection, wanted: JobFilter) -> str:
    """SQLite cannot know how many jobs ended lately, and its guess can cost it the whole table."""
    if wanted.since is not None:
        counting = "SELECT count(*) FROM (SELECT 1 FROM jobs WHERE ended >= ? LIMIT ?)"
        if db.execute(counting, [wanted.since, FEW]).fetchone()[0] < FEW:
            return "INDEXED BY jobs_by_end"
    if not database.is_current(db):
        return "NOT INDEXED"
    return "INDEXED BY jobs_listed" if wanted.user is None else "INDEXED BY jobs_listed_by_user"


class History:
    def __init__(self, file: Path) -> None:
        self.database = Database(file)
        self.sizes: dict[str, int] = {}  # bytes by user, as of the last write

    def decode(self, kind: type[T], row: bytes) -> T:
        with self.database.guarded():
            try:
                return codec.load(kind, msgpack.unpackb(row))
            except (TypeError, ValueError) as error:
                raise database.Damaged(f"a row cannot be read: {error}") from None

    def job(self, id: int) -> Job | None:
        return self._look_up("id", id)

    def by_key(self, uid: int, key: str) -> Job | None:
        return self._look_up("key", f"{uid} {key}")

    def retries_of(self, ids: list[int]) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        with self.database.guarded():
            db = self.database.kept_connection()
            if db is None or not database.has_retries(db):
                return {}
            query = f"SELECT earlier, job FROM retries WHERE earlier IN ({commas(ids)}) ORDER BY job"
            for earlier, job in db.execute(query).fetchall():
                found.setdefault(earlier, []).append(job)
        return found

    def _look_up(self, column: str, value: object) -> Job | None:
        with self.database.guarded():
            if (db := self.database.kept_connection()) is None:
                return None
            rows = db.execute(f"SELECT data FROM jobs WHERE {column} = ? ORDER BY id DESC LIMIT 1", [value]).fetchall()
            return self.decode(Job, _whole(db, rows[0][0])) if rows else None

    def jobs(self, wanted: JobFilter, before: int, limit: int, room: int) -> list[tuple[int, bytes]]:
        """The ids and rows of up to `limit` jobs below `before`, the newest first, until `room` bytes are passed."""
        level = "sweep = ?" if wanted.tasks else "coalesce(parent, 0) = ?"
        where, values = _given({"id < ?": before, level: 0, "user = ?": wanted.user, "ended >= ?": wanted.since})
        rows = []
        with self.database.reading() as db:
            if db is None:
                return []
            ids = f"SELECT id FROM jobs {_job_index(db, wanted)} WHERE {where} ORDER BY id DESC LIMIT ?"
            query = f"SELECT id, data FROM jobs WHERE id IN ({ids}) ORDER BY id DESC"
            for id, stored in db.execute(query, [*values, limit]):
                rows.append((id, row := _whole(db, stored)))
                if (room := room - len(row)) < 0:
                    break
        return rows

    def events(self, wanted: AuditFilter, after: int, before: int, limit: int, newest: bool) -> list[bytes]:
        """The rows of up to `limit` events between two numbers, in order: the first of them, or the `newest`."""
        with self.database.reading() as db:
            if db is None:
                return []
            if wanted.since is not None and wanted.job is None and not after:
                earliest = "SELECT min(seq) FROM events INDEXED BY events_by_time WHERE time >= ?"
                after = (db.execute(earliest, [wanted.since]).fetchone()[0] or before) - 1
            # A + keeps SQLite from using that column's index.
            by_user = "user = ?" if wanted.job is None else "+user = ?"
            tests = {"job = ?": wanted.job, by_user: wanted.user, "+time >= ?": wanted.since}
            where, values = _given({"seq > ?": after, "seq < ?": before, **tests})
            query = f"SELECT data FROM events WHERE {where} ORDER BY seq {'DESC' if newest else 'ASC'} LIMIT ?"
            rows = [row for (row,) in db.execute(query, [*values, limit])]
        return rows[::-1] if newest else rows

    def last_ids(self) -> tuple[int, int]:
        """The highest job id and event number that the history has heard of."""
        with self.database.reading() as db:
            if db is None:
                return 0, 0
            job, event = (db.execute(f"SELECT max({column}) FROM events").fetchone()[0] for column in ("job", "seq"))
        return job or 0, event or 0

    def add(self, jobs: Iterable[Job], events: Iterable[AuditEvent]) -> None:
        """Adding the same again changes nothing."""
        with self.database.writing() as db:
            for job in jobs:
                key = f"{job.spec.uid} {job.spec.key}"
                row = job.id, job.spec.user, job.ended, key, job.parent, bool(job.sweep), _stored_form(db, job)
                db.execute("INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?)", row)
                if job.retry_of:
                    db.execute("INSERT OR REPLACE INTO retries VALUES (?, ?)", [job.id, job.retry_of])
            db.executemany(
                "INSERT OR REPLACE INTO events VALUES (?, ?, ?, ?, ?)",
                ((e.seq, e.time, e.job, e.user, msgpack.packb(codec.brief(e))) for e in events),
            )
            self._count(db)

    def upgrade(self) -> None:
        """Give a history from an earlier release its indexes and sizes."""
        self.sizes = {}
        if self.database.file.exists():
            with self.database.writing() as db:
                database.upgrade(db)
                self._count(db)

    def prune(self, before: float, now: float, most: int) -> int:
        """Forget up to `most` old events, and as many jobs. Returns how many rows went.

        An event that came after one which is kept is not old: the clock was behind. A job stays with its events.
        """
        if not self.database.file.exists():
            return 0
        with self.database.writing() as db:
            oldest_kept = "SELECT seq FROM events WHERE time BETWEEN ? AND ? ORDER BY time LIMIT 1"
            (first_kept,) = db.execute(oldest_kept, [before, now]).fetchone() or [1 << 62]
            events = "SELECT seq FROM events WHERE time < ? AND +seq < ? LIMIT ?"
            gone = db.execute(f"DELETE FROM events WHERE seq IN ({events})", [before, first_kept, most]).rowcount
            if gone < most:
                jobs = "SELECT id FROM jobs WHERE ended < ? AND NOT EXISTS (SELECT 1 FROM events WHERE job = jobs.id)"
                gone += db.execute(f"DELETE FROM jobs WHERE id IN ({jobs} LIMIT ?)", [before, most]).rowcount
            if gone:
                db.execute("DELETE FROM retries WHERE NOT EXISTS (SELECT 1 FROM jobs WHERE id = retries.job)")
                db.execute("DELETE FROM bases WHERE last_job < (SELECT coalesce(min(id), 1 << 62) FROM jobs)")
                self._count(db)
            return gone

    def _count(self, db: sqlite3.Connection) -> None:
        self.sizes = dict(db.execute("SELECT user, bytes FROM sizes").fetchall())

    def close(self) -> None:
        self.database.close()
