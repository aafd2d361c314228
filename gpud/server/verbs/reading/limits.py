"""The verb `limits`: what applies to a user, and how they stand."""

import os
from dataclasses import fields, replace

from gpuctl.protocol import replies
from gpud.core.bookings import member_limits, phases
from gpud.core.bookings.calendar import Calendar
from gpud.core.scheduler.capacity import Capacity
from gpud.core.scheduler.fairness import recent_use
from gpud.core.scheduler.limits import counted_gpus
from gpud.core.state.model import Now
from gpud.core.state.policy import Limits
from gpud.core.state.table import Table
from gpud.host.process import procfs
from gpud.server import suspension_views, views
from gpud.server.verbs import caller_limits, requests
from gpud.server.verbs.context import Call


async def limits(call: Call, request: requests.Limits) -> replies.Limits:
    account = None if request.user is None else await caller_limits.find_account(call, request.user)
    if account is None or account.uid == call.uid:
        uid, is_admin = call.uid, await call.is_admin()
        user, groups = await caller_limits.names_for_limits(call, await call.user())
    else:
        uid, user, group_id = account.uid, account.name, call.parts.accounts.group_id
        is_admin = uid in (0, os.geteuid()) or await group_id(call.parts.settings.admin_group) in account.gids
        groups = tuple([name for name in call.parts.table.policy.group_limits if await group_id(name) in account.gids])

    table, now = call.parts.table, procfs.now()
    own = table.policy.limits_of(user, groups)
    sources = {field.name: table.policy.source_of(field.name, user, groups) for field in fields(Limits)}
    if own.max_time and (own.default_time or 0) > own.max_time:
        own, sources["default_time"] = replace(own, default_time=own.max_time), sources["max_time"]
    return {
        "host": views.host(),
        "user": user,
        "is_admin": is_admin,
        "limits": {name: {"value": getattr(own, name), "source": source} for name, source in sources.items()},
        "gpus_held": len(counted_gpus(Capacity(table, now), Calendar(table, now))[uid]),
        "gpu_seconds_booked": member_limits.gpu_seconds_booked(phases.not_over(table, now), uid, now),
        "fair_share": _fair_share(table, uid, now),
        "site": _site_rules(table),
        "suspend": suspension_views.rules(table, call.parts.enforcer.no_fence),
    }


def _fair_share(table: Table, uid: int, now: Now) -> replies.FairShare:
    used = recent_use(table.state.past_use, list(table.state.leased.values()), now.wall)
    own, total = used[uid], sum(used.values())
    rank = 1 + sum(other < own for other in used.values())
    return {"gpu_seconds": own, "part": own / total if total else 0, "rank": rank, "users": len(used)}


def _site_rules(table: Table) -> replies.SiteRules:
    """A short lane as large as the machine keeps nothing."""
    policy = table.policy
    has_lane = 0 < policy.short.gpus < sum(not gpu.parent for gpu in table.managed())
    return {
        "grace": policy.grace,
        "max_grace": policy.max_grace,
        "overtake": policy.overtake,
        "idle_warn": policy.idle.warn,
        "idle_reclaim": policy.idle.reclaim,
        "horizon": policy.bookings.horizon,
        "no_show": policy.bookings.no_show,
        "short_gpus": policy.short.gpus if has_lane else 0,
        "short_time": policy.short.time if has_lane else None,
    }
