"""Reads the snapshot and the journal back. Anything doubtful is an error: gpud never silently starts empty."""

from collections.abc import Iterator
from pathlib import Path

from gpuctl.wire import Refusal
from gpud.core import plain, records
from gpud.core.records import Record
from gpud.core.state import Snapshot
from gpud.store import frames
from gpud.store.folder import Folder


def scan(file: Path, data: bytes) -> Iterator[frames.Frame | frames.Gap]:
    try:
        yield from frames.scan(data)
    except frames.NewerFormat as error:
        raise _too_new(file, str(error)) from None


def _too_new(file: Path, why: str) -> Refusal:
    return Refusal(f"cannot load {file}: {why}", "a newer gpud wrote it; install that version again")


def decode(file: Path, frame: frames.Frame) -> list[Record]:
    try:
        return [records.load(record) for record in frame.body]
    except plain.Mismatch as error:
        raise _too_new(file, f"at offset {frame.offset}, {error}") from None


def read_snapshot(folder: Folder) -> tuple[int, Snapshot]:
    """The snapshot, and the number of the last frame that it includes."""
    data = folder.read(folder.snapshot)
    if data is None:
        return 0, Snapshot()
    items = list(scan(folder.snapshot, data))
    if len(items) != 1 or isinstance(items[0], frames.Gap):
        offset = next((item.offset for item in items if isinstance(item, frames.Gap)), len(data))
        raise folder.damaged(folder.snapshot, f"it is damaged at offset {offset}")
    try:
        return items[0].seq, plain.load(Snapshot, items[0].body)
    except plain.Mismatch as error:
        raise _too_new(folder.snapshot, str(error)) from None


def read_journal(folder: Folder, data: bytes, after: int) -> Iterator[frames.Frame | frames.Gap]:
    """The frames that follow number `after`, and last a torn tail if there is one."""
    for item in scan(folder.journal, data):
        if isinstance(item, frames.Gap):
            if not item.torn:
                raise folder.damaged(folder.journal, f"it is damaged at offset {item.offset}")
            yield item
        elif item.seq > (after if item.offset == frames.HEADER_SIZE else after + 1):
            # The first frame is empty, and has the number of the snapshot that the journal follows.
            lost = f"what came before offset {item.offset} is missing (was the snapshot removed?)"
            raise folder.damaged(folder.journal, lost)
        elif item.seq == after + 1:
            after = item.seq
            yield item
