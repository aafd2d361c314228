"""One run: a storm of work and faults, and then a calm in which the queue must drain. Its seed decides all of it."""

import random

from gpuctl.protocol.units import GIB
from gpud.core.state.policy import BookingRules, Idle, Limits, ShortLane, SuspendRules
from gpud.settings import Settings
from tests.simulation import seams
from tests.simulation.bookings import errands
from tests.simulation.bookings.access import GRACE, HORIZON, NO_SHOW
from tests.simulation.clock import Agenda, Crash, Trace
from tests.simulation.disk import ROOT, Disk
from tests.simulation.gpus import Gpus
from tests.simulation.host import Host
from tests.simulation.keepers import Launches
from tests.simulation.kernel import Kernel
from tests.simulation.suspending import errands as suspending
from tests.simulation.suspending.cgroups import Cgroups
from tests.simulation.suspending.driver import Driver
from tests.simulation.suspending.strangers import Strangers
from tests.simulation.themes import THEMES
from tests.simulation.users import USERS, Errand
from tests.simulation.witness import LIMITED, MOST_GPUS, Broken, Witness

STORM_SECONDS = 60
CALM_SECONDS = 600
# Less than `keep_history`. A history of one minute has nothing to show that a job stamped earlier is not really old.
MOST_BEHIND = 360 * 86400
CROWDED = 10  # live jobs, at which people stop adding more


