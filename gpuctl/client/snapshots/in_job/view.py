"""Tells whether a path is frozen, and where its copy is. locate.sh does the same for shells."""

from __future__ import annotations

import os
import stat

# These are kept from before files.py wraps them.
_stat, _lstat, _open, _mkdir, _listdir = os.stat, os.lstat, os.open, os.mkdir, os.listdir

SNAPSHOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
FILES = SNAPSHOT + "/files"
SHELL_SCRIPTS = SNAPSHOT + "/shell"
BYTECODE = SNAPSHOT + "/bytecode"
PYTHON_PATH = SNAPSHOT + "/python"
WRITTEN = os.path.dirname(SNAPSHOT) + "/written"
ROOT = os.readlink(SNAPSHOT + "/source")
SUBMITTED = int(os.environ.get("GPUD_SNAPSHOT_TIME") or 0)  # in nanoseconds, by the clock of the snapshot's disk
_MAX_REMEMBERED = 10_000

_folders: dict[str, str | None] = {}
_said: set[str] = set()


def say(text: str) -> None:
    """Put a line in the job's log, once."""
    if text in _said:
        return
    _said.add(text)
    try:
        os.write(2, os.fsencode(f"gpud: {text}\n"))
    except OSError:
        pass  # stderr is closed


def status(path: str) -> os.stat_result | None:
    """Of the file that is really there."""
    try:
        return _stat(path)
    except (OSError, ValueError):
        return None


def is_folder(path: str) -> bool:
    found = status(path)
    return found is not None and stat.S_ISDIR(found.st_mode)


def absolute(path: object) -> str | None:
    """None for what is not a path, such as a descriptor."""
    if not isinstance(path, (str, bytes, os.PathLike)):
        return None
    text = os.fsdecode(path)
    if not text or text.startswith("/"):
        return text or None
    try:
        return f"{os.getcwd()}/{text}"
    except OSError:
        return None


def resolved(path: str, links_left: int = 40) -> str:
    """As os.path.realpath of an absolute path, which would call the wrapped os.lstat."""
    done = ""
    for name in path.split("/"):
        if name == "..":
            done = done.rpartition("/")[0]
        elif name not in ("", "."):
            try:
                target = os.readlink(f"{done}/{name}") if links_left else None
            except (OSError, ValueError):
                target = None
            done = f"{done}/{name}" if target is None else resolved(os.path.join(done + "/", target), links_left - 1)
    return done


def _find_folder(path: str) -> str | None:
    # The path is tried as it is written first, since a link in it may have been changed after the submit.
    candidates = [] if "/.." in path else [os.path.normpath(path + "/.")]
    for candidate in [*candidates, resolved(path)]:
        if (candidate + "/").startswith(ROOT + "/") and is_folder(FILES + candidate[len(ROOT) :]):
            return candidate[len(ROOT) :]
    return None


def _folder(path: str) -> str | None:
    if path not in _folders:
        if len(_folders) > _MAX_REMEMBERED:
            _folders.clear()
        _folders[path] = _find_folder(path)
    return _folders.get(path)


def frozen_folder(path: object) -> str | None:
    """The folder's name in the snapshot, such as "/src", or "" for the top. None if it has no frozen file."""
    whole = absolute(path)
    return None if whole is None else _folder(whole)


def copied_file(path: object) -> str | None:
    """The file's name in the snapshot, such as "/src/train.py". None if it was not copied."""
    whole = absolute(path)
    if whole is None:
        return None
    above, _, last = whole.rpartition("/")
    folder = _folder(above)
    if folder is None:
        return None
    copy = status(f"{FILES}{folder}/{last}")
    return f"{folder}/{last}" if copy and stat.S_ISREG(copy.st_mode) else None


def frozen_file(path: object) -> str | None:
    """As `copied_file`, but None for a file that a job has written since the submit."""
    name = copied_file(path)
    if name is None:
        return None
    mark = status(WRITTEN + name)
    return None if mark and mark.st_mtime_ns >= SUBMITTED else name


def mark_written(name: str) -> None:
    """From now on, every job that was submitted until now reads this file live."""
    try:
        make_folders(os.path.dirname(WRITTEN + name))
        os.close(_open(WRITTEN + name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
    except OSError as error:
        say(f"cannot note that the job writes {name[1:]}, so it will read it as submitted: {error.strerror}")


def make_folders(path: str) -> None:
    """As os.makedirs, which would call the wrapped functions."""
    if path and not is_folder(path):
        make_folders(os.path.dirname(path))
        try:
            _mkdir(path)
        except FileExistsError:
            pass  # another process has just made it


def frozen_names(folder: str) -> list[str]:
    return _listdir(FILES + folder)


def is_new_source(path: str) -> bool:
    """Whether it is a Python file that is not in the snapshot, and was saved after the submit."""
    if not path.endswith(".py") or copied_file(path):
        return False
    found = status(path)
    return found is not None and found.st_mtime_ns > SUBMITTED
