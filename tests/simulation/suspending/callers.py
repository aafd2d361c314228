"""The process that calls the driver, as gpud/devices/checkpoint.py has it, and the daemon's handle on that."""

import asyncio
import errno
import math
import signal

from gpud.devices.caller import NotMade, Unanswered

FORGOTTEN_AFTER = 10  # seconds. A handle that nobody took is collected, which closes its socket


class Caller:
    """It outlives its daemon. It then finishes its call, unlocks the process, and leaves."""

    def __init__(self, world, target, uid, shelter):
        self._world, self._loop = world, world.host.loop
        proc = world.kernel.procs.get(target.pid)
        self.target = proc if proc and proc.identity == target else None
        if world.driver.fails and world.rng.random() < 0.1:
            world.trace.event("caller cannot start")
            world.witness.suspensions.hindered(self.target)
            raise OSError(errno.EAGAIN, "Resource temporarily unavailable")
        self.proc = world.kernel.spawn("caller", uid)
        self.process, self.started_at = self.proc.identity, world.agenda.now
        self.request = None  # the name of the call that it has been asked for, until it answers
        self._answer = None  # a future
        self._is_in_a_call = self._is_closed = False
        world.callers[self.proc] = self
        world.kernel.run(self.proc, self._program())
        world.agenda.after(FORGOTTEN_AFTER, self._close_if_forgotten)
        world.witness.suspensions.caller_starts(self)

    async def call(self, name, patience, lock_seconds=0):
        world = self._world
        world.witness.suspensions.call_is_asked_for(self, name)
        self._is_in_a_call, self.request, self._answer = True, name, self._loop.create_future()
        world.kernel.wake(self.proc)
        if self.proc.alive:
            await asyncio.wait([self._answer], timeout=patience)
        answer = self._answer.result() if self._answer.done() else None
        if answer is None:
            world.trace.event("call times out" if self.proc.alive else "call is cut off", name)
            raise Unanswered(f"the driver's {name} gave no answer")
        self._is_in_a_call = False
        if isinstance(answer, str):
            raise NotMade(answer)
        world.witness.suspensions.answer_is_heard(self, name)
        return answer

    def close(self):
        """The simulation unwinds a dead daemon's coroutines, which no real crash does."""
        if self._is_in_a_call and not self._loop.dead:
            self._world.kernel.end(self.proc, -signal.SIGKILL)
        self.hang_up()

    def hang_up(self):
        self._is_closed = True
        self._world.kernel.wake(self.proc)

    def _close_if_forgotten(self):
        if self._answer is None:
            self.hang_up()

    def on_death(self):
        if self.proc.status != 0:
            self._world.witness.suspensions.hindered(self.target)
        self._reply(None)

    def _reply(self, answer):
        self.request = None
        if self._answer and not self._answer.done():
            self._answer.set_result(answer)

    def _program(self):
        is_locked = False
        while self.request or not self._is_closed:
            if not (name := self.request):
                yield math.inf
                continue
            answer = yield from self._make(name)
            if name != "GetState" and not isinstance(answer, str) and answer[0] == 0:
                is_locked = name in ("Lock", "Restore")
            self._world.trace.reached["caller outlives its daemon"] += self._loop.dead
            self._reply(answer)
        if is_locked:
            self._world.trace.reached["caller unlocks as it leaves"] += 1
            yield from self._make("Unlock")

    def _make(self, name):
        """The driver's code and state, or why it was not called."""
        while self.proc.had_sigkill:
            yield math.inf
        if not (self.target and self.target.alive):
            return "its CUDA process has ended"
        call = self._world.driver.call(name, self.proc, self.target)
        while call.result is None:
            yield math.inf
        return call.result
