"""Who comes first. docs/scheduling.md gives the rule, and the figures that it was tuned by."""

import math
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gpud.core.model import Job, Share, Stint
from gpud.core.queue import arrival

HOUR = 3600.0
HALF_LIFE = 7 * 24 * HOUR
USUAL_LENGTH = 4 * HOUR  # of a job whose owner has run none
MEMORY = 0.95  # how much each earlier job counts towards a user's usual length, against the next
NEWCOMER, HEAVY = 0.01, 0.75  # of everyone's recent use


def _faded(seconds: float) -> float:
    return math.pow(0.5, max(0, seconds) / HALF_LIFE)


def _worth(begun: float, ended: float, gpus: int) -> float:
    """GPU-seconds, as they count at `ended`."""
    return gpus * HALF_LIFE / math.log(2) * (1 - _faded(ended - begun))


def charged(share: Share, stint: Stint) -> Share:
    return replace(
        share,
        used=share.used * _faded(stint.ended - share.at) + _worth(stint.begun, stint.ended, len(stint.gpus)),
        at=max(share.at, stint.ended),
        lengths=share.lengths * MEMORY + max(0, stint.ended - stint.begun),
        runs=share.runs * MEMORY + 1,
    )


def served(share: Share, gpus: int, at: float) -> Share:
    return replace(share, served={**share.served, str(gpus): at})


class Standings:
    """How each user stands at one moment, counting what runs and what has just been set aside."""

    def __init__(self, shares: dict[str, Share], running: list[Job], now: float) -> None:
        self._now = now
        self._shares = defaultdict(Share, {int(uid): share for uid, share in shares.items()})
        self._used = defaultdict(float, {uid: s.used * _faded(now - s.at) for uid, s in self._shares.items()})
        self._holding: set[int] = set()
        self._total = 0.0
        for job in running:
            self._used[job.spec.uid] += _worth(job.open_since, now, len(job.holds))
            self._hold(job, len(job.holds))

    def _hold(self, job: Job, gpus: int) -> None:
        """An hour is counted in advance, or whoever is ahead would get all the GPUs that come free at once."""
        if gpus:
            self._used[job.spec.uid] += gpus * HOUR
            self._holding.add(job.spec.uid)

    def serve(self, job: Job, gpus: int) -> None:
        self._hold(job, gpus)
        self._shares[job.spec.uid] = served(self._shares[job.spec.uid], job.spec.demand.gpus, self._now)

    def is_well_served(self, uid: int) -> bool:
        return uid in self._holding or self._part(uid) > HEAVY

    def _part(self, uid: int) -> float:
        return self._used[uid] / self._total if self._total else 0

    def _claim(self, job: Job, since: float) -> tuple[bool, float]:
        uid, demand, share = job.spec.uid, job.spec.demand, self._shares[job.spec.uid]
        length = demand.time or (share.lengths + USUAL_LENGTH) / (share.runs + 1)
        size, wait = max(1, demand.gpus) * max(length, HOUR), max(0, self._now - since)
        newcomer = uid not in self._holding and self._part(uid) < NEWCOMER
        return newcomer, (wait + HOUR) ** 2 / size / math.sqrt(0.1 + self._part(uid))

    def ranked(self, jobs: list[Job]) -> list[Job]:
        self._total = sum(self._used.values())

        def turn(job: Job) -> tuple[bool, float]:
            """From when its owner last started one of this size, so a thousand old jobs age no faster than one."""
            last = self._shares[job.spec.uid].served.get(str(job.spec.demand.gpus), 0)
            return self._claim(job, max(job.submitted, last))

        line = sorted(sorted(jobs, key=arrival), key=lambda job: self._claim(job, job.submitted), reverse=True)
        line.sort(key=lambda job: (job.spec.demand.preemptible, -job.spec.site_priority))
        line = _dealt(line, lambda job: job.spec.demand.gpus, turn)
        return _dealt(line, lambda job: job.spec.uid, lambda job: job.spec.demand.priority)


def _dealt(line: list[Job], kind: Callable[[Job], int], merit: Callable[[Job], Any]) -> list[Job]:
    """The jobs of each kind keep their places as a group, and the one with most merit gets the best of them."""

    def group(job: Job) -> tuple[int, bool, int]:
        return kind(job), job.spec.demand.preemptible, job.spec.site_priority

    groups: defaultdict[object, deque[Job]] = defaultdict(deque)
    for job in sorted(line, key=merit, reverse=True):
        groups[group(job)].append(job)
    return [groups[group(job)].popleft() for job in line]
