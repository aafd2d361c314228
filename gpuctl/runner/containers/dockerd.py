"""Finds out which engine the docker command talks to, and so where the job's containers must be put."""

import json
import os
from dataclasses import dataclass

from gpuctl.runner.containers.engine import OUTSIDE, Engine, warn
from gpuctl.runner.containers.job import Job


@dataclass(frozen=True)
class Server:
    host: str = ""
    is_podman: bool = False  # the docker command is only another name for it
    is_rootless: bool = False
    wants_slice: bool = False

    @property
    def is_remote(self) -> bool:
        return self.host != os.uname().nodename

    def warn_if_remote(self) -> bool:
        if self.is_remote:
            hint = "to run it there as a job, use `gpuctl run --on HOST`; or unset DOCKER_HOST, or the context"
            warn(f"the engine is a remote one, on {self.host}, so its container is outside the job: {OUTSIDE}", hint)
        return self.is_remote

    def parent_for(self, job: Job) -> str | None:
        """The value for --cgroup-parent. Without one, the user has been told why."""
        why: str | None = "rootless Docker cannot use a cgroup of gpud's"
        if not self.is_rootless:
            reply = job.cgroup_for_containers()
            if parent := reply["slice"] if self.wants_slice else reply["cgroup"]:
                return parent
            why = reply["problem"] or "Docker wants a slice, and gpud does not run under systemd"
        warn(f"the container is outside the job, since {why}: {OUTSIDE}", "keep it in the foreground")
        return None


def server(engine: Engine, before: list[str]) -> Server:
    """`before` has the options that come before a verb, such as --context."""
    result = engine.ask(*before, "info", "--format", "{{json .}}")
    try:
        facts = json.loads(result.stdout)
    except ValueError:
        raise engine.failure("ask Docker about itself", result.stderr) from None
    if "host" in facts:
        return Server(is_podman=True)
    if errors := facts.get("ServerErrors"):
        raise engine.failure("reach Docker", "; ".join(errors).encode())
    if not facts.get("Name"):
        raise engine.failure("reach Docker", result.stderr)
    is_rootless = any("rootless" in option for option in facts.get("SecurityOptions") or ())
    return Server(facts["Name"], is_rootless=is_rootless, wants_slice=facts.get("CgroupDriver") == "systemd")
