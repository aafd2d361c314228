"""Reads the TOML files that people write, and says on which line a mistake is."""

import codecs
import difflib
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpuctl.protocol.units import is_whole, parse_size, parse_time
from gpuctl.protocol.wire import Refusal

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Reader = Callable[[Any], Any]  # checks and converts one value, or raises a Refusal


@dataclass(frozen=True)
class Section:
    """One table of a file."""

    file: Path
    lines: list[str]
    values: dict[str, Any]
    path: str = ""
    start: int = 0  # the index of the line on which it begins
    homes: Mapping[str, str] = field(default_factory=dict)  # where each key of the file belongs, in words

    @property
    def place(self) -> str:
        return f"under [{self.path}]" if self.path else "at the top of the file"

    def read(self, keys: Mapping[str, Reader], nested: tuple[str, ...] = ()) -> dict[str, Any]:
        """Convert each value with the reader for its key. The keys in `nested` are left for `sections`."""
        result = {}
        for key, value in self.values.items():
            if key in nested:
                continue
            if key not in keys and key in self.homes:
                raise self.mistake(key, f"unknown key {key!r} {self.place}", f"it belongs {self.homes[key]}")
            if key not in keys:
                known = [*keys, *nested]
                nearest = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.5)
                hint = f"did you mean {nearest[0]!r}?" if nearest else "the keys are " + ", ".join(known)
                raise self.mistake(key, f"unknown key {key!r}", hint)
            try:
                result[key] = keys[key](value)
            except Refusal as error:
                raise self.mistake(key, f"{key}: {error.message}", error.hint) from None
        return result

    def sections(self, key: str) -> list["Section"]:
        """The tables written as [[key]] within this one."""
        path = f"{self.path}.{key}".lstrip(".")
        tables = self.values.get(key, [])
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise self.mistake(key, f"{key} must be a list of tables", f"begin each with [[{path}]]")
        starts = self._find(rf"\s*\[\[\s*{re.escape(path)}\s*\]\]") + [self.start] * len(tables)
        return [replace(self, values=t, path=path, start=start) for t, start in zip(tables, starts, strict=False)]

    def section(self, key: str) -> "Section":
        """The table written as [key] within this one. It may be absent."""
        path, values = f"{self.path}.{key}".lstrip("."), self.values.get(key, {})
        if not isinstance(values, dict):
            raise self.mistake(key, f"{key} must be a table", f"write its keys below a line [{path}]")
        header = re.compile(rf"\s*\[\s*{re.escape(path)}\s*[.\]]")
        starts = [n for n, line in enumerate(self.lines) if header.match(line.replace('"', ""))]
        exact = [n for n in starts if f"{path}]" in self.lines[n].replace('"', "").replace(" ", "")]
        return replace(self, values=values, path=path, start=(exact or starts or [self.start])[0])

    def line_of(self, key: str) -> int:
        name = rf"[\"']?{re.escape(key)}[\"']?"
        found = self._find(rf"\s*(\[+\s*([\w.]+\.)?)?{name}\s*[=.\]]") or [self.start]
        return found[0] + 1

    def mistake(self, key: str, what: str, hint: str) -> Refusal:
        return Refusal(f"cannot use {self.file}, line {self.line_of(key)}: {what}", hint, "settings")

    def _find(self, pattern: str) -> list[int]:
        return [n for n in range(self.start, len(self.lines)) if re.match(pattern, self.lines[n])]


def read_lines(file: Path) -> list[str]:
    try:
        raw = file.read_bytes()
    except OSError as error:
        raise Refusal(
            f"cannot read {file}: {error.strerror}", "check the path, and who may read it", "settings"
        ) from None
    # As Windows editors save it: a byte order mark, perhaps UTF-16, and a legacy code page in comments.
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        decoded = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeError:
        decoded = raw.decode("cp1252", errors="replace")
    return re.split(r"\r\n|\r|\n", decoded)


def read_toml(file: Path, homes: Mapping[str, str] | None = None) -> Section:
    lines = read_lines(file)
    content = "\n".join(lines)
    try:
        return Section(file, lines, tomllib.loads(content), homes=homes or {})
    except tomllib.TOMLDecodeError as error:
        what, _, where = str(error).partition(" (at ")
        found = re.match(r"line (\d+)", where)  # otherwise it is "end of document"
        line = int(found[1]) if found else content.rstrip().count("\n") + 1
        hint = 'write key = value, with text, times and sizes in straight quotes: poll = "2s"'
        if re.match("Can ?not (declare|overwrite)", what):  # tomli 2.0.0 has the space
            hint = "the file has that table or key already; make the change there"
        elif hidden := [letter for letter in lines[line - 1].expandtabs() if not letter.isprintable()]:
            hint = f"the line has an invisible character, U+{ord(hidden[0]):04X}; type it again"
        raise Refusal(f"cannot use {file}, line {line}: it is not valid TOML ({what})", hint, "settings") from None


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise Refusal("it must be some text", "put a word or more in quotes")
    if hidden := [letter for letter in value.strip() if not letter.isprintable()]:
        raise Refusal(f"it has an invisible character, U+{ord(hidden[0]):04X}", "type it again, on one line")
    return value.strip()


def whole(value: object) -> int:
    if not (type(value) in (int, str) and is_whole(str(value))):
        raise Refusal("it must be a whole number", "write digits only, such as 2")
    return int(str(value))


def boolean(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "false"):
        raise Refusal("it must be true or false", "write true or false, without quotes")
    return word == "true"


def duration(value: object) -> float:
    return parse_time(str(value))


def size(value: object) -> int:
    return parse_size(str(value))


def one_of(*choices: str) -> Reader:
    def read_choice(value: object) -> str:
        if (word := str(value).strip().lower()) not in choices:
            raise Refusal(f"{value!r} is not one of its values", "write " + " or ".join(f'"{c}"' for c in choices))
        return word

    return read_choice


def listed(reader: Reader, example: str) -> Reader:
    def read_list(value: object) -> tuple[Any, ...]:
        if not isinstance(value, list):
            raise Refusal("it must be a list", f"write it as {example}")
        return tuple(map(reader, value))

    return read_list


def _gpu_name(value: object) -> str:
    name = str(value).strip()
    if is_whole(name):
        return str(int(name))
    if not name.upper().startswith("GPU-"):
        raise Refusal(f"{value!r} is neither an index nor a UUID", "`nvidia-smi -L` lists both")
    return name


gpu_names = listed(_gpu_name, '[0, 1, "GPU-..."]')
