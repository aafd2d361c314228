"""The promises about suspending. They rest on the driver's states, the cgroups, and what clients asked for.

A job is away from its GPU once its state is in RAM or its fence is shut. It is back when the fence opens or a restore
begins. Its tenure has no GPUs meanwhile, so the witness's other promises hold across a suspension as they stand.
"""

from collections import defaultdict, deque
from dataclasses import dataclass

from gpud.server import views
from gpud.server.workers.poller import STALE_SECONDS
from tests.simulation.suspending.driver import RUNNING, SAVED
from tests.simulation.suspending.lending import Lending
from tests.simulation.suspending.proofs import Proofs

LOOK_SECONDS = 1.0  # between looks at the reasons, while nothing is journalled


@dataclass
class Absences:
    """The time for which one tenure has been away. A move that gets stuck counts against the time limit."""

    settled: float = 0  # up to when it last ran again
    unsettled: float = 0
    since: float | None = None
    callers: int = 0  # since it last ran; each way takes one
    met_a_fault: bool = False  # since then

    @property
    def may_be_stuck(self):
        return self.met_a_fault or self.callers > 2


class Suspensions:
    def __init__(self, world):
        self._world, self._reached = world, world.trace.reached
        self.proofs, self.lending = Proofs(world.agenda), Lending(world, self)
        self.asked_for = set()  # the ids of the jobs that somebody tried to suspend by hand
        self.put_off = set()  # the tenures whose last resume was called off
        self._absences = defaultdict(Absences)  # by tenure
        self._readings = deque(maxlen=2)  # the daemon may not have taken in the last one yet
        self._known_lost = set()  # the contexts whose failed restore the daemon has heard of
        self._looked = None

    def _require(self, holds, promise, text):
        self._world.witness.require(holds, promise, text)

    def _job_of(self, tenure):
        daemon = self._world.host.daemon
        job = daemon.table.state.leased.get(tenure.job) if daemon else None
        return job if job and job.attempt == tenure.attempt else None

    def view_of(self, tenure):
        """What `show` would say now. A real request would wake the daemon, and hide a timer that is missing."""
        job = self._job_of(tenure)
        return job and next(views.jobs(self._world.host.daemon.table, [job], tenure.order.uid))

    def _group_of(self, tenure):
        return self._world.cgroups.named(tenure.procs[0].cgroup)

    def may_be_suspended(self, tenure, since):
        """By gpud itself: with consent, a fence and a proof."""
        demand = tenure.order.demand
        has_consent = demand.get("suspendable") or self._world.settings.suspend.jobs == "all"
        has_one_gpu = demand.get("gpus_max", demand.get("gpus")) == 1 and not tenure.shares
        is_fenced = tenure.is_contained and self._group_of(tenure) is not None
        return bool(has_consent and has_one_gpu and is_fenced and self.proofs.may_have_held_since(since))

    def may_move(self, tenure):
        return tenure.job in self.asked_for or self.may_be_suspended(tenure, since=tenure.asked_at)

    def cannot_be_suspended_now(self, tenure):
        """It agreed to that, but `show` names something in the way, such as a second process or the budget."""
        view = self.view_of(tenure)
        return bool(view and view["cannot_suspend"])

    def seconds_away(self, tenure):
        """What must not count against its time limit."""
        absences = self._absences[tenure]
        if absences.since is None or absences.may_be_stuck:
            return absences.settled
        return absences.settled + absences.unsettled + self._world.agenda.now - absences.since

    def _leaves(self, tenure):
        if not tenure.is_away:
            tenure.is_away, tenure.gpus = True, set()
            self._absences[tenure].since = self._world.agenda.now
            self.lending.begin_anew(tenure.home)

    def _returns(self, tenure):
        if not tenure.is_away:
            return
        tenure.is_away, tenure.gpus = False, {tenure.home}
        absences = self._absences[tenure]
        absences.unsettled += self._world.agenda.now - absences.since
        absences.since = None
        if not self._is_held_by_driver(tenure):
            self._settle(absences)
        self.put_off.discard(tenure)
        self.lending.begin_anew(tenure.home)
        self._world.witness.check_return(tenure)

    def _settle(self, absences):
        if not absences.may_be_stuck:
            absences.settled += absences.unsettled
        absences.unsettled, absences.callers, absences.met_a_fault = 0, 0, False

    def _is_held_by_driver(self, tenure):
        return any(self._world.driver.state_of(proc) != RUNNING for proc in tenure.procs)

    # What follows is told by the stand-ins, as it happens.

    def fence_changes(self, group):
        for tenure in self._world.witness.tenures:
            if self._group_of(tenure) is not group or not tenure.lasts:
                continue
            if not group.is_shut:
                self._returns(tenure)
                continue
            if not tenure.is_away and self._is_held_by_driver(tenure):
                self._reached["resume is put off"] += 1
                self.put_off.add(tenure)
            # A second process that came during the save keeps the GPU, and the daemon will undo the save.
            on_gpus = (proc for card in self._world.gpus.cards for proc in card.procs)
            tenure.is_hindered |= any(proc.alive and proc.tenure is tenure for proc in on_gpus)
            self._check_consent(tenure)
            self._leaves(tenure)

    def fence_fails(self, group):
        for tenure in self._world.witness.tenures:
            if self._group_of(tenure) is group:
                self.hindered(tenure.procs[0])
                self.put_off.add(tenure)

    def restore_begins(self, context):
        self._returns(context.proc.tenure)

    def state_changes(self, context):
        tenure = context.proc.tenure
        if context.state == SAVED:
            self._leaves(tenure)
            self._check_ram(context)
        elif context.state == RUNNING:
            self._settle(self._absences[tenure])

    def hindered(self, proc):
        if proc and proc.tenure:
            proc.tenure.is_hindered = self._absences[proc.tenure].met_a_fault = True

    def call_fails(self, context):
        self.hindered(context.proc)
        context.proc.tenure.state_is_lost |= context.is_lost

    def reading_arrives(self, taken_at, reading):
        self._readings.append((taken_at, reading))

    def caller_starts(self, caller):
        if caller.target and caller.target.tenure:
            self._absences[caller.target.tenure].callers += 1

    def call_is_asked_for(self, caller, name):
        world, proc = self._world, caller.target
        if not (proc and proc.alive):
            return
        for other in world.callers.values():
            is_at_work = other is not caller and other.target is proc and other.request and not other.proc.had_sigkill
            self._require(not is_at_work, "one caller", f"{caller.proc} calls on {proc} beside {other.proc}")
        if name == "Lock":
            self._check_consent(proc.tenure)
        elif name == "Restore":
            self._check_restore(caller, world.driver.context_of(proc))

    def answer_is_heard(self, caller, name):
        context = self._world.driver.context_of(caller.target)
        if name == "Restore" and context and context.is_lost:
            self._known_lost.add(context)

    def daemon_dies(self, daemon, unwritten):
        """The driver does not show that a restore has failed, so the next daemon knows only what was journalled."""
        in_doubt = unwritten | daemon.table.state.suspended.keys()
        self._known_lost = {context for context in self._known_lost if context.proc.tenure.job not in in_doubt}
        self._reached["daemon dies within a move"] += bool(self._world.callers)
        self._reached["daemon dies while a job is suspended"] += any(
            each.is_away for each in self._absences if each.lasts
        )

    # The checks.

    def _check_consent(self, tenure):
        if tenure.job not in self.asked_for:
            is_allowed = self.may_be_suspended(tenure, since=tenure.asked_at)
            self._require(is_allowed, "consent", f"{tenure} is suspended without consent, a fence or a proof")

    def _check_restore(self, caller, context):
        proc, index = context.proc, context.card.gpu.index
        self._require(context not in self._known_lost, "room", f"the restore of {proc} has failed, and is tried again")
        fresh = [reading for taken_at, reading in self._readings if taken_at >= caller.started_at - STALE_SECONDS]
        used = [sample.memory_used for reading in fresh for sample in reading.samples if sample.index == index]
        has_room = any(each is not None and each + proc.gpu_memory <= context.card.gpu.memory_total for each in used)
        self._require(has_room, "room", f"{proc} is restored, and no fresh reading shows room on GPU {index}")

    def _check_ram(self, context):
        """A process whose state is lost is being ended."""
        world = self._world
        saved = sum(each.proc.saved_memory for each in world.driver.contexts() if not each.is_lost)
        self._require(saved <= world.settings.suspend.ram, "RAM", f"{saved} bytes are saved, which is over the budget")
        group = self._group_of(context.proc.tenure)
        if group and group.ram_limit is not None:
            self._reached["job with --ram is saved"] += 1
            needed = context.proc.tenure.order.demand["ram"] + context.proc.saved_memory
            self._require(needed <= group.ram_limit, "RAM", f"{context.proc} may be killed by its own --ram")

    def look(self, daemon):
        """After each step. `daemon` may be None."""
        self.lending.look()
        moment = daemon and (daemon.table.state.next_event, self._world.agenda.now // LOOK_SECONDS)
        is_news, self._looked = moment != self._looked, moment
        for tenure in self._world.witness.tenures:
            if tenure.is_away:
                self._check_kept_off(tenure)
            held_by = self._what_holds(tenure)
            if daemon and held_by:
                self._check_is_known(tenure, held_by)
            if daemon and held_by and is_news:
                self._check_reason(tenure)

    def _check_kept_off(self, tenure):
        group, card = self._group_of(tenure), self._world.gpus.cards[tenure.home]
        can_open = group is not None and not group.is_shut
        if can_open or any(proc.tenure is tenure for proc in card.procs):
            for other in self._world.witness.tenures:
                text = f"{tenure} is on GPU {tenure.home} or can open it, and {other} has it"
                self._require(tenure.home not in other.gpus, "one owner", text)

    def _what_holds(self, tenure):
        """What keeps it from simply running."""
        world, group = self._world, self._group_of(tenure)
        if self._is_held_by_driver(tenure):
            return "locked or saved"
        if group and group.name in world.kernel.frozen:
            return "frozen"
        return "behind a shut fence" if group and group.is_shut else None

    def _check_is_known(self, tenure, held_by):
        job = self._job_of(tenure)
        self._require(job, "kept", f"{tenure} is {held_by}, and has lost its lease")
        if job and job.state == "running" and not job.suspension:
            self._require(False, "never stuck", f"{tenure} is {held_by}, and the daemon says that it runs")

    def _check_reason(self, tenure):
        if not (view := self.view_of(tenure)):
            return
        self._require(view["reason"], "never stuck", f"{tenure} shows no reason in {view}")
        self._world.witness.check_mentions(view)
        if suspension := view["suspension"]:
            self._reached[f"{suspension['step']} for {suspension['cause']}"] += 1
            self._reached["move is stuck"] += "stuck:" in (view["reason"] or "")
            self._reached["job ends while suspended"] += view["state"] == "ending" and tenure.is_away
