"""Makes Python list a folder with the frozen files that it had, and without the Python files that are new since.

A package may import each module of its folder, as registries of models do.
"""

from __future__ import annotations

import os

from . import view
from .wrapping import wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any


def install() -> None:
    wrap(os, "listdir", _listdir)
    wrap(os, "scandir", _scandir)


def _frozen_folder(path: Any) -> str | None:
    folder = view.frozen_folder("." if path is None else path)
    return None if folder is None or isinstance(os.fspath(path or "."), bytes) else folder


def _live(original: Any, path: Any) -> list[Any]:
    try:
        return list(original(path))
    except FileNotFoundError:
        if view.folder_of_source(path or ".") is None:
            raise
        return []


def _is_new(folder: str, name: str) -> bool:
    return view.is_new_source(f"{view.ROOT}{folder}/{name}")


def _deleted(folder: str, live: Iterable[str]) -> list[str]:
    paths = {name: f"{view.ROOT}{folder}/{name}" for name in set(view.frozen_names(folder)).difference(live)}
    return [name for name, path in paths.items() if view.frozen_file(path) or view.folder_of_source(path)]


def _listdir(original: Any, path: Any = None) -> Any:
    folder = _frozen_folder(path)
    if folder is None:
        return original(path)
    live = _live(original, path)
    return [name for name in live if not _is_new(folder, name)] + _deleted(folder, live)


def _scandir(original: Any, path: Any = None) -> Any:
    folder = _frozen_folder(path)
    if folder is None:
        return original(path)
    live = _live(original, path)
    entries = [entry for entry in live if not _is_new(folder, entry.name)]
    deleted = _deleted(folder, [entry.name for entry in live])
    if deleted:
        copies = list(original(view.FILES + folder))
        entries += [_DeletedEntry(copy, path or ".") for copy in copies if copy.name in deleted]
    return _Entries(entries)


class _DeletedEntry:
    """The os.DirEntry of a copy, with the real path."""

    def __init__(self, copy: os.DirEntry[str], folder: Any) -> None:
        self._copy = copy
        self.path: str = os.path.join(folder, copy.name)

    def __fspath__(self) -> str:
        return self.path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._copy, name)


class _Entries:
    """What os.scandir returns."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
