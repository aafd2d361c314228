"""The steps of `submit` that differ for a script, once its directives are options."""

import os

from gpuctl.client import linux, programs
from gpuctl.client.commands import cautions, commandline
from gpuctl.client.job_request import JobRequest
from gpuctl.client.notes import Note, warning
from gpuctl.protocol import templates
from gpuctl.protocol.replies import Message
from gpuctl.protocol.units import readable
from gpuctl.protocol.wire import Refusal

_LOGIN_PATH = b"/usr/local/bin:/usr/bin:/bin"
# With --export=NONE, Slurm gives a job the variables of a fresh login. These stand for them.
_OF_A_LOGIN = (b"HOME", b"USER", b"LOGNAME", b"SHELL", b"LANG", b"TZ", b"BASH_ENV", b"PYTHONUNBUFFERED")
_PREFIXES_OF_A_LOGIN = (b"GPUD_", b"XDG_", b"LC_", b"MODULE", b"LMOD_")


def is_for_a_shell(text: bytes) -> bool:
    words = b" ".join(programs.interpreter(text)).split() or [b"sh"]
    return any(os.path.basename(word) in commandline.POSIX_SHELLS for word in words)


def warnings(request: JobRequest, is_sweep: bool) -> list[Note]:
    """About the script's text, as a command would get them."""
    text = request.script_content["text"]
    notes = cautions.of_commands(request, [[b"sh", b"-c", text]]) if is_for_a_shell(text) else []
    variables = {name: templates.variable(name).decode() for axis in request.axes for name in axis["names"]}
    if is_sweep:
        variables.setdefault("task", "GPUD_TASK_ID")
    commands = b"\n".join(line for line in text.split(b"\n") if not line.lstrip().startswith(b"#"))
    unfilled = [name for name in map(os.fsdecode, templates.names_in(commands)) if name in variables]
    if unfilled and is_for_a_shell(text):
        hint = f"write ${variables[unfilled[0]]} there, or give it as an argument after the script's name"
        notes.append(warning(f"{{{unfilled[0]}}} inside the script is not replaced", hint))
    return notes


def exported(request: JobRequest, environment: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """The variables that the script's --export lets the job have."""
    listed = request.script_content["exported"]
    if listed is None:
        return environment
    names = {*_OF_A_LOGIN, *listed, *dict(request.env)}
    kept = {name: environment[name] for name in environment if name in names or name.startswith(_PREFIXES_OF_A_LOGIN)}
    return {b"PATH": _LOGIN_PATH} | kept


def check(request: JobRequest, folder: bytes, environment: dict[bytes, bytes]) -> None:
    """Refuse a #! line whose interpreter is missing."""
    program, argument = programs.interpreter(request.script_content["text"])
    needed = [os.path.join(b".", program)] if program else []
    if os.path.basename(program) == b"env" and argument and not argument.startswith(b"-"):
        needed.append(argument)
    for each in needed:
        try:
            programs.locate(each, environment, folder)
        except Refusal as refusal:
            why = f"the interpreter of its #! line, {readable(each)!r}, cannot be run"
            hint = "correct that line, as in #!/bin/bash, or activate the environment that has it"
            raise Refusal(f"cannot submit {readable(request.command[0])}: {why}", hint, refusal.code) from None


def for_keeper(request: JobRequest, folder: bytes) -> Message:
    """The payload's `script`. A job from another host comes with the folder that stands for the caller's."""
    origin = {"submit_folder": linux.current_folder() or folder, "submit_host": os.fsencode(os.uname().nodename)}
    return origin | request.script_content
