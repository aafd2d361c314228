"""Has each notification delivered by a courier, which runs as the job's owner. After a crash it is sent again."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from gpuctl.protocol.replies import Message
from gpuctl.protocol.units import format_time
from gpuctl.protocol.wire import Refusal
from gpud.core import events
from gpud.core.state import codec
from gpud.core.state.model import Job, Notification
from gpud.host.process import procfs
from gpud.host.spawn import as_user
from gpud.host.threads import in_thread
from gpud.server import log_paths, views
from gpud.server.ledger import Ledger
from gpud.server.workers.launcher import stored_order
from gpud.server.workers.tasks import Spawn
from gpud.settings import Settings
from gpud.store.launches import Launches

DELIVERY_SECONDS = 60.0
PAUSES = (30.0, 600.0)  # before the second and the third try


class Notifier:
    def __init__(self, ledger: Ledger, launches: Launches, settings: Callable[[], Settings], spawn: Spawn) -> None:
        self._ledger, self._launches, self._settings, self._spawn = ledger, launches, settings, spawn
        self._new: asyncio.Queue[Notification] = asyncio.Queue()
        # One at a time for each user and channel: in order, and nobody's slow server holds up another's.
        self._turns: defaultdict[tuple[int, str], asyncio.Lock] = defaultdict(asyncio.Lock)

    def add(self, notification: Notification) -> None:
        self._new.put_nowait(notification)

    async def run(self) -> None:
        while True:
            self._spawn(self._settle(await self._new.get()))
            await asyncio.sleep(0)  # there may be thousands

    async def _settle(self, notification: Notification) -> None:
        try:
            job = self._ledger.job(notification.job)
        except Refusal:
            pass  # the history has lost it
        else:
            await self._deliver(job, notification)
        self._ledger.handle(events.NotificationSettled(notification))

    async def _deliver(self, job: Job, notification: Notification) -> None:
        what = f"the {notification.occasion} {'mail' if notification.channel == 'mail' else 'webhook call'}"
        for pause in (*PAUSES, None):
            async with self._turns[job.spec.uid, notification.channel]:
                reached_someone, problem = await self._try(job, self._order(job, notification))
            if not problem:
                self._ledger.handle(events.Note("notified", f"sent {what}", job))
                return
            # Those who got it should not get it again.
            if reached_someone or pause is None:
                self._note_failure(job, f"{what} failed: {problem}; giving up")
                return
            self._note_failure(job, f"{what} failed: {problem}; trying again in {format_time(pause)}")
            await asyncio.sleep(pause)

    def _note_failure(self, job: Job, text: str) -> None:
        self._ledger.handle(events.Note("notify-failed", text, job, tell_owner=job.live))

    def _order(self, job: Job, notification: Notification) -> Message:
        """What the courier is given. For a sweep, the log is that of its first task to fail."""
        logged = job
        if job.progress and job.progress.first_failure:
            with suppress(Refusal):
                logged = self._ledger.job(job.progress.first_failure)
        (view,) = views.jobs(self._ledger.table, [job], job.spec.uid)
        view.pop("mentions", None)  # a webhook gets the job as it is in JSON
        has_run = bool(logged.stints)  # a sweep never has, and an attempt that has only just started does not count
        log = None
        if has_run and notification.occasion != "start":
            errors = None if logged.state == "done" else log_paths.of_errors(logged)
            log = errors or log_paths.of_output(logged)
        title = f"gpu-courier job {job.id}"
        return {**codec.dump(notification), "title": title, "job": view, "log": log, "now": procfs.now().wall}

    async def _try(self, job: Job, order: Message) -> tuple[bool, str | None]:
        return await run_courier(lambda: order | stored_order(self._launches, job), self._settings())


async def run_courier(order: Callable[[], Message], settings: Settings) -> tuple[bool, str | None]:
    """Whether it reached anyone, and what went wrong. `order` may read the disk."""
    for_mail = {key: getattr(settings, key) for key in ("sendmail", "smtp", "mail_from", "mail_domain")}
    try:
        courier = await in_thread(lambda: as_user.start("courier", order() | for_mail))
    except OSError as error:
        return False, str(error.strerror)
    done = in_thread(lambda: (as_user.complaint(courier), courier.wait()))
    if not (await asyncio.wait([done], timeout=DELIVERY_SECONDS))[0]:
        courier.kill()
        return False, f"no answer in {format_time(DELIVERY_SECONDS)}"
    said, status = done.result()
    if status:
        return False, said or f"status {status}"
    return True, said or None
