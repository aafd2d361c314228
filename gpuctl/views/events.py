"""`events`: the audit trail."""

from __future__ import annotations

from gpuctl.protocol.units import printable
from gpuctl.views.text import id_beside, moment

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.protocol.replies import Event


def line(event: Event) -> str:
    subject = f"job {id_beside(event, event['job'])} ({event['user']}): " if event["job"] else ""
    return f"{moment(event['time'])}  {printable(subject + event['text'])}\n"
