"""The forms in which the probe sends a reading. The byte that the daemon asks with says which one it wants.

While a new package is unpacked, the old daemon still runs and may start the new probe. It refuses a reading with a
field that it does not know.
"""

from typing import Any

from gpud.core.state import codec
from gpud.core.state.model import Reading

ASK = b"3"
ASK_QUICKLY = b"q"  # for a reading in the same form, without the figures that are slow to read
_ASK_OF_0_2_0 = b"2"
_ASK_OF_0_1_0 = b"?"

_SAMPLE_FIELDS = {
    "index",
    "gpu",
    "memory_used",
    "utilization",
    "tenants",
    "fault",
    "mig",
    "memory_lingers",
    "xids",
    "energy",
}
_GPU_FIELDS = {
    "uuid",
    "index",
    "name",
    "memory_total",
    "simulated",
    "minor",
    "links",
    "numa",
    "parent",
    "slice",
    "profile",
}
_PROCESS_FIELDS = {"pid", "memory", "compute", "name", "uid", "user", "lineage", "cgroup", "container"}
_SAMPLE_FIELDS_OF_0_2_0 = (_SAMPLE_FIELDS - {"tenants"}) | {"processes", "compute_mode", "fabric_problem"}


def dump(reading: Reading, asked_with: bytes) -> Any:
    data = codec.dump(reading)
    if asked_with == _ASK_OF_0_1_0:
        return {"samples": [_sample_for_0_1_0(sample) for sample in data["samples"]], "problem": data["problem"]}
    if asked_with == _ASK_OF_0_2_0:
        samples = [_only(_SAMPLE_FIELDS_OF_0_2_0, sample) for sample in data["samples"]]
        return {"samples": samples, "problem": data["problem"]}
    return data


def _sample_for_0_1_0(sample: dict[str, Any]) -> dict[str, Any]:
    old = _only(_SAMPLE_FIELDS, {"tenants" if name == "processes" else name: value for name, value in sample.items()})
    if old["gpu"]:
        old["gpu"] = _only(_GPU_FIELDS, old["gpu"])
    if old["tenants"]:
        old["tenants"] = [_only(_PROCESS_FIELDS, process) for process in old["tenants"]]
    return old


def _only(fields: set[str], data: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in data.items() if name in fields}
