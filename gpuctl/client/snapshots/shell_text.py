"""Adapts a shell's text to a snapshot. Each line keeps its number.

A shell cannot be told to read a file from elsewhere, as Python can. So a word that may name a frozen file is passed
through in_job/locate.sh, which decides when the line runs, in the folder and with the variables of that moment:

    bash "$DIR/eval.sh"   becomes   bash "$(locate.sh run "$DIR/eval.sh")"

Also, $0 is made to give the script's real path, and a PYTHONPATH that the text sets is made to begin with ours.
"""

from __future__ import annotations

import hashlib
import os
import re
import shlex

from gpuctl.client.commands import commandline
from gpuctl.client.snapshots import kinds, roles, shell_words
from gpuctl.client.snapshots.listing import Tree
from gpuctl.client.snapshots.shell_words import Word

VERSION = b"2"  # it is part of a snapshot's digest, so raise it when scripts are adapted in another way
LOCATE = b"/python/_gpud_snapshot/locate.sh"
_OUR_PATH = b'"$GPUD_SNAPSHOT"/python'
_ASSIGNMENT = re.compile(rb"[A-Za-z_]\w*(?:\[[^]]*\])?\+?=")
_SETS_PYTHON_PATH = re.compile(rb"""(["']?)PYTHONPATH=""")
_TAKE_ASSIGNMENTS = (b"export", b"declare", b"typeset", b"readonly", b"local", b"env", b"time", *roles.START_OTHERS)
_MAY_RESET_PYTHON_PATH = (b"source", b".", b"module", b"ml", b"conda", b"eval")
_SEVERAL_WORDS = re.compile(rb"\$\{?[@*]|\[[@*]\]|[<>]\(|\{[^{}]*(?:,|\.\.)[^{}]*\}")
_REDIRECTS = {
    b"<": roles.READ,
    **dict.fromkeys((b">", b">|", b"&>"), roles.WRITE),
    **dict.fromkeys((b">>", b"&>>", b"<>"), roles.EDIT),
}
_PLAIN_PYTHON = re.compile(rb"python[\d.]* [^;&|$`<>()\n]*")

Edit = tuple[int, int, bytes]  # what lies between two places is replaced


class Names:
    """The last parts of the tree's paths. A word that ends in none of them is left alone."""

    def __init__(self, tree: Tree) -> None:
        self._names = {name.rpartition(b"/")[2] for name in (*tree.files, *tree.links)}

    def has(self, path: bytes) -> bool:
        return os.path.basename(path) in self._names


def command_of(words: list[Word]) -> list[Word]:
    """Without the assignments before it."""
    for at, word in enumerate(words):
        if not _ASSIGNMENT.match(word.text):
            return words[at:]
    return []


def adapt(text: bytes, names: Names) -> bytes:
    """The text of a `sh -c`, a line of a --file, or a --script."""
    if _PLAIN_PYTHON.fullmatch(text):
        return text  # most of a --file's million lines
    try:
        return _edited(text, _edits(shell_words.parse(text), names))
    except shell_words.Unreadable:
        return text  # review.py warns of it


def adapt_script(text: bytes, names: Names, snapshot: bytes, root: bytes, name: bytes) -> bytes:
    """A script of the tree, which is run from the snapshot's shell/ and must not find itself there."""
    try:
        parsed = shell_words.parse(text)
    except shell_words.Unreadable:
        return text
    edits = _edits(parsed, names)
    source = b"_gpud_source_" + hashlib.sha256(name).hexdigest()[:8].encode()  # one script may source another
    for word in parsed.own_paths:
        variable = source if b"BASH_SOURCE" in word.text else b"_gpud_0"
        edits.append((word.start, word.end, b"${" + variable + (b"" if b"{" in word.text else b"}")))
    if not edits:
        return text
    preamble = b"export GPUD_SNAPSHOT=%s; " % _quoted(snapshot)
    if parsed.own_paths:
        preamble += b"%s=%s; " % (source, _quoted(root + b"/" + name))
        preamble += b'case $0 in "$GPUD_SNAPSHOT"/shell/*) _gpud_0=%s${0#"$GPUD_SNAPSHOT"/shell};; ' % _quoted(root)
        preamble += b"*) _gpud_0=$0;; esac; "
    start = text.find(b"\n") + 1 if text.startswith(b"#!") else 0
    return _edited(text, [(start, start, preamble), *edits])


def _quoted(path: bytes) -> bytes:
    return os.fsencode(shlex.quote(os.fsdecode(path)))


def _edited(text: bytes, edits: list[Edit]) -> bytes:
    parts, done = [], 0
    for start, end, new in sorted(edits, key=lambda edit: edit[:2]):
        parts += [text[done:start], new]
        done = end
    return b"".join([*parts, text[done:]])