class World:
    def __init__(self, seed):
        self.seed, self.agenda = seed, Agenda()
        self.rng = rng = random.Random(seed)
        self.theme = list(THEMES.values())[seed % len(THEMES)]
        self.trace = Trace(self.agenda)
        self.kernel = Kernel(self.agenda, rng, self.trace)
        self.disk = Disk(rng, self.trace, lambda: self.kernel.now().wall)
        self.state = self.disk.Path(ROOT, "state")
        self.gpus = Gpus(self.agenda, rng, self.trace, rng.choice(self.theme.gpus))
        self.cgroups, self.driver, self.strangers = Cgroups(self), Driver(self), Strangers(self)
        self.witness = Witness(self)
        self.launches = Launches(unlucky=rng.choice(USERS))
        self.settings = Settings(
            cgroups=rng.random() < (0.9 if self.theme.suspends else 0.5),
            grace=GRACE,
            driver_timeout=4,
            overtake=10,
            hold_after=5,
            cpus=8,
            ram=64 * GIB,
            idle=Idle(warn=3, reclaim=2),
            reservations=BookingRules(HORIZON, NO_SHOW),
            short=ShortLane(gpus=int(self.theme.has_calendar and rng.random() < 0.4), time=4),
            suspend=self._suspend_rules(),
            limits=Limits(reserve=20),
            user_limits={f"user{LIMITED}": Limits(gpus_per_user=MOST_GPUS)},
        )
        self.host = Host(self, self.settings)
        self.deputies, self.callers = {}, {}  # by process
        self.stormy = True
        self.cut_after_replies = 0
        self.kernel.on_death += [self.gpus.on_death, self.driver.on_death, self.host.on_death, self._on_death]
        self.kernel.on_signal.append(self.witness.on_signal)

    def _suspend_rules(self):
        if not self.theme.suspends:
            return SuspendRules(ram=32 * GIB)
        jobs = self.rng.choice(("marked", "marked", "all"))
        return SuspendRules(jobs, ram=self.rng.choice((5, 9, 14)) * GIB, slice=2, max_wait=8)

    def answered(self):
        self.cut_after_replies -= 1
        if self.cut_after_replies == 0 and self.stormy:
            self.agenda.after(0, self.host.cut_power)

    def set_clock(self, step):
        """Returns the step that was taken."""
        step = max(step, -MOST_BEHIND - self.kernel.clock_error)
        self.witness.clock_steps()
        self.trace.event("clock steps", step)
        self.kernel.clock_error += step
        return step

    def _on_death(self, proc):
        if deputy := self.deputies.pop(proc, None):
            deputy.order.may_not_run |= proc.status != 0 and deputy.asked
            deputy.close_stderr()
        if caller := self.callers.pop(proc, None):
            caller.on_death()
        # A program that was killed may be within a `with`.
        if proc.program and not proc.program.gi_running:
            proc.program.close()

    def _again_and_again(self, pause, act):
        if self.stormy:
            self.agenda.after(self.rng.expovariate(1 / pause), self._again_and_again, pause, act)
            act()

    def _mix(self, weights):
        """Each run has its own. One that leaves some things out gets further with the others."""
        chosen = [weight * self.rng.choice((0.1, 1, 1, 3)) for weight in weights.values()]
        return lambda: self.rng.choices(list(weights), chosen)[0]

    def _live_jobs(self):
        return [job for job in self.host.daemon.table.state.jobs.values() if job.live]

    def _storm(self):
        work, change, fault = map(self._mix, (self.theme.work, self.theme.changes, self.theme.faults))

        def add_work():
            if self.host.on and not (self.host.daemon and len(self._live_jobs()) >= CROWDED):
                Errand(self, work())

        def go_wrong():
            if self.rng.random() < 0.3:
                self.agenda.after(self.rng.uniform(0, 1), lambda: self.stormy and go_wrong())
            fault()(self)

        self.host.start()
        if self.theme.suspends:
            self.driver.tells_progress = self.rng.random() < 0.5
            self.agenda.after(self.rng.choice((0, 0, 10)), lambda: self.host.on and Errand(self, suspending.prove))
        self._again_and_again(0.8, add_work)
        self._again_and_again(self.theme.between_changes, lambda: self.host.on and Errand(self, change()))
        self.agenda.after(0.01, self._again_and_again, self.rng.choice(self.theme.lulls), go_wrong)
        self._pass(STORM_SECONDS)

    def _calm(self):
        self.stormy, self.disk.fuse = False, None
        self.trace.event("calm")
        self._pass(20)
        self._catch_up_with_begins()
        Errand(self, errands.cancel_long_windows)
        Errand(self, errands.give_up_over_the_limit)
        Errand(self, Errand.restore)
        for order in self.witness.orders.values():
            if order.held:
                Errand(self, Errand.let_go, order)
        Errand(self, Errand.let_go_of_all)
        if self.theme.suspends:
            Errand(self, suspending.resume_what_was_suspended_by_hand)
        while self._live_jobs() or self.kernel.procs or self.host.daemon.table.state.notifications:
            if self.agenda.now > STORM_SECONDS + CALM_SECONDS:
                raise Broken("drains", f"{self._live_jobs()} and {list(self.kernel.procs.values())} are left")
            self._pass(2)
        # What the clients were told must not rest on the daemon's memory.
        self.host.cut_power()
        self._pass(3)
        self.witness.conclude(self.host.daemon)

    def _catch_up_with_begins(self):
        """A job that was submitted while the clock was a year ahead would wait for a year."""
        begins = [job.begin for job in self._live_jobs() if job.begin]
        if (ahead := max(begins, default=0) - self.kernel.now().wall) > STORM_SECONDS:
            self.set_clock(ahead)
            self._pass(0.1)

    def _pass(self, seconds):
        over, checked = [], None
        self.agenda.after(seconds, over.append, True)
        while not over:
            try:
                self.agenda.step()
            except Crash:
                self.host.daemon_died()
            daemon = self.host.daemon
            if checked != (checked := (self.trace.events, daemon and daemon.table.state.next_event)):
                self.witness.check()
            if self.witness.broken:
                raise self.witness.broken

    def run(self):
        with seams.standing_in(self):
            try:
                self._storm()
                self._calm()
                if self.witness.broken:
                    raise self.witness.broken
            except Exception:
                print(*(line[:300] for line in self.trace.last), sep="\n")
                print(f"seed {self.seed} failed; repeat: SEED={self.seed} make test-faults ARGS='-n0 -k one_seed'")
                raise
            finally:
                self.host.switch_off()
        return self.trace
