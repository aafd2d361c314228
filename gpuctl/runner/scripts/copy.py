"""The private folder in which a job's script lies while it runs. The keeper makes it as the job's owner.

    NAME            the script, under its own name
    .gpud/bin/      stand-ins for Slurm's commands and for `module`
    .gpud/srun/     that for srun, apart because some libraries take an srun on the PATH for a cluster
    .gpud/bash_env  what each bash of the job reads first
    .gpud/failed, .gpud/steps, .gpud/locks   written by the stand-ins

The keeper holds a lock on the folder. That keeps systemd-tmpfiles away, and shows which folders have lost their keeper.
"""

from __future__ import annotations

import fcntl
import os
import sys
import time

from gpuctl.client import programs
from gpuctl.client.variables import OUTER_BASH_ENV, SCRIPT_FILES
from gpuctl.protocol.wire import Refusal

PLACES = (b"/tmp", b"/var/tmp", b"/dev/shm")
PREFIX = b"gpud-script-"
UNLOCKED_SECONDS = 60  # a folder is locked long before this has passed
SLURM_COMMANDS = (b"sbatch", b"salloc", b"scancel", b"scontrol", b"squeue", b"sacct", b"sstat", b"sinfo")
MODULE_COMMANDS = (b"module", b"ml")
_STAND_IN = (
    b"import sys; sys.path[:] = sys.argv.pop(1).split(':'); from gpuctl.runner.scripts.stand_ins import main; main()"
)
# The task variables are not exported: a script may use them, but Lightning and JAX would take them for a cluster.
_BASH_ENV = b"""\
if [ -f "${GPUD_OUTER_BASH_ENV-}" ]; then . "$GPUD_OUTER_BASH_ENV"; fi
if [ -f "${MODULESHOME-}/init/bash" ] && ! declare -F module >/dev/null; then . "$MODULESHOME/init/bash"; fi
: "${SLURM_NTASKS=%(tasks)d}" "${SLURM_NPROCS=%(tasks)d}" "${SLURM_PROCID=0}" "${SLURM_LOCALID=0}"
# /etc/profile may have set the PATH anew.
case :$PATH: in *:%(files)s/bin:*) ;; *) PATH=%(files)s/bin:$PATH ;; esac
case :$PATH:${SLURM_STEP_ID+step:} in *:%(files)s/srun:* | *:step:) ;; *) PATH=%(srun_path)s$PATH ;; esac
command_not_found_handle() {
    if [ -x "%(files)s/bin/$1" ]; then exec "%(files)s/bin/$1" "${@:2}"; fi
    if [ "$1" = srun ]; then exec %(files)s/srun/srun "${@:2}"; fi
    echo "$0: line ${BASH_LINENO[0]}: $1: command not found" >&2
    return 127
}
"""


class Copy:
    def __init__(self, name: bytes, text: bytes, tasks: int, environment: dict[bytes, bytes]) -> None:
        self._text, self._environment = text, environment
        self._needs_srun_on_path = _needs_srun_on_path(text, environment)
        self._folder = _new_folder()
        self._lock = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        self._files = self._folder + b"/.gpud"
        name = os.path.basename(name)
        self._path = os.path.join(self._folder, b"script" if name in (b"-", b".gpud") else name)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            self._fill(tasks)
        except OSError as error:
            self.remove()
            raise Refusal(f"cannot write its script in {os.fsdecode(self._folder)}: {error.strerror}") from None

    def _fill(self, tasks: int) -> None:
        _write(self._path, self._text, 0o500)
        for folder in (b"", b"/bin", b"/srun"):
            os.mkdir(self._files + folder)
            os.chmod(self._files + folder, 0o700)  # whatever the umask
        for name in (b"failed", b"steps", b"locks"):
            _write(b"%s/%s" % (self._files, name), b"", 0o600)
        srun_path = self._files + b"/srun:" if self._needs_srun_on_path else b""
        values = {b"files": self._files, b"tasks": tasks, b"srun_path": srun_path}
        _write(self._files + b"/bash_env", _BASH_ENV % values, 0o400)
        self._write_stand_in(b"srun", b"srun")
        for name in SLURM_COMMANDS:
            self._write_stand_in(b"bin", name)
        for name in MODULE_COMMANDS:
            if not _is_on_path(name, self._environment):
                self._write_stand_in(b"bin", name)
        os.chmod(self._folder, 0o500)  # a script that writes beside itself should fail, and not lose its results

    def _write_stand_in(self, folder: bytes, name: bytes) -> None:
        # dash would drop the functions that a script has exported.
        shell = b"/bin/bash -p" if os.path.exists(b"/bin/bash") else b"/bin/sh"
        path = os.fsencode(":".join(filter(None, sys.path)))
        words = [os.fsencode(sys.executable), b"-ISB", b"-c", _STAND_IN, path, self._files, name]
        quoted = b" ".join(b"'" + word.replace(b"'", b"'\\''") + b"'" for word in words)
        _write(b"%s/%s/%s" % (self._files, folder, name), b'#!%s\nexec %s "$@"\n' % (shell, quoted), 0o500)

    def command(self, arguments: list[bytes]) -> list[bytes]:
        """A script with no #! line is for bash, as nearly all batch scripts are."""
        if self._text.startswith(b"#!"):
            return [self._path, *arguments]
        return [b"/bin/bash" if os.path.exists(b"/bin/bash") else b"/bin/sh", self._path, *arguments]

    def variables(self) -> dict[bytes, bytes]:
        """Those that lead the job to this folder. `without_job` takes them out again."""
        folders = [self._files + b"/bin", self._environment.get(b"PATH", os.defpath.encode())]
        if self._needs_srun_on_path:
            folders.insert(0, self._files + b"/srun")
        variables = {SCRIPT_FILES: self._files, b"PATH": b":".join(folders), b"BASH_ENV": self._files + b"/bash_env"}
        if b"BASH_ENV" in self._environment:
            variables[OUTER_BASH_ENV] = self._environment[b"BASH_ENV"]
        return variables

    def has_failed(self) -> bool:
        """Whether a stand-in could not do what the script asked of it."""
        try:
            return os.path.getsize(self._files + b"/failed") > 0
        except OSError:
            return False

    def remove(self) -> None:
        _remove(self._folder)
        os.close(self._lock)


