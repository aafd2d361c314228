"""User and group look-ups. They may go to LDAP, so the loop never waits long for one."""

import asyncio
import grp
import pwd
import time

from gpud.host.threads import in_thread

PATIENCE = 1.0
KEEP = 600.0


def group_id(group: str) -> int | None:
    """The id of a group given by name or number. It may block."""
    if group.isdecimal():
        return int(group)
    try:
        return grp.getgrnam(group).gr_gid
    except KeyError:
        return None


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name.encode(errors="replace").decode()
    except KeyError:
        return str(uid)


class Accounts:
    def __init__(self) -> None:
        self._names: dict[int, tuple[float, asyncio.Future[str]]] = {}

    async def name(self, uid: int) -> str:
        """The user's name, or the number while the look-up hangs."""
        asked, answer = self._names.get(uid, (0.0, None))
        if answer is None or (answer.done() and time.monotonic() > asked + KEEP):
            asked, answer = self._names[uid] = time.monotonic(), in_thread(lambda: _user_name(uid))
        if not answer.done():
            await asyncio.wait([answer], timeout=max(0, asked + PATIENCE - time.monotonic()))
        return answer.result() if answer.done() else str(uid)

    async def group_id(self, group: str) -> int | None:
        """Asked afresh each time, so a group made after start-up counts."""
        answer = in_thread(lambda: group_id(group))
        await asyncio.wait([answer], timeout=5 * PATIENCE)
        return answer.result() if answer.done() else None
