"""`gpud replay`: a workload through the real engine, on a simulated clock. Only this file sees a job's duration."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from gpuctl.protocol import mentions
from gpuctl.protocol.units import GIB, count, format_time, printable
from gpuctl.protocol.wire import Refusal
from gpud.core import effects, events
from gpud.core.engine import Engine
from gpud.core.jobs.supervision import KeeperReport
from gpud.core.scheduler import offers
from gpud.core.state import lifecycle
from gpud.core.state.durable import Snapshot, State
from gpud.core.state.model import Demand, Gpu, GpuProcess, Job, Now, Process, Reading, Sample, Spec, Stint
from gpud.core.state.policy import Policy
from gpud.core.suspension.eligibility import OLDEST_DRIVER
from gpud.core.suspension.steps import Answer, DriverState
from gpud.tools import workload
from gpud.tools.workload import Row

_ANYONE = Process(1, 1)
MOVE_SECONDS = 60.0  # to RAM, and again back
MOST_SUSPENDED = 8
_JOB_MEMORY, _DRIVER, _MODEL = GIB, str(OLDEST_DRIVER), "GPU"


@dataclass(frozen=True)
class Result:
    row: Row
    stints: tuple[Stint, ...]

    @property
    def start(self) -> float:
        return self.stints[0].begun

    @property
    def end(self) -> float:
        return self.stints[-1].ended


class _Machine:
    """Plays the parts of the clients, the probe and the driver. Every job for one GPU can be suspended."""

    def __init__(self, gpus: int, policy: Policy) -> None:
        self._suspends = policy.suspend.jobs == "all"
        policy = replace(policy, suspend=replace(policy.suspend, ram=MOST_SUSPENDED * _JOB_MEMORY))
        self._engine = Engine(State(Snapshot(proofs={_DRIVER: (_MODEL,)})), policy)
        self.state = self._engine.table.state
        self._empty = [
            Sample(n, Gpu(f"GPU-{n}", n, _MODEL, 80 * GIB), 0, processes=(), persistent=True) for n in range(gpus)
        ]
        self._uids: dict[str, int] = {}
        self.schedule(Now(0, 0))

    @property
    def has_more_to_do(self) -> bool:
        return self._engine.table.round_was_cut

    @property
    def next_turn(self) -> float:
        """When a job may have to make way, though nothing else happens."""
        return self._engine.table.next_round if self._suspends else math.inf

    def ask(self, row: Row, now: Now) -> int:
        uid = self._uids.setdefault(row.user, len(self._uids))
        spec = Spec(str(row.line), "run", uid, row.user, Demand(row.gpus, time=row.limit), _ANYONE)
        self._engine.handle_in_memory(events.Admit(spec), now)
        return self.state.by_key[uid, spec.key].id

    def end(self, job: Job, now: Now) -> None:
        report = KeeperReport(exit_code=0, empty=True)
        self._engine.handle_in_memory(events.KeeperReported(job, report, has_others=False), now)

    def finish_move(self, job: Job, now: Now) -> None:
        state: DriverState = "saved" if lifecycle.phase_of(job) == "suspending" else "running"
        self._engine.handle_in_memory(events.DriverAnswered(job, Answer(state, touched=True)), now)

    def _sample(self, empty: Sample) -> Sample:
        assert empty.gpu
        job = self.state.owners.get(empty.gpu.uuid)
        if not (self._suspends and job and job.lease):
            return empty
        process = GpuProcess(job.id, _JOB_MEMORY, uid=job.spec.uid, lineage=job.lease.holders)
        return replace(empty, memory_used=_JOB_MEMORY, processes=(process,))

    def schedule(self, now: Now) -> list[Job]:
        """One round, in which every offer is taken. Returns the jobs that start, or whose GPU state begins to move."""
        reading = Reading(tuple(map(self._sample, self._empty)), driver=_DRIVER)
        step = self._engine.handle_in_memory(events.GpusRead(reading, self.state.next_event, self.state.next_job), now)
        offered = [effect.job for effect in step.effects if isinstance(effect, effects.SendOffer)]
        for job in offered:
            lease = offers.lease_for(self._engine.table, job, (Process(job.id, 1),), None, now)
            assert lease
            self._engine.handle_in_memory(events.TakeOffer(job, replace(lease, fenced=True)), now)
        return offered + [effect.job for effect in step.effects if isinstance(effect, effects.MoveGpuState)]


class _Replay:
    def __init__(self, file: Path, machine: _Machine) -> None:
        self._file, self._machine = file, machine
        self.ids: dict[int, int] = {}  # by line
        self._work_left: dict[int, float] = {}  # by job, when it last stopped
        self._ends: dict[int, float] = {}  # of the jobs that are at work
        self._moves: dict[int, float] = {}  # when each move that is under way will be done

    def run(self, rows: list[Row]) -> None:
        coming = sorted(rows, key=lambda row: (row.submit, row.line), reverse=True)
        while coming or self._ends or self._moves:
            next_arrival = coming[-1].submit if coming else math.inf
            clock = min(next_arrival, self._machine.next_turn, *self._ends.values(), *self._moves.values())
            now = Now(clock, clock)
            self._finish_what_is_due(now)
            while coming and coming[-1].submit <= clock:
                self._ask(coming.pop(), now)
            self._schedule(now)

    def _ask(self, row: Row, now: Now) -> None:
        try:
            id = self.ids[row.line] = self._machine.ask(row, now)
        except Refusal as refusal:
            hint = "change the row, --gpus or the settings"
            raise workload.mistake(self._file, row.line, mentions.plain(refusal.message), hint) from None
        self._work_left[id] = min(row.duration, self._machine.state.jobs[id].spec.demand.time or row.duration)

    def _finish_what_is_due(self, now: Now) -> None:
        jobs = self._machine.state.jobs
        for id in sorted(id for id, end in self._ends.items() if end <= now.wall):
            del self._ends[id]
            self._machine.end(jobs[id], now)
        for id in sorted(id for id, done in self._moves.items() if done <= now.wall):
            del self._moves[id]
            self._machine.finish_move(jobs[id], now)
            if jobs[id].suspension is None:
                self._ends[id] = now.wall + self._work_left[id]

    def _schedule(self, now: Now) -> None:
        while changed := self._machine.schedule(now):
            for job in changed:
                if job.suspension is None:
                    self._ends[job.id] = now.wall + self._work_left[job.id]
                    continue
                self._moves[job.id] = now.wall + MOVE_SECONDS
                if job.id in self._ends:
                    self._work_left[job.id] = self._ends.pop(job.id) - now.wall
            # A round makes way for only one waiter.
            if not (self._machine.has_more_to_do or any(job.suspension for job in changed)):
                break


def run(file: Path, gpus: int, policy: Policy) -> list[Result]:
    """One result for each row, in the file's order."""
    rows, machine = workload.read(file), _Machine(gpus, policy)
    replay = _Replay(file, machine)
    replay.run(rows)
    return [Result(row, machine.state.jobs[replay.ids[row.line]].stints) for row in rows]


