"""The journal and the snapshot of jobs that are suspended load or are refused, and a repair leaves what loads."""

import functools
from typing import get_args

from hypothesis import given
from hypothesis import strategies as st

from gpud.core import events
from gpud.core.state import records
from gpud.core.state.model import Process
from gpud.store import frames, recovery
from tests.core.suspending.story import Lab
from tests.fuzz.shapes import damaged, spoilt
from tests.fuzz.state_files import file_of, folder_of, read_and_repair, record_of, states_along
from tests.support.effort import examples

KINDS = (*get_args(records.SuspensionRecord), records.Proved)


@functools.cache
def history():
    """Records, and the state after each number of them. At the end a job is at each step of a suspension."""
    lab = Lab(gpus=3)
    first, second, third = (lab.starts(suspendable=True) for _ in range(3))
    lab.suspend(first)
    lab.ends(lab.starts("bob", time=60))
    lab.resume(first)
    lab.settles()
    lab.suspend(second)
    lab.starts("bob", time=60)
    lab.suspend(third)
    lab.resume(third)
    lab.reads()
    lab.send(events.Suspend(first, "alice", by_admin=False))
    lab.send(events.CallDriver(first, Process(9, 9), deadline=60))
    lab.answers(first, None, failure="the driver did not answer")
    return lab.journal, states_along(lab.journal)


def journal_frames():
    return [[0, []], *([n + 1, [records.dump(record)]] for n, record in enumerate(history()[0]))]


def snapshot_frames(seq):
    return [[frame.seq, frame.body] for frame in frames.scan(recovery.pack_snapshot(seq, history()[1][seq]))]


def after_repair(journal):
    with folder_of(journal, file_of(snapshot_frames(0))) as folder:
        return read_and_repair(folder)


def test_the_undamaged_journal_has_every_record_and_loads():
    journal, states = history()
    assert set(KINDS) <= set(map(type, journal))
    assert {job.suspension.step for job in states[-1].jobs if job.suspension} == {"suspending", "suspended", "resuming"}
    assert after_repair(file_of(journal_frames())) == states[-1]


def test_a_repair_mends_the_loss_of_any_one_record():
    for at in range(1, len(journal_frames())):
        payloads = journal_frames()
        payloads[at][1] = []
        after_repair(file_of(payloads))


@examples(40)
@given(st.deferred(lambda: damaged(file_of(journal_frames()))))
def test_a_damaged_journal_gives_a_state_that_once_was_or_is_refused(journal):
    assert after_repair(journal) in [None, *history()[1]]


@examples(60)
@given(st.data())
def test_a_record_that_is_spoilt_or_out_of_place(data):
    payloads = journal_frames()
    real = st.sampled_from([records.dump(record) for record in history()[0] if isinstance(record, KINDS)])
    record = data.draw(real | real.flatmap(spoilt) | st.one_of(*map(record_of, KINDS)))
    data.draw(st.sampled_from(payloads[1:]))[1].append(record)
    after_repair(file_of(payloads))


@examples(40)
@given(st.data())
def test_a_snapshot_with_a_spoilt_suspension(data):
    last = len(history()[0])
    payloads = snapshot_frames(last)
    jobs = [job for _, body in payloads if isinstance(body, list) for job in body if job.get("suspension")]
    job, part = (
        data.draw(st.sampled_from(jobs)),
        data.draw(st.sampled_from(["suspension", "suspensions", "lease", "stints", "state"])),
    )
    job[part] = data.draw(spoilt(job.get(part, [])))
    with folder_of(file_of([[last, []]]), file_of(payloads)) as folder:
        read_and_repair(folder)


def test_a_snapshot_with_two_jobs_on_one_gpu_is_refused():
    last = len(history()[0])
    payloads = snapshot_frames(last)
    jobs = next(body for _, body in payloads if isinstance(body, list))
    holder = next(job for job in jobs if job.get("lease", {}).get("holds"))
    jobs.append(holder | {"id": 999, "spec": holder["spec"] | {"key": "twin"}})
    with folder_of(file_of([[last, []]]), file_of(payloads)) as folder:
        assert read_and_repair(folder) is None
