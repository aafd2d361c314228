"""The first steps of a process that the daemon starts for a user: it takes its order, and becomes that user.

It runs as root, and looks at nothing that the user wrote. If a step fails, it says why on stderr, and nothing runs.
"""

from __future__ import annotations

import os
import pwd
import resource
import sys

from gpuctl import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def receive() -> dict[str, Any]:
    order = wire.take(bytearray(sys.stdin.buffer.read()), wire.MAX_REPLY)
    if order is None:
        sys.exit(0)
    return order


def become(order: dict[str, Any]) -> bool:
    """Whether this process was someone else's before."""
    who, before = order["identity"], os.geteuid()
    _check_account(who["uid"], order["user"])
    os.umask(who["umask"])
    try:
        _take_limits(who)
        if os.geteuid() == 0:
            os.setgroups(who["groups"])
            os.setresgid(*[who["gid"]] * 3)
            os.setresuid(*[who["uid"]] * 3)
    except OSError as error:
        sys.exit(f"cannot become {order['user']}: {error.strerror}")
    if os.getresuid() != (who["uid"],) * 3:
        sys.exit(f"cannot become {order['user']}: gpud is not running as root")
    return before != os.geteuid()


def _check_account(uid: int, name: str) -> None:
    """A uid that had no name when it submitted has no account to lose."""
    try:
        if name != str(uid) and pwd.getpwuid(uid).pw_name.encode(errors="replace").decode() != name:
            sys.exit(f"uid {uid} no longer belongs to {name}")
    except KeyError:
        sys.exit(f"the account {name} no longer exists")


def _take_limits(who: dict[str, Any]) -> None:
    """Where the daemon may not give as much as the user had, as in a container, the job gets what can be given."""
    try:
        with open("/proc/self/oom_score_adj", "w") as score:
            score.write(str(who["oom"]))
    except PermissionError:
        pass
    try:
        os.setpriority(os.PRIO_PROCESS, 0, who["nice"])
    except PermissionError:
        pass
    for number, (soft, hard) in enumerate(who["limits"]):
        try:
            resource.setrlimit(number, (soft, hard))
        except ValueError:
            _, most = resource.getrlimit(number)
            resource.setrlimit(number, (most if soft < 0 else soft if most < 0 else min(soft, most), most))
