"""Drives the engine as the server does, so that a test reads as a story."""

import zlib
from dataclasses import replace

from gpuctl.protocol import mentions
from gpuctl.protocol.units import parse_size, parse_time
from gpud.core import effects, events
from gpud.core.bookings import admission as bookings
from gpud.core.bookings import phases, risks
from gpud.core.engine import Engine
from gpud.core.forecast import making
from gpud.core.forecast.copying import Copy
from gpud.core.forecast.waits import Waits
from gpud.core.gpus.status import status_of
from gpud.core.jobs import cancellation
from gpud.core.jobs.supervision import KeeperReport
from gpud.core.jobs.updates import Change
from gpud.core.scheduler import offers
from gpud.core.state import records
from gpud.core.state.apply import apply_record
from gpud.core.state.durable import Snapshot, State
from gpud.core.state.model import Batch, Demand, Gpu, GpuProcess, Now, Process, Reading, Sample, Span, Spec, Sweep
from gpud.core.state.policy import Policy
from gpud.devices.simulated import Simulated, resolve


def uid_of(user):
    return zlib.crc32(user.encode())


def booker(user):
    return bookings.Booker(uid_of(user), user, is_admin=user == "root")


class Machine:
    def __init__(self, gpus=1, memory="80G", **policy):
        self.engine = Engine(State(Snapshot()), Policy(**policy))
        if isinstance(gpus, str):
            self.samples = list(Simulated(resolve(gpus)).read().samples)
        else:
            self.samples = [Sample(n, Gpu(f"GPU-{n}", n, "H100", parse_size(memory)), 0, 0, ()) for n in range(gpus)]
        self.driver = None
        self.clock = 0.0
        self.clock_error = 0.0  # of the wall clock
        self.journal = []
        self.effects = []
        self.signals_arrive = True
        self.send(events.DaemonStarted("first boot", {}, frozenset()))
        self.reads()

    @property
    def table(self):
        return self.engine.table

    @property
    def now(self):
        return Now(1e9 + self.clock + self.clock_error, self.clock)

    def job(self, id):
        return self.table.state.jobs[id]

    def send(self, event):
        step = self.engine.handle_in_memory(event, self.now)
        self.journal += step.records
        self.effects += step.effects
        for effect in step.effects:
            if isinstance(effect, effects.StopProcesses) and self.signals_arrive:
                self.send(events.SignalReachesCommand(effect.job))
        return step

    def ask(self, user="alice", kind="run", groups=(), inside=(), batch=None, **demand):
        id = self.table.state.next_job
        process = Process(1000 + id, 1)
        script = (process,) if kind == "request" else ()
        spec = Spec(f"key-{id}", kind, uid_of(user), user, Demand(**demand), process, script)
        self.send(events.Admit(replace(spec, groups=groups, batch=batch), tuple(inside)))
        return self.job(id)

    def offers(self, gpu=0, used=None, pids=None, begun_before=None, **changes):
        """A reading arrives, with changes to one GPU. Returns the jobs that are offered GPUs."""
        if used is not None:
            changes["memory_used"] = parse_size(used)
        if pids is not None:
            changes["processes"] = tuple(GpuProcess(pid, 0) for pid in pids)
        if changes:
            self.samples[gpu] = replace(self.samples[gpu], **changes)
        state, before = self.table.state, dict(self.table.offers)
        self.send(
            events.GpusRead(
                Reading(tuple(self.samples), driver=self.driver), begun_before or state.next_event, state.next_job
            )
        )
        return [self.job(id) for id, offer in self.table.offers.items() if offer is not before.get(id)]

    def takes(self, job):
        lease = offers.lease_for(
            self.table, job, (job.spec.client or Process(1000 + job.id, 1),), Process(1, 1), self.now
        )
        self.send(events.TakeOffer(job, lease) if lease else events.OfferFailed(job))
        return lease is not None

    def reads(self, **changes):
        """A reading arrives, and every offer is taken. Returns who starts where."""
        return [(job, job.indices) for job in self.offers(**changes) if self.takes(job)]

    def exits(self, job, status=0, empty=True):
        self.send(events.KeeperReported(job, KeeperReport(status, None, empty), has_others=False))

    def passes(self, time):
        self.clock += parse_time(time)

    def uses(self, gpu, memory_by_job, **changes):
        """A reading in which these jobs have so much memory on one GPU."""
        processes = tuple(
            GpuProcess(job.id, parse_size(size), lineage=job.lease.holders) for job, size in memory_by_job
        )
        return self.reads(gpu=gpu, processes=processes, memory_used=sum(each.memory for each in processes), **changes)

    def told(self, job):
        messages = [effect for effect in self.effects if isinstance(effect, effects.SendMessage)]
        return [mentions.plain(message.text) for message in messages if message.job_id == job.id]

    def cancel(self, job, **options):
        self.send(events.Cancel(job, cancellation.on_request("cancelled"), **options))

    def update(self, job, user="alice", **change):
        self.send(events.Update(job, Change(**change), user, is_admin=user == "root"))

    def restart(self, boot_id=None):
        """Go on with only what the journal holds. Jobs from before must be looked up again, with `job`."""
        before, state = self.table.state, State(Snapshot())
        for record in self.journal:
            apply_record(state, records.load(records.dump(record)))
        assert state.snapshot() == before.snapshot()
        for job in before.jobs.values():
            del job.state, job.lease  # so that a test which forgets to do so fails
        self.engine = Engine(state, self.table.policy)
        self.send(events.DaemonStarted(boot_id or state.boot_id, {}, frozenset()))

    def states(self):
        return [status_of(self.table, gpu).state for gpu in self.table.managed()]

    def why(self, job):
        return mentions.plain(next(Waits(self.table, None, self.now).of([job.id])).why.sentence)

    def waits(self):
        """What `ls` would say of each waiting job, by id."""
        waits = Waits(self.table, making.make(Copy(self.table), self.now), self.now)
        return {wait.job.id: wait for wait in waits.of(self.table.state.jobs)}

    def submit(
        self, user="alice", after=(), begin=None, tasks=None, at_a_time=None, max_wait=None, max_failures=None, **demand
    ):
        id = self.table.state.next_job
        sweep = Sweep((Span(0, tasks - 1),), at_a_time, max_failures=max_failures) if tasks else None
        begins = None if begin is None else self.now.wall + parse_time(begin)
        batch = Batch(b"/log", after=tuple(job.id for job in after), sweep=sweep, begin=begins, max_wait=max_wait)
        spec = Spec(f"key-{id}", "submit", uid_of(user), user, Demand(**demand), None, batch=batch)
        self.send(events.Admit(spec, follows=tuple(after)))
        return self.job(id)

    def book(self, user, begins, time, by="root", **demand):
        """From so long after now. With no user, it is maintenance. Returns the booking's id."""
        id, begins = self.table.state.next_booking, self.now.wall + parse_time(begins)
        if user is None:
            wanted = bookings.window_demand(self.table, demand.get("gpu_ids", ()), everything=not demand)
        else:
            wanted = Demand(**demand)
        ends = begins + parse_time(time) if time else None
        self.send(
            events.Book(bookings.Wish(f"key-{id}", user and uid_of(user), user, wanted, begins, ends), booker(by))
        )
        return id

    def booking(self, id):
        return self.table.state.bookings[id]

    def booked_gpus(self, id):
        return [self.table.state.gpus[uuid].index for uuid in self.booking(id).uuids]

    def phase(self, id):
        return phases.phase_of(self.table, self.booking(id), self.now)

    def risk(self, id):
        return mentions.plain(risks.in_words(risks.Outlook(self.table, self.now).risks(self.booking(id)))) or None

    def news_for(self, user):
        told = [effect for effect in self.effects if isinstance(effect, effects.TellUser)]
        return [mentions.plain(effect.text) for effect in told if effect.user == user]


def started(machine):
    """A reading arrives. Returns the jobs that start."""
    return [job for job, _ in machine.reads()]
