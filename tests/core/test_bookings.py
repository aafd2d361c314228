"""Bookings and maintenance windows."""

import pytest

from gpuctl.protocol import mentions
from gpuctl.protocol.units import format_moment
from gpuctl.protocol.wire import Refusal
from gpud.core import events
from gpud.core.bookings import phases
from gpud.core.bookings.admission import Change
from gpud.core.state.policy import BookingRules, Limits
from tests.support.story import Machine, booker, started, uid_of

HOUR, DAY = 3600, 86400


def refusal(action, *arguments, **keywords):
    with pytest.raises(Refusal) as caught:
        action(*arguments, **keywords)
    return mentions.plain(f"{caught.value.message} / {caught.value.hint}")


def change(machine, id, by="root", **fields):
    machine.send(events.ChangeBooking(id, Change(**fields), booker(by)))


def test_the_owner_uses_a_booking_unasked_and_ahead_of_everyone():
    machine = Machine(3)
    id = machine.book("alice", "1h", "2h", gpus=2)
    first, second = machine.ask("bob"), machine.ask("bob")
    assert (started(machine), machine.risk(id)) == ([first], None)
    machine.passes("1h")
    own = machine.ask("alice", gpus=2)
    assert (machine.reads(), machine.phase(id)) == ([(own, machine.booked_gpus(id))], "active")
    machine.exits(own)
    assert started(machine) == []
    machine.passes("2h")
    assert (started(machine), machine.phase(id)) == ([second], "ended")


def test_the_owners_job_takes_booked_gpus_before_free_ones():
    machine = Machine(4)
    machine.book("alice", "0s", "2h", gpus=1, gpu_ids=("2",))
    assert machine.reads() == []
    own = machine.ask("alice")
    assert machine.reads() == [(own, [2])]


def test_others_start_only_if_they_end_in_time_and_are_told_what_would():
    machine = Machine(1)
    machine.book("alice", "3h", "1h")
    long = machine.ask("bob", time=3 * HOUR)
    assert started(machine) == []
    why = machine.waits()[long.id].why
    assert (why.code, why.blocked_by, why.advice) == ("booking", ("R1",), "--time 2h58m would fit")
    machine.update(long, "bob", time=2 * HOUR + 58 * 60)
    assert started(machine) == [long]


def test_a_distant_booking_holds_back_only_jobs_whose_limit_reaches_it():
    machine = Machine(1)
    id = machine.book("alice", "3d", "1h")
    too_long, endless = machine.ask("bob", time=4 * DAY), machine.ask("carol")
    assert (started(machine), too_long.state) == ([endless], "queued")
    assert (machine.risk(id), machine.news_for("carol")) == ("carol #2 has no time limit", [])

    machine.passes("25h")
    machine.reads(), machine.restart(), machine.reads()
    assert [text for text in machine.news_for("alice") if "at risk: carol #2" in text] == machine.news_for("alice")[1:]
    assert len(machine.news_for("alice")) == 2
    assert len([text for text in machine.told(endless) if "alice's booking R1" in text]) == 1
    machine.passes("2d")
    assert (started(machine), machine.job(endless.id).state) == ([], "running")


def test_no_job_is_ended_at_the_start_or_the_end():
    machine = Machine(2)
    script = machine.ask("bob", kind="request", time=60)
    machine.reads()
    id = machine.book("alice", "1h", "1h", gpus=2)
    assert machine.risk(id) == "bob #1 is a script's lease, which gpud cannot end"
    machine.passes("1h")
    own = machine.ask("alice")
    machine.reads(), machine.passes("2h"), machine.reads()
    assert (script.state, own.state) == ("running", "running")


def test_a_preemptible_job_fills_the_gap_and_is_gone_by_the_start():
    machine = Machine(1)
    id = machine.book("alice", "1h", "1h")
    spare = machine.submit("bob", preemptible=True)
    assert (started(machine), started(machine), machine.risk(id)) == ([spare], [], None)
    assert machine.table.next_round == machine.booking(id).begins - 31
    machine.passes("3569s"), machine.reads()
    assert (spare.state, spare.kill_at, machine.risk(id)) == ("ending", HOUR - 1, None)
    machine.exits(spare)
    assert (started(machine), spare.state) == ([], "queued")


