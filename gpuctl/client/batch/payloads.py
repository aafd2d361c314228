"""The last steps of making a payload, which `submit` and `retry` share: noting the job's code, and packing."""

from __future__ import annotations

from gpuctl.client.batch import revision
from gpuctl.protocol import smallpack, wire
from gpuctl.protocol.units import format_size
from gpuctl.protocol.wire import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.client.notes import OnNote
    from gpuctl.protocol.replies import Message

MAX_PAYLOAD = wire.MAX_REQUEST - (1 << 19)


def packed(payload: Message) -> bytes:
    data = smallpack.packb(payload)
    if len(data) > MAX_PAYLOAD:
        why = f"its commands and environment come to {format_size(len(data))}"
        raise Refusal(f"cannot submit the job: {why}", f"the limit is {format_size(MAX_PAYLOAD)}; split it up", "usage")
    return data


def record_code(payload: Message, command: list[bytes], folder: bytes, snapshot: bool, on_note: OnNote) -> Message:
    """Note in the payload which code the job is to run. Returns its `commit`, `dirty` and `snapshot`."""
    payload["revision"] = found = revision.read(folder, payload["environment"])
    if snapshot:
        payload["snapshot"] = _snapshot(payload, payload.get("command") or command, folder, on_note)
    return {
        "commit": found and found["commit"],
        "dirty": found and found["dirty"],
        "snapshot": payload["snapshot"]["path"] if snapshot else None,
    }


def _snapshot(payload: Message, command: list[bytes], folder: bytes, on_note: OnNote) -> Message:
    """The keeper puts its `work` over the payload's, and its `environment` over the job's."""
    from gpuctl.client.batch import tasklines
    from gpuctl.client.snapshots import freezing
    from gpuctl.protocol import sweep_rules

    work: Message
    if "lines" in payload:
        texts = tasklines.unpack(payload["lines"], 0, sweep_rules.MAX_TASKS)
        frozen = freezing.freeze(folder, [], payload["environment"], texts, on_note)
        work = {"lines": tasklines.pack(frozen["shell_texts"])}
    elif "script" in payload:
        frozen = freezing.freeze(folder, command[1:], payload["environment"], [payload["script"]["text"]], on_note)
        work = {"script": payload["script"] | {"text": frozen["shell_texts"][0]}}
    else:
        frozen = freezing.freeze(folder, command, payload["environment"], None, on_note)
        work = {"command": frozen["command"]}
    return {"path": frozen["path"], "environment": frozen["environment"], "work": work}
