"""The system's ssh, with the user's own configuration, and a conversation with a program at its far end."""

import fcntl
import hashlib
import os
import select
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from gpuctl.client import connection, linux
from gpuctl.protocol import syscalls
from gpuctl.protocol.units import format_time, readable
from gpuctl.protocol.wire import Refusal
from gpuctl.remote.targets import Target

MAX_NOISE = 1 << 20  # from start-up files, before the greeting
MAX_LOGINS = 4  # at one time. sshd drops connections at random once ten have yet to log in (MaxStartups)
_OWN_SESSION = ("RemoteCommand=none", "ClearAllForwardings=yes", "PermitLocalCommand=no", "ForwardX11=no")
_NEEDS_A_PERSON = ("Permission denied", "Host key verification failed", "Too many authentication failures")
_FULL = "Session open refused by peer"  # the shared connection has reached sshd's MaxSessions


def _sockets() -> str | None:
    """A folder for shared connections, which no one else can enter."""
    folder = os.path.join(os.environ.get("XDG_RUNTIME_DIR") or "/tmp", f"gpud-ssh-{os.geteuid()}")
    with suppress(OSError):
        with suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        info = os.lstat(folder)
        plain = len(folder) < 64 and all(c.isalnum() or c in "/-_." for c in folder)  # ssh expands the path
        if plain and stat.S_ISDIR(info.st_mode) and info.st_uid == os.geteuid() and not info.st_mode & 0o077:
            return folder
    return None


@cache
def _settings(target: Target) -> list[str]:
    """The options to give ssh. The user's own configuration wins, and decides how host keys are checked."""
    assert target.host
    try:
        asked = subprocess.run(
            ["ssh", "-G", "--", target.host], stdin=subprocess.DEVNULL, capture_output=True, timeout=target.timeout
        )
    except subprocess.TimeoutExpired:
        raise _silent(target) from None
    except OSError as error:
        raise Refusal(f"cannot run ssh: {error.strerror}", "install OpenSSH's client") from None
    if asked.returncode:
        raise Refusal(f"cannot reach {target.name}: {_last_words(asked.stderr)}", "check ~/.ssh/config")
    theirs = dict(line.partition(" ")[::2] for line in readable(asked.stdout).splitlines())
    settings = list(_OWN_SESSION)
    if "controlpath" not in theirs and (folder := _sockets()):
        # ssh's own %C is the same for two hosts of one address behind different jump hosts.
        name = hashlib.sha256(asked.stdout).hexdigest()[:20]
        settings += ["ControlMaster=auto", f"ControlPath={folder}/{name}", "ControlPersist=10m"]
    if theirs.get("serveraliveinterval") == "0":
        settings += ["ServerAliveInterval=20", "ServerAliveCountMax=6"]
    return [word for setting in settings for word in ("-o", setting)]


def command(target: Target, program: str, *, tty: bool = False, log: int | None = None) -> list[str]:
    """With `log`, ssh writes its own messages to that open file, and leaves stderr to the program."""
    assert target.host
    mode = ["-t", "-e", "none", "-o", "LogLevel=QUIET"] if tty else ["-T"]
    if log is not None:
        # ssh closes the descriptors that it inherits. Above ERROR, it prints the server's banner on stderr.
        mode += ["-E", f"/proc/{os.getpid()}/fd/{log}", "-o", "LogLevel=ERROR"]
    return ["ssh", *mode, "-o", "BatchMode=yes", *_settings(target), "--", target.host, program]


@contextmanager
def turn_to_connect(target: Target) -> Iterator[None]:
    """Keeps this user's commands from all logging in to one host at once.

    ssh logs in whenever the shared connection is missing or full. A command that has waited for the target's timeout
    goes ahead without a turn, so one that is stopped or hangs blocks nobody for long.
    """
    lock = None
    if target.host and (folder := _sockets()):
        name = hashlib.sha256(target.host.encode()).hexdigest()[:20]
        with suppress(OSError):  # a full folder is no reason not to connect
            lock = _one_of([f"{folder}/{name}.{number}.lock" for number in range(MAX_LOGINS)], target.timeout)
    try:
        yield
    finally:
        if lock is not None:
            os.close(lock)


