"""Makes Python read a frozen file from its copy. A write always goes to the real path."""

from __future__ import annotations

import io
import os

from . import view
from .wrapping import wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_real_open = io.open
_compared: set[str] = set()


def install() -> None:
    wrap(io, "open", _open)
    wrap(io, "open_code", _open_code)
    wrap(os, "open", _os_open)
    wrap(os, "stat", _stat)
    wrap(os, "lstat", _stat)
    wrap(os, "readlink", _readlink)
    for name in ("listxattr", "getxattr"):  # shutil.copy2 calls these
        wrap(os, name, _of_copy)
    wrap(os, "access", _access)
    wrap(os, "mkdir", _mkdir)
    for name in ("remove", "unlink"):
        wrap(os, name, _remove)
    wrap(os, "truncate", _truncate)
    for name in ("rename", "replace"):
        wrap(os, name, _rename)


def _copy_to_read(path: object) -> str | None:
    name = view.frozen_file(path)
    if name is None:
        settings = view.name_of_settings(path)
        if settings is not None and view.is_new(settings):
            view.say(f"{settings[1:]} is not in the snapshot, so it is read as it is now")
        return None
    # Code is expected to change. Another file may be a result that was taken for a setting.
    if name not in _compared and not name.endswith(".py"):
        _compared.add(name)
        if _has_changed(name):
            view.say(f"{name[1:]} has changed since the job was submitted, and is read as it was then")
    return view.FILES + name


def _has_changed(name: str) -> bool:
    live, copy = view.status(view.ROOT + name), view.status(view.FILES + name)
    if not (live and copy) or live.st_size != copy.st_size:
        return True
    try:
        with _real_open(view.ROOT + name, "rb") as now, _real_open(view.FILES + name, "rb") as then:
            return now.read() != then.read()
    except OSError:
        return True


def _before_writing(path: object, keeps_content: bool) -> None:
    frozen = view.frozen_file(path) if keeps_content else None
    if frozen is not None and _has_changed(frozen):
        view.say(f"{frozen[1:]} has changed since the job was submitted, and the job edits it as it is now")
    name = view.copied_file(path) or view.name_of_source(path) or view.name_of_settings(path)
    if name is not None:
        view.mark_written(name)
    _restore_folder_above(path)


def _restore_folder_above(path: object) -> None:
    """A job may write in a folder of its code that has been deleted since the submit."""
    above = os.path.dirname((view.absolute(path) or "").rstrip("/"))
    if view.frozen_folder(above) is not None:
        view.make_folders(above)


def _open(original: Any, file: Any, mode: Any = "r", *arguments: Any, **keywords: Any) -> Any:
    has_opener = len(arguments) > 5 or keywords.get("opener")
    if not has_opener and isinstance(mode, str):
        if not set(mode) <= set("rbtU"):
            _before_writing(file, keeps_content="w" not in mode)
        elif _copy_to_read(file):
            keywords["opener"] = os.open  # so that the file's `name` stays the real path
    return original(file, mode, *arguments, **keywords)


def _open_code(original: Any, path: Any) -> Any:
    return original(_copy_to_read(path) or path)


def _os_open(original: Any, path: Any, flags: Any, *arguments: Any, **keywords: Any) -> Any:
    if keywords.get("dir_fd") is None:
        if flags & _WRITING_FLAGS:
            _before_writing(path, keeps_content=not flags & os.O_TRUNC)
        else:
            path = _copy_to_read(path) or path
    return original(path, flags, *arguments, **keywords)


def _stat(original: Any, path: Any, **keywords: Any) -> Any:
    if keywords.get("dir_fd") is not None:
        return original(path, **keywords)
    name = view.frozen_file(path)
    if name is not None:
        return original(view.FILES + name, **keywords)
    try:
        return original(path, **keywords)
    except FileNotFoundError:
        folder = view.folder_of_source(path)
        if folder is None:
            raise
        return original(view.FILES + folder, **keywords)


def _readlink(original: Any, path: Any, **keywords: Any) -> Any:
    """It must agree with `_stat`, or os.path.realpath would fail on a link that has been deleted."""
    name = view.frozen_file(path) if keywords.get("dir_fd") is None else None
    if name is None:
        return original(path, **keywords)
    copy = view.FILES + name
    return original(os.fsencode(copy) if isinstance(os.fspath(path), bytes) else copy)


def _of_copy(original: Any, path: Any = None, *arguments: Any, **keywords: Any) -> Any:
    name = view.frozen_file(path)
    if name is None and not view.is_folder(view.absolute(path) or "/"):
        name = view.folder_of_source(path)
    return original(path if name is None else view.FILES + name, *arguments, **keywords)


def _access(original: Any, path: Any, mode: Any, **keywords: Any) -> Any:
    name = None if mode & os.W_OK or keywords.get("dir_fd") is not None else view.frozen_file(path)
    return original(path if name is None else view.FILES + name, mode, **keywords)


def _mkdir(original: Any, path: Any, *arguments: Any, **keywords: Any) -> Any:
    if keywords.get("dir_fd") is None:
        _restore_folder_above(path)
    return original(path, *arguments, **keywords)


def _remove(original: Any, path: Any, *, dir_fd: Any = None) -> None:
    # shutil.rmtree names each file within an open folder.
    whole = path if dir_fd is None else os.path.join(view.resolved(f"/proc/self/fd/{dir_fd}"), os.fsdecode(path))
    name = view.frozen_file(whole)
    if name is not None:
        view.mark_written(name)
    try:
        original(path, dir_fd=dir_fd)
    except FileNotFoundError:
        if name is None:  # otherwise the job has seen the file there
            raise


def _truncate(original: Any, path: Any, length: Any) -> Any:
    _before_writing(path, keeps_content=length > 0)
    return original(path, length)


def _rename(original: Any, src: Any, dst: Any, **keywords: Any) -> Any:
    if not keywords:
        _before_writing(src, keeps_content=True)
        _before_writing(dst, keeps_content=False)
    return original(src, dst, **keywords)
