"""Makes a reply ready for its reader: times are put in the reader's zone, and ids get their target's name."""

from __future__ import annotations

from gpuctl.protocol import mentions

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.protocol.replies import Message


def label(reply: Message, target: str | None) -> Message:
    """Use up the `mentions` of a reply, and of each job, GPU, event and booking in it. Returns `reply`.

    With a target, those also get the field `target`, and "job 41" in a sentence becomes "job gpu2:41".
    """
    items = [reply.get("job"), reply.get("reservation")]
    for name in ("jobs", "gpus", "events", "reservations"):
        items += reply.get(name, ())
    for item in items:
        if isinstance(item, dict):
            _rewrite(item, target)
            if target:
                item["target"] = target
    _rewrite(reply, target)
    return reply


def _rewrite(message: Message, target: str | None) -> None:
    found = message.get("mentions", ())
    if not (target or any("time" in mention for mention in found)):
        message.pop("mentions", None)  # the sentences read as they were sent
        return
    mentions.from_wire(message)
    for field in {mention["field"] for mention in found}:
        message[field] = mentions.on_target(message[field], target) if target else mentions.plain(message[field])
    if target and "ref" in message:
        message["ref"] = f"{target}:{message['ref']}"
