"""Hands each of the engine's effects to the worker that carries it out."""

import asyncio
from dataclasses import dataclass, field

from gpud.core import effects, events
from gpud.core.effects import Effect
from gpud.server.ledger import Ledger
from gpud.server.workers.booking_mail import BookingMail
from gpud.server.workers.capper import Capper
from gpud.server.workers.enforcer import Enforcer
from gpud.server.workers.launcher import Launcher
from gpud.server.workers.notices import Notices
from gpud.server.workers.notifier import Notifier
from gpud.server.workers.poller import Poller
from gpud.server.workers.supervisor import Supervisor
from gpud.server.workers.suspender import Suspender


@dataclass
class Dispatcher:
    ledger: Ledger
    poller: Poller
    launcher: Launcher
    supervisor: Supervisor
    suspender: Suspender
    enforcer: Enforcer
    notices: Notices
    notifier: Notifier
    booking_mail: BookingMail
    capper: Capper
    _is_continuing: bool = field(default=False, init=False)

    def carry_out(self, effect: Effect) -> None:
        """No worker sends the engine an event from here: what takes time is done later, in a task or a timer."""
        match effect:
            case effects.ExplainWaits():
                self.notices.explain_soon()
            case effects.Watch():
                self.supervisor.watch(effect.job)
            case effects.ReadGpus():
                self.poller.wake()
            case effects.WatchGpusEmpty():
                self.poller.read_until_empty()
            case effects.RenewCaps():
                self.capper.renew_soon()
            case effects.SendStanding():
                self.notices.send_standing(effect.job)
            case effects.CleanUp():
                self.notices.detach(effect.job)
                self.launcher.clean_up(effect.job)
                self.suspender.clean_up(effect.job)
                self.enforcer.clean_up_soon()
            case effects.SendOffer():
                self.notices.send_offer(effect.job)
            case effects.Launch():
                self.launcher.launch(effect.job)
            case effects.RetryLaunch():
                self.launcher.retry_after(effect.job, effect.seconds)
            case effects.SendWarning():
                self.supervisor.warn(effect.job)
            case effects.StopProcesses():
                self.supervisor.stop(effect.job)
            case effects.MoveGpuState():
                self.suspender.move(effect.job)
            case effects.SendMessage():
                self.notices.send_message(effect.job_id, effect.text)
            case effects.TellUser():
                self.booking_mail.send(effect.user, effect.text)
                if effect.through_jobs:
                    self.notices.tell_user(effect.user, effect.text)
            case effects.Notify():
                self.notifier.add(effect.notification)
            case effects.ContinueSoon():
                if not self._is_continuing:
                    self._is_continuing = True
                    asyncio.get_running_loop().call_soon(self._continue)

    def _continue(self) -> None:
        self._is_continuing = False
        self.ledger.handle(events.Continue())
