"""Points a job's command and environment at its snapshot."""

from __future__ import annotations

import os

from gpuctl.client.commands import commandline
from gpuctl.client.snapshots import roles, shell_text, store
from gpuctl.client.snapshots.listing import Tree
from gpuctl.client.snapshots.store import Snapshot

_CHANGE_FOLDER = (b"--chdir", b"--directory", b"--cwd")


def changes_folder(argv: list[bytes]) -> bool:
    """Whether a wrapper runs the command in another folder."""
    chain = commandline.chain(argv)
    wrappers = argv[: len(argv) - len(chain[-1])] if chain else []
    return any(word.startswith((*_CHANGE_FOLDER, b"-C")) for word in wrappers)


def rewritten(argv: list[bytes], folder: bytes, tree: Tree, snapshot: Snapshot) -> list[bytes]:
    chain = commandline.chain(argv)
    if not chain:
        return argv
    words, inner = list(argv), len(argv) - len(chain[-1])
    found = roles.of(argv)
    if b"{" in argv[inner] and not roles.is_script_of_uv(chain):
        found.setdefault(inner, roles.RUN)
    late = []  # the words whose file is known only as the job starts
    for at, role in found.items():
        word = argv[at]
        if role == roles.SHELL_TEXT:
            words[at] = shell_text.adapt(word, shell_text.Names(tree))
        elif role == roles.RUN and b"{" not in word and not (at >= inner and changes_folder(argv)):
            name = tree.name_of(os.path.join(folder, word))
            if name in tree.files:
                words[at] = _copy_to_run(name, snapshot)
        elif at >= inner:
            late.append(b"%d=%s" % (at - inner + 1, role))
    for at, word in enumerate(argv[:inner]):
        if word.startswith(b"PYTHONPATH="):
            words[at] = b"PYTHONPATH=" + _python_path(word.partition(b"=")[2], snapshot)
    if late:
        words[inner:inner] = [snapshot.path + shell_text.LOCATE, b"exec", b",".join(late)]
    elif roles.is_script_of_uv(chain) and not changes_folder(argv) and _is_plain_to_uv(argv, inner, folder, tree):
        words.insert(inner, b"python")  # or uv would look for the live file
    return words


def _is_plain_to_uv(argv: list[bytes], at: int, folder: bytes, tree: Tree) -> bool:
    """Whether `uv run train.py` means `uv run python train.py`: the script has no project or packages of its own."""
    name = tree.name_of(os.path.join(folder, argv[at]))
    if name not in tree.files or not {b"--script", b"-s"}.isdisjoint(argv[:at]):
        return False
    script = tree.root + b"/" + name
    if b"# /// script" in store.read(script):
        return False
    return _project_of(os.path.dirname(script)) == _project_of(os.path.realpath(folder))


def _project_of(folder: bytes) -> bytes:
    while folder != b"/" and not os.path.exists(folder + b"/pyproject.toml"):
        folder = os.path.dirname(folder)
    return folder


def _copy_to_run(name: bytes, snapshot: Snapshot) -> bytes:
    adapted = snapshot.path + b"/shell/" + name
    return adapted if os.path.isfile(adapted) else snapshot.path + b"/files/" + name


def _entries(value: bytes, snapshot: Snapshot) -> list[bytes]:
    """Those of a search path, without any of another snapshot: a job may submit a job."""
    snapshots = os.path.dirname(os.path.dirname(snapshot.path)) + b"/"
    return [entry for entry in value.split(b":") if not entry.startswith(snapshots)] if value else []


def _python_path(value: bytes, snapshot: Snapshot) -> bytes:
    return b":".join([snapshot.path + b"/python", *_entries(value, snapshot)])


def variables(environment: dict[bytes, bytes], folder: bytes, tree: Tree, snapshot: Snapshot) -> dict[bytes, bytes]:
    bash_env = environment.get(b"BASH_ENV", b"")
    if bash_env.endswith(b"/_gpud_snapshot/bash_env.sh"):
        bash_env = environment.get(b"GPUD_SNAPSHOT_BASH_ENV", b"")
    found = {
        b"GPUD_SNAPSHOT": snapshot.path,
        b"GPUD_SNAPSHOT_TIME": b"%d" % snapshot.time,
        b"GPUD_SNAPSHOT_BASH_ENV": bash_env,
        b"BASH_ENV": snapshot.path + b"/python/_gpud_snapshot/bash_env.sh",
        b"PYTHONPATH": _python_path(environment.get(b"PYTHONPATH", b""), snapshot),
    }
    if b"PATH" in environment:
        found[b"PATH"] = _program_path(environment[b"PATH"], folder, tree, snapshot)
    return found


def _program_path(value: bytes, folder: bytes, tree: Tree, snapshot: Snapshot) -> bytes:
    """The copies of a folder of frozen programs come just before it."""
    with_programs = {os.path.dirname(name) for name, found in tree.files.items() if found.st_mode & 0o100}
    entries = []
    for entry in _entries(value, snapshot):
        name = tree.name_of(os.path.join(folder, entry))
        if name is not None and name in with_programs:
            entries += [snapshot.path + b"/shell/" + name, snapshot.path + b"/files/" + name]
        entries.append(entry)
    return b":".join(entries)
