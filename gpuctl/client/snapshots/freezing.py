"""Makes a job run its code as it was submitted.

The code is copied (listing.py, store.py), but the job is not moved to the copy. It keeps its working folder, and its
scripts and modules keep their real paths. Only the reading of a frozen file is turned to the copy: in Python by
in_job/, which each Python of the job loads as it starts, and in shells by shell_text.py. So data is found, and
outputs land, exactly where they would without a snapshot.
"""

from __future__ import annotations

import os

from gpuctl.client.commands import commandline
from gpuctl.client.notes import Note, OnNote, warning
from gpuctl.client.snapshots import cleanup, command, installs, kinds, listing, shell_text, store
from gpuctl.client.snapshots.listing import Tree, shown, some_of
from gpuctl.client.snapshots.review import Review
from gpuctl.protocol.units import count
from gpuctl.protocol.wire import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.protocol.replies import Message

REVIEWED_TEXTS = 200  # the first lines of a --file stand for all in warnings


def freeze(
    folder: bytes, argv: list[bytes], environment: dict[bytes, bytes], shell_texts: list[bytes] | None, on_note: OnNote
) -> Message:
    """Take a snapshot of the code around `folder`, and return what the job is to run in place of its own command.

    `shell_texts` has the commands of a --file, or the text of a --script, whose arguments are then in `argv`.
    """
    if not os.path.isdir(folder):
        hint = "submit from the folder that has the code, or leave out --snapshot"
        raise Refusal(f"cannot make a snapshot: the folder {shown(folder)} is not there yet", hint)
    snapshots = store.location(environment)
    tree = listing.read_tree(listing.root_of(folder), os.path.dirname(snapshots), environment)
    review = _review(tree, folder, argv, environment, shell_texts)
    if not tree.files:
        hint = "submit from the folder that has the code, or name that with --chdir"
        raise Refusal(f"cannot make a snapshot: {shown(tree.root)} has only data and ignored files", hint)
    snapshot = store.keep(tree, snapshots)

    for note in _summary(tree, review) + review.warnings + installs.warnings(tree, folder, environment, review.pythons):
        on_note(note)
    cleanup.clean(snapshots, on_note)

    if shell_texts is None:
        argv = command.rewritten(argv, folder, tree, snapshot)
    else:
        names = shell_text.Names(tree)
        shell_texts = [shell_text.adapt(text, names) if _is_for_a_shell(text) else text for text in shell_texts]
    variables = command.variables(environment, folder, tree, snapshot)
    return {"path": snapshot.path, "command": argv, "environment": variables, "shell_texts": shell_texts}


def _is_for_a_shell(text: bytes) -> bool:
    """A --script may be for Python."""
    words = kinds.interpreter_words(text) if text.startswith(b"#!") else []
    return not words or commandline.program(words) in commandline.POSIX_SHELLS


def _review(
    tree: Tree, folder: bytes, argv: list[bytes], environment: dict[bytes, bytes], shell_texts: list[bytes] | None
) -> Review:
    review = Review(tree, folder, environment)
    if shell_texts is None:
        review.of_command(argv)
        return review
    for text in shell_texts[:REVIEWED_TEXTS]:
        if _is_for_a_shell(text):
            review.of_text(text, "the submitted file")
        else:
            review.of_command(kinds.interpreter_words(text))
    review.of_arguments(argv)
    return review


def _summary(tree: Tree, review: Review) -> list[Note]:
    files = count(len(tree.files), "file")
    named = f", with {some_of(list(review.named))}" if review.named else ""
    live = ["ignored files", "installed packages"]
    if tree.data:
        live.append(f"data ({some_of(tree.data)})")
    if tree.links_out:
        live.append(f"what links lead out to ({some_of(tree.links_out)})")
    notes = [
        Note(f"frozen: {files} of {shown(tree.root)} ({listing.size_text(tree.size)}){named}"),
        Note(f"not frozen: {', '.join(live)}"),
    ]
    return notes + [warning(f"the snapshot is not whole: git {shown(line)}") for line in tree.complaints]
