"""Holds the daemon to its promises. It knows what clients asked and were told, and what really runs where.

Nothing here is learnt from the daemon's state, which is looked at only to be compared. The promises about bookings
are in bookings/, and those about suspending in suspending/.
"""

import math
import re
from dataclasses import dataclass, field

from gpuctl.protocol import mentions
from gpuctl.protocol.wire import Refusal
from tests.simulation.bookings.access import Access
from tests.simulation.bookings.calendar import Calendar
from tests.simulation.bookings.delays import Delays
from tests.simulation.suspending.promises import Suspensions

LIMITED, MOST_GPUS = 1001, 2  # a user, and their gpus_per_user
_BEFORE_ID = re.compile(r"(\bjob |\btask | #|`gpuctl (show|cancel|update) )(?=\d)")


class Broken(AssertionError):
    def __init__(self, promise, text):
        super().__init__(f"{promise}: {text}")
        self.promise, self._text = promise, text

    def __reduce__(self):
        """The soak sends it from one process to another."""
        return Broken, (self.promise, self._text)


@dataclass(eq=False)
class Order:
    """A request for a job or a sweep, and what has been sent about it since, answered or not."""

    key: str
    uid: int
    kind: str
    demand: dict
    limits: set  # each time limit that was asked for it; no limit is infinity
    made_at: float
    tasks: int | None = None
    after: tuple = ()  # the orders that must succeed first
    id: int | None = None
    may_not_run: bool = False  # as with --max-wait, or when a keeper of its was killed
    called_off: bool = False
    begin: float | None = None
    begin_has_come: bool = False  # by a clock that was then set back
    is_plain: bool = False  # it was accepted with no condition but its GPUs, and has not been updated
    launched: bool = False
    runs_for: float | None = None  # unless that is left to chance
    held: bool = False
    updating: bool = False
    taken_away: bool = False  # by an admin's force, from a script
    idles: bool = False  # its commands never use their GPUs
    pauses: bool = False  # they may leave their GPUs unused for longer than an idle limit
    program: object = None  # of its commands, if not the usual one
    end_forgotten: bool = False
    notify: tuple = ()
    succeeded: set = field(default_factory=set)  # the keys of the commands that exited with 0

    @property
    def timed(self):
        return min(self.limits) < math.inf

    @property
    def may_be_reclaimed(self):
        return self.idles or self.pauses

    @property
    def only_needs_gpus(self):
        return self.is_plain and not (self.launched or self.called_off or self.updating or self.held)

    @property
    def may_be_cut_short(self):
        return bool(self.called_off or self.timed or self.may_be_reclaimed or self.demand.get("preemptible"))


@dataclass(eq=False)
class Tenure:
    """One grant, as a client heard it. It lasts while a process of the job lives, or until a script lets go."""

    order: Order
    job: int
    attempt: int
    gpus: set
    procs: list  # a script's lease has only the script
    asked_at: float  # when its client first asked to start it
    minders: tuple = ()  # the job may be ended once one of these has died
    signalled: bool = False  # its command was, while it lived
    succeeded: bool = False  # its command ran to its end, and exited with 0
    in_doubt: bool = False  # no daemon can know that it was not cut short
    home: int | None = None  # its GPU, if it got exactly one
    is_away: bool = False  # it is suspended, and `gpus` is empty
    is_hindered: bool = False  # a move of its state has met a fault
    state_is_lost: bool = False  # by a restore that failed

    @property
    def is_contained(self):
        return self.order.kind not in ("request", "adopt")

    @property
    def shares(self):
        return self.order.demand.get("share", False)

    @property
    def has_memory_sign(self):
        return self.is_contained and not self.shares

    @property
    def lasts(self):
        return any(proc.alive for proc in self.procs) and not self.order.taken_away

    def __repr__(self):
        return f"job {self.job}, attempt {self.attempt}"


