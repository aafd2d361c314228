"""What the keeper does for the job of a `submit --script`."""

from __future__ import annotations

import os

from gpuctl.client.commands import launchers
from gpuctl.client.variables import thread_counts, without_thread_counts
from gpuctl.protocol import templates
from gpuctl.protocol.units import readable
from gpuctl.protocol.wire import Refusal
from gpuctl.runner.scripts import variables
from gpuctl.runner.scripts.copy import Copy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.protocol.replies import Grant, Message


class ScriptJob:
    """`script` is that of the payload. `argv` has its name as it was typed, and its arguments."""

    def __init__(self, order: Message, script: Message, argv: list[bytes], environment: dict[bytes, bytes]) -> None:
        self._order, self._script = order, script
        self.text: bytes = script["text"]
        self.input = _open_input(order, script["input"])
        self.copy = Copy(argv[0], script["text"], script["tasks"], environment)
        self.argv = self.copy.command(argv[1:])
        self.environment = _with_thread_counts(environment, script, order["demand"]) | self.copy.variables()
        self.environment[b"GPUD_SCRIPT"] = os.path.normpath(os.path.join(script["submit_folder"], argv[0]))

    def variables(self, grant: Grant) -> dict[bytes, bytes]:
        return variables.of_job(self._order, self._script, grant)


def _open_input(order: Message, pattern: bytes) -> int:
    values = templates.of_task(order["task"], order["params"])
    values[b"job"], values[b"sweep"] = b"%d" % order["job"], b"%d" % (order["sweep"] or order["job"])
    values[b"name"], values[b"host"] = (order["name"] or "").encode(), os.fsencode(os.uname().nodename)
    path = templates.fill_path(pattern, values)
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe must not keep the GPUs waiting
    except OSError as error:
        raise Refusal(f"cannot read its --input, {readable(path)}: {error.strerror}", code="lasting") from None
    os.set_blocking(fd, True)
    return fd


def _with_thread_counts(environment: dict[bytes, bytes], script: Message, demand: Message) -> dict[bytes, bytes]:
    """The job's processors are divided among its tasks, or among the processes of a launcher in the script."""
    environment = without_thread_counts(environment)
    if not demand["cpus"]:
        return environment
    processes = max(script["tasks"], launchers.processes([b"sh", b"-c", script["text"]], demand["gpus"]))
    is_set_by_script = b"OMP_NUM_THREADS=" in script["text"]
    return environment | thread_counts(max(1, demand["cpus"] // processes), environment, is_set_by_script)