def _edits(parsed: shell_words.Parsed, names: Names) -> list[Edit]:
    edits = []
    programs = {command[0].bare for words in parsed.commands if (command := command_of(words))}
    may_be_reset = not programs.isdisjoint(_MAY_RESET_PYTHON_PATH)
    for words in parsed.commands:
        edits += _keep_python_path(words, may_be_reset)
        edits += _locate_words(command_of(words), names)
    for operator, word in parsed.redirects:
        # Looking up a computed name takes milliseconds, which a loop that adds lines to a log would feel.
        is_computed = _is_computed(word.bare) and not operator.endswith(b">>")
        if operator in _REDIRECTS and (is_computed or names.has(word.bare)):
            edits += _locate_target(word, _REDIRECTS[operator])
    return edits


def _keep_python_path(words: list[Word], may_be_reset: bool) -> list[Edit]:
    command = command_of(words)
    chain = commandline.chain([word.bare for word in command])
    takes_assignments = any(commandline.program(inner) in _TAKE_ASSIGNMENTS for inner in chain)
    edits = []
    for word in words if takes_assignments else words[: len(words) - len(command)]:
        if found := _SETS_PYTHON_PATH.match(word.text):
            is_empty = word.bare == b"PYTHONPATH="
            new = b"PYTHONPATH=" + _OUR_PATH + (b"" if is_empty else b":") + found[1]
            edits.append((word.start, word.start + found.end(), new))
    if edits or not chain:
        return edits
    if chain[0][0] == b"unset" and b"PYTHONPATH" in chain[0]:
        # With `eval` it stays one command, whatever stands around it.
        start, end = command[0].start, command[-1].end
        return [(start, start, b"eval "), (end, end, b" '; export PYTHONPATH=%s'" % _OUR_PATH)]
    if not (may_be_reset and _may_start_python(chain[-1])):
        return []
    assignment = b'PYTHONPATH=%s"${PYTHONPATH:+:$PYTHONPATH}" ' % _OUR_PATH
    if command[0].text == b"time":
        # bash's keyword may not follow an assignment, and the program that sh runs for it takes none.
        start = command[-len(chain[1])].start
        return [(start, start, b"env " + assignment)]
    return [(command[0].start, command[0].start, assignment)]


def _may_start_python(argv: list[bytes]) -> bool:
    return roles.starts_python(argv) or commandline.program(argv) in (*roles.START_OTHERS, *commandline.POSIX_SHELLS)


def _locate_words(command: list[Word], names: Names) -> list[Edit]:
    argv = [word.bare for word in command]
    edits = []
    for at, role in roles.of(argv).items():
        word = command[at]
        if role == roles.SHELL_TEXT:
            if re.fullmatch(rb"'[^']*'", word.text):
                edits.append((word.start, word.end, _quoted(adapt(word.text[1:-1], names))))
        elif word.text.startswith(b"-"):
            length = roles.option_length(word.text)
            if length and names.has(word.bare[length:]):
                edits += _locate(Word(word.start + length, word.text[length:], word.splits, word.globs), role)
        elif names.has(word.bare) or _may_be_frozen(argv, at, role):
            edits += _locate(word, role)
    return edits


def _may_be_frozen(argv: list[bytes], at: int, role: bytes) -> bool:
    """For a word that is not the name of a frozen file as it stands."""
    last = os.path.basename(argv[at])
    if role == roles.RUN:
        is_program = any(len(argv) - len(inner) == at for inner in commandline.chain(argv))
        return not is_program or last.endswith(kinds.CODE_SUFFIXES)
    is_surely_a_file = role == roles.EDIT or commandline.program(argv) in (b"cp", *roles.FILTERS)
    return _is_computed(last) and (is_surely_a_file or kinds.is_settings(last))


def _is_computed(path: bytes) -> bool:
    """Whether its last part has a variable or a placeholder."""
    return any(mark in os.path.basename(path) for mark in (b"$", b"{"))


def _locate_target(word: Word, role: bytes) -> list[Edit]:
    """sh does not split the file of a redirection into words, so neither may the call of locate.sh."""
    edits = _locate(word, role)
    if not (edits and word.splits) or word.text.startswith(b"~") or b"\\" in word.text:
        return edits
    (_, _, opening), (_, _, closing) = edits
    return [(word.start, word.start, b'"%s"' % opening), (word.end, word.end, b'"%s"' % closing)]


def _locate(word: Word, role: bytes) -> list[Edit]:
    if word.globs or _SEVERAL_WORDS.search(word.text):
        return []
    # An unquoted variable may stand for no word, or for several.
    quote = b"" if word.splits else b'"'
    opening = b'%s$("$GPUD_SNAPSHOT"%s %s ' % (quote, LOCATE, role)
    return [(word.start, word.start, opening), (word.end, word.end, b")" + quote)]
