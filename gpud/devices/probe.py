"""The probe process: answers each byte from the daemon with one reading.

NVML can hang beyond the reach of SIGKILL, does not survive a fork, blocks a GPU reset while it is open,
and keeps the library that it first loaded. So it lives here, in a process that the daemon can give up on.
"""

import ctypes
import os
import signal
import socket
from contextlib import suppress
from dataclasses import replace

from gpuctl.protocol import wire
from gpud.core.state.model import PROCESS_NAME_LENGTH, GpuProcess, Sample
from gpud.devices import formats
from gpud.host.process import procfs

_PR_SET_PDEATHSIG = 1


def _executable(pid: int) -> str | None:
    """Only root may see that of another user's process."""
    try:
        path = os.readlink(b"/proc/%d/exe" % pid)
    except OSError:
        return None
    return path.removesuffix(b" (deleted)").decode(errors="replace")


def _whole_name(name: str, executable: str | None) -> str:
    """The kernel cuts a process's name short, which makes "nvidia-cuda-mps" of the MPS server."""
    file_name = os.path.basename(executable or "")
    return file_name if file_name[:PROCESS_NAME_LENGTH] == name else name


def _identify(process: GpuProcess) -> GpuProcess:
    entry, uid = procfs.stat(process.pid), procfs.real_uid(process.pid)
    if entry is None or uid is None:
        return process
    executable = None if process.name else _executable(process.pid)  # a simulated process may be given any name
    return replace(
        process,
        name=process.name or _whole_name(entry.name, executable),
        executable=executable,
        uid=uid,
        lineage=procfs.lineage(process.pid),
        cgroup=procfs.cgroup(process.pid),
        container=procfs.container(process.pid),
    )


def _with_identities(sample: Sample) -> Sample:
    return replace(sample, processes=tuple(map(_identify, sample.processes))) if sample.processes else sample


def main(simulate: str | None = None) -> None:
    # A probe that hangs in the driver would not notice that the daemon has gone.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    with suppress(OSError):  # or, on waking, it would take the processor from a daemon that is about to sync
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if simulate is None:
        from gpud.devices.nvml import Nvml

        read = Nvml().read
    else:
        from gpud.devices.simulated import Simulated

        read = Simulated(simulate).read
    last = None
    with suppress(OSError), socket.socket(fileno=0) as daemon:
        while asked_with := daemon.recv(1):
            reading = read(asked_with != formats.ASK_QUICKLY)
            reading = replace(reading, samples=tuple(map(_with_identities, reading.samples)))
            daemon.sendall(wire.encode({} if reading == last else formats.dump(reading, asked_with)))
            last = reading
    os._exit(0)