@pytest.mark.parametrize("trouble", [{"pids": [7]}, {"fault": "it fell off the bus"}])
def test_a_booking_moves_off_a_gpu_in_trouble_or_is_at_risk(trouble):
    machine = Machine(2)
    id = machine.book("alice", "1h", "1h")
    (first,) = machine.booked_gpus(id)
    machine.reads(gpu=first, **trouble)
    assert (machine.booked_gpus(id), machine.risk(id)) == ([1 - first], None)
    machine.reads(gpu=1 - first, **trouble)
    assert " is busy (" in machine.risk(id) or " is faulty (" in machine.risk(id)
    assert "is at risk" in machine.news_for("alice")[-1]


def test_a_booking_counts_on_a_gpu_that_comes_free_in_time_and_leaves_the_empty_one():
    machine = Machine(2)
    machine.book("alice", "2h", "1h")
    short = machine.ask("bob", time=HOUR, gpu_ids=("1",))
    endless = machine.ask("carol", gpu_ids=("0",))
    machine.reads(), machine.reads()
    assert (short.state, endless.state, machine.risk(1)) == ("running", "running", None)


def test_an_overlap_beyond_the_machine_is_refused_with_the_nearest_time():
    machine = Machine(4)
    machine.passes("20s")  # to a whole minute
    machine.book("alice", "10h", "4h", gpus=3)
    machine.book("bob", "10h", "4h", gpus=1)
    for asked, nearest in (("13h", 14), ("9h", 8)):
        said = refusal(machine.book, "carol", asked, "2h", gpus=2)
        assert "clashes with alice's booking R1" in said
        assert f"the nearest start that fits is {format_moment(machine.now.wall + nearest * HOUR)}" in said
    assert "this machine has 4" in refusal(machine.book, "carol", "30h", "2h", gpus=5)


def test_bookings_by_count_move_aside_for_one_by_id_or_type():
    machine = Machine("mixed")
    anywhere = machine.book("alice", "1h", "2h")
    (first,) = machine.booked_gpus(anywhere)
    named = machine.book("bob", "2h", "2h", gpu_ids=(str(first),))
    typed = machine.book("carol", "1h", "2h", types=("a100",))
    assert machine.booked_gpus(named) == [first]
    assert "A100" in machine.table.state.gpus[machine.booking(typed).uuids[0]].name
    assert len({gpu for id in (anywhere, named, typed) for gpu in machine.booked_gpus(id)}) == 3


def test_a_no_show_is_lent_until_its_owner_comes():
    machine = Machine(2)
    id = machine.book("alice", "0s", "4h", gpus=2)
    first = machine.ask("bob")
    machine.reads(), machine.passes("29m")
    assert started(machine) == []
    machine.passes("1m")
    assert (started(machine), machine.phase(id), machine.risk(id)) == ([first], "lent", None)
    assert "lent to others" in machine.news_for("alice")[-1]
    machine.ask("carol")
    own = machine.ask("alice")
    assert (started(machine), machine.phase(id), first.state) == ([own], "active", "running")


def test_an_owner_who_waits_behind_a_job_is_no_no_show():
    machine = Machine(2)
    machine.ask("bob"), machine.reads()
    id = machine.book("alice", "0s", "4h", gpus=2)
    machine.ask("alice", gpus=2), machine.ask("carol")
    machine.reads(), machine.passes("1h")
    assert (started(machine), machine.phase(id)) == ([], "active")


def test_gpus_kept_empty_are_charged_until_they_are_given_back():
    machine = Machine(4, bookings=BookingRules(no_show=None))
    id = machine.book("alice", "0s", "10h", gpus=3)
    machine.ask("alice"), machine.reads(), machine.reads()
    machine.passes("2h")
    machine.send(events.CancelBooking(id, booker("alice")))
    waiter = machine.ask("bob", gpus=3)
    assert started(machine) == [waiter]
    assert machine.table.state.past_use[str(uid_of("alice"))].used == pytest.approx(2 * 2 * HOUR, rel=0.01)


def test_the_owner_is_reminded_once():
    machine = Machine(1)
    machine.book("alice", "5h", "1h")
    for _ in range(10):
        machine.passes("30m"), machine.reads(), machine.restart()
    assert [text.split()[3] for text in machine.news_for("alice")] == ["was", "begins", "has"]


