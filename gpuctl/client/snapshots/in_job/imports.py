"""Makes Python import frozen modules from their copies. `__file__` and `sys.path` keep the real paths."""

from __future__ import annotations

import os
import site
import sys
from importlib import machinery
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader

from . import view

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

_LOADERS: list[Any] = [
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
]


def install() -> None:
    _redirect_loader(SourceFileLoader)
    _restore_editable_paths()
    sys.path_hooks.insert(0, _FrozenFinder)
    sys.meta_path.append(_NewModuleFinder())
    for entry in list(sys.path_importer_cache):
        if view.frozen_folder(entry) is not None:
            del sys.path_importer_cache[entry]


def _redirect_loader(loader: Any) -> None:
    """The class itself is changed, since an editable install's finder and `spec_from_file_location` make their own."""
    get_data, set_data, path_stats = loader.get_data, loader.set_data, loader.path_stats

    def frozen_get_data(self: SourceFileLoader, path: str) -> Any:
        return get_data(self, _redirected(self, path))

    def frozen_set_data(self: SourceFileLoader, path: str, *arguments: Any, **keywords: Any) -> Any:
        return set_data(self, _redirected(self, path), *arguments, **keywords)

    def frozen_path_stats(self: SourceFileLoader, path: str) -> Any:
        return path_stats(self, _redirected(self, path))

    loader.get_data, loader.set_data, loader.path_stats = frozen_get_data, frozen_set_data, frozen_path_stats


def _redirected(loader: SourceFileLoader, path: str) -> str:
    if os.fspath(path).endswith(".pyc"):
        # The real __pycache__ is of the live source, and one is told from the other only by its time and size.
        source = view.frozen_file(loader.path)
        if source is not None:
            return f"{view.BYTECODE}{os.path.dirname(source)}/{os.path.basename(path)}"
    name = view.frozen_file(path)
    return path if name is None else view.FILES + name


def _restore_editable_paths() -> None:
    """Python leaves out the folder of a .pth file if that has been deleted."""
    if not hasattr(site, "addpackage"):
        return
    folders = [folder for folder in sys.path if os.path.basename(folder) in ("site-packages", "dist-packages")]
    for folder in folders:
        for line in _pth_lines(folder):
            path = os.path.abspath(os.path.join(folder, line))
            if path not in sys.path and view.frozen_folder(path) is not None:
                sys.path.append(path)


def _pth_lines(folder: str) -> list[str]:
    lines = []
    try:
        for name in sorted(os.listdir(folder)):
            if name.endswith(".pth") and not name.startswith("."):
                with open(os.path.join(folder, name), "rb") as file:
                    lines += [os.fsdecode(line.rstrip()) for line in file]
    except OSError:
        pass  # Python passes over these too
    return [line for line in lines if line and not line.startswith(("#", "import ", "import\t"))]


class _FrozenFinder(FileFinder):
    """Finds the modules of one folder that has frozen files."""

    def __init__(self, path: str) -> None:
        folder = view.frozen_folder(path or ".")
        if folder is None:
            raise ImportError("not a folder of the snapshot", path=path)
        super().__init__(path, *_LOADERS)
        self._copies = FileFinder(view.FILES + folder, *_LOADERS)

    def find_spec(self, fullname: str, target: Any = None) -> ModuleSpec | None:
        frozen, live = self._copies.find_spec(fullname), self.find_live(fullname)
        if frozen and frozen.loader:
            is_built_from_it = live and isinstance(live.loader, machinery.ExtensionFileLoader)
            if is_built_from_it and isinstance(frozen.loader, SourceFileLoader):
                return live  # as by Cython. Python prefers the extension
            return self._at_real_path(frozen)
        if live and live.origin and live.loader:
            if not view.is_new_source(live.origin):
                return _announced(live)
            live = None  # it must not hide a module that is further on in sys.path
        return self._at_real_path(frozen) if frozen else live

    def find_live(self, fullname: str) -> ModuleSpec | None:
        return super().find_spec(fullname)

    def _at_real_path(self, frozen: ModuleSpec) -> ModuleSpec:
        def real(copy: str) -> str:
            return self.path + copy[len(self._copies.path) :]

        spec = frozen  # an extension is loaded by the linker, so it keeps the path of its copy
        if isinstance(frozen.loader, SourceFileLoader):
            origin = real(frozen.loader.path)
            spec = ModuleSpec(frozen.name, SourceFileLoader(frozen.name, origin), origin=origin)
            spec.has_location = True
        if frozen.submodule_search_locations is not None:
            spec.submodule_search_locations = [real(folder) for folder in frozen.submodule_search_locations]
        return spec


class _NewModuleFinder:
    """Comes last, and finds a module that was written after the submit. The job may have generated it."""

    def find_spec(self, fullname: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        for entry in sys.path if path is None else path:
            finder = sys.path_importer_cache.get(entry or os.path.dirname(view.absolute(".") or ""))
            spec = finder.find_live(fullname) if isinstance(finder, _FrozenFinder) else None
            if spec and spec.loader:
                return _announced(spec)
        return None


def _announced(spec: ModuleSpec) -> ModuleSpec:
    if isinstance(spec.loader, SourceFileLoader):
        view.say(f"{spec.origin} is not in the snapshot, so it runs as it is now")
    return spec
