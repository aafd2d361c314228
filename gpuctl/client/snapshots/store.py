"""Keeps the copies, in ~/.local/state/gpud/snapshots.

PROJECT/            one for each source folder
    lock            shared by submits, and exclusive for a clean-up
    latest          the newest snapshot's name, and what is known of the source's files, to save reading them again
    written/        an empty file for each frozen one that a job has written
    DIGEST/         a snapshot. It is made as making-*, and gets this name when it is whole
        files/      the copies. One that has not changed is a hard link to that of the snapshot before
        shell/      the shell scripts again, adapted by shell_text.py
        python/     sitecustomize.py, and the folder in_job as _gpud_snapshot
        source      a link to the source folder
        manifest    the name and size of each file above
        bytecode/   what Python would put in __pycache__
        claims/     a file for each daemon whose jobs may use it
"""

from __future__ import annotations

import errno
import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gpuctl.client import connection
from gpuctl.client.snapshots import kinds, listing, shell_text
from gpuctl.client.snapshots.listing import Tree
from gpuctl.protocol import smallpack
from gpuctl.protocol.wire import Refusal

UNFINISHED = b"making-"
SYNC_SECONDS = 0.5
# A file that changed so shortly before it was read may change again, and keep its times.
_CLOCK_GRAIN = 2 * 10**9
_HERE = os.path.dirname(os.fsencode(os.path.abspath(__file__)))


@dataclass
class Snapshot:
    path: bytes
    time: int  # of this submit, in nanoseconds, by the clock of the disk that has the snapshot
    is_new: bool


def location(environment: dict[bytes, bytes]) -> bytes:
    """The folder of all snapshots, which is beside that of the logs."""
    state = environment.get(b"XDG_STATE_HOME", b"")
    if not os.path.isabs(state):
        state = os.path.join(environment.get(b"HOME") or os.path.expanduser(b"~"), b".local/state")
    if os.path.isabs(state) and os.geteuid() == 0 and _owner(state) != 0:
        # `sudo -E` keeps HOME. A folder that root made there would lock its owner out.
        state = os.path.expanduser(b"~root/.local/state")
    if not os.path.isabs(state):
        raise Refusal("cannot keep a snapshot: you have no home folder", "set XDG_STATE_HOME to a folder of your own")
    store = os.path.normpath(state + b"/gpud/snapshots")
    if odd := re.search(rb"[\s:*?[{]", store):  # PYTHONPATH, a shell or a placeholder would take it apart
        why = f"the path {listing.shown(store)} has {odd[0].decode()!r} in it"
        raise Refusal(f"cannot keep a snapshot: {why}", "set XDG_STATE_HOME to another folder")
    return store


def _owner(folder: bytes) -> int:
    """Of the folder, or else of the nearest above it that exists."""
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    return os.stat(folder).st_uid


def claim_of_this_daemon() -> tuple[bytes, bytes]:
    """The name of its file in claims/, and the text of that: the host, and the daemon's socket."""
    text = os.fsencode(f"{os.uname().nodename}\n{os.path.abspath(connection.find_socket())}")
    return _digest(text), text


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest()[:24].encode()


@contextmanager
def locked(project: bytes, how: int) -> Iterator[bool]:
    """Gives whether it has the lock. Some network file systems have none."""
    with open(project + b"/lock", "ab+") as lock:
        try:
            fcntl.flock(lock, how)
            has_lock = True
        except OSError:
            has_lock = False
        yield has_lock


def keep(tree: Tree, store: bytes) -> Snapshot:
    """Find or make the snapshot of this tree, and claim it for this machine's daemon."""
    label = re.sub(rb"[^\w-]", b"_", os.path.basename(tree.root)[:64])
    project = b"%s/%s-%s" % (store, label, _digest(tree.root)[:8])
    try:
        os.makedirs(store, 0o700, exist_ok=True)
        if os.statvfs(store).f_flag & os.ST_NOEXEC:
            why = f"{listing.shown(store)} is on a disk whose files cannot be executed"
            raise Refusal(f"cannot keep a snapshot: {why}", "set XDG_STATE_HOME to another folder")
        os.makedirs(project, 0o700, exist_ok=True)
        with locked(project, fcntl.LOCK_SH):
            snapshot = _Copier(tree, project).find_or_make()
            name, text = claim_of_this_daemon()
            _replace(snapshot.path + b"/claims/" + name, text, project)
    except OSError as error:
        hint = "make room there, or set XDG_STATE_HOME to another folder"
        raise Refusal(f"cannot keep a snapshot in {listing.shown(store)}: {error.strerror}", hint) from None
    if snapshot.is_new:
        _sync(snapshot.path)
    return snapshot


