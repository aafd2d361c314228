"""Finds the commands that copy frozen files as they are when the job runs, so that submit can warn of them.

They are not given the frozen content: a job that copies its whole folder back would undo the edits since the submit.
"""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from itertools import islice

from gpuctl.client.commands import commandline
from gpuctl.client.snapshots import roles
from gpuctl.client.snapshots.listing import Tree

_VALUE_OPTIONS = {
    b"cp": b"-t --target-directory -S --suffix",
    b"install": b"-t --target-directory -m -o -g",
    b"rsync": b"-e -f --filter --exclude --include --exclude-from --include-from --files-from",
    b"scp": b"-i -o -F -J -P",
    b"tar": b"-f --file -X --exclude --exclude-from",
    b"zip": b"-x",
}
_VARIABLE = re.compile(rb"\$?\{\w+\}|\$\w+")
_UNKNOWN_FILES = b"$FILES"
_MAX_MATCHES = 1000  # a * may stand for a whole data set


def _sources(argv: list[bytes]) -> list[bytes]:
    """The words that name what the command copies."""
    name = commandline.program(argv)
    if name in roles.START_OTHERS and any(word in _VALUE_OPTIONS for word in argv):
        return [_UNKNOWN_FILES]
    if name == b"git" and argv[1:2] == [b"clone"]:
        return [argv[at] for at in roles.operands(argv, b"-b --branch --depth")[1:2] if b":" not in argv[at]]
    if name == b"git":
        return [b"."] if argv[1:2] in ([b"archive"], [b"worktree"], [b"checkout-index"]) else []
    if name not in _VALUE_OPTIONS:
        return []
    if name == b"tar" and argv[1:] and not argv[1].startswith(b"-"):
        argv = [name, b"-" + argv[1], *argv[2:]]  # as in `tar cf`
    words = [argv[at] for at in roles.operands(argv, _VALUE_OPTIONS[name])]
    if name == b"tar":
        makes_archive = any(re.match(rb"--create|-[a-eg-z]*c", word) for word in argv)
        return words if makes_archive else []
    if name == b"zip":
        return words[1:]
    names_target = name in (b"cp", b"install") and any(word.startswith((b"-t", b"--target")) for word in argv)
    return words if names_target else words[:-1]


class Copiers:
    def __init__(self, tree: Tree, folder: bytes) -> None:
        self._tree, self._folder = tree, folder
        self._parts = {part for name in tree.files for part in name.split(b"/")} | {os.path.basename(tree.root)}

    def live_sources(self, argv: list[bytes]) -> list[bytes]:
        """What it copies from the live folder, although that has frozen files, or may have."""
        frozen = {argv[at] for at, role in roles.of(argv).items() if role == roles.READ}
        return [
            word
            for word in _sources(argv)
            if (word not in frozen or glob.escape(word) != word) and self._may_be_in_tree(word)
        ]

    def frozen_targets(self, argv: list[bytes]) -> list[bytes]:
        """What the command replaces within a folder, as a second run does. Nothing notes these writes."""
        if commandline.program(argv) not in (b"cp", b"rsync"):
            return []
        paths = [os.path.join(argv[-1], os.path.basename(word)) for word in _sources(argv)]
        return [os.path.normpath(path) for path in paths if self._is_frozen(os.path.join(self._folder, path))]

    def _is_frozen(self, path: bytes) -> bool:
        return self._tree.name_of(path) in self._tree.files or (os.path.isdir(path) and self._tree.covers(path))

    def _is_above_the_tree(self, path: bytes) -> bool:
        return self._tree.root.startswith(os.path.join(os.path.realpath(path), b""))

    def _may_be_in_tree(self, word: bytes) -> bool:
        if b"GPUD_SNAPSHOT" in word:
            return False
        pattern = os.path.join(glob.escape(self._folder), os.path.expanduser(word))
        if paths := list(islice(glob.iglob(pattern), _MAX_MATCHES)):
            return any(self._is_frozen(path) or self._is_above_the_tree(path) for path in paths)
        # It has a variable, or follows a `cd`. Only its last part tells anything.
        last = _VARIABLE.sub(b"*", os.path.basename(word.rstrip(b"/")))
        return last in (b".", b"..") or bool(re.search(rb"[$`){]", last) or fnmatch.filter(self._parts, last))
