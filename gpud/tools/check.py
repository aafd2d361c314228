"""`gpud check`: looks at the settings, the socket, the driver and the fence, and says how to mend each."""

import asyncio
import grp
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gpuctl.protocol import replies
from gpuctl.protocol.units import count, printable
from gpuctl.protocol.wire import Refusal
from gpud import settings as settings_file
from gpud.core.state.model import Gpu
from gpud.core.state.table import is_named
from gpud.devices.prober import Prober
from gpud.host.isolation import containment
from gpud.host.isolation.containment import Containment
from gpud.settings import Settings
from gpud.tools import check_containers, daemon_client, settings_review

_Level = Literal["ok", "note", "FAULT"]

_DRIVER_HINT = "see whether nvidia-smi works; after a driver upgrade, reload the driver or reboot"
_FENCE_HINT = 'it needs root, cgroup v2 and CONFIG_CGROUP_BPF; set enforce = "watch" to do without'
_WARNING_HINTS = {
    "journal": ("journal", "free some space on its disk"),
    "gpus-setting": ("settings", "`nvidia-smi -L` lists the GPUs"),
    "drain": ("driver", "`gpuctl drain --all --off` ends that"),
    "driver": ("driver", _DRIVER_HINT),
}
_GPU_HINTS = {
    "faulty": "see `journalctl -k | grep NVRM`; reset it after `gpuctl drain --all --wait`, then `drain --all --off`",
    "stuck": "it comes back by itself when what is named has gone",
    "drained": "`gpuctl drain --off {}` puts it back in service",
    "busy": "if that program should not keep jobs off the GPU, add its name to ignore_processes",
}
# These go before the hint for the state, for a status that has a cause.
_CAUSE_HINTS = {
    "fabric": "see `systemctl status nvidia-fabricmanager`; if CUDA works, set wait_for_fabric = false",
    "compute-mode": "`nvidia-smi -i {} -c DEFAULT` changes that",
    "mig": "`gpuctl ls` lists the slices, and `nvidia-smi mig` makes them",
    "old-mig-layout": "it comes back by itself when that lease has ended",
    "unlisted-process": "`sudo fuser -v /dev/nvidia*` lists the processes that have a GPU open",
}


@dataclass(frozen=True)
class Finding:
    level: _Level
    topic: str
    text: str
    hint: str = ""

    def __str__(self) -> str:
        hint = f"\n{'':17}hint: {printable(self.hint)}" if self.hint else ""
        return f"{self.level:7}{self.topic:10}{printable(self.text)}{hint}"


def findings(config: Path | None, path: Path, only_settings: bool) -> Iterator[Finding]:
    settings = Settings()
    try:
        settings = settings_file.load(config)
        if not (config and config.exists()):
            yield Finding("ok", "settings", "no file; the defaults apply")
        elif doubts := settings_review.doubts(config, settings):
            yield from (Finding(doubt.level, "settings", doubt.text, doubt.hint) for doubt in doubts)
        else:
            yield Finding("ok", "settings", str(config))
    except Refusal as refusal:
        yield Finding("FAULT", "settings", refusal.message, refusal.hint)
    if only_settings:
        return

    # A running daemon knows best, and an admin may have had it let go of the driver.
    listing: replies.Listing | None = None
    try:
        listing = daemon_client.ask(path, "ls", limit=0)
        yield _socket(path)
    except Refusal as refusal:
        yield Finding("note" if refusal.code == "absent" else "FAULT", "socket", refusal.message, refusal.hint)
        if refusal.code == "denied":
            return  # what this user could try out says nothing of the daemon
    yield from _as_the_daemon_sees_it(listing, settings) if listing else _as_seen_from_here(settings)
    enforce = listing["enforce"] if listing else settings.enforce
    if enforce == "lock" and (docker := check_containers.under_the_lock()):
        yield Finding("ok" if docker.is_closed else "note", "docker", docker.text, docker.hint)


def _socket(path: Path) -> Finding:
    info = path.stat()
    try:
        entry = grp.getgrgid(info.st_gid)
        group, members = entry.gr_name, entry.gr_mem
    except KeyError:
        group, members = str(info.st_gid), []
    text = f"{path}, mode {stat.S_IMODE(info.st_mode):04o}, group {group}"
    if info.st_uid or info.st_mode & 0o002 or members:
        return Finding("ok", "socket", text)
    if not info.st_gid:
        return Finding("FAULT", "socket", f"{text}: only root can connect", "`groupadd --system gpud`, then restart")
    return Finding("note", "socket", f"{text}, which lists no members", f"add people with `usermod -aG {group} NAME`")


