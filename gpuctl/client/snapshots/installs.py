"""Warns of code that the job's Python would import from a working folder that the snapshot does not cover."""

from __future__ import annotations

import glob
import json
import os
from collections.abc import Iterable, Iterator
from urllib.parse import unquote_to_bytes

from gpuctl.client import programs
from gpuctl.client.commands import commandline
from gpuctl.client.notes import Note, warning
from gpuctl.client.snapshots import kinds
from gpuctl.client.snapshots.listing import Tree, shown, some_of


def warnings(tree: Tree, folder: bytes, environment: dict[bytes, bytes], used: Iterable[bytes]) -> list[Note]:
    """`used` has the paths of the programs that the job is seen to start."""
    notes = []
    entries = [entry for entry in environment.get(b"PYTHONPATH", b"").split(b":") if entry]
    outside = [entry for entry in entries if _is_other_code(tree, os.path.join(folder, entry))]
    if outside:
        notes.append(warning(f"these folders of PYTHONPATH are outside the snapshot, and run live: {some_of(outside)}"))
    elsewhere = []
    for package, source, is_editable in _local_installs(_prefixes(tree, environment, used)):
        is_inside = tree.name_of(source) is not None
        if is_editable and not is_inside:
            elsewhere.append(b"%s (%s)" % (package, source))
        elif is_inside and not is_editable and os.path.isdir(source):
            text = f"{shown(package)} is installed as a copy of {shown(source)}, and installed packages are not frozen"
            notes.append(warning(text, "install it with `pip install -e`"))
    if elsewhere:
        notes.append(warning(f"these editable installs are outside the snapshot, and run live: {some_of(elsewhere)}"))
    return notes


def _is_other_code(tree: Tree, path: bytes) -> bool:
    is_a_snapshots = os.path.isdir(path + b"/_gpud_snapshot")
    is_installed = path.rstrip(b"/").endswith((b"/site-packages", b"/dist-packages"))
    return tree.name_of(path) is None and os.path.exists(path) and not (is_a_snapshots or is_installed)


def _prefixes(tree: Tree, environment: dict[bytes, bytes], used: Iterable[bytes]) -> list[bytes]:
    """The environments of the job's Pythons. None is started to ask it, since that may take seconds."""
    found = []
    for path in used:
        first_line = kinds.interpreter_words(programs.head(path))
        python = first_line[0] if first_line else path
        if commandline.is_python(os.path.basename(python)) and b"/" in python:
            found.append(os.path.dirname(os.path.dirname(python)))
    if not found:
        found = [environment.get(b"VIRTUAL_ENV") or environment.get(b"CONDA_PREFIX") or tree.root + b"/.venv"]
    if b"HOME" in environment and not all(os.path.exists(prefix + b"/pyvenv.cfg") for prefix in found):
        found.append(environment[b"HOME"] + b"/.local")
    return list(dict.fromkeys(map(os.path.normpath, found)))


def _local_installs(prefixes: list[bytes]) -> Iterator[tuple[bytes, bytes, bool]]:
    """The name and folder of each package that was installed from one, and whether it is editable (PEP 610)."""
    for prefix in prefixes:
        records = glob.glob(glob.escape(prefix) + b"/lib/*/site-packages/*.dist-info/direct_url.json")
        for record in sorted(set(map(os.path.realpath, records))):
            try:
                with open(record, "rb") as file:
                    origin = json.load(file)
                source, is_editable = origin["url"], bool(origin["dir_info"].get("editable"))
            except (OSError, ValueError, KeyError, TypeError):
                continue  # it came from an archive or a URL
            package = os.path.basename(os.path.dirname(record)).partition(b"-")[0]
            yield package, unquote_to_bytes(source.removeprefix("file://")), is_editable
