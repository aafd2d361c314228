"""The stand-in for podman, which has no daemon. It would ask systemd to move it and its containers out of the job."""

import os
import subprocess
from contextlib import suppress

from gpuctl.client import linux
from gpuctl.protocol.wire import Refusal
from gpuctl.runner.containers import creating, existing, gpus, image, words
from gpuctl.runner.containers.engine import OUTSIDE, Engine, warn
from gpuctl.runner.containers.job import Job
from gpuctl.runner.containers.words import Option

_REMOTE = ("-r", "--remote", "--url", "-c", "--connection", "-H", "--host")
_OF_PODS = (["pod", "start"], ["pod", "restart"], ["kube", "play"], ["play", "kube"])
_LIMITS = ("-m", "--memory", "--cpus", "--cpuset-cpus", "--pids-limit")
PAUSE_SECONDS = 30.0


def adapt(engine: Engine, job: Job, arguments: list[str]) -> list[str]:
    global_options, command = words.split(arguments, words.GLOBAL_SWITCHES)
    before = words.join(global_options)
    verb, rest = words.verb(command)
    if command[:2] in _OF_PODS or (verb == "compose" and {"up", "run"} & set(rest)):
        warn(f"what `podman {' '.join(command[:2])}` starts is outside the job: {OUTSIDE}", "use `podman run`")
    options, operands = words.split(rest, words.RUN_SWITCHES)
    if verb not in ("run", "create", *existing.VERBS) or words.has(options, ["--help"]):
        return arguments
    if words.has(global_options, _REMOTE) or engine.get("CONTAINER_HOST") or engine.get("CONTAINER_CONNECTION"):
        warn(f"the engine is a remote one, so its container is outside the job: {OUTSIDE}", "run podman without that")
        return arguments

    _start_pause_process(engine, before)
    if verb in existing.VERBS:
        found = existing.marks(engine, job, before, existing.named_by(verb, rest))
        if not existing.review(engine, job, verb, found):
            return arguments
        return [*_stay_in_job(engine, before), *command]

    creating.refuse_escapes(options)
    _review_cgroup_options(options)
    by_cdi, source = gpus.has_cdi_names(), image.named_in(engine, before, operands)
    options = creating.for_job(engine, job, options, source, can_give_gpus=by_cdi, by_cdi=by_cdi)
    if words.has(options, ["--pod", "--pod-id-file"]):
        warn(f"a container in a pod is outside the job: {OUTSIDE}", "leave out --pod")
        return [*before, verb, *words.join(options), *operands]
    before = _stay_in_job(engine, before)
    return [*before, verb, *_without_cgroup(engine, before), *words.join(options), *operands]


def _without_cgroup(engine: Engine, before: list[str]) -> list[str]:
    """Only crun can be told to make none. Another runtime tries, and goes on without one unless it is root's."""
    path = engine.ask(*before, "info", "--format", "{{.Host.OCIRuntime.Name}}").stdout.strip()
    runtime = os.path.basename(os.fsdecode(path))
    if runtime in ("", "crun", "krun"):
        return ["--cgroups=disabled"]
    if os.getuid() == 0:
        warn(f"{runtime} puts root's container outside the job: {OUTSIDE}", "use `podman --runtime crun`")
    return []


def _review_cgroup_options(options: list[Option]) -> None:
    for mode in words.values(options, "--cgroups"):
        if mode != "disabled":
            raise Refusal(f"cannot start a container with --cgroups {mode}: it would leave its job", "leave that out")
    for option in options:
        if option.name in _LIMITS:
            text = f"podman's {option.name} has no effect in a job, where a container has no cgroup of its own"
            warn(text, "give gpuctl --ram or --cpus")


def _stay_in_job(engine: Engine, before: list[str]) -> list[str]:
    """Returns the options to put before the verb. Podman moves itself whatever they say, if it can reach systemd."""
    engine.set("DBUS_SESSION_BUS_ADDRESS", "unix:path=/nonexistent")
    return [*before, "--cgroup-manager=cgroupfs"]


def _start_pause_process(engine: Engine, before: list[str]) -> None:
    """All of a user's rootless podmans share one. It should not be this job's, and end with it.

    If this fails, podman starts one in the job, and the next podman makes up for its loss.
    """
    folder = engine.get("XDG_RUNTIME_DIR")
    if os.getuid() == 0 or not os.path.exists(f"{folder}/bus"):
        return
    pid = linux.read(f"{folder}/libpod/tmp/pause.pid").strip()
    if pid.isdigit() and os.path.exists(b"/proc/" + pid):
        return
    outside = ["systemd-run", "--user", "--quiet", "--wait", "--collect", "--property=KillMode=process"]
    with suppress(OSError, subprocess.TimeoutExpired):
        command = [*outside, os.fsdecode(engine.path), *before, "unshare", "true"]
        subprocess.run(command, input=b"", capture_output=True, env=engine.environment, timeout=PAUSE_SECONDS)
