"""Makes journals and snapshots, and loads and repairs them."""

import os
import struct
import tempfile
import zlib
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path

import msgpack

from gpuctl.protocol.wire import Refusal
from gpud.core.state import records
from gpud.core.state.apply import apply_record
from gpud.core.state.durable import Snapshot, State
from gpud.store import frames, repair
from gpud.store.folder import Folder
from gpud.store.store import Store
from tests.fuzz.shapes import fitting

MARKER = b"fuzzmark"


def record_of(kind):
    return fitting(kind).map(lambda fields: {"record": records._TAGS[kind], **fields})


def states_along(journal):
    """The state after each number of its records, from none to all."""
    state = State(Snapshot())
    states = [state.snapshot()]
    for record in journal:
        apply_record(state, record)
        states.append(deepcopy(state.snapshot()))
    return states


def file_of(payloads):
    """Each checksum is right. Bytes go in as they are, and all else as msgpack."""
    bodies = [payload if isinstance(payload, bytes) else msgpack.packb(payload) for payload in payloads]
    heads = [MARKER + struct.pack(">II", len(body), zlib.crc32(body)) for body in bodies]
    return frames.header(MARKER) + b"".join(map(bytes.__add__, heads, bodies))


@contextmanager
def folder_of(journal, snapshot):
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as path:
        folder = Folder(Path(path))
        folder.journal.write_bytes(journal)
        folder.snapshot.write_bytes(snapshot)
        yield folder


def load(folder):
    store = Store(folder.path)
    store.close()
    return store.state


def read_and_repair(folder):
    """The state before the repair, or None if it was refused."""
    with suppress(Refusal):
        list(repair.json_lines(folder))
    try:
        state = load(folder).snapshot()
    except Refusal:
        state = None
    try:
        repair.repair(folder, now=0)
    except Refusal as refusal:
        assert "newer gpud" in refusal.hint  # noqa: PT017
        return state
    jobs = load(folder).leased.values()
    for uuid in {hold.uuid for job in jobs for hold in job.gpus}:
        holders = [job for job in jobs if any(hold.uuid == uuid for hold in job.gpus)]
        assert len(holders) == 1 or all(job.spec.demand.share for job in holders)
    return state