def _sync(path: bytes) -> None:
    """One sync of the disk costs far less than one of each file. On a busy disk, it is left to finish by itself."""
    if shutil.which("sync"):
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        thread = threading.Thread(target=subprocess.call, args=([b"sync", b"-f", path],), kwargs=quiet, daemon=True)
        thread.start()
        thread.join(SYNC_SECONDS)


def _replace(path: bytes, content: bytes, project: bytes) -> None:
    fd, unfinished = tempfile.mkstemp(prefix=UNFINISHED, dir=project)
    with open(fd, "wb") as file:
        file.write(content)
    os.replace(unfinished, path)


def read(path: bytes) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def intact_files(snapshot: bytes) -> tuple[list[bytes], bool]:
    """The files that are as gpud made them, and whether all are. A crash or a job may have changed one."""
    try:
        made = os.stat(snapshot + b"/manifest").st_mtime_ns
        fields = read(snapshot + b"/manifest").split(b"\0")
    except FileNotFoundError:
        return [], False
    intact = []
    for name, size in zip(fields[0::2], fields[1::2], strict=False):
        try:
            found = os.lstat(snapshot + b"/" + name)
        except OSError:
            continue
        if b"%d" % found.st_size == size and found.st_mtime_ns <= made:
            intact.append(name)
    return intact, bool(intact) and len(intact) == len(fields) // 2


def _support_files() -> dict[bytes, bytes]:
    folder = _HERE + b"/in_job/"
    names = sorted(name for name in os.listdir(folder) if name.endswith((b".py", b".sh")))
    files = {b"python/_gpud_snapshot/" + name: read(folder + name) for name in names}
    files[b"python/sitecustomize.py"] = files.pop(b"python/_gpud_snapshot/sitecustomize.py")
    return files