def _figures(results: list[Result]) -> dict[str, Any]:
    waits = [result.start - result.row.submit for result in results] or [0]
    return {"mean_wait": statistics.fmean(waits), "median_wait": statistics.median(waits), "max_wait": max(waits)}


def as_json(results: list[Result]) -> dict[str, Any]:
    def plain(seconds: float) -> float:
        return seconds if seconds % 1 else int(seconds)

    jobs = []
    for result in results:
        stints = [{"begun": plain(each.begun), "ended": plain(each.ended), "gpus": each.gpus} for each in result.stints]
        jobs.append(
            {"start": plain(result.start), "end": plain(result.end), "gpus": stints[0]["gpus"], "stints": stints}
        )
    return {"jobs": jobs, **_figures(results)}


def as_table(results: list[Result]) -> str:
    by_user = defaultdict(list)
    for result in results:
        by_user[printable(result.row.user)].append(result)
    lines = [f"{'USER':16} {'JOBS':>6} {'GPU-H':>9} {'MEAN WAIT':>10} {'MEDIAN':>8} {'LONGEST':>8}"]
    for user, own in [*sorted(by_user.items()), ("(all)", results)]:
        hours = sum(stint.gpu_seconds for result in own for stint in result.stints) / 3600
        mean, median, longest = (format_time(int(wait)) for wait in _figures(own).values())
        lines.append(f"{user:16} {len(own):6} {hours:9.1f} {mean:>10} {median:>8} {longest:>8}")
    if suspensions := sum(len(result.stints) - 1 for result in results):
        gaps = (after.begun - before.ended for result in results for before, after in pairwise(result.stints))
        how_often = f"{count(suspensions, 'suspension')}, the longest for {format_time(int(max(gaps)))}"
        lines.append(f"waits are until the first start; {how_often}")
    return "\n".join(lines)
