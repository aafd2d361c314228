"""Reads real GPUs. Only the probe process imports this."""

import ctypes
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import pynvml

from gpud.core.state.model import ComputeMode, Gpu, GpuProcess, Reading, Sample
from gpud.devices import topology
from gpud.devices.fabric import Fabric
from gpud.devices.features import Features
from gpud.devices.library import LoadedLibrary

T = TypeVar("T")

# These mean that a device or driver does not have the figure. Any other error is a fault.
_UNAVAILABLE = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
)
# These are about the driver, whichever call gives them.
_DRIVER_PROBLEMS = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "no NVIDIA driver is installed (libnvidia-ml.so.1 was not found)",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
    pynvml.NVML_ERROR_UNINITIALIZED: "the NVIDIA driver was unloaded",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "driver/library version mismatch: the NVIDIA driver was upgraded, and needs a reload or a reboot"
    ),
}
_GPU_FAULTS = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "it is lost (fallen off the bus)",
    pynvml.NVML_ERROR_RESET_REQUIRED: "it needs a reset",
    pynvml.NVML_ERROR_NO_PERMISSION: "gpud is not allowed to open it",
}
_FIELD_RECOVERY_ACTION = 230  # from driver 570
_RECOVERY_ACTIONS = {
    1: "it needs a reset",
    2: "the machine needs a reboot",
    3: "its peer-to-peer traffic must stop",
    4: "it needs a reset once its work has ended",
    5: "its IMEX domain must be restored",
    6: "its PCIe bus needs a reset",
    7: "the whole system needs a reboot",
}
_COMPUTE_MODES: dict[int | None, ComputeMode] = {
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_THREAD: "exclusive",
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: "exclusive",
    pynvml.NVML_COMPUTEMODE_PROHIBITED: "prohibited",
}
_NOT_AVAILABLE = (1 << 64) - 1


class _ProcessV1(ctypes.Structure):
    _fields_: ClassVar[Any] = (("pid", ctypes.c_uint), ("memory", ctypes.c_ulonglong))


class _ProcessV2(_ProcessV1):
    _fields_: ClassVar[Any] = (("gpu_instance", ctypes.c_uint), ("compute_instance", ctypes.c_uint))


class _ProcessWide(_ProcessV2):
    _fields_: ClassVar[Any] = (("protected_memory", ctypes.c_ulonglong),)


def _optional(call: Callable[..., T], *arguments: Any) -> T | None:
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _UNAVAILABLE:
            return None
        raise


def _extra(call: Callable[..., T], *arguments: Any) -> T | None:
    """A figure that a GPU can be granted without. Only an error that condemns the GPU is raised."""
    try:
        return _optional(call, *arguments)
    except pynvml.NVMLError as error:
        if error.value in _GPU_FAULTS or error.value in _DRIVER_PROBLEMS:
            raise
        return None


def _words(error: Any) -> str:
    # For a code that it does not know, pynvml asks the library, which may lack the function.
    try:
        return f"{error} (NVML error {error.value})"
    except pynvml.NVMLError:
        return f"NVML error {error.value}"


def _is_in_mig_mode(handle: Any) -> bool:
    modes = _extra(pynvml.nvmlDeviceGetMigMode, handle)
    return bool(modes and modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE)


class _Xids:
    """The driver keeps Xids only for a process that has registered for them."""

    MAX_PER_READING = 100

    def __init__(self) -> None:
        self._events: Any = None
        self._indices: dict[int | None, int] = {}

    def watch(self, index: int, handle: Any) -> None:
        if (address := ctypes.cast(handle, ctypes.c_void_p).value) in self._indices:
            return
        self._indices[address] = index
        wanted = pynvml.nvmlEventTypeXidCriticalError
        if (_extra(pynvml.nvmlDeviceGetSupportedEventTypes, handle) or 0) & wanted:
            self._events = self._events or _extra(pynvml.nvmlEventSetCreate)
            if self._events:
                _extra(pynvml.nvmlDeviceRegisterEvents, handle, wanted, self._events)

    def collect(self) -> dict[int | None, list[int]]:
        found: dict[int | None, list[int]] = {}
        if not self._events:
            return found
        # The usual end is NVML_ERROR_TIMEOUT. A lost GPU shows in its own sample.
        with suppress(pynvml.NVMLError):
            for _ in range(self.MAX_PER_READING):
                event = pynvml.nvmlEventSetWait(self._events, 0)
                index = self._indices.get(ctypes.cast(event.device, ctypes.c_void_p).value)
                found.setdefault(index, []).append(event.eventData)
        return found


