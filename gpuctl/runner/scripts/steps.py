"""Divides a job's processors and GPUs among the `srun`s that run side by side.

Each processor and GPU is one byte of a file, and a step locks those that it has. Such a lock lasts through an exec,
is not handed down to children, and ends with its process.
"""

import fcntl
import os
import time

from gpuctl import terminal

POLL_SECONDS = 0.2
_TURN, _FIRST_GPU, _FIRST_CPU = 0, 1, 1 << 16


def next_id(files: str) -> int:
    with open(os.path.join(files, "steps"), "ab", buffering=0) as steps:
        steps.write(b".")
        return steps.tell() - 1


def take(files: str, *, cpus: int, of_cpus: int, gpus: int, of_gpus: int) -> list[int]:
    """Wait until so many are free. Returns the places of the GPUs among the job's."""
    opened = os.open(os.path.join(files, "locks"), os.O_RDWR)
    fd = fcntl.fcntl(opened, fcntl.F_DUPFD, 100)  # out of the way of a script's own `exec 3>`, which would unlock it
    os.close(opened)
    has_waited = False
    while True:
        fcntl.lockf(fd, fcntl.LOCK_EX, 1, _TURN)
        taken_cpus, taken_gpus = _lock(fd, _FIRST_CPU, cpus, of_cpus), _lock(fd, _FIRST_GPU, gpus, of_gpus)
        if (len(taken_cpus), len(taken_gpus)) == (cpus, gpus):
            fcntl.lockf(fd, fcntl.LOCK_UN, 1, _TURN)
            return taken_gpus
        fcntl.lockf(fd, fcntl.LOCK_UN)
        if not has_waited:
            terminal.say("srun waits for the job's other steps to end; with --overlap it would not")
            has_waited = True
        time.sleep(POLL_SECONDS)


def _lock(fd: int, first: int, wanted: int, total: int) -> list[int]:
    taken: list[int] = []
    for place in range(total):
        if len(taken) == wanted:
            break
        try:
            fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, first + place)
        except OSError:
            continue
        taken.append(place)
    return taken
