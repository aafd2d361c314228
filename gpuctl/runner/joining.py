"""`exec`: this process joins a running job, and becomes the command."""

import os
from typing import NoReturn

from gpuctl.client import programs
from gpuctl.client.daemons import LocalBackend
from gpuctl.client.job_request import JobRef
from gpuctl.client.variables import job_variables, share_defaults, thread_counts, with_stand_ins, without_job
from gpuctl.runner import command


def run(ref: JobRef, words: list[str], outer: dict[bytes, bytes]) -> NoReturn:
    """`outer` is the environment to which the job's variables are added."""
    backend, environment = LocalBackend(), with_stand_ins(without_job(outer))
    argv = list(map(os.fsencode, words)) or [programs.user_shell(environment)]
    path = programs.locate(argv[0], environment)
    grant = backend.join(ref)
    cpus = backend.job(JobRef(grant["job"]))["demand"]["cpus"]
    environment |= thread_counts(cpus, environment) | job_variables(grant["job"], grant["key"], grant, environment)
    environment |= share_defaults(grant, environment, argv)
    command.Signals().restore()
    command.become(path, argv, environment, programs.script_shell(environment))
