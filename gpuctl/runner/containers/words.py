"""Reads the options at the start of a command line, as Docker, Podman and Compose do."""

from collections.abc import Collection
from dataclasses import dataclass

# The options that take no value. All others take one.
GLOBAL_SWITCHES = "-D --debug --tls --tlsverify -h --help -v --version -r --remote --syslog --noout --transient-store"
RUN_SWITCHES = (
    "-d --detach -i --interactive -t --tty -P --publish-all -q --quiet --help --rm --init --privileged --read-only "
    "--no-healthcheck --oom-kill-disable --sig-proxy --disable-content-trust --use-api-socket "
    # Podman has these too.
    "--rmi --replace --rootfs --env-host --http-proxy --no-hosts --no-hostname --read-only-tmpfs --tls-verify "
    "--passwd --unsetenv-all"
)
START_SWITCHES = "-a --attach -d --detach -i --interactive -t --tty -l --latest --all --privileged --sig-proxy --help"


@dataclass(frozen=True)
class Option:
    name: str
    value: str | None = None
    is_switch: bool = False  # it has a value only after "=", as in -t=false

    @property
    def words(self) -> list[str]:
        if self.value is None:
            return [self.name]
        if self.name.startswith("--") or self.is_switch:
            return [f"{self.name}={self.value}"]
        return [self.name, self.value]


def split(arguments: list[str], switches: str) -> tuple[list[Option], list[str]]:
    """The options, and the words from the first one that is no option."""
    options, rest, takes_none = [], list(arguments), switches.split()
    while rest and rest[0].startswith("-") and rest[0] not in ("-", "--"):
        word = rest.pop(0)
        if word.startswith("--"):
            name, equals, value = word.partition("=")
        else:
            name, value = word[:2], word[2:]
            if name in takes_none and value and not value.startswith("="):  # as in -it
                rest.insert(0, f"-{value}")
                value = ""
            equals, value = value[:1], value.removeprefix("=")
        if equals:
            options.append(Option(name, value, name in takes_none))
        elif name in takes_none or not rest:
            options.append(Option(name))
        else:
            options.append(Option(name, rest.pop(0)))
    return options, rest


def join(options: list[Option]) -> list[str]:
    return [word for option in options for word in option.words]


def values(options: list[Option], *names: str) -> list[str]:
    return [option.value for option in options if option.name in names and option.value is not None]


def has(options: list[Option], names: Collection[str]) -> bool:
    return any(option.name in names for option in options)


def verb(words: list[str]) -> tuple[str, list[str]]:
    """The verb and its arguments. `container run` is the same as `run`."""
    if words[:1] == ["container"]:
        words = words[1:]
    return (words[0], words[1:]) if words else ("", [])
