"""Whether Docker's containers outside any job can reach the GPUs. It only reads files: root never asks an engine."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from gpuctl.protocol.units import count
from gpud.core.state.model import TICKS_PER_SECOND
from gpud.host.isolation.containment import SLICE
from gpud.host.isolation.lock import CONTAINERS
from gpud.host.process import procfs
from gpud.host.process.cgroup import Cgroup

SETTINGS = "/etc/docker/daemon.json"
_LOCKED = CONTAINERS.name.lstrip("/")
_OPEN = "containers outside any job can reach every GPU"


@dataclass(frozen=True)
class Verdict:
    is_closed: bool
    text: str
    hint: str = ""


def under_the_lock() -> Verdict | None:
    """None on a machine without Docker."""
    entries = procfs.everything()
    engines = [entry for entry in entries if entry.name == "dockerd" and procfs.real_uid(entry.process.pid) == 0]
    if not (engines or shutil.which("dockerd")):
        return None
    words = (procfs.read(engines[0].process.pid, "cmdline") or b"") if engines else b""
    arguments = words.decode(errors="replace").replace("=", "\0").split("\0")
    file = Path(_option(arguments, "--config-file") or SETTINGS)
    how = f'add "cgroup-parent": "{_LOCKED}" to {file}, and restart Docker and its containers'
    try:
        parent = _option(arguments, "--cgroup-parent") or _parent_in(file)
    except (OSError, ValueError) as error:
        return Verdict(False, f"cannot tell whether {_OPEN}: {file} cannot be read ({error})", how)
    if parent.lstrip("/") != _LOCKED:
        return Verdict(False, _OPEN, how)
    if engines and "--cgroup-parent" not in arguments and _changed_since_start(file, engines[0]):
        return Verdict(False, f"{file} has changed since Docker started", "restart Docker and its containers")
    if outside := _running_outside(entries):
        text = f"{count(len(outside), 'container')} outside any job can still reach every GPU: {', '.join(outside[:8])}"
        return Verdict(False, text, "restart them, or make them again without a --cgroup-parent of their own")
    return Verdict(True, f"containers outside any job start in {_LOCKED}, where they can open no GPU")


def _option(arguments: list[str], name: str) -> str | None:
    return arguments[arguments.index(name) + 1] if name in arguments[:-1] else None


def _parent_in(file: Path) -> str:
    text = file.read_bytes().strip() if file.exists() else b""
    settings = json.loads(text or b"{}")
    if not isinstance(settings, dict):
        raise ValueError("it is not a JSON object")
    return str(settings.get("cgroup-parent", ""))


def _changed_since_start(file: Path, engine: procfs.Stat) -> bool:
    now = procfs.now()
    started = now.wall - now.uptime + (engine.process.start + 1) / TICKS_PER_SECOND
    return file.stat().st_mtime > started


def _running_outside(entries: list[procfs.Stat]) -> list[str]:
    filtered = (CONTAINERS, Cgroup(f"/{SLICE}"), Cgroup("/user.slice"))
    pids = [entry.process.pid for entry in entries]
    outside = [pid for pid in pids if not any(group.contains(procfs.cgroup(pid)) for group in filtered)]
    return sorted(set(filter(None, map(procfs.container, outside))))
