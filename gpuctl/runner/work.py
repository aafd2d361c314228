"""What a submitted job runs: its command and its variables, from the daemon's order and the stored payload."""

from __future__ import annotations

import errno
import os
import time

from gpuctl.client.batch import filling, tasklines
from gpuctl.client.commands import launchers
from gpuctl.client.variables import thread_counts, without_thread_counts
from gpuctl.protocol import templates
from gpuctl.protocol.units import readable
from gpuctl.protocol.wire import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.protocol.replies import Message


def arguments(order: Message, payload: Message) -> list[bytes]:
    task = order["task"]
    values = templates.of_task(task, order.get("params", {}))
    if "lines" in payload:
        return [payload["shell"], b"-c", templates.fill(tasklines.unpack(payload["lines"], task)[0], values)]
    # The daemon's copy of a very long command is cut short, and that of a grid's has been filled in already.
    return filling.fill_command(payload.get("command") or order["command"], values)


def environment(order: Message, payload: Message, argv: list[bytes]) -> dict[bytes, bytes]:
    variables: dict[bytes, bytes] = payload["environment"]
    demand = order.get("demand")
    if demand and demand["cpus"] != payload.get("threads_for", demand["cpus"]):  # `update` or `retry` has changed it
        variables = without_thread_counts(variables)
        threads = demand["cpus"] and max(1, demand["cpus"] // launchers.processes(argv, demand["gpus"]))
        variables |= thread_counts(threads, variables, any(b"OMP_NUM_THREADS=" in word for word in argv))
    if "snapshot" in payload:
        variables = variables | payload["snapshot"]["environment"]
    return variables | {templates.variable(name): value for name, value in order.get("params", {}).items()}


def require_snapshot(path: bytes) -> None:
    what = "cannot use its snapshot, " + readable(path)
    remedy = "`gpuctl retry --snapshot` takes a new one"
    try:
        made = os.stat(path + b"/manifest").st_mtime
        booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        # A power cut may have left files empty, and an empty script would succeed.
        if made < booted and not _is_whole(path):
            raise Refusal(f"{what}: it is damaged, as by a power cut; {remedy}", code="lasting")
    except OSError as error:
        # Without the folder above it, the disk may only be away.
        is_gone = error.errno == errno.ENOENT and os.path.isdir(os.path.dirname(path))
        raise Refusal(f"{what}: {error.strerror}; {remedy}", code="lasting" if is_gone else "refused") from None


def _is_whole(snapshot: bytes) -> bool:
    """client/snapshots/store.py describes the manifest."""
    with open(snapshot + b"/manifest", "rb") as manifest:
        fields = manifest.read().split(b"\0")
    sizes = dict(zip(fields[0::2], fields[1::2], strict=False))
    return bool(sizes) and all(b"%d" % os.lstat(snapshot + b"/" + name).st_size == sizes[name] for name in sizes)
