"""The command's own process: gives it back everything that Python changed, and executes it."""

from __future__ import annotations

import _signal
import errno
import os

from gpuctl import smallpack, terminal
from gpuctl.runner import linux
from gpuctl.units import readable
from gpuctl.wire import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


def original_environment() -> dict[bytes, bytes]:
    """What gpuctl was started with. `os.environ` is not that: Python adds LC_CTYPE in the C locale."""
    environment: dict[bytes, bytes] = {}
    raw = linux.read("/proc/self/environ")
    for entry in raw.split(b"\0"):
        if (equals := entry.find(b"=", 1)) > 0:
            environment.setdefault(entry[:equals], entry[equals + 1 :])
    return environment if raw or os.access("/proc/self/environ", os.R_OK) else dict(os.environb)


def shell(environment: dict[bytes, bytes]) -> bytes:
    return environment.get(b"SHELL") or b"/bin/sh"


def require_folder(folder: bytes) -> None:
    if not (os.path.isdir(folder) and os.access(folder, os.X_OK)):
        raise Refusal(f"cannot enter the folder {readable(folder)}", "check --chdir, and that you may enter it")


def warn_if_work_escapes(argv: list[bytes]) -> None:
    """These programs have the work done outside the job's cgroup."""
    words = [os.path.basename(word) for word in argv[:4]]
    program = next((word for word in words if word != b"sudo" and not word.startswith(b"-")), b"")
    if program in (b"docker", b"docker-compose"):
        terminal.say("warning: a container is not part of the job: it is not fenced, and `cancel` cannot end it")
        terminal.write(
            "hint: keep it in the foreground, and pass it this job's GPUs: "
            "gpuctl run -- sh -c 'exec docker run --rm --gpus \"$GPUD_DOCKER_GPUS\" IMAGE'\n"
        )
    elif program in (b"su", b"systemd-run"):
        terminal.say(f"warning: {program.decode()} leaves the job's fence, where GPU numbers mean other people's GPUs")
        terminal.write(f"hint: put it first, as in `{program.decode()} ... gpuctl run -- CMD`\n")
    elif program in (b"tmux", b"screen"):
        name = program.decode()
        terminal.say(f"warning: what you start in {name} runs outside the job, or is ended when you detach")
        terminal.write(f"hint: start {name} first, and use `gpuctl run` or `gpuctl shell` inside it\n")


def _candidates(program: bytes, environment: dict[bytes, bytes]) -> list[bytes]:
    if b"/" in program or not program:
        return [program]
    folders = environment.get(b"PATH", b"/usr/local/bin:/usr/bin:/bin").split(b":")
    return [(folder or b".") + b"/" + program for folder in folders]


def _cannot_run(program: bytes, number: int, exists: bool) -> Refusal:
    what = f"cannot run {os.fsdecode(program)!r}"
    if number == errno.ENOENT and exists:
        return Refusal(f"{what}: its interpreter was not found", "check its #! line, also for a CR", "not-found")
    if number != errno.ENOENT:
        hint = "name a file that you may execute (`chmod +x` makes it one)" if number == errno.EACCES else ""
        return Refusal(f"{what}: {os.strerror(number)}", hint or "check the command", "not-executable")
    if b"=" in program.split(b" ")[0]:
        hint = "set variables before gpuctl, as in `NAME=value gpuctl run -- CMD`"
    elif b" " in program:
        hint = "leave out the quotes, or use `gpuctl run -- sh -c '...'` for a shell command"
    elif b"/" not in program and os.path.isfile(program):
        hint = f"write ./{os.fsdecode(program)} for a file in this folder"
    else:
        hint = "check its spelling and your PATH; aliases and shell functions are not programs"
    return Refusal(f"{what}: command not found", hint, "not-found")


def locate(program: bytes, environment: dict[bytes, bytes], folder: bytes = b"") -> bytes:
    """The file to execute. A mistyped command is refused now, and not after hours in the queue."""
    number = errno.ENOENT
    for path in (os.path.join(folder, candidate) for candidate in _candidates(program, environment) if candidate):
        if not os.access(path, os.F_OK):
            continue
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
        if os.path.isfile(path) or b"/" in program:
            number = errno.EACCES
    raise _cannot_run(program, number, exists=False)


class Signals:
    """The dispositions and mask that the caller gave gpuctl."""

    def __init__(self) -> None:
        self._mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
        # Children of a process that ignores SIGCHLD leave no exit status.
        self._child = _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
        # Python ignores SIGPIPE and SIGXFSZ before any code can see how they stood. A shell passes on what
        # it ignores itself. Other parents, Python among them, put back the default for their children.
        name, fields = linux.stat(os.getppid())
        self._parent_ignores = int(fields[33]) if fields and name in linux.SHELLS else 0

    def restore(self) -> None:
        _signal.signal(_signal.SIGCHLD, self._child)
        for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
            if not self._parent_ignores >> (number - 1) & 1:
                _signal.signal(number, _signal.SIG_DFL)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, self._mask)


def await_gate(
    gate: int, path: bytes | None, argv: list[bytes], environment: dict[bytes, bytes], signals: Signals
) -> NoReturn:
    """Become the command once the job's variables arrive. If the gate closes first, nothing runs."""
    signals.restore()
    variables = os.read(gate, 1 << 16)
    if not variables:
        os._exit(125)
    become(path, argv, environment | smallpack.unpackb(variables))


def become(path: bytes | None, argv: list[bytes], environment: dict[bytes, bytes]) -> NoReturn:
    try:
        path = path or locate(argv[0], environment)
        try:
            os.execve(path, argv, environment)
        except OSError as error:
            # As in a shell, a text file with no #! line is a shell script.
            if error.errno != errno.ENOEXEC or b"\0" in _first_line(path):
                raise
            os.execve(b"/bin/sh", [b"/bin/sh", path, *argv[1:]], environment)
    except OSError as error:
        refusal = _cannot_run(argv[0], error.errno or 0, os.path.isfile(path or b""))
    except Refusal as error:
        refusal = error
    terminal.complain(refusal)
    os._exit(127 if refusal.code == "not-found" else 126)


def _first_line(path: bytes) -> bytes:
    with open(path, "rb") as file:
        return file.readline(256)
