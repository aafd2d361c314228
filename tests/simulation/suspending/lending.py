"""The promise that a suspended job's GPU is lent only to a job that will give it back, and is then its own again.

Why a job was suspended, and whether it is in line to go on, are taken from what `show` would say. A booking comes
before both rules.
"""

import math


class Lending:
    def __init__(self, world, suspensions):
        self._world, self._suspensions = world, suspensions
        self._booked_at = {}  # by uid and GPU: when a booking last had it
        self._passed_by = {}  # by each tenure that is in line: the borrower that has had its GPU since

    def look(self):
        for entry, view in self._world.witness.calendar.shown.items():
            for index in view["gpus"]:
                self._booked_at[entry.uid, index] = self._world.agenda.now
                self.begin_anew(index)

    def begin_anew(self, index):
        """A job leaves this GPU for a waiter, or a resume there is tried, or a booking has it."""
        self._passed_by = {lender: other for lender, other in self._passed_by.items() if lender.home != index}

    def check_start(self, borrower):
        order = borrower.order
        for lender in self._world.witness.tenures:
            if not (lender.is_away and lender.lasts and lender.home in borrower.gpus):
                continue
            view = self._suspensions.view_of(lender)
            if view is None or view["state"] == "ending" or not view["suspension"]:
                continue
            if self._booked_at.get((order.uid, lender.home), -math.inf) >= order.made_at:
                self._world.trace.reached["booking takes a suspended job's GPU"] += 1
                continue
            self._world.trace.reached["GPU is lent"] += 1
            gives_it_back = self._gives_it_back(borrower, lender, view["suspension"]["cause"])
            self._require(gives_it_back, f"{borrower}, with {order.demand}, may keep the GPU of {lender} for ever")
            if view["suspension"]["wanted"]:
                self._check_turn(borrower, lender)

    def _require(self, holds, text):
        self._world.witness.require(holds, "lent", text)

    def _gives_it_back(self, borrower, lender, cause):
        order = borrower.order
        if not borrower.is_contained:
            return False
        if order.demand.get("preemptible"):
            return True
        if order.timed and (cause != "slice" or min(order.limits) <= self._world.settings.suspend.max_wait):
            return True
        return self._suspensions.may_be_suspended(borrower, since=order.made_at)

    def _check_turn(self, borrower, lender):
        is_going = not all(minder.alive for minder in lender.minders)
        if lender.order.demand.get("preemptible") or borrower.shares or is_going or lender in self._suspensions.put_off:
            return
        first = self._passed_by.setdefault(lender, borrower)
        self._require(first is borrower, f"{lender} was next after {first}, but {borrower} got its GPU")
