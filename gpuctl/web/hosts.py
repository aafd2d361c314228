"""The machines that a page is about: this one, or those of `--on`."""

import asyncio
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any, TypeVar

from gpuctl.client import connection
from gpuctl.client.backend import Backend
from gpuctl.client.daemons import DaemonBackend, LocalBackend
from gpuctl.client.linux import user_name
from gpuctl.protocol.replies import Limits, Message
from gpuctl.protocol.wire import Refusal
from gpuctl.remote import backends
from gpuctl.remote.parallel import Outcome
from gpuctl.web.cache import Cache

REPLY_SECONDS = 4.0
POOL_PATIENCE = 1.5  # for a slow host, before the others are shown without it

T = TypeVar("T")


def unless_too_old(ask: Callable[[], T]) -> T | None:
    """None from a daemon whose release does not know the request."""
    try:
        return ask()
    except Refusal as refusal:
        if refusal.code != "protocol":
            raise
        return None


class _LocalReader(LocalBackend):
    """The page tries again by itself, so this does not wait for a daemon that is away."""

    def __init__(self) -> None:
        super().__init__(patience=0, timeout=REPLY_SECONDS)

    def _call(self, verb: str, fields: Message) -> Any:
        try:
            return super()._call(verb, fields)
        except Refusal as refusal:
            if refusal.code == "denied":  # of the socket, which has yet to get its group after a restart
                raise connection.Away(refusal.message, refusal.hint) from None
            raise


class Host:
    """`reader` is for quick questions, and `backend` for long ones and for changes."""

    def __init__(self, backend: Backend) -> None:
        self.target = backend.target
        self.backend = backend
        self.reader = backend if backend.target else _LocalReader()
        self.cache = Cache()

    @cached_property
    def _limits(self) -> Limits | None:
        return unless_too_old(partial(self.reader.limits, None))

    @property
    def user(self) -> str:
        """ssh may log in under another name."""
        return self._limits["user"] if self.target and self._limits else user_name()

    @property
    def is_admin(self) -> bool:
        return bool(self._limits and self._limits["is_admin"])


class Hosts:
    def __init__(self, on: str | None) -> None:
        self.backend = backends.find(on)
        if not all(isinstance(member, DaemonBackend) for member in self.backend.members()):
            raise Refusal("cannot use --on with Slurm for the page", f"use `gpuctl ls --watch --on {on}`", "usage")
        self.all = [Host(member) for member in self.backend.members()]

    def named(self, target: str | None) -> Host:
        """An id needs no host's name if there is only one."""
        for host in self.all:
            if host.target == target or (target is None and len(self.all) == 1):
                return host
        names = ", ".join(host.target or "this machine" for host in self.all)
        if target is None:
            raise Refusal("cannot tell which host is meant", f"name one of {names}, as in HOST:ID", "usage")
        raise Refusal(f"cannot use {target}: this page is for {names}", "start another with `gpuctl web --on`", "usage")

    async def ask(self, key: Hashable, seconds: float, work: Callable[[Host], T]) -> Outcome[Host, T]:
        """Every host's answer or refusal. If all refuse, that is raised."""

        async def answer_of(host: Host) -> T:
            asked = host.cache.get(key, seconds, partial(work, host))
            try:
                answer: T = await asyncio.wait_for(asked, POOL_PATIENCE if len(self.all) > 1 else None)
            except asyncio.TimeoutError:
                if (earlier := host.cache.earlier(key)) is None:
                    raise connection.Away(f"{host.target} does not answer", "it is shown when it does") from None
                answer = earlier.result()
            return answer

        outcome = Outcome[Host, T]()
        results = await asyncio.gather(*map(answer_of, self.all), return_exceptions=True)
        for host, result in zip(self.all, results, strict=True):
            if isinstance(result, Refusal):
                outcome.refusals[host] = result
            elif isinstance(result, BaseException):
                raise result
            else:
                outcome.answers[host] = result
        outcome.require_any()
        return outcome
