"""The part of `gpud check` that compares the admin's limits on logins with what holds for jobs."""

from collections.abc import Iterator
from pathlib import Path

from gpuctl.protocol.wire import Refusal
from gpud import settings as settings_file
from gpud.host.isolation import userlimits
from gpud.host.isolation.containment import SLICE
from gpud.host.systemctl import SystemctlError, has_systemd, systemctl
from gpud.tools.check import Finding

_NOT_COPIED = ("IOReadBandwidthMax", "IOWriteBandwidthMax", "IOReadIOPSMax", "IOWriteIOPSMax", "AllowedMemoryNodes")
_UNIT_FOLDERS = [Path(root, "systemd", name) for root in ("/etc", "/run") for name in ("system", "system.control")]
_ANY_USER = "user-2147483646.slice"  # nobody has this uid, so it shows what user-.slice.d sets for everyone
_REMEDY = f"limit all jobs together with `systemctl set-property {SLICE} NAME=VALUE`; see security.md"


def findings(config: Path) -> Iterator[Finding]:
    if not has_systemd():
        return
    try:
        has_cgroups = settings_file.load(config).cgroups
        limits = _limits([SLICE, "user.slice", _ANY_USER, *_configured_slices()])
    except Refusal:
        return  # the finding on the settings says why
    except SystemctlError as error:
        yield Finding("note", "limits", f"cannot read the limits on logins: {error}", "run `sudo gpud check`")
        return

    on_all_jobs, on_everyone = limits.pop(SLICE), limits[_ANY_USER]
    for unit, names in limits.items():
        is_one_user = unit not in ("user.slice", _ANY_USER)
        gaps = names - on_all_jobs - (on_everyone if is_one_user else set())
        copied = gaps & userlimits.COPIED.keys() if has_cgroups and unit != "user.slice" else set()
        label = "every user-UID.slice" if unit == _ANY_USER else unit
        if copied:
            text = f"a user's jobs get the {_listed(copied)} of {label} on top of what that user's logins use"
            yield Finding("note", "limits", text, _REMEDY)
        if gaps - copied:
            yield Finding("note", "limits", f"jobs are not under the {_listed(gaps - copied)} of {label}", _REMEDY)


def _configured_slices() -> list[str]:
    """The slices of single users that have a file or a drop-in, whether or not those users are logged in."""
    paths = (path for folder in _UNIT_FOLDERS for path in folder.glob("user-[0-9]*.slice*"))
    return sorted({path.name.partition(".")[0] + ".slice" for path in paths})


def _limits(units: list[str]) -> dict[str, set[str]]:
    """The names of the limits that each unit sets."""
    properties = ",".join(("Id", *userlimits.COPIED, *_NOT_COPIED))
    limits = {}
    for block in systemctl("show", f"--property={properties}", *units).strip().split("\n\n"):
        values = dict(line.split("=", 1) for line in block.splitlines())
        unit = values.pop("Id")
        limits[unit] = {name for name, value in values.items() if _is_a_limit(name, value)}
    return limits


def _is_a_limit(name: str, value: str) -> bool:
    if value in ("", "infinity", "[not set]"):
        return False
    return not (name == "TasksMax" and userlimits.is_default_task_limit(int(value)))


def _listed(names: set[str]) -> str:
    return " and ".join(sorted(name.removesuffix("PerSecUSec") for name in names))
