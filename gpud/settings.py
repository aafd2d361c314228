"""The settings file. Every key is optional, and docs/settings.md describes each."""

from dataclasses import dataclass
from pathlib import Path

from gpuctl.wire import Refusal
from gpud.core.table import Policy
from gpud.tomlfile import Reader, boolean, duration, gpu_names, listed, one_of, read_toml, text, whole

SYSTEM_FILE = Path("/etc/gpud/gpud.toml")
SYSTEM_STATE = Path("/var/lib/gpud")
DEFAULT_GROUP = "gpud"


@dataclass(frozen=True)
class Settings:
    socket_group: str = DEFAULT_GROUP
    socket_mode: int = 0o660
    admin_group: str = "gpud-admin"
    gpus: tuple[str, ...] | None = None
    enforce: str = "fence"
    cgroups: bool = True
    fatal_xids: tuple[int, ...] | None = None
    poll: float = 2
    driver_timeout: float = 10
    grace: float = 30
    max_grace: float = 600

    @property
    def policy(self) -> Policy:
        return Policy(self.gpus, self.grace, max(self.grace, self.max_grace), self.fatal_xids)


def _group(value: object) -> str:
    return str(value) if type(value) is int else text(value)


def _mode(value: object) -> int:
    if not (isinstance(value, str) and len(value) in (3, 4) and set(value) <= set("01234567")):
        raise Refusal("it must be octal digits in quotes", 'write it as "0660"')
    return int(value, 8) & 0o777


def _period(value: object) -> float:
    if (seconds := duration(value)) < 0.01:
        raise Refusal("it must be at least 10ms", 'write a time such as "2s"')
    return seconds


_KEYS: dict[str, Reader] = {
    "socket_group": _group,
    "socket_mode": _mode,
    "admin_group": _group,
    "gpus": gpu_names,
    "enforce": one_of("watch", "fence", "lock"),
    "cgroups": boolean,
    "fatal_xids": listed(whole, "[48, 79]"),
    "poll": _period,
    "driver_timeout": _period,
    "grace": duration,
    "max_grace": duration,
}


def load(file: Path | None) -> Settings:
    """None gives the defaults. So does the system's file where it does not exist."""
    if file is None or (file == SYSTEM_FILE and not file.exists()):
        return Settings()
    return Settings(**read_toml(file).read(_KEYS))
