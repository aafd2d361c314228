"""The limiter process: sets a cgroup's limit on GPU memory, prints what came of that, and leaves.

It is not the probe, so that a call which hangs here holds up no reading. A running daemon starts it by name, so `main`
and its JSON must stay.
"""

import json
import os
import signal
from typing import Any

import pynvml

_LONGEST_LIFE = 60  # seconds, should the daemon die while the driver hangs
_ROUNDING = 64 << 20  # the driver may keep the limit in larger units
_REFUSALS = {
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: "the driver's library has no call for it",
    pynvml.NVML_ERROR_NOT_SUPPORTED: "the driver says that it is not supported",
    pynvml.NVML_ERROR_NOT_FOUND: "the driver does not find the GPU or the cgroup",
    pynvml.NVML_ERROR_NO_PERMISSION: "the driver does not permit gpud to set one",
}


def _set_hard_limit(handle: Any, folder: bytes, size: int) -> None:
    # A soft limit would be added to every ancestor, and stay there when the cgroup is removed.
    limits = pynvml.c_nvmlSetMemoryLimits_v1_t(nameSpace=folder, softLimit=0, hardLimit=size)
    pynvml.nvmlDeviceSetMemoryLimits_v1(handle, limits)


def _hard_limit(handle: Any, folder: bytes) -> int:
    limits = pynvml.c_nvmlGetMemoryLimits_v1_t(nameSpace=folder)
    pynvml.nvmlDeviceGetMemoryLimits_v1(handle, limits)
    return int(limits.hardLimit)


def _set_on_each(uuids: list[str], folder: bytes, size: int) -> tuple[str | None, bool]:
    """What went wrong, if anything, and whether any GPU has taken the limit."""
    if not hasattr(pynvml, "nvmlDeviceSetMemoryLimits_v1"):
        return "gpud's nvidia-ml-py is too old for it; an admin can upgrade that", False
    is_set = False
    try:
        pynvml.nvmlInit()
        for uuid in uuids:
            handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            _set_hard_limit(handle, folder, size)
            is_set = True
            if _hard_limit(handle, folder) > size + _ROUNDING:
                return "the driver accepted it, but does not report it", is_set
    except pynvml.NVMLError as error:
        return _REFUSALS.get(error.value, f"the driver answered with NVML error {error.value}"), is_set
    return None, is_set


def main(request: str) -> None:
    signal.alarm(_LONGEST_LIFE)
    order = json.loads(request)
    problem, is_set = _set_on_each(order["uuids"], os.fsencode(order["folder"]), order["size"])
    print(json.dumps({"problem": problem, "is_set": is_set}), flush=True)
    os._exit(0)
