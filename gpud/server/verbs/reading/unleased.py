"""The verb `unleased`: who has computed on GPUs with no lease, and when."""

from gpuctl.protocol import replies
from gpud.core.gpus import unleased_metering
from gpud.core.state.model import Now
from gpud.core.state.table import Table
from gpud.host.process import procfs
from gpud.server.verbs import requests
from gpud.server.verbs.context import Call

PAGE = 1000  # a page ends once so many spans have been looked at


async def page(call: Call, request: requests.Unleased) -> replies.UnleasedPage:
    return view(call.parts.table, request, procfs.now())


def view(table: Table, request: requests.Unleased, now: Now) -> replies.UnleasedPage:
    """Users come in the order of their names. None is split over two pages, since their spans may change meanwhile."""
    saved, unsaved = table.state.unleased, unleased_metering.unsaved(table, now)
    found: list[replies.UnleasedSpan] = []
    looked_at = 0
    for user in sorted(saved.keys() | unsaved.keys()):
        if request.user not in (None, user) or (request.after is not None and user <= request.after):
            continue
        spans = list(saved.get(user, ()))
        if user in unsaved:
            spans.append(unsaved[user])
        for span in spans:
            if request.since is None or span.ended > request.since:
                found.append({"user": user, "begun": span.begun, "ended": span.ended, "gpu_seconds": span.gpu_seconds})
        looked_at += len(spans)
        if looked_at >= PAGE:
            return {"spans": found, "after": user}
    return {"spans": found, "after": None}
