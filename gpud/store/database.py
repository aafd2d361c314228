"""The SQLite file of the history: its tables, connections to it, and what is wrong with it.

It has a write-ahead log, so that a look-up by id on the loop never waits for a thread that reads or writes at length.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from gpuctl.protocol.wire import Refusal

_TABLES = """
BEGIN;
CREATE TABLE IF NOT EXISTS jobs (
    id INTEGER PRIMARY KEY, user TEXT, ended REAL, key TEXT, parent INTEGER, sweep INTEGER, data BLOB
);
CREATE INDEX IF NOT EXISTS jobs_by_key ON jobs (key);
CREATE INDEX IF NOT EXISTS jobs_by_end ON jobs (ended);
CREATE TABLE IF NOT EXISTS events (seq INTEGER PRIMARY KEY, time REAL, job INTEGER, user TEXT, data BLOB);
CREATE INDEX IF NOT EXISTS events_by_job ON events (job);
CREATE INDEX IF NOT EXISTS events_by_user ON events (user);
CREATE INDEX IF NOT EXISTS events_by_time ON events (time);
CREATE TABLE IF NOT EXISTS bases (id INTEGER PRIMARY KEY, user TEXT, last_job INTEGER, data BLOB);
CREATE INDEX IF NOT EXISTS bases_by_user ON bases (user);
CREATE TABLE IF NOT EXISTS sizes (user TEXT PRIMARY KEY, bytes INTEGER);
CREATE TABLE IF NOT EXISTS retries (job INTEGER PRIMARY KEY, earlier INTEGER);
CREATE INDEX IF NOT EXISTS retries_by_earlier ON retries (earlier);
COMMIT;
"""
# Each holds all that a listing asks about, so that the search for a page reads no job that it leaves out.
_INDEXES = """
CREATE INDEX IF NOT EXISTS jobs_listed ON jobs (id, ended, parent, sweep);
CREATE INDEX IF NOT EXISTS jobs_listed_by_user ON jobs (user, id, ended, parent, sweep);
"""
# The bytes that each user's rows take. A row's columns and index entries come to about 100.
_SIZES = """
INSERT INTO sizes SELECT user, sum(length(data) + 100) FROM {table} WHERE user NOT NULL GROUP BY +user
    ON CONFLICT (user) DO UPDATE SET bytes = bytes + excluded.bytes;
CREATE TRIGGER {table}_added AFTER INSERT ON {table} WHEN new.user NOT NULL BEGIN
    INSERT INTO sizes VALUES (new.user, length(new.data) + 100)
        ON CONFLICT (user) DO UPDATE SET bytes = bytes + excluded.bytes;
END;
CREATE TRIGGER {table}_removed AFTER DELETE ON {table} BEGIN
    UPDATE sizes SET bytes = bytes - length(old.data) - 100 WHERE user = old.user;
END;
"""
VERSION = 1  # a file from release 0.1.0 has 0


class Damaged(Exception):
    """A row cannot be decoded."""


class Database:
    def __init__(self, file: Path) -> None:
        self.file = file
        self._kept: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._damage: str | None = None  # it lasts until the file is replaced
        self._trouble: str | None = None  # such as a full disk; it lasts until a write succeeds

    @property
    def problem(self) -> str | None:
        """What is wrong, and the remedy."""
        if self._damage:
            remedy = "an admin should move that file away, and gpud then begins a new history"
            return f"the history in {self.file} is damaged ({self._damage}), and snapshots need it; {remedy}"
        if self._trouble:
            remedy = "an admin should free space on its disk, or mend that"
            return f"the history in {self.file} cannot be used ({self._trouble}), and snapshots need it; {remedy}"
        return None

    @property
    def is_damaged(self) -> bool:
        return self._damage is not None

    def notice_replacement(self) -> bool:
        """Whether an admin has moved or replaced the file. Call it on the loop."""
        try:
            inode = self.file.stat().st_ino
        except OSError:
            inode = None
        before, self._inode = self._inode, inode
        if before in (None, inode):
            return False
        self.close()
        self._damage = self._trouble = None
        return True

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Turns a failure into a Refusal, and remembers it."""
        try:
            yield
        except (sqlite3.Error, OSError, Damaged) as error:
            if isinstance(error, sqlite3.OperationalError | OSError):
                self._trouble = str(error)
            else:
                self._damage = str(error)
            what, _, remedy = (self.problem or "").rpartition("; ")
            raise Refusal(f"cannot look at the past: {what}", f"live jobs go on; {remedy}") from None

    def kept_connection(self) -> sqlite3.Connection | None:
        """For quick look-ups on the loop. None while there is no history."""
        self.notice_replacement()
        if self._kept is None and self._inode is not None:
            self._kept = self._connect()
        return self._kept

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection | None]:
        """A connection for one thread. None while there is no history."""
        with self.guarded():
            db = self._connect() if self.file.exists() else None
            try:
                yield db
            finally:
                if db:
                    db.close()

    def _connect(self) -> sqlite3.Connection | None:
        db = sqlite3.connect(self.file)
        try:
            if db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                return db
        except sqlite3.Error:
            db.close()
            raise
        db.close()  # a writer has only just made the file
        return None

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """One transaction. Only one thread may write at a time."""
        with self.guarded():
            is_new = not self.file.exists()
            if is_new:  # closing a descriptor of a file that SQLite has open would drop its locks
                os.close(os.open(self.file, os.O_CREAT | os.O_WRONLY | os.O_NOFOLLOW, 0o600))
            with closing(sqlite3.connect(self.file)) as db:
                # Without the last, a row that is replaced would be counted twice.
                db.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA recursive_triggers=ON")
                if not (is_current(db) and has_retries(db)):
                    db.executescript(_TABLES)
                if is_new:
                    upgrade(db)
                with db:
                    yield db
                db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            self._trouble = None

    def close(self) -> None:
        if self._kept is not None:
            self._kept.close()
            self._kept = None


def is_current(db: sqlite3.Connection) -> bool:
    return bool(db.execute("PRAGMA user_version").fetchone()[0] >= VERSION)


def has_retries(db: sqlite3.Connection) -> bool:
    """Releases before 0.4.0 made no such table."""
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = 'retries'").fetchall())


def upgrade(db: sqlite3.Connection) -> None:
    """It reads every row. Until it is done, listings are only slower."""
    if not is_current(db):
        sizes = "".join(_SIZES.format(table=table) for table in ("jobs", "events", "bases"))
        db.executescript(f"{_INDEXES} BEGIN; {sizes} PRAGMA user_version={VERSION}; COMMIT;")
