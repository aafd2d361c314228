"""How often each thing happens. Seeds take turns at the themes: the rarest cases need one thing to happen a lot."""

from dataclasses import dataclass, replace

from tests.simulation import faults
from tests.simulation.bookings import errands
from tests.simulation.suspending import errands as suspending
from tests.simulation.suspending import faults as suspending_faults
from tests.simulation.users import Errand


@dataclass(frozen=True)
class Theme:
    work: dict  # weights, as are the next two
    changes: dict
    faults: dict
    lulls: tuple = (1.5, 3, 6)  # the mean time between faults is one of these
    slow_readings: float = 0.08
    between_changes: float = 1.5  # the mean time
    has_calendar: bool = False  # then jobs may have a --begin, and the machine a lane for short ones
    suspends: bool = False  # then most jobs are for one GPU, and agree to be suspended
    sweeps: float = 0.35  # of the submissions
    gpus: tuple = (2, 3, 4, 4)  # the machine has one of these numbers


_EVERYTHING = Theme(
    {Errand.run: 5, Errand.submit: 7, Errand.request: 3, Errand.retry: 1.5, Errand.adopt: 1.5},
    {Errand.cancel: 2, Errand.cancel_mine: 0.5, Errand.update: 2, Errand.join: 1.5, Errand.drain: 0.8},
    {
        faults.kill: 8,
        faults.die_in_a_write: 5,
        faults.pile_on: 4,
        faults.crash: 3,
        faults.full_disk: 2,
        faults.failing_disk: 2,
        **dict.fromkeys((faults.power_cut, faults.restart, faults.reboot, faults.clock_step), 1),
        **dict.fromkeys((faults.lose_gpu, faults.hang_driver, faults.xid), 1),
        **dict.fromkeys((faults.long_absence, faults.folder_is_away, faults.mount_hangs, faults.module_is_missing), 1),
    },
)
_BOOKINGS = Theme(
    {
        Errand.run: 3,
        Errand.submit: 5,
        errands.submit_long_job: 4,
        Errand.request: 1,
        Errand.retry: 0.5,
        Errand.adopt: 0.5,
    },
    {
        errands.reserve: 10,
        errands.plan_maintenance: 1.5,
        errands.update_reservation: 2,
        errands.cancel_reservation: 1,
        errands.look: 3,
        Errand.update: 3,
        Errand.cancel: 1,
        Errand.drain: 0.3,
    },
    {faults.crash: 3, faults.kill: 2, faults.reboot: 1, faults.power_cut: 1, faults.clock_slips: 2},
    lulls=(6, 12),
    slow_readings=0,
    between_changes=0.8,
    has_calendar=True,
)
_SUSPENDING_CHANGES = {suspending.suspend: 4, suspending.resume: 1.5, suspending.prove: 0.5, suspending.disprove: 0.2}
_SUSPENDING_FAULTS = {
    suspending_faults.strike_within_a_move: 12,
    suspending_faults.strike_while_suspended: 6,
    suspending_faults.calls_fail: 4,
    suspending_faults.calls_hang: 2,
    suspending_faults.ram_is_short: 2,
    suspending_faults.filters_fail: 2,
}
THEMES = {
    "everything": _EVERYTHING,
    "disk": replace(
        _EVERYTHING,
        changes=_EVERYTHING.changes | {Errand.start_container: 4},
        faults={faults.die_in_a_write: 20, faults.power_cut: 1, faults.failing_disk: 2, faults.full_disk: 1},
        lulls=(0.7, 1.5),
        slow_readings=0,
    ),
    "processes": replace(
        _EVERYTHING,
        work=_EVERYTHING.work | {Errand.request: 12},
        changes=_EVERYTHING.changes | {Errand.start_container: 8},
        faults={faults.kill: 5, faults.pile_on: 3, faults.crash: 1},
        lulls=(3, 6),
        slow_readings=0.3,
    ),
    "absences": replace(
        _EVERYTHING,
        work={Errand.run: 2, Errand.submit: 10},
        faults={faults.long_absence: 4, faults.folder_is_away: 2, faults.mount_hangs: 2, faults.module_is_missing: 1},
        lulls=(4, 6),
        slow_readings=0,
    ),
    "bookings": _BOOKINGS,
    "bookings in a storm": replace(
        _BOOKINGS,
        faults=_EVERYTHING.faults
        | {faults.clock_step: 3, faults.clock_slips: 4, faults.power_cut: 2, faults.reboot: 2},
        lulls=(1.5, 3, 6),
        slow_readings=0.04,
    ),
    "suspending": Theme(
        _EVERYTHING.work | {Errand.request: 1, Errand.adopt: 0.5},
        _SUSPENDING_CHANGES | {Errand.cancel: 0.5, Errand.update: 1.5, Errand.join: 0.5, Errand.drain: 0.2},
        _SUSPENDING_FAULTS | {faults.crash: 2, faults.kill: 2},
        lulls=(3, 6),
        slow_readings=0,
        suspends=True,
        sweeps=0.1,
        gpus=(2, 2, 3),
    ),
    "suspending in a storm": Theme(
        _EVERYTHING.work | {Errand.request: 1, Errand.adopt: 0.5},
        _SUSPENDING_CHANGES
        | _EVERYTHING.changes
        | {errands.reserve: 4, errands.plan_maintenance: 0.5, errands.look: 2},
        _SUSPENDING_FAULTS | _EVERYTHING.faults | {faults.power_cut: 0.5, faults.reboot: 0.5},
        slow_readings=0.03,
        between_changes=1,
        has_calendar=True,
        suspends=True,
        sweeps=0.1,
    ),
}
