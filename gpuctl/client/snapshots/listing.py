"""Finds the files of a snapshot. git is asked for their names, and changes nothing."""

from __future__ import annotations

import os
import shlex
import stat
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass, field

from gpuctl.client.snapshots import kinds
from gpuctl.protocol.units import format_size, parse_size, printable, readable
from gpuctl.protocol.wire import Refusal

IGNORE_FILE = b".gpudignore"
MAX_SIZE = 256 << 20
MAX_FILES = 100_000
_MAX_LISTING = 256 * MAX_FILES  # bytes of names
NAMED = 5  # how many files a message names
_NEVER_COPIED = (b"__pycache__/", b".ipynb_checkpoints/", b"node_modules/", b"site-packages/", b"conda-meta/", b".git")
_MARKS_OF_ENVIRONMENTS = (b"pyvenv.cfg", b"conda-meta")
# These would point git at another repository, as they do inside one of its hooks.
_GIT_LOCATIONS = (b"GIT_DIR", b"GIT_WORK_TREE", b"GIT_INDEX_FILE", b"GIT_COMMON_DIR", b"GIT_OBJECT_DIRECTORY")


@dataclass
class Tree:
    """Names are relative to `root`."""

    root: bytes
    files: dict[bytes, os.stat_result] = field(default_factory=dict)
    links: dict[bytes, bytes] = field(default_factory=dict)  # each with the name in the tree that it leads to
    links_out: list[bytes] = field(default_factory=list)  # those that lead to what is not in the snapshot
    data: list[bytes] = field(default_factory=list)
    complaints: list[bytes] = field(default_factory=list)  # git's, such as of a folder that it could not open

    @property
    def size(self) -> int:
        return sum(found.st_size for found in self.files.values())

    def name_of(self, path: bytes) -> bytes | None:
        """The name of a path, once its links are followed. Empty for the root, and None outside it."""
        real = os.path.realpath(path) + b"/"
        return real[len(self.root) + 1 : -1] if real.startswith(self.root + b"/") else None


def shown(path: bytes) -> str:
    return printable(readable(path))


def some_of(names: list[bytes]) -> str:
    more = f" and {len(names) - NAMED:,} more" if len(names) > NAMED else ""
    return ", ".join(map(shown, names[:NAMED])) + more


def root_of(folder: bytes) -> bytes:
    """The top of the folder's repository, or of the one that has that as a submodule. With none, the folder."""
    folder = os.path.realpath(folder)
    root = _repository_above(folder)
    if root is None:
        return folder
    while (outer := _repository_above(os.path.dirname(root))) and outer != root and _has_submodule(outer, root):
        root = outer
    return root


def _repository_above(folder: bytes) -> bytes | None:
    while not _is_repository(folder):
        if folder == b"/":
            return None
        folder = os.path.dirname(folder)
    return folder


def _is_repository(folder: bytes) -> bool:
    return os.path.isfile(folder + b"/.git") or os.path.exists(folder + b"/.git/HEAD")


def _has_submodule(outer: bytes, inner: bytes) -> bool:
    try:
        with open(outer + b"/.gitmodules", "rb") as file:
            return any(line.strip() == b"path = " + os.path.relpath(inner, outer) for line in file)
    except OSError:
        return False


def read_tree(root: bytes, leave_out: bytes, environment: dict[bytes, bytes]) -> Tree:
    """`leave_out` is gpud's own folder, which may lie within the root."""
    tree = Tree(root)
    own = tree.name_of(leave_out)
    links: list[bytes] = []
    _add_repository(tree, b"", links, own + b"/" if own else None)
    _add_links(tree, links)
    _refuse_too_large(tree, environment)
    return tree


def _add_repository(tree: Tree, prefix: bytes, links: list[bytes], own: bytes | None) -> None:
    names = [prefix + name for name in _names(tree, prefix, own)]
    environments = _environments(tree.root, names)
    for name in names:
        if environments and name.startswith(environments):
            continue
        try:
            found = os.lstat(tree.root + b"/" + name)
        except (FileNotFoundError, NotADirectoryError):
            continue  # it is deleted, and git still tracks it
        except OSError as error:
            raise cannot_read(name, error) from None
        if stat.S_ISLNK(found.st_mode):
            links.append(name)
        elif stat.S_ISDIR(found.st_mode):
            if _is_repository(tree.root + b"/" + name):  # a submodule that is not checked out has no files
                _add_repository(tree, name.rstrip(b"/") + b"/", links, own)
        elif not stat.S_ISREG(found.st_mode) or kinds.is_data(name, found.st_mode):
            tree.data.append(name)
        else:
            tree.files[name] = found


def _environments(root: bytes, names: list[bytes]) -> tuple[bytes, ...]:
    """The virtual and conda environments that git does not ignore."""
    folders = {name.partition(b"/bin/")[0] for name in names if b"/bin/python" in name}
    return tuple(
        folder + b"/"
        for folder in folders
        if any(os.path.exists(b"/".join((root, folder, mark))) for mark in _MARKS_OF_ENVIRONMENTS)
    )


