"""A simulated machine: a number of GPUs, a ready-made machine, or a file. See docs/simulation.md."""

import functools
import uuid
from dataclasses import replace
from pathlib import Path

from gpuctl.units import GIB, is_whole
from gpuctl.wire import Refusal
from gpud.core.model import Gpu, Reading, Sample, Tenant
from gpud.tomlfile import Reader, Section, boolean, read_toml, size, text, whole

MAX_GPUS = 256
_MACHINES = Path(__file__).with_name("machines")


def _or_unknown(reader: Reader) -> Reader:
    return lambda value: None if str(value).lower() == "unknown" else reader(value)


_GPU_KEYS: dict[str, Reader] = {
    "count": whole,
    "name": text,
    "uuid": text,
    "minor": whole,
    "memory": _or_unknown(size),
    "used": size,
    "utilization": _or_unknown(whole),
    "mig": boolean,
    "fault": text,
}
_PROCESS_KEYS: dict[str, Reader] = {
    "pid": whole,
    "memory": _or_unknown(size),
    "graphics": boolean,
    "name": text,
}


def ready_made() -> list[str]:
    return sorted(file.stem for file in _MACHINES.glob("*.toml"))


def resolve(machine: str) -> str:
    """Check the argument of --simulate, and return it as a number or an absolute path."""
    if is_whole(machine):
        if int(machine) > MAX_GPUS:
            raise Refusal(f"cannot simulate {machine} GPUs", f"ask for at most {MAX_GPUS}", "usage")
        return machine
    file = _MACHINES / f"{machine}.toml" if machine in ready_made() else Path(machine).absolute()
    if not file.is_file():
        raise Refusal(
            f"cannot simulate {machine!r}: it is no number, file or ready-made machine",
            "give a number of GPUs, a TOML file, or one of " + ", ".join(ready_made()),
            "usage",
        )
    _parse(file)
    return str(file)


class Simulated:
    def __init__(self, machine: str) -> None:
        self._machine = machine

    def read(self) -> Reading:
        if is_whole(self._machine):
            return Reading(tuple(_idle(index) for index in range(int(self._machine))))
        # Read every time: a time stamp can miss a second change within one tick of the clock.
        try:
            return _parse(Path(self._machine))
        except Refusal as error:
            return Reading(problem=error.message)


@functools.cache
def _idle(index: int, name: str = "NVIDIA H100 80GB HBM3", memory: int | None = 80 * GIB) -> Sample:
    identity = f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'gpud simulated {index}')}"
    # Without a device node there is nothing to fence.
    minor = index if Path(f"/dev/nvidia{index}").is_char_device() else None
    gpu = Gpu(identity, index, f"{name} (simulated)", memory, simulated=True, minor=minor)
    return Sample(index, gpu, memory_used=0, utilization=0, tenants=())


def _parse(file: Path) -> Reading:
    top = read_toml(file)
    problem = top.read({"problem": text}, nested=("gpu",)).get("problem")
    samples: list[Sample] = []
    for section in top.sections("gpu"):
        samples += _gpus(section, first=len(samples))
        if len({sample.gpu.uuid for sample in samples if sample.gpu}) < len(samples):
            raise section.mistake("uuid", "two GPUs have this UUID", "leave out uuid to have one made up")
    if not samples and not problem:
        raise top.mistake("gpu", "it describes no GPU", "begin each GPU with a line [[gpu]]")
    return Reading(problem=problem) if problem else Reading(tuple(samples))


def _gpus(section: Section, first: int) -> list[Sample]:
    values = section.read(_GPU_KEYS, nested=("process",))
    if first + values.get("count", 1) > MAX_GPUS:
        raise section.mistake("count", "that is too many GPUs", f"simulate at most {MAX_GPUS}")
    tenants = tuple(map(_tenant, section.sections("process")))
    used = values.get("used", sum(tenant.memory or 0 for tenant in tenants))
    samples = []
    for index in range(first, first + values.get("count", 1)):
        idle = _idle(index, **{key: values[key] for key in ("name", "memory") if key in values})
        assert idle.gpu
        samples.append(
            Sample(
                index,
                replace(idle.gpu, **{key: values[key] for key in ("uuid", "minor") if key in values}),
                memory_used=None if idle.gpu.memory_total is None else used,
                utilization=values.get("utilization", 0),
                tenants=tenants,
                fault=values.get("fault"),
                mig=values.get("mig", False),
            )
        )
    return samples


def _tenant(section: Section) -> Tenant:
    values = section.read(_PROCESS_KEYS)
    if "pid" not in values:
        raise section.mistake("pid", "this process has no pid", "add a line such as pid = 1234")
    return Tenant(values["pid"], values.get("memory"), not values.get("graphics"), values.get("name"))
