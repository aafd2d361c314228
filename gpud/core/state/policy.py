"""The settings that bear on decisions."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from gpud.core.state.model import Demand, Spec


@dataclass(frozen=True)
class Limits:
    """None is no limit; in an override, it leaves the limit as it is."""

    gpus_per_user: int | None = None
    gpus_when_others_wait: int | None = None
    default_time: float | None = None
    max_time: float | None = None
    reserve: float | None = None  # GPU-seconds that a member may have booked; with none, only admins book


@dataclass(frozen=True)
class Sharing:
    """A GPU takes a sharer that names no memory only while it is below each of these."""

    utilization: int = 50
    memory: int = 50  # percent
    tenants: int = 3  # jobs, and processes that are in none


@dataclass(frozen=True)
class Idle:
    warn: float = 1800
    reclaim: float | None = None


@dataclass(frozen=True)
class BookingRules:
    horizon: float = 2 * 86400  # jobs with no limit are held back only this long before a booking
    no_show: float | None = 1800  # a booking that is unused for so long is lent to others


@dataclass(frozen=True)
class ShortLane:
    gpus: int = 0
    time: float = 1800


@dataclass(frozen=True)
class SuspendRules:
    jobs: Literal["marked", "all", "none"] = "marked"
    ram: int = 0  # for the GPU state of all suspended jobs; settings.py has the default, which goes by the machine
    slice: float = 1800
    max_wait: float = 8 * 3600  # after so long, a job that made way for a shorter one has its turn again


@dataclass(frozen=True)
class Policy:
    gpus: tuple[str, ...] | None = None  # indices or UUIDs to manage; None for all
    grace: float = 30
    max_grace: float = 600
    fatal_xids: tuple[int, ...] | None = None  # None for the usual ones
    restart_after_reboot: bool = True
    overtake: float = 86400
    poll: float = 2
    hold_after: float = 300
    sharing: Sharing = Sharing()
    idle: Idle = Idle()
    capacity: dict[str, int] = field(default_factory=dict)  # as `Demand.needs` names it
    limits: Limits = Limits()
    user_limits: dict[str, Limits] = field(default_factory=dict)
    group_limits: dict[str, Limits] = field(default_factory=dict)
    ignore_processes: tuple[str, ...] = ()
    wait_for_fabric: bool = True
    bookings: BookingRules = BookingRules()
    short: ShortLane = ShortLane()
    suspend: SuspendRules = SuspendRules()

    def grace_for(self, demand: Demand) -> float:
        return self.grace if demand.grace is None else demand.grace

    def limits_for(self, spec: Spec) -> Limits:
        return self.limits_of(spec.user, spec.groups)

    def limits_of(self, user: str, group_names: tuple[str, ...]) -> Limits:
        """A user's own override wins, and among those of their groups the most generous."""
        own = self.user_limits.get(user)
        groups = [self.group_limits[name] for name in group_names if name in self.group_limits]
        if not (own or groups):
            return self.limits
        chosen = {}
        for name in (each.name for each in fields(Limits)):
            values = _values(name, [own] if own else []) or _values(name, groups) or _values(name, [self.limits])
            chosen[name] = max(values, default=None)
        return Limits(**chosen)

    def source_of(self, name: str, user: str, group_names: tuple[str, ...]) -> str | None:
        """Where the limit of this name that applies to a user is set."""
        value = getattr(self.limits_of(user, group_names), name)
        if value is None:
            return None
        if getattr(self.user_limits.get(user), name, None) == value:
            return "user"
        for group in group_names:
            if getattr(self.group_limits.get(group), name, None) == value:
                return f"group {group}"
        return "everyone"


def _values(name: str, among: list[Limits]) -> list[Any]:
    """Of one limit, wherever it is set."""
    return [getattr(limits, name) for limits in among if getattr(limits, name) is not None]