def _names(tree: Tree, prefix: bytes, own: bytes | None) -> list[bytes]:
    folder = os.path.join(tree.root, prefix)
    excludes = [b"--exclude=" + pattern for pattern in _NEVER_COPIED]
    if own and own.startswith(prefix):
        excludes.append(b"--exclude=/" + own[len(prefix) :])
    own_ignores = [b"--exclude-from=" + IGNORE_FILE] if os.path.isfile(folder + IGNORE_FILE) else []
    listing = [b"ls-files", b"-z", b"--cached", b"--others", b"--exclude-standard", *excludes, *own_ignores]
    if not _is_repository(folder):
        with tempfile.TemporaryDirectory(prefix=b"gpud-git-") as empty:
            _git(tree, empty, [b"init", b"--quiet", b"--bare", b"--template="])
            return _git(tree, folder, [b"--git-dir=" + empty, b"--work-tree=.", *listing])
    names = dict.fromkeys(_git(tree, folder, listing))  # a file with a merge conflict is listed three times
    if own_ignores:  # unlike .gitignore, it also holds for tracked files
        for name in _git(tree, folder, [b"ls-files", b"-z", b"--cached", b"--ignored", *own_ignores]):
            names.pop(name, None)
    return list(names)


def _git(tree: Tree, folder: bytes, arguments: list[bytes]) -> list[bytes]:
    """The names that git prints."""
    environment = {name: value for name, value in os.environb.items() if name not in _GIT_LOCATIONS}
    argv = [b"git", b"--no-optional-locks", b"-c", b"core.fsmonitor=false", *arguments]
    with tempfile.TemporaryFile() as errors:
        try:
            git = subprocess.Popen(
                argv, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
            )
        except OSError as error:
            hint = "install git, which tells code from what you ignore, or leave out --snapshot"
            raise Refusal(f"cannot make a snapshot: cannot run git: {error.strerror}", hint) from None
        with git:
            assert git.stdout is not None
            printed = git.stdout.read(_MAX_LISTING)
            if len(printed) == _MAX_LISTING:
                git.kill()
                raise _too_many(folder, printed.split(b"\0"))
        errors.seek(0)
        complaints = errors.read().splitlines()
    if git.returncode:
        why = shown(complaints[0].removeprefix(b"fatal: ")) if complaints else f"it exited with {git.returncode}"
        hint = f"see what `git -C {shlex.quote(shown(folder))} status` advises"
        raise Refusal(f"cannot make a snapshot: git cannot list {shown(folder)}: {why}", hint)
    tree.complaints += [line.removeprefix(b"warning: ") for line in complaints if b"could not open" in line]
    names = printed.split(b"\0")[:-1]
    if len(tree.files) + len(names) > MAX_FILES:
        raise _too_many(folder, names)
    return names


def _add_links(tree: Tree, links: list[bytes]) -> None:
    if not links:
        return
    folders = {b""}
    for folder in {os.path.dirname(name) for name in tree.files}:
        while folder not in folders:
            folders.add(folder)
            folder = os.path.dirname(folder)
    for name in links:
        target = tree.name_of(tree.root + b"/" + name)
        if name in folders:
            continue  # a tracked folder has been replaced by this link, so its files are copied under its name
        if target is not None and (target in tree.files or target in folders):
            tree.links[name] = target
        else:
            tree.links_out.append(name)


def cannot_read(name: bytes, error: OSError) -> Refusal:
    hint = f"make it readable, or name it in {readable(IGNORE_FILE)}"
    return Refusal(f"cannot make a snapshot: cannot read {shown(name)}: {error.strerror}", hint)


def _too_many(folder: bytes, names: list[bytes]) -> Refusal:
    counts = Counter(name.partition(b"/")[0] + b"/" if b"/" in name else b"./" for name in names)
    fullest = ", ".join(f"{shown(name)} ({number:,})" for name, number in counts.most_common(NAMED))
    why = f"{shown(folder)} has over {MAX_FILES:,} files that git does not ignore; most are in {fullest}"
    hint = f"name folders of data in .gitignore or {readable(IGNORE_FILE)}; the job still finds them"
    return Refusal(f"cannot make a snapshot: {why}", hint)


def _refuse_too_large(tree: Tree, environment: dict[bytes, bytes]) -> None:
    limit = MAX_SIZE
    if chosen := environment.get(b"GPUD_SNAPSHOT_LIMIT"):
        try:
            limit = parse_size(readable(chosen))
        except Refusal as refusal:
            raise Refusal(f"GPUD_SNAPSHOT_LIMIT: {refusal.message}", refusal.hint, refusal.code) from None
    if tree.size <= limit:
        return
    largest = sorted(tree.files.items(), key=lambda item: -item[1].st_size)[:NAMED]
    named = ", ".join(f"{shown(name)} ({size_text(found.st_size)})" for name, found in largest)
    why = f"its files come to {format_size(tree.size)}, and the limit is {format_size(limit)}; the largest are {named}"
    hint = (
        f"name data in .gitignore or {readable(IGNORE_FILE)}, and the job reads it in place; or set GPUD_SNAPSHOT_LIMIT"
    )
    raise Refusal(f"cannot make a snapshot of {shown(tree.root)}: {why}", hint)


def size_text(size: int) -> str:
    return format_size(size) if size >= 1 << 20 else f"{-(-size // 1024)}K"
