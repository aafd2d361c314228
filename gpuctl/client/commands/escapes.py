"""Warns of programs, such as sudo and tmux, that run their command outside the job's cgroup."""

from __future__ import annotations

import os

from gpuctl.client import linux
from gpuctl.client.commands import commandline
from gpuctl.client.notes import Note, warning

_PAM_FOLDERS = (b"/etc/pam.d/", b"/usr/lib/pam.d/")
_ENGINES = ("docker", "docker-compose", "podman")
_SSH_OPTIONS = b"-B -b -c -D -E -e -F -I -i -J -L -l -m -O -o -p -Q -R -S -W -w"


def warnings(commands: list[list[bytes]]) -> list[Note]:
    """For the first such program only."""
    for argv in commands:
        name = os.fsdecode(commandline.program(argv))
        if note := _misses_stand_in(name, argv):
            return [note]
        if name in ("tmux", "screen"):
            return [
                warning(
                    f"what you start in {name} runs outside the job, or is ended when you detach",
                    f"start {name} first, and use `gpuctl run` or `gpuctl shell` inside it",
                )
            ]
        if name in ("at", "batch"):
            return [
                warning(
                    f"{name} runs its command later, outside the job's fence and without its GPUs",
                    f"put it first, as in `echo gpuctl submit -- CMD | {name} ...`",
                )
            ]
        if typed := _leaves_cgroup(name, argv):
            return [
                warning(
                    f"{typed} leaves the job's fence, where GPU numbers mean other people's GPUs",
                    f"put it first, as in `{typed} ... gpuctl run -- CMD`",
                )
            ]
    return []


def _misses_stand_in(name: str, argv: list[bytes]) -> Note | None:
    """A container is kept in its job by a stand-in for the engine, which is found on the job's PATH."""
    outside = "so its container is outside the job: it is not fenced, and `cancel` cannot end it"
    if name in _ENGINES and b"/" in argv[0]:
        return warning(f"{name} is named by its path, {outside}", f"write only `{name}`")
    inner = os.fsdecode(commandline.program(commandline.chain(argv)[-1]))
    if name in ("sudo", "doas") and inner in _ENGINES and not any(word.startswith(b"PATH=") for word in argv):
        hint = f"pass the job's variables on: gpuctl run -- sh -c 'sudo -E env PATH=\"$PATH\" {inner} ...'"
        return warning(f"{name} gives {inner} another PATH, {outside}", hint)
    return None


def _leaves_cgroup(name: str, argv: list[bytes]) -> str | None:
    """How the command is typed, if it gets a login session or a unit of its own."""
    if name in ("su", "systemd-run", "run0"):
        return name
    if name == "sudo":
        if {b"-i", b"--login"}.intersection(commandline.wrapper_options(argv)):
            return "sudo -i"
        return name if opens_session(b"sudo") else None
    if name == "runuser":
        has_command = {b"-u", b"--user"}.intersection(commandline.wrapper_options(argv))
        if not has_command and {b"-", b"-l", b"--login"}.intersection(argv):
            return "runuser -l"
        return name if opens_session(b"runuser") else None
    if name == "doas":
        return name if opens_session(b"doas") else None
    if name == "pkexec":
        return name if opens_session(b"polkit-1") or not _pam_rules(b"polkit-1") else None
    if name == "machinectl":
        return "machinectl shell" if b"shell" in argv or b"login" in argv else None
    if name == "ssh":
        operands = commandline.split_options(argv[1:], _SSH_OPTIONS)[1]
        return "ssh" if operands and _is_this_machine(operands[0]) else None
    return None


def _is_this_machine(destination: bytes) -> bool:
    host = os.fsdecode(destination).rpartition("@")[2].lower()
    own = os.uname().nodename.lower()
    return host in ("localhost", "::1", own, own.partition(".")[0]) or host.startswith("127.")


def _pam_rules(service: bytes, folders: tuple[bytes, ...] = _PAM_FOLDERS) -> list[list[bytes]]:
    for folder in folders:
        if text := linux.read(os.fsdecode(os.path.join(folder, service))):
            rules = (line.partition(b"#")[0].split() for line in text.splitlines())
            return [rule for rule in rules if rule]
    return []


def opens_session(service: bytes, folders: tuple[bytes, ...] = _PAM_FOLDERS) -> bool:
    """Whether this PAM service has logind move its command. For plain sudo, that depends on the distribution."""
    services = [service]
    for name in services:
        for rule in _pam_rules(name, folders):
            if rule[0] not in (b"session", b"-session", b"@include"):
                continue
            if any(word.endswith(b"pam_systemd.so") for word in rule):
                return True
            if {b"@include", b"include", b"substack"}.intersection(rule[:2]) and rule[-1] not in services:
                services.append(rule[-1])
    return False
