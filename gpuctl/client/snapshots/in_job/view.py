"""Tells whether a path is frozen, and where its copy is. locate.sh does the same for shells."""

from __future__ import annotations

import os
import stat

# These are kept from before files.py wraps them.
_stat, _readlink, _open, _mkdir, _listdir = os.stat, os.readlink, os.open, os.mkdir, os.listdir

SNAPSHOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
FILES = SNAPSHOT + "/files"
SHELL_SCRIPTS = SNAPSHOT + "/shell"
BYTECODE = SNAPSHOT + "/bytecode"
PYTHON_PATH = SNAPSHOT + "/python"
WRITTEN = os.path.dirname(SNAPSHOT) + "/written"
ROOT = os.readlink(SNAPSHOT + "/source")
SUBMITTED = int(os.environ.get("GPUD_SNAPSHOT_TIME") or 0)  # in nanoseconds, by the clock of the snapshot's disk
_SOURCE_SUFFIXES = (".py", ".yaml", ".yml")
_SETTINGS_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet")
_SETTINGS_WORDS = ("conf", "cfg", "setting", "param")  # one is in the path of a JSON file that has settings
_MAX_REMEMBERED = 10_000
_MAX_LINKS = 40  # in one path, as in Linux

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


def resolved(path: str) -> str:
    """As os.path.realpath of an absolute path, which would call the wrapped os.lstat."""
    done, to_do, links = "", path.split("/"), 0
    while to_do:
        name = to_do.pop(0)
        if name == "..":
            done = done.rpartition("/")[0]
        elif name not in ("", "."):
            target = _link_target(f"{done}/{name}") if links < _MAX_LINKS else None
            if target is None:
                done = f"{done}/{name}"
                continue
            links += 1
            to_do[:0] = target.split("/")
            if target.startswith("/"):
                done = ""
    return done


def _link_target(path: str) -> str | None:
    try:
        return _readlink(path)
    except (OSError, ValueError):
        return None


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


def _name_of(path: object) -> str | None:
    """The name that a file has, or would have, in the snapshot. None if its folder has no frozen file."""
    whole = absolute(path)
    if whole is None:
        return None
    above, _, last = whole.rpartition("/")
    folder = _folder(above)
    return None if folder is None else f"{folder}/{last}"


def name_of_source(path: object) -> str | None:
    """As `_name_of`, for a Python file."""
    name = _name_of(path)
    return name if name and name.endswith(".py") else None


def name_of_settings(path: object) -> str | None:
    """As `_name_of`, for a file of settings."""
    name = _name_of(path) or ""
    is_json = name.endswith(".json") and any(word in name.lower() for word in _SETTINGS_WORDS)
    return name if is_json or name.endswith(_SETTINGS_SUFFIXES) else None


def copied_file(path: object) -> str | None:
    """The file's name in the snapshot, such as "/src/train.py". None if it was not copied."""
    name = _name_of(path)
    copy = status(FILES + name) if name else None
    return name if copy and stat.S_ISREG(copy.st_mode) else None


def frozen_file(path: object) -> str | None:
    """As `copied_file`, but None for a file that a job has written since the submit."""
    name = copied_file(path)
    return None if name is None or _is_written(name) else name


def _is_written(name: str) -> bool:
    mark = status(WRITTEN + name)
    return mark is not None and mark.st_mtime_ns >= SUBMITTED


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


def folder_of_source(path: object) -> str | None:
    """As `frozen_folder`, for one with code or settings. Only such a one is still there once it is deleted.

    Another may be one that the job removes and makes anew.
    """
    folder = frozen_folder(path)
    if folder is None:
        return None
    for _, _, names in os.walk(FILES + folder):
        if any(name.endswith(_SOURCE_SUFFIXES) for name in names):
            return folder
    return None


def frozen_names(folder: str) -> list[str]:
    return _listdir(FILES + folder)


def is_new_source(path: str) -> bool:
    name = name_of_source(path)
    return name is not None and is_new(name)


def is_new(name: str) -> bool:
    """Whether the file is not in the snapshot, and was saved after the submit, not by a job."""
    if status(FILES + name) or _is_written(name):
        return False
    found = status(ROOT + name)
    return found is not None and found.st_mtime_ns > SUBMITTED
