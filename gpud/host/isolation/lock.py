"""`enforce = "lock"`: a device filter on user.slice, which holds every login, and one on gpudlock.slice.

That is where an admin can have Docker put the containers that no job starts.

It stays in place while the daemon is stopped, so that a restart opens no gap.
"""

import os
from contextlib import suppress

from gpud.host.isolation import devfilter
from gpud.host.process.cgroup import Cgroup

LOGINS = Cgroup("/user.slice")
CONTAINERS = Cgroup("/gpudlock.slice")


class Lock:
    def __init__(self, suffix: str) -> None:
        name = f"gpud_lock{suffix}"[:15]
        self._logins, self._containers = _Filter(LOGINS, name), _Filter(CONTAINERS, name)
        self._lifted = False

    def apply(self, minors: list[int] | None) -> str | None:
        """Deny `minors`, or every GPU. Returns why that cannot be done. It is cheap to repeat."""
        self._lifted = False
        try:
            self._logins.apply(devfilter.none_but_for_root(minors))
            with suppress(FileNotFoundError):
                self._containers.apply(devfilter.none(minors))  # most containers run as root
        except FileNotFoundError:
            return "there is no user.slice to put it on; it needs systemd-logind"
        except OSError as error:
            return f"the kernel refuses a device filter ({error.strerror})"
        return None

    def lift(self) -> bool:
        """True if there was a lock to lift. An OSError means that there may still be one."""
        if self._lifted:
            return False
        self._lifted = True
        return self._logins.lift() + self._containers.lift() > 0


class _Filter:
    def __init__(self, group: Cgroup, name: str) -> None:
        self._group, self._name = group, name
        self._applied: tuple[int, bytes] | None = None

    def apply(self, program: bytes) -> None:
        # A slice that was stopped and started is a new cgroup, with no filter.
        wanted = os.stat(self._group.path).st_ino, program
        if wanted != self._applied or self._was_taken_off():
            devfilter.attach(self._group.path, self._name, program)
            self._applied = wanted
            with suppress(OSError):
                devfilter.detach(self._group.path, self._name, keep_newest=True)

    def _was_taken_off(self) -> bool:
        with suppress(PermissionError):  # looking takes more privilege than attaching
            return not devfilter.is_attached(self._group.path, self._name)
        return False

    def lift(self) -> int:
        self._applied = None
        return devfilter.detach(self._group.path, self._name) if self._group.path.exists() else 0
