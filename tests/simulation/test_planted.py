"""The simulation can fail: each fault that is planted in gpud here is caught, as a breach of the right promise."""

import itertools
import math
from contextlib import suppress
from dataclasses import replace

import pytest

from gpud.core import effects, events
from gpud.core.bookings import review
from gpud.core.bookings.assignment import Assigner
from gpud.core.bookings.calendar import Calendar
from gpud.core.bookings.risks import Outlook
from gpud.core.engine import Engine
from gpud.core.gpus import status
from gpud.core.jobs import deferral, endings, followups, launch_failures, supervision
from gpud.core.scheduler import capacity
from gpud.core.scheduler.loans import Loans
from gpud.core.state import apply_suspension
from gpud.core.state.durable import State
from gpud.core.state.model import Job
from gpud.core.suspension import eligibility, steps
from gpud.core.suspension.budget import Budget
from gpud.host.isolation import suspended
from gpud.server.ledger import Ledger
from gpud.server.verbs import bookings, caller_limits, intake
from gpud.server.workers.notifier import Notifier
from gpud.server.workers.suspender import FRESH_SECONDS, Suspender
from gpud.store import folder, store
from tests.simulation.disk import Disk
from tests.simulation.themes import THEMES
from tests.simulation.witness import Broken
from tests.simulation.world import World
from tests.support.effort import SOAK

MOST_SEEDS = 60


def reply_before_the_sync(patch):
    """The journal is synced only by the daemon's next tick."""
    sync, catch_up, owed = Disk.fdatasync, Ledger.catch_up, []

    def late(ledger):
        while owed:
            with suppress(OSError, KeyError):
                sync(*owed.pop())
        return catch_up(ledger)

    patch.setattr(Disk, "fdatasync", lambda *arguments: owed.append(arguments))
    patch.setattr(Ledger, "catch_up", late)


def no_folder_sync(patch):
    patch.setattr(folder, "_sync", lambda _: None)


def no_sync_at_start_up(patch):
    patch.setattr(store.Store, "_sync_what_was_left", lambda _: None)


def grant_on_an_old_reading(patch):
    patch.setattr(status, "awaits_reading", lambda *_: False)
    patch.setattr(capacity, "awaits_reading", lambda *_: False)


def memory_is_no_sign(patch):
    patch.setattr(status, "LEFTOVER_SLACK", 1 << 50)


def forgotten_key(patch):
    queue = intake.queue

    async def forgetful(call, spec, *rest):
        job = await queue(call, spec, *rest)
        del call.parts.table.state.by_key[spec.uid, spec.key]
        return job

    patch.setattr(intake, "queue", forgetful)


def holders_are_overlooked(patch):
    """A GPU on which nothing computes yet looks free."""
    take = capacity.Capacity.take
    patch.setattr(capacity.Capacity, "take", lambda self, job, uuids: take(self, job, () if job.lease else uuids))
    patch.setattr(State, "in_the_way", lambda *_: [])


def sweeps_stall(patch):
    feed = followups._advance_sweep
    patch.setattr(
        followups, "_advance_sweep", lambda table, job, now: [] if job.progress.ended else feed(table, job, now)
    )


def decisions_come_first(patch):
    """A command's own end is heard only after the time limit or the preemption that fell due meanwhile."""
    patch.setattr(supervision, "command_exited", lambda *_: None)
    patch.setattr(supervision, "_ended_before_its_signal", lambda *_: False)


def a_failed_launch_is_final(patch):
    def failed(table, job, why, is_lasting, began, now):
        return endings.finish(table, job, endings.Verdict("failed", "launch", why), now)

    patch.setattr(launch_failures, "failed", failed)


def limits_fail_open(patch):
    """Every look-up of a name is too slow, and nobody waits for it."""

    async def as_it_is(call, _):
        return str(call.uid)

    patch.setattr(caller_limits, "_name_for_limits", as_it_is)


def notifications_are_dropped_at_a_restart(patch):
    run = Notifier.run

    async def forgetful(notifier):
        while not notifier._new.empty():
            notifier._ledger.handle(events.NotificationSettled(notifier._new.get_nowait()))
        await run(notifier)

    patch.setattr(Notifier, "run", forgetful)


def bookings_bar_nobody(patch):
    patch.setattr(Calendar, "barred_gpus", lambda *_: frozenset())


def nobody_makes_way_for_a_booking(patch):
    patch.setattr(review, "preempt", lambda *_: [])


def risks_are_not_shown(patch):
    patch.setattr(Outlook, "risks", lambda *_: [])


def bookings_bar_their_owners(patch):
    barred = Calendar.barred_gpus
    patch.setattr(Calendar, "barred_gpus", lambda self, job: barred(self, job) | self.own_gpus(job.spec.uid))


def rivals_are_overlooked(patch):
    patch.setattr(Assigner, "rivals", lambda *_: [])


def snapshots_lack_bookings(patch):
    whole = State.snapshot_without_jobs
    patch.setattr(State, "snapshot_without_jobs", lambda state: replace(whole(state), bookings=()))