class Witness:
    def __init__(self, world):
        self._world = world
        self.broken = None
        self.orders = {}  # by key
        self.tenures = []
        self.drains = {}  # by UUID: whether it is drained, where that is certain
        self.audit_all = False
        self._keys, self._ids = {}, {}  # each by the other
        self._facts = {}  # by job id, and then by what the client was told: a test of the job
        self._unsettled = {}  # the ids of those that a crash might still bring back
        self._runs, self._notified = set(), set()
        self._successes = {}  # tenures by key
        self._begun = []  # every tenure of a command
        self._asked_at = {}  # by job id, until the request to start it is answered
        self.delays, self.calendar = Delays(world), Calendar(world)
        self.access = Access(world, self.calendar, self.delays)
        self.suspensions = Suspensions(world)

    def require(self, holds, promise, text):
        """It does not raise: the daemon may be the caller, and would catch that."""
        if not holds and self.broken is None:
            self.broken = Broken(promise, text)

    def check_mentions(self, value):
        """Each job id in a sentence is listed in `mentions`, and no mark is left in the text."""
        if isinstance(value, list):
            for item in value:
                self.check_mentions(item)
        elif isinstance(value, dict):
            listed = {(each["field"], each["at"]) for each in value.get("mentions", ()) if each["job"]}
            for name, item in value.items():
                if isinstance(item, str):
                    ids = {(name, found.end()) for found in _BEFORE_ID.finditer(item)}
                    self._world.trace.reached["a job is mentioned"] += len(ids)
                    self.require(ids <= listed and mentions.plain(item) == item, "no mystery", f"in {value}")
                self.check_mentions(item)

    def told(self, id, what, test):
        self._facts.setdefault(id, {})[what] = test
        self._unsettled[id] = None

    def doubt(self, id, what):
        self._facts.get(id, {}).pop(what, None)

    def exists(self, id, key):
        self.require(self._keys.setdefault(id, key) == key, "kept", f"{key} got the id of {self._keys[id]}")
        self.told(id, "it exists", lambda job: job.spec.key == key or job.spec.kind == "adopt")

    def made(self, key, id):
        """The daemon said so, whether or not the client heard."""
        self.require(self._ids.setdefault(key, id) == id, "kept", f"{key} made jobs {self._ids[key]} and {id}")

    def accepted(self, order, id):
        self.made(order.key, id)
        order.id = id
        self.exists(id, order.key)

    def standing(self, message):
        if message["kept"] and (state := message["state"]) not in ("queued", "running", "ending"):
            self._world.trace.reached[f"ends {state}"] += 1
            self.told(message["job"], f"it is {state}", lambda job: job.state == state)

    def cancelled(self, id, *, running_too=True):
        def test(job):
            tasks = self._world.host.daemon.table.state.tasks.get(id, {}).values()
            return job.outcome and all(task.outcome or (task.lease and not running_too) for task in tasks)

        self.told(id, "it is cancelled" if running_too else "what waits of it is cancelled", test)

    def exits_well(self, command):
        tenure = command.tenure
        tenure.order.succeeded.add(command.key)
        tenure.succeeded = not tenure.signalled
        if self._world.host.daemon is None:
            order = tenure.order
            self._world.trace.reached["succeeds unseen with a time limit"] += order.timed
            self._world.trace.reached["succeeds unseen while preemptible"] += order.demand.get("preemptible", False)
            self._world.trace.reached["succeeds unseen while idle"] += order.idles

    def status_is_safe(self, command):
        """A daemon has it on disk, or a receipt has. Until then, a keeper's death or a power cut may lose it."""
        tenure = command.tenure
        if tenure.succeeded and tenure.order.kind != "shell":  # a shell's job goes on with its background processes
            self._successes[command.key] = tenure

    def daemon_dies(self, daemon):
        """Between its decision to end a job and the signal, the next daemon cannot tell whether that was sent."""
        self._world.trace.reached["daemon dies within a booking"] += bool(self.calendar.shown)
        unwritten = {getattr(record, "job", None) for record in daemon.ledger._unwritten}
        self.suspensions.daemon_dies(daemon, unwritten)
        for tenure in self._begun:
            order = tenure.order
            tenure.in_doubt |= tenure.job in daemon.table.unsignalled | unwritten and order.may_be_cut_short
            # Jobs are ended even on a full disk. One that then exits with 0 passes for done, if that is forgotten.
            has_cause = order.called_off or order.timed or order.may_be_reclaimed or tenure.state_is_lost
            order.end_forgotten |= tenure.job in unwritten and has_cause

    def notified(self, job, occasion):
        self._notified.add((job["id"], occasion))
        self._world.trace.reached[f"notified of {occasion}"] += 1

    def clock_steps(self):
        self.calendar.clock_steps()
        self.access.clock_steps()
        for order in self.orders.values():
            order.begin_has_come |= order.begin is not None and self._world.kernel.now().wall >= order.begin

    def launches(self, key):
        if order := self.orders.get(key):
            order.launched = True

    def asks_to_start(self, id):
        self._asked_at.setdefault(id, self._world.agenda.now)

    def orders_over_the_limit(self):
        """They are accepted while an admin has booked GPUs for their owner, and can start only on those."""
        own = [order for order in self.orders.values() if order.uid == LIMITED and order.id]
        return [
            order for order in own if order.demand.get("gpus", 0) > MOST_GPUS and not order.demand.get("preemptible")
        ]

    def has_no_limit(self, uid):
        return uid != LIMITED

    def granted(self, order, key, id, grant, procs, minders=()):
        asked_at = self._asked_at.pop(id, order.made_at)
        tenure = Tenure(order, id, grant.get("attempt", 1), set(grant["gpus"]), procs, asked_at, minders)
        if len(tenure.gpus) == 1:
            (tenure.home,) = tenure.gpus
        self.exists(id, key)
        self.told(
            id,
            "it was started",
            lambda job: job.attempt > tenure.attempt or (job.attempt == tenure.attempt and job.lease),
        )
        self._begun.append(tenure)
        if not tenure.lasts:
            return tenure  # it was ended while the grant was on its way
        self.require((key, tenure.attempt) not in self._runs, "kept", f"{key} runs twice in one attempt, as {tenure}")
        success = self._successes.get(key)
        self.require(not success or success.in_doubt, "success", f"{key} runs again after its success, as {tenure}")
        self._runs.add((key, tenure.attempt))
        for other in self.tenures:
            self.require(other.job != id or not other.lasts, "one owner", f"{tenure} runs beside {other}")
        for before in order.after:
            self.require(
                before.succeeded or before.end_forgotten, "kept", f"{tenure} runs before job {before.id} has succeeded"
            )
        self.tenures.append(tenure)
        self._check_owners()
        if order.kind != "adopt":
            self._check_free(tenure)
            self._check_limit(tenure)
            self._check_begin(tenure)
            self.access.check_start(tenure)
            self.suspensions.lending.check_start(tenure)
        reached = self._world.trace.reached
        reached["later attempt"] += tenure.attempt > 1
        reached["dependant runs"] += bool(order.after)
        reached["task runs"] += key != order.key
        return tenure

    def check_return(self, tenure):
        """A suspended job has its GPU again."""
        self._check_owners()
        self._check_free(tenure)
        self._check_limit(tenure)

    def _check_free(self, tenure):
        for index in sorted(tenure.gpus):
            card = self._world.gpus.cards[index]
            for proc in card.procs + card.residue:
                if (last := proc.tenure) and last is not tenure:
                    text = f"{tenure} got GPU {index}, which {proc} of {last} has not left"
                    self.require(last.shares and tenure.shares, "free means free", text)
                    self._world.trace.reached["GPU is shared"] += 1

    def _check_begin(self, tenure):
        order = tenure.order
        if order.begin is not None and not order.begin_has_come:
            early = order.begin - self._world.kernel.now().wall
            self._world.trace.reached["job starts after its begin"] += 1
            self.require(early <= 0, "not before", f"{tenure} started {early:.2f}s before its begin")

    def _check_limit(self, tenure):
        if tenure.order.uid != LIMITED or tenure.order.demand.get("preemptible") or not tenure.gpus:
            return
        own = [other for other in self.tenures if other.order.uid == LIMITED and other.lasts]
        counted = [other for other in own if other.order.kind != "adopt" and not other.order.demand.get("preemptible")]
        granted = self.calendar.granted_gpus(LIMITED, since=tenure.order.made_at)
        before = {index for other in counted if other is not tenure for index in other.gpus}
        if tenure.gpus <= granted | before:
            return  # it adds nothing. What is left from a booking that has ended may be over the limit
        held = (before | tenure.gpus) - granted
        self._world.trace.reached["user is at the limit"] += len(held) == MOST_GPUS
        self.require(len(held) <= MOST_GPUS, "limits", f"with {tenure}, its owner holds GPUs {held}")

    def on_signal(self, proc):
        """Whatever befalls the daemon, it ends a process only for a reason that the process's owner would know."""
        if (tenure := proc.tenure) and tenure.is_contained:
            order = tenure.order
            overdue = self._world.agenda.now - (tenure.asked_at + min(order.limits))
            minders = tenure.minders
            if proc.role == "container" and (minders[0].status or 0) >= 0:
                minders = minders[1:]  # it may outlive a command that no signal has killed
            is_over = order.called_off or tenure.state_is_lost or not all(minder.alive for minder in minders)
            due = is_over or overdue >= 0
            tenure.signalled |= proc.role == "command"
            self._world.trace.reached["reclaimed" if order.may_be_reclaimed else "preempted"] += not due
            agreed = order.may_be_reclaimed or order.demand.get("preemptible")
            self.require(due or agreed, "kept", f"{proc} of {tenure} is ended for no reason")
            if overdue >= 0 and not (is_over or agreed):
                away = self.suspensions.seconds_away(tenure)
                self._world.trace.reached["time is up after a suspension"] += away > 0
                self.require(overdue >= away, "time stops", f"{tenure} is ended, though it was away for {away:.2f}s")
            if not due:
                self.access.on_signal(tenure)
        else:
            self.require(
                proc.role in ("command", "guest", "caller"), "kept", f"{proc} is in no job of gpud's, and is signalled"
            )

    def halted(self):
        self.tenures.clear()
        for order in self.orders.values():
            order.updating = False

    def check(self):
        self.tenures = [tenure for tenure in self.tenures if tenure.lasts]
        self._check_owners()
        if daemon := self._world.host.daemon:
            self._check_kept(daemon)
        self.delays.last()
        if daemon and self.calendar.entries:
            self.calendar.look(daemon)
            self.access.look(daemon)
        if self._world.theme.suspends:
            self.suspensions.look(daemon)

    def _check_owners(self):
        owners = {}
        for tenure in self.tenures:
            for index in tenure.gpus if tenure.lasts else ():
                other = owners.setdefault(index, tenure)
                if other is not tenure and not (other.shares and tenure.shares):
                    self.require(False, "one owner", f"GPU {index} belongs to {other} and to {tenure}")

    def _check_kept(self, daemon):
        """A job that has gone to the history is looked up once more, after the next start."""
        state = daemon.table.state
        for id in [id for id in self._unsettled if self.audit_all or id in state.jobs]:
            self._check_job(daemon, id)
            if id not in state.jobs:
                del self._unsettled[id]
        self.audit_all = False
        for tenure in self.tenures:
            job = state.leased.get(tenure.job)
            if tenure.gpus and not (job and job.attempt == tenure.attempt and tenure.gpus.issubset(job.indices)):
                self.require(False, "kept", f"{tenure} still has {tenure.procs}, and has lost its lease")
        for uuid, drained in self.drains.items():
            self.require(
                (uuid in state.out_of_service.drains) == drained, "kept", f"a drain of {uuid}, or its end, is lost"
            )

    def _check_job(self, daemon, id):
        try:
            job = daemon.ledger.job(id)
        except Refusal:
            return self.require(False, "kept", f"job {id} is lost")
        for what, test in self._facts[id].items():
            if not test(job):
                self.require(False, "kept", f"a client was told of job {id} that {what}, but it is {job}")
        return job

    def conclude(self, daemon):
        """Once the queue has drained: what was accepted has run, unless somebody wanted otherwise."""
        jobs = {id: self._check_job(daemon, id) for id in self._facts}
        if self.broken:
            return
        ran = {key for key, _ in self._runs}
        for order in self.orders.values():
            if not (job := jobs.get(order.id)) or order.kind != "submit":
                continue
            keys = {f"{order.key}.{task}" for task in range(order.tasks)} if order.tasks else {order.key}
            if job.sweep and not order.tasks:
                continue  # a retry, of whichever tasks had failed
            excused = order.may_not_run or order.called_off or order.timed or order.after
            self.require(excused or keys <= ran, "kept", f"{job} never ran")
            has_succeeded = keys <= order.succeeded or order.end_forgotten
            self.require(job.state != "done" or has_succeeded, "kept", f"{job} did not really succeed")
            if "end" in order.notify and not job.provisional:
                self.require((job.id, "end") in self._notified, "notified", f"nobody was told of the end of {job}")
        for tenure in self._successes.values():
            job = jobs[tenure.job]
            self.require(job.state == "done" or tenure.in_doubt, "success", f"{tenure} succeeded, but it is {job}")
