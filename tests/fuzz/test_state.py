"""Whatever the journal and the snapshot hold, they load or are refused, and a repair leaves what loads."""

import functools
from typing import get_args, get_type_hints

import msgpack
from hypothesis import example, given
from hypothesis import strategies as st

from gpud.core import events
from gpud.core.state import records
from gpud.core.state.durable import Snapshot
from gpud.core.state.model import Batch, GpuProcess, Job, Process, Span, Sweep
from gpud.store import frames, recovery
from tests.fuzz.shapes import anything, damaged, fitting, spoilt
from tests.fuzz.state_files import file_of, folder_of, read_and_repair, record_of, states_along
from tests.support.effort import examples
from tests.support.story import Machine, booker

BASE = 10  # the snapshot holds so many records
CALENDAR_FIELDS = ("bookings", "next_booking", "unleased")


@functools.cache
def history():
    """Records, and the state after each number of them."""
    machine = Machine(gpus=3)
    machine.reads(gpu=2, processes=(GpuProcess(7, 0, uid=5, user="dave", lineage=(Process(7, 1),)),))
    machine.passes("2s")
    machine.reads()
    machine.reads(gpu=2, processes=())
    machine.send(events.SaveUsage())
    machine.book(None, "9d", None, gpu_ids=("0",))
    first, script = machine.ask(), machine.ask("bob", "request", gpus=2)
    machine.ask(kind="submit", share=True, batch=Batch(b"/log", retries=1, sweep=Sweep((Span(0, 3),))))
    machine.reads()
    machine.exits(first, status=3)
    machine.send(events.Release(script, frozenset(script.indices[:1])))
    machine.reads()
    machine.exits(machine.table.state.jobs[4], status=1)
    machine.ask(gpus=2)
    machine.submit(begin="1m")
    later = machine.book("carol", "2h", "1h")
    machine.passes("2m")
    machine.reads()
    machine.send(events.CancelBooking(later, booker("root")))
    machine.passes("8d")
    machine.send(events.TimePassed(1e9))
    machine.reads()
    return machine.journal, states_along(machine.journal)


def journal_frames():
    return [[BASE, []], *([n + 1, [records.dump(record)]] for n, record in enumerate(history()[0]) if n >= BASE)]


def snapshot_frames():
    return [[frame.seq, frame.body] for frame in frames.scan(recovery.pack_snapshot(BASE, history()[1][BASE]))]


def folder_with(journal=None, snapshot=None):
    journal = file_of(journal_frames()) if journal is None else journal
    return folder_of(journal, file_of(snapshot_frames()) if snapshot is None else snapshot)


def test_the_undamaged_files_load():
    with folder_with() as folder:
        assert read_and_repair(folder) == history()[1][-1]


def test_the_undamaged_files_have_bookings_and_unleased_use():
    journal, states = history()
    assert states[BASE].bookings
    assert states[BASE].unleased
    assert {records.Booked, records.BookingForgotten, records.Due} <= set(map(type, journal[BASE:]))


@examples(100)
@given(st.deferred(lambda: damaged(file_of(journal_frames()))) | st.binary())
def test_a_damaged_journal_gives_a_state_that_once_was_or_is_refused(journal):
    with folder_with(journal=journal) as folder:
        assert read_and_repair(folder) in [None, *history()[1][BASE:]]


@examples(50)
@given(st.deferred(lambda: damaged(file_of(snapshot_frames()))) | st.binary())
def test_a_damaged_snapshot_is_whole_or_is_refused(snapshot):
    with folder_with(snapshot=snapshot) as folder:
        assert read_and_repair(folder) in (None, history()[1][-1])


any_record = st.one_of(*map(record_of, get_args(records.Record)))


@st.composite
def strange(draw, payloads):
    """One of `payloads` is not what gpud writes."""
    at = draw(st.integers(0, len(payloads) - 1))
    seq = payloads[at][0]
    other = spoilt(payloads[at]) | st.binary() | damaged(msgpack.packb(payloads[at])) | anything.map(lambda x: [seq, x])
    return [*payloads[:at], draw(other), *payloads[at + 1 :]]


@examples(120)
@given(st.deferred(lambda: strange(journal_frames())))
@example([b"\xc1"])
@example([[BASE, []], ["seven", []]])
@example([[BASE, []], [BASE + 1, None]])
@example([[BASE, []], [BASE + 1, [1, {"record": []}]]])
def test_a_journal_with_a_strange_frame(payloads):
    with folder_with(journal=file_of(payloads)) as folder:
        read_and_repair(folder)


def test_a_repair_mends_a_start_on_a_gpu_that_is_held():
    payloads = journal_frames()
    for record in (record for _, body in payloads for record in body if record["record"] == "released"):
        record["uuids"] = []
    with folder_with(journal=file_of(payloads)) as folder:
        assert read_and_repair(folder) is None


@examples(120)
@given(st.lists(any_record, min_size=1, max_size=4), st.integers(0, 35))
@example([{"record": "joined", "at": 0, "job": 1, "guests": []}], 0)
@example([{"record": "confirmed", "at": 0, "job": 6}], 20)
def test_a_journal_with_records_that_make_no_sense(batch, at):
    payloads = journal_frames()
    payloads[min(1 + at, len(payloads) - 1)][1] += batch
    with folder_with(journal=file_of(payloads)) as folder:
        read_and_repair(folder)


def snapshot_with(jobs):
    *pieces, rest = snapshot_frames()
    return [*pieces, [BASE, jobs], rest]


def snapshot_with_fields(fields):
    *pieces, (seq, rest) = snapshot_frames()
    return [*pieces, [seq, rest | fields]]


@examples(40)
@given(st.fixed_dictionaries({name: fitting(get_type_hints(Snapshot)[name]) for name in CALENDAR_FIELDS}))
def test_a_snapshot_with_strange_bookings_and_unleased_use(fields):
    with folder_with(snapshot=file_of(snapshot_with_fields(fields))) as folder:
        read_and_repair(folder)


@examples(120)
@given(st.deferred(lambda: strange(snapshot_frames())) | st.lists(fitting(Job), max_size=2).map(snapshot_with))
@example([[0, body] for _, body in snapshot_frames()])
def test_a_strange_snapshot(payloads):
    with folder_with(snapshot=file_of(payloads)) as folder:
        read_and_repair(folder)
