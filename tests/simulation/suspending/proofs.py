"""Whether the daemon may hold a pass of `gpud check --suspend`, going by what admins have sent and heard."""

import math
from dataclasses import dataclass


@dataclass(eq=False)
class Report:
    has_passed: bool
    sent_at: float
    confirmed_at: float = math.inf


class Proofs:
    def __init__(self, agenda):
        self._agenda, self._reports = agenda, []

    def is_sent(self, has_passed):
        self._reports.append(Report(has_passed, self._agenda.now))
        return self._reports[-1]

    def is_confirmed(self, report):
        report.confirmed_at = self._agenda.now

    def may_have_held_since(self, moment):
        """A pass is surely gone once a failure that was sent after its confirmation has been confirmed."""
        failures = [report for report in self._reports if not report.has_passed and report.confirmed_at <= moment]
        last_failure = max((report.sent_at for report in failures), default=-math.inf)
        return any(report.has_passed and report.confirmed_at >= last_failure for report in self._reports)