class Nvml:
    def __init__(self) -> None:
        self._layouts: dict[str, type[_ProcessV1]] = {}
        self._xids = _Xids()
        self._features = Features()
        self._fabric = Fabric(self._features)
        self._library: LoadedLibrary | None = None
        self._driver: str | None = None  # its version
        self._fixed: dict[str, tuple[str, int | None]] = {}
        self._topology: dict[int, dict[str, Any]] = {}
        self._is_mig: dict[str, bool] = {}  # by UUID, as last read

    def _start(self) -> None:
        pynvml.nvmlInit()
        self._library = LoadedLibrary(pynvml._nvmlGetFunctionPointer("nvmlShutdown"))
        self._driver = _extra(pynvml.nvmlSystemGetDriverVersion)
        version = tuple(map(int, re.findall(r"\d+", self._driver or "")[:2]))
        # For a few releases the _v3 lists had longer entries, with no change of name.
        wide = (535, 43) <= version < (535, 86)
        self._layouts = {"_v3": _ProcessWide if wide else _ProcessV2, "_v2": _ProcessV2, "": _ProcessV1}

    def read(self, is_full: bool = True) -> Reading:
        """One that is not full has all that a grant needs, and takes a tenth of the time. It has no energy."""
        try:
            if not self._layouts:
                self._start()
            if self._library and self._library.is_replaced():
                return Reading(problem="the NVIDIA driver's library was replaced on disk, as by an upgrade")
            count = pynvml.nvmlDeviceGetCount()
            if len(self._topology) != count:
                self._topology = {index: {} for index in range(count)} | topology.read(count)
            self._fabric.look_for_switches()
            samples = [self._sample(index, is_full) for index in range(count)]
            xids = self._xids.collect()
            slices = []
            for index, sample in enumerate(samples):
                if index in xids:
                    samples[index] = replace(sample, xids=tuple(xids[index]))
                if sample.mig:
                    slices += self._slices(sample)
            return Reading((*samples, *slices), driver=self._driver)
        except pynvml.NVMLError as error:
            return Reading(problem=_DRIVER_PROBLEMS.get(error.value) or f"NVML failed: {_words(error)}")

    def _sample(self, index: int, is_full: bool) -> Sample:
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            # Processes come before memory. One that exits in between then leaves no memory unexplained.
            processes, has_mps = self._processes(handle)
            total, reserved, used = self._memory(handle)
            uuid = pynvml.nvmlDeviceGetUUID(handle)
            name, minor = self._fixed_facts(uuid, handle)
            rates = _extra(pynvml.nvmlDeviceGetUtilizationRates, handle)
            # A GPU in MIG mode does not report its use, so a change of that mode is seen at once.
            if is_full or rates is None or self._is_mig.get(uuid, True):
                self._is_mig[uuid] = _is_in_mig_mode(handle)
            persistence = _extra(pynvml.nvmlDeviceGetPersistenceMode, handle)
            millijoules = _extra(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle) if is_full else None
            self._xids.watch(index, handle)
            return Sample(
                index,
                Gpu(uuid, index, name, total, minor=minor, memory_reserved=reserved, **self._topology[index]),
                memory_used=used,
                utilization=rates.gpu if rates else None,
                processes=processes,
                energy=None if millijoules is None else millijoules / 1000,
                fault=self._pending_recovery(uuid, handle),
                mig=self._is_mig[uuid],
                # This call works only where the GPU's memory is a NUMA node, as on Grace.
                memory_lingers=_extra(self._features.ask, uuid, pynvml.nvmlDeviceGetNumaNodeId, handle) is not None,
                compute_mode=_COMPUTE_MODES.get(_extra(pynvml.nvmlDeviceGetComputeMode, handle), "default"),
                fabric_problem=self._fabric.problem(uuid, handle),
                persistent=None if persistence is None else persistence == pynvml.NVML_FEATURE_ENABLED,
                mps=has_mps,
            )
        except pynvml.NVMLError as error:
            if error.value in _DRIVER_PROBLEMS:
                raise
            return Sample(index, None, fault=_GPU_FAULTS.get(error.value) or f"cannot read it: {_words(error)}")

    def _pending_recovery(self, uuid: str, handle: Any) -> str | None:
        (field,) = _extra(pynvml.nvmlDeviceGetFieldValues, handle, [_FIELD_RECOVERY_ACTION]) or [None]
        if field and field.nvmlReturn == pynvml.NVML_SUCCESS and (action := field.value.uiVal):
            return "the driver says that " + _RECOVERY_ACTIONS.get(action, f"it needs recovery action {action}")
        _, _, pending, failed = _extra(pynvml.nvmlDeviceGetRemappedRows, handle) or (0, 0, 0, 0)
        if failed:
            return "a memory row could not be remapped"
        if pending or _extra(self._features.ask, uuid, pynvml.nvmlDeviceGetRetiredPagesPendingStatus, handle):
            return "it needs a reset to take bad memory out of use"
        return None

    def _fixed_facts(self, uuid: str, handle: Any) -> tuple[str, int | None]:
        """Its name and its minor. Only a new driver changes them, and so a new probe."""
        if facts := self._fixed.get(uuid):
            return facts
        name, minor = _extra(pynvml.nvmlDeviceGetName, handle), _extra(pynvml.nvmlDeviceGetMinorNumber, handle)
        if name and minor is not None:
            self._fixed[uuid] = name, minor
        return name or "NVIDIA GPU", minor

    def _slices(self, whole: Sample) -> list[Sample]:
        """Their handles go stale when an admin changes the layout, so they are looked up each time."""
        assert whole.gpu
        parent = pynvml.nvmlDeviceGetHandleByIndex(whole.index)
        slices = []
        for number in range(_extra(pynvml.nvmlDeviceGetMaxMigDeviceCount, parent) or 0):
            with suppress(pynvml.NVMLError):  # an empty slot, or one that has just gone
                handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, number)
                processes, has_mps = self._processes(handle)
                total, reserved, used = self._memory(handle)
                _, named, profile = (_extra(pynvml.nvmlDeviceGetName, handle) or "").rpartition("MIG ")
                uuid = pynvml.nvmlDeviceGetUUID(handle)
                gpu = whole.gpu.sliced(uuid, number, profile if named else "slice", total, reserved)
                piece = Sample(whole.index, gpu, used, processes=processes, fault=whole.fault, mps=has_mps)
                slices.append(replace(piece, compute_mode=whole.compute_mode, fabric_problem=whole.fabric_problem))
        return slices

    def _memory(self, handle: Any) -> tuple[int | None, int, int | None]:
        """The total, the driver's reserve, and what is in use."""
        # Version 1 counts the driver's reserve, up to a gigabyte, as used. Version 2 leaves it out.
        info = _extra(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
        info = info or _extra(pynvml.nvmlDeviceGetMemoryInfo, handle)
        if not (info and 0 < info.total < _NOT_AVAILABLE):
            return None, 0, None
        reserved = getattr(info, "reserved", 0)
        return info.total, reserved if reserved < info.total else 0, info.used

    def _processes(self, handle: Any) -> tuple[tuple[GpuProcess, ...] | None, bool]:
        """The three lists, merged by pid, and whether the MPS list has any process."""
        compute = _optional(self._memory_by_pid, handle, "Compute")
        if compute is None:
            return None, False
        through_mps = _extra(self._memory_by_pid, handle, "MPSCompute") or {}
        compute = through_mps | compute
        graphics = _extra(self._memory_by_pid, handle, "Graphics") or {}
        merged = graphics | compute
        processes = tuple(
            GpuProcess(pid, memory, pid in compute, graphics=pid in graphics) for pid, memory in merged.items()
        )
        return processes, bool(through_mps)

    def _memory_by_pid(self, handle: Any, kind: str) -> dict[int, int | None]:
        """Memory by pid. pynvml's wrappers bind one symbol with one layout, and old drivers have others."""
        for suffix, layout in self._layouts.items():
            if function := _optional(pynvml._nvmlGetFunctionPointer, f"nvmlDeviceGet{kind}RunningProcesses{suffix}"):
                return _call_for_list(function, handle, layout)
        raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


def _call_for_list(function: Any, handle: Any, layout: type[_ProcessV1]) -> dict[int, int | None]:
    room = 64
    for _ in range(5):
        # Twice the room that the driver is told of, in case its entries are longer than expected.
        entries, found = (layout * (2 * room))(), ctypes.c_uint(room)
        result = function(handle, ctypes.byref(found), entries)
        if result == pynvml.NVML_SUCCESS:
            return {e.pid: None if e.memory == _NOT_AVAILABLE else e.memory for e in entries[: found.value]}
        if result != pynvml.NVML_ERROR_INSUFFICIENT_SIZE:
            break
        room = 2 * max(room, found.value)
    raise pynvml.NVMLError(result)
