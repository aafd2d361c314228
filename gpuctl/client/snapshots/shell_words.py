"""Splits a shell's text into simple commands, and keeps the place of each word, so that it can be edited there."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

_BLANKS = re.compile(rb"(?:[ \t]+|\\\n|#[^\n]*)*")
_REDIRECT = re.compile(rb"\d*(<<<|<<-|<<|<>|<&|>&|>>|>\||&>>|&>|<(?!\()|>(?!\())")
_OPERATOR = re.compile(rb";;&|;;|;&|&&|\|\||[;&|\n()]")
_PLAIN = re.compile(rb"[^\s;&|()<>'\"`$\\]+|\\.|[\r\f\v]", re.DOTALL)
_IN_DOUBLE_QUOTES = re.compile(rb"(?:[^\"`$\\]+|\\.)*", re.DOTALL)
_IN_BRACES = re.compile(rb"(?:[^}'\"`$\\]+|\\.)*", re.DOTALL)
_IN_TEST = re.compile(rb"(?:[\s;&|()<>]+|\\\n)*")
_SINGLE_QUOTED = re.compile(rb"'[^']*'")
_ANSI_QUOTED = re.compile(rb"\$'(?:[^'\\]|\\.)*'", re.DOTALL)
_OWN_PATH = re.compile(rb"\$0|\$BASH_SOURCE\b|\$\{(?:0|BASH_SOURCE(?:\[0\])?)(?=[}%#/:])")
_GLOB = frozenset(b"*?[")
_KEYWORDS = (b"if", b"then", b"elif", b"else", b"while", b"until", b"do", b"!", b"{")


class Unreadable(Exception):
    """A quote or a bracket is not closed."""


@dataclass
class Word:
    start: int
    text: bytes  # as it is written, with its quotes
    splits: bool = False  # it has an expansion, and no quotes around any part
    globs: bool = False  # it has a * or the like outside quotes

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def bare(self) -> bytes:
        """Without its quotes. It is good for looking at, and not for running."""
        return self.text.replace(b'"', b"").replace(b"'", b"")


@dataclass
class Parsed:
    commands: list[list[Word]] = field(default_factory=list)  # each with its leading assignments
    redirects: list[tuple[bytes, Word]] = field(default_factory=list)  # the operator, and the file
    own_paths: list[Word] = field(default_factory=list)  # each $0 and $BASH_SOURCE. One in braces lacks its end


def parse(text: bytes) -> Parsed:
    reader = _Reader(text)
    try:
        reader.commands(closer=b"")
    except RecursionError:
        raise Unreadable from None
    return reader.parsed


class _Reader:
    def __init__(self, text: bytes) -> None:
        self.parsed = Parsed()
        self._text, self._at = text, 0
        self._documents: list[tuple[bytes, bool]] = []  # the end marks of the here-documents that follow this line
        self._in_backquotes = False

    def _take(self, pattern: re.Pattern[bytes]) -> re.Match[bytes] | None:
        found = pattern.match(self._text, self._at)
        if found:
            self._at = found.end()
        return found

    def _sees(self, *starts: bytes) -> bool:
        return self._text.startswith(starts, self._at)

    def commands(self, closer: bytes) -> None:
        """Read up to `closer`, and past it. An empty one is the text's end."""
        words: list[Word] = []
        open_cases, in_pattern = 0, False  # the patterns of a `case` are not commands, and end in a lone bracket
        while True:
            self._take(_BLANKS)
            if self._at >= len(self._text) and closer:
                raise Unreadable
            if self._at >= len(self._text) or (closer and not in_pattern and self._sees(closer)):
                self._at += len(closer)
                self._add(words)
                return
            if not in_pattern and self._sees(b"(("):
                self._skip_brackets()
            elif redirect := self._take(_REDIRECT):
                self._redirect(redirect[1])
            elif operator := self._take(_OPERATOR):
                self._add(words)
                words = []
                if operator[0] == b"\n":
                    self._skip_documents()
                elif operator[0] == b"(" and not in_pattern:
                    self.commands(closer=b")")
                elif operator[0] == b")":
                    in_pattern = False
                elif operator[0].startswith((b";;", b";&")):
                    in_pattern = open_cases > 0
            else:
                word = self._word()
                if word.text == b"esac" and not words and open_cases:
                    open_cases, in_pattern = open_cases - 1, False
                elif word.text == b"in" and len(words) == 2 and words[0].text == b"case":
                    open_cases, in_pattern, words = open_cases + 1, True, []
                elif word.text == b"[[" and not words and not in_pattern:
                    self._skip_test()
                elif not in_pattern and (words or word.text not in _KEYWORDS):
                    words.append(word)

    def _skip_test(self) -> None:
        """Within [[ ]], what follows && is no command, and < is no redirection."""
        while self._take(_IN_TEST) and self._word().text != b"]]":
            pass

    def _add(self, words: list[Word]) -> None:
        if words:
            self.parsed.commands.append(words)

    def _redirect(self, operator: bytes) -> None:
        self._take(_BLANKS)
        if self._at >= len(self._text) or _OPERATOR.match(self._text, self._at):
            return  # as in [[ a =~ (<|>) ]]
        if _REDIRECT.match(self._text, self._at) and not self._text[self._at : self._at + 1].isdigit():
            return
        word = self._word()
        if operator in (b"<<", b"<<-"):
            self._documents.append((word.bare.replace(b"\\", b""), operator == b"<<-"))
        else:
            self.parsed.redirects.append((operator, word))

    def _skip_documents(self) -> None:
        for mark, strips_tabs in self._documents:
            tabs = rb"\t*" if strips_tabs else b""
            end = re.compile(rb"^%s%s$" % (tabs, re.escape(mark)), re.MULTILINE).search(self._text, self._at)
            self._at = min(end.end() + 1, len(self._text)) if end else len(self._text)
        self._documents = []

    def _word(self) -> Word:
        start, expands, quotes, globs = self._at, False, False, False
        while True:
            is_expansion = self._sees(b"$", b"`")
            if plain := self._take(_PLAIN):
                globs = globs or not _GLOB.isdisjoint(plain[0])
            elif self._take(_ANSI_QUOTED):
                quotes = True
            elif self._quoted_or_expanded():
                expands, quotes = expands or is_expansion, quotes or not is_expansion
            elif self._sees(b"<(", b">("):
                self._at += 2
                self.commands(closer=b")")
            elif self._sees(b"(") and self._at > start and self._text[self._at - 1] in b"=@+*?!":
                self._list()  # an array's values, or a pattern of bash's
            elif self._at == start:
                raise Unreadable
            else:
                return Word(start, self._text[start : self._at], expands and not quotes, globs)

    def _list(self) -> None:
        commands = len(self.parsed.commands)
        self._at += 1
        self.commands(closer=b")")
        del self.parsed.commands[commands:]

    def _quoted_or_expanded(self) -> bool:
        if self._sees(b"'"):
            if not self._take(_SINGLE_QUOTED):
                raise Unreadable
        elif self._sees(b'"'):
            self._double_quoted()
        elif self._sees(b"$") or (self._sees(b"`") and not self._in_backquotes):
            self._expansion(in_quotes=False)
        else:
            return False
        return True

    def _double_quoted(self) -> None:
        self._at += 1
        while self._take(_IN_DOUBLE_QUOTES) and not self._sees(b'"'):
            self._expansion(in_quotes=True)
        self._at += 1

    def _expansion(self, in_quotes: bool) -> None:
        if own := _OWN_PATH.match(self._text, self._at):
            self.parsed.own_paths.append(Word(self._at, own[0]))
        if self._sees(b"$(("):
            self._at += 1
            self._skip_brackets()
        elif self._sees(b"$(", b"`"):
            closer = b"`" if self._sees(b"`") else b")"
            self._at += 1 if closer == b"`" else 2
            outer, self._in_backquotes = self._in_backquotes, closer == b"`"
            self.commands(closer)
            self._in_backquotes = outer
        elif self._sees(b"${"):
            self._braces(in_quotes)
        elif self._sees(b"$"):
            self._at += 2 if self._sees(b"$$") else 1
        else:
            raise Unreadable

    def _braces(self, in_quotes: bool) -> None:
        self._at += 2
        while self._take(_IN_BRACES) and not self._sees(b"}"):
            if in_quotes and self._sees(b"'"):
                self._at += 1
            elif not self._quoted_or_expanded():
                raise Unreadable
        self._at += 1

    def _skip_brackets(self) -> None:
        """Arithmetic, in which << is no here-document."""
        depth = 0
        for found in re.compile(rb"[()]").finditer(self._text, self._at):
            depth += 1 if found[0] == b"(" else -1
            if depth == 0:
                self._at = found.end()
                return
        raise Unreadable