def forgotten_booking_key(patch):
    book = bookings._book
    patch.setattr(bookings, "_book", lambda call, wish, booker: book(call, replace(wish, key=""), booker))


def a_booking_ends_any_job(patch):
    def preempt(table, now):
        under_way = [booking for booking in table.state.bookings.values() if booking.is_under_way(now.wall)]
        jobs = {job.id: job for booking in under_way for job in Outlook(table, now).jobs_in_the_way(booking)}
        verdict = endings.Verdict("cancelled", "preemption", "it made way")
        running = [job for job in jobs.values() if job.lease and job.spec.is_contained]
        return [record for job in running for record in endings.cut_short(table, job, verdict, now)]

    patch.setattr(review, "preempt", preempt)


def begin_is_ignored(patch):
    patch.setattr(Job, "waits_since", property(lambda job: job.submitted))


def begin_never_comes(patch):
    patch.setattr(deferral, "review", lambda *_: [])
    patch.setattr(deferral, "next_due", lambda _: math.inf)


def no_look_for_room(patch):
    """The reading before a restore is taken, and not heeded."""

    async def heedless(suspender, job):
        await suspender._poller.fresh(FRESH_SECONDS)

    patch.setattr(Suspender, "_lack_of_room", heedless)


def the_fence_is_not_shut(patch):
    shut = suspended.shut
    patch.setattr(suspended, "shut", lambda lease, freeze: shut(replace(lease, fenced=False), freeze=freeze))


def the_old_caller_is_not_awaited(patch):
    async def at_once(*_):
        pass

    patch.setattr(Suspender, "_await_earlier_caller", at_once)


def a_restart_drops_the_moves(patch):
    recover = Engine._recover

    def forgetful(engine, event, now):
        recover(engine, event, now)
        engine._step.effects = [each for each in engine._step.effects if not isinstance(each, effects.MoveGpuState)]

    patch.setattr(Engine, "_recover", forgetful)


def no_answer_passes_for_running(patch):
    runs_after = steps.runs_after
    patch.setattr(steps, "runs_after", lambda job, answer: answer.state is None or runs_after(job, answer))


def the_limit_runs_on(patch):
    patch.setattr(apply_suspension, "_give_back_time", lambda *_: None)


def lending_to_anyone(patch):
    patch.setattr(Loans, "refusing", lambda *_: [])


def no_consent_is_needed(patch):
    patch.setattr(eligibility, "has_consent", lambda _, spec: not eligibility.why_never_suspended(spec))


def the_budget_is_ignored(patch):
    patch.setattr(Budget, "lack", lambda *_, **__: None)


PLANTED = {
    decisions_come_first: ("absences", "success"),
    a_failed_launch_is_final: ("absences", "kept"),
    limits_fail_open: ("absences", "limits"),
    notifications_are_dropped_at_a_restart: ("disk", "notified"),
    reply_before_the_sync: ("disk", "kept"),
    no_folder_sync: ("disk", "kept"),
    forgotten_key: ("processes", "kept"),
    grant_on_an_old_reading: ("processes", "free means free"),
    memory_is_no_sign: ("processes", "free means free"),
    holders_are_overlooked: ("processes", "one owner"),
    sweeps_stall: ("processes", "drains"),
    bookings_bar_nobody: ("bookings", "booked"),
    nobody_makes_way_for_a_booking: ("bookings", "booked"),
    risks_are_not_shown: ("bookings", "booked"),
    bookings_bar_their_owners: ("bookings", "booking is used"),
    rivals_are_overlooked: ("bookings", "no overbooking"),
    snapshots_lack_bookings: ("bookings in a storm", "booking kept"),
    forgotten_booking_key: ("bookings", "booking kept"),
    a_booking_ends_any_job: ("bookings", "kept"),
    begin_is_ignored: ("bookings", "not before"),
    no_look_for_room: ("suspending", "room"),
    the_fence_is_not_shut: ("suspending", "one owner"),
    the_old_caller_is_not_awaited: ("suspending", "one caller"),
    no_answer_passes_for_running: ("suspending", "never stuck"),
    the_limit_runs_on: ("suspending", "time stops"),
    lending_to_anyone: ("suspending", "lent"),
    no_consent_is_needed: ("suspending", "consent"),
}
if SOAK:
    PLANTED[no_sync_at_start_up] = ("disk", "kept")  # it takes two faults in a row, and so many seeds
    PLANTED[begin_never_comes] = ("bookings", "drains")  # it takes the whole calm
    PLANTED[a_restart_drops_the_moves] = ("suspending", "drains")  # and so does this
    PLANTED[the_budget_is_ignored] = ("suspending", "RAM")  # few runs fill it


@pytest.mark.parametrize("plant", PLANTED)
def test_it_is_caught(plant, monkeypatch, capsys):
    theme, promise = PLANTED[plant]
    plant(monkeypatch)
    for seed in itertools.islice(itertools.count(list(THEMES).index(theme), len(THEMES)), MOST_SEEDS):
        try:
            World(seed).run()
        except Broken as broken:
            if broken.promise == promise:
                assert f"seed {seed} failed" in capsys.readouterr().out
                return
    pytest.fail(f"{MOST_SEEDS} seeds did not show it")
