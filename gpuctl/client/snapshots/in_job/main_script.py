"""Makes `python train.py` run the copy of train.py, under its real path.

Python opens its script in C, where nothing can redirect it. But it first asks sys.path_hooks whether the script is a
folder or an archive, and if one says so, it runs the `__main__` module that this finds. The hook here says so.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader

from . import view

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any


def install() -> None:
    argv = getattr(sys, "argv", [])  # Python 3.7 sets it later
    if not argv or argv[0] not in ("", "-", "-c", "-m"):
        sys.path_hooks.insert(0, _take_script)
    # A command that was not known to be a Python has been given the copy of its --config.
    argv[1:] = [word.replace(view.FILES + "/", view.ROOT + "/") for word in argv[1:]]


def _take_script(path: str) -> Any:
    whole = view.absolute(path)
    if whole is None or not getattr(sys, "argv", None) or whole != view.absolute(sys.argv[0]):
        raise ImportError("not the script", path=path)
    # Python is going through the list, so it must not shrink.
    sys.path_hooks[sys.path_hooks.index(_take_script)] = _decline
    if whole.startswith(view.FILES + "/"):  # the copy was executed
        whole = sys.argv[0] = view.ROOT + whole[len(view.FILES) :]
    name = view.frozen_file(whole) or view.frozen_file(view.resolved(whole))
    if name is None:
        if whole.endswith(".py") and view.frozen_folder(os.path.dirname(whole)) is not None:
            view.say(f"{whole} is not in the snapshot, so it runs as it is now")
        raise ImportError("not a file of the snapshot", path=path)
    with open(view.FILES + name, "rb") as file:
        source = file.read()
    if b"\0" in source:
        view.say(f"{whole} is an archive or compiled, so it runs as it is now")
        raise ImportError("not source", path=path)
    return _Script(path, whole, name, source)


def _decline(path: str) -> Any:
    raise ImportError("not the script", path=path)


class _Script:
    """The finder and the loader of `__main__`."""

    def __init__(self, entry: str, path: str, name: str, source: bytes) -> None:
        self._entry, self._path, self._name, self._source = entry, path, name, source

    def find_spec(self, fullname: str, target: Any = None) -> ModuleSpec | None:
        if fullname != "__main__":
            return None
        loader: Any = self
        return ModuleSpec(fullname, loader, origin=self._path)

    def get_code(self, fullname: str) -> CodeType:
        return compile("exec(__loader__.begin(globals()))", "<gpud snapshot>", "exec", dont_inherit=True)

    def begin(self, variables: dict[str, Any]) -> CodeType:
        """Put things as they are for a script. multiprocessing, for one, goes by `__spec__`."""
        sys.path_importer_cache.pop(self._entry, None)
        sys.path_hooks.remove(_decline)
        sys.path.remove(self._entry)
        if not getattr(sys.flags, "safe_path", False):
            copy = view.resolved(view.FILES + self._name)[len(view.resolved(view.FILES)) :]
            sys.path.insert(0, view.ROOT + copy.rpartition("/")[0])
        loader = SourceFileLoader("__main__", self._path)
        variables.update(__spec__=None, __package__=None, __cached__=None, __loader__=loader)
        return compile(self._source, self._path, "exec", dont_inherit=True)
