"""The order of the driver's calls: Lock and Checkpoint on the way to RAM, Restore and Unlock on the way back.

Each way begins by asking how the process stands, and goes on from there. So it can be run again after any failure.
"""

from collections.abc import Awaitable, Callable

from gpuctl.protocol.units import GIB
from gpud.core.state.model import Suspension
from gpud.core.suspension.steps import Answer, DriverState
from gpud.devices.caller import Caller, NotMade, Unanswered
from gpud.host.process import pidfd

_STATES: dict[int, DriverState] = {0: "running", 1: "locked", 2: "saved", 3: "broken"}
_WRONG_STATE = 401  # it harms nothing
_ERRORS = {
    2: "out of memory",
    3: "the process has no CUDA",
    304: "the operating system refused it",
    _WRONG_STATE: "the process is in another state",
    600: "its work on the GPU did not stop in time",
    801: "not supported, as with managed memory, or a GPU that the process cannot open",
}
SECONDS_PER_GIB = 5  # that a move may take; an H100 needed 0.8
TIME_TO_DIE = 1.0  # a call fails a moment before the death of its process shows


def longest(suspension: Suspension, driver_timeout: float) -> float:
    """For one call that moves the memory. `driver_timeout` is the setting."""
    return 12 * driver_timeout + SECONDS_PER_GIB * suspension.memory / GIB


class Cycle:
    def __init__(self, caller: Caller, suspension: Suspension, driver_timeout: float) -> None:
        self._caller, self._suspension, self._timeout = caller, suspension, driver_timeout
        self._failure: str | None = None
        self._touched = False

    async def save(self) -> Answer:
        return await self._answer(self._save())

    async def go_on(self, lack_of_room: Callable[[], Awaitable[str | None]]) -> Answer:
        """`lack_of_room` is asked just before the one try at Restore."""
        return await self._answer(self._go_on(lack_of_room))

    async def _answer(self, calls: Awaitable[DriverState]) -> Answer:
        state: DriverState | None
        try:
            state = await calls
        except Unanswered as unanswered:
            state, self._failure = None, self._failure or str(unanswered)
        if self._failure:
            await pidfd.any_death([self._suspension.process], TIME_TO_DIE if self._touched else 0)
        if not pidfd.alive(self._suspension.process):
            return Answer("gone")
        return Answer(state, self._failure, self._touched, self._caller.process)

    async def _save(self) -> DriverState:
        state = await self._state()
        if state == "running":
            await self._change("Lock", 3 * self._timeout, lock_seconds=self._timeout)
            state = await self._state()
        if state == "locked":
            await self._change("Checkpoint", longest(self._suspension, self._timeout))
            state = await self._state()
        return await self._unlocked(state)

    async def _go_on(self, lack_of_room: Callable[[], Awaitable[str | None]]) -> DriverState:
        state = await self._state()
        if state == "saved":
            self._failure = await lack_of_room()
            if self._failure:
                return state
            if await self._change("Restore", longest(self._suspension, self._timeout)) not in (0, _WRONG_STATE):
                return "broken"  # the driver still says "saved", but refuses every later Restore
            state = await self._state()
        return await self._unlocked(state)

    async def _unlocked(self, state: DriverState) -> DriverState:
        if state != "locked":
            return state
        await self._change("Unlock", 3 * self._timeout)
        return await self._state()

    async def _state(self) -> DriverState:
        code, state = await self._caller.call("GetState", 3 * self._timeout)
        if code:
            raise Unanswered(_in_words("GetState", code))
        if state not in _STATES:
            raise Unanswered(f"the driver is still at work on it (state {state})")
        if _STATES[state] == "broken":
            self._failure = self._failure or "the driver says that the process is beyond repair"
        return _STATES[state]

    async def _change(self, name: str, patience: float, lock_seconds: float = 0) -> int:
        was_touched, self._touched = self._touched, True
        try:
            code, _ = await self._caller.call(name, patience, lock_seconds)
        except NotMade:
            self._touched = was_touched
            raise
        if code:
            self._failure = self._failure or _in_words(name, code)
        return code


def _in_words(name: str, code: int) -> str:
    meaning = f" ({_ERRORS[code]})" if code in _ERRORS else ""
    return f"the driver's {name} failed with error {code}{meaning}"