def is_for_bash(text: bytes) -> bool:
    """Whether its interpreter reads BASH_ENV."""
    words = b" ".join(programs.interpreter(text)).split()
    return not words or (b"bash" in map(os.path.basename, words) and not {b"-p", b"--posix"}.intersection(words))


def _needs_srun_on_path(text: bytes, environment: dict[bytes, bytes]) -> bool:
    """bash finds the stand-in without that, for a line that begins with srun. A real srun must be hidden."""
    lines = [line.strip() for line in text.split(b"\n") if b"srun" in line and not line.lstrip().startswith(b"#")]
    if is_for_bash(text):
        lines = [line for line in lines if not line.startswith(b"srun ")]
    return bool(lines) or _is_on_path(b"srun", environment) or os.access(b"/usr/bin/srun", os.X_OK)


def _is_on_path(name: bytes, environment: dict[bytes, bytes]) -> bool:
    try:
        programs.locate(name, environment)
    except Refusal:
        return False
    return True


def _write(path: bytes, content: bytes, mode: int) -> None:
    with open(path, "xb") as file:
        file.write(content)
        os.fchmod(file.fileno(), mode)


def _new_folder() -> bytes:
    """Not under TMPDIR, which may be the job's own to empty, or on a disk that has no locks."""
    why = "programs may not be run from there"
    for place in PLACES:
        folder = b"%s/%s%d-%s" % (place, PREFIX, os.geteuid(), os.urandom(8).hex().encode())
        try:
            if not os.statvfs(place).f_flag & os.ST_NOEXEC:
                _remove_abandoned(place)
                os.mkdir(folder, 0o700)
                os.chmod(folder, 0o700)
                return folder
        except OSError as error:
            why = error.strerror or why
    raise Refusal(f"cannot write its script in /tmp, /var/tmp or /dev/shm: {why}")


def _remove_abandoned(place: bytes) -> None:
    """This user's folders whose keepers were killed."""
    for name in os.listdir(place):
        if not name.startswith(b"%s%d-" % (PREFIX, os.geteuid())):
            continue
        try:
            fd = os.open(os.path.join(place, name), os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError:
            continue
        try:
            facts = os.fstat(fd)
            if facts.st_uid == os.geteuid() and facts.st_mtime < time.time() - UNLOCKED_SECONDS:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(os.path.join(place, name))
        except OSError:
            pass  # its job is running
        finally:
            os.close(fd)


def _remove(folder: bytes) -> None:
    """Root can write even there. So a folder that holds more than the script stays, with all of that."""
    try:
        os.chmod(folder, 0o700)
        for parent, _, names in os.walk(folder + b"/.gpud", topdown=False):
            for name in names:
                os.unlink(os.path.join(parent, name))
            os.rmdir(parent)
        if len(names := os.listdir(folder)) == 1:
            os.unlink(os.path.join(folder, names[0]))
        os.rmdir(folder)
    except OSError:
        pass
