"""The settings file. Every key is optional, and docs/settings.md describes each."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpuctl.protocol.tomlfile import (
    Reader,
    Section,
    boolean,
    duration,
    gpu_names,
    listed,
    one_of,
    read_toml,
    size,
    text,
    whole,
)
from gpuctl.protocol.units import is_whole
from gpuctl.protocol.wire import Refusal
from gpud.core.state.policy import BookingRules, Idle, Limits, Policy, Sharing, ShortLane, SuspendRules

SYSTEM_FILE = Path("/etc/gpud/gpud.toml")
SYSTEM_STATE = Path("/var/lib/gpud")
DEFAULT_GROUP = "gpud"
DEFAULT_SUSPEND_RAM = 50  # percent
# Emptying the machine for a large job stops the time slicing too, so it is done less often.
OVERTAKE_WITH_SLICING = 5 * 86400.0


def part_of_ram(percent: float) -> int:
    return int(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * percent / 100)


@dataclass(frozen=True)
class Settings:
    socket_group: str = DEFAULT_GROUP
    socket_mode: int = 0o660
    admin_group: str = "gpud-admin"
    gpus: tuple[str, ...] | None = None
    enforce: str = "fence"
    cgroups: bool = True
    fatal_xids: tuple[int, ...] | None = None
    ignore_processes: tuple[str, ...] = ()
    wait_for_fabric: bool = True
    poll: float = 2
    driver_timeout: float = 10
    grace: float = 30
    max_grace: float = 600
    restart_after_reboot: bool = True
    hold_after: float = Policy.hold_after
    keep_history: float = 365 * 86400
    sendmail: str = "/usr/sbin/sendmail"
    smtp: tuple[str, int] | None = None
    mail_from: str | None = None
    mail_domain: str | None = None
    overtake: float | None = None
    cpus: int | None = None
    ram: int | None = None
    share: Sharing = field(default_factory=Sharing)
    idle: Idle = field(default_factory=Idle)
    reservations: BookingRules = field(default_factory=BookingRules)
    short: ShortLane = field(default_factory=ShortLane)
    suspend: SuspendRules = field(default_factory=lambda: SuspendRules(ram=part_of_ram(DEFAULT_SUSPEND_RAM)))
    resources: dict[str, int] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    user_limits: dict[str, Limits] = field(default_factory=dict)
    group_limits: dict[str, Limits] = field(default_factory=dict)

    @property
    def policy(self) -> Policy:
        ram = self.ram or part_of_ram(100)
        usual_overtake = OVERTAKE_WITH_SLICING if self.suspend.jobs == "all" else Policy.overtake
        return Policy(
            self.gpus,
            self.grace,
            max(self.grace, self.max_grace),
            self.fatal_xids,
            self.restart_after_reboot,
            usual_overtake if self.overtake is None else self.overtake,
            self.poll,
            self.hold_after,
            self.share,
            self.idle,
            {"--cpus": self.cpus or len(os.sched_getaffinity(0)), "--ram": ram, **self.resources},
            self.limits,
            self.user_limits,
            self.group_limits,
            ignore_processes=self.ignore_processes,
            wait_for_fabric=self.wait_for_fabric,
            bookings=self.reservations,
            short=self.short,
            suspend=self.suspend,
        )


def _group(value: object) -> str:
    return str(value) if type(value) is int else text(value)


def _mode(value: object) -> int:
    if not (isinstance(value, str) and len(value) in (3, 4) and set(value) <= set("01234567")):
        raise Refusal("it must be octal digits in quotes", 'write it as "0660"')
    return int(value, 8) & 0o777


def _period(value: object) -> float:
    if (seconds := duration(value)) < 0.01:
        raise Refusal("it must be at least 10ms", 'write a time such as "2s"')
    return seconds


def _matching(pattern: str, what: str, example: str) -> Reader:
    def read_text(value: object) -> str:
        if not re.fullmatch(pattern, text(value)):
            raise Refusal(f"it must be {what}", f'write one such as "{example}"')
        return text(value)

    return read_text


def _relay(value: object) -> tuple[str, int]:
    found = re.fullmatch(r"(?:([\w.-]+)|\[([0-9a-f:]+)\])(?::([0-9]{1,5}))?", text(value).lower())
    if not found or not 0 < (port := int(found[3] or 25)) < 65536:
        raise Refusal("it must be a host, with or without a port", 'write one such as "mail.example.org:25"')
    return found[1] or found[2], port


_KEYS: dict[str, Reader] = {
    "socket_group": _group,
    "socket_mode": _mode,
    "admin_group": _group,
    "gpus": gpu_names,
    "enforce": one_of("watch", "fence", "lock"),
    "cgroups": boolean,
    "fatal_xids": listed(whole, "[48, 79]"),
    "ignore_processes": listed(text, '["nvidia-cuda-mps-server"]'),
    "wait_for_fabric": boolean,
    "poll": _period,
    "driver_timeout": _period,
    "grace": duration,
    "max_grace": duration,
    "overtake": duration,
    "cpus": whole,
    "ram": size,
    "restart_after_reboot": boolean,
    "hold_after": duration,
    "keep_history": _period,
    "sendmail": _matching("/.+", "a whole path", "/usr/sbin/sendmail"),
    "smtp": _relay,
    "mail_from": _matching(r"[^\s@<>,]+@[^\s@<>,]+", "an address", "gpud@example.org"),
    "mail_domain": _matching(r"[\w.-]+", "a domain", "example.org"),
}


def _percent(value: object) -> int:
    if not 0 < (number := whole(str(value).strip().rstrip("% "))) <= 100:
        raise Refusal("it must be a percentage above 0", "write one such as 50")
    return number


def _positive(value: object) -> int:
    if not (number := whole(value)):
        raise Refusal("it must be at least 1", "write a number such as 3")
    return number


def _gpu_hours(value: object) -> float:
    """In GPU-seconds. A bare number is hours."""
    written = re.sub(r"(?i)gpu[- ]?(?=h)", "", str(value).strip())
    try:
        return duration(f"{written}h" if written.replace(".", "", 1).isdecimal() else written)
    except Refusal:
        raise Refusal(f"cannot read {value!r} as GPU-hours", 'write a number of hours, such as "96h"') from None


def _period_or_never(value: object) -> float | None:
    return None if str(value).strip().lower() == "never" else _period(value)


def _ram_budget(value: object) -> int:
    """A bare number could be either, so it is refused."""
    written = str(value).strip()
    if re.fullmatch(r"[0-9.]+", written) and written != "0":
        raise Refusal(f"{value!r} could be a percentage or a size", 'write one such as "50%" or "200G"')
    return part_of_ram(_percent(written)) if written.endswith("%") else size(written)


_TABLES = ("share", "idle", "resources", "limits", "reservations", "short", "suspend")
_LIMIT_KEYS = {
    "gpus_per_user": whole,
    "gpus_when_others_wait": whole,
    "default_time": _period,
    "max_time": _period,
    "reserve": _gpu_hours,
}
_SHARE_KEYS = {"utilization": _percent, "memory": _percent, "tenants": _positive}
_IDLE_KEYS = {"warn": _period, "reclaim": _period_or_never}
_BOOKING_KEYS = {"horizon": duration, "no_show": _period_or_never}
_SHORT_KEYS = {"gpus": whole, "time": _period}
_SUSPEND_KEYS = {"jobs": one_of("marked", "all", "none"), "ram": _ram_budget, "slice": _period, "max_wait": _period}
HOMES = {
    **dict.fromkeys(_SUSPEND_KEYS, "under [suspend]"),
    **dict.fromkeys(_SHORT_KEYS, "under [short]"),
    **dict.fromkeys(_KEYS, "at the top of the file, above the first [table]"),
    **dict.fromkeys(_LIMIT_KEYS, "under [limits]"),
    **dict.fromkeys(_SHARE_KEYS, "under [share]"),
    **dict.fromkeys(_IDLE_KEYS, "under [idle]"),
    **dict.fromkeys(_BOOKING_KEYS, "under [reservations]"),
}


def _limits_of(named: Section, name: str) -> Limits:
    if name in _LIMIT_KEYS and not isinstance(named.values[name], dict):
        raise named.mistake(name, f"{name} is for nobody here", f"it belongs under [{named.path}.NAME], or [limits]")
    own = named.section(name)
    for rest, value in own.values.items():
        if isinstance(value, dict):
            raise own.mistake(rest, "a name with a dot in it needs quotes", f'write [{named.path}."{name}.{rest}"]')
    return Limits(**own.read(_LIMIT_KEYS))


def _short_lane(section: Section) -> ShortLane:
    """A [short] that gives only a time means one GPU."""
    given = section.read(_SHORT_KEYS)
    return ShortLane(**{"gpus": 1, **given}) if given else ShortLane()


def _tables(top: Section) -> dict[str, Any]:
    limits, resources = top.section("limits"), top.section("resources")
    for name in resources.values:
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise resources.mistake(name, f"{name!r} is no name for a resource", "use letters, digits and dashes")
        # With a whole number it has always been taken for a resource, so there only `gpud check` objects.
        if name in HOMES and not is_whole(str(resources.values[name])):
            raise resources.mistake(name, f"{name} is a setting, and no resource", f"it belongs {HOMES[name]}")
    overrides = {}
    for kind in ("user", "group"):
        named = limits.section(kind)
        overrides[f"{kind}_limits"] = {name: _limits_of(named, name) for name in named.values}
    return {
        "share": Sharing(**top.section("share").read(_SHARE_KEYS)),
        "idle": Idle(**top.section("idle").read(_IDLE_KEYS)),
        "reservations": BookingRules(**top.section("reservations").read(_BOOKING_KEYS)),
        "short": _short_lane(top.section("short")),
        "suspend": replace(Settings().suspend, **top.section("suspend").read(_SUSPEND_KEYS)),
        "resources": resources.read(dict.fromkeys(resources.values, whole)),
        "limits": Limits(**limits.read(_LIMIT_KEYS, nested=("user", "group"))),
        **overrides,
    }


def _is_absent(file: Path) -> bool:
    try:
        file.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def load(file: Path | None) -> Settings:
    """None gives the defaults. So does the system's file where it does not exist."""
    if file is None or (file == SYSTEM_FILE and _is_absent(file)):
        return Settings()
    top = read_toml(file, HOMES)
    if "bookings" in top.values:
        raise top.mistake("bookings", "there is no table [bookings]", "its name is [reservations]")
    return Settings(**top.read(_KEYS, nested=_TABLES), **_tables(top))
