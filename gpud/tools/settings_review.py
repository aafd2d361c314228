"""Finds what a settings file says validly, but can hardly mean. `gpud check` reports it; the daemon starts anyway."""

import difflib
import grp
import os
import pwd
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gpuctl.protocol.tomlfile import Section, read_toml
from gpuctl.protocol.units import format_size
from gpud.settings import HOMES, Settings, part_of_ram

_ALIKE = 0.85  # by difflib's measure; a letter or two are wrong


@dataclass(frozen=True)
class Doubt:
    level: Literal["note", "FAULT"]
    text: str
    hint: str


def doubts(file: Path, settings: Settings) -> list[Doubt]:
    """`settings` were loaded from `file`. An unknown name is only a note: its account may be yet to come."""
    top = read_toml(file)
    limits = top.section("limits")
    return [
        *_settings_among_resources(top.section("resources")),
        *_unknown_users(limits.section("user")),
        *_unknown_groups(limits.section("group")),
        *_unknown_access_groups(top, settings),
        *_odd_suspend_rules(top.section("suspend"), settings),
    ]


def _at(section: Section, key: str, text: str) -> str:
    return f"{section.file}, line {section.line_of(key)}: {text}"


def _settings_among_resources(resources: Section) -> Iterator[Doubt]:
    """[resources] takes any name, and is the last table of the packaged file, so it catches whatever is appended."""
    for name in resources.values:
        text = _at(resources, name, f"{name} is under [resources], so it only names a resource for --res")
        if HOMES.get(name) == "under [suspend]":
            continue  # sites may have had a resource such as `jobs` before it was a setting's name
        if name in HOMES:
            yield Doubt("FAULT", text, f"the setting belongs {HOMES[name]}; for a resource, choose another name")
        elif alike := difflib.get_close_matches(name.lower().replace("-", "_"), HOMES, n=1, cutoff=_ALIKE):
            yield Doubt("note", text, f"if you meant the setting {alike[0]}, it belongs {HOMES[alike[0]]}")


def _unknown_users(users: Section) -> Iterator[Doubt]:
    for name in users.values:
        account = _account_name(name)
        if account == _for_the_system(name) or (account is None and name.isdecimal()):
            continue  # a uid with no account goes by its number
        if account:
            hint = f"write the name as the system does: {account}"
        elif _is_group(name):
            hint = f"that is a group, whose limits belong under [limits.group.{name}]"
        else:
            hint = _spelling_hint(name, [entry.pw_name for entry in pwd.getpwall()], "getent passwd")
        yield Doubt("note", _at(users, name, f"there is no user {name!r}, so these limits apply to nobody"), hint)


def _unknown_groups(groups: Section) -> Iterator[Doubt]:
    for name in groups.values:
        if _is_group(name):
            continue
        if _account_name(name):
            hint = f"that is a user, whose limits belong under [limits.user.{name}]"
        else:
            hint = _spelling_hint(name, [entry.gr_name for entry in grp.getgrall()], "getent group")
        yield Doubt("note", _at(groups, name, f"there is no group {name!r}, so these limits apply to nobody"), hint)


def _unknown_access_groups(top: Section, settings: Settings) -> Iterator[Doubt]:
    for key, hint in (("admin_group", "only root is an admin"), ("socket_group", "make it with `groupadd`")):
        name = getattr(settings, key)
        if name != getattr(Settings, key) and not _is_group(name):
            yield Doubt("note", _at(top, key, f"there is no group {name!r}"), hint)


def _odd_suspend_rules(section: Section, settings: Settings) -> Iterator[Doubt]:
    rules = settings.suspend
    if "ram" in section.values and rules.ram > part_of_ram(100):
        text = f"ram is more than this machine's {format_size(part_of_ram(100))}"
        yield Doubt("note", _at(section, "ram", text), 'write a part of it, such as "50%"')
    if rules.slice > rules.max_wait:
        text = "slice is longer than max_wait, so a suspended job may wait for a whole slice"
        key = "slice" if "slice" in section.values else "max_wait"
        yield Doubt("note", _at(section, key, text), "shorten slice, or lengthen max_wait")


def _spelling_hint(name: str, known: list[str], command: str) -> str:
    alike = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    return f"did you mean {alike[0]!r}?" if alike else f"check the spelling with `{command} NAME`"


def _for_the_system(name: str) -> str:
    """The file is UTF-8 in any locale, but pwd and grp encode a name as the locale says."""
    return os.fsdecode(name.encode())


def _account_name(name: str) -> str | None:
    """The name that gpud would know this user by. A directory service may accept other spellings too."""
    try:
        entry = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(_for_the_system(name))
    except (KeyError, ValueError):
        return None
    return entry.pw_name


def _is_group(name: str) -> bool:
    if name.isdecimal():
        return True
    try:
        grp.getgrnam(_for_the_system(name))
    except (KeyError, ValueError):
        return False
    return True
