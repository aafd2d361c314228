"""Folders and Python environments, to choose from and to run in."""

import os
from contextlib import suppress
from itertools import islice
from pathlib import Path

from gpuctl.client import linux
from gpuctl.protocol.replies import Message
from gpuctl.protocol.wire import Refusal

MAX_CHOICES, MAX_ENTRIES = 50, 5000
_ENVIRONMENT_FOLDERS = ("~/.virtualenvs", "~/.venvs", "~/.pyenv/versions", "~/.conda/envs", "~/micromamba/envs")


def absolute(folder: str) -> str:
    here = os.fsdecode(linux.current_folder() or b"") or os.path.expanduser("~")
    return os.path.normpath(os.path.join(here, os.path.expanduser(folder.strip())))


def _folders_in(folder: str) -> list[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        return sorted(entry.path for entry in islice(entries, MAX_ENTRIES) if os.path.isdir(entry))
    return []


def _is_python(folder: str) -> bool:
    return os.access(os.path.join(folder, "bin/python"), os.X_OK)


def choices(typed: str) -> Message:
    """The folders that `typed` could go on to name, and the environments that may suit it."""
    folder = absolute(typed)
    inside = _folders_in(folder)
    begun = inside
    if not os.path.isdir(folder):
        begun = [each for each in _folders_in(os.path.dirname(folder)) if each.startswith(folder)]
    found = [*inside, *(str(parent / name) for parent in Path(folder).parents for name in (".venv", "venv"))]
    found += [os.environ[name] for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if name in os.environ]
    with suppress(OSError), open(os.path.expanduser("~/.conda/environments.txt"), errors="replace") as listed:
        found += listed.read(1 << 16).replace("\0", "").splitlines()
    found += [each for parent in _ENVIRONMENT_FOLDERS for each in _folders_in(os.path.expanduser(parent))]
    return {
        "folder": folder,
        "folders": [each for each in begun if not os.path.basename(each).startswith(".")][:MAX_CHOICES],
        "pythons": [each for each in dict.fromkeys(found) if os.path.isabs(each) and _is_python(each)][:MAX_CHOICES],
    }


def _root_of(file: str) -> str:
    """The environment of an interpreter. Only PATH is changed, so it must be that environment's `python`."""
    root = os.path.dirname(os.path.dirname(file))
    virtual = os.path.exists(os.path.join(root, "pyvenv.cfg"))
    if not (_is_python(root) and (virtual or os.path.samefile(file, os.path.join(root, "bin/python")))):
        hint = f"leave the environment empty, and begin the command with {file}"
        raise Refusal(f"cannot use {file}: it is not the `python` of a virtual or conda environment", hint, "usage")
    return root


def activated(environment: dict[bytes, bytes], python: str, folder: str) -> dict[bytes, bytes]:
    """The variables as `activate` would set them. `python` is the environment's folder, or its interpreter."""
    root = os.path.normpath(os.path.join(folder, os.path.expanduser(python)))
    root = _root_of(root) if os.path.isfile(root) else root
    if not _is_python(root):
        hint = "name a virtual or conda environment's folder, or leave it empty"
        why = "it has no bin/python" if os.path.exists(root) else "there is no such folder"
        raise Refusal(f"cannot use the environment {root}: {why}", hint, "usage")
    result = {k: v for k, v in environment.items() if k not in (b"PYTHONHOME", b"VIRTUAL_ENV", b"CONDA_PREFIX")}
    result[b"PATH"] = os.fsencode(root) + b"/bin:" + environment.get(b"PATH", os.fsencode(os.defpath))
    for variable, mark in ((b"VIRTUAL_ENV", "pyvenv.cfg"), (b"CONDA_PREFIX", "conda-meta")):
        if os.path.exists(os.path.join(root, mark)):
            result[variable] = os.fsencode(root)
    return result
