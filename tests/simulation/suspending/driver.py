"""The driver's checkpoint calls, with their states, error codes and delays.

A thread of the target process does the work, one call at a time. So a call goes on after its caller has been killed,
and hangs while the target is frozen. A restore that fails can never be tried again, though the state still reads saved.
"""

from collections import deque
from dataclasses import dataclass, field

from gpuctl.protocol.units import GIB

RUNNING, LOCKED, SAVED, SAVING, RESTORING = 0, 1, 2, 4, 5
OUT_OF_MEMORY, NO_CUDA, REFUSED, WRONG_STATE, NOT_READY, NOT_SUPPORTED = 2, 3, 304, 401, 600, 801
_STEPS = {
    "Lock": (RUNNING, LOCKED),
    "Checkpoint": (LOCKED, SAVED),
    "Restore": (SAVED, LOCKED),
    "Unlock": (LOCKED, RUNNING),
}
_ERRORS = {"GetState": REFUSED, "Lock": NOT_READY, "Checkpoint": NOT_SUPPORTED, "Restore": REFUSED, "Unlock": REFUSED}
_FAILING = {
    "GetState": 0.1,
    "Lock": 0.2,
    "Checkpoint": 0.5,
    "Restore": 0.5,
    "Unlock": 0.6,
}  # the chances, in a bad spell
_SECONDS_PER_GIB = {"Checkpoint": 0.8, "Restore": 0.3}  # at most
_HANGS = (3, 15, 15, 70)  # seconds; the daemon waits 12 for most calls, and a minute for a move
FROZEN_SECONDS = 0.1  # between looks at a frozen target


@dataclass(eq=False)
class Call:
    name: str
    caller: object
    result: tuple | None = None  # the code, and the state


@dataclass(eq=False)
class Context:
    """Of one CUDA process on one GPU."""

    proc: object
    card: object
    state: int = RUNNING
    is_lost: bool = False
    calls: deque = field(default_factory=deque)  # the first is under way

    @property
    def at_work_on(self):
        return self.calls[0].name if self.calls else None


class Driver:
    def __init__(self, world):
        self._world = world
        self._contexts = {}  # by process, from the first call on it
        self.fails = self.hangs = False
        self.tells_progress = False  # newer drivers answer GetState during a move

    def contexts(self):
        self._contexts = {proc: context for proc, context in self._contexts.items() if proc.alive}
        return list(self._contexts.values())

    def state_of(self, proc):
        return self._contexts[proc].state if proc in self._contexts else RUNNING

    def context_of(self, proc):
        """None if it has no CUDA."""
        cards = [card for card in self._world.gpus.cards if proc in card.procs]
        if cards and proc not in self._contexts:
            self._contexts[proc] = Context(proc, cards[0])
        return self._contexts.get(proc)

    def on_death(self, proc):
        if context := self._contexts.pop(proc, None):
            self._world.trace.reached["process dies within a call"] += bool(context.calls)
            self._world.trace.reached["process dies while saved"] += context.state == SAVED
            for call in context.calls:
                self._answer(call, REFUSED)

    def call(self, name, caller, proc):
        """The caller is woken when the call has its result."""
        call, context = Call(name, caller), self.context_of(proc)
        if context is None:
            self._answer(call, NO_CUDA)
        elif name == "GetState" and self.tells_progress and context.at_work_on in _SECONDS_PER_GIB:
            self._answer(call, 0, SAVING if context.at_work_on == "Checkpoint" else RESTORING)
        else:
            context.calls.append(call)
            if len(context.calls) == 1:
                self._take_next(context)
        return call

    def _answer(self, call, code, state=0):
        call.result = code, state
        self._world.kernel.wake(call.caller)

    def _take_next(self, context):
        world, delay = self._world, 0
        if self.hangs and world.rng.random() < (0.1 if context.at_work_on == "GetState" else 0.5):
            world.trace.event("call hangs", f"{context.at_work_on} on {context.proc}")
            delay = world.rng.choice(_HANGS)
            world.witness.suspensions.hindered(context.proc)
        world.agenda.after(delay, self._begin, context)

    def _begin(self, context):
        world, proc, name = self._world, context.proc, context.at_work_on
        if not proc.alive:
            return
        if proc.cgroup in world.kernel.frozen:
            world.agenda.after(FROZEN_SECONDS, self._begin, context)
            return
        code, seconds = self._error(context, name), 0.005
        if code == 0 and name in _SECONDS_PER_GIB:
            seconds = _SECONDS_PER_GIB[name] * proc.gpu_memory / GIB
        if code == 0 and name == "Restore":
            context.card.procs.append(proc)
            world.witness.suspensions.restore_begins(context)
        world.agenda.after(seconds * world.rng.uniform(0.1, 1), self._finish, context, code)

    def _error(self, context, name):
        if name in _STEPS and context.state != _STEPS[name][0]:
            return WRONG_STATE
        if name == "Restore":
            group = self._world.cgroups.named(context.proc.cgroup)
            if context.is_lost:
                return REFUSED
            if group and group.is_shut:
                return NOT_SUPPORTED
            if context.card.free_memory < context.proc.gpu_memory:
                return OUT_OF_MEMORY
        if context.card.lost or (self.fails and self._world.rng.random() < _FAILING[name]):
            return _ERRORS[name]
        return 0

    def _finish(self, context, code):
        world, proc = self._world, context.proc
        if not proc.alive:
            return
        call = context.calls.popleft()
        world.trace.event(f"{call.name} fails" if code else call.name, f"{proc} gives {code}")
        world.trace.reached["work outlasts its caller"] += call.name in _STEPS and not call.caller.alive
        if code:
            context.is_lost |= call.name == "Restore" and code != WRONG_STATE
            world.trace.reached["restore finds no room"] += code == OUT_OF_MEMORY
            world.witness.suspensions.call_fails(context)
        elif call.name in _STEPS:
            self._change(context, call.name)
        self._answer(call, code, context.state)
        if context.calls:
            self._take_next(context)

    def _change(self, context, name):
        _, context.state = _STEPS[name]
        if name == "Checkpoint":
            context.card.procs.remove(context.proc)
        context.proc.saved_memory = context.proc.gpu_memory if context.state == SAVED else 0
        self._world.witness.suspensions.state_changes(context)
        self._world.kernel.wake(context.proc)
