"""Turns each way to ask an engine for GPUs into the UUIDs of the job's own."""

import csv
import io
import os
import shutil
from glob import glob

from gpuctl.protocol.units import commas, count
from gpuctl.protocol.wire import Refusal
from gpuctl.runner.containers.engine import warn
from gpuctl.runner.containers.job import Job

VARIABLE = "NVIDIA_VISIBLE_DEVICES"
CDI = "nvidia.com/gpu="  # how the name of a device begins, in the Container Device Interface
_NOTHING = ("", "none", "void")
_ALL_HINT = "ask for `all`, which means the job's GPUs"


def has_toolkit() -> bool:
    """Whether Docker can give a container GPUs. It needs one of NVIDIA's hooks for that."""
    return any(map(shutil.which, ("nvidia-container-runtime-hook", "nvidia-cdi-hook")))


def has_cdi_names() -> bool:
    return any("nvidia" in os.path.basename(path) for path in glob("/etc/cdi/*") + glob("/var/run/cdi/*"))


def by_count(job: Job, number: str) -> list[str]:
    if number in ("all", "-1"):
        return job.uuids
    if not number.isdecimal():
        raise Refusal(f"cannot read {number!r} as a number of GPUs", _ALL_HINT)
    if int(number) > len(job.uuids):
        why = f"cannot give a container {count(int(number), 'GPU')}: job {job.id} has {len(job.uuids)}"
        raise Refusal(why, f"ask gpuctl for them, with -n {number}")
    return job.uuids[: int(number)]


def by_names(job: Job, names: list[str]) -> list[str]:
    """A number is the machine's, as it is to the engine. Numbers that cannot be so count the job's GPUs from 0."""
    names = [name.strip() for name in names if name.strip() not in _NOTHING]
    if "all" in names:
        return job.uuids
    as_machine = _look_up(job, names, job.indices)
    as_job = _look_up(job, names, [str(number) for number in range(len(job.uuids))])
    if as_machine and as_job and set(as_machine) != set(as_job):
        text = f"{commas(names)} is taken as the machine's GPU number, and not as a place among the job's GPUs"
        warn(text, "name them by the UUIDs in $GPUD_GPU_UUIDS")
    found = as_job if as_machine is None else as_machine
    if found is None:
        owned = f"GPU {commas(job.indices)}" if job.uuids else "none"
        raise Refusal(f"cannot give a container GPU {commas(names)}: job {job.id} has {owned}", _ALL_HINT)
    return found


def _look_up(job: Job, names: list[str], numbers: list[str]) -> list[str] | None:
    by_name = dict(zip(numbers, job.uuids, strict=False)) | {uuid.lower(): uuid for uuid in job.uuids}
    if not all(name.lower() in by_name for name in names):
        return None
    return [by_name[name.lower()] for name in names]


def by_option(job: Job, value: str) -> tuple[list[str], list[str]]:
    """For --gpus, which is a line of CSV. The GPUs, and its fields that are about something else."""
    chosen, others = None, []
    for field in next(csv.reader([value.replace("\n", " ")]), []):
        key, equals, text = field.partition("=")
        if key != "device" and equals and key != "count":
            others.append(field)
        elif chosen is not None:
            raise Refusal(f"cannot read --gpus {value}", "a list needs inner quotes, as in '\"device=0,1\"'")
        elif key == "device":
            chosen = by_names(job, text.split(","))
        else:
            chosen = by_count(job, text if equals else key)
    return job.uuids[:1] if chosen is None else chosen, others


def as_option(uuids: list[str], others: list[str]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow([f"device={commas(uuids) or 'none'}", *others])
    return line.getvalue()


def as_variable(job: Job, value: str) -> str:
    """`none` gives a container the driver's libraries, and `void` not even those."""
    return value if value in _NOTHING else commas(by_names(job, value.split(","))) or "none"


def as_cdi_names(job: Job, device: str) -> list[str]:
    """Any device that is not named so stays as it is, and the fence decides."""
    if not device.startswith(CDI):
        return [device]
    return [CDI + uuid for uuid in by_names(job, [device.removeprefix(CDI)])]
