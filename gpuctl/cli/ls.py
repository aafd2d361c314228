"""`ls`, on this machine or on a target."""

from __future__ import annotations

from gpuctl import terminal
from gpuctl.protocol.wire import Refusal
from gpuctl.remote import backends
from gpuctl.views import listing as listing_view
from gpuctl.views.text import as_json, public

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.client.backend import Backend
    from gpuctl.protocol.replies import Listing

QUEUE_CUT = 20


def ls(
    *,
    json: bool = False,
    mine: bool = False,
    user: str | None = None,
    free: bool = False,
    all: bool = False,
    watch: bool = False,
    on: str | None = None,
) -> None:
    if mine and user is not None:
        raise Refusal("cannot use --mine with --user", "leave out one of them", "usage")
    if watch:
        others = [name for name, is_given in (("json", json), ("free", free), ("all", all), ("user", user)) if is_given]
        if others:
            raise Refusal(f"cannot use --watch with --{others[0]}", "leave out one of them", "usage")
        from gpuctl.cli import watch as watching

        watching.watch(backends.find(on), mine)
        return
    if free and json:
        raise Refusal("cannot use --free with --json", 'in the JSON, a free GPU has "state": "free"', "usage")
    limit: int | None = QUEUE_CUT
    if free:
        limit = 0
    elif all or json:
        limit = None
    if on is None:
        _print_local(backends.find(on).listing(mine=mine, user=user, limit=limit), json=json, free=free)
    else:
        _print_target(backends.find(on), mine, user, limit, json=json, free=free)


def _print_local(listing: Listing, *, json: bool, free: bool) -> None:
    if free or json:
        for warning in listing["warnings"]:
            terminal.say(warning)
    if free:
        numbers = listing_view.free(listing["gpus"])
        terminal.emit(f"{numbers}\n" if numbers else "")
    elif json:
        jobs = list(map(public, listing["jobs"]))
        terminal.emit(as_json({"gpus": listing["gpus"], "jobs": jobs, "reservations": listing["reservations"]}))
    else:
        terminal.emit(listing_view.render(listing, terminal.width(1) or 80))


def _print_target(backend: Backend, mine: bool, user: str | None, limit: int | None, *, json: bool, free: bool) -> None:
    from gpuctl.remote.parallel import at_once
    from gpuctl.views import overview

    members = backend.members()
    outcome = at_once(members, lambda member: member.listing(mine=mine, user=user, limit=limit))
    outcome.require_any()
    answers: overview.Answers = {
        str(member.target): outcome.answers.get(member) or outcome.refusals[member].message for member in members
    }
    if free or json:
        for refusal in outcome.refusals.values():
            terminal.say(refusal.message)
    if free:
        terminal.emit(overview.free(answers, alone=members[0] is backend))
    elif json:
        terminal.emit(as_json(overview.for_json(answers)))
    else:
        terminal.emit(overview.render(answers, terminal.width(1) or 80))
