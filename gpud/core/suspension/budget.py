"""The RAM that suspended jobs may take: `[suspend] ram`, and no more than `--ram` has left unpromised.

A job that has borrowed a suspended job's GPU, and has no time limit, gives it back by being suspended in its turn. Both
are then in RAM for a moment. So room for the largest such borrower is kept free.
"""

from gpuctl.protocol.units import format_size
from gpud.core.state import lifecycle
from gpud.core.state.model import Job, Now
from gpud.core.state.table import Table
from gpud.core.suspension import eligibility


def used(table: Table) -> int:
    return sum(job.suspension.memory for job in table.state.suspended.values() if job.suspension)


def _kept_for_borrowers(table: Table, left: int) -> int:
    sizes = []
    for lender in table.state.suspended.values():
        assert lender.suspension
        if not lifecycle.is_suspended(lender):
            continue
        for job in table.state.holders(lender.suspension.gpu.uuid):
            if job.spec.demand.time is None and not job.suspension:
                sizes.append(eligibility.memory_of(table, job) or lender.suspension.memory)
    return max((size for size in sizes if size <= left), default=0)


class Budget:
    """For one round. `take` counts a save that has been decided on."""

    def __init__(self, table: Table) -> None:
        self._table, self._saved = table, used(table)
        self._kept = _kept_for_borrowers(table, table.policy.suspend.ram - self._saved)
        self._promised = sum(job.spec.demand.ram or 0 for job in table.state.leased.values())

    def take(self, memory: int) -> None:
        self._saved += memory

    def lack(self, memory: int, *, is_borrower: bool = False) -> str | None:
        """Why so much more does not fit. A borrower that gives a GPU back may use what is kept for that."""
        table = self._table
        whole, saved = table.policy.suspend.ram, self._saved
        left = whole - saved if is_borrower else whole - saved - self._kept
        if memory > left:
            free = f"{format_size(max(0, left))} is left of the {format_size(whole)}"
            return f"that needs {format_size(memory)} of RAM, and {free} for suspended jobs"
        if self._promised and self._promised + saved + memory > table.policy.capacity.get("--ram", 0):
            return f"that needs {format_size(memory)} of RAM, which jobs have been promised by --ram"
        return None

    def why_not(self, job: Job, now: Now, *, is_borrower: bool = False) -> str | None:
        """Why gpud cannot suspend a job with a lease by itself now, the RAM included."""
        if obstacle := eligibility.to_gpud(self._table, job, now, is_borrower=is_borrower):
            return obstacle.why
        return self.lack(eligibility.memory_of(self._table, job), is_borrower=is_borrower)
