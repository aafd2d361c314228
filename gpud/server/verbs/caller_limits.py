"""Which limits apply to a caller. They go by names, and a directory that is slow or away must not switch them off."""

from dataclasses import replace

from gpuctl.protocol.wire import Refusal
from gpud.core.state.model import Spec
from gpud.host.accounts import Account
from gpud.server.verbs.context import Call

PATIENCE = 20.0  # within a client's wait for its reply


async def with_limits(call: Call, spec: Spec) -> Spec:
    """`spec` with what decides its limits and its rank: its owner's name, groups, and right to a site priority."""
    user, groups = await names_for_limits(call, spec.user)
    site_priority = spec.demand.priority if spec.demand.priority and await call.is_admin() else 0
    return replace(spec, user=user, groups=groups, site_priority=site_priority)


async def names_for_limits(call: Call, name: str) -> tuple[str, tuple[str, ...]]:
    """The caller's name, and those of their groups that have limits of their own."""
    accounts, policy = call.parts.accounts, call.parts.table.policy
    try:
        user = await _name_for_limits(call, name)
        gids = {group: await accounts.last_group_id(group, PATIENCE) for group in policy.group_limits}
        missing = [group for group, gid in gids.items() if gid is None]
        if missing and not await accounts.all_have_names(call.connection.peer.gids, PATIENCE):
            raise _unknown_limits(f"the group {missing[0]} cannot be looked up, nor can one of yours")
    except TimeoutError:
        raise _unknown_limits("the look-up of accounts does not answer") from None
    return user, tuple(group for group, gid in gids.items() if gid in call.connection.peer.gids)


async def find_account(call: Call, name: str) -> Account:
    """Of a user whom the caller names."""
    try:
        account = await call.parts.accounts.find(name, PATIENCE)
    except TimeoutError:
        raise Refusal(f"cannot look up {name[:80]!r}: the directory does not answer", "try again") from None
    if account is None:
        raise Refusal(f"cannot find the user {name[:80]!r}", "check the spelling with `getent passwd NAME`", "usage")
    return account


async def _name_for_limits(call: Call, name: str) -> str:
    """`name` is only the uid if the look-up was slow, or found nobody."""
    accounts, limited = call.parts.accounts, call.parts.table.policy.user_limits
    if name != str(call.uid) or name in limited or not limited:
        return name
    if found := await accounts.name_in_time(call.uid, PATIENCE):
        return found
    for other in limited:
        if not other.isdecimal() and not await accounts.is_user(other, PATIENCE):
            raise _unknown_limits(f"neither your account nor that of {other} can be looked up")
    return name


def _unknown_limits(why: str) -> Refusal:
    hint = "try again when `id` shows your name and groups; if it does, ask an admin to run `gpud check`"
    return Refusal(f"cannot tell which limits apply to you: {why}", hint, "limit")
