"""The GPUs and the live jobs of every host."""

from gpuctl.protocol.replies import Message
from gpuctl.remote.parallel import Outcome
from gpuctl.views.listing import by_hosts
from gpuctl.web import shapes
from gpuctl.web.hosts import Host

PAGE = 50  # waiting jobs of each host


def of_host(mine: bool, skip: int, limit: int, host: Host) -> Message:
    view = shapes.overview(host.reader.ls(mine=mine, limit=limit, skip=skip, fresh=False))
    if mine:  # the cards still name everyone's jobs
        view["gpus"] = shapes.overview(host.reader.ls(limit=0, fresh=False))["gpus"]
    return view | {"waiting": sum(own["jobs"] for own in host.reader.stats()["waiting"].values())}


def _rank(row: Message) -> int:
    return 0 if row["started"] else 1


def together(hosts: list[Host], outcome: Outcome[Host, Message]) -> Message:
    """Each host has a queue of its own, so waiting jobs stay in their hosts' order."""
    views = list(outcome.answers.values())
    notes = views[0]["notes"]
    if len(hosts) > 1:
        notes = by_hosts({str(host.target): view["notes"] for host, view in outcome.answers.items()})
    problems = {host: refusal.message for host, refusal in outcome.refusals.items()}
    return {
        "now": max(view["now"] for view in views),
        "hosts": [{"target": host.target, "problem": problems.get(host)} for host in hosts],
        "gpus": [gpu for view in views for gpu in view["gpus"]],
        "jobs": sorted((job for view in views for job in view["jobs"]), key=_rank),
        "more": sum(view["more"] for view in views),
        "waiting": sum(view["waiting"] for view in views),
        "notes": notes,
        "page": PAGE,
    }
