"""A story's machine on which jobs can be suspended."""

from dataclasses import replace

from gpuctl.protocol import mentions
from gpuctl.protocol.units import GIB, parse_size
from gpud.core import events
from gpud.core.scheduler import offers
from gpud.core.scheduler.turns.waiting import why_suspended
from gpud.core.state import lifecycle
from gpud.core.state.model import GpuProcess, Process
from gpud.core.state.policy import SuspendRules
from gpud.core.suspension.steps import Answer
from tests.support.story import Machine

HOUR = 3600


class Lab(Machine):
    """Its driver is new enough, its jobs are fenced, and `gpud check --suspend` has passed."""

    def __init__(self, gpus=1, jobs="marked", ram="100G", proved=True, **policy):
        super().__init__(gpus, suspend=SuspendRules(jobs, parse_size(ram)), **policy)
        self.driver, self.fenced = "580.105.08", True
        self.samples = [replace(sample, persistent=True, utilization=90) for sample in self.samples]
        self.reads()
        if proved:
            self.send(events.Prove(self.driver, ("GPU-0",), (), "root"))

    def takes(self, job):
        lease = offers.lease_for(self.table, job, (Process(1000 + job.id, 1),), Process(1, 1), self.now)
        self.send(events.TakeOffer(job, replace(lease, fenced=self.fenced)))
        return True

    def starts(self, user="alice", memory="10G", **demand):
        """A job that starts at once, and has one CUDA process."""
        job = self.ask(user, **demand)
        assert [started for started, _ in self.reads()] == [job]
        self.computes(job, memory)
        return job

    def computes(self, job, *memories, **changes):
        processes = tuple(
            GpuProcess(100 * job.id + n, parse_size(size), uid=job.spec.uid, lineage=job.lease.holders)
            for n, size in enumerate(memories)
        )
        self._show(job.indices[0], processes, **changes)
        self.reads()

    def _show(self, gpu, processes, **changes):
        used = sum(process.memory for process in processes)
        self.samples[gpu] = replace(self.samples[gpu], processes=processes, memory_used=used, **changes)

    def ends(self, job):
        for index in job.indices:
            self._show(index, ())
        self.exits(job)
        return self.settles()

    def moves(self, job):
        """The driver does what was asked of it."""
        suspension = job.suspension
        is_save = suspension.step == "suspending"
        process = GpuProcess(100 * job.id, suspension.memory, uid=job.spec.uid, lineage=job.lease.holders)
        self._show(suspension.gpu.index, () if is_save or not suspension.memory else (process,))
        self.answers(job, "saved" if is_save else "running")

    def answers(self, job, state, failure=None, touched=True):
        self.send(events.DriverAnswered(job, Answer(state, failure, touched)))

    def settles(self, after="0s"):
        """Rounds go on, and moves take no time, until nothing is on the move. Returns the jobs that start."""
        self.passes(after)
        started = [job for job, _ in self.reads()]
        while moving := list(filter(lifecycle.is_moving, self.table.state.suspended.values())):
            for job in moving:
                self.moves(job)
            started += [job for job, _ in self.reads()]
        return started

    def suspend(self, job, user="alice"):
        self.send(events.Suspend(job, user, by_admin=user != job.spec.user))
        return self.settles()

    def resume(self, job, user="alice"):
        self.send(events.Resume(job, user, is_admin=user == "root"))

    def idles(self, job, time):
        self.reads(gpu=job.indices[0], utilization=0)
        return self.settles(after=time)

    def phases(self, *jobs):
        return [lifecycle.phase_of(job) for job in jobs]

    def why(self, job):
        return mentions.plain(why_suspended(self.table, job, self.now).text) if job.suspension else super().why(job)


STRANGER = GpuProcess(7, GIB, name="python", uid=1234, user="carol", lineage=(Process(7, 0),))
