"""What a stand-in runs. Its arguments are the real program's name, and then that program's."""

import os
import signal
import sys

sys.path.insert(0, os.path.abspath(os.path.join(__file__, "../../../..")))

from gpuctl import terminal
from gpuctl.client import linux, programs
from gpuctl.client.variables import without_stand_ins
from gpuctl.protocol.wire import Refusal
from gpuctl.runner import command
from gpuctl.runner.containers import compose, daemonless, docker, podman
from gpuctl.runner.containers.engine import OUTSIDE, Engine, warn
from gpuctl.runner.containers.job import Job

_ADAPTERS = {
    "docker": docker.adapt,
    "docker-compose": compose.adapt_standalone,
    "podman": podman.adapt,
    "apptainer": daemonless.adapt_apptainer,
    "singularity": daemonless.adapt_apptainer,
    "enroot": daemonless.adapt_enroot,
}


def main() -> None:
    name, *arguments = sys.argv[1:]
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signals, environment = command.Signals(), linux.original_environment()
    try:
        outer = without_stand_ins(environment)
        engine = Engine(name, programs.locate(os.fsencode(name), outer), outer)
        if job := Job.from_variables(os.environ):
            arguments = _ADAPTERS[name](engine, job, arguments)
        elif {"run", "up"}.intersection(arguments):
            hint = "keep the variables whose names begin with GPUD_"
            warn(f"{name} cannot tell which job it is in, so its container is outside any: {OUTSIDE}", hint)
    except Refusal as refusal:
        terminal.complain(refusal)
        sys.exit(127 if refusal.code == "not-found" else 125)
    signals.restore()
    command.become(engine.path, list(map(os.fsencode, [name, *arguments])), engine.environment, b"/bin/sh")


if __name__ == "__main__":
    main()
