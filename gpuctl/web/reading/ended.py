"""The jobs that ended last. The history is in the order of ids, and a long job ends after many later ones."""

import heapq

from gpuctl.protocol.replies import Job, Message
from gpuctl.web import shapes
from gpuctl.web.hosts import Host

PAGE, MAX_SKIP = 20, 2000


def _end(job: Job) -> tuple[float, int]:
    return job["ended"] or 0, job["id"]


class Ended:
    def __init__(self) -> None:
        # The earliest end that each question found. The next answer to it has no earlier one.
        self._floors: dict[tuple[Host, bool, int], float] = {}

    def latest(self, mine: bool, skip: int, host: Host) -> list[Message]:
        """Enough rows for the page that leaves out `skip`, and one more to tell whether another follows."""
        user = host.user if mine else None
        number = skip + PAGE + 1
        floor = self._floors.pop((host, mine, skip), None)
        found = _search(host, user, number, floor)
        if floor is not None and len(found) < number:  # the history has forgotten some
            found = _search(host, user, number, None)
        if len(found) == number:
            self._floors[host, mine, skip] = _end(found[-1])[0]
        return list(map(shapes.row, found))


def _search(host: Host, user: str | None, number: int, floor: float | None) -> list[Job]:
    """Walk down the ids. Once there are enough jobs, ask only for those that would take the place of one."""
    found: list[Job] = []
    before, limit = None, number + 1
    while True:
        page = host.backend.history(user=user, since=floor, before=before, limit=limit)
        found = heapq.nlargest(number, found + page["jobs"], key=_end)
        if not page["jobs"] or not (page["more"] or len(page["jobs"]) == limit):
            return found
        before, limit = page["jobs"][-1]["id"], 2 * limit
        if len(found) == number:
            floor = _end(found[-1])[0]


def page_of(rows_by_host: list[list[Message]], skip: int) -> Message:
    rows = sorted((row for own in rows_by_host for row in own), key=lambda row: (row["ended"], row["id"]), reverse=True)
    return {"jobs": rows[skip : skip + PAGE], "more": len(rows) > skip + PAGE and skip < MAX_SKIP, "page": PAGE}