def _one_of(paths: list[str], seconds: float) -> int | None:
    """Locks whichever of the files is free first."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for path in paths:
            lock = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return lock
            except BlockingIOError:
                os.close(lock)
        time.sleep(0.02)
    return None


def _retire(target: Target) -> None:
    """Stop using the shared connection. It may be dead while the host is well, as after a change of network."""
    if not target.host:
        return
    for setting in _settings(target):
        if setting.startswith("ControlPath="):
            with suppress(OSError):
                os.unlink(setting.removeprefix("ControlPath="))


def _silent(target: Target) -> Refusal:
    hint = "see whether it is up; a slow one can be given a longer timeout in targets.toml"
    return connection.Down(f"cannot reach {target.name}: no answer within {format_time(target.timeout)}", hint)


def _last_words(said: bytes) -> str:
    lines = [line.strip() for line in readable(said).splitlines() if line.strip()]
    return "; ".join(lines[-2:])[-300:] or "the connection was closed"


def _tail(log: int) -> bytes:
    return os.pread(log, 4096, max(0, os.fstat(log).st_size - 4096))


def not_connected(target: Target, log: int) -> Refusal:
    """Why ssh did not start its program, from the messages that it wrote to the open file `log`."""
    name, host, said = target.name, target.host, _last_words(_tail(log))
    if not any(words in said for words in _NEEDS_A_PERSON):
        hint = f"try `ssh {host}`, and check the name against targets.toml"
        return connection.Down(f"cannot reach {name}: {said}", hint)
    if _FULL in readable(_tail(log)):
        why = f"cannot log in to {name} again, and the shared connection has all the sessions that sshd allows: {said}"
        return Refusal(why, "use `gpuctl submit`, log in with a key, or ask an admin to raise MaxSessions", "full")
    return Refusal(f"cannot log in to {name}: {said}", f"see that `ssh {host} true` works first", "login")


class Session:
    """`program` runs on the target's host, or here if it has none. It is ready once it has written `greeting`.

    A session has no lock. Its owner, a `Host` or a `Shell`, lets one thread use it at a time.
    """

    def __init__(
        self, target: Target, program: str, opening: bytes, greeting: bytes, env: dict[bytes, bytes] | None = None
    ) -> None:
        self.target, self.buffer = target, bytearray()
        self._program, self._env, self._ready = program, env, False
        try:
            self._begin(opening, greeting)
        except Refusal as refusal:
            if not (refusal.code in ("login", "full") and self._log_in(anew=refusal.code == "full")):
                raise
            self._begin(opening, greeting)
        self._ready = True

    def _begin(self, opening: bytes, greeting: bytes) -> None:
        with turn_to_connect(self.target):
            self._connect(opening, greeting)

    def _connect(self, opening: bytes, greeting: bytes) -> None:
        deadline = time.monotonic() + self.target.timeout
        argv = command(self.target, self._program) if self.target.host else self._program.split()
        # Not a pipe: a shared connection outlives this process, and may keep its stderr.
        self._said = syscalls.memfd_create("ssh")
        pipe = subprocess.PIPE
        try:
            # In a session of its own, Ctrl-C does not cut the line on which it is to be passed on.
            self._child = subprocess.Popen(
                argv, stdin=pipe, stdout=pipe, stderr=self._said, bufsize=0, env=self._env, start_new_session=True
            )
        except OSError as error:
            raise Refusal(f"cannot run {argv[0]}: {error.strerror}", "see `ulimit -u`, and your PATH") from None
        assert self._child.stdin
        assert self._child.stdout
        self._to, self._from = self._child.stdin, self._child.stdout
        os.set_blocking(self._to.fileno(), False)
        self.write(opening, deadline)
        self.until(greeting, deadline, MAX_NOISE)

    def _log_in(self, anew: bool) -> bool:
        """Let ssh ask for a password, a code or a new host's key. The connection is then shared."""
        alone = threading.current_thread() is threading.main_thread()
        if not (alone and self.target.host and os.isatty(0) and os.isatty(2) and linux.is_foreground()):
            return False
        if anew:
            _retire(self.target)
        argv = ["ssh", "-nT", *_settings(self.target), "--", self.target.host, "true"]
        return subprocess.run(argv, stdout=sys.stderr).returncode == 0

    def fileno(self) -> int:
        return self._from.fileno()

    def _await(self, fd: int, event: int, deadline: float) -> None:
        poll = select.poll()
        poll.register(fd, event)
        if not poll.poll(max(0, deadline - time.monotonic()) * 1000):
            self.close()
            _retire(self.target)
            raise self._lost("it has stopped answering") if self._ready else _silent(self.target)

    def write(self, data: bytes, deadline: float) -> None:
        if self.closed:
            raise self._lost("it was closed during another request")
        rest = memoryview(data)
        with suppress(BrokenPipeError):  # reading tells why
            while rest:
                self._await(self._to.fileno(), select.POLLOUT, deadline)
                rest = rest[self._to.write(rest) or 0 :]

    def read(self, deadline: float) -> None:
        """Add to `buffer`."""
        self._await(self.fileno(), select.POLLIN, deadline)
        if not (data := os.read(self.fileno(), 1 << 20)):
            raise self._ended()
        self.buffer += data

    def until(self, mark: bytes, deadline: float, most: int = sys.maxsize) -> bytes:
        """Take all up to the next `mark`."""
        begin = 0
        while (at := self.buffer.find(mark, begin)) < 0:
            if (begin := max(0, len(self.buffer) - len(mark))) > most:
                self.close()
                hint = "have its start-up files print nothing when there is no terminal"
                raise Refusal(f"cannot use {self.target.name}: your shell there prints without end", hint)
            self.read(deadline)
        before = bytes(self.buffer[:at])
        del self.buffer[: at + len(mark)]
        return before

    def _lost(self, why: str) -> Refusal:
        hint = f"try `ssh {self.target.host}`"
        return connection.Unanswered(f"lost the connection to {self.target.name}: {why}", hint)

    def _ended(self) -> Refusal:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(1)
        said, name = _last_words(_tail(self._said)), self.target.name
        if self._ready:
            refusal = self._lost(said)
        elif self._child.returncode in (126, 127) and not self.target.slurm:
            hint = f"install gpud there, or set gpuctl to its path under [{name}] in targets.toml"
            refusal = Refusal(f"cannot run gpuctl on {name}: {said}", hint)
        else:
            refusal = not_connected(self.target, self._said)
        self.close()
        return refusal

    @property
    def closed(self) -> bool:
        return self._to.closed

    @property
    def is_alive(self) -> bool:
        """False once it is closed, or its program has exited, as when the connection was lost while it was idle."""
        return not self.closed and self._child.poll() is None

    def close(self) -> None:
        if not self.closed:
            self._to.close()
            self._from.close()
            os.close(self._said)
            self._child.kill()
            self._child.wait()
