"""A logind session in a user's name, held open by an idle process in gpud-session@UID.service.

Ten seconds after a user's last session has closed, logind deletes their XDG_RUNTIME_DIR and all that they own in
/dev/shm. A job is in no session, so this one stands in for it. Every function may block: call it off the loop.
"""

import os
import re
import time

from gpud.core.state.model import Process
from gpud.host.isolation.containment import SLICE
from gpud.host.isolation.userlimits import logins_of
from gpud.host.process import procfs
from gpud.host.process.cgroup import Cgroup
from gpud.host.systemctl import SystemctlError, systemctl, unit_property

PAM_FILE = "/etc/pam.d/gpud"
OPEN_SECONDS = 120.0  # at boot this includes the wait for the automounter
LOOK_AGAIN = 0.01
FIRST_ORDINARY_UID = 1000  # logind leaves the shared memory of system accounts alone


def unit(uid: int | str) -> str:
    return f"gpud-session@{uid}.service"


def obstacle() -> str | None:
    """Why no session can be opened for anyone, and what to do about it."""
    if not os.path.exists(PAM_FILE):
        return f"{PAM_FILE} is missing; an admin should restore it from the package"
    try:
        state = unit_property(unit(0), "LoadState")
    except SystemctlError as error:
        return str(error)
    if state != "loaded":
        return f"{unit('')} is {state}; an admin should unmask it, or reinstall the package"
    return None


def open_for(uid: int) -> Process:
    """The process that holds the user's session. One that is open already is left as it is."""
    deadline = time.monotonic() + OPEN_SECONDS
    systemctl("start", unit(uid), timeout=OPEN_SECONDS)
    pid = int(unit_property(unit(uid), "MainPID"))
    # systemd runs the program only after PAM has opened the session. Type=exec would say when, but with
    # PAMName= it hangs on systemd 252.
    while (entry := procfs.stat(pid)) and not entry.dead and time.monotonic() < deadline:
        if entry.name != "sleep":
            time.sleep(LOOK_AGAIN)
        elif logins_of(uid).contains(procfs.cgroup(pid)):
            return entry.process
        else:
            break
    raise SystemctlError("logind opened no session")


def close_for(uid: int) -> None:
    systemctl("stop", unit(uid))


def users() -> set[int]:
    """Those for whom one is open."""
    listing = systemctl("list-units", "--all", "--plain", "--full", "--no-legend", unit("*"))
    return {int(uid) for uid in re.findall(r"^gpud-session@(\d+)\.service", listing, re.MULTILINE)}


def closing_would_harm(uid: int) -> bool:
    """Whether the user runs something that logind does not know of, such as a notebook that a service started.

    logind would delete that program's shared memory too, which it would never have done without gpud.
    """
    if uid < FIRST_ORDINARY_UID:
        return False
    known = (logins_of(uid), Cgroup(f"/{SLICE}"), Cgroup(f"/system.slice/{unit(uid)}"))
    for entry in procfs.everything():
        pid = entry.process.pid
        if not entry.dead and procfs.real_uid(pid) == uid:
            where = procfs.cgroup(pid)
            if not any(group.contains(where) for group in known):
                return True
    return False
