"""What a target's name stands for. docs/remote.md describes targets.toml."""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from gpuctl.client import options
from gpuctl.protocol.tomlfile import Reader, Section, boolean, duration, listed, read_toml, text
from gpuctl.protocol.wire import Refusal

SITE_FILE = Path("/etc/gpud/targets.toml")
HOST_SECONDS = 5.0
SLURM_SECONDS = 20.0  # a login shell on a cluster is slow to start, and so is a busy controller


@dataclass(frozen=True)
class Target:
    name: str
    host: str | None = None  # None for a pool, and for Slurm on this machine
    hosts: tuple[str, ...] = ()
    gpuctl: str = "gpuctl"
    folder: str | None = None
    preamble: str = ""
    timeout: float = HOST_SECONDS
    slurm: bool = False
    partition: str | None = None
    account: str | None = None
    slurm_args: tuple[str, ...] = ()


def _host(value: object) -> str:
    if "," in (name := options.target(text(value))):
        raise Refusal("it names several hosts", 'write a pool as hosts = ["gpu1", "gpu2"]')
    return name


def _hosts(value: object) -> tuple[str, ...]:
    if not (names := listed(_host, '["gpu1", "gpu2"]')(value)):
        raise Refusal("it is empty", "name one host or more")
    return tuple(dict.fromkeys(names))


def _folder(value: object) -> str:
    if not (folder := text(value)).startswith(("/", "~/")) and folder != "~":
        raise Refusal("it must be a whole path", "begin it with / or ~/")
    return folder


def _preamble(value: object) -> str:
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str) and "\0" not in line for line in lines):
        raise Refusal("it must be shell commands", 'write them in quotes, as in "module load cuda"')
    return "\n".join(map(str, lines)).strip()


def _timeout(value: object) -> float:
    if not 0 < (seconds := duration(value)) <= 3600:
        raise Refusal("it must be above 0, and at most an hour", 'write a time such as "10s"')
    return seconds


_COMMON: dict[str, Reader] = {
    "slurm": boolean,
    "host": _host,
    "folder": _folder,
    "preamble": _preamble,
    "timeout": _timeout,
}
_OF_HOSTS: dict[str, Reader] = {"hosts": _hosts, "gpuctl": text}
_OF_SLURM: dict[str, Reader] = {
    "partition": text,
    "account": text,
    "slurm_args": listed(lambda value: options.slurm_argument(text(value)), '["--qos=high"]'),
}


def _read(file: Section, name: str) -> Target:
    if not isinstance(file.values[name], dict):
        raise file.mistake(name, f"{name!r} is outside any target", "begin each target with a line such as [lab]")
    section = file.section(name)
    if any(isinstance(value, dict) for value in section.values.values()):
        raise file.mistake(name, f"target {name!r} holds a table", 'put a name with a dot in quotes: ["gpu1.lab"]')
    try:
        if _host(name) != name:
            raise Refusal(f"cannot use {name!r} as a target", "leave out the spaces")
    except Refusal as error:
        raise file.mistake(name, error.message, error.hint) from None
    values = section.read(_COMMON | _OF_HOSTS | _OF_SLURM)
    slurm = values.get("slurm", False)
    misplaced = [key for key in values if key in (_OF_HOSTS if slurm else _OF_SLURM)]
    if misplaced:
        key = misplaced[0]
        hint = "name a login node with host" if slurm else "add slurm = true"
        raise section.mistake(key, f"{key} is {'not' if slurm else 'only'} for Slurm", f"{hint}, or leave it out")
    if "host" in values and "hosts" in values:
        raise section.mistake("hosts", "it has both host and hosts", "keep host for one machine, or hosts for a pool")
    if slurm:
        values.setdefault("timeout", SLURM_SECONDS)
    elif "hosts" not in values:
        values.setdefault("host", name)
    return Target(name, **values)


@cache
def _named() -> dict[str, Target]:
    home = os.environ.get("XDG_CONFIG_HOME", "")
    own = Path(home if os.path.isabs(home) else os.path.expanduser("~/.config"), "gpud/targets.toml")
    found: dict[str, Target] = {}
    for path in filter(os.path.lexists, (own, SITE_FILE)):
        file = read_toml(path)
        for name in file.values:
            found.setdefault(name, _read(file, name))  # the user's own file comes first, and wins
    return found


def find(name: str) -> Target:
    """A host of a pool gets the pool's settings even when named alone, so that an id such as gpu2:12 works."""
    named = _named()
    if name in named:
        return named[name]
    if "," in name:
        return Target(name, hosts=tuple(name.split(",")))
    if name == "slurm" and shutil.which("sbatch"):
        return Target(name, slurm=True, timeout=SLURM_SECONDS)
    entry, plus, cluster = name.rpartition("+")
    if plus and cluster and (through := find(entry)).slurm:
        return replace(through, name=name, slurm_args=(*through.slurm_args, f"--clusters={cluster}"))
    pool = next((pool for pool in named.values() if name in pool.hosts), Target(name))
    return replace(pool, name=name, host=name, hosts=())


def clusters_in(slurm_args: Sequence[str]) -> list[str]:
    """The Slurm clusters that these options name. The last such option wins."""
    names: list[str] = []
    for argument in slurm_args:
        if found := re.fullmatch(r"(?:--clusters?=|-M)(.+)", argument):
            names = found[1].split(",")
    return names


def one_cluster(names: list[str]) -> str | None:
    """None if no cluster is named, or if Slurm is left to choose."""
    return names[0] if len(names) == 1 and names != ["all"] else None


def members(target: Target) -> list[Target]:
    """The hosts of a pool."""
    found = []
    for name in target.hosts:
        if (member := find(name)).slurm or member.hosts:
            what = "a Slurm cluster" if member.slurm else "a pool itself"
            raise Refusal(f"cannot use {name} in the pool {target.name}: it is {what}", "list only hosts", "usage")
        # Two pools may share a host, and each has its own folder and preamble for it.
        own = name in _named() or target.name not in _named()
        found.append(member if own else replace(target, name=name, host=name, hosts=()))
    return found
