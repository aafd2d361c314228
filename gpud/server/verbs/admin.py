"""The verbs for admins."""

from gpuctl.protocol import replies
from gpuctl.protocol.wire import Refusal
from gpud.core import events
from gpud.core.state.booking import Booking
from gpud.core.state.records import Booked, Drained, Restored
from gpud.core.state.table import Table
from gpud.server.verbs import bookings, requests
from gpud.server.verbs.context import Call

LET_GO_PATIENCE = 5.0


async def drain(call: Call, request: requests.Drain) -> replies.Drained:
    if request.begins is not None or request.ends is not None:
        return await _plan_window(call, request)
    parts, state, user = call.parts, call.parts.table.state, await call.user()
    faults = dict(state.out_of_service.faults)
    record, *of_windows = parts.ledger.handle(
        events.Drain(request.gpus, request.all, request.off, request.reason, user)
    )
    assert isinstance(record, Drained | Restored)
    notes = _notes_on_restoring(parts.table, faults, request.all) if request.off else []
    notes += [_note_on_window(each.booking) for each in of_windows if isinstance(each, Booked)]
    if not request.off:
        notes += _notes_on_suspended(parts.table)
    # An admin's next command may be a reset, which fails while the probe lives.
    closed = await parts.poller.let_go(LET_GO_PATIENCE) if state.out_of_service.let_go else None
    parts.poller.wake()
    return {"uuids": list(record.uuids or state.gpus), "closed": closed, "notes": notes}


async def _plan_window(call: Call, request: requests.Drain) -> replies.Drained:
    if request.off or request.begins is None:
        raise Refusal("cannot plan that: a window needs --from, and no --off", "`gpuctl cancel R3` ends one", "usage")
    view = await bookings.window(call, request, request.begins)
    uuids = [gpu.uuid for gpu in call.parts.table.known() if gpu.index in view["gpus"]]
    return {"uuids": uuids, "closed": None, "notes": [], "reservation": view}


def _note_on_window(window: Booking) -> str:
    return f"{window.label} is over" if window.cancelled else f"{window.label} goes on for the other GPUs"


def _notes_on_suspended(table: Table) -> list[str]:
    notes = []
    for job in table.state.suspended.values():
        gpu = table.state.gpus.get(job.suspension.gpu.uuid) if job.suspension else None
        if gpu and table.state.out_of_service.drain_of(gpu):
            notes.append(
                f"job {job.ref} of {job.spec.user} stays suspended until GPU {gpu.index} is back in service; "
                "a reset, a new driver or a reboot would lose it"
            )
    return notes


def _notes_on_restoring(table: Table, faults_before: dict[str, str], everything: bool) -> list[str]:
    out_of_service, notes = table.state.out_of_service, []
    for gpu in table.known():
        if gpu.uuid in faults_before and gpu.uuid not in out_of_service.faults:
            notes.append(f"GPU {gpu.index} no longer counts as faulty; it had {faults_before[gpu.uuid]}")
        if everything and (why := out_of_service.drain_of(gpu)):
            notes.append(f"GPU {gpu.index} stays drained {why}; `gpuctl drain --off {gpu.index}` ends that")
    return notes
