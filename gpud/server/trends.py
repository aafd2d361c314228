"""Each GPU's past use and memory, for plots. It takes a fixed amount of memory for each GPU."""

import math
from array import array
from collections.abc import Iterator

from gpuctl.protocol import replies
from gpud.core.gpus.metering import MAX_GAP
from gpud.core.state.model import Sample
from gpud.store.trends import Series

TIERS = ((2, 1000), (30, 1000), (600, 1200))  # seconds to a slot, and slots: half an hour, 8 hours, 8 days
MAX_POINTS = 1000


class _Ring:
    """The mean of the readings in each slot. NaN is unknown."""

    def __init__(self, step: int, size: int) -> None:
        self._step, self._values = step, array("f", [math.nan]) * size
        self._newest = self._count = 0

    def add(self, since: float, at: float, value: float) -> None:
        """A reading also stands for the slots that have passed since the one before it."""
        size, slot = len(self._values), int(at // self._step)
        if slot < self._newest:  # the clock was set back
            self._values = array("f", [math.nan]) * size
        first_passed = max(self._newest + 1, slot - size) if self._newest else slot
        for passed in range(first_passed, slot):
            self._values[passed % size] = value if passed >= since // self._step else math.nan
        if slot != self._newest:
            self._newest, self._count, self._values[slot % size] = slot, 0, math.nan
        if not math.isnan(value):
            so_far = self._values[slot % size] if self._count else 0
            self._count += 1
            self._values[slot % size] = self._with_reading(so_far, value)

    def _with_reading(self, so_far: float, value: float) -> float:
        return so_far + (value - so_far) / self._count

    def _as_one(self, values: list[float]) -> float:
        return sum(values) / len(values)

    def copy_as_series(self, uuid: str, name: str) -> Series:
        return Series(uuid, name, self._step, self._newest, self._count, self._values[:])

    def restore(self, series: Series) -> None:
        if (series.step, len(series.values)) == (self._step, len(self._values)):
            self._newest, self._count, self._values = series.newest, series.count, series.values

    def points(self, first: int, slots: int, points: int) -> Iterator[int | None]:
        size = len(self._values)
        for start in range(first, first + slots * points, slots):
            kept = range(max(start, self._newest - size + 1), min(start + slots, self._newest + 1))
            known = [value for slot in kept if not math.isnan(value := self._values[slot % size])]
            yield round(self._as_one(known)) if known else None


class _PeakRing(_Ring):
    """The highest of the readings in each slot."""

    def _with_reading(self, so_far: float, value: float) -> float:
        return max(so_far, value)

    def _as_one(self, values: list[float]) -> float:
        return max(values)


_SERIES = {"utilization": _Ring, "memory_used": _Ring, "memory_peak": _PeakRing}


class Trends:
    def __init__(self) -> None:
        self._rings: dict[str, dict[str, list[_Ring]]] = {}
        self._read: dict[str, float] = {}

    def take_in(self, samples: dict[str, Sample], at: float) -> None:
        before, self._read = self._read, dict.fromkeys(samples, at)
        for uuid, sample in samples.items():
            since = before[uuid] if at - before.get(uuid, 0) <= MAX_GAP else at
            used = sample.memory_used
            for name, value in (("utilization", sample.utilization), ("memory_used", used), ("memory_peak", used)):
                for ring in self._rings_of(uuid)[name]:
                    ring.add(since, at, math.nan if value is None else value)

    def _rings_of(self, uuid: str) -> dict[str, list[_Ring]]:
        if uuid not in self._rings:
            self._rings[uuid] = {name: [kind(*tier) for tier in TIERS] for name, kind in _SERIES.items()}
        return self._rings[uuid]

    def copy_as_series(self) -> list[Series]:
        return [
            ring.copy_as_series(uuid, name)
            for uuid, by_name in self._rings.items()
            for name, rings in by_name.items()
            for ring in rings
        ]

    def restore(self, stored: list[Series], now: float) -> None:
        """Take up an earlier daemon's readings. Old ones are left out, so that a GPU which is gone is forgotten."""
        for series in stored:
            is_recent = now // series.step - series.newest < len(series.values)
            if is_recent and series.name in _SERIES:
                for ring in self._rings_of(series.uuid)[series.name]:
                    ring.restore(series)

    def view(self, since: float, until: float, points: int, now: float) -> replies.Trends:
        """From the finest tier that reaches back so far. Points begin at whole steps, so that a plot holds still."""
        tier = next((n for n, (step, size) in enumerate(TIERS) if now - since < step * size), len(TIERS) - 1)
        step, size = TIERS[tier]
        since, until = (min(now, max(now - step * size, moment)) for moment in (since, until))
        slots = max(1, math.ceil((until - since) / step / max(1, min(points, MAX_POINTS))))
        first = int(since // (step * slots))
        count = int(until // (step * slots)) - first + 1
        gpus = {
            uuid: {name: list(rings[tier].points(first * slots, slots, count)) for name, rings in series.items()}
            for uuid, series in self._rings.items()
        }
        return {"now": now, "begin": first * slots * step, "step": slots * step, "gpus": gpus}
