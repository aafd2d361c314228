"""`exec`: this process joins a running job, and becomes the command."""

from __future__ import annotations

import os

from gpuctl import client
from gpuctl.runner import command
from gpuctl.runner.variables import job_variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from gpuctl.client import Message


def run(where: Message, words: list[str], outer: dict[bytes, bytes] | None = None) -> NoReturn:
    environment = command.original_environment() if outer is None else outer
    argv = list(map(os.fsencode, words)) or [command.shell(environment)]
    path = command.locate(argv[0], environment)
    grant = client.call("join", where)
    command.Signals().restore()
    command.become(path, argv, environment | job_variables(grant["job"], grant["key"], grant, environment))
