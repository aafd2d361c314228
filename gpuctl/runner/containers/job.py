"""The job that a stand-in runs in, as its variables and the daemon tell it."""

import re
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from gpuctl import terminal
from gpuctl.client import connection
from gpuctl.protocol import replies
from gpuctl.protocol.units import format_time
from gpuctl.protocol.wire import Refusal

LABEL = "gpud.job"  # of a container. Anyone can forge it, so it decides only what the user is told
PATIENCE = 60.0  # for a daemon that is away
_PASSED_ON = re.compile(r"GPUD_(JOB_ID|ATTEMPT|SWEEP_ID|TASK_ID|GPUS|GPU_UUIDS|PORT|PARAM_.*)")


@dataclass(frozen=True)
class Job:
    id: int
    key: str
    mark: str  # the value of its containers' LABEL
    uuids: list[str]
    indices: list[str]  # the machine's, in the same order
    variables: dict[str, str]  # those that its containers get

    @staticmethod
    def from_variables(variables: Mapping[str, str]) -> "Job | None":
        id, key = variables.get("GPUD_JOB_ID", ""), variables.get("GPUD_JOB_KEY")
        uuids, indices = variables.get("GPUD_GPU_UUIDS"), variables.get("GPUD_GPUS")
        if not (id.isdecimal() and key) or uuids is None or indices is None:
            return None
        passed_on = {name: value for name, value in variables.items() if _PASSED_ON.fullmatch(name)}
        for entry in f"{variables.get('GPUD_DEFAULTS', '')} {variables.get('GPUD_SHARE_DEFAULTS', '')}".split():
            name, _, value = entry.partition("=")
            if variables.get(name) == value:
                passed_on[name] = value
        mark = f"{id}/{variables.get('GPUD_ATTEMPT', 1)}"
        return Job(int(id), key, mark, uuids.replace(",", " ").split(), indices.replace(",", " ").split(), passed_on)

    def variables_beside(self, own: Collection[str]) -> dict[str, str]:
        """For a container that is given variables of these names. JAX fails if its fraction is set under both names."""
        left_out = {*own, "XLA_PYTHON_CLIENT_MEM_FRACTION"} if "XLA_CLIENT_MEM_FRACTION" in own else own
        return {name: value for name, value in self.variables.items() if name not in left_out}

    def cgroup_for_containers(self) -> replies.Containers:
        """A job that is over is refused. Any other trouble is a `problem`: the container would run without gpud too."""
        try:
            return self._ask_until(time.monotonic() + PATIENCE)
        except Refusal as refusal:
            if refusal.code in ("refused", "unknown"):
                raise
            why = "the daemon is older than gpuctl" if refusal.code == "protocol" else refusal.message
            return {"cgroup": None, "slice": None, "problem": why}

    def _ask_until(self, deadline: float) -> replies.Containers:
        has_said = False
        while True:
            try:
                reply: replies.Containers = connection.call("containers", {"job": self.id, "key": self.key})
            except connection.Away:
                if time.monotonic() > deadline:
                    raise
                if not has_said:
                    terminal.say(f"waiting up to {format_time(PATIENCE)} for gpud, to put the container in its job")
                has_said = True
                time.sleep(1)
            else:
                return reply
