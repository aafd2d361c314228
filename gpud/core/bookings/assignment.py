"""Which GPUs each booking has. Two bookings that overlap are never given the same one, so none is over-committed.

A booking by count or type is given the fittest GPUs (risks.py), and moves whenever fitter ones turn up.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from gpud.core.bookings import phases
from gpud.core.bookings.risks import Fitness, Outlook
from gpud.core.gpus import placement
from gpud.core.gpus.matching import suits
from gpud.core.state.booking import Booking
from gpud.core.state.model import Gpu, Now
from gpud.core.state.table import Table


class Assigner:
    def __init__(self, table: Table, now: Now) -> None:
        self._table, self._now = table, now
        self.outlook = Outlook(table, now)
        self._gpus = [gpu for uuid, gpu in self.outlook.gpus.items() if not table.is_split(uuid)]

    def rivals(self, booking: Booking, others: Collection[Booking]) -> list[Booking]:
        """Those with which it cannot share a GPU. Two maintenance windows can."""
        overlapping = [other for other in others if other.overlaps(booking) and other.id != booking.id]
        return [other for other in overlapping if not (other.is_maintenance and booking.is_maintenance)]

    def _taken(self, booking: Booking, others: Collection[Booking]) -> set[str]:
        return {uuid for other in self.rivals(booking, others) for uuid in phases.covered(self._table, other)}

    def at_risk(self, booking: Booking) -> tuple[int, int]:
        """How many of its GPUs may stay out of its reach, and how many preemptible jobs will leave too late."""
        lasting = sum(self.outlook.fitness(booking, uuid) >= Fitness.LATE for uuid in booking.uuids)
        in_the_way = self.outlook.jobs_in_the_way(booking)
        late = [
            job for job in in_the_way if job.spec.demand.preemptible and not self.outlook.will_make_way(job, booking)
        ]
        return lasting, len(late)

    def assign(self, booking: Booking, others: Collection[Booking], avoid: Collection[str] = ()) -> Booking | None:
        """With the fittest GPUs that `others` leave it, or None if they leave too few."""
        taken = self._taken(booking, others).union(avoid)
        if is_fixed(booking):
            fixed = replace(booking, uuids=booking.demand.gpu_ids)
            return fixed if taken.isdisjoint(phases.covered(self._table, fixed)) else None
        free = [gpu for gpu in self._gpus if gpu.uuid not in taken and suits(gpu, booking.demand)]
        if len(free) < booking.demand.gpus:
            return None
        by_model = defaultdict(list)
        for gpu in free:
            by_model[gpu.name].append(gpu)
        choices = [gpus for gpus in by_model.values() if len(gpus) >= booking.demand.gpus]
        if len(by_model) > 1:
            choices.append(free)
        best = min((self._fittest(booking, gpus) for gpus in choices), key=lambda gpus: self._cost(booking, gpus))
        return replace(booking, uuids=tuple(gpu.uuid for gpu in sorted(best, key=lambda gpu: gpu.index)))

    def _fittest(self, booking: Booking, gpus: list[Gpu]) -> list[Gpu]:
        """Among equals, it keeps those that it has."""
        tiers = defaultdict(list)
        for gpu in gpus:
            tiers[self.outlook.fitness(booking, gpu.uuid), gpu.uuid not in booking.uuids].append(gpu)
        chosen: list[Gpu] = []
        for _, tier in sorted(tiers.items()):
            if wanted := min(len(tier), booking.demand.gpus - len(chosen)):
                chosen += placement.choose(tier, wanted)
        return chosen

    def _cost(self, booking: Booking, gpus: list[Gpu]) -> tuple[int, ...]:
        """Safety comes first, then one model, then staying put, then small GPUs."""
        risky = sum(self.outlook.fitness(booking, gpu.uuid) >= Fitness.LATE for gpu in gpus)
        moved = sum(gpu.uuid not in booking.uuids for gpu in gpus)
        return risky, len({gpu.name for gpu in gpus}), moved, sum(gpu.memory_total or 0 for gpu in gpus)

    def improve(self, booking: Booking, others: Collection[Booking]) -> Booking:
        """The booking, on fitter GPUs if there are any, and on none that another has."""
        if is_fixed(booking):
            return booking
        if booking.id in self.outlook.clashes:
            return self.assign(booking, others) or booking
        worst = max(self.outlook.fitness(booking, uuid) for uuid in booking.uuids)
        elsewhere = (gpu for gpu in self._gpus if gpu.uuid not in booking.uuids)
        if all(self.outlook.fitness(booking, gpu.uuid) >= worst for gpu in elsewhere):
            return booking
        better = self.assign(booking, others) or booking
        return better if self.at_risk(better) <= self.at_risk(booking) else booking

    def make_room(self, booking: Booking, others: list[Booking], is_extension: bool = False) -> list[Booking] | None:
        """The booking with its GPUs, and then those that must move for it. None if there is no room.

        No booking that was there before is put at more risk, not even one that is being made longer.
        """
        new = None if is_extension else booking
        if placed := self._assign_in_turn([booking], others, new):
            return placed
        staying = [other for other in others if is_fixed(other) or other.is_under_way(self._now.wall)]
        by_time = sorted([booking, *(other for other in others if other not in staying)], key=lambda each: each.begins)
        # By time is best where any GPU will do. Where it will not, the choosiest must go first.
        by_choice = sorted(by_time, key=lambda each: (not is_fixed(each), not each.demand.types))
        for order in (by_time, by_choice):
            if (placed := self._assign_in_turn(order, staying, new)) is not None:
                moved = [each for each in placed if each.id != booking.id and each not in others]
                return [each for each in placed if each.id == booking.id] + moved
        return None

    def _assign_in_turn(
        self, order: list[Booking], staying: list[Booking], new: Booking | None
    ) -> list[Booking] | None:
        """None if any but `new` would be at more risk than it is."""
        placed: list[Booking] = []
        for booking in order:
            assigned = self.assign(booking, staying + placed)
            if assigned is None or (booking is not new and self.at_risk(assigned) > self.at_risk(booking)):
                return None
            placed.append(assigned)
        return placed


def is_fixed(booking: Booking) -> bool:
    return booking.is_maintenance or bool(booking.demand.gpu_ids)
