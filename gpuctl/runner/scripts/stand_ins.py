"""What a script gets when it calls a command of Slurm's, or `module`. A running job loads this module by name.

The real commands must stay out of reach: to them, this job's id means some other job.
"""

import os
import signal
import sys
from typing import NoReturn

from gpuctl import terminal
from gpuctl.client import linux
from gpuctl.protocol.wire import Refusal
from gpuctl.runner.scripts import srun

_ONLY_REPORT = ("squeue", "sacct", "sstat", "sinfo")
_INSTEAD = {
    "sbatch": "use `gpuctl submit --script`",
    "salloc": "leave it out: the job has its resources",
    "scancel": "use `gpuctl cancel`",
    "scontrol": "use `gpuctl update`; to run again, submit with --retries and exit with an error",
}


def main() -> NoReturn:
    files, name, *arguments = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        status = _run(files, name, arguments)
    except Refusal as refusal:
        # The script may well go on, and exit with 0. The keeper must not take that for success.
        terminal.complain(Refusal(f"{refusal.message}; the job will count as failed", refusal.hint))
        with open(os.path.join(files, "failed"), "a") as failed:
            failed.write(f"{name}\n")
        status = 125
    sys.exit(status)


def _run(files: str, name: str, arguments: list[str]) -> int:
    if name == "srun":
        return srun.run(files, arguments, linux.original_environment())
    if name in ("module", "ml"):
        return _module(name, arguments)
    words = [word for word in arguments if not word.startswith("-")]
    if name == "scontrol" and words[:1] == ["show"] and _show(words[1:]):
        return 0
    if name in _ONLY_REPORT or (name == "scontrol" and words[:1] in (["show"], ["write"], ["listpids"])):
        terminal.say(f"`{name}` has nothing to report, since this job does not run on Slurm")
        return 1
    raise Refusal(f"cannot run `{' '.join([name, *arguments])}`: this job does not run on Slurm", _INSTEAD[name])


def _module(name: str, arguments: list[str]) -> int:
    command = " ".join([name, *arguments])
    if "MODULESHOME" in os.environ:
        why = "this machine has modules, but the script's shell has not set them up"
        raise Refusal(f"cannot run `{command}`: {why}", "begin the script with #!/bin/bash")
    terminal.say(f"ignoring `{command}`: this machine has no modules")
    return 0


def _show(words: list[str]) -> bool:
    """The questions that scripts ask of scontrol about their own job. False for any other."""
    host, job = os.environ.get("SLURM_JOB_NODELIST", ""), os.environ.get("SLURM_JOB_ID", "")
    if words[:1] in (["hostname"], ["hostnames"], ["hostlist"]) and words[1:] in ([], [host]):
        terminal.emit(f"{host}\n")
    elif words in (["job", job], ["jobid", job], [f"job={job}"]):
        lines = [
            f"JobId={job} JobName={os.environ.get('SLURM_JOB_NAME', '')}",
            f"JobState=RUNNING Restarts={os.environ.get('SLURM_RESTART_COUNT', 0)}",
            f"NodeList={host} NumNodes=1 NumCPUs={os.environ.get('SLURM_CPUS_ON_NODE', 1)}",
            f"Command={os.environ.get('GPUD_SCRIPT', '')}",
        ]
        terminal.emit(os.fsencode("\n   ".join(lines) + "\n"))
    else:
        return False
    return True
