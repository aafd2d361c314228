"""The one way to change the core's state: `Engine.handle` takes an event, and gives records and effects.

The engine has no I/O, clock or randomness. Its driver writes the records to the journal, and only then carries out the
effects. server/ledger.py is the daemon's driver. `gpud replay` and the tests have no disk, and use `handle_in_memory`.

Most records are applied at once: what has happened, or must end, cannot wait for a full disk. A new duty, such as a job
or its start, must not be taken on unless it is stored. So its records come back as a proposal, and are applied only
when the driver has written them and sends `ProposalWritten`.
"""

import math
from dataclasses import dataclass, field

from gpud.core import effects, events, reactions
from gpud.core.bookings import admission as bookings
from gpud.core.bookings import extensions
from gpud.core.bookings import review as booking_review
from gpud.core.effects import Effect
from gpud.core.gpus import caps, health, metering, readings, unleased_metering, unleased_spans, unleased_use
from gpud.core.jobs import (
    admission,
    adoption,
    cancellation,
    deferral,
    endings,
    followups,
    launch_failures,
    recovery,
    release,
    supervision,
    updates,
)
from gpud.core.scheduler import idle_reclaim, offers, overrun, short_lane
from gpud.core.scheduler.explain import EarlierPlan
from gpud.core.scheduler.plan import Plan
from gpud.core.scheduler.turns import making_way, resuming
from gpud.core.state import lifecycle, retention
from gpud.core.state.apply import apply_record, check_batch
from gpud.core.state.durable import State
from gpud.core.state.model import AuditEvent, Now, Usage
from gpud.core.state.policy import Policy
from gpud.core.state.records import Calling, Confirmed, Enclosed, Joined, Noted, Notified, Record, Restored
from gpud.core.state.table import Table
from gpud.core.suspension import requests as suspension_requests
from gpud.core.suspension import steps as suspension_steps

MAX_FOLLOWUPS = 50  # at a time; one end may doom thousands of jobs


@dataclass
class Step:
    """What comes of one event."""

    records: list[Record] = field(default_factory=list)  # applied, and to be written now or as soon as can be
    proposal: list[Record] = field(default_factory=list)  # not applied, and to be written now or never
    effects: list[Effect] = field(default_factory=list)
    audit: list[AuditEvent] = field(default_factory=list)  # the new lines of the audit trail