def test_more_time_cannot_cross_a_booking_but_moves_it_if_it_can():
    machine = Machine(2)
    first, second = machine.ask("bob", time=HOUR), machine.ask("bob", time=HOUR)
    machine.reads()
    id = machine.book("alice", "3h", "1h")
    assert machine.booked_gpus(id) == first.indices
    machine.update(first, "bob", time=9 * HOUR)
    assert (machine.booked_gpus(id), machine.risk(id)) == (second.indices, None)
    for user in ("bob", "root"):
        said = refusal(machine.update, second, user, time=9 * HOUR)
        assert "would run into alice's booking R1" in said
        assert "the most that fits is --time 2h59m" in said
    machine.update(second, "bob", time=2 * HOUR + 59 * 60)


def test_an_offer_is_withdrawn_if_its_gpu_is_booked_before_it_is_taken():
    machine = Machine(1)
    job = machine.ask("bob")
    assert machine.offers() == [job]
    machine.book("alice", "1h", "1h")
    assert not machine.takes(job)
    assert machine.risk(1) is None


def test_a_member_books_only_for_themselves_and_within_their_limits():
    assert "only admins may" in refusal(Machine(8).book, "alice", "1h", "1h", by="alice")
    machine = Machine(8, limits=Limits(gpus_per_user=3, max_time=10 * HOUR, reserve=24 * HOUR))
    assert "only admins book for others" in refusal(machine.book, "bob", "1h", "1h", by="alice")
    id = machine.book("alice", "1h", "8h", by="alice", gpus=2)
    assert "4 GPUs at a time: your limit here is 3" in refusal(machine.book, "alice", "8h", "2h", by="alice", gpus=2)
    assert "your time limit here is 10h" in refusal(machine.book, "alice", "20h", "11h", by="alice")
    assert "25 GPU-hours booked, and your limit is 24" in refusal(machine.book, "alice", "20h", "9h", by="alice")
    assert "your limit is 24" in refusal(change, machine, id, by="alice", gpus=3, time=9 * HOUR)
    assert "it belongs to alice" in refusal(machine.send, events.CancelBooking(id, booker("bob")))
    machine.book("alice", "20h", "8h", by="alice")


def test_what_an_admin_books_comes_on_top_of_a_limit():
    machine = Machine(8, limits=Limits(gpus_per_user=2))
    id = machine.book("alice", "1h", "2h", gpus=4)
    small, large = machine.ask(gpus=2), machine.ask(gpus=4)
    assert started(machine) == [small]
    assert machine.why(large).startswith("the limit is 2 for each user, so it needs the GPUs of alice's booking R1, ")
    machine.reads(), machine.passes("1h")
    assert machine.reads() == [(large, machine.booked_gpus(id))]
    machine.ask()
    assert started(machine) == []
    assert "can only make it smaller" in refusal(change, machine, id, by="alice", time=3 * HOUR)
    change(machine, id, by="alice", time=HOUR)


def test_a_change_that_does_not_fit_leaves_the_booking_as_it_was():
    machine = Machine(2)
    id = machine.book("alice", "1h", "1h")
    machine.book("bob", "3h", "1h", gpus=2)
    before = machine.booking(id)
    assert "clashes with bob's booking R2" in refusal(change, machine, id, time=3 * HOUR)
    assert "in the past" in refusal(change, machine, id, begins=machine.now.wall - HOUR)
    assert machine.booking(id) == before
    change(machine, id, begins=before.begins + 4 * HOUR, gpus=2)
    assert (machine.booking(id).ends, machine.booked_gpus(id)) == (before.ends + 4 * HOUR, [0, 1])


def test_a_clock_that_was_a_year_ahead_loses_no_booking():
    machine = Machine(1)
    id = machine.book("alice", "1h", "1h")
    machine.clock_error = 365 * DAY
    machine.reads(), machine.restart("second boot"), machine.reads()
    machine.clock_error = 0
    machine.ask("bob")
    assert (started(machine), machine.phase(id)) == ([], "upcoming")


