"""`drain`."""

import time
from typing import Literal

from gpuctl import terminal
from gpuctl.cli import booking
from gpuctl.client.backend import Backend
from gpuctl.protocol.units import commas
from gpuctl.protocol.wire import Refusal
from gpuctl.views import bookings as bookings_view
from gpuctl.views.text import id_beside


def drain(backend: Backend, gpus: list[str], *, every: bool, off: bool, reason: str, wait: bool) -> None:
    reply = backend.drain(gpus, every=every, off=off, reason=reason)
    for note in reply["notes"]:
        terminal.say(note)
    line = terminal.StatusLine()
    while not off and (jobs := _jobs_on(backend, reply["uuids"])):
        if not wait:
            terminal.say(f"still running there: job {jobs}; --wait waits for the end")
            break
        line.show(f"waiting for job {jobs} to end")
        time.sleep(0.5)
    line.clear()
    if reply["closed"] is False:
        raise Refusal("cannot let go of the driver: it hangs", "the GPUs are drained; the machine may need a reboot")
    if wait and not off and (jobs := _jobs_on(backend, reply["uuids"], "suspended")):
        # A reset usually follows, and would lose them.
        hint = "end the drain with --off and let them finish, or cancel them; then drain again"
        raise Refusal(
            f"cannot wait for the end of job {jobs}: a suspended job does not go on while its GPU is drained", hint
        )


def plan(backend: Backend, gpus: list[str], typed: booking.Typed, *, every: bool, off: bool, wait: bool) -> None:
    """Make a maintenance window, and print its id."""
    if off:
        hint = "give up a window with `gpuctl cancel ID`, or move its end with `gpuctl update ID --until WHEN`"
        raise Refusal("cannot use --off with --from, --until or --time", hint, "usage")
    if typed.begins is None:
        raise Refusal(f"cannot use {typed.flags()[0]} without --from", "add --from now, or a later time", "usage")
    if wait:
        hint = "once the window has begun, `gpuctl ls` shows what still runs"
        raise Refusal("cannot use --wait with --from", hint, "usage")
    reply = backend.plan_maintenance(gpus, booking.read_terms(typed), every=every)
    booking.announce(reply["reservation"], time.time())
    for note in reply["notes"]:
        terminal.say(note)
    terminal.emit(f"{bookings_view.ref(reply['reservation'])}\n")


def _jobs_on(backend: Backend, uuids: list[str], which: Literal["jobs", "suspended"] = "jobs") -> str:
    gpus = (gpu for gpu in backend.ls(limit=0)["gpus"] if gpu["uuid"] in uuids)
    return commas(dict.fromkeys(id_beside(gpu, job) for gpu in gpus for job in gpu[which]))
