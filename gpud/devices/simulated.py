"""A simulated machine: a number of GPUs, a ready-made machine, or a file. See docs/simulation.md."""

import functools
import re
import uuid
from dataclasses import replace
from pathlib import Path

from gpuctl.protocol.tomlfile import Reader, Section, boolean, listed, one_of, read_toml, size, text, whole
from gpuctl.protocol.units import GIB, is_whole
from gpuctl.protocol.wire import Refusal
from gpud.core.gpus.placement import NVLINK, PCIE
from gpud.core.state.model import ComputeMode, Gpu, GpuProcess, Reading, Sample

MAX_GPUS = 256
_MACHINES = Path(__file__).with_name("machines")


def _or_unknown(reader: Reader) -> Reader:
    return lambda value: None if str(value).lower() == "unknown" else reader(value)


def _profile(value: object) -> tuple[str, int]:
    if not (found := re.fullmatch(r"\d+g\.(\d+)gb", text(value).lower())):
        raise Refusal(f"{value!r} is no MIG profile", 'write one such as "1g.10gb"')
    return found[0], int(found[1]) * GIB


def _link(value: object) -> tuple[list[int], int]:
    """ "0-2 NV4": the GPUs that are all joined so, and how close that is."""
    found = re.fullmatch(rf"(\d+(?:-\d+)+) +(?:NV(\d+)|({'|'.join(PCIE)}))", text(value).upper())
    if not found:
        raise Refusal(f"cannot read {value!r} as a link", 'write one such as "0-2 NV4" or "0-1-2-3 PXB"')
    return list(map(int, found[1].split("-"))), NVLINK * int(found[2]) if found[2] else PCIE[found[3]]


_COMPUTE_MODES: dict[str, ComputeMode] = {
    "default": "default",
    "exclusive_process": "exclusive",
    "prohibited": "prohibited",
}
_TOP_KEYS: dict[str, Reader] = {"problem": text, "links": listed(_link, '["0-2 NV4"]')}
_GPU_KEYS: dict[str, Reader] = {
    "count": whole,
    "name": text,
    "uuid": text,
    "minor": whole,
    "memory": _or_unknown(size),
    "used": size,
    "reserved": size,
    "compute_mode": one_of(*_COMPUTE_MODES),
    "utilization": _or_unknown(whole),
    "mig": boolean,
    "fault": text,
    "numa": whole,
    "slices": listed(_profile, '["3g.40gb", "1g.10gb"]'),
}
_PROCESS_KEYS: dict[str, Reader] = {
    "pid": whole,
    "memory": _or_unknown(size),
    "graphics": boolean,
    "compute": boolean,
    "name": text,
}
_HOMES = {
    **dict.fromkeys(_PROCESS_KEYS, "under [[gpu.process]]"),
    **dict.fromkeys(_GPU_KEYS, "under [[gpu]], above that GPU's first [[gpu.process]]"),
    **dict.fromkeys(_TOP_KEYS, "at the top of the file, above the first [[gpu]]"),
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

    def read(self, is_full: bool = True) -> Reading:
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
    return Sample(index, gpu, memory_used=0, utilization=0, processes=())


def _parse(file: Path) -> Reading:
    top = read_toml(file, _HOMES)
    values = top.read(_TOP_KEYS, nested=("gpu",))
    problem, links = values.get("problem"), values.get("links", ())
    samples: list[Sample] = []
    for section in top.sections("gpu"):
        samples += _gpus(section, first=sum(not (sample.gpu and sample.gpu.parent) for sample in samples), links=links)
        if len({sample.gpu.uuid for sample in samples if sample.gpu}) < len(samples):
            raise section.mistake("uuid", "two GPUs have this UUID", "leave out uuid to have one made up")
    if not samples and not problem:
        raise top.mistake("gpu", "it describes no GPU", "begin each GPU with a line [[gpu]]")
    return Reading(problem=problem) if problem else Reading(tuple(samples))


def _links_of(index: int, links: tuple[tuple[list[int], int], ...]) -> tuple[int, ...]:
    """How close this GPU is to the GPU of each index, up to the last that it is linked to."""
    closest: dict[int, int] = {}
    for ends, closeness in links:
        if index in ends:
            for other in ends:
                closest[other] = max(closeness, closest.get(other, 0))
    count = min(MAX_GPUS, max(closest, default=-1) + 1)
    return tuple(closest.get(other, 0) for other in range(count))


def _gpus(section: Section, first: int, links: tuple[tuple[list[int], int], ...]) -> list[Sample]:
    values = section.read(_GPU_KEYS, nested=("process",))
    if first + values.get("count", 1) > MAX_GPUS:
        raise section.mistake("count", "that is too many GPUs", f"simulate at most {MAX_GPUS}")
    processes = tuple(map(_process, section.sections("process")))
    used = values.get("used", sum(process.memory or 0 for process in processes))
    reserved, mode = values.get("reserved", 0), _COMPUTE_MODES[values.get("compute_mode", "default")]
    samples = []
    for index in range(first, first + values.get("count", 1)):
        idle = _idle(index, **{key: values[key] for key in ("name", "memory") if key in values})
        assert idle.gpu
        given = {key: values[key] for key in ("uuid", "minor", "numa") if key in values}
        gpu = replace(idle.gpu, links=_links_of(index, links), **given)
        if reserved and reserved >= (gpu.memory_total or 0):
            raise section.mistake("reserved", "the reserve must be less than the memory", 'write one such as "480M"')
        gpu = replace(gpu, memory_reserved=reserved)
        for number, (profile, memory) in enumerate(values.get("slices", ())):
            piece = gpu.sliced(f"MIG-{uuid.uuid5(uuid.NAMESPACE_OID, f'{gpu.uuid} {number}')}", number, profile, memory)
            samples.append(Sample(index, piece, 0, processes=(), fault=values.get("fault"), compute_mode=mode))
        samples.append(
            Sample(
                index,
                gpu,
                memory_used=None if idle.gpu.memory_total is None else used,
                utilization=values.get("utilization", 0),
                processes=processes,
                fault=values.get("fault"),
                mig=values.get("mig", "slices" in values),
                compute_mode=mode,
            )
        )
    return samples


def _process(section: Section) -> GpuProcess:
    values = section.read(_PROCESS_KEYS)
    if "pid" not in values:
        raise section.mistake("pid", "this process has no pid", "add a line such as pid = 1234")
    graphics = values.get("graphics", False)
    compute = values.get("compute", not graphics)
    if not (graphics or compute):
        raise section.mistake("compute", "this process neither computes nor draws", "add graphics = true")
    return GpuProcess(values["pid"], values.get("memory"), compute, values.get("name"), graphics=graphics)