def test_nothing_is_kept_for_a_large_job_that_must_wait_out_a_booking():
    machine = Machine(2, overtake=0)
    machine.book("alice", "1d", "1d")
    large, small = machine.ask("bob", gpus=2), machine.ask("carol")
    assert (started(machine), large.state) == ([small], "queued")


def test_a_maintenance_window_keeps_everyone_off_until_it_is_ended():
    machine = Machine(2)
    machine.book("alice", "5h", "1h")
    assert "clashes with alice's booking R1" in refusal(machine.book, None, "1h", None)
    machine.send(events.CancelBooking(1, booker("root")))
    id = machine.book(None, "1h", None)
    short, first, second = machine.ask(time=600), machine.ask(), machine.ask()
    assert (started(machine), machine.waits()[first.id].why.blocked_by) == ([short], ("R2", short.id))
    machine.exits(short), machine.passes("9d")
    assert (started(machine), machine.phase(id), machine.waits()[first.id].why.code) == ([], "active", "maintenance")
    machine.send(events.Drain(("1",), False, True, "", "root"))
    assert machine.reads() == [(first, [1])]
    machine.send(events.Drain((), True, True, "", "root"))
    assert (machine.reads(), machine.phase(id)) == ([(second, [0])], "cancelled")


def test_a_booking_does_not_take_the_gpu_that_a_waiter_had_a_job_preempted_for():
    machine = Machine(2)
    spare = [machine.submit("bob", preemptible=True) for _ in range(2)]
    machine.reads()
    machine.book("alice", "1d", "1h")
    waiter = machine.ask("carol")
    machine.reads()
    (victim,) = [job for job in spare if job.state == "ending"]
    machine.exits(victim)
    assert (started(machine), [job.state for job in spare].count("ending")) == ([waiter], 0)


def test_a_booking_preempts_nobody_while_a_gpu_is_empty():
    machine = Machine(2)
    spare = machine.submit("bob", preemptible=True)
    machine.reads()
    id = machine.book("alice", "1h", "1h")
    machine.passes("3569s"), machine.reads()
    assert (spare.state, machine.booked_gpus(id)) == ("running", [1])


def under_way_beside_a_long_job(**of_next):
    """Alice's booking has GPU 1, and so has Carol's after it. Bob is on GPU 0 until Carol's begins."""
    machine = Machine(2)
    long = machine.ask("bob", gpu_ids=("0",))
    machine.reads()
    own = machine.book("alice", "0s", "2h", gpus=1)
    following = machine.book("carol", "3h", "1h", **of_next)
    machine.update(long, "bob", time=2.5 * 3600)
    assert machine.booked_gpus(own) == machine.booked_gpus(following) == [1]
    return machine, own, following


def test_a_booking_that_is_made_longer_keeps_its_gpu_and_the_next_one_moves():
    machine, own, following = under_way_beside_a_long_job(gpus=1)
    change(machine, own, time=4 * 3600.0)
    assert (machine.booked_gpus(own), machine.booked_gpus(following)) == ([1], [0])
    assert machine.risk(own) is machine.risk(following) is None


def test_a_booking_is_not_made_longer_at_the_price_of_its_gpu():
    machine, own, _ = under_way_beside_a_long_job(gpus=1, gpu_ids=("1",))
    with pytest.raises(Refusal, match="clashes with carol's booking") as refused:
        change(machine, own, time=4 * 3600.0)
    assert refused.value.hint.startswith("give an earlier end")
    assert (machine.booked_gpus(own), machine.risk(own)) == ([1], None)


def test_the_past_has_the_bookings_that_took_place():
    machine = Machine(5)
    ran, cut_short = machine.book("alice", "1h", "1h"), machine.book("bob", "1h", "3h")
    called_off, window = machine.book("carol", "1h", "1h"), machine.book(None, "30m", "1h", gpu_ids=("4",))
    machine.book("dave", "1h", "9h")
    machine.reads()
    machine.send(events.CancelBooking(called_off, booker("carol")))
    machine.passes("1h")
    machine.reads()
    machine.send(events.CancelBooking(cut_short, booker("bob")))
    machine.passes("4h")
    machine.reads()
    machine.restart()
    assert [booking.id for booking in phases.past(machine.table, machine.now)] == [window, ran, cut_short]
