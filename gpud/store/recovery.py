"""Reads the snapshot and the journal back. Anything doubtful is an error: gpud never silently starts empty."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from gpuctl.protocol.wire import Refusal
from gpud.core.state import codec, records
from gpud.core.state.durable import Snapshot, State
from gpud.core.state.model import Job
from gpud.core.state.records import Record
from gpud.store import frames
from gpud.store.folder import Folder

PIECE = 1000  # jobs in one frame of a snapshot
# The core trusts what it wrote itself. It raises these for data of the right shape that it never would write.
NONSENSE = (ArithmeticError, AssertionError, LookupError, ValueError)


def scan(file: Path, data: bytes) -> Iterator[frames.Frame | frames.Gap]:
    try:
        yield from frames.scan(data)
    except frames.NewerFormat as error:
        raise _too_new(file, str(error)) from None


def _too_new(file: Path, why: str) -> Refusal:
    return Refusal(f"cannot load {file}: {why}", "a newer gpud wrote it; install that version again")


def decode(file: Path, frame: frames.Frame) -> list[Record]:
    if not isinstance(frame.body, list):
        raise _too_new(file, f"at offset {frame.offset}, the frame is not a list of records")
    try:
        return [records.load(record) for record in frame.body]
    except codec.Mismatch as error:
        raise _too_new(file, f"at offset {frame.offset}, {error}") from None


def state_of(folder: Folder, snapshot: Snapshot) -> State:
    try:
        state = State(snapshot)
    except NONSENSE as error:
        raise folder.damaged(folder.snapshot, f"it makes no sense ({error!r})") from None
    for job in snapshot.jobs:
        for gpu in job.gpus:
            holders = [*state.holders(gpu.uuid), *state.sharers.get(gpu.uuid, ())]
            if any(other is not job and not (job.spec.demand.share and other.spec.demand.share) for other in holders):
                raise folder.damaged(folder.snapshot, f"job {job.id} has GPU {gpu.index}, and so has another")
    return state


def pack_snapshot(seq: int, snapshot: Snapshot, more_jobs: Iterable[Job] = ()) -> bytes:
    """The jobs go in pieces, so that a long queue is never in memory twice. The rest comes last, and marks the end."""
    marker, jobs = frames.new_marker(), chain(snapshot.jobs, more_jobs)
    out = io.BytesIO()
    out.write(frames.header(marker))
    while piece := [codec.brief(job) for job in islice(jobs, PIECE)]:
        out.write(frames.frame(marker, seq, piece))
    out.write(frames.frame(marker, seq, codec.dump(replace(snapshot, jobs=()))))
    return out.getvalue()


def read_snapshot(folder: Folder) -> tuple[int, Snapshot]:
    """The snapshot, and the number of the last frame that it includes."""
    data = folder.read(folder.snapshot)
    if data is None:
        return 0, Snapshot()
    jobs: list[Job] = []
    items = scan(folder.snapshot, data)
    try:
        for item in items:
            if isinstance(item, frames.Frame) and isinstance(item.body, list):
                jobs += (codec.load(Job, job) for job in item.body)
                continue
            if isinstance(item, frames.Gap):
                raise folder.damaged(folder.snapshot, f"it is damaged at offset {item.offset}")
            if extra := next(items, None):
                raise folder.damaged(folder.snapshot, f"it is damaged at offset {extra.offset}")
            rest = codec.load(Snapshot, item.body)
            return item.seq, replace(rest, jobs=(*jobs, *rest.jobs))
    except codec.Mismatch as error:
        raise _too_new(folder.snapshot, str(error)) from None
    raise folder.damaged(folder.snapshot, f"it is damaged at offset {len(data)}")


def read_journal(folder: Folder, data: bytes, after: int) -> Iterator[frames.Frame | frames.Gap]:
    """The frames that follow number `after`, and last a torn tail if there is one."""
    for item in scan(folder.journal, data):
        if isinstance(item, frames.Gap):
            if not item.torn:
                raise folder.damaged(folder.journal, f"it is damaged at offset {item.offset}")
            yield item
            continue
        # The first frame is empty, and has the number of the snapshot that the journal follows.
        expected = after if item.offset == frames.HEADER_SIZE else after + 1
        if item.seq > expected:
            lost = f"what came before offset {item.offset} is missing (was the snapshot removed?)"
            raise folder.damaged(folder.journal, lost)
        if item.seq == after + 1:
            after = item.seq
            yield item
