"""Runs systemctl and systemd's other tools. It blocks: call it off the loop."""

import os
import subprocess

from gpuctl.protocol.units import format_time


class SystemctlError(Exception):
    """systemd did not do what it was asked. The text says why."""


def has_systemd() -> bool:
    return os.path.isdir("/run/systemd/system")


def run_tool(*command: str, timeout: float = 30.0, check: bool = True) -> str:
    name = " ".join(word for word in command[:2] if not word.startswith("-"))
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=timeout
        )
    except subprocess.TimeoutExpired:
        raise SystemctlError(f"`{name}` took over {format_time(timeout)}") from None
    except OSError as error:
        raise SystemctlError(f"{command[0]} cannot be run ({error.strerror})") from None
    if check and result.returncode:
        first_line = result.stderr.strip().partition("\n")[0]
        raise SystemctlError(first_line.rstrip(".") or f"`{name}` failed")
    return result.stdout


def systemctl(verb: str, *arguments: str, timeout: float = 30.0, check: bool = True) -> str:
    return run_tool("systemctl", verb, "--no-ask-password", *arguments, timeout=timeout, check=check)


def unit_property(unit: str, name: str) -> str:
    return systemctl("show", "--value", f"--property={name}", unit).strip()