def _as_the_daemon_sees_it(listing: replies.Listing, settings: Settings) -> Iterator[Finding]:
    gpus, of_history = listing["gpus"], listing.get("history_problem")
    causes = listing.get("causes") or replies.Causes(warning=None, gpus={})  # release 0.1.0 sends none
    if of_history:
        problem, _, remedy = of_history.rpartition("; ")
        yield Finding("FAULT", "history", problem, remedy)
    warnings = [warning for warning in listing["warnings"] if warning != of_history]
    if gpus and not warnings:
        simulated = ", simulated" if any(gpu["simulated"] for gpu in gpus) else ""
        yield Finding("ok", "driver", count(len(gpus), "GPU") + simulated)
    for warning in warnings:
        topic, hint = _WARNING_HINTS[causes["warning"] or "driver"]
        yield Finding("FAULT", topic, warning, hint)
    known = [Gpu(gpu["uuid"] or "", gpu["index"], gpu["name"]) for gpu in gpus]
    for name in settings.gpus or ():
        if known and not any(is_named(gpu, name) for gpu in known):
            hint = "`nvidia-smi -L` lists them; after a change, run `systemctl reload gpud`"
            yield Finding("FAULT", "settings", f"`gpus` names GPU {name}, which gpud does not have", hint)
    for gpu in gpus:
        if gpu["state"] in _GPU_HINTS and not warnings:
            hint = _CAUSE_HINTS.get(causes["gpus"].get(gpu["uuid"] or "", "")) or _GPU_HINTS[gpu["state"]]
            level: _Level = "FAULT" if gpu["state"] == "faulty" else "note"
            yield Finding(level, f"GPU {gpu['index']}", f"{gpu['state']}: {gpu['reason']}", hint.format(gpu["index"]))
    for text in listing["lapses"]:
        yield Finding("FAULT", "fence", text, _FENCE_HINT if settings.cgroups else "set cgroups = true")
    for text in listing["notes"]:
        yield Finding("note", "fence", text)
    if not listing["lapses"] and not listing["notes"]:
        yield Finding("ok", "fence", f"each job has a cgroup and a device filter (enforce is {listing['enforce']})")
    if "suspend" in listing:  # releases before 0.3.0 do not send it
        yield _suspending(listing["suspend"])


def _suspending(rules: replies.SuspendRules) -> Finding:
    if rules["problem"] is None:
        return Finding("ok", "suspend", f"gpud may suspend jobs by itself: driver {rules['driver']} has passed")
    hint = "" if rules["jobs"] == "none" else "`sudo gpud check --suspend` tries it, and says what to mend"
    return Finding("note", "suspend", f"gpud suspends nothing by itself: {rules['problem']}", hint)


def _as_seen_from_here(settings: Settings) -> Iterator[Finding]:
    prober = Prober(None)
    reading = asyncio.run(prober.read(settings.driver_timeout))
    prober.let_go()
    if reading.problem or not reading.samples:
        yield Finding("FAULT", "driver", reading.problem or "it lists no GPU", _DRIVER_HINT)
    else:
        yield Finding("ok", "driver", count(len(reading.samples), "GPU"))
    for sample in reading.samples:
        if sample.fault:
            yield Finding("FAULT", f"GPU {sample.index}", sample.fault, _GPU_HINTS["faulty"])
        elif sample.fabric_problem and settings.wait_for_fabric:
            yield Finding("FAULT", f"GPU {sample.index}", sample.fabric_problem, _CAUSE_HINTS["fabric"])

    if settings.enforce == "watch" or not settings.cgroups:
        yield Finding("note", "fence", "the fence is off, as the settings ask")
    elif problem := containment.obstacle() or _try_a_fence():
        yield Finding("note" if os.geteuid() else "FAULT", "fence", f"the fence is off: {problem}", _FENCE_HINT)
    else:
        yield Finding("ok", "fence", "cgroups can be made, and device filters attached")


def _try_a_fence() -> str | None:
    trial = Containment(f"gpud-check-{os.getpid()}", scope=False)
    placement = trial.place("job-trial", None, [])
    trial.remove_empty()
    return placement.cgroup_problem or placement.filter_problem