class Engine:
    def __init__(self, state: State, policy: Policy, max_watched: int = admission.MAX_JOBS) -> None:
        self.table = Table(state, policy, max_watched)
        # If an event raises after some of its records were applied, they stay here and go out with the next.
        self._step = Step()
        self._earlier: EarlierPlan | None = None  # it says why a job that now starts had to wait

    def handle(self, event: events.Event, now: Now) -> Step:
        """It raises Refusal for a request that cannot be met, and nothing has then changed."""
        if isinstance(event, events.ProposingEvent):
            proposal = self._propose(event, now)
            check_batch(self.table.state, proposal)
            self._step.proposal = proposal
        elif isinstance(event, events.UserEvent):
            self._record(self._from_user(event, now), now)
        elif isinstance(event, events.ProcessEvent):
            self._record(self._from_processes(event, now), now)
        else:
            self._record(self._from_daemon(event, now), now)
        return self._finish_step()

    def handle_in_memory(self, event: events.Event, now: Now) -> Step:
        """For a driver whose disk never fails: a proposal is accepted, and every follow-up is done."""
        whole = Step()
        step = self.handle(event, now)
        while True:
            whole.records += step.records + step.proposal
            whole.effects += step.effects
            whole.audit += step.audit
            if step.proposal:
                step = self.handle(events.ProposalWritten(step.proposal), now)
            elif self.table.state.to_follow_up:
                step = self.handle(events.Continue(), now)
            else:
                return whole

    def _propose(self, event: events.ProposingEvent, now: Now) -> list[Record]:
        table = self.table
        match event:
            case events.Admit():
                return [admission.admit(table, event.spec, event.enclosing, event.follows, now)]
            case events.Adopt():
                return adoption.adopt(table, event.spec, now)
            case events.Confirm():
                return [Confirmed(now.wall, event.job.id)]
            case events.TakeOffer():
                return offers.take(table, event.job, event.lease, event.shown, event.code_changed, now)
            case events.Update():
                return self._update(event, now)
            case events.Join():
                return [Joined(now.wall, event.job.id, event.guests)]
            case events.Enclose():
                return [Enclosed(now.wall, event.job.id, event.containers)]
            case events.Drain():
                return self._drain(event, now)
            case events.Book():
                return bookings.reserve(table, event.wish, event.booker, now)
            case events.ChangeBooking():
                return bookings.change(table, event.id, event.change, event.booker, now)
            case events.CancelBooking():
                return bookings.cancel(table, event.id, event.booker, now)
            case events.Suspend():
                return suspension_requests.suspend(table, event.job, event.user, event.by_admin, now)
            case events.Resume():
                return suspension_requests.resume(table, event.job, event.user, event.is_admin, now)
            case events.CallDriver():
                return [Calling(now.wall, event.job.id, event.caller, event.deadline)]
            case events.Prove():
                return suspension_requests.prove(table, event.driver, event.passed, event.failed, event.user, now)

    def _update(self, event: events.Update, now: Now) -> list[Record]:
        table = self.table
        records = updates.update(table, event.job, event.change, event.user, event.is_admin, now)
        longer = updates.made_longer(table, records)
        if not event.is_admin:
            short_lane.check_longer(table, longer, now)
            resuming.check_longer(table, longer, now)
        return records + extensions.make_way_for(table, longer, now)

    def _drain(self, event: events.Drain, now: Now) -> list[Record]:
        record = health.drain(self.table, event.names, event.everything, event.off, event.reason, event.user, now)
        if not isinstance(record, Restored):
            return [record]
        return [record, *bookings.end_windows(self.table, record.uuids, event.everything, event.user, now)]

    def _from_user(self, event: events.UserEvent, now: Now) -> list[Record]:
        table = self.table
        match event:
            case events.Cancel(only_if_waiting=True):
                return cancellation.cancel_if_waiting(table, event.job, event.verdict, now)
            case events.Cancel():
                if table.state.suspended and not event.force:
                    for job in table.state.members(event.job):
                        self._apply_new(resuming.before_cancel(table, job, now), now)
                return cancellation.cancel(table, event.job, event.verdict, now, force=event.force)
            case events.CancelMany():
                return [record for each in event.each for record in self._from_user(each, now)]
            case events.CancelFutureTask():
                return cancellation.cancel_future_task(table, event.sweep, event.task, event.verdict, now)
            case events.Release():
                return release.release(table, event.job, event.indices, now)
            case events.WaiterListens():
                self._step.effects += reactions.ready_for_offer(table, event.job, now)
            case events.OfferFailed():
                table.offers.pop(event.job.id, None)
        return []

    def _from_processes(self, event: events.ProcessEvent, now: Now) -> list[Record]:
        table, job = self.table, event.job
        match event:
            case events.LaunchHangs():
                return launch_failures.hangs(table, job, event.why, now)
            case events.LaunchFailed():
                self._record(launch_failures.failed(table, job, event.why, event.is_lasting, event.began, now), now)
                if launch_failures.is_postponed(job):
                    self._step.effects.append(effects.RetryLaunch(job, launch_failures.pause(table, job)))
            case events.LaunchMayBeRetried():
                return launch_failures.put_back(job, now)
            case events.SeenRunning():
                table.seen_running[job.id] = now.wall
            case events.RamMeasured():
                metering.add(table, job, Usage(peak_ram=event.peak))
            case events.CapRenewed():
                return caps.renewed(table, job, event.problem, now)
            case events.WarningDue():
                return supervision.warning_due(table, job, now)
            case events.TimeUp():
                return endings.time_up(table, job, now)
            case events.CommandExited():
                supervision.command_exited(table, job)
            case events.KeeperReported():
                return supervision.keeper_reported(table, job, event.report, event.has_others, now)
            case events.ExitStatusLost():
                return supervision.exit_status_lost(table, job, now)
            case events.SignalWasDelayed():
                return supervision.restart_grace(job, now)
            case events.SignalReachesCommand():
                table.unsignalled.discard(job.id)
            case events.SignalHandled():
                return supervision.signal_handled(job, now)
            case events.WillNotDie():
                return supervision.will_not_die(table, job, event.processes, now)
            case events.WaiterGone():
                return supervision.waiter_gone(table, job, now)
            case events.HoldersGone():
                return supervision.holders_gone(table, job, now)
            case events.ContainersGone():
                return supervision.containers_gone(job, event.out_of_ram, now)
            case events.ProcessesGone():
                return supervision.processes_gone(table, job, now)
            case events.DriverAnswered():
                return suspension_steps.take_answer(job, event.answer, event.fence_problem, now)
            case events.StateMoved():
                table.moved[job.id] = event.part
            case events.SuspendedProcessGone():
                return suspension_steps.process_gone(job, now)
        return []

    def _from_daemon(self, event: events.DaemonEvent, now: Now) -> list[Record]:
        table = self.table
        match event:
            case events.DaemonStarted():
                self._recover(event, now)
            case events.GpusRead():
                self._schedule(event, now)
            case events.ReadingIsSlow():
                table.slow = True
                self._step.effects.append(effects.ExplainWaits())
            case events.SettingsChanged():
                table.policy = event.policy
                table.changes += 1
                self._step.effects.append(effects.ReadGpus())
            case events.ProposalWritten():
                self._apply(event.records, now, is_written=True)
            case events.DiskFailed():
                is_news = table.unwritable is None
                table.unwritable = event.why
                if is_news:
                    return [Noted(now.wall, "paused", f"grants are paused: {event.why}")]
            case events.DiskRecovered():
                table.unwritable = None
            case events.Archived():
                table.state.forget(event.jobs, event.events)
            case events.SaveUsage(only_new_peaks=True):
                return metering.new_peaks(table, now)
            case events.SaveUsage():
                return metering.checkpoint(table, now) + unleased_metering.checkpoint(table, now)
            case events.ForgetUnleased():
                return unleased_spans.forget(table.state, event.before, now)
            case events.TimePassed():
                return retention.advance(table.state, event.seconds, now)
            case events.NotificationSettled():
                return [Notified(now.wall, event.notification)]
            case events.Note(job=None):
                return [Noted(now.wall, event.kind, event.text)]
            case events.Note(job=job) if job:
                tell = (job.id,) if event.tell_owner else ()
                return [Noted(now.wall, event.kind, event.text, job.id, job.spec.user, tell=tell)]
        return []

    def _recover(self, event: events.DaemonStarted, now: Now) -> None:
        """Settle what happened while no daemon ran, and pick up the jobs that go on."""
        table, state = self.table, self.table.state
        # No follow-up comes between these two. Its time would count as one at which the old boot was still up.
        self._apply_new(recovery.exits(table, event.receipts), now)
        self._record(recovery.reboot(table, event.boot_id, now), now)
        for job in state.leased.values():
            metering.add(table, job, Usage(partial=True))
            if job.id in event.dead_commands:
                supervision.command_exited(table, job)
        for job in state.jobs.values():
            if lifecycle.has_lease(job) or (job.live and job.spec.client):
                self._step.effects.append(effects.Watch(job))
            if lifecycle.is_ending(job):
                self._step.effects.append(effects.StopProcesses(job))
            if lifecycle.is_moving(job):
                self._step.effects.append(effects.MoveGpuState(job))
        self._record(recovery.shutdowns(table, event.receipts, now), now)
        self._record([record for job in state.parked.values() for record in launch_failures.put_back(job, now)], now)

    def _schedule(self, event: events.GpusRead, now: Now) -> None:
        """The scheduling round. Every offer of GPUs is made here, so none rests on an old reading."""
        table = self.table
        if table.problem and not event.reading.problem:
            self._step.effects.append(effects.RenewCaps())
        self._record(readings.take_in(table, event.reading, event.before_event, now), now)
        self._record(readings.news(table, now) + unleased_use.news(table, now), now)
        if event.is_stale:
            return
        offers.expire_offers(table, now)
        self._record(overrun.review(table, now), now)
        self._record(idle_reclaim.review(table, now), now)
        self._record(deferral.review(table, now), now)
        self._record(booking_review.reassign(table, now), now)
        self._record(booking_review.keep_up(table, now), now)
        self._record(booking_review.preempt(table, now), now)
        self._record(resuming.before_plan(table, now), now)
        self._take_turns(self._plan(now), now)
        self._record(cancellation.give_up_waiting(table, event.before_job, now), now)
        next_due = deferral.next_due(table)
        # A job that was given up on may have stood in another's way.
        table.round_was_cut |= next_due <= now.wall or table.changes != table.changes_planned
        table.next_round = min(table.next_round, next_due, booking_review.next_change(table, now))
        self._step.effects.append(effects.ExplainWaits())

    def _take_turns(self, plan: Plan | None, now: Now) -> None:
        """Suspended jobs get the GPUs that the plan has left, and running ones make way for jobs that still wait."""
        table = self.table
        resumed = resuming.after_plan(table, plan, now)
        self._record(resumed, now)
        if plan and not (resumed or table.paused):
            self._record(making_way.review(table, plan, now), now)
            table.next_round = min(table.next_round, making_way.next_change(table, now))
        table.next_round = min(table.next_round, resuming.next_change(table, now))

    def _plan(self, now: Now) -> Plan | None:
        table, state = self.table, self.table.state
        table.round_was_cut, table.next_round = False, math.inf
        if table.unwritable or not state.queue:
            self._earlier, table.changes_planned = None, table.changes
            return None
        plan = Plan(table, now)
        self._record(offers.make_offers(table, plan, self._earlier, now), now)
        for id in plan.starts:
            self._step.effects += reactions.deliver_offer(state.jobs[id])
        table.round_was_cut, table.next_round, table.changes_planned = plan.is_cut, plan.next_change, table.changes
        # While a GPU is being handed on, a plan would say no more than that.
        if not (plan.is_cut or (self._earlier and plan.capacity.is_emptying)):
            self._earlier = EarlierPlan(plan, state.next_job, set(state.parked))
        return plan

    def _record(self, records: list[Record], now: Now) -> None:
        """Apply these records, all or none, and then some of what follows from them."""
        self._apply_new(records, now)
        followed = 0
        while self.table.state.to_follow_up and followed < MAX_FOLLOWUPS:
            records = followups.next_step(self.table, now)
            self._apply_new(records, now)
            followed += len(records)

    def _apply_new(self, records: list[Record], now: Now) -> None:
        if records:
            check_batch(self.table.state, records)
            self._apply(records, now, is_written=False)

    def _apply(self, records: list[Record], now: Now, *, is_written: bool) -> None:
        table, known = self.table, len(self.table.state.events)
        for record in records:
            reactions.before_record(table, record, now)
            apply_record(table.state, record)
            if not is_written:
                self._step.records.append(record)
            self._step.effects += reactions.after_record(table, record, now)
        self._step.audit += table.state.events[known:]

    def _finish_step(self) -> Step:
        state, step = self.table.state, self._step
        self._step = Step()
        step.effects = [effect for effect in step.effects if not self._is_outdated(effect)]
        while state.new_notifications:
            notification, _ = state.new_notifications.popitem(last=False)
            step.effects.append(effects.Notify(notification))
        if state.to_follow_up:
            step.effects.append(effects.ContinueSoon())
        return step

    def _is_outdated(self, effect: Effect) -> bool:
        """A later record of the same step may have ended or held a job that had an offer."""
        return isinstance(effect, effects.SendOffer | effects.Launch) and effect.job.id not in self.table.offers
