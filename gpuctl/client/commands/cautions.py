"""Warnings about a command that is accepted, but is unlikely to do what was meant."""

from __future__ import annotations

import os
import stat

from gpuctl.client import linux, programs
from gpuctl.client.commands import commandline, escapes, launchers
from gpuctl.client.notes import Note, warning
from gpuctl.protocol.units import readable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.client.job_request import JobRequest

_LONG_DASHES = ("\N{EN DASH}".encode(), "\N{EM DASH}".encode())
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()
_DIRECTIVES_WITHIN = 1 << 14  # bytes from the start of a script
_MAY_BE_PLACEHOLDERS = (b"{", b"%", b"$GPUD_", b"SLURM_")


def of_commands(request: JobRequest, argvs: list[list[bytes]], folder: bytes = b"") -> list[Note]:
    """For `run` and `submit` alike. They hold for a job on another host too."""
    commands = [inner for argv in argvs for inner in commandline.commands(argv)]
    least, most = request.gpu_range
    notes = escapes.warnings(commands) + launchers.shared_port_warnings(commands, most or least)
    if not request.script:
        notes += _of_directives(argvs, folder)
    pasted = [word for argv in argvs for word in argv if _is_pasted_option(word)]
    if pasted:
        text = f"{readable(pasted[0])!r} has a long dash or a no-break space, so it is not read as an option"
        notes.append(warning(text, "type it again; a word processor or a web page may have changed it"))
    return notes + _of_variables(request)


def _of_variables(request: JobRequest) -> list[Note]:
    notes = []
    for name, value in request.env:
        later_words = value.replace(b",", b" ").split()[1:]
        if name == b"CUDA_VISIBLE_DEVICES":
            text = "--env CUDA_VISIBLE_DEVICES has no effect, because it is set to the job's own GPUs"
            notes.append(warning(text, "choose GPUs with --gpu-ids, or their number with -n"))
        elif any(map(_looks_like_variable, later_words)):
            text = f"--env sets only {readable(name)}, to {readable(value)!r}"
            notes.append(warning(text, "give each variable an --env of its own, unless that is meant"))
    if request.error and _looks_like_variable(os.fsencode(request.error)):
        text = f"-e names a file for stderr, so it goes to one called {request.error!r}"
        notes.append(warning(text, "set a variable with --env"))
    return notes


def _looks_like_variable(word: bytes) -> bool:
    """Values such as a=1,b=2 are common, so only a name in capitals counts."""
    name, equals, _ = word.partition(b"=")
    return bool(equals) and name.isupper() and name.replace(b"_", b"").isalnum()


def _is_pasted_option(word: bytes) -> bool:
    if word.startswith(_LONG_DASHES) and word[3:4].isalpha():
        return True
    return b" " not in word and _NO_BREAK_SPACE in word and (word.startswith(b"-") or _NO_BREAK_SPACE + b"-" in word)


def of_submitted(request: JobRequest, argvs: list[list[bytes]], is_sweep: bool) -> list[Note]:
    notes = of_commands(request, argvs, os.fsencode(request.chdir or ""))
    for argv in argvs:
        # Only a Python inside a shell's text needs the warning. Any other is given -u.
        in_shell_text = commandline.commands(argv)[len(commandline.chain(argv)) :]
        if any(map(commandline.ignores_python_variables, in_shell_text)):
            notes.append(_buffering_warning("`python -I` or `-E`"))
            break
    output = os.fsencode(f"{request.output or ''} {request.error or ''}")
    text = b" ".join([output, *(value for _, value in request.env), *(word for argv in argvs for word in argv)])
    if request.axes or request.overwrite or b"$" in output or any(mark in text for mark in _MAY_BE_PLACEHOLDERS):
        from gpuctl.client.commands import placeholders  # only now, because it imports `re`

        notes += placeholders.warnings(request, argvs, is_sweep)
    return notes


def _buffering_warning(what: str) -> Note:
    return warning(f"{what} ignores PYTHONUNBUFFERED, so the log will lag, and lose its end at a kill", "add -u")


def of_first_line(program: bytes, folder: bytes) -> list[Note]:
    """For a submitted script that begins as `#!/usr/bin/python3 -I` does."""
    line = b" ".join(programs.interpreter(programs.head(os.path.join(folder, program)))).split()
    if b"/" in program and line and commandline.ignores_python_variables(line):
        return [_buffering_warning(f"the #! line of {readable(program)}")]
    return []


def of_scripts(argv: list[bytes], folder: bytes = b"") -> list[Note]:
    """For a script with Windows line ends that is run by a shell, or behind a wrapper. It may work in part."""
    for script in _scripts(argv):
        if programs.has_windows_line_ends(os.path.join(folder, script)):
            name = readable(script)
            return [
                warning(f"{name} has Windows line ends (CR), which a shell misreads", programs.line_ends_hint(name))
            ]
    return []


def _scripts(argv: list[bytes]) -> list[bytes]:
    """The files that the command runs by their paths, or gives to a shell."""
    found = []
    for inner in commandline.commands(argv):
        if commandline.program(inner) in commandline.POSIX_SHELLS:
            options, operands = commandline.shell_options(inner)
            found += operands[:1] if b"-c" not in options else []
        elif b"/" in inner[0]:
            found.append(inner[0])
    return found


def _of_directives(argvs: list[list[bytes]], folder: bytes) -> list[Note]:
    """For a batch script that is run as a plain command. With --on, the file here stands for the one there."""
    for script in dict.fromkeys(each for argv in argvs for each in [*_scripts(argv), *argv[:1]]):
        start = b"\n" + _start_of_text(os.path.join(folder, script))
        for mark in ("#SBATCH", "#GPUD"):
            if f"\n{mark} ".encode() in start or f"\n{mark}\t".encode() in start:
                name = readable(script)
                hint = f"to have them obeyed, use `gpuctl submit --script {name}`"
                return [warning(f"{name} has {mark} lines, which are only comments without --script", hint)]
    return []


def _start_of_text(path: bytes) -> bytes:
    """Empty for what is no text file."""
    start = programs.head(path)
    if not start or b"\0" in start:
        return b""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(_DIRECTIVES_WITHIN)
    except OSError:
        return b""


def of_input(request: JobRequest) -> list[Note]:
    """For input that was sent to `gpuctl submit`, and meant for its job. It is never read: a loop may need the rest."""
    if not request.command or (request.script and request.command[0] in commandline.STDIN_NAMES):
        return []  # the input may be the --file, or the script
    if commandline.reads_program_from_stdin(request.command) and not request.tty:
        return []  # such a command is refused
    if not _is_given_input():
        return []
    hint = "put the input in a file, and redirect it inside the job: sh -c 'CMD < FILE'"
    return [warning("a submitted job does not get the input of `gpuctl submit`", hint)]


def _is_given_input() -> bool:
    """Whether stdin was redirected for this very command, and not for a loop or script around it."""
    try:
        ours = os.fstat(0)
        if stat.S_ISREG(ours.st_mode):
            return ours.st_size > 0 and os.lseek(0, 0, os.SEEK_CUR) == 0
        if stat.S_ISFIFO(ours.st_mode) and linux.shell_of(os.getppid()):
            return not os.path.samestat(ours, os.stat(f"/proc/{os.getppid()}/fd/0"))
    except OSError:
        pass  # stdin is closed, or the shell is someone else's
    return False