class _Copier:
    def __init__(self, tree: Tree, project: bytes) -> None:
        self._tree, self._project = tree, project
        os.utime(project + b"/lock")
        self._now = os.stat(project + b"/lock").st_mtime_ns
        self._support = _support_files()
        self._before, self._known = self._read_latest()
        self._contents: dict[bytes, bytes] = {}  # of the files that had to be read
        self._entries: dict[bytes, tuple[bytes, bytes]] = {}  # each file's signature, and the digest of its content
        self._sizes: dict[bytes, int] = {}  # for the manifest

    def _read_latest(self) -> tuple[bytes | None, dict[bytes, tuple[bytes, bytes]]]:
        try:
            latest = smallpack.unpackb(read(self._project + b"/latest"))
            fields = latest["files"].split(b"\0")
            known = dict(zip(fields[0::3], zip(fields[1::3], fields[2::3], strict=True), strict=True))
            return self._project + b"/" + latest["name"], known
        except (OSError, ValueError, TypeError, KeyError):
            return None, {}  # it only saves time

    def find_or_make(self) -> Snapshot:
        for name, found in self._tree.files.items():
            self._enter(name, found)
        while (snapshot := self._try()) is None:
            pass
        if self._contents or snapshot.path != self._before:
            files = b"\0".join(b"\0".join((name, *entry)) for name, entry in self._entries.items())
            latest = smallpack.packb({"name": os.path.basename(snapshot.path), "files": files})
            _replace(self._project + b"/latest", latest, self._project)
        return snapshot

    def _enter(self, name: bytes, found: os.stat_result) -> None:
        signature = b"%d %d %d %d" % (found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)
        known = self._known.get(name)
        if known and known[0] == signature:
            self._entries[name] = known
            return
        is_settled = found.st_ctime_ns < self._now - _CLOCK_GRAIN
        self._entries[name] = signature if is_settled else b"", self._read_source(name)

    def _read_source(self, name: bytes) -> bytes:
        """Returns the digest, which takes in the mode. What is copied later is what was read here."""
        try:
            self._contents[name] = read(self._tree.root + b"/" + name)
        except OSError as error:
            raise listing.cannot_read(name, error) from None
        return b"%s%o" % (_digest(self._contents[name]), self._tree.files[name].st_mode & 0o777)

    def _try(self) -> Snapshot | None:
        """None if it has to be tried again, because more had to be read or another submit was first."""
        path = self._path()
        if os.path.exists(path):
            return Snapshot(path, self._now, is_new=False)
        reusable = self._reusable()
        unread = [name for name in self._entries if name not in reusable and name not in self._contents]
        for name in unread:
            self._entries[name] = b"", self._read_source(name)
        if unread:
            return None
        unfinished = tempfile.mkdtemp(prefix=UNFINISHED, dir=self._project)
        try:
            self._fill(unfinished, path, reusable)
            os.rename(unfinished, path)
        except BaseException as error:
            shutil.rmtree(unfinished, ignore_errors=True)
            if isinstance(error, OSError) and error.errno in (errno.ENOTEMPTY, errno.EEXIST) and os.path.exists(path):
                return None
            raise
        return Snapshot(path, self._now, is_new=True)

    def _path(self) -> bytes:
        """That of a whole snapshot with this content, or else a free one."""
        parts = [self._project, shell_text.VERSION, *self._support.values()]
        parts += sorted(name + b"\0" + digest for name, (_, digest) in self._entries.items())
        parts += sorted(name + b"\0->" + target for name, target in self._tree.links.items())
        path = first = self._project + b"/" + _digest(b"\0".join(parts))
        number = 1
        while os.path.exists(path) and not intact_files(path)[1]:
            number += 1
            path = b"%s-%d" % (first, number)
        return path

    def _reusable(self) -> set[bytes]:
        """The files whose copy in the snapshot before will do."""
        if self._before is None:
            return set()
        intact = set(intact_files(self._before)[0])
        return {
            name
            for name, (_, digest) in self._entries.items()
            if b"files/" + name in intact and name in self._known and self._known[name][1] == digest
        }

    def _fill(self, folder: bytes, final: bytes, reusable: set[bytes]) -> None:
        tree, self._sizes = self._tree, {}
        for above in {os.path.dirname(name) for name in (b"", *tree.files, *tree.links)}:
            os.makedirs(folder + b"/files/" + above, exist_ok=True)
        for name, found in tree.files.items():
            if name in reusable:
                self._link(folder, b"files/" + name, found)
            else:
                self._write(folder, b"files/" + name, self._contents[name], found.st_mode)
        scripts = self._add_shell_scripts(folder, final)
        for name, target in tree.links.items():
            self._symlink(folder, b"files/" + name, b"files/" + target)
            if any(os.path.join(script, b"").startswith(os.path.join(target, b"")) for script in scripts):
                self._symlink(folder, b"shell/" + name, b"shell/" + target)
        os.makedirs(folder + b"/python/_gpud_snapshot")
        for name, content in self._support.items():
            self._write(folder, name, content, 0o755 if name.endswith(b".sh") else 0o644)
        os.symlink(tree.root, folder + b"/source")
        os.mkdir(folder + b"/claims")
        with open(folder + b"/manifest", "wb") as manifest:
            manifest.write(b"".join(b"%s\0%d\0" % entry for entry in self._sizes.items()))

    def _add_shell_scripts(self, folder: bytes, final: bytes) -> list[bytes]:
        scripts, names = [], shell_text.Names(self._tree)
        for name, found in self._tree.files.items():
            if not kinds.may_be_shell_script(name, found.st_mode):
                continue
            text = self._contents[name] if name in self._contents else read(folder + b"/files/" + name)
            if kinds.is_shell_script(name, found.st_mode, text):
                os.makedirs(os.path.dirname(folder + b"/shell/" + name), exist_ok=True)
                adapted = shell_text.adapt_script(text, names, final, self._tree.root, name)
                self._write(folder, b"shell/" + name, adapted, found.st_mode)
                scripts.append(name)
        return scripts

    def _write(self, folder: bytes, name: bytes, content: bytes, mode: int) -> None:
        fd = os.open(folder + b"/" + name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o777 | 0o400)
        with open(fd, "wb") as file:
            file.write(content)
        self._sizes[name] = len(content)

    def _link(self, folder: bytes, name: bytes, found: os.stat_result) -> None:
        assert self._before is not None
        try:
            os.link(self._before + b"/" + name, folder + b"/" + name)
            self._sizes[name] = found.st_size
        except OSError:  # this disk has no hard links, or the file has too many
            self._write(folder, name, read(self._before + b"/" + name), found.st_mode)

    def _symlink(self, folder: bytes, name: bytes, target: bytes) -> None:
        relative = os.path.relpath(b"/" + target, b"/" + os.path.dirname(name))
        os.makedirs(os.path.dirname(folder + b"/" + name), exist_ok=True)
        os.symlink(relative, folder + b"/" + name)
        self._sizes[name] = len(relative)
