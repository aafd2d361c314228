"""The machine that the test builds of libnvidia-ml.so.1 and libcuda.so.1 show. nvml.c and cuda.c describe the files."""

import os
import stat
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support.harness import need, until

MIB = 1 << 20
GIB = 1 << 30
NOT_AVAILABLE = (1 << 64) - 1
DRIVER_NOT_LOADED, GPU_IS_LOST, RESET_REQUIRED, VERSION_MISMATCH, UNKNOWN = 9, 15, 16, 18, 999
FABRIC_NOT_STARTED, FABRIC_IN_PROGRESS, FABRIC_COMPLETED = 1, 2, 3
PROHIBITED, EXCLUSIVE_PROCESS = 2, 3
# CUDA's results.
OUT_OF_MEMORY, OPERATING_SYSTEM, ILLEGAL_STATE, NOT_READY, NOT_SUPPORTED = 2, 304, 401, 600, 801

CUDA_JOB = (sys.executable, "-IS", str(Path(__file__).with_name("cuda_job.py")))
NVIDIA_MAJOR = 195
FIRST_UNUSED_MINOR = 200  # no real machine has so many GPUs


def build(folder, *flags):
    folder.mkdir(parents=True, exist_ok=True)
    compilers = []
    for source, library in (("nvml.c", "libnvidia-ml.so.1"), ("cuda.c", "libcuda.so.1")):
        options = ["-shared", "-fPIC", "-pthread", "-Wall", "-Werror", *flags]
        compilers.append(subprocess.Popen(["cc", *options, "-o", folder / library, Path(__file__).with_name(source)]))
    assert [compiler.wait() for compiler in compilers] == [0, 0]
    return folder


@dataclass
class Call:
    """A checkpoint call. Its name is the last part of the function's, such as "Restore"."""

    name: str
    target: int
    caller: int
    uid: int
    result: int | None = None  # None while it is under way


class Gate:
    """Holds calls until it is opened, or its `with` block ends."""

    def __init__(self, hold, held):
        self._hold, self._held = hold, held

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.open()

    def wait(self):
        """Wait until a call is held, and give the pid of its caller."""
        line = until(self._held.read_text, f"a call to reach {self._hold.name}")
        return int(line.split()[1])

    def open(self):
        self._hold.unlink(missing_ok=True)


class Driver:
    def __init__(self, folder, library, gpus, timed=False):
        """With `timed`, each call takes as long as on a real H100."""
        self.folder = folder
        self.env = {"FAKE_NVML": str(folder), "LD_LIBRARY_PATH": str(library)}
        for index in range(gpus):
            for kind in ("compute", "graphics", "mps"):
                (folder / f"{index}/{kind}").mkdir(parents=True)
            (folder / f"{index}/compute").chmod(0o777)  # any user's CUDA process lists itself there
            self.set(
                index,
                uuid=self.uuid(index),
                name="NVIDIA H100 80GB HBM3",
                minor=index,
                total=81559 * MIB,
                reserved=480 * MIB,
                utilization=0,
                compute_mode=0,
                persistent=1,
            )
        (folder / "cuda/processes").mkdir(parents=True)
        (folder / "cuda/processes").chmod(0o777)
        self._make_log("calls")
        self.set(".", count=gpus, driver="580.105.08", timed=timed or None)

    @staticmethod
    def uuid(index):
        return f"GPU-{index}{index}aa0000-1111-2222-3333-444444444444"

    def set(self, gpu, **figures):
        """Change figures of one GPU, or of the machine for ".". None takes one away."""
        for name, value in figures.items():
            file = self.folder / str(gpu) / name
            if value is None:
                file.unlink(missing_ok=True)
            else:
                draft = self.folder / "draft"
                draft.write_text(str(value))
                draft.replace(file)

    def use(self, gpu, pid, memory=GIB, kind="compute"):
        """`kind` is "compute", "graphics", "mps", or "compute+graphics" for what nvidia-smi calls C+G."""
        # Compute comes last, so that no reading sees a C+G process as one that only computes.
        for each in reversed(kind.split("+")):
            self.set(f"{gpu}/{each}", **{str(pid): memory})

    def touch(self, memory=GIB):
        """A shell command by which a job's own shell appears on its one GPU."""
        return f"echo {memory} > {self.folder}/$GPUD_GPUS/compute/$$"

    def make_nodes(self):
        """Give each GPU a device node, so that a fence decides whether cuInit and Restore can reach it."""
        need(not os.statvfs(self.folder).f_flag & os.ST_NODEV, "a TMPDIR that allows device nodes")
        for index in range(int((self.folder / "count").read_text())):
            minor = FIRST_UNUSED_MINOR + index
            os.mknod(self.node(index), stat.S_IFCHR, os.makedev(NVIDIA_MAJOR, minor))
            self.node(index).chmod(0o666)
            self.set(index, minor=minor, node=self.node(index))

    def node(self, gpu):
        return self.folder / f"nvidia{gpu}"

    def memory_of(self, gpu, pid):
        """The bytes that a CUDA process has on a GPU, or None while it is off it."""
        try:
            return int((self.folder / f"{gpu}/compute/{pid}").read_text())
        except FileNotFoundError:
            return None

    def delay(self, call, seconds):
        self.set("cuda", **{f"delay-{call}": round(1000 * seconds)})

    def fail(self, call, code):
        """Make a call fail with `code` from now on. None mends it."""
        self.set("cuda", **{f"fail-{call}": code})

    def corrupt(self):
        """Make Restore succeed, but change a byte."""
        self.set("cuda", corrupt=1)

    def hold(self, call, moment="before", target=0):
        """Hold a call "before" its work, "midway" through the memory, or "after" its work and before it returns.

        At the first two it is the target's thread that waits, so other calls on that target wait behind it. An ordinary
        call that is held keeps Lock waiting, as a long kernel does.
        """
        assert moment in ("before", "midway", "after")
        held = self._make_log(f"held-{call}-{moment}")
        self.set("cuda", **{f"hold-{call}-{moment}": target})
        return Gate(self.folder / f"cuda/hold-{call}-{moment}", held)

    def hang(self, target=0):
        """Hold every checkpoint call, as happens in a process that uses NCCL."""
        return self.hold("any", target=target)

    def calls(self, name=None):
        """The checkpoint calls so far, or those with this name."""
        calls = {}
        for line in (self.folder / "cuda/calls").read_text().splitlines():
            kind, key, *fields = line.split()
            if kind == "start":
                calls[key] = Call(fields[0], *map(int, fields[1:]))
            elif calls[key].result is None:
                calls[key].result = int(fields[0])
        return [call for call in calls.values() if name in (None, call.name)]

    def results(self, name):
        return [call.result for call in self.calls(name)]

    def _make_log(self, name):
        log = self.folder / "cuda" / name
        log.write_text("")
        log.chmod(0o666)
        return log
